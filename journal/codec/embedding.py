"""A payload as a part of another value, which shows as its JSON and loses nothing."""

from typing import Any

from perdure.journal.codec.line import NOTED, parts_of, plain
from perdure.journal.codec.notes import Embedded
from perdure.journal.codec.writing import encode


def embed(payload: bytes) -> tuple[Any, str]:
    """A value that stands for the payload, and the name of the payload's class."""
    text, name, note = parts_of(payload)
    return Embedded(b"%b\t%b%b" % (text, NOTED, note)) if note else plain(text), name.decode()


def extract(value: Any, name: str) -> bytes:
    """The reverse of `embed`. Any other value is encoded."""
    text, own, note = parts_of(value.payload if type(value) is Embedded else encode(value))
    tag = (name.encode() or own) + (NOTED + note if note else b"")
    return b"%b\t%b" % (text, tag) if tag else text
