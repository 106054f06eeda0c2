"""Keeping a forked child from damaging a database that its parent has open.

SQLite records, for each process, which locks it holds on a file. A child inherits that record but
not the locks. So even a new connection in the child takes none, and the parent deletes the WAL
that the child is writing to. The record goes only when every inherited connection is closed, which
is safe only if none was in use at the fork.
"""

import ctypes
import os
import sqlite3
import threading
import time
from typing import Final, Protocol, TypeVar
from weakref import WeakKeyDictionary

from perdure.journal.errors import StoreError

WAIT_SECONDS = 2.0  # For connections to fall idle before a fork.


class _Lock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...
    def release(self) -> None: ...


L = TypeVar("L", bound=_Lock)

no_fork: Final = threading.Lock()  # Held during a fork. Never wait for anything while holding it.
_guards: Final[WeakKeyDictionary[_Lock, str]] = WeakKeyDictionary()
_acquired: Final[list[_Lock]] = []
# Each connection's path, and whether it is read-only.
_own: Final[dict[sqlite3.Connection, tuple[str, bool]]] = {}
_inherited: Final[dict[sqlite3.Connection, tuple[str, bool]]] = {}
_unusable: Final[set[str]] = set()


def guard(path: str, lock: L) -> L:
    """Have forks wait for `lock`, which is held whenever some connection to `path` is in use."""
    with no_fork:
        _guards[lock] = path
    return lock


def track(connection: sqlite3.Connection, path: str, read_only: bool) -> None:
    _own[connection] = path, read_only


def close(connection: sqlite3.Connection) -> None:
    if _own.pop(connection, None):
        connection.close()


def close_inherited(path: str) -> None:
    """Call before connecting to `path`."""
    if path in _unusable:
        raise StoreError(
            f"SQLite store {path} cannot be opened here, because this process was forked while its "
            'parent was in a long read or commit. Use the "spawn" or "forkserver" start method.'
        )
    with no_fork:
        # Writers first. The last connection to close folds in the WAL, unless it is read-only.
        for connection, (its_path, _) in sorted(_inherited.items(), key=lambda item: item[1]):
            if its_path == path:
                del _inherited[connection]
                connection.close()


def _before_fork() -> None:
    no_fork.acquire()
    deadline = time.monotonic() + WAIT_SECONDS
    for lock in list(_guards):
        if lock.acquire(timeout=max(0, deadline - time.monotonic())):
            _acquired.append(lock)


def _after_fork() -> None:
    while _acquired:
        _acquired.pop().release()
    no_fork.release()


def _in_child() -> None:
    _unusable.update(path for lock, path in _guards.items() if lock not in _acquired)
    for connection, (path, _) in _own.items():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))  # Or exiting would close it.
        if connection.in_transaction:
            _unusable.add(path)
    _inherited.update(_own)
    for collection in (_own, _guards, _acquired):
        collection.clear()
    no_fork.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
