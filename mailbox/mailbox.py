"""An owner's view of a stored mailbox: where each channel stands, and a page of its front."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from heapq import heappop, heappush, heapreplace
from typing import Final

from perdure.mailbox.envelope import RESULTS, Envelope

_OVERHEAD: Final = 200  # What an envelope costs in memory besides its body.
_CHANNELS_AHEAD: Final = 32
_FIRST_PAGE: Final = 16_384
_ENVELOPES_PER_PAGE: Final = 2000


class Channel:
    """The unread part of one channel. Positions up to `loaded` are here; up to `known`, stored."""

    __slots__ = ("name", "envelopes", "lines", "next", "count", "loaded", "known", "listed", "page")

    def __init__(self, name: str, after: int) -> None:
        self.name = name
        self.envelopes: deque[Envelope] = deque()
        self.lines: list[bytes] = []  # The first envelope's unread payloads, the next one last.
        self.next = after + 1  # The next position, or a lower bound while nothing is loaded.
        self.count = 0  # Messages loaded.
        self.loaded = self.known = after
        self.listed = False  # Whether the channel is in the mailbox's heap of fronts.
        self.page = _FIRST_PAGE  # Bytes worth fetching at once.

    @property
    def paged_out(self) -> bool:
        return self.loaded < self.known

    def peek(self) -> Iterator[tuple[int, int, bytes]]:
        """The time, position and payload of each loaded message."""
        for envelope in self.envelopes:
            if envelope is self.envelopes[0]:
                numbered = enumerate(reversed(self.lines), self.next)
            else:
                numbered = enumerate(envelope.payloads(), envelope.last - envelope.count + 1)
            for position, payload in numbered:
                yield envelope.time, position, payload


class Mailbox:
    __slots__ = (
        "channels", "wanted", "on_mail", "last", "size", "missing", "taken", "_fronts", "_unloaded",
    )  # fmt: skip

    def __init__(self) -> None:
        self.channels: dict[str, Channel] = {}  # Only those with mail.
        self.wanted: Container[str] = ()  # Channels with a reader. RESULTS is always wanted.
        self.on_mail: Callable[[str], None] | None = None  # Called when a channel gains mail.
        self.last = 0
        self.size = 0
        self.missing: dict[Channel, None] = {}  # Nothing can be chosen until these are fetched.
        self.taken: list[tuple[str, int, int]] = []  # Channel, position, rest of its envelope.
        self._fronts: list[tuple[int, str]] = []  # A heap; entries go stale and are fixed on top.
        self._unloaded: list[Channel] = []  # Announced and perhaps never loaded, the oldest last.

    def deliver(self, envelope: Envelope, room: int) -> None:
        """Note a new envelope, and keep it if there is room or it is what a read is waiting for."""
        name = envelope.channel
        channel = self._channel(name)
        awaited = not channel.count and (name == RESULTS or name in self.wanted)
        if channel.loaded == channel.known and (awaited or self._has_room(room)):
            self._load(channel, envelope)
        channel.known = self.last = envelope.last
        self._gained(name)

    def announce(self, last: int, newest: dict[str, int]) -> None:
        """Note mail that is only in the store, given the newest position of each channel."""
        news = [(position, name) for name, position in newest.items() if position > self.last]
        for position, name in sorted(news, reverse=True):
            if name not in self.channels:
                self._unloaded.append(self._channel(name))
            self.channels[name].known = position
            self._gained(name)
        self.last = last

    def read_ahead(self, room: int) -> list[Channel]:
        """Channels to fetch along with the `missing`, so that each does not cost a commit."""
        ahead: list[Channel] = []
        while self._unloaded and len(self.missing) + len(ahead) < _CHANNELS_AHEAD:
            channel = self._unloaded.pop()
            unloaded = channel.paged_out and not channel.count and channel not in self.missing
            if unloaded and self._has_room(room):
                ahead.append(channel)
        return ahead

    def _has_room(self, room: int) -> bool:
        # A channel is in memory anyway, so one short message of each comes free.
        return self.size < room + 2 * _OVERHEAD * len(self.channels)

    def fill(self, channel: Channel, until: int, envelopes: list[Envelope]) -> None:
        """Take in the page that was fetched for a missing channel."""
        for envelope in envelopes:
            self._load(channel, envelope)
        if envelopes:
            mean = sum(len(envelope.body) for envelope in envelopes) // len(envelopes)
            channel.page = mean * _ENVELOPES_PER_PAGE
        else:  # The channel held only results that continue-as-new has dropped.
            channel.loaded = until
        self._gained(channel.name)

    def _gained(self, name: str) -> None:
        self.want(name)
        if self.on_mail is not None:
            self.on_mail(name)

    def want(self, name: str) -> None:
        """Have `earliest` look at this channel again."""
        channel = self.channels.get(name)
        if channel is not None and not channel.listed:
            channel.listed = True
            heappush(self._fronts, (channel.next, name))

    def earliest(self) -> Channel | None:
        """The wanted channel whose next message came first. Valid only if none is `missing`."""
        fronts = self._fronts
        while fronts:
            position, name = fronts[0]
            channel = self.channels[name]
            if name in self.wanted or name == RESULTS:
                if channel.count:
                    if position == channel.next or len(fronts) == 1:
                        return channel
                    heapreplace(fronts, (channel.next, name))
                    continue
                if channel.loaded < channel.known:
                    self.missing[channel] = None
            heappop(fronts)
            channel.listed = False
            self._forget_if_empty(channel)
        return None

    def take(self, channel: Channel) -> bytes:
        """Read the channel's next message."""
        lines = channel.lines
        payload = lines.pop()
        self.taken.append((channel.name, channel.next, len(lines)))
        channel.count -= 1
        channel.next += 1
        if not lines:
            self.size -= len(channel.envelopes.popleft().body) + _OVERHEAD
            if channel.envelopes:
                self._open_first(channel)
            elif not channel.listed:
                self._forget_if_empty(channel)
        return payload

    def remove(self, name: str, position: int) -> bool:
        """Drop a message that has an envelope to itself. Returns False if it has been read."""
        channel = self.unread(name)
        if channel is None or position < channel.next:
            return False
        for index, envelope in enumerate(channel.envelopes):
            if envelope.last == position:
                del channel.envelopes[index]
                channel.count -= 1
                self.size -= len(envelope.body) + _OVERHEAD
                if not channel.count:
                    channel.lines, channel.next = [], position + 1
                elif not index:
                    self._open_first(channel)
                self._gained(name)
                break
        return True

    def unread(self, name: str) -> Channel | None:
        """The channel, if it has mail."""
        channel = self.channels.get(name)
        return channel if channel is not None and (channel.count or channel.paged_out) else None

    def _channel(self, name: str) -> Channel:
        channel = self.channels.get(name)
        if channel is None:
            channel = self.channels[name] = Channel(name, self.last)
        return channel

    def _load(self, channel: Channel, envelope: Envelope) -> None:
        channel.envelopes.append(envelope)
        if not channel.count:
            self._open_first(channel)
        channel.count += envelope.count
        channel.loaded = envelope.last
        self.size += len(envelope.body) + _OVERHEAD

    def _open_first(self, channel: Channel) -> None:
        envelope = channel.envelopes[0]
        channel.lines = envelope.payloads()
        channel.lines.reverse()
        channel.next = envelope.last - envelope.count + 1

    def _forget_if_empty(self, channel: Channel) -> None:
        if not (channel.count or channel.listed or channel.loaded < channel.known):
            del self.channels[channel.name]
