"""What a stretch of a journal says became of each read and operation. A mark claims no more."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Final, Literal, TypeAlias

from perdure import Event
from perdure.describe.entities import method_called
from perdure.describe.journals import Numbered
from perdure.describe.text import clock, headline, span
from perdure.describe.values import error_in, value_in
from perdure.journal import events
from perdure.journal.details import burial_of, cut_of, number_of, target_of
from perdure.journal.time import to_datetime
from perdure.journal.wording import OPENINGS, TO_ACTORS, other_actor, particulars

# "sent": it went out, and what came of it was never read.
State: TypeAlias = Literal["done", "open", "cancelled", "failed", "sent"]

REPAIRS: Final = (*events.CUTS, events.SKIPPED)
# What happens to an actor. Every other event is something that its code did about the last one.
STEPS: Final = (events.INPUTS - {events.STARTED}) | {events.RESUMED, events.TERMINATED, *REPAIRS}
COMMANDS: Final = (*TO_ACTORS, events.TIMER, events.ACTIVITY)
ENDS: Final = (events.RESULT, events.FIRED, events.DROPPED)
READS: Final = (events.MESSAGE, events.MESSAGES, events.SIGNAL, events.EMPTY)
_ARRIVALS: Final = (*READS, events.DEAD_LETTER, events.CANCEL_REQUESTED, events.TERMINATED)
# They take effect with their turn, and the journal does not say when the code stops waiting.
_AT_ONCE: Final = (events.SEND, events.SPAWN, events.CANCEL)
_WIDTH: Final = 60  # Of a value in a label.


def plain_name(event: Event) -> str:
    """The event's name, less the prefix that tells a queue from a signal."""
    prefixed = event.kind in ("send", "ask", "dead_letter", "rejected", "skipped")
    prefixed |= event.kind == "released" and "spawn" not in target_of(event)
    return event.name.partition(":")[2] if prefixed else event.name


def is_setback(event: Event) -> bool:
    """Whether the event may make a mark a failure."""
    if event.kind in (events.RESULT, events.REPLY):
        return event.name not in ("ok", "duplicate", "cancelled", "exists")
    return event.kind in (events.DEAD_LETTER, events.REJECTED)


@dataclass(slots=True)
class Mark:
    event: Event
    number: int | None  # In the journal. A read that is still open has not been recorded.
    first: int  # Its columns. Each is the wait that ended with one of the steps, from 1.
    last: int
    state: State = "done"
    end: Numbered | None = None  # The event that decided its state.
    note: str = ""
    won: bool = False
    abandoned: bool = False  # By a repair.
    is_held: bool = False  # An entity's method has yet to commit it.
    may_have_restarted: bool = False  # A timer that was open at a retry.

    @property
    def label(self) -> str:
        event = self.event
        match event.kind:
            case events.MESSAGE:
                return method_called(event) or event.name
            case events.TIMER:
                length = span(timedelta(microseconds=max(number_of(event) - event.at, 0)))
                deadline = clock(to_datetime(number_of(event)))
                return length if self.may_have_restarted else f"{length}, until {deadline}"
            case events.ACTIVITY | events.CALL | events.SPAWN:
                arguments = value_in(event).start(_WIDTH)[1:].removesuffix("]")
                return f"{event.name}({arguments})"
            case events.EMPTY:
                return f"no {event.name}"
            case events.MESSAGES | events.WON:
                return f"{event.name} {particulars(event)}".strip()
            case events.CANCEL_REQUESTED:
                return "cancel"
            case events.SKIPPED:
                return f"skipped {plain_name(event)}"
        return plain_name(event) or event.kind

    @property
    def outcome(self) -> str:
        """What became of it, in words."""
        usual = {"sent": "sent, and no answer read", "cancelled": "cancelled"}.get(self.state, "")
        words = [self.note or ("held until its method commits" if self.is_held else usual)]
        if self.end is not None:
            event = self.end[1]
            if error := error_in(event):
                words.append(headline(error)[:200])
            elif event.kind == events.REJECTED:
                words.append(burial_of(event)["reason"][:200])
            elif event.kind in (events.RESULT, events.REPLY) and event.name not in ("ok", usual):
                words.append(event.name.rstrip(":").replace("_", " "))
            elif event.kind in (events.RESULT, events.REPLY) and event.payload:
                words.append(f"gave {value_in(event).start(_WIDTH)}")
        words += "ended a race" * self.won, "abandoned by a repair" * self.abandoned
        return "; ".join(filter(None, words))

    @property
    def other(self) -> str | None:
        return other_actor(self.event)


