"""What an entity's callers and the entity agree on: its id, its methods and their messages."""

import inspect
from collections.abc import Callable
from typing import Any, Final

from perdure.definitions import arguments
from perdure.definitions.definition import Definition, Raises, exception_classes, require_label
from perdure.definitions.state import StateSignature
from perdure.journal import codec
from perdure.journal.codec.classes import fields_of
from perdure.journal.codec.line import parts_of
from perdure.journal.errors import UsageError
from perdure.journal.limits import require_name, require_whole
from perdure.journal.signature import Signature, encode_arguments, signature_of

CALLS: Final = "calls"  # The one queue that an entity reads.
_FIELDS: Final = frozenset({"method", "args", "types", "alarm"})  # Of a message.
_FORM: Final = 'a message to an entity has the form {"method": "name", "args": []}'
_THROUGH_CLASS: Final = "Call"  # The class name on the payload of a call that a class checked.
_MOST_VERSIONS: Final = 1000  # A worker serves a route for each.
_MARK: Final = "__perdure_entity__"


class Interface(Definition[Any]):
    """An entity's name and methods. Without `cls`, only the entity itself checks a call."""

    def __init__(
        self, name: str, cls: type | None = None, raises: Raises = (), version: int = 1
    ) -> None:
        if ":" in require_label(name, "an entity's name"):
            raise UsageError(f"an entity's name cannot hold ':', as {name!r} does")
        self.name = name
        self.cls = self.origin = cls
        self.raises = exception_classes(raises)
        self.version = require_whole(version, "a version", most=_MOST_VERSIONS)
        self.state = None if cls is None else StateSignature(cls, name, version)
        self._methods = {} if cls is None else _methods_of(cls)

    def id(self, key: str) -> str:
        return f"{self.name}:{require_name(key, 'the key of an entity')}"

    def message(
        self, method: Callable[..., Any] | str, args: tuple[Any, ...]
    ) -> tuple[dict[str, Any], codec.Decoder]:
        """The message that calls the method, and how to read its reply."""
        name = method if isinstance(method, str) else getattr(method, "__name__", None)
        if name is None or inspect.iscoroutine(method):
            raise UsageError(
                f"pass a method of {self.name} and its arguments separately, not {method!r}"
            )
        if self.cls is None:
            return {"method": name, **arguments.to_plain(encode_arguments(args))}, codec.untyped
        codec.require_storable(self.cls)
        signature = self.signature(name)
        if not isinstance(method, str) and not _defines(self.cls, name, method):
            raise UsageError(f"{method.__qualname__} is not a method of the entity {self.name}")
        plain = arguments.to_plain(signature.encode(args, {}))
        return {"method": name, **plain}, signature.decode_result

    def encode(self, message: Any) -> bytes:
        return codec.extract(message, "" if self.cls is None else _THROUGH_CLASS)

    def read(self, message: Any) -> tuple[str, Signature, bytes]:
        """The name, signature and encoded arguments of the method that a message calls."""
        if type(message) is not dict or type(name := message.get("method")) is not str:
            raise UsageError(_FORM)
        if not _FIELDS.issuperset(message):  # With "args" misspelled, the defaults would be used.
            raise UsageError(f"{_FORM}, with no {min(message.keys() - _FIELDS)!r}")
        return name, self.signature(name), arguments.from_plain(message)

    def signature(self, method: str) -> Signature:
        try:
            return self._methods[method]
        except KeyError:
            raise UsageError(
                f"the entity {self.name} has no method {method!r} that takes (self, ctx, ...). "
                f"It has {', '.join(self._methods)}"
            ) from None


def is_through_class(payload: bytes) -> bool:
    """Whether the caller had the entity's class, so that some version of it takes this call."""
    return parts_of(payload)[1] == _THROUGH_CLASS.encode()


def declare(cls: Any, name: str | None = None, raises: Raises = (), version: int = 1) -> Interface:
    """Check the class, and mark it so that `interface_of` knows it."""
    if not isinstance(cls, type) or issubclass(cls, tuple) or fields_of(cls) is None:
        raise UsageError(
            f"an entity is a dataclass or a pydantic model, which {cls!r} is not. "
            "Put @dataclass below @app.entity"
        )
    try:
        signature_of(cls).bind()
    except TypeError as error:
        raise UsageError(
            f"an entity starts as {cls.__name__}(), so give every field a default: {error}"
        ) from None
    interface = Interface(cls.__name__ if name is None else name, cls, raises, version)
    if version > 1 and inspect.isfunction(inspect.getattr_static(cls, "migrate", None)):
        raise UsageError(f"put @staticmethod above {cls.__name__}.migrate(state, version)")
    if (earlier := vars(cls).get(_MARK, interface)).name != interface.name:
        raise UsageError(f"{cls.__name__} is already the entity {earlier.name!r}. Use a subclass")
    setattr(cls, _MARK, interface)
    return interface


def interface_of(entity: object) -> Interface:
    if isinstance(entity, str):
        return Interface(entity)
    if not isinstance(entity, type):
        raise UsageError(f"expected an entity's class or name, not {entity!r}")
    interface: Interface | None = vars(entity).get(_MARK)
    if interface is None:
        raise UsageError(
            f"{entity.__qualname__} is not registered. Put @app.entity above its definition"
        )
    return interface


def _methods_of(cls: type) -> dict[str, Signature]:
    members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    methods = {name: Signature(each, skip=2) for name, each in members.items() if _takes_ctx(each)}
    if not methods:
        raise UsageError(
            f"the entity {cls.__name__} has no method to call. Give it one that takes "
            "(self, ctx: perdure.Context, ...)"
        )
    return methods


def _defines(cls: type, name: str, method: object) -> bool:
    """Whether `method` is this class's, and not another's that merely has the same name."""
    function = getattr(method, "__func__", method)
    return any(vars(base).get(name) is function for base in cls.__mro__)


def _takes_ctx(member: object) -> bool:
    if not inspect.isfunction(member):
        return False
    second = [*signature_of(member).parameters.values()][1:2]
    return any(each.name == "ctx" or "Context" in str(each.annotation) for each in second)
