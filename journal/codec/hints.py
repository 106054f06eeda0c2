"""Taking type hints apart, caching by them, and asking pydantic about them."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Never,
    NewType,
    NoReturn,
    NotRequired,
    Required,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from perdure.journal.codec.classes import CACHE_SIZE
from perdure.journal.codec.line import refuse_sealed
from perdure.journal.codec.unfit import brief
from perdure.journal.errors import PayloadError, UsageError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")


class _Spelled:
    """A cache key. A hint may be unhashable, and `A | B` equals `B | A` but breaks ties apart."""

    __slots__ = ("hint", "spelling")

    def __init__(self, hint: Any) -> None:
        self.hint = hint
        self.spelling = repr(hint)

    def __hash__(self) -> int:
        return hash(self.spelling)

    def __eq__(self, other: Any) -> bool:
        return bool(self.spelling == other.spelling and self.hint == other.hint)


def cached_by_hint(build: Callable[[Any], T]) -> Callable[[Any], T]:
    by_class = lru_cache(CACHE_SIZE)(build)
    by_spelling = lru_cache(CACHE_SIZE)(lambda key: build(key.hint))

    def cached(hint: Any) -> T:
        if isinstance(hint, type) or hint is None:
            return by_class(hint)
        return by_spelling(_Spelled(hint))

    return cached


def name_of(hint: Any) -> str:
    if hint is NoneType:
        return "None"
    return hint.__name__ if isinstance(hint, type) else repr(hint).replace("typing.", "")


def is_untyped(hint: Any) -> bool:
    if isinstance(hint, TypeVar):
        return hint.__bound__ is None and not hint.__constraints__
    return hint is Any or hint is object or hint is NoReturn or hint is Never


def members_of(hint: Any) -> Iterator[Any]:
    """The alternatives of a union, through aliases; any other hint is its own only member."""
    origin = get_origin(hint)
    if origin is Union or origin is UnionType:
        for argument in get_args(hint):
            yield from members_of(argument)
    elif origin is Annotated:
        inner, *metadata = get_args(hint)
        # What tells the members apart cannot be applied to one alone.
        metadata = [each for each in metadata if not _is_discriminator(each)]
        for member in members_of(inner):
            yield member if member is NoneType or not metadata else Annotated[member, *metadata]
    elif isinstance(hint, NewType):
        yield from members_of(hint.__supertype__)
    elif _is_alias(alias := origin or hint):
        yield from members_of(bound(alias.__value__, _bindings(alias, get_args(hint))))
    else:
        yield NoneType if hint is None else hint


def _is_discriminator(metadata: Any) -> bool:
    return getattr(metadata, "discriminator", None) is not None


def _is_alias(hint: Any) -> bool:
    """Of `typing` or `typing_extensions`. An alias with `*Ts` or `**P` is left to pydantic."""
    return type(hint).__name__ == "TypeAliasType" and all(
        isinstance(variable, TypeVar) for variable in hint.__type_params__
    )


def _bindings(alias: Any, arguments: tuple[Any, ...]) -> dict[Any, Any]:
    """What each type variable of an alias stands for: its argument, or else its default."""
    bindings = dict(zip(alias.__type_params__, arguments, strict=False))
    for variable in alias.__type_params__[len(arguments) :]:
        if getattr(variable, "has_default", bool)():
            bindings[variable] = bound(variable.__default__, bindings)
    return bindings


def bound(hint: Any, bindings: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bindings.get(hint, hint)
    # A generic model is a class, which hides its variables from `get_args`.
    if isinstance(hint, type) and (generic := getattr(hint, "__pydantic_generic_metadata__", None)):
        given = tuple(bindings.get(variable, variable) for variable in generic["parameters"])
        return hint if given == generic["parameters"] else cast(Any, hint)[given]
    return _map_arguments(lambda argument: bound(argument, bindings), hint)


def _map_arguments(change: Callable[[Any], Any], hint: Any) -> Any:
    origin, before = get_origin(hint), get_args(hint)
    after = tuple(map(change, before))
    if all(map(operator.is_, before, after)):
        return hint
    return union_of(after) if origin is UnionType else origin[after if after[1:] else after[0]]


def class_of(member: Any) -> Any:
    """The class that a member's values have, less any parameters and annotations."""
    origin = get_origin(member)
    return class_of(get_args(member)[0]) if origin is Annotated else origin or member


def union_of(members: Iterable[Any]) -> Any:
    return reduce(operator.or_, members)


@cached_by_hint
def adapter(hint: Any) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(strict=True, val_json_bytes="base64", ser_json_bytes="base64")
    try:
        # pydantic refuses a config for a dataclass, but hands one down to it through a NewType.
        wrapped = cast(Any, NewType)("Stored", _with_backported_typed_dicts(hint))
        result: TypeAdapter[Any] = TypeAdapter(wrapped, config=config)
        result.rebuild(raise_errors=True)
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". Set `arbitrary_")[0].rstrip(".")
        raise UsageError(
            f"values cannot be stored as {name_of(hint)}: {reason}. Use JSON types, dataclasses "
            "or pydantic models, whose own annotations can be resolved from their module"
        ) from None
    return result


