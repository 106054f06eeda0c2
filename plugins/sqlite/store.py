"""One connection that writes and one that reads, on a file that other processes may share."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Final, TypeVar

from perdure.journal.errors import StoreError
from perdure.journal.notices import Receipt
from perdure.journal.store import LocalStore, StoreOptions, Table
from perdure.journal.writes import Beat, Fetch, Poll, Write
from perdure.plugins.address import MEMORY
from perdure.plugins.sql import commit, transfer
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.migrations import runner
from perdure.plugins.sql.schema import FORMAT
from perdure.plugins.sql.session import Presence, Session
from perdure.plugins.sql.store import SqlStore
from perdure.plugins.sqlite import files, forks
from perdure.plugins.sqlite.layout import SqliteLayout
from perdure.plugins.sqlite.locks import WorkerLocks, WriteLock
from perdure.plugins.sqlite.session import SqliteSession, system_clock

T = TypeVar("T")

_FAILURES: Final = (sqlite3.Error, OSError, OverflowError, UnicodeError)
# A COMMIT that fails in these ways has not written its last frame, so no recovery can find it.
_NOT_WRITTEN: Final = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
# What these change is void once the machine has gone down, so it is not worth an fsync.
_PASSING: Final = (Poll, Fetch, Beat)
_PAGE_BYTES: Final = 2048  # Of a new file. A commit writes the whole of each page that it touches.
_WAL_BYTES: Final = 4 << 20
_WAL_BYTES_KEPT: Final = 16 << 20
_CACHE_KIB: Final = 16 << 10


class _Busy(Exception):
    """Another writer has the database, and the caller will not wait."""


class SqliteStore(SqlStore, LocalStore):
    def __init__(self, path: str, options: StoreOptions) -> None:
        if not path or "\0" in path:
            raise StoreError(f"A store is a path, {MEMORY!r} or a URL, not {path!r}.")
        files.require_version()
        self._path = path = path if path == MEMORY else os.path.realpath(path)
        self._pid = os.getpid()
        self._options = options
        self._clock = options.clock or system_clock
        self._closed = False
        self._durable: bool | None = None
        self._changed = False
        self._version = 0
        self._writing = self._reading = threading.RLock()
        if path != MEMORY:
            forks.close_inherited(path)
            self._writing = forks.guard(path, threading.RLock())
            self._reading = forks.guard(path, threading.RLock())
            if options.create and not options.read_only:
                files.create_private(path)
        self._file_lock: WriteLock | None = None
        self.presence = Presence()
        with self._writing, ExitStack() as resources, self._explained():
            if path == MEMORY:
                self._writer = self._reader = self._connect(resources, "memory")
            else:
                self._open_file(resources)
            self._ledger = Ledger(self._writer, options.admit, self.presence)
            layout = SqliteLayout(self._writer, self._path, self._write)
            if self._patiently(layout.stored_format) < FORMAT:
                runner.migrate(layout, self._path, self.presence, read_only=options.read_only)
            self._patiently(self._notice_others)
            self._changed = False
            self._resources = resources.pop_all()

    def _open_file(self, resources: ExitStack) -> None:
        path, options = self._path, self._options
        is_protected = os.path.exists(path) and not os.access(path, os.W_OK, effective_ids=True)
        if is_protected and not options.read_only:
            raise StoreError(f"SQLite store {path} is read-only. Check its permissions.")
        found = self._patiently(lambda: files.inspect(path))
        if not found and (options.read_only or not options.create):
            raise StoreError(f"There is no perdure store at {path}. Check the path.")
        if not options.read_only:
            self._file_lock = resources.enter_context(closing(WriteLock(path)))
        self.presence = resources.enter_context(closing(WorkerLocks(path)))
        self._writer = self._connect(resources, "ro" if options.read_only else "rwc")
        if not options.read_only:
            self._patiently(self._configure)
        # Opened last, so closed first: only the writer can tidy away the WAL.
        self._reader = self._connect(resources, "ro")
        # A connection joins the WAL at its first read, and `forks` relies on the reader's having.
        self._patiently(lambda: files.stored_format(self._reader.connection, path))

    def _connect(self, resources: ExitStack, mode: str) -> SqliteSession:
        connection = files.connect(self._path, mode)
        forks.track(connection, self._path, read_only=mode == "ro")
        resources.callback(forks.close, connection)
        return SqliteSession(connection, self._clock)

    def _configure(self) -> None:
        self._set_durable(self._options.durability == "full")
        for pragma in (
            f"page_size = {_PAGE_BYTES}",
            f"wal_autocheckpoint = {_WAL_BYTES // _PAGE_BYTES}",
            "fullfsync = ON",
            f"journal_size_limit = {_WAL_BYTES_KEPT}",
            "busy_timeout = 0",  # `_patiently` does the waiting, when there may be any.
            f"cache_size = -{_CACHE_KIB}",
            "secure_delete = FAST",  # Some builds would otherwise rewrite every page that is freed.
        ):
            self._writer.query(f"PRAGMA {pragma}")
        if self._writer.query("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"SQLite cannot use a WAL for {self._path}. Put it on a local disk.")

    # Writing

    def commit(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        self._require_writable()
        durable = not all(type(write) in _PASSING for write in writes)
        return self._write(lambda: commit.apply(self._ledger, worker, writes), durable=durable)

    def commit_now(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt | None:
        self._require_writable()
        try:
            return self._write(lambda: commit.apply(self._ledger, worker, writes), wait=False)
        except _Busy:
            return None

    def load(self, tables: Iterable[Table]) -> None:
        self._require_writable()
        self._write(lambda: transfer.load(self._writer, tables))

    def _write(self, action: Callable[[], T], wait: bool = True, durable: bool = True) -> T:
        file_lock = self._file_lock
        if not self._writing.acquire(wait):
            raise _Busy
        try:
            self._require_open()
            if file_lock is not None and not file_lock.acquire(wait):
                self._require_open()
                raise _Busy
            try:
                self._set_durable(durable and self._options.durability == "full")
                self._patiently(self._begin, wait)
                if file_lock is not None:
                    self._notice_others()
                result = action()
                self._end()
                return result
            except BaseException:
                self._ledger.abandon()
                self._writer.connection.rollback()
                raise
            finally:
                if file_lock is not None:
                    file_lock.release()
        except _FAILURES as error:
            raise files.explain(self._path, error) from error
        finally:
            self._writing.release()

    def _set_durable(self, durable: bool) -> None:
        if durable != self._durable:
            self._writer.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable

    def _begin(self) -> None:
        self._writer.run("BEGIN IMMEDIATE")

    def _end(self) -> None:
        try:
            self._writer.run("COMMIT")
        except sqlite3.Error as error:
            uncertain = files.error_code(error) not in _NOT_WRITTEN
            raise files.explain(self._path, error, uncertain=uncertain) from error

    def _notice_others(self) -> None:
        """The writer's `data_version` moves with every commit but its own."""
        [(version,)] = self._writer.run("PRAGMA data_version").fetchall()
        if version != self._version:
            self._version, self._changed = version, True
            self._ledger.forget()

    def changed(self) -> bool:
        self._require_own()
        if self._writing.acquire(blocking=False):  # Otherwise the commit under way will look.
            try:
                self._notice_others()
            except sqlite3.Error:
                self._changed = True  # The read that this prompts will report it.
            finally:
                self._writing.release()
        if not self._changed:
            return False
        self._changed = False
        return True

    # Reading

    def now(self) -> int:
        return self._clock()

    def _read(self, read: Callable[[Session], T]) -> T:
        def attempt() -> T:
            self._reader.run("BEGIN")
            try:
                return read(self._reader)
            finally:
                self._reader.connection.rollback()

        self._require_own()
        with self._reading, self._explained():
            self._require_open()
            return self._patiently(attempt)

    @contextmanager
    def _snapshot(self) -> Iterator[Session]:
        self._require_own()
        in_use = forks.guard(self._path, threading.Lock())
        with in_use, ExitStack() as resources, self._explained():
            self._require_open()
            db = self._connect(resources, "ro")
            if self._path == MEMORY:
                with self._writing:
                    self._writer.connection.backup(db.connection)
            db.run("BEGIN")
            self._patiently(lambda: db.query("SELECT count(*) FROM sqlite_master"))
            yield db

    def check(self) -> list[str]:
        with self._snapshot() as db:
            damage = [line for (line,) in db.query("PRAGMA integrity_check") if line != "ok"]
        return [f"The file is damaged: {line}." for line in damage] or super().check()

    # Both

    def _patiently(self, action: Callable[[], T], wait: bool = True) -> T:
        """Wait for as long as another program holds the database, or until `close`."""
        while True:
            try:
                return action()
            except sqlite3.OperationalError as error:
                if not files.is_busy(error):
                    raise
            if not wait:
                raise _Busy
            self._require_open()
            time.sleep(0.001)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise files.explain(self._path, error) from error

    def _require_open(self) -> None:
        if self._closed:
            raise StoreError(f"SQLite store {self._path} is closed.")

    def _require_own(self) -> None:
        if self._pid != os.getpid():
            raise StoreError(f"SQLite store {self._path} was opened before a fork. Open it again.")

    def _require_writable(self) -> None:
        self._require_own()
        if self._options.read_only:
            raise StoreError(f"SQLite store {self._path} was opened read-only.")

    def close(self) -> None:
        """Needs no file lock: SQLite checkpoints on closing only if no other connection is open."""
        if self._pid != os.getpid():
            return
        self._closed = True
        if self._file_lock is not None:
            self._file_lock.interrupt()
        with self._writing, self._reading, self._explained():
            self._resources.close()
