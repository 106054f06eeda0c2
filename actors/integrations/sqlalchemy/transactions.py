"""Running a function in a transaction that also stores its result.

The result's row is inserted first. That waits for any other attempt that has inserted it, and for
a commit whose answer was lost. So each try either finds the result, or is alone in making it.
"""

import functools
import logging
import math
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final
from weakref import WeakKeyDictionary

import anyio
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from perdure.api import ActivityContext, UsageError, current_activity
from perdure.extending import ResultCodec, signature_of
from perdure.integrations.sqlalchemy.engines import insert_if_new, writing
from perdure.integrations.sqlalchemy.tables import RESULTS, sqlstate_of

log = logging.getLogger("perdure")

_FIRST_PAUSE: Final = 0.005
_LONGEST_PAUSE: Final = 1
_QUIET_TRIES: Final = 5  # Conflicts are ordinary, so the first few are not logged.
_TRIES_OUTSIDE_ACTIVITY: Final = 10  # There, no timeout or cancel would end them.
_CONFLICTS: Final = ("40001", "40P01")  # A serialization failure, and a deadlock.
_SQLITE_BUSY: Final = 5

_THIS_KEY: Final = RESULTS.c.key == sa.bindparam("this")
_FIND: Final = sa.select(RESULTS.c.result).where(_THIS_KEY)
_STORE: Final = RESULTS.update().where(_THIS_KEY)
_SESSION: Final[dict[str, Any]] = {
    "join_transaction_mode": "control_fully",
    "expire_on_commit": False,
}
_ENDED_EARLY: Final = (
    "a transaction commits when its function returns, and rolls back if it raises, so do not end "
    "it sooner. To go on after an error, use session.begin_nested()"
)

# The keys under which each attempt has a transaction that is running or has committed.
_USED: Final[WeakKeyDictionary[ActivityContext[Any], set[str]]] = WeakKeyDictionary()
_UNFINISHED: Final[set[sa.Connection]] = set()  # Those on which a function is running.


@dataclass(frozen=True)
class Transaction:
    function: Callable[..., Any]
    results: ResultCodec
    keep: float

    def wrapper(self, engine: sa.Engine | AsyncEngine) -> Any:
        """The function, less its first parameter."""
        signature = signature_of(self.function)
        parameters = [*signature.parameters.values()]
        if not parameters or parameters[0].kind > parameters[0].POSITIONAL_OR_KEYWORD:
            raise UsageError(f"the first parameter of {self.function!r} must be for a session")
        wrapper = self._awaited(engine) if isinstance(engine, AsyncEngine) else self._plain(engine)
        functools.update_wrapper(wrapper, self.function)
        wrapper.__signature__ = signature.replace(parameters=parameters[1:])
        return wrapper

    def _plain(self, engine: sa.Engine) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            def call(connection: sa.Connection) -> tuple[Session, Callable[[], Any]]:
                session = Session(connection, **_SESSION)
                return session, lambda: self.function(session, *args, **kwargs)

            run = _Run(self)
            while True:
                try:
                    with engine.connect() as connection:
                        run.once(connection, call)
                except Exception as error:
                    run.failed(error)
                if (pause := run.pause()) is None:
                    return run.result()
                time.sleep(pause)

        return wrapper

    def _awaited(self, engine: AsyncEngine) -> Any:
        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            connection: AsyncConnection

            def call(_: sa.Connection) -> tuple[Session, Callable[[], Any]]:
                session = AsyncSession(connection, **_SESSION)
                function = functools.partial(self.function, session, *args, **kwargs)
                return session.sync_session, lambda: await_only(function())

            run = _Run(self)
            while True:
                try:
                    async with engine.connect() as connection:
                        await connection.run_sync(run.once, call)
                except Exception as error:
                    run.failed(error)
                if (pause := run.pause()) is None:
                    return run.result()
                await anyio.sleep(pause)

        return wrapper


