"""File locks beside the database: one that queues writers, and one that shows each worker alive.

They are on files of their own, because closing any descriptor of the database itself would drop
the locks that SQLite holds on it.
"""

import fcntl
import hashlib
import os
import threading
import weakref
from contextlib import suppress
from io import FileIO

from perdure.plugins.sql.session import Presence

_files: weakref.WeakSet[FileIO] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    for file in list(_files):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)


def _track(descriptor: int) -> FileIO:
    file = FileIO(descriptor)
    _files.add(file)
    return file


def _open(path: str, flags: int = 0) -> FileIO:
    return _track(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | flags, 0o600))


def _create(path: str, database: str) -> FileIO:
    """Open a lock file, with the database's permissions and owner as far as this user may."""
    model = os.stat(database)
    file = _open(path, os.O_CREAT)
    with suppress(OSError):
        os.fchmod(file.fileno(), model.st_mode & 0o666)
        os.fchown(file.fileno(), model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
    return file


def _try_lock(file: FileIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class WriteLock:
    """Keeps two connections from writing or checkpointing at once.

    Before 3.51.3 SQLite can corrupt a WAL database if they do. It also wakes the next writer at
    once, where SQLite would sleep and try again. One thread uses it at a time, `interrupt` aside.
    """

    def __init__(self, database: str) -> None:
        self._file = _create(f"{database}-lock", database)
        self._woken = threading.Event()
        self._interrupted = False

    def acquire(self, wait: bool = True) -> bool:
        """Returns False if interrupted, or if it would have to wait and may not."""
        while not _try_lock(self._file, fcntl.LOCK_EX):
            self._woken.clear()
            if self._interrupted or not wait:
                return False
            # Nothing can interrupt flock, so a thread that can be left behind does the waiting.
            duplicate = _track(os.dup(self._file.fileno()))
            threading.Thread(target=self._wait, args=[duplicate], daemon=True).start()
            self._woken.wait()
        return True

    def _wait(self, duplicate: FileIO) -> None:
        try:
            with duplicate:
                fcntl.flock(duplicate, fcntl.LOCK_EX)
        finally:
            self._woken.set()

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def interrupt(self) -> None:
        self._interrupted = True
        self._woken.set()

    def close(self) -> None:
        self._file.close()


class WorkerLocks(Presence):
    """A worker holds a lock on its own file, which the kernel drops when the process dies."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._worker_files: dict[str, FileIO] = {}

    def _path(self, worker: str) -> str:
        return f"{self._database}-worker-{hashlib.sha256(worker.encode()).hexdigest()[:16]}"

    def arrive(self, worker: str) -> None:
        self.depart(worker)
        file = self._worker_files[worker] = _create(self._path(worker), self._database)
        fcntl.flock(file, fcntl.LOCK_EX)

    def depart(self, worker: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            os.unlink(self._path(worker))
        if (file := self._worker_files.pop(worker, None)) is not None:
            file.close()

    def vanished(self, worker: str) -> bool:
        try:
            with _open(self._path(worker)) as file:
                return _try_lock(file, fcntl.LOCK_SH)
        except FileNotFoundError:
            return True
        except PermissionError:  # Another user's worker. Its lease will tell.
            return False

    def close(self) -> None:
        for worker in list(self._worker_files):
            self.depart(worker)