def _with_backported_typed_dicts(hint: Any) -> Any:
    """On Python 3.11 pydantic accepts only the `TypedDict` of typing_extensions."""
    if sys.version_info >= (3, 12):
        return hint
    if is_typeddict(hint):
        import typing_extensions

        fields = {}
        for key, field in get_type_hints(hint, include_extras=True).items():
            if get_origin(field) not in (Required, NotRequired) and key in hint.__optional_keys__:
                field = NotRequired[field]
            fields[key] = _with_backported_typed_dicts(field)
        make: Any = typing_extensions.TypedDict
        return make(hint.__name__, fields)
    return _map_arguments(_with_backported_typed_dicts, hint)


@cached_by_hint
def validator(hint: Any) -> Callable[[bytes | str], Any]:
    """Reads JSON as `hint`, or raises `PayloadError`."""
    return _validator(hint, keep_keys=False)


@cached_by_hint
def key_keeping_validator(hint: Any) -> Callable[[bytes | str], Any]:
    """As `validator`, but a `TypedDict` keeps the keys that it does not declare."""
    return _validator(hint, keep_keys=True)


@cached_by_hint
def checker(hint: Any) -> Callable[[Any], Any]:
    """Validates a Python value. A `Decimal` may be infinite unless the hint says otherwise."""
    from pydantic_core import SchemaValidator

    config: Any = {"strict": True, "allow_inf_nan": True}
    return SchemaValidator(adapter(hint).core_schema, config).validate_python


def _validator(hint: Any, keep_keys: bool) -> Callable[[bytes | str], Any]:
    from pydantic_core import SchemaValidator

    schema, validate = adapter(hint).core_schema, adapter(hint).validator.validate_json
    if (adjusted := _adjusted(schema, keep_keys)) is not schema:
        validate = SchemaValidator(
            adjusted, {"strict": True, "val_json_bytes": "base64"}
        ).validate_json
    strict = None if _anywhere(_leaves_json, schema) else True

    def read(text: bytes | str) -> Any:
        try:
            return validate(text, strict=strict, by_name=True)
        except Exception as error:  # `__post_init__` and validators may raise anything.
            if strict is None and _only_for_leaving_json(error):
                with suppress(Exception):
                    return validate(text, strict=False, by_name=True)
            if isinstance(text, bytes):
                refuse_sealed(text)
            raise misfit(hint, error) from None

    return read


def _adjusted(schema: Any, keep_keys: bool) -> Any:
    """The schema with a list for each `Iterable`, which pydantic would read lazily and once."""
    if type(schema) in (list, tuple):
        items = [_adjusted(item, keep_keys) for item in schema]
        return schema if all(map(operator.is_, items, schema)) else type(schema)(items)
    if type(schema) is not dict:
        return schema
    result = {key: _adjusted(item, keep_keys) for key, item in schema.items()}
    if schema.get("type") == "generator":
        return result | {"type": "list"}
    if keep_keys and schema.get("type") == "typed-dict":
        forbids = "forbid" in (
            schema.get("extra_behavior"),
            schema.get("config", {}).get("extra_fields_behavior"),
        )
        return result if forbids else result | {"extra_behavior": "allow"}
    return schema if all(map(operator.is_, result.values(), schema.values())) else result


def _anywhere(test: Callable[[dict[str, Any]], bool], schema: Any) -> bool:
    if isinstance(schema, dict):
        return test(schema) or _anywhere(test, [*schema.values()])
    return isinstance(schema, list | tuple) and any(_anywhere(test, each) for each in schema)


@cached_by_hint
def has_typed_dict(hint: Any) -> bool:
    return _anywhere(lambda schema: schema.get("type") == "typed-dict", adapter(hint).core_schema)


def _leaves_json(schema: dict[str, Any]) -> bool:
    """Whether a validator of the user's sees raw input, after which pydantic forgets it was JSON.

    Strict validation would then refuse a datetime's text.
    """
    early = schema.get("type") in ("function-before", "function-wrap")
    return early or schema.get("custom_init") is True


def _only_for_leaving_json(error: Exception) -> bool:
    """Whether lax rules would do no more than read text as a datetime, a list as a tuple, etc."""
    from pydantic import ValidationError

    faults = error.errors() if isinstance(error, ValidationError) else []
    return {fault["type"] for fault in faults}.isdisjoint(("int_type", "float_type", "bool_type"))


def misfit(hint: Any, error: Exception) -> PayloadError:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return PayloadError(f"expected {name_of(hint)}: building it raised {brief(error)}")
    faults = []
    for fault in error.errors(include_url=False, include_context=False)[:3]:
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:100]}" for s in fault["loc"])
        got = "" if fault["type"] == "missing" else f", got {brief(fault['input'])}"
        faults.append(f"value{path}: {fault['msg'][:500]}{got}")
    if more := error.error_count() - len(faults):
        faults.append(f"and {more} more")
    return PayloadError(f"expected {name_of(hint)}: {'; '.join(faults)}")
