"""One commit, between its database's BEGIN and COMMIT."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

from perdure.journal import writes as w
from perdure.journal.notices import Receipt
from perdure.journal.rows import Address
from perdure.journal.time import CLOCK_STEP
from perdure.plugins.sql import claims, clients, jobs, leases, mail, removal, turns
from perdure.plugins.sql.cache import ActorKey
from perdure.plugins.sql.session import Row, scalar
from perdure.plugins.sql.transaction import Transaction

_Handler = Callable[[Transaction, Any], object]

_FOR_ANYONE: Final[dict[type, _Handler]] = {
    w.Send: clients.send,
    w.Spawn: clients.spawn,
    w.Cancel: clients.cancel,
    w.Terminate: clients.terminate,
    w.Resume: clients.resume,
    w.Redrive: clients.redrive,
    w.Forget: clients.forget,
    w.Delete: removal.delete,
    w.Expire: removal.expire,
    w.Prune: removal.prune,
}
_FOR_LEASEHOLDERS: Final[dict[type, _Handler]] = {
    **_FOR_ANYONE,
    w.Turn: turns.turn,
    w.Release: turns.release,
    w.Finish: jobs.finish,
    w.Reschedule: jobs.reschedule,
    w.ClearCrashes: jobs.clear_crashes,
    w.Poll: claims.poll,
    w.Beat: leases.beat,
    w.Reset: leases.reset,
}

_LEASE: Final = "SELECT 1 FROM @workers WHERE id = ? {share}"
_WITH_NEWS: Final = "SELECT uid FROM @actors WHERE owner = ? AND due IS NOT NULL"


def apply(tx: Transaction, writes: Sequence[w.Write[Any]], lock: Iterable[ActorKey]) -> Receipt:
    """`lock` names actors to take with the first locks, besides those that the writes name."""
    _load(tx, _Needs(writes, lock))
    outcomes: list[object] = []
    fetches: dict[int, w.Fetch] = {}
    for write in writes:
        handler = (_FOR_LEASEHOLDERS if tx.leased else _FOR_ANYONE).get(type(write))
        if handler is not None:
            outcomes.append(handler(tx, write))
        elif isinstance(write, w.Join) and tx.worker is not None:
            outcomes.append(leases.join(tx, write))
        else:
            if isinstance(write, w.Fetch) and tx.leased:
                fetches[len(outcomes)] = write
            outcomes.append(w.FENCED)
    tx.end()
    if fetches:
        for index, envelopes in zip(fetches, mail.fetch(tx, [*fetches.values()]), strict=True):
            outcomes[index] = envelopes
    return Receipt(tx.now, outcomes, tx.notices, tx.due)


class _Needs:
    """The rows that writes name, so that a few statements can load them all."""

    def __init__(self, writes: Sequence[w.Write[Any]], lock: Iterable[ActorKey]) -> None:
        self.actors: list[ActorKey] = [*lock]
        self.spawned: list[str] = []
        self.ending: list[ActorKey] = []
        self.keys: list[tuple[str, str]] = []
        self.jobs: list[Address] = []
        self.stops: list[tuple[int, int]] = []  # Uids and operations.
        self.requests: list[tuple[int, str]] = []
        self.poll: w.Poll | None = None
        for write in writes:
            self._add(write)

    def _add(self, write: w.Write[Any]) -> None:
        if isinstance(write, w.Turn):
            self.actors.append(write.uid)
            for address, _ in write.finished:
                self.jobs.append(address)
            for effect in write.effects:
                if not isinstance(effect, w.Schedule):
                    self._add_effect(write.uid, effect)
            if isinstance(write.ending, w.End):
                self.ending.append(write.uid)
        elif isinstance(write, w.Send):
            self.actors.append(write.id)
            if write.create is not None:
                self.spawned.append(write.id)
            if write.key is not None:
                self.keys.append((write.id, write.key))
        elif isinstance(write, w.Spawn):
            self.actors.append(write.id)
            self.spawned.append(write.id)
            if write.send is not None and write.send.key is not None:
                self.keys.append((write.id, write.send.key))
        elif isinstance(write, w.Finish | w.Reschedule | w.ClearCrashes):
            self.actors.append(write.address.uid)
            self.jobs.append(write.address)
        elif isinstance(write, w.Poll):
            self.poll = write
        elif isinstance(write, w.Expire):
            self.actors += write.uids
        elif isinstance(write, w.Release | w.Prune):
            self.actors.append(write.uid)
        elif isinstance(write, w.Cancel | w.Terminate | w.Resume | w.Redrive | w.Delete | w.Forget):
            self.actors.append(write.id)
            if isinstance(write, w.Terminate):
                self.ending.append(write.id)
            elif isinstance(write, w.Redrive) and write.to is not None:
                self.actors.append(write.to)

    def _add_effect(self, uid: int, effect: w.Effect) -> None:
        match effect:
            case w.Post(send=send):
                self._add(send)
            case w.Launch(spawn=spawn):
                self._add(spawn)
            case w.Reply(ticket=ticket):
                self.requests.append((uid, ticket))
                if (address := mail.address_of(ticket)) is not None:
                    self.actors.append(address.uid)
            case w.StopJob(op=op):
                self.stops.append((uid, op))
            case w.StopChild(id=id):
                self.actors.append(id)


def _load(tx: Transaction, needs: _Needs) -> None:
    """Ask for everything before reading any answer, so that it all takes one round trip."""
    db, worker, tx.poll = tx.db, tx.worker, needs.poll
    lease: Iterable[Row] = ()
    if worker is not None:
        lease = [(1,)] if worker in tx.cache.leaseholders else db.query(_LEASE, worker)
        if needs.poll is not None and needs.poll.search:
            needs.actors += sorted(uid for (uid,) in db.query(_WITH_NEWS, worker))
    named = dict.fromkeys(needs.actors)
    actors = tx.request_actors(named, late=False)
    held = tx.request_jobs(needs.jobs) if needs.jobs else ()
    requests = mail.request_open(tx, needs.requests) if needs.requests else ()
    new = needs.spawned and sum(id not in tx.cache.actors for id in needs.spawned)
    uids = db.new_uids(new) if new else ()
    tx.now = db.now()
    if tx.cache.promised_time > tx.now + CLOCK_STEP:  # Made while the clock was wrong.
        tx.cache.promised_time = tx.now

    if worker is not None and scalar(lease):
        tx.leased = True
        tx.cache.leaseholders.add(worker)
    tx.accept_actors(named, actors)
    if held:
        tx.accept_jobs(held)
    if uids:
        tx.accept_uids(uids)
    for uid, ticket, askers in requests:
        tx.open_requests[uid, ticket] = askers
    if needs.ending or needs.keys or needs.stops:
        _load_dependents(tx, needs)


def _load_dependents(tx: Transaction, needs: _Needs) -> None:
    """The rows that only the actors' own rows can name."""
    found = tx.found
    ending = [actor for key in needs.ending if (actor := found[key])]
    if parents := [actor.parent.uid for actor in ending if actor.parent]:
        tx.load_actors(parents)
    if keys := {(actor.uid, key) for id, key in needs.keys if (actor := found[id])}:
        mail.load_keys(tx, keys)
    if stops := [Address(a.uid, a.incarnation, op) for uid, op in needs.stops if (a := found[uid])]:
        tx.accept_jobs(tx.request_jobs(stops))
