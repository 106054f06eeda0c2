"""A function's arguments and result, stored by its type hints.

Arguments are a bundle: a list of the keywords, then the positional values, then the keywords'.
"""

import copy
import inspect
import sys
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import cached_property, partial
from inspect import Parameter
from operator import call
from types import FrameType, SimpleNamespace
from typing import Any, Final

from perdure.journal.codec import SEPARATOR, Decoder, Encoder, decoder, encode, encoder, plain
from perdure.journal.codec.fields import agree, field_paths, unknown_fields
from perdure.journal.codec.hints import members_of
from perdure.journal.codec.line import refuse_sealed
from perdure.journal.errors import PayloadError, UsageError
from perdure.mailbox.lines import pieces

_NO_KEYWORDS: Final = b"[]"
_BEFORE_FIRST: Final = _NO_KEYWORDS + SEPARATOR
_POSITIONAL: Final = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, for annotations that may name what is not defined yet."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


@dataclass(frozen=True, slots=True)
class _Slot:
    """A parameter, or the result."""

    label: str
    hint: Any
    encode: Encoder
    decode: Decoder

    def convert(self, how: Callable[[Any], Any], value: Any) -> Any:
        try:
            return how(value)
        except PayloadError as error:
            raise self.named(error) from None

    def require_known_fields(self, payload: bytes) -> None:
        if unknown := unknown_fields(payload, self.hint):
            raise PayloadError(f"{self.label} has no field {', '.join(sorted(unknown))} here")

    def named(self, error: PayloadError) -> PayloadError:
        return PayloadError(f"{self.label}: {error}")


@dataclass(frozen=True, slots=True)
class _Plan:
    signature: inspect.Signature  # Without the skipped parameters.
    slots: dict[str, _Slot]  # By parameter, and "return".
    counts: range  # How many arguments a call may have if it needs no binding.
    encoders: list[Encoder]  # Of the positional parameters.
    decoders: list[Decoder]
    mutable_defaults: dict[str, Any]  # Each call gets its own copy of these.
    positional: list[_Slot]
    has_records: bool


