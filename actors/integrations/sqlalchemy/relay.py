"""Moving the outbox's rows to the store.

One batch is open at a time. Its rows and its number are committed here before the store sees it,
and the store applies each number once and remembers its answer. So any relay may deliver the open
batch, at any time and any number of times. The next batch opens in the transaction that records
that answer, which keeps the rows in order. No relay has a position in the table, so a row that
commits late is found like any other.
"""

import logging
import secrets
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Final

import anyio
import sqlalchemy as sa

from perdure.api import Client, PayloadError, WorkError
from perdure.extending import Call, Payloads, StaleBatch, deliver
from perdure.integrations.sqlalchemy.engines import (
    POSTGRES_FLUSH,
    Runner,
    driver_sql,
    upsert,
    writing,
)
from perdure.integrations.sqlalchemy.tables import OUTBOX, RELAY, WAITING

log = logging.getLogger("perdure")

_MOST_ROWS: Final = 250
_MOST_BYTES: Final = 4 << 20  # A batch ends with the row that takes it past this.
# Each batch has a fixed cost, so while many rows come the relay rests longer to gather more.
_ROWS_PER_POLL: Final = 20
_MOST_POLLS: Final = 3
_PATIENCE: Final = 0.5  # Seconds for which an open batch is left to the relay that opened it.

