"""Read a payload as a type hint."""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time
from functools import lru_cache, partial
from types import NoneType
from typing import Any, Final, TypeAlias

import orjson

from perdure.journal.codec import hints
from perdure.journal.codec.classes import tag_of
from perdure.journal.codec.line import TAB, parts_of, plain, refuse_sealed
from perdure.journal.codec.notes import FORMAT_1, Note, split
from perdure.journal.codec.restoring import Restorer, in_order, with_numbers
from perdure.journal.codec.shapes import ANY, Shape, shape_of
from perdure.journal.codec.unfit import brief
from perdure.journal.errors import PayloadError

Decoder: TypeAlias = Callable[[bytes], Any]
_Reader: TypeAlias = Callable[[bytes, bytes, bytes], Any]  # Takes the parts of a payload.

# pydantic reads these only from text that is mended first, or not exactly.
_NEVER_IMPLIED: Final = (int, float, bytes, datetime, time, defaultdict)
_SHORT_NOTE: Final = 1024  # Bytes. What is learned about such a note is cached.


def decode(data: bytes, hint: Any = Any) -> Any:
    return untyped(data) if hint is Any else _value_decoder(hint)(data)


def decoder(hint: Any) -> Decoder:
    """A function that reads a payload as `hint`, or raises `PayloadError`.

    A record may become one of another class, by its shape, because the class can have been renamed
    since it was journaled.
    """
    return untyped if hint is Any else _value_decoder(hint)


def message_decoder(hint: Any) -> Decoder:
    """As `decoder`, but a record never becomes one of another class."""
    if hint is Any:
        return untyped
    return _old_message_decoder(hint) if FORMAT_1.get() else _message_decoder(hint)


def untyped(data: bytes) -> Any:
    """The value as plain JSON, but for the parts that need no hint to come back as themselves."""
    if TAB not in data:
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    value, note = plain(data), parts_of(data)[2]
    return Restorer().mend(value, value, plain(note), ANY) if note else value


def editable(data: bytes, hint: Any = Any) -> Any:
    """As `decode`, but a record that comes as a dict is still that record when stored again."""
    _, name, note = parts_of(data)
    if hint is not Any or not (name or b'"class":' in note):
        return decode(data, hint)
    return Restorer(remembering=True).build(*split(data), ANY)


def _decoder(hint: Any, message: bool = False, keep_keys: bool = False) -> Decoder:
    shape = shape_of(hint)
    by_tag: dict[bytes, list[Any]] = {}
    for member in hints.members_of(hint):
        cls = hints.class_of(member)
        by_tag.setdefault(tag_of(cls) if isinstance(cls, type) else b"", []).append(member)
    if shape.untyped and list(by_tag) == [b""]:
        return untyped
    ordered = keep_keys or not message
    by_shape = _by_shape(hint, keep_keys, ordered)
    whole = _noted(shape, by_shape, message)
    if list(by_tag) == [b""]:
        return lambda data: whole(*parts_of(data)) if TAB in data else by_shape(data)
    unions = {tag: hints.union_of(members) for tag, members in by_tag.items()}
    readers = {
        tag: _noted(shape_of(union), _by_shape(union, keep_keys, ordered), message)
        for tag, union in unions.items()
    }
    return _by_tag(hint, readers, whole, message)


_value_decoder: Final = hints.cached_by_hint(_decoder)
_message_decoder: Final = hints.cached_by_hint(partial(_decoder, message=True, keep_keys=True))
_old_message_decoder: Final = hints.cached_by_hint(partial(_decoder, message=True))


def _by_tag(hint: Any, readers: dict[bytes, _Reader], whole: _Reader, message: bool) -> Decoder:
    classless = readers.get(b"")

    def read(data: bytes) -> Any:
        text, _, tag = data.partition(b"\t")
        note = b""
        if tag not in readers:  # A note or a trace may follow it.
            text, tag, note = parts_of(data)
        if tag and tag in readers:
            return readers[tag](text, tag, note)
        for name, reader in readers.items():
            # A generic model's name has its parameters, which one side may have left out.
            if tag and (name.startswith(tag + b"[") or tag.startswith(name + b"[")):
                return reader(text, tag, note)
        if classless and (message or not tag):
            with suppress(PayloadError):
                return classless(text, tag, note)
        if tag and message:
            refuse_sealed(data)
            raise PayloadError(f"expected {hints.name_of(hint)}, got {tag.decode()}")
        return whole(text, tag, note)

    return read


