"""Write a value as a payload, and prove that it can be read back."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import NoneType
from typing import Any, Final, TypeAlias

import orjson

from perdure.journal.codec import hints
from perdure.journal.codec.classes import attributes_of, cached_by_class, fields_of, is_model, tag_of
from perdure.journal.codec.comparing import Rigour, lost_attributes, require_alike
from perdure.journal.codec.lowering import lower, lower_fields
from perdure.journal.codec.notes import FORMAT_1, MAX_INT, MIN_INT, Note, Noted, join
from perdure.journal.codec.reading import Decoder, decoder, untyped
from perdure.journal.codec.shapes import shape_of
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
    if read is untyped:
        return encode
    # Where the hint names only JSON's classes, a value of one of them need not be read back.
    members = list(hints.members_of(hint))
    certain = members if all(member in _JSON_CLASSES for member in members) else []
    # orjson writes an enum as its value, which it may equal.
    named = shape_of(hint).outside_records
    enums = any(isinstance(cls, type) and issubclass(cls, Enum) for cls in named)

    def write(value: Any) -> bytes:
        if not enums and (data := _plain_json(value)):
            if type(value) in certain:
                return data
            try:
                if read(data) == value:
                    return data
            except (PayloadError, ValueError):  # An array's `==` has no truth value.
                pass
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
    try:
        if read is None:
            return _join(value, *lower(value, 0, _careful))
        try:
            return _proven(value, lower(value), read, _rigour())
        except (Unfit, PayloadError) as error:
            data, note = lower(value, 0, partial(_careful, hinted=True))
            try:
                return _proven(value, (data, (note or {}) | {"exact": 1}), read)
            except PayloadError:
                raise error from None
    except Unfit as unfit:
        raise unfit.as_error() from None
    except (RecursionError, orjson.JSONEncodeError):
        raise PayloadError("cannot store value: it is too deep, or contains itself") from None


def _rigour() -> Rigour:
    return Rigour.EQUAL if FORMAT_1.get() else Rigour.ALIKE


def _join(value: Any, data: Any, note: Note | None) -> bytes:
    if note and "class" in note:
        rest = {key: item for key, item in note.items() if key != "class"}
        return join(data, rest, tag_of(type(value)))
    return join(data, note)


def _proven(value: Any, noted: Noted, read: Decoder, rigour: Rigour = Rigour.ALIKE) -> bytes:
    payload = _join(value, *noted)
    require_alike(value, read(payload), rigour)
    return payload


def _careful(part: Any, depth: int, hinted: bool = False) -> Noted:
    """Lower a part so that its own class reads it back: by validation, or else from its fields."""
    cls: Any = type(part)
    read, is_record = _own_decoder(cls), fields_of(cls) is not None
    inner = partial(_careful, hinted=hinted)
    if read is None and not (hinted and is_record):
        by_fields = is_record and not is_model(cls)
        return lower_fields(part, depth, inner) if by_fields else lower(part, depth)
    if read is None:
        return _built(part, depth, inner, None)
    copy = None
    try:
        noted = lower(part, depth)
        copy = read(_join(part, *noted))
        require_alike(part, copy, _rigour())
    except (Unfit, PayloadError) as error:
        try:
            if not is_record and not isinstance(part, Enum):
                raise
            noted = _built(part, depth, inner, copy)
            _proven(part, noted, read)
        except PayloadError:
            raise (error if isinstance(error, Unfit) else Unfit(str(error))) from None
    return noted


def _built(part: Any, depth: int, careful: Callable[[Any, int], Noted], copy: Any) -> Noted:
    """`copy` is what validation made of the part, if anything."""
    if isinstance(part, Enum):
        return lower(part, depth)[0], {"class": type(part).__name__, "built": part.name}
    data, note = lower_fields(part, depth, careful)
    attributes, stored = attributes_of(part), {}
    for name in lost_attributes(attributes, copy):
        with suppress(Unfit):  # The comparison will name it.
            stored[name] = lower(attributes[name], depth + 1)
    return data, (note or {}) | {"built": 1} | ({"attrs": stored} if stored else {})


@cached_by_class
def _own_decoder(cls: Any) -> Decoder | None:
    """None where the class alone does not say how to read its instances."""
    if getattr(cls, "__parameters__", ()):
        return None
    try:
        return decoder(cls)
    except UsageError:
        return None
