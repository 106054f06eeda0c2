"""One attempt in progress, and how a cancel or a timeout reaches it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from perdure.journal.rows import Job
from perdure.runtime.backend import Backend, Scope
from perdure.runtime.current import ActivityContext
from perdure.runtime.environment import Environment


class NeverBegan(Exception):
    """The attempt was cancelled while it waited for a thread or a process."""


class Running:
    __slots__ = (
        "job", "task", "scope", "context", "on_cancel", "threaded", "waiting", "waited_until",
        "cancelled", "timed_out", "stopped", "abandoned", "described", "_backend",
    )  # fmt: skip

    task: object  # From `Backend.detach`.

    def __init__(self, job: Job, backend: Backend) -> None:
        self.job, self._backend = job, backend
        self.scope: Scope | None = None
        self.context: ActivityContext | None = None
        self.on_cancel: Callable[[], object] | None = None  # Set before `cancelled` is read.
        self.threaded = False
        self.waiting = False  # Its thread is held back. The timeout does not run meanwhile.
        self.waited_until: int | None = None  # By `Environment.elapsed`.
        self.cancelled = False  # For any of the three reasons below.
        self.timed_out = False
        self.stopped = False  # The job's actor has cancelled it.
        self.abandoned = False  # The worker has given up its claim, so no outcome is stored.
        # An error from another process, and how that process encoded the original.
        self.described: tuple[BaseException, bytes] | None = None

    def cancel(self) -> None:
        """Tell a thread to end, or kill a process."""
        self.cancelled = True
        if self.context is not None:
            self.context.cancelled = True
        if self.on_cancel is not None:
            self.on_cancel()

    def interrupt(self) -> None:
        """Stop waiting for the attempt. A coroutine is cancelled; a thread is left to end."""
        self.cancel()
        if self.context is not None:
            self.context.on_unshield = partial(self._backend.post, self._cancel_scope)
        self._cancel_scope()

    def _cancel_scope(self) -> None:
        if self.scope is not None and (self.abandoned or not self.is_shielded()):
            self.scope.cancel()

    def is_shielded(self) -> bool:
        return self.context is not None and bool(self.context.shields)


class Timeout:
    def __init__(self, running: Running, env: Environment, length: int) -> None:
        self._running, self._env, self._length = running, env, length
        self._alarm = env.after(length, self._ring)

    def _extension(self) -> int:
        """How much time is left once the alarm is due, because the attempt began late."""
        if self._running.waiting:
            return self._length
        began = self._running.waited_until
        return 0 if began is None else max(0, began + self._length - self._env.elapsed())

    def _ring(self) -> None:
        if left := self._extension():
            self._alarm = self._env.after(left, self._ring)
        else:
            self._running.timed_out = True
            self._running.interrupt()

    def is_overdue(self) -> bool:
        return self._env.is_overdue(self._alarm) and not self._extension()

    def cancel(self) -> None:
        self._env.cancel(self._alarm)


class Watched:
    """Marks an attempt as timed out if it overran by blocking the loop, so that no alarm rang."""

    def __init__(self, attempt: Awaitable[Any], timeout: Timeout, running: Running) -> None:
        steps = attempt.__await__()
        self._send, self.throw, self.close = steps.send, steps.throw, steps.close
        self._is_overdue = timeout.is_overdue
        self._running = running

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        in_time = not self._is_overdue()  # If already overdue, other code blocked the loop.
        try:
            return self._send(value)
        except Exception:  # The attempt has ended. A return raises `StopIteration`.
            self._running.timed_out |= in_time and self._is_overdue()
            raise
