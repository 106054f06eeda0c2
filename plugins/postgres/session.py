"""One connection, whose statements wait until an answer is needed and then travel together.

It drives libpq's pipeline itself, because psycopg's cursors cost more than these statements do.
"""

import os
import select
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Final, NamedTuple

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import ConnectionTimeout, error_from_result
from psycopg.pq import ConnStatus, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from perdure.plugins.postgres import dialect, presence
from perdure.plugins.postgres.url import Target
from perdure.plugins.sql.session import Row, Statement, scalar

SILENCE_SECONDS = 5.0  # After this long without an answer, a second connection asks why.

_QUEUE_BYTES: Final = 16 << 20  # More than this is sent without waiting for a reason to.
_WAIT_MILLISECONDS: Final = 100  # How long a wait goes on before it looks whether to give up.
CLOCK: Final = "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"
_UIDS: Final = "SELECT nextval('@actor_uids') FROM generate_series(1, ?)"
# Whether the backend (any other, for 0) is running a statement or waits for a lock that is
# not held by one of the listed backends.
_IS_WORKING: Final = """
    SELECT count(*) FROM pg_stat_activity, CAST(? AS integer) AS wanted
    WHERE (pid = wanted OR wanted = 0 AND usename = session_user AND pid <> pg_backend_pid())
    AND coalesce(state, '') NOT LIKE 'idle%' AND CASE wait_event_type
        WHEN 'Client' THEN false
        WHEN 'Lock' THEN EXISTS (
            SELECT FROM unnest(pg_blocking_pids(pid)) AS blocker
            WHERE blocker <> ALL (CAST(? AS integer[])))
        ELSE true END"""
