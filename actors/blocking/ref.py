"""The blocking twins of `Ref` and `EntityRef`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Final,
    Generic,
    ParamSpec,
    TypeVar,
    TypeVarTuple,
    overload,
)

from perdure.blocking.bridge import Link, Timeout
from perdure.client.entity import EntityRef
from perdure.client.ref import Ref
from perdure.client.views import Info
from perdure.definitions.definition import Raises
from perdure.engine.context import Context

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from perdure.client.client import Client

E = TypeVar("E")
P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Ts = TypeVarTuple("Ts")

_LAST_LOOK: Final = 1  # Seconds for the store to say whether a wait that timed out is over.


class Twin:
    """It finds its async twin anew for each call, because the client changes at a fork."""

    def __init__(self, link: Link, find: Callable[[Client], Any]) -> None:
        self._link = link
        self._find = find

    def _call(self, method: Any, *args: Any, timeout: Timeout = None, **kwargs: Any) -> Any:
        return self._link.call(lambda client: method(self._find(client), *args, **kwargs), timeout)


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Twin, P], R]:
    """The method of a twin that has the same signature as this one, and waits for it."""

    @functools.wraps(method)
    def wait(self: Twin, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._link.call(lambda client: method(self._find(client), *args, **kwargs))

    return wait


class SyncRef(Twin, Generic[R_co]):
    """A `Ref` whose methods block. Those that wait for the actor take a `timeout`."""

    def __init__(self, link: Link, id: str, find: Callable[[Client], Ref[R_co]]) -> None:
        super().__init__(link, find)
        self.id = id
        self.created = False

    def __repr__(self) -> str:
        return f"SyncRef({self.id!r})"

    send = blocking(Ref.send)
    signal = blocking(Ref.signal)
    cancel = blocking(Ref.cancel)
    terminate = blocking(Ref.terminate)
    resume = blocking(Ref.resume)
    redrive = blocking(Ref.redrive)
    info = blocking(Ref.info)
    kv = blocking(Ref.kv)
    history = blocking(Ref.history)
    backlog = blocking(Ref.backlog)
    peek = blocking(Ref.peek)
    dead_letters = blocking(Ref.dead_letters)
    activities = blocking(Ref.activities)

    def send_many(self, queue: str, values: Iterable[Any], *, key: str | None = None) -> bool:
        """Store all the messages, in order, or none of them."""
        if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict):
            values = list(values)  # Here, as a cursor or a query set belongs to its thread.
        new: bool = self._call(Ref.send_many, queue, values, key=key)
        return new

    @overload
    def ask(
        self,
        queue: str,
        value: Any,
        *,
        key: str | None = None,
        raises: Raises = (),
        timeout: Timeout = None,
    ) -> Any: ...
    @overload
    def ask(
        self,
        queue: str,
        value: Any,
        type: TypeForm[R],
        *,
        key: str | None = None,
        raises: Raises = (),
        timeout: Timeout = None,
    ) -> R: ...
    def ask(self, *args: Any, **kwargs: Any) -> Any:
        """Send a message and wait for its reply. After a timeout it may still be read."""
        return self._call(Ref.ask, *args, **kwargs)

    def result(self, *, timeout: Timeout = None) -> R_co:
        """Wait for the actor to end. A timeout leaves it running."""
        try:
            value: R_co = self._call(Ref.result, timeout=timeout)
        except TimeoutError:  # A short timeout can pass before the store has even been read.
            if self._call(Ref.info, timeout=_LAST_LOOK).status == "running":
                raise
            value = self._call(Ref.result, timeout=_LAST_LOOK)
        return value

    @overload
    def wait_for_kv(self, key: str, *, timeout: Timeout = None) -> Any: ...
    @overload
    def wait_for_kv(self, key: str, type: TypeForm[R], *, timeout: Timeout = None) -> R: ...
    def wait_for_kv(self, key: str, type: Any = Any, *, timeout: Timeout = None) -> Any:
        """The key's value, once it has one."""
        try:
            return self._call(Ref.wait_for_kv, key, type, timeout=timeout)
        except TimeoutError:
            if key not in self._call(Ref.kv, start=key, limit=1, timeout=_LAST_LOOK):
                raise
            return self._call(Ref.wait_for_kv, key, type, timeout=_LAST_LOOK)

    def watch(self, *, timeout: Timeout = None) -> Iterator[Info]:
        """Yield `info()` now and whenever it changes. `timeout` is for the whole loop."""
        return self._link.iterate(lambda client: self._find(client).watch(), 1, timeout)


class SyncEntityRef(Twin, Generic[E]):
    """An `EntityRef` whose methods block."""

    def __init__(self, link: Link, id: str, find: Callable[[Client], EntityRef[E]]) -> None:
        super().__init__(link, find)
        self.id = id

    def __repr__(self) -> str:
        return f"SyncEntityRef({self.id!r})"

    @property
    def ref(self) -> SyncRef[None]:
        """The actor behind the entity."""
        return SyncRef(self._link, self.id, lambda client: self._find(client).ref)

    @overload
    def ask(
        self,
        method: Callable[[E, Context, *Ts], Coroutine[Any, Any, R]],
        /,
        *args: *Ts,
        key: str | None = None,
        timeout: Timeout = None,
    ) -> R: ...
    @overload
    def ask(
        self,
        method: Callable[[E, Context, *Ts], R],
        /,
        *args: *Ts,
        key: str | None = None,
        timeout: Timeout = None,
    ) -> R: ...
    @overload
    def ask(
        self, method: str, /, *args: Any, key: str | None = None, timeout: Timeout = None
    ) -> Any: ...
    def ask(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
        """Call the method and wait for its result. After a timeout it may still run."""
        return self._call(EntityRef.ask, *args, **kwargs)

    @overload
    def tell(
        self, method: Callable[[E, Context, *Ts], object], /, *args: *Ts, key: str | None = None
    ) -> bool: ...
    @overload
    def tell(self, method: str, /, *args: Any, key: str | None = None) -> bool: ...
    def tell(self, method: Any, /, *args: Any, key: str | None = None) -> Any:  # type: ignore[misc]
        """Store a call of the method durably. Returns False if `key` was already accepted."""
        return self._call(EntityRef.tell, method, *args, key=key)

    def state(self) -> E:
        """A copy of the state as the last finished method left it."""
        state: E = self._call(EntityRef.state)
        return state
