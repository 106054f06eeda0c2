"""An actor as `App` registers it."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import is_dataclass
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from perdure.definitions.definition import (
    Definition,
    Raises,
    checked_name,
    exception_classes,
    label_of,
)
from perdure.definitions.places import here
from perdure.journal.errors import UsageError
from perdure.journal.signature import Signature, signature_of

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

_BUILT_IN_TYPES = (str, bytes, int, float, bool, list, dict)
_BUILT_IN_NAMES = [cls.__name__ for cls in _BUILT_IN_TYPES]


class Actor(Definition[Callable[P, R_co]], Generic[P, R_co]):
    """A function marked with `@app.actor`."""

    is_job = False  # True for the one-step actor that `as_job` makes of an activity.

    def __init__(
        self,
        function: Callable[..., Coroutine[Any, Any, R_co]],
        name: str | None = None,
        version: int = 1,
        raises: Raises = (),
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise UsageError(
                f"an actor must be an `async def`, which {label_of(function)} is not. Make it one, "
                "or use @app.activity for blocking code and @app.entity for a class"
            )
        if not _may_take_ctx(function):
            raise UsageError(f"{label_of(function)} needs a first parameter, ctx: perdure.Context")
        if type(version) is not int or not 1 <= version < 2**31:
            raise UsageError(f"a version is a whole number from 1, not {version!r}")
        functools.update_wrapper(self, function)
        self.function = self.origin = function
        self.name = checked_name(name, function)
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


def _may_take_ctx(function: Callable[..., Any]) -> bool:
    for first in signature_of(function).parameters.values():
        hint = first.annotation
        built_in = hint in _BUILT_IN_NAMES if isinstance(hint, str) else hint in _BUILT_IN_TYPES
        return not (built_in or is_dataclass(hint))
    return False
