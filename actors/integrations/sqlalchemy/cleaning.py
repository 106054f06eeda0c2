"""Removing the results that no activity can ask for again."""

import time
from typing import Final

import anyio
import sqlalchemy as sa

from perdure.api import Client
from perdure.extending import retired_keys
from perdure.integrations.sqlalchemy.engines import Runner, writing
from perdure.integrations.sqlalchemy.tables import RESULTS

_PAGE: Final = 200
_SHORTEST_REST: Final = 0.1
_LONGEST_REST: Final = 60


async def clean(run: Runner, client: Client, keep: float) -> None:
    """Look at one page, and rest. A result that is still needed waits until it is twice as old."""
    now = int(time.time())
    columns = sa.select(RESULTS.c.key, RESULTS.c.actor_id)
    due = columns.where(RESULTS.c.due <= now).order_by(RESULTS.c.due).limit(_PAGE)
    keys = await run(lambda db: {row.key: row.actor_id for row in db.execute(due)})
    retired = await retired_keys(client, keys)

    def write(db: sa.Connection) -> None:
        if db.dialect.name == "postgresql":
            db.execution_options(isolation_level="READ COMMITTED")
        with writing(db) as transaction:
            mine = sa.select(RESULTS.c.key).where(RESULTS.c.key.in_(keys))
            locked = set(db.scalars(mine.with_for_update(skip_locked=True)))
            db.execute(RESULTS.delete().where(RESULTS.c.key.in_(locked.intersection(retired))))
            later = RESULTS.update().values(due=2 * now + 1 - RESULTS.c.created)
            db.execute(later.where(RESULTS.c.key.in_(locked)))
            transaction.commit()

    if keys:
        await run(write)
    rest = 0 if len(keys) == _PAGE else min(keep / 10, _LONGEST_REST)
    await anyio.sleep(max(rest, _SHORTEST_REST))
