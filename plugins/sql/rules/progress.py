"""What a job stores while it runs: its steps, and the items that it emits."""

from typing import Final

from perdure.journal import writes as w
from perdure.journal.progress import Items, Progress, Restore, RetractStep, SaveStep
from perdure.plugins.sql import changes
from perdure.plugins.sql.records import MUTED
from perdure.plugins.sql.rules import jobs, streams
from perdure.plugins.sql.rules.registry import rule
from perdure.plugins.sql.schema import HOLDS_STEPS
from perdure.plugins.sql.transaction import Transaction

_ENTRIES: Final = 1 << 20  # More than a write has. Steps are numbered in the order of saving.


@rule(Progress, jobs.job_and_actor)
def progress(tx: Transaction, write: Progress) -> w.Outcome:
    address, outcome = write.address, w.OK
    job, actor = jobs.claimed_job(tx, address, write.claim), tx.actor(address.uid)
    if job is None or actor is None:
        return w.FENCED
    if write.number <= job.progress:
        return w.DUPLICATE
    job.progress, heard = write.number, job.stopped != MUTED
    for number, entry in enumerate(write.entries, write.number * _ENTRIES):
        if isinstance(entry, Items):
            if heard and streams.is_closed(tx, actor, entry.stream):
                outcome = w.ENDED
            elif heard:
                writer = streams.writer_of(address, entry.path)
                streams.append(tx, actor, entry.stream, entry.count, entry.body, writer)
        elif isinstance(entry, SaveStep):
            actor.holds |= HOLDS_STEPS
            key = (*address, entry.key)
            tx.pending[changes.PUT_STEP][key] = (*key, number, tx.now, entry.body)
            if job.begun:
                streams.drop_retracted(tx, actor, streams.writer_of(address, entry.path))
        elif isinstance(entry, Restore):
            if heard:
                streams.restore(tx, actor, streams.writer_of(address, entry.path))
        elif isinstance(entry, RetractStep):
            job.begun = job.attempt  # So that saving the step removes what is retracted here.
            if heard:
                streams.retract_step(tx, actor, streams.writer_of(address, entry.path))
        else:
            job.begun = job.attempt
            if heard:
                streams.retract_job(tx, actor, address)
    tx.pending[changes.SAVE_PROGRESS][address] = (job.progress, job.begun, *address)
    return outcome
