"""An activity as `App` registers it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, Literal

from perdure.definitions import definition
from perdure.definitions.actor import Actor
from perdure.definitions.flow import placing, quota_of
from perdure.definitions.importing import require_importable
from perdure.definitions.places import INSIDE_ACTOR, here
from perdure.journal.details import CallOptions
from perdure.journal.errors import UsageError
from perdure.journal.generics import P, R_co
from perdure.journal.limits import require_name
from perdure.journal.signature import Signature, signature_of, source_of
from perdure.journal.time import Duration, seconds
from perdure.plugins.retry import Retry


class Activity(definition.Definition[Callable[P, R_co]], Generic[P, R_co]):
    """A function marked with `@app.activity`."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        tag: str | None = None,
        raises: definition.Raises = (),
        concurrency: int | None = None,
        rate: float | None = None,
        group_concurrency: int | None = None,
        group_rate: float | None = None,
        process: bool = False,
        on_crash: Literal["retry", "fail"] = "retry",
    ) -> None:
        if isinstance(function, Actor | Activity) or not callable(function):
            raise UsageError(f"an activity must be a function, not {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"an activity must return its result, but {definition.label_of(function)} yields"
            )
        if any(_is_context(each.annotation) for each in signature_of(function).parameters.values()):
            raise UsageError(
                f"an activity gets no ctx, but {definition.label_of(function)} takes one. Use "
                "perdure.current_activity() in it, or make it an actor with @app.actor"
            )
        if on_crash not in ("retry", "fail"):
            raise UsageError(f'on_crash is "retry" or "fail", not {on_crash!r}')
        if not isinstance(process, bool):
            raise UsageError(f"process is True or False, not {process!r}")
        functools.update_wrapper(self, function)
        self.function = self.origin = function
        self.name = definition.checked_name(name, function)
        self.is_async = inspect.iscoroutinefunction(function)
        # True also under a plain wrapper, which may return the coroutine or run it by itself.
        self.wraps_async = inspect.iscoroutinefunction(source_of(function))
        self.signature = Signature(function)
        self.raises = definition.exception_classes(raises)
        self.quota = quota_of(self.name, concurrency, group_concurrency, rate, group_rate)
        self.at_most_once = on_crash == "fail"
        self.process = process
        if process:
            require_importable(function)
        self.tag = tag
        self.on_cancel = "wait"
        # A call stores only its tag and overrides. The worker that runs it supplies the defaults.
        self.defaults = _options(retry, timeout, tag, None)
        self.call_options: CallOptions | None = {"tag": tag} if tag else None

    def options(
        self,
        *,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        tag: str | None = None,
        affinity: str | None = None,
        on_cancel: Literal["wait", "abandon"] | None = None,
        group: str | None = None,
        priority: int | None = None,
    ) -> Activity[P, R_co]:
        """The same activity, with these settings for the calls that are made through it."""
        if on_cancel not in (None, "wait", "abandon"):
            raise UsageError(f'on_cancel is "wait" or "abandon", not {on_cancel!r}')
        changed = copy.copy(self)
        changed.on_cancel = on_cancel or self.on_cancel
        overrides = _options(retry, timeout, tag, affinity)
        overrides.update(placing(group, priority))  # type: ignore[typeddict-item]
        changed.call_options = (self.call_options or CallOptions()) | overrides or None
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
        return await ctx.run(activity, *args, **kwargs)

    actor: Actor[..., Any] = Actor(job, activity.name)
    actor.signature, actor.origin = activity.signature, activity.origin
    actor.is_job = True
    return actor


def _options(
    retry: Retry | None, timeout: Duration | None, tag: str | None, affinity: str | None
) -> CallOptions:
    options: CallOptions = {}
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
        options["tag"] = definition.require_label(tag, "a tag")
    if affinity is not None:
        options["affinity"] = require_name(affinity, "an affinity key")
    return options


def _is_context(hint: object) -> bool:
    return isinstance(hint, type) and issubclass(hint, definition.ContextBase)
