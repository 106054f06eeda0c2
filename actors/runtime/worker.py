"""A worker: its plan for each commit, and what it does with the receipt or the failure."""

import logging
import os
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Final

from perdure.definitions.catalog import Catalog
from perdure.engine.incarnation import EngineConfig
from perdure.journal import writes as w
from perdure.journal.errors import StoreError, UsageError
from perdure.journal.large import LARGE
from perdure.journal.limits import Limits, require_whole
from perdure.journal.notices import (
    ActorStopped,
    Claimed,
    Delivered,
    JobStopped,
    Lost,
    News,
    Notice,
    Receipt,
)
from perdure.journal.rows import SUSPECT_AT, Job
from perdure.journal.store import Store
from perdure.journal.time import SECOND
from perdure.plugins.hookspecs import CommittedTurn
from perdure.plugins.manager import Plugins
from perdure.runtime.activities import Activities
from perdure.runtime.cache import ActorCache
from perdure.runtime.claiming import Claiming
from perdure.runtime.commit import Commit
from perdure.runtime.environment import Environment
from perdure.runtime.lease import Heartbeat, Lease, StuckStep
from perdure.runtime.plan import Plan, PlannedTurn
from perdure.runtime.progress import Recordings

log = logging.getLogger("perdure")

_CROWD: Final = 16  # From so many client writes in a commit, turns that can wait are deferred.


@dataclass(frozen=True)
class Settings:
    catalog: Catalog
    deps: Any
    max_resident: int
    max_activities: int
    tags: Collection[str]
    lease: int

    def __post_init__(self) -> None:
        require_whole(self.max_resident, "max_resident")
        require_whole(self.max_activities, "max_activities", 0)
        if self.lease <= 0:
            raise UsageError("lease must be positive")


class State(Enum):
    JOINING = auto()  # No lease. The next commit takes one, unless the worker is closing.
    SERVING = auto()
    RESETTING = auto()  # The next commit frees all actors, to be claimed and replayed afresh.
    BACKING_OFF = auto()  # A commit failed. After a pause the worker resets, or joins.


JOINING, SERVING, RESETTING, BACKING_OFF = State


