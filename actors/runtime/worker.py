"""What a worker claims, and how it recovers from a failed commit or a lost lease."""

import logging
import math
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from typing import Any, Final

from perdure.definitions.catalog import Catalog
from perdure.engine.incarnation import EngineConfig
from perdure.journal import writes
from perdure.journal.errors import StoreError, UsageError
from perdure.journal.limits import Limits
from perdure.journal.notices import Claimed, Delivered, JobStopped, Lost, News, Notice, Receipt
from perdure.journal.rows import ALONE_AT, SUSPECT_AT, Job, WorkerRow
from perdure.journal.store import Store
from perdure.journal.time import SECOND
from perdure.journal.writes import (
    ClearCrashes,
    Finish,
    Join,
    Launch,
    Poll,
    Post,
    Release,
    Reschedule,
    Reset,
    Schedule,
    Spawn,
    Write,
)
from perdure.plugins.hookspecs import CommittedTurn
from perdure.plugins.manager import Plugins
from perdure.runtime.activities import Activities
from perdure.runtime.cache import ActorCache, Resident
from perdure.runtime.environment import Alarm, Environment
from perdure.runtime.lease import Lease, StuckStep

log = logging.getLogger("perdure")

_CLAIMS: Final = 128  # Actors claimed at once, which bounds the journals held unreplayed.
_CROWD: Final = 16
_SPAWNS: Final = 1024
_PATIENCE: Final = 20_000  # How long a crowded worker leaves due actors to the others.
_STAGGER: Final = 10_000  # Between the starts of suspect jobs. It doubles with each crash.
_NEVER: Final = 2**63


