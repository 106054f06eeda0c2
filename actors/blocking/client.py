"""`Client`, `Ref` and `EntityRef` with methods that block."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Final,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    TypeVarTuple,
    overload,
)

from perdure.blocking.bridge import Link, Timeout
from perdure.blocking.connection import Connection
from perdure.client.client import Client, Zone, connect
from perdure.client.entity import EntityRef
from perdure.client.ref import Ref
from perdure.client.views import Info
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import Raises, Spawnable
from perdure.definitions.entity import interface_of
from perdure.engine.context import Context
from perdure.journal.limits import Limits, require_name
from perdure.journal.time import Duration
from perdure.runtime.host import Durability, Location

if TYPE_CHECKING:
    from typing_extensions import TypeForm

E = TypeVar("E")
P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Ts = TypeVarTuple("Ts")

_PAGE: Final = 500
_RECHECK: Final = 1  # Seconds for the store to say whether a wait that timed out is over.


class _Handle:
    """Finds the async handle anew for each call, because a fork replaces the client."""

    def __init__(self, link: Link, find: Callable[[Client], Any]) -> None:
        self._link = link
        self._find = find

    def _call(self, method: Any, *args: Any, timeout: Timeout = None, **kwargs: Any) -> Any:
        return self._link.call(lambda client: method(self._find(client), *args, **kwargs), timeout)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Handle, P], R]:
    """A method with the same signature as the async `method`, which waits for its result."""

    @functools.wraps(method)
    def wait(self: _Handle, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._link.call(lambda client: method(self._find(client), *args, **kwargs))

    return wait


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncIterator[R]],
) -> Callable[Concatenate[_Handle, P], Iterator[R]]:
    @functools.wraps(method)
    def iterate(self: _Handle, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        return self._link.iterate(lambda client: method(client, *args, **kwargs), _PAGE)

    return iterate


class SyncRef(_Handle, Generic[R_co]):
    """A `Ref` whose methods block. Those that wait for the actor take a `timeout`."""

    def __init__(self, link: Link, id: str, find: Callable[[Client], Ref[R_co]]) -> None:
        super().__init__(link, find)
        self.id = id
        self.created = False

    def __repr__(self) -> str:
        return f"SyncRef({self.id!r})"

    send = _blocking(Ref.send)
    signal = _blocking(Ref.signal)
    cancel = _blocking(Ref.cancel)
    terminate = _blocking(Ref.terminate)
    resume = _blocking(Ref.resume)
    redrive = _blocking(Ref.redrive)
    info = _blocking(Ref.info)
    kv = _blocking(Ref.kv)
    history = _blocking(Ref.history)
    backlog = _blocking(Ref.backlog)
    peek = _blocking(Ref.peek)
    dead_letters = _blocking(Ref.dead_letters)
    activities = _blocking(Ref.activities)

    def send_many(self, queue: str, values: Iterable[Any], *, key: str | None = None) -> bool:
        """Store all the messages, in order, or none of them."""
        if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict):
            values = list(values)  # On the caller's thread, which may own a cursor.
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
            if self._call(Ref.info, timeout=_RECHECK).status == "running":
                raise
            value = self._call(Ref.result, timeout=_RECHECK)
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
            if key not in self._call(Ref.kv, start=key, limit=1, timeout=_RECHECK):
                raise
            return self._call(Ref.wait_for_kv, key, type, timeout=_RECHECK)

    def watch(self, *, timeout: Timeout = None) -> Iterator[Info]:
        """Yield `info()` now and whenever it changes. `timeout` is for the whole loop."""
        return self._link.iterate(lambda client: self._find(client).watch(), 1, timeout)


class SyncEntityRef(_Handle, Generic[E]):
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


class SyncClient(_Handle):
    """A `Client` whose methods block. Any number of threads may share one."""

    def __init__(self, link: Link) -> None:
        super().__init__(link, lambda client: client)

    def __enter__(self) -> Self:
        self._link.call(_nothing)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store. Calls that are still waiting raise `RuntimeClosed`."""
        self._link.close()

    list = _iterating(Client.list)
    schedules = _iterating(Client.schedules)
    unschedule = _blocking(Client.unschedule)
    stats = _blocking(Client.stats)
    check = _blocking(Client.check)
    delete = _blocking(Client.delete)
    prune = _blocking(Client.prune)

    @overload
    def spawn(
        self,
        actor: Spawnable[*Ts, R],
        /,
        *args: *Ts,
        id: str | None = None,
        exist_ok: bool = False,
        send: tuple[str, Any] | None = None,
        delay: Duration | None = None,
    ) -> SyncRef[R]: ...
    @overload
    def spawn(
        self,
        actor: str,
        /,
        *args: Any,
        id: str | None = None,
        exist_ok: bool = False,
        send: tuple[str, Any] | None = None,
        delay: Duration | None = None,
    ) -> SyncRef[Any]: ...
    def spawn(self, actor: Any, /, *args: Any, **options: Any) -> SyncRef[Any]:  # type: ignore[misc]
        """Create an actor, or run an activity as a one-step job."""
        ref: Ref[Any] = self._link.call(lambda client: client.spawn(actor, *args, **options))
        sync: SyncRef[Any] = self.ref(ref.id) if isinstance(actor, str) else self.ref(ref.id, actor)
        sync.created = ref.created
        return sync

    @overload
    def ref(self, id: str) -> SyncRef[Any]: ...
    @overload
    def ref(self, id: str, actor: Actor[..., R] | Activity[..., R]) -> SyncRef[R]: ...
    def ref(self, id: str, actor: Any = None) -> SyncRef[Any]:
        """A handle on the actor with this id. Naming its function types its result."""
        return SyncRef(self._link, require_name(id, "an id"), lambda client: client.ref(id, actor))

    @overload
    def entity(self, cls: type[E], key: str) -> SyncEntityRef[E]: ...
    @overload
    def entity(self, cls: str, key: str) -> SyncEntityRef[Any]: ...
    def entity(self, cls: Any, key: str) -> SyncEntityRef[Any]:
        """A handle on the entity of this class, or name, and key."""
        id = interface_of(cls).id(key)
        return SyncEntityRef(self._link, id, lambda client: client.entity(cls, key))

    @overload
    def schedule(
        self, id: str, actor: Spawnable[*Ts, Any], /, *args: *Ts, cron: str, tz: Zone = "UTC"
    ) -> bool: ...
    @overload
    def schedule(self, id: str, actor: str, /, *args: Any, cron: str, tz: Zone = "UTC") -> bool: ...
    def schedule(self, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        """Spawn an actor or activity at each tick of `cron`, as `Client.schedule` does."""
        return self._link.call(lambda client: client.schedule(*args, **options))


async def _nothing(client: Client) -> None:
    pass


def connect_sync(
    store: Location,
    *,
    plugins: Iterable[object] = (),
    durability: Durability = "full",
    limits: Limits | None = None,
    create: bool = True,
    read_only: bool = False,
) -> SyncClient:
    """A blocking client. It opens the store on `with` or at its first call, so it can be global."""
    opening = connect(
        store,
        plugins=tuple(plugins),
        durability=durability,
        limits=limits,
        create=create,
        read_only=read_only,
    )
    return SyncClient(Connection(opening.opened))
