"""What the codec needs to know about a class, worked out once."""

import dataclasses
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, Final, TypeVar

T = TypeVar("T")

CACHE_SIZE: Final = 4096  # Bounded, because a program may make classes and hints as it runs.


def cached_by_class(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    return lru_cache(CACHE_SIZE)(compute)


def is_model(cls: Any) -> bool:
    """Whether it is a pydantic model or dataclass. Asking does not import pydantic."""
    return hasattr(cls, "__pydantic_fields__")


@cached_by_class
def fields_of(cls: Any) -> tuple[str, ...] | None:
    """The fields of a dataclass, model or named tuple; None for any other class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if is_model(cls):
        return tuple(cls.__pydantic_fields__)
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


@cached_by_class
def tag_of(cls: Any) -> bytes:
    """The name that travels with an instance of a record or enum; b"" for any other class."""
    if fields_of(cls) is None and not issubclass(cls, Enum):
        return b""
    name: str = cls.__name__
    return name.encode("unicode_escape")
