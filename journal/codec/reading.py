"""Read a payload as a type hint."""

from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Any, Final, TypeAlias

from perdure.journal.codec import hints
from perdure.journal.codec.classes import tag_of
from perdure.journal.codec.line import TAB, json_of, plain, refuse_sealed
from perdure.journal.codec.unfit import brief
from perdure.journal.errors import PayloadError

Decoder: TypeAlias = Callable[[bytes], Any]

# The hints that orjson's output can be checked against by its class alone.
_JSON_HINTS: Final = (
    *(int, str, float, bool, NoneType),
    *(dict, dict[str, Any], dict[str, object]),
    *(list, list[Any], list[object]),
)


def decode(data: bytes, hint: Any = Any) -> Any:
    return plain(data) if hint is Any else _decoders(hint)[0](data)


def decoder(hint: Any, *, message: bool = False) -> Decoder:
    """A function that reads a payload as `hint`, or raises `PayloadError`.

    A `message` that is tagged with one class never becomes another. Anything else may, by its
    shape, because the class can have been renamed since it was journaled.
    """
    return plain if hint is Any else _decoders(hint)[message]


@hints.cached_by_hint
def _decoders(hint: Any) -> tuple[Decoder, Decoder]:
    by_tag: dict[bytes, list[Any]] = {}
    for member in hints.members_of(hint):
        cls = hints.class_of(member)
        by_tag.setdefault(tag_of(cls) if isinstance(cls, type) else b"", []).append(member)
    whole = _by_shape(hint)
    if list(by_tag) == [b""]:
        return whole, whole
    readers = {tag: _by_shape(hints.union_of(members)) for tag, members in by_tag.items()}
    return _by_tag(hint, readers, whole), _by_tag(hint, readers, whole, message=True)


def _by_tag(
    hint: Any, readers: dict[bytes, Decoder], whole: Decoder, *, message: bool = False
) -> Decoder:
    classless = readers.get(b"")

    def read(data: bytes) -> Any:
        text, _, rest = data.partition(b"\t")
        tag = rest.partition(b"\t")[0]
        if tag and tag in readers:
            return readers[tag](text)
        for name, reader in readers.items():
            # A generic model's name has its parameters, which one side may have left out.
            if tag and (name.startswith(tag + b"[") or tag.startswith(name + b"[")):
                return reader(text)
        if classless and (message or not tag):
            with suppress(PayloadError):
                return classless(text)
        if tag and message:
            refuse_sealed(data)
            raise PayloadError(f"expected {hints.name_of(hint)}, got {tag.decode()}")
        return whole(text)

    return read


def _by_shape(hint: Any) -> Decoder:
    members = list(hints.members_of(hint))
    if any(map(hints.is_untyped, members)):
        return plain
    if all(member in _JSON_HINTS for member in members):
        return _by_json_class(hint, frozenset(map(hints.class_of, members)))
    return _by_pydantic(hint)


def _by_json_class(hint: Any, classes: frozenset[type]) -> Decoder:
    def read(data: bytes) -> Any:
        value = plain(data)
        if type(value) in classes:
            return value
        if type(value) is int and float in classes:
            return float(value)
        raise PayloadError(f"expected {hints.name_of(hint)}, got {brief(value)}")

    return read


def _by_pydantic(hint: Any) -> Decoder:
    adapter = hints.adapter(hint)
    validate = adapter.validator.validate_json
    strict = None if hints.leaves_json(adapter.core_schema) else True

    def read(data: bytes) -> Any:
        try:
            return validate(json_of(data) if TAB in data else data, strict=strict, by_name=True)
        except Exception as error:  # `__post_init__` and validators may raise anything.
            refuse_sealed(data)
            raise PayloadError(f"expected {hints.name_of(hint)}: {_faults(error)}") from None

    return read


def _faults(error: Exception) -> str:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return f"building it raised {brief(error)}"
    faults = []
    for fault in error.errors(include_url=False, include_context=False)[:3]:
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:100]}" for s in fault["loc"])
        got = "" if fault["type"] == "missing" else f", got {brief(fault['input'])}"
        faults.append(f"value{path}: {fault['msg'][:500]}{got}")
    more = error.error_count() - len(faults)
    return "; ".join(faults) + (f"; and {more} more" if more else "")
