"""How an incarnation ends: by continuing as new, by stalling, or for good."""

from typing import Final

from perdure.journal.notices import ActorStopped
from perdure.journal.outcomes import ENDINGS
from perdure.journal.rows import Status
from perdure.journal.writes import ENDED
from perdure.mailbox.envelope import RESULTS
from perdure.plugins.sql import cancelling, changes, jobs, kv, mail
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.records import Actor

_UNREAD: Final = b"the actor ended before reading it"

_OPEN_TICKETS: Final = "SELECT ticket, askers FROM @requests WHERE uid = ? AND answered IS NULL"


def continue_as_new(ledger: Ledger, actor: Actor, chunk: bytes) -> None:
    _stop_jobs(ledger, actor)
    kv.settle(ledger, actor)
    if actor.last:
        mail.take(ledger, actor.uid, RESULTS, actor.last, 0)
    actor.incarnation += 1
    ledger.add_chunk(actor, chunk)
    actor.base, actor.route, actor.version, actor.waiting = actor.turn, actor.name, 0, b""
    mail.mark_runnable(ledger, actor)


def end(ledger: Ledger, actor: Actor, status: Status, result: bytes) -> None:
    actor.status, actor.result, actor.updated = status, result, ledger.now
    actor.owner = actor.due = None
    ledger.notices.append(ActorStopped(actor.id, actor.name, status, result))
    if status == "stalled":
        return
    actor.wake, actor.waiting = None, b""
    _stop_jobs(ledger, actor)
    for child in cancelling.live_children(ledger, actor):
        cancelling.cancel(ledger, child)
    _close_requests(ledger, actor)
    _clear_mailbox(ledger, actor)
    if actor.parent is not None and (parent := ledger.actor(actor.parent.uid)) is not None:
        parent.children -= 1
        mail.post_result(ledger, actor.parent, ENDINGS[status], result)


def _stop_jobs(ledger: Ledger, actor: Actor) -> None:
    if actor.jobs:
        for job in ledger.select_jobs("uid = ? {lock}", actor.uid):
            jobs.stop(ledger, job)


def _close_requests(ledger: Ledger, actor: Actor) -> None:
    if not actor.asks:
        return
    ledger.flush()
    requests = sorted(ledger.db.query(_OPEN_TICKETS, actor.uid))
    tickets = (each for ticket, askers in requests for each in (ticket, *askers.split()))
    ledger.load_actors([address.uid for address in map(mail.address_of, tickets) if address])
    for ticket, askers in requests:
        ledger.open_requests[actor.uid, ticket] = askers
        mail.answer(ledger, actor, ticket, ENDED)


def _clear_mailbox(ledger: Ledger, actor: Actor) -> None:
    if actor.unread:
        ledger.pending[changes.BURY_UNREAD][actor.uid] = (actor.uid, ledger.now, _UNREAD)
        actor.dead += actor.unread
        actor.unread = 0
    if actor.last:
        ledger.pending[changes.CLEAR_MAIL][actor.uid] = (actor.uid,)
