"""Turn any supported value into plain JSON, and a note of what the JSON does not say."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from enum import Enum
from types import NoneType
from typing import Any, Final, TypeAlias, cast

import orjson

from perdure.journal.codec import notes
from perdure.journal.codec.classes import (
    cached_by_class,
    fields_of,
    fields_set_of,
    is_model,
    values_of,
)
from perdure.journal.codec.hints import adapter
from perdure.journal.codec.notes import CONTAINERS, FACTORIES, LEAVES, Note, Noted
from perdure.journal.codec.unfit import Unfit, brief

MAX_DEPTH: Final = 254  # As deep as orjson writes.
_NO_DUMP: Final[Any] = object()

# Lowers each outermost part that only its own class can read back, given the part and its depth.
Careful: TypeAlias = Callable[[Any, int], Noted] | None


def lower(value: Any, depth: int = 0, careful: Careful = None, dump: Any = _NO_DUMP) -> Noted:
    """Inside a model, `dump` is what pydantic made of the value, and so decides its JSON."""
    return _lowering(type(value))(value, depth, careful, dump)


def lower_fields(record: Any, depth: int, careful: Careful, dump: Any = _NO_DUMP) -> Noted:
    """A record, from its fields' values."""
    cls: Any = type(record)
    note: Note = {"class": cls.__name__}
    if isinstance(record, tuple):
        data, parts = _sequence(record, depth, careful, dump)
        return data, note | (parts or {})
    values = values_of(record)
    if (given := fields_set_of(record)) is not None:
        if unset := [name for name in {**cls.__pydantic_fields__, **values} if name not in given]:
            note["unset"] = unset
        if cls.__pydantic_root_model__:
            data, root = lower(record.root, depth, careful, dump)
            return data, note | notes.of_parts(["root"], [root])
    elif len(values) < len(names := fields_of(cls) or ()):
        raise Unfit(f"its field {min({*names} - {*values})} was never set")
    dumped = dump is not _NO_DUMP
    if dumped and not isinstance(dump, dict):
        return lower(dump, depth)[0], note
    depth, data = _deeper(depth), {}
    for name, item in (dump if dumped else values).items():
        part, own = (values.get(name, item), item) if dumped else (item, dump)
        try:
            data[name], part_note = _lowering(type(part))(part, depth, careful, own)
        except Unfit as unfit:
            unfit.in_field(record, name)
            raise
        if part_note:
            note[f".{name}"] = part_note
    return data, note


def _as_dumped(dump: Any, depth: int) -> Noted:
    return lower(dump, depth)[0], None


def _constant(value: Any, depth: int, careful: Careful, dump: Any) -> Noted:
    return (value, None) if dump is _NO_DUMP or dump is value else _as_dumped(dump, depth)


def _text(value: str, depth: int, careful: Careful, dump: Any) -> Noted:
    if dump is not _NO_DUMP and dump is not value:
        return _as_dumped(dump, depth)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise Unfit(f"the text has a lone surrogate at index {error.start}") from None
    return value if type(value) is str else str.__str__(value), None


def _integer(value: int, depth: int, careful: Careful, dump: Any) -> Noted:
    if (dump is _NO_DUMP or dump is value) and notes.MIN_INT <= value <= notes.MAX_INT:
        return value, None
    return _any_integer(value, depth, careful, dump)


def _leaf(write: Callable[[Any], Noted]) -> Callable[..., Noted]:
    def lowering(value: Any, depth: int, careful: Careful, dump: Any) -> Noted:
        data, note = write(value)
        if dump is _NO_DUMP or dump is value or (note and isinstance(value, int | float)):
            return data, note
        if note is None:
            return _as_dumped(dump, depth)
        if type(value) is bytes and type(dump) is str:  # Too long to be noted as `text`.
            if dump.encode() == value:
                return dump, note | {"utf8": 1}
            return dump, note if dump.replace("-", "+").replace("_", "/") == data else None
        if dump in (data, data.replace("+00:00", "Z")):
            return dump, note
        return lower(dump, depth)[0], note | {"text": data}

    return lowering


_any_integer: Final = _leaf(LEAVES["int"].write)


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise Unfit(f"it is nested more than {MAX_DEPTH} deep")
    return depth + 1


def _dumps(value: Any, dump: Any, cls: type[Any]) -> Iterable[Any] | None:
    """What pydantic made of each part; None if a serializer gave the whole another form."""
    if dump is _NO_DUMP:
        return [dump] * len(value)
    if not isinstance(dump, cls) or len(dump) != len(value):
        return None
    return cast(Iterable[Any], dump.values() if isinstance(dump, dict) else dump)


def _sequence(value: Any, depth: int, careful: Careful, dump: Any) -> Noted:
    if (dumps := _dumps(value, dump, list)) is None:
        return _as_dumped(dump, depth)
    depth = _deeper(depth)
    data: list[Any] = []
    parts: list[Note | None] = []
    try:
        for item, dumped in zip(value, dumps):  # noqa: B905 - `_dumps` compared the lengths
            lowered, part = _lowering(type(item))(item, depth, careful, dumped)
            data.append(lowered)
            parts.append(part)
    except Unfit as unfit:
        unfit.in_item(value, len(data))
        raise
    if type(value) is list and not any(parts):
        return data, None
    if isinstance(value, Set):
        data, parts = _sorted(data, parts)
    return data, _kind(value) | notes.of_parts(range(len(data)), parts) or None


def _sorted(data: list[Any], parts: list[Note | None]) -> tuple[list[Any], list[Note | None]]:
    """A set's own order changes with the hash seed."""
    keys = data if {*map(type, data)} in ({int}, {str}) else [*map(_json, data)]
    order = sorted(range(len(data)), key=lambda i: (keys[i], _json(parts[i]) if parts[i] else ""))
    return [data[i] for i in order], [parts[i] for i in order]


