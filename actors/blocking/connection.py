"""A client on a thread of its own, which opens at the first call and again after a fork."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, TypeAlias, TypeVar
from weakref import WeakSet

from perdure.blocking.bridge import Bridge, Link, Timeout
from perdure.definitions import refuse_client_in_actor
from perdure.journal.errors import PerdureError, RuntimeClosed

if TYPE_CHECKING:
    from perdure.runtime.client import Client

T = TypeVar("T")
Connect: TypeAlias = Callable[[], AbstractAsyncContextManager["Client"]]


class Connection(Link):
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._lock = threading.RLock()
        self._loop: _Loop | None = None
        self._callers = 0
        self._refusal = ""
        _CONNECTIONS.add(self)

    def call(self, work: Callable[[Client], Awaitable[T]], timeout: Timeout = None) -> T:
        refuse_client_in_actor()
        with self._lock:
            if self._refusal:
                raise RuntimeClosed(self._refusal)
            if self._loop is None or self._loop.failed():
                self._loop = _Loop(self._connect)
            loop = self._loop
            self._callers += 1
        try:
            return loop.bridge.result().call(work, timeout)
        finally:
            with self._lock:
                self._callers -= 1

    def close(self) -> None:
        with self._lock:
            self._refusal = self._refusal or "the client has been closed"
            self._disconnect()

    def __del__(self) -> None:
        if self._loop is not None:
            self._loop.stop()  # It cannot wait, as the collector may run on that very thread.

    def _disconnect(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.stop()
            loop.thread.join()

    def before_fork(self) -> None:
        """A database connection cannot cross a fork, so an idle one is closed first."""
        self._lock.acquire()
        if not self._callers:
            self._disconnect()

    def after_fork(self, in_child: bool) -> None:
        if in_child and self._loop is not None:
            _INHERITED.append(self._loop)
            self._loop = None
            self._refusal = (
                "this process was forked while another thread was using the client. Fork before "
                'starting threads, or use the "spawn" or "forkserver" start method'
            )
        if in_child:
            self._lock = threading.RLock()
        else:
            self._lock.release()


class _Loop:
    def __init__(self, connect: Connect) -> None:
        self.bridge: Future[Bridge] = Future()
        self._stopping: Future[None] = Future()
        self.thread = threading.Thread(
            target=asyncio.run, args=(self._serve(connect),), name="perdure-client", daemon=True
        )
        self.thread.start()

    def failed(self) -> bool:
        return self.bridge.done() and self.bridge.exception() is not None

    def stop(self) -> None:
        self._stopping.set_result(None)

    async def _serve(self, connect: Connect) -> None:
        try:
            async with connect() as client:
                self.bridge.set_result(Bridge(client))
                await asyncio.wrap_future(self._stopping)
        except Exception as error:
            if not self.bridge.done():
                self.bridge.set_exception(error)
            elif not isinstance(error, PerdureError):  # A crash is logged, and raised by calls.
                raise


_CONNECTIONS: WeakSet[Connection] = WeakSet()
_FORKING = threading.local()
_INHERITED: list[_Loop] = []  # Kept for ever: closing one would act on the parent's connection.


def _before_fork() -> None:
    _FORKING.connections = sorted(_CONNECTIONS, key=id)  # One order, so two forks cannot deadlock.
    for connection in _FORKING.connections:
        connection.before_fork()


def _after_fork(in_child: bool) -> None:
    for connection in vars(_FORKING).pop("connections"):
        connection.after_fork(in_child)


@atexit.register
def _close_all() -> None:
    for connection in list(_CONNECTIONS):
        connection.close()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(False),
    after_in_child=lambda: _after_fork(True),
)
