"""An owner's writes to its actor: a turn with its effects, and giving the actor up."""

import json
from collections.abc import Container, Sequence

from perdure.journal import writes as w
from perdure.journal.large import LARGE
from perdure.journal.notices import Advice
from perdure.journal.rows import LIVE, Address, new_address
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import (
    cancelling,
    clients,
    endings,
    held,
    jobs,
    kv,
    labels,
    mail,
    streams,
    withdrawing,
)
from perdure.plugins.sql.rules.registry import Needs, actor_by_uid, rule
from perdure.plugins.sql.schema import ALONE
from perdure.plugins.sql.transaction import Transaction
from perdure.plugins.sql.workers import next_worker


def _turn_needs(needs: Needs, write: w.Turn) -> None:
    needs.actors.append(write.uid)
    for address, _ in write.finished:
        needs.jobs.append(address)
    for effect in write.effects:
        if not isinstance(effect, w.Schedule):
            _effect_needs(needs, write.uid, effect)
    if isinstance(write.ending, w.End):
        needs.ending.append(write.uid)


def _effect_needs(needs: Needs, uid: int, effect: w.Effect) -> None:
    match effect:
        case w.Post(send=send):
            clients.send_needs(needs, send)
        case w.Launch(spawn=spawn):
            clients.spawn_needs(needs, spawn)
        case w.Reply(ticket=ticket):
            needs.requests.append((uid, ticket))
            if (address := mail.address_of(ticket)) is not None:
                needs.actors.append(address.uid)
        case w.StopJob(op=op):
            needs.stops.append((uid, op))
        case w.Trial(write=write) | w.Deliver(write=write):
            held.note_needs(needs, write)
        case w.StopChild(id=id) | w.DropAsk(id=id) | w.AwaitEnd(id=id):
            needs.actors.append(id)
        case w.CancelOther(cancel=cancel):
            needs.actors.append(cancel.id)


@rule(w.Turn, _turn_needs)
def turn(tx: Transaction, write: w.Turn) -> w.Outcome:
    actor = tx.actor(write.uid)
    if actor is None or actor.owner != tx.worker or actor.turn != write.after:
        return w.FENCED
    if actor.cancelling and cancelling.refuses(actor, write):
        return w.FENCED
    finished = {}
    for address, token in write.finished:
        if (job := jobs.claimed_job(tx, address, token)) is None:
            return w.FENCED
        finished[address] = job
    if write.effects and (refused := held.first_refusal(tx, write.effects)):
        [claim] = tx.give([actor])
        claim.advice = Advice(refused)
        return w.FENCED
    for job in finished.values():
        jobs.remove(tx, job, actor)

    _record(tx, actor, write)
    ending = write.ending
    if write.effects:
        closing = ending is not None and (
            isinstance(ending, w.Continue) or ending.status not in LIVE
        )
        apply_effects(tx, actor, write.effects, closing)
    if ending is not None:
        if isinstance(ending, w.Continue):
            endings.continue_as_new(tx, actor, ending.chunk)
        elif not (ending.offer and _hand_on(tx, actor, ending.fallback)):
            endings.end(tx, actor, ending.status, ending.result)
    if actor.cancelling and actor.status in LIVE:
        cancelling.unpause_after(tx, actor, write)
    if write.blocked_on:
        actor.blocked_on = json.dumps(write.blocked_on)
        withdrawing.break_deadlock(tx, actor)
    return w.OK


def _hand_on(tx: Transaction, actor: Actor, fallback: bool) -> bool:
    """Give the actor to the next worker that may be able to run it, if there is one."""
    worker, actor.declined = next_worker(tx, actor.uid, actor.route, actor.declined, fallback)
    if worker is not None:
        actor.owner, actor.handed = worker, 1
        mail.mark_runnable(tx, actor)
        if worker == tx.worker:
            tx.give([actor])
    return worker is not None