def _noted(shape: Shape, by_shape: Callable[[Any], Any], message: bool) -> _Reader:
    restorer = Restorer(message)

    @lru_cache(64)
    def is_implied(tag: bytes, noted: bytes) -> bool:
        note = plain(noted) | ({"class": tag.decode("unicode_escape")} if tag else {})
        return _is_implied(note, shape)

    def read(text: bytes, tag: bytes, noted: bytes) -> Any:
        if not noted:
            return by_shape(text)
        if len(noted) < _SHORT_NOTE and is_implied(tag, noted):
            with suppress(PayloadError):
                return by_shape(text)
        data, note = plain(text), plain(noted)
        if tag:
            note["class"] = tag.decode("unicode_escape")
        if "exact" in note and not tag:
            with suppress(PayloadError):
                return _built(Restorer(message, exact=True), data, note, shape)
        try:
            numbers = b'"is":"float"' in noted or b'"is":"int"' in noted
            typed = numbers and not shape.is_json
            copy = by_shape(with_numbers(data, note) if typed else text)
        except PayloadError as error:
            with suppress(PayloadError):
                return _built(restorer, data, note, shape)
            raise error from None
        return restorer.mend(copy, data, note, shape)

    return read


def _is_implied(note: Note, shape: Shape) -> bool:
    """Whether the hint alone says all that the note does, so that there is nothing to mend."""
    classes = [cls for cls in shape.classes if cls is not NoneType]
    if len(classes) != 1 or not isinstance(cls := classes[0], type):
        return False
    if note.get("class", note.get("is", cls.__name__)) != cls.__name__ or cls in _NEVER_IMPLIED:
        return False
    for key, inner in note.items():
        if key == "*":
            parts = [*map(shape.part, shape.fields)] or shape.values
        elif key[0] == ".":
            parts = [shape.part(key[1:])] if key[1:] in shape.fields else shape.values
        elif key in ("class", "is"):
            continue
        else:
            return False
        if not parts or not all(_is_implied(inner, part) for part in parts):
            return False
    return True


def _built(restorer: Restorer, data: Any, note: Note, shape: Shape) -> Any:
    """The value from its parts. The hint's own rules hold, though not those inside its records."""
    from typing_extensions import is_typeddict

    value = restorer.build(data, note, shape)
    if not shape.is_json and not any(map(is_typeddict, shape.outside_records)):
        try:
            if "class" not in note:
                hints.checker(shape.hint)(value)
        except Exception as error:  # Validators may raise anything.
            raise hints.misfit(shape.hint, error) from None
    return value


def _by_shape(hint: Any, keep_keys: bool, ordered: bool) -> Callable[[Any], Any]:
    """Reads JSON text. Under format 1, a typed dict came in the order of its class."""
    shape = shape_of(hint)
    if any(map(hints.is_untyped, hints.members_of(hint))):
        return plain
    if not shape.untyped and shape.is_json:
        return _by_json_class(hint, frozenset(shape.classes))
    validate = hints.key_keeping_validator(hint) if keep_keys else hints.validator(hint)
    if not (ordered and hints.has_typed_dict(hint)):
        return validate
    return lambda text: (
        validate(text) if FORMAT_1.get() else in_order(validate(text), json.loads(text))
    )


def _by_json_class(hint: Any, classes: frozenset[type]) -> Decoder:
    def read(data: bytes) -> Any:
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:
            value = plain(data)  # It says what is wrong.
        if type(value) in classes:
            return value
        if type(value) is int and float in classes:
            return float(value)
        raise PayloadError(f"expected {hints.name_of(hint)}, got {brief(value)}")

    return read
