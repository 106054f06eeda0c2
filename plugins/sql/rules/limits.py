"""Whether work may be claimed: by the worker's room, an activity's quota, and an affinity key."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Final

from perdure.journal.time import micros
from perdure.journal.writes import Quota, Schedule
from perdure.plugins.sql import changes
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.session import scalar
from perdure.plugins.sql.transaction import Transaction

# Claims that a rate would space more closely than this may come together, as polls cannot.
_BURST: Final = 20_000
_GOLDEN_RATIO: Final = 0.618034  # Its multiples spread evenly between whole numbers.

_NEW_QUOTA: Final = "INSERT INTO @quotas (name, next_claim) VALUES (?, 0) ON CONFLICT DO NOTHING"
_QUOTA: Final = "SELECT next_claim FROM @quotas WHERE name = ? {lock}"
_RUNNING: Final = "SELECT count(*) FROM @jobs WHERE quota = ?"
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
    left_to_others = actor.uid * _GOLDEN_RATIO % 1 < poll.leave_share
    claimed = tx.new_actors < poll.new_actors and actor.start is None and not left_to_others
    tx.new_actors += claimed
    return claimed


def claim_new_job(tx: Transaction, job: Schedule) -> bool:
    """Whether the committing worker gets the job as it is created. If not, a search may."""
    poll = tx.poll
    if poll is None or job.route not in poll.job_routes:
        return False
    unlimited = poll.job_routes[job.route] is None and job.affinity is None
    claimed = unlimited and tx.new_jobs < poll.new_jobs
    tx.new_jobs += claimed
    tx.left_new_job |= not claimed
    return claimed


def holders(tx: Transaction, keys: set[str]) -> dict[str, str]:
    """The worker that has each affinity key. The committing worker takes the free keys."""
    workers: dict[str, str] = {}
    while missing := [(key,) for key in sorted(keys - workers.keys())]:
        workers.update(tx.db.query(_HOLDERS, rows=missing))
        if free := [row for row in missing if row[0] not in workers]:
            tx.db.execute(_TAKE_KEYS, tx.worker_id, tx.now, rows=free)
    return workers


@dataclass
class _Allowance:
    name: str
    places: float  # How many more may run at once.
    interval: int  # Between claims.
    next_claim: int
    reserved: int = 0


class Allowances:
    """What is left of the quotas of one poll's routes."""

    def __init__(self, tx: Transaction, quotas: Mapping[str, Quota | None]) -> None:
        self._tx = tx
        self._quotas = quotas
        self._loaded: dict[str, _Allowance] = {}

    def load(self, routes: Iterable[str]) -> None:
        """Lock the routes' quotas, so that no other worker counts on the same places."""
        tx, db = self._tx, self._tx.db
        quotas = {quota.name: quota for route in routes if (quota := self._quotas[route])}
        for name in sorted(quotas.keys() - self._loaded.keys()):
            quota = quotas[name]
            tx.flush()
            while (next_claim := scalar(db.query(_QUOTA, name))) is None:
                db.execute(_NEW_QUOTA, name)
            places = math.inf
            if quota.concurrency is not None:
                places = quota.concurrency - scalar(db.query(_RUNNING, name))
            interval = 0 if quota.rate is None else micros(1 / quota.rate)
            # No claim is further off than one interval, unless the clock or the rate has changed.
            if next_claim > tx.now + interval:
                next_claim = tx.now + interval
                tx.pending[changes.SAVE_QUOTA][name] = (next_claim, name)
            next_claim = max(next_claim, tx.now - max(0, _BURST - interval))
            self._loaded[name] = _Allowance(name, places, interval, next_claim)

    def room(self, route: str, most: int) -> int:
        """How many of the route's jobs may be claimed now, up to `most`."""
        if (left := self._of(route)) is None:
            return most
        room = min(most + left.reserved, left.places)
        if left.interval:
            room = min(room, (self._tx.now - left.next_claim) // left.interval + 1)
        return max(0, int(room) - left.reserved)

    def reserve(self, route: str) -> bool:
        """Set one claim aside, to `spend` or `refund`, if there is room for it."""
        if not self.room(route, 1):
            return False
        if (left := self._of(route)) is not None:
            left.reserved += 1
        return True

    def refund(self, route: str) -> None:
        if (left := self._of(route)) is not None:
            left.reserved -= 1

    def spend(self, route: str) -> str | None:
        """Returns the name of the quota that the claim counts against."""
        if (left := self._of(route)) is None:
            return None
        left.reserved -= 1
        left.places -= 1
        if left.interval:
            left.next_claim += left.interval
            self._tx.pending[changes.SAVE_QUOTA][left.name] = (left.next_claim, left.name)
        return left.name

    def earliest(self, route: str, due: int) -> int | None:
        """When a job that is due then could be claimed; None if another must finish first."""
        if (left := self._of(route)) is None or due > self._tx.now:
            return due
        return max(due, left.next_claim) if left.places > 0 else None

    def _of(self, route: str) -> _Allowance | None:
        quota = self._quotas[route]
        return None if quota is None else self._loaded.get(quota.name)
