"""Exceptions as payloads: always a description, and for declared classes enough to rebuild one."""

import traceback
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import MemberDescriptorType
from typing import Any, Final, NamedTuple, TypeAlias
from uuid import UUID

from perdure.journal.codec import decode, encode, plain
from perdure.journal.codec.classes import cached_by_class, fields_of
from perdure.journal.errors import Fail, PayloadError, RetryAfter, UsageError
from perdure.journal.time import seconds

Declared: TypeAlias = tuple[type[BaseException], ...]

MAX_MESSAGE: Final = 16_384  # Characters.
MAX_TRACEBACK: Final = 65_536
MAX_STATE: Final = 1_048_576  # Bytes, for all of an exception's arguments and attributes.
_TEXT: Final = "_perdure_text"
ORIGIN: Final = "_perdure_origin"  # The attribute in which the engine notes an input's number.
INTERRUPTED: Final = "Interrupted"  # The type of an error that ends an at-most-once activity.
_OF_A_GROUP: Final = ("message", "exceptions")

# An exception's arguments have no annotations, so these classes are noted beside the value.
_NOTED: Final = {
    cls.__name__: cls
    for cls in (bytes, date, datetime, Decimal, frozenset, set, time, timedelta, tuple, UUID)
}


class ErrorInfo(NamedTuple):
    type: str
    message: str
    traceback: str


def describe(type: str, message: str, traceback: str = "") -> bytes:
    return encode(_description(type, message, traceback))


def read_error(data: bytes) -> ErrorInfo:
    stored = plain(data)
    return ErrorInfo(stored["type"], stored["message"], stored["traceback"])


def with_culprit(error: bytes, culprit: tuple[str, int] | None) -> bytes:
    """A stall's error, with the channel and position of the message that caused it."""
    return encode(plain(error) | {"culprit": culprit}) if culprit else error


def with_origin(error: bytes, input: int | None) -> bytes:
    """A stall's error, with the number in its run of the stored input at which it was raised."""
    return encode(plain(error) | {"origin": input}) if input else error


def read_origin(error: bytes) -> int | None:
    origin: int | None = plain(error).get("origin")
    return origin


def read_culprit(error: bytes) -> tuple[str, int] | None:
    channel, position = plain(error).get("culprit") or ("", 0)
    return (channel, position) if channel else None


def decisive(error: BaseException, declared: Declared = ()) -> BaseException:
    """The member of an exception group, at any depth, that says what is to happen next.

    That is a declared error or `Fail`, else its only real error. If all members are `RetryAfter`,
    it is the longest. Where there is no such member, it is the group.
    """
    if not isinstance(error, BaseExceptionGroup) or type(error) in declared:
        return error
    members = [*_members(error)]
    members = [each for each in members if isinstance(each, Exception)] or members[:1]
    if real := [each for each in members if not isinstance(each, RetryAfter)]:
        final = (each for each in real if isinstance(each, (Fail, *declared)))
        return next(final, real[0] if len(real) == 1 else error)
    with suppress(UsageError):  # A bad duration, which the retry policy reports.
        return max(members, key=lambda retry: seconds(getattr(retry, "seconds", 0)))
    return members[0]


