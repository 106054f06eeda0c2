"""How an incarnation ends: by continuing as new, by stalling, or for good."""

from typing import Final

from perdure.journal.notices import Settled
from perdure.journal.rows import LIVE, Status
from perdure.journal.writes import CANCELLED, ENDED, ERROR, OK
from perdure.mailbox.envelope import RESULTS
from perdure.plugins.sql import changes, jobs, kv, mail
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.records import Actor

_PARENT_HEARS: Final = {"completed": OK, "failed": ERROR, "cancelled": CANCELLED}
_UNREAD: Final = b"the actor ended before reading it"

# "|| ''" hides from PostgreSQL that the index on status, which holds every actor, would serve.
_LIVE_CHILDREN: Final = f"SELECT uid FROM @actors WHERE parent_uid = ? AND status || '' IN {LIVE}"
_OPEN_TICKETS: Final = "SELECT ticket FROM @requests WHERE uid = ? AND answered IS NULL"


def continue_as_new(ledger: Ledger, actor: Actor, chunk: bytes) -> None:
    _stop_jobs(ledger, actor)
    kv.settle(ledger, actor)
    if actor.last:
        mail.take(ledger, actor.uid, RESULTS, actor.last, 0)
    actor.incarnation += 1
    ledger.add_chunk(actor, chunk)
    actor.base, actor.route, actor.version, actor.waiting = actor.turn, actor.name, 0, b""
    mail.rouse(ledger, actor)


def end(ledger: Ledger, actor: Actor, status: Status, result: bytes) -> None:
    actor.status, actor.result, actor.updated = status, result, ledger.now
    actor.owner = actor.due = None
    ledger.notices.append(Settled(actor.id, actor.name, status, result))
    if status == "stalled":
        return
    actor.wake, actor.waiting = None, b""
    _stop_jobs(ledger, actor)
    _stop_children(ledger, actor)
    _close_requests(ledger, actor)
    _clear_mailbox(ledger, actor)
    if actor.parent is not None and (parent := ledger.actor(actor.parent.uid)) is not None:
        parent.children -= 1
        mail.post_result(ledger, actor.parent, _PARENT_HEARS[status], result)


def _stop_jobs(ledger: Ledger, actor: Actor) -> None:
    if actor.jobs:
        for job in ledger.select_jobs("uid = ? {lock}", actor.uid):
            jobs.stop(ledger, job)


def _stop_children(ledger: Ledger, actor: Actor) -> None:
    if not actor.children:
        return
    ledger.flush()
    uids = sorted(uid for (uid,) in ledger.db.query(_LIVE_CHILDREN, actor.uid))
    ledger.load_actors(uids)
    for uid in uids:
        if (child := ledger.actor(uid)) is not None and child.status in LIVE:
            mail.post_cancel(ledger, child)


def _close_requests(ledger: Ledger, actor: Actor) -> None:
    if not actor.asks:
        return
    ledger.flush()
    tickets = sorted(ticket for (ticket,) in ledger.db.query(_OPEN_TICKETS, actor.uid))
    ledger.load_actors([address.uid for address in map(mail.asker, tickets) if address])
    for ticket in tickets:
        ledger.open_requests[actor.uid, ticket] = True
        mail.answer(ledger, actor, ticket, ENDED)


def _clear_mailbox(ledger: Ledger, actor: Actor) -> None:
    if actor.unread:
        ledger.pending[changes.BURY_UNREAD][actor.uid] = (actor.uid, ledger.now, _UNREAD)
        actor.dead += actor.unread
        actor.unread = 0
    if actor.last:
        ledger.pending[changes.CLEAR_MAIL][actor.uid] = (actor.uid,)
