"""Polling: what a worker hears, and the due work that it claims.

Claimable work waits in lanes, each a range of one index in order of `due`. A route has a lane for
ordinary work and one for suspects. Jobs have those again for each worker that they are pinned to.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from perdure.journal.notices import Lost
from perdure.journal.rows import ALONE_AT, SUSPECT_AT, Address
from perdure.journal.writes import Poll, Polled
from perdure.plugins.sql.records import JOB_COLUMNS, JOB_STATE_COLUMNS, JobState, read_job
from perdure.plugins.sql.rules import jobs
from perdure.plugins.sql.rules.limits import Allowances, holders
from perdure.plugins.sql.rules.registry import Needs, rule
from perdure.plugins.sql.schema import CLAIMABLE, SUSPECT, WATCHING
from perdure.plugins.sql.session import Row
from perdure.plugins.sql.transaction import Transaction

_RETRY_LOCKED: Final = 20_000  # When to look again at due work that another commit was holding.
_PIN_ROUNDS: Final = 8  # How often one poll looks further, past jobs that belong to other workers.

_ALL: Final = 2**31

_LOST: Final = "SELECT uid FROM @lost WHERE worker = ? ORDER BY uid"
_LANE: Final = {False: CLAIMABLE, True: SUSPECT}
_ACTOR_HEADS: Final = {
    suspect: f"""SELECT v.route, (
        SELECT due FROM @actors WHERE route = v.route AND {lane} ORDER BY due LIMIT 1
    ) FROM [route]"""
    for suspect, lane in _LANE.items()
}
_DUE_ACTORS: Final = {
    suspect: f"""SELECT due, uid FROM @actors WHERE route = ? AND {lane} AND due <= ?
    ORDER BY due, uid LIMIT ? {{skip}}"""
    for suspect, lane in _LANE.items()
}
_JOB_HEADS: Final = {
    suspect: f"""SELECT v.route, v.pin, (
        SELECT due FROM @jobs WHERE route = v.route AND pin = v.pin AND {lane} ORDER BY due LIMIT 1
    ) FROM [route, pin]"""
    for suspect, lane in _LANE.items()
}
_DUE_JOBS: Final = {
    suspect: f"""SELECT {JOB_STATE_COLUMNS} FROM @jobs AS t
    WHERE route = ? AND pin = ? AND {lane} AND due <= ?
    ORDER BY {"crashes DESC, " * suspect}due, uid, op LIMIT ? {{skip}}"""
    for suspect, lane in _LANE.items()
}
_WATCHING: Final = f"""
    SELECT uid FROM @actors WHERE route = ? AND {WATCHING} AND status || '' = 'running'
    AND crashes < {SUSPECT_AT} LIMIT ? {{skip}}"""
_WHOLE_JOBS: Final = f"""
    SELECT {JOB_COLUMNS} FROM [uid, incarnation, op] JOIN @jobs AS t
    ON <<t.uid = v.uid AND t.incarnation = v.incarnation AND t.op = v.op>>"""


def _poll_needs(needs: Needs, write: Poll) -> None:
    needs.poll = write


@rule(Poll, _poll_needs)
def poll(tx: Transaction, write: Poll) -> Polled | None:
    """News of the worker's actors is collected earlier, as the commit loads its first rows."""
    if not write.search and not tx.left_new_job:
        return None
    tx.save()
    lost = tx.db.query(_LOST, tx.worker_id) if write.search else ()
    actors, activities = _ActorLanes(tx, write), _JobLanes(tx, write)
    places = min(write.actors, write.new_actors - tx.new_actors if write.new_actors else _ALL)
    rooms: list[tuple[_ActorLanes | _JobLanes, bool, int]] = [
        (actors, True, write.search and write.suspect),
        (activities, True, write.search and write.suspect and write.jobs > tx.new_jobs),
        (actors, False, write.search and places),
        (activities, False, write.jobs - tx.new_jobs),
    ]
    looks = [
        (lanes, suspect, room, lanes.heads(suspect)) for lanes, suspect, room in rooms if room > 0
    ]
    if write.search:
        _tell_of_endings(tx, [*lost])
    else:
        tx.due = None  # The search finds when the next job is due.

    times: list[int] = []
    has_suspect = False
    suspect_of: object = None
    for lanes, suspect, room, rows in looks:
        heads = [head for head in rows if head[-1] is not None]
        claimed, room = 0, room - (lanes is suspect_of)  # A claimed suspect uses a place.
        if room and not (suspect and has_suspect):
            claimed = lanes.claim(heads, suspect, room)
        if claimed or lanes.moved:
            tx.save()
            heads = [head for head in lanes.heads(suspect) if head[-1] is not None]
        if suspect and claimed:
            has_suspect, suspect_of = True, lanes
        left_some = claimed == room or lanes.moved or (suspect and has_suspect)
        due = lanes.times(heads)
        times += (t if t > tx.now or left_some else tx.now + _RETRY_LOCKED for t in due)
        if not suspect:
            more = any(time <= tx.now for time in due) or (lanes is actors and write.outdated)
            lanes.has_backlog = claimed == room and bool(more)
    actors_wait = actors.has_backlog if write.search else None
    return Polled(min(times, default=None), actors_wait, activities.has_backlog)


