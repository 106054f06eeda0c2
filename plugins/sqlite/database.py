"""One connection that writes and one that reads, on a file that other processes may share."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, Final

from perdure.journal.errors import StoreError
from perdure.journal.generics import T
from perdure.journal.hints import Changes
from perdure.journal.notices import Receipt
from perdure.journal.store import LocalStore, StoreOptions
from perdure.journal.writes import Write
from perdure.plugins.address import MEMORY
from perdure.plugins.sql.database import Database
from perdure.plugins.sql.migrations.steps import Step
from perdure.plugins.sql.session import Session
from perdure.plugins.sql.store import SqlStore
from perdure.plugins.sqlite import files, forks
from perdure.plugins.sqlite.hints import HintRing
from perdure.plugins.sqlite.locks import WorkerLocks, WriteLock
from perdure.plugins.sqlite.session import SqliteSession

_FAILURES: Final = (sqlite3.Error, OSError, OverflowError, UnicodeError)
# A COMMIT that fails in these ways has not written its last frame, so no recovery can find it.
_NOT_WRITTEN: Final = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
_PAGE_BYTES: Final = 2048  # Of a new file. A commit writes the whole of each page that it touches.
_WAL_BYTES: Final = 4 << 20
_CHECKPOINT_WHEN_FULL: Final = f"wal_autocheckpoint = {_WAL_BYTES // _PAGE_BYTES}"
_LARGE_BYTES: Final = _WAL_BYTES // 2  # So much of large values brings a checkpoint forward.
_WAL_BYTES_KEPT: Final = 16 << 20
_CACHE_KIB: Final = 16 << 10


class _Busy(Exception):
    """Another writer has the database, and the caller will not wait."""


class SqliteStore(SqlStore, LocalStore):
    """A `SqlStore` that also commits on the event loop."""

    def __init__(self, database: "SqliteDatabase", options: StoreOptions) -> None:
        super().__init__(database, replace(options, create=True))  # `database` enforces `create`.
        self._write_now = lambda action, durable: database.write(action, durable, False)

    def commit_now(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt | None:
        try:
            return self.commit_through(self._write_now, worker, writes, durable=True)
        except _Busy:
            return None


class SqliteDatabase(Database):
    def __init__(self, path: str, options: StoreOptions) -> None:
        if not path or "\0" in path:
            raise StoreError(f"A store is a path, {MEMORY!r} or a URL, not {path!r}.")
        files.require_version()
        path = path if path == MEMORY else os.path.realpath(path)
        super().__init__("SQLite", path)
        self._options = options
        self._durable: bool | None = None
        self._changed = self._others_wrote = False  # Since each was last asked about.
        self._version = 0
        self._writing = self._reading = threading.RLock()
        if path != MEMORY:
            forks.close_inherited(path)
            self._writing = forks.guard(path, threading.RLock())
            self._reading = forks.guard(path, threading.RLock())
            if options.create and not options.read_only:
                files.create_private(path)
        self._file_lock: WriteLock | None = None
        self._hints: HintRing | None = None
        self._checkpointer = threading.Thread()
        self._owes_checkpoint = False  # Then the next commit may not put it off again.
        with self._writing, ExitStack() as resources, self._explained():
            if path == MEMORY:
                self.writer = self.reader = self._connect(resources, "memory")
            else:
                self._open_file(resources)
            self._retry_while_busy(self._check_data_version)
            self._changed = False
            self._resources = resources.pop_all()
            self._open_hints()

    def _open_file(self, resources: ExitStack) -> None:
        path, options = self.location, self._options
        is_protected = os.path.exists(path) and not os.access(path, os.W_OK, effective_ids=True)
        if is_protected and not options.read_only:
            raise StoreError(f"SQLite store {path} is read-only. Check its permissions.")
        found = self._retry_while_busy(lambda: files.inspect(path))
        if not found and (options.read_only or not options.create):
            raise StoreError(f"There is no perdure store at {path}. Check the path.")
        if not options.read_only:
            self._file_lock = resources.enter_context(closing(WriteLock(path)))
        self.presence = resources.enter_context(closing(WorkerLocks(path)))
        self.writer = self._connect(resources, "ro" if options.read_only else "rwc")
        if not options.read_only:
            self._retry_while_busy(self._configure)
        # Opened last, so closed first: only the writer can tidy away the WAL.
        self.reader = self._connect(resources, "ro")
        # A connection joins the WAL at its first read, and `forks` relies on the reader's having.
        self._retry_while_busy(lambda: files.stored_format(self.reader.connection, path))

    def _open_hints(self) -> None:
        """A read-only store finds no ring until some writer has opened the file."""
        if self.location != MEMORY:
            with suppress(OSError, ValueError):
                ring = HintRing(f"{self.location}-lock", not self._options.read_only)
                self._hints = self._resources.enter_context(closing(ring))

    def _connect(self, resources: ExitStack, mode: str) -> SqliteSession:
        connection = files.connect(self.location, mode)
        forks.track(connection, self.location, read_only=mode == "ro")
        resources.callback(forks.close, connection)
        return SqliteSession(connection, self._options.clock)

    def _configure(self) -> None:
        self._set_durable(self._options.durability == "full")
        for pragma in (
            f"page_size = {_PAGE_BYTES}",
            _CHECKPOINT_WHEN_FULL,
            "fullfsync = ON",
            f"journal_size_limit = {_WAL_BYTES_KEPT}",
            "busy_timeout = 0",  # `_retry_while_busy` does any waiting.
            f"cache_size = -{_CACHE_KIB}",
            "secure_delete = FAST",  # Some builds would otherwise rewrite every page that is freed.
        ):
            self.writer.query(f"PRAGMA {pragma}")
        if self.writer.query("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(
                f"SQLite cannot use a WAL for {self.location}. Put it on a local disk."
            )

    def stored_format(self) -> int:
        with self._writing, self._explained():
            return self._retry_while_busy(
                lambda: files.stored_format(self.writer.connection, self.location)
            )

    def upgrade(self, steps: list[Step], format: int) -> None:
        files.upgrade(self.writer, steps, format)

    # Writing

    def write(self, action: Callable[[Session], T], durable: bool = True, wait: bool = True) -> T:
        file_lock = self._file_lock
        if not self._writing.acquire(wait):
            raise _Busy
        try:
            if self.closed.is_set() or (file_lock is not None and not file_lock.acquire(wait)):
                self.require_open()
                raise _Busy
            try:
                self._set_durable(durable and self._options.durability == "full")
                self._retry_while_busy(self._begin, wait)
                if file_lock is not None:
                    self._check_data_version()
                self.to_announce = True
                result = action(self.writer)
                is_large = self.writer.large_bytes >= _LARGE_BYTES
                if is_large and file_lock is not None and not self._owes_checkpoint:
                    self._end_and_checkpoint_later(file_lock)
                else:
                    self._end()
                    self._owes_checkpoint = False
                if self._hints is not None and self.to_announce:
                    self._hints.announce(self.to_announce)
                return result
            except BaseException:
                self.writer.rollback()
                raise
            finally:
                if file_lock is not None:
                    file_lock.release()
        except _FAILURES as error:
            raise files.explain(self.location, error) from error
        finally:
            self._writing.release()

    def _set_durable(self, durable: bool) -> None:
        if durable != self._durable:
            self.writer.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable

    def _begin(self) -> None:
        self.writer.run("BEGIN IMMEDIATE")

    def _end(self) -> None:
        try:
            self.writer.run("COMMIT")
        except sqlite3.Error as error:
            uncertain = files.error_code(error) not in _NOT_WRITTEN
            raise files.explain(self.location, error, uncertain=uncertain) from error

    def _end_and_checkpoint_later(self, file_lock: WriteLock) -> None:
        """A checkpoint takes as long as the commits that it folds in, so let the caller go on."""
        self.writer.query("PRAGMA wal_autocheckpoint = 0")
        try:
            self._end()
        finally:
            self.writer.query(f"PRAGMA {_CHECKPOINT_WHEN_FULL}")
        self.writer.large_bytes, self._owes_checkpoint = 0, True
        if not self._checkpointer.is_alive():
            self._checkpointer = threading.Thread(
                target=self._checkpoint, args=[file_lock], name="perdure-checkpoint", daemon=True
            )
            with suppress(RuntimeError):  # Python is exiting, or has no room for a thread.
                self._checkpointer.start()

    def _checkpoint(self, file_lock: WriteLock) -> None:
        """If this fails or another writer comes first, a later commit makes the checkpoint."""
        with self._writing, suppress(*_FAILURES):
            if not self.closed.is_set() and file_lock.acquire(wait=False):
                try:
                    self.writer.query("PRAGMA wal_checkpoint(PASSIVE)")
                    self._owes_checkpoint = False
                finally:
                    file_lock.release()

    def _check_data_version(self) -> None:
        """The writer's `data_version` moves with every commit but its own."""
        [(version,)] = self.writer.run("PRAGMA data_version").fetchall()
        if version != self._version:
            self._version = version
            self._changed = self._others_wrote = True

    def others_wrote(self) -> bool:
        answer, self._others_wrote = self._others_wrote, False
        return answer

    def changed(self) -> Changes:
        if self.pid != os.getpid():
            self.require_open()
        if self._hints is not None:
            return self._hints.heard()
        if self._writing.acquire(blocking=False):  # Otherwise the commit under way will look.
            try:
                self._check_data_version()
                if self._changed:
                    self._open_hints()
            except sqlite3.Error:
                self._changed = True  # The next read will report the error.
            finally:
                self._writing.release()
        if not self._changed:
            return False
        self._changed = False
        return True

    # Reading

    def now(self) -> int:
        return self.writer.now()

    def read(self, action: Callable[[Session], T]) -> T:
        def attempt() -> T:
            self.reader.run("BEGIN")
            try:
                return action(self.reader)
            finally:
                self.reader.rollback()

        with self._reading, self._explained():
            self.require_open()
            return self._retry_while_busy(attempt)

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        in_use = forks.guard(self.location, threading.Lock())
        with in_use, ExitStack() as resources, self._explained():
            self.require_open()
            db = self._connect(resources, "ro")
            if self.location == MEMORY:
                with self._writing:
                    self.writer.connection.backup(db.connection)
            db.run("BEGIN")
            self._retry_while_busy(lambda: db.query("SELECT count(*) FROM sqlite_master"))
            yield db

    def damage(self) -> list[str]:
        with self.snapshot() as db:
            damage = [line for (line,) in db.query("PRAGMA integrity_check") if line != "ok"]
        return [f"The file is damaged: {line}." for line in damage]

    # Both

    def _retry_while_busy(self, action: Callable[[], T], wait: bool = True) -> T:
        """Wait for as long as another program holds the database, or until `close`."""
        while True:
            try:
                return action()
            except sqlite3.OperationalError as error:
                if not files.is_busy(error):
                    raise
            if not wait:
                raise _Busy
            self.require_open()
            time.sleep(0.001)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise files.explain(self.location, error) from error

    def close(self) -> None:
        """Needs no file lock: SQLite checkpoints on closing only if no other connection is open."""
        if self._file_lock is not None:
            self._file_lock.interrupt()
        with self._writing, self._reading, self._explained():
            self._resources.close()
        if self._checkpointer.is_alive():
            self._checkpointer.join()
