"""Reopening actors at an earlier point, all or none."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from perdure.journal import writes as w
from perdure.journal.repairs import Hasten, Obstacle, Reissue, Reopen, Repair
from perdure.journal.rows import LIVE, Address
from perdure.mailbox.envelope import RESULTS, WITHDRAWALS, Envelope, counts_as_unread
from perdure.plugins.sql import changes
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import endings, jobs, kv, mail, streams, turns
from perdure.plugins.sql.rules.registry import Needs, actor_by_id, rule
from perdure.plugins.sql.schema import CHANGES, MAIL, NEW
from perdure.plugins.sql.session import Row, scalar
from perdure.plugins.sql.transaction import Transaction

_RESULTS: Final = f"SELECT ticket, outcome, last FROM @mail WHERE uid = ? AND channel = '{RESULTS}'"
_DROP_RESULT: Final = f"DELETE FROM @mail WHERE uid = ? AND channel = '{RESULTS}' AND last = ?"
_WITHDRAWN: Final = "SELECT 1 FROM @dead_letters WHERE uid = ? AND ticket = ? AND redrivable = 0"
_DEAD: Final = "FROM @dead_letters WHERE uid = ? AND last = ?"
_BY_ENDING: Final = """FROM @dead_letters
    WHERE uid = ? AND ticket = '' AND reason IN <<SELECT v.reason FROM [reason]>>"""
_UNBURY: Final = f"""
    INSERT INTO @mail ({", ".join(MAIL.columns)})
    SELECT uid, channel, last + ?, count, time, '', '', body {_BY_ENDING}"""
_OWN_ITEMS: Final = """
    SELECT last, count, name FROM @stream_items WHERE uid = ? AND name = ? AND retracted = 0
    AND writer || retracts = '' ORDER BY name DESC, last DESC LIMIT ?"""


def _needs(needs: Needs, write: Repair) -> None:
    needs.actors += (each.uid for each in write.actors)


@rule(Repair, _needs)
def repair(tx: Transaction, write: Repair) -> w.Outcome | Obstacle:
    planned = []
    for reopen in write.actors:
        if (actor := tx.actor(reopen.uid)) is None or actor.turn != reopen.after:
            return w.FENCED
        unread, wanted = _unread_results(tx, actor), []
        for each in reopen.reissued:
            verdict = _must_reissue(tx, actor, each, unread.get(each.op), write.force)
            if isinstance(verdict, Obstacle):
                return verdict
            wanted += [each] * verdict
        stale = [unread[each.op][1] for each in wanted if each.op in unread]
        planned.append((actor, reopen, wanted, stale))
    poll, tx.poll = tx.poll, None  # Nothing is claimed as it is created, so that it queues fairly.
    for actor, reopen, wanted, stale in planned:
        for position in stale:
            tx.db.execute(_DROP_RESULT, actor.uid, position)
        _reopen(tx, actor, reopen)
        for each in wanted:
            _reissue(tx, actor, each, write)
    tx.poll = poll
    tx.give([actor for actor, *_ in planned if actor.handed and actor.owner == tx.worker])
    return w.OK


def _unread_results(tx: Transaction, actor: Actor) -> dict[int, tuple[str, int]]:
    """The outcome and position of each, by operation."""
    tx.flush()
    rows = tx.db.query(_RESULTS, actor.uid) if actor.status in LIVE and actor.last else ()
    found = ((mail.address_of(ticket), outcome, last) for ticket, outcome, last in rows)
    return {address.op: (outcome, last) for address, outcome, last in found if address}


def _must_reissue(
    tx: Transaction, actor: Actor, each: Reissue, unread: tuple[str, int] | None, force: bool
) -> bool | Obstacle:
    address, effect = Address(actor.uid, actor.incarnation, each.op), each.effect
    if each.failed or effect is None:
        return True
    if unread is not None and not (isinstance(effect, w.Schedule) and unread[0] == w.CANCELLED):
        return False
    if isinstance(effect, w.Schedule) and (job := tx.job(address)) is not None:
        return Obstacle(actor.uid, each.op, False) if job.stopped else False
    if not isinstance(effect, w.Post) or effect.send.key is not None:
        return True
    if (target := tx.actor(effect.send.id)) is None:
        return True
    if (request := mail.load_request(tx, target, address.ticket)) is not None:
        leaving = mail.stored(tx, target, effect.send.channel, -request[1]) is not None
        return Obstacle(actor.uid, each.op, False) if leaving else False
    never_read = scalar(tx.db.query(_WITHDRAWN, target.uid, address.ticket))
    return True if never_read or force else Obstacle(actor.uid, each.op, True)


def _reissue(tx: Transaction, actor: Actor, each: Reissue, write: Repair) -> None:
    address = Address(actor.uid, actor.incarnation, each.op)
    if each.effect is not None:
        turns.apply_effects(tx, actor, [each.effect], closing=False)
    if isinstance(each.effect, w.Schedule) and (job := tx.job(address)) is not None:
        job.claim, job.lane = actor.turn << 16, actor.uid  # No earlier claim had such a token.
        job.progress, job.begun = min(actor.holds, 1), int(not (each.failed or write.force))
        tx.save_job(job)
        if write.fresh_steps:
            tx.pending[changes.DROP_JOB_STEPS][address] = address


def _reopen(tx: Transaction, actor: Actor, write: Reopen) -> None:
    ended = actor.status not in LIVE
    tx.add_chunk(actor, write.chunk)
    actor.status, actor.result, actor.crashes, actor.waiting = "running", b"", 0, b""
    actor.declined = actor.blocked_on = ""
    actor.watching, actor.handed = 0, int(actor.owner is not None)
    if ended:
        _revive(tx, actor, write.timeout)
    _restore_mailbox(tx, actor, write, ended)
    for op, outcome, body in write.settled:
        mail.post_result(tx, Address(actor.uid, actor.incarnation, op), outcome, body)
    if actor.kv_changes:
        tx.db.execute(f"DELETE FROM @kv WHERE uid = ? AND layer = {CHANGES}", actor.uid)
        kv.change(tx, actor, write.changes)
    if write.custom_status is not None:
        actor.custom_status = write.custom_status
    _retract_later_items(tx, actor, write)
    turns.apply_effects(tx, actor, write.effects, closing=True)
    mail.mark_runnable(tx, actor)


def _revive(tx: Transaction, actor: Actor, timeout: int) -> None:
    """It needs a place under its limit again, unless it has its caller's."""
    actor.cancelling, actor.deadline, actor.lane, actor.admitted_by = 0, -timeout, actor.uid, ""
    if actor.parent is not None and (parent := tx.actor(actor.parent.uid)) is not None:
        parent.children += 1
        actor.admitted_by = parent.admitted_by
    actor.pin = "" if actor.is_admitted else NEW


