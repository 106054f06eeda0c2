"""Checking and encoding a spawn, send, signal or tell without a store, to be delivered later."""

import itertools
import random
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Final, Literal, Self, TypedDict, Unpack

import orjson

from perdure.definitions.definition import Spawnable
from perdure.definitions.entity import CALLS, interface_of
from perdure.definitions.spawning import Labels, automatic_id, spawn_request
from perdure.engine.entity_handle import Method
from perdure.engine.messaging import first_message
from perdure.journal import codec, events
from perdure.journal.details import SpawnOptions
from perdure.journal.errors import PayloadError, UsageError
from perdure.journal.generics import E, Ts
from perdure.journal.limits import Limits
from perdure.journal.outcomes import scoped_key
from perdure.journal.signature import Signature
from perdure.journal.time import Duration, micros
from perdure.mailbox.envelope import QUEUE, SIGNAL
from perdure.plugins.manager import Plugins
from perdure.plugins.policies import Defaults
from perdure.runtime.current import CURRENT

_FORMAT: Final = 1
_SERIALS: Final = itertools.count()


def _nonce() -> str:
    """Tells like calls apart. Asking for random bytes would hand the GIL to another thread."""
    return f"{time.time_ns():x}.{next(_SERIALS):x}"


@dataclass(slots=True)
class Call:
    """A spawn, send, signal or tell that has been checked. Only `action` and `id` are public."""

    action: Literal["spawn", "send", "signal", "tell"]
    id: str  # Of the actor.
    name: str = ""  # Of the actor that it may create.
    options: SpawnOptions = field(default_factory=SpawnOptions)
    delay: int | None = None
    exist_ok: bool = False
    trace: str = ""
    channel: str = ""
    key: str | None = None
    nonce: str = field(default_factory=_nonce)
    arguments: bytes = b""
    message: bytes = b""

    def to_bytes(self) -> bytes:
        header = (
            _FORMAT, len(self.arguments), self.action, self.id, self.name, self.options,
            self.delay, self.exist_ok, self.trace, self.channel, self.key, self.nonce,
        )  # fmt: skip
        return b"%b\n%b%b" % (orjson.dumps(header), self.arguments, self.message)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, _, rest = data.partition(b"\n")
        try:
            format, size, *fields = orjson.loads(header)
            if format != _FORMAT:
                raise ValueError(f"its format is {format!r}, and this version reads {_FORMAT}")
            if b"\n" in rest:  # It would corrupt the journal, where a payload is one line.
                raise ValueError("a payload has a line break")
            values: list[Any] = [*fields, rest[:size], rest[size:]]
            return cls(*values)
        except (ValueError, TypeError) as error:
            raise PayloadError(f"these bytes are not a call: {error}") from None


class Payloads:
    """What a client does to values on their way to a store, for data that is kept elsewhere."""

    def __init__(self, plugins: Iterable[object] = (), limits: Limits | None = None) -> None:
        if not isinstance(limits, Limits | None):
            raise UsageError(f"limits takes perdure.Limits(...), not {limits!r}")
        self.limits = limits or Limits()
        self.plugins = Plugins(plugins, Defaults(self.limits, None, random.random))

    def seal(self, data: bytes) -> bytes:
        """Apply the payload plugins. `data` must not begin with NUL."""
        sealer = self.plugins.sealer
        return data if sealer is None else sealer.seal(data)

    def unseal(self, data: bytes) -> bytes:
        sealer = self.plugins.sealer
        data = data if sealer is None else sealer.unseal(data)
        if data.startswith(codec.SEALED):
            raise PayloadError("a payload plugin encoded this, and none of these could decode it")
        return data

    def result_codec(self, function: Callable[..., Any]) -> "ResultCodec":
        return ResultCodec(self, Signature(function))


