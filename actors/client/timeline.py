"""An actor's journal as a repair sees it: what stands, and where it went wrong. It does no I/O."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count
from typing import Final

from perdure.definitions.spawning import automatic_id
from perdure.engine.incarnation import derive
from perdure.engine.recording import latest_run
from perdure.journal import events
from perdure.journal.details import number_of, opening_of, start_of, target_of
from perdure.journal.errors import CannotRetry
from perdure.journal.events import Event
from perdure.journal.failures import read_error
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

    @cached_property
    def successes(self) -> dict[int, Event]:
        """The result of each operation that has ever succeeded, even if it was abandoned."""
        return {e.op: e for e in self.whole if e.kind == events.RESULT and e.name == OK}

    @cached_property
    def inputs(self) -> list[int]:
        return [index for index, event in enumerate(self.run) if event.kind in events.INPUTS]

    @cached_property
    def _reads(self) -> list[int]:
        return [index for index in self.inputs if self.run[index].kind in _FROM_OUTSIDE]

    def refusal(
        self, reason: str, remedy: str = "", point: int | None = None, needs_force: bool = False
    ) -> CannotRetry:
        instead = None if point is None else (self.row.id, self.first + point)
        reason = f"actor {self.row.id!r} {reason}"
        return CannotRetry(reason, instead, remedy=remedy, needs_force=needs_force)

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
                f"was in the middle of a turn at event {to:,}, and cannot go on from there",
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
        return self.inputs[number - 1] if number <= len(self.inputs) else None

    def _input_of(self, index: int) -> int:
        """The index of the input that caused an event."""
        return self.inputs[bisect_right(self.inputs, index) - 1]

    def time_of(self, index: int) -> int:
        return self.run[self._input_of(index)].at

    def last_read_before(self, index: int) -> list[Event]:
        """The latest message or signal, if there is one."""
        number = bisect_left(self._reads, index)
        return [self.run[self._reads[number - 1]]] if number else []

    def resumable(self, point: int) -> int:
        """A run that started with a cancel waiting does nothing until then, so it starts again."""
        only_started = bisect_left(self.inputs, point) == 1
        waits = only_started and "cancelled" in start_of(self.run[self.inputs[0]])
        return self.inputs[0] if waits else point

    def point_before_step(self, point: int) -> int:
        """Where a rewind must go for the error or timeout at `point` not to happen again."""
        event = self.run[point]
        if event.kind != events.FIRED and not self.is_error(event):
            return point
        starts = (e.op == event.op and e.kind in (*WORK, events.TIMER) for e in self.run)
        return self._input_of(next(compress(count(), starts)))

    def point_of_cancel(self) -> int | None:
        stops = (events.CANCEL_REQUESTED, events.TERMINATED)
        return next((index for index, e in enumerate(self.run) if e.kind in stops), None)

    def point_of_failure(self) -> int:
        """Just before the input that failed the actor."""
        ending = self.run[-1]
        if ending.name == events.POISONED:
            return len(self.run) - 1
        point = self.inputs[number_of(ending) - 1] if ending.detail else self._likely_cause()
        while self._was_stopped(point):  # The cause is whatever made the code cancel that work.
            point = self._input_of(self.dropped[self.run[point].op])
        return point if self.run[point].kind in _FROM_OUTSIDE else self._with_fellow_errors(point)

    def _likely_cause(self) -> int:
        """Format 1 did not record it. It is the latest that the error quotes, or else the last."""
        failure = read_error(self.row.result)
        text = f"{failure.type}: {failure.message}\n{failure.traceback}"
        for index in reversed(self.inputs):
            event = self.run[index]
            if event.kind == events.FIRED and self.run[index + 1].kind == events.DROPPED:
                if "TimeoutError: timed out after" in text:
                    return index
            elif self.is_error(event) and not self._was_stopped(index):
                quoted = read_error(event.payload).message if event.name == ERROR else ""
                if quoted in text:
                    return index
        return self.inputs[-1]

    def _was_stopped(self, index: int) -> bool:
        """Whether the event is the end of an operation that was being cancelled."""
        event = self.run[index]
        return event.kind == events.RESULT and self.dropped.get(event.op, index) < index

    def is_error(self, event: Event) -> bool:
        if event.kind != events.RESULT or event.name in (OK, DUPLICATE):
            return False
        command = self.run[self.issued[event.op]]
        fine = (
            event.name == EXISTS and command.kind in TO_ACTORS and "exist_ok" in target_of(command)
        )
        return not fine and command.kind != events.CANCEL

    def _with_fellow_errors(self, point: int) -> int:
        """Earlier errors are retried too, as far back as nothing has been started or read."""
        for index in reversed(range(point)):
            event = self.run[index]
            if event.kind in (*WORK, *_FROM_OUTSIDE, events.REPLY):
                break
            if self.is_error(event) and not self._was_stopped(index):
                point = index
        return point

    # What follows a point

    def work_since(self, point: int) -> Iterator[Redo]:
        for index in range(point, len(self.run)):
            event, issued = self.run[index], index
            if event.kind == events.RELEASED and self.issued[event.op] < point:
                issued = self.issued[event.op]  # An entity's method held it until after the point.
                event = self.run[issued]
            if event.kind in WORK and event.kind != events.AWAIT:
                place = self.row.id, self.first + index + 1, event.kind, event.name
                yield Redo(*place, other_actor(event), self._collision(event, self.time_of(issued)))

    def has_served_since(self, point: int) -> bool:
        """Whether it has read and answered an ask, which would not be read again."""
        since = self.run[point:]
        read = {event.position for event in since if event.kind == events.MESSAGE}
        return any(e.kind == events.REPLY and e.name == OK and e.position in read for e in since)

    def _collision(self, event: Event, now: int) -> str | None:
        if event.kind not in (events.CALL, events.SPAWN):
            return target_of(event).get("key") if event.kind in TO_ACTORS else None
        random = derive(opening_of(self.opening)["seed"], event.op)
        id = target_of(event)["id"]
        return None if id == automatic_id(event.name, now, random) else id
