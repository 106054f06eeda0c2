"""The writes with which anyone starts, reaches and stops actors."""

from collections.abc import Iterator
from typing import Final

from perdure.journal import writes as w
from perdure.journal.hints import topic
from perdure.journal.large import LARGE
from perdure.journal.notices import Claimed, Delivered, Lost
from perdure.journal.rows import LIVE, Address, Chunk
from perdure.mailbox.envelope import Envelope
from perdure.plugins.sql import changes, large
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import cancelling, endings, labels, limits, mail
from perdure.plugins.sql.rules.registry import Needs, actor_by_id, rule
from perdure.plugins.sql.schema import ALONE, MAIL, NEW
from perdure.plugins.sql.session import scalar
from perdure.plugins.sql.transaction import Transaction

_DEAD_PAGE: Final = """
    SELECT last, channel, count, body FROM @dead_letters WHERE uid = ? AND last > ?
    AND redrivable = 1 ORDER BY last LIMIT 32"""
_REDRIVE: Final = f"""
    INSERT INTO @mail ({", ".join(MAIL.columns)})
    SELECT ?, channel, ? + sum(count) OVER (ORDER BY last), count, ?, '', '', body
    FROM @dead_letters WHERE uid = ? AND redrivable = 1"""
_PROPOSE_SECRET: Final = """
    INSERT INTO @digest_keys (name, body) SELECT * FROM [name, body]
    WHERE true ON CONFLICT DO NOTHING"""
_FINAL: Final = "SELECT count(*) FROM @dead_letters WHERE uid = ? AND redrivable = 0"


def _live(tx: Transaction, id: str) -> Actor | w.Outcome:
    actor = tx.actor(id)
    if actor is None:
        return w.NOT_FOUND
    return actor if actor.status in LIVE else w.ENDED


def send_needs(needs: Needs, write: w.Send) -> None:
    needs.actors.append(write.id)
    if write.create is not None:
        needs.spawned.append(write.id)
    if write.key is not None:
        needs.keys.append((write.id, write.key))


@rule(w.Send, send_needs)
def send(tx: Transaction, write: w.Send, asker: str = "") -> w.Answer:
    actor = tx.actor(write.id)
    if actor is None:
        if write.create is None:
            return w.NOT_FOUND
        return _create(tx, _new_actor(tx, write.create), write.create, write, asker)
    if write.create is not None and actor.name != write.create.name:
        return w.TAKEN
    return mail.send_to(tx, actor, write, asker)


def spawn_needs(needs: Needs, write: w.Spawn) -> None:
    needs.actors.append(write.id)
    needs.spawned.append(write.id)
    if not write.exist_ok:
        needs.fresh.append(write.id)
    if write.send is not None and write.send.key is not None:
        needs.keys.append((write.id, write.send.key))


@rule(w.Spawn, spawn_needs)
def spawn(
    tx: Transaction, write: w.Spawn, by: Actor | None = None, call: Address | None = None
) -> w.Answer:
    if (holder := tx.actor(write.id)) is None:
        return _create(tx, _new_actor(tx, write, by, call), write, write.send, "", by)
    if write.exist_ok and holder.name != write.name:
        return w.TAKEN
    if write.exist_ok and write.send is not None:
        sent = mail.send_to(tx, holder, write.send, "")
        return w.EXISTS if sent in (w.OK, w.DUPLICATE) else sent
    return w.EXISTS


def _new_actor(
    tx: Transaction, write: w.Spawn, by: Actor | None = None, call: Address | None = None
) -> Actor:
    """`by` is the actor that spawns it, and `call` the operation that awaits it."""
    now = tx.now
    actor = Actor(tx.new_uid(), write.id, write.name, write.name, created=now, updated=now)
    actor.start = write.start if write.start is not None and write.start > now else None
    actor.wake = actor.due = actor.start or now
    actor.pin, actor.lane, actor.deadline = NEW, ALONE, -write.timeout
    if len(write.chunk) >= LARGE:
        actor.size = len(write.chunk)
    if by is not None:
        actor.group_name, actor.priority, actor.lane = by.group_name, by.priority, by.uid
        if call is not None:
            actor.parent = actor.parent_uid, actor.parent_incarnation, actor.parent_op = call
            actor.admitted_by = by.admitted_by
            if by.admitted_by and actor.is_admitted:
                actor.pin = ""
    if write.group is not None:
        actor.group_name = write.group
    if write.priority is not None:
        actor.priority = write.priority
    return actor


