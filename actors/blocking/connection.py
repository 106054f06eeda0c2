"""A client on a thread of its own, which opens at the first call and again after a fork."""

from __future__ import annotations

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager
from functools import cache
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakSet

# Register SQLite's fork hook before ours, so that stores are locked after idle clients close.
import perdure.plugins.sqlite.forks  # noqa: F401
from perdure.blocking.bridge import Bridge, Link, Timeout, Work
from perdure.blocking.direct import Direct
from perdure.definitions.places import refuse_client_in_actor
from perdure.journal.errors import PerdureError, RuntimeClosed
from perdure.journal.generics import T

if TYPE_CHECKING:
    from perdure.client.client import Client

Connect: TypeAlias = Callable[[], AbstractAsyncContextManager["Client"]]


class Connection(Link):
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._lock = threading.RLock()
        self._loop: _ClientThread | None = None
        self._callers = 0
        self._closed = False
        _CONNECTIONS.add(self)

    def call(self, work: Work[T], timeout: Timeout = None, brief: bool = False) -> T:
        refuse_client_in_actor()
        with self._lock:
            if self._closed:
                raise RuntimeClosed("the client has been closed")
            if self._loop is None or self._loop.failed():
                self._loop = _ClientThread(self._connect)
            loop = self._loop
            self._callers += 1
        try:
            return _result(loop.bridge).call(work, timeout, brief)
        finally:
            with self._lock:
                self._callers -= 1

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def __del__(self) -> None:
        if self._loop is not None:
            self._loop.stop()  # No join: the collector may be running on the loop's thread.

    def _disconnect(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.stop()
            loop.join()

    def before_fork(self) -> None:
        """An idle client closes first, so that the child inherits no thread or connection."""
        self._lock.acquire()
        if not self._callers:
            self._disconnect()

    def after_fork(self, in_child: bool) -> None:
        if in_child and self._loop is not None:
            _INHERITED.append(self._loop)
            self._loop = None
        if in_child:
            self._callers = 0
            self._lock = threading.RLock()
        else:
            self._lock.release()


class _ClientThread:
    def __init__(self, connect: Connect) -> None:
        self.bridge: Future[Bridge] = Future()
        self._stopping: Future[None] = Future()
        self.join = _start(self._serve(connect))

    def failed(self) -> bool:
        return self.bridge.done() and self.bridge.exception() is not None

    def stop(self) -> None:
        self._stopping.set_result(None)

    async def _serve(self, connect: Connect) -> None:
        try:
            async with connect() as client:
                direct = None if _has_gevent() else Direct(client)
                self.bridge.set_result(Bridge(client, direct))
                await asyncio.wrap_future(self._stopping)
                if direct is not None:
                    direct.close()
        except Exception as error:
            if not self.bridge.done():
                self.bridge.set_exception(error)
            elif not isinstance(error, PerdureError):  # A crash is logged, and raised by calls.
                raise


def _has_gevent() -> bool:
    """Whether threads are greenlets, which a call that ran in one of them would all hold up."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def _start(main: Coroutine[None, None, None]) -> Callable[[], object]:
    """Run `main` on another thread, and return a function that waits for its end."""
    if not _has_gevent():
        thread = threading.Thread(target=asyncio.run, args=[main], daemon=True)
        thread.name = "perdure-client"
        thread.start()
        return thread.join
    started: Future[Future[None]] = Future()
    _loop_beside_gevent(os.getpid()).add_done_callback(
        lambda loop: started.set_result(asyncio.run_coroutine_threadsafe(main, loop.result()))
    )
    return lambda: _result(_result(started))


def _result(future: Future[T]) -> T:
    while not future.done():
        wait([future], 1)  # gevent takes a wait for another thread, with no timeout, for deadlock.
    return future.result()


@cache
def _loop_beside_gevent(pid: int) -> Future[asyncio.AbstractEventLoop]:
    """One event loop for all of a process's clients, on a thread of the operating system's.

    On a greenlet, the loop would seem to be running in every other greenlet too. And anyio shares
    its worker threads between loops, which fails once they are greenlets of different threads.
    """
    loop: Future[asyncio.AbstractEventLoop] = Future()

    async def idle() -> None:
        loop.set_result(asyncio.get_running_loop())
        await asyncio.Event().wait()

    sys.modules["gevent"].get_hub()  # Two threads that each make a first hub deadlock on an import.
    sys.modules["gevent.monkey"].get_original("_thread", "start_new_thread")(asyncio.run, (idle(),))
    return loop


_CONNECTIONS: WeakSet[Connection] = WeakSet()
_FORKING = threading.local()
_INHERITED: list[_ClientThread] = []  # Never closed: the connections are the parent's.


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
