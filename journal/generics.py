"""The type variables that all modules share."""

from collections.abc import Coroutine
from typing import Any, ParamSpec, TypeAlias, TypeVarTuple

from typing_extensions import TypeVar

T = TypeVar("T")
R = TypeVar("R")
E = TypeVar("E")
V = TypeVar("V", default=Any)  # Any, where the caller gives a name or leaves the type out.
R_co = TypeVar("R_co", covariant=True)
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")

Async: TypeAlias = Coroutine[Any, Any, T]
ANY: Any = Any  # As the default of a parameter that takes a type.
