"""One commit, between its database's BEGIN and COMMIT."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

from perdure.journal import writes as w
from perdure.journal.notices import Receipt
from perdure.journal.rows import Address
from perdure.journal.time import CLOCK_STEP
from perdure.plugins.sql import claims, leases  # noqa: F401 (they register rules)
from perdure.plugins.sql.cache import ActorKey
from perdure.plugins.sql.rules import batches, mail, progress, removal, repairs, turns  # noqa: F401
from perdure.plugins.sql.rules.registry import NEEDS, RULES, Needs
from perdure.plugins.sql.session import Row, scalar
from perdure.plugins.sql.transaction import Transaction

_LEASE: Final = "SELECT 1 FROM @workers WHERE id = ? {share}"
_TAKEN: Final = "SELECT t.id FROM [id] JOIN @actors AS t ON <<t.id = v.id>>"
_WITH_NEWS: Final = "SELECT uid FROM @actors WHERE owner = ? AND due IS NOT NULL"


def apply(tx: Transaction, writes: Sequence[w.Write[Any]], lock: Iterable[ActorKey]) -> Receipt:
    """`lock` names actors to take with the first locks, besides those that the writes name."""
    _load(tx, needs_of(writes, lock))
    without_lease = w.ClientWrite if tx.worker is None else (w.ClientWrite, w.Join)
    outcomes: list[Any] = []
    for write in writes:
        allowed = tx.leased or isinstance(write, without_lease)
        outcomes.append(RULES[type(write)](tx, write) if allowed else w.FENCED)
    changed = tx.end()
    if tx.fetches:
        mail.fill_fetches(tx)
    return Receipt(tx.now, outcomes, tx.notices, tx.due, changed)


def needs_of(writes: Sequence[w.Write[Any]], lock: Iterable[ActorKey]) -> Needs:
    needs = Needs([*lock])
    for write in writes:
        NEEDS[type(write)](needs, write)
    return needs


def _load(tx: Transaction, needs: Needs) -> None:
    """Ask for everything before reading any answer, so that it all takes one round trip."""
    db, worker, tx.poll = tx.db, tx.worker, needs.poll
    lease: Iterable[Row] = ()
    if worker is not None:
        lease = [(1,)] if worker in tx.cache.leaseholders else db.query(_LEASE, worker)
        if needs.poll is not None and needs.poll.search:
            needs.actors += sorted(uid for (uid,) in db.query(_WITH_NEWS, worker))
    named = dict.fromkeys(needs.actors)
    if needs.fresh and tx.cache.is_kept:
        _rule_out(tx, needs.fresh)
    actors = tx.request_actors(named, late=False)
    jobs = tx.request_jobs(needs.jobs) if needs.jobs else ()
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
    if jobs:
        tx.accept_jobs(jobs)
    if uids:
        tx.accept_uids(uids)
    for uid, ticket, askers in requests:
        tx.open_requests[uid, ticket] = askers
    if needs.ending or needs.keys or needs.stops:
        _load_dependents(tx, needs)


def _rule_out(tx: Transaction, ids: list[str]) -> None:
    """Note which ids are free. A query for whole rows is slow to set up, even if it finds none.

    It takes a round trip of its own, so it is for a store that can keep its cache between commits.
    """
    taken = {id for (id,) in tx.db.query(_TAKEN, rows=[*zip(ids)])}
    tx.found.update(dict.fromkeys(set(ids) - taken))


def _load_dependents(tx: Transaction, needs: Needs) -> None:
    """The rows that only the actors' own rows can name."""
    found = tx.found
    ending = [actor for key in needs.ending if (actor := found[key])]
    if parents := [actor.parent.uid for actor in ending if actor.parent]:
        tx.load_actors(parents)
    if keys := {(actor.uid, key) for id, key in needs.keys if (actor := found[id])}:
        mail.load_keys(tx, keys)
    if stops := [Address(a.uid, a.incarnation, op) for uid, op in needs.stops if (a := found[uid])]:
        tx.accept_jobs(tx.request_jobs(stops))