class Signature:
    """`skip` is the number of leading parameters that are not arguments, such as `ctx`."""

    def __init__(self, function: Callable[..., Any], skip: int = 0) -> None:
        self._function = function
        self._skip = skip
        self._name: str = getattr(function, "__name__", type(function).__name__)
        self._scopes = list(_enclosing_frames(source_of(function)))

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        plan = self._plan
        if not kwargs and len(args) in plan.counts:
            try:
                if len(args) == 1:  # The usual case, in half the time.
                    return _BEFORE_FIRST + plan.encoders[0](args[0])
                return SEPARATOR.join([_NO_KEYWORDS, *map(call, plan.encoders, args)])
            except PayloadError:
                pass  # The long way names the parameter.
        bound = self._bind(args, kwargs, "cannot call")
        self._convert(bound, lambda slot, value: slot.convert(slot.encode, value))
        named = bound.kwargs
        keywords = sorted(named)
        return SEPARATOR.join([encode(keywords), *bound.args, *map(named.__getitem__, keywords)])

    def decode(self, data: bytes) -> tuple[list[Any], dict[str, Any]]:
        plan = self._plan
        keywords, *payloads = pieces(data, SEPARATOR)
        if keywords == _NO_KEYWORDS and len(payloads) in plan.counts and not plan.mutable_defaults:
            try:
                return [*map(call, plan.decoders, payloads)], {}
            except PayloadError:
                pass
        bound = self._bind(*_split(data), "the stored arguments do not fit")
        self._convert(bound, lambda slot, payload: slot.convert(slot.decode, payload))
        if plan.mutable_defaults:
            omitted = plan.mutable_defaults.keys() - bound.arguments.keys()
            bound.apply_defaults()
            for name in omitted:
                bound.arguments[name] = copy.deepcopy(plan.mutable_defaults[name])
        return list(bound.args), bound.kwargs

    def require_known_fields(self, data: bytes) -> None:
        """Raise `PayloadError` if arguments that `decode` takes have a field that it leaves out."""
        plan = self._plan
        if not plan.has_records:
            return
        args, kwargs = _split(data)
        if kwargs or len(args) > len(plan.positional):
            return self._convert(self._bind(args, kwargs, ""), _Slot.require_known_fields)
        for slot, payload in zip(plan.positional, args, strict=False):
            slot.require_known_fields(payload)

    def arguments_agree(self, old: bytes, new: bytes) -> bool:
        """Whether two bundles are equal, but for fields that a class has gained or lost."""
        (old_args, old_named), (args, named) = _split(old), _split(new)
        if len(old_args) != len(args) or old_named.keys() != named.keys():
            return False
        pairs = zip(self._with_slots(old), self._with_slots(new), strict=True)
        return all(agree(stored, given, slot.hint) for (slot, stored), (_, given) in pairs)

    def results_agree(self, old: bytes, new: bytes) -> bool:
        return agree(old, new, self._plan.slots["return"].hint)

    def _with_slots(self, data: bytes) -> list[tuple[_Slot, bytes]]:
        found: list[tuple[_Slot, bytes]] = []
        self._convert(self._bind(*_split(data), ""), lambda *pair: found.append(pair))
        return found

    def encode_result(self, value: Any) -> bytes:
        slot = self._plan.slots["return"]
        try:
            return slot.encode(value)
        except PayloadError as error:
            raise slot.named(error) from None

    @cached_property
    def result_decoder(self) -> Callable[[bytes], Any]:
        """One object, however many calls hold it."""
        return self.decode_result

    def decode_result(self, data: bytes) -> Any:
        slot = self._plan.slots["return"]
        try:
            return slot.decode(data)
        except PayloadError as error:
            raise slot.named(error) from None

    def result_codec(self) -> tuple[Encoder, Decoder]:
        """For a function whose arguments are not stored, so may have any annotations.

        A library's function may return one of several types, such as a reply or a stream of its
        parts. Those that cannot be stored are left out.
        """
        label = f"the result of {self._name}"
        try:
            hint = self._resolve(label, signature_of(self._function).return_annotation)
        except ValueError:  # Some built-in functions have no signature.
            hint = Any
        if typing.get_origin(hint) in (Awaitable, Coroutine):
            hint = typing.get_args(hint)[-1]
        owner = getattr(self._function, "__self__", self._function)
        if hint is typing.Self or isinstance(self._function, type):
            hint = owner if isinstance(owner, type) else type(owner)
        try:
            slot = _slot(label, hint)
        except UsageError:
            if not (storable := [*filter(_is_storable, members_of(hint))]):
                raise
            slot = _slot(label, typing.Union[*storable])
        return partial(slot.convert, slot.encode), partial(slot.convert, slot.decode)

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], complaint: str
    ) -> inspect.BoundArguments:
        signature = self._plan.signature
        try:
            return signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{complaint} {self._name}{signature}: {error}") from None

    def _convert(self, bound: inspect.BoundArguments, how: Callable[[_Slot, Any], Any]) -> None:
        for name, value in bound.arguments.items():
            slot, kind = self._plan.slots[name], bound.signature.parameters[name].kind
            if kind is Parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(how(slot, item) for item in value)
            elif kind is Parameter.VAR_KEYWORD:
                bound.arguments[name] = {key: how(slot, item) for key, item in value.items()}
            else:
                bound.arguments[name] = how(slot, value)

    @cached_property
    def _plan(self) -> _Plan:
        """Made on first use, when the names that the hints refer to have been defined."""
        whole = signature_of(self._function)
        slots, parameters = {}, []
        for index, parameter in enumerate(whole.parameters.values()):
            if index >= self._skip or parameter.kind not in _POSITIONAL:
                label = f"argument {parameter.name!r} of {self._name}"
                hint = self._resolve(label, parameter.annotation)
                slots[parameter.name] = _slot(label, hint)
                parameters.append(parameter.replace(annotation=hint))
        label = f"the result of {self._name}"
        slots["return"] = _slot(label, self._resolve(label, whole.return_annotation))
        positional = [slots[p.name] for p in parameters if p.kind in _POSITIONAL]
        required = [p.kind for p in parameters if p.default is p.empty]
        fewest = sum(kind in _POSITIONAL for kind in required)
        return _Plan(
            inspect.Signature(parameters),
            slots,
            range(0) if Parameter.KEYWORD_ONLY in required else range(fewest, len(positional) + 1),
            [slot.encode for slot in positional],
            [slot.decode for slot in positional],
            # An activity is an ordinary function, and may keep a cache in a default.
            {p.name: p.default for p in parameters if self._skip and _needs_copies(p.default)},
            positional,
            any(field_paths(slots[parameter.name].hint) for parameter in parameters),
        )

    def _resolve(self, label: str, annotation: Any) -> Any:
        if isinstance(annotation, type) or "'" not in repr(annotation):  # Nothing is quoted.
            return annotation
        source = source_of(self._function)
        local = {each.__name__: each for each in getattr(source, "__type_params__", ())}
        for frame in self._scopes:
            local = {**frame.f_locals, **local}
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        try:
            return typing.get_type_hints(holder, source.__globals__, local, True)["hint"]
        except Exception as error:
            raise UsageError(
                f"{label}: cannot resolve its annotation {annotation!r}: {error}. It is needed at "
                "run time, so import it outside `if TYPE_CHECKING`"
            ) from None


