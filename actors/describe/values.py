"""Stored values as JSON text. A payload is JSON already, so a large one is never parsed."""

import re
from typing import Final, NamedTuple

import orjson

from perdure.journal import codec
from perdure.journal.errors import PayloadError
from perdure.journal.events import Event
from perdure.journal.failures import ErrorInfo
from perdure.journal.large import LARGE

_STAND_IN: Final = b'"\\u0000part %d"'
_STAND_INS: Final = re.compile(rb'"\\u0000part (\d+)"')
_MOST_BYTES: Final = 4  # Of one character.


class Value(NamedTuple):
    json: bytes = b""
    problem: str = ""  # Why there is no JSON.

    def start(self, width: int) -> str:
        text = self.json[: _MOST_BYTES * width].decode(errors="ignore")
        return text if len(text[:width].encode()) == len(self.json) else f"{text[:width]}…"


def value_of(payload: bytes) -> Value:
    if payload.startswith(codec.SEALED):
        return Value(problem="Sealed by a payload plugin")
    return Value(payload.partition(b"\t")[0] or b"null")


def value_in(event: Event) -> Value:
    """As `event.value`."""
    parts = event.payload.split(codec.SEPARATOR)
    brief = (part if len(part) < LARGE else _STAND_IN % n for n, part in enumerate(parts))
    try:
        json = orjson.dumps(event._replace(payload=codec.SEPARATOR.join(brief)).value)
    except PayloadError as error:
        return Value(problem=str(error))
    if max(map(len, parts)) < LARGE:
        return Value(json)
    return Value(_STAND_INS.sub(lambda found: value_of(parts[int(found[1])]).json, json))


def error_in(event: Event) -> ErrorInfo | None:
    if event.kind != "failed" and (event.kind not in ("result", "reply") or event.name != "error"):
        return None
    match event.value:
        case {"type": kind, "message": message, "traceback": traceback}:
            return ErrorInfo(kind, message, traceback)
    return ErrorInfo("Error", str(event.value), "")


def is_sealed(error: ErrorInfo | None) -> bool:
    """Whether it stands in for an error that only a missing payload plugin could read."""
    try:
        codec.plain(codec.SEALED)
    except PayloadError as refusal:
        return error == ErrorInfo("PayloadError", str(refusal), "")
    return False


def size_of(length: int) -> str:
    return f"{length / 2**20:.1f} MiB" if length >= 2**20 else f"{length / 2**10:,.0f} KiB"
