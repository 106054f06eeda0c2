"""Stored fields that a worker's classes lack, and stored state as a dict for a migration.

A path is written `lines[].price`, where `[]` stands for any item of a list or value of a dict.
"""

from collections.abc import Iterator
from itertools import chain, product
from typing import Any, Final

import orjson

from perdure.journal.codec import hints, notes
from perdure.journal.codec.notes import Note, Noted, note_at
from perdure.journal.codec.reading import decode
from perdure.journal.codec.restoring import Restorer
from perdure.journal.codec.shapes import ANY, Shape, shape_of
from perdure.journal.codec.writing import encode

_MOST_PAIRS: Final = 250_000  # Of changed items in one list that are compared with each other.


def field_paths(hint: Any) -> frozenset[str]:
    """The paths of the fields that the hint has. A class that holds itself is entered once."""
    return _field_paths(hint)


def unknown_fields(payload: bytes, hint: Any) -> set[str]:
    """The paths of the stored fields that reading the payload as `hint` would leave out."""
    return {path.lstrip(".") for path in _unknown(*notes.split(payload), shape_of(hint), "")}


def keep_unknown(old: bytes, new: bytes, hint: Any) -> bytes:
    """`new`, with the fields of `old` that the hint lacks put back in the records that remain."""
    shape, before = shape_of(hint), notes.split(old)
    if not any(_unknown(*before, shape, "")):
        return new
    return notes.join(*_merged(before, notes.split(new), shape))


def agree(old: bytes, new: bytes, hint: Any) -> bool:
    """Whether the values are equal, but for fields that the hint's classes have gained or lost."""
    return _agree(notes.split(old)[0], notes.split(new)[0], shape_of(hint))


def to_dict(payload: bytes) -> Any:
    """The stored value with each record as a dict, and everything else as it was written."""
    return Restorer(exact=True, remembering=True).build(*notes.split(payload), ANY)


def from_dict(state: Any, hint: Any) -> bytes:
    """The payload of the `hint` that `state` spells out, or `PayloadError` if it spells none."""
    payload = encode(state)
    return keep_unknown(payload, encode(decode(payload, hint), hint), hint)


@hints.cached_by_hint
def _field_paths(hint: Any) -> frozenset[str]:
    return frozenset(path.lstrip(".") for path in _paths(shape_of(hint), "", ()))


def _paths(shape: Shape, path: str, within: tuple[Any, ...]) -> Iterator[str]:
    for member in shape.members:
        if hints.is_untyped(member) or member in within:
            continue
        own, inside = shape_of(member), (*within, member)
        if _is_root(own):
            yield from _paths(own.part("root"), path, inside)
            continue
        for name in own.fields:
            yield f"{path}.{name}"
            yield from _paths(own.part(name), f"{path}.{name}", inside)
        for part in own.values:
            yield from _paths(part, f"{path}[]", inside)


def _is_root(shape: Shape) -> bool:
    return len(shape.members) == 1 and getattr(shape.classes[0], "__pydantic_root_model__", False)


def _narrowed(note: Note | None, shape: Shape) -> tuple[Note | None, Shape]:
    """Down to the member that the note names, and into a root model."""
    if note and "class" in note and len(shape.members) > 1:
        members = shape.named(note["class"])
        shape = shape.only(hints.class_of(members[0])) if len(members) == 1 else shape
    return (note_at(note, "root"), shape.part("root")) if _is_root(shape) else (note, shape)


def _unknown(data: Any, note: Note | None, shape: Shape, path: str) -> Iterator[str]:
    if type(data) not in (dict, list) or not shape.has_fields:
        return
    note, shape = _narrowed(note, shape)
    if type(data) is list and len(shape.values) == 1 and _all_known(data, shape.values[0]):
        return
    for key, item in data.items() if type(data) is dict else enumerate(data):
        if type(key) is str and shape.drops(key):
            yield f"{path}.{key}"
        elif type(item) in (dict, list):
            step = f".{key}" if key in shape.fields else "[]"
            yield from _unknown(item, note_at(note, key), shape.part(key), path + step)


def _agree(old: Any, new: Any, shape: Shape) -> bool:
    if type(old) is not type(new) or type(new) not in (dict, list) or not shape.has_fields:
        return bool(old == new)
    shape = _narrowed(None, shape)[1]
    if type(new) is list:
        shared, fits = [*range(len(new))], len(old) == len(new)
    else:
        shared, gained, lost = [*old.keys() & new], new.keys() - old, old.keys() - new
        fits = all(map(shape.drops, lost)) if not gained else not lost and gained <= {*shape.fields}
    return fits and all(_agree(old[key], new[key], shape.part(key)) for key in shared)


