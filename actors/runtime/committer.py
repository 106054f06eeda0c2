"""Group commit: step the actors, commit whatever is waiting, hand out the results, and repeat."""

import builtins
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from perdure.definitions.places import INSIDE_ACTOR, refuse_client_in_actor
from perdure.journal.errors import RuntimeClosed, StoreError, UsageError, WriteRejected
from perdure.journal.generics import R
from perdure.journal.notices import Receipt
from perdure.journal.outcomes import accepted
from perdure.journal.store import LocalStore, Store, Unfinished
from perdure.journal.writes import FULL, OK, ClientWrite, Write
from perdure.runtime.backend import Flag
from perdure.runtime.commit import COMMIT_BYTES, COMMITTED, Commit, Creator
from perdure.runtime.environment import Environment
from perdure.runtime.inline import InlineCommitPolicy
from perdure.runtime.plan import Plan
from perdure.runtime.rejection import commit_in_parts
from perdure.runtime.waiters import Waiters
from perdure.runtime.worker import Worker

_Rest = Callable[[], Receipt]  # Finishes a commit that began on the event loop.


class GroupCommitter:
    def __init__(
        self, store: Store, env: Environment, waiters: Waiters, has_admission_hook: bool
    ) -> None:
        """With an admission hook, sends share no envelopes and nothing commits on the loop."""
        self.store = store
        self.worker: Worker | None = None
        self.commits = 0
        self.closed: RuntimeClosed | None = None
        self.idle = False
        self.thread = threading.get_ident()  # The only one that may call.
        self._env = env
        self._waiters = waiters
        self._local = store if isinstance(store, LocalStore) and not has_admission_hook else None
        self._inline = InlineCommitPolicy()
        self._shares_envelopes = not has_admission_hook
        self._next = self._latest = Commit(env.backend.event())
        self._full: deque[Commit] = deque()  # They go before `_next`.
        self._wakeup: Flag | None = None
        self._unawaited = env.backend.event()  # For commits that hold no caller's write.
        _COMMITTERS.add(self)

    # For callers

    def require_usable(self) -> None:
        if INSIDE_ACTOR.get():
            refuse_client_in_actor()
        if self.closed is not None:
            raise RuntimeClosed(str(self.closed)) from self.closed.__cause__
        if threading.get_ident() != self.thread:
            raise UsageError(
                "this client belongs to the event loop that opened it. "
                "From another thread, use perdure.connect_sync"
            )

    def submit(self, *writes: ClientWrite[Any]) -> Commit:
        """Add writes to the next commit, all or none, without waiting for it."""
        self.require_usable()
        if writes:
            if self._next.size > COMMIT_BYTES:
                self._close_next()
            self._next.add(writes)
            self.wake()
        return self._next

    def _close_next(self) -> None:
        self._full.append(self._next)
        self._next = Commit(self._env.backend.event())

    async def write(self, write: ClientWrite[R]) -> R:
        commit = self.submit(write)
        await commit.done.wait()
        return commit.result(write)

    async def write_all(self, writes: Sequence[ClientWrite[R]]) -> list[R]:
        commit = self.submit(*writes)
        if writes:
            await commit.done.wait()
        return [commit.result(write) for write in writes]

    async def send(
        self,
        id: str,
        channel: str,
        payloads: list[bytes],
        key: str | None,
        ticket: str,
        creator: Creator,
    ) -> bool:
        """Returns False for a repeated key. With no key or ticket, it may share an envelope."""
        share = self._shares_envelopes and key is None and not ticket
        while True:
            self.require_usable()
            if self._next.size > COMMIT_BYTES:
                self._close_next()
            commit = self._next
            pending = commit.add_send(id, channel, payloads, key, ticket, creator, share)
            if self._wakeup is not None:
                self.wake()
            await commit.done.wait()
            if commit.state is not COMMITTED:  # It may have failed before `pending.send` was made.
                commit.raise_error()
            outcome = commit.results[builtins.id(pending.send)]
            if outcome is OK:
                return True
            if pending.callers == 1 or not (outcome is FULL or isinstance(outcome, WriteRejected)):
                return accepted(id, commit.result(pending.send))
            share = False  # The shared send was refused, so try this caller's messages alone.

    def wake(self) -> None:
        if self._wakeup is not None:
            self._wakeup.set()
            self._wakeup, self.idle = None, False

    def close(self, reason: RuntimeClosed) -> None:
        """Refuse new calls. `run` returns once those already made are committed."""
        self.closed = self.closed or reason
        self.wake()

    def abandon(self, reason: RuntimeClosed) -> None:
        """Refuse new calls, and fail those that `run` will never get to."""
        self.close(reason)
        for commit in (self._latest, *self._full, self._next):
            commit.fail(self.closed or reason)

    # The loop

    async def run(self) -> None:
        worker, backend = self.worker, self._env.backend
        while True:
            await backend.let_others_run()  # The callers and activities that the last commit woke.
            if not self._next.requests and (worker is None or not worker.has_work()):
                if self.closed is not None:
                    return
                self._wakeup, self.idle = backend.event(), True
                await self._wakeup.wait()
            await self.commit_once()

    async def commit_once(self) -> None:
        worker, commit = self.worker, self._full[0] if self._full else self._next
        plan = Plan() if worker is None else worker.plan(len(commit.requests))
        if not (commit.requests or plan.writes or plan.poll):
            return
        if self._full:
            self._latest = self._full.popleft()
        elif commit.requests:
            self._latest, self._next = commit, Commit(self._env.backend.event())
        else:
            commit = Commit(self._unawaited)
        commit.freeze(plan)
        asked = self._env.now()
        try:
            receipt = self._store_inline(commit, plan)
            if not isinstance(receipt, Receipt):
                receipt = await self._env.write(partial(self._store, commit, plan, receipt))
        except StoreError as error:
            commit.fail(error)
            if worker is not None:
                worker.handle_failure(plan, error)
            return
        self.commits += 1
        self._env.observe(asked, receipt.now)
        commit.succeed(receipt)
        self._latest = self._next  # Let go of the finished commit and its payloads.
        if worker is not None:
            worker.handle_receipt(plan, commit, receipt, asked)
        self._waiters.notice(receipt.notices, receipt.changed)

    def _store_inline(self, commit: Commit, plan: Plan) -> Receipt | _Rest | None:
        """Commit on the event loop if that will be quick. Otherwise return the rest, or None."""
        store, began = self._local, self._env.elapsed()
        if store is None or plan.has_large_write or not self._inline.allows(commit.writes, began):
            return None
        if self.closed is not None:  # The rest could queue behind the closing, which waits for it.
            return None
        try:
            if self.worker is None:
                receipt = store.commit_now(None, commit.writes)
            else:
                receipt = self.worker.lease.commit_now(store, plan.earlier_beats, commit.writes)
        except WriteRejected:
            return None
        except Unfinished as unfinished:
            self._inline.took(began, self._env.elapsed(), finished=False)
            return unfinished.finish
        if receipt is not None:
            self._inline.took(began, self._env.elapsed())
        return receipt

    def _store(self, commit: Commit, plan: Plan, rest: _Rest | None) -> Receipt:
        """Commit on the store's thread."""

        def store(writes: Sequence[Write[Any]]) -> Receipt:
            if self.worker is None:
                return self.store.commit(None, writes)
            return self.worker.lease.commit(plan.earlier_beats, writes)

        with suppress(WriteRejected):
            return store(commit.writes) if rest is None else rest()
        return commit_in_parts(store, commit.groups())


_COMMITTERS: WeakSet[GroupCommitter] = WeakSet()


def _close_in_child() -> None:
    """Refuse calls in a forked child, which has no store thread to commit them."""
    for committer in _COMMITTERS:
        committer.closed = RuntimeClosed(
            "this client or runtime belongs to the process that opened it. After a fork, open "
            "a new one"
        )


os.register_at_fork(after_in_child=_close_in_child)
