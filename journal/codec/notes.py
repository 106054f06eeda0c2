"""A note says what a value's JSON does not. It is a JSON object that follows the value's shape.

    is        the name of one of `LEAVES` or `CONTAINERS`
    class     the name of a record or enum, which only a hint can turn into a class
    .KEY, *   the note of one part, or of every part
    keys      the notes of a mapping's keys: one for each, or one for all
    unquoted  this key is a number or a bool
    unset     a model's fields that were left to their defaults
    built     the record is put together from its fields, because validation would change it
    attrs     such a record's other attributes, each as its JSON and its note
    exact     at the top: the whole value is put together from its parts

A leaf or container may add details of its own, such as `zone` or `maxlen`.
"""

import math
from base64 import b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache
from typing import Any, Final, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

import orjson

from perdure.journal.codec import hints
from perdure.journal.codec.classes import escaped
from perdure.journal.codec.line import NOTED, parts_of, plain
from perdure.journal.codec.unfit import Unfit, brief
from perdure.journal.errors import PayloadError

Note: TypeAlias = dict[str, Any]
Noted: TypeAlias = tuple[Any, Note | None]  # Plain JSON, and its note.

# Set in the code of an actor that began under format 1, so that it meets the refusals it met then.
FORMAT_1: Final = ContextVar("perdure_format_1", default=False)

MIN_INT: Final = -(2**63)
MAX_INT: Final = 2**64 - 1
MAX_INT_BITS: Final = 2**18  # Converting to digits takes quadratic time.

CONTAINERS: Final[dict[str, Any]] = {
    cls.__name__: cls for cls in (tuple, set, frozenset, deque, defaultdict, OrderedDict, Counter)
}
FACTORIES: Final[dict[str, Any]] = CONTAINERS | {
    cls.__name__: cls for cls in (list, dict, int, float, str, bool, bytes, Decimal, timedelta)
}


@dataclass(frozen=True, slots=True)
class Embedded:
    """A payload as part of another value. It is stored as its JSON, and keeps its own note."""

    payload: bytes


class Fields(dict[str, Any]):
    """A stored record as a dict. Stored again, it is still known as a record of its class."""

    def __init__(self, values: dict[str, Any], data: dict[str, Any], note: Note) -> None:
        super().__init__(values)
        self._data, self._note = data, note

    def note(self, data: dict[str, Any], parts: list[Note | None]) -> Note:
        """Its note, given its JSON and the notes of its values as they are now."""
        old = self._note
        unchanged = {name for name in self._data if self._data[name] == data.get(name, ...)}
        note = {key: old[key] for key in ("class", "built", "attrs") if key in old}
        unset = [name for name in old.get("unset", ()) if name in unchanged or name not in data]
        if "built" in old:  # No validation will make its enums and tuples again.
            parts = [
                note_at(old, name) if name in unchanged else part
                for name, part in zip(data, parts, strict=True)
            ]
        return note | ({"unset": unset} if unset else {}) | of_parts(data, parts)


def join(data: Any, note: Note | None) -> bytes:
    """The payload. The name of its outermost class stands before the note."""
    rest = {**note} if note else {}
    tag = escaped(rest.pop("class", ""))
    try:
        text = orjson.dumps(data)
        if rest:
            tag += NOTED + orjson.dumps(rest)
    except orjson.JSONEncodeError as error:  # A note can be a little deeper than its value.
        raise PayloadError(f"cannot store value: {error}") from None
    return b"%b\t%b" % (text, tag) if tag else b"%b" % text  # A copy, as `text` holds 4 KB.


def split(payload: bytes) -> Noted:
    _, name, noted = parts_of(payload)
    data, note = plain(payload), plain(noted) if noted else {}
    return data, {"class": name.decode("unicode_escape")} | note if name else note or None


def note_at(note: Note | None, key: object) -> Note | None:
    return (note.get("*") or note.get(f".{key}")) if note else None


def key_notes(note: Note | None, count: int) -> list[Note | None]:
    notes: list[Note | None] = (note and note.get("keys")) or [None]
    return notes * count if len(notes) == 1 else notes


def of_parts(keys: Iterable[object], notes: list[Note | None]) -> Note:
    if not any(notes):
        return {}
    if len(notes) > 1 and notes.count(notes[0]) == len(notes):
        return {"*": notes[0]}
    return {f".{key}": note for key, note in zip(keys, notes, strict=True) if note}


def of_keys(notes: list[Note | None]) -> Note:
    if not any(notes):
        return {}
    return {"keys": notes[:1] if notes.count(notes[0]) == len(notes) else notes}