def _members(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _members(inner)
    else:
        yield error


def encode_error(error: BaseException, declared: Declared = ()) -> bytes:
    """It never raises: a failure that cannot be recorded would be tried for ever."""
    if isinstance(member := decisive(error, declared), declared):
        error = member
    return _encoded(error, declared)


def _encoded(error: BaseException, declared: Declared) -> bytes:
    stored = _description(type(error).__name__, _text(str, error), _text(_traceback, error))
    if isinstance(error, declared):
        with suppress(Exception):
            return encode(stored | _state(error, declared))
    return encode(stored)


def rebuild(data: bytes, declared: Declared) -> BaseException | None:
    """The exception as itself, or None if it was not one of the declared classes."""
    stored = plain(data)
    for module, name in stored.get("classes", ()):
        for cls in _candidates(module, name, declared):
            with suppress(Exception):  # An extension's class may refuse; its base will do.
                return _speaking(cls, stored, declared)
    return None


def storable(text: str, limit: int = MAX_MESSAGE) -> str:
    """`text` with its middle cut out if it is too long, and with lone surrogates escaped."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters cut] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def _description(type: str, message: str, traceback: str) -> dict[str, Any]:
    return {
        "type": storable(type),
        "message": storable(message),
        "traceback": storable(traceback, MAX_TRACEBACK),
    }


def _text(render: Callable[[Any], str], value: object) -> str:
    try:
        return str.__str__(render(value))
    except BaseException:
        return f"<unprintable {type(value).__name__}>"


def _traceback(error: BaseException) -> str:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").partition(".")[0] == "perdure":
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry))


def _state(error: BaseException, declared: Declared) -> dict[str, Any]:
    room = MAX_STATE

    def pack(value: Any) -> list[str]:
        """A payload and the name of its noted class; or its repr, if it cannot be stored."""
        nonlocal room
        if room < 0:
            raise PayloadError("the exception holds too much")
        noted = type(value).__name__ if type(value) in _NOTED.values() else ""
        is_record = fields_of(type(value)) is not None and not isinstance(value, tuple)
        if is_record or type(value) is _Record:
            noted = "record"
        try:
            payload = encode(value)
        except Exception:
            payload = b""
        if not 0 < len(payload) <= room // 2:
            text = _text(str if isinstance(value, str) else repr, value)
            payload, noted = encode(storable(text)), "repr"
        room -= len(payload)
        return [payload.decode(), noted]

    attributes = dict(_attributes(error))
    names = {id(value): name for name, value in attributes.items()}
    return _parts(error, pack) | {
        "exact": True,  # Format 1 lacks this, and its errors are rebuilt as they were then.
        "classes": [
            [cls.__module__, cls.__qualname__]
            for cls in type(error).__mro__
            if issubclass(cls, declared)
        ],
        "attributes": {name: pack(value) for name, value in attributes.items()},
        # An argument that is also an attribute is stored as its name, and so shares its type.
        "args": [names.get(id(value)) or pack(value) for value in error.args],
    }


def _parts(error: BaseException, pack: Callable[[Any], list[str]]) -> dict[str, Any]:
    """What an exception that is written in C or Rust holds, and cannot be made without."""
    if isinstance(error, BaseExceptionGroup):
        members = [plain(_encoded(member, (Exception,))) for member in error.exceptions]
        return {"members": pack(members)}
    if _is_validation_error(type(error)):
        return {"faults": pack(plain(error.json().encode())), "title": error.title}  # type: ignore[attr-defined]
    return {}


def _is_validation_error(cls: type) -> bool:
    """Whether it is pydantic's. Asking does not import pydantic."""
    return hasattr(cls, "from_exception_data")


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Those in slots, such as an `OSError`'s errno, and those in `__dict__`."""
    for cls in type(error).__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                value = getattr(error, name, ...)
                # A built-in's slot reads as None while unset, and prints differently once set.
                if value is not ... and (value is not None or cls.__module__ != "builtins"):
                    yield name, value
    yield from (item for item in vars(error).items() if item[0] not in (_TEXT, ORIGIN))


def _candidates(module: str, name: str, declared: Declared) -> list[type[BaseException]]:
    family = list(declared)
    for cls in family:
        family.extend(reversed(cls.__subclasses__()))  # The newest first, in case of a reload.
    family = [cls for cls in family if _TEXT not in vars(cls)]
    exact = [cls for cls in family if (cls.__module__, cls.__qualname__) == (module, name)]
    # A declared class may have moved, or be `__main__`'s in one process and not in another.
    return exact or [cls for cls in declared if cls.__qualname__ == name]


def _speaking(
    cls: type[BaseException], stored: dict[str, Any], declared: Declared
) -> BaseException:
    """An instance whose `str` is the stored text: of the class if it can be, else of a subclass."""
    error = _instance(cls, stored, declared)
    if "exact" in stored and storable(_text(str, error)) != stored["message"]:
        with suppress(Exception):  # The class may allow no subclass.
            error = _instance(_with_fixed_text(cls), stored, declared)
            vars(error)[_TEXT] = stored["message"]
    return error


@cached_by_class
def _with_fixed_text(cls: Any) -> Any:
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": lambda self: vars(self)[_TEXT],
        _TEXT: "",
    }
    return type(cls)(cls.__name__, (cls,), namespace)


