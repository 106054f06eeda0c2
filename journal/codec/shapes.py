"""What a hint allows at one place in a value, and at the places inside it."""

import typing
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import NoneType
from typing import Annotated, Any, Final, Literal, TypeVar, get_args, get_origin

import typing_extensions

from perdure.journal.codec import hints
from perdure.journal.codec.classes import fields_of, is_model, tag_of

# The hints that orjson's output can be checked against by its class alone.
_JSON_HINTS: Final = (
    *(int, str, float, bool, NoneType),
    *(dict, dict[str, Any], dict[str, object]),
    *(list, list[Any], list[object]),
)


class Shape:
    def __init__(self, alternatives: Iterable[Any]) -> None:
        self.members = [member for hint in alternatives for member in _members(hint)]
        self.classes = [hints.class_of(member) for member in self.members]
        self.untyped = any(map(hints.is_untyped, self.classes))
        self._parts: dict[object, Shape] = {}
        self._admitted: dict[type, bool] = {}
        self._named: dict[str, list[Any]] = {}

    @cached_property
    def hint(self) -> Any:
        return Any if self.untyped or not self.members else hints.union_of(self.members)

    @cached_property
    def fields(self) -> dict[str, list[Any]]:
        """The hints of the fields of its records and typed dicts."""
        fields: dict[str, list[Any]] = {}
        for member in self.members:
            for name, hint in _field_hints(member).items():
                fields.setdefault(name, []).append(hint)
        return fields

    @cached_property
    def typed_dicts(self) -> list[Any]:
        return [cls for cls in self.classes if typing_extensions.is_typeddict(cls)]

    @cached_property
    def records(self) -> list[Any]:
        return [cls for cls in self.classes if isinstance(cls, type) and fields_of(cls) is not None]

    @cached_property
    def key(self) -> "Shape":
        found = [(arguments or [Any])[0] for cls, arguments in self._containers if _maps(cls)]
        return ANY if self.untyped else Shape(found or [str])

    @cached_property
    def values(self) -> list["Shape"]:
        """The shapes of what its containers hold, apart from a mapping's keys."""
        return [
            Shape([hint])
            for cls, arguments in self._containers
            for hint in (arguments[-1:] if _maps(cls) else arguments)
            if hint is not ...
        ]

    @cached_property
    def is_json(self) -> bool:
        """Whether it can be read without pydantic."""
        return self.untyped or all(member in _JSON_HINTS for member in self.members)

    @cached_property
    def has_fields(self) -> bool:
        """Whether a record or typed dict can be here, or anywhere inside."""
        inside = Shape(cls for cls in self.outside_records if isinstance(cls, type))
        return bool(inside.records or inside.typed_dicts)

    def drops(self, name: str) -> bool:
        """Whether an object that is read here loses its entry of this name."""
        return name not in self.fields and self._closed

    @cached_property
    def _closed(self) -> bool:
        configs = [getattr(cls, "model_config", {}) for cls in self.records]
        return bool(self.records or self.typed_dicts) and not (
            self.untyped
            or any(_maps(cls) for cls, _ in self._containers)
            or any(config.get("extra") == "allow" for config in configs)
        )

    def admits(self, cls: type) -> bool:
        """Whether a member is this class or one of its bases."""
        if (admitted := self._admitted.get(cls)) is None:
            admitted = self._admitted[cls] = any(_admits(each, cls) for each in self.members)
        return admitted

    def named(self, name: str) -> list[Any]:
        """The members of this class. A generic model's name may come without its parameters."""
        if (found := self._named.get(name)) is None:
            names = [
                (cls.__name__, member)
                for cls, member in zip(self.classes, self.members, strict=True)
                if isinstance(cls, type) and tag_of(cls)
            ]
            found = [member for own, member in names if own == name] or [
                member
                for own, member in names
                if own.startswith(f"{name}[") or name.startswith(f"{own}[")
            ]
            if found:
                self._named[name] = found
        return found

    def part(self, key: str | int) -> "Shape":
        """The shape of the field, value or item at `key`."""
        if self.untyped:  # Any classes that it names beside `Any` may recur further in.
            return self
        if isinstance(key, int):
            key = min(key, self._longest)
        elif key not in self.fields:
            key = ""
        if (shape := self._parts.get(key)) is None:
            shape = self._parts[key] = Shape([*self._part_hints(key)] or [Any])
        return shape

    def attribute(self, name: str) -> "Shape":
        """The shape of an attribute of its records that is not a field."""
        if (shape := self._parts.get(key := ("attribute", name))) is None:
            found = [_annotations(cls).get(name, Any) for cls in self.records]
            shape = self._parts[key] = Shape(found or [Any])
        return shape

    def only(self, cls: Any) -> "Shape":
        """The shape of the member that an instance of `cls` belongs to."""
        if (shape := self._parts.get(cls)) is None:
            own = [member for member in self.members if hints.class_of(member) is cls]
            shape = self._parts[cls] = Shape(own or [cls])
        return shape

    @cached_property
    def outside_records(self) -> list[Any]:
        """The classes that it names at any depth, short of the fields of records."""
        found: list[Any] = []
        seen, shapes = set(), [self]
        for shape in shapes:
            if not shape.untyped and (spelling := repr(shape.members)) not in seen:
                seen.add(spelling)
                found += shape.classes
                shapes += [*shape.values, shape.key] if shape.values else []
                shapes += [Shape(_field_hints(cls).values()) for cls in shape.typed_dicts]
        return found

    @cached_property
    def _containers(self) -> list[tuple[Any, tuple[Any, ...]]]:
        return [
            (cls, get_args(_bare(member)))
            for cls, member in zip(self.classes, self.members, strict=True)
            if isinstance(cls, type)
            and issubclass(cls, Iterable)
            and not issubclass(cls, str | bytes | bytearray)
            and cls not in (*self.records, *self.typed_dicts)
        ]

    @cached_property
    def _longest(self) -> int:
        return max([len(self.fields), *(len(arguments) for _, arguments in self._containers)])

    def _part_hints(self, key: str | int) -> Iterator[Any]:
        if isinstance(key, str):
            yield from self.fields.get(key, ())
        else:
            for cls in self.records:
                for name in cls._fields[key : key + 1] if issubclass(cls, tuple) else ():
                    yield from self.fields[name]
        for cls, arguments in self._containers:
            if _maps(cls) != isinstance(key, str):
                continue
            if not arguments or cls is Counter:
                yield Any
            elif cls is tuple and ... not in arguments:
                yield from arguments[int(key) : int(key) + 1]
            else:
                yield arguments[-1 if _maps(cls) else 0]