def _all_known(items: list[Any], shape: Shape) -> bool:
    """A quick test of many records of one class together, a field at a time."""
    if len(shape.members) != 1 or not shape.fields or {*map(type, items)} - {dict}:
        return False
    if _is_root(shape) or any(map(shape.drops, set().union(*items))):
        return False
    for name in shape.fields:
        if (part := shape.part(name)).has_fields:
            inner = [item[name] for item in items if item.get(name) is not None]
            if len(part.values) == 1 and {*map(type, inner)} <= {list}:
                inner, part = [*chain.from_iterable(inner)], part.values[0]
            if inner and not _all_known(inner, part):
                return False
    return True


def _merged(old: Noted, new: Noted, shape: Shape) -> Noted:
    (before, old_note), (data, note) = old, new
    if type(data) is not type(before) or not any(_unknown(before, old_note, shape, "")):
        return new
    names = [(each or {}).get("class") for each in (old_note, note)]
    if None not in names and names[0] != names[1] and shape.named(str(names[0])):
        return new  # A record of another class has taken its place.
    own = {key: item for key, item in (note or {}).items() if key[0] not in ".*"}
    if _is_root(shape):
        inner = (before, note_at(old_note, "root")), (data, note_at(note, "root"))
        data, root = _merged(*inner, shape.part("root"))
        return data, own | notes.of_parts(["root"], [root])
    shape = _narrowed(note, shape)[1]
    keys = data if type(data) is dict else range(len(data))
    parts = {key: (data[key], note_at(note, key)) for key in keys}
    if type(data) is list:
        origins: dict[Any, Any] = _origins(before, data)
    else:
        origins = {key: key for key in data if key in before}
        if not shape.fields:
            origins |= _moved(before, data)
        for key in filter(shape.drops, before):
            parts.setdefault(key, (before[key], note_at(old_note, key)))
            if key in (old_note or {}).get("unset", ()):
                own["unset"] = [*own.get("unset", ()), key]
    for key, origin in origins.items():
        earlier = before[origin], note_at(old_note, origin)
        parts[key] = _merged(earlier, parts[key], shape.part(key))
    items = {key: item for key, (item, _) in parts.items()}
    own |= notes.of_parts(parts, [part for _, part in parts.values()])
    return items if type(data) is dict else [*items.values()], own or None


def _moved(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    """For each new key of a dict, the key that has gone whose value it has, if any."""
    gone, come = [key for key in before if key not in after], [k for k in after if k not in before]
    pairs = _unchanged([before[key] for key in gone], [after[key] for key in come])
    return {come[new]: gone[old] for new, old in pairs.items()}


def _origins(before: list[Any], after: list[Any]) -> dict[int, int]:
    """For each item of `after` that was in `before`, its index there.

    Unchanged items are paired first, in order. Of the rest, those that are most alike are paired,
    if they are at least half alike.
    """
    origins = _unchanged(before, after)
    taken = set(origins.values())
    olds = [index for index in range(len(before)) if index not in taken]
    news = [index for index in range(len(after)) if index not in origins]
    many = len(olds) * len(news) > _MOST_PAIRS
    pairs = zip(olds, news, strict=False) if many else product(olds, news)
    scored = [(_likeness(before[o], after[n]), -abs(o - n), o, n) for o, n in pairs]
    for likeness, _, old, new in sorted(scored, reverse=True):
        if likeness >= 0.5 and old not in taken and new not in origins:
            origins[new] = old
            taken.add(old)
    return origins


def _unchanged(before: list[Any], after: list[Any]) -> dict[int, int]:
    known = _names(after)
    waiting: dict[bytes, list[int]] = {}
    for index in reversed(range(len(before))):
        waiting.setdefault(_outline(before[index], known), []).append(index)
    found = ((index, waiting.get(_outline(item, known))) for index, item in enumerate(after))
    return {index: olds.pop() for index, olds in found if olds}


def _names(data: Any) -> set[str]:
    if type(data) is dict:
        return set(data).union(*map(_names, data.values()))
    return set().union(*map(_names, data)) if type(data) is list else set()


def _outline(data: Any, known: set[str]) -> bytes:
    """The JSON of an item, with only these names in its objects."""

    def cut(part: Any) -> Any:
        if type(part) is dict:
            return {name: cut(item) for name, item in part.items() if name in known}
        return [*map(cut, part)] if type(part) is list else part

    return orjson.dumps(cut(data), option=orjson.OPT_SORT_KEYS)


def _likeness(old: Any, new: Any) -> float:
    """From 0 to 1. A record is known by its `id`, and else above all by a first field of text."""
    if type(old) is list and type(new) is list:
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if type(old) is not dict or type(new) is not dict:
        return float(old == new)
    if "id" in old and "id" in new:
        return float(old["id"] == new["id"])
    shared = [key for key in new if key in old]
    scores = [_likeness(old[key], new[key]) for key in shared]
    if not shared:
        return float(not new)
    mean = sum(scores) / len(scores)
    if type(new[shared[0]]) is str:
        return (1 + mean) / 2 if scores[0] else mean * 0.9
    return mean if len(shared) > 1 else (1 + mean) / 2
