"""The limits that can be set when opening, and the checks that enforce them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from typing import Any, Final

from perdure.journal.codec import SEPARATOR
from perdure.journal.codec.line import parts_of
from perdure.journal.codec.lowering import MAX_DEPTH
from perdure.journal.codec.unfit import brief
from perdure.journal.errors import LimitError, PayloadError, UsageError
from perdure.mailbox.lines import pieces

MIB: Final = 1024 * 1024
MAX_NAME: Final = 1024  # A PostgreSQL index entry holds 2,704 bytes, and may need two names.
MAX_LABELS: Final = 32  # Of one actor.
MAX_LABEL: Final = 512  # A key, a value and an id share an index entry.
MAX_OPERATIONS: Final = 5_000_000  # An actor that makes so many without waiting stalls.

_NOTE_ROOM: Final = 4  # A note can be longer than the JSON that it describes.
_STEPS: Final = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes.
_ESCAPED: Final = re.compile(rb'\\[\\"]')  # A backslash or quote inside a string.
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'[]{}"'))


@dataclass(frozen=True)
class Limits:
    payload: int = 8 * MIB  # Bytes of JSON in one value.
    depth: int = 128  # Levels of nesting in one value.
    name: int = 512  # UTF-8 bytes in an id, or in a queue, signal or key name.
    unread: int = 10_000_000  # Messages of one actor.
    kv_keys: int = 100_000  # Of one actor.
    kv_bytes: int = 64 * MIB  # Of one actor.
    steps: int = 100_000  # Of one attempt at an activity.
    items: int = 10_000_000  # That one attempt emits.

    def __post_init__(self) -> None:
        for field in fields(self):
            require_whole(getattr(self, field.name), f"the {field.name} limit")
        if self.depth > MAX_DEPTH:
            raise UsageError(f"the depth limit can be at most {MAX_DEPTH}, as deep as orjson goes")
        if self.name > MAX_NAME:
            raise UsageError(f"the name limit can be at most {MAX_NAME}, to fit in an index")

    @cached_property
    def safe_size(self) -> int:
        """A payload of up to so many bytes is neither too large nor too deep."""
        return min(2 * self.depth, self.payload)

    def check_payload(self, data: bytes, what: str) -> None:
        """Check the size and depth of a payload, or of each one in a bundle."""
        if len(data) <= self.safe_size:
            return
        for text, _, note in map(parts_of, pieces(data, SEPARATOR)):
            if len(note) > _NOTE_ROOM * max(self.payload, MIB // 16):
                raise PayloadError(
                    f"the note of the types in {what} takes {len(note):,} bytes, over {_NOTE_ROOM} "
                    "times the payload limit; store the value elsewhere and pass a reference"
                )
            if len(text) > self.payload:
                raise PayloadError(
                    f"{what} takes {len(text):,} bytes, and the limit is {self.payload:,}; store "
                    "it elsewhere and pass a reference, or raise the payload limit"
                )
            if depth := _depth_over(self.depth, text):
                raise PayloadError(
                    f"{what} is nested {depth} deep, and the limit is {self.depth}; flatten it, "
                    "or raise the depth limit"
                )

    def check_name(self, name: object, what: str) -> None:
        if type(name) is str and name.isascii() and 0 < len(name) <= self.name and "\0" not in name:
            return
        size = len(require_name(name, what).encode())
        if size > self.name:
            raise LimitError(
                f"{what} {brief(name)} takes {size:,} bytes, and the limit is {self.name:,}"
            )


def require_whole(number: int, what: str, least: int = 1, most: float = math.inf) -> int:
    if type(number) is not int or not least <= number <= most:
        raise UsageError(f"{what} is a whole number from {least}, not {number!r}")
    return number


def require_name(name: object, what: str) -> str:
    """The checks that hold whatever the limits are."""
    if not isinstance(name, str):
        raise UsageError(f"{what} must be a str, not {brief(name)}")
    if not name:
        raise LimitError(f"{what} cannot be empty")
    if "\0" in name:
        raise LimitError(f"{what} {brief(name)} cannot contain NUL")
    if not name.isascii():
        try:
            name.encode()
        except UnicodeEncodeError:
            raise LimitError(f"{what} {brief(name)} cannot contain a lone surrogate") from None
    return name


def require_labels(labels: object, removing: bool) -> dict[str, Any]:
    """With `removing`, a value may be None."""
    if not isinstance(labels, Mapping):
        raise UsageError(f'labels takes a dict, such as {{"customer": "42"}}, not {brief(labels)}')
    if len(labels) > MAX_LABELS:
        raise LimitError(f"an actor has at most {MAX_LABELS} labels, not {len(labels):,}")

    def checked(text: object, what: str) -> str:
        if len(require_name(text, what).encode()) > MAX_LABEL:
            raise LimitError(f"{what} takes at most {MAX_LABEL} bytes, unlike {brief(text)}")
        return str.__str__(require_name(text, what))

    return {
        checked(key, "a label's key"): (
            None if value is None and removing else checked(value, f"the label {key!r}")
        )
        for key, value in labels.items()
    }


def _depth_over(limit: int, text: bytes) -> int:
    """The nesting of JSON `text` if that is over `limit`, or else 0."""
    if not text.startswith((b"[", b"{")):
        return 0
    # Count the brackets by removing them, as `replace` scans many times faster than `count`.
    if len(text) - len(text.replace(b"[", b"", limit + 1).replace(b"{", b"", limit + 1)) <= limit:
        return 0
    outline = (_ESCAPED.sub(b"", text) if b"\\" in text else text).translate(_STEPS, _NOT_STRUCTURE)
    outside_strings = b"".join(outline.replace(b'""', b"").split(b'"')[::2])
    depth = max(accumulate(memoryview(outside_strings).cast("b")), default=0)
    return depth if depth > limit else 0