def _slot(label: str, annotation: Any) -> _Slot:
    hint = Any if annotation is Parameter.empty else annotation
    try:
        return _Slot(label, hint, encoder(hint), decoder(hint))
    except UsageError as error:
        raise UsageError(f"{label}: {error}") from None


def _is_storable(hint: Any) -> bool:
    try:
        decoder(hint)
    except UsageError:
        return False
    return True


def _needs_copies(default: object) -> bool:
    """One that cannot be copied, such as a connection, is meant to be shared."""
    try:
        return _is_mutable(default) and copy.deepcopy(default) is not default
    except Exception:
        return False


def _is_mutable(value: object, depth: int = 8) -> bool:
    """A marker such as `UNSET` is not, so it keeps its identity."""
    if isinstance(value, tuple):
        return any(_is_mutable(item, depth - 1) for item in value)
    if depth < 0 or callable(value) or isinstance(value, Enum):
        return False
    if type(value).__hash__ is None:
        return True
    if is_dataclass(value) and not value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return True
    return _is_mutable((*getattr(value, "__dict__", {}).values(),), depth)


def source_of(function: Any) -> Any:
    """The function whose `def` holds the annotations."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return source_of(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _enclosing_frames(function: Any) -> Iterator[FrameType]:
    """The running calls, innermost first, in which a local function's hints may name classes."""
    name = function.__qualname__
    frame: FrameType | None = sys._getframe()
    while frame and "<locals>" in name:
        scope = f"{frame.f_code.co_qualname}.<locals>."
        if name.startswith(scope) and frame.f_globals is function.__globals__:
            yield frame
        frame = frame.f_back


def encode_arguments(args: Sequence[Any]) -> bytes:
    """Positional arguments for a function that is known here only by its name."""
    return SEPARATOR.join([_NO_KEYWORDS, *map(encode, args)])


def plain_arguments(data: bytes) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = _split(data)
    return list(map(plain, args)), {key: plain(payload) for key, payload in kwargs.items()}


def _split(data: bytes) -> tuple[list[bytes], dict[str, bytes]]:
    refuse_sealed(data)
    header, *payloads = data.split(SEPARATOR)
    keywords = plain(header)
    if type(keywords) is not list or (count := len(payloads) - len(keywords)) < 0:
        raise PayloadError("the payload does not hold arguments")
    return payloads[:count], dict(zip(keywords, payloads[count:], strict=True))
