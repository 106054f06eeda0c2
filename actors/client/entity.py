"""A client's handle on an entity."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple, overload

from perdure.client import reading, sending
from perdure.client.ref import Ref
from perdure.definitions.entity import CALLS, Interface
from perdure.engine.context import Context
from perdure.engine.effects import NO_ARGUMENTS
from perdure.journal import codec
from perdure.journal.errors import ActorNotFound
from perdure.mailbox.envelope import QUEUE
from perdure.runtime.host import Host

E = TypeVar("E")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class EntityRef(Generic[E]):
    """What `client.entity(cls, key)` gives. The entity is created by its first message."""

    __slots__ = ("id", "_host", "_interface", "_creator")

    def __init__(self, host: Host, interface: Interface, key: str) -> None:
        self.id = interface.id(key)
        host.limits.check_name(self.id, "an id")
        self._host = host
        self._interface = interface
        self._creator = partial(
            sending.spawn_write, host, self.id, interface.name, NO_ARGUMENTS, {}
        )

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
        """Call the method and wait for its result. A repeat of `key` gets the same result."""
        message, decode = self._interface.message(method, args)
        host, raises = self._host, self._interface.raises
        return decode(await sending.ask(host, self.id, CALLS, message, key, raises, self._creator))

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
        return await sending.send(self._host, self.id, QUEUE + CALLS, [payload], key, self._creator)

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
