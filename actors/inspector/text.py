"""Values, times and links as text. The templates escape all of it."""

from datetime import UTC, datetime, timedelta
from typing import Any, Final
from urllib.parse import quote, urlencode

import orjson

_PREVIEW: Final = 200
_UNITS: Final = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 0.001))


def visible(text: str) -> str:
    """With escapes for what a browser would hide or obey, such as a change of direction."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def clip(text: str, limit: int = _PREVIEW) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"


def preview(value: Any, limit: int = _PREVIEW) -> str:
    return clip(orjson.dumps(value)[: 4 * limit + 4].decode(errors="ignore"), limit)


def link(page: str, **parameters: str | int | None) -> str:
    """Relative, to work under any prefix. Ids go in the query, where ".." and "/" mean nothing."""
    given = {name: value for name, value in parameters.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, quote_via=quote)}" if given else page


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def length(span: timedelta) -> str:
    seconds = abs(span.total_seconds())
    for unit, size in _UNITS:
        if seconds >= size:
            amount = seconds / size
            return f"{amount:,.0f} {unit}" if amount >= 10 else f"{amount:.2g} {unit}"
    return "<1 ms" if seconds else "0 s"


def relative(moment: datetime) -> str:
    span = datetime.now(UTC) - moment
    if abs(span) < timedelta(seconds=1):
        return "just now"
    return f"{length(span)} ago" if span > timedelta(0) else f"in {length(span)}"


def clock(moment: datetime) -> str:
    return moment.replace(tzinfo=None).isoformat(" ", "milliseconds")