@dataclass
class Trace:
    abandoned_by: Callable[[int], int | None]
    steps: list[Numbered] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    _operations: dict[int, Mark] = field(default_factory=dict)
    _reads: dict[int, Mark] = field(default_factory=dict)  # By position in the mailbox.
    _cause: Mark | None = None  # Of the latest step.
    _highest: int = 0  # Of the operations so far.
    _highest_at_step: int = 0

    def follow(self, stretch: Iterable[Numbered]) -> None:
        for number, event in stretch:
            if event.kind != events.REFUSED:
                self._highest = max(self._highest, event.op)
            if event.kind in STEPS:
                self.steps.append((number, event))
                self._cause, self._highest_at_step = None, self._highest
            self._apply(number, event)

    def _apply(self, number: int, event: Event) -> None:
        kind, column = event.kind, len(self.steps)
        if kind in COMMANDS:
            self._begin(number, event).is_held = kind in TO_ACTORS and "held" in target_of(event)
        elif kind in ENDS and event.op in self._operations:
            self._end(self._operations[event.op], number, event)
        elif kind in _ARRIVALS:
            state: State = "failed" if kind == events.DEAD_LETTER else "done"
            self._cause = self._add(number, event, column, state)
            if kind == events.MESSAGE:
                self._reads[event.position] = self._cause
        elif kind in (events.REPLY, events.REJECTED) and event.position in self._reads:
            self._answer(self._reads[event.position], number, event)
        elif kind == events.RELEASED and event.op in self._operations:
            self._operations[event.op].is_held = False
        elif kind == events.WON:
            self._add(number, event, max(column, 1))
            # A race that began only after the step was won by a branch that never waited.
            if (
                self._cause is not None
                and self._cause.event.op
                and event.op < self._highest_at_step
            ):
                self._cause.won = True
        elif kind in REPAIRS:
            if kind in events.CUTS:
                self._go_back(number, event)
            self._add(number, event, column, "done").note = particulars(event)
        if kind in OPENINGS or (kind in events.TERMINAL and not self.abandoned_by(number)):
            for mark in self._operations.values():
                self._leave(mark)
            self._operations.clear()

    def _add(self, number: int, event: Event, column: int, state: State = "done") -> Mark:
        mark = Mark(event, number, column, column, state)
        mark.abandoned = self.abandoned_by(number) is not None
        self.marks.append(mark)
        return mark

    def _begin(self, number: int, command: Event) -> Mark:
        state: State = "sent" if command.kind in _AT_ONCE else "open"
        mark = self._operations[command.op] = self._add(number, command, len(self.steps) + 1, state)
        return mark

    def _end(self, mark: Mark, number: int, event: Event) -> None:
        was_dropped, kind = mark.state == "cancelled", mark.event.kind
        mark.last, mark.end = max(len(self.steps), mark.first), (number, event)
        mark.abandoned |= self.abandoned_by(number) is not None
        if event.kind == events.DROPPED:
            mark.state = "sent" if kind == events.ASK else "cancelled"
            mark.note = "given up, perhaps after it was handled" if kind == events.ASK else ""
            return
        mark.state, mark.note = _state_after(event, mark.event), ""
        if was_dropped and mark.state != "cancelled":
            mark.note = "it ended before its cancel took effect"
        self._cause = None if was_dropped else mark

    def _answer(self, mark: Mark, number: int, event: Event) -> None:
        if self.abandoned_by(number) == self.abandoned_by(mark.number or 0):
            mark.end, mark.state = (number, event), "failed" if is_setback(event) else "done"

    def _leave(self, mark: Mark) -> None:
        """The function has ended, or will start afresh, or a repair has abandoned the command."""
        if mark.state == "open":
            mark.last = max(len(self.steps), mark.first)
            mark.state = "sent" if mark.event.kind == events.ASK else "cancelled"
        if mark.is_held and mark.state != "failed":
            mark.state, mark.note = "cancelled", "never sent, as its method did not commit"
            mark.end = None

    def _go_back(self, number: int, repair: Event) -> None:
        """An operation whose command stands, and whose end does not, is open again."""
        cut = cut_of(repair)
        point = number - (cut["until"] - cut["keep"])
        for op, mark in [*self._operations.items()]:
            assert mark.number is not None
            if mark.number >= point:
                self._leave(self._operations.pop(op))
            elif mark.end is not None and mark.end[0] >= point:
                self._begin(mark.number, mark.event).is_held = mark.is_held
        for mark in self._operations.values():
            mark.may_have_restarted |= mark.state == "open" and repair.kind == events.RETRIED


def _state_after(end: Event, command: Event) -> State:
    if end.kind == events.FIRED or end.name in ("ok", "duplicate"):
        return "done"
    if end.name == "exists" and target_of(command).get("exist_ok"):
        return "done"
    if end.name == "ended" and command.kind == events.CANCEL:
        return "done"
    return "cancelled" if end.name == "cancelled" else "failed"
