"""An actor's journal as a repair sees it: what stands, and where it went wrong. It does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from perdure.definitions.spawning import automatic_id
from perdure.engine.incarnation import derive
from perdure.engine.recording import latest_run
from perdure.journal import events
from perdure.journal.details import opening_of, start_of, target_of
from perdure.journal.errors import CannotRetry
from perdure.journal.events import Event
from perdure.journal.failures import ErrorInfo, read_error
from perdure.journal.outcomes import read_outcome
from perdure.journal.repairs import standing
from perdure.journal.rows import LIVE, ActorRow
from perdure.journal.wording import TO_ACTORS, other_actor
from perdure.journal.writes import DUPLICATE, ERROR, EXISTS, OK

WORK: Final = (events.ACTIVITY, *TO_ACTORS)
_FROM_OUTSIDE: Final = (events.MESSAGE, events.MESSAGES, events.SIGNAL)
_NOT_FROM_CODE: Final = (events.TERMINATED, events.SKIPPED, events.ABANDONED, *events.CUTS)


@dataclass(frozen=True, slots=True)
class Redo:
    """Work that a rewind abandons, and that the actor may then do again under a new key."""

    actor_id: str
    event: int  # Its number in that actor's history, from 1.
    kind: str  # As the event's.
    name: str
    target: str | None  # The id of the other actor.
    collides: str | None  # The id or send key, if the new run will find it taken.

    def __str__(self) -> str:
        name = self.name[2:] if self.kind in (events.SEND, events.ASK) else self.name
        to = f"{'to' if self.kind in (events.SEND, events.ASK) else 'of'} {self.target!r}"
        chosen = self.target and (self.collides or self.kind not in (events.CALL, events.SPAWN))
        words = self.kind, repr(name) if name else "", to if chosen else ""
        taken = f", where {self.collides!r} is now taken" if self.collides else ""
        return " ".join(filter(None, words)) + taken


class Timeline:
    """A *point* is a number of events after the latest opening, and so an index into `run`."""

    def __init__(self, row: ActorRow, history: list[Event], turn_starts: list[int]) -> None:
        self.row, self.history = row, history
        self.opening, self.whole = latest_run(history)
        self.first = len(history) - len(self.whole)  # The events up to point 0.
        self.run = standing(self.whole)
        self.turn_starts = [start - self.first for start in turn_starts]

    @cached_property
    def issued(self) -> dict[int, int]:
        """The index of each operation that is work."""
        return {e.op: index for index, e in enumerate(self.run) if e.kind in WORK}

    @cached_property
    def dropped(self) -> dict[int, int]:
        return {e.op: index for index, e in enumerate(self.run) if e.kind == events.DROPPED}

    @cached_property
    def results(self) -> dict[int, int]:
        return {e.op: index for index, e in enumerate(self.run) if e.kind == events.RESULT}

    def refusal(self, reason: str, point: int | None = None) -> CannotRetry:
        instead = None if point is None else (self.row.id, self.first + point)
        return CannotRetry(f"actor {self.row.id!r} {reason}", instead)

    # Points

    def point_at(self, to: int) -> int:
        """The point at which `history()` had `to` events, if the actor can go on from there."""
        point, length = to - self.first, len(self.history)
        if to > length:
            raise self.refusal(f"has only {length:,} events, not {to:,}")
        if point < 0:
            raise self.refusal(f"made a checkpoint at event {self.first:,}, and cannot go past it")
        if to == length and self.row.status not in LIVE:
            raise self.refusal(f"had already ended at event {to:,}")
        if point and self.run[point - 1].kind == events.ABANDONED:
            raise self.refusal(f"has had event {to:,} abandoned by an earlier repair")
        if not self._is_between_inputs(point):
            earlier = next(p for p in range(point, -1, -1) if self._is_between_inputs(p))
            raise self.refusal(
                f"was in the middle of a turn at event {to:,}, and cannot go on from there. "
                f"That turn began after event {self.first + earlier:,}",
                earlier,
            )
        return point

    def _is_between_inputs(self, point: int) -> bool:
        if point in (0, len(self.run)):
            return True
        event = self.run[point]
        forced = event.kind in _NOT_FROM_CODE or event[:3] == (events.FAILED, 0, events.POISONED)
        return forced or event.kind in events.INPUTS

    def point_of_input(self, number: int) -> int | None:
        """The point just before the run's input of this number, from 1."""
        inputs = [index for index, event in enumerate(self.run) if event.kind in events.INPUTS]
        return inputs[number - 1] if number <= len(inputs) else None

    def resumable(self, point: int) -> int:
        """A run that started with a cancel waiting does nothing until then, so it starts again."""
        inputs = [i for i, event in enumerate(self.run[:point]) if event.kind in events.INPUTS]
        waits = len(inputs) == 1 and "cancelled" in start_of(self.run[inputs[0]])
        return inputs[0] if waits else point

    def point_of_cancel(self) -> int | None:
        stops = (events.CANCEL_REQUESTED, events.TERMINATED)
        return next((index for index, e in enumerate(self.run) if e.kind in stops), None)

    def point_of_failure(self) -> int:
        """Just before the input that failed the actor.

        The journal does not say which that is. It is the latest error, timeout or message, unless
        the actor's own error quotes an earlier one.
        """
        if self.run[-1].name == events.POISONED:
            return len(self.run) - 1
        inputs = [index for index in reversed(range(len(self.run))) if self._decides(index)]
        failure, message = read_error(self.row.result), None
        for index in inputs:
            if self._is_setback(index, last=index == inputs[0], failure=failure):
                if message is None or self._is_quoted(self.run[index], failure):
                    return self._with_fellow_errors(index)
            elif self.run[index].kind in _FROM_OUTSIDE and message is None:
                message = index
        return inputs[0]

    def _decides(self, index: int) -> bool:
        """Whether it is an input, other than the end of an operation that was being cancelled."""
        event = self.run[index]
        cancelled = event.kind == events.RESULT and self.dropped.get(event.op, index) < index
        return event.kind in events.INPUTS and not cancelled

    def _is_setback(self, index: int, last: bool, failure: ErrorInfo) -> bool:
        if self.run[index].kind != events.FIRED:
            return self.is_error(self.run[index])
        cut_short = self.run[index + 1].kind in (events.DROPPED, events.WON)
        return last or (cut_short and "TimeoutError" in failure.type + failure.traceback)

    def is_error(self, event: Event) -> bool:
        if event.kind != events.RESULT or event.name in (OK, DUPLICATE):
            return False
        command = self.run[self.issued[event.op]]
        fine = (
            event.name == EXISTS and command.kind in TO_ACTORS and "exist_ok" in target_of(command)
        )
        return not fine and command.kind != events.CANCEL

    def _is_quoted(self, event: Event, failure: ErrorInfo) -> bool:
        if event.kind == events.FIRED or read_outcome(event.name, b"")[0] != ERROR:
            return failure.type == "TimeoutError" and event.kind == events.FIRED
        error = read_error(event.payload)
        return (
            f"{error.type}: {error.message}"
            in f"{failure.type}: {failure.message}{failure.traceback}"
        )

    def _with_fellow_errors(self, point: int) -> int:
        """Earlier errors are retried too, as far back as nothing has been started or read."""
        for index in reversed(range(point)):
            event = self.run[index]
            if event.kind in (*WORK, *_FROM_OUTSIDE, events.REPLY):
                break
            if self.is_error(event) and self._decides(index):
                point = index
        return point

    # What follows a point

    def work_since(self, point: int) -> Iterator[Redo]:
        now = self.opening.at
        for index, event in enumerate(self.run):
            now = event.at or now
            if index >= point and event.kind in WORK and event.kind != events.AWAIT:
                place = self.row.id, self.first + index + 1, event.kind, event.name
                yield Redo(*place, other_actor(event), self._collision(event, now))

    def _collision(self, event: Event, now: int) -> str | None:
        if event.kind not in (events.CALL, events.SPAWN):
            return target_of(event).get("key") if event.kind in TO_ACTORS else None
        random = derive(opening_of(self.opening)["seed"], event.op)
        id = target_of(event)["id"]
        return None if id == automatic_id(event.name, now, random) else id
