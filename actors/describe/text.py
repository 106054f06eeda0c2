"""Values as text that a terminal or a browser shows and does not obey."""

from __future__ import annotations

import json
import re
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Final

import orjson

if TYPE_CHECKING:
    from perdure.journal.failures import ErrorInfo

_BEYOND_ASCII: Final = re.compile(r"[^ -~]")
_UNITS: Final = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def escape(text: str) -> str:
    """One line, with JSON's escapes for controls, bidi marks and all else that is invisible."""
    if text.isprintable():
        return text
    return _BEYOND_ASCII.sub(lambda c: c[0] if c[0].isprintable() else json.dumps(c[0])[1:-1], text)


def dumps(value: Any) -> str:
    """One line of JSON. Dataclasses and named tuples become objects."""
    return escape(orjson.dumps(value, default=lambda named: named._asdict()).decode())


def label(name: str) -> str:
    """A name as it is, or as a JSON string where it could be mistaken for another."""
    plain = name.isprintable() and name == name.strip() and not name.startswith('"')
    return name if plain else dumps(name)


def clip(text: str, width: int | None = 200) -> str:
    if width is None or len(text) <= width:
        return text
    return f"{text[:width]}… ({len(text) - width:,} more characters)"


def headline(error: ErrorInfo) -> str:
    return f"{error.type}: {error.message}" if error.message else error.type


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clock(moment: datetime, timespec: str = "seconds") -> str:
    return f"{moment.astimezone(UTC).replace(tzinfo=None).isoformat(' ', timespec)}Z"


def span(length: timedelta) -> str:
    """In its two largest units, such as "3h 20m", or in milliseconds if under a second."""
    seconds = abs(length.total_seconds())
    if 0 < seconds < 1:
        return f"{int(seconds * 1000) or '<1'}ms"
    for (unit, size), (next_unit, next_size) in pairwise(_UNITS):
        if seconds >= size:
            rest = int(seconds % size // next_size)
            return f"{int(seconds // size):,}{unit}" + (f" {rest}{next_unit}" if rest else "")
    return f"{int(seconds)}s"


def relative(moment: datetime, now: datetime | None = None) -> str:
    """Such as "3h 20m ago" or "in 45s"."""
    ahead = moment - (now or datetime.now(UTC))
    if abs(ahead) < timedelta(seconds=1):
        return "just now"
    return f"in {span(ahead)}" if ahead > timedelta(0) else f"{span(ahead)} ago"
