"""The actors that this worker owns and keeps in memory, and their share of each commit."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from perdure.engine.incarnation import EngineConfig
from perdure.journal.large import LARGE
from perdure.journal.notices import ActorStopped, Claimed, Delivered, News, Receipt
from perdure.journal.writes import OK, End, Fetch, Finish, Release
from perdure.runtime.backend import Isolation
from perdure.runtime.commit import COMMIT_BYTES, Commit
from perdure.runtime.cpu import CpuUse
from perdure.runtime.environment import Environment
from perdure.runtime.lease import Lease
from perdure.runtime.plan import Plan, Resident
from perdure.runtime.residency import Residency
from perdure.runtime.rotation import Rotation

log = logging.getLogger("perdure")

_ROUND: Final = 6000  # Microseconds of stepping before a commit gives the host's loop a turn.
_BACKLOG: Final = 4  # Rounds of ready actors, beyond which they take turns.
_SLICE: Final = 500  # The least that an actor gets of a round.
_DEFER: Final = 20_000  # The longest that a turn is deferred.
_BRIEF: Final = 100_000  # An actor that ends sooner is cheaper to run than to share.
_MANY: Final = 200  # Rows that make a write large.
_BUFFERS: Final = 32 << 20  # Bytes of unread mail to keep in memory, over all actors.
_REPLAYS: Final = 24 << 20  # Bytes of claimed journals that may await replay.


@dataclass(slots=True, eq=False)
class ActorCache:
    _config: EngineConfig
    _env: Environment
    _lease: Lease
    capacity: int
    _wake: Callable[[], None]
    by_uid: OrderedDict[int, Resident] = field(init=False)  # That of `_residency`.
    _residency: Residency = field(init=False)
    ids: set[str] = field(default_factory=set)
    ready: OrderedDict[Resident, None] = field(default_factory=OrderedDict)
    # Actors with no turn since their claim. They are not evicted, or none might progress.
    newly_claimed: dict[Resident, int] = field(default_factory=dict)  # With their crash counts.
    # Those that have run since the last beat.
    active: dict[Resident, None] = field(default_factory=dict)
    # Those whose turn is deferred, and since when.
    deferred: dict[Resident, int] = field(default_factory=dict)
    surplus: list[Resident] = field(default_factory=list)  # To be left to other workers.
    cpu: CpuUse = field(default_factory=CpuUse)
    current: Resident | None = None
    _rotation: Rotation = field(init=False)
    _behind: bool = False  # There is a backlog of ready actors.
    _replaying: list[Resident] = field(default_factory=list)  # Those that were large as claimed.

    def __post_init__(self) -> None:
        self._residency = Residency(self.capacity)
        self.by_uid = self._residency.by_uid
        self._rotation = Rotation(self.ready, self.newly_claimed)

    def claim_budget(self) -> int:
        """The bytes of journal and KV that the worker can take in now.

        One long replay never takes the whole budget, so that other actors are claimed meanwhile.
        """
        if not self._replaying:
            return _REPLAYS
        self._replaying = [actor for actor in self._replaying if actor in self.newly_claimed]
        waiting = sum(min(actor.claimed_bytes, _REPLAYS * 3 // 4) for actor in self._replaying)
        return max(0, _REPLAYS - waiting)

    def load(self) -> list[Resident]:
        """The active actors that are worth sharing. Any thread may ask."""
        now, least = self._env.now(), 0 if self.cpu.is_saturated else _BRIEF
        return [actor for actor in list(self.active) if abs(now - actor.first_run) >= least]

    # Before a commit

    def collect_turns(self, plan: Plan, crowded: bool) -> None:
        """Run ready actors in rotation until the round's time is up.

        While commits are `crowded` with sends, a turn that nothing waits for is deferred a little,
        so that an actor's messages share a turn. Until then they stay in the stored mailbox.
        """
        clock, ready, lease = self._env.now, self.ready, self._lease
        now = clock()
        end, share = now + _ROUND, max(_SLICE, _ROUND // (len(ready) or 1))
        stepped: list[Resident] = []
        size, rotation = 0, self._rotation if self._behind else None
        if rotation is not None:
            rotation.catch_up(now)
        try:
            with Isolation():
                while ready and now <= end and size < COMMIT_BYTES:
                    # The oldest goes first, so that no priority stops all others for good.
                    actor = rotation.pop(not stepped) if rotation else ready.popitem(False)[0]
                    self.current, lease.step = actor, (now, actor.uid)
                    size += actor.step(clock, now + share)
                    began, now = now, clock()
                    actor.step_time = now - began
                    stepped.append(actor)
        finally:
            with lease.stepping:
                lease.step = None
        # A short backlog is soon cleared in any order.
        self._behind = len(ready) > (0 if rotation else _BACKLOG * len(stepped))
        deferred = self.deferred
        if rotation is not None and not ready:
            rotation.clear()
        for actor in stepped:
            if crowded and actor.can_defer(now) and actor not in self.newly_claimed:
                if actor not in deferred or actor.mailbox.size:  # Or its turn will note the run.
                    deferred.setdefault(actor, now)
                    self._residency.note_run(actor)
            else:
                deferred.pop(actor, None)
                self._collect(actor, now, plan)
        if deferred:
            self._collect_deferred(now - _DEFER if crowded else now, now, plan)
        if self._residency.spare_bytes < 0:
            self.evict_surplus(plan)

    def _collect_deferred(self, overdue: int, now: int, plan: Plan) -> None:
        deferred = self.deferred
        for actor in [actor for actor, since in deferred.items() if not overdue < since <= now]:
            del deferred[actor]
            # If mail came meanwhile, mark the actor busy, so that the store keeps it runnable.
            actor.busy |= actor in self.ready
            self._collect(actor, now, plan)

    def _collect(self, actor: Resident, now: int, plan: Plan) -> None:
        if actor.results.queued:
            plan.writes += actor.results.take_queued()
        crashes = self.newly_claimed.get(actor)
        turn = actor.turn(now, force=bool(crashes))
        if turn is not None:
            plan.turns.append((actor, turn, actor.results.take_in_turn()))
            plan.writes.append(turn)
            actor.unweighed += len(turn.chunk)
            if turn.new_base is not None and len(actor.kv.by_key) > _MANY:
                plan.has_large_write = True
            if type(turn.ending) is End:
                plan.has_large_write |= actor.unread - turn.read + len(turn.effects) > _MANY
                return self.drop(actor, plan)
            if turn.stamp is not None and not turn.stamp[1]:  # Rerouted to a newer version.
                return self.evict(actor, plan)
        missing = actor.mailbox.missing
        if crashes is not None:
            actor.first_run = now
            if not (turn.probing if turn else actor.busy or missing):
                del self.newly_claimed[actor]
        if missing:
            self._fetch(actor, plan)
        self._residency.note_run(actor)
        self.active[actor] = None
        if turn is None:
            self._schedule(actor, now)

    def _fetch(self, actor: Resident, plan: Plan) -> None:
        mailbox = actor.mailbox
        ahead = mailbox.read_ahead(self._room())
        room = max(self._room() // (len(mailbox.missing) + len(ahead)), 1)
        for channel in (*mailbox.missing, *ahead):
            span = channel.loaded, channel.known, min(room, channel.page)
            fetch = Fetch(actor.uid, channel.name, *span, channel in mailbox.missing)
            plan.fetches.append((actor, channel, fetch))
            plan.writes.append(fetch)
        mailbox.missing.clear()
        actor.busy = True

    def _room(self) -> int:
        share = _BUFFERS // (len(self.by_uid) or 1)
        return 8192 if share < 8192 else 1 << 20 if share > 1 << 20 else share

    def evict_surplus(self, plan: Plan) -> None:
        """Evict what does not fit, and what other workers should have."""
        leaving = [actor for actor in self.surplus if self.by_uid.get(actor.uid) is actor]
        self.surplus = []
        for actor in self._residency.choose(leaving, self.newly_claimed):
            if self.deferred.pop(actor, None) is not None and actor not in self.ready:
                self._collect(actor, self._env.now(), plan)
            # Store an empty turn, or the store would keep the actor runnable and hand it out again.
            idle = actor.dirty and actor not in self.ready and not actor.busy
            if idle and (turn := actor.turn(self._env.now(), force=True)) is not None:
                plan.writes.append(turn)
            self.evict(actor, plan)

    def evict(self, actor: Resident, plan: Plan) -> None:
        self.drop(actor, plan)
        plan.writes.append(Release(actor.uid))

    def drop(self, actor: Resident, plan: Plan) -> None:
        """Forget the actor. Local results that no planned turn has go to its mailbox instead."""
        if self.by_uid.get(actor.uid) is not actor:
            return
        self._residency.remove(actor)
        self.ids.discard(actor.id)
        self.ready.pop(actor, None)
        self._rotation.forget(actor)
        self.newly_claimed.pop(actor, None)
        self.active.pop(actor, None)
        self.deferred.pop(actor, None)
        self._env.cancel(actor.alarm)
        plan.writes += actor.results.take_all()
        if actor.engine is not None and actor.engine.fibers:
            with Isolation():
                actor.discard(actor.engine)

    def drop_all(self, plan: Plan) -> None:
        for actor in [*self.by_uid.values()]:
            self.drop(actor, plan)

    # After a commit

    def fill_mailboxes(self, plan: Plan, commit: Commit) -> None:
        for actor, channel, fetch in plan.fetches:
            if isinstance(page := commit.result(fetch), list):
                # An empty read-ahead page means that the mail is too large, not that there is none.
                actor.mailbox.fill(channel, fetch.until if fetch.needed else channel.loaded, page)

    def admit(self, claimed: Claimed, next_plan: Plan) -> Resident:
        # A rejected turn releases its actor, and the same commit may claim the actor again.
        if (stale := self.by_uid.get(claimed.actor.uid)) is not None:
            self.drop(stale, next_plan)
        actor = Resident(claimed, self._config)
        self._residency.add(actor)
        self.ids.add(actor.id)
        self.newly_claimed[actor] = claimed.actor.crashes
        if actor.claimed_bytes >= LARGE:
            self._replaying.append(actor)
        self.ready[actor] = None
        return actor

    def deliver(self, notice: Delivered) -> None:
        if (actor := self.by_uid.get(notice.uid)) is not None:
            actor.deliver(notice.envelope, self._room())
            self.ready[actor] = None

    def announce(self, news: News) -> None:
        if (actor := self.by_uid.get(news.uid)) is not None:
            actor.unread, actor.dirty = news.unread, True
            actor.mailbox.announce(news.last, news.channels)
            self.ready[actor] = None

    def offer(self, result: Finish) -> bool:
        """Give a job's result straight to its actor. Returns False if the actor is not here."""
        if (actor := self.by_uid.get(result.address.uid)) is None:
            return False
        actor.results.offered.append(result)
        self.ready[actor] = None
        return True

    def finish_turns(self, plan: Plan, commit: Commit, next_plan: Plan, receipt: Receipt) -> None:
        """Let each actor go on from its turn. One whose turn was refused is dropped."""
        now = self._env.now()
        for actor, turn, results in plan.turns:
            if commit.results[id(turn)] is not OK:
                next_plan.writes += results
                self.drop(actor, next_plan)
                if actor.uid not in self.by_uid:  # The store may still show this worker as owner.
                    next_plan.writes.append(Release(actor.uid))
                continue
            if actor.fault is not None:
                _log_fault(actor, receipt)
            actor.committed(turn, receipt.now)
            if self.by_uid.get(actor.uid) is actor:
                self._schedule(actor, now)

    def _schedule(self, actor: Resident, now: int) -> None:
        wake = actor.chooser.wake
        if actor.busy or (wake is not None and wake <= now):
            self.ready[actor] = None
        elif wake is not None:
            # Keep an alarm that will ring too soon: an idle step is cheaper than moving it.
            moment, _, callback, _ = actor.alarm or (0, 0, None, 0)
            if callback is None or wake < moment:
                self._env.cancel(actor.alarm)
                actor.alarm = self._env.at(wake, partial(self._wake_actor, actor))

    def _wake_actor(self, actor: Resident) -> None:
        self.ready[actor] = None
        self._wake()


def _log_fault(actor: Resident, receipt: Receipt) -> None:
    id, fault, extra = actor.id, actor.fault, {"actor_id": actor.id}
    if any(type(notice) is ActorStopped and notice.id == id for notice in receipt.notices):
        log.error("actor %r stalled: %s", id, fault, exc_info=fault, extra=extra)
    else:
        log.info("actor %r is offered to other workers: %s", id, fault, extra=extra)
