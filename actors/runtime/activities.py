"""Running the jobs that this worker has claimed."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from perdure.definitions.activity import Activity
from perdure.definitions.catalog import Catalog
from perdure.engine.effects import read_job
from perdure.journal import codec, writes
from perdure.journal.errors import Fail, PayloadError, RetryAfter, UsageError
from perdure.journal.failures import decisive, describe, encode_error
from perdure.journal.limits import Limits
from perdure.journal.rows import POISON_AT, Address, Job
from perdure.journal.time import SECOND, micros
from perdure.journal.writes import Finish, Reschedule
from perdure.plugins.hookspecs import Attempt
from perdure.plugins.manager import Plugins
from perdure.plugins.retry import Retry
from perdure.runtime.backend import Scope
from perdure.runtime.environment import Alarm, Environment

log = logging.getLogger("perdure")

_PARKED_FOR = 60 * SECOND  # Until a job that no worker could read is tried again.


@dataclass(slots=True)
class ActivityContext(Attempt):
    """What `current_activity()` gives."""

    client: Any = None  # A `Client`, or in a plain `def` a `SyncClient`.
    deps: Any = None
    cancelled: bool = False  # A thread cannot be stopped, so a long one should poll this.
    _now: Callable[[], int] = int


_CURRENT: ContextVar[ActivityContext] = ContextVar("perdure_activity")


def current_activity() -> ActivityContext:
    try:
        return _CURRENT.get()
    except LookupError:
        raise UsageError("current_activity() works only inside a running activity") from None


def store_time() -> int:
    """In an activity: the time by the store's clock."""
    return current_activity()._now()


class Running:
    __slots__ = ("job", "scope", "context", "threaded", "timed_out", "stopped", "abandoned")

    def __init__(self, job: Job) -> None:
        self.job = job
        self.scope: Scope | None = None
        self.context: ActivityContext | None = None
        self.threaded = False
        self.timed_out = False
        self.stopped = False  # The job's actor has cancelled it.
        self.abandoned = False  # The worker has given up its claim, so no outcome is stored.

    def interrupt(self) -> None:
        """Stop waiting for the attempt. A coroutine is cancelled; a thread is left to end."""
        if self.context is not None:
            self.context.cancelled = True
        if self.scope is not None:
            self.scope.cancel()

    def time_out(self) -> None:
        self.timed_out = True
        self.interrupt()


class _Watched:
    """Marks an attempt as timed out if it overran by blocking the loop, so that no alarm rang."""

    def __init__(
        self, attempt: Awaitable[Any], env: Environment, alarm: Alarm, running: Running
    ) -> None:
        steps = attempt.__await__()
        self._send, self.throw, self.close = steps.send, steps.throw, steps.close
        self._is_overdue = partial(env.is_overdue, alarm)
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


