"""Workers: joining, renewing, leaving, and being dismissed."""

import json
from collections.abc import Collection
from typing import Final

from perdure.journal.rows import Address, WorkerRow
from perdure.journal.time import SECOND
from perdure.journal.writes import KEY_LIFETIME, OK, Beat, Join, Outcome, Reset
from perdure.plugins.sql.rules import jobs, limits, mail
from perdure.plugins.sql.rules.registry import rule
from perdure.plugins.sql.schema import BY_STATUS, PARKED, PINNED, WORKERS
from perdure.plugins.sql.session import Insert, Row, scalar
from perdure.plugins.sql.transaction import Transaction
from perdure.plugins.sql.workers import live_workers

AFFINITY_LIFETIME: Final = 300 * SECOND

_MOST_EXPIRED: Final = 5000  # Expired rows of each kind that one beat drops.
_PUT_WORKER: Final = Insert(WORKERS, replace=True)
_STALLED: Final = f"SELECT uid, route FROM @actors WHERE status = 'stalled' AND {BY_STATUS}"
# "+ 0" keeps a planner from walking every actor to save a sort.
_FREE_ACTORS: Final = """
    UPDATE @actors SET owner = NULL, due = wake, handed = 0,
        crashes = crashes + CASE WHEN wake <= ? THEN ? ELSE 0 END
    WHERE uid IN <<SELECT uid FROM @actors WHERE owner = ? ORDER BY uid + 0 {lock}>>"""
_EXPIRE_KEYS: Final = f"""
    DELETE FROM @send_keys WHERE rowid IN <<
        SELECT rowid FROM @send_keys WHERE time <= ?
        ORDER BY time LIMIT {_MOST_EXPIRED} {{skip}}>>"""
_EXPIRE_REPLIES: Final = f"""
    DELETE FROM @requests WHERE rowid IN <<
        SELECT rowid FROM @requests WHERE answered <= ?
        ORDER BY answered LIMIT {_MOST_EXPIRED} {{skip}}>>"""
_IDLE_AFFINITIES: Final = f"""
    SELECT worker, affinity FROM @affinities AS t WHERE used <= ? AND (
        SELECT 1 FROM @jobs WHERE owner = t.worker AND affinity = t.affinity LIMIT 1
    ) IS NULL ORDER BY used LIMIT {_MOST_EXPIRED} {{skip}}"""
_DROP_AFFINITIES: Final = """
    DELETE FROM @affinities WHERE affinity IN <<SELECT v.affinity FROM [worker, affinity]>>"""
_WITH_PINS: Final = f"""
    SELECT v.worker, v.affinity FROM [worker, affinity] WHERE (
        SELECT 1 FROM @jobs WHERE pin = v.worker AND affinity = v.affinity AND {PINNED} LIMIT 1
    ) = 1"""
_UNPIN: Final = f"""
    UPDATE @jobs SET pin = '' WHERE pin = ? AND affinity = ? AND {PINNED}"""
_RETRY_PARKED: Final = (
    f"UPDATE @jobs SET due = ?, declined = '' WHERE {PARKED} AND due > 0 AND owner IS NULL"
)
_OFFERED: Final = f"pin = ? AND declined <> '' AND {PINNED}"


@rule(Join)
def join(tx: Transaction, write: Join) -> Outcome:
    worker = tx.worker_id
    tx.presence.arrive(worker)
    routes_text, about = json.dumps(write.routes), json.dumps(write.about)
    tx.db.change(_PUT_WORKER, [(worker, 0, tx.now + write.lease, routes_text, tx.now, about)])
    tx.leased = True
    _dismiss_dead_workers(tx)
    tx.save()
    tx.db.execute(_RETRY_PARKED, tx.now)
    tx.cache.jobs.clear()
    limits.release_held(tx, write.routes)
    routes = set(write.routes)
    uids = sorted(uid for uid, route in tx.db.query(_STALLED) if route in routes)
    tx.load_actors(uids)
    for uid in uids:
        if (actor := tx.actor(uid)) is not None and actor.status == "stalled":
            mail.resume(tx, actor)
    return OK


@rule(Beat)
def beat(tx: Transaction, write: Beat) -> list[WorkerRow]:
    renew = "UPDATE @workers SET load = ?, expires = ? WHERE id = ?"
    tx.db.execute(renew, write.load, tx.now + write.lease, tx.worker_id)
    _dismiss_dead_workers(tx)
    _drop_expired_rows(tx)
    return live_workers(tx.db, tx.presence, tx.now)


