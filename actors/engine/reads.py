"""Operations that wait on the mailbox."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from perdure.engine.checks import check_payload
from perdure.engine.forgotten import is_statement
from perdure.engine.mistakes import forgotten_await
from perdure.engine.op import Operation, T_co
from perdure.journal import codec, events, writes
from perdure.journal.details import batch_of, text_of
from perdure.journal.errors import JournalMismatch, PayloadError, UsageError
from perdure.journal.events import Event
from perdure.journal.failures import encode_error
from perdure.mailbox.envelope import QUEUE, SIGNAL
from perdure.mailbox.groups import Group, Groups

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation

_CLASH = (
    "while a gather has bare reads open on a queue, a read outside it cannot ask that queue for "
    "another type: it could not get past their messages. Use two queues, or read a union in a loop"
)
_NOT_A_REQUEST = "it was read with receive, not receive_request"
_MISFIT = "it no longer fits the type of its read"
_log = logging.getLogger("perdure")


class Listener(Operation[T_co]):
    """Waits for something on one channel that fits a type."""

    __slots__ = ("channel", "decode", "misfit", "fitted", "decoded")
    optional: bool = False

    def __init__(self, engine: Incarnation, channel: str, decode: Callable[[bytes], Any]) -> None:
        self.engine = engine
        self.used = False
        self.channel = channel
        self.decode = decode
        self.fitted: bytes | None = None

    def fits(self, payload: bytes) -> bool:
        """Whether the payload fits the type. The value is kept, so a message is decoded once."""
        if payload is not self.fitted:
            try:
                self.decoded = self.decode(payload)
            except PayloadError as error:
                self.misfit = str(error)
                return False
            self.fitted = payload
        return True

    def is_early(self, time: int, position: int) -> bool:
        """Whether what arrived then came too early to answer this wait."""
        return False

    def describe(self) -> tuple[str, str, int | None]:
        return self.answers[0], self.channel[len(QUEUE) :], None


class SignalWait(Listener[T_co]):
    __slots__ = ("late", "fresh", "_opened_by", "_opened_at")
    answers = (events.SIGNAL,)
    late: bool
    fresh: bool

    def __del__(self) -> None:
        # Dropping a wait is allowed, so only warn, and only if the call was a whole statement.
        if not self.used and self.engine.running and self.engine.recording is None:
            frame = sys._getframe().f_back
            if frame is not None and is_statement(frame, "wait_signal"):
                mistake = forgotten_await(frame.f_code.co_filename, frame.f_lineno)
                id = self.engine.id
                _log.warning("actor %r: %s", id, mistake, extra={"actor_id": id})

    def open(self) -> None:
        engine = self.engine
        self._opened_by, self._opened_at = engine.inputs, engine.frontier
        engine.has_fresh_waits |= self.fresh
        self.register()
        engine.waits.open(self)

    def stop(self, timed_out: bool) -> bool:
        del self.engine.open[self.number]
        # A timer that fired before this wait opened does not count as its timeout.
        waited = self.engine.inputs != self._opened_by
        self.engine.waits.close(self, timed_out and waited and not self.late)
        return True

    def is_early(self, time: int, position: int) -> bool:
        return self.fresh and (time, position) <= self._opened_at

    def accept(self, event: Event) -> None:
        """The signal is addressed to the oldest wait that it fits, and wakes the others too."""
        if SIGNAL + event.name != self.channel or not self.fits(event.payload):
            raise JournalMismatch("it does not fit the wait that is open now")
        engine = self.engine
        for wait in list(engine.waits.readers[self.channel]):
            if wait.number in engine.open and (
                wait is self
                or (not wait.is_early(event.arrived, event.position) and wait.fits(event.payload))
            ):
                wait.stop(False)
                wait.complete(wait.decoded)


def _clash(plain: object, grouped: object) -> bool:
    """Whether a read with one decoder could bury a message that a group's read waits to take."""
    return plain is not grouped and plain is not codec.untyped


