"""A client's handle on an entity."""

from contextlib import suppress
from functools import partial
from typing import Any, Generic, cast, overload

from perdure.client import reading, sending
from perdure.client.ref import Ref
from perdure.definitions.entity import CALLS, Interface
from perdure.engine.effects import NO_ARGUMENTS
from perdure.engine.entity_handle import Key, Method
from perdure.journal import codec
from perdure.journal.errors import ActorNotFound
from perdure.journal.generics import Async, E, R, Ts, V
from perdure.mailbox.envelope import QUEUE
from perdure.runtime.host import Host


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
        self, method: Method[E, *Ts, Async[V]] | str, /, *args: *Ts, key: Key = None
    ) -> V: ...
    @overload
    async def ask(self, method: Method[E, *Ts, R], /, *args: *Ts, key: Key = None) -> R: ...
    async def ask(self, method: Any, /, *args: Any, key: Key = None) -> Any:  # type: ignore[misc]
        """Call the method and wait for its result. A repeat of `key` gets the same result."""
        message, decode = self._interface.message(method, args)
        options = key, self._interface.raises, self._creator, self._interface.encode
        return decode(await sending.ask(self._host, self.id, CALLS, message, *options))

    async def tell(self, method: Method[E, *Ts, Any] | str, /, *args: *Ts, key: Key = None) -> bool:
        """Store a call of the method durably. Returns False if `key` was already accepted."""
        message, _ = self._interface.message(method, args)
        payload = sending.encode_message(
            self._host, self.id, "send", CALLS, message, self._interface.encode
        )
        return await sending.send(self._host, self.id, QUEUE + CALLS, [payload], key, self._creator)

    async def state(self) -> E:
        """A copy of the state that was last committed. It needs no worker."""
        interface, stored = self._interface, NO_ARGUMENTS
        with suppress(ActorNotFound):
            _, stored = await self._host.read(partial(reading.arguments, self._host.store, self.id))
        if interface.state is None:
            found = [*map(codec.untyped, stored.split(codec.SEPARATOR)[1:2]), None]
        else:
            found = interface.state.decode(stored)[0] or [cast(type, interface.cls)()]
        return cast(E, found[0])
