"""Values as text that a terminal or a shell shows and does not obey."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Final

import orjson

import perdure

_BEYOND_ASCII: Final = re.compile(r"[^ -~]")
_PASSWORDS: Final = (
    re.compile(r"/[^/:@]*(:)(?!//)(.+)(@)", re.DOTALL),
    re.compile(r"^[^/:@]*(:)(?!//)(.+)(@)(?=.*[/:])", re.DOTALL),
    re.compile(r"((?:password|pwd)\s*=\s*)([^&]+)()", re.IGNORECASE),
)
_SPANS: Final = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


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


def clip(text: str, width: int | None) -> str:
    if width is None or len(text) <= width:
        return text
    return f"{text[:width]}… ({len(text) - width:,} more characters)"


def headline(error: perdure.ErrorInfo) -> str:
    return f"{error.type}: {error.message}" if error.message else error.type


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def journal_time(microseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)


def clock(moment: datetime, timespec: str = "seconds") -> str:
    return f"{moment.astimezone(UTC).replace(tzinfo=None).isoformat(' ', timespec)}Z"


def relative(moment: datetime) -> str:
    """Such as "3h 20m ago" or "in 45s"."""
    ahead = (moment - datetime.now(UTC)).total_seconds()
    left = int(abs(ahead))
    parts: list[str] = []
    for unit, size in _SPANS:
        number, left = divmod(left, size)
        if number or parts or size == 1:
            parts.append(f"{number}{unit}")
    span = " ".join(parts[:2])
    return f"in {span}" if ahead > 0 else f"{span} ago"


def without_passwords(text: str, words: Iterable[str]) -> str:
    """`text` less every password in the `words` of a command line, even in a mistyped URL."""
    for word in words:
        for pattern in _PASSWORDS:
            for before, secret, after in pattern.findall(word):
                for spelling in (secret, repr(secret)[1:-1]):
                    text = text.replace(f"{before}{spelling}{after}", f"{before}***{after}")
    return text


def command_line(command: str, store: str, *arguments: str, options: str = "") -> str:
    """A perdure command to paste into a shell. A store that has a password is left to fill in."""
    words = [store if without_passwords(store, [store]) == store else "STORE", *arguments]
    quoted = [_quote(word) for word in words]
    dashed = any(word.startswith("-") for word in words)
    parts = (options, "--", *quoted) if dashed else (*quoted, options)
    return " ".join(filter(None, ("perdure", command, *parts)))


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    octets = word.encode(errors="surrogateescape")
    escaped = (chr(o) if 32 <= o < 127 and o not in b"'\\!" else f"\\x{o:02x}" for o in octets)
    return f"$'{''.join(escaped)}'"