class Read(Listener[T_co]):
    __slots__ = ("group",)
    answers: ClassVar[tuple[str, ...]] = (events.MESSAGE,)
    can_reply: ClassVar[bool] = False

    def bare_read(self) -> Read[Any] | None:
        return self

    def holds_read(self) -> bool:
        return True

    def open(self) -> None:
        engine = self.engine
        self.group: Group[Listener[Any]] | None = None
        if engine.groups:
            for grouped in engine.groups.types.get(self.channel, ()):
                if _clash(self.decode, grouped):
                    return self.complete(None, UsageError(_CLASH))
        self.register()
        engine.waits.open(self)
        if self.optional:
            engine.add_deadline(engine.now, self.number)

    def open_in(self, group: Group[Listener[Any]]) -> None:
        engine = self.engine
        self.group = group
        others = engine.waits.readers.get(self.channel, ())
        if any(_clash(other.decode, self.decode) for other in others):
            return self.complete(None, UsageError(_CLASH))
        self.register()
        engine.groups = engine.groups or Groups(engine.waits.mailbox)
        engine.groups.add(group, self, engine.now)

    def stop(self, timed_out: bool) -> bool:
        engine = self.engine
        del engine.open[self.number]
        if self.group is None or engine.groups is None:
            engine.waits.close(self)
        else:
            engine.groups.remove(self.group, self)
        return True

    def accept(self, event: Event) -> None:
        if QUEUE + event.name != self.channel:
            raise JournalMismatch(f"the code reads {self.channel[len(QUEUE) :]!r} instead")
        value = self._read(event)
        self.stop(False)
        self.waiter.resume(self, value, None)

    def _read(self, event: Event) -> Any:
        payload = event.payload
        try:
            value = self.decoded if payload is self.fitted else self.decode(payload)
        except PayloadError as error:
            raise JournalMismatch(f"{_MISFIT}: {error}") from None
        if event.detail and not self.can_reply:
            self.engine.refuse_ask(text_of(event), event.position, _NOT_A_REQUEST)
        return value


class TryRead(Read[T_co]):
    __slots__ = ("default",)
    answers = (events.MESSAGE, events.EMPTY)
    optional = True
    default: Any

    def _read(self, event: Event) -> Any:
        return self.default if event.kind == events.EMPTY else super()._read(event)


class ReadMany(Read[T_co]):
    __slots__ = ("limit", "within", "values")
    answers = (events.MESSAGES,)
    limit: int
    within: int  # How long after its first message's arrival it may wait for more.
    values: list[Any] | None  # Decoded while they were chosen.

    def _read(self, event: Event) -> Any:
        for ticket in batch_of(event)["tickets"]:
            self.engine.refuse_ask(ticket, event.position, _NOT_A_REQUEST)
        if self.values is not None:
            return self.values
        try:
            return list(map(self.decode, event.payload.split(codec.SEPARATOR)))
        except PayloadError as error:
            raise JournalMismatch(f"{_MISFIT}: {error}") from None

    def describe(self) -> tuple[str, str, int | None]:
        return events.MESSAGE, self.channel[len(QUEUE) :], None


class ReadRequest(Read[T_co]):
    __slots__ = ()
    can_reply = True

    def _read(self, event: Event) -> Any:
        return Request(self.engine, event, super()._read(event))


class Request(Generic[T_co]):
    """A message whose sender may be waiting for an answer. Answer it once."""

    __slots__ = ("value", "_engine", "_event", "_answered")

    def __init__(self, engine: Incarnation, event: Event, value: T_co) -> None:
        self.value = value
        self._engine = engine
        self._event = event
        self._answered = False
        if event.detail:
            engine.requests = engine.requests or {}
            engine.requests[event.position] = text_of(event)

    def reply(self, value: Any = None, type: Any = Any) -> None:
        """Answer the asker. If the message came by `send`, there is nobody to tell."""
        payload = codec.encode(value, type)
        check_payload(self._engine, "the reply", payload)
        self._answer(writes.OK, payload)

    def fail(self, error: Exception, raises: tuple[type[Exception], ...] = ()) -> None:
        """Raise `AskFailed` in the asker. If the message came by `send`, make it a dead letter.

        An error of a class in `raises` is raised as itself in an asker that declares it too.
        """
        fail(self, error, raises)

    def _answer(self, outcome: writes.Outcome, payload: bytes) -> None:
        if self._answered:
            raise UsageError("this request has already been answered")
        self._answered = True
        position = self._event.position
        if position in self._engine.requests:
            ticket = self._engine.requests.pop(position)
            self._engine.record(events.REPLY, 0, outcome, ticket, payload, position)


def reply_encoded(request: Request[Any], payload: bytes) -> None:
    """As `request.reply`, for a value that has been encoded and checked."""
    request._answer(writes.OK, payload)


def fail(
    request: Request[Any],
    error: Exception,
    raises: tuple[type[Exception], ...],
    final: bool = False,
) -> None:
    """As `request.fail`. A `final` dead letter is one that `redrive` leaves alone."""
    request._engine.require_running()
    described = encode_error(error, raises)
    request._answer(writes.ERROR, described)
    if not request._event.detail:
        request._engine.reject(request._event, described, final)


def payload_of(request: Request[Any]) -> bytes:
    return request._event.payload
