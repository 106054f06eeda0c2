"""Running a function in a transaction that also stores its result.

The result's row is inserted first. That waits for any other attempt that has inserted it, and for
a commit whose answer was lost. So each try either finds the result, or is alone in making it.

While it is unknown whether there is a commit, the attempt is shielded from its timeout and from
a cancel. If the transaction is the whole activity and has committed, the shield stays.

An earlier attempt may live on in a worker that has lost its lease. So the attempt that replaces it
first commits the row with its own claim and no result, which fences out every lower claim.
"""

import functools
import inspect
import logging
import math
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Self
from weakref import WeakKeyDictionary

import anyio
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from perdure.api import ActivityContext, UsageError, current_activity
from perdure.extending import ResultCodec, signature_of
from perdure.integrations.sqlalchemy.engines import POSTGRES_FLUSH, upsert, writing
from perdure.integrations.sqlalchemy.sqlite import was_undone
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
_UNDONE: Final = (
    "the function went on after its transaction had been rolled back, so nothing is committed. "
    "On SQLite, a full disk, ON CONFLICT ROLLBACK and RAISE(ROLLBACK) each do that"
)

# The keys under which each attempt has a transaction that is running or has committed.
_USED: Final[WeakKeyDictionary[ActivityContext[Any], set[str]]] = WeakKeyDictionary()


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

            with _Run(self) as run:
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

            with _Run(self) as run:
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
        self._stored: Callable[[], Any] | None = None  # Gives the result, once it is committed.
        self._failure: Exception | None = None  # To be raised, unless a result is found after all.
        self._given_up = False
        self._shielded = False  # There is a commit, or may be one.
        self._tries = 0
        self._connected = self._lost = self._may_commit = False  # In this try.
        self._in_function = False
        try:
            self._attempt: Any = current_activity()
        except UsageError:
            self._attempt = None
        attempt = self._attempt
        if attempt and attempt.function is None:
            raise UsageError(
                "a transaction cannot run with process=True, as a timeout or a cancel could kill "
                "it during its commit. Compute in one activity, and write in another"
            )
        function = inspect.unwrap(transaction.function)
        self._is_whole_activity = bool(attempt) and inspect.unwrap(attempt.function) is function
        self._must_fence = self._is_whole_activity and attempt.may_have_succeeded
        self._key = attempt.idempotency_key if attempt else secrets.token_hex(16)
        self._used = _USED.setdefault(attempt, set()) if attempt else set()
        if self._key in self._used:
            raise UsageError(
                "this attempt has run a transaction already, and another would get that one's "
                "result. Run each as a step: current_activity().step(key, transaction, ...)"
            )
        self._used.add(self._key)

    def __enter__(self) -> Self:
        if self._must_fence:
            self._shield()
        return self

    def __exit__(self, *unused: object) -> None:
        if self._stored is None:
            self._used.discard(self._key)
        if self._stored is None or not self._is_whole_activity:
            self._unshield()

    def _shield(self) -> bool:
        self._shielded = self._shielded or self._attempt is None or self._attempt.shield()
        return self._shielded

    def _unshield(self) -> None:
        if self._shielded and self._attempt is not None:
            self._attempt.unshield()
        self._shielded = False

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
                    "claim": self._attempt.claim if self._attempt else 0,
                    "created": int(now),
                    "due": math.ceil(now + self._transaction.keep),
                }
                if not db.execute(_claim(db.dialect.name), row).rowcount:
                    return self._find(db)
                if self._must_fence:
                    transaction.commit()
                    self._must_fence = False
                    return self._unshield()
                self._unshield()
                if self._failure is not None:
                    self._given_up = True
                else:
                    self._write(db, transaction, *call(db))
        finally:
            self._in_function = False
            self._lost = db.invalidated

    def _find(self, db: sa.Connection) -> None:
        if (found := db.execute(_FIND, {"this": self._key}).scalar_one()) is None:
            self._unshield()
            raise InterruptedError("a later attempt has taken over, so this one writes nothing")
        self._shield()
        self._stored = functools.partial(self._transaction.results.decode, found)

    def _write(
        self,
        db: sa.Connection,
        transaction: sa.RootTransaction,
        session: Session,
        function: Callable[[], Any],
    ) -> None:
        # Not on the engine, where a listener would slow every statement of the application's.
        sa.event.listen(db, "commit", self._refuse_early_commit)
        self._in_function = True
        with session:
            session.connection()
            value = function()
            if not transaction.is_active:
                raise UsageError(_ENDED_EARLY)
            session.flush()
            result = self._transaction.results.encode(value)
            value = self._transaction.results.decode(result)  # Now, in case that fails.
            stored = db.execute(_STORE, {"this": self._key, "result": result})
            if was_undone(db) or not stored.rowcount:
                raise UsageError(_UNDONE)
            if not self._shield():
                raise InterruptedError("the attempt was cancelled, so its writes are rolled back")
            self._in_function, self._may_commit = False, True
            session.commit()
            self._stored = lambda: value

    def _refuse_early_commit(self, db: sa.Connection) -> None:
        if self._in_function:
            db.connection.rollback()
            raise UsageError(_ENDED_EARLY)

    def failed(self, error: Exception) -> None:
        """After an error that would not pass, one more try only looks for a result."""
        self._tries += 1
        if self._may_commit and self._stored is None and _is_conflict(error):
            self._unshield()  # The database has refused the commit.
        is_lasting = self._connected and not self._lost and not _is_conflict(error)
        is_last = (
            self._attempt.cancelled if self._attempt else self._tries >= _TRIES_OUTSIDE_ACTIVITY
        )
        in_doubt = self._shielded and not isinstance(error, UsageError)
        if is_lasting and (self._may_commit or not in_doubt):
            self._given_up = self._failure is not None
            self._failure = self._failure or error
        elif is_last and not in_doubt:
            self._given_up, self._failure = True, self._failure or error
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
            return self._stored()
        assert self._failure is not None
        raise self._failure


@functools.cache
def _claim(dialect: str) -> sa.Executable:
    insert = upsert(RESULTS, dialect)
    claim = insert.excluded.claim
    is_free = RESULTS.c.result.is_(None) & (RESULTS.c.claim <= claim)
    take = insert.on_conflict_do_update(
        index_elements=["key"], set_={"claim": claim}, where=is_free
    ).execution_options(preserve_rowcount=True)
    return take.returning(sa.literal_column(POSTGRES_FLUSH)) if dialect == "postgresql" else take


def _is_conflict(error: Exception) -> bool:
    """Whether another transaction got in the way, so that starting again will do."""
    cause = error.orig if isinstance(error, sa.exc.DBAPIError) else None
    is_busy = getattr(cause, "sqlite_errorcode", 0) & 0xFF == _SQLITE_BUSY
    return is_busy or sqlstate_of(cause) in _CONFLICTS
