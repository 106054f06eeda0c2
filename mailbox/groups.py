"""The bare reads of a gather, which take their messages together."""

from collections import Counter, OrderedDict
from heapq import heappop, heappush
from itertools import islice
from typing import Final, Generic

from perdure.mailbox.mailbox import Mailbox
from perdure.mailbox.waits import R, first_fit

_FETCHES_AT_ONCE: Final = 1000


class Group(Generic[R]):
    """Reads that take their messages together, and none until all of them can."""

    __slots__ = ("readers", "not_before", "number", "unchecked")

    def __init__(self, number: int) -> None:
        self.readers: OrderedDict[str, OrderedDict[R, None]] = OrderedDict()
        self.not_before = 0  # When an optional read opened. Mail from before then must be seen.
        self.number = number
        self.unchecked: list[str] = []  # Channels that may lack mail. The last one does.

    def add(self, reader: R, now: int) -> None:
        if reader.channel not in self.readers:
            self.unchecked.append(reader.channel)
        self.readers.setdefault(reader.channel, OrderedDict())[reader] = None
        if reader.optional:
            self.not_before = now

    def remove(self, reader: R) -> None:
        del self.readers[reader.channel][reader]
        if not self.readers[reader.channel]:
            del self.readers[reader.channel]

    def completed_at(self, mailbox: Mailbox) -> tuple[int, int] | None:
        """The time and position of the last message that the group needs, if all are there."""
        # Counting first keeps a wide group from being matched anew for every arrival.
        unchecked = self.unchecked
        while unchecked and not self._lacks(mailbox, unchecked[-1]):
            unchecked.pop()
        if unchecked:
            if self._fetch(mailbox, unchecked[-1]):
                for name in islice(reversed(unchecked), 1, _FETCHES_AT_ONCE):
                    if self._lacks(mailbox, name):
                        self._fetch(mailbox, name)
            return None
        latest = (self.not_before, 0)
        for name in self.readers:
            if (completed := self._match(mailbox, name)) is None:
                unchecked.append(name)
                self._fetch(mailbox, name)
            else:
                latest = max(latest, completed)
        return None if unchecked else latest

    def _lacks(self, mailbox: Mailbox, name: str) -> bool:
        readers, channel = self.readers.get(name), mailbox.unread(name)
        if readers is None or next(iter(readers)).optional:
            return False
        return channel is None or channel.count < len(readers)

    def _fetch(self, mailbox: Mailbox, name: str) -> bool:
        channel = mailbox.unread(name)
        if channel is None or not channel.paged_out:
            return False
        mailbox.missing[channel] = None
        return True

    def _match(self, mailbox: Mailbox, name: str) -> tuple[int, int] | None:
        waiting, channel = self.readers[name].copy(), mailbox.unread(name)
        for time, position, payload in channel.peek() if channel else ():
            if (reader := first_fit(waiting, payload)) is not None:
                del waiting[reader]
                if not waiting:
                    return time, position
        surely_empty = channel is None or not channel.paged_out
        return (0, 0) if next(iter(waiting)).optional and surely_empty else None


class Groups(Generic[R]):
    """The open groups. Each is looked at only when a channel that it lacks has gained mail."""

    __slots__ = ("open", "types", "_mailbox", "_changed", "_lacking", "_complete")

    def __init__(self, mailbox: Mailbox) -> None:
        self.open: dict[int, Group[R]] = {}
        self.types: dict[str, Counter[object]] = {}  # Of the readers on each channel.
        self._mailbox = mailbox
        self._changed: set[int] = set()
        self._lacking: dict[str, set[int]] = {}
        self._complete: list[tuple[int, int, int]] = []  # A heap, whose top is checked again.
        mailbox.on_mail = self._note_mail

    def add(self, group: Group[R], reader: R, now: int) -> None:
        group.add(reader, now)
        self.open[group.number] = group
        self._changed.add(group.number)
        self.types.setdefault(reader.channel, Counter())[reader.decode] += 1

    def remove(self, group: Group[R], reader: R) -> None:
        group.remove(reader)
        self.types[reader.channel] -= Counter([reader.decode])
        if not self.types[reader.channel]:
            del self.types[reader.channel]
            self._lacking.pop(reader.channel, None)
        elif lacking := self._lacking.get(reader.channel):
            lacking.discard(group.number)
        if group.readers:
            self._changed.add(group.number)
        else:
            del self.open[group.number]

    def earliest(self) -> tuple[int, int, int, Group[R]] | None:
        """The time, position and number of the group that could have finished first."""
        changed, self._changed = self._changed, set()
        for number in sorted(changed):
            if (entry := self._examine(number)) is not None:
                heappush(self._complete, entry)
        while self._complete:
            entry = self._complete[0]
            if (current := self._examine(entry[2])) == entry:
                return *entry, self.open[entry[2]]
            heappop(self._complete)  # It has closed, or others have taken its messages.
            if current is not None:
                heappush(self._complete, current)
        return None

    def _examine(self, number: int) -> tuple[int, int, int] | None:
        if (group := self.open.get(number)) is None:
            return None
        if (completed := group.completed_at(self._mailbox)) is not None:
            return *completed, number
        self._lacking.setdefault(group.unchecked[-1], set()).add(number)
        return None

    def _note_mail(self, channel: str) -> None:
        self._changed.update(self._lacking.pop(channel, ()))
