"""Apply a note: to mend the copy that pydantic read, or to build a value from its parts."""

import dataclasses
import json
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import Any, Final

import orjson

from perdure.journal.codec import hints
from perdure.journal.codec.classes import fields_of, is_model, put, values_of
from perdure.journal.codec.notes import (
    CONTAINERS,
    FACTORIES,
    LEAVES,
    Fields,
    Note,
    key_notes,
    note_at,
    read_leaf,
)
from perdure.journal.codec.shapes import ANY, Shape, required_keys
from perdure.journal.codec.unfit import brief
from perdure.journal.errors import PayloadError

_PLAIN_UNLESS_ASKED: Final = (tuple, set, frozenset)


def validated(data: Any, note: Note | None, hint: Any) -> Any:
    value = hints.validator(hint)(with_numbers(data, note))
    return in_order(value, data) if hints.has_typed_dict(hint) else value


def in_order(value: Any, data: Any) -> Any:
    """`value`, with its keys put in their stored order. pydantic gives a typed dict its class's."""
    if type(data) is list and isinstance(value, list | tuple | deque):
        pairs: Iterable[Any] = zip(value, data, strict=False)
    elif _is_root_model(type(value)):
        pairs = [(value.root, data)]
    elif type(data) is not dict:
        return value
    elif type(value) is dict and value.keys() <= data.keys():
        value.update({name: value.pop(name) for name in data if name in value})
        pairs = [(item, data[name]) for name, item in value.items()]
    elif fields_of(type(value)) is not None:
        pairs = [(item, data.get(name)) for name, item in values_of(value).items()]
    else:
        pairs = zip(value.values(), data.values(), strict=False) if isinstance(value, dict) else ()
    for item, stored in pairs:
        if type(stored) in (dict, list):
            in_order(item, stored)
    return value


def with_numbers(data: Any, note: Note | None) -> bytes | str:
    """JSON text for pydantic, which reads NaN and long integers if they are not quoted."""
    if note and (b'"is":"float"' in (text := orjson.dumps(note)) or b'"is":"int"' in text):
        with suppress(ValueError):  # Too many digits.
            return json.dumps(_numbers(data, note))
    return orjson.dumps(data)


def _numbers(data: Any, note: Note | None) -> Any:
    if not note:
        return data
    if type(data) is dict:
        return {key: _numbers(item, note_at(note, key)) for key, item in data.items()}
    if type(data) is list:
        return [_numbers(item, note_at(note, index)) for index, item in enumerate(data)]
    return read_leaf(data, note) if note.get("is") in ("int", "float") else data


