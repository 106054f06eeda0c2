"""Turn any supported value into plain JSON values, refusing what orjson would change silently."""

import math
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any, Final, TypeAlias
from uuid import UUID

import orjson

from perdure.journal.codec.classes import cached_by_class, fields_of, is_model
from perdure.journal.codec.hints import adapter
from perdure.journal.codec.unfit import Unfit, brief

MAX_DEPTH: Final = 254  # As deep as orjson writes.
MIN_INT: Final = -(2**63)
MAX_INT: Final = 2**64 - 1
_NESTED: Final = (list, dict)

# Called with each outermost part that only its own class can read back, and that part's JSON.
Check: TypeAlias = Callable[[Any, Any], None] | None
_Lower: TypeAlias = Callable[[Any, int, Check], Any]


def lower(value: Any, check: Check) -> Any:
    return _lowering(type(value))(value, 0, check)


def _as_is(value: Any, depth: int, check: Check) -> Any:
    return value


def _text(value: str, depth: int, check: Check) -> str:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise Unfit(f"the text has a lone surrogate at index {error.start}") from None
    return value if type(value) is str else str.__str__(value)


def _integer(value: int, depth: int, check: Check) -> int:
    if not MIN_INT <= value <= MAX_INT:
        raise Unfit("the integer does not fit in 64 bits; use a str or a Decimal")
    return value if type(value) is int else int.__int__(value)


def _float(value: float, depth: int, check: Check) -> float:
    if not math.isfinite(value):
        raise Unfit(f"JSON has no {value}; use None or a str")
    return value if type(value) is float else float.__float__(value)


def _decimal(value: Decimal, depth: int, check: Check) -> str:
    if not value.is_finite():
        raise Unfit(f"{value!r} is not finite; use None or a str")
    return str(value)


def _binary(value: bytes, depth: int, check: Check) -> str:
    return b64encode(value).decode()


def _uuid(value: UUID, depth: int, check: Check) -> str:
    return str(value)


def _date(value: date, depth: int, check: Check) -> str:
    return value.isoformat()


def _clock(value: datetime | time, depth: int, check: Check) -> str:
    """Only the zone's offset is kept, which compares equal except where the clocks change."""
    if value.tzinfo is not None and value.tzinfo is not UTC:
        offset = value.utcoffset()
        if offset is None or offset != value.replace(fold=1 - value.fold).utcoffset():
            raise Unfit(f"{value} has no single offset in {value.tzinfo}; convert it to UTC")
        if offset.total_seconds() % 60:
            raise Unfit(f"the offset of {value} is not whole minutes; convert it to UTC")
    return value.isoformat()


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise Unfit(f"it is nested more than {MAX_DEPTH} deep")
    return depth + 1


def _sequence(value: Iterable[Any], depth: int, check: Check) -> list[Any]:
    depth = _deeper(depth)
    items: list[Any] = []
    try:
        for item in value:
            items.append(_lowering(type(item))(item, depth, check))
    except Unfit as unfit:
        unfit.in_item(value, len(items))
        raise
    return items


def _set(value: Set[Any], depth: int, check: Check) -> list[Any]:
    items = _sequence(value, depth, check)
    _sort(items)
    return items


def _sort(items: list[Any]) -> None:
    """A set's own order changes with the hash seed."""
    if set(map(type, items)) in ({int}, {str}):
        items.sort()
    else:
        items.sort(key=lambda item: orjson.dumps(item).decode())


def _mapping(value: Mapping[Any, Any], depth: int, check: Check) -> dict[str, Any]:
    depth = _deeper(depth)
    items: dict[str, Any] = {}
    for key, item in value.items():
        try:
            name = key if type(key) is str and key.isascii() else _key(key, depth, check)
            if name in items:
                raise Unfit(f"this key collides with another: both are {brief(name)} in JSON")
            items[name] = _lowering(type(item))(item, depth, check)
        except Unfit as unfit:
            unfit.in_item(value, key)
            raise
    return items


