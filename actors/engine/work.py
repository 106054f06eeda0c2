"""Operations that the journal records as they start: timers, activities, and other actors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure.definitions.activity import Activity
from perdure.definitions.spawning import automatic_id
from perdure.engine.mistakes import note_origin
from perdure.engine.op import Effect, Operation, T_co
from perdure.journal import events, large, writes
from perdure.journal.details import Detail, Target, opening_of
from perdure.journal.errors import ActivityFailed, Cancelled, JournalMismatch, PayloadError
from perdure.journal.events import Event
from perdure.journal.failures import read_error, rebuild
from perdure.journal.outcomes import error_of, read_outcome, reply_error
from perdure.journal.writes import Outcome
from perdure.mailbox.envelope import ENDING
from perdure.mailbox.waits import UNUSED

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation

# The operations that wait for what another actor does, and what they are shown as waiting for.
_DEPENDENT = {events.CALL: "child", events.ASK: "reply", events.AWAIT: "result"}
_PER_ACTOR = 12_288  # Added to a command's weight, as storing an actor takes four times as long.


class Encoded(NamedTuple):
    """The result of a job's activity, which becomes the job's own as it is."""

    payload: bytes


class Outdated(Operation[None]):
    """Waits until the worker has a newer version of the actor."""

    __slots__ = ()
    answers = (events.READY,)

    def open(self) -> None:
        engine, number = self.engine, self.register()
        engine.watching += 1
        if engine.config.catalog.has_newer(engine.definition):
            engine.finished = engine.finished or {}
            engine.finished[number] = engine.frontier

    def accept(self, event: Event) -> None:
        self.stop(False)
        self.complete(None)

    def stop(self, timed_out: bool) -> bool:
        engine = self.engine
        engine.watching -= 1
        del engine.open[self.number]
        if self.number in engine.finished:
            del engine.finished[self.number]
        return True

    def describe(self) -> tuple[str, str, int | None]:
        return "version", "", None


class Timer(Effect[None]):
    __slots__ = ("_delay", "_deadline")
    answers = (events.FIRED,)

    def __init__(self, engine: Incarnation, delay: int, deadline: int | None) -> None:
        super().__init__(engine)
        self._delay = delay
        self._deadline = deadline

    def open(self) -> None:
        engine = self.engine
        if self._deadline is None:
            self._deadline = engine.now + max(self._delay, 0)
        engine.record(events.TIMER, self.register(), "", self._deadline)
        engine.add_deadline(self._deadline, self.number)

    def restart(self) -> int:
        """Returns its new deadline. One that was set for a moment keeps it."""
        if self._delay > 0 or self._deadline is None:
            self._deadline = self.engine.now + self._delay
        return self._deadline

    def accept(self, event: Event) -> None:
        del self.engine.open[self.number]
        self.engine.by_timer = True
        self.complete(None)

    def stop(self, timed_out: bool) -> bool:
        del self.engine.open[self.number]
        self.engine.record(events.DROPPED, self.number, events.TIMER)
        return True

    def describe(self) -> tuple[str, str, int | None]:
        return events.TIMER, "", self._deadline


class Work(Effect[T_co]):
    """A command whose result comes back through the mailbox."""

    __slots__ = ("_kind", "_name", "detail", "_payload", "_values")
    answers = (events.RESULT,)

    def __init__(
        self, engine: Incarnation, kind: str, name: str, detail: Detail, payload: bytes
    ) -> None:
        self.engine = engine
        self.used = True
        self._kind = kind
        self._name = name
        self.detail = detail
        self._payload = payload
        self._values: Sequence[bytes] = ()
        if len(payload) >= large.LARGE:
            self.hold(payload)

    def hold(self, payload: bytes) -> None:
        """Keep the payload until the operation opens, sharing its large values with others."""
        if (shared := self.engine.shared) is UNUSED:  # The first, which is usually the only one.
            self.engine.shared, self._payload = {}, payload
            return
        self._payload, values = large.split(payload)
        self._values = [shared.setdefault(value, value) for value in values]

    def release(self) -> bytes:
        payload, values, self._payload, self._values = self._payload, self._values, b"", ()
        return large.join(payload, values) if values else payload

    def open(self) -> None:
        payload, self._payload = self.release() if self._values else self._payload, b""
        self.engine.working += 1
        self.engine.record(self._kind, self.register(), self._name, self.detail, payload)

    def _close(self) -> None:
        self.engine.working -= 1
        del self.engine.open[self.number]

    def accept(self, event: Event) -> None:
        self._close()
        outcome, body = read_outcome(event.name, event.payload)
        try:
            error = self._error(outcome, body)
            value = self._value(outcome, body) if error is None else None
            if error is not None:
                note_origin(error, self.engine.inputs)
        except PayloadError as misfit:
            if self._kind == events.ACTIVITY:
                raise JournalMismatch(f"it does not fit the expected type: {misfit}") from None
            value, error = None, misfit  # Another actor's value is no fault of this code.
        self.waiter.resume(self, value, error)

    def stop(self, timed_out: bool) -> bool:
        self._close()
        self._record_drop()
        return True

    def _record_drop(self) -> None:
        raise NotImplementedError

    def _error(self, outcome: Outcome, body: bytes) -> BaseException | None:
        raise NotImplementedError

    def _value(self, outcome: Outcome, body: bytes) -> Any:
        raise NotImplementedError

    def _declared(self, body: bytes, raises: tuple[type[Exception], ...]) -> BaseException | None:
        """A declared error as itself, marked so that it fails an actor rather than stalling it."""
        error = rebuild(body, raises)
        if error is not None:
            error.__dict__["_perdure_outcome"] = True
        return error


class Run(Work[T_co]):
    __slots__ = ("_activity", "_stopping", "_raced")

    def __init__(self, engine: Incarnation, activity: Activity[..., Any], arguments: bytes) -> None:
        options = activity.call_options
        if engine.definition.is_job:
            options = opening_of(engine.opening).get("options", options)
            if engine.rules_version > 1:  # Whole, as the worker that runs it may know more fields.
                arguments = engine.opening.payload
        Work.__init__(self, engine, events.ACTIVITY, activity.name, options, arguments)
        self._activity = activity
        self._stopping = self._raced = False

    def enter_race(self) -> None:
        self._raced = True

    def _record_drop(self) -> None:
        unawaited = self._raced or self._activity.on_cancel == "abandon"
        detail = events.UNAWAITED if unawaited else None
        self.engine.record(events.DROPPED, self.number, self._kind, detail)

    def stop(self, timed_out: bool) -> bool:
        if self._activity.on_cancel == "abandon":
            return super().stop(timed_out)
        if not self._stopping:
            self._stopping = True
            self._record_drop()
        return False

    def _error(self, outcome: Outcome, body: bytes) -> BaseException | None:
        if self._stopping or outcome == writes.CANCELLED:
            return Cancelled()
        if outcome == writes.OK:
            return None
        declared = self._declared(body, self._activity.raises)
        return declared or ActivityFailed(f"activity {self._name}", *read_error(body))

    def _value(self, outcome: Outcome, body: bytes) -> Any:
        if self.engine.definition.is_job and self.engine.rules_version > 1:
            return Encoded(body)
        return self._activity.signature.decode_result(body)

    def describe(self) -> tuple[str, str, int | None]:
        return events.ACTIVITY, self._name, None


class Remote(Work[T_co]):
    """Addressed to another actor, whose id is in the detail."""

    __slots__ = ("decode", "raises")
    detail: Target
    decode: Callable[[bytes], Any]
    raises: tuple[type[Exception], ...]

    def open(self) -> None:
        engine, method, payload = self.engine, self.engine.method, self.release()
        if self._kind in (events.CALL, events.SPAWN):
            engine.issued += _PER_ACTOR
        if not self.detail["id"]:
            id = automatic_id(self._name, engine.now, engine.derive(engine.ops + 1))
            self.detail = self.detail | {"id": id}
        if self._kind in _DEPENDENT:
            if method is not None and method.held and (error := method.save()) is not None:
                return self.complete(None, error)
            engine.dependencies = engine.dependencies or {}
            engine.dependencies[engine.ops + 1] = self
        elif method is not None and engine.rules_version > 1 and self._kind != events.CANCEL:
            self.detail = method.hold(engine.ops + 1, self._kind, self._name, self.detail, payload)
        engine.working += 1
        engine.record(self._kind, self.register(), self._name, self.detail, payload)

    def _close(self) -> None:
        super()._close()
        if self._kind in _DEPENDENT:
            del self.engine.dependencies[self.number]

    @property
    def channel(self) -> str:
        """The one on which it has a request open. A call has none."""
        return {events.ASK: self._name, events.AWAIT: ENDING}.get(self._kind, "")

    def _record_drop(self) -> None:
        # A send, spawn or cancel cannot be taken back, so it is not recorded as dropped.
        if self._kind == events.CALL:
            self.engine.record(events.DROPPED, self.number, self._kind, self.detail["id"])
        elif self._kind in _DEPENDENT:
            detail = self.detail | {"channel": self.channel}
            self.engine.record(events.DROPPED, self.number, self._kind, detail)

    def _error(self, outcome: Outcome, body: bytes) -> BaseException | None:
        id = self.detail["id"]
        if outcome is writes.OK:
            return None
        if self._kind == events.ASK:
            declared = self._declared(body, self.raises) if outcome == writes.ERROR else None
            return declared or reply_error(id, outcome, body)
        if outcome == writes.EXISTS and self.detail.get("exist_ok"):
            return None
        if outcome == writes.ENDED and self._kind == events.CANCEL:
            return None
        if self.engine.method is not None:
            self.engine.method.discard(self.number)
        return error_of(id, outcome, body)

    def _value(self, outcome: Outcome, body: bytes) -> Any:
        if self._kind in (events.SEND, events.CANCEL):
            return outcome == writes.OK
        return self.detail["id"] if self._kind == events.SPAWN else self.decode(body)

    def describe(self) -> tuple[str, str, int | None]:
        return _DEPENDENT.get(self._kind, self._kind), self.detail["id"], None