class ResultCodec:
    """Turns a function's result into sealed bytes and back, by its type hint."""

    def __init__(self, payloads: Payloads, signature: Signature) -> None:
        self._payloads = payloads
        self._signature = signature
        self._codec: tuple[codec.Encoder, codec.Decoder] | None = None

    def encode(self, value: Any) -> bytes:
        payload = self._by_hint()[0](value)
        self._payloads.limits.check_payload(payload, "the result")
        if (attempt := CURRENT.get(None)) is not None:  # The store will have to take it too.
            attempt.around.limits.check_payload(payload, "the result")
        return self._payloads.seal(payload)

    def decode(self, data: bytes) -> Any:
        return self._by_hint()[1](self._payloads.unseal(data))

    def _by_hint(self) -> tuple[codec.Encoder, codec.Decoder]:
        """Made on first use, when the names that the hint refers to have been defined."""
        self._codec = self._codec or self._signature.result_codec()
        return self._codec


class Placement(TypedDict, total=False):
    group: str | None
    priority: int | None
    labels: Labels | None
    timeout: Duration | None


class Outbox:
    """Checks each call as a client would, and hands it to `keep`. No method is awaited."""

    def __init__(self, payloads: Payloads, keep: Callable[[Call], object]) -> None:
        self._limits = payloads.limits
        self._plugins = payloads.plugins
        self._keep = keep

    def spawn(
        self,
        actor: Spawnable[*Ts, Any] | str,
        /,
        *args: *Ts,
        id: str | None = None,
        exist_ok: bool = False,
        send: tuple[str, Any] | None = None,
        delay: Duration | None = None,
        key: str | None = None,
        **placement: Unpack[Placement],
    ) -> str:
        """As `client.spawn`, but it returns the id. `delay` counts from the delivery."""
        if placement and (unknown := placement.keys() - Placement.__optional_keys__):
            raise UsageError(f"spawn has no option {min(unknown)}=")
        name, arguments, options, _ = spawn_request(actor, args, **placement)
        self._limits.check_payload(arguments, "an actor's argument")
        self._limits.check_name(name, "a name")
        if id is None:
            id = automatic_id(name, time.time_ns() // 1000, secrets.token_hex(10))
        self._limits.check_name(id, "an id")
        wait = None if delay is None else micros(delay)
        trace = self._trace("spawn", id)
        call = Call("spawn", id, name, options, wait, bool(exist_ok), trace, arguments=arguments)
        if send is not None or key is not None:
            self._add_message(call, QUEUE, *first_message(send), key)
        self._keep(call)
        return id

    def send(self, id: str, queue: str, value: Any, *, key: str | None = None) -> None:
        """As `client.ref(id).send`."""
        self._keep(self._add_message(Call("send", id), QUEUE, queue, value, key))

    def signal(self, id: str, name: str, value: Any = None, *, key: str | None = None) -> None:
        """As `client.ref(id).signal`."""
        self._keep(self._add_message(Call("signal", id), SIGNAL, name, value, key))

    def tell(
        self,
        cls: type[E] | str,
        entity_key: str,
        method: Method[E, *Ts, Any] | str,
        /,
        *args: *Ts,
        key: str | None = None,
    ) -> None:
        """As `client.entity(cls, entity_key).tell`."""
        interface = interface_of(cls)
        message, _ = interface.message(method, args)
        call = Call("tell", interface.id(entity_key), interface.name)
        self._keep(self._add_message(call, QUEUE, CALLS, message, key, interface.encode))

    def _add_message(
        self,
        call: Call,
        kind: str,
        name: str,
        value: Any,
        key: str | None,
        encode: codec.Encoder = codec.encode,
    ) -> Call:
        self._limits.check_name(call.id, "an id")
        self._limits.check_name(name, "a queue or signal name")
        call.channel, call.message = kind + name, encode(value)
        self._limits.check_payload(call.message, "a message")
        if trace := self._trace("signal" if kind == SIGNAL else "send", call.id):
            call.message = codec.with_trace(call.message, trace)
        if key is not None:
            self._limits.check_name(key, "a key")
            call.key = scoped_key(events.SEND, call.channel, key)
        return call

    def _trace(self, action: str, id: str) -> str:
        return self._plugins.trace(action, id) if self._plugins.traces else ""