@dataclass(frozen=True)
class Settings:
    catalog: Catalog
    deps: Any
    max_resident: int
    max_activities: int
    tags: Collection[str]
    lease: int

    def __post_init__(self) -> None:
        for name, least in (("max_resident", 1), ("max_activities", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise UsageError(f"{name} is a whole number from {least}, not {value!r}")
        if self.lease <= 0:
            raise UsageError("lease must be positive")


class _Backlog:
    """Whether older work waits in the store. If so new work joins it, so that none is starved."""

    __slots__ = ("waiting", "taken", "last_left")

    def __init__(self) -> None:
        self.waiting = False
        self.begin()

    def begin(self) -> None:
        self.taken = 0  # New work that this commit claims as it creates it.
        self.last_left: object = None  # The last that it leaves for the poll.

    def polled(self, room: int, claimed: int, ours: Container[object]) -> None:
        # A poll takes the oldest first, so if it reached the newest it has left nothing.
        self.waiting = claimed >= room and self.last_left not in ours


class Worker:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        env: Environment,
        plugins: Plugins,
        limits: Limits,
        wake: Callable[[], None],
    ) -> None:
        catalog = settings.catalog
        self.lease = Lease(store, settings.lease, lambda: len(self.residents.active))
        rules = EngineConfig(catalog, limits, plugins.should_continue)
        self.residents = ActorCache(rules, env, self.lease, settings.max_resident, wake)
        self.activities = Activities(catalog, env, plugins, limits, settings.deps, self._report)
        self.draining = False
        self.on_loss: Callable[[], None]  # Someone else may have ended an actor that was here.
        self._env = env
        self._plugins = plugins
        self._wake = wake
        self._slots = min(settings.max_activities, 2**31)  # A store takes no larger number.
        self._actor_routes = catalog.actor_routes()
        self._job_routes = catalog.job_routes(settings.tags) if self._slots else {}
        self._outbox: list[Write] = []
        self._sent: list[Write] = []
        self._poll: Poll | None = None  # In flight.
        self._poll_at = 0
        self._alarm: Alarm | None = None
        self._actors, self._jobs = _Backlog(), _Backlog()
        self._suspect: Resident | Job | None = None
        self._must_reset = False
        self._failures = 0
        self._resting = False
        self._leave_share = self._leave_credit = 0.0  # Of new actors, to other workers.

    def join(self) -> Join:
        self.lease.id, self.lease.held = self._env.token(), False
        return Join([*sorted(self._actor_routes), *self._job_routes], self.lease.length)

    def hint(self) -> None:
        """Someone else may have committed."""
        self._poll_at = 0
        self._wake()

    def drain(self) -> None:
        """Hand over every actor now, and take no more work. Running activities go on."""
        self.draining = self._must_reset = True
        self._resting = False
        self._wake()

    @property
    def healthy(self) -> bool:
        return not self._failures and not self.lease.has_lapsed()

    def has_work(self) -> bool:
        if self._resting:
            return False
        if not self.lease.held:
            return not self.draining
        residents = self.residents
        if (
            residents.ready
            or residents.held
            or self._outbox
            or self._must_reset
            or self.lease.beats
        ):
            return True
        return bool(residents.surplus) or self._may_poll()

    # Before a commit

    def prepare(self, waiting: int) -> list[Write]:
        """The writes that go before the clients', of which so many are waiting."""
        if self.lease.beats:
            self._absorb_beats(len(self.lease.beats))
        out: list[Write] = []
        self._sent = out
        if self._resting:
            return out
        residents = self.residents
        if not self.lease.held:
            out += () if self.draining else (self.join(),)
            return out
        out += self._outbox
        self._outbox = []
        if (residents.ready or residents.held) and not self._must_reset:
            try:
                residents.step(out, crowded=waiting >= _CROWD and not self._plugins.admits)
            except StuckStep:
                return self._blame(out)
        if self._must_reset:
            residents.drop_all(out)
            out.append(Reset(list(self.activities.running)))
            self._must_reset, self._poll_at = False, 0
        elif residents.surplus or len(residents.by_uid) > residents.capacity:
            residents.shed(out)
        return out

    def _blame(self, out: list[Write]) -> list[Write]:
        """The interrupt may have landed anywhere, so nothing of this round can be trusted."""
        self.lease.step = None
        out[:] = [write for write in out if isinstance(write, Finish | Reschedule)]
        if (actor := self.residents.current) is not None:
            log.error(
                "actor %r ran for longer than the lease without awaiting anything, and was "
                "interrupted. Put slow or blocking work in an activity",
                actor.id,
                exc_info=True,
                extra={"actor_id": actor.id},
            )
            out.append(Release(actor.uid, blame=True))
        self.residents.drop_all(out)
        out.append(Reset(list(self.activities.running)))
        self._poll_at = 0
        return out

    def conclude(self, spawns: list[Spawn]) -> list[Write]:
        """Claim the work that this commit creates, as far as there is room, and poll for more."""
        self._poll = None
        if self._resting or not self.lease.held:
            return []
        slots = 0 if self.draining else self._claim_jobs(spawns)
        places = 0 if self.draining else self._claim_actors(spawns)
        if not self._may_poll():
            return []
        places = max(0, min(places, _CLAIMS - len(self.residents.newly_claimed)))
        routes, suspect = self._job_routes if slots else {}, self._suspect is None
        suspect &= not self.draining
        patience = _PATIENCE if self._leave_share else 0
        self._poll = Poll(self._actor_routes, routes, places, slots, suspect, patience)
        self._poll_at = _NEVER
        return [self._poll]

    def _claim_jobs(self, spawns: list[Spawn]) -> int:
        """Returns the slots that are left, and adds the turns' own spawns to the list."""
        slots, routes = self._free_slots(), self._job_routes
        self._jobs.begin()
        for actor, turn, _ in self.residents.turns:
            for effect in turn.effects:
                if type(effect) is Schedule and effect.route in routes:
                    # Limits and affinities are the store's to keep.
                    plain = routes[effect.route] is None and effect.affinity is None
                    if slots and plain and not self._jobs.waiting:
                        effect.claim = True
                        slots -= 1
                        self._jobs.taken += 1
                    else:
                        self._jobs.last_left = (actor.uid, actor.incarnation, effect.op)
                        self._poll_at = 0
                elif type(effect) is Launch:
                    spawns.append(effect.spawn)
                elif type(effect) is Post and type(effect.write) is Spawn:
                    spawns.append(effect.write)
        return slots

    def _free_slots(self) -> int:
        alone = isinstance(self._suspect, Job) and self._suspect.crashes >= ALONE_AT
        return 0 if alone else max(0, self._slots - self.activities.tasks)

    def _claim_actors(self, spawns: list[Spawn]) -> int:
        """Returns the places that are left."""
        residents = self.residents
        places = min(_SPAWNS, residents.capacity) - len(residents.newly_claimed)
        self._actors.begin()
        for spawn in spawns:
            if spawn.name not in self._actor_routes or spawn.start or spawn.id in residents.ids:
                continue
            self._leave_credit += self._leave_share
            if self._leave_credit >= 1:
                self._leave_credit -= 1
            elif places > 0 and not self._actors.waiting:
                spawn.claim = True
                self._actors.taken += 1
                places -= 1
            else:
                self._actors.last_left = spawn.id
        return places

    def _may_poll(self) -> bool:
        if self.draining:  # It claims nothing, but its running activities may be cancelled.
            return bool(self.activities.running) and self._poll_at <= self._env.now()
        newly_claimed = len(self.residents.newly_claimed)
        return (
            (self._jobs.waiting and self._free_slots() > 0)
            or (self._actors.waiting and newly_claimed < min(_CLAIMS, self.residents.capacity))
            or self._poll_at <= self._env.now()
        )

    # After a commit

    def absorb(self, receipt: Receipt, asked: int) -> None:
        if self.lease.beats_before:
            self._absorb_beats(self.lease.beats_before)
        self._failures = 0
        residents, poll = self.residents, self._poll
        if self._sent and type(self._sent[0]) is Join:
            self.lease.held, self._poll_at = True, 0
        if not self.lease.held or (poll is not None and receipt.outcomes[-1] == writes.FENCED):
            return self._lose_lease()
        residents.fill(receipt)
        actors, jobs = len(residents.newly_claimed), self.activities.tasks
        self._notice(receipt.notices)
        if poll is not None:
            claimed = len(residents.newly_claimed) - actors - self._actors.taken
            self._actors.polled(poll.actors, claimed, residents.ids)
            if self._slots:
                claimed = self.activities.tasks - jobs - self._jobs.taken
                self._jobs.polled(poll.jobs, claimed, self.activities.running)
        observed: list[CommittedTurn] | None = [] if self._plugins.observes else None
        residents.settle(receipt, self._outbox, observed, asked)
        if observed:
            self._plugins.committed(observed)
        if isinstance(self._suspect, Resident) and self._suspect not in residents.newly_claimed:
            self._acquit(self._suspect)
        if writes.FENCED in receipt.outcomes:  # A poll tells whether the lease itself is gone.
            self._poll_at = 0
            self.on_loss()
        self._poll_by(receipt.due if poll is None else receipt.outcomes[-1])

    def _notice(self, notices: list[Notice]) -> None:
        residents = self.residents
        for notice in notices:
            if type(notice) is Delivered:
                residents.deliver(notice)
            elif type(notice) is Job and not self.draining:  # Draining frees what is not running.
                self.activities.start(notice)
                if notice.crashes >= SUSPECT_AT:
                    self._try(notice)
            elif type(notice) is Claimed:
                actor = residents.admit(notice)
                if notice.actor.crashes >= SUSPECT_AT:
                    self._suspect = actor
            elif type(notice) is News:
                residents.announce(notice)
            elif type(notice) is JobStopped:
                self.activities.stop(notice.address)
            elif type(notice) is Lost and notice.uid in residents.by_uid:
                residents.drop(residents.by_uid[notice.uid], self._outbox)
                self.on_loss()

    def _try(self, job: Job) -> None:
        """Start no other suspect for a while, so that a job that kills at once dies without them.

        The last runs before poisoning keep all other jobs back, until the job has clearly
        outlasted its previous run. So it is poisoned only for deaths that are its own.
        """
        self._suspect = job
        if job.crashes < ALONE_AT:
            self._env.after(_STAGGER << job.crashes - SUSPECT_AT, lambda: self._acquit(job))
        else:
            self._env.after(job.survived * 3 // 2 + SECOND, lambda: self._clear(job))

    def _clear(self, job: Job) -> None:
        if self._suspect is job:
            self._outbox.append(ClearCrashes(job.address, job.claim))
            self._acquit(job)

    def _acquit(self, suspect: Resident | Job) -> None:
        if self._suspect is suspect:
            self._suspect = None
            self.hint()

    def _poll_by(self, moment: int | None) -> None:
        if moment is not None and moment < self._poll_at:
            self._poll_at = moment
            self._env.cancel(self._alarm)
            if moment > self._env.now():
                self._alarm = self._env.at(moment, self._wake)

    def _report(self, job: Job, ending: Finish | Reschedule) -> None:
        # After a crash the result is stored first, in case it was the actor that caused it.
        direct = type(ending) is Finish and not job.crashes and not self._must_reset
        if not (direct and type(ending) is Finish and self.residents.hand(ending)):
            self._outbox.append(ending)
        if self._job_routes[job.route] is not None:
            self._poll_at = 0
        if job.crashes:
            self._acquit(job)
        self._wake()

    def _absorb_beats(self, count: int) -> None:
        for _ in range(count):
            id, receipt = self.lease.beats.popleft()
            if id != self.lease.id or not self.lease.held:
                continue
            if receipt is None:  # It may have had news of our actors.
                self._must_reset = True
            elif receipt.outcomes[0] == writes.FENCED:
                self._lose_lease()
            else:
                self._notice(receipt.notices)
                self._poll_by(receipt.due)
                self._balance(receipt.outcomes[0])

    def _balance(self, workers: list[WorkerRow]) -> None:
        """Give up active actors if peers that can run them have clearly fewer."""
        residents = self.residents
        active, residents.active = list(residents.active), {}
        others = (worker for worker in workers if worker.id != self.lease.id)
        loads = [worker.load for worker in others if self._actor_routes.issubset(worker.routes)]
        fair = math.ceil((len(active) + sum(loads)) / (len(loads) + 1))
        surplus = active[fair:] if len(active) > 1.2 * fair else []
        residents.surplus = [actor for actor in surplus if actor not in residents.newly_claimed]
        self._leave_share = len(surplus) / len(active) if surplus else 0

    # Trouble

    def commit_failed(self, error: StoreError) -> None:
        """Whether or not it was stored, the store knows and we do not: start again from there."""
        self._absorb_beats(self.lease.beats_before)
        if self._resting:
            return
        self._failures += 1
        if (
            self._failures.bit_count() == 1
        ):  # The 1st, 2nd, 4th... so an outage cannot flood the log.
            log.error("a commit failed, and its work will be tried again: %s", error)
        if self.lease.held:
            kept = [write for write in self._sent if isinstance(write, Finish | Reschedule)]
            self._outbox[:0] = kept
            self.residents.drop_all(self._outbox)
            self._must_reset = True
            self.on_loss()
        self._suspect = self._suspect if isinstance(self._suspect, Job) else None
        self._resting = True
        pause = min(SECOND, 10_000 << min(self._failures, 10))
        self._env.after(pause, self._resume)

    def _resume(self) -> None:
        self._resting = False
        self._wake()

    def _lose_lease(self) -> None:
        if self.lease.held:
            log.warning("this worker's lease ran out and others took its work; it starts afresh")
        self.lease.held = self._must_reset = False
        self.residents.drop_all([])
        self.activities.abandon_all()
        self._outbox, self._suspect = [], None
        self.on_loss()
