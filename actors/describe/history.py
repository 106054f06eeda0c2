"""What an actor's history shows of its repairs."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from perdure.journal import events
from perdure.journal.details import cut_of
from perdure.journal.events import Event


class Repair(NamedTuple):
    event: int  # Its number in the history, from 1.
    kind: str
    time: datetime
    to: int | None  # The event after which a retry or rewind had the actor go on.


def repairs_in(history: Sequence[Event]) -> list[Repair]:
    found = []
    for index, event in enumerate(history):
        if event.kind in events.CUTS:
            cut = cut_of(event)  # Counted back from the event, as a prune changes the numbers.
            found.append(
                Repair(index + 1, event.kind, event.time, index - cut["until"] + cut["keep"])
            )
        elif event.kind == events.SKIPPED:
            found.append(Repair(index + 1, event.kind, event.time, None))
    return found


def abandoned_in(history: Sequence[Event]) -> set[int]:
    """The numbers, from 1, of the events that a retry or rewind has taken back."""
    repairs = repairs_in(history)
    taken = {n for each in repairs if each.to is not None for n in range(each.to + 1, each.event)}
    return taken - {each.event for each in repairs if each.to is not None}
