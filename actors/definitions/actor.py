"""An actor as `App` registers it."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import is_dataclass
from typing import Any, Generic, NoReturn

from perdure.definitions import definition
from perdure.definitions.flow import quota_of
from perdure.definitions.places import here
from perdure.journal.errors import UsageError
from perdure.journal.generics import P, R_co
from perdure.journal.limits import require_whole
from perdure.journal.signature import Signature, signature_of

_BUILT_IN_TYPES = (str, bytes, int, float, bool, list, dict)
_BUILT_IN_NAMES = [cls.__name__ for cls in _BUILT_IN_TYPES]


class Actor(definition.Definition[Callable[P, R_co]], Generic[P, R_co]):
    """A function marked with `@app.actor`."""

    is_job = False  # True for the one-step actor that `as_job` makes of an activity.
    is_entity = False  # Then it also runs what its older versions stored.

    def __init__(
        self,
        function: Callable[..., Coroutine[Any, Any, R_co]],
        name: str | None = None,
        version: int = 1,
        raises: definition.Raises = (),
        concurrency: int | None = None,
        group_concurrency: int | None = None,
    ) -> None:
        label = definition.label_of(function)
        if not inspect.iscoroutinefunction(function):
            raise UsageError(
                f"an actor must be an `async def`, which {label} is not. Make it one, "
                "or use @app.activity for blocking code and @app.entity for a class"
            )
        if not _may_take_ctx(function):
            raise UsageError(f"{label} needs a first parameter, ctx: perdure.Context")
        functools.update_wrapper(self, function)
        self.function = self.origin = function
        self.name = definition.checked_name(name, function)
        self.version = require_whole(version, "a version", most=2**31 - 1)
        self.raises = definition.exception_classes(raises)
        self.quota = quota_of(self.name, concurrency, group_concurrency)
        self.signature = Signature(function, skip=1)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"the actor {self.name} was called directly{here()}. Use "
            f"await rt.spawn({self.name}, ...), or in an actor await ctx.call({self.name}, ...)"
        )

    def __repr__(self) -> str:
        return f"<actor {self.name} v{self.version}>"


def _may_take_ctx(function: Callable[..., Any]) -> bool:
    for first in signature_of(function).parameters.values():
        hint = first.annotation
        built_in = hint in _BUILT_IN_NAMES if isinstance(hint, str) else hint in _BUILT_IN_TYPES
        return not (built_in or is_dataclass(hint))
    return False
