"""Workers: joining, renewing, leaving, and being reaped."""

import json
from collections.abc import Collection
from typing import Final

from perdure.journal.rows import Address, WorkerRow
from perdure.journal.time import SECOND
from perdure.journal.writes import KEY_LIFETIME, OK, Beat, Join, Outcome, Reset
from perdure.plugins.sql import jobs, mail
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.schema import BY_STATUS, PINNED, WORKERS
from perdure.plugins.sql.session import Insert, Presence, Row, Session, scalar

AFFINITY_LIFETIME: Final = 300 * SECOND

_SWEEP: Final = 5000  # Expired rows of each kind that one beat drops.
_PUT_WORKER: Final = Insert(WORKERS, replace=True)
_STALLED: Final = f"SELECT uid, route FROM @actors WHERE status = 'stalled' AND {BY_STATUS}"
# "+ 0" keeps a planner from walking every actor to save a sort.
_FREE_ACTORS: Final = """
    UPDATE @actors SET owner = NULL, due = wake,
        crashes = crashes + CASE WHEN wake <= ? THEN ? ELSE 0 END
    WHERE uid IN <<SELECT uid FROM @actors WHERE owner = ? ORDER BY uid + 0 {lock}>>"""
_EXPIRE_KEYS: Final = f"""
    DELETE FROM @send_keys WHERE rowid IN <<
        SELECT rowid FROM @send_keys WHERE time <= ? ORDER BY time LIMIT {_SWEEP} {{skip}}>>"""
_EXPIRE_REPLIES: Final = f"""
    DELETE FROM @requests WHERE rowid IN <<
        SELECT rowid FROM @requests WHERE answered <= ?
        ORDER BY answered LIMIT {_SWEEP} {{skip}}>>"""
_IDLE_AFFINITIES: Final = f"""
    SELECT worker, affinity FROM @affinities AS t WHERE used <= ? AND (
        SELECT 1 FROM @jobs WHERE owner = t.worker AND affinity = t.affinity LIMIT 1
    ) IS NULL ORDER BY used LIMIT {_SWEEP} {{skip}}"""
_DROP_AFFINITIES: Final = """
    DELETE FROM @affinities WHERE affinity IN <<SELECT v.affinity FROM [worker, affinity]>>"""
_WITH_PINS: Final = f"""
    SELECT v.worker, v.affinity FROM [worker, affinity] WHERE (
        SELECT 1 FROM @jobs WHERE pin = v.worker AND affinity = v.affinity AND {PINNED} LIMIT 1
    ) = 1"""
_UNPIN: Final = f"""
    UPDATE @jobs SET pin = '' WHERE pin = ? AND affinity = ? AND {PINNED}"""


def live_workers(db: Session, presence: Presence, now: int) -> list[WorkerRow]:
    rows = db.query("SELECT id, route_list, load, expires FROM @workers ORDER BY id")
    return [
        WorkerRow(id, json.loads(routes), load, expires)
        for id, routes, load, expires in rows
        if expires > now and not presence.vanished(id)
    ]


def join(ledger: Ledger, write: Join) -> Outcome:
    worker = ledger.me
    ledger.presence.arrive(worker)
    ledger.db.change(_PUT_WORKER, [(worker, 0, ledger.now + write.lease, json.dumps(write.routes))])
    ledger.leased = True
    _reap(ledger)
    ledger.save()
    routes = set(write.routes)
    uids = sorted(uid for uid, route in ledger.db.query(_STALLED) if route in routes)
    ledger.load_actors(uids)
    for uid in uids:
        if (actor := ledger.actor(uid)) is not None and actor.status == "stalled":
            mail.resume(ledger, actor)
    return OK


def beat(ledger: Ledger, write: Beat) -> list[WorkerRow]:
    renew = "UPDATE @workers SET load = ?, expires = ? WHERE id = ?"
    ledger.db.execute(renew, write.load, ledger.now + write.lease, ledger.me)
    _reap(ledger)
    _sweep(ledger)
    return live_workers(ledger.db, ledger.presence, ledger.now)


def reset(ledger: Ledger, write: Reset) -> Outcome:
    if write.leave:
        _dismiss(ledger, ledger.me)
        ledger.overdue.pop(ledger.me, None)
        ledger.leased = False
    else:
        _free_work(ledger, ledger.me, keep=set(write.keep))
    return OK


def _reap(ledger: Ledger) -> None:
    """Dismiss workers that have vanished, or whose expired lease this worker sees a second time.

    After an outage every lease has expired. Waiting for the second look lets the living renew.
    """
    seen, overdue = ledger.overdue.get(ledger.me, set()), set()
    for lease in list(ledger.db.query("SELECT id, expires FROM @workers ORDER BY id")):
        worker, expires = lease
        if worker == ledger.me:
            continue
        vanished = ledger.presence.vanished(worker)
        if expires > ledger.now and not vanished:
            continue
        # A worker in the middle of a commit holds its row, and is not dead.
        if scalar(
            ledger.db.query("SELECT 1 FROM @workers WHERE id = ? AND expires = ? {skip}", *lease)
        ):
            if vanished or lease in seen:
                _dismiss(ledger, worker, died_by=min(expires, ledger.now))
            overdue.add(lease)
    ledger.overdue[ledger.me] = overdue


def _dismiss(ledger: Ledger, worker: str, died_by: int | None = None) -> None:
    db = ledger.db
    db.execute("DELETE FROM @workers WHERE id = ?", worker)
    _free_work(ledger, worker, died_by)
    ledger.save()
    held = "SELECT worker, affinity FROM @affinities WHERE worker = ? ORDER BY affinity {lock}"
    _drop_affinities(ledger, list(db.query(held, worker)))
    ledger.forget()
    ledger.presence.depart(worker)


def _free_work(
    ledger: Ledger, worker: str, died_by: int | None = None, keep: Collection[Address] = ()
) -> None:
    """If the worker has died, the work that it held gains a crash."""
    db, blame = ledger.db, died_by is not None
    ledger.save()
    ledger.forget()
    wake = db.query("SELECT min(wake) FROM @actors WHERE owner = ?", worker)
    db.execute(_FREE_ACTORS, ledger.now, int(blame), worker)
    db.execute("DELETE FROM @lost WHERE worker = ?", worker)
    if (due := scalar(wake)) is not None:
        ledger.note_due(due)
    owned = ledger.select_jobs("owner = ? {lock}", worker)
    ledger.load_actors([job.address.uid for job in owned])
    for job in owned:
        if job.address not in keep:
            if died_by is not None:
                job.crashes += 1
                job.survived = max(0, died_by - job.started) if job.started else 0
            jobs.free(ledger, job, ledger.now)
        elif job.stopped:
            jobs.tell_stopped(ledger, job)


def _sweep(ledger: Ledger) -> None:
    db = ledger.db
    ledger.flush()
    db.execute(_EXPIRE_KEYS, ledger.now - KEY_LIFETIME)
    db.execute(_EXPIRE_REPLIES, ledger.now - KEY_LIFETIME)
    _drop_affinities(ledger, list(db.query(_IDLE_AFFINITIES, ledger.now - AFFINITY_LIFETIME)))


def _drop_affinities(ledger: Ledger, held: list[Row]) -> None:
    """Free these (worker, key) pairs, and the jobs that were waiting for those workers."""
    if not held:
        return
    ledger.db.execute(_DROP_AFFINITIES, rows=held)
    for pinned in list(ledger.db.query(_WITH_PINS, rows=held)):
        ledger.db.execute(_UNPIN, *pinned)
        ledger.jobs.clear()
        ledger.note_due(ledger.now)
