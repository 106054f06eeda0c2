"""Write a value as a payload, and prove that it can be read back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import NoneType
from typing import Any, Final, TypeAlias

import orjson

from perdure.journal.codec import hints
from perdure.journal.codec.classes import (
    attributes_of,
    cached_by_class,
    fields_of,
    is_model,
    tag_of,
)
from perdure.journal.codec.comparing import Rigour, lost_attributes, require_alike
from perdure.journal.codec.lowering import lower, lower_by_pydantic, lower_fields
from perdure.journal.codec.notes import FORMAT_1, MAX_INT, MIN_INT, Embedded, Noted, join
from perdure.journal.codec.reading import Decoder, decoder, untyped
from perdure.journal.codec.shapes import shape_of
from perdure.journal.codec.unfit import Unfit
from perdure.journal.errors import PayloadError, UsageError

Encoder: TypeAlias = Callable[[Any], bytes]

_JSON_CLASSES: Final = (str, dict, int, list, float, bool, NoneType)
_SCALARS: Final = frozenset(_JSON_CLASSES) - {dict, list}
# Makes orjson refuse these, rather than write them in its own way.
_JSON_ONLY: Final = (
    orjson.OPT_PASSTHROUGH_SUBCLASS
    | orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
)


def encode(value: Any, hint: Any = Any) -> bytes:
    """The payload of `value`, or `PayloadError` if reading it as `hint` would not give it back."""
    if hint is Any:
        return _plain_json(value) or _payload(value, Any, untyped)
    return encoder(hint)(value)


@hints.cached_by_hint
def encoder(hint: Any) -> Encoder:
    """`encode` for one hint."""
    read = decoder(hint)
    if read is untyped:
        return encode
    # Where the hint names only JSON's classes, a value of one of them need not be read back.
    shape = shape_of(hint)
    certain = shape.classes if shape.is_json and not shape.untyped else []
    # orjson writes an enum as its value, which it may equal.
    named = shape.outside_records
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
        return _payload(value, hint, read)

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
            return b"%b" % data  # A copy, as orjson's own result holds 4 KB, however short.
    except (TypeError, ValueError):
        pass
    return None


def _flat_dataclass(value: Any, hint: Any) -> bytes | None:
    """A shortcut for one that holds only JSON's scalars. The long way gives the same payload."""
    cls: Any = type(value)
    if (hint is not cls and hint is not Any) or (names := _dataclass_fields(cls)) is None:
        return None
    held = getattr(value, "__dict__", {})
    classes = [*map(type, held.values())]
    if tuple(held) != names or not _SCALARS.issuperset(classes) or not (read := _own_decoder(cls)):
        return None
    try:
        copy = read(payload := b"%b\t%b" % (orjson.dumps(held), tag_of(cls)))
    except (PayloadError, TypeError):
        return None
    copied = vars(copy) if type(copy) is cls else {}
    return payload if copied == held and [*map(type, copied.values())] == classes else None


@cached_by_class
def _dataclass_fields(cls: Any) -> tuple[str, ...] | None:
    special = is_model(cls) or issubclass(cls, Enum | tuple | Embedded)
    return None if special else fields_of(cls) or None


def _payload(value: Any, hint: Any, read: Decoder) -> bytes:
    if payload := _flat_dataclass(value, hint):
        return payload
    try:
        if read is untyped:  # The reader's hint is unknown, so each part is tried as its own class.
            return join(*lower(value, 0, _careful))
        return _first_proven(value, read, _ways(value, hint))[1]
    except Unfit as unfit:
        raise unfit.as_error() from None
    except RecursionError:
        raise PayloadError("cannot store value: it is too deep, or contains itself") from None


def _ways(value: Any, hint: Any) -> Iterator[Callable[[], Noted]]:
    yield partial(lower, value)
    if not shape_of(hint).is_json:
        yield partial(lower_by_pydantic, value, hint)
    yield partial(_exactly, value)


def _first_proven(
    value: Any, read: Decoder, ways: Iterable[Callable[[], Noted]]
) -> tuple[Noted, bytes]:
    """The value, lowered in the first way from which `read` gives it back, and its payload."""
    errors: list[Exception] = []
    for way in ways:
        try:
            payload = join(*(noted := way()))
            lenient = FORMAT_1.get() and not errors
            require_alike(value, read(payload), Rigour.EQUAL if lenient else Rigour.ALIKE)
            return noted, payload
        except (Unfit, PayloadError) as error:
            errors.append(error)
    # The last way overcomes the most, so what stops it is the real cause, if it can name a place.
    raise errors[-1] if isinstance(errors[-1], Unfit) else errors[0]


def _exactly(value: Any) -> Noted:
    data, note = lower(value, 0, partial(_careful, hinted=True))
    return data, (note or {}) | {"exact": 1}


def _careful(part: Any, depth: int, hinted: bool = False) -> Noted:
    """Lower a part so that its own class reads it back: by validation, or else from its fields.

    A generic class says too little. It is `hinted` if a check of something around it will follow.
    """
    cls: Any = type(part)
    read, is_record = _own_decoder(cls), fields_of(cls) is not None
    if read is None:
        if is_record and (hinted or attributes_of(part)):
            return _built(part, depth, None)
        by_fields = is_record and not is_model(cls)
        return lower_fields(part, depth, _careful) if by_fields else lower(part, depth)
    ways = [partial(lower, part, depth)]
    if is_record and not is_model(cls):
        ways.append(partial(lower_by_pydantic, part, cls, depth))
    if tag_of(cls):
        ways.append(partial(_built, part, depth, read))
    try:
        return _first_proven(part, read, ways)[0]
    except PayloadError as error:
        raise Unfit(str(error)) from None


def _built(part: Any, depth: int, read: Decoder | None) -> Noted:
    if isinstance(part, Enum):
        return lower(part, depth)[0], {"class": type(part).__name__, "built": part.name}
    data, note = lower_fields(part, depth, partial(_careful, hinted=True))
    note = (note or {}) | {"built": 1}
    attributes, stored, copy = attributes_of(part), {}, None
    if attributes and read:
        copy = read(join(data, note))
    for name in lost_attributes(attributes, copy):
        with suppress(Unfit):  # The comparison will name it.
            stored[name] = lower(attributes[name], depth + 1, partial(_careful, hinted=True))
    return data, note | ({"attrs": stored} if stored else {})


@cached_by_class
def _own_decoder(cls: Any) -> Decoder | None:
    """None where the class alone does not say how to read its instances."""
    if getattr(cls, "__parameters__", ()):
        return None
    try:
        return decoder(cls)
    except UsageError:
        return None
