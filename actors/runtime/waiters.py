"""Callers who wait for a result, a reply or a change.

This process's commits answer them at once. After another's commit, `hint` has the store read.
"""

import logging
import time
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Self

import anyio

from perdure.journal.errors import RuntimeClosed, StoreError
from perdure.journal.notices import ActorStopped, Answered, Notice
from perdure.journal.rows import Filter
from perdure.journal.store import Store
from perdure.runtime.backend import Flag
from perdure.runtime.environment import Environment

log = logging.getLogger("perdure")

_PAGE: Final = 500
RESULT: Final = ""  # In place of a ticket.
CHANGE: Final = "*"


@dataclass(slots=True, eq=False)
class Waiter:
    _waiters: "Waiters"
    _key: tuple[str, str]
    event: Flag
    # An `ActorStopped`, an `Answered`, or the row last seen. None if there is no such actor.
    found: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._waiters.forget(self._key, self)


class Waiters:
    def __init__(self, store: Store, env: Environment) -> None:
        self.local: Container[str] = ()  # The ids of the actors that this process is running.
        self.idle = False
        self._store = store
        self._env = env
        self._waiting: dict[tuple[str, str], dict[Waiter, None]] = {}  # By id and ticket.
        self._watched = 0  # How many waiters wait for a change.
        self._unchecked: dict[tuple[str, str], None] = {}
        self._hinted = False
        self._wakeup = anyio.Event()
        self._closed: RuntimeClosed | None = None

    def watch(self, id: str, ticket: str) -> Waiter:
        """For `with`, around the write or check that may bring the answer, and the wait."""
        key = (id, ticket)
        waiter = Waiter(self, key, self._env.backend.event())
        self._waiting.setdefault(key, {})[waiter] = None
        self._watched += ticket == CHANGE
        return waiter

    def forget(self, key: tuple[str, str], waiter: Waiter) -> None:
        self._watched -= key[1] == CHANGE
        del self._waiting[key][waiter]
        if not self._waiting[key]:
            del self._waiting[key]

    async def wait(self, waiter: Waiter) -> Any:
        if self._closed is None:
            await self._env.wait(waiter.event)
        if self._closed is not None and not isinstance(waiter.found, ActorStopped | Answered):
            raise RuntimeClosed(str(self._closed)) from self._closed.__cause__
        return waiter.found

    async def look_for(self, id: str, ticket: str) -> Any:
        """Wait for something that may have happened already."""
        with self.watch(id, ticket) as waiter:
            self.check(id, ticket)
            return await self.wait(waiter)

    def check(self, id: str, ticket: str) -> None:
        """Read the store for something that may have happened already."""
        self._unchecked[id, ticket] = None
        self._wake()

    def hint(self) -> None:
        """Read the store for every waiter, because another process may have committed."""
        if self._waiting:
            self._hinted = True
            self._wake()

    def notice(self, notices: list[Notice]) -> None:
        if not self._waiting:
            return
        for notice in notices:
            if type(notice) is ActorStopped:
                self._tell((notice.id, RESULT), notice)
            elif type(notice) is Answered:
                self._tell((notice.id, notice.ticket), notice)
        if self._watched:
            self.hint()

    def close(self, reason: RuntimeClosed) -> None:
        self._closed = reason
        for key in self._waiting:
            self._tell(key, None)

    def _wake(self) -> None:
        self.idle = False
        self._wakeup.set()

    def _tell(self, key: tuple[str, str], found: object) -> None:
        for waiter in self._waiting.get(key, ()):
            _resolve(waiter, found)

    async def run(self) -> None:
        while True:
            self.idle = not self._wakeup.is_set()
            await self._wakeup.wait()
            self._wakeup = anyio.Event()
            keys, self._unchecked = self._unchecked, {}
            if self._hinted:
                self._hinted = False
                # A local actor has not ended, but it may have replied under another worker.
                keys |= {key: None for key in self._waiting if key[1] or key[0] not in self.local}
            started = time.monotonic()
            await self._look(list(keys))
            # With very many waiters, leave most of the time to other work.
            if len(keys) > _PAGE:
                await anyio.sleep(3 * (time.monotonic() - started))

    async def _look(self, keys: list[tuple[str, str]]) -> None:
        for start in range(0, len(keys), _PAGE):
            # Only those who were waiting before the read began may be answered by it.
            page = {key: list(self._waiting.get(key, ())) for key in keys[start : start + _PAGE]}
            try:
                found = await self._env.read(partial(self._read, list(page)))
            except StoreError as error:
                log.debug("could not look for results, and will try again: %s", error)
                continue
            for key, news in found.items():
                for waiter in page[key]:
                    if key[1] != CHANGE or news != waiter.found:
                        _resolve(waiter, news)

    def _read(self, keys: list[tuple[str, str]]) -> dict[tuple[str, str], object]:
        ids = list({id: None for id, _ in keys})
        rows = {row.id: row for row in self._store.actors(Filter(ids=ids, limit=len(ids)))}
        requests = [key for key in keys if key[1] not in (RESULT, CHANGE)]
        found: dict[tuple[str, str], object] = {}
        for id, ticket in keys:
            row = rows.get(id)
            if ticket == CHANGE:
                found[id, ticket] = row
            elif row is None:
                found[id, ticket] = None
            elif ticket == RESULT and row.status != "running":
                found[id, ticket] = ActorStopped(id, row.name, row.status, row.result)
        for answer in self._store.replies(requests) if requests else ():
            found[answer.id, answer.ticket] = answer
        return found


def _resolve(waiter: Waiter, found: object) -> None:
    if not waiter.event.is_set():
        waiter.found = found
        waiter.event.set()
