"""Group commit: step the actors, commit whatever is waiting, hand out the outcomes, and repeat."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Final
from weakref import WeakSet

from perdure.definitions.places import refuse_client_in_actor
from perdure.journal import writes
from perdure.journal.errors import RuntimeClosed, StoreError, UsageError, WriteRejected
from perdure.journal.notices import Receipt
from perdure.journal.store import LocalStore, Store
from perdure.journal.writes import Cancel, ClientWrite, Send, Spawn, Write
from perdure.runtime.backend import Flag
from perdure.runtime.environment import Environment
from perdure.runtime.inline import InlineCommitPolicy
from perdure.runtime.rejection import commit_in_parts
from perdure.runtime.waiters import Waiters

if TYPE_CHECKING:
    from perdure.runtime.worker import Worker

log = logging.getLogger("perdure")

ENVELOPE_BYTES: Final = 65_536
ENVELOPE_MESSAGES: Final = 1000


class Parcel:
    """Consecutive sends to one queue, which share an envelope."""

    __slots__ = ("send", "index", "payloads", "size")

    def __init__(self, send: Send, index: int) -> None:
        self.send = send
        self.index = index
        self.payloads: list[bytes] = []
        self.size = 0


class Batch:
    """The clients' share of one commit."""

    __slots__ = ("writes", "joined", "parcels", "latest", "done", "outcomes", "error")

    def __init__(self, done: Flag) -> None:
        self.writes: list[ClientWrite] = []
        self.joined: set[int] = set()  # Writes that must share a transaction with the one before.
        self.parcels: list[Parcel] = []
        self.latest: dict[str, Parcel] = {}  # By actor, while nothing else has been written to it.
        self.done = done
        self.outcomes: list[Any] = []
        self.error: StoreError | RuntimeClosed | None = None

    def outcome(self, index: int) -> Any:
        """Each caller gets an exception of its own, so that their tracebacks stay apart."""
        error = self.error or self.outcomes[index]
        if not isinstance(error, Exception):
            return error
        if isinstance(error, StoreError):
            raise StoreError(str(error), uncertain=error.uncertain) from error.__cause__
        raise RuntimeClosed(str(error)) from error.__cause__