# A backend that waits for a lock would not notice that its connection had been closed.
_END_WAIT: Final = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ? AND wait_event_type = 'Lock'"""

_Signature = tuple[bytes, tuple[int, ...]]  # A statement, and the types of its parameters.


class Silence(psycopg.OperationalError):
    """The connection is open, and the server is neither answering nor working on an answer."""

    def __init__(self, since: float) -> None:
        super().__init__("the server stopped answering")
        self.since = since


class Stale(Exception):
    """What the transaction assumed was wrong, and it has changed nothing."""


class MustWait(Exception):
    """The transaction needs an answer, and may not wait. Nothing of it has been sent."""


class Assumed(NamedTuple):
    """What a transaction takes for granted, in place of asking."""

    check: Iterable[Row]  # A query whose answer is true if any of it is wrong.
    now: int
    uids: range


@dataclass(slots=True)
class TransactionId:
    value: str = ""  # Until the transaction has committed.


class _Answer:
    __slots__ = ("_session", "rows")

    def __init__(self, session: "PostgresSession") -> None:
        self._session = session
        self.rows: list[Row] | None = None

    def __iter__(self) -> Iterator[Row]:
        if self.rows is None:
            self._session.sync()
        return iter(self.rows or ())


class PostgresSession:
    def __init__(
        self,
        target: Target,
        clock: Callable[[], int] | None,
        closed: threading.Event,
        beside: psycopg.Connection[Any] | None = None,
    ) -> None:
        """`beside` is a silent connection that this one is opened to ask about."""
        self.connection = target.connect(beside)
        self._pid = os.getpid()
        self._target = target
        self._may_ask = beside is None
        # Of the latest transaction.
        self.wrote = False
        self.transaction_id = TransactionId()
        self.assumed: Assumed | None = None
        self.was_stale = False  # The latest check failed.
        self.next_uid: int | None = None  # Known while no other connection is taking uids.
        self._last_uid = 0
        self._is_checked = self._is_configured = False
        self._offset = (time.time_ns() - time.monotonic_ns()) // 1000  # To the server's clock.
        self.may_wait = True
        self.direct = False
        self._schema = target.schema
        self._clock = clock
        self._closed = closed
        self._loader = Transformer(self.connection)
        self._queue: list[tuple[_Signature, list[bytes | None], _Answer]] = []
        # Whose each result will be: a query's, or that of a statement being prepared.
        self._expected: list[_Answer | _Signature] = []
        self._results: list[PGresult] = []
        self._unread_batches = 0
        self._queued_bytes = 0
        self._prepared: dict[_Signature, bytes] = {}
        self._names = count()
        try:
            self.query(presence.HOLD, target.lock_key, self.connection.info.backend_pid)
            # A pooler makes up the process id that it announces. Behind one, nothing that lasts
            # longer than a transaction is safe.
            [(pid, self.standby)] = self.query("SELECT pg_backend_pid(), pg_is_in_recovery()")
            self.direct = pid == self.connection.info.backend_pid
        except BaseException:
            self.close()
            raise

    def begin(self, statement: str, settings: str) -> None:
        """`settings` never varies. Its parameter says whether they end with the transaction."""
        if self.direct and not self._is_configured:
            list(self.query(settings, "false"))
            self._is_configured = True
        self.wrote, self.transaction_id = False, TransactionId()
        self.assumed, self._is_checked = None, False
        self.query(statement)
        if not self.direct:
            self.query(settings, "true")

    def query(self, sql: str, *params: Any, rows: Collection[Row] | None = None) -> Iterable[Row]:
        return self._enqueue(sql, params, rows, False)

    def _enqueue(
        self, sql: str, params: tuple[Any, ...], rows: Collection[Row] | None, unless_stale: bool
    ) -> Iterable[Row]:
        if rows is not None and not rows:
            return ()
        if self._queued_bytes > _QUEUE_BYTES:
            self.sync()
        one_row = rows is not None and len(rows) == 1
        text, kinds = dialect.translate(sql, self._schema, one_row, unless_stale)
        oids, values = dialect.bind(params, kinds, rows)
        answer = _Answer(self)
        self._queue.append(((text, oids), values, answer))
        self._queued_bytes += sum(map(len, filter(None, values)))
        return answer

    def execute(self, sql: str, *params: Any, rows: Collection[Row] | None = None) -> None:
        if self.assumed is not None and not self._is_checked:
            self.sync()  # Unlike a `change`, this would take effect even if the check had failed.
        self.wrote = True
        self.query(sql, *params, rows=rows)

    def change(self, statement: Statement, rows: Collection[Row]) -> None:
        self.wrote = True
        self._enqueue(dialect.shared_sql(statement, len(rows) == 1), (), rows, True)

    def stream(self, sql: str) -> Iterator[Row]:
        self.sync()
        text, _ = dialect.translate(sql, self._schema)
        pgconn = self.connection.pgconn
        pgconn.send_query_params(text, None, result_format=Format.BINARY)
        pgconn.set_single_row_mode()
        loader = Transformer(self.connection)
        first = True
        while (result := self._next_result()) is not None:
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
            loader.set_pgresult(result, set_loaders=first)
            first = False
            yield from loader.load_rows(0, result.ntuples, tuple)

    def now(self) -> int:
        if self.assumed is not None:
            return self.assumed.now
        if self._clock is not None:
            self.sync()  # The time must be read after the locks are held.
            return self._clock()
        asked = time.monotonic_ns() // 1000
        now: int = scalar(self.query(CLOCK))
        answered = time.monotonic_ns() // 1000
        self._offset = min(max(self._offset, now - answered), now - asked)
        return now

    def estimate_now(self) -> tuple[int, bool]:
        """The time without asking, and whether it is that of the server's clock."""
        if self._clock is not None:
            return self._clock(), False
        return time.monotonic_ns() // 1000 + self._offset, True

    def new_uids(self, count: int) -> Iterable[Row]:
        if self.assumed is not None and (uids := self.assumed.uids):
            self.assumed = self.assumed._replace(uids=range(0))
            return self._noting_uids([(uid,) for uid in uids])
        return self._noting_uids(self.query(_UIDS, count))

    def _noting_uids(self, rows: Iterable[Row]) -> Iterator[Row]:
        uids = [*rows]
        (last,) = uids[-1]
        self.next_uid = last + 1 if last == self._last_uid + len(uids) else None
        self._last_uid = last
        yield from uids

    def end(self, verb: str) -> None:
        """COMMIT or ROLLBACK."""
        self.query(verb)
        self.sync()

    def end_reading(self) -> None:
        """ROLLBACK, whose answer is left for the next round trip to read."""
        if self._queue:
            self.sync()
        self.query("ROLLBACK")
        self._send()

    def discard(self) -> None:
        """Drop what has not been sent."""
        self._queue.clear()
        self._queued_bytes, self.assumed = 0, None

    def abort(self) -> None:
        self.discard()
        if self.connection.pgconn.transaction_status != TransactionStatus.IDLE:
            self.end("ROLLBACK")

    def close(self) -> None:
        if self._pid == os.getpid():  # In a forked child it would end the parent's session.
            if self._unread_batches:
                with suppress(psycopg.Error):  # With input unread, closing resets the connection.
                    self.connection.pgconn.consume_input()
            self.connection.close()

    def sync(self) -> None:
        """Make one round trip for all that is waiting, and raise the first error."""
        if self._queue:
            if not self.may_wait:
                raise MustWait
            self._send()
        elif not self._expected:
            return
        self._receive(wait=True)
        expected, results, self._expected, self._results = self._expected, self._results, [], []
        self.connection.pgconn.exit_pipeline_mode()
        failure = None
        for owner, result in zip(expected, results, strict=True):
            status = result.status
            if status == ExecStatus.FATAL_ERROR:
                failure = failure or error_from_result(result)
            if not isinstance(owner, _Answer):
                if status != ExecStatus.COMMAND_OK:
                    del self._prepared[owner]
            elif status == ExecStatus.TUPLES_OK and result.ntuples:
                self._loader.set_pgresult(result)
                owner.rows = self._loader.load_rows(0, result.ntuples, tuple)
            else:
                owner.rows = []
        self._loader.set_pgresult(None)
        if self.assumed is not None and not self._is_checked:
            self._is_checked, self.was_stale = True, bool(scalar(self.assumed.check))
            if self.was_stale:
                self.next_uid = None
                raise Stale
        if failure is not None:
            raise failure

    def succeeds_within(self, milliseconds: int) -> bool:
        """Send all that is waiting. After True, `sync` needs no wait and meets no error."""
        self._send()
        poller = select.poll()
        poller.register(self.connection.pgconn.socket, select.POLLIN)
        poller.poll(milliseconds)
        self.connection.pgconn.consume_input()
        self._receive(wait=False)
        failed = any(result.status == ExecStatus.FATAL_ERROR for result in self._results)
        return not (self._unread_batches or failed)

    def _send(self) -> None:
        pgconn = self.connection.pgconn
        pgconn.enter_pipeline_mode()
        queue, self._queue, self._queued_bytes = self._queue, [], 0
        expected = self._expected
        for signature, values, answer in queue:
            text, oids = signature
            formats = [Format.BINARY] * len(values)
            if self.direct:
                if (name := self._prepared.get(signature)) is None:
                    name = self._prepared[signature] = b"perdure_%d" % next(self._names)
                    pgconn.send_prepare(name, text, oids)
                    expected.append(signature)
                pgconn.send_query_prepared(name, values, formats, Format.BINARY)
            else:
                pgconn.send_query_params(text, values, oids, formats, Format.BINARY)
            expected.append(answer)
        pgconn.pipeline_sync()
        self._unread_batches += 1

    def _receive(self, wait: bool) -> None:
        pgconn = self.connection.pgconn
        while self._unread_batches:
            if not pgconn.is_busy():
                result = pgconn.get_result()
            elif wait:
                result = self._next_result()
            else:
                return
            if result is None:  # It ends each statement's results.
                if pgconn.status != ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == ExecStatus.PIPELINE_SYNC:
                self._unread_batches -= 1
            else:
                self._results.append(result)

    def _next_result(self) -> PGresult | None:
        pgconn = self.connection.pgconn
        while pgconn.is_busy():
            events = select.POLLIN | (select.POLLOUT * pgconn.flush())
            if pgconn.is_busy():  # `flush` may have read the answer already.
                self._wait(events)
                pgconn.consume_input()
        return pgconn.get_result()

    def _wait(self, events: int) -> None:
        poller = select.poll()
        poller.register(self.connection.pgconn.socket, events)
        since = time.monotonic()
        while not poller.poll(_WAIT_MILLISECONDS):
            if self._closed.is_set():
                raise psycopg.OperationalError("the store was closed")
            if time.monotonic() > since + SILENCE_SECONDS:
                if not self._is_working() and not poller.poll(_WAIT_MILLISECONDS):
                    self._target.silent_backends.add(self.connection.info.backend_pid)
                    raise Silence(since)
                since = time.monotonic()

    def _is_working(self) -> bool:
        if not self._may_ask:
            return False
        pid = self.connection.info.backend_pid if self.direct else 0
        silent = ",".join(map(str, list(self._target.silent_backends)))
        try:
            with closing(PostgresSession(self._target, None, self._closed, self.connection)) as db:
                if scalar(db.query(_IS_WORKING, pid, f"{{{silent}}}")):
                    return True
                list(db.query(_END_WAIT, pid))
                return False
        except (Silence, ConnectionTimeout):
            return False
        except psycopg.OperationalError:  # A refusal, such as "too many clients", shows life.
            return True