@dataclass(slots=True, eq=False)
class Activities:
    _catalog: Catalog
    _env: Environment
    _plugins: Plugins
    _limits: Limits
    _deps: Any
    _report: Callable[[Job, Finish | Reschedule], None]
    running: dict[Address, Running] = field(default_factory=dict)
    tasks: int = 0  # Attempts in progress, abandoned ones included.
    on_crash: Callable[[BaseException], None] = field(init=False)
    clients: tuple[Any, Any] = (None, None)  # For async activities, and for threads.
    _drained: anyio.Event | None = None

    def room(self, slots: int) -> int:
        """How many more jobs to take."""
        return max(0, slots - self.tasks)

    def start(self, job: Job) -> None:
        running = self.running[job.address] = Running(job)
        self.tasks += 1
        self._env.backend.detach(self._run, running)

    def stop(self, address: Address) -> None:
        if (running := self.running.get(address)) is not None:
            running.stopped = True
            if not running.threaded:
                running.interrupt()
            elif running.context is not None:
                running.context.cancelled = True

    def abandon_all(self) -> None:
        for running in self.running.values():
            running.abandoned = True
            running.interrupt()
        self.running.clear()

    async def drained(self) -> None:
        if self.tasks:
            self._drained = anyio.Event()
            await self._drained.wait()

    async def _run(self, running: Running) -> None:
        job = running.job
        try:
            if running.stopped or running.abandoned:
                ending: Finish | Reschedule = Finish(job.address, job.claim, writes.CANCELLED, b"")
            elif job.crashes >= POISON_AT:
                message = f"{job.crashes} workers died while they were running it"
                ending = Finish(job.address, job.claim, writes.ERROR, describe("Poisoned", message))
            else:
                ending = await self._attempt(running)
            if not running.abandoned:
                del self.running[job.address]
                self._report(job, ending)
        except BaseException as error:
            self.on_crash(error)
        finally:
            self._env.backend.leave()
            self.tasks -= 1
            if not self.tasks and self._drained is not None:
                self._drained.set()

    async def _attempt(self, running: Running) -> Finish | Reschedule:
        job = running.job
        try:
            name, key, trace, overrides, arguments = read_job(codec.require_unsealed(job.body))
            activity = self._catalog.activities[name]
            args, kwargs = activity.signature.decode(arguments)
        except Exception as error:
            return _decline(job, error, fallback=False)
        try:
            activity.signature.require_known_fields(arguments)
        except PayloadError as error:
            if not job.is_last_resort:
                return _decline(job, error, fallback=True)
        options = activity.defaults | overrides if overrides else activity.defaults
        running.threaded = not activity.is_async
        retry = Retry(*options["retry"]) if "retry" in options else None
        attempt = name, job.actor_id, job.attempt, key, retry, trace, self.clients[running.threaded]
        running.context = ActivityContext(*attempt, self._deps, False, self._env.now)
        _CURRENT.set(running.context)
        try:
            value = await self._call_in_time(
                running, activity, args, kwargs, options.get("timeout")
            )
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return self._fail(running, activity, error)
        return self._succeed(job, activity, value)

    async def _call_in_time(
        self, running: Running, activity: Activity[..., Any], args: Any, kwargs: Any, timeout: Any
    ) -> Any:
        """Past `timeout` it raises `TimeoutError`, whatever the function returned or raised."""
        env = self._env
        alarm = None if timeout is None else env.after(micros(timeout), running.time_out)
        overrun: BaseException | None = None
        try:
            with env.backend.cancel_scope() as running.scope:
                if activity.is_async and not self._plugins.wraps_activities:
                    call = activity.function(*args, **kwargs)
                else:
                    function = partial(activity.function, *args, **kwargs)
                    call = self._call_wrapped(running, activity, function)
                value = await (call if alarm is None else _Watched(call, env, alarm, running))
                if not running.timed_out:
                    return value
        except (Exception, BaseExceptionGroup) as error:
            if not running.timed_out:
                raise
            overrun = error
        finally:
            env.cancel(alarm)
        raise TimeoutError(f"the attempt took longer than {timeout} s") from overrun

    async def _call_wrapped(
        self, running: Running, activity: Activity[..., Any], function: Callable[[], Any]
    ) -> Any:
        """Call the function inside the plugins' context managers, in its own task or thread."""
        plugins, context = self._plugins, current_activity()
        around = plugins.around_activity(context) if plugins.wraps_activities else nullcontext()
        on_loop = activity.is_async or activity.wraps_async

        def in_thread() -> Any:
            with nullcontext() if on_loop else around:
                return function()

        with around if on_loop else nullcontext():
            if activity.is_async:
                return await function()
            value = await self._env.in_thread(in_thread)
            if not inspect.isawaitable(value):
                return value
            # A plain decorator was hiding an `async def`, which from here on runs as any other.
            running.threaded, context.client = False, self.clients[False]
            if running.stopped:
                running.interrupt()
            return await self._env.on_loop(value)

    def _succeed(self, job: Job, activity: Activity[..., Any], value: Any) -> Finish:
        try:
            result = activity.signature.encode_result(value)
            self._limits.check_payload(result, "the activity's result")
        except PayloadError as error:  # No retry, which would only repeat the effects.
            return Finish(job.address, job.claim, writes.ERROR, encode_error(error))
        return Finish(job.address, job.claim, writes.OK, result)

    def _fail(
        self, running: Running, activity: Activity[..., Any], error: BaseException
    ) -> Finish | Reschedule:
        job = running.job
        if running.stopped or running.abandoned:
            return Finish(job.address, job.claim, writes.CANCELLED, b"")
        error = decisive(error, activity.raises)
        described = encode_error(error, activity.raises)
        if isinstance(error, RetryAfter) or not isinstance(error, (Fail, *activity.raises)):
            delay = self._plugins.retry_delay(current_activity(), _as_exception(error))
            log.warning(
                "activity %s of actor %r failed on attempt %d, %s: %r",
                *(activity.name, job.actor_id, job.attempt),
                "its last" if delay is None else f"and is retried in {delay:.3g} s",
                error,
                extra={"actor_id": job.actor_id},
            )
            if delay is not None:
                return Reschedule(job.address, job.claim, micros(delay), described)
        return Finish(job.address, job.claim, writes.ERROR, described)


def _decline(job: Job, error: Exception, fallback: bool) -> Reschedule:
    """Leave the job to a worker that can read all of it."""
    message, id = "a job of actor %r is left to other workers: %s", job.actor_id
    log.log(
        logging.INFO if fallback else logging.WARNING, message, id, error, extra={"actor_id": id}
    )
    described = encode_error(error)
    return Reschedule(job.address, job.claim, _PARKED_FOR, described, False, job.route, fallback)


def _as_exception(error: BaseException) -> Exception:
    """`SystemExit` or a stray cancellation in an activity is a failure like any other."""
    return error if isinstance(error, Exception) else RuntimeError(repr(error))