def _tell_of_endings(tx: Transaction, lost: list[Row]) -> None:
    """Tell the worker which of its jobs were stopped, and which of its actors terminated."""
    for job in tx.select_jobs("owner = ? AND due IS NOT NULL {skip}", tx.worker_id):
        jobs.tell_stopped(tx, job)
    if lost:
        tx.notices += (Lost(uid) for (uid,) in lost)
        drop = "DELETE FROM @lost WHERE worker = ? AND uid IN <<SELECT v.uid FROM [uid]>>"
        tx.db.execute(drop, tx.worker_id, rows=lost)


@dataclass
class _ActorLanes:
    tx: Transaction
    poll: Poll
    moved = False
    has_backlog = True  # Until a search shows that no due actor is left.

    def heads(self, suspect: bool) -> Iterable[Row]:
        """Each lane's route, and when its first actor is due."""
        routes = [(route,) for route in self.poll.actor_routes]
        return self.tx.db.query(_ACTOR_HEADS[suspect], rows=routes)

    def times(self, heads: list[Row]) -> list[int]:
        return [due + self.poll.patience for _, due in heads]

    def claim(self, heads: list[Row], suspect: bool, room: int) -> int:
        tx = self.tx
        cutoff = tx.now - self.poll.patience
        lanes = [
            tx.db.query(_DUE_ACTORS[suspect], route, cutoff, room)
            for route, due in heads
            if due <= cutoff
        ]
        uids = [uid for _, uid in sorted(row for lane in lanes for row in lane)[:room]]
        for route in () if suspect else self.poll.outdated:
            watching = tx.db.query(_WATCHING, route, room)
            uids = [*dict.fromkeys([*uids, *(uid for (uid,) in watching)])][:room]
        if uids:
            tx.load_actors(uids)
            tx.give([tx.cache.actors[uid] for uid in uids])
        return len(uids)


@dataclass
class _JobLanes:
    tx: Transaction
    poll: Poll
    moved = False  # Whether the last `claim` pinned jobs to other workers.
    has_backlog = True
    alone = False  # Whether a claimed job must start without others.
    allowances: Allowances = field(init=False)

    def __post_init__(self) -> None:
        self.allowances = Allowances(self.tx, self.poll.job_routes)

    def heads(self, suspect: bool) -> Iterable[Row]:
        """Each lane's route and pin, and when its first job is due."""
        lanes = [(route, pin) for route in self.poll.job_routes for pin in ("", self.tx.worker_id)]
        return self.tx.db.query(_JOB_HEADS[suspect], rows=lanes)

    def times(self, heads: list[Row]) -> list[int]:
        times = (self.allowances.earliest(route, due) for route, _, due in heads)
        return [time for time in times if time is not None]

    def claim(self, heads: list[Row], suspect: bool, room: int) -> int:
        if self.alone:
            return 0
        lanes = [(route, pin) for route, pin, due in heads if due <= self.tx.now]
        self.allowances.load(route for route, _ in lanes)
        taken: list[Address] = []
        for _ in range(_PIN_ROUNDS):
            self.moved = False
            taken += self._claim_round(lanes, suspect, room - len(taken))
            if not self.moved or len(taken) == room:
                break
        if taken:
            self.tx.flush()
            whole = {row[:3]: row for row in self.tx.db.query(_WHOLE_JOBS, rows=taken)}
            self.tx.notices += (read_job(whole[address]) for address in taken)
        return len(taken)

    def _claim_round(self, lanes: list[tuple[str, str]], suspect: bool, room: int) -> list[Address]:
        tx = self.tx
        tx.flush()
        answers = [
            (route, tx.db.query(_DUE_JOBS[suspect], route, pin, tx.now, limit))
            for route, pin in lanes
            if (limit := self.allowances.room(route, room))
        ]
        due = [(route, job) for route, rows in answers for job in tx.accept_jobs(rows)]
        due.sort(key=lambda pair: (-pair[1].crashes * suspect, pair[1].due, pair[1].address))
        chosen: list[tuple[str, JobState]] = []
        for route, job in due:
            if len(chosen) < room and self.allowances.reserve(route):
                chosen.append((route, job))
        holder = holders(tx, {job.affinity for _, job in chosen if job.affinity is not None})
        taken = []
        for route, job in chosen:
            if job.affinity is None or holder[job.affinity] == tx.worker_id:
                job.quota = self.allowances.spend(route)
                job.owner, job.due, job.pin, job.claim = tx.worker_id, None, "", job.claim + 1
                job.started = tx.now
                self.alone |= job.crashes >= ALONE_AT
                jobs.use_affinity(tx, job)
                taken.append(job.address)
            else:
                self.allowances.refund(route)
                job.pin, self.moved = holder[job.affinity], True
            tx.save_job(job)
        return taken
