"""`Database`: the application's own database, as a plugin."""

import inspect
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Concatenate, Final, ParamSpec, TypeAlias, TypeVar, overload
from urllib.parse import unquote

import anyio
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from perdure.api import Client, Limits, PayloadError, UsageError, hookimpl
from perdure.extending import Call, Duration, Outbox, Payloads, parse_address, seconds
from perdure.integrations.sqlalchemy import sqlite, tables
from perdure.integrations.sqlalchemy.cleaning import clean
from perdure.integrations.sqlalchemy.engines import DIALECTS, Runner, driver_sql
from perdure.integrations.sqlalchemy.relay import Relay
from perdure.integrations.sqlalchemy.tables import OUTBOX, WAITING, OutboxRow
from perdure.integrations.sqlalchemy.transactions import Transaction

log = logging.getLogger("perdure")

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W", bound=Awaitable[Any])

Blocking: TypeAlias = "Session | scoped_session[Any] | sa.Connection"
Awaited: TypeAlias = "AsyncSession | async_scoped_session[Any]"

_INSERT: Final = OUTBOX.insert().inline().values(body=sa.bindparam("body"))
_FIRST_PAUSE: Final = 0.05  # Seconds after an error.
_LONGEST_PAUSE: Final = 2
_LOG_PERIOD: Final = 60  # Seconds between reports of an error that lasts.


@dataclass(frozen=True)
class Refused:
    """A row of the outbox. `action` and `actor_id` are None if it cannot be decoded."""

    id: int
    action: str | None
    actor_id: str | None
    reason: str