class Worker:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        env: Environment,
        plugins: Plugins,
        limits: Limits,
        wake: Callable[[], None],
        on_loss: Callable[[], None],
    ) -> None:
        """`on_loss` is called when someone else may have ended an actor that was here."""
        catalog, slots = settings.catalog, min(settings.max_activities, 2**31)  # A store's most.
        routes = catalog.actor_routes(), catalog.job_routes(settings.tags) if slots else {}
        self.state = JOINING
        self.lease = Lease(store, settings.lease, lambda: len(self.cache.load()))
        config = EngineConfig(catalog, limits, plugins.should_continue, self.lease.extend_step)
        self.cache = ActorCache(config, env, self.lease, settings.max_resident, wake)
        self._recordings = Recordings(store, env, wake)
        parts = catalog, env, plugins, limits, settings.deps, self._recordings
        self.activities = Activities(*parts, self._job_ended)
        code = *routes, catalog.actor_quotas(), catalog.outdated_routes()
        self.claiming = Claiming(*code, slots, self.cache, self.activities, env, wake)
        self._about: dict[str, Any] = {"host": socket.gethostname(), "process": os.getpid()}
        self._about |= {"code": catalog.summary(), "tags": sorted(settings.tags)}
        self._env = env
        self._plugins = plugins
        self._wake = wake
        self._on_loss = on_loss
        self._next = Plan()
        self._failures = 0  # Of commits, in a row.

    @property
    def healthy(self) -> bool:
        return not self._failures and not self.lease.has_lapsed()

    def join(self) -> w.Join:
        self.lease.id = self._env.token()
        routes = [*sorted(self.claiming.actor_routes), *self.claiming.job_routes]
        return w.Join(routes, self.lease.length, self._about)

    def joined(self) -> None:
        self.lease.held, self.state = True, SERVING
        self.claiming.search_soon()

    def drain(self) -> None:
        """Hand over every actor now, and take no more work. Running activities go on."""
        self.claiming.stopped = True
        self.state = RESETTING if self.lease.held else JOINING
        self._wake()

    def has_work(self) -> bool:
        if self.state is not SERVING:
            return self.state is RESETTING or (self.state is JOINING and not self.claiming.stopped)
        cache = self.cache
        waiting = cache.ready or cache.deferred or cache.surplus or self._next.writes
        others = self.lease.beats or self._recordings.waiting
        return bool(waiting or others) or self.claiming.should_poll()

    # Before a commit

    def plan(self, client_writes: int) -> Plan:
        """Step the actors, and give this worker's share of a commit with so many other writes."""
        if self.lease.beats:
            self._handle_beats(self.lease.take_beats())
        if self.state is JOINING and not self.claiming.stopped:
            return Plan([self.join()])
        if self.state is JOINING or self.state is BACKING_OFF:
            return Plan()
        plan, self._next, cache = self._next, Plan(), self.cache
        if self.state is SERVING and (cache.ready or cache.deferred):
            try:
                cache.collect_turns(plan, client_writes >= _CROWD and not self._plugins.admits)
            except StuckStep:
                plan = self._blame_stuck_actor(plan)
        if self._recordings.waiting:  # First, so items come before a turn that mutes their job.
            plan.writes[:0] = self._recordings.take()
        if self.state is RESETTING:
            cache.drop_all(plan)
            plan.writes.append(w.Reset([*self.activities.running], closing=self.claiming.stopped))
            self.state = SERVING
            self.claiming.search_by(0)
        elif cache.surplus or len(cache.by_uid) > cache.capacity:
            cache.evict_surplus(plan)
        plan.poll = self.claiming.poll(bool(client_writes or plan.turns), plan.turns)
        return plan

    def _blame_stuck_actor(self, interrupted: Plan) -> Plan:
        """Count a crash against the actor, and reset, as the interrupt may have hit any turn."""
        plan, self.state, self.lease.step = Plan(interrupted.job_endings()), RESETTING, None
        if (actor := self.cache.current) is not None:
            log.error(
                "actor %r ran for longer than the lease without awaiting anything, and was "
                "interrupted. Put slow or blocking work in an activity",
                actor.id,
                exc_info=True,
                extra={"actor_id": actor.id},
            )
            plan.writes.append(w.Release(actor.uid, blame=True))
        return plan

    def _store_soon(self, write: w.WorkerWrite[Any]) -> None:
        self._next.writes.append(write)
        self._wake()

    def _job_ended(self, job: Job, ending: w.Finish | w.Reschedule, recorded: bool) -> None:
        # After a crash the result is stored first, in case it was the actor that caused the crash.
        # The store clears up a job's steps only at a `Finish`.
        direct = self.state is SERVING and not job.crashes and not recorded
        if not (direct and type(ending) is w.Finish and self.cache.offer(ending)):
            self._store_soon(ending)
        if self.claiming.job_routes[job.route] is not None:  # Its quota now has room.
            self.claiming.search_by(0)
        if job.crashes:
            self.claiming.end_quarantine(job)
        self._wake()

    # After a commit

    def handle_receipt(self, plan: Plan, commit: Commit, receipt: Receipt, asked: int) -> None:
        if plan.earlier_beats:
            self._handle_beats(plan.earlier_beats)
        self._failures = 0
        self._recordings.committed(commit.results)
        if plan.writes and type(plan.writes[0]) is w.Join:
            self.joined()
        polled = None if plan.poll is None else commit.results[id(plan.poll)]
        if isinstance(polled, w.Outcome) or not self.lease.held:
            return self._lose_lease()
        if plan.fetches:
            self.cache.fill_mailboxes(plan, commit)
        self._handle_notices(receipt.notices)
        if self._plugins.observes:
            stored = [each for each in plan.turns if commit.result(each[1]) is w.OK]
            self._observe(stored, receipt, asked)
        self.cache.finish_turns(plan, commit, self._next, receipt)
        if w.FENCED in receipt.outcomes:  # A poll tells whether the lease itself is gone.
            self.claiming.search_by(0)
            self._on_loss()
        self.claiming.handle_result(plan.poll, polled, receipt)

    def _observe(self, turns: list[PlannedTurn], receipt: Receipt, asked: int) -> None:
        stopped = {n.id: n.status for n in receipt.notices if type(n) is ActorStopped}
        commit_seconds = (self._env.now() - asked) / SECOND
        observed = [
            CommittedTurn(
                actor.id,
                actor.name,
                actor.incarnation,
                stopped.get(actor.id, "running") if isinstance(turn.ending, w.End) else "running",
                list(actor.events),
                actor.unread - turn.read,
                actor.effects.trace if actor.effects else "",
                actor.step_time / SECOND,
                commit_seconds,
            )
            for actor, turn, _ in turns
            if turn.chunk or turn.ending
        ]
        if observed:
            self._plugins.committed(observed)

    def _handle_notices(self, notices: list[Notice]) -> None:
        cache, claiming = self.cache, self.claiming
        for notice in notices:
            if type(notice) is Delivered:
                cache.deliver(notice)
            elif type(notice) is Job and not claiming.stopped:  # Draining frees an unstarted job.
                self.activities.start(notice)
                if len(notice.body) >= LARGE:
                    claiming.note_large(notice)
                if notice.crashes >= SUSPECT_AT:
                    claiming.begin_quarantine(notice, self._store_soon)
            elif type(notice) is Claimed:
                actor = cache.admit(notice, self._next)
                if claiming.stopped:  # Another worker has handed it on.
                    cache.evict(actor, self._next)
                elif notice.actor.crashes >= SUSPECT_AT:
                    claiming.suspect = actor
            elif type(notice) is News:
                cache.announce(notice)
            elif type(notice) is JobStopped:
                self.activities.stop(notice.address)
            elif type(notice) is Lost and notice.uid in cache.by_uid:
                cache.drop(cache.by_uid[notice.uid], self._next)
                self._on_loss()

    def _handle_beats(self, beats: list[Heartbeat]) -> None:
        for id, receipt in beats:
            if id != self.lease.id or not self.lease.held:
                continue
            if receipt is None:  # The lost receipt may have had news of this worker's actors.
                self.state = RESETTING if self.state is SERVING else self.state
                continue
            [workers] = receipt.outcomes
            if workers is w.FENCED:
                self._lose_lease()
            else:
                self._handle_notices(receipt.notices)
                self.claiming.search_by(receipt.due)
                self.claiming.balance(workers, id)

    # Recovery

    def handle_failure(self, plan: Plan, error: StoreError) -> None:
        """Drop all activations, keep finished activities' results, back off, and then reclaim.

        That is right whether or not the commit was stored, so the worker need not find out.
        """
        self._handle_beats(plan.earlier_beats)
        self._recordings.failed()
        if self.state is BACKING_OFF:
            return
        self._failures += 1
        if self._failures.bit_count() == 1:  # The 1st, 2nd, 4th..., so as not to flood the log.
            log.error("a commit failed, and its work will be tried again: %s", error)
        if self.lease.held:
            self._next.writes[:0] = plan.job_endings()
            self.cache.drop_all(self._next)
            self._on_loss()
        if not isinstance(self.claiming.suspect, Job):
            self.claiming.suspect = None
        self.state = BACKING_OFF
        self._env.after(min(SECOND, 10_000 << min(self._failures, 10)), self._end_backoff)

    def _end_backoff(self) -> None:
        if self.state is BACKING_OFF:
            self.state = RESETTING if self.lease.held else JOINING
            self._wake()

    def _lose_lease(self) -> None:
        if self.lease.held:
            log.warning("this worker's lease ran out and others took its work; it starts afresh")
        self.lease.held = False
        self.state = BACKING_OFF if self.state is BACKING_OFF else JOINING
        self.abandon()
        self._on_loss()

    def last_writes(self) -> list[w.WorkerWrite[Any]]:
        """At closing: the results of finished activities that a failed commit left unstored."""
        self.cache.drop_all(self._next)
        return self._next.job_endings()

    def abandon(self) -> None:
        """Stop every activity and forget every actor, storing nothing more of either."""
        self.activities.abandon_all()
        self.cache.drop_all(Plan())
        self._next, self.claiming.suspect = Plan(), None
