"""Opening, supervising and closing everything that a client or runtime has running."""

import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Final, Literal, TypeAlias

import anyio
from anyio.abc import TaskGroup

from perdure.definitions.catalog import Catalog
from perdure.journal.errors import RuntimeClosed, StoreError, UsageError
from perdure.journal.generics import T
from perdure.journal.hints import ANY_WORKER, Changes, topic
from perdure.journal.limits import Limits
from perdure.journal.store import Store
from perdure.journal.time import SECOND
from perdure.journal.writes import Reset, Write
from perdure.plugins.change_buffer import ChangeBuffer
from perdure.plugins.manager import Plugins
from perdure.plugins.policies import Defaults
from perdure.runtime.background import Background
from perdure.runtime.committer import GroupCommitter
from perdure.runtime.environment import Environment
from perdure.runtime.retention import Retention
from perdure.runtime.searches import Searches
from perdure.runtime.waiters import Waiters
from perdure.runtime.worker import Settings, Worker

log = logging.getLogger("perdure")

Location: TypeAlias = str | os.PathLike[str]
Durability: TypeAlias = Literal["full", "process"]

# Seconds between looks for other processes' commits: just after one, usually, and in a lone worker
# that nobody has called on for a while.
_FAST_LOOK: Final = 0.001
_MEDIUM_LOOK: Final = 0.005
_SLOW_LOOK: Final = 0.015
_SWEEP_PERIOD: Final = 0.5  # Seconds between sweeps of the waiters, as a hint can be lost.
CLOSED: Final = "the client or runtime has been closed"
_NO_CODE: Final = Catalog(())


@dataclass(frozen=True)
class Options:
    store: Location
    plugins: Iterable[object] = ()
    durability: Durability = "full"
    limits: Limits | None = None
    create: bool = True
    read_only: bool = False
    retention: float | None = None
    grace: float = 5
    work: Settings | None = None  # None for a client alone.


class State(Enum):
    OPENING = auto()
    OPEN = auto()
    DRAINING = auto()  # Running activities have their grace, and calls are still accepted.
    CLOSED = auto()
    CRASHED = auto()  # `failure` says why.


