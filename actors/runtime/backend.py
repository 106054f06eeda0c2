"""What anyio does not offer, written for asyncio and for trio."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any, NoReturn, Protocol, Self, cast

import anyio.lowlevel

from perdure.engine.mistakes import ForeignCall


class Scope(Protocol):
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> bool: ...
    def cancel(self) -> None: ...


class Flag(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class Backend:
    """The event loop that was running when this object was made."""

    def __init__(self) -> None:
        self._native: Any = anyio.lowlevel.current_token().native_token
        self.is_trio = not isinstance(self._native, asyncio.AbstractEventLoop)
        # anyio's event looks up the backend each time, which costs more than the event itself.
        self.event: Callable[[], Flag] = (
            sys.modules["trio"].Event if self.is_trio else partial(_Event, self._native)
        )
        self._blank = Context()
        self._tasks: set[asyncio.Task[None]] = set()

    def let_others_run(self) -> Awaitable[None]:
        """Ends once every task that is runnable now has had a turn."""
        return _two_checkpoints() if self.is_trio else asyncio.sleep(0)

    def post(self, callback: Callable[[], object]) -> None:
        """Call back on the loop, from any thread, without waiting as `anyio.from_thread` does."""
        try:
            if self.is_trio:
                self._native.run_sync_soon(callback)
            else:
                self._native.call_soon_threadsafe(callback, context=self._blank)
        except RuntimeError:  # The loop has ended, and with it whoever was waiting.
            pass

    def detach(self, main: Callable[..., Coroutine[Any, Any, None]], *args: object) -> Any:
        """Start a task outside the caller's task groups, cancel scopes and context variables.

        That lets a runtime be opened in one task and closed in another, and lets the host's own
        exception pass through without being wrapped in a group. It is also several times cheaper
        than anyio's `start_soon`. `main` must not raise, and never starts before this returns.
        Passing the result to `leave` and `cancel_scope` spares them looking up the current task.
        """
        if self.is_trio:
            return sys.modules["trio"].lowlevel.spawn_system_task(main, *args, context=Context())
        # Not `create_task`: the host's task factory could start it eagerly, inside the caller.
        task = asyncio.Task(main(*args), loop=self._native, name="perdure", context=Context())
        self._tasks.add(task)  # The loop's own reference is weak.
        return task

    def protect(self, task: Callable[..., object]) -> None:
        """Have Ctrl-C go to the host's main task. Trio raises it in whichever task is running."""
        if self.is_trio:
            sys.modules["trio"].lowlevel.enable_ki_protection(task)

    def leave(self, task: Any = None) -> None:
        """Drop the reference to the current detached task, which calls this last."""
        if not self.is_trio:
            self._tasks.discard(task or asyncio.current_task(self._native))

    def cancel_scope(self, task: Any = None) -> Scope:
        """A scope that cancels natively, so that an asyncio `finally` block can still await."""
        if self.is_trio:
            return cast(Scope, sys.modules["trio"].CancelScope())
        return _TaskScope(task or asyncio.current_task(self._native))


async def _two_checkpoints() -> None:
    """One is not enough, as trio runs each batch of tasks in any order."""
    await sys.modules["trio"].lowlevel.checkpoint()
    await sys.modules["trio"].lowlevel.checkpoint()


class _Event:
    """Like `asyncio.Event`, with no coroutine for each wait and no deque for each event."""

    __slots__ = ("_loop", "_waiters")

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._waiters: list[asyncio.Future[None]] | None = []  # None once it is set.

    def is_set(self) -> bool:
        return self._waiters is None

    def set(self) -> None:
        waiters, self._waiters = self._waiters, None
        for waiter in waiters or ():
            if not waiter.done():
                waiter.set_result(None)

    def wait(self) -> Awaitable[None]:
        waiter: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        if (waiters := self._waiters) is None:
            waiter.set_result(None)
        elif waiters and waiters[-1].done():  # A caller that keeps timing out leaves one future.
            waiters[-1] = waiter
        else:
            waiters.append(waiter)
        return waiter


class _TaskScope:
    __slots__ = ("_task", "_cancelled")

    def __init__(self, task: asyncio.Task[Any] | None) -> None:
        self._task, self._cancelled = task, False

    def __enter__(self) -> Self:
        return self

    def cancel(self) -> None:
        if self._task is not None and not self._cancelled:
            self._cancelled = self._task.cancel()

    def __exit__(self, kind: object, error: object, traceback: object, /) -> bool:
        self._task = None
        return self._cancelled and isinstance(error, asyncio.CancelledError)


class _NoLoop:
    def __getattr__(self, name: str) -> NoReturn:
        raise ForeignCall(name)


class Isolation:
    """While it is entered, actor code finds no event loop to start things on.

    Checking what a coroutine yields is not enough: `create_task` and cancel scopes yield nothing.
    Neither library has a public way to do this.
    """

    __slots__ = ("_loop", "_hooks", "_trio", "_task", "_asyncio_task")
    _loop: Any
    _asyncio_task: Any

    def __enter__(self) -> None:
        self._loop = loop = asyncio._get_running_loop()
        # From Python 3.14 the current task is found without asking for the loop.
        findable = _HAS_THREAD_TASK and loop and loop is not _NO_LOOP
        self._asyncio_task = findable and asyncio.current_task(loop)
        if self._asyncio_task:
            asyncio._leave_task(self._loop, self._asyncio_task)
        asyncio._set_running_loop(_NO_LOOP)
        # The host would finalise an abandoned async generator later, outside the actor.
        self._hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, None)
        core = sys.modules.get("trio._core._run")
        self._trio = vars(core.GLOBAL_RUN_CONTEXT) if core else {}
        self._task = self._trio.pop("task", None)

    def __exit__(self, *exception: object) -> None:
        if self._task is not None:
            self._trio["task"] = self._task
        sys.set_asyncgen_hooks(*self._hooks)
        asyncio._set_running_loop(self._loop)
        if self._asyncio_task:
            asyncio._enter_task(self._loop, self._asyncio_task)


_NO_LOOP: Any = _NoLoop()
_HAS_THREAD_TASK = sys.version_info >= (3, 14)
