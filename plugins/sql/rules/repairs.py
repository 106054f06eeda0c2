"""Reopening actors at an earlier point, all or none."""

import json
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import Final

from perdure.journal import writes as w
from perdure.journal.repairs import Hasten, Obstacle, Reissue, Reopen, Repair
from perdure.journal.rows import LIVE, Address
from perdure.mailbox.envelope import RESULTS, WITHDRAWALS, Envelope, counts_as_unread
from perdure.plugins.sql import changes
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import endings, jobs, kv, mail, streams, turns, withdrawing
from perdure.plugins.sql.rules.registry import Needs, actor_by_id, rule
from perdure.plugins.sql.schema import CHANGES, MAIL, NEW
from perdure.plugins.sql.session import Row, scalar
from perdure.plugins.sql.transaction import Transaction

_RESULTS: Final = f"SELECT ticket, outcome FROM @mail WHERE uid = ? AND channel = '{RESULTS}'"
_DROP_RESULTS: Final = f"DELETE FROM @mail WHERE uid = ? AND channel = '{RESULTS}' AND ticket = ?"
_WITHDRAWALS: Final = f"FROM @mail WHERE uid = ? AND channel = '{WITHDRAWALS}'"
_DEAD_ASK: Final = "SELECT last FROM @dead_letters WHERE uid = ? AND ticket = ?"
_DEAD: Final = "FROM @dead_letters WHERE uid = ? AND last = ?"
_BY_ENDING: Final = """FROM @dead_letters
    WHERE uid = ? AND ticket = '' AND reason IN <<SELECT v.reason FROM [reason]>>"""
_UNBURY: Final = f"""
    INSERT INTO @mail ({", ".join(MAIL.columns)})
    SELECT uid, channel, last + ?, count, time, '', '', body {_BY_ENDING}"""
_MOVE_REQUESTS: Final = """
    UPDATE @requests SET position = position + ? WHERE uid = ? AND position > ?"""
_OWN_ITEMS: Final = """
    SELECT last, count, name FROM @stream_items WHERE uid = ? AND name = ? AND retracted = 0
    AND writer || retracts = '' ORDER BY name DESC, last DESC LIMIT ?"""


class _Fate(Enum):
    """What has become of an operation that needs a result."""

    AGAIN = auto()  # It can be issued again.
    PENDING = auto()  # Its result is unread, or will come.
    DONE = auto()  # It took effect with its turn.
    STOPPING = auto()
    UNKNOWN = auto()  # An ask that may have been handled.


def _needs(needs: Needs, write: Repair) -> None:
    needs.actors += (uid for each in write.actors for uid in (each.uid, *each.running_children))


@rule(Repair, _needs)
def repair(tx: Transaction, write: Repair) -> w.Outcome | Obstacle:
    planned = []
    for reopen in write.actors:
        if (actor := tx.actor(reopen.uid)) is None or actor.turn != reopen.after:
            return w.FENCED
        if not all((c := tx.actor(uid)) and c.status in LIVE for uid in reopen.running_children):
            return w.FENCED
        unread = _unread_results(tx, actor)
        fates = [(each, _fate(tx, actor, each, unread, write.force)) for each in reopen.reissued]
        for each, fate in fates:
            if fate in (_Fate.STOPPING, _Fate.UNKNOWN):
                return Obstacle(actor.uid, each.op, fate is _Fate.UNKNOWN)
        planned.append((actor, reopen, fates, unread))
    poll, tx.poll = tx.poll, None  # Nothing is claimed as it is created, so that it queues fairly.
    for actor, reopen, fates, unread in planned:
        for each, fate in fates:
            if fate is _Fate.AGAIN and (ticket := _address(actor, each.op).ticket) in unread:
                tx.db.execute(_DROP_RESULTS, actor.uid, ticket)
        _reopen(tx, actor, reopen)
    for actor, _, fates, _ in planned:  # Last, as one of these actors may ask another.
        for each, fate in fates:
            if fate is _Fate.AGAIN:
                _reissue(tx, actor, each, write)
            elif fate is _Fate.DONE:
                mail.post_result(tx, _address(actor, each.op), w.OK)
    tx.poll = poll
    tx.give([actor for actor, *_ in planned if actor.handed and actor.owner == tx.worker])
    return w.OK


def _address(actor: Actor, op: int) -> Address:
    return Address(actor.uid, actor.incarnation, op)


def _unread_results(tx: Transaction, actor: Actor) -> dict[str, str]:
    """The outcome of each, by ticket."""
    tx.flush()
    rows = tx.db.query(_RESULTS, actor.uid) if actor.status in LIVE and actor.last else ()
    return {row[0]: row[1] for row in rows}


