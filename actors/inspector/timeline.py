"""Laying out one incarnation as a band of lanes.

Waits last anything from microseconds to months, so the axis is not time. Each column is the wait
that ended with one step, and an operation is a bar across the columns for which it was open.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Final, NamedTuple

from perdure import Event, Info
from perdure.describe.journals import Journal, Numbered
from perdure.inspector.marks import COMMANDS, ENDS, READS, REPAIRS, Mark, Trace, is_setback
from perdure.journal import events
from perdure.journal.details import start_of

COLUMNS: Final = 12  # Shown at once. A lane has as many rows at most, so each step has room.
REACH: Final = 2000  # How many events are read on each side of those that are shown.
_SEGMENTS: Final = 40
_MOST_SOUGHT: Final = 50  # Commands from before the reach.
_SETBACKS: Final = r'\["(?:(?:result|reply)",\d+,"(?!ok"|dup|can|exi)|dead_letter"|rejected")'
_LANES: Final = {
    "mailbox": (*READS, events.CANCEL_REQUESTED, events.DEAD_LETTER),
    "timers": (events.TIMER,),
    "activities": (events.ACTIVITY,),
    "actors": (events.CALL, events.SPAWN, events.SEND, events.ASK, events.CANCEL, events.AWAIT),
    "races": (events.WON,),
    "operator": (*REPAIRS, events.TERMINATED),
}


class Cell(NamedTuple):
    span: int
    mark: Mark | None = None


class Lane(NamedTuple):
    name: str
    rows: list[list[Cell]]
    hidden: int


class Column(NamedTuple):
    number: int  # Of the event that ended the wait.
    time: datetime
    wait: timedelta
    final: bool  # It ends with the incarnation, or is still going on.
    can_rewind: bool  # To just before that event.


class Segment(NamedTuple):
    """A stretch of a long incarnation's events, to jump to."""

    first: int
    last: int
    trouble: int | None  # Its first event that is a failure.


@dataclass
class Band:
    number: int
    events: int = 0
    opening: Event | None = None  # None if it was pruned, or is unreadable.
    ending: Event | None = None
    version: int | None = None
    problem: str = ""
    start: int | None = None  # Where a rewind to the function's latest start would go.
    columns: list[Column] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    earlier: int | None = None  # The events at which the neighbouring views end.
    later: int | None = None
    is_partial: bool = False  # What began long before the columns is drawn only if it ends in them.


def draw(journal: Journal, info: Info, until: int | None = None) -> Band:
    """The columns up to the one that has the event `until`, or the newest."""
    if not (length := len(journal)):
        return Band(journal.incarnation)
    until = min(until or length, length)
    stretch = journal.between(until - REACH, until + REACH)
    ending = journal[length] if journal[length].kind in events.TERMINAL else None
    trace = Trace(journal.abandoned_by)
    trace.follow([*_earlier_commands(journal, stretch, until), *stretch])
    steps, marks = trace.steps, trace.marks
    is_current = journal.incarnation == info.incarnation
    is_at_end = stretch[-1][0] == length
    if is_at_end and ending is None and is_current:
        marks += _open_reads(info, len(steps) + 1)
    has_final = is_at_end and (ending is None or any(mark.first > len(steps) for mark in marks))
    width = len(steps) + has_final
    for mark in marks:
        mark.last = len(steps) + 1 if mark.state == "open" else mark.last
    last = width if until == length else _column_of(steps, until)
    last = min(max(last, COLUMNS), width)
    first = max(last - COLUMNS + 1, 1)
    started = next((event for _, event in journal.between(1, 3) if event.kind == "started"), None)
    is_started = is_current and journal.opening < length
    return Band(
        journal.incarnation,
        length,
        journal[1],
        ending,
        started and start_of(started)["version"],
        start=journal.opening if is_started else None,
        columns=[_column(journal, steps, n, is_current) for n in range(first, last + 1)],
        lanes=[*_lanes(marks, first, last)],
        segments=_segments(journal) if width > COLUMNS or len(stretch) < length else [],
        earlier=steps[first - 2][0] if first > 1 else stretch[0][0] - 1 or None,
        later=_later(steps, last, width, stretch[-1][0], length),
        is_partial=stretch[0][0] > journal.opening,
    )