@hints.cached_by_hint
def shape_of(hint: Any) -> Shape:
    return Shape([hint])


def required_keys(typed_dict: Any) -> set[str]:
    """`__required_keys__` misses a qualifier in an annotation that is postponed."""
    qualifiers = {name: get_origin(hint) for name, hint in _annotations(typed_dict).items()}
    return {
        name
        for name, qualifier in qualifiers.items()
        if qualifier is typing.Required
        or (qualifier is not typing.NotRequired and name in typed_dict.__required_keys__)
    }


def _members(hint: Any) -> Iterator[Any]:
    for member in hints.members_of(hint):
        bare = _bare(member)
        if get_origin(bare) in _QUALIFIERS:
            yield from _members(get_args(bare)[0])
        elif isinstance(bare, TypeVar) and not hints.is_untyped(bare):
            for each in bare.__constraints__ or [bare.__bound__]:
                yield from _members(each)
        else:
            yield Any if isinstance(bare, str | typing.ForwardRef) else member


def _bare(member: Any) -> Any:
    return get_args(member)[0] if get_origin(member) is Annotated else member


def _maps(cls: type) -> bool:
    return issubclass(cls, Mapping)


def _admits(member: Any, cls: type) -> bool:
    own = hints.class_of(member)
    if own is Literal:
        return cls in map(type, get_args(_bare(member)))
    if typing_extensions.is_typeddict(own):
        return issubclass(cls, dict)
    if (own, cls) == (int, bool) or hints.is_untyped(own):
        return False
    with suppress(TypeError):  # It is not a class, or is a protocol that cannot be asked.
        return issubclass(cls, own) or (own, cls) == (float, int)
    return False


def _annotations(cls: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except Exception:  # Evaluating an annotation may raise anything.
        return {}


def _field_hints(member: Any) -> dict[str, Any]:
    cls = hints.class_of(member)
    if not isinstance(cls, type):
        return {}
    if typing_extensions.is_typeddict(cls):
        found = _annotations(cls)
    elif is_model(cls):
        hints.adapter(cls)  # Completes a class whose definition was deferred.
        fields = cls.__pydantic_fields__  # type: ignore[attr-defined]
        found = {name: field.annotation for name, field in fields.items()}
    elif (names := fields_of(cls)) is not None:
        annotations = _annotations(cls)
        found = {name: annotations.get(name, Any) for name in names}
    else:
        return {}
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(_bare(member)), strict=False))
    return {name: hints.bound(hint, given) for name, hint in found.items()} if given else found


_QUALIFIERS = (typing.Required, typing.NotRequired, typing.Final, typing_extensions.ReadOnly)
ANY = Shape([Any])
