"""How much work a worker asks the store for, and when. The store decides which work it gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from perdure.journal.notices import Receipt
from perdure.journal.rows import ALONE_AT, SUSPECT_AT, Address, Job, WorkerRow
from perdure.journal.time import SECOND
from perdure.journal.writes import ClearCrashes, Poll, Polled, Quota, Schedule
from perdure.runtime.activities import Activities
from perdure.runtime.cache import ActorCache
from perdure.runtime.environment import Alarm, Environment
from perdure.runtime.plan import PlannedTurn, Resident
from perdure.runtime.searches import Shift, excess

_MOST_CLAIMED: Final = 128  # Stored actors at once, which limits the journals that await replay.
_MOST_NEW: Final = 1024  # Actors that are claimed as they are created.
_STARTS_PER_PLACE: Final = 8  # See `_extra_places`.
_PATIENCE: Final = 20_000  # How long a worker with more than its share leaves due actors to others.
_STAGGER: Final = 10_000  # Between the starts of suspect jobs. It doubles with each crash.
_JOB_BYTES: Final = 32 << 20  # Of the arguments of the activities that run at once.
_NEVER: Final = 2**63


@dataclass(slots=True, eq=False)
class Claiming:
    actor_routes: frozenset[str]
    job_routes: Mapping[str, Quota | None]
    _actor_quotas: Mapping[str, Quota]
    _outdated_routes: Sequence[str]
    _slots: int
    _cache: ActorCache
    _activities: Activities
    _env: Environment
    _wake: Callable[[], None]
    suspect: Resident | Job | None = None  # In quarantine. No other suspect is claimed.
    stopped: bool = False  # The worker is closing, and takes no more work.
    shift: Shift = field(default_factory=Shift)
    _search_at: int = 0
    _alarm: Alarm | None = None
    # While older work waits in the store, new work queues behind it, so that none starves.
    _actors_wait: bool = False
    _jobs_wait: bool = False
    _unstarted: int = 0  # The most newly claimed actors since `_extra_places` last gave any.
    _leave_share: float = 0  # Of new actors, the part to leave to other workers.
    _turns: dict[object, Any] = field(default_factory=dict)
    _large_jobs: dict[Address, int] = field(default_factory=dict)  # With the sizes of their bodies.

    # When

    def search_soon(self) -> None:
        self._search_at = 0
        self._wake()

    def search_by(self, moment: int | None) -> None:
        if moment is not None and moment < self._search_at:
            self._search_at = moment
            self._env.cancel(self._alarm)
            if moment > self._env.now():
                self._alarm = self._env.at(moment, self._wake)

    def should_poll(self) -> bool:
        return self._should_search() or self._can_refill()

    def _should_search(self) -> bool:
        if self.stopped:  # Only to hear whether a running activity has been cancelled.
            return bool(self._activities.running) and self._search_at <= self._env.now()
        return self._search_at <= self._env.now() or bool(
            self._actors_wait and self._free_places(_MOST_CLAIMED) and self._cache.claim_budget()
        )

    def _can_refill(self) -> bool:
        return self._jobs_wait and not self.stopped and self._free_slots() > 0

    # How much

    def poll(self, may_create_work: bool, turns: list[PlannedTurn]) -> Poll | None:
        extra = self._extra_places() if self._actors_wait else 0
        if search := bool(extra) or self._should_search():
            self._search_at = _NEVER
        backlog = self._can_refill()
        if self.stopped or not (search or backlog or may_create_work):
            return Poll(self.actor_routes, {}, 0, 0, False) if search else None
        jobs, actor_bytes = self._free_slots(), self._cache.claim_budget()
        return Poll(
            self.actor_routes,
            self.job_routes,
            (extra or self._free_places(_MOST_CLAIMED)) if search and actor_bytes else 0,
            jobs,
            self.suspect is None,
            _PATIENCE if self._leave_share else 0,
            search,
            0 if self._actors_wait or not actor_bytes else self._free_places(_MOST_NEW),
            0 if self._jobs_wait or (turns and _must_choose(turns, jobs)) else jobs,
            self._leave_share,
            self._outdated_routes,
            self._actor_quotas,
            actor_bytes,
            self._free_job_bytes() if self._large_jobs else _JOB_BYTES,
            self._turns,
            backlog,
        )

    def _free_slots(self) -> int:
        alone = type(self.suspect) is Job and self.suspect.crashes >= ALONE_AT
        if alone or (self._large_jobs and self._free_job_bytes() <= 0):
            return 0
        return self._activities.room(self._slots)

    def _free_job_bytes(self) -> int:
        running = self._activities.running
        self._large_jobs = {job: size for job, size in self._large_jobs.items() if job in running}
        return _JOB_BYTES - sum(self._large_jobs.values())

    def note_large(self, job: Job) -> None:
        self._large_jobs[job.address] = len(job.body)

    def _extra_places(self) -> int:
        """Room for stored actors while those that were claimed as they were created take it all.

        Without it, later work would wait for nearly all of those. It comes only as they start.
        """
        unstarted = len(self._cache.newly_claimed)
        if self.stopped or self._free_places(_MOST_CLAIMED) or not self._cache.claim_budget():
            self._unstarted = unstarted
        places = max(0, self._unstarted - unstarted) // _STARTS_PER_PLACE
        if places or unstarted > self._unstarted:
            self._unstarted = unstarted
        return min(places, self._free_places(_MOST_NEW))

    def _free_places(self, most: int) -> int:
        cache = self._cache
        room = (most if most < cache.capacity else cache.capacity) - len(cache.newly_claimed)
        return room if room > 0 else 0

    def handle_result(self, poll: Poll | None, polled: Polled | None, receipt: Receipt) -> None:
        if polled is not None:
            self._jobs_wait = polled.jobs_wait
            if polled.actors_wait is not None:
                self._actors_wait = polled.actors_wait
                if not polled.actors_wait:
                    self._unstarted = 0
            self.search_by(polled.due)
        if receipt.due is not None and (poll is None or not poll.search):
            self.search_by(receipt.due)
        if isinstance(self.suspect, Resident) and self.suspect not in self._cache.newly_claimed:
            self.end_quarantine(self.suspect)

    def balance(self, workers: list[WorkerRow], id: str) -> None:
        """Give up active actors if peers that can run them have clearly fewer."""
        cache, self.shift = self._cache, Shift.among(workers, id)
        active, cache.active = cache.load(), {}
        able = [w for w in workers if w.id != id and self.actor_routes.issubset(w.routes)]
        loads = [len(active), *(worker.load for worker in able)]
        surplus = active[len(active) - excess(len(active), loads) :]
        cache.surplus = [actor for actor in surplus if actor not in cache.newly_claimed]
        self._leave_share = len(surplus) / len(active) if surplus else 0

    # Suspects: work that was running when two or more workers died

    def begin_quarantine(self, job: Job, store: Callable[[ClearCrashes], None]) -> None:
        """Start no other suspect for a while, so that a job that kills at once dies without them.

        The last runs before poisoning keep all other jobs back, until the job has clearly
        outlasted its previous run. So it is poisoned only for deaths that are its own.
        """

        def end() -> None:
            if self.suspect is job and alone:
                store(ClearCrashes(job.address, job.claim))
            self.end_quarantine(job)

        self.suspect, alone = job, job.crashes >= ALONE_AT
        length = job.survived * 3 // 2 + SECOND if alone else _STAGGER << job.crashes - SUSPECT_AT
        self._env.after(length, end)

    def end_quarantine(self, suspect: Resident | Job) -> None:
        if self.suspect is suspect:
            self.suspect = None
            self.search_soon()


def _must_choose(turns: list[PlannedTurn], room: int) -> bool:
    """Whether the turns schedule more jobs than fit, and the first may not be the ones to take."""
    scheduled = 0
    for _, turn, _ in turns:
        scheduled += len(turn.effects)
    if scheduled <= room:
        return False
    kinds: set[object] = set()
    for actor, turn, _ in turns:
        jobs = [effect for effect in turn.effects if type(effect) is Schedule]
        place = *actor.place[:2], actor.uid if len(jobs) > 1 else 0
        kinds.update((place, job.route, job.group, job.priority) for job in jobs)
    return len(kinds) > 1
