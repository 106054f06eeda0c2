"""Commits that outlast lock conflicts and lost connections, and reads beside them."""

import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Final

import psycopg
from psycopg import errors

from perdure.journal.errors import StoreError, WriteRejected
from perdure.journal.generics import T
from perdure.journal.hints import Changes
from perdure.journal.notices import Receipt
from perdure.journal.store import StoreOptions, Unfinished
from perdure.plugins.postgres import layout
from perdure.plugins.postgres.dialect import NOT_STALE
from perdure.plugins.postgres.hints import Hints
from perdure.plugins.postgres.session import MustWait, PostgresSession, Silence, Stale
from perdure.plugins.postgres.url import Target
from perdure.plugins.sql.database import Database
from perdure.plugins.sql.migrations.steps import Step
from perdure.plugins.sql.schema import NEWEST_UID
from perdure.plugins.sql.session import Row, Session, scalar

RECONNECT_SECONDS = 10.0

_READERS: Final = 4
_BRIEF_MILLISECONDS: Final = 1  # How long `write_now` waits for the server.
_CONFLICT_ATTEMPTS: Final = 100
_FAILURES: Final = (psycopg.Error, struct.error, UnicodeError)

_WRITE: Final = "BEGIN ISOLATION LEVEL READ COMMITTED"
_READ: Final = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# Behind a pooler they last only for a transaction, so that nothing leaks. The timeouts free the
# locks of a process that has stopped. The rest keep every plan on its index, whatever the
# statistics say.
_SETTINGS: Final = """
    SELECT set_config('idle_in_transaction_session_timeout', '5s', is_local),
        set_config('tcp_user_timeout', '20s', is_local),
        set_config('enable_seqscan', 'off', is_local),
        set_config('enable_bitmapscan', 'off', is_local),
        set_config('jit', 'off', is_local){}
    FROM CAST(? AS boolean) AS is_local"""
_GENERIC_PLANS: Final = ", set_config('plan_cache_mode', 'force_generic_plan', is_local)"
_DURABILITY: Final = {
    # Any other setting flushes already, and may promise more.
    "full": "coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on')",
    "process": "'off'",
}
_SKIP_UIDS: Final = f"""
    SELECT setval('@actor_uids', greatest(({NEWEST_UID}), nextval('@actor_uids')))"""
_NO_IDLE_TIMEOUT: Final = "SET LOCAL idle_in_transaction_session_timeout = 0"

# Each commit records its number, unless `_VOID` got there first: then the null makes it fail.
_RECORD: Final = f"""
    INSERT INTO @receipts AS t SELECT ?, ?, 0, now() WHERE {NOT_STALE}
    ON CONFLICT (client) DO UPDATE
    SET stored = CASE WHEN t.void < excluded.stored THEN excluded.stored END, time = now()
    RETURNING CAST(xmin AS text)"""
_VOID: Final = """
    INSERT INTO @receipts AS t VALUES (?, 0, ?, now()) ON CONFLICT (client) DO UPDATE
    SET void = excluded.void, time = now() RETURNING stored"""
_DROP_RECEIPTS: Final = "DELETE FROM @receipts WHERE client = ? OR time < now() - interval '1 day'"


def _is_lost(error: Exception) -> bool:
    """Whether the connection failed, rather than a statement."""
    if not isinstance(error, psycopg.Error):
        return False
    # 40001 is how a standby ends a read that is in the way of its recovery.
    return error.sqlstate is None or error.sqlstate.startswith(("08", "57P", "25P03", "40001"))


def _is_bad_value(error: Exception) -> bool:
    """Whether a value broke a type, a constraint, a limit or a trigger."""
    if not isinstance(error, psycopg.Error):
        return True
    return (error.sqlstate or "").startswith(("22", "23", "54", "P0"))


def _is_conflict(error: Exception) -> bool:
    """Whether another commit got in the way, so that starting again will do."""
    if isinstance(error, errors.UniqueViolation):
        return error.diag.constraint_name == "actors_id"
    return isinstance(error, errors.LockNotAvailable | errors.DeadlockDetected)


