"""What a commit tells its caller besides each write's outcome."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from perdure.journal.hints import Changes
from perdure.journal.rows import ActorRow, Address, Chunk, Job, KvEntry, Status
from perdure.journal.writes import Answer
from perdure.mailbox.envelope import Envelope


@dataclass(slots=True)
class Advice:
    """Why the store gave an actor to its worker afresh. It holds until a turn stores events."""

    refused: tuple[str, Answer] | None = None  # The id and answer that stopped a `Deliver`.
    last_resort: bool = False  # No other worker could do better with the actor's next input.


@dataclass(slots=True)
class Claimed:
    """This worker now owns the actor. Everything here is as it was at that point of the commit."""

    actor: ActorRow
    chunks: list[Chunk]  # From `actor.base` on.
    kv: list[KvEntry]  # The base.
    channels: dict[str, int]  # The newest position of each channel that has mail.
    arguments: Chunk | None = None  # The chunk that has them, if it is before `actor.base`.
    advice: Advice | None = None


@dataclass(slots=True)
class Delivered:
    """This commit added an envelope for an actor that this worker owns."""

    uid: int
    envelope: Envelope


@dataclass(slots=True)
class News:
    """Others have written to the mailbox of an actor that this worker owns.

    It comes before any `Delivered` for that actor, in the first commit that touches it or polls.
    So after a commit that touches an actor, its owner knows of every position.
    """

    uid: int
    last: int
    channels: dict[str, int]
    unread: int  # Before any write of this commit.


@dataclass(slots=True)
class Lost:
    """An actor that this worker owned was terminated."""

    uid: int


@dataclass(slots=True)
class JobStopped:
    """A job that this worker owns is no longer wanted. It stays until its `Finish`."""

    address: Address


@dataclass(slots=True)
class ActorStopped:
    """This commit ended or stalled an actor."""

    id: str
    name: str
    status: Status
    result: bytes


@dataclass(slots=True)
class Answered:
    """A client's request has its reply."""

    id: str
    ticket: str
    outcome: str  # As stored. `read_outcome` makes an `Outcome` of it.
    body: bytes


# A `Job` says that this worker now owns it.
Notice: TypeAlias = Claimed | Delivered | News | Lost | Job | JobStopped | ActorStopped | Answered


@dataclass(slots=True)
class Receipt:
    now: int  # The store's clock, read once the commit held its locks.
    outcomes: list[Any]  # The result of each write.
    notices: list[Notice]  # In the order in which they happened.
    due: int | None  # The earliest time at which work that this commit left or freed is claimable.
    changed: Changes = True  # What `Store.changed` will tell other processes of this commit.