def _key(key: Any, depth: int, check: Check) -> str:
    name = _lowering(type(key))(key, depth, check)
    if name is None or isinstance(name, list | dict):
        raise Unfit(f"a {type(key).__name__} cannot be a key in JSON; use a str or a number")
    return name if isinstance(name, str) else orjson.dumps(name).decode()


def _dataclass(value: Any, depth: int, check: Check) -> dict[str, Any]:
    depth = _deeper(depth)
    items = {}
    for name in fields_of(type(value)) or ():
        try:
            item = getattr(value, name)
            items[name] = _lowering(type(item))(item, depth, None)
        except AttributeError:
            raise Unfit(f"its field {name} was never set") from None
        except Unfit as unfit:
            unfit.in_field(value, name)
            raise
    if check:
        check(value, items)
    return items


def _named_tuple(value: Any, depth: int, check: Check) -> list[Any]:
    items = _sequence(value, depth, None)
    if check:
        check(value, items)
    return items


def _enum(value: Enum, depth: int, check: Check) -> Any:
    item = _lowering(type(value.value))(value.value, depth, None)
    if check:
        check(value, item)
    return item


def _by_pydantic(value: Any, depth: int, check: Check) -> Any:
    """A model, or anything else that pydantic has a schema for, such as a timedelta or a path."""
    try:
        dumped = adapter(type(value)).serializer.to_python(
            value, mode="json", by_alias=False, round_trip=True, warnings="error"
        )
    except Exception as error:  # The class's own serializers may raise anything.
        raise Unfit(_why_not(type(value), error)) from None
    item = _lowering(type(dumped))(dumped, depth, None)
    _sort_sets(value, item)
    if check:
        check(value, item)
    return item


def _why_not(cls: type, error: Exception) -> str:
    if hasattr(cls, "__await__"):
        return "it has not been awaited; put `await` before the call that made it"
    if not is_model(cls):
        return f"{cls.__name__} is not a supported class; use JSON types, a dataclass or a model"
    cause = f"pydantic cannot write this {cls.__name__}: {error}"
    if "utf-8" in cause:
        cause += '; for binary data, set its ser_json_bytes and val_json_bytes to "base64"'
    return cause


def _sort_sets(value: Any, dumped: Any) -> None:
    """Sort the lists that pydantic made of the sets in `value`."""
    pairs: Iterable[tuple[Any, Any]] = ()
    fields = fields_of(type(value))
    if fields == ("root",) and hasattr(value, "__pydantic_root_model__"):
        pairs = [(value.root, dumped)]
    elif type(dumped) is list and isinstance(value, list | tuple | deque | Set):
        pairs = zip(value, dumped, strict=False)
    elif type(dumped) is dict and fields is not None:
        pairs = [(getattr(value, k, None), v) for k, v in dumped.items() if type(v) in _NESTED]
    elif type(dumped) is dict and isinstance(value, Mapping):
        pairs = zip(value.values(), dumped.values(), strict=False)
    for part, dumped_part in pairs:
        if type(dumped_part) in _NESTED:
            _sort_sets(part, dumped_part)
    if type(dumped) is list and isinstance(value, Set):
        _sort(dumped)


# The first base that matches decides.
_BY_BASE: Final[tuple[tuple[type | tuple[type, ...], _Lower], ...]] = (
    ((bool, type(None)), _as_is),
    (str, _text),
    (int, _integer),
    (float, _float),
    (Mapping, _mapping),
    ((list, tuple, deque), _sequence),
    (Set, _set),
    ((bytes, bytearray), _binary),
    ((datetime, time), _clock),
    (date, _date),
    (UUID, _uuid),
    (Decimal, _decimal),
)


@cached_by_class
def _lowering(cls: Any) -> _Lower:
    if issubclass(cls, Enum):
        return _enum
    if is_model(cls):
        return _by_pydantic
    if fields_of(cls) is not None:
        return _named_tuple if issubclass(cls, tuple) else _dataclass
    return next((how for base, how in _BY_BASE if issubclass(cls, base)), _by_pydantic)
