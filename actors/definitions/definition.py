"""What the definitions of actors, activities and entities have in common."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from perdure.journal.errors import UsageError
from perdure.journal.generics import R_co, Ts
from perdure.journal.limits import require_name

C_co = TypeVar("C_co", covariant=True)
Raises = type[Exception] | tuple[type[Exception], ...]


class Definition(Generic[C_co]):
    """Anything registered. `C_co` is a `Callable`, as only then may a typed call omit defaults."""

    name: str
    origin: Any  # The function or class that the user registered. Mocks and options keep it.


# An actor or activity that takes these positional arguments.
Spawnable: TypeAlias = Definition[Callable[[*Ts], R_co]]


class ContextBase:
    """The base of `Context`, by which a parameter for one is recognised."""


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
            f"{label_of(target)} is a class. If it is an entity, use rt.entity or ctx.entity"
        )
    return UsageError(f"{label_of(target)} is not registered. Put {decorator} above its definition")


def exception_classes(raises: Raises) -> tuple[type[Exception], ...]:
    classes = tuple(raises) if isinstance(raises, (tuple, list)) else (raises,)
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, Exception)):
            raise UsageError(f"raises takes an exception class or a tuple of them, not {raises!r}")
    return classes


def require_label(label: str, what: str) -> str:
    """Check a name or tag that will be part of a route."""
    require_name(label, what)
    if not label.isprintable() or len(label.encode()) > 512:
        raise UsageError(f"{what} must be printable and at most 512 bytes, unlike {label[:80]!r}")
    return label


def checked_name(name: str | None, function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", None) if name is None else name
    if name is None:
        raise UsageError(f"{function!r} has no name of its own, so give it name=")
    return require_label(name, "a name")


def label_of(target: object) -> str:
    return getattr(target, "__qualname__", None) or repr(target)
