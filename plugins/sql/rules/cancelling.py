"""Starting nothing between the moment that a cancel is stored and the turn that deals with it.

Only the actor's code knows what the cancel will stop, so until then its work is paused: its
unclaimed jobs, and at any depth the children that it called, with their jobs.
"""

from collections.abc import Iterator
from typing import Final

from perdure.journal.rows import LIVE
from perdure.journal.writes import Deliver, Launch, Post, Schedule, Turn
from perdure.mailbox.envelope import CANCEL, Envelope
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import mail
from perdure.plugins.sql.schema import PAUSED
from perdure.plugins.sql.transaction import Transaction

_BY_ANCESTOR: Final = 2**62  # In place of a cancel's position. No turn has ever seen that far.

# "|| ''" hides from PostgreSQL that the index on status, which holds every actor, would serve.
_LIVE_CHILDREN: Final = f"SELECT uid FROM @actors WHERE parent_uid = ? AND status || '' IN {LIVE}"


def cancel(tx: Transaction, actor: Actor, reason: bytes = b"") -> None:
    if not actor.cancelling:
        for each in _with_descendants(tx, actor, 0):
            each.cancelling = _BY_ANCESTOR
            _pin_jobs(tx, each, PAUSED)
    actor.cancelling = actor.last + 1
    actor.start, actor.pin = None, ""  # It needs no admitting to end.
    if actor.status == "stalled":
        mail.resume(tx, actor)
    time = mail.arrival_time(tx, actor)
    mail.deliver(tx, actor, Envelope(CANCEL, actor.last + 1, 1, time, reason))


def refuses(actor: Actor, turn: Turn) -> bool:
    """Whether the turn starts work, and was made with no knowledge of the cancel."""
    starts = any(isinstance(effect, Schedule | Post | Launch | Deliver) for effect in turn.effects)
    if not starts or actor.cancelling <= turn.seen:
        return False
    if actor.cancelling == _BY_ANCESTOR:
        actor.wake = None  # Let the actor sleep until the ancestor deals with the cancel.
    return True


def unpause_after(tx: Transaction, actor: Actor, turn: Turn) -> None:
    if actor.cancelling <= turn.seen and not turn.cancel_waits:
        for each in _with_descendants(tx, actor, _BY_ANCESTOR):
            each.cancelling = 0
            _pin_jobs(tx, each, "")
            if each is not actor:
                mail.mark_runnable(tx, each)


def live_children(tx: Transaction, actor: Actor) -> list[Actor]:
    if not actor.children:
        return []
    tx.flush()
    uids = sorted(uid for (uid,) in tx.db.query(_LIVE_CHILDREN, actor.uid))
    tx.load_actors(uids)
    return [child for child in map(tx.actor, uids) if child and child.status in LIVE]


def _with_descendants(tx: Transaction, actor: Actor, cancelling: int) -> Iterator[Actor]:
    """The actor, and those that it reaches through children with this value of `cancelling`."""
    family = [actor]
    for each in family:
        yield each
        family += (child for child in live_children(tx, each) if child.cancelling == cancelling)


def _pin_jobs(tx: Transaction, actor: Actor, pin: str) -> None:
    if not actor.jobs:
        return
    for job in tx.select_jobs("uid = ? {lock}", actor.uid):
        if job.owner is None and job.due is not None:
            job.pin, job.declined = pin, ""
            tx.save_job(job)
            tx.note_job_due(job.due)
