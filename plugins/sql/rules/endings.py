"""How an incarnation ends: by continuing as new, by stalling, or for good."""

from typing import Final

from perdure.journal.notices import ActorStopped
from perdure.journal.outcomes import ENDINGS
from perdure.journal.rows import LIVE, Address, Status
from perdure.journal.writes import ENDED, NOT_FOUND
from perdure.mailbox.envelope import ENDING, RESULTS
from perdure.plugins.sql import changes, large
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import cancelling, jobs, kv, limits, mail
from perdure.plugins.sql.schema import HOLDS_STEPS
from perdure.plugins.sql.transaction import Transaction

UNREAD: Final = b"the actor ended before reading it"
NEVER_AWAITED: Final = b"it was held for a wait that never came, and the actor ended"

_OPEN_TICKETS: Final = "SELECT ticket, askers FROM @requests WHERE uid = ? AND answered IS NULL"


def continue_as_new(tx: Transaction, actor: Actor, chunk: bytes) -> None:
    _stop_jobs(tx, actor)
    drop_steps(tx, actor)
    kv.merge_into_base(tx, actor)
    if actor.last:
        mail.take(tx, actor.uid, RESULTS, actor.last, 0)
    actor.incarnation += 1
    tx.add_chunk(actor, chunk)
    actor.base, actor.route, actor.version, actor.waiting = actor.turn, actor.name, 0, b""
    actor.arguments_back = 0
    mail.mark_runnable(tx, actor)


def end(tx: Transaction, actor: Actor, status: Status, result: bytes) -> None:
    actor.status, actor.result, actor.updated = status, result, tx.now
    actor.owner = actor.due = None
    tx.notices.append(ActorStopped(actor.id, actor.name, status, result))
    if status == "stalled":
        return
    actor.wake, actor.waiting, actor.watching, actor.deadline = None, b"", 0, 0
    if actor.quota is not None:
        limits.free_place(tx, actor)
    _stop_jobs(tx, actor)
    if status == "completed":  # Otherwise a retry may use them.
        drop_steps(tx, actor)
    for child in cancelling.live_children(tx, actor):
        cancelling.cancel(tx, child)
    _close_requests(tx, actor)
    _clear_mailbox(tx, actor)
    if actor.parent is not None and (parent := tx.actor(actor.parent.uid)) is not None:
        parent.children -= 1
        mail.post_result(tx, actor.parent, ENDINGS[status], result)


def await_end(tx: Transaction, address: Address, id: str) -> None:
    actor = tx.actor(id)
    if actor is None:
        mail.post_result(tx, address, NOT_FOUND)
    elif actor.status in LIVE:
        actor.asks += 1
        mail.open_request(tx, (actor.uid, address.ticket), ENDING, 0)
    else:
        mail.post_result(tx, address, ENDINGS[actor.status], actor.result)


def _stop_jobs(tx: Transaction, actor: Actor) -> None:
    if actor.jobs:
        for job in tx.select_jobs("uid = ? {lock}", actor.uid):
            jobs.stop(tx, job, mute=True)


def drop_steps(tx: Transaction, actor: Actor) -> None:
    if actor.holds & HOLDS_STEPS:
        actor.holds &= ~HOLDS_STEPS
        tx.pending[changes.DROP_STEPS][actor.uid] = (actor.uid,)
        tx.flush()  # Or it would also take the steps of a later write.


def _close_requests(tx: Transaction, actor: Actor) -> None:
    if not actor.asks:
        return
    tx.flush()
    requests = sorted(tx.db.query(_OPEN_TICKETS, actor.uid))
    tickets = (each for ticket, askers in requests for each in (ticket, *askers.split()))
    tx.load_actors([address.uid for address in map(mail.address_of, tickets) if address])
    for ticket, askers in requests:
        tx.open_requests[actor.uid, ticket] = askers
        if askers == ENDING:
            mail.answer(tx, actor, ticket, ENDINGS[actor.status], actor.result)
        else:
            mail.answer(tx, actor, ticket, ENDED)


def _clear_mailbox(tx: Transaction, actor: Actor) -> None:
    if actor.unread:
        tx.pending[changes.BURY_UNREAD][actor.uid] = (actor.uid, tx.now, UNREAD, NEVER_AWAITED)
        actor.dead += actor.unread
        actor.unread = 0
    if actor.last:
        tx.pending[changes.CLEAR_MAIL][actor.uid] = (actor.uid,)
        if actor.large:  # Some may have been in results that nothing read.
            tx.flush()
            large.drop_unused(tx.db, actor)