def _json(data: Any) -> str:
    return orjson.dumps(data).decode()


def _mapping(value: Mapping[Any, Any], depth: int, careful: Careful, dump: Any) -> Noted:
    if (dumps := _dumps(value, dump, dict)) is None:
        return _as_dumped(dump, depth)
    depth = _deeper(depth)
    data: dict[str, Any] = {}
    key_notes, part_notes = [], []
    names = [None] * len(value) if dump is _NO_DUMP else dump
    entries = type(value).items(value)  # An attribute may hide the method.
    for (key, item), dumped, name in zip(entries, dumps, names, strict=True):
        try:
            name, key_note = _key(key, depth, careful, name)
            if name in data:
                raise Unfit(f"this key collides with another: both are {brief(name)} in JSON")
            data[name], part = _lowering(type(item))(item, depth, careful, dumped)
        except Unfit as unfit:
            unfit.in_item(value, key)
            raise
        key_notes.append(key_note)
        part_notes.append(part)
    if careful and type(value) is notes.Fields:  # Under a hint it is tried as a dict first.
        return data, notes.of_keys(key_notes) | value.note(data, part_notes)
    return data, _kind(value) | notes.of_keys(key_notes) | notes.of_parts(data, part_notes) or None


def _key(key: Any, depth: int, careful: Careful, dumped: str | None) -> Noted:
    if type(key) is str and key.isascii():
        return key if dumped is None else dumped, None
    name, note = lower(key, depth, careful)
    if name is None or isinstance(name, list | dict):
        if dumped is not None:
            return dumped, None
        raise Unfit(f"a {type(key).__name__} cannot be a key in JSON; use a str or a number")
    if not isinstance(name, str):
        name, note = _json(name), (note or {}) | {"unquoted": 1}
    if dumped in (None, name):
        return name, note
    return dumped, note | {"text": name} if note and note.get("is") in LEAVES else None


def _kind(container: Any) -> Note:
    name = type(container).__name__
    if CONTAINERS.get(name) is not type(container):
        return {}
    if isinstance(container, deque) and container.maxlen is not None:
        return {"is": name, "maxlen": container.maxlen}
    if isinstance(container, defaultdict) and container.default_factory is not None:
        return {"is": name, "factory": _factory_name(container.default_factory)}
    return {"is": name}


def _factory_name(factory: Callable[[], Any]) -> str:
    """The name of the class that makes the same default; "" if there is none."""
    with suppress(Exception):  # A factory may raise anything.
        if not isinstance(factory, type):
            made = factory()
            factory = type(made) if repr(made) == repr(type(made)()) else factory
    name = getattr(factory, "__name__", "")
    return name if FACTORIES.get(name) is factory else ""


def _careful_mapping(value: Any, depth: int, careful: Careful, dump: Any) -> Noted:
    data, note = _mapping(value, depth, careful, dump)
    if careful and note and note.get("factory") == "" and not notes.FORMAT_1.get():
        raise Unfit("its default_factory would be lost; use a class such as list or int")
    return data, note


def _record(value: Any, depth: int, careful: Careful, dump: Any) -> Noted:
    if careful:
        return careful(value, depth)
    if dump is _NO_DUMP and is_model(type(value)):
        dump = _dumped(value)
    return lower_fields(value, depth, None, dump)


def _enum(value: Enum, depth: int, careful: Careful, dump: Any) -> Noted:
    if careful:
        return careful(value, depth)
    return lower(value.value, depth, None, dump)[0], {"class": type(value).__name__}


def _other(value: Any, depth: int, careful: Careful, dump: Any) -> Noted:
    """Anything else that pydantic has a schema for, such as a path."""
    if careful:
        return careful(value, depth)
    return lower(_dumped(value) if dump is _NO_DUMP else dump, depth)[0], {"is": "other"}


def lower_by_pydantic(value: Any, hint: Any, depth: int = 0) -> Noted:
    """With the serializers that the hint holds."""
    return lower(value, depth, None, _dumped(value, hint))


def _dumped(value: Any, hint: Any = None) -> Any:
    cls = type(value)
    try:
        return adapter(hint or cls).serializer.to_python(
            value, mode="json", by_alias=False, round_trip=True, warnings="error"
        )
    except Exception as error:  # The class's own serializers may raise anything.
        if hasattr(cls, "__await__"):
            cause = "it has not been awaited; put `await` before the call that made it"
        elif is_model(cls):
            cause = f"pydantic cannot write this {cls.__name__}: {error}"
        else:
            cause = (
                f"{cls.__name__} is not a supported class; use JSON types, a dataclass or a model"
            )
        raise Unfit(cause) from None


# The first base that matches decides.
_BY_BASE: Final[tuple[tuple[Any, Callable[..., Noted]], ...]] = (
    (Enum, _enum),
    ((bool, NoneType), _constant),
    (str, _text),
    *((leaf.cls, _leaf(leaf.write)) for leaf in LEAVES.values()),
    (defaultdict, _careful_mapping),
    (Mapping, _mapping),
    ((list, tuple, deque, Set), _sequence),
)


@cached_by_class
def _lowering(cls: Any) -> Callable[[Any, int, Careful, Any], Noted]:
    if cls is int:
        return _integer
    if fields_of(cls) is not None and not issubclass(cls, Enum | notes.Embedded):
        return _record
    return next((how for base, how in _BY_BASE if issubclass(cls, base)), _other)


def is_supported(cls: type) -> bool:
    """Whether its instances are stored with no help from a schema."""
    return _lowering(cls) is not _other
