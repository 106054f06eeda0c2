"""An actor in memory: replaying it, stepping it, and making a `Turn` of what it did."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from operator import attrgetter
from sys import intern
from typing import Final, Literal

import orjson

from perdure.definitions.routes import actor_route
from perdure.engine import waiting
from perdure.engine.chooser import Chooser
from perdure.engine.effects import Effects, TurnOutputs
from perdure.engine.incarnation import EngineConfig, Incarnation, derive
from perdure.engine.kv import Entries
from perdure.engine.local_results import LocalResults
from perdure.engine.mistakes import BetterElsewhere, Interrupt, origin_of
from perdure.engine.recording import Recording, arguments_in, latest_run, read_turns
from perdure.engine.turn_buffer import TurnBuffer
from perdure.journal import events
from perdure.journal.details import Opening, Start, batch_of, opening_of
from perdure.journal.events import Event, new_event, pack
from perdure.journal.failures import describe, encode_error, with_culprit, with_origin
from perdure.journal.notices import Claimed
from perdure.journal.repairs import cuts_in, without_abandoned
from perdure.journal.rows import POISON_AT
from perdure.journal.time import CLOCK_STEP
from perdure.journal.writes import Continue, Dependency, End, Turn, Withdrawal
from perdure.mailbox.envelope import (
    CANCEL,
    QUEUE,
    RESULTS,
    SIGNAL,
    WITHDRAWALS,
    Envelope,
)
from perdure.mailbox.mailbox import Mailbox
from perdure.mailbox.waits import UNUSED

_EVENTS_PER_TURN: Final = 4000
_TURN_BYTES: Final = 4 << 20  # With each command weighed as in `Incarnation.issued`.
_REPLAY_STRIDE: Final = 200  # Inputs between looks at the clock.
_MOST_DEFERRED: Final = 32  # A turn with this many events is not deferred.
_CARRIED_CLOSED: Final = 100  # The most closed streams that a fresh start remembers.
_OWN_TRAFFIC: Final = frozenset({RESULTS, CANCEL, WITHDRAWALS})
_NO_OUTPUTS: Final[TurnOutputs] = ([], None, [], None)
_claim_of: Final = attrgetter("address", "claim")


class Phase(Enum):
    LOADING = auto()  # The actor has been claimed, and its journal is still unread.
    REPLAYING = auto()
    UNSTARTED = auto()  # New, or between two runs of its function.
    UNSTARTABLE = auto()  # A cancel waits, and a bug or a limit keeps it from starting.
    LIVE = auto()
    ENDING = auto()  # The next turn ends or stalls the incarnation.


LOADING, REPLAYING, UNSTARTED, UNSTARTABLE, LIVE, ENDING = Phase


class Activation:
    __slots__ = (
        "uid", "id", "name", "incarnation", "version", "number", "unread", "config", "phase",
        "mailbox", "results", "chooser", "effects", "buffer", "kv", "opening", "engine", "claimed",
        "busy", "dirty", "stamp", "ending", "fault", "events", "advice", "withdrawn", "reported",
        "wrote_arguments", "place", "least_op", "label_keys", "size_before",
    )  # fmt: skip

    opening: Event
    kv: Entries
    size_before: int  # Of the incarnation's journal, up to `opening`.

    def __init__(self, claimed: Claimed, config: EngineConfig) -> None:
        row = claimed.actor
        self.uid, self.id, self.name = row.uid, row.id, intern(row.name)
        self.incarnation, self.version, self.number = row.incarnation, row.version, row.turn
        self.unread = row.unread
        self.place = row.priority, row.group_name, row.parent.uid if row.parent else 0
        self.config = config
        self.phase = LOADING
        self.mailbox = Mailbox()
        if row.last:
            self.mailbox.announce(row.last, claimed.channels)
        self.results = LocalResults()
        self.chooser = Chooser(self.mailbox, row.uid, row.incarnation, self.results)
        self.buffer = TurnBuffer()
        self.claimed = claimed  # While loading.
        self.effects: Effects | None = None
        self.engine: Incarnation | None = None  # While a run of its function exists.
        self.busy = True  # The actor could go on without any new input.
        self.dirty = True  # The store may still have the actor marked as runnable.
        self.stamp: tuple[str, int] | None = None  # A new route and version for the next turn.
        self.ending: Continue | End | None = None
        self.fault: BaseException | None = None
        self.events: Sequence[Event] = ()  # Of the turn in flight.
        self.advice = claimed.advice
        self.withdrawn: Sequence[Withdrawal] = ()  # For the next turn.
        self.least_op = 0  # Its next run numbers its operations from here.
        self.label_keys: set[str] | None = None
        self.reported = False  # The store knows which actors it is blocked on.
        self.wrote_arguments = False  # A checkpoint of the next turn has them.

    def deliver(self, envelope: Envelope, room: int) -> None:
        self.dirty = True
        if envelope.channel not in _OWN_TRAFFIC:
            self.unread += envelope.count
        self.mailbox.deliver(envelope, room)

    def step(self, clock: Callable[[], int], until: int) -> int:
        """Run the actor until it is blocked or the clock passes `until`. A bug stalls it.

        Returns about how many bytes that has added to its next turn.
        """
        fresh, taken, in_turn = self.buffer.fresh, self.mailbox.taken, self.results.in_turn
        chooser, channels = self.chooser, self.mailbox.channels
        mark = (0, 0, 0)  # The lengths of those three before the current input.
        size = 0
        self.busy = True
        try:
            if self.phase is LOADING:
                self._load()
            while self.phase is REPLAYING and self.engine is not None:
                if self.engine.replay(_REPLAY_STRIDE):
                    self.phase = LIVE
                elif clock() > until:
                    return 0
            while self.phase is not ENDING:
                now, engine = clock(), self.engine
                if chooser.taking is None:
                    if fresh and (
                        now > until or len(fresh) > _EVENTS_PER_TURN or size > _TURN_BYTES
                    ):
                        return size
                    if WITHDRAWALS in channels and not self._withdraw_asks():
                        break
                    mark = (len(fresh), len(taken), len(in_turn))
                if engine is None:
                    event, engine = self._start(now), self.engine
                else:
                    event = chooser.choose(engine, now)
                if event is None or engine is None:
                    break
                fresh.append(event)
                engine.apply(event)
                size += len(event.payload) + engine.issued
                if engine.closing is not None:
                    self._close(engine, engine.closing)
            self.busy = False
        except (KeyboardInterrupt, Interrupt):
            raise
        except BaseException as error:
            starting = len(fresh) > mark[0] and fresh[mark[0]].kind == events.STARTED
            culprit = _only_message(fresh[mark[0] :])
            origin = self._stored_origin(error)
            del fresh[mark[0] :], taken[mark[1] :]
            self.results.roll_back(mark[2])
            if starting and self.mailbox.unread(CANCEL):  # Cancel it rather than stall it.
                self.close()
                self.engine, self.phase = None, UNSTARTABLE
            else:
                self.fault, self.phase = error, ENDING
                described = with_origin(with_culprit(encode_error(error), culprit), origin)
                self.ending = End("stalled", described, True, isinstance(error, BetterElsewhere))
        return size

    def _stored_origin(self, error: BaseException) -> int | None:
        """The input that raised the bug, if the journal has gone on from there."""
        if (engine := self.engine) is None:
            return None
        origin = min(origin_of(error) or engine.inputs, engine.inputs)
        return origin if origin < engine.inputs or self.phase is REPLAYING else None

    def _withdraw_asks(self) -> bool:
        """Drop the asks that were withdrawn. Returns False if their list must be fetched first."""
        mailbox, withdrawn = self.mailbox, [*self.withdrawn]
        while (channel := mailbox.unread(WITHDRAWALS)) and channel.count:
            withdrawal = Withdrawal(*orjson.loads(mailbox.take(channel)))
            if mailbox.remove(withdrawal.channel, withdrawal.position):
                withdrawn.append(withdrawal)
        self.withdrawn = withdrawn
        if channel:
            mailbox.missing[channel] = None
        return channel is None

    def _load(self) -> None:
        claimed, row = self.claimed, self.claimed.actor
        del self.claimed
        if row.crashes >= POISON_AT:
            message = f"{row.crashes} workers died or hung while they were running it"
            return self._end("failed", describe("Poisoned", message), events.POISONED)
        cuts = cuts_in(claimed.chunks) if row.turn > row.base else []
        unstarted = cuts and not cuts[-1]["started"] and cuts_in(claimed.chunks[-1:])
        if row.labels:
            self.label_keys = set(orjson.loads(row.labels))
        turns = read_turns(claimed.chunks, row.base, row.turn)
        opening, rest = latest_run(first := next(turns))
        arguments = opening.payload or arguments_in(first, claimed.arguments)
        # The opening stays in memory with the actor, so its strings are shared among actors.
        kind, name = intern(opening.kind), intern(opening.name)
        self.opening = new_event((kind, 0, name, *opening[3:-1], arguments))
        detail = opening_of(opening)
        self.buffer.count = detail.get("events", 1)
        self.buffer.size = self.size_before = detail.get("size", 0)
        self.kv = Entries(claimed.kv)
        self.effects = Effects(self.id, self.opening)
        self.phase = UNSTARTED
        if unstarted:  # A repair has taken it back to before its start.
            self.least_op = cuts[-1]["ops"]
            for turn in chain([rest], turns):
                self.buffer.account(turn)
        elif rest or row.turn > row.base:
            self.engine, self.phase = self._new_engine(self.version), REPLAYING
            replayed = _accounted(chain([rest], turns), self.buffer)
            replayed = _followed(
                without_abandoned(replayed, cuts) if cuts else replayed, self.effects
            )
            self.engine.recording = Recording(replayed, self.buffer.count + 1)
        elif CANCEL in self.mailbox.channels and not row.is_admitted and not row.turn:
            limited = self.config.catalog.newest(self.name).quota is not None
            self.phase = UNSTARTABLE if limited else UNSTARTED

    def _new_engine(self, version: int) -> Incarnation:
        definition = self.config.catalog.actors[self.name][version]
        parts = self.opening, self.mailbox, self.kv, self.buffer, self.config
        engine = Incarnation(self.id, self.incarnation, definition, *parts)
        engine.advice, engine.label_keys = self.advice, self.label_keys
        if self.least_op:
            engine.ops, self.least_op = self.least_op, 0
        return engine

    def _start(self, now: int) -> Event | None:
        detail = opening_of(self.opening)
        # A new actor does not take its time from a spawner whose clock was wrong.
        if self.opening.at <= now + CLOCK_STEP or self.incarnation > 1 or self.version:
            now = max(now, self.opening.at)
        start = detail.get("start", 0)
        if (self.phase is UNSTARTABLE or start) and (channel := self.mailbox.unread(CANCEL)):
            unloaded = not channel.count
            if self.phase is UNSTARTABLE or unloaded or channel.envelopes[0].time < start:
                if (cancel := self.chooser.take_cancel(now)) is not None:
                    self.buffer.fresh.append(cancel)
                    self._end("cancelled", cancel.payload)
                return None
        now = max(now, start)
        version = self.version or max(self.config.catalog.actors[self.name])
        if version < detail.get("version", 1):  # The spawner has newer code. Reroute the actor.
            self.stamp = (actor_route(self.name, detail["version"]), 0)
            return None
        self.engine, self.phase = self._new_engine(version), LIVE
        started: Start = {"version": self.engine.definition.version, "rules": events.NEWEST_RULES}
        if CANCEL in self.mailbox.channels and self.mailbox.unread(CANCEL):
            started["cancelled"] = True
        return new_event((events.STARTED, 0, self.name, now, 0, 0, started, b""))

    def _close(self, engine: Incarnation, closing: Event) -> None:
        """The function has ended: for good, by a checkpoint, or by continuing as new."""
        fresh, self.phase = self.buffer.fresh, ENDING
        if closing.kind not in (events.CHECKPOINT, events.CONTINUED):
            self.ending = End(closing.kind, closing.payload)  # type: ignore[arg-type]
            return
        old = opening_of(self.opening)
        detail: Opening = {"seed": old["seed"], "keys": len(self.kv.by_key)}
        if "trace" in old:
            detail["trace"] = old["trace"]
        if "parent" in old:
            detail["parent"] = old["parent"]
        if "timeout" in old:
            detail["timeout"] = old["timeout"]
        self.label_keys = engine.label_keys
        if engine.closed:
            detail["closed"] = [*engine.closed][-_CARRIED_CLOSED:]
        if timed_out := engine.waits.timed_out():
            detail["timed_out"] = timed_out
        # If an entity's latest input was its call, the next call is later and sets the frontier.
        only_call = engine.inputs <= 2 and engine.frontier != tuple(old.get("frontier", ()))
        if not (engine.definition.is_entity and only_call):
            detail["frontier"] = engine.frontier
        self.engine = None
        if closing.kind == events.CHECKPOINT:
            self.phase, changed = UNSTARTED, closing.payload != self.opening.payload
            self.wrote_arguments |= changed
            self._pin_version(engine)
            opening = (events.CHECKPOINT, 0, "", engine.now, 0, 0, detail)
            self.opening = new_event((*opening, closing.payload))
            fresh[-1] = self.opening if changed else new_event((*opening, b""))
            detail["events"], detail["size"] = self.buffer.measure()
            detail["ops"], self.size_before = engine.ops, detail["size"]
            return
        last, unread = self.mailbox.last, self.unread - _messages(self.mailbox.taken)
        fresh[-1] = closing._replace(position=last, detail=unread)
        detail["seed"] = derive(old["seed"], "next")
        detail["version"] = self.config.catalog.newest(self.name).version
        detail["unread"] = unread
        header = (events.CREATED, 0, self.name, engine.now, 0, last, detail)
        self.opening = Event(*header, closing.payload)
        self.ending, self.size_before = Continue(pack([self.opening])), 0

    def _pin_version(self, engine: Incarnation) -> None:
        if (version := engine.definition.version) != self.version:
            self.version, self.stamp = version, (actor_route(self.name, version), version)

    def _end(self, status: Literal["failed", "cancelled"], payload: bytes, name: str = "") -> None:
        self.buffer.fresh.append(Event(status, name=name, payload=payload))
        self.phase, self.ending = ENDING, End(status, payload)

    def can_defer(self, now: int) -> bool:
        """Whether there are events to store, and neither the actor nor other work awaits them."""
        buffer, results, wake = self.buffer, self.results, self.chooser.wake
        if buffer.urgent or self.busy or self.ending or results.in_turn or results.queued:
            return False
        if self.withdrawn:
            return False
        if 2 * self.unread >= self.config.limits.unread:  # Deferred reads still count as unread.
            return False
        return (
            0 < len(buffer.fresh) < _MOST_DEFERRED
            and not self.mailbox.missing
            and (wake is None or wake > now)
        )

    def turn(self, now: int, force: bool = False) -> Turn | None:
        """What the actor did since its last turn, or None if nothing needs storing."""
        mailbox, engine = self.mailbox, self.engine
        self.events = fresh = self.buffer.drain()
        self.reported &= not fresh
        blocked_on: Sequence[Dependency] = ()
        if self.busy or mailbox.missing or engine is None:
            wake: int | None = now
        else:
            if engine.dependencies and not self.reported and self.ending is None:
                blocked_on = self._blocked_on(engine, now)
            wake = self.chooser.wake
        due = wake is not None and wake <= now
        cancelled = CANCEL in mailbox.channels and mailbox.unread(CANCEL) is not None
        force = force or (cancelled and self.dirty)  # The store pauses its jobs until a turn.
        if not (fresh or mailbox.taken or self.ending or self.stamp or blocked_on):
            asks_the_time = due and not self.busy and not mailbox.missing
            if not asks_the_time and (due or not force):
                return None
        if fresh and engine is not None:
            self._pin_version(engine)
        taken, read = UNUSED, 0
        if mailbox.taken:
            taken = {}
            for name, position, left in mailbox.taken:
                taken[name] = position, left
                read += name not in _OWN_TRAFFIC
            mailbox.taken.clear()
        self.dirty, in_turn, ending = False, self.results.in_turn, self.ending
        undelivered = cancelled and (engine is None or engine.cancellable)
        effects, new_base, changes, status = _NO_OUTPUTS
        size = 0  # About how many bytes of journal and KV its next replay would read.
        if fresh and self.effects is not None:
            effects, new_base, changes, status = self.effects.of(fresh)
            size = len(self.opening.payload) + self.kv.size
            if type(ending) is not Continue:
                size += self.buffer.size - self.size_before
        return Turn(
            self.uid,
            self.number,
            mailbox.last,
            wake,
            pack(fresh) if fresh else b"",
            waiting.waits_of(engine) if engine is not None and ending is None else b"",
            taken,
            read,
            [*map(_claim_of, in_turn)] if in_turn else (),
            effects,
            new_base,
            changes,
            status,
            None if type(ending) is Continue else self.stamp,
            ending,
            due and not fresh,
            self.fault is not None or undelivered,
            not self.wrote_arguments,
            engine is not None and engine.watching > 0,
            self.withdrawn,
            blocked_on,
            size,
        )

    def _blocked_on(self, engine: Incarnation, now: int) -> Sequence[Dependency]:
        """The actors that it waits for, once it has waited only for them for a while."""
        if not waiting.may_be_deadlocked(engine, self.unread):
            return ()
        if now < (due := engine.now + waiting.DEADLOCK_AFTER):
            if self.chooser.wake is None:
                self.chooser.wake = due
            return ()
        self.reported = True
        return waiting.dependencies_of(engine, self.uid)

    def committed(self, turn: Turn, now: int) -> None:
        if turn.chunk:
            self.number += 1
        self.unread -= turn.read
        self.events = self.withdrawn = ()
        self.stamp, self.wrote_arguments = None, False
        if self.advice is not None and turn.chunk:
            self.advice.refused, self.advice.last_resort = None, False
        if type(turn.ending) is Continue:
            self.number += 1
            self.incarnation += 1
            self.version, self.phase, self.ending, self.busy = 0, UNSTARTED, None, True
            self.chooser = Chooser(self.mailbox, self.uid, self.incarnation, self.results)
            self.buffer = TurnBuffer(1, len(self.opening.payload))
            self.effects = Effects(self.id, self.opening)
        self.chooser.horizon = now
        self.chooser.synced = self.engine.now if self.engine else 0

    def close(self) -> None:
        if self.engine is not None:
            self.engine.close()


def _accounted(turns: Iterable[list[Event]], buffer: TurnBuffer) -> Iterator[list[Event]]:
    for turn in turns:
        buffer.account(turn)
        yield turn


def _followed(turns: Iterable[list[Event]], effects: Effects) -> Iterator[list[Event]]:
    for turn in turns:
        effects.follow(turn)
        yield turn


def _messages(taken: list[tuple[str, int, int]]) -> int:
    count = 0
    for name, _, _ in taken:
        count += name not in _OWN_TRAFFIC
    return count


def _only_message(caused: list[Event]) -> tuple[str, int] | None:
    """The channel and position of the message or signal behind these events, if there is one."""
    match [e for e in caused if e.kind in (events.MESSAGE, events.MESSAGES, events.SIGNAL)]:
        case [event] if event.kind != events.MESSAGES or batch_of(event)["count"] == 1:
            return (SIGNAL if event.kind == events.SIGNAL else QUEUE) + event.name, event.position
    return None
