"""An actor's handle on an entity."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, overload

from perdure.definitions.entity import CALLS, Interface
from perdure.engine.messaging import post
from perdure.engine.op import Op
from perdure.engine.work import Remote
from perdure.journal import events
from perdure.journal.generics import Async, E, R, Ts, V
from perdure.mailbox.envelope import QUEUE

if TYPE_CHECKING:
    from perdure.engine.context import Context
    from perdure.engine.incarnation import Incarnation

Key: TypeAlias = str | None
Method: TypeAlias = Callable[[E, "Context", *Ts], R]


class EntityHandle(Generic[E]):
    """What `ctx.entity(cls, key)` gives. Each call reaches the entity exactly once."""

    __slots__ = ("id", "_engine", "_interface")

    def __init__(self, engine: Incarnation, interface: Interface, key: str) -> None:
        self.id = interface.id(key)
        self._engine = engine
        self._interface = interface

    @overload
    def ask(
        self, method: Method[E, *Ts, Async[V]] | str, /, *args: *Ts, key: Key = None
    ) -> Op[V]: ...
    @overload
    def ask(self, method: Method[E, *Ts, R], /, *args: *Ts, key: Key = None) -> Op[R]: ...
    def ask(self, method: Any, /, *args: Any, key: Key = None) -> Op[Any]:  # type: ignore[misc]
        """Call the method and wait for its result."""
        return self._post(events.ASK, method, args, key).made()

    def tell(
        self,
        method: Callable[[E, Context, *Ts], object] | str,
        /,
        *args: *Ts,
        key: str | None = None,
    ) -> Op[bool]:
        """Queue a call of the method. It gives False if the entity had already accepted `key`."""
        return self._post(events.SEND, method, args, key).made()

    def _post(self, kind: str, method: Any, args: tuple[Any, ...], key: str | None) -> Remote[Any]:
        interface = self._interface
        message, decode = interface.message(method, args)
        op = post(self._engine, kind, self.id, QUEUE, CALLS, message, key, interface.encode)
        op.detail["create"] = interface.name
        op.decode, op.raises = decode, interface.raises
        return op