class _Run:
    """One call of a transaction, over all its tries."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._stored: bytes | None = None  # The result, once it is known to be committed.
        self._failure: Exception | None = None  # To be raised, unless a result is found after all.
        self._given_up = False
        self._in_doubt = False  # The connection was lost during a commit.
        self._tries = 0
        self._connected = self._lost = self._may_commit = False  # In this try.
        try:
            self._attempt: ActivityContext[Any] | None = current_activity()
        except UsageError:
            self._attempt = None
        attempt = self._attempt
        self._key = attempt.idempotency_key if attempt else secrets.token_hex(16)
        self._used = _USED.setdefault(attempt, set()) if attempt else set()
        if self._key in self._used:
            raise UsageError(
                "this attempt has run a transaction already, and another would get that one's "
                "result. Run each as a step: current_activity().step(key, transaction, ...)"
            )
        self._used.add(self._key)

    def once(
        self, db: sa.Connection, call: Callable[[sa.Connection], tuple[Session, Callable[[], Any]]]
    ) -> None:
        self._connected = True
        try:
            with writing(db) as transaction:
                now = time.time()
                row = {
                    "key": self._key,
                    "actor_id": self._attempt.actor_id if self._attempt else "",
                    "created": int(now),
                    "due": math.ceil(now + self._transaction.keep),
                }
                if not db.execute(_claim(db.dialect.name), row).rowcount:
                    self._stored = db.execute(_FIND, {"this": self._key}).scalar_one()
                elif self._failure is not None:
                    self._given_up = True
                else:
                    self._write(db, transaction, *call(db))
        finally:
            _UNFINISHED.discard(db)
            self._lost = db.invalidated

    def _write(
        self,
        db: sa.Connection,
        transaction: sa.RootTransaction,
        session: Session,
        function: Callable[[], Any],
    ) -> None:
        _UNFINISHED.add(db)
        with session:
            session.connection()
            value = function()
            if not transaction.is_active:
                raise UsageError(_ENDED_EARLY)
            session.flush()
            result = self._transaction.results.encode(value)
            db.execute(_STORE, {"this": self._key, "result": result})
            if self._is_cancelled():
                raise InterruptedError("the attempt was cancelled, so its writes are rolled back")
            _UNFINISHED.discard(db)
            self._may_commit = True
            session.commit()
            self._stored = result

    def _is_cancelled(self) -> bool:
        return self._attempt is not None and self._attempt.cancelled

    def failed(self, error: Exception) -> None:
        """After an error that would not pass, one more try only looks for a result."""
        self._tries += 1
        self._in_doubt |= self._may_commit and self._lost
        if self._connected and not self._lost and not _is_conflict(error):
            self._given_up = self._failure is not None
            self._failure = self._failure or error
        elif self._is_cancelled() or (not self._attempt and self._tries >= _TRIES_OUTSIDE_ACTIVITY):
            self._given_up, self._failure = not self._in_doubt, self._failure or error
        elif self._tries > _QUIET_TRIES or not self._connected:
            name = self._transaction.function.__name__
            log.warning("the transaction %s is tried again, after %r", name, error)

    def pause(self) -> float | None:
        """Seconds until the next try, or None if there is none."""
        if self._stored is not None or self._given_up:
            return None
        self._connected = self._lost = self._may_commit = False
        longest = min(_FIRST_PAUSE * 2.0 ** min(self._tries, 16), _LONGEST_PAUSE)
        return random.uniform(longest / 2, longest)

    def result(self) -> Any:
        if self._stored is not None:
            return self._transaction.results.decode(self._stored)
        self._used.discard(self._key)
        assert self._failure is not None
        raise self._failure


def refuse_early_commit(db: sa.Connection) -> None:
    """For an engine's `commit` event."""
    if db in _UNFINISHED:
        db.connection.rollback()
        raise UsageError(_ENDED_EARLY)


@functools.cache
def _claim(dialect: str) -> sa.Executable:
    return insert_if_new(RESULTS, dialect).execution_options(preserve_rowcount=True)


def _is_conflict(error: Exception) -> bool:
    """Whether another transaction got in the way, so that starting again will do."""
    cause = error.orig if isinstance(error, sa.exc.DBAPIError) else None
    is_busy = getattr(cause, "sqlite_errorcode", 0) & 0xFF == _SQLITE_BUSY
    return is_busy or sqlstate_of(cause) in _CONFLICTS