def _restore_mailbox(tx: Transaction, actor: Actor, write: Reopen, ended: bool) -> None:
    """Everything gets a new position, with what returns before what was unread."""
    db, uid = tx.db, actor.uid
    tx.flush()
    for position in write.unburied:
        _unbury(tx, actor, position)
    envelopes = [*_returning(tx, actor, write)]
    shift = actor.last + sum(envelope.count for envelope in envelopes)
    if ended and actor.dead:
        reasons = [(endings.UNREAD,), (endings.NEVER_AWAITED,)]
        total = f"SELECT CAST(coalesce(sum(count), 0) AS bigint) {_BY_ENDING}"
        count = scalar(db.query(total, uid, rows=reasons))
        db.execute(_UNBURY, shift, uid, rows=reasons)
        db.execute(f"DELETE {_BY_ENDING}", uid, rows=reasons)
        actor.dead, actor.unread = actor.dead - count, count
    elif not ended:
        db.execute("DELETE FROM @mail WHERE uid = ? AND channel = ?", uid, WITHDRAWALS)
        db.execute("UPDATE @mail SET last = last + ? WHERE uid = ?", shift, uid)
        moved = "UPDATE @requests SET position = abs(position) + ? WHERE uid = ? AND position <> 0"
        db.execute(moved, shift, uid)
        actor.cancelling += shift if 0 < actor.cancelling <= actor.last else 0
    newest, clock = actor.last + shift, actor.clock
    for envelope in envelopes:
        envelope.last, envelope.time = actor.last + envelope.count, min(envelope.time, tx.now)
        clock = max(clock, envelope.time)
        mail.store(tx, actor, envelope)
        if counts_as_unread(envelope.channel):
            actor.unread += envelope.count
            if envelope.ticket:
                request = uid, envelope.ticket
                mail.open_request(tx, request, tx.open_requests[request], envelope.last)
    actor.last, actor.clock = newest, clock


def _returning(tx: Transaction, actor: Actor, write: Reopen) -> Iterator[Envelope]:
    for each in write.returned:
        envelope = replace(each.envelope)
        if envelope.channel != RESULTS:
            if envelope.ticket and mail.load_request(tx, actor, envelope.ticket) is None:
                continue
            if each.buried and not _unbury(tx, actor, envelope.last):
                continue
        yield envelope


def _unbury(tx: Transaction, actor: Actor, position: int) -> bool:
    if count := scalar(tx.db.query(f"SELECT count {_DEAD}", actor.uid, position)):
        tx.db.execute(f"DELETE {_DEAD}", actor.uid, position)
        actor.dead -= count
    return bool(count)


def _retract_later_items(tx: Transaction, actor: Actor, write: Reopen) -> None:
    for name in write.later_closed:
        tx.db.execute("UPDATE @streams SET closed = 0 WHERE uid = ? AND name = ?", actor.uid, name)
        tx.closed_streams[actor.uid, name] = False
    for op in write.later_jobs:
        streams.retract_job(tx, actor, Address(actor.uid, actor.incarnation, op))
    for name, count in write.later_items:
        tx.flush()
        rows: list[Row] = []
        for row in list(tx.db.query(_OWN_ITEMS, actor.uid, name, count)):
            if count > 0:
                rows.append(row)
                count -= row[1]
        streams.retract(tx, actor, rows[::-1])


@rule(Hasten, actor_by_id)
def hasten(tx: Transaction, write: Hasten) -> bool:
    if (actor := tx.actor(write.id)) is None or not actor.jobs:
        return False
    unclaimed = tx.select_jobs("uid = ? AND attempt > 1 {lock}", actor.uid)
    waiting = [job for job in unclaimed if job.owner is None and (job.due or 0) > tx.now]
    for job in waiting:
        jobs.free(tx, job, tx.now)
    return bool(waiting)
