"""Write a value as a payload, and prove that it can be read back."""

from collections.abc import Callable
from functools import lru_cache, partial
from types import NoneType
from typing import Any, Final, TypeAlias

import orjson

from perdure.journal.codec import hints
from perdure.journal.codec.classes import CACHE_SIZE, fields_of, tag_of
from perdure.journal.codec.comparing import require_equal
from perdure.journal.codec.line import plain
from perdure.journal.codec.lowering import MAX_INT, MIN_INT, lower
from perdure.journal.codec.reading import Decoder, decoder
from perdure.journal.codec.unfit import Unfit
from perdure.journal.errors import PayloadError, UsageError

Encoder: TypeAlias = Callable[[Any], bytes]

_JSON_CLASSES: Final = (str, dict, int, list, float, bool, NoneType)
# Makes orjson refuse these, rather than write them in its own way.
_JSON_ONLY: Final = (
    orjson.OPT_PASSTHROUGH_SUBCLASS
    | orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
)


def encode(value: Any, hint: Any = Any) -> bytes:
    """The payload of `value`, or `PayloadError` if reading it as `hint` would not give it back."""
    if hint is Any:
        return _plain_json(value) or _payload(value, None)
    return encoder(hint)(value)


@hints.cached_by_hint
def encoder(hint: Any) -> Encoder:
    """`encode` for one hint."""
    read = decoder(hint)
    if read is plain:
        return encode
    # Where the hint names only JSON's classes, a value of one of them need not be read back.
    members = list(hints.members_of(hint))
    certain = members if all(member in _JSON_CLASSES for member in members) else []

    def write(value: Any) -> bytes:
        data = _plain_json(value)
        if data and (type(value) in certain or read(data) == value):
            return data
        return _payload(value, read)

    return write


def _plain_json(value: Any) -> bytes | None:
    """The payload of a value that is plain JSON through and through, as most are."""
    cls = type(value)
    if cls is int and MIN_INT <= value <= MAX_INT:
        return b"%d" % value
    if value is None:
        return b"null"
    if cls not in _JSON_CLASSES:
        return None
    try:
        data = orjson.dumps(value, option=_JSON_ONLY)
        if cls is str or orjson.loads(data) == value:
            return bytes(memoryview(data))  # orjson's own result holds 4 KB, however short.
    except (TypeError, ValueError):
        pass
    return None


def _payload(value: Any, read: Decoder | None) -> bytes:
    """Without `read`, the reader's hint is unknown, so each part is tried as its own class."""
    cls: Any = type(value)
    tag = tag_of(cls)
    if tag and not read:
        read = _own_decoder(cls)
    records: list[tuple[type, bytes]] = []
    try:
        data = orjson.dumps(lower(value, None if read else partial(_check_part, records)))
        data = b"%b\t%b" % (data, tag) if tag else bytes(memoryview(data))
        if read:
            require_equal(value, read(data))
        elif records:
            _require_distinct(records)
    except Unfit as unfit:
        raise unfit.as_error() from None
    except RecursionError:
        raise PayloadError("cannot store value: it is too deep, or contains itself") from None
    return data


@lru_cache(CACHE_SIZE)
def _own_decoder(*classes: Any) -> Decoder | None:
    """None where the classes alone do not say how to read their instances."""
    if any(getattr(cls, "__parameters__", ()) for cls in classes):
        return None
    try:
        return decoder(hints.union_of(classes))
    except UsageError:
        return None


def _check_part(records: list[tuple[type, bytes]], part: Any, lowered: Any) -> None:
    cls: Any = type(part)
    if read := _own_decoder(cls):
        data = bytes(memoryview(orjson.dumps(lowered)))
        try:
            require_equal(part, read(data))
        except PayloadError as error:
            raise Unfit(str(error)) from None
        if fields_of(cls) is not None:
            records.append((cls, data))


def _require_distinct(records: list[tuple[type, bytes]]) -> None:
    """Parts carry no tag, so the reader's union has only their shapes to tell them apart by."""
    classes = dict.fromkeys(cls for cls, _ in records)
    if len(classes) < 2:
        return
    # A tie goes to a union's first member, so each class is tried in the last place.
    unions = {cls: _own_decoder(*(c for c in classes if c is not cls), cls) for cls in classes}
    for cls, data in records:
        if (read := unions[cls]) and (rival := type(read(data))) is not cls:
            raise Unfit(
                f"{cls.__name__} and {rival.__name__} look alike inside one value; send them one "
                "by one, or give each a Literal field that tells them apart"
            )
