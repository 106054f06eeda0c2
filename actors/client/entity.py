"""A client's handle on an entity."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar, TypeVarTuple, overload

from perdure.client import reading, sending
from perdure.client.ref import Ref
from perdure.definitions.entity import CALLS, Interface
from perdure.engine.context import Context
from perdure.journal import codec, writes
from perdure.journal.errors import ActorNotFound
from perdure.journal.signature import encode_arguments
from perdure.mailbox.envelope import QUEUE
from perdure.runtime.host import Host

E = TypeVar("E")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_NO_ARGUMENTS = encode_arguments(())


class EntityRef(Generic[E]):
    """What `client.entity(cls, key)` gives. The entity is created by its first message."""

    __slots__ = ("id", "_host", "_interface", "_sender")

    def __init__(self, host: Host, interface: Interface, key: str) -> None:
        self.id = interface.id(key)
        host.limits.check_name(self.id, "an id")
        self._host = host
        self._interface = interface
        self._sender = _CreatingRef(host, self.id, interface.name)

    def __repr__(self) -> str:
        return f"EntityRef({self.id!r})"

    @property
    def ref(self) -> Ref[None]:
        """The actor behind the entity, for `info`, `kv`, `dead_letters`, `cancel` and the rest."""
        return Ref(self._host, self.id)

    @overload
    async def ask(
        self,
        method: Callable[[E, Context, *Ts], Coroutine[Any, Any, R]],
        /,
        *args: *Ts,
        key: str | None = None,
    ) -> R: ...
    @overload
    async def ask(
        self, method: Callable[[E, Context, *Ts], R], /, *args: *Ts, key: str | None = None
    ) -> R: ...
    @overload
    async def ask(self, method: str, /, *args: Any, key: str | None = None) -> Any: ...
    async def ask(self, method: Any, /, *args: Any, key: str | None = None) -> Any:  # type: ignore[misc]
        """Call the method and wait for its result. A repeat of `key` gets the first one's."""
        message, decode = self._interface.message(method, args)
        return decode(await self._sender._ask(CALLS, message, key, self._interface.raises))

    @overload
    async def tell(
        self, method: Callable[[E, Context, *Ts], object], /, *args: *Ts, key: str | None = None
    ) -> bool: ...
    @overload
    async def tell(self, method: str, /, *args: Any, key: str | None = None) -> bool: ...
    async def tell(self, method: Any, /, *args: Any, key: str | None = None) -> bool:  # type: ignore[misc]
        """Store a call of the method durably. Returns False if `key` was already accepted."""
        message, _ = self._interface.message(method, args)
        payload = sending.encode_message(self._host, self.id, "send", CALLS, message)
        return await self._sender._send(QUEUE + CALLS, [(1, payload)], key)

    async def state(self) -> E:
        """A copy of the state as the last finished method left it. It needs no worker."""
        cls: Any = self._interface.cls
        try:
            _, payloads = await self._host.read(
                lambda: reading.arguments(self._host.store, self.id)
            )
        except ActorNotFound:
            payloads = []
        if payloads:
            state: E = codec.decode(payloads[0], cls or Any)
        else:
            state = cls and cls()
        return state


class _CreatingRef(Ref[None]):
    """Its messages spawn the actor, in the same transaction, unless the id is taken."""

    __slots__ = ("_name",)

    def __init__(self, host: Host, id: str, name: str) -> None:
        super().__init__(host, id)
        self._name = name

    async def _deliver(self, send: writes.Send) -> Any:
        spawn = sending.spawn_write(self._host, self.id, self._name, _NO_ARGUMENTS, {})
        spawn.send, spawn.exist_ok = send, True
        return (await self._host.committer.write(spawn))[1]