_IN_BATCH: Final = OUTBOX.c.id.in_(sa.bindparam("ids", expanding=True))
_WAITING: Final = sa.select(OUTBOX.c.id).where(WAITING).order_by(OUTBOX.c.id)
_ANY_WAITING: Final = _WAITING.suffix_with("LIMIT 1")  # `limit` would take a parameter.
_SIZE: Final = sa.func.length(OUTBOX.c.body)
_SMALL_BODY: Final = sa.case((_SIZE <= _MOST_BYTES // _MOST_ROWS, OUTBOX.c.body))
_NEXT: Final = _WAITING.add_columns(_SIZE, _SMALL_BODY).limit(_MOST_ROWS)
_BODIES: Final = sa.select(OUTBOX.c.id, OUTBOX.c.body).where(_IN_BATCH).order_by(OUTBOX.c.id)
_REMOVE: Final = OUTBOX.delete().where(_IN_BATCH)
_REFUSE: Final = OUTBOX.update().where(OUTBOX.c.id == sa.bindparam("row"))
_STATE: Final = sa.select(RELAY.c.source, RELAY.c.number, RELAY.c.batch).with_for_update()
_SAVE: Final = RELAY.update()
# Free the lock if this process is stopped, be it between statements or while it is sent rows.
_POSTGRES_SETTINGS: Final = f"""SELECT {POSTGRES_FLUSH},
    set_config('idle_in_transaction_session_timeout', '5s', true),
    set_config('tcp_user_timeout', '5s', true)"""


@dataclass
class _Batch:
    source: str
    number: int
    ids: list[int]
    # Empty if the batch is for now left to another relay.
    calls: list[Call] = field(default_factory=list, compare=False)
    refusals: dict[int, WorkError] | None = field(default=None, compare=False)  # Once delivered.
    is_stale: bool = field(default=False, compare=False)
    is_full: bool = field(default=False, compare=False)  # More rows may be waiting.


class Relay:
    def __init__(self, run: Runner, payloads: Payloads, client: Client, poll: float) -> None:
        self._run = run
        self._payloads = payloads
        self._client = client
        self._poll = poll
        self._batch: _Batch | None = None  # The open one, when this relay last looked.
        self._seen_at = 0.0

    async def step(self) -> None:
        """Record the last batch's answer, and deliver the next. Rest unless it was a full one."""
        last = self._batch
        adopt = anyio.current_time() > self._seen_at + _PATIENCE
        batch = self._batch = await self._run(partial(self._advance, last, adopt))
        if batch != last:
            self._seen_at = anyio.current_time()
        if batch is not None and batch.calls:
            try:
                batch.refusals = await deliver(
                    self._client, batch.source, batch.number, batch.calls
                )
            except StaleBatch:
                batch.is_stale = True
        if batch is None or not batch.is_full:
            count = len(batch.calls) if batch else 0
            await anyio.sleep(self._poll * min(1 + count // _ROWS_PER_POLL, _MOST_POLLS))

    def _advance(self, last: _Batch | None, adopt: bool, db: sa.Connection) -> _Batch | None:
        if last is None and self._is_empty(db):
            return None
        if db.dialect.name == "postgresql":
            db.execution_options(isolation_level="READ COMMITTED")
        with writing(db) as transaction:
            batch = self._lock(db)
            if batch.ids:
                if last is None or batch != last:
                    return batch
                if last.refusals is not None:
                    self._settle(db, last.ids, last.refusals)
                elif last.is_stale:
                    # The store is past a batch that is open here, so numbers cannot be trusted.
                    log.warning("the database has gone back in time, so its outbox may repeat rows")
                    batch.source = _new_source()
                elif not adopt:
                    return batch
                else:
                    rows = db.execute(_BODIES, {"ids": batch.ids}).all()
                    if len(rows) == len(batch.ids):
                        batch.calls = [self._read(body) for _, body in rows]
                        return batch
                    log.warning("rows were deleted on their way, so the outbox may repeat others")
            return self._open(db, transaction, batch)

    def _is_empty(self, db: sa.Connection) -> bool:
        """It goes past SQLAlchemy, to be cheap and to stay out of the log of statements."""
        any_waiting = driver_sql(_ANY_WAITING, db.dialect, db.schema_for_object(OUTBOX))
        try:
            with closing(db.connection.cursor()) as cursor:
                cursor.execute(any_waiting, ())
                if not cursor.fetchall():
                    return True
            db.connection.rollback()
        except Exception:
            db.invalidate()  # If the error lasts, the next statement reports it.
        return False

    def _lock(self, db: sa.Connection) -> _Batch:
        if db.dialect.name == "postgresql":
            db.exec_driver_sql(_POSTGRES_SETTINGS)
        while (state := db.execute(_STATE).first()) is None:
            first = {"id": 1, "source": _new_source(), "number": 0, "batch": ""}
            db.execute(upsert(RELAY, db.dialect.name).on_conflict_do_nothing(), first)
        return _Batch(state.source, state.number, [*map(int, state.batch.split())])

    def _settle(self, db: sa.Connection, ids: list[int], refusals: dict[int, WorkError]) -> None:
        for index, error in refusals.items():
            self._refuse(db, ids[index], error)
        db.execute(_REMOVE, {"ids": [id for index, id in enumerate(ids) if index not in refusals]})

    def _refuse(self, db: sa.Connection, id: int, error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}"
        log.warning("row %d of the outbox was refused, and is kept: %s", id, reason)
        db.execute(_REFUSE, {"row": id, "reason": self._payloads.seal(reason.encode())})

    def _open(
        self, db: sa.Connection, transaction: sa.RootTransaction, previous: _Batch
    ) -> _Batch | None:
        rows = db.execute(_NEXT).all()
        before = accumulate((size for _, size, _ in rows), initial=0)
        fitting = (row for row, total in zip(rows, before, strict=False) if total < _MOST_BYTES)
        bodies = {id: body for id, _, body in fitting}
        if large := [id for id, body in bodies.items() if body is None]:
            bodies |= {row.id: row.body for row in db.execute(_BODIES, {"ids": large})}
        batch = _Batch(previous.source, previous.number + 1, [])
        batch.is_full = len(rows) == _MOST_ROWS or len(bodies) < len(rows)
        for id, body in bodies.items():
            if body is None:  # It was deleted between the two reads.
                continue
            try:
                batch.calls.append(self._read(body))
                batch.ids.append(id)
            except PayloadError as error:
                self._refuse(db, id, error)
        if bodies or previous.ids:
            listed = " ".join(map(str, batch.ids))
            db.execute(_SAVE, {"source": batch.source, "number": batch.number, "batch": listed})
            transaction.commit()
        return batch if batch.ids else None

    def _read(self, body: bytes) -> Call:
        return Call.from_bytes(self._payloads.unseal(body))


def _new_source() -> str:
    return f"outbox-{secrets.token_hex(12)}"
