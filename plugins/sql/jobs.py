"""A job's life, from being scheduled to its result."""

from perdure.journal.notices import JobStopped
from perdure.journal.rows import Address, Job
from perdure.journal.writes import (
    CANCELLED,
    FENCED,
    OK,
    ClearCrashes,
    Finish,
    Outcome,
    Reschedule,
    Schedule,
)
from perdure.plugins.sql import changes, limits
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.mail import post_result
from perdure.plugins.sql.records import Actor, JobState, job_state_row
from perdure.plugins.sql.schema import PAUSED


def schedule(ledger: Ledger, actor: Actor, effect: Schedule) -> None:
    address = Address(actor.uid, actor.incarnation, effect.op)
    route, affinity, body = effect.route, effect.affinity, effect.body
    if claimed := limits.claim_new_job(ledger, effect):
        job = JobState(address, 1, 1, 0, ledger.worker, None, "", None, 0, affinity)
        ledger.notices.append(
            Job(address, actor.id, route, affinity, body, 1, 1, 0, ledger.worker, None, b"")
        )
    else:
        job = JobState(address, 0, 1, 0, None, ledger.now, "", None, 0, affinity)
        ledger.note_due(ledger.now)
    actor.jobs += 1
    ledger.hold_job(job)
    row = (*address, *job_state_row(job), route, actor.id, b"", body)
    ledger.pending[changes.ADD_JOB][address] = row


def held(ledger: Ledger, address: Address, claim: int) -> JobState | None:
    """The job, if this is the token of its current claim."""
    job = ledger.job(address)
    return job if job is not None and job.claim == claim and job.owner == ledger.worker else None


def remove(ledger: Ledger, job: JobState) -> None:
    address = job.address
    _end_claim(ledger, job)
    ledger.drop_job(address)
    if (actor := ledger.actor(address.uid)) is not None:
        actor.jobs -= 1


def stop(ledger: Ledger, job: JobState) -> bool:
    """Remove the job or tell its owner. Returns whether it is gone."""
    if job.owner is None:
        remove(ledger, job)
        return True
    if not job.stopped:
        job.stopped = 1
        if job.owner == ledger.worker:
            ledger.notices.append(JobStopped(job.address))
        else:
            job.due = ledger.now
        ledger.save_job(job)
    return False


def tell_stopped(ledger: Ledger, job: JobState) -> None:
    ledger.notices.append(JobStopped(job.address))
    if job.due is not None:
        job.due = None
        ledger.save_job(job)


def free(ledger: Ledger, job: JobState, due: int) -> None:
    if job.stopped:
        remove(ledger, job)
        post_result(ledger, job.address, CANCELLED)
        return
    _end_claim(ledger, job)
    job.owner, job.quota, job.due = None, None, due
    if (actor := ledger.actor(job.address.uid)) is not None and actor.cancelling:
        job.pin = PAUSED
    ledger.save_job(job)
    ledger.note_due(due)


def _end_claim(ledger: Ledger, job: JobState) -> None:
    if job.quota is not None:
        ledger.note_due(ledger.now)  # Another job may have been waiting for its place.
    use_affinity(ledger, job)


def use_affinity(ledger: Ledger, job: JobState) -> None:
    if job.affinity is not None and job.owner is not None:
        ledger.pending[changes.USE_AFFINITY][job.affinity] = (ledger.now, job.affinity)


def finish(ledger: Ledger, write: Finish) -> Outcome:
    job = held(ledger, write.address, write.claim)
    if job is None:
        return FENCED
    remove(ledger, job)
    post_result(ledger, write.address, write.outcome, write.body)
    return OK


def reschedule(ledger: Ledger, write: Reschedule) -> Outcome:
    job = held(ledger, write.address, write.claim)
    if job is None:
        return FENCED
    job.attempt += 1
    job.crashes = 0
    ledger.pending[changes.SAVE_ERROR][job.address] = (write.error, *job.address)
    free(ledger, job, ledger.now + write.delay)
    return OK


def clear_crashes(ledger: Ledger, write: ClearCrashes) -> Outcome:
    job = held(ledger, write.address, write.claim)
    if job is None:
        return FENCED
    job.crashes = 0
    ledger.save_job(job)
    return OK
