"""Working out a retry or rewind from the journals. It reads the store, so it runs in `host.read`.

A repair takes one actor back to a point. Children that it called before the point, and that have
since failed it or been cancelled by it, go back too. So does a parent that was told of its end.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, takewhile
from typing import Final

from perdure.client import reading
from perdure.client.timeline import WORK, Redo, Timeline
from perdure.engine.effects import Effects
from perdure.engine.recording import read_turns
from perdure.journal import codec, events
from perdure.journal import writes as w
from perdure.journal.details import Cut, batch_of, burial_of, opening_of, target_of
from perdure.journal.errors import CannotRetry, CorruptJournal
from perdure.journal.events import Event, pack
from perdure.journal.failures import INTERRUPTED, read_error
from perdure.journal.outcomes import ENDINGS
from perdure.journal.repairs import Obstacle, Reissue, Reopen, Repair, Returned, less_abandoned
from perdure.journal.rows import LIVE, ActorRow, Address, Chunk, Filter, KvEntry
from perdure.journal.store import Store
from perdure.journal.wording import describe
from perdure.mailbox.envelope import ENDING, QUEUE, RESULTS, SIGNAL, Envelope

_MOST_NAMED: Final = 3
_WAIT: Final = "Try again once it has stopped"


class MovedOn(Exception):
    """An actor changed while its journal was being read."""


def timeline_of(store: Store, row: ActorRow, chunks: list[Chunk] | None = None) -> Timeline:
    chunks = chunks or store.journal(row.uid, row.incarnation, 0, row.turn)
    if not chunks or chunks[-1].turn != row.turn:
        if reading.find(store, row.id) != row:
            raise MovedOn
        raise CorruptJournal(f"the journal of actor {row.id!r} lacks some of its rows")
    if chunks[1:] and chunks[0].turn + 1 < chunks[1].turn <= row.base:
        del chunks[0]  # A prune has spared it for its arguments, and `history()` leaves it out.
    turns = [*read_turns(chunks, chunks[0].turn, row.turn)]
    starts = [0, *accumulate(map(len, turns))]
    return Timeline(row, [event for turn in turns for event in turn], starts)


@dataclass
class Plan:
    store: Store
    now: int
    force: bool = False
    fresh_steps: bool = False
    timelines: dict[int, Timeline] = field(default_factory=dict)  # Of the actors that it reopens.
    reopened: list[Reopen] = field(default_factory=list)  # Children come before their parent.
    work: list[Redo] = field(default_factory=list)
    _rewinding: bool = False

    def write(self) -> Repair:
        return Repair(self.reopened, self.force, self.fresh_steps)

    def retry(self, row: ActorRow, chunks: list[Chunk] | None = None) -> None:
        if row.status != "failed":
            remedy = "Use resume, skip or rewind" if row.status == "stalled" else ""
            raise CannotRetry(f"actor {row.id!r} is {row.status}, not failed", remedy=remedy)
        timeline = timeline_of(self.store, row, chunks)
        self._reopen(timeline, timeline.point_of_failure(), retrying=True)
        self._reopen_parents(row)

    def rewind(self, row: ActorRow, to: int) -> None:
        self._rewinding, timeline = True, timeline_of(self.store, row)
        self._reopen(timeline, timeline.point_at(to), retrying=False)
        before = dict(self.timelines), [*self.reopened], [*self.work]
        try:
            self._reopen_parents(row)
        except CannotRetry:
            if not self.force:
                raise
            self.timelines, self.reopened, self.work = before  # Its new result goes to nobody.

    def refusal(self, obstacle: Obstacle) -> CannotRetry:
        timeline = self.timelines[obstacle.uid]
        what = describe(timeline.run[timeline.issued[obstacle.op]]._replace(payload=b""))
        if obstacle.lasting:
            lost = f"has no reply to its {what}, which may have been handled"
            return timeline.refusal(lost, "To ask again, use force", needs_force=True)
        return timeline.refusal(f"cancelled its {what}, which is still stopping", _WAIT)

    def _reopen_parents(self, child: ActorRow) -> None:
        while child.status not in LIVE and (call := child.parent) and child.parent_id:
            row = reading.find(self.store, child.parent_id)
            moved_on = f"actor {child.id!r} was called by {row.id!r}, which has gone on without it"
            if row.incarnation != call.incarnation or row.status not in (*LIVE, "failed"):
                raise CannotRetry(moved_on)
            parent = timeline_of(self.store, row)
            point = parent.results.get(call.op, len(parent.run))
            if row.status == "failed":
                point = min(point, parent.point_of_failure())
            if not parent.issued.get(call.op, point) < point < parent.dropped.get(call.op, 2**62):
                raise CannotRetry(moved_on)
            self._require_nothing_since(parent, point)
            self._reopen(parent, point, retrying=row.status == "failed")
            child = row

    def _require_nothing_since(self, timeline: Timeline, point: int) -> None:
        if work := [*map(str, timeline.work_since(point))]:
            more = f" and {len(work) - _MOST_NAMED:,} more" if work[_MOST_NAMED:] else ""
            named = ", ".join(work[:_MOST_NAMED]) + more
            reason = f"has started work since it went wrong, such as a compensation: {named}"
        elif timeline.has_served_since(point):
            reason = "has answered an ask since it went wrong, and would forget that"
        else:
            return
        earlier = timeline.point_before_step(point)
        remedy = f"To go back all the same, rewind it to {timeline.first + earlier:,} with force"
        raise timeline.refusal(reason, remedy, earlier)

    def _reopen(self, timeline: Timeline, point: int, retrying: bool) -> None:
        point, row = timeline.resumable(point), timeline.row
        if self._rewinding:
            self.work += timeline.work_since(point)
        else:
            self._require_nothing_since(timeline, point)
        self.timelines[row.uid] = timeline
        actor = _Reopening(timeline, point)
        for op, index in timeline.issued.items():
            if index < point <= timeline.results.get(op, point):
                self._settle(actor, timeline.run[index], retrying)
        kind = events.REWOUND if self._rewinding and not retrying else events.RETRIED
        self.reopened.append(actor.write(self.store, kind, self.now))

    def _settle(self, actor: "_Reopening", command: Event, retrying: bool) -> None:
        """Decide how an operation that is open at the point gets its result."""
        timeline, op, kind = actor.timeline, command.op, command.kind
        result = timeline.run[timeline.results[op]] if op in timeline.results else None
        dropped = timeline.dropped.get(op)
        if dropped is not None and dropped < actor.point:  # At most, the code awaits its stopping.
            if result is not None:
                actor.return_result(result)
            elif kind == events.ACTIVITY and timeline.row.status not in LIVE:
                actor.settled.append((op, w.CANCELLED, b""))
            return
        cancelled = result is not None and result.name == w.CANCELLED and dropped is not None
        failed = result is not None and retrying and timeline.is_error(result) and not cancelled
        launched = result is None or result.name in (w.OK, w.ERROR, w.CANCELLED)
        if kind == events.CALL and launched:
            return self._settle_call(actor, command, result, failed, retrying)
        if result is not None and not (failed or cancelled):
            return actor.return_result(result)
        if op in timeline.successes:  # An earlier repair returned its result, which went unread.
            return actor.settled.append((op, w.OK, timeline.successes[op].payload))
        if result is not None and failed:
            interrupted = kind == events.ACTIVITY and _error_type(result) == INTERRUPTED
            if interrupted and not self.force:
                raise timeline.refusal(
                    f"had its activity {command.name!r} interrupted, perhaps after its effect",
                    "To run it again all the same, use force",
                    needs_force=True,
                )
            # An ask whose reader ended, or was found in a deadlock, may have been partly handled.
            unanswered = result.name == w.ENDED or _error_type(result) == "Deadlock"
            failed = not (kind == events.ASK and unanswered)
        actor.reissued.append(Reissue(op, actor.effect_of(timeline.issued[op]), failed))

    def _settle_call(
        self, actor: "_Reopening", call: Event, result: Event | None, failed: bool, retrying: bool
    ) -> None:
        timeline, id = actor.timeline, target_of(call)["id"]
        address = Address(timeline.row.uid, timeline.row.incarnation, call.op)
        child = next((r for r in self.store.actors(Filter(ids=[id])) if r.parent == address), None)
        if child is not None and child.uid in self.timelines:
            return actor.reissued.append(Reissue(call.op, None, True))
        if result is not None and not failed:
            return actor.return_result(result)
        given_up = call.op in timeline.dropped or timeline.row.status not in LIVE
        if child is None:
            if result is not None or given_up:
                raise timeline.refusal(f"called {id!r}, which has been deleted")
        elif child.status in LIVE:
            if result is not None:  # An operator has rewound it already.
                actor.reissued.append(Reissue(call.op, None, True))
                actor.running_children.append(child.uid)
            elif given_up:
                raise timeline.refusal(f"cancelled {id!r}, which is still stopping", _WAIT)
        elif child.status == "completed" or not (failed or (given_up and result is None)):
            actor.settled.append((call.op, ENDINGS[child.status], child.result))
        else:
            its = timeline_of(self.store, child)
            cancel = its.point_of_cancel() if result is None or child.status != "failed" else None
            if cancel is None and child.status == "cancelled":
                raise its.refusal("has made a checkpoint since it was cancelled")
            if cancel is None and not retrying:
                return actor.settled.append((call.op, w.ERROR, child.result))
            self._reopen(its, its.point_of_failure() if cancel is None else cancel, retrying)
            actor.reissued.append(Reissue(call.op, None, True))


@dataclass
class _Reopening:
    """One actor's part of a plan."""

    timeline: Timeline
    point: int
    results: set[int] = field(default_factory=set)  # The operations whose results return.
    settled: list[tuple[int, w.Outcome, bytes]] = field(default_factory=list)
    reissued: list[Reissue] = field(default_factory=list)
    running_children: list[int] = field(default_factory=list)

    def return_result(self, result: Event) -> None:
        self.results.add(result.op)

    def effect_of(self, index: int) -> w.Effect:
        timeline = self.timeline
        effects = Effects(timeline.row.id, timeline.opening)
        effects.follow(timeline.last_read_before(index))
        return effects.of([timeline.run[index]._replace(at=timeline.time_of(index))])[0][0]

    def write(self, store: Store, kind: str, now: int) -> Reopen:
        timeline, point = self.timeline, self.point
        row, before, since = timeline.row, timeline.run[:point], timeline.run[point:]
        numbered = (e.op for e in timeline.whole if e.kind != events.REFUSED)
        cut: Cut = {
            "to": timeline.first + point,
            "keep": point,
            "until": len(timeline.run),
            "ops": max([opening_of(timeline.opening).get("ops", 0), *numbered]),
            "started": any(event.kind == events.STARTED for event in before),
        }
        rejected = {event.position for event in since if event.kind == events.REJECTED}
        returned = sorted(self._returned(rejected), key=_arrival)
        items, kept = self._items()
        return Reopen(
            row.uid,
            row.turn,
            pack([Event(kind, at=now, detail=cut)]),
            returned,
            self.settled,
            self.reissued,
            sorted(rejected - {each.envelope.last for each in returned if each.buried}),
            [*self._stops(), *kept],
            _kv_changes(timeline.opening, before),
            self._status(store) if any(event.kind == events.STATUS for event in since) else None,
            [event.op for event in since if event.kind == events.ACTIVITY],
            [*items.items()],
            [event.name for event in since if event.kind == events.CLOSE_STREAM],
            opening_of(timeline.opening).get("timeout", 0),
            self.running_children,
        )

    def _returned(self, rejected: set[int]) -> Iterator[Returned]:
        row = self.timeline.row
        for event in self.timeline.run[self.point :]:
            kind, op, name, _, time, position, detail, body = event
            if kind == events.RESULT and op in self.results:
                ticket = Address(row.uid, row.incarnation, op).ticket
                yield Returned(Envelope(RESULTS, position, 1, time, body, ticket, name))
            elif kind == events.MESSAGES:
                count, lines = batch_of(event)["count"], body.replace(codec.SEPARATOR, b"\n")
                yield Returned(Envelope(QUEUE + name, position, count, time, lines))
            elif kind in (events.MESSAGE, events.SIGNAL):
                channel = (SIGNAL if kind == events.SIGNAL else QUEUE) + name
                letter = Envelope(channel, position, 1, time, body, str(detail or ""))
                yield Returned(letter, position in rejected)
            elif kind == events.DEAD_LETTER:
                ticket = burial_of(event)["ticket"]
                yield Returned(Envelope(name, position, 1, time, body, ticket), True)

    def _stops(self) -> list[w.Effect]:
        """What cancels the later work that is still open."""
        timeline, drops = self.timeline, []
        for event in timeline.run[self.point :]:
            if event.kind in WORK and event.op not in timeline.results:
                if event.kind == events.ACTIVITY:
                    drops.append(
                        Event(events.DROPPED, event.op, event.kind, detail=events.UNAWAITED)
                    )
                elif event.kind == events.CALL:
                    id = target_of(event)["id"]
                    drops.append(Event(events.DROPPED, event.op, event.kind, detail=id))
                elif event.kind in (events.ASK, events.AWAIT):
                    target = target_of(event) | {"channel": event.name or ENDING}
                    drops.append(Event(events.DROPPED, event.op, event.kind, detail=target))
        return Effects(timeline.row.id, timeline.opening).of(drops)[0]

    def _items(self) -> tuple[Counter[str], list[w.Effect]]:
        """How many of its own items to retract, by stream, and those among them to emit again.

        A turn's items share stored rows, so all of the turn that has the point are retracted.
        """
        timeline, point = self.timeline, self.point
        later = Counter(e.name for e in timeline.run[point:] if e.kind == events.EMIT)
        start = max(start for start in timeline.turn_starts if start <= point)
        before_opening = timeline.history[timeline.first + start : timeline.first]
        turn = [*before_opening, *timeline.run[max(start, 0) : point]]
        kept = [event for event in turn if event.kind == events.EMIT and event.name in later]
        later.update(event.name for event in kept)
        return later, Effects(timeline.row.id, timeline.opening).of(kept)[0]

    def _status(self, store: Store) -> bytes:
        """As it was at the point, which may be as an earlier incarnation left it."""
        timeline, row = self.timeline, self.timeline.row
        past = (store.journal(row.uid, number) for number in range(row.incarnation - 1, 0, -1))
        journals = chain(
            [[*timeline.history[: timeline.first], *timeline.run[: self.point]]],
            (reading.read_kept(store, row.id, chunks)[1] for chunks in takewhile(bool, past)),
        )
        earlier = (event for journal in journals for event in reversed(less_abandoned(journal)))
        return next((event.payload for event in earlier if event.kind == events.STATUS), b"")


def _error_type(result: Event) -> str:
    return read_error(result.payload).type if result.name == w.ERROR else ""


def _arrival(returned: Returned) -> tuple[int, int]:
    """A result that was applied where it was made has the position of the mail before it."""
    return returned.envelope.time, returned.envelope.last


def _kv_changes(opening: Event, run: list[Event]) -> list[KvEntry]:
    now, changes = opening.at, {}
    for event in run:
        now = event.at or now
        if event.kind in (events.KV_SET, events.KV_DELETE):
            changes[event.name] = KvEntry(event.name, event.payload or None, now)
    return [*changes.values()]
