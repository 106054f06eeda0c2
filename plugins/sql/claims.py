"""Polling: what a worker hears, and the due work that it claims. `queues` chooses that work."""

from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, fields
from operator import attrgetter
from typing import Final

from perdure.journal import codec
from perdure.journal.hints import EVERY_WORKER
from perdure.journal.notices import Lost
from perdure.journal.rows import ALONE_AT, SUSPECT_AT, Job
from perdure.journal.writes import Poll, Polled, Quota
from perdure.plugins.sql import large
from perdure.plugins.sql.queues import FOR_ENDS, RETRY_LOCKED, Claimer, Queue, Statements
from perdure.plugins.sql.quotas import Allowance
from perdure.plugins.sql.records import JOB_STATE_COLUMNS, Actor, JobState
from perdure.plugins.sql.rules import cancelling, jobs
from perdure.plugins.sql.rules.limits import holders
from perdure.plugins.sql.rules.registry import Needs, rule
from perdure.plugins.sql.schema import HELD, JOBS, NEW, WATCHING
from perdure.plugins.sql.session import Row, Update, scalar
from perdure.plugins.sql.transaction import Transaction

_TIMED_OUT: Final = codec.encode("its timeout has passed")

_ACTORS: Final = Statements("actors", "uid, lane, due, size, crashes, group_name", "due, uid")
_JOBS: Final = Statements("jobs", JOB_STATE_COLUMNS, "due, uid, op")
_LOST: Final = """
    SELECT uid, (SELECT owner FROM @actors WHERE uid = t.uid) FROM @lost AS t
    WHERE worker = ? ORDER BY uid"""
_DEADLINE: Final = "SELECT deadline FROM @actors WHERE deadline > 0 ORDER BY deadline LIMIT 1"
_OVERDUE: Final = """
    SELECT uid FROM @actors WHERE deadline > 0 AND deadline <= ?
    ORDER BY deadline LIMIT 200 {skip}"""
_WATCHING: Final = f"""
    SELECT uid FROM @actors WHERE route = ? AND {WATCHING} AND status || '' = 'running'
    AND crashes < {SUSPECT_AT} LIMIT ? {{skip}}"""
_PAYLOADS: Final = """
    SELECT t.uid, t.incarnation, t.op, actor_id, body, last_error
    FROM [uid, incarnation, op] JOIN @jobs AS t
    ON <<t.uid = v.uid AND t.incarnation = v.incarnation AND t.op = v.op>>"""
_CLAIM_JOB: Final = Update(JOBS, ("claim", "owner", "due", "pin", "quota", "started", "lane"))

_claim_row: Final = attrgetter(*_CLAIM_JOB.columns)
# A `Job`'s last fields, all of which a `JobState` has too.
_job_details: Final = attrgetter(*(f.name for f in fields(Job) if f.default is not MISSING))


def _poll_needs(needs: Needs, write: Poll) -> None:
    needs.poll = write


@rule(Poll, _poll_needs)
def poll(tx: Transaction, write: Poll) -> Polled | None:
    """News of the worker's actors is collected earlier, as the commit loads its first rows."""
    if not (write.seeks_jobs or tx.left_new_job):
        return None
    tx.save()
    actors, activities = _Actors(tx, write), _Jobs(tx, write)
    suspect = write.suspect and write.seeks_jobs
    # For each kind: whether there is room for ordinary work, and for a suspect.
    rooms: list[tuple[_Actors | _Jobs, bool, bool]] = [
        (actors, write.search and not actors.is_full, suspect and write.search),
        (activities, not activities.is_full, suspect and not activities.is_full),
    ]
    rooms = [room for room in rooms if any(room[1:])]
    for claimer, *_ in rooms:
        claimer.look()
    deadline = tx.deadline
    if write.search:
        deadlines, lost = tx.db.query(_DEADLINE), tx.db.query(_LOST, tx.worker_id)
        _tell_of_endings(tx, lost)
        if (deadline := scalar(deadlines)) is not None and deadline <= tx.now:
            deadline = _cancel_overdue(tx)
            for claimer, *_ in rooms:
                claimer.look()

    has_suspect = any(claimer.claim_suspect() for claimer, _, wanted in rooms if wanted)
    for claimer, ordinary, suspects in rooms:
        if ordinary:
            claimer.claim()
        claimer.finish(ordinary, suspects, has_suspect)
    job_times = [] if activities.has_backlog else activities.times
    times = [*actors.times, *job_times, *filter(None, (deadline, tx.deadline))]
    actors_wait = actors.has_backlog if write.search else None
    return Polled(min(times, default=None), actors_wait, activities.has_backlog)


