"""Compare a value with the copy that was read back from its payload."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from types import NoneType
from typing import Any, Final

from perdure.journal.codec.classes import cached_by_class, fields_of
from perdure.journal.codec.unfit import Unfit, brief

_SCALARS: Final = frozenset({str, int, float, bool, NoneType})


def require_equal(value: Any, copy: Any) -> None:
    """Stricter than `==`, which a record may define to skip fields, or not define at all."""
    _comparison(type(value))(value, copy)


@cached_by_class
def _comparison(cls: Any) -> Callable[[Any, Any], None]:
    if issubclass(cls, list | tuple | deque):
        return _sequence
    if fields_of(cls) is not None:
        return _model if hasattr(cls, "__pydantic_private__") else _record
    return _mapping if issubclass(cls, Mapping) else _set if issubclass(cls, Set) else _leaf


def _leaf(value: Any, copy: Any) -> None:
    if value != copy:
        raise _changed(value, copy)


def _record(value: Any, copy: Any) -> None:
    if type(value) is not type(copy) and _unparameterized(value) is not _unparameterized(copy):
        raise _changed(value, copy)
    for name in fields_of(type(value)) or ():
        part, copied = getattr(value, name), getattr(copy, name, ...)
        if type(part) not in _SCALARS or part != copied:
            try:
                _comparison(type(part))(part, copied)
            except Unfit as unfit:
                unfit.in_field(value, name)
                raise


def _unparameterized(record: Any) -> Any:
    """pydantic makes `Page[int]` a subclass of `Page`, and holds their instances equal."""
    return getattr(record, "__pydantic_generic_metadata__", {}).get("origin") or type(record)


def _model(value: Any, copy: Any) -> None:
    _record(value, copy)
    if value.__pydantic_private__ != copy.__pydantic_private__:
        raise Unfit(f"the private attributes of {type(value).__name__} would be lost")
    if value.__pydantic_extra__:
        _mapping(value.__pydantic_extra__, copy.__pydantic_extra__)


def _sequence(value: Any, copy: Any) -> None:
    if type(value) is not type(copy) and (fields_of(type(copy)) or value != copy):
        raise _changed(value, copy)
    if len(value) != len(copy):
        raise _changed(value, copy)
    _items(value, enumerate(value), copy)


def _mapping(value: Any, copy: Any) -> None:
    if not isinstance(copy, Mapping) or value.keys() != copy.keys():
        raise _changed(value, copy)
    _items(value, value.items(), map(copy.__getitem__, value))


def _set(value: Any, copy: Any) -> None:
    _leaf(value, copy)
    twins = {item: item for item in copy}
    _items(value, enumerate(value), map(twins.__getitem__, value))


def _items(container: Any, items: Iterable[tuple[Any, Any]], copies: Iterable[Any]) -> None:
    for (key, part), copied in zip(items, copies):  # noqa: B905 - the callers compared lengths
        if type(part) not in _SCALARS or part != copied:
            try:
                _comparison(type(part))(part, copied)
            except Unfit as unfit:
                unfit.in_item(container, key)
                raise


def _changed(value: Any, copy: Any) -> Unfit:
    return Unfit(
        f"{brief(value)} would come back as {brief(copy)}; change the value or its annotation"
    )
