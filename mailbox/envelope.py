"""What a mailbox holds.

Everything sent to an actor takes the next positions of one sequence, and belongs to a channel.
Each channel is read first in, first out, so what is unread is a suffix of it, less any asks that
were withdrawn.
"""

from dataclasses import dataclass
from typing import Final

from perdure.mailbox.lines import pieces

QUEUE: Final = "q:"  # Followed by the queue's name.
SIGNAL: Final = "s:"  # Followed by the signal's name.
RESULTS: Final = "results"  # Outcomes of the actor's own operations.
CANCEL: Final = "cancel"
WITHDRAWALS: Final = "withdrawals"  # Asks that the actor's owner is to take out of its mailbox.
ENDING: Final = "ending"  # No mail comes on it. A request on it is answered by the actor's end.

ROW_BYTES: Final = 65_536
ROW_PAYLOADS: Final = 1000


def counts_as_unread(channel: str) -> bool:
    """Whether the channel holds what people send, rather than the runtime's own traffic."""
    return channel.startswith((QUEUE, SIGNAL))


def in_rows(payloads: list[bytes]) -> list[tuple[int, bytes]]:
    """The payloads as bodies of a bounded size, a payload to a line, each with its count."""
    if len(payloads) == 1:
        return [(1, payloads[0])]
    if 0 < len(payloads) <= ROW_PAYLOADS and sum(map(len, payloads)) <= ROW_BYTES:
        return [(len(payloads), b"\n".join(payloads))]
    rows, first, size = [], 0, 0
    for end, payload in enumerate(payloads, 1):
        size += len(payload)
        if size > ROW_BYTES or end - first == ROW_PAYLOADS or end == len(payloads):
            rows.append((end - first, b"\n".join(payloads[first:end])))
            first, size = end, 0
    return rows


@dataclass(slots=True)
class Envelope:
    """`count` messages of one channel, accepted together, whose positions end at `last`.

    `body` has one payload to a line. Reading lowers `count` and leaves `body` alone, so the
    unread messages are always its last `count` lines.
    """

    channel: str
    last: int
    count: int
    time: int  # Microseconds since the epoch on the store's clock; never falls as `last` rises.
    body: bytes
    ticket: str = ""  # On a message, who waits for a reply. On a result, whose it is.
    outcome: str = ""  # On a result, how the operation ended.

    @property
    def name(self) -> str:
        """The queue's or signal's name."""
        return self.channel[len(QUEUE) :]

    @property
    def is_signal(self) -> bool:
        return self.channel.startswith(SIGNAL)

    def payloads(self) -> list[bytes]:
        if self.count == 1:  # The usual case. Searching is many times quicker than splitting.
            return [self.body.rpartition(b"\n")[2]]
        return pieces(self.body, b"\n")[-self.count :]
