"""Noticing that a value which the KV gave out has been changed in place.

The value is made of ordinary lists and dicts, which report nothing. So a `Watch` remembers which
objects each of them held, and looks again.
"""

import sys
from collections import deque
from enum import Enum
from itertools import chain
from operator import is_
from types import MemberDescriptorType, NoneType
from typing import Any, Final

from perdure.journal.codec import encode
from perdure.journal.codec.classes import cached_by_class, fields_of
from perdure.journal.errors import PayloadError

SCALARS: Final = frozenset({str, int, float, bool, NoneType})


class Watch:
    __slots__ = (
        "value", "hint", "edited", "_dicts", "_others", "_records", "_opaque", "_sizes", "_parts",
        "_payload",
    )  # fmt: skip

    def __init__(self, value: Any, hint: Any) -> None:
        self.value = value
        self.hint = hint
        self.edited = False  # Then reading the stored value again might not give the same objects.
        self.remember()

    def remember(self) -> None:
        dicts: list[Any] = []
        others: list[Any] = []
        records: list[Any] = []
        self._opaque: list[Any] = []  # Such as an array, which only its serializer can look into.
        level = [self.value]
        while level:
            ends = len(dicts), len(others), len(records)
            for part in level:
                if isinstance(part, dict):
                    dicts.append(part)
                elif isinstance(part, list | set | deque | bytearray):
                    others.append(part)
                elif isinstance(part, tuple):
                    others += [part] if _can_change(part) else []
                elif fields_of(type(part)) is not None and not isinstance(part, Enum):
                    records.append(part)
                elif _is_opaque(type(part)):
                    self._opaque.append(part)
            parts = _parts(dicts[ends[0] :], others[ends[1] :], records[ends[2] :])
            level = [part for part in parts if type(part) not in SCALARS]
        self._dicts, self._others, self._records = dicts, others, records
        self._sizes = [*map(len, chain(dicts, others))]
        self._parts = [self.value, *_parts(dicts, others, records)]
        self._payload = self._encoded()

    def _encoded(self) -> bytes | None:
        try:
            return encode(self.value) if self._opaque else b""
        except PayloadError:
            return None

    def changed(self) -> bool:
        if self._sizes != [*map(len, chain(self._dicts, self._others))]:
            return True
        parts = [self.value, *_parts(self._dicts, self._others, self._records)]
        if len(parts) != len(self._parts) or not all(map(is_, parts, self._parts)):
            return True
        return self._encoded() != self._payload

    def reachable(self) -> bool:
        """Whether other code may still refer to a part of the value, and so may yet change it."""
        return self._most_references() > _OWN_REFERENCES

    def _most_references(self) -> int:
        changeable = chain(self._dicts, self._others, self._records, self._opaque)
        return max(map(sys.getrefcount, changeable), default=0)


def _parts(dicts: list[Any], others: list[Any], records: list[Any]) -> "chain[Any]":
    return chain.from_iterable(chain(dicts, map(dict.values, dicts), others, map(_held, records)))


def _held(record: Any) -> list[Any]:
    slots = [getattr(record, name, None) for name in _slots(type(record))]
    return [*getattr(record, "__dict__", {}).values(), *slots]


@cached_by_class
def _slots(cls: Any) -> list[str]:
    """A model's slots hold its extra fields, its private attributes and which fields were set."""
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


@cached_by_class
def _is_opaque(cls: Any) -> bool:
    """Whether its instances may change. One that is hashed by its value does not."""
    return cls.__hash__ is None or (cls.__hash__ is object.__hash__ and cls.__dictoffset__ != 0)


def _can_change(part: Any) -> bool:
    if isinstance(part, tuple):
        return any(map(_can_change, part))
    return _is_opaque(type(part)) or fields_of(type(part)) is not None


def _own_references() -> int:
    watch = Watch([], Any)
    return watch._most_references()


_OWN_REFERENCES: Final = _own_references()