@dataclasses.dataclass(frozen=True, slots=True)
class Restorer:
    message: bool = False  # A record may not become one of another class.
    exact: bool = False  # A tuple or set is restored even where no hint asks for it.
    checked: bool = True  # Each part must be of a class that its hint allows.
    remembering: bool = False  # A record that has no class here becomes `Fields`.

    def mend(self, copy: Any, data: Any, note: Note | None, shape: Shape) -> Any:
        """`copy`, which was read from `data` alone, with what the note adds."""
        if not note:
            return copy
        if (leaf := LEAVES.get(note.get("is", ""))) is not None:
            if type(copy) is not leaf.cls:
                return read_leaf(data, note) if shape.untyped or shape.admits(leaf.cls) else copy
            exact = read_leaf(data, note)
            # A validator of the reader's may have changed it on purpose.
            return exact if "text" in note or _is_inexact(copy, exact) else copy
        is_record = fields_of(type(copy)) is not None
        if "class" in note:
            if members := shape.named(note["class"]):
                if "built" in note or not _is_one_of(copy, members):
                    return self._record(data, note, shape, members)
            elif is_record and self.message and type(copy).__name__ != note["class"]:
                raise PayloadError(f"expected {type(copy).__name__}, got {note['class']}")
        if is_record and not isinstance(copy, Enum):
            return self._mend_record(copy, data, note, shape.only(type(copy)))
        if isinstance(copy, dict) and type(data) is dict:
            return self._mend_dict(copy, data, note, shape)
        if type(data) is not list:
            return copy
        if type(copy) in (set, frozenset):  # Its items cannot be paired with their notes.
            noted = any(key[0] in ".*" for key in note)
            items = self._items(data, note, shape) if noted else copy
        elif type(copy) in (list, tuple, deque) and len(copy) == len(data):
            items = [
                self.mend(item, data[index], note_at(note, index), shape.part(index))
                for index, item in enumerate(copy)
            ]
        else:
            return copy
        return self._container(items, note, shape, copy)

    def _mend_record(self, copy: Any, data: Any, note: Note, shape: Shape) -> Any:
        if isinstance(copy, tuple):
            stored = enumerate(zip(copy, data if type(data) is list else (), strict=False))
            items = [self.mend(*pair, note_at(note, i), shape.part(i)) for i, pair in stored]
            return tuple.__new__(type(copy), [*items, *copy[len(items) :]])
        if _is_root_model(type(copy)):
            data = {"root": data}
        if type(data) is dict:
            for name, item in values_of(copy).items():
                if name in data and (part := note_at(note, name)):
                    put(copy, name, self.mend(item, data[name], part, shape.part(name)))
        if "unset" in note and hasattr(copy, "__pydantic_fields_set__"):
            copy.__pydantic_fields_set__.difference_update(note["unset"])
        return copy

    def _mend_dict(self, copy: Any, data: dict[str, Any], note: Note, shape: Shape) -> Any:
        items: dict[Any, Any] = {}
        if "keys" in note and len(copy) == len(data):
            stored = zip(copy.items(), data, key_notes(note, len(data)), strict=True)
            for (key, item), name, key_note in stored:
                key = self._key(name, key_note, shape.key, key)
                items[key] = self.mend(item, data[name], note_at(note, name), shape.part(name))
        else:
            # Keys are paired by name where they can be, as a typed dict comes in its own order.
            by_name = copy.keys() <= data.keys() or len(copy) != len(data)
            for (key, item), name in zip(copy.items(), copy if by_name else data, strict=True):
                part = note_at(note, name) if name in data else None
                items[key] = self.mend(item, data.get(name), part, shape.part(str(name)))
        return self._container(items, note, shape, copy)

    def _key(self, name: str, note: Note | None, shape: Shape, copy: Any) -> Any:
        if not note or "unquoted" not in note:
            return self.mend(copy, name, note, shape)
        data = orjson.loads(name)
        if shape.untyped or shape.admits(type(data)):
            copy = copy if type(copy) is float else data
        return self.mend(copy, data, note, shape)

    def _container(self, items: Any, note: Note, shape: Shape, copy: Any) -> Any:
        """The items in the container that was stored, if it is allowed; else in one like `copy`."""
        cls = CONTAINERS.get(note.get("is", ""))
        unasked = self.exact or cls not in _PLAIN_UNLESS_ASKED
        if not (cls and (shape.admits(cls) or (unasked and (shape.untyped or not self.checked)))):
            cls = type(copy)
        if cls is deque:
            return deque(items, note.get("maxlen", getattr(copy, "maxlen", None)))
        if cls is defaultdict:
            factory = FACTORIES.get(note.get("factory", ""))
            if note.get("factory") == "" or note.get("is") != "defaultdict":
                factory = getattr(copy, "default_factory", None)
            return defaultdict(factory, items)
        try:
            return items if type(items) is cls else cls(items)
        except TypeError:  # The records in a set have become dicts.
            return items

    def build(self, data: Any, note: Note | None, shape: Shape) -> Any:
        """The value, with no rule enforced but that of its class, and that only if `checked`."""
        note = note or {}
        if "class" in note and (members := shape.named(note["class"])):
            return self._record(data, note, shape, members)
        value = data
        if note.get("is") in LEAVES:
            value = read_leaf(data, note)
        elif ("class" in note or note.get("is") == "other") and not shape.untyped:
            return self._by_shape(data, note, shape)
        elif type(data) is list:
            value = self._container(self._items(data, note, shape), note, shape, data)
        elif type(data) is dict:
            value = self._container(self._entries(data, note, shape), note, shape, data)
            if self.remembering and "class" in note:
                value = Fields(value, data, note)
        if not self.checked or shape.untyped or _allows(shape, value):
            return value
        return self._by_shape(data, note, shape)

    def _by_shape(self, data: Any, note: Note, shape: Shape) -> Any:
        return self.mend(validated(data, note, shape.hint), data, note, shape)

    def _items(self, data: list[Any], note: Note, shape: Shape) -> list[Any]:
        return [self.build(item, note_at(note, i), shape.part(i)) for i, item in enumerate(data)]

    def _entries(self, data: dict[str, Any], note: Note, shape: Shape) -> dict[Any, Any]:
        entries = {}
        for name, key_note in zip(data, key_notes(note, len(data)), strict=True):
            key = orjson.loads(name) if key_note and "unquoted" in key_note else name
            key = self.build(key, key_note, shape.key)
            entries[key] = self.build(data[name], note_at(note, name), shape.part(name))
        return entries

    def _record(self, data: Any, note: Note, shape: Shape, members: list[Any]) -> Any:
        try:
            copy = validated(data, note, hints.union_of(members))
            if not _is_one_of(copy, members):  # A validator in the hint chose another class.
                copy = validated(data, note, hints.union_of(map(hints.class_of, members)))
        except PayloadError:
            if "built" not in note:
                raise
            copy = None
        if "built" not in note:
            if isinstance(copy, Enum):
                return copy
            inner = dataclasses.replace(self, exact=False, checked=True)
            return inner._mend_record(copy, data, note, shape.only(type(copy)))
        cls = max(map(hints.class_of, members), key=lambda cls: _overlap(cls, data))
        if issubclass(cls, Enum):
            return _member(cls, note["built"])
        shape = shape.only(cls)
        inner = Restorer(self.message, exact=True, checked=self.checked and not is_model(cls))
        if issubclass(cls, tuple):
            return cls(*inner._items(data, note, shape))
        record = copy if type(copy) is cls else _blank(cls)
        inner._fill(record, {"root": data} if _is_root_model(cls) else data, note, shape)
        return record

    def _fill(self, record: Any, data: dict[str, Any], note: Note, shape: Shape) -> None:
        cls, unset = type(record), note.get("unset", ())
        extra = getattr(record, "__pydantic_extra__", None)
        for name, item in data.items():
            if name in shape.fields:
                put(record, name, self.build(item, note_at(note, name), shape.part(name)))
            elif extra is not None:
                extra[name] = self.build(item, note_at(note, name), ANY)
        if missing := [*shape.fields.keys() - values_of(record).keys() - {*unset}]:
            raise PayloadError(f"expected {cls.__name__}: value.{min(missing)}: Field required")
        if hasattr(cls, "__pydantic_fields_set__"):
            given = data.keys() & values_of(record).keys() - {*unset}
            put(record, "__pydantic_fields_set__", given)
        for name, (item, item_note) in note.get("attrs", {}).items():
            put(record, name, self._attribute(item, item_note, shape.attribute(name)))
        if is_model(cls) and hasattr(record, "__dict__"):  # `model_dump` follows this order.
            held = vars(record)
            put(
                record,
                "__dict__",
                {name: held[name] for name in shape.fields if name in held} | held,
            )

    def _attribute(self, data: Any, note: Note | None, shape: Shape) -> Any:
        """Nothing enforces an attribute's annotation, so it only supplies the classes."""
        return dataclasses.replace(self, checked=False).build(data, note, shape)


