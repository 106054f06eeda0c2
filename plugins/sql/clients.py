"""The writes with which anyone starts, reaches and stops actors."""

from collections.abc import Iterator
from typing import Final

from perdure.journal.notices import Claimed, Delivered, Lost
from perdure.journal.rows import LIVE, Address, Chunk
from perdure.journal.writes import (
    DUPLICATE,
    ENDED,
    EXISTS,
    NOT_FOUND,
    OK,
    RUNNING,
    TAKEN,
    Answer,
    Cancel,
    Forget,
    Outcome,
    Redrive,
    Resume,
    Send,
    Spawn,
    Terminate,
)
from perdure.mailbox.envelope import Envelope
from perdure.plugins.sql import cancelling, changes, endings, limits, mail
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.schema import MAIL

_DEAD_PAGE: Final = """
    SELECT last, channel, count, body FROM @dead_letters WHERE uid = ? AND last > ?
    ORDER BY last LIMIT 32"""
_REDRIVE: Final = f"""
    INSERT INTO @mail ({", ".join(MAIL.columns)})
    SELECT ?, channel, ? + sum(count) OVER (ORDER BY last), count, ?, '', '', body
    FROM @dead_letters WHERE uid = ?"""


def _live(ledger: Ledger, id: str) -> Actor | Outcome:
    actor = ledger.actor(id)
    if actor is None:
        return NOT_FOUND
    return actor if actor.status in LIVE else ENDED


def send(ledger: Ledger, write: Send, asker: str = "") -> Answer:
    actor = ledger.actor(write.id)
    if actor is None:
        return NOT_FOUND if write.create is None else _create(ledger, write.create, write, asker)
    if write.create is not None and actor.name != write.create.name:
        return TAKEN
    return mail.send_to(ledger, actor, write, asker)


def spawn(ledger: Ledger, write: Spawn, parent: Address | None = None) -> Answer:
    if (holder := ledger.actor(write.id)) is None:
        return _create(ledger, write, write.send, parent=parent)
    if write.exist_ok and holder.name != write.name:
        return TAKEN
    if write.exist_ok and write.send is not None:
        sent = mail.send_to(ledger, holder, write.send, "")
        return EXISTS if sent in (OK, DUPLICATE) else sent
    return EXISTS


def _create(
    ledger: Ledger, write: Spawn, first: Send | None, asker: str = "", parent: Address | None = None
) -> Answer:
    actor = _new_actor(ledger, write, parent)
    mailed = [] if first is None else mail.prepare_send(ledger, actor, first, asker)
    if not isinstance(mailed, list):
        return mailed
    ledger.add_actor(actor)
    ledger.pending[changes.ADD_CHUNK][actor.uid, 0] = (actor.uid, 1, 0, ledger.now, write.chunk)
    if limits.claim_new_actor(ledger, actor):
        actor.owner, actor.due = ledger.worker, None
        row = actor.public()
        row.unread = 0  # The worker hears of the first message next.
        ledger.notices.append(Claimed(row, [Chunk(0, 1, write.chunk)], [], {}))
    if first is not None:
        mail.complete_send(ledger, actor, first, asker, mailed)
    return OK


def _new_actor(ledger: Ledger, write: Spawn, parent: Address | None) -> Actor:
    now = ledger.now
    start = write.start if write.start is not None and write.start > now else None
    actor = Actor(
        uid=ledger.new_uid(),
        id=write.id,
        name=write.name,
        route=write.name,
        version=0,
        status="running",
        incarnation=1,
        turn=0,
        base=0,
        last=0,
        unread=0,
        dead=0,
        owner=None,
        crashes=0,
        wake=start or now,
        parent=parent,
        created=now,
        updated=now,
        waiting=b"",
        custom_status=b"",
        result=b"",
        due=start or now,
        start=start,
    )
    if parent is not None:
        actor.parent_uid, actor.parent_incarnation, actor.parent_op = parent
    return actor


def cancel(ledger: Ledger, write: Cancel) -> Outcome:
    actor = _live(ledger, write.id)
    if isinstance(actor, Outcome):
        return actor
    cancelling.cancel(ledger, actor, write.reason)
    return OK


def terminate(ledger: Ledger, write: Terminate) -> Outcome:
    actor = _live(ledger, write.id)
    if isinstance(actor, Outcome):
        return actor
    if actor.owner is not None:
        if actor.owner == ledger.worker:
            ledger.notices.append(Lost(actor.uid))
        else:
            ledger.pending[changes.ADD_LOST][actor.uid] = (actor.owner, actor.uid)
    ledger.add_chunk(actor, write.chunk)
    endings.end(ledger, actor, "cancelled", write.reason)
    return OK


def resume(ledger: Ledger, write: Resume) -> Outcome:
    actor = _live(ledger, write.id)
    if isinstance(actor, Outcome):
        return actor
    if actor.status != "stalled":
        return RUNNING
    mail.resume(ledger, actor)
    return OK


def forget(ledger: Ledger, write: Forget) -> Outcome:
    if (actor := ledger.actor(write.id)) is not None:
        mail.drop_request(ledger, (actor.uid, write.ticket))
    return OK


def redrive(ledger: Ledger, write: Redrive) -> int | Answer:
    source = ledger.actor(write.id)
    if source is None:
        return NOT_FOUND
    target = _live(ledger, write.id if write.to is None else write.to)
    if isinstance(target, Outcome):
        return target
    if not (moved := source.dead):
        return 0
    ledger.flush()
    time = mail.arrival_time(ledger, target)
    if refusal := mail.admit(ledger, target, _redriven(ledger, source.uid, target.last, time)):
        return refusal
    if target.owner is not None and target.owner == ledger.worker:
        letters = _redriven(ledger, source.uid, target.last, time)
        ledger.notices += (Delivered(target.uid, envelope) for envelope in letters)
    ledger.db.execute(_REDRIVE, target.uid, target.last, time, source.uid)
    ledger.db.execute("DELETE FROM @dead_letters WHERE uid = ?", source.uid)
    source.dead = 0
    target.last += moved
    target.clock = time
    mail.mark_runnable(ledger, target)
    return moved


def _redriven(ledger: Ledger, uid: int, position: int, time: int) -> Iterator[Envelope]:
    """The dead letters as they would arrive, a few in memory at a time."""
    after = 0
    while page := list(ledger.db.query(_DEAD_PAGE, uid, after)):
        for _, channel, count, body in page:
            position += count
            yield Envelope(channel, position, count, time, body)
        after = page[-1][0]
