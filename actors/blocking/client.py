"""`Client`, `Ref` and `EntityRef` with methods that block."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from datetime import datetime
from typing import Any, Concatenate, Final, Generic, Self, cast, overload

import anyio.lowlevel
from typing_extensions import TypeForm

from perdure.blocking.bridge import Bridge, Link, Timeout
from perdure.blocking.connection import Connection
from perdure.client.client import Client, connect
from perdure.client.entity import EntityRef
from perdure.client.opening import Opening
from perdure.client.ref import Ref, stream_batches
from perdure.client.streams import Item, Retraction
from perdure.client.views import Info
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import Raises, Spawnable
from perdure.definitions.entity import interface_of
from perdure.definitions.spawning import Labels
from perdure.engine.entity_handle import Key, Method
from perdure.journal.generics import ANY, Async, E, P, R, R_co, T, Ts, V
from perdure.journal.limits import require_name
from perdure.journal.time import Duration
from perdure.runtime.activities import Activities

_PAGE: Final = 500
_RECHECK: Final = 1  # Seconds for the store to say whether a wait that timed out is over.


class _Handle(Generic[T]):
    """Finds the async handle anew for each call, because a fork replaces the client."""

    def __init__(self, link: Link, find: Callable[[Client], T], id: str = "") -> None:
        self._link, self._find, self.id = link, find, id

    def _wait(
        self, call: Callable[[T], Awaitable[R]], timeout: Timeout = None, brief: bool = False
    ) -> R:
        return self._link.call(lambda client: call(self._find(client)), timeout, brief)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], brief: bool = False
) -> Callable[Concatenate[_Handle[Any], P], R]:
    """A method with the same signature as the async `method`, which waits for its result."""

    @functools.wraps(method)
    def wait(self: _Handle[Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._wait(lambda handle: method(handle, *args, **kwargs), None, brief)

    return wait


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncIterator[R]],
) -> Callable[Concatenate[_Handle[Any], P], Iterator[R]]:
    @functools.wraps(method)
    def iterate(self: _Handle[Any], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        return self._link.iterate(lambda client: method(client, *args, **kwargs), _PAGE)

    return iterate


class SyncRef(_Handle[Ref[R_co]]):
    """A `Ref` whose methods block. Those that wait for the actor take a `timeout`."""

    created = False

    def __repr__(self) -> str:
        return f"SyncRef({self.id!r})"

    send = _blocking(Ref.send, brief=True)
    signal = _blocking(Ref.signal, brief=True)
    cancel = _blocking(Ref.cancel, brief=True)
    terminate = _blocking(Ref.terminate, brief=True)
    resume = _blocking(Ref.resume)
    skip = _blocking(Ref.skip)
    retry = _blocking(Ref.retry)
    rewind = _blocking(Ref.rewind)
    redrive = _blocking(Ref.redrive)
    info = _blocking(Ref.info, brief=True)
    kv = _blocking(Ref.kv, brief=True)
    history = _blocking(Ref.history)
    backlog = _blocking(Ref.backlog)
    peek = _blocking(Ref.peek)
    dead_letters = _blocking(Ref.dead_letters)
    activities = _blocking(Ref.activities)
    streams = _blocking(Ref.streams)

    def send_many(self, queue: str, values: Iterable[Any], *, key: str | None = None) -> bool:
        """Store all the messages, in order, or none of them."""
        if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict):
            values = list(values)  # On the caller's thread, which may own a cursor.
        return self._wait(lambda ref: ref.send_many(queue, values, key=key), brief=True)

    def ask(
        self,
        queue: str,
        value: Any,
        type: TypeForm[V] = ANY,
        *,
        key: str | None = None,
        raises: Raises = (),
        timeout: Timeout = None,
    ) -> V:
        """Send a message and wait for its reply. After a timeout it may still be read."""
        return self._wait(lambda ref: ref.ask(queue, value, type, key=key, raises=raises), timeout)

    def result(self, *, timeout: Timeout = None) -> R_co:
        """Wait for the actor to end. A timeout leaves it running."""
        try:
            return self._wait(Ref.result, timeout, brief=True)
        except TimeoutError:  # A short timeout can pass before the store has even been read.
            if self._wait(Ref.info, _RECHECK).status == "running":
                raise
            return self._wait(Ref.result, _RECHECK)

    def wait_for_kv(self, key: str, type: TypeForm[V] = ANY, *, timeout: Timeout = None) -> V:
        """The key's value, once it has one."""
        try:
            return self._wait(lambda ref: ref.wait_for_kv(key, type), timeout)
        except TimeoutError:
            if key not in self._wait(lambda ref: ref.kv(start=key, limit=1), _RECHECK):
                raise
            return self._wait(lambda ref: ref.wait_for_kv(key, type), _RECHECK)

    def stream(
        self,
        name: str,
        type: TypeForm[V] = ANY,
        *,
        after: int = 0,
        follow: bool = True,
        timeout: Timeout = None,
    ) -> Iterator[Item[V] | Retraction]:
        """The stream's items past the offset `after`. `timeout` is for the whole loop."""
        read = functools.partial(stream_batches, name=name, type=type, after=after, follow=follow)
        for batch in self._link.iterate(lambda client: read(self._find(client)), 1, timeout):
            yield from batch

    def watch(self, *, timeout: Timeout = None) -> Iterator[Info]:
        """Yield `info()` now and whenever it changes. `timeout` is for the whole loop."""
        return self._link.iterate(lambda client: self._find(client).watch(), 1, timeout)