class GroupCommitter:
    def __init__(self, store: Store, env: Environment, waiters: Waiters, vetted: bool) -> None:
        """If a plugin vets sends, it sees each by itself, and never on the event loop."""
        self.store = store
        self.worker: Worker | None = None
        self.commits = 0
        self.closed: RuntimeClosed | None = None
        self.idle = False
        self._env = env
        self._waiters = waiters
        self._local = store if isinstance(store, LocalStore) and not vetted else None
        self._inline = InlineCommitPolicy()
        self._limit = 1 if vetted else ENVELOPE_MESSAGES
        self._batch: Batch | None = None
        self._in_flight: Batch | None = None
        self._wakeup: Flag | None = None
        self._thread = threading.get_ident()
        _OPEN.add(self)

    # For callers

    def require_usable(self) -> None:
        refuse_client_in_actor()
        if self.closed is not None:
            raise RuntimeClosed(str(self.closed)) from self.closed.__cause__
        if threading.get_ident() != self._thread:
            raise UsageError(
                "this client belongs to the event loop that opened it. "
                "From another thread, use perdure.connect_sync"
            )

    def submit(self, write: ClientWrite) -> tuple[Batch, int]:
        """Queue a write for the next commit, without waiting for it."""
        self.require_usable()
        batch = self._batch or self._open_batch()
        batch.latest.pop(getattr(write, "id", ""), None)
        batch.writes.append(write)
        return batch, len(batch.writes) - 1

    async def write(self, write: ClientWrite) -> Any:
        batch, index = self.submit(write)
        await batch.done.wait()
        return batch.outcome(index)

    async def write_all(self, all: list[ClientWrite]) -> list[Any]:
        """Several writes, in one commit."""
        if not all:
            return []
        batch, first = self.submit(all[0])
        for write in all[1:]:
            batch.joined.add(self.submit(write)[1])
        await batch.done.wait()
        return [batch.outcome(index) for index in range(first, first + len(all))]

    async def post(self, id: str, channel: str, payload: bytes) -> Any:
        """Like `write` of a plain `Send`, but sharing its envelope where it can."""
        self.require_usable()
        batch = self._batch or self._open_batch()
        parcel = batch.latest.get(id)
        if (
            parcel is None
            or parcel.send.channel != channel
            or parcel.size > ENVELOPE_BYTES
            or len(parcel.payloads) >= self._limit
        ):
            parcel = batch.latest[id] = Parcel(Send(id, channel, []), len(batch.writes))
            batch.parcels.append(parcel)
            batch.writes.append(parcel.send)
        parcel.payloads.append(payload)
        parcel.size += len(payload)
        await batch.done.wait()
        if batch.error is None and len(parcel.payloads) > 1:
            outcome = batch.outcomes[parcel.index]
            if outcome == writes.FULL or type(outcome) is WriteRejected:  # It may do by itself.
                return await self.write(Send(id, channel, [(1, payload)]))
        return batch.outcome(parcel.index)

    def _open_batch(self) -> Batch:
        self._batch = batch = Batch(self._env.backend.event())
        self.wake()
        return batch

    def wake(self) -> None:
        if self._wakeup is not None:
            self._wakeup.set()
            self._wakeup, self.idle = None, False

    def close(self, reason: RuntimeClosed) -> None:
        """Refuse new calls. `run` returns once those already made are committed."""
        self.closed = self.closed or reason
        self.wake()

    def abandon(self) -> None:
        """Fail the calls that `run` will never get to."""
        for batch in (self._in_flight, self._batch):
            if batch is not None and not batch.done.is_set():
                batch.error = self.closed
                batch.done.set()

    # The loop

    async def run(self) -> None:
        worker, backend = self.worker, self._env.backend
        while True:
            await backend.let_others_run()  # Those whom the last commit woke or started.
            if self._batch is None and (worker is None or not worker.has_work()):
                if self.closed is not None:
                    return
                self._wakeup, self.idle = backend.event(), True
                await self._wakeup.wait()
            await self._cycle(worker)

    async def _cycle(self, worker: Worker | None) -> None:
        waiting = len(self._batch.writes) if self._batch is not None else 0
        first: list[Write] = worker.prepare(waiting) if worker is not None else []
        batch = self._in_flight = self._batch
        self._batch = None
        theirs = batch.writes if batch is not None else []
        for parcel in batch.parcels if batch is not None else ():
            parcel.send.parts = [(len(parcel.payloads), b"\n".join(parcel.payloads))]
        last: list[Write] = []
        if worker is not None:
            last = worker.conclude([write for write in theirs if type(write) is Spawn])
        # A turn that came before a cancel would start its activities after `cancel()` returned.
        swap = worker is not None and worker.residents.turns and Cancel in map(type, theirs)
        everything = [*theirs, *first, *last] if swap else [*first, *theirs, *last]
        if not everything:
            return
        asked = self._env.now()
        try:
            try:
                receipt = self._commit_now(everything, self._env.elapsed())
                receipt = receipt or await self._env.write(partial(self._commit, everything))
            except WriteRejected:
                groups: list[list[Write]] = []
                for index, write in enumerate(everything, 0 if swap else -len(first)):
                    if batch is None or index not in batch.joined:
                        groups.append([])
                    groups[-1].append(write)
                receipt = await self._env.write(partial(commit_in_parts, self._commit, groups))
        except StoreError as error:
            if batch is not None:
                batch.error = error
                batch.done.set()
            if worker is not None:
                worker.commit_failed(error)
            return
        self.commits += 1
        if swap:
            outcomes, count = receipt.outcomes, len(theirs)
            outcomes[: count + len(first)] = outcomes[count : count + len(first)] + outcomes[:count]
        self._env.observe(asked, receipt.now)
        if batch is not None:
            batch.outcomes = receipt.outcomes[len(first) : len(first) + len(theirs)]
            batch.done.set()
        self._in_flight = None
        if worker is not None:
            worker.absorb(receipt, asked)
        self._waiters.notice(receipt.notices)

    def _commit_now(self, everything: list[Write], now: int) -> Receipt | None:
        store, worker = self._local, self.worker
        if store is None or not self._inline.allows(everything, now):
            return None
        if worker is None:
            receipt = store.commit_now(None, everything)
        elif worker.residents.has_large_write:
            return None
        else:
            receipt = worker.lease.commit_now(store, everything)
        if receipt is not None:
            self._inline.took(now, self._env.elapsed())
        return receipt

    def _commit(self, everything: Sequence[Write]) -> Receipt:
        if self.worker is None:
            return self.store.commit(None, everything)
        return self.worker.lease.commit(everything)


_OPEN: WeakSet[GroupCommitter] = WeakSet()


def _close_in_child() -> None:
    """No thread survives a fork, so nothing would commit the child's calls."""
    for committer in _OPEN:
        committer.closed = RuntimeClosed(
            "this client or runtime belongs to the process that opened it. After a fork, open "
            "a new one"
        )


os.register_at_fork(after_in_child=_close_in_child)