class Database:
    """`plugins` and `limits` apply to what its tables hold, as those of `connect` do to a store.

    An idle relay looks at the outbox every `poll`. A result stays for at least `keep`.
    """

    metadata: Final = tables.METADATA

    def __init__(
        self,
        engine: sa.Engine | AsyncEngine,
        plugins: Iterable[object] = (),
        *,
        limits: Limits | None = None,
        poll: Duration = 0.02,
        keep: Duration = timedelta(days=1),
    ) -> None:
        if not isinstance(engine, sa.Engine | AsyncEngine):
            raise UsageError(
                f"Database takes an Engine or AsyncEngine, not {type(engine).__name__}"
            )
        if engine.dialect.name not in DIALECTS:
            raise UsageError(f"Database works on PostgreSQL and SQLite, not {engine.dialect.name}")
        if isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool):
            raise UsageError(
                "this engine cannot give the relay a connection of its own to the same database, "
                "as with SQLite in memory. Use a file, and the default pool"
            )
        self._poll, self._keep = seconds(poll), seconds(keep)
        if self._poll <= 0 or self._keep < 0:
            raise UsageError(f"poll must be positive and keep not negative: {poll!r}, {keep!r}")
        self.engine = engine
        self._payloads = Payloads(plugins, limits)
        self._sync_engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
        sa.event.listen(self._sync_engine, "handle_error", sqlite.note_rollback)
        sa.event.listen(self._sync_engine, "handle_error", tables.explain_missing_table)

    @overload
    def transaction(
        self, function: Callable[Concatenate[AsyncSession, P], W], /
    ) -> Callable[P, W]: ...
    @overload
    def transaction(self, function: Callable[Concatenate[Session, P], R], /) -> Callable[P, R]: ...
    def transaction(self, function: Any, /) -> Any:
        """Below `@app.activity`: commit the function's writes with its result, exactly once."""
        if not inspect.isroutine(function):
            raise UsageError(
                f"put @db.transaction on a function, below @app.activity: {function!r}"
            )
        if inspect.iscoroutinefunction(function) != isinstance(self.engine, AsyncEngine):
            raise UsageError(
                f"the transaction {function.__name__} must be an `async def` for an AsyncEngine, "
                "and a plain `def` for an Engine"
            )
        results = self._payloads.result_codec(function)
        return Transaction(function, results, self._keep).wrapper(self.engine)

    def outbox(self, session: "Blocking | Awaited | Callable[[bytes], object]") -> Outbox:
        """Calls that are made if the session's transaction commits, and not otherwise.

        In place of a session it takes a function that inserts a `body` into `perdure_outbox`.
        """
        insert: Callable[[bytes], object]
        if isinstance(session, (Session, sa.Connection)):
            insert = partial(self._insert, session)
        elif isinstance(session, AsyncSession):
            return self.outbox(session.sync_session)
        elif isinstance(session, scoped_session | async_scoped_session):
            return self.outbox(session())
        elif not inspect.isroutine(session) and not isinstance(session, partial):
            raise UsageError(
                f"outbox takes a Session, AsyncSession or Connection, not {type(session).__name__}"
            )
        elif inspect.iscoroutinefunction(insert := session):
            raise UsageError("the outbox is never awaited, so it cannot insert with an `async def`")
        return Outbox(self._payloads, lambda call: insert(self._payloads.seal(call.to_bytes())))

    def _insert(self, session: Session | sa.Connection, body: bytes) -> None:
        if isinstance(session, Session):
            bind = session.bind or self._sync_engine
            if bind.dialect.is_async:
                return session.add(OutboxRow(body))
            session = session.connection({"bind": bind})
        dialect = session.dialect
        insert = driver_sql(_INSERT, dialect, session.schema_for_object(OUTBOX))
        session.exec_driver_sql(insert, (body,) if dialect.positional else {"body": body})

    def refused(self, session: Blocking, *, after: int = 0, limit: int = 100) -> list[Refused]:
        """The rows that were refused, in order of `id`."""
        rows = OUTBOX.select().where(~WAITING, OUTBOX.c.id > after).order_by(OUTBOX.c.id)
        return [self._describe(*row) for row in session.execute(rows.limit(limit))]

    def _describe(self, id: int, body: bytes, reason: bytes) -> Refused:
        try:
            call = Call.from_bytes(self._payloads.unseal(body))
            return Refused(id, call.action, call.id, self._payloads.unseal(reason).decode())
        except PayloadError as error:
            return Refused(id, None, None, f"PayloadError: {error}")

    def redrive(self, session: Blocking, id: int | None = None) -> int:
        """Have a refused row, or all of them, delivered once the session commits. Counts them."""
        rows = OUTBOX.update().values(reason=None).where(~WAITING)
        rows = rows if id is None else rows.where(OUTBOX.c.id == id)
        return len(session.execute(rows.returning(OUTBOX.c.id)).all())

    def discard(self, session: Blocking, id: int) -> bool:
        """Delete a refused row. Returns False if there was none with this id."""
        row = OUTBOX.delete().where(~WAITING, OUTBOX.c.id == id)
        return session.execute(row.returning(OUTBOX.c.id)).first() is not None

    @hookimpl(tryfirst=True)
    def perdure_open_store(self, url: str) -> None:
        kind, location = parse_address(url) if self.engine.name == "sqlite" else ("", "")
        file = self.engine.url.database or ""
        file = unquote(file.removeprefix("file:")) if self.engine.url.query.get("uri") else file
        if kind == "sqlite" and os.path.realpath(location) == os.path.realpath(file):
            raise UsageError(
                f"{file} is both the store and the application's database, so each of the "
                "application's transactions would hold up the workers. Use two files"
            )

    @hookimpl
    async def perdure_background(self, client: Client) -> None:
        await _repeat("relay", Relay(Runner(self.engine), self._payloads, client, self._poll).step)

    @hookimpl(specname="perdure_background")
    async def perdure_clean(self, client: Client) -> None:
        await _repeat("cleaning", partial(clean, Runner(self.engine), client, self._keep))


async def _repeat(what: str, step: Callable[[], Awaitable[None]]) -> None:
    """Go on through errors, such as those of a database that is down."""
    pause, quiet_until = _FIRST_PAUSE, 0.0
    while True:
        try:
            await step()
            pause, quiet_until = _FIRST_PAUSE, 0.0
        except Exception as error:
            if anyio.current_time() >= quiet_until:
                quiet_until = anyio.current_time() + _LOG_PERIOD
                log.warning(
                    "the database's %s is delayed: %s: %s", what, type(error).__name__, error
                )
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
