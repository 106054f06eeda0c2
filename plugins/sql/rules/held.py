"""The sends and spawns of an entity's method: what each would answer, and applying all or none."""

from collections.abc import Sequence

from perdure.journal import writes as w
from perdure.journal.held import Held, Prior, Tally
from perdure.journal.rows import LIVE, ActorRow
from perdure.mailbox.envelope import Envelope
from perdure.plugins.sql.rules import clients, mail
from perdure.plugins.sql.rules.registry import Needs
from perdure.plugins.sql.transaction import Transaction


def note_needs(needs: Needs, write: w.Send | w.Spawn) -> None:
    if isinstance(write, w.Send):
        clients.send_needs(needs, write)
    else:
        clients.spawn_needs(needs, write)


def _parts(write: w.Send | w.Spawn) -> tuple[w.Spawn | None, w.Send | None]:
    return (write.create, write) if isinstance(write, w.Send) else (write, write.send)


def foresee(tx: Transaction, write: w.Send | w.Spawn, prior: Prior) -> w.Answer:
    """What the write would answer if the prior ones had been applied. It changes nothing."""
    (create, send), actor = _parts(write), tx.actor(write.id)
    name = prior.name if actor is None else actor.name
    if name is None and create is None:
        return w.NOT_FOUND
    exists = name is not None and isinstance(write, w.Spawn)
    if name is not None and create is not None:
        if exists and not create.exist_ok:
            return w.EXISTS
        if name != create.name:
            return w.TAKEN
    if send is not None:
        if prior.repeat or (actor and send.key and mail.is_repeat(tx, actor.uid, send.key)):
            return w.DUPLICATE
        if actor is not None and actor.status not in LIVE:
            return w.ENDED
        name = name or (create.name if create else "")
        row = ActorRow(0, write.id, name, name) if actor is None else actor.public()
        row.unread += prior.messages
        [(count, body)] = send.parts
        envelope = Envelope(send.channel, row.last + prior.messages + 1, count, tx.now, body)
        if tx.admit is not None and (refusal := tx.admit(row, envelope)) is not None:
            return refusal
    return w.EXISTS if exists else w.OK


def first_refusal(tx: Transaction, effects: Sequence[w.Effect]) -> tuple[str, w.Answer] | None:
    """The id and answer of the first `Deliver` that would be refused."""
    tally = None
    for effect in effects:
        if isinstance(effect, w.Deliver):
            write, tally = effect.write, tally or Tally()
            create, send = _parts(write)
            held = Held(
                write.id, create.name if create else None, send is not None, send and send.key
            )
            answer = foresee(tx, write, tally.add(held))
            allowed = w.EXISTS if create is not None and create.exist_ok else w.DUPLICATE
            if answer not in (w.OK, allowed):
                return write.id, answer
    return None


def deliver(tx: Transaction, write: w.Send | w.Spawn) -> None:
    """The write has been admitted, and a policy that was asked again might now answer otherwise."""
    admit, tx.admit = tx.admit, None
    if isinstance(write, w.Send):
        clients.send(tx, write)
    else:
        clients.spawn(tx, write)
    tx.admit = admit