class SyncEntityRef(_Handle[EntityRef[E]]):
    """An `EntityRef` whose methods block."""

    def __repr__(self) -> str:
        return f"SyncEntityRef({self.id!r})"

    @property
    def ref(self) -> SyncRef[None]:
        """The actor behind the entity."""
        return SyncRef(self._link, lambda client: self._find(client).ref, self.id)

    @overload
    def ask(
        self,
        method: Method[E, *Ts, Async[V]] | str,
        /,
        *args: *Ts,
        key: Key = None,
        timeout: Timeout = None,
    ) -> V: ...
    @overload
    def ask(
        self, method: Method[E, *Ts, R], /, *args: *Ts, key: Key = None, timeout: Timeout = None
    ) -> R: ...
    def ask(self, method: Any, /, *args: Any, key: Key = None, timeout: Timeout = None) -> Any:  # type: ignore[misc]
        """Call the method and wait for its result. After a timeout it may still run."""
        return self._wait(lambda entity: entity.ask(method, *args, key=key), timeout)

    def tell(self, method: Method[E, *Ts, Any] | str, /, *args: *Ts, key: Key = None) -> bool:
        """Store a call of the method durably. Returns False if `key` was already accepted."""
        return self._wait(lambda entity: entity.tell(method, *args, key=key), brief=True)

    def state(self) -> E:
        """A copy of the state as it was last committed."""
        return self._wait(EntityRef.state, brief=True)


class SyncClient(_Handle[Client]):
    """A `Client` whose methods block. Any number of threads may share one."""

    def __init__(self, link: Link) -> None:
        super().__init__(link, lambda client: client)

    def __enter__(self) -> Self:
        self._wait(lambda client: anyio.lowlevel.checkpoint())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store. Calls that are still waiting raise `RuntimeClosed`."""
        self._link.close()

    list = _iterating(Client.list)
    page = _blocking(Client.page)
    count = _blocking(Client.count)
    schedules = _iterating(Client.schedules)
    schedule = _blocking(Client.schedule)
    unschedule = _blocking(Client.unschedule)
    pause_schedule = _blocking(Client.pause_schedule)
    resume_schedule = _blocking(Client.resume_schedule)
    workers = _blocking(Client.workers)
    retry = _blocking(Client.retry)
    resume = _blocking(Client.resume)
    cancel = _blocking(Client.cancel)
    stats = _blocking(Client.stats)
    check = _blocking(Client.check)
    delete = _blocking(Client.delete)
    prune = _blocking(Client.prune)

    def spawn(
        self,
        actor: Spawnable[*Ts, V] | str,
        /,
        *args: *Ts,
        id: str | None = None,
        exist_ok: bool = False,
        send: tuple[str, Any] | None = None,
        delay: Duration | None = None,
        key: str | None = None,
        group: str | None = None,
        priority: int | None = None,
        labels: Labels | None = None,
        timeout: Duration | None = None,
    ) -> SyncRef[V]:
        """Create an actor, or run an activity as a one-step job."""
        options: dict[str, Any] = {"id": id, "exist_ok": exist_ok, "send": send, "delay": delay}
        options |= {"key": key, "group": group, "priority": priority}
        options |= {"labels": labels, "timeout": timeout}
        ref = self._wait(lambda client: client.spawn(actor, *args, **options), brief=True)
        sync = self.ref(ref.id, None if isinstance(actor, str) else cast(Actor[..., V], actor))
        sync.created = ref.created
        return sync

    def run_schedule(self, id: str, at: datetime | None = None) -> SyncRef[Any]:
        """Spawn a run now: an extra one, or that of the past tick `at` unless it has been run."""
        ref = self._wait(lambda client: client.run_schedule(id, at))
        sync: SyncRef[Any] = self.ref(ref.id)
        sync.created = ref.created
        return sync

    def ref(self, id: str, actor: Actor[..., V] | Activity[..., V] | None = None) -> SyncRef[V]:
        """A handle on the actor with this id. Naming its function types its result."""
        return SyncRef(self._link, lambda client: client.ref(id, actor), require_name(id, "an id"))

    def entity(self, cls: type[V] | str, key: str) -> SyncEntityRef[V]:
        """A handle on the entity of this class, or name, and key."""
        return SyncEntityRef(self._link, lambda c: c.entity(cls, key), interface_of(cls).id(key))


def serve_activities(client: Client) -> Callable[[Activities], None]:
    """On the client's event loop. Gives what lets a worker's activities use the client."""
    bridge = Bridge(client)

    def serve(activities: Activities) -> None:
        activities.clients = client, SyncClient(bridge)
        activities.recordings.from_thread = lambda work: bridge.call(lambda _: work())

    return serve


def _in_thread(connect: Callable[P, Opening[Client]]) -> Callable[P, SyncClient]:
    @functools.wraps(connect, assigned=())
    def connect_sync(*args: P.args, **kwargs: P.kwargs) -> SyncClient:
        """A blocking client. It opens on `with` or at its first call, so it can be global."""
        if isinstance(plugins := kwargs.get("plugins"), Iterator):
            kwargs["plugins"] = tuple(plugins)  # It opens again after a fork, and needs them again.
        return SyncClient(Connection(connect(*args, **kwargs).opened))

    return connect_sync


connect_sync = _in_thread(connect)
