"""What the codec needs to know about a class, worked out once."""

import dataclasses
from collections.abc import Callable
from enum import Enum
from functools import cached_property, lru_cache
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
    return escaped(cls.__name__)


@lru_cache(CACHE_SIZE)
def escaped(name: str) -> bytes:
    return name.encode("unicode_escape")


@cached_by_class
def _tracks_fields(cls: Any) -> bool:
    """Whether it is a pydantic model. Asking one for what it lacks is slow, so it is asked once."""
    return hasattr(cls, "__pydantic_fields_set__")


def fields_set_of(record: Any) -> set[str] | None:
    """The fields that a model was given values for; None for any other record."""
    cls: Any = type(record)
    return record.__pydantic_fields_set__ if _tracks_fields(cls) else None


def values_of(record: Any) -> dict[str, Any]:
    """The fields that a record has values for, and a model's extra ones. Do not change the dict."""
    cls: Any = type(record)
    names, held = fields_of(cls) or (), getattr(record, "__dict__", {})
    if _tracks_fields(cls):
        if tuple(held) != names:
            held = {name: held[name] for name in names if name in held}
        return held | extra if (extra := record.__pydantic_extra__) else held
    if tuple(held) == names:
        return held
    return {name: each for name in names if (each := getattr(record, name, ...)) is not ...}


def attributes_of(record: Any) -> dict[str, Any]:
    """What a record holds besides its fields, except what a `cached_property` can make again."""
    cls: Any = type(record)
    held, fields = getattr(record, "__dict__", {}), fields_of(cls) or ()
    private = record.__pydantic_private__ if _tracks_fields(cls) else None
    if not private and tuple(held) == fields:
        return {}
    return {
        name: each
        for name, each in (held | (private or {})).items()
        if name not in fields
        and not name.startswith("__")
        and not isinstance(getattr(cls, name, None), cached_property)
    }


def put(record: Any, name: str, value: Any) -> None:
    """Set a field or attribute, past any validation or freezing."""
    cls: Any = type(record)
    if name in getattr(cls, "__private_attributes__", ()):
        record.__pydantic_private__[name] = value
    elif is_model(cls) and name in (getattr(record, "__pydantic_extra__", None) or ()):
        record.__pydantic_extra__[name] = value
    else:
        object.__setattr__(record, name, value)
