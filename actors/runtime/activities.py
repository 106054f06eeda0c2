"""Running the jobs that this worker has claimed."""

import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import anyio

from perdure.definitions.activity import Activity
from perdure.definitions.catalog import Catalog
from perdure.engine.effects import read_job
from perdure.journal import codec, writes
from perdure.journal.errors import Fail, PayloadError, RetryAfter
from perdure.journal.failures import decisive, describe, encode_error
from perdure.journal.limits import Limits
from perdure.journal.rows import POISON_AT, Address, Job
from perdure.journal.time import SECOND, micros
from perdure.journal.writes import Finish, Reschedule
from perdure.plugins.manager import Plugins
from perdure.plugins.retry import Retry
from perdure.runtime.current import CURRENT, ActivityContext, current_activity
from perdure.runtime.environment import Environment
from perdure.runtime.link import as_exception
from perdure.runtime.processes import ProcessDied, Processes
from perdure.runtime.progress import Recording, Recordings
from perdure.runtime.running import NeverBegan, Running, Timeout, Watched
from perdure.runtime.threads import Threads

log = logging.getLogger("perdure")

_INTERRUPTED = describe(
    "Interrupted", "its worker stopped during the attempt, which may or may not have had its effect"
)
_PARKED_FOR = 60 * SECOND  # Until a job that no worker could read is tried again.
_PUT_OFF_FOR = SECOND  # Until a job that got no thread is tried again.


