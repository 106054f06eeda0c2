"""A simulation: one store, workers that come and go, and clients that outlive them."""

import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, Final, TypeVar

import anyio

from perdure.blocking.bridge import Bridge
from perdure.blocking.client import SyncClient
from perdure.client.client import Client
from perdure.client.views import Info, info_of
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.catalog import Catalog
from perdure.journal.errors import ActorStalled, UsageError
from perdure.journal.notices import Receipt
from perdure.journal.rows import Filter, Status
from perdure.journal.store import StoreOptions
from perdure.journal.time import Duration, micros
from perdure.journal.writes import Write
from perdure.runtime.backend import Backend
from perdure.runtime.host import Options
from perdure.runtime.worker import Settings
from perdure.testing.chaos import Calm
from perdure.testing.conductor import Conductor, Deadlock
from perdure.testing.node import Node
from perdure.testing.store import SharedStore

T = TypeVar("T")

_SHOWN: Final = 10
_TELL_OF_STALLS: Final = (Deadlock, ActorStalled)
_CLUSTER: ContextVar["Cluster"] = ContextVar("perdure_cluster")


class Cluster:
    store: SharedStore

    def __init__(
        self,
        options: Options,
        chaos: Calm,
        seed: int,
        start: int,
        patience: float,
        *,
        skip_time: bool = True,
        workers: int = 1,
    ) -> None:
        self.options = options = replace(options, plugins=[*options.plugins])
        self.chaos = chaos
        self.random = Random(seed)
        self.conductor = Conductor(start, patience, skip_time, self.describe)
        self.workers: dict[Node, None] = {}
        self.client = Node(self, replace(options, work=None), chaos)
        # Time stands still for an activity, so nothing that it waits for may be held up.
        self._inner_client = Node(self, replace(options, work=None), Calm())
        self._size = workers
        self._closing = anyio.Event()
        self._closed = anyio.Event()

    @property
    def catalog(self) -> Catalog:
        assert self.options.work is not None
        return self.options.work.catalog

    def deploy(self, catalog: Catalog) -> None:
        """Give this code to the workers that start from now on."""
        assert self.options.work is not None
        self.options = replace(self.options, work=replace(self.options.work, catalog=catalog))
        for client in (self.client, self._inner_client):  # They need it to decode results.
            client.host.options = replace(client.host.options, work=self.options.work)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        backend = Backend()
        backend.detach(self._main)
        try:
            await self.client.opened.wait()
            await self.advance(0)
            yield
        except BaseException as error:
            live = self.conductor.failure is None and self.client.serving
            if live and not isinstance(error, _TELL_OF_STALLS) and (stalls := self.stalls()):
                error.add_note(stalls)
            raise
        finally:
            self._closing.set()
            for worker in self.workers:
                worker.stop()
            with anyio.CancelScope(shield=True):
                await self._closed.wait()
        if self.conductor.failure is not None:
            raise self.conductor.failure

    async def advance(self, duration: int) -> None:
        await self.conductor.wait(anyio.Event(), self.conductor.now + duration)

    async def _main(self) -> None:
        clients = self._inner_client, self.client
        try:
            async with anyio.create_task_group() as background:
                background.start_soon(self.conductor.run)
                async with anyio.create_task_group() as connected:
                    for client in clients:
                        connected.start_soon(client.run, partial(self._connect, client))
                        await client.opened.wait()
                    async with anyio.create_task_group() as working:
                        for _ in range(self._size):
                            working.start_soon(self._keep_a_worker)
                    for client in clients:
                        client.stop()
                await self._closing.wait()  # After a failure, the test may still be held.
                background.cancel_scope.cancel()
            self.store.close()
        except Exception as error:
            self.conductor.fail(error)
        finally:
            self.client.opened.set()
            self._closed.set()

    def _connect(self, node: Node) -> None:
        node.host.options = replace(node.host.options, work=self.options.work)
        if node is self._inner_client:
            client = Client(node.host)
            self._activity_clients = client, SyncClient(Bridge(client))

    async def _keep_a_worker(self) -> None:
        while not self._closing.is_set() and self.conductor.failure is None:
            assert self.options.work is not None
            catalog = Catalog(map(self._attended, self.catalog.definitions))
            node = self.new_worker(replace(self.options.work, catalog=catalog))
            self.workers[node] = None
            await node.run(partial(self.equip, node))
            del self.workers[node]
            await self.conductor.hold(self.chaos.delay("downtime"))

    def new_worker(self, work: Settings) -> Node:
        return Node(self, replace(self.options, work=work), self.chaos)

    def equip(self, node: Node) -> None:
        """The worker has joined, and has yet to run anything."""
        node.worker.activities.clients = self._activity_clients

    # Activities

    def _attended(
        self, definition: Actor[..., Any] | Activity[..., Any]
    ) -> Actor[..., Any] | Activity[..., Any]:
        """A plain `def` needs no wrapper, because it comes to `Node.in_thread`."""
        if not isinstance(definition, Activity) or not definition.is_async:
            return definition
        attended, function = copy.copy(definition), definition.function
        attended.function = lambda *args, **kwargs: self.attempt(lambda: function(*args, **kwargs))
        return attended

    async def attempt(self, activity: Callable[[], Awaitable[T]]) -> T:
        async def delayed() -> T:
            await self.conductor.hold(self.chaos.delay("activity"))
            try:
                value = await activity()
            except Exception:
                await self.conductor.hold(self.chaos.delay("activity"))
                raise
            await self.conductor.hold(self.chaos.delay("activity"))
            return value

        _CLUSTER.set(self)
        return await self.conductor.attend(delayed)

    # The store

    def open_store(self, options: StoreOptions) -> None:
        if not hasattr(self, "store"):
            self.store = SharedStore(options)

    def commit(self, origin: Node, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        self.conductor.stir()
        changes = self.store.changes
        receipt = self.store.commit(worker, writes)
        if self.store.changes != changes:
            self.hint_others(origin)
        return receipt

    def hint_others(self, origin: Node) -> None:
        for node in (self.client, self._inner_client, *self.workers):
            if node is not origin:
                node.hint()

    def stalls(self) -> str:
        return self.describe(("stalled",))

    def describe(self, statuses: tuple[Status, ...] = ("stalled", "running")) -> str:
        """What is wrong with the first few actors, or what they wait for."""
        store = self.client.host.store
        lines: list[str] = []
        served = {route for worker in store.workers() for route in worker.routes}
        for status in statuses:
            rows = store.actors(Filter(statuses=(status,), limit=_SHOWN + 1))
            infos = (info_of(row, served, store.jobs(row.uid, _SHOWN)) for row in rows[:_SHOWN])
            lines += map(_sentence, infos)
            if len(rows) > _SHOWN:
                lines.append(f"More actors are {status}.")
        return "\n".join(lines)


async def sleep(duration: Duration) -> None:
    """In an activity or its mock: take this much virtual time, or with `math.inf` never end."""
    if (cluster := _CLUSTER.get(None)) is None:
        raise UsageError(
            "perdure.testing.sleep is for activities and mocks that the test kit runs. "
            "In an actor use ctx.sleep, and in a test rt.advance"
        )
    env, woken = cluster.client, anyio.Event()
    alarm = None if duration == math.inf else env.at(env.now() + micros(duration), woken.set)
    try:
        with cluster.conductor.parked():
            await woken.wait()
    finally:
        env.cancel(alarm)


def _sentence(info: Info) -> str:
    actor = f"Actor {info.id!r} ({info.name})"
    if (error := info.error) is not None:
        return f"{actor} is stalled: {error.type}: {error.message}\n{error.traceback}".rstrip()
    unread = f", and has {info.unread} unread" if info.unread else ""
    return f"{actor} waits for {', '.join(map(str, info.waiting_for)) or 'nothing'}{unread}."
