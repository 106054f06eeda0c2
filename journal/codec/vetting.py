"""Finding a field that cannot be stored before any value depends on it."""

from collections.abc import Iterator
from typing import Any

from perdure.journal.codec import hints
from perdure.journal.codec.classes import cached_by_class
from perdure.journal.codec.lowering import is_supported
from perdure.journal.codec.notes import FORMAT_1
from perdure.journal.codec.writing import encode
from perdure.journal.errors import PayloadError, UsageError


def require_storable(cls: type) -> None:
    """Raise unless `cls()` can be stored, and so can some value of each field."""
    if not FORMAT_1.get() and (problem := _problem(cls)):
        raise UsageError(f"{cls.__name__} cannot be stored: {problem}")


@cached_by_class
def _problem(cls: Any) -> str:
    for name in _hopeless_fields(hints.adapter(cls).core_schema):
        return (
            f"no value of the field {name} would come back. Use JSON types, a dataclass or a "
            "model, and a payload plugin for secrets"
        )
    try:
        encode(cls(), cls)
    except PayloadError as error:
        return str(error)
    return ""


def _hopeless_fields(schema: Any) -> Iterator[str]:
    """Searches one of pydantic's core schemas."""
    if type(schema) in (list, tuple):
        for each in schema:
            yield from _hopeless_fields(each)
    if type(schema) is not dict or "serialization" in schema:
        return
    if schema.get("type") == "model-fields":
        yield from (name for name, field in schema["fields"].items() if _hopeless(field["schema"]))
    elif schema.get("type") == "dataclass-field" and _hopeless(schema["schema"]):
        yield schema["name"]
    if schema.get("type") != "union":  # Another member may be all that is ever used.
        yield from _hopeless_fields([each for key, each in schema.items() if key != "default"])


def _hopeless(schema: Any) -> bool:
    if serialization := schema.get("serialization"):
        return "serialize_secret" in getattr(serialization.get("function"), "__name__", "")
    if schema["type"] == "union":
        return all(_hopeless(c[0] if type(c) is tuple else c) for c in schema["choices"])
    for key in ("schema", "items_schema", "values_schema", "lax_schema"):
        if type(schema.get(key)) is dict and schema["type"] not in ("model", "dataclass"):
            return _hopeless(schema[key])
    if schema["type"] == "is-instance":  # A dataclass or a list, say, is stored by its own rules.
        return not is_supported(schema["cls"])
    return schema["type"] in ("callable", "is-subclass")