@dataclass(slots=True, eq=False)
class Activities:
    _catalog: Catalog
    _env: Environment
    _plugins: Plugins
    limits: Limits
    deps: Any
    recordings: Recordings
    _report: Callable[[Job, Finish | Reschedule, bool], None]  # With whether it stored progress.
    running: dict[Address, Running] = field(default_factory=dict)
    tasks: int = 0  # Attempts in progress, abandoned ones included.
    on_crash: Callable[[BaseException], None] = field(init=False)
    clients: tuple[Any, Any] = (None, None)  # For async activities, and for threads.
    _drained: anyio.Event | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _threads: Threads = field(init=False)
    _processes: Processes = field(init=False)

    def __post_init__(self) -> None:
        self._threads, self._processes = Threads(self._env), Processes(self._env)

    # An attempt's `Surroundings`

    def client(self, blocking: bool) -> Any:
        return self.clients[blocking]

    def now(self) -> int:
        return self._env.now()

    def recorder(self, context: ActivityContext) -> Recording:
        with self._lock:  # An attempt may have several threads.
            if context.recording is None:
                recording = Recording(self.recordings, context.job)
                running = self.running.get(context.job.address)
                if running is None or running.context is not context:
                    recording.abandon()
                context.recording = recording
        return cast(Recording, context.recording)

    async def in_thread(self, function: Callable[[], Any]) -> Any:
        """Run a step. Cancelling its attempt does not stop the steps of that attempt's clean-up."""
        context = current_activity()
        async with self.recorder(context).threads:
            while self._threads.refusal(context.name):
                await anyio.sleep(_PUT_OFF_FOR / SECOND)
            step = Running(context.job, self._env.backend)
            try:
                return await self._threads.run(step, context.name, function)
            finally:
                step.cancel()  # If it is still waiting for its turn.

    # For the worker

    def room(self, slots: int) -> int:
        """How many more jobs to take."""
        free = self._threads.usable(slots) - self.tasks
        return free if free > 0 else 0

    def start(self, job: Job) -> None:
        running = self.running[job.address] = Running(job, self._env.backend)
        self.tasks += 1
        running.task = self._env.backend.detach(self._run, running)

    def stop(self, address: Address) -> None:
        if (running := self.running.get(address)) is not None:
            running.stopped = True
            if not running.threaded:
                running.interrupt()
            else:
                running.cancel()

    def abandon_all(self) -> None:
        for running in self.running.values():
            running.abandoned = True
            if running.context is not None:
                self.recorder(running.context).abandon()
            running.interrupt()
        self.running.clear()
        self._processes.kill_idle()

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
            recording = running.context and running.context.recording
            if recording:
                await recording.finish()
                if recording.error is not None and not running.stopped:
                    error = encode_error(recording.error)
                    ending = Finish(job.address, job.claim, writes.ERROR, error)
            if not running.abandoned:
                del self.running[job.address]
                self._report(job, ending, bool(recording))
        except BaseException as error:
            self.on_crash(error)
        finally:
            self._env.backend.leave(running.task)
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
        running.threaded = not (activity.is_async or activity.process)
        if running.threaded and (refusal := self._threads.refusal(name)):
            reason = describe("NoThread", refusal)
            return Reschedule(job.address, job.claim, _PUT_OFF_FOR, reason, attempted=False)
        retry = Retry(*options["retry"]) if "retry" in options else None
        context = running.context = ActivityContext(
            name, job.actor_id, job.attempt, key, retry, trace, self, running.threaded
        )
        context.job, context.function = job, activity.function
        CURRENT.set(context)
        if activity.at_most_once and job.begun == job.attempt:
            return Finish(job.address, job.claim, writes.ERROR, _INTERRUPTED)
        try:
            if job.progress or activity.at_most_once:
                await self.recorder(context).begin()
                if running.cancelled:
                    raise NeverBegan
            if activity.process:
                process = await self._processes.reserve(running, activity)
                call = partial(
                    self._processes.run, process, running, activity, arguments, self._around()
                )
            elif activity.is_async and not self._plugins.wraps_activities:
                call = partial(activity.function, *args, **kwargs)
            else:
                function = partial(activity.function, *args, **kwargs)
                call = partial(self._call_wrapped, running, activity, function)
            value = await self._call_in_time(running, call, options.get("timeout"))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return self._fail(running, activity, error)
        gave_up = running.stopped and (context.saw_cancel or not running.threaded)
        if gave_up and not running.is_shielded():
            # It may have returned early, so a retry must not take the value for its result.
            return Finish(job.address, job.claim, writes.CANCELLED, b"")
        return self._succeed(job, activity, value)

    async def _call_in_time(
        self, running: Running, call: Callable[[], Any], seconds: float | None
    ) -> Any:
        """Past `seconds` it raises `TimeoutError`, unless the function returned while shielded."""
        timeout = None if seconds is None else Timeout(running, self._env, micros(seconds))
        overrun: BaseException | None = None
        try:
            with self._env.backend.cancel_scope(running.task) as running.scope:
                value = await (call() if timeout is None else Watched(call(), timeout, running))
                if not running.timed_out or running.is_shielded():
                    return value
        except (Exception, BaseExceptionGroup) as error:
            if not running.timed_out:
                raise
            overrun = error
        finally:
            if timeout is not None:
                timeout.cancel()
        raise TimeoutError(f"the attempt took longer than {seconds} s") from overrun

    def _around(self) -> AbstractContextManager[None]:
        plugins = self._plugins
        return plugins.around_activity(CURRENT.get()) if plugins.wraps_activities else nullcontext()

    async def _call_wrapped(
        self, running: Running, activity: Activity[..., Any], function: Callable[[], Any]
    ) -> Any:
        """Call the function inside the plugins' context managers, in its own task or thread."""
        context, around = current_activity(), self._around()
        on_loop = activity.is_async or activity.wraps_async

        def in_thread() -> Any:
            with nullcontext() if on_loop else around:
                return function()

        with around if on_loop else nullcontext():
            if activity.is_async:
                return await function()
            value = await self._threads.run(running, activity.name, in_thread)
            if not inspect.isawaitable(value):
                return value
            # A plain decorator was hiding an `async def`, which from here on runs as any other.
            running.threaded = context.blocking = False
            if running.stopped:
                running.interrupt()
            return await self._env.on_loop(value)

    def _succeed(self, job: Job, activity: Activity[..., Any], value: Any) -> Finish:
        """A process has encoded its value already, or gives the error that came of trying."""
        try:
            result = value if activity.process else activity.signature.encode_result(value)
            if isinstance(result, PayloadError):
                raise result
            if len(result) > self.limits.safe_size:
                self.limits.check_payload(result, "the activity's result")
        except PayloadError as error:  # No retry, which would only repeat the effects.
            return Finish(job.address, job.claim, writes.ERROR, encode_error(error))
        return Finish(job.address, job.claim, writes.OK, result)

    def _fail(
        self, running: Running, activity: Activity[..., Any], error: BaseException
    ) -> Finish | Reschedule:
        job = running.job
        if running.stopped or running.abandoned:
            return Finish(job.address, job.claim, writes.CANCELLED, b"")
        if activity.at_most_once and isinstance(error, ProcessDied):
            described = describe("Interrupted", f"{error}, and may or may not have had its effect")
            return Finish(job.address, job.claim, writes.ERROR, described)
        error = decisive(error, activity.raises)
        copy, described = running.described or (None, b"")
        if error is not copy:
            described = encode_error(error, activity.raises)
        if isinstance(error, RetryAfter) or not isinstance(error, (Fail, *activity.raises)):
            delay = self._plugins.retry_delay(current_activity(), as_exception(error))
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
