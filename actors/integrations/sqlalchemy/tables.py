"""The tables in the application's database."""

import re
from typing import Final

import sqlalchemy as sa
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import registry

from perdure.api import UsageError

METADATA: Final = sa.MetaData()

OUTBOX: Final = sa.Table(
    "perdure_outbox",
    METADATA,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.Column("reason", sa.LargeBinary),  # Why the call was refused.
    sqlite_autoincrement=True,
)
WAITING: Final = OUTBOX.c.reason.is_(None)
sa.Index("perdure_outbox_waiting", OUTBOX.c.id, postgresql_where=WAITING, sqlite_where=WAITING)

# One row, which the relays lock in turn. `batch` has the ids of the rows that make up the batch
# `number`, until its answer has been recorded.
RELAY: Final = sa.Table(
    "perdure_relay",
    METADATA,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("batch", sa.Text, nullable=False),
)

RESULTS: Final = sa.Table(
    "perdure_results",
    METADATA,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("actor_id", sa.Text, nullable=False),
    sa.Column("claim", sa.BigInteger, nullable=False),  # No attempt with a lower one may commit.
    sa.Column("result", sa.LargeBinary),  # Null if there is none yet.
    sa.Column("created", sa.BigInteger, nullable=False),  # In seconds since the epoch.
    sa.Column("due", sa.BigInteger, nullable=False, index=True),  # When to ask if it is needed.
)

_MISSING: Final = re.compile(rf"\b({'|'.join(METADATA.tables)})\b")


class OutboxRow:
    """For an `AsyncSession`, to which a row can be added with no `await`."""

    def __init__(self, body: bytes) -> None:
        self.body = body


registry(metadata=METADATA).map_imperatively(OutboxRow, OUTBOX)


def explain_missing_table(context: ExceptionContext) -> None:
    """For an engine's `handle_error` event."""
    error = context.original_exception
    missing = sqlstate_of(error) == "42P01" or str(error).startswith("no such table")
    if missing and (table := _MISSING.search(str(error).partition("\n")[0])):
        raise UsageError(
            f"the database has no table {table[0]}. Create it with db.metadata.create_all(engine), "
            "or add db.metadata to Alembic's target_metadata"
        )


def sqlstate_of(error: BaseException | None) -> str:
    """Of a PostgreSQL driver's error. psycopg2 has another name for it."""
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
