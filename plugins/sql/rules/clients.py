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
from perdure.plugins.sql import changes
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import cancelling, endings, limits, mail
from perdure.plugins.sql.rules.registry import Needs, actor_by_id, rule
from perdure.plugins.sql.schema import MAIL
from perdure.plugins.sql.transaction import Transaction

_DEAD_PAGE: Final = """
    SELECT last, channel, count, body FROM @dead_letters WHERE uid = ? AND last > ?
    ORDER BY last LIMIT 32"""
_REDRIVE: Final = f"""
    INSERT INTO @mail ({", ".join(MAIL.columns)})
    SELECT ?, channel, ? + sum(count) OVER (ORDER BY last), count, ?, '', '', body
    FROM @dead_letters WHERE uid = ?"""


def _live(tx: Transaction, id: str) -> Actor | Outcome:
    actor = tx.actor(id)
    if actor is None:
        return NOT_FOUND
    return actor if actor.status in LIVE else ENDED


def send_needs(needs: Needs, write: Send) -> None:
    needs.actors.append(write.id)
    if write.create is not None:
        needs.spawned.append(write.id)
    if write.key is not None:
        needs.keys.append((write.id, write.key))


@rule(Send, send_needs)
def send(tx: Transaction, write: Send, asker: str = "") -> Answer:
    actor = tx.actor(write.id)
    if actor is None:
        return NOT_FOUND if write.create is None else _create(tx, write.create, write, asker)
    if write.create is not None and actor.name != write.create.name:
        return TAKEN
    return mail.send_to(tx, actor, write, asker)


def spawn_needs(needs: Needs, write: Spawn) -> None:
    needs.actors.append(write.id)
    needs.spawned.append(write.id)
    if write.send is not None and write.send.key is not None:
        needs.keys.append((write.id, write.send.key))


@rule(Spawn, spawn_needs)
def spawn(tx: Transaction, write: Spawn, parent: Address | None = None) -> Answer:
    if (holder := tx.actor(write.id)) is None:
        return _create(tx, write, write.send, parent=parent)
    if write.exist_ok and holder.name != write.name:
        return TAKEN
    if write.exist_ok and write.send is not None:
        sent = mail.send_to(tx, holder, write.send, "")
        return EXISTS if sent in (OK, DUPLICATE) else sent
    return EXISTS


def _create(
    tx: Transaction,
    write: Spawn,
    first: Send | None,
    asker: str = "",
    parent: Address | None = None,
) -> Answer:
    actor = _new_actor(tx, write, parent)
    mailed = [] if first is None else mail.prepare_send(tx, actor, first, asker)
    if not isinstance(mailed, list):
        return mailed
    tx.add_actor(actor)
    tx.pending[changes.ADD_CHUNK][actor.uid, 0] = (actor.uid, 1, 0, tx.now, write.chunk)
    if limits.claim_new_actor(tx, actor):
        actor.owner, actor.due = tx.worker, None
        row = actor.public()
        row.unread = 0  # The worker hears of the first message next.
        tx.notices.append(Claimed(row, [Chunk(0, 1, write.chunk)], [], {}))
    if first is not None:
        mail.complete_send(tx, actor, first, asker, mailed)
    return OK


def _new_actor(tx: Transaction, write: Spawn, parent: Address | None) -> Actor:
    now = tx.now
    start = write.start if write.start is not None and write.start > now else None
    actor = Actor(
        uid=tx.new_uid(),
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


@rule(Cancel, actor_by_id)
def cancel(tx: Transaction, write: Cancel) -> Outcome:
    actor = _live(tx, write.id)
    if isinstance(actor, Outcome):
        return actor
    cancelling.cancel(tx, actor, write.reason)
    return OK


def _terminate_needs(needs: Needs, write: Terminate) -> None:
    needs.actors.append(write.id)
    needs.ending.append(write.id)


@rule(Terminate, _terminate_needs)
def terminate(tx: Transaction, write: Terminate) -> Outcome:
    actor = _live(tx, write.id)
    if isinstance(actor, Outcome):
        return actor
    if actor.owner is not None:
        if actor.owner == tx.worker:
            tx.notices.append(Lost(actor.uid))
        else:
            tx.pending[changes.ADD_LOST][actor.uid] = (actor.owner, actor.uid)
    tx.add_chunk(actor, write.chunk)
    endings.end(tx, actor, "cancelled", write.reason)
    return OK


@rule(Resume, actor_by_id)
def resume(tx: Transaction, write: Resume) -> Outcome:
    actor = _live(tx, write.id)
    if isinstance(actor, Outcome):
        return actor
    if actor.status != "stalled":
        return RUNNING
    mail.resume(tx, actor)
    return OK


@rule(Forget, actor_by_id)
def forget(tx: Transaction, write: Forget) -> Outcome:
    if (actor := tx.actor(write.id)) is not None:
        mail.drop_request(tx, (actor.uid, write.ticket))
    return OK


@rule(Redrive, lambda needs, write: needs.actors.extend((write.id, write.to or write.id)))
def redrive(tx: Transaction, write: Redrive) -> int | Answer:
    source = tx.actor(write.id)
    if source is None:
        return NOT_FOUND
    target = _live(tx, write.id if write.to is None else write.to)
    if isinstance(target, Outcome):
        return target
    if not (moved := source.dead):
        return 0
    tx.flush()
    time = mail.arrival_time(tx, target)
    if refusal := mail.admit(tx, target, _redriven(tx, source.uid, target.last, time)):
        return refusal
    if target.owner is not None and target.owner == tx.worker:
        letters = _redriven(tx, source.uid, target.last, time)
        tx.notices += (Delivered(target.uid, envelope) for envelope in letters)
    tx.db.execute(_REDRIVE, target.uid, target.last, time, source.uid)
    tx.db.execute("DELETE FROM @dead_letters WHERE uid = ?", source.uid)
    source.dead = 0
    target.last += moved
    target.clock = time
    mail.mark_runnable(tx, target)
    return moved


def _redriven(tx: Transaction, uid: int, position: int, time: int) -> Iterator[Envelope]:
    """The dead letters as they would arrive, a few in memory at a time."""
    after = 0
    while page := list(tx.db.query(_DEAD_PAGE, uid, after)):
        for _, channel, count, body in page:
            position += count
            yield Envelope(channel, position, count, time, body)
        after = page[-1][0]
