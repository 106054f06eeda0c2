"""Compare a value with the copy that was read back from its payload, by how each behaves."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from enum import Enum, IntEnum
from itertools import repeat
from types import NoneType
from typing import Any, Final

from perdure.journal.codec.classes import (
    attributes_of,
    cached_by_class,
    fields_of,
    fields_set_of,
    values_of,
)
from perdure.journal.codec.lowering import lower
from perdure.journal.codec.notes import CONTAINERS
from perdure.journal.codec.shapes import shape_of
from perdure.journal.codec.unfit import Unfit, brief

_SCALARS: Final = frozenset({str, int, float, bool, NoneType})
_KEEP_IT: Final = "make it a field, or a cached_property if it can be made again"
_VAGUE: Final = frozenset({Any, object, NoneType})


class Rigour(IntEnum):
    EQUAL = 0  # All that format 1 asked.
    UNTYPED = 1  # As ALIKE, but a record or enum may have become plain JSON.
    ALIKE = 2


def require_alike(value: Any, copy: Any, rigour: Rigour = Rigour.ALIKE) -> None:
    """Stricter than `==`, which misses a zone or a bound, and which a record may redefine."""
    _comparison(type(value))(value, copy, rigour)


def alike(value: Any, copy: Any) -> bool:
    try:
        require_alike(value, copy)
    except Unfit:
        return False
    return True


@cached_by_class
def _comparison(cls: Any) -> Callable[[Any, Any, Rigour], None]:
    if issubclass(cls, list | tuple | deque):
        return _sequence
    if fields_of(cls) is not None and not issubclass(cls, Enum):
        return _record
    if issubclass(cls, datetime | time | Decimal | float):
        return _written
    return _mapping if issubclass(cls, Mapping) else _set if issubclass(cls, Set) else _leaf


def _leaf(value: Any, copy: Any, rigour: Rigour) -> None:
    if rigour and (type(value) is bool) != (type(copy) is bool):
        raise _changed(value, copy)
    equal = None
    with suppress(Exception):  # `==` may raise anything, or give an array.
        equal = value == copy
        if equal if type(equal) is bool else equal.all() and repr(value) == repr(copy):
            return
    if rigour is Rigour.UNTYPED and type(value) not in _SCALARS and lower(value)[0] == copy:
        return
    # An instance with no `==` of any use can only be judged by what it holds.
    unjudged = equal is None or getattr(type(value), "__eq__", None) is object.__eq__
    if not (unjudged and type(value) is type(copy) and hasattr(value, "__dict__")):
        raise _changed(value, copy)
    _mapping(vars(value), vars(copy), rigour)


def _written(value: Any, copy: Any, rigour: Rigour) -> None:
    """NaN is not equal to itself, and equal moments may be in different zones."""
    if not rigour or isinstance(value, Enum):
        _leaf(value, copy, rigour)
    elif _comparison(type(copy)) is not _written or lower(value) != lower(copy):
        raise _changed(value, copy)


def _record(value: Any, copy: Any, rigour: Rigour) -> None:
    cls = type(value)
    if cls is not type(copy) and _unparameterized(value) is not _unparameterized(copy):
        if rigour is Rigour.UNTYPED and fields_of(type(copy)) is None:
            return
        raise _changed(value, copy)
    parts, copies = values_of(value), values_of(copy)
    for name, part in parts.items():
        copied = copies.get(name, ...)
        if type(part) not in _SCALARS or type(part) is not type(copied) or part != copied:
            try:
                inner = rigour and Rigour.UNTYPED if name in _untyped_fields(cls) else rigour
                _comparison(type(part))(part, copied, inner)
            except Unfit as unfit:
                unfit.in_field(value, name)
                raise
    if not rigour:
        return
    given, copied = fields_set_of(value), fields_set_of(copy)
    if given is not None and (given ^ (copied or set())) & parts.keys():
        raise Unfit(f"which fields of {cls.__name__} were set would be lost")
    if attributes := attributes_of(value):
        for name in lost_attributes(attributes, copy):
            raise Unfit(f"the attribute {name} of {cls.__name__} would be lost; {_KEEP_IT}")


def lost_attributes(attributes: dict[str, Any], copy: Any) -> list[str]:
    """One that cannot be stored, such as a lock, is not lost if construction makes its like."""
    made = attributes_of(copy)
    return [
        name
        for name, attribute in attributes.items()
        if name not in made or not _made_again(attribute, made[name], set())
    ]


def _made_again(value: Any, copy: Any, seen: set[int]) -> bool:
    """Compares what can be stored as `alike` does, and any other object by what it holds."""
    if value is copy or id(value) in seen:
        return True
    with suppress(Unfit):
        lower(value)
        return alike(value, copy)
    if type(value) is not type(copy):
        return False
    seen.add(id(value))
    parts, copies = _contents(value), _contents(copy)
    return len(parts) == len(copies) and all(map(_made_again, parts, copies, repeat(seen)))


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | deque | Set):
        return [*value]
    return [*getattr(value, "__dict__", {}).values()]


@cached_by_class
def _untyped_fields(cls: Any) -> frozenset[str]:
    """Those that list `Any` beside other types, as a place for whatever can be made into JSON."""
    shapes = {name: shape_of(cls).part(name) for name in shape_of(cls).fields}
    return frozenset(
        name for name, shape in shapes.items() if shape.untyped and {*shape.classes} - _VAGUE
    )


def _unparameterized(record: Any) -> Any:
    """pydantic makes `Page[int]` a subclass of `Page`, and holds their instances equal."""
    return getattr(record, "__pydantic_generic_metadata__", {}).get("origin") or type(record)


def _require_same_container(value: Any, copy: Any, rigour: Rigour) -> None:
    cls = type(value)
    if not rigour or CONTAINERS.get(cls.__name__) is not cls:
        return
    if cls is not type(copy) or getattr(value, "maxlen", 0) != getattr(copy, "maxlen", 0):
        raise _changed(value, copy)
    if cls is defaultdict and value.default_factory is not copy.default_factory:
        factories = value.default_factory, copy.default_factory
        if None in factories or not alike(factories[0](), factories[1]()):
            raise Unfit("its default_factory would be lost; use a class such as list or int")


def _sequence(value: Any, copy: Any, rigour: Rigour) -> None:
    if type(value) is not type(copy):
        unnamed = rigour is Rigour.UNTYPED and fields_of(type(value)) and type(copy) is list
        if not unnamed and (fields_of(type(copy)) or not isinstance(value, type(copy))):
            raise _changed(value, copy)
    if len(value) != len(copy):
        raise _changed(value, copy)
    if type(value) is not list:
        _require_same_container(value, copy, rigour)
    _items(value, enumerate(value), copy, rigour)


def _mapping(value: Any, copy: Any, rigour: Rigour) -> None:
    if not isinstance(copy, Mapping) or len(value) != len(copy):
        raise _changed(value, copy)
    _require_same_container(value, copy, rigour)
    entries = type(value).items(value)  # An attribute may hide the method.
    if set(map(type, value)) <= {str} or not rigour:
        if type(value).keys(value) != copy.keys():
            raise _changed(value, copy)
        _items(value, entries, map(copy.__getitem__, value), rigour)
    else:
        _items(value, zip(value, value, strict=True), copy, rigour)
        _items(value, entries, copy.values(), rigour)


def _set(value: Any, copy: Any, rigour: Rigour) -> None:
    if rigour is Rigour.UNTYPED and type(copy) is list and any(map(_is_record, value)):
        return
    if not isinstance(copy, Set) or len(value) != len(copy):
        raise _changed(value, copy)
    _require_same_container(value, copy, rigour)
    if value == copy:
        twins = {item: item for item in copy}
        _items(value, enumerate(value), map(twins.__getitem__, value), rigour)
    elif lower(value) != lower(copy):  # Its items may not be equal to themselves.
        raise _changed(value, copy)


def _is_record(value: Any) -> bool:
    return fields_of(type(value)) is not None


def _items(
    container: Any, items: Iterable[tuple[Any, Any]], copies: Iterable[Any], rigour: Rigour
) -> None:
    for (key, part), copied in zip(items, copies):  # noqa: B905 - the callers compared lengths
        if type(part) not in _SCALARS or type(part) is not type(copied) or part != copied:
            try:
                _comparison(type(part))(part, copied, rigour)
            except Unfit as unfit:
                unfit.in_item(container, key)
                raise


def _changed(value: Any, copy: Any) -> Unfit:
    return Unfit(
        f"{brief(value)} would come back as {brief(copy)}; change the value or its annotation"
    )
