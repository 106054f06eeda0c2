"""Laying out one incarnation as a band of lanes.

Waits last anything from microseconds to months, so the axis is not time. Each column is the wait
that ended with one input, and an operation is a bar across the columns for which it was open.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Final, NamedTuple

from perdure import Event, Info
from perdure.describe.entities import method_called
from perdure.describe.text import span
from perdure.inspector.journal import INPUTS, OPERATION_ENDS, OPERATIONS, plain_name
from perdure.journal.details import number_of, start_of, target_of
from perdure.journal.events import TERMINAL
from perdure.journal.wording import other_actor, particulars

COLUMNS: Final = 12  # Shown at once. A lane has as many rows at most, so each input has room.
_SEGMENTS: Final = 80
_LANES: Final = {
    "mailbox": ("message", "messages", "signal", "empty", "cancel_requested", "dead_letter"),
    "timers": ("timer",),
    "activities": ("activity",),
    "actors": ("call", "spawn", "send", "ask"),
    "races": ("won",),
}
_LANE_OF: Final = {kind: lane for lane, kinds in _LANES.items() for kind in kinds}
_OUTCOMES: Final = {"ok": "done", "duplicate": "done", "cancelled": "cancelled"}


@dataclass(slots=True)
class Mark:
    event: Event
    number: int | None  # In the journal. A wait that is still open has not been recorded.
    first: int  # Columns count from 1.
    last: int
    state: str = "done"  # Or open, cancelled, failed.
    won: bool = False

    @property
    def label(self) -> str:
        event = self.event
        match event.kind:
            case "message":
                return method_called(event) or event.name
            case "timer":
                return span(timedelta(microseconds=max(number_of(event) - event.at, 0)))
            case "cancel_requested":
                return "cancel"
            case "empty":
                return f"no {event.name}"
            case "messages" | "won":
                return f"{event.name} {particulars(event)}".strip()
        return plain_name(event)

    @property
    def other(self) -> str | None:
        return other_actor(self.event)


class Cell(NamedTuple):
    span: int
    mark: Mark | None = None


class Lane(NamedTuple):
    name: str
    rows: list[list[Cell]]
    hidden: int


class Column(NamedTuple):
    number: int
    time: datetime
    wait: timedelta
    final: bool  # It ends with the incarnation, or is still going on.


class Segment(NamedTuple):
    """A stretch of a long incarnation, to jump to."""

    first: int
    last: int
    trouble: int | None  # Its last column at which something failed.


@dataclass
class Band:
    number: int
    events: int = 0
    opening: Event | None = None  # None if it was pruned, or is unreadable.
    ending: Event | None = None
    version: int | None = None
    checkpoint: tuple[int, Event] | None = None  # The last, with its number in the journal.
    problem: str = ""
    width: int = 0  # In columns, shown or not.
    columns: list[Column] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)


def draw(number: int, history: list[Event], info: Info, until: int | None = None) -> Band:
    """The band's columns up to `until`, or its newest."""
    if not history:
        return Band(number)
    ending = history[-1] if history[-1].kind in TERMINAL else None
    steps, marks = _trace(history)
    if ending is None:
        marks += _open_reads(info, len(steps))
    has_final = ending is None or any(mark.first == len(steps) for mark in marks)
    width = len(steps) - 1 + has_final
    for mark in marks:
        if mark.state == "open":
            mark.last, mark.state = width, "open" if ending is None else "cancelled"
    last = min(max(until or width, COLUMNS), width)
    first = max(last - COLUMNS + 1, 1)
    times = [*(step.time for step in steps[first - 1 : last + 1])]
    times.append(datetime.now(UTC) if ending is None else ending.time)
    columns = zip(range(first, last + 1), pairwise(times), strict=False)
    newest_first = zip(range(len(history), 0, -1), reversed(history), strict=True)
    checkpoints = (each for each in newest_first if each[1].kind == "checkpoint")
    return Band(
        number,
        len(history),
        history[0],
        ending,
        next((start_of(each)["version"] for each in steps if each.kind == "started"), None),
        checkpoint=next(checkpoints, None),
        width=width,
        columns=[Column(n, end, end - start, n == len(steps)) for n, (start, end) in columns],
        lanes=list(_lanes(marks, first, last)),
        segments=_segments(marks, width),
    )


def _trace(history: list[Event]) -> tuple[list[Event], list[Mark]]:
    """The start and each input after it, and a mark for all that is drawn."""
    steps = [history[1] if history[1:] and history[1].kind == "started" else history[0]]
    marks: list[Mark] = []
    operations: dict[int, Mark] = {}
    cause: Mark | None = None  # Of the latest input.
    for number, event in enumerate(history, 1):
        kind = event.kind
        if kind in INPUTS:
            steps.append(event)
            cause = None
        column = len(steps) - 1
        if kind in OPERATIONS:
            operations[event.op] = Mark(event, number, column + 1, column + 1, "open")
            marks.append(operations[event.op])
        elif kind in OPERATION_ENDS and (mark := operations.get(event.op)):
            mark.last = max(column, mark.first)
            mark.state = _state_after(event, mark)
            cause = cause if kind == "dropped" else mark
        elif kind in _LANE_OF:
            marks.append(Mark(event, number, max(column, 1), max(column, 1)))
            if kind in INPUTS:
                cause = marks[-1]
                cause.state = "failed" if kind == "dead_letter" else "done"
            elif cause is not None:
                cause.won = True
        elif kind == "rejected" and cause is not None and cause.event.position == event.position:
            cause.state = "failed"
    return steps, marks


def _state_after(event: Event, mark: Mark) -> str:
    if event.kind == "dropped" or mark.state == "cancelled":
        return "cancelled"
    if event.kind == "fired" or (event.name == "exists" and target_of(mark.event).get("exist_ok")):
        return "done"
    return _OUTCOMES.get(event.name, "failed")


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


def _segments(marks: list[Mark], width: int) -> list[Segment]:
    if width <= COLUMNS:
        return []
    size = -(-width // _SEGMENTS)
    failures = sorted(mark.last for mark in marks if mark.state == "failed")
    trouble = {(column - 1) // size: column for column in failures}
    return [
        Segment(start + 1, min(start + size, width), trouble.get(start // size))
        for start in range(0, width, size)
    ]
