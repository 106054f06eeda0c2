"""Actors and activities as `App` registers them, and the routes that workers find them by."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import is_dataclass
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    NoReturn,
    ParamSpec,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
)

from perdure.engine.mistakes import here
from perdure.journal.errors import UsageError
from perdure.journal.events import FORMAT, RULES
from perdure.journal.limits import require_name
from perdure.journal.signature import Signature, encode_arguments, signature_of, source_of
from perdure.journal.time import Duration, seconds
from perdure.plugins.retry import Retry

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
C_co = TypeVar("C_co", covariant=True)
Ts = TypeVarTuple("Ts")
Raises = type[Exception] | tuple[type[Exception], ...]

_BUILT_IN_TYPES = (str, bytes, int, float, bool, list, dict)
_BUILT_IN_NAMES = [cls.__name__ for cls in _BUILT_IN_TYPES]

INSIDE_ACTOR: ContextVar[bool] = ContextVar("perdure_inside_actor", default=False)


class Definition(Generic[C_co]):
    """Its signature is a `Callable`, the one form in which mypy lets a call omit defaults."""

    name: str
    origin: Any  # The function or class that the user registered. Mocks and options keep it.


# An actor or activity that takes these positional arguments.
Spawnable: TypeAlias = Definition[Callable[[*Ts], R_co]]


class Actor(Definition[Callable[P, R_co]], Generic[P, R_co]):
    """A function marked with `@app.actor`."""

    def __init__(
        self,
        function: Callable[..., Coroutine[Any, Any, R_co]],
        name: str | None = None,
        version: int = 1,
        raises: Raises = (),
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise UsageError(
                f"an actor must be an `async def`, which {_label(function)} is not. Make it one, "
                "or use @app.activity for blocking code and @app.entity for a class"
            )
        if not _may_take_ctx(function):
            raise UsageError(f"{_label(function)} needs a first parameter, ctx: perdure.Context")
        if type(version) is not int or not 1 <= version < 2**31:
            raise UsageError(f"a version is a whole number from 1, not {version!r}")
        functools.update_wrapper(self, function)
        self.function = self.origin = function
        self.name = _checked_name(name, function)
        self.version = version
        self.raises = exception_classes(raises)
        self.signature = Signature(function, skip=1)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"the actor {self.name} was called directly{here()}. Use "
            f"await rt.spawn({self.name}, ...), or in an actor await ctx.call({self.name}, ...)"
        )

    def __repr__(self) -> str:
        return f"<actor {self.name} v{self.version}>"


class Activity(Definition[Callable[P, R_co]], Generic[P, R_co]):
    """A function marked with `@app.activity`."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        tag: str | None = None,
        raises: Raises = (),
        concurrency: int | None = None,
        rate: float | None = None,
    ) -> None:
        if isinstance(function, Actor | Activity) or not callable(function):
            raise UsageError(f"an activity must be a function, not {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"an activity must return its result, but {_label(function)} yields")
        if any(_is_context(each.annotation) for each in signature_of(function).parameters.values()):
            raise UsageError(
                f"an activity gets no ctx, but {_label(function)} takes one. Use "
                "perdure.current_activity() in it, or make it an actor with @app.actor"
            )
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise UsageError(f"concurrency is a whole number from 1, not {concurrency!r}")
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise UsageError(f"rate is a positive number of starts per second, not {rate!r}")
        functools.update_wrapper(self, function)
        self.function = self.origin = function
        self.name = _checked_name(name, function)
        self.is_async = inspect.iscoroutinefunction(function)
        # True also under a plain wrapper, which may return the coroutine or run it by itself.
        self.wraps_async = inspect.iscoroutinefunction(source_of(function))
        self.signature = Signature(function)
        self.raises = exception_classes(raises)
        self.concurrency = concurrency
        self.rate = rate
        self.tag = tag
        self.on_cancel = "wait"
        # A worker goes by its own defaults. Only routing and overrides travel with a call.
        self.defaults = _options(retry, timeout, tag, None)
        self.call_options: dict[str, Any] | None = {"tag": tag} if tag else None

    def options(
        self,
        *,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        tag: str | None = None,
        affinity: str | None = None,
        on_cancel: Literal["wait", "abandon"] | None = None,
    ) -> Activity[P, R_co]:
        """The same activity, with these settings for the calls that are made through it."""
        if on_cancel not in (None, "wait", "abandon"):
            raise UsageError(f'on_cancel is "wait" or "abandon", not {on_cancel!r}')
        changed = copy.copy(self)
        changed.on_cancel = on_cancel or self.on_cancel
        overrides = _options(retry, timeout, tag, affinity)
        changed.call_options = (self.call_options or {}) | overrides or None
        return changed

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Call the plain function, as a test or another activity may."""
        if INSIDE_ACTOR.get():
            raise UsageError(
                f"the activity {self.name} was called directly{here()}, so it would run "
                f"again on every replay. Use await ctx.run({self.name}, ...)"
            )
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<activity {self.name}>"


def as_job(activity: Activity[..., Any]) -> Actor[..., Any]:
    """An actor that does nothing but run the activity."""

    async def job(ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = copy.copy(activity)
        step.call_options = ctx._engine.opening.detail.get("options", activity.call_options)
        return await ctx.run(step, *args, **kwargs)

    actor: Actor[..., Any] = Actor(job, activity.name)
    actor.signature, actor.origin = activity.signature, activity.origin
    return actor


class Prepared(NamedTuple):
    """A spawn whose arguments were encoded earlier, by someone who knew their types."""

    name: str
    arguments: bytes
    detail: dict[str, Any]


def spawn_request(
    target: object, args: tuple[Any, ...]
) -> tuple[str, bytes, dict[str, Any], Signature | None]:
    """The name, arguments and detail with which to create an actor, and its signature if known."""
    if isinstance(target, str):
        return target, encode_arguments(args), {}, None
    if isinstance(target, Prepared):
        return *target, None
    if isinstance(target, Actor):
        detail: dict[str, Any] = {"version": target.version} if target.version > 1 else {}
    elif isinstance(target, Activity):
        detail = {"options": target.call_options} if target.call_options else {}
    else:
        raise unregistered(target, "@app.actor")
    return target.name, target.signature.encode(args, {}), detail, target.signature


def unregistered(target: object, decorator: str) -> UsageError:
    if inspect.iscoroutine(target):
        target.close()
        return UsageError(
            f"pass {target.__name__} and its arguments separately, without calling it"
        )
    if isinstance(target, str):
        return UsageError(f"pass the function itself, not its name {target!r}")
    if isinstance(target, type):
        return UsageError(
            f"{_label(target)} is a class. If it is an entity, use rt.entity or ctx.entity"
        )
    return UsageError(f"{_label(target)} is not registered. Put {decorator} above its definition")


def refuse_client_in_actor() -> None:
    if INSIDE_ACTOR.get():
        raise UsageError(
            f"a client cannot be used in an actor{here()}, because replay would repeat the call. "
            "Use ctx.send, ctx.spawn, ctx.ask or ctx.call, or do it in an activity"
        )


def automatic_id(name: str, now: int, random_hex: str) -> str:
    """The time precedes the random part, so that new actors share pages of the indexes on id."""
    return f"{name[:64]}-{now // 1000:012x}{random_hex[:20]}"


def actor_route(name: str, version: int) -> str:
    """The stamp of a started incarnation. Until then its route is just its name."""
    return sys.intern(f"{name}\tv{version}\tr{RULES}\tf{FORMAT}")


def job_route(name: str, tag: str | None) -> str:
    return f"{name}\tactivity\t{tag or ''}"


def exception_classes(raises: Raises) -> tuple[type[Exception], ...]:
    classes = tuple(raises) if isinstance(raises, tuple | list) else (raises,)
    if not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes):
        raise UsageError(f"raises takes an exception class or a tuple of them, not {raises!r}")
    return classes


def _options(
    retry: Retry | None, timeout: Duration | None, tag: str | None, affinity: str | None
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if retry is not None:
        if not isinstance(retry, Retry):
            raise UsageError(f"retry takes perdure.Retry(attempts), not {retry!r}")
        delays = seconds(retry.delay), retry.factor, seconds(retry.max_delay)
        options["retry"] = [retry.attempts, *delays]
    if timeout is not None:
        if seconds(timeout) <= 0:
            raise UsageError(f"a timeout must be positive, not {timeout!r}")
        options["timeout"] = seconds(timeout)
    if tag is not None:
        options["tag"] = require_label(tag, "a tag")
    if affinity is not None:
        require_name(affinity, "an affinity key")
        options["affinity"] = affinity
    return options


def require_label(label: str, what: str) -> str:
    """For the parts of a route."""
    require_name(label, what)
    if not label.isprintable() or len(label.encode()) > 512:
        raise UsageError(f"{what} must be printable and at most 512 bytes, unlike {label[:80]!r}")
    return label


def _checked_name(name: str | None, function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", None) if name is None else name
    if name is None:
        raise UsageError(f"{function!r} has no name of its own, so give it name=")
    return require_label(name, "a name")


def _may_take_ctx(function: Callable[..., Any]) -> bool:
    for first in signature_of(function).parameters.values():
        hint = first.annotation
        built_in = hint in _BUILT_IN_NAMES if isinstance(hint, str) else hint in _BUILT_IN_TYPES
        return not (built_in or is_dataclass(hint))
    return False


def _is_context(hint: object) -> bool:
    return isinstance(hint, type) and hint.__module__ == "perdure.engine.context"


def _label(target: object) -> str:
    return getattr(target, "__qualname__", None) or repr(target)
