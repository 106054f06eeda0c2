"""Callers who wait for a result, a reply or a change. Each is woken by a change to its own actor.

This process's commits answer them at once. After another's commit, `hint` has the store read for
the actors that it changed. A slow sweep through all the waiters makes up for lost hints.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container, Hashable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Final, Self, TypeAlias, TypeVar, cast

import anyio

from perdure.journal.errors import RuntimeClosed, StoreError
from perdure.journal.generics import T
from perdure.journal.hints import Changes, topic
from perdure.journal.notices import ActorStopped, Answered, Notice
from perdure.journal.rows import ActorRow, Filter
from perdure.journal.store import Store
from perdure.runtime.backend import Flag
from perdure.runtime.environment import Environment
from perdure.runtime.readers import News, Question, Readers

log = logging.getLogger("perdure")

Key: TypeAlias = tuple[str, str]  # An actor's id and a ticket.
W = TypeVar("W", bound="Waiter")

RESULT: Final = ""  # In place of a ticket.
_CHANGE: Final = "*"
_ITEMS: Final = "*+"  # Followed by a uid.
_UNSEEN: Final = object()
_PAGE: Final = 500
_NEWEST: Final = 50  # So many waiters, the likeliest to be answered, do not wait for a long sweep.
_SWEEP_STEPS: Final = 60  # The most calls of `sweep` that it takes to reach every waiter.
_LONGEST_REST: Final = 0.1  # Seconds between the pages of a sweep.


@dataclass(slots=True, eq=False)
class Waiter:
    waiters: "Waiters"
    key: Key
    event: Flag
    # An `ActorStopped`, an `Answered`, or the row last seen. None if there is no such actor.
    found: Any = None
    topic: int = 0  # Of the actor.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.waiters.forget(self)


class Follower(Waiter):
    __slots__ = ()

    async def changed(self, seen: ActorRow | None = None) -> None:
        """Wait until the actor may have changed since the last call, or since `follow`.

        A caller that has just read the actor's row passes it, and is spared a needless waking.
        """
        if seen is not None:
            self.found = seen
        await self.waiters.wait(self)
        self.event = self.waiters.new_event()


@dataclass(slots=True, eq=False)
class _Sharer:
    event: Flag  # Set when it has the result, or it is its turn to get that.
    results: tuple[Any, ...] = ()


class Waiters:
    def __init__(self, store: Store, env: Environment) -> None:
        self.local: Container[str] = ()  # The ids of the actors that this process is running.
        self.idle = False
        self.new_event = env.backend.event
        self._store = store
        self._env = env
        self._waiting: dict[Key, dict[Waiter, None]] = {}  # The oldest key first.
        self._by_topic: dict[int, dict[Key, None]] = {}
        self._followed: dict[int, dict[Key, None]] = {}  # Likewise, for followers and readers.
        self._readers: dict[Key, Readers] = {}
        self._sweep_order: OrderedDict[Key, None] = OrderedDict()
        self._shared: dict[Hashable, OrderedDict[_Sharer, None]] = {}
        self._unswept = 0  # How many keys the sweep has yet to read.
        self._unchecked: dict[Key, None] = {}
        self._failed: dict[Key, None] = {}  # Their read failed, and is tried again at `sweep`.
        self._wakeup = anyio.Event()
        self._closed: RuntimeClosed | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    # For callers

    def watch(self, id: str, ticket: str) -> Waiter:
        """For `with`, around the write or check that may bring the answer, and the wait."""
        return self._add(Waiter(self, (id, ticket), self.new_event()))

    def follow(self, id: str) -> Follower:
        """For `with`, around a loop that reads about the actor and then awaits `changed()`."""
        return self._add(Follower(self, (id, _CHANGE), self.new_event(), _UNSEEN))

    def _add(self, waiter: W) -> W:
        key = waiter.key
        waiter.topic = topic(key[0])
        self._waiting.setdefault(key, {})[waiter] = None
        self._sweep_order[key] = None
        index = self._followed if key[1][:1] == _CHANGE else self._by_topic
        index.setdefault(waiter.topic, {})[key] = None
        return waiter

    def forget(self, waiter: Waiter) -> None:
        key = waiter.key
        others = self._waiting[key]
        del others[waiter]
        if not others:
            self._readers.pop(key, None)
            self._failed.pop(key, None)
            index = self._followed if key[1][:1] == _CHANGE else self._by_topic
            keys = index[waiter.topic]
            del self._waiting[key], self._sweep_order[key], keys[key]
            if not keys:
                del index[waiter.topic]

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

    async def stream_changed(self, seen: ActorRow, stream: str) -> None:
        """Wait until the stream may have changed, or the actor has ended, since `seen` was read."""
        key = seen.id, f"{_ITEMS}{seen.uid}"
        with self._add(Waiter(self, key, self.new_event())) as waiter:
            readers = self._readers.setdefault(key, Readers(seen.uid))
            with readers.joined(stream, seen.emitted, waiter.event):
                self.check(*key)
                await self.wait(waiter)

    async def shared(self, key: Hashable, wait: Callable[[], Awaitable[T]]) -> T:
        """The result of `wait`, which the first caller with this key runs for all.

        If that caller is cancelled or gets an error, the next takes over.
        """
        queue, sharer = self._shared.setdefault(key, OrderedDict()), _Sharer(self.new_event())
        queue[sharer] = None
        try:
            if len(queue) > 1:
                await self._env.wait(sharer.event)
            if not sharer.results:
                results = (await wait(),)
                for each in self._shared.pop(key):
                    each.results = results
                    each.event.set()
            return cast(T, sharer.results[0])
        finally:
            if not sharer.results:
                del queue[sharer]
                if queue:
                    next(iter(queue)).event.set()
                else:
                    del self._shared[key]

    def check(self, id: str, ticket: str) -> None:
        """Read the store for something that may have happened already."""
        self._unchecked[id, ticket] = None
        self._wake()

    # For the host

    def notice(self, notices: list[Notice], changed: Changes = True) -> None:
        """This process has committed."""
        if self._by_topic:
            for notice in notices:
                if type(notice) is ActorStopped:
                    if notice.status == "stalled":  # Another process may have resumed it since.
                        self.check(notice.id, RESULT)
                    else:
                        self._tell((notice.id, RESULT), notice)
                elif type(notice) is Answered:
                    self._tell((notice.id, notice.ticket), notice)
        if self._followed:
            if isinstance(changed, bool):
                self.hint(changed)
            else:
                self._wake_followers(changed)

    def hint(self, changes: Changes = True) -> None:
        """Another process may have committed."""
        if not isinstance(changes, bool):
            self._wake_followers(changes)
            for key in _keys_of(changes, self._by_topic):
                self.check(*key)
        elif changes and self._waiting:
            if len(self._waiting) > _PAGE:
                self._unchecked |= dict.fromkeys(islice(reversed(self._waiting), _NEWEST))
            self._unswept = len(self._waiting)
            self._wake()

    def sweep(self) -> None:
        """Read the store for the next few waiters in turn, in case a hint was lost."""
        self._unchecked |= self._failed
        self._failed = {}
        if self._waiting:
            self._unswept = max(self._unswept, _PAGE, 1 + len(self._waiting) // _SWEEP_STEPS)
            self._wake()

    def close(self, reason: RuntimeClosed) -> None:
        self._closed = reason
        for key in list(self._waiting):
            self._tell(key, None)

    def _wake(self) -> None:
        self.idle = False
        self._wakeup.set()

    def _wake_followers(self, topics: Set[int]) -> None:
        for key in _keys_of(topics, self._followed):
            if key in self._readers and len(self._readers[key].waiting) > 1:
                self.check(*key)  # One read tells which of the streams have changed.
            else:
                self._tell(key, _UNSEEN)

    def _tell(self, key: Key, found: object) -> None:
        for waiter in self._waiting.get(key, ()):
            _resolve(waiter, found)

    # Reading the store

    async def run(self) -> None:
        rest_until = 0.0
        while True:
            self.idle = not (self._wakeup.is_set() or self._unswept)
            with anyio.move_on_after(rest_until - time.monotonic() if self._unswept else None):
                await self._wakeup.wait()
            self._wakeup = anyio.Event()
            await self.look()
            if self._unswept and (started := time.monotonic()) >= rest_until:
                await self._look(self._next_to_sweep())
                if len(self._waiting) > _PAGE:  # Leave nine tenths of the time to other work.
                    ended = time.monotonic()
                    rest_until = ended + min(9 * (ended - started), _LONGEST_REST)

    async def look(self) -> None:
        """Read the store for those that are to be checked."""
        keys, self._unchecked = self._unchecked, {}
        await self._look([key for key in keys if key in self._waiting])

    def _next_to_sweep(self) -> list[Key]:
        keys = list(islice(self._sweep_order, min(self._unswept, _PAGE)))
        self._unswept = min(self._unswept, len(self._sweep_order)) - len(keys)
        for key in keys:
            self._sweep_order.move_to_end(key)
        # A local actor has not ended, but it may have replied under another worker.
        return [key for key in keys if key[1] or key[0] not in self.local]

    async def _look(self, keys: list[Key]) -> None:
        for start in range(0, len(keys), _PAGE):
            some = keys[start : start + _PAGE]
            readers = {key: self._readers[key] for key in some if key in self._readers}
            questions = {key: each.question() for key, each in readers.items()}
            # Only those who were waiting before the read began may be answered by it.
            page = {key: [*self._waiting[key]] for key in some if self._is_plain(key)}
            try:
                found = await self._env.read(partial(self._read, list(page), questions))
            except StoreError as error:
                log.debug("could not look for results, and will try again: %s", error)
                self._failed |= dict.fromkeys(some)
                continue
            for key, news in found.items():
                if isinstance(news, News):
                    readers[key].tell(news)
                for waiter in page.get(key, ()):
                    if key[1] != _CHANGE or news != waiter.found:
                        _resolve(waiter, news)

    def _is_plain(self, key: Key) -> bool:
        return key in self._waiting and key not in self._readers

    def _read(self, keys: list[Key], questions: dict[Key, Question]) -> dict[Key, object]:
        ids = list({id: None for id, _ in (*keys, *questions)})
        rows = {row.id: row for row in self._store.actors(Filter(ids=ids, limit=len(ids)))}
        requests = [key for key in keys if key[1] not in (RESULT, _CHANGE)]
        found: dict[Key, object] = {
            key: each.ask(self._store, rows.get(key[0])) for key, each in questions.items()
        }
        for id, ticket in keys:
            row = rows.get(id)
            if ticket == _CHANGE:
                found[id, ticket] = row
            elif row is None:
                found[id, ticket] = None
            elif ticket == RESULT and row.status != "running":
                found[id, ticket] = ActorStopped(id, row.name, row.status, row.result)
        for answer in self._store.replies(requests) if requests else ():
            found[answer.id, answer.ticket] = answer
        return found


def _keys_of(topics: Set[int], index: dict[int, dict[Key, None]]) -> Iterator[Key]:
    for each in sorted(index.keys() & topics) if index else ():
        yield from list(index[each])


def _resolve(waiter: Waiter, found: object) -> None:
    if not waiter.event.is_set():
        waiter.found = found
        waiter.event.set()