@rule(Reset)
def reset(tx: Transaction, write: Reset) -> Outcome:
    if write.leave:
        _dismiss(tx, tx.worker_id)
        tx.cache.expired_leases.pop(tx.worker_id, None)
        tx.leased = False
        return OK
    if write.closing:
        tx.db.execute("UPDATE @workers SET route_list = '[]' WHERE id = ?", tx.worker_id)
    _free_work(tx, tx.worker_id, keep=set(write.keep))
    if write.closing:
        _withdraw_offers(tx, tx.worker_id)
    return OK


def _dismiss_dead_workers(tx: Transaction) -> None:
    """Dismiss workers that have vanished, or whose expired lease this worker sees a second time.

    After an outage every lease has expired. Waiting for the second look lets the living renew.
    """
    seen, expired = tx.cache.expired_leases.get(tx.worker_id, set()), set()
    for lease in list(tx.db.query("SELECT id, expires FROM @workers ORDER BY id")):
        worker, expires = lease
        if worker == tx.worker_id:
            continue
        vanished = tx.presence.vanished(worker)
        if expires > tx.now and not vanished:
            continue
        # A worker in the middle of a commit holds its row, and is not dead.
        if scalar(
            tx.db.query("SELECT 1 FROM @workers WHERE id = ? AND expires = ? {skip}", *lease)
        ):
            if vanished or lease in seen:
                _dismiss(tx, worker, died_by=min(expires, tx.now))
            expired.add(lease)
    tx.cache.expired_leases[tx.worker_id] = expired


def _dismiss(tx: Transaction, worker: str, died_by: int | None = None) -> None:
    db = tx.db
    db.execute("DELETE FROM @workers WHERE id = ?", worker)
    _free_work(tx, worker, died_by)
    tx.save()
    owned_keys = (
        "SELECT worker, affinity FROM @affinities WHERE worker = ? ORDER BY affinity {lock}"
    )
    _drop_affinities(tx, list(db.query(owned_keys, worker)))
    _withdraw_offers(tx, worker)
    tx.presence.depart(worker)


def _withdraw_offers(tx: Transaction, worker: str) -> None:
    tx.save()
    if (
        due := scalar(tx.db.query(f"SELECT min(due) FROM @jobs WHERE {_OFFERED}", worker))
    ) is not None:
        tx.db.execute(f"UPDATE @jobs SET pin = '', declined = '' WHERE {_OFFERED}", worker)
        tx.note_job_due(due)
    tx.clear_rows()


def _free_work(
    tx: Transaction, worker: str, died_by: int | None = None, keep: Collection[Address] = ()
) -> None:
    """If the worker has died, the work that it owned gains a crash."""
    db, blame = tx.db, died_by is not None
    tx.save()
    tx.clear_rows()
    wake = db.query("SELECT min(wake) FROM @actors WHERE owner = ?", worker)
    db.execute(_FREE_ACTORS, tx.now, int(blame), worker)
    db.execute("DELETE FROM @lost WHERE worker = ?", worker)
    if (due := scalar(wake)) is not None:
        tx.note_due(due)
    owned = tx.select_jobs("owner = ? {lock}", worker)
    tx.load_actors([job.address.uid for job in owned])
    for job in owned:
        if job.address not in keep:
            if died_by is not None:
                job.crashes += 1
                job.survived = max(0, died_by - job.started) if job.started else 0
            jobs.free(tx, job, tx.now)
        elif job.stopped:
            jobs.tell_stopped(tx, job)


def _drop_expired_rows(tx: Transaction) -> None:
    db = tx.db
    tx.flush()
    db.execute(_EXPIRE_KEYS, tx.now - KEY_LIFETIME)
    db.execute(_EXPIRE_REPLIES, tx.now - KEY_LIFETIME)
    _drop_affinities(tx, list(db.query(_IDLE_AFFINITIES, tx.now - AFFINITY_LIFETIME)))


def _drop_affinities(tx: Transaction, pairs: list[Row]) -> None:
    """Free these (worker, key) pairs, and the jobs that were waiting for those workers."""
    if not pairs:
        return
    tx.db.execute(_DROP_AFFINITIES, rows=pairs)
    for pinned in list(tx.db.query(_WITH_PINS, rows=pairs)):
        tx.db.execute(_UNPIN, *pinned)
        tx.cache.jobs.clear()
        tx.note_job_due(tx.now)