def _record(tx: Transaction, actor: Actor, write: w.Turn) -> None:
    now, wake = tx.now, write.wake
    if write.seen < actor.last and (wake is None or wake > now):
        wake = now if actor.wake is None else min(actor.wake, now)
    if write.chunk or wake != actor.wake:
        if now > actor.clock:
            actor.clock = now
    elif now > tx.cache.promised_time:
        tx.cache.promised_time = now  # Spares the fsync.
    actor.wake, actor.start = wake, None
    if not write.probing:
        actor.crashes = 0
    if write.chunk:
        tx.add_chunk(actor, write.chunk)
        actor.watching, actor.declined, actor.blocked_on = 1 if write.watching else 0, "", ""
        # Rounded up, so that it seldom changes and most turns store only the hot columns.
        actor.size = 1 << write.size.bit_length() if write.size >= LARGE else 0
    if write.chunk or write.waiting:
        actor.waiting = write.waiting
    for withdrawal in write.withdrawn:  # Before the reads, which remove all up to a position.
        withdrawing.complete(tx, actor, withdrawal)
    if write.taken:
        for channel, (position, left) in write.taken.items():
            mail.take(tx, actor.uid, channel, position, left)
    actor.unread -= write.read
    if write.new_base is not None:
        kv.merge_into_base(tx, actor, write.new_base)
        endings.drop_steps(tx, actor)
        if write.chunk:
            back = actor.arguments_back + actor.turn - actor.base
            actor.base, actor.arguments_back = actor.turn, back if write.keeps_arguments else 0
    if write.changes:
        kv.change(tx, actor, write.changes)
    if write.custom_status is not None:
        actor.custom_status = write.custom_status
    if write.stamp is not None:
        actor.route, actor.version = write.stamp


def apply_effects(
    tx: Transaction, actor: Actor, effects: Sequence[w.Effect], closing: bool
) -> None:
    """A `closing` incarnation starts no job, and hears no outcome."""
    stopped: Container[int] = ()
    lane = actor.uid if actor.jobs else ALONE
    if len(effects) > 1:
        kinds = [*map(type, effects)]
        if w.StopJob in kinds:
            stopped = {effect.op for effect in effects if isinstance(effect, w.StopJob)}
        if kinds.count(w.Schedule) > 1:
            lane = actor.uid
    for effect in effects:
        if isinstance(effect, w.Schedule) and effect.op not in stopped:
            if not closing:
                jobs.schedule(tx, actor, effect, lane)
        elif isinstance(effect, w.Reply):
            mail.answer(tx, actor, effect.ticket, effect.outcome, effect.body)
        elif isinstance(effect, w.Bury):
            mail.bury(tx, actor, effect.envelope, effect.reason, effect.redrivable)
        elif isinstance(effect, w.Emit):
            if effect.count:
                streams.append(tx, actor, effect.stream, effect.count, effect.body, "")
            else:
                streams.close(tx, actor, effect.stream)
        elif isinstance(effect, w.Label):
            labels.change(tx, actor, effect.labels)
        elif isinstance(effect, w.Deliver):
            held.deliver(tx, effect.write)
        else:
            address = new_address((actor.uid, actor.incarnation, effect.op))
            outcome = _operate(tx, actor, address, effect)
            if outcome is not None and not closing:
                mail.post_result(tx, address, outcome)


def _operate(tx: Transaction, actor: Actor, address: Address, effect: w.Effect) -> w.Answer | None:
    """Returns the operation's outcome, if it has one already."""
    match effect:
        case w.Post(send=send, ask=ask):
            outcome = clients.send(tx, send, address.ticket if ask else "")
            if outcome in (w.OK, w.DUPLICATE):
                return None if ask else outcome
            mail.note_refusal(tx, address, outcome)
            return outcome
        case w.Launch(spawn=spawn, child=child):
            outcome = clients.spawn(tx, spawn, actor, address if child else None)
            if not (child or outcome == w.OK or (outcome == w.EXISTS and spawn.exist_ok)):
                mail.note_refusal(tx, address, outcome)
            if not child or outcome != w.OK:
                return outcome
            actor.children += 1
        case w.CancelOther(cancel=cancel):
            return clients.cancel(tx, cancel)
        case w.AwaitEnd(id=id):
            endings.await_end(tx, address, id)
        case w.Trial(write=write, prior=prior):
            return held.foresee(tx, write, prior)
        case w.DropAsk():
            withdrawing.drop_ask(tx, address, effect)
        case w.Schedule():  # The same turn stops the job.
            return w.CANCELLED
        case w.StopJob(mute=mute):
            if (job := tx.job(address)) is not None and jobs.stop(tx, job, mute):
                return w.CANCELLED
        case w.StopChild(id=id):
            called = tx.actor(id)
            if called is not None and called.parent == address and called.status in LIVE:
                cancelling.cancel(tx, called)
    return None


@rule(w.Release, actor_by_uid)
def release(tx: Transaction, write: w.Release) -> w.Outcome:
    actor = tx.actor(write.uid)
    if actor is None or actor.owner != tx.worker:
        return w.FENCED
    actor.owner, actor.due = None, actor.wake
    actor.crashes += write.blame
    return w.OK
