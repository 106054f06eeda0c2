"""Calls from any thread into a client on its event loop."""

from __future__ import annotations

import contextvars
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Final, Generic, TypeAlias

from perdure.blocking.direct import Direct, NeedsLoop
from perdure.client.client import Client, host_of
from perdure.definitions.places import refuse_client_in_actor
from perdure.journal.errors import RuntimeClosed, UsageError
from perdure.journal.generics import T
from perdure.journal.time import Duration, seconds
from perdure.runtime.backend import Scope

Timeout: TypeAlias = Duration | None
Work: TypeAlias = Callable[[Client], Awaitable[T]]

_CLOSED: Final = "the client or runtime has been closed"
_SNIFFIO_VARIABLE: Final = "current_async_library_cvar"  # Names the caller's loop, so not copied.
_CHECK_INTERVAL: Final = 0.5  # Seconds between checks that the client is still open.


class Link:
    """How a blocking handle reaches its client."""

    def call(self, work: Work[T], timeout: Timeout = None, brief: bool = False) -> T:
        """A `brief` call is one that `Direct` can make."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def iterate(
        self, source: Callable[[Client], AsyncIterator[T]], page: int, timeout: Timeout = None
    ) -> Iterator[T]:
        """Fetch `page` items in each call. `timeout` is for all of the calls together."""
        deadline = None if timeout is None else time.monotonic() + seconds(timeout)
        opened: tuple[Client, AsyncIterator[T]] | None = None

        async def take(client: Client) -> list[T]:
            nonlocal opened
            opened = opened or (client, source(client))
            if opened[0] is not client:
                raise RuntimeClosed("the process forked during this loop. Begin it again")
            items: list[T] = []
            async for item in opened[1]:
                items.append(item)
                if len(items) == page:
                    break
            return items

        while True:
            items = self.call(take, deadline and deadline - time.monotonic())
            yield from items
            if len(items) < page:
                return


class Bridge(Link):
    """Create it on the event loop of an open client. It works until that client closes."""

    def __init__(self, client: Client, direct: Direct | None = None) -> None:
        self._client = client
        self._host = host_of(client)
        self._direct = direct
        self._unfinished: set[_Call[Any]] = set()  # Also those whose callers have given up.
        self._interrupted: _Call[Any] | None = None  # The last direct call that was given up.
        self._thread = threading.get_ident()
        self._pid = os.getpid()

    def call(self, work: Work[T], timeout: Timeout = None, brief: bool = False) -> T:
        refuse_client_in_actor()
        if self._pid != os.getpid():
            raise RuntimeClosed(
                "an activity's client cannot cross a fork. In the child, use perdure.connect_sync"
            )
        host = self._host
        deadline = math.inf if timeout is None else time.monotonic() + seconds(timeout)
        if threading.get_ident() == self._thread and host.committer.closed is None:
            raise UsageError(
                "this blocking client would wait for the event loop that it is called on. "
                "Use it only in the thread of its plain `def` activity"
            )
        is_alone = not self._unfinished and host.committer.idle
        if brief and is_alone and timeout is None and self._direct is not None:
            with suppress(NeedsLoop):
                # On the main thread a signal's handler could raise while the store is locked.
                if threading.get_ident() != threading.main_thread().ident:
                    return self._direct.call(work)
                return self._wait(work, deadline, self._direct)
        return self._wait(work, deadline)

    def _wait(self, work: Work[T], deadline: float, direct: Direct | None = None) -> T:
        """Have the event loop make the call, or else the thread of `direct`."""
        host, call = self._host, _Call(work, self._client, self._unfinished)
        try:
            self._unfinished.add(call)
            if direct is not None:
                direct.post(partial(call.run_directly, direct))
            elif self._direct is not None and self._interrupted in self._unfinished:
                self._direct.post(partial(host.env.backend.post, partial(self._start, call)))
            elif host.committer.closed is None:
                host.env.backend.post(partial(self._start, call))
            while host.committer.closed is None or call.started:
                left = deadline - time.monotonic()
                if call.done.acquire(timeout=max(0, min(left, _CHECK_INTERVAL))):
                    return call.outcome()
                if left <= _CHECK_INTERVAL:
                    raise TimeoutError("timed out while waiting for the actor")
            raise RuntimeClosed(str(host.committer.closed)) from host.committer.closed.__cause__
        finally:
            if not call.finished:  # A timeout or Ctrl-C ended the wait.
                if direct is not None:
                    self._interrupted = call  # It may still write, so later calls queue behind it.
                host.env.backend.post(call.cancel)

    def close(self) -> None:
        raise UsageError("an activity's client belongs to its runtime, so do not close it")

    def _start(self, call: _Call[Any]) -> None:
        if self._host.committer.closed is None:
            call.started = True
            self._host.env.backend.detach(call.run)


class _Call(Generic[T]):
    __slots__ = (
        "done", "started", "finished",
        "_work", "_client", "_unfinished", "_context", "_cancelled", "_scope", "_value", "_error",
    )  # fmt: skip

    _value: T

    def __init__(self, work: Work[T], client: Client, unfinished: set[_Call[Any]]) -> None:
        self.done = threading.Lock()
        self.done.acquire()
        self.started = self.finished = False
        self._work = work
        self._client = client
        self._context = contextvars.copy_context()  # Carries the caller's trace.
        self._cancelled = False
        self._scope: Scope | None = None
        self._error: BaseException | None = RuntimeClosed(_CLOSED)  # Stands if it is cancelled.
        self._unfinished = unfinished

    def cancel(self) -> None:
        self._cancelled = True
        if not self.started:
            self._unfinished.discard(self)
        if self._scope is not None:
            self._scope.cancel()

    async def run(self) -> None:
        backend = host_of(self._client).env.backend
        try:
            for variable, value in self._context.items():
                if variable.name != _SNIFFIO_VARIABLE:
                    variable.set(value)
            if not self._cancelled:
                with backend.cancel_scope() as self._scope:
                    self._value, self._error = await self._work(self._client), None
        except Exception as error:
            self._error = error
        finally:
            backend.leave()
            self._finish()

    def run_directly(self, direct: Direct) -> None:
        self.started = True
        try:
            if not self._cancelled:
                self._value, self._error = self._context.run(direct.call, self._work), None
        except BaseException as error:
            self._error = error
        self._finish()

    def _finish(self) -> None:
        self._unfinished.discard(self)
        self.finished = True
        self.done.release()

    def outcome(self) -> T:
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # Break the cycle through the error's traceback.
