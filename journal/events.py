"""What a journal records, and how a turn's events become one chunk of bytes.

An input is something that happened to the actor. A command is something that its code then did.
Replay applies the inputs, and expects the same commands.
"""

import zlib
from binascii import hexlify
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, Final, NamedTuple

import orjson

from perdure.journal import codec
from perdure.journal.details import Detail, target_of
from perdure.journal.errors import CorruptJournal
from perdure.journal.signature import plain_arguments
from perdure.journal.time import to_datetime
from perdure.mailbox.lines import pieces

FORMAT: Final = 1
# The rules rise whenever the same events would make the same code act differently. A run starts
# under the newest, and keeps them. Routes name the oldest that a worker still follows.
RULES: Final = 1
NEWEST_RULES: Final = 2

# An incarnation opens with these two.
CREATED: Final = "created"  # payload: arguments; detail: Opening
STARTED: Final = "started"  # name: the actor; detail: Start

# Inputs.
MESSAGE: Final = "message"  # name: the queue; detail: the asker's ticket, if any
MESSAGES: Final = "messages"  # Several, bundled. position: the last; detail: Batch
EMPTY: Final = "empty"  # `try_receive` found nothing.
SIGNAL: Final = "signal"
FIRED: Final = "fired"
RESULT: Final = "result"  # name: the outcome
READY: Final = "ready"  # A task that had finished, or `outdated`, was the earliest of its race.
CANCEL_REQUESTED: Final = "cancel_requested"  # payload: the reason
DEAD_LETTER: Final = "dead_letter"  # name: the channel; detail: Burial
RESUMED: Final = "resumed"  # The code goes on from PAUSED.

# Commands.
TIMER: Final = "timer"  # detail: the deadline
ACTIVITY: Final = "activity"  # detail: CallOptions; payload: arguments
CALL: Final = "call"  # name: the actor; detail: Target; payload: arguments
SPAWN: Final = "spawn"  # As CALL.
SEND: Final = "send"  # name: the channel; detail: Target
ASK: Final = "ask"  # As SEND.
CANCEL: Final = "cancel"  # Of another actor. detail: Target; payload: the reason
AWAIT: Final = "await"  # The result of another actor. detail: Target
PAUSED: Final = "paused"  # One input has started so much that the rest waits for the next turn.
RELEASED: Final = "released"  # A send or spawn that a method held goes out. As SEND or SPAWN.
SAVED: Final = "saved"  # A method commits so far. payload: as CHECKPOINT, if it has changed
REPLY: Final = "reply"  # name: the outcome; position: the request's; detail: the ticket
REJECTED: Final = "rejected"  # The code made a request a dead letter. As DEAD_LETTER.
# The timer, activity, child or ask of `op` was cancelled. An activity may be UNAWAITED.
DROPPED: Final = "dropped"
WON: Final = "won"  # op: the race; detail: the branch's index
KV_SET: Final = "kv_set"  # name: the key
KV_DELETE: Final = "kv_delete"
STATUS: Final = "status"
EMIT: Final = "emit"  # name: the stream
CLOSE_STREAM: Final = "close_stream"
LABEL: Final = "label"  # detail: the labels, with None for those removed
PATCHED: Final = "patched"
SUGGESTED: Final = "suggested"  # `should_continue` turned true.
REFUSED: Final = "refused"  # A limit was passed. name: the error's class; detail: its message
# As CREATED, and STARTED follows. Replay begins at the last one. It is stored without a payload
# if the arguments are unchanged.
CHECKPOINT: Final = "checkpoint"

# What an operator did. RETRIED and REWOUND each abandon some earlier events. detail: Cut
RETRIED: Final = "retried"
REWOUND: Final = "rewound"
SKIPPED: Final = "skipped"  # name: the channel; position: the message's
ABANDONED: Final = "abandoned"  # Never stored. In replay it stands for an abandoned event.
CUTS: Final = (RETRIED, REWOUND)

# An incarnation closes with exactly one of these, unless an operator reopens it.
COMPLETED: Final = "completed"
FAILED: Final = "failed"  # detail: which input of the run caused it, from 1
CANCELLED: Final = "cancelled"
TERMINATED: Final = "terminated"
CONTINUED: Final = "continued"  # position: the mailbox's last; detail: the unread count
POISONED: Final = "poisoned"  # The name of a FAILED event that the code had no part in.
UNAWAITED: Final = "unawaited"  # The code did not wait for the activity to stop.
TERMINAL: Final = frozenset({COMPLETED, FAILED, CANCELLED, TERMINATED, CONTINUED})
INPUTS: Final = frozenset(
    (STARTED, MESSAGE, MESSAGES, EMPTY, SIGNAL, FIRED, RESULT, READY, CANCEL_REQUESTED, DEAD_LETTER)
)
_WITH_ARGUMENTS: Final = (CREATED, CHECKPOINT, SAVED, CONTINUED, ACTIVITY, CALL, SPAWN)


class Event(NamedTuple):
    """Times are microseconds since the epoch. A command happens at its input's time."""

    kind: str
    op: int = 0  # The operation that the event starts or answers, from 1 in each incarnation.
    name: str = ""
    at: int = 0  # When an input was applied.
    arrived: int = 0  # When the store accepted the input, or when a timer fell due.
    position: int = 0  # In the mailbox.
    detail: Detail = None
    payload: bytes = b""

    @property
    def time(self) -> datetime:
        return to_datetime(self.at)

    @property
    def value(self) -> Any:
        """The payload as plain JSON: a list for arguments and for several messages."""
        if self.kind == MESSAGES:
            return [codec.plain(part) for part in self.payload.split(codec.SEPARATOR)]
        spawns = self.kind == SPAWN or (self.kind == RELEASED and "spawn" in target_of(self))
        if not self.payload or not (spawns or self.kind in _WITH_ARGUMENTS):
            return codec.plain(self.payload) if self.payload else None
        sends = spawns and "send" in target_of(self)
        arguments = self.payload.rpartition(codec.SEPARATOR)[0] if sends else self.payload
        args, kwargs = plain_arguments(arguments)
        return [*args, kwargs] if kwargs else args


# Takes all eight fields as one sequence, in half the time of `Event(...)`.
new_event: Final[Callable[[Sequence[Any]], Event]] = partial(tuple.__new__, Event)
_payload_of: Final = attrgetter("payload")
_header_of: Final = itemgetter(slice(-1))


def checksum(body: bytes) -> bytes:
    return hexlify(zlib.crc32(body).to_bytes(4))


def pack(events: list[Event]) -> bytes:
    """A checksum, a line of JSON for all the headers, and a line for each payload."""
    lines = [orjson.dumps([*map(_header_of, events)]), *map(_payload_of, events)]
    # The first join is freed before the second, which reuses its memory.
    lines[0] = checksum(b"\n".join(lines)) + lines[0]
    return b"\n".join(lines)


def unpack(chunk: bytes) -> list[Event]:
    body = chunk[8:]
    if chunk[:8] != checksum(body):
        raise CorruptJournal("its checksum does not match")
    headers, *payloads = pieces(body, b"\n")
    rows = orjson.loads(headers)
    for row, payload in zip(rows, payloads, strict=True):
        row.append(payload)
    return [*map(tuple.__new__, repeat(Event), rows)]  # Quicker than `new_event`.