class PostgresDatabase(Database):
    def __init__(self, url: str, options: StoreOptions) -> None:
        self._target = Target(url, options.read_only)
        super().__init__("PostgreSQL", str(self._target))
        self._options = options
        self.client = uuid.uuid4().hex
        # An SQL expression, which every transaction that writes must evaluate.
        self.durably = f"set_config('synchronous_commit', {_DURABILITY[options.durability]}, true)"
        self._record, self._void = f"{_RECORD}, {self.durably}", f"{_VOID}, {self.durably}"
        self._settings, self._read_settings = _SETTINGS.format(_GENERIC_PLANS), _SETTINGS.format("")

        self._writing = threading.Lock()
        self._serial = 0
        self._in_doubt: list[Any] = []  # The result of a commit that was sent and not confirmed.
        self._confirm: Callable[[], Any] | None = None  # Reads the answer to `write_now`.
        self._reading = threading.Semaphore(_READERS)
        self._idle_readers: list[PostgresSession] = []

        self.writer = self._explained(self._connect)
        self.hints = Hints(self._connect, self._target.schema, self.client, self.closed)

    def _connect(self) -> PostgresSession:
        return PostgresSession(self._target, self._options.clock, self.closed)

    # Migrating

    def stored_format(self) -> int:
        return self._explained(lambda: layout.stored_format(self.writer, self._target))

    def migrating(self, action: Callable[[Session], bool]) -> bool:
        def attempt() -> bool:
            db, exists = self.writer, self.stored_format() > 0
            db.query(_WRITE)
            db.query("SET LOCAL idle_in_transaction_session_timeout = '1min'")  # If we are stopped.
            db.query("SELECT pg_advisory_xact_lock(hashtext(?))", f"perdure {self._target.schema}")
            try:
                done = action(db)
                db.end("COMMIT")
                return done
            except errors.DeadlockDetected:  # With a reader, which takes its locks in any order.
                db.abort()
                return False
            except errors.InsufficientPrivilege as error:
                refusal = error.diag.message_primary
            # Out here, so as not to carry psycopg's error, which holds the password.
            verb, option = ("upgrade", "") if exists else ("create", "--create ")
            raise StoreError(
                f"This role may not {verb} the store at {self.location}: {refusal}. "
                f"Run `perdure migrate {option}STORE` as a role that may."
            )

        return self._explained(attempt)

    def stop_writers(self) -> None:
        self.writer.query("LOCK TABLE @workers, @actors")  # Every commit begins with one of these.

    def upgrade(self, steps: list[Step], format: int) -> None:
        layout.upgrade(self.writer, self._target, steps, format)

    # Writing

    def write(self, action: Callable[[Session], T], durable: bool = True) -> T:
        self._writing.acquire()
        return self._finish(action)

    def write_now(self, action: Callable[[Session], Receipt], durable: bool) -> Receipt:
        """`write`, if one quick round trip will do. After `MustWait` nothing has been stored."""
        if self.writer.connection.closed or not self._writing.acquire(blocking=False):
            raise MustWait
        db, is_unfinished = self.writer, False
        try:
            db.may_wait = False
            confirm = self._prepare(action)
            if db.succeeds_within(_BRIEF_MILLISECONDS):
                return confirm()
            self._confirm, is_unfinished = confirm, True
        except psycopg.Error:  # `_finish` reconnects, and asks what became of the commit.
            db.close()
            is_unfinished = True
        except (MustWait, Stale, struct.error, UnicodeError):  # `write` explains the last two.
            db.discard()
            raise MustWait from None
        except BaseException:
            db.close()
            raise
        finally:
            db.may_wait = True
            if not is_unfinished:
                self._release()
        raise Unfinished(partial(self._finish, action))

    def _finish(self, action: Callable[[Session], T]) -> T:
        """The rest of a `write`, whose lock is held already."""
        try:
            return self._with_reconnection(lambda: self._commit(action))
        except StoreError as error:
            error.uncertain = bool(self._in_doubt)
            raise
        finally:
            if self._confirm is not None:  # The store was closed before the answer was read.
                self.writer.close()
            self._release()

    def _release(self) -> None:
        self._in_doubt, self._confirm = [], None
        self._writing.release()

    def autocommit(self, sql: str, *params: Any) -> list[Row]:
        """Run a statement that is safe to repeat, as a transaction of its own."""

        def attempt() -> list[Row]:
            with _closed_on_error(self._connected_writer()):
                self.require_open()
                return list(self.writer.query(sql, *params))

        with self._writing:
            return self._with_reconnection(attempt)

    def _connected_writer(self) -> PostgresSession:
        if self.writer.connection.closed:
            self.writer = self._connect()
        return self.writer

    def _commit(self, action: Callable[[Session], T]) -> T:
        with _closed_on_error(self._connected_writer()):
            self.require_open()
            confirm: Callable[[], T] | None = self._confirm
            self._confirm = None
            if confirm is None and self._in_doubt:
                if self._was_stored():
                    self.hints.announce(self.to_announce)
                    result: T = self._in_doubt[0]
                    return result
                self._in_doubt = []
            for _ in range(_CONFLICT_ATTEMPTS):
                try:
                    return (confirm or self._prepare(action))()
                except Stale:
                    self._in_doubt = []
                except psycopg.Error as error:
                    if _is_lost(error):
                        raise
                    self._in_doubt = []
                    if not _is_conflict(error):
                        raise
                confirm = None
                self.writer.abort()
        raise StoreError(f"{self}: other commits kept getting in the way. Try again.")

    def _prepare(self, action: Callable[[Session], T]) -> Callable[[], T]:
        """Call `action` and queue the transaction's end. The function returned waits for that."""
        db = self.writer
        db.begin(_WRITE, self._settings)
        result = action(db)
        if db.wrote:
            self._serial += 1
            recorded = db.query(self._record, self.client, self._serial)
            self._in_doubt = [result]
        db.query("COMMIT" if db.wrote else "ROLLBACK")  # Committing only row locks costs a flush.

        def confirm() -> T:
            db.sync()
            if db.wrote:
                db.transaction_id.value = scalar(recorded)
                self.hints.announce(self.to_announce)
            return result

        return confirm

    def _was_stored(self) -> bool:
        """The fate of the commit in doubt. If it has not happened, this sees that it never will."""
        db = self.writer
        db.begin(_WRITE, self._settings)
        stored = db.query(self._void, self.client, self._serial)
        db.end("COMMIT")
        return bool(scalar(stored) == self._serial)

    def loading(self, fill: Callable[[Session], None]) -> None:
        def attempt() -> None:
            with closing(self._connect()) as db:
                db.query(_WRITE)
                db.query(_NO_IDLE_TIMEOUT)
                db.query("LOCK TABLE @actors, @workers IN EXCLUSIVE MODE")
                fill(db)
                db.query(_SKIP_UIDS)
                db.sync()
                try:
                    db.end("COMMIT")
                except psycopg.Error as error:
                    raise self._explain(error, uncertain=_is_lost(error)) from None

        self._explained(attempt)

    def changed(self) -> Changes:
        return self.hints.take()

    # Reading

    def read(self, action: Callable[[Session], T]) -> T:
        def attempt() -> T:
            try:
                db = self._idle_readers.pop()
            except IndexError:
                db = self._connect()
            with _closed_on_error(db):
                db.begin(_READ, self._read_settings)
                result = action(db)
                db.end_reading()
            self._idle_readers.append(db)
            if self.closed.is_set():
                self._close_readers()
            return result

        with self._reading:
            return self._with_reconnection(attempt)

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        with closing(self._with_reconnection(self._connect)) as db:
            db.query(_READ)
            db.query(_NO_IDLE_TIMEOUT)
            try:
                yield db
                db.end("ROLLBACK")
            except _FAILURES as error:
                raise self._explain(error) from None

    # Both

    def _with_reconnection(self, action: Callable[[], T]) -> T:
        """Try again for a while if the connection fails.

        Once one call has given up on a hung server, the calls queued behind it give up sooner.
        """
        deadline, pause, was_hung = None, 0.0, self._target.hung
        while True:
            self.require_open()
            began = time.monotonic()
            try:
                result = action()
                self._target.hung = False
                return result
            except _FAILURES as error:
                failure, lost = self._explain(error), _is_lost(error)
                hung = isinstance(error, Silence | errors.ConnectionTimeout)
                if isinstance(error, Silence):
                    began = error.since
                    self._close_readers()  # Or each idle one would take as long to find out.
                elif not hung:
                    began = time.monotonic()
            deadline = deadline or began + RECONNECT_SECONDS
            if not lost or (hung and was_hung) or time.monotonic() >= deadline:
                self._target.hung = hung
                raise failure
            self.closed.wait(pause)
            pause = min(pause * 2 + 0.005, 0.25)

    def _explained(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except _FAILURES as error:
            failure = self._explain(error)
        raise failure  # Out here, so as not to carry psycopg's error, which holds the password.

    def _explain(self, error: Exception, *, uncertain: bool = False) -> StoreError:
        text = self._target.scrub(" ".join(str(error).split()))
        kind = WriteRejected if _is_bad_value(error) else StoreError
        return kind(f"{self}: {text}", uncertain=uncertain)

    def _close_readers(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_readers.pop().close()

    def close(self) -> None:
        self.hints.close()
        self._close_readers()
        # A commit that is still connecting after this long closes its connection as it fails.
        if self._writing.acquire(timeout=0.5):
            with closing(self.writer), suppress(psycopg.Error):
                if self._serial and not self.writer.connection.closed:
                    self.writer.query(_WRITE)
                    self.writer.query("SET LOCAL synchronous_commit = off")
                    self.writer.execute(_DROP_RECEIPTS, self.client)
                    self.writer.end("COMMIT")
            self._writing.release()


@contextmanager
def _closed_on_error(db: PostgresSession) -> Iterator[None]:
    try:
        yield
    except BaseException:
        db.close()
        raise
