"""A payload is one line: compact JSON, then optionally a tab and a tag, then a tab and a trace.

The tag is the name of the value's class, if it has one, and then optionally `NOTED` and a note.
JSON escapes control characters, so a payload holds no other tab, no newline and no `SEPARATOR`.
"""

from typing import Any, Final

import orjson

from perdure.journal.errors import CorruptJournal, PayloadError, UsageError

SEPARATOR: Final = b"\x1f"  # Joins payloads into a bundle.
NOTED: Final = b"\x1e"  # In a tag, comes before the note.
SEALED: Final = b"\0"  # Opens bytes that went through a payload plugin.
TAB: Final = 9  # Looking for an int in bytes is several times faster than looking for bytes.

_STILL_SEALED: Final = (
    "it was written through a payload plugin (perdure_encode_payload) that is missing here "
    "or failed to decode it; open the store with the same plugins and keys"
)


def require_unsealed(data: bytes) -> bytes:
    if data and not data[0]:
        raise CorruptJournal(_STILL_SEALED)
    return data


def refuse_sealed(data: bytes) -> None:
    if data.startswith(SEALED):
        raise PayloadError(f"cannot read the payload: {_STILL_SEALED}") from None


def parts_of(payload: bytes) -> tuple[bytes, bytes, bytes]:
    """Its JSON, its class's name and its note."""
    text, _, rest = payload.partition(b"\t")
    name, _, note = rest.partition(b"\t")[0].partition(NOTED)
    return text, name, note


def without_note(payload: bytes) -> bytes:
    return payload.partition(NOTED)[0].rstrip(b"\t")


def plain(data: bytes) -> Any:
    """The payload's value as plain JSON."""
    try:
        return orjson.loads(data.partition(b"\t")[0] if TAB in data else data)
    except orjson.JSONDecodeError as error:
        refuse_sealed(data)
        raise PayloadError(f"the payload is not JSON: {error}") from None


def with_trace(payload: bytes, trace: str) -> bytes:
    """The payload, or a bundle's last one, with `trace` in place of any that it had."""
    if not (trace.isascii() and trace.isprintable()):
        raise UsageError(f"a trace is printable ASCII, not {trace!r}")
    others, separator, last = payload.rpartition(SEPARATOR)
    text, _, rest = last.partition(b"\t")
    parts = (others, separator, text, rest.partition(b"\t")[0], trace.encode())
    return (b"%b%b%b\t%b\t%b" % parts).rstrip(b"\t")


def trace_of(payload: bytes) -> str:
    """The trace of a payload, or of a bundle's last one; "" if there is none."""
    if TAB not in payload or not payload[0]:
        return ""
    start = payload.rfind(SEPARATOR) + 1
    last_tab = payload.rfind(b"\t", start)
    if last_tab == payload.find(b"\t", start):
        return ""
    return payload[last_tab + 1 :].decode()


def same(a: bytes, b: bytes) -> bool:
    """Whether two payloads or bundles hold equal values, whatever their tags, traces or order."""
    if a == b:
        return True
    if not a or not b:
        return False
    return list(map(plain, a.split(SEPARATOR))) == list(map(plain, b.split(SEPARATOR)))