def _create(
    tx: Transaction,
    actor: Actor,
    write: w.Spawn,
    first: w.Send | None,
    asker: str,
    by: Actor | None = None,
) -> w.Answer:
    mailed = [] if first is None else mail.prepare_send(tx, actor, first, asker)
    if not isinstance(mailed, list):
        return mailed
    tx.add_actor(actor)
    if write.labels or (by is not None and by.labels):
        labels.change(tx, actor, {**(labels.of(by) if by else {}), **(write.labels or {})})
    body = tx.stored_body(actor, write.chunk, 0)
    tx.pending[changes.ADD_CHUNK][actor.uid, 0] = (actor.uid, 1, 0, tx.now, body)
    if limits.claim_new_actor(tx, actor):
        tx.own(actor)
        row = actor.public()
        row.unread = 0  # The worker hears of the first message next.
        tx.notices.append(Claimed(row, [Chunk(0, 1, write.chunk)], [], {}))
    if first is not None:
        mail.complete_send(tx, actor, first, asker, mailed)
    return w.OK


@rule(w.Cancel, actor_by_id)
def cancel(tx: Transaction, write: w.Cancel) -> w.Outcome:
    actor = _live(tx, write.id)
    if isinstance(actor, w.Outcome):
        return actor
    cancelling.cancel(tx, actor, write.reason)
    return w.OK


def _terminate_needs(needs: Needs, write: w.Terminate) -> None:
    needs.actors.append(write.id)
    needs.ending.append(write.id)


@rule(w.Terminate, _terminate_needs)
def terminate(tx: Transaction, write: w.Terminate) -> w.Outcome:
    actor = _live(tx, write.id)
    if isinstance(actor, w.Outcome):
        return actor
    if actor.owner is not None:
        if actor.owner == tx.worker:
            tx.notices.append(Lost(actor.uid))
        else:
            tx.pending[changes.ADD_LOST][actor.uid] = (actor.owner, actor.uid)
            tx.topics.add(topic(actor.owner))
    tx.add_chunk(actor, write.chunk)
    endings.end(tx, actor, "cancelled", write.reason)
    return w.OK


@rule(w.Resume, actor_by_id)
def resume(tx: Transaction, write: w.Resume) -> w.Outcome:
    actor = _live(tx, write.id)
    if isinstance(actor, w.Outcome):
        return actor
    if actor.status != "stalled":
        return w.RUNNING
    mail.resume(tx, actor)
    return w.OK


@rule(w.Skip, actor_by_id)
def skip(tx: Transaction, write: w.Skip) -> w.Outcome:
    actor, letter = _live(tx, write.id), write.letter
    if isinstance(actor, w.Outcome):
        return actor
    first = mail.stored(tx, actor, letter.channel, letter.last + write.left)
    if actor.status != "stalled" or first is None or first.count != write.left + 1:
        return w.RUNNING
    mail.take(tx, actor.uid, letter.channel, letter.last, write.left)
    actor.unread -= 1
    mail.bury(tx, actor, letter, write.reason, redrivable=True)
    if letter.ticket and mail.load_request(tx, actor, letter.ticket):
        mail.answer(tx, actor, letter.ticket, w.NO_REPLY, b'"the request was skipped"')
    if write.chunk:
        tx.add_chunk(actor, write.chunk)
    mail.resume(tx, actor)
    return w.OK


@rule(w.Forget, actor_by_id)
def forget(tx: Transaction, write: w.Forget) -> w.Outcome:
    if (actor := tx.actor(write.id)) is not None:
        mail.drop_request(tx, (actor.uid, write.ticket))
    return w.OK


@rule(w.Secret)
def secret(tx: Transaction, write: w.Secret) -> bytes:
    tx.db.execute(_PROPOSE_SECRET, rows=[("values", write.proposal)])
    stored: bytes = scalar(tx.db.query("SELECT body FROM @digest_keys WHERE name = 'values'"))
    return stored


@rule(w.Redrive, lambda needs, write: needs.actors.extend((write.id, write.to or write.id)))
def redrive(tx: Transaction, write: w.Redrive) -> int | w.Answer:
    source = tx.actor(write.id)
    if source is None:
        return w.NOT_FOUND
    target = _live(tx, write.id if write.to is None else write.to)
    if isinstance(target, w.Outcome):
        return target
    tx.flush()
    moved: int = source.dead and source.dead - scalar(tx.db.query(_FINAL, source.uid))
    if not moved:
        return 0
    time = mail.arrival_time(tx, target)
    if refusal := mail.admit(tx, target, _redriven(tx, source.uid, target.last, time)):
        return refusal
    if target.owner is not None and target.owner == tx.worker:
        letters = _redriven(tx, source.uid, target.last, time)
        tx.notices += (Delivered(target.uid, envelope) for envelope in letters)
    if source.large and target is not source:
        large.copy_for_redrive(tx.db, source, target)
    tx.db.execute(_REDRIVE, target.uid, target.last, time, source.uid)
    tx.db.execute("DELETE FROM @dead_letters WHERE uid = ? AND redrivable = 1", source.uid)
    if source.large and target is not source:
        large.drop_unused(tx.db, source)
    source.dead -= moved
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
            yield from large.filled(tx.db, uid, [(channel, position, count, time, body)])
        after = page[-1][0]
