"""Running a client's brief calls from start to end on one thread, with no event loop.

A lone caller has nobody to share a commit with, and the hops to the loop and on to the store's
threads would take longer than its write or read.
"""

import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from copy import copy
from functools import partial
from typing import cast

from perdure.client.client import Client, host_of
from perdure.journal.errors import RuntimeClosed, StoreError
from perdure.journal.generics import T
from perdure.runtime.backend import Flag
from perdure.runtime.committer import GroupCommitter
from perdure.runtime.environment import Environment
from perdure.runtime.host import Host
from perdure.runtime.waiters import Waiters


class NeedsLoop(Exception):
    """The call has written nothing, and is to be made again on the event loop."""


class Direct:
    """Create it on the event loop of a client that has no worker. It shares that one's store."""

    def __init__(self, client: Client) -> None:
        host = host_of(client)
        own, env = copy(host), _SameThread(host)
        own.env, own.waiters, own.committer = env, env.waiters, env.committer
        self._shared, self._committer, self._client = host, env.committer, Client(own)
        self._env, self._busy = env, threading.Lock()
        env.start_store_thread(lambda: None)

    def post(self, callback: Callable[[], None]) -> None:
        """Call back, in order, on a thread that is kept for callers who cannot use their own."""
        self._env.post_to_store_thread(callback)

    def close(self) -> None:
        """Make no more calls, and give the one under way the host's grace."""
        self._env.stop_store_threads()
        self._busy.acquire(timeout=self._shared.options.grace)

    def call(self, work: Callable[[Client], Awaitable[T]]) -> T:
        """`work` may write, or wait for an actor, but not both."""
        if not self._busy.acquire(blocking=False):
            raise NeedsLoop
        shared, committer = self._shared, self._committer
        committer.thread, committer.closed = threading.get_ident(), shared.committer.closed
        try:
            next(work(self._client).__await__())
        except StopIteration as end:
            return cast(T, end.value)
        except StoreError as error:
            if (closed := shared.committer.closed) is None or error.uncertain:
                raise
            raise RuntimeClosed(str(closed)) from closed.__cause__
        finally:
            self._busy.release()
            if shared.waiters:  # They came meanwhile, and no hint tells them of this commit.
                shared.env.backend.post(shared.waiters.sweep)
        raise AssertionError("a brief call waited for the event loop")


class _SameThread(Environment):
    """A call does for itself whatever it would have waited for."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self._clock = host.env
        self.backend.event = partial(_Flag, lambda: self.committer.commit_once())
        self.waiters = Waiters(host.store, self)
        self.committer: GroupCommitter = GroupCommitter(
            host.store, self, self.waiters, host.plugins.admits
        )

    def now(self) -> int:
        return self._clock.now()

    def observe(self, asked: int, answer: int) -> None:
        self._clock.observe(asked, answer)

    async def wait(self, answer: Flag) -> None:
        await self.waiters.look()
        if not answer.is_set():
            raise NeedsLoop

    async def read(self, function: Callable[[], T]) -> T:
        return function()

    async def write(self, function: Callable[[], T]) -> T:
        return Context().run(function)  # As in a shared commit, hooks see nothing of the caller.


class _Flag:
    """Only a commit's flag is waited for directly, and only once."""

    def __init__(self, instead_of_waiting: Callable[[], Awaitable[None]]) -> None:
        self._instead_of_waiting, self._is_set = instead_of_waiting, False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set

    def wait(self) -> Awaitable[None]:
        return self._instead_of_waiting()
