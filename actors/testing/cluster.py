"""A simulation: one store, workers that come and go, and clients that outlive them."""

import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, Final

import anyio

from perdure.blocking.client import serve_activities
from perdure.client.client import Client
from perdure.client.reading import served_routes
from perdure.client.views import backlog_of, info_of, pending_of
from perdure.definitions.activity import Activity
from perdure.definitions.catalog import Catalog, Runnable
from perdure.describe.diagnosis import Facts, diagnose, summary
from perdure.journal.errors import ActorStalled, UsageError
from perdure.journal.generics import T
from perdure.journal.hints import Changes
from perdure.journal.notices import Receipt
from perdure.journal.rows import ActorRow, Filter, Status
from perdure.journal.store import StoreOptions
from perdure.journal.time import Duration, micros, to_datetime
from perdure.journal.writes import Write
from perdure.runtime.backend import Backend
from perdure.runtime.host import Options
from perdure.runtime.worker import Settings
from perdure.testing.chaos import Calm
from perdure.testing.conductor import Conductor, Deadlock
from perdure.testing.node import Node
from perdure.testing.store import SharedStore

_SHOWN: Final = 10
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
        # The client of activities has no delays, because the clock stops while one runs.
        self._inner_client = Node(self, replace(options, work=None), Calm())
        self._worker_count = workers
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
        for client in (self.client, self._inner_client):  # Clients decode results with it.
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
            if live and not isinstance(error, Deadlock | ActorStalled) and self.stalls():
                error.add_note(self.stalls())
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
                        for _ in range(self._worker_count):
                            working.start_soon(self._run_and_restart_worker)
                    for client in clients:
                        client.stop()
                await self._closing.wait()  # After a failure, the test may still be in a delay.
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
            self._serve_activities = serve_activities(client)

    async def _run_and_restart_worker(self) -> None:
        while not self._closing.is_set() and self.conductor.failure is None:
            assert self.options.work is not None
            catalog = Catalog(map(self._simulated, self.catalog.definitions))
            node = self.new_worker(replace(self.options.work, catalog=catalog))
            self.workers[node] = None
            await node.run(partial(self.equip, node))
            del self.workers[node]
            await self.conductor.hold(self.chaos.delay("downtime"))

    def new_worker(self, work: Settings) -> Node:
        return Node(self, replace(self.options, work=work), self.chaos)

    def equip(self, node: Node) -> None:
        """Called when a worker has joined, before it runs anything."""
        self._serve_activities(node.worker.activities)

    # Activities

    def _simulated(self, definition: Runnable) -> Runnable:
        """Make an async activity run through `attempt`. `Node.in_thread` does so for the rest."""
        if not isinstance(definition, Activity) or not definition.is_async:
            return definition
        simulated, function = copy.copy(definition), definition.function
        simulated.function = lambda *args, **kwargs: self.attempt(lambda: function(*args, **kwargs))
        return simulated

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
        return await self.conductor.run_attempt(delayed)

    # The store

    def open_store(self, options: StoreOptions) -> None:
        if not hasattr(self, "store"):
            self.store = SharedStore(options)

    def commit(self, origin: Node, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        self.conductor.stir()
        receipt = self.store.commit(worker, writes)
        if receipt.changed:
            self.hint_others(origin, receipt.changed)
        return receipt

    def hint_others(self, origin: Node, changes: Changes) -> None:
        for node in (self.client, self._inner_client, *self.workers):
            if node is not origin:
                node.hint(changes)

    def stalls(self) -> str:
        return self.describe(("stalled",))

    def describe(self, statuses: tuple[Status, ...] = ("stalled", "running")) -> str:
        """What is wrong with the first few actors, or what they wait for."""
        lines: list[str] = []
        for status in statuses:
            rows = self.client.host.store.actors(Filter(statuses=(status,), limit=_SHOWN + 1))
            lines += map(self._explain, rows[:_SHOWN])
            if len(rows) > _SHOWN:
                lines.append(f"More actors are {status}.")
        return "\n".join(lines)

    def _explain(self, row: ActorRow) -> str:
        store = self.client.host.store
        jobs = store.jobs(row.uid, _SHOWN)
        info = info_of(row, served_routes(store), jobs)
        backlog = [backlog_of(*unread) for unread in sorted(store.unread(row.uid).items())]
        facts = Facts(info, to_datetime(self.conductor.now), backlog, [*map(pending_of, jobs)])
        return "\n  ".join([summary(info), *(found.cause for found in diagnose(facts))])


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
        with cluster.conductor.waiting_virtually():
            await woken.wait()
    finally:
        env.cancel(alarm)
