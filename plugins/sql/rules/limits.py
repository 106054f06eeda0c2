"""Whether work may be claimed: as it is created, and by a worker that lacks its affinity key."""

from collections.abc import Iterable
from typing import Final

from perdure.journal.hints import EVERY_WORKER
from perdure.journal.writes import Schedule
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.schema import HELD, NEW
from perdure.plugins.sql.session import Row
from perdure.plugins.sql.transaction import Transaction

_GOLDEN_RATIO: Final = 0.618034  # Its multiples spread evenly between whole numbers.

_HELD: Final = f"SELECT uid FROM @actors WHERE name = ? AND pin = '{HELD}'"
_ALL_HELD: Final = (
    f"SELECT t.uid FROM [name] JOIN @actors AS t ON <<t.name = v.name AND pin = '{HELD}'>>"
)
# Sharing a key's row keeps its worker from being dismissed, and still lets that worker use it.
_HOLDERS: Final = """
    SELECT affinity, worker FROM @affinities
    WHERE affinity IN <<SELECT v.affinity FROM [affinity]>> {share}"""
_TAKE_KEYS: Final = """
    INSERT INTO @affinities (affinity, worker, used) SELECT v.affinity, ?, ? FROM [affinity]
    WHERE true ON CONFLICT DO NOTHING"""


def claim_new_actor(tx: Transaction, actor: Actor) -> bool:
    """Whether the committing worker gets the actor as it is created."""
    poll = tx.poll
    if poll is None or not tx.leased or actor.route not in poll.actor_routes:
        return False
    if actor.start is not None or (actor.pin and actor.name in poll.actor_quotas):
        return False
    if tx.new_actors >= poll.new_actors or tx.new_actor_bytes >= poll.actor_bytes:
        return False
    if actor.uid * _GOLDEN_RATIO % 1 < poll.leave_share:
        return False
    tx.new_actors += 1
    tx.new_actor_bytes += actor.size
    return True


def claim_new_job(tx: Transaction, job: Schedule, size: int) -> bool:
    """Whether the committing worker gets the job as it is created. If not, a search may."""
    poll = tx.poll
    if poll is None or job.route not in poll.job_routes:
        tx.note_job_due(tx.now)
        return False
    unlimited = poll.job_routes[job.route] is None and job.affinity is None
    if unlimited and tx.new_jobs < poll.new_jobs and tx.new_job_bytes < poll.job_bytes:
        tx.new_jobs += 1
        tx.new_job_bytes += size
        return True
    tx.left_new_job = True  # So this commit's poll searches for it, and no other need follow.
    tx.topics |= EVERY_WORKER
    return False


def holders(tx: Transaction, keys: set[str]) -> dict[str, str]:
    """The worker that has each affinity key. The committing worker takes the free keys."""
    workers: dict[str, str] = {}
    while missing := [(key,) for key in sorted(keys - workers.keys())]:
        workers.update(tx.db.query(_HOLDERS, rows=missing))
        if free := [row for row in missing if row[0] not in workers]:
            tx.db.execute(_TAKE_KEYS, tx.worker_id, tx.now, rows=free)
    return workers


def free_place(tx: Transaction, actor: Actor) -> None:
    """The actor has ended, and another may have been waiting for its place."""
    actor.quota = None
    _release(tx, tx.db.query(f"{_HELD} AND group_name = ?", actor.name, actor.group_name))
    tx.note_due(tx.now)


def release_held(tx: Transaction, routes: Iterable[str]) -> None:
    """For a worker that joins, as it may have higher limits."""
    _release(tx, tx.db.query(_ALL_HELD, rows=[(route,) for route in routes]))
    tx.db.execute(f"UPDATE @jobs SET pin = '' WHERE pin = '{HELD}'")


def _release(tx: Transaction, rows: Iterable[Row]) -> None:
    tx.load_actors(uids := sorted(uid for (uid,) in rows))
    for actor in filter(None, map(tx.actor, uids)):
        actor.pin = NEW if actor.pin == HELD else actor.pin