def _tell_of_endings(tx: Transaction, lost: Iterable[Row]) -> None:
    """Tell the worker which of its jobs were stopped, and which of its actors terminated."""
    for job in tx.select_jobs("owner = ? AND due IS NOT NULL {skip}", tx.worker_id):
        jobs.tell_stopped(tx, job)
    if lost := [*lost]:
        # After a repair the worker may have been given the actor again, and must then keep it.
        tx.notices += (Lost(uid) for uid, owner in lost if owner != tx.worker)
        drop = "DELETE FROM @lost WHERE worker = ? AND uid IN <<SELECT v.uid FROM [uid]>>"
        tx.db.execute(drop, tx.worker_id, rows=[(uid,) for uid, _ in lost])


def _cancel_overdue(tx: Transaction) -> int | None:
    """Cancel some of the actors whose timeouts have passed. Returns when to look for more."""
    uids = [uid for (uid,) in tx.db.query(_OVERDUE, tx.now)]
    tx.load_actors(uids)
    for actor in filter(None, map(tx.actor, uids)):
        actor.deadline = 0
        cancelling.cancel(tx, actor, _TIMED_OUT)
    tx.save()
    deadline: int | None = scalar(tx.db.query(_DEADLINE))
    return deadline and max(deadline, tx.now + (0 if uids else RETRY_LOCKED))


@dataclass(slots=True)
class _DueActor:
    uid: int
    lane: int | None
    due: int | None
    size: int
    crashes: int
    group_name: str


class _Actors(Claimer[_DueActor]):
    most_full = 32

    def __init__(self, tx: Transaction, poll: Poll) -> None:
        queues = [(route, pin) for route in sorted(poll.actor_routes) for pin in ("", NEW)]
        room = min(poll.actors, poll.new_actors - tx.new_actors) if poll.new_actors else poll.actors
        bytes = poll.actor_bytes - tx.new_actor_bytes
        super().__init__(tx, poll, _ACTORS, queues, room, bytes, poll.patience)
        self._taken: list[Actor] = []

    def _quota(self, queue: Queue) -> Quota | None:
        return self.poll.actor_quotas.get(queue.route) if queue.pin == NEW else None

    def _read(self, rows: Iterable[Row]) -> Sequence[_DueActor]:
        return [_DueActor(*row) for row in rows]

    def _own(self, uids: list[int]) -> list[Actor]:
        self.tx.load_actors(uids)
        actors = [self.tx.cache.actors[uid] for uid in uids]
        for actor in actors:
            self.tx.own(actor)
        self._taken += actors
        return actors

    def _take(self, chosen: list[tuple[Queue, _DueActor]]) -> Iterable[tuple[Queue, _DueActor]]:
        for (queue, _), actor in zip(chosen, self._own([w.uid for _, w in chosen]), strict=True):
            if queue.allowance is not None:
                actor.quota, actor.admitted_by = actor.name, f"{actor.admitted_by}{actor.name}\t"
        return ()

    def _put_off(self, allowance: Allowance, groups: list[tuple[Sequence[_DueActor], int]]) -> None:
        waiting = {work[0].group_name: work for work, _ in groups if work}
        uids = [each.uid for group in allowance.lock_full(waiting) for each in waiting[group]]
        self.tx.load_actors(uids)
        for uid in uids:
            self.tx.cache.actors[uid].pin = HELD

    def claim(self) -> None:
        super().claim()
        for route in self.poll.outdated:
            if not self.is_full:
                self.tx.save()
                uids = [uid for (uid,) in self.tx.db.query(_WATCHING, route, self.room)]
                self.room -= len(self._own(uids))

    def finish(self, ordinary: bool, suspects: bool, has_suspect: bool) -> None:
        self.tx.give(self._taken)
        super().finish(ordinary, suspects, has_suspect)
        if self._taken and self.has_backlog:
            self.tx.topics |= EVERY_WORKER
        self.has_backlog |= self.is_full and bool(self.poll.outdated)


