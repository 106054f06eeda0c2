"""One run of an actor's function, as a function of its events.

`apply` is the only way in, live or in replay. It hands an input to the operation that waits for
it, then runs the fibers, first in first out, until all are blocked. Their commands go
to `record`, which appends to the turn's buffer when live and checks the journal in replay.
"""

import contextvars
import logging
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from heapq import heapify, heappop, heappush
from typing import Any, NoReturn

from perdure.definitions.actor import Actor
from perdure.definitions.catalog import Catalog
from perdure.definitions.places import INSIDE_ACTOR, here, where
from perdure.engine import mistakes
from perdure.engine.checks import check_payload
from perdure.engine.combinators import Race
from perdure.engine.context import Context
from perdure.engine.evolving import payloads_agree
from perdure.engine.fiber import Fiber, Timeout
from perdure.engine.forgotten import Unawaited, place
from perdure.engine.kv import Entries
from perdure.engine.method import Method
from perdure.engine.op import Operation
from perdure.engine.reads import Listener
from perdure.engine.recording import Recording
from perdure.engine.task import RunningTask
from perdure.engine.turn_buffer import TurnBuffer
from perdure.engine.work import Encoded, Remote, Timer
from perdure.journal import codec, events, writes
from perdure.journal.details import Burial, Detail, burial_of, cut_of, opening_of, start_of
from perdure.journal.errors import Cancelled, JournalMismatch, PayloadError, UsageError
from perdure.journal.events import Event, new_event
from perdure.journal.failures import decisive, encode_error, read_error
from perdure.journal.limits import MAX_OPERATIONS, Limits
from perdure.journal.notices import Advice
from perdure.journal.signature import Signature
from perdure.mailbox.envelope import QUEUE
from perdure.mailbox.groups import Groups
from perdure.mailbox.mailbox import Mailbox
from perdure.mailbox.waits import LATE, UNUSED, Waits

# Commands that start nothing and answer nobody.
_NOT_URGENT = frozenset(
    (events.TIMER, events.WON, events.KV_SET, events.KV_DELETE, events.STATUS, events.CHECKPOINT)
)
_PARTLY_DONE = "the method had already committed part of its work, so redrive leaves it alone"
_MOST_UNWINDS = 100
_MOST_ISSUED = 4 << 20  # Bytes, which is about 1,000 small commands.
_PER_COMMAND = 4096
_log = logging.getLogger("perdure")
_BLANK = contextvars.Context()
_BLANK.run(INSIDE_ACTOR.set, True)


class Restart(BaseException):
    """Unwinds the root for `continue_as_new` or `checkpoint`."""

    def __init__(self, kind: str, arguments: bytes) -> None:
        self.kind = kind
        self.arguments = arguments


@dataclass(frozen=True)
class EngineConfig:
    """The worker's code, limits and policy. Only the catalog bears on what replay gives."""

    catalog: Catalog
    limits: Limits
    should_continue: Callable[[str, int, int], bool]
    extend_step: Callable[[], None] = lambda: None  # Asks for more time for the current step.


