"""Taking actors back to an earlier point: what a store is asked, and what replay then skips.

A journal only grows. A repair appends an event that abandons those since the point. Operations go
on from the highest number so far, so no result of an abandoned one can be taken for a new one's.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

from perdure.journal import events
from perdure.journal.details import Cut, cut_of
from perdure.journal.events import Event
from perdure.journal.rows import Chunk, KvEntry
from perdure.journal.wording import OPENINGS
from perdure.journal.writes import ClientWrite, Effect, Outcome, immutable
from perdure.mailbox.envelope import Envelope

_PLACEHOLDER: Final = Event(events.ABANDONED)
_HEADERS: Final = tuple(b'[["%b"' % kind.encode() for kind in events.CUTS)


def cuts_in(chunks: Iterable[Chunk]) -> list[Cut]:
    """A repair's event has a chunk to itself, so it is found without unpacking the others."""
    found = (chunk.body for chunk in chunks if chunk.body.startswith(_HEADERS, 8))
    return [cut_of(events.unpack(body)[0]) for body in found]


def without_abandoned(turns: Iterable[list[Event]], cuts: list[Cut]) -> Iterator[list[Event]]:
    """`turns` begin after the opening. Each abandoned event is replaced, so none changes place."""
    first = 0
    for turn in turns:
        kept = [*turn]
        for cut in cuts:
            start, end = max(cut["keep"] - first, 0), min(cut["until"] - first, len(turn))
            if start < end:
                kept[start:end] = [_PLACEHOLDER] * (end - start)
        first += len(turn)
        yield kept


def standing(run: list[Event]) -> list[Event]:
    """As `without_abandoned`, for all the events after an opening."""
    cuts = [cut_of(event) for event in run if event.kind in events.CUTS]
    return next(without_abandoned([run], cuts)) if cuts else run


def less_abandoned(journal: list[Event]) -> list[Event]:
    """As `standing`, for an incarnation's events with all their openings."""
    starts = [0, *(i + 1 for i, e in enumerate(journal) if e.kind in OPENINGS), len(journal)]
    # A prune may have taken the opening from which the first run's repairs count.
    first = [event for event in journal[: starts[1]] if event.kind not in events.TERMINAL]
    return [*first, *(e for a, b in pairwise(starts[1:]) for e in standing(journal[a:b]))]


@immutable
class Returned:
    """What was read since the point. Its `last` is the position that it had.

    An ask returns only while its request is open.
    """

    envelope: Envelope
    buried: bool = False  # It became a dead letter, and returns only if it still is one.


@immutable
class Reissue:
    """An operation that was open at the point, and has no result that stands.

    Unless it has `failed`, it is left alone if it is still under way or its result is unread, and
    a send or spawn that went through is only given its result.
    """

    op: int
    effect: Effect | None  # None for a call whose child will end anew.
    failed: bool


@immutable
class Reopen:
    """One actor's part of a repair. Whoever owns the actor gets it afresh.

    If it has ended, the messages that its ending made dead letters return, but not the asks.
    """

    uid: int
    after: int  # Its newest chunk, when the repair was planned.
    chunk: bytes
    returned: Sequence[Returned]  # They go to the front of the mailbox, in this order.
    settled: Sequence[tuple[int, Outcome, bytes]]  # Results that go to its back.
    reissued: Sequence[Reissue]
    unburied: Sequence[int]  # The positions of dead letters whose reading stands.
    effects: Sequence[Effect]  # They stop later work, and emit what shared a row with later items.
    changes: Sequence[KvEntry]  # The KV's whole layer of changes.
    custom_status: bytes | None
    later_jobs: Sequence[int]  # Their items are retracted.
    later_items: Sequence[tuple[str, int]]  # So many of its own newest in each stream, likewise.
    later_closed: Sequence[str]
    timeout: int
    running_children: Sequence[int] = ()  # If one of these has ended, the actor has moved on.


class Obstacle(NamedTuple):
    uid: int
    op: int
    lasting: bool  # An ask may have been handled. Otherwise the operation is still stopping.


@immutable
class Repair(ClientWrite[Outcome | Obstacle]):
    """Reopen all these actors or none: OK, an obstacle, or FENCED if one has moved on.

    Without `force`, a job that was cancelled counts as one that has begun.
    """

    actors: Sequence[Reopen]  # Children first.
    force: bool
    fresh_steps: bool


@immutable
class Hasten(ClientWrite[bool]):
    """Make due the actor's jobs that wait to be retried. Answers whether it had any."""

    id: str
