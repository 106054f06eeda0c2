"""What an activity's code can learn about its own attempt, and record of it."""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import anyio.lowlevel

from perdure.journal import codec
from perdure.journal.errors import LimitError, UsageError
from perdure.journal.limits import Limits
from perdure.journal.rows import Job
from perdure.journal.signature import source_of
from perdure.plugins.hookspecs import Attempt
from perdure.plugins.retry import Retry
from perdure.runtime.progress import Recorder
from perdure.runtime.steps import STEP, Step


class Surroundings(Protocol):
    """The worker, or the process of the pool, in which an attempt runs."""

    deps: Any
    limits: Limits

    def client(self, blocking: bool) -> Any: ...
    def now(self) -> int: ...
    def recorder(self, context: "ActivityContext") -> Recorder: ...
    async def in_thread(self, function: Callable[[], Any]) -> Any: ...


class ActivityContext(Attempt):
    """What `current_activity()` gives. `perdure.ActivityContext` describes it."""

    # An instance sets these only when they change, which makes it quicker to create.
    job: Job  # Only in the worker.
    function: Callable[..., Any] | None = None  # The activity's. None in a process.
    recording: Any = None  # Its `Recorder`, once it has needed one.
    on_unshield: Callable[[], object] | None = None  # Set before `shields` is read.
    saw_cancel = _cancelled = False
    _items = 0
    _stream: object = None  # The last name to be checked.

    def __init__(
        self,
        name: str,
        actor_id: str,
        attempt: int,
        key: str,
        retry: Retry | None,
        trace: str,
        around: Surroundings,
        blocking: bool,
    ) -> None:
        self.name, self.actor_id, self.attempt, self._key = name, actor_id, attempt, key
        self.retry, self.trace, self.around, self.blocking = retry, trace, around, blocking
        self.shields: list[None] = []  # Not a count, because threads change it without a lock.
        self._keys: dict[str, object] = {}  # Of the steps so far.

    @property
    def cancelled(self) -> bool:
        """A thread cannot be stopped, so a long one should poll this."""
        self.saw_cancel = self._cancelled
        return self.saw_cancel

    @cancelled.setter
    def cancelled(self, value: bool) -> None:
        self._cancelled = value

    @property
    def idempotency_key(self) -> str:  # type: ignore[override]
        step = STEP.get()
        return self._key if step is None else f"{self._key}-{step.digest}"

    @property
    def client(self) -> Any:
        step = STEP.get()
        return self.around.client(self.blocking or (step is not None and step.in_thread))

    @property
    def deps(self) -> Any:
        return self.around.deps

    @property
    def claim(self) -> int:
        """Higher each time that a worker takes the activity."""
        return self.job.claim

    @property
    def may_have_succeeded(self) -> bool:
        """Whether the activity may have run before, with an outcome that was never stored."""
        return self.job.claim > self.job.attempt

    def shield(self) -> bool:
        """Hold back a timeout or a cancel until `unshield`. False if one has come already.

        What the activity returns while it is shielded stands, however late.
        """
        if self.function is None:
            raise UsageError("an activity with process=True is killed, so it cannot be shielded")
        self.shields.append(None)
        if is_late := self.cancelled:
            self.unshield()
        return not is_late

    def unshield(self) -> None:
        self.shields.pop()
        if self.on_unshield is not None:
            self.on_unshield()

    def emit(self, stream: str, value: Any) -> Awaitable[None]:
        limits = self.around.limits
        if stream is not self._stream or stream is None:
            limits.check_name(stream, "a stream's name")
            self._stream = stream
        limits.check_payload(payload := codec.encode(value), "an item")
        if self._items >= limits.items:
            raise LimitError(f"this attempt has emitted its limit of {limits.items:,} items")
        self._items += 1
        recorder: Recorder = self.recording or self.around.recorder(self)
        step = STEP.get()
        return recorder.add(stream, "" if step is None else step.path, payload)

    def step(self, key: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.around.limits.check_name(key, "a step's key")
        step, call = Step(key, function, args, kwargs), partial(function, *args, **kwargs)
        recorder: Recorder = self.recording or self.around.recorder(self)
        is_async = inspect.iscoroutinefunction(source_of(function))
        if recorder.is_on_loop() or (is_async and _has_event_loop()):
            return self._await_step(step, call, is_async)
        if is_async:
            raise UsageError(f"step {key!r} is an `async def`, so its activity must be one too")
        self._use_key(step)
        try:
            if (record := recorder.blocking("find", key, step.path)) is None:
                with step.entered():
                    record = step.record_of(call(), self.around.limits)
                recorder.blocking("save", key, step.path, record)
        except BaseException:
            self._free_key(step)
            raise
        return step.result_in(record)

    async def _await_step(self, step: Step, call: Callable[[], Any], is_async: bool) -> Any:
        self._use_key(step)
        try:
            if (record := await self._ask("find", step.key, step.path)) is None:
                with step.entered():
                    step.in_thread = not is_async
                    value = call() if is_async else await self.around.in_thread(call)
                    step.in_thread = False
                    value = await value if inspect.isawaitable(value) else value
                record = step.record_of(value, self.around.limits)
                await self._ask("save", step.key, step.path, record)
        except BaseException:
            self._free_key(step)
            raise
        return step.result_in(record)

    async def _ask(self, method: str, *args: Any) -> Any:
        if self.recording.is_on_loop():
            return await getattr(self.recording, method)(*args)
        return self.recording.blocking(method, *args)  # On a plain `def`'s own event loop.

    def _use_key(self, step: Step) -> None:
        keys, most = self._keys, self.around.limits.steps
        if len(keys) >= most:
            raise LimitError(f"this attempt has taken its limit of {most:,} steps")
        if keys.setdefault(step.key, mark := object()) is not mark:
            raise UsageError(f"the step key {step.key!r} has been used already in this attempt")

    def _free_key(self, step: Step) -> None:
        """A step that raised has no result, so it may be tried again."""
        del self._keys[step.key]


def _has_event_loop() -> bool:
    try:
        anyio.lowlevel.current_token()
    except RuntimeError:
        return False
    return True


CURRENT: ContextVar[ActivityContext] = ContextVar("perdure_activity")


def current_activity() -> ActivityContext:
    try:
        return CURRENT.get()
    except LookupError:
        raise UsageError("current_activity() works only inside a running activity") from None


def store_time() -> int:
    """In an activity: the time by the store's clock."""
    return current_activity().around.now()
