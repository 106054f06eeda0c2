"""Open reads and signal waits: which of them a message goes to, and the signal rule."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any, Final, Generic, Protocol, TypeVar

from perdure.mailbox.mailbox import Mailbox

# A shared empty mapping, in place of a dict that most actors never write to. It saves memory.
UNUSED: Final[Any] = MappingProxyType({})
CARRIED_TIMEOUTS: Final = 10_000  # The most timed-out signals that a fresh start remembers.

# Why a signal is a dead letter.
LATE: Final = "it came after its wait had timed out; a wait with late=True would have kept it"
EARLY: Final = "it came before its wait opened, and that wait has fresh=True"


class Reader(Protocol):
    channel: str
    optional: bool  # It can finish without a message.

    @property
    def decode(self) -> Callable[[bytes], Any]:
        """The decoder, which identifies the type that is read."""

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

    __slots__ = ("readers", "mailbox")

    def __init__(self, mailbox: Mailbox, timed_out: Iterable[str]) -> None:
        self.readers: dict[str, dict[R, None]] = {}
        self.mailbox = mailbox
        mailbox.wanted, mailbox.on_mail = self.readers, None
        for channel in timed_out:
            self.readers[channel] = {}
            mailbox.want(channel)

    def open(self, reader: R) -> None:
        channel = reader.channel
        readers = self.readers.get(channel)
        if readers is None:
            self.readers[channel] = {reader: None}
            return self.mailbox.want(channel)
        if type(readers) is dict:  # A plain one is quicker, but slow to lose many from its front.
            readers = self.readers[channel] = OrderedDict(readers)
        readers[reader] = None

    def close(self, reader: R, timed_out: bool = False) -> None:
        readers = self.readers[reader.channel]
        del readers[reader]
        if not readers:
            del self.readers[reader.channel]
            if timed_out:  # Insert the channel again, so that the latest timeouts come last.
                self.readers[reader.channel] = readers

    def timed_out(self) -> list[str]:
        channels = [channel for channel, readers in self.readers.items() if not readers]
        return channels[-CARRIED_TIMEOUTS:]
