"""What a store keeps of streams and steps, and what a running job writes to them.

An actor's items take their offsets from one rising count, whichever stream they are in. A step's
`path` is a digest of its key, after the paths of the steps that it is inside.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias

from perdure.journal.rows import ActorRow, Address
from perdure.journal.writes import Outcome, WorkerWrite, immutable

STEP_DIGITS: Final = 16  # That each step adds to a path.


@immutable
class Begin:
    """The job's attempt is about to call its function. What earlier ones emitted is retracted."""


@immutable
class Items:
    stream: str
    path: str
    count: int
    body: bytes  # One payload to a line.


@immutable
class SaveStep:
    """The step's retracted items, and those of the steps inside it, are removed for good."""

    key: str
    path: str
    body: bytes


@immutable
class Restore:
    """Emit again the retracted items of a finished step, and of the steps inside it."""

    path: str


@immutable
class RetractStep:
    """A step that raised is about to run again in the same attempt. Its items are retracted."""

    path: str


Entry: TypeAlias = Begin | Items | SaveStep | Restore | RetractStep


@immutable
class Progress(WorkerWrite[Outcome]):
    """Apply a claimed job's entries in order: OK, FENCED, or DUPLICATE unless `number` has risen.

    Items for a closed stream are left out, and then the answer is ENDED. Those of a job that has
    been muted are left out silently. A job's steps go when it succeeds, or when its actor
    takes a checkpoint, continues or completes.
    """

    address: Address
    claim: int
    number: int
    entries: Sequence[Entry]


@dataclass(slots=True)
class ItemsRow:
    """`count` items whose offsets end at `last`, or one retraction."""

    last: int
    count: int
    time: int
    body: bytes
    retracts: Sequence[range] = ()


@dataclass(slots=True)
class StreamPage:
    actor: ActorRow
    rows: list[ItemsRow]  # Retracted items are left out.
    is_last: bool  # No further row is stored.
    closed: bool
    pruned: int  # The newest offset that has been pruned, or 0.


class StreamRow(NamedTuple):
    name: str
    last: int  # Its newest offset, or 0.
    closed: bool


class Growth(NamedTuple):
    """What a stream holds within some span of its actor's offsets, be it retracted or not."""

    name: str
    last: int
    offsets: int  # How many. Closing the stream takes one.


class StepRow(NamedTuple):
    key: str
    body: bytes
