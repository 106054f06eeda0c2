"""The blocking twin of `Client`."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Concatenate, Final, ParamSpec, Self, TypeVar, TypeVarTuple, overload

from perdure.blocking.bridge import Link
from perdure.blocking.connection import Connection
from perdure.blocking.ref import SyncEntityRef, SyncRef, Twin, blocking
from perdure.client.client import Client, Zone, connect
from perdure.client.ref import Ref
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import Spawnable
from perdure.definitions.entity import interface_of
from perdure.journal.limits import Limits, require_name
from perdure.journal.time import Duration
from perdure.runtime.host import Durability, Location

E = TypeVar("E")
P = ParamSpec("P")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_PAGE: Final = 500


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncIterator[R]],
) -> Callable[Concatenate[Twin, P], Iterator[R]]:
    @functools.wraps(method)
    def iterate(self: Twin, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        return self._link.iterate(lambda client: method(client, *args, **kwargs), _PAGE)

    return iterate


class SyncClient(Twin):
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
    unschedule = blocking(Client.unschedule)
    stats = blocking(Client.stats)
    check = blocking(Client.check)
    delete = blocking(Client.delete)
    prune = blocking(Client.prune)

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
        twin: SyncRef[Any] = self.ref(ref.id) if isinstance(actor, str) else self.ref(ref.id, actor)
        twin.created = ref.created
        return twin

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
