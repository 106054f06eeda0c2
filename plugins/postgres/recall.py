"""Commits that take one round trip, because they start from what the last commits stored.

Such a commit reads nothing first. A check travels ahead of its changes, takes the usual locks, and
compares the server's rows, clock and next uids with those that the commit assumed. If any differs,
the changes do nothing, and the commit starts again in the usual way.

Only the worker's own actors are remembered. Others seldom write to them, and no other process can
have told such an actor that all mail up to some time has arrived.
"""

from dataclasses import dataclass
from typing import Final

from perdure.journal.hints import Changes, topic
from perdure.plugins.postgres.dialect import STALE
from perdure.plugins.postgres.session import CLOCK, Assumed, PostgresSession, TransactionId
from perdure.plugins.sql.cache import ActorKey
from perdure.plugins.sql.records import Actor, JobState
from perdure.plugins.sql.rules.registry import Needs
from perdure.plugins.sql.session import Row
from perdure.plugins.sql.transaction import Transaction

_MOST_ACTORS: Final = 2048
_MOST_LAG: Final = 50_000  # Microseconds by which a commit's time may be behind the server's.
_LONGEST_PAUSE: Final = 256

# A row has either a stored actor's uid and the transaction that last wrote it, or a new actor's
# uid and id. The check waits for no lock, since whoever holds a row may be about to change it.
_CHECK: Final = f"""
    SELECT set_config('{STALE}', CASE
        WHEN ({CLOCK}) NOT BETWEEN ? AND ? THEN 'on'
        WHEN ? = 1 AND NOT EXISTS (SELECT FROM @workers WHERE id = ? {{share}} SKIP LOCKED)
        THEN 'on'
        WHEN EXISTS (SELECT FROM [uid, writer, id] WHERE CASE
            WHEN v.id IS NULL THEN v.writer IS DISTINCT FROM (
                SELECT CAST(xmin AS text) FROM @actors WHERE uid = v.uid {{skip}})
            WHEN (SELECT uid FROM @actors WHERE id = v.id) IS NOT NULL THEN true
            ELSE v.uid <> nextval('@actor_uids') END)
        THEN 'on'
        ELSE '' END, true)"""


class Backoff:
    """Passes up chances to take a short cut, and more of them the more often it fails."""

    def __init__(self) -> None:
        self._pause = self.left = 0

    def allows(self) -> bool:
        if self.left:
            self.left -= 1
            return False
        self._pause = max(0, self._pause - 1)
        return True

    def failed(self) -> None:
        self.left = self._pause = min(2 * self._pause + 2, _LONGEST_PAUSE)


@dataclass(slots=True)
class _Known:
    actor: Actor
    writer: TransactionId
    # Some of its jobs that the worker is running. Another process changes such a job only as it
    # ends, repairs or frees the actor, so the check of the actor's row covers these too.
    jobs: list[JobState]


class Recall:
    """One transaction at a time calls `before` its rules run, and `after`."""

    def __init__(self) -> None:
        self.backoff = Backoff()
        self._known: dict[ActorKey, _Known] = {}
        self._worker: str | None = None  # Whose lease and actors these are.
        self._assumed: dict[int, _Known] = {}  # By the transaction under way.

    def forget(self) -> None:
        self._known.clear()
        self._worker = None

    def covers(self, db: PostgresSession, worker: str | None, needs: Needs) -> bool:
        """Whether all is known that a commit would read first."""
        if worker != self._worker or needs.requests or (needs.poll and needs.poll.seeks_jobs):
            return False
        if not needs.actors or (needs.fresh and db.next_uid is None):
            return False
        known, fresh, jobs = self._known, set(needs.fresh), set(needs.jobs)
        for key in set(needs.actors):
            if (each := known.get(key)) is not None:
                jobs.difference_update([job.address for job in each.jobs])
            elif key not in fresh:
                return False
        return not jobs

    def before(self, tx: Transaction, db: PostgresSession, needs: Needs) -> None:
        self._assumed = {}
        if db.was_stale:
            db.was_stale = False
            self.backoff.failed()
        if not (self.covers(db, tx.worker, needs) and self.backoff.allows()):
            return
        cache, worker, first = tx.cache, tx.worker, db.next_uid or 0
        rows: list[Row] = []
        new: list[str] = []
        for key in dict.fromkeys(needs.actors):
            if (each := self._known.get(key)) is None:
                tx.found[key] = None
                rows.append((first + len(new), None, key))
                new.append(str(key))
            elif (actor := each.actor).uid not in self._assumed:
                self._assumed[actor.uid] = each
                cache.actors[actor.uid] = cache.actors[actor.id] = actor
                for job in each.jobs:
                    cache.jobs[job.address] = job
                rows.append((actor.uid, each.writer.value, None))
        if worker is not None:
            cache.leaseholders.add(worker)
        now, is_servers = db.estimate_now()
        span = (now, now + _MOST_LAG) if is_servers else (0, 2**62)
        check = db.query(_CHECK, *span, int(worker is not None), worker or "", rows=rows)
        db.assumed = Assumed(check, now, range(first, first + len(new)))

    def after(self, tx: Transaction, db: PostgresSession, changed: Changes) -> None:
        """Remember what the transaction is about to store. If it fails, call `forget`."""
        known, worker = self._known, tx.worker if tx.leased else None
        if worker != self._worker or isinstance(changed, bool) or len(known) > 2 * _MOST_ACTORS:
            known.clear()
        self._worker = worker
        if worker is None or isinstance(changed, bool):
            return
        for address in (*tx.cache.jobs, *tx.no_jobs):
            self._drop(address.uid)
        for actor in tx.touched:
            self._drop(actor.uid)
            self._drop(actor.id)  # An actor that had this id may have been deleted.
            if actor.owner != worker or actor.uid not in tx.cache.actors:
                continue
            if topic(actor.id) in changed:
                known[actor.uid] = known[actor.id] = _Known(actor, db.transaction_id, [])
            elif (each := self._assumed.get(actor.uid)) is not None:
                known[actor.uid] = known[actor.id] = _Known(actor, each.writer, [])
        for job in tx.cache.jobs.values():
            if job.owner == worker and (each := known.get(job.address.uid)) is not None:
                each.jobs.append(job)

    def _drop(self, key: ActorKey) -> None:
        if (each := self._known.get(key)) is not None:
            del self._known[each.actor.uid], self._known[each.actor.id]