class Host:
    store: Store
    committer: GroupCommitter
    waiters: Waiters
    group: TaskGroup

    def __init__(self, options: Options, env: Environment) -> None:
        if not isinstance(options.store, str | os.PathLike):
            raise UsageError(f"a store is a path or a URL, not {type(options.store).__name__}")
        if not isinstance(options.limits, Limits | None):
            raise UsageError(f"limits takes perdure.Limits(...), not {options.limits!r}")
        self.options = options
        self.env = env
        env.backend.protect(Host._guard)
        self.limits = options.limits or Limits()
        self.good_name: object = Host  # The last name to pass; at first, what none can be.
        defaults = Defaults(self.limits, options.retention, env.random)
        self.plugins = Plugins(options.plugins, defaults)
        self._background = Background(env.backend)
        self.state = State.OPENING
        self.worker: Worker | None = None
        self.failure: BaseException | None = None
        self.stopping = anyio.Event()  # Set to close the host.
        self._store_opened: list[Store] = []  # Filled on the store's thread.
        self._looked = self._changed = self._swept = 0.0
        self._heard = ChangeBuffer()  # On the store's thread, and not yet passed to `hint`.
        self._hint_pending = False
        self._searches = Searches()
        self._last_writes: Sequence[Write[Any]] = ()

    @property
    def catalog(self) -> Catalog:
        """The code that this process runs. A client alone has none."""
        return _NO_CODE if self.options.work is None else self.options.work.catalog

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self.env.start_store_thread(self._between_writes)
        started, stopped = anyio.Event(), anyio.Event()
        try:
            await self._open()
            self.env.backend.detach(self._main, started, stopped)
            await started.wait()
            yield
        finally:
            self.stopping.set()
            with anyio.move_on_after(max(self.options.grace, 1), shield=True) as waiting:
                await (self._close_store() if self.state is State.OPENING else stopped.wait())
            self._refuse_calls()
            for store in self._store_opened if waiting.cancelled_caught else ():
                # The store's thread is waiting for a lock or a server. Only closing interrupts it.
                threading.Thread(target=store.close, daemon=True).start()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise RuntimeClosed(f"the runtime crashed: {self.failure!r}") from self.failure

    def supervise(self, service: Callable[[], Awaitable[None]]) -> None:
        """Run `service` in the background until the host closes. An error crashes the host."""
        self.group.start_soon(self._guard, service)

    def start_plugin_tasks(self, client: object) -> None:
        if self.worker is not None:
            for name, task in self.plugins.background_tasks(client):
                self._background.start(name, task)

    async def read(self, function: Callable[[], T]) -> T:
        with self.using_store():
            return await self.env.read(function)

    @contextmanager
    def using_store(self) -> Iterator[None]:
        """Raises `RuntimeClosed` if the store is closed, be it before the block or during it."""
        self.committer.require_usable()
        try:
            yield
        except StoreError:
            self.committer.require_usable()
            raise

    async def _open(self) -> None:
        options, env = self.options, self.env

        def open_store() -> int:
            self.store = self.plugins.open_store(
                os.fspath(options.store),
                durability=options.durability,
                create=options.create,
                read_only=options.read_only,
                clock=env.store_clock,
            )
            self._store_opened.append(self.store)
            return self.store.now()

        env.observe(env.now(), await env.write(open_store))
        self.waiters = Waiters(self.store, env)
        self.committer = GroupCommitter(self.store, env, self.waiters, self.plugins.admits)
        if options.work is not None:
            parts = self.store, env, self.plugins, self.limits
            worker = Worker(options.work, *parts, self.committer.wake, self.waiters.hint)
            self.worker = self.committer.worker = worker
            self.waiters.local = worker.cache.ids
            worker.activities.on_crash = self._crash
            await env.write(partial(worker.lease.commit, [], [worker.join()]))
            worker.joined()
        self.state = State.OPEN

    async def _main(self, started: anyio.Event, stopped: anyio.Event) -> None:
        committed = anyio.Event()

        async def commit_until_closed() -> None:
            try:
                await self.committer.run()
            finally:
                committed.set()

        try:
            async with anyio.create_task_group() as self.group:
                if self.worker is not None and self.plugins.retains:
                    parts = self.store, self.committer, self.plugins, self.env
                    self.supervise(Retention(*parts).run)
                for service in (self.env.keep_time, self.waiters.run, commit_until_closed):
                    self.supervise(service)
                started.set()
                try:
                    await self.stopping.wait()
                    if self.state is State.OPEN:
                        await self._drain(committed)
                finally:
                    self._refuse_calls()
                    self.group.cancel_scope.cancel()
                    with anyio.CancelScope(shield=True):
                        await self._release_all(stopped)
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            self._crash(error)

    async def _release_all(self, stopped: anyio.Event) -> None:
        async with AsyncExitStack() as afterwards:
            afterwards.callback(stopped.set)
            afterwards.push_async_callback(self._close_store)
            if self.worker is not None:
                self._last_writes = self.worker.last_writes()
                self.worker.abandon()
            self.env.thread_pool.close()

    async def _drain(self, committed: anyio.Event) -> None:
        self.state, grace = State.DRAINING, self.options.grace
        if self.worker is not None:
            self.worker.drain()
            self._background.cancel()
            activities = self.worker.activities
            with anyio.move_on_after(0.8 * grace):
                await activities.drained()
                await self._background.ended()
            activities.abandon_all()
            with anyio.move_on_after(0.1 * grace):
                await activities.drained()
        self.committer.close(RuntimeClosed(CLOSED))
        with anyio.move_on_after(max(grace, 1)):
            await committed.wait()

    async def _guard(self, service: Callable[[], Awaitable[None]]) -> None:
        try:
            await service()
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure = error
            log.critical("the runtime crashed, and has stopped working", exc_info=error)
        self._refuse_calls()
        self.stopping.set()

    def _refuse_calls(self) -> None:
        if self.state is State.OPENING:
            return
        self.state = State.CLOSED if self.failure is None else State.CRASHED
        reason = RuntimeClosed(f"the runtime crashed: {self.failure!r}" if self.failure else CLOSED)
        reason.__cause__ = self.failure
        self._background.cancel()
        self.committer.abandon(reason)
        self.waiters.close(reason)

    async def _close_store(self) -> None:
        def close() -> None:
            try:
                if self.worker is not None and self.worker.lease.held:
                    if self._last_writes:
                        with suppress(StoreError):  # Then those activities run again.
                            self.worker.lease.commit([], self._last_writes)
                    with suppress(StoreError):  # Then the lease runs out instead.
                        self.worker.lease.commit([], [Reset([], leave=True)])
            finally:
                for store in self._store_opened:
                    store.close()

        try:
            await self.env.write(close)
        finally:
            self.env.stop_store_threads()

    def _between_writes(self) -> float:
        """On the store's thread: renew the lease, and look for the commits of others."""
        now = time.monotonic()
        if self.state in (State.OPEN, State.DRAINING) and now >= self._looked + _FAST_LOOK:
            self._looked = now
            try:
                self._look(now)
            except Exception as error:
                self.env.backend.post(partial(self._crash, error))
        quiet = now - self._changed
        if quiet > 2 and self.worker is not None and self.worker.lease.alone and not self.waiters:
            return _SLOW_LOOK
        return _FAST_LOOK if quiet < 0.05 else _MEDIUM_LOOK

    def _look(self, now: float) -> None:
        post = self.env.backend.post
        if self.worker is not None and (beat := self.worker.lease.beat_if_due(now)):
            post(self.committer.wake)
            self._heard.add(beat.receipt is None or beat.receipt.changed)
        changes: Changes = False
        with suppress(StoreError):
            changes = self.store.changed()
        if changes:
            self._changed = now
        if self.worker is not None:
            cpu, shift = self.worker.cache.cpu, self.worker.claiming.shift
            cpu.note(now, time.process_time())
            until_shift = shift.until_start(self.env.now()) if changes and not cpu.can_help else 0
            changes = self._searches.pace(changes, now, until_shift / SECOND)
        if changes:
            self._heard.add(changes)
        if self._heard and not self._hint_pending:
            self._hint_pending = True
            post(self._pass_hint)
        if now > self._swept + _SWEEP_PERIOD:
            self._swept = now
            post(self.waiters.sweep)

    def _pass_hint(self) -> None:
        self._hint_pending = False
        self.hint(self._heard.take())

    def hint(self, changes: Changes = True) -> None:
        """Wake those whom another process's commits concern."""
        self.waiters.hint(changes)
        if self.worker is not None and _concerns(changes, self.worker):
            self._searches.latest = time.monotonic()
            self.worker.claiming.search_soon()


def _concerns(changes: Changes, worker: Worker) -> bool:
    if isinstance(changes, bool):
        return changes
    return ANY_WORKER in changes or topic(worker.lease.id) in changes
