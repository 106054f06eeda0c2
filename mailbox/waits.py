"""Open reads and signal waits: which of them a message goes to, and the signal rule."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from typing import Final, Generic, Protocol, TypeVar

from perdure.mailbox.mailbox import Mailbox

CARRIED_TIMEOUTS: Final = 10_000  # So that an actor that lives for ever carries a bounded load.
_FETCHES_AT_ONCE: Final = 1000


class Reader(Protocol):
    channel: str
    optional: bool  # It can finish without a message.

    def fits(self, payload: bytes) -> bool: ...


R = TypeVar("R", bound=Reader)


def first_fit(readers: Iterable[R], payload: bytes) -> R | None:
    """A message goes to the oldest open read whose type it fits."""
    for reader in readers:
        if reader.fits(payload):
            return reader
    return None


class Waits(Generic[R]):
    """The readers of each channel, oldest first.

    A signal channel that is here with no reader has timed out. It stays wanted, so that signals
    sent to it are taken in their turn, found stale, and buried.
    """

    __slots__ = ("readers", "groups", "_mailbox")

    def __init__(self, mailbox: Mailbox, timed_out: Iterable[str]) -> None:
        self.readers: dict[str, OrderedDict[R, None]] = {}
        self.groups: dict[Group[R], None] = {}
        self._mailbox = mailbox
        mailbox.wanted = self.readers
        for channel in timed_out:
            self.readers[channel] = OrderedDict()
            mailbox.want(channel)

    def open(self, reader: R) -> None:
        channel = reader.channel
        readers = self.readers.get(channel)
        if readers is None:
            readers = self.readers[channel] = OrderedDict()
            self._mailbox.want(channel)
        readers[reader] = None

    def close(self, reader: R, timed_out: bool = False) -> None:
        readers = self.readers[reader.channel]
        del readers[reader]
        if not readers and not timed_out:
            del self.readers[reader.channel]

    def timed_out(self) -> list[str]:
        channels = [channel for channel, readers in self.readers.items() if not readers]
        return channels[-CARRIED_TIMEOUTS:]


class Group(Generic[R]):
    """Reads that take their messages together, and none until all of them can."""

    __slots__ = ("readers", "not_before", "number", "_unchecked")

    def __init__(self, number: int) -> None:
        self.readers: OrderedDict[str, OrderedDict[R, None]] = OrderedDict()
        self.not_before = 0  # When an optional read opened; it must see what came before that.
        self.number = number
        self._unchecked: list[str] = []

    def add(self, reader: R, now: int) -> None:
        if reader.channel not in self.readers:
            self._unchecked.append(reader.channel)
        self.readers.setdefault(reader.channel, OrderedDict())[reader] = None
        if reader.optional:
            self.not_before = now

    def remove(self, reader: R) -> None:
        del self.readers[reader.channel][reader]
        if not self.readers[reader.channel]:
            del self.readers[reader.channel]

    def completed_at(self, mailbox: Mailbox) -> tuple[int, int] | None:
        """The time and position of the last message that it needs, if all are there."""
        # Counting first keeps a wide group from being matched anew for every arrival.
        unchecked = self._unchecked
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
