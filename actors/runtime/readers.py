"""The readers who wait for one actor's streams, so that a change wakes only those it concerns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from perdure.journal.rows import LIVE, ActorRow
from perdure.journal.store import Store
from perdure.runtime.backend import Flag


class News(NamedTuple):
    emitted: float  # The actor's newest offset. Infinite if it has ended or gone.
    streams: dict[str, int] | None = None  # The newest offset of each that changed. None for all.


class Question(NamedTuple):
    uid: int
    since: float
    by_stream: bool

    def ask(self, store: Store, row: ActorRow | None) -> News:
        if row is None or row.uid != self.uid or row.status not in LIVE:
            return News(math.inf)
        if row.emitted <= self.since:
            return News(row.emitted, {})
        if self.by_stream and (grown := store.growth(row.uid, int(self.since))):
            newest = max(row.emitted, *(each.last for each in grown))
            if sum(each.offsets for each in grown) == newest - self.since:  # None was removed.
                return News(newest, {each.name: each.last for each in grown})
        return News(row.emitted)


class Readers:
    def __init__(self, uid: int) -> None:
        self._uid = uid
        # By stream, each reader's event, and the actor's newest offset when that reader last read.
        self.waiting: dict[str, dict[Flag, int]] = {}
        self._since = math.inf  # All have been told of the offsets up to this one,
        self._joined = math.inf  # except those who came after the last question.

    @contextmanager
    def joined(self, stream: str, emitted: int, event: Flag) -> Iterator[None]:
        self.waiting.setdefault(stream, {})[event] = emitted
        self._joined = min(self._joined, emitted)
        try:
            yield
        finally:
            del self.waiting[stream][event]
            if not self.waiting[stream]:
                del self.waiting[stream]

    def question(self) -> Question:
        self._since, self._joined = min(self._since, self._joined), math.inf
        return Question(self._uid, self._since, len(self.waiting) > 1)

    def tell(self, news: News) -> None:
        self._since = news.emitted
        streams = (
            dict.fromkeys(self.waiting, news.emitted) if news.streams is None else news.streams
        )
        for stream, newest in streams.items():
            for event, emitted in self.waiting.get(stream, {}).items():
                if emitted < newest:
                    event.set()
