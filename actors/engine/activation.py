"""An actor in memory: replay it, step it, and turn what it did into one value for the store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from sys import intern
from typing import Final

import orjson

from perdure.definitions.routes import actor_route
from perdure.engine.chooser import Chooser
from perdure.engine.effects import Effects
from perdure.engine.incarnation import EngineConfig, Incarnation, derive
from perdure.engine.kv import Entries
from perdure.engine.mistakes import Interrupt
from perdure.engine.recording import Recording, latest_run, read_turns
from perdure.engine.turn_buffer import TurnBuffer
from perdure.journal import events
from perdure.journal.events import Event, new_event, pack
from perdure.journal.failures import describe, encode_error
from perdure.journal.notices import Claimed
from perdure.journal.rows import POISON_AT
from perdure.journal.time import CLOCK_STEP
from perdure.journal.writes import Continue, End, Finish, Turn
from perdure.mailbox.envelope import CANCEL, RESULTS, Envelope, counts_as_unread
from perdure.mailbox.mailbox import Mailbox

_EVENTS_PER_TURN: Final = 4000
_REPLAY_STRIDE: Final = 200  # Inputs between looks at the clock.
_HELD: Final = 32
_WAITS_SHOWN: Final = 20


class Activation:
    __slots__ = (
        "uid", "id", "name", "incarnation", "version", "number", "unread", "rules",
        "mailbox", "chooser", "effects", "buffer", "kv", "opening", "engine", "claimed",
        "results", "applied", "results_to_store", "busy", "dirty", "stamp", "ending", "fault",
        "events", "cancel_before_start",
    )  # fmt: skip

    opening: Event
    kv: Entries

    def __init__(self, claimed: Claimed, rules: EngineConfig) -> None:
        row = claimed.actor
        self.uid, self.id, self.name = row.uid, row.id, intern(row.name)
        self.incarnation, self.version, self.number = row.incarnation, row.version, row.turn
        self.unread = row.unread
        self.rules = rules
        self.mailbox = Mailbox()
        if row.last:
            self.mailbox.announce(row.last, claimed.channels)
        self.chooser = Chooser(self.mailbox, row.uid, row.incarnation)
        self.buffer = TurnBuffer()
        self.effects: Effects | None = None
        self.claimed: Claimed | None = claimed  # Until its journal is read.
        self.engine: Incarnation | None = None  # None until it starts, and between incarnations.
        # Results of this worker's own jobs. Each is applied at once if nothing can
        # compete with it, which saves a commit. Otherwise it is bounced through the mailbox.
        self.results: list[Finish] = []
        self.applied: list[Finish] = []
        self.results_to_store: list[Finish] = []
        self.busy = True  # It could go on without any new input.
        self.dirty = True  # The store may believe that it has something to do.
        self.stamp: tuple[str, int] | None = None
        self.ending: Continue | End | None = None
        self.cancel_before_start = False  # It cannot start, and has been cancelled.
        self.fault: BaseException | None = None
        self.events: Sequence[Event] = ()  # Of the turn in flight.

    def deliver(self, envelope: Envelope, room: int) -> None:
        self.dirty = True
        if counts_as_unread(envelope.channel):
            self.unread += envelope.count
        self.mailbox.deliver(envelope, room)

    def step(self, clock: Callable[[], int], until: int) -> None:
        """Go on until it is blocked or the clock passes `until`. A bug stalls it."""
        fresh, taken, applied = self.buffer.fresh, self.mailbox.taken, self.applied
        chooser = self.chooser
        mark = (0, 0, 0)
        self.busy = True
        results = self.results
        results.reverse()
        try:
            if self.claimed is not None:
                self._load(self.claimed)
            engine = self.engine
            while engine is not None and engine.recording is not None:
                if not engine.replay(engine.recording, _REPLAY_STRIDE) and clock() > until:
                    return
            while self.ending is None:
                now, engine = clock(), self.engine
                if chooser.taking is None:
                    if fresh and (now > until or len(fresh) > _EVENTS_PER_TURN):
                        return
                    mark = (len(fresh), len(taken), len(applied))
                if engine is None:
                    event, engine = self._start(now), self.engine
                else:
                    event = self._own_result(engine, now) if results else None
                    event = event or chooser.choose(engine, now)
                if event is None or engine is None:
                    break
                fresh.append(event)
                engine.apply(event)
                if engine.closing is not None:
                    self._close(engine, engine.closing)
            self.busy = False
        except (KeyboardInterrupt, Interrupt):
            raise
        except BaseException as error:
            starting = len(fresh) > mark[0] and fresh[mark[0]].kind == events.STARTED
            del fresh[mark[0] :], taken[mark[1] :]
            self.results_to_store[:0], applied[mark[2] :] = applied[mark[2] :], ()
            if starting and self.mailbox.unread(CANCEL):  # It has no await to be cancelled at.
                self.close()
                self.engine, self.cancel_before_start = None, True
            else:
                self.fault, self.ending = error, End("stalled", encode_error(error))
        finally:
            results.reverse()

    def _load(self, claimed: Claimed) -> None:
        row, self.claimed = claimed.actor, None
        if row.crashes >= POISON_AT:
            message = f"{row.crashes} workers died or hung while they were running it"
            return self._end(events.FAILED, describe("Poisoned", message), events.POISONED)
        turns = read_turns(claimed.chunks, row.base, row.turn)
        opening, rest = latest_run(next(turns))
        # It stays for as long as the actor does, so it shares its strings.
        self.opening = new_event((intern(opening.kind), 0, intern(opening.name), *opening[3:]))
        detail = self.opening.detail
        self.buffer.count, self.buffer.size = detail.get("events", 1), detail.get("size", 0)
        self.kv = Entries(claimed.kv)
        self.effects = Effects(self.id, self.opening)
        if rest or row.turn > row.base:
            self.engine = self._incarnate(self.version)
            replayed = _accounted(chain([rest], turns), self.buffer, self.effects)
            self.engine.recording = Recording(replayed, self.buffer.count + 1)

    def _incarnate(self, version: int) -> Incarnation:
        definition = self.rules.catalog.actors[self.name][version]
        parts = self.opening, self.mailbox, self.kv, self.buffer, self.rules
        return Incarnation(self.id, self.incarnation, definition, *parts)

    def _start(self, now: int) -> Event | None:
        detail = self.opening.detail
        # A new actor does not take its time from a spawner whose clock was wrong.
        if self.opening.at <= now + CLOCK_STEP or self.incarnation > 1 or self.version:
            now = max(now, self.opening.at)
        start = detail.get("start", 0)
        if (self.cancel_before_start or start) and (channel := self.mailbox.unread(CANCEL)):
            unloaded = not channel.count
            if self.cancel_before_start or unloaded or channel.envelopes[0].time < start:
                if (cancel := self.chooser.take_cancel(now)) is not None:
                    self.buffer.fresh.append(cancel)
                    self._end(events.CANCELLED, cancel.payload)
                return None
        now = max(now, start)
        version = self.version or max(self.rules.catalog.actors[self.name])
        if version < detail.get("version", 1):  # Its spawner had newer code than this worker has.
            self.stamp = (actor_route(self.name, detail["version"]), 0)
            return None
        self.engine = self._incarnate(version)
        stamp = {"version": version, "rules": events.RULES}
        if CANCEL in self.mailbox.channels and self.mailbox.unread(CANCEL):
            stamp["cancelled"] = True
        return new_event((events.STARTED, 0, self.name, now, 0, 0, stamp, b""))

    def _own_result(self, engine: Incarnation, now: int) -> Event | None:
        mailbox, deadline = self.mailbox, engine.deadlines and engine.next_deadline()
        contested = (
            engine.waits.readers
            or (engine.groups and engine.groups.open)
            or engine.finished
            or (engine.races and engine.working > 1)
            or (deadline and deadline[0] <= now)
            or (RESULTS in mailbox.channels and mailbox.unread(RESULTS))
            or (CANCEL in mailbox.channels and engine.cancellable)
        )
        while self.results:
            result = self.results.pop()
            _, incarnation, op = result.address
            if contested or incarnation != self.incarnation or op not in engine.open:
                self.results_to_store.append(result)
                continue
            self.applied.append(result)
            at = now if now > engine.now else engine.now
            event = (events.RESULT, op, result.outcome, at, now, mailbox.last, None, result.body)
            return new_event(event)
        return None

    def _close(self, engine: Incarnation, closing: Event) -> None:
        fresh = self.buffer.fresh
        if closing.kind not in (events.CHECKPOINT, events.CONTINUED):
            self.ending = End(closing.kind, closing.payload)  # type: ignore[arg-type]
            return
        old = self.opening.detail
        detail = {"seed": old["seed"], "keys": len(self.kv.by_key)}
        for inherited in ("trace", "parent"):
            if inherited in old:
                detail[inherited] = old[inherited]
        if timed_out := engine.waits.timed_out():
            detail["timed_out"], detail["timer_due"] = timed_out, engine.timer_due()
        if engine.waits.stale_before:
            detail["stale_before"] = engine.waits.still_stale(self.chooser.horizon)
        self.engine = None
        if closing.kind == events.CHECKPOINT:
            self.version = self.version or self._stamped(engine.definition.version)
            detail["events"], detail["size"] = self.buffer.measure()
            detail["ops"] = engine.ops
            fresh[-1] = self.opening = new_event(
                (events.CHECKPOINT, 0, "", engine.now, 0, 0, detail, closing.payload)
            )
            return
        last, unread = self.mailbox.last, self.unread - _messages(self.mailbox.taken)
        fresh[-1] = closing._replace(position=last, detail=unread)
        detail |= {"seed": derive(old["seed"], "next"), "version": engine.definition.version}
        header = (events.CREATED, 0, self.name, engine.now, 0, last, detail | {"unread": unread})
        self.opening = Event(*header, closing.payload)
        self.ending = Continue(pack([self.opening]))

    def _stamped(self, version: int) -> int:
        self.stamp = (actor_route(self.name, version), version)
        return version

    def _end(self, kind: str, payload: bytes, name: str = "") -> None:
        self.buffer.fresh.append(Event(kind, name=name, payload=payload))
        self.ending = End(kind, payload)  # type: ignore[arg-type]

    def can_wait(self, now: int) -> bool:
        """Whether it has done something, and neither it nor other work needs that stored yet."""
        buffer, wake = self.buffer, self.chooser.wake
        if buffer.urgent or self.busy or self.ending or self.applied or self.results_to_store:
            return False
        if 2 * self.unread >= self.rules.limits.unread:  # What is held still counts as unread.
            return False
        return (
            0 < len(buffer.fresh) < _HELD
            and not self.mailbox.missing
            and (wake is None or wake > now)
        )

    def turn(self, now: int, force: bool = False) -> Turn | None:
        """What the step did, if the store needs to hear of it."""
        mailbox, engine, wake = self.mailbox, self.engine, self.chooser.wake
        if self.busy or mailbox.missing or engine is None:
            wake = now
        self.events = fresh = self.buffer.drain()
        stuck = wake is not None and wake <= now
        cancelled = CANCEL in mailbox.channels and mailbox.unread(CANCEL) is not None
        force = force or (cancelled and self.dirty)  # The store holds work back until it hears.
        if not (fresh or mailbox.taken or self.ending or self.stamp):
            asks_the_time = stuck and not self.busy and not mailbox.missing
            if not asks_the_time and (stuck or not force):
                return None
        turn = Turn(self.uid, self.number, mailbox.last, wake)
        if cancelled or self.fault is not None:
            turn.cancel_waits = self.fault is not None or engine is None or engine.cancellable
        if fresh:
            turn.chunk = pack(fresh)
            if self.effects is not None:
                self.effects.fill(turn, fresh)
            if engine is not None and not self.version:
                self.version = self._stamped(engine.definition.version)
        else:
            turn.probing = stuck
        if self.ending is None and engine is not None:
            waits = []
            for op in islice(engine.open.values(), _WAITS_SHOWN):
                waits.append((*op.describe(), op.since))
            turn.waiting = bytes(memoryview(orjson.dumps(waits)))  # Its own bytes hold 4 KB.
        if taken := mailbox.taken:
            for name, position, left in taken:
                turn.taken[name] = (position, left)
            turn.read = _messages(taken)
            taken.clear()
        for result in self.applied:
            turn.finished.append((result.address, result.claim))
        turn.ending = self.ending
        turn.stamp = None if type(self.ending) is Continue else self.stamp
        self.dirty = False
        return turn

    def committed(self, turn: Turn, now: int) -> None:
        self.number += bool(turn.chunk)
        self.unread -= turn.read
        self.applied, self.events, self.stamp = [], (), None
        if type(turn.ending) is Continue:
            self.number += 1
            self.incarnation += 1
            self.version, self.ending, self.busy = 0, None, True
            self.chooser = Chooser(self.mailbox, self.uid, self.incarnation)
            self.buffer = TurnBuffer(1, len(self.opening.payload))
            self.effects = Effects(self.id, self.opening)
        self.chooser.horizon = now
        self.chooser.synced = self.engine.now if self.engine else 0

    def close(self) -> None:
        if self.engine is not None:
            self.engine.close()


def _accounted(
    turns: Iterable[list[Event]], buffer: TurnBuffer, effects: Effects
) -> Iterator[list[Event]]:
    for turn in turns:
        buffer.account(turn)
        effects.follow(turn)
        yield turn


def _messages(taken: list[tuple[str, int, int]]) -> int:
    count = 0
    for name, _, _ in taken:
        count += name != RESULTS and name != CANCEL
    return count