class _Jobs(Claimer[JobState]):
    most_full = 128  # Jobs end often, and each ending brings back all that its group had hidden.

    def __init__(self, tx: Transaction, poll: Poll) -> None:
        queues = [(route, pin) for route in poll.job_routes for pin in ("", tx.worker_id)]
        room = poll.jobs - tx.new_jobs, poll.job_bytes - tx.new_job_bytes
        super().__init__(tx, poll, _JOBS, queues, *room)
        self._taken: list[tuple[str, JobState]] = []  # With their routes.

    def _quota(self, queue: Queue) -> Quota | None:
        return self.poll.job_routes[queue.route]

    def _read(self, rows: Iterable[Row]) -> Sequence[JobState]:
        return self.tx.accept_jobs(rows)

    def _take(self, chosen: list[tuple[Queue, JobState]]) -> Iterable[tuple[Queue, JobState]]:
        tx, worker, elsewhere = self.tx, self.tx.worker_id, []
        holder = holders(tx, {job.affinity for _, job in chosen if job.affinity is not None})
        for queue, job in chosen:
            if job.affinity is not None and holder[job.affinity] != worker:
                job.pin = holder[job.affinity]
                elsewhere.append((queue, job))
                tx.save_job(job)
                continue
            job.claim, job.owner, job.started = job.claim + 1, worker, tx.now
            job.due, job.pin, job.lane = None, "", None
            job.quota = queue.allowance.name if queue.allowance else None
            tx.pending[_CLAIM_JOB][job.address] = _claim_row(job) + job.address
            if job.crashes >= ALONE_AT:
                self.room = 0
            if job.affinity is not None:
                jobs.use_affinity(tx, job)
            self._taken.append((queue.route, job))
        return elsewhere

    def _put_off(self, allowance: Allowance, groups: list[tuple[Sequence[JobState], int]]) -> None:
        full = {work[0].group_name: work for work, until in groups if work and until == FOR_ENDS}
        for group in allowance.lock_full(full):
            for job in full[group]:
                job.pin = HELD
                self.tx.save_job(job)
                del self.tx.cache.jobs[job.address]  # It is released by SQL alone.
        for work, until in groups:
            for index, job in enumerate(work if until != FOR_ENDS else ()):
                job.due = until + index  # It keeps their order.
                self.tx.save_job(job)

    def finish(self, ordinary: bool, suspects: bool, has_suspect: bool) -> None:
        tx = self.tx
        rows: Iterable[Row] = ()
        if self._taken:
            tx.save()
            rows = tx.db.query(_PAYLOADS, rows=[job.address for _, job in self._taken])
        super().finish(ordinary, suspects, has_suspect)
        payloads, claimed = {each[:3]: each for each in rows}, []
        for route, job in self._taken:
            _, _, _, actor_id, body, error = payloads[job.address]
            claim = job.claim, job.attempt, job.crashes, job.owner, None, error
            claimed.append(
                Job(job.address, actor_id, route, job.affinity, body, *claim, *_job_details(job))
            )
        large.fill_in(tx.db, [(job.address.uid, job) for job in claimed])
        tx.notices += claimed