class Incarnation:
    __slots__ = (
        "id", "number", "definition", "opening", "kv", "buffer", "config", "recording",
        "inputs", "now", "frontier", "by_timer", "ops", "open", "waits", "groups", "deadlines",
        "finished", "races", "working", "root", "current", "fibers", "tasks", "ready", "cleaning",
        "requests", "checks", "status_checks", "good_name", "prior_name", "unwinds", "unawaited",
        "running", "dead", "fault", "ending", "closing", "cancel_is_next", "method",
        "rules_version", "flush_kv", "has_fresh_waits", "dependencies", "watching", "advice",
        "last_arguments", "issued", "paused", "shared", "has_slow_reads", "closed", "label_keys",
        "cause", "good_target", "made",
    )  # fmt: skip

    root: Fiber[Any]
    current: Fiber[Any]
    cause: int  # Once it has failed, the input that led to that.

    def __init__(
        self,
        id: str,
        number: int,
        definition: Actor[..., Any],
        opening: Event,
        mailbox: Mailbox,
        kv: Entries,
        buffer: TurnBuffer,
        config: EngineConfig,
    ) -> None:
        self.id = id
        self.number = number
        self.definition = definition
        self.opening = opening
        self.kv = kv
        self.buffer = buffer
        self.config = config
        self.recording: Recording | None = None  # Set while replaying.

        self.rules_version = events.NEWEST_RULES  # Those under which it started.
        self.flush_kv: Callable[[], None] | None = None  # Set while a KV value may be changed.
        self.inputs = 0
        self.now = opening.at
        self.by_timer = False  # Whether a timer caused what is happening now.
        given = opening_of(opening)
        time, position = given.get("frontier", (0, 0))
        self.frontier = (time, position)  # Of the latest input's arrival.
        self.ops = given.get("ops", 0)
        self.open: dict[int, Operation[Any]] = {}
        self.waits: Waits[Listener[Any]] = Waits(mailbox, given.get("timed_out", ()))
        # Streams, the latest last.
        self.closed = dict.fromkeys(given["closed"]) if "closed" in given else UNUSED
        self.has_fresh_waits = False
        self.has_slow_reads = False  # Some `receive_many` has had a `within`.
        self.groups: Groups[Listener[Any]] | None = None  # Made when first needed.
        self.deadlines: list[tuple[int, int]] = []  # A heap of time and operation.
        # Tasks in a race that were done before it began, with the frontier when they finished.
        self.finished: dict[int, tuple[int, int]] = UNUSED
        self.races = 0
        self.working = 0  # Open operations that await a result.
        self.dependencies: dict[int, Remote[Any]] = UNUSED  # Those that are asks and calls.
        self.watching = 0  # Open waits for a newer version.

        self.fibers: dict[Fiber[Any], None] = {}
        self.tasks: dict[RunningTask[Any], None] = UNUSED
        self.ready: list[tuple[Callable[[Any, Any], None], Any, BaseException | None]] = []
        self.issued = 0  # The weight of the commands that the current input has caused.
        self.made = 0  # The operations that it has caused to be made.
        self.paused = False  # `ready` waits for the next turn.
        self.shared: dict[bytes, bytes] = UNUSED  # Large values of operations made for this input.
        self.cleaning = 0  # Fibers that were cancelled and have not ended.
        self.requests: dict[int, str] = UNUSED  # Tickets not yet answered, by position.

        self.method: Method | None = None  # Set while a method of an entity runs.
        self.label_keys: set[str] | None = None  # Those that the actor has, if any.
        self.advice: Advice | None = None
        self.last_arguments: Callable[[], bytes] | None = None  # If clean-up can change them.

        self.checks = self.status_checks = 0  # See `checks`.
        # The last two names to pass; at first, what none can be.
        self.good_name: object = Incarnation
        self.prior_name: object = Incarnation
        self.good_target: object = None  # The last definition to have no namesake.
        self.unwinds = 0
        # A cancel was waiting at the start, so no operation opens until the cancel is applied.
        self.cancel_is_next = False
        self.unawaited = Unawaited()
        self.running = self.dead = False
        self.fault: BaseException | None = None
        self.ending: tuple[str, bytes] | None = None  # The root has ended; tasks may not have.
        self.closing: Event | None = None  # The last event: terminal, or a checkpoint.

    def apply(self, event: Event) -> None:
        """Apply one input. An exception is the actor's bug, and leaves this object unusable."""
        kind, number, _, now, arrived, position, _, _ = event
        if kind in events.INPUTS:
            self.inputs += 1
            self.by_timer = False
        elif kind in events.CUTS:
            return self._go_on_after(event)
        self.now = now
        if (arrival := (arrived, position)) > self.frontier:
            self.frontier = arrival
        self.running, self.paused = True, False
        self.issued = self.made = 0
        try:
            op = self.open.get(number)
            if op is None or kind not in op.answers:
                self._accept(event)
            elif self.rules_version == 1:  # The root's context tells the codec the format.
                self.root.context.copy().run(op.accept, event)
            else:
                op.accept(event)
            self._run()
            if self.ending is not None and not self.dead and not self.paused:
                self._close_if_done(self.ending)
        except JournalMismatch as mismatch:
            if self.recording is None:
                raise PayloadError(f"a {kind} arrived, but {mismatch}") from None
            waiting = mistakes.suspended(self.root.coroutine) if self.fibers else ()
            raise self.recording.explain(str(mismatch), where(waiting)) from None
        except mistakes.Halt:
            pass
        finally:
            self.running, self.shared = False, UNUSED
        if self.fault is not None:
            raise self.fault

    def _go_on_after(self, repair: Event) -> None:
        """A retry starts afresh the timers that could cut its work short."""
        self.ops, self.now = max(self.ops, cut_of(repair)["ops"]), max(self.now, repair.at)
        if repair.kind == events.RETRIED:
            timers = (op for op in self.open.values() if isinstance(op, Timer))
            limits = [timer for timer in timers if isinstance(timer.waiter, Timeout | Race)]
            times = {op: time for time, op in self.deadlines} | {
                t.number: t.restart() for t in limits
            }
            self.deadlines = sorted((time, op) for op, time in times.items())

    def replay(self, inputs: int) -> bool:
        """Apply up to so many recorded inputs, and return True once none are left."""
        if (recording := self.recording) is None:
            return True
        for _ in range(inputs):
            cursor = recording.cursor
            if cursor < len(recording.events):
                recording.cursor = cursor + 1
                self.apply(recording.events[cursor])
                if self.paused:
                    break
            elif not recording.advance():
                self.recording = None
                return True
        return False

    def _accept(self, event: Event) -> None:
        if event.kind == events.STARTED and self.inputs == 1:
            self.cancel_is_next = "cancelled" in start_of(event)
            self.rules_version = start_of(event)["rules"]
            context = _BLANK.copy()
            if self.rules_version == 1:
                context.run(codec.FORMAT_1.set, True)
            args, kwargs = context.run(self.definition.signature.decode, self.opening.payload)
            if not (self.definition.is_entity or self.definition.is_job):  # Those keep all fields.
                self.prefer_known_fields(self.definition.signature, self.opening.payload)
            coroutine = self.definition.function(Context(self), *args, **kwargs)
            self.root = Fiber(self, coroutine, context)
            self.root.waiter = self
            self.root.open()
        elif event.kind == events.CANCEL_REQUESTED and not self.dead:
            reason = codec.plain(event.payload) if event.payload else "its parent cancelled it"
            self.cancel_is_next = False
            paused, self.ready = self.ready, []
            self.root.cancel(reason, False)
            if paused:  # What a pause has left goes last, as the cancel may stop it.
                self._run()
                self.ready += paused
        elif event.kind == events.DEAD_LETTER:
            if ticket := burial_of(event)["ticket"]:
                self.refuse_ask(ticket, event.position, burial_of(event)["reason"])
            elif self.recording is None and burial_of(event)["reason"] == LATE:
                message, name = "actor %r: the signal %r is a dead letter: %s", event.name[2:]
                _log.warning(message, self.id, name, LATE, extra={"actor_id": self.id})
        elif event.kind != events.RESUMED:
            waits = [" ".join(filter(None, op.describe()[:2])) for op in self.open.values()]
            raise JournalMismatch(f"the code waits for {', '.join(waits[:5]) or 'nothing'}")

    def _run(self) -> None:
        ready, done = self.ready, 0
        for step, value, error in ready:  # Steps append to the list.
            step(value, error)
            done += 1  # noqa: SIM113 (`enumerate` costs more than the usual one step)
            if done < len(ready) and self.must_pause():
                del ready[:done]
                return
        ready.clear()
        if self.flush_kv is not None and not self.dead:
            self.flush_kv()
        if self.method is not None and self.method.held and not self.dead:
            self.method.save_if_waiting()
            if self.ready:
                self._run()
        if self.unawaited.origin:
            self.halt_forgotten()

    def must_pause(self) -> bool:
        """Whether to leave what is ready for the next turn, so that no turn is huge.

        Only commands add to `issued`, so a pause comes at the first chance after the command
        before it, in replay too.
        """
        if not self.paused and (self.recording is not None or self.issued > _MOST_ISSUED):
            if self.recording is not None:
                self.paused = self.recording.is_at(events.PAUSED)
            else:  # An entity's method commits what it holds in one turn.
                self.paused = not (self.dead or (self.method is not None and self.method.held))
            if self.paused:
                self.record(events.PAUSED)
        return self.paused

    # What user code does

    def note_many_operations(self) -> None:
        """Give more time to a step that makes them, unless it seems endless."""
        if self.made >= MAX_OPERATIONS and self.recording is None:
            self.halt(mistakes.too_many_operations(self.made, here()))
        self.config.extend_step()

    def record(
        self,
        kind: str,
        op: int = 0,
        name: str = "",
        detail: Detail = None,
        payload: bytes = b"",
        position: int = 0,
    ) -> None:
        if self.dead:
            return
        command = new_event((kind, op, name, 0, 0, position, detail, payload))
        if self.recording is None:
            self.buffer.fresh.append(command)
            if op and kind != events.REFUSED:
                self.issued += len(payload) + _PER_COMMAND
            if kind not in _NOT_URGENT and (kind != events.DROPPED or name != events.TIMER):
                self.buffer.urgent = True
            return
        try:
            self.recording.expect(command, self._payloads_agree)
        except JournalMismatch as mismatch:
            coroutine: Any = self.current.coroutine
            blocked = mistakes.suspended(coroutine)
            place = here() if coroutine.cr_running else where(blocked)
            self.halt(self.recording.explain(str(mismatch), place))

    def _payloads_agree(self, recorded: bytes, command: Event) -> bool:
        return payloads_agree(self.config.catalog, self.definition, recorded, command)

    def decide(self, kind: str, name: str, live: Callable[[], bool]) -> bool:
        """A yes or no that replay takes from the journal. Only a yes is recorded."""
        self.require_running()
        if self.recording is not None:
            return self.recording.decided(kind, name)
        if decision := live():
            self.record(kind, 0, name)
        return decision

    def refuse_ask(self, ticket: str, position: int, reason: str) -> None:
        self.record(events.REPLY, 0, writes.NO_REPLY + reason, ticket, b"", position)

    def reject(self, message: Event, error: bytes, final: bool) -> None:
        reason = "{}: {}".format(*read_error(error))
        detail: Burial = {"reason": reason, "ticket": "", "arrived": message.arrived}
        if final:
            detail["reason"], detail["final"] = f"{reason} ({_PARTLY_DONE})", True
        channel = QUEUE + message.name
        self.record(events.REJECTED, 0, channel, detail, message.payload, message.position)

    def derive(self, label: object) -> str:
        """Hex digits that are unique to this spawn, incarnation and label."""
        return derive(opening_of(self.opening)["seed"], label)

    def add_deadline(self, time: int, op: int) -> None:
        if len(self.deadlines) > 2 * len(self.open) + 32:
            self.deadlines = [entry for entry in self.deadlines if entry[1] in self.open]
            heapify(self.deadlines)
        heappush(self.deadlines, (time, op))

    def next_deadline(self) -> tuple[int, int] | None:
        deadlines = self.deadlines
        while deadlines and deadlines[0][1] not in self.open:
            heappop(deadlines)
        return deadlines[0] if deadlines else None

    # Errors

    def is_bug(self, error: BaseException) -> bool:
        expected = isinstance(error, Cancelled | Restart)
        return not expected and not mistakes.is_failure(error, self.definition.raises)

    def report_unawaited(self, error: BaseException | None) -> None:
        """Log an error that no code is waiting for, or stall the actor if it is a bug."""
        if error is None or isinstance(error, Cancelled):
            return
        if self.is_bug(error):
            self.halt(mistakes.diagnose(error))
        if self.recording is None:
            message = "actor %r: a task failed while nothing awaited it: %r"
            _log.warning(message, self.id, error, extra={"actor_id": self.id})

    def halt(self, fault: BaseException) -> NoReturn:
        self.fault = self.fault or fault
        self.running, self.dead = False, True
        raise mistakes.Halt

    def prefer_another_worker(self, error: Exception) -> None:
        """Stop before the current input and offer the actor to others, unless they have tried."""
        if self.advice is not None and (self.advice.last_resort or self.advice.refused):
            self.advice.last_resort = False
        else:
            self.halt(mistakes.BetterElsewhere(str(error)))

    def prefer_known_fields(self, signature: Signature, arguments: bytes) -> None:
        try:
            signature.require_known_fields(arguments)
        except PayloadError as error:
            self.prefer_another_worker(error)

    def halt_forgotten(self) -> NoReturn:
        self.halt(mistakes.forgotten_await(*place(self.unawaited.origin)))

    def require_no_fault(self) -> None:
        if self.fault is not None:
            raise mistakes.Halt

    def require_running(self) -> None:
        if self.dead:
            # Unwind `finally` and `except` blocks without letting them do anything. A loop that
            # swallows everything would spin, so in the end return and let it reach an await.
            self.unwinds += 1
            if self.unwinds < _MOST_UNWINDS:
                raise GeneratorExit
        elif not self.running:
            raise UsageError(f"the ctx of actor {self.id!r} was used outside that actor's own code")

    # Ending

    @property
    def cancellable(self) -> bool:
        return self.ending is None and not self.root.cancelled

    def restart(self, kind: str, arguments: bytes) -> NoReturn:
        """Unwind the root for a continue-as-new or a checkpoint."""
        if self.current is not self.root:
            raise UsageError(
                "only the actor's own function can start it afresh, not a task or a branch. "
                "Return from the branch first"
            )
        raise Restart(kind, arguments)

    def resume(self, root: Operation[Any], value: Any, error: BaseException | None) -> None:
        if isinstance(error, BaseExceptionGroup) and error.split((Cancelled, Restart))[1] is None:
            error = decisive(error)  # As `except*` leaves it.
        if type(value) is Encoded:
            self.ending = (events.COMPLETED, value.payload)
        elif error is None:
            try:
                result = self.root.context.run(self.definition.signature.encode_result, value)
                self.ending = (events.COMPLETED, result)
                check_payload(self, "the result", self.ending[1])
            except PayloadError as unfit:
                self.halt(unfit)
        elif isinstance(error, Restart):
            self.ending = (error.kind, error.arguments)
        elif isinstance(error, Cancelled):
            if not self.root.cancelled:
                self.halt(mistakes.stray_cancel(error))
            self.ending = (events.CANCELLED, codec.encode(error.reason))
        elif self.is_bug(error):
            self.halt(mistakes.diagnose(error))
        else:
            self.ending = (events.FAILED, encode_error(error))
            self.cause = mistakes.cause_of(error, self.inputs)
        self.ready.append((self._cancel_tasks, None, None))

    def _cancel_tasks(self, value: None = None, error: None = None) -> None:
        for task in list(self.tasks):
            task.cancel()

    def _close_if_done(self, ending: tuple[str, bytes]) -> None:
        while self.tasks and not self.cleaning and any(not task.cancelled for task in self.tasks):
            self._cancel_tasks()  # Those that clean-up code started and left.
            self._run()
        if self.cleaning or self.paused:
            return
        if self.fibers:  # Branches that were made and never started.
            self._discard_fibers()
        kind, payload = ending
        if kind in (events.CONTINUED, events.CHECKPOINT):
            payload = payload if self.last_arguments is None else self.last_arguments()
            for position, ticket in self.requests.items():
                self.refuse_ask(ticket, position, "it started afresh without answering")
        self.record(kind, 0, "", self.cause if kind == events.FAILED else None, payload)
        self.closing = new_event((kind, 0, "", 0, 0, 0, None, payload))
        self.dead = True
        self.waits.mailbox.on_mail = None
        del self.root, self.current  # Break the cycles, so that no garbage collection is needed.

    def close(self) -> None:
        """Unwind every coroutine, quietly."""
        self.running, self.dead = False, True
        self._discard_fibers()

    def _discard_fibers(self) -> None:
        for fiber in list(self.fibers):
            fiber.discard()


def derive(seed: str, label: object) -> str:
    return blake2b(f"{seed} {label}".encode(), digest_size=16).hexdigest()