def _fate(
    tx: Transaction, actor: Actor, each: Reissue, unread: dict[str, str], force: bool
) -> _Fate:
    address, effect = _address(actor, each.op), each.effect
    if each.failed:
        return _Fate.AGAIN
    if (outcome := unread.get(address.ticket)) is not None:
        stopped = isinstance(effect, w.Schedule) and outcome == w.CANCELLED
        return _Fate.AGAIN if stopped else _Fate.PENDING
    match effect:
        case w.Schedule() if (job := tx.job(address)) is not None:
            return _Fate.STOPPING if job.stopped else _Fate.PENDING
        case w.Post() | w.Launch() if mail.was_refused(tx, actor, address):
            return _Fate.AGAIN
        case w.Post(ask=False) | w.Launch() | w.CancelOther():
            return _Fate.DONE
        case w.Post(send=send) if send.key is None and (target := tx.actor(send.id)) is not None:
            if (request := mail.load_request(tx, target, address.ticket)) is not None:
                leaving = mail.stored(tx, target, send.channel, -request[1]) is not None
                return _Fate.STOPPING if leaving else _Fate.PENDING
            if not (force or scalar(tx.db.query(_DEAD_ASK, target.uid, address.ticket))):
                return _Fate.UNKNOWN
    return _Fate.AGAIN


def _reissue(tx: Transaction, actor: Actor, each: Reissue, write: Repair) -> None:
    address, effect = _address(actor, each.op), each.effect
    if isinstance(effect, w.Post | w.Launch):  # What became of the last issue no longer counts.
        mail.drop_request(tx, (actor.uid, address.ticket))
    if isinstance(effect, w.Post) and (target := tx.actor(effect.send.id)) and target.dead:
        tx.flush()
        _unbury(tx, target, scalar(tx.db.query(_DEAD_ASK, target.uid, address.ticket)) or 0)
    if effect is not None:
        turns.apply_effects(tx, actor, [effect], closing=False)
    if isinstance(effect, w.Schedule) and (job := tx.job(address)) is not None:
        job.claim, job.lane = actor.turn << 16, actor.uid  # No earlier claim had such a token.
        job.progress, job.begun = min(actor.holds, 1), int(not (each.failed or write.force))
        tx.save_job(job)
        if write.fresh_steps:
            tx.pending[changes.DROP_JOB_STEPS][address] = address


def _reopen(tx: Transaction, actor: Actor, write: Reopen) -> None:
    ended = actor.status not in LIVE
    if not ended:  # Its owner's unstored reads are about to be discarded, so these asks are unread.
        tx.flush()
        for (body,) in list(tx.db.query(f"SELECT body {_WITHDRAWALS} ORDER BY last", actor.uid)):
            withdrawing.complete(tx, actor, w.Withdrawal(*json.loads(body)))
        tx.db.execute(f"DELETE {_WITHDRAWALS}", actor.uid)
    tx.add_chunk(actor, write.chunk)
    actor.status, actor.result, actor.crashes, actor.waiting = "running", b"", 0, b""
    actor.declined = actor.blocked_on = ""
    actor.watching, actor.handed = 0, int(actor.owner is not None)
    if ended:
        _revive(tx, actor, write.timeout)
    _restore_mailbox(tx, actor, write, ended)
    for op, outcome, body in write.settled:
        mail.post_result(tx, _address(actor, op), outcome, body)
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
    reasons = [(endings.UNREAD,), (endings.NEVER_AWAITED,)]
    waiting = "SELECT min(last - count), CAST(sum(count) AS bigint)"
    before = count = 0
    if not ended:
        [(before, count)] = db.query(f"{waiting} FROM @mail WHERE uid = ?", uid)
    elif actor.dead:
        [(before, count)] = db.query(f"{waiting} {_BY_ENDING}", uid, rows=reasons)
    # What waits moves only as far as it must, or positions would double at each repair.
    shift = sum(envelope.count for envelope in envelopes) + (actor.last - before if count else 0)
    if count and ended:
        db.execute(_UNBURY, shift, uid, rows=reasons)
        db.execute(f"DELETE {_BY_ENDING}", uid, rows=reasons)
        actor.dead, actor.unread = actor.dead - count, count
    elif count:
        db.execute("UPDATE @mail SET last = last + ? WHERE uid = ?", shift, uid)
        db.execute(_MOVE_REQUESTS, shift, uid, before)
        actor.cancelling += shift if before < actor.cancelling <= actor.last else 0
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
        streams.retract_job(tx, actor, _address(actor, op))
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
