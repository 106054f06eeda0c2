"""One incarnation's journal, of which only the part that is looked at is unpacked.

Events are numbered from 1, as in `history()`. They are counted and searched for in the chunks'
bytes, which is fifty times as fast as unpacking them.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, repeat
from operator import itemgetter
from typing import Final, TypeAlias

import orjson

from perdure.client import reading
from perdure.client.client import Client, host_of
from perdure.describe.values import size_of
from perdure.engine.recording import read_chunks
from perdure.journal import codec, events
from perdure.journal.details import cut_of
from perdure.journal.errors import CorruptJournal, UsageError
from perdure.journal.events import Event, checksum
from perdure.journal.large import join
from perdure.journal.rows import ActorRow, Chunk
from perdure.journal.survey import Chunks, Outline
from perdure.journal.wording import OPENINGS
from perdure.runtime.host import Host

Numbered: TypeAlias = tuple[int, Event]

_PAGE_BYTES: Final = 8 << 20  # Once it has read so much of large values, `filled` reads no more.


async def read_journal(client: Client, id: str, incarnation: int | None = None) -> "Journal":
    host = host_of(client)

    def read() -> Journal:
        row = reading.find(host.store, id)
        number = row.incarnation if incarnation is None else incarnation
        if not 1 <= number <= row.incarnation:
            raise UsageError(f"actor {id!r} has incarnations 1 to {row.incarnation}, not {number}")
        return Journal(host, row, number, host.store.survey(Chunks(row.uid, number)))

    return await host.read(read)


class Journal:
    """A large value is replaced by a note of its size, except in what `filled` gives."""

    def __init__(self, host: Host, row: ActorRow, incarnation: int, outline: Outline) -> None:
        self.incarnation = incarnation
        self._host, self._uid = host, row.uid
        bodies, sizes, turns = outline
        if len(bodies) > 1 and turns[0] + 1 < turns[1]:  # A prune has spared it for its arguments.
            bodies, turns = bodies[1:], turns[1:]
            sizes = {index - 1: each for index, each in sizes.items() if index}
        if bodies and turns[-1] - turns[0] + 1 != len(bodies):
            raise CorruptJournal(f"the journal lacks some of its rows {turns[0]} to {turns[-1]}")
        codec.require_unsealed(min(bodies, default=b""))
        for index, lengths in sizes.items():
            notes = [orjson.dumps(f"<{size_of(length)}>") for length in lengths]
            body = join(bodies[index], notes)[8:]
            bodies[index] = checksum(body) + body
        self._bodies, self._sizes, self._first_turn = bodies, sizes, turns[0] if turns else 0
        self._before = [0, *accumulate(map(bytes.count, bodies, repeat(b"\n")))]
        self._unpacked: dict[int, list[Event]] = {}

    def __len__(self) -> int:
        return self._before[-1]

    def __getitem__(self, number: int) -> Event:
        index = self._index_of(number)
        return self._chunk(index)[number - self._before[index] - 1]

    def between(self, first: int, last: int) -> list[Numbered]:
        first, last = max(first, 1), min(last, len(self))
        if first > last:
            return []
        start, stop = self._index_of(first), self._index_of(last) + 1
        found = [event for index in range(start, stop) for event in self._chunk(index)]
        return [*enumerate(found[first - self._before[start] - 1 :][: last - first + 1], first)]

    def find(
        self, header: str, test: Callable[[Event], bool], first: int = 1, last: int | None = None
    ) -> Iterator[Numbered]:
        """The events that pass `test`. `header` is a pattern that each one's JSON header has."""
        last = len(self) if last is None else last
        if first > last:
            return
        (text, offsets), pattern = self._headers, re.compile(header.encode())
        index, end = self._index_of(first), offsets[self._index_of(last) + 1]
        while found := pattern.search(text, offsets[index], end):
            index = bisect_right(offsets, found.start()) - 1
            for number, event in enumerate(self._chunk(index), self._before[index] + 1):
                if first <= number <= last and test(event):
                    yield number, event
            index += 1

    def of_operations(self, kinds: Iterable[str], ops: set[int]) -> list[Numbered]:
        """The events of these kinds that start or end one of these operations."""
        if not ops:
            return []
        header = rf'",(?:{"|".join(map(str, ops))}),"'
        return [*self.find(header, lambda event: event.op in ops and event.kind in kinds)]

    @cached_property
    def repairs(self) -> list[Numbered]:
        return [*self.find(r'\["re(?:tried|wound)",', lambda event: event.kind in events.CUTS)]

    def abandoned_by(self, number: int) -> int | None:
        """The number of the first repair that abandoned the event."""
        for at, repair in self.repairs:
            cut = cut_of(repair)
            if at - (cut["until"] - cut["keep"]) <= number < at:
                return None if self[number].kind in events.CUTS else at
        return None

    @cached_property
    def opening(self) -> int:
        """The number of the event at which replay begins."""
        text, offsets = self._headers
        start = max(text.rfind(b'["%b",0,"' % kind.encode()) for kind in OPENINGS)
        if start < 0:
            return 1
        index = bisect_right(offsets, start) - 1
        numbered = enumerate(self._chunk(index), self._before[index] + 1)
        return max((number for number, event in numbered if event.kind in OPENINGS), default=1)

    async def filled(self, numbers: Iterable[int]) -> dict[int, Event]:
        """These events, the first of them with their large values."""
        store, room = self._host.store, _PAGE_BYTES
        whole: dict[int, list[Event]] = {}

        def read(number: int) -> Event:
            nonlocal room
            index, event = self._index_of(number), self[number]
            if index in self._sizes and index not in whole and room > 0 and event.payload:
                room -= sum(self._sizes[index])
                turn = self._first_turn + index
                if chunks := store.journal(self._uid, self.incarnation, turn, turn):
                    whole[index] = read_chunks(chunks, turn, turn)
            if index not in whole:
                return event
            return event._replace(payload=whole[index][number - self._before[index] - 1].payload)

        return await self._host.read(lambda: {number: read(number) for number in numbers})

    def _index_of(self, number: int) -> int:
        return bisect_right(self._before, number - 1) - 1

    @cached_property
    def _headers(self) -> tuple[bytes, list[int]]:
        """Each chunk's line of headers, joined, and where each line starts."""
        lines = [*map(itemgetter(0), map(bytes.partition, self._bodies, repeat(b"\n")))]
        return b"".join(lines), [0, *accumulate(map(len, lines))]

    def _chunk(self, index: int) -> list[Event]:
        """Its events, in which a command has the time of its input."""
        if index not in self._unpacked:
            turn = self._first_turn + index
            found = read_chunks([Chunk(turn, self.incarnation, self._bodies[index])], turn, turn)
            now = found[0].at or (self._chunk(index - 1)[-1].at if index else 0)
            for place, event in enumerate(found):
                if event.at:
                    now = event.at
                else:
                    found[place] = events.new_event((*event[:3], now, *event[4:]))
            self._unpacked[index] = found
        return self._unpacked[index]
