"""Running functions in other threads for the event loop."""

import math
import queue
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Final, Generic, TypeAlias

import anyio
import anyio.to_thread

from perdure.journal.errors import RuntimeClosed
from perdure.journal.generics import T
from perdure.runtime.backend import Backend, Scope

_KEPT: Final = 1  # Seconds for which an idle thread waits for another call.

# The calls for one thread, and then None.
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


class ThreadPool:
    """Threads for users' functions. They are anyio's, so that `anyio.from_thread` works in them.

    Getting a thread from anyio takes longer than a short function does, so each serves many calls.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._limiter = anyio.CapacityLimiter(math.inf)  # `max_activities` is the only limit.
        self._scopes: dict[_Calls, Scope] = {}  # Of the task that waits for each thread.
        # The idle ones among those. A thread ends by itself only if it is first to remove itself.
        self._idle: dict[_Calls, Scope] = {}
        self._closed = False

    async def run(self, function: Callable[[], T]) -> T:
        """If the caller is cancelled, a function that has begun is left to end, with its thread."""
        call = Call(partial(copy_context().run, function), self._backend)
        try:
            calls, _ = self._idle.popitem()
        except KeyError:
            self._backend.detach(self._add_thread, calls := queue.SimpleQueue())
        calls.put(call)
        try:
            return await call.outcome()
        finally:
            call.function, scope = None, self._scopes.get(calls)
            if scope is None:
                calls.put(None)
            elif call.done.is_set():
                self._idle[calls] = scope
            else:
                scope.cancel()

    def close(self) -> None:
        self._closed = True
        for scope in self._scopes.values():
            scope.cancel()

    async def _add_thread(self, calls: _Calls) -> None:
        scope = self._scopes[calls] = self._backend.cancel_scope()
        failure: Exception = RuntimeClosed("the runtime has been closed, so it starts no thread")
        try:
            if not self._closed:
                with scope:
                    await anyio.to_thread.run_sync(
                        self._serve, calls, abandon_on_cancel=True, limiter=self._limiter
                    )
        except Exception as error:  # No thread was started.
            failure = error
        finally:
            with suppress(queue.Empty):
                if untaken := calls.get_nowait():
                    untaken.fail(failure)
            del self._scopes[calls]
            self._idle.pop(calls, None)
            calls.put(None)
            self._backend.leave()

    def _serve(self, calls: _Calls) -> None:
        while True:
            try:
                call = calls.get(timeout=_KEPT)
            except queue.Empty:
                if self._idle.pop(calls, None) is None:
                    continue
                return
            if call is None:
                return
            call.run()
            del call  # Free its result before waiting for the next.