def _as_before(value: object) -> None:
    if FORMAT_1.get():
        raise Unfit(f"an actor that began under format 1 cannot store {brief(value)}; use a str")


def _write_int(value: int) -> Noted:
    if MIN_INT <= value <= MAX_INT:
        return int.__int__(value), None
    _as_before(value)
    if value.bit_length() > MAX_INT_BITS:
        raise Unfit(f"the integer has more than {MAX_INT_BITS:,} bits; use bytes")
    return str(Decimal(value)), {"is": "int"}  # `str` alone stops at 4,300 digits.


def _write_float(value: float) -> Noted:
    if math.isfinite(value):
        return float.__float__(value), None
    _as_before(value)
    return str(Decimal(value)), {"is": "float"}


def _write_decimal(value: Decimal) -> Noted:
    if not value.is_finite():
        _as_before(value)
    return str(value), {"is": "Decimal"}


def _write_clock(value: datetime | time) -> Noted:
    note: Note = {"is": "datetime" if isinstance(value, datetime) else "time"}
    zone = value.tzinfo
    if value.fold:
        note["fold"] = 1
    if zone is None or zone is UTC:
        pass
    elif isinstance(zone, ZoneInfo) and zone.key:
        note["zone"] = zone.key
    elif (offset := zone.utcoffset(None)) is None:
        if not FORMAT_1.get():
            raise Unfit(f"the rules of its zone {brief(zone)} would be lost; use ZoneInfo(name)")
    elif type(zone) is timezone and zone.tzname(None) != timezone(offset).tzname(None):
        note["name"] = zone.tzname(None)
    return value.isoformat(), note


def _read_clock(text: str, note: Note) -> Any:
    value = LEAVES[note["is"]].cls.fromisoformat(text)
    if "zone" in note:
        value = value.replace(tzinfo=ZoneInfo(note["zone"]))
    elif "name" in note:
        value = value.replace(tzinfo=timezone(value.utcoffset(), note["name"]))
    return value.replace(fold=1) if "fold" in note else value


def _write_embedded(value: Embedded) -> Noted:
    data, note = split(value.payload)
    return data, {"is": "Embedded", "note": note}


@dataclass(frozen=True, slots=True)
class Leaf:
    """A class whose values come back with no hint."""

    cls: Any
    write: Callable[[Any], Noted]
    read: Callable[[Any, Note], Any]


def _as_text(cls: type, write: Callable[[Any], Any], read: Callable[[str], Any]) -> Leaf:
    note = {"is": cls.__name__}
    return Leaf(cls, lambda value: (write(value), note), lambda text, _: read(text))


def _base64(value: bytes) -> str:
    return b64encode(value).decode()


@cache
def _base64_reader() -> Callable[[str], bytes]:
    """Five times as fast as the standard library's, and it takes the base64 of URLs too."""
    from pydantic_core import SchemaValidator

    return SchemaValidator({"type": "bytes"}, {"val_json_bytes": "base64"}).validate_python


def _read_bytes(text: str, note: Note) -> bytes:
    """A model may have written them as UTF-8, or in the base64 of URLs."""
    return text.encode() if "utf8" in note else _base64_reader()(text)


# A subclass comes before its base.
LEAVES: Final = {
    leaf.cls.__name__: leaf
    for leaf in (
        Leaf(int, _write_int, lambda text, _: int(Decimal(text))),
        Leaf(float, _write_float, lambda text, _: float(text)),
        Leaf(Decimal, _write_decimal, lambda text, _: Decimal(text)),
        Leaf(datetime, _write_clock, _read_clock),
        Leaf(time, _write_clock, _read_clock),
        Leaf(Embedded, _write_embedded, lambda data, note: Embedded(join(data, note["note"]))),
        _as_text(date, date.isoformat, date.fromisoformat),
        _as_text(UUID, str, UUID),
        Leaf(bytes, lambda value: (_base64(value), {"is": "bytes"}), _read_bytes),
        _as_text(bytearray, _base64, lambda text: bytearray(_base64_reader()(text))),
        _as_text(
            timedelta,
            lambda value: hints.adapter(timedelta).dump_python(value, mode="json"),
            lambda text: hints.validator(timedelta)(orjson.dumps(text)),
        ),
    )
}


def read_leaf(data: Any, note: Note) -> Any:
    """The note has the `text` where a model wrote the value in a way of its own."""
    try:
        return LEAVES[note["is"]].read(note.get("text", data), note)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise PayloadError(f"cannot read {brief(data)} as a {note['is']}: {error}") from None
