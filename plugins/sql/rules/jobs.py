"""A job's life, from being scheduled to its result."""

from perdure.journal import writes as w
from perdure.journal.codec import SEALED
from perdure.journal.large import LARGE
from perdure.journal.notices import JobStopped
from perdure.journal.progress import Progress
from perdure.journal.rows import BY_ALL, Address, Job, new_address
from perdure.plugins.sql import changes
from perdure.plugins.sql.records import MUTED, Actor, JobState, job_state_row
from perdure.plugins.sql.rules import limits, streams
from perdure.plugins.sql.rules.mail import post_result
from perdure.plugins.sql.rules.registry import Needs, rule
from perdure.plugins.sql.schema import PAUSED
from perdure.plugins.sql.transaction import Transaction
from perdure.plugins.sql.workers import next_worker


def schedule(tx: Transaction, actor: Actor, effect: w.Schedule, lane: int) -> None:
    address = new_address((actor.uid, actor.incarnation, effect.op))
    route, affinity, body = effect.route, effect.affinity, effect.body
    group = actor.group_name if effect.group is None else effect.group
    priority = actor.priority if effect.priority is None else effect.priority
    size = len(body) if len(body) >= LARGE else 0
    if limits.claim_new_job(tx, effect, size):
        claim, owner, due, place = 1, tx.worker, None, None
        notice = Job(address, actor.id, route, affinity, body, 1, 1, 0, owner, None, b"")
        notice.group_name, notice.priority = group, priority
        tx.notices.append(notice)
    else:
        claim, owner, due, place = 0, None, tx.now, lane
    job = JobState(address, claim, 1, 0, owner, due, "", None, 0, affinity)
    job.group_name, job.priority, job.lane, job.size = group, priority, place, size
    if size or body[:1] == SEALED:
        body = tx.stored_body(actor, body)
    actor.jobs += 1
    pending, old = tx.pending, tx.dropped_jobs.pop(address[:2], None)
    # In a sequence of activities, each takes over the row of the last, which spares a statement.
    # One statement can move a row only once.
    if (
        old
        and owner
        and job_state_row(old) == job_state_row(job)
        and old.address not in pending[changes.REUSE_JOB]
        and pending[changes.DROP_JOB].pop(old.address, None)
    ):
        pending[changes.REUSE_JOB][address] = (effect.op, route, body, *old.address)
    else:
        own = claim, owner, due, affinity, group, priority, place, size
        pending[changes.ADD_JOB][address] = (*address, *own, route, actor.id, body)
    tx.cache_job(job)


def claimed_job(tx: Transaction, address: Address, claim: int) -> JobState | None:
    """The job, if this is the token of its current claim."""
    job = tx.job(address)
    return job if job is not None and job.claim == claim and job.owner == tx.worker else None


def remove(tx: Transaction, job: JobState, actor: Actor | None = None) -> None:
    address = job.address
    if job.quota or job.affinity:
        _end_claim(tx, job)
    tx.drop_job(address)
    if actor := actor or tx.actor(address.uid):
        actor.jobs -= 1


def stop(tx: Transaction, job: JobState, mute: bool) -> bool:
    """Remove the job or tell its owner. Returns whether it is gone."""
    if job.owner is None:
        remove(tx, job)
        return True
    if not job.stopped:
        if job.owner == tx.worker:
            tx.notices.append(JobStopped(job.address))
        else:
            job.due = tx.now
    if job.stopped < (stopped := MUTED if mute else 1):
        job.stopped = stopped
        tx.save_job(job)
    return False


def tell_stopped(tx: Transaction, job: JobState) -> None:
    tx.notices.append(JobStopped(job.address))
    if job.due is not None:
        job.due = None
        tx.save_job(job)


def free(tx: Transaction, job: JobState, due: int) -> None:
    if job.stopped:
        remove(tx, job)
        post_result(tx, job.address, w.CANCELLED)
        return
    _end_claim(tx, job)
    job.owner, job.quota, job.due, job.declined = None, None, due, ""
    if (actor := tx.actor(job.address.uid)) is not None and actor.cancelling:
        job.pin = PAUSED
    tx.save_job(job)
    tx.note_due(due)


def _end_claim(tx: Transaction, job: JobState) -> None:
    if job.quota is not None:
        tx.note_job_due(tx.now)  # Another job may have been waiting for its place.
        tx.pending[changes.RELEASE_JOBS][job.group_name] = (job.group_name,)
    use_affinity(tx, job)


def use_affinity(tx: Transaction, job: JobState) -> None:
    if job.affinity is not None and job.owner is not None:
        tx.pending[changes.USE_AFFINITY][job.affinity] = (tx.now, job.affinity)


def job_and_actor(needs: Needs, write: w.Finish | w.Reschedule | w.ClearCrashes | Progress) -> None:
    needs.actors.append(write.address.uid)
    needs.jobs.append(write.address)


@rule(w.Finish, job_and_actor)
def finish(tx: Transaction, write: w.Finish) -> w.Outcome:
    job = claimed_job(tx, write.address, write.claim)
    if job is None:
        return w.FENCED
    remove(tx, job)
    if job.progress and write.outcome == w.OK and (actor := tx.actor(job.address.uid)):
        tx.pending[changes.DROP_JOB_STEPS][job.address] = job.address
        if job.begun:
            streams.drop_retracted(tx, actor, streams.writer_of(job.address))
    post_result(tx, write.address, write.outcome, write.body)
    return w.OK


@rule(w.Reschedule, job_and_actor)
def reschedule(tx: Transaction, write: w.Reschedule) -> w.Outcome:
    job = claimed_job(tx, write.address, write.claim)
    if job is None:
        return w.FENCED
    if write.attempted:
        job.attempt, job.crashes = job.attempt + 1, 0
    worker, declined = None, ""
    if write.offer:
        offer = write.address.uid, write.offer, job.declined, write.fallback
        worker, declined = next_worker(tx, *offer)
    if worker is None:
        tx.pending[changes.SAVE_ERROR][job.address] = (write.error, *job.address)
    free(tx, job, tx.now if worker else tx.now + write.delay)
    if write.offer and not job.stopped and job.pin != PAUSED:
        if worker is None:
            job.declined = BY_ALL
        else:  # It loses its affinity, as the key's worker is the one that cannot run it.
            job.pin, job.declined = worker, declined
            job.affinity = job.affinity if worker == tx.worker else None
        tx.save_job(job)
    return w.OK


@rule(w.ClearCrashes, job_and_actor)
def clear_crashes(tx: Transaction, write: w.ClearCrashes) -> w.Outcome:
    job = claimed_job(tx, write.address, write.claim)
    if job is None:
        return w.FENCED
    job.crashes = 0
    tx.save_job(job)
    return w.OK
