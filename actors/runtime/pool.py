"""Running functions in other threads for the event loop."""

import math
import queue
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Final, Generic, TypeAlias

import anyio
import anyio.to_thread

from perdure.journal.errors import RuntimeClosed
from perdure.journal.generics import T
from perdure.runtime.backend import Backend, Scope

_KEPT: Final = 1  # Seconds for which an idle thread waits for another call.

# The calls for one thread. With None, it ends if it is idle.
_Calls: TypeAlias = "queue.SimpleQueue[Call[Any] | None]"


class Call(Generic[T]):
    """A function that another thread runs for the event loop."""

    __slots__ = ("function", "_backend", "done", "_value", "_errors")

    _value: T

    def __init__(self, function: Callable[[], T], backend: Backend) -> None:
        self.function: Callable[[], T] | None = function  # None once nobody wants it run.
        self._backend, self.done = backend, backend.event()
        self._errors: list[BaseException] = []

    def run(self) -> None:
        if (function := self.function) is not None:
            try:
                self._value = function()
            except BaseException as error:
                self._errors.append(error)
            self._backend.post(self.done.set)

    def fail(self, error: Exception) -> None:
        """On the loop, in place of `run`."""
        self._errors.append(error)
        self.done.set()

    async def outcome(self) -> T:
        await self.done.wait()
        if self._errors:
            raise self._errors.pop()  # Kept, the error and its traceback would form a cycle.
        return self._value


class Pool:
    """Threads for users' functions. They are anyio's, so that `anyio.from_thread` works in them.

    Getting a thread from anyio takes longer than a short function does, so each serves many calls.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._limiter = anyio.CapacityLimiter(math.inf)  # `max_activities` is the only limit.
        self._idle: dict[_Calls, bool] = {}  # Whoever removes a thread decides what it does next.
        self._scopes: set[Scope] = set()
        self._closed = False

    async def run(self, function: Callable[[], T]) -> T:
        """If the caller is cancelled, a function that has begun is left to end."""
        call = Call(partial(copy_context().run, function), self._backend)
        try:
            calls, _ = self._idle.popitem()
        except KeyError:
            self._backend.detach(self._add_thread, calls := queue.SimpleQueue())
        calls.put(call)
        try:
            return await call.outcome()
        finally:
            call.function = None

    def close(self) -> None:
        self._closed = True
        for scope in self._scopes:
            scope.cancel()

    async def _add_thread(self, calls: _Calls) -> None:
        self._scopes.add(scope := self._backend.cancel_scope())
        try:
            if self._closed:
                raise RuntimeClosed("the runtime has been closed")
            with scope:
                await anyio.to_thread.run_sync(
                    self._serve, calls, abandon_on_cancel=True, limiter=self._limiter
                )
        except Exception as error:  # No thread was started.
            if first := calls.get_nowait():
                first.fail(error)
        finally:
            calls.put(None)
            self._scopes.remove(scope)
            self._backend.leave()

    def _serve(self, calls: _Calls) -> None:
        while True:
            try:
                call = calls.get(timeout=_KEPT)
            except queue.Empty:
                call = None
            if call is not None:
                call.run()
                call, self._idle[calls] = None, True
            elif self._idle.pop(calls, False):
                return
