"""An actor's handle on an entity."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Generic, TypeVar, TypeVarTuple, overload

from perdure.definitions.entity import CALLS, Interface
from perdure.engine.messaging import post
from perdure.engine.op import Op
from perdure.engine.work import Remote
from perdure.journal import events
from perdure.mailbox.envelope import QUEUE

if TYPE_CHECKING:
    from perdure.engine.context import Context
    from perdure.engine.incarnation import Incarnation

E = TypeVar("E")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class EntityHandle(Generic[E]):
    """What `ctx.entity(cls, key)` gives. Each call reaches the entity exactly once."""

    __slots__ = ("id", "_engine", "_interface")

    def __init__(self, engine: Incarnation, interface: Interface, key: str) -> None:
        self.id = interface.id(key)
        self._engine = engine
        self._interface = interface

    @overload
    def ask(
        self,
        method: Callable[[E, Context, *Ts], Coroutine[Any, Any, R]],
        /,
        *args: *Ts,
        key: str | None = None,
    ) -> Op[R]: ...
    @overload
    def ask(
        self, method: Callable[[E, Context, *Ts], R], /, *args: *Ts, key: str | None = None
    ) -> Op[R]: ...
    @overload
    def ask(self, method: str, /, *args: Any, key: str | None = None) -> Op[Any]: ...
    def ask(self, method: Any, /, *args: Any, key: str | None = None) -> Op[Any]:  # type: ignore[misc]
        """Call the method and wait for its result."""
        return self._post(events.ASK, method, args, key).made()

    @overload
    def tell(
        self, method: Callable[[E, Context, *Ts], object], /, *args: *Ts, key: str | None = None
    ) -> Op[bool]: ...
    @overload
    def tell(self, method: str, /, *args: Any, key: str | None = None) -> Op[bool]: ...
    def tell(self, method: Any, /, *args: Any, key: str | None = None) -> Op[bool]:  # type: ignore[misc]
        """Queue a call of the method. It gives False if the entity had already accepted `key`."""
        return self._post(events.SEND, method, args, key).made()

    def _post(self, kind: str, method: Any, args: tuple[Any, ...], key: str | None) -> Remote[Any]:
        interface = self._interface
        message, decode = interface.message(method, args)
        op = post(self._engine, kind, self.id, QUEUE, CALLS, message, key)
        op.detail["create"] = interface.name
        op.decode, op.raises = decode, interface.raises
        return op