def _blank(cls: Any, built_in: Any, stored: dict[str, Any], declared: Declared) -> Any:
    if "faults" in stored:
        faults = _unpack(*stored["faults"])
        lines = [*map(_fault, faults)] if type(faults) is list else []
        return (
            cls.from_exception_data(stored["title"], lines)
            if _is_validation_error(cls)
            else built_in.__new__(cls)
        )
    if "members" in stored and issubclass(cls, BaseExceptionGroup):
        members = _unpack(*stored["members"])
        errors = [
            rebuild(encode(member), (*declared, Exception)) or Exception(member["message"])
            for member in (members if type(members) is list else ())
        ]
        message = _unpack(*stored["attributes"]["message"])
        return built_in.__new__(cls, message, errors or [Exception(stored["message"])])
    return built_in.__new__(cls)


def _fault(fault: dict[str, Any]) -> dict[str, Any]:
    """One of a `ValidationError`'s faults, in the form that makes it again."""
    from pydantic_core import PydanticCustomError, PydanticKnownError

    line = {"loc": tuple(fault["loc"]), "input": fault["input"]}
    kind, context = fault["type"], fault.get("ctx")
    if context and kind == "value_error":
        context["error"] = ValueError(context["error"])
    with suppress(KeyError, TypeError):  # The type is not one of pydantic's own.
        if PydanticKnownError(kind, context).message() == fault["msg"]:
            return line | {"type": kind} | ({"ctx": context} if context else {})
    return line | {"type": PydanticCustomError(kind, fault["msg"], context)}


def _instance(
    cls: type[BaseException], stored: dict[str, Any], declared: Declared
) -> BaseException:
    """Made without its own `__new__` and `__init__`, whose parameters could be anything."""
    built_in: Any = next(
        base for base in cls.__mro__ if base.__module__ == "builtins" and base is not object
    )
    error: BaseException = _blank(cls, built_in, stored, declared)
    if isinstance(error, BaseExceptionGroup):  # Its own two attributes cannot be set.
        own = {name: each for name, each in stored["attributes"].items() if name not in _OF_A_GROUP}
        stored = stored | {"attributes": own, "args": []}
    hints = _hints(cls.__init__) | _hints(cls)
    attributes = {}
    for name, (payload, noted) in stored["attributes"].items():
        attributes[name] = _unpack(payload, noted, hints.get(name, Any))
        if noted != "repr" or not hasattr(built_in, name):  # C code trusts its slots' types.
            object.__setattr__(error, name, attributes[name])
    args = [attributes[arg] if isinstance(arg, str) else _unpack(*arg) for arg in stored["args"]]
    if isinstance(error, BaseExceptionGroup):
        return error
    if not args and stored["message"] and not _text(str, error):
        args = [stored["message"]]  # A subclass that is not loaded here made the text.
    object.__setattr__(error, "args", tuple(args))
    return error


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except Exception:  # Evaluating an annotation may raise anything.
        return {}


def _unpack(payload: str, noted: str, hint: Any = Any) -> Any:
    data = payload.encode()
    for attempt in (hint, _NOTED.get(noted, Any)):
        if attempt is not Any:
            with suppress(PayloadError, UsageError):
                return decode(data, attempt)
    value = decode(data)
    return _with_attributes(value) if noted == "record" else value


class _Record(dict[str, Any]):
    """A record whose class no annotation names. Its fields can still be read as attributes."""

    def __getattribute__(self, name: str) -> Any:
        """A field such as `items` comes before the dict's method of that name."""
        return self[name] if name in self else super().__getattribute__(name)


def _with_attributes(value: Any) -> Any:
    if type(value) is dict:
        return _Record({name: _with_attributes(item) for name, item in value.items()})
    return [*map(_with_attributes, value)] if type(value) is list else value
