"""Telling an actor's bugs from its failures, and pointing at the line that has them."""

from collections.abc import Coroutine, Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any, cast

from perdure.definitions.places import EVENT_LOOPS, at, package_of, where
from perdure.journal.errors import Cancelled, Fail, LimitError, PayloadError, UsageError, WorkError
from perdure.journal.failures import ORIGIN

_REMEDIES = {
    "await ctx.sleep(...)": ("sleep", "sleep_until", "sleep_forever", "checkpoint"),
    "await ctx.gather(...)": ("gather", "TaskGroup", "create_task_group", "open_nursery"),
    "ctx.task(...)": ("create_task", "ensure_future", "shield", "current_task"),
    "await ctx.receive(...) or await ctx.wait_signal(...)": ("Event", "Queue"),
    "await ctx.gather(..., limit=n)": ("Semaphore", "Lock", "CapacityLimiter"),
    "await ctx.race(...)": ("wait", "as_completed"),
    "async with ctx.timeout(...)": (
        *("timeout", "timeout_at", "wait_for", "Timeout", "CancelScope"),
        *("move_on_after", "move_on_at", "fail_after", "fail_at"),
    ),
}
_REMEDY_FOR = {name: remedy for remedy, names in _REMEDIES.items() for name in names}
_PUBLIC_NAMES = {
    "NurseryManager": "open_nursery",
    "_ContextManagerMixin": "Semaphore",
    "EventAdapter": "Event",
    "run_sync": "to_thread.run_sync",
    "to_thread_run_sync": "to_thread.run_sync",
}


class Interrupt(BaseException):
    """Raised into a step from another thread. The engine lets it pass, and records nothing."""


class Halt(BaseException):
    """Unwinds user code after a bug that will stall the actor."""


class BetterElsewhere(Exception):
    """Another worker may do more with this input. If none can, this one gets it back."""


class ForeignCall(UsageError):
    """The host's event loop was used inside an actor."""


def is_failure(error: BaseException, declared: tuple[type[Exception], ...]) -> bool:
    """Whether the error ends an actor as failed. Anything else is a bug, which stalls it."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_failure(inner, declared) for inner in error.exceptions)
    failures: tuple[type[Exception], ...] = (Fail, WorkError, TimeoutError, *declared)
    return isinstance(error, failures) or "_perdure_outcome" in error.__dict__


def note_origin(error: BaseException, input: int) -> None:
    """The error existed at this input of the run, though it may come out at a later one."""
    error.__dict__.setdefault(ORIGIN, input)


def origin_of(error: BaseException) -> int | None:
    return cast(int | None, error.__dict__.get(ORIGIN))


def cause_of(failure: BaseException, input: int) -> int:
    """The input that led to a failure which came out at `input`.

    The search ends at other work's error or a cancel, so a fallback that fails is itself the cause.
    """
    seen, errors = set(), [failure]
    while errors:
        if id(error := errors.pop()) in seen:
            continue
        seen.add(id(error))
        input = min(input, origin_of(error) or input)
        if isinstance(error, BaseExceptionGroup):
            errors += error.exceptions
        elif not (isinstance(error, WorkError | Cancelled) or "_perdure_outcome" in vars(error)):
            errors += filter(None, [error.__cause__ or error.__context__])
    return input


def suspended(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """The frames of a blocked coroutine, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame, frame.f_lineno
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def forgotten_await(file: str, line: int) -> UsageError:
    return UsageError(
        f"the operation{at(file, line)} was never started. "
        "Put `await` before it, or give it to ctx.task(...) to run it in the background"
    )


def too_many_operations(count: int, place: str) -> LimitError:
    return LimitError(
        f"the actor made {count:,} operations without waiting for any{place}, and that is the "
        "limit. If it is not an endless loop, make and gather them in parts"
    )


def used_unawaited(place: str) -> UsageError:
    return UsageError(
        f"an operation was used as if it were its value{place}. Put `await` before the ctx call "
        "that made it"
    )


def not_a_branch(branch: object) -> UsageError:
    if isinstance(branch, list | tuple | Iterator):
        remedy = "Unpack it with *"
    else:
        remedy = "Call it" if callable(branch) else "Pass it without awaiting it first"
    kind = type(branch).__name__
    return UsageError(f"a branch is an operation, a task or a coroutine, not {kind}. {remedy}")


def stray_cancel(error: BaseException) -> BaseException:
    place = where(walk_tb(error.__traceback__))
    return UsageError(
        f"Cancelled was raised{place}, but nobody cancelled the actor. To wait for a task that you "
        "cancelled, use await ctx.gather(task, return_exceptions=True). To end the actor, return "
        "or raise perdure.Fail"
    ).with_traceback(error.__traceback__)


def foreign_await(coroutine: Coroutine[Any, Any, Any]) -> UsageError:
    frames = list(suspended(coroutine))
    return _foreign(frames, _host_call(frames) or ("that awaitable", ""))


def diagnose(error: BaseException) -> BaseException:
    """The error, or one that names the user's line and the remedy."""
    frames = list(walk_tb(error.__traceback__))
    call = _host_call(frames)
    if call is None and isinstance(error, ForeignCall):
        call = ("asyncio's event loop", str(error))
    place = where(frames)
    if isinstance(error, AttributeError) and error.obj is None and "current_task()" in place:
        call = call or ("asyncio.current_task", "current_task")  # It gave None.
    better: Exception
    if call is not None and isinstance(error, ForeignCall | RuntimeError | AttributeError):
        better = _foreign(frames, call)
    elif _is_about_an_operation(error, frames):
        better = used_unawaited(place)
    elif type(error) in (UsageError, PayloadError) and place not in str(error):
        better = cast(type[Exception], type(error))(f"{error},{place}")
    else:
        return error
    if (origin := origin_of(error)) is not None:
        note_origin(better, origin)
    return better.with_traceback(error.__traceback__)


def _is_about_an_operation(error: BaseException, frames: list[tuple[FrameType, int]]) -> bool:
    """Whether an operation was used as a value. A `TypeError` gives only the class's name."""
    from perdure.engine.op import Op  # Imported late, as `op` imports this module.

    if isinstance(error, AttributeError):
        return isinstance(error.obj, Op)
    if type(error) is not TypeError or not frames or package_of(frames[-1][0]) == "perdure":
        return False
    family: list[type] = [Op]
    for cls in family:
        family += cls.__subclasses__()
    names = {cls.__name__ for cls in family} - frames[-1][0].f_globals.keys()
    return any(f"'{name}'" in str(error) or f" {name} object" in str(error) for name in names)


def _foreign(frames: list[tuple[FrameType, int]], call: tuple[str, str]) -> UsageError:
    name, function = call
    remedy = _REMEDY_FOR.get(function, "an activity, with await ctx.run(...)")
    return UsageError(
        f"{name} cannot be used in an actor{where(frames)}, because replay could not repeat it. "
        f"Use {remedy}"
    )


def _host_call(frames: list[tuple[FrameType, int]]) -> tuple[str, str] | None:
    for frame, _ in frames:
        if (package := package_of(frame)) in EVENT_LOOPS:
            function = frame.f_code.co_qualname.partition(".")[0]
            function = _PUBLIC_NAMES.get(function, function)
            return f"{package}.{function}", function
    return None