def _column_of(steps: list[Numbered], event: int) -> int:
    """That of the latest step that is not after the event."""
    return bisect_left(steps, event + 1, key=lambda step: step[0])


def _later(steps: list[Numbered], last: int, width: int, reached: int, length: int) -> int | None:
    if last == width and reached == length:
        return None
    return steps[last + COLUMNS - 1][0] if last + COLUMNS <= len(steps) else reached


def _earlier_commands(journal: Journal, stretch: list[Numbered], until: int) -> list[Numbered]:
    """Those from before the stretch whose operations end near `until`."""
    if stretch[0][0] == 1:
        return []
    known = {event.op for _, event in stretch if event.kind in COMMANDS}
    ends = (each for each in stretch if each[1].kind in ENDS and each[1].op not in known)
    nearest = sorted(ends, key=lambda each: (each[0] > until, abs(each[0] - until)))
    return journal.of_operations(COMMANDS, {event.op for _, event in nearest[:_MOST_SOUGHT]})


def _column(journal: Journal, steps: list[Numbered], column: int, is_current: bool) -> Column:
    if is_final := column > len(steps):
        number, ending = len(journal), journal[len(journal)]
        time = ending.time if ending.kind in events.TERMINAL else datetime.now(UTC)
        return Column(number, time, time - ending.time, is_final, False)
    number, event = steps[column - 1]
    can_rewind = is_current and number > journal.opening and event.kind not in REPAIRS
    can_rewind &= event.kind != events.RESUMED and not journal.abandoned_by(number)
    since = journal[max(number - 1, 1)].time  # A prune may have left a step first.
    return Column(number, event.time, event.time - since, is_final, can_rewind)


def _open_reads(info: Info, column: int) -> Iterator[Mark]:
    for wait in info.waiting_for:
        if wait.kind in ("message", "signal"):
            yield Mark(Event(wait.kind, name=wait.name), None, column, column, "open")


def _lanes(marks: list[Mark], first: int, last: int) -> Iterator[Lane]:
    shown = [mark for mark in marks if mark.first <= last and mark.last >= first]
    # A wide fan-out does not fit, so give the rows first to operations that ended in view.
    shown.sort(key=lambda mark: (mark.last > last or mark.state == "cancelled", mark.first))
    for name, kinds in _LANES.items():
        rows: list[dict[int, Mark]] = [{} for _ in range(COLUMNS)]
        hidden = 0
        for mark in (mark for mark in shown if mark.event.kind in kinds):
            covered = dict.fromkeys(range(max(mark.first, first), min(mark.last, last) + 1), mark)
            row = next((row for row in rows if row.keys().isdisjoint(covered)), None)
            if row is None:
                hidden += 1
            else:
                row |= covered
        if rows[0]:
            yield Lane(name, [_cells(row, first, last) for row in rows if row], hidden)


def _cells(row: dict[int, Mark], first: int, last: int) -> list[Cell]:
    cells, column = [], first
    while column <= last:
        mark = row.get(column)
        cells.append(Cell(1 if mark is None else min(mark.last, last) - column + 1, mark))
        column += cells[-1].span
    return cells


def _segments(journal: Journal) -> list[Segment]:
    size, found = -(-len(journal) // _SEGMENTS), []
    for first in range(1, len(journal) + 1, size):
        last = min(first + size - 1, len(journal))
        setbacks = islice(journal.find(_SETBACKS, is_setback, first, last), 1)
        found.append(Segment(first, last, next((number for number, _ in setbacks), None)))
    return found
