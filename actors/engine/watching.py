"""Noticing that a value which the KV gave out has been changed in place.

The value is made of ordinary lists and dicts, which report nothing. So a `Watch` remembers which
objects each of them held, and looks again.
"""

import sys
from collections import deque
from enum import Enum
from itertools import chain
from operator import is_
from types import NoneType
from typing import Any, Final

from perdure.journal.codec.classes import fields_of

SCALARS: Final = frozenset({str, int, float, bool, NoneType})


class Watch:
    __slots__ = ("value", "hint", "edited", "_dicts", "_others", "_records", "_sizes", "_parts")

    def __init__(self, value: Any, hint: Any) -> None:
        self.value = value
        self.hint = hint
        self.edited = False  # Then reading the stored value again might not give the same objects.
        self.remember()

    def remember(self) -> None:
        dicts: list[Any] = []
        others: list[Any] = []
        records: list[Any] = []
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
            parts = _parts(dicts[ends[0] :], others[ends[1] :], records[ends[2] :])
            level = [part for part in parts if type(part) not in SCALARS]
        self._dicts, self._others, self._records = dicts, others, records
        self._sizes = [*map(len, chain(dicts, others))]
        self._parts = [self.value, *_parts(dicts, others, records)]

    def changed(self) -> bool:
        if self._sizes != [*map(len, chain(self._dicts, self._others))]:
            return True
        parts = [self.value, *_parts(self._dicts, self._others, self._records)]
        return len(parts) != len(self._parts) or not all(map(is_, parts, self._parts))

    def reachable(self) -> bool:
        """Whether other code may still refer to a part of the value, and so may yet change it."""
        return self._most_references() > _OWN_REFERENCES

    def _most_references(self) -> int:
        return max(map(sys.getrefcount, chain(self._dicts, self._others, self._records)), default=0)


def _parts(dicts: list[Any], others: list[Any], records: list[Any]) -> "chain[Any]":
    return chain.from_iterable(chain(dicts, map(dict.values, dicts), others, map(_held, records)))


def _held(record: Any) -> list[Any]:
    if not hasattr(record, "__dict__"):
        return [getattr(record, name, None) for name in fields_of(type(record)) or ()]
    more = (getattr(record, name, None) for name in ("__pydantic_extra__", "__pydantic_private__"))
    return [*vars(record).values(), *more]


def _can_change(part: Any) -> bool:
    if isinstance(part, tuple):
        return any(map(_can_change, part))
    return type(part).__hash__ is None or fields_of(type(part)) is not None


def _own_references() -> int:
    watch = Watch([], Any)
    return watch._most_references()


_OWN_REFERENCES: Final = _own_references()