def _is_inexact(copy: Any, exact: Any) -> bool:
    """pydantic loses a zone, and a model may take base64 text for the bytes themselves."""
    if hasattr(copy, "fold"):
        return bool(copy.replace(tzinfo=None) == exact.replace(tzinfo=None))
    return isinstance(copy, bytes)


def _is_one_of(copy: Any, members: list[Any]) -> bool:
    return any(type(copy) is member or type(copy) is hints.class_of(member) for member in members)


def _is_root_model(cls: type) -> bool:
    return bool(getattr(cls, "__pydantic_root_model__", False))


def _allows(shape: Shape, value: Any) -> bool:
    if isinstance(value, dict) and shape.typed_dicts and dict not in shape.classes:
        return any(value.keys() >= required_keys(cls) for cls in shape.typed_dicts)
    return shape.admits(type(value))


def _overlap(cls: Any, data: Any) -> int:
    return -len({*(fields_of(cls) or ())} ^ data.keys()) if type(data) is dict else 0


def _member(cls: Any, name: str) -> Any:
    if name not in cls.__members__:
        raise PayloadError(f"expected {cls.__name__}, which has no member {brief(name)}")
    return cls[name]


def _blank(cls: Any) -> Any:
    """An instance that has only its defaults, and has been through no `__init__`."""
    record = object.__new__(cls)
    if hasattr(cls, "__pydantic_fields_set__"):
        private = cls.__private_attributes__
        put(record, "__pydantic_private__", {} if private else None)
        put(record, "__pydantic_extra__", {} if cls.model_config.get("extra") == "allow" else None)
        put(record, "__pydantic_fields_set__", set())
        for name, field in cls.__pydantic_fields__.items():
            if not field.is_required():
                with suppress(KeyError):  # Its factory reads another field.
                    default = field.get_default(call_default_factory=True, validated_data={})
                    put(record, name, default)
        with suppress(Exception):  # It sets the private attributes, and may then read a field.
            record.model_post_init(None)
        return record
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            put(record, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            put(record, field.name, field.default)
    return record
