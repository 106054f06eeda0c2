"""One simulated process: the real `Host`, in a world whose time, chance and threads are ours."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, cast

import anyio
import anyio.lowlevel

from perdure.engine.incarnation import derive
from perdure.journal.generics import T
from perdure.journal.hints import Changes
from perdure.journal.notices import Receipt
from perdure.journal.store import LocalStore, Store, StoreOptions
from perdure.journal.writes import Write
from perdure.plugins.change_buffer import ChangeBuffer
from perdure.plugins.hookspecs import hookimpl
from perdure.runtime.backend import Flag
from perdure.runtime.environment import Environment
from perdure.runtime.host import Host, Options
from perdure.runtime.worker import Worker
from perdure.testing.chaos import Calm, Stage

if TYPE_CHECKING:
    from perdure.testing.cluster import Cluster


class Died(BaseException):
    """Ends the commit during which the process was killed."""


class Node(Environment):
    def __init__(self, cluster: Cluster, options: Options, chaos: Calm) -> None:
        super().__init__()
        self.cluster = cluster
        self.chaos = chaos
        self.store_clock = self.now
        self.writing = False
        self.crashed = False
        self.opened = anyio.Event()
        self._conductor = cluster.conductor
        self._reading = 0
        self._heard = ChangeBuffer()
        self._resting: dict[anyio.Event, int] = {}
        self.host = Host(replace(options, plugins=[*options.plugins, _Connection(self)]), self)

    @property
    def worker(self) -> Worker:
        assert self.host.worker is not None
        return self.host.worker

    @property
    def serving(self) -> bool:
        """Only a node that is neither opening nor closing is held up or struck."""
        return self.opened.is_set() and self.host.committer.closed is None and not self.crashed

    @property
    def stopping(self) -> bool:
        return self.host.stopping.is_set()

    # Its life

    async def run(self, on_open: Callable[[], object]) -> None:
        self._conductor.members[self] = None
        try:
            async with self.host.opened():
                on_open()
                self.opened.set()
                self.host.hint()
                await self.host.stopping.wait()
        except Exception as error:
            self._conductor.fail(error)
        finally:
            del self._conductor.members[self]
            self.opened.set()
            self._conductor.stir()

    def stop(self) -> None:
        self.host.stopping.set()
        self._conductor.stir()

    def crash(self, noticed: bool = True) -> NoReturn:
        """Die in the middle of a commit. Unless that is noticed, the lease has to run out."""
        lease = self.worker.lease
        if noticed:
            self.cluster.store.gone.add(lease.id)
        self.crashed, lease.held = True, False
        self.worker.activities.abandon_all()
        self.host.group.cancel_scope.cancel()
        self.stop()
        raise Died

    def evict(self) -> None:
        cache = self.worker.cache
        cache.surplus = [a for a in cache.by_uid.values() if a not in cache.newly_claimed]

    def hint(self, changes: Changes = True) -> None:
        """Another node has committed."""
        if not self.serving:
            return
        if not self._heard:
            if (delay := self.chaos.delay("hint")) is None:
                return self.host.hint(changes)
            self._conductor.later(delay, self._deliver_hint)
        self._heard.add(changes)

    def _deliver_hint(self) -> None:
        changes = self._heard.take()
        if self.serving:
            self.host.hint(changes)

    def is_quiet(self) -> bool:
        if not self.opened.is_set():
            return False
        host = self.host
        return (self.writing or host.committer.idle) and (self._reading > 0 or host.waiters.idle)

    # Chance and time

    def token(self) -> str:
        return f"{self.cluster.random.getrandbits(128):032x}"

    def seed_for(self, id: str) -> str:
        return derive(self.token(), id)  # Test runtimes with one seed draw the same tokens.

    def random(self) -> float:
        return self.cluster.random.random()

    def now(self) -> int:
        return self._conductor.now

    def elapsed(self) -> int:
        return self.now()

    def observe(self, asked: int, answer: int) -> None:
        """The store's clock is this one."""

    async def keep_time(self) -> None:
        """The conductor does."""

    async def rest(self, duration: int) -> None:
        rested = anyio.Event()
        self._resting[rested] = self.now() + duration
        await rested.wait()

    def ring_idle(self) -> bool:
        """End the rests that are over, and say whether there were any."""
        over = [rested for rested, until in self._resting.items() if until <= self.now()]
        for rested in over:
            del self._resting[rested]
            rested.set()
        return bool(over)

    def wait(self, answer: Flag) -> Awaitable[object]:
        return self._conductor.wait(answer)

    # Threads

    def start_store_thread(self, between_writes: Callable[[], float | None]) -> None:
        """Writes run on the loop, and the cluster gives the hints."""

    async def read(self, function: Callable[[], T]) -> T:
        self._reading += 1
        try:
            await self._pause("call")
            value = function()
            await self._pause("commit")
            return value
        finally:
            self._reading -= 1

    async def write(self, function: Callable[[], T]) -> T:
        self.writing = True
        try:
            await self._pause("call" if self.host.worker is None else "commit")
            value = function()
            await self._pause("commit")
            return value
        except Died:
            pass
        finally:
            self.writing = False
        await anyio.sleep_forever()
        raise AssertionError

    async def in_thread(self, function: Callable[[], T]) -> T:
        return await self.cluster.attempt(lambda: Environment.in_thread(self, function))

    def on_loop(self, attempt: Awaitable[T]) -> Awaitable[T]:
        return self.cluster.attempt(lambda: attempt)

    async def _pause(self, stage: Stage) -> None:
        self._conductor.stir()
        if self.serving and (delay := self.chaos.delay(stage)) is not None:
            await self._conductor.hold(delay)
        else:
            await anyio.lowlevel.checkpoint()


class _Connection(LocalStore):
    """A node's way to the shared store, and the plugin that opens it."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node.cluster.store, name)

    @hookimpl(tryfirst=True)
    def perdure_open_store(self, options: StoreOptions) -> Store:
        self._node.cluster.open_store(options)
        return cast(Store, self)

    def commit(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        node = self._node
        if node.crashed:
            raise Died
        if node.serving:
            node.chaos.strike(node, "before")
        receipt = node.cluster.commit(node, worker, writes)
        if node.serving:
            node.chaos.strike(node, "after")
        return receipt

    def commit_now(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt | None:
        """Declining sends the commit by way of `Node.write`, which also sees to a dead node."""
        with suppress(Died):
            if self._node.chaos.commits_at_once():
                return self.commit(worker, writes)
        return None

    def close(self) -> None:
        """The store outlives its nodes."""
