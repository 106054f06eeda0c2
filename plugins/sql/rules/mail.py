"""Putting envelopes in mailboxes and taking them out, with send keys and open requests."""

from collections.abc import Collection, Iterable
from typing import Final

from perdure.journal import codec
from perdure.journal import writes as w
from perdure.journal.large import LARGE
from perdure.journal.notices import Answered, Delivered
from perdure.journal.outcomes import read_outcome
from perdure.journal.rows import LIVE, Address
from perdure.mailbox.envelope import RESULTS, Envelope, counts_as_unread
from perdure.plugins.sql import changes, large
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules.registry import rule
from perdure.plugins.sql.session import Row
from perdure.plugins.sql.transaction import Transaction

ENVELOPE_COLUMNS: Final = "channel, last, count, time, body, ticket, outcome"

_A_CLIENT: Final = "client"  # Among the askers of a request, who are otherwise operations.
_FETCH_PAGE: Final = 512
# Weighs a page of envelopes first, so that no body past the size limit is read.
_FETCH: Final = f"""
    SELECT {ENVELOPE_COLUMNS} FROM @mail WHERE uid = ? AND channel = ? AND last > ? AND last <= (
        SELECT max(last) FROM (
            SELECT last, size, sum(size) OVER (ORDER BY last ROWS UNBOUNDED PRECEDING) AS total
            FROM (
                SELECT last, length(body) AS size FROM @mail
                WHERE uid = ? AND channel = ? AND last > ? AND last <= ?
                ORDER BY last LIMIT {_FETCH_PAGE}
            ) AS page
        ) AS weighed WHERE total - size * ? < ?
    ) ORDER BY last"""
_ENVELOPE: Final = f"""
    SELECT {ENVELOPE_COLUMNS} FROM @mail WHERE uid = ? AND channel = ? AND last = ?"""
_KEYS: Final = """
    SELECT t.uid, t.key, time FROM [uid, key] JOIN @send_keys AS t
    ON <<t.uid = v.uid AND t.key = v.key>>"""
_REQUEST: Final = """
    SELECT askers, answered, outcome, body, position FROM @requests WHERE uid = ? AND ticket = ?"""
_NOT_KEPT: Final = codec.encode("its key was first used in storage format 1, which kept no reply")
_OPEN_REQUESTS: Final = """
    SELECT t.uid, t.ticket, askers FROM [uid, ticket] JOIN @requests AS t
    ON <<t.uid = v.uid AND t.ticket = v.ticket>> WHERE answered IS NULL"""


def address_of(ticket: str) -> Address | None:
    """The operation that a ticket stands for, or None if it is a client's."""
    return Address(*map(int, ticket.split("."))) if ticket[:1].isdigit() else None


# Delivering


def arrival_time(tx: Transaction, actor: Actor) -> int:
    time, promised = tx.now if tx.now > actor.clock else actor.clock, tx.cache.promised_time
    return time if time > promised else promised


def mark_runnable(tx: Transaction, actor: Actor) -> None:
    """Make the actor due, so that its owner hears of the work or some worker claims it."""
    time = tx.now if actor.start is None else max(tx.now, actor.start)
    if actor.wake is None or actor.wake > time:
        actor.wake = time
    if actor.owner is None:
        if actor.status == "running":
            actor.due = actor.wake
    elif actor.owner != tx.worker and actor.due is None:
        actor.due = time


def deliver(tx: Transaction, actor: Actor, envelope: Envelope) -> None:
    store(tx, actor, envelope)
    mark_runnable(tx, actor)
    if actor.owner is not None and actor.owner == tx.worker:
        tx.notices.append(Delivered(actor.uid, envelope))


def store(tx: Transaction, actor: Actor, envelope: Envelope) -> None:
    actor.last, actor.clock, body = envelope.last, envelope.time, envelope.body
    if len(body) >= LARGE or body[:1] == codec.SEALED:  # Spares most envelopes the call.
        body = tx.stored_body(actor, body)
    tx.pending[changes.ADD_MAIL][actor.uid, envelope.last] = (
        actor.uid,
        envelope.channel,
        envelope.last,
        envelope.count,
        envelope.time,
        envelope.ticket,
        envelope.outcome,
        body,
    )


def post_result(tx: Transaction, address: Address, outcome: w.Answer, body: bytes = b"") -> None:
    if isinstance(outcome, w.Refusal):
        return post_result(tx, address, w.REFUSED, outcome.reason)
    actor = tx.actor(address.uid)
    if actor is not None and actor.incarnation == address.incarnation and actor.status in LIVE:
        time = arrival_time(tx, actor)
        result = Envelope(RESULTS, actor.last + 1, 1, time, body, address.ticket, str(outcome))
        deliver(tx, actor, result)


def resume(tx: Transaction, actor: Actor) -> None:
    actor.status, actor.result, actor.updated = "running", b"", tx.now
    mark_runnable(tx, actor)


def admit(tx: Transaction, actor: Actor, envelopes: Iterable[Envelope]) -> w.Answer | None:
    """Count the envelopes as unread, or change nothing and return the refusal."""
    unread = actor.unread
    for envelope in envelopes:
        if tx.admit is not None and (refusal := tx.admit(actor, envelope)) is not None:
            actor.unread = unread
            return refusal
        actor.unread += envelope.count
    return None


def prepare_send(
    tx: Transaction, actor: Actor, send: w.Send, asker: str
) -> list[Envelope] | w.Answer:
    """The admitted envelopes, which must go on to `complete_send`, or the outcome without them.

    `asker` is the ticket of the operation that awaits the reply, if an actor is asking.
    """
    if send.key is not None and actor.last and is_repeat(tx, actor.uid, send.key):
        if send.ticket:
            _share_reply(tx, actor, send.ticket, asker)
        return w.DUPLICATE
    if actor.status not in LIVE:
        return w.ENDED
    last, time = actor.last, arrival_time(tx, actor)
    envelopes = []
    for count, body in send.parts:
        last += count
        envelopes.append(Envelope(send.channel, last, count, time, body, send.ticket or asker))
    if counts_as_unread(send.channel):
        return admit(tx, actor, envelopes) or envelopes
    return envelopes


def complete_send(
    tx: Transaction, actor: Actor, send: w.Send, asker: str, envelopes: list[Envelope]
) -> None:
    if not envelopes:
        return
    for envelope in envelopes:
        deliver(tx, actor, envelope)
    if ticket := envelopes[0].ticket:
        actor.asks += 1
        askers = (asker or _A_CLIENT) if send.ticket else ""
        if send.key is not None and tx.key_times.get((actor.uid, send.key)):
            # The key has expired, but its first request may still be open.
            askers += "".join(f" {row[0]}" for row in _request(tx, actor, ticket) if not row[1])
        open_request(tx, (actor.uid, ticket), askers, envelopes[0].last)
    if send.key is not None:
        tx.key_times[actor.uid, send.key] = tx.now
        tx.pending[changes.PUT_KEY][actor.uid, send.key] = (actor.uid, send.key, tx.now)


def send_to(tx: Transaction, actor: Actor, send: w.Send, asker: str) -> w.Answer:
    prepared = prepare_send(tx, actor, send, asker)
    if not isinstance(prepared, list):
        return prepared
    complete_send(tx, actor, send, asker, prepared)
    return w.OK


# Send keys


def load_keys(tx: Transaction, keys: Collection[tuple[int, str]]) -> None:
    tx.key_times.update(dict.fromkeys(keys))
    for uid, key, time in tx.db.query(_KEYS, rows=keys):
        tx.key_times[uid, key] = time


def is_repeat(tx: Transaction, uid: int, key: str) -> bool:
    if (uid, key) not in tx.key_times:
        load_keys(tx, [(uid, key)])
    time = tx.key_times[uid, key]
    return time is not None and tx.now - time < w.KEY_LIFETIME


# Requests


def request_open(tx: Transaction, requests: Collection[tuple[int, str]]) -> Iterable[Row]:
    """Which of `requests` are open, with their askers. `answer` takes the rest to be closed."""
    return tx.db.query(_OPEN_REQUESTS, rows=requests)


def _request(tx: Transaction, actor: Actor, ticket: str) -> list[Row]:
    tx.flush()
    return list(tx.db.query(_REQUEST, actor.uid, ticket))


def open_request(tx: Transaction, request: tuple[int, str], askers: str, position: int) -> None:
    """`position` is its message's. It is negative during a withdrawal, and 0 if it is unknown."""
    tx.open_requests[request] = askers
    tx.pending[changes.DROP_REQUEST].pop(request, None)
    tx.pending[changes.PUT_REQUEST][request] = (*request, None, "", b"", askers, position)


def _share_reply(tx: Transaction, actor: Actor, ticket: str, asker: str) -> None:
    """Give whoever repeats a keyed request the first request's reply, now or when it comes."""
    request = (actor.uid, ticket)
    match _request(tx, actor, ticket):
        case []:
            tx.open_requests[request] = asker
            answer(tx, actor, ticket, w.NO_REPLY, _NOT_KEPT)
        case [(askers, None, _, _, position)]:
            if (asker or _A_CLIENT) not in askers.split():
                open_request(tx, request, f"{askers} {asker or _A_CLIENT}", position)
        case [(_, _, outcome, body, _)] if address := address_of(asker):
            post_result(tx, address, *read_outcome(outcome, body))


def answer(
    tx: Transaction, actor: Actor, ticket: str, outcome: w.Outcome, body: bytes = b""
) -> None:
    request = (actor.uid, ticket)
    if (askers := tx.open_requests.pop(request, None)) is None:
        return
    first = address_of(ticket)
    for address in filter(None, (first, *map(address_of, askers.split()))):
        post_result(tx, address, outcome, body)
    if first:
        drop_request(tx, request)
    else:
        tx.pending[changes.PUT_REQUEST][request] = (*request, tx.now, outcome, body, "", 0)
        tx.notices.append(Answered(actor.id, ticket, outcome, body))
        tx.topics.add(actor.topic)  # Though its row may be as it was.


def load_request(tx: Transaction, actor: Actor, ticket: str) -> tuple[list[str], int] | None:
    """The askers and position of an open request, which can then be answered."""
    for askers, answered, _, _, position in _request(tx, actor, ticket):
        if answered is None:
            tx.open_requests[actor.uid, ticket] = askers
            return askers.split(), position
    return None


def note_refusal(tx: Transaction, address: Address, outcome: w.Answer) -> None:
    """Remember that a send, ask or spawn did nothing, for a repair if its result is never read.

    The note is an answered request of the sender's own, and expires as those do.
    """
    name = w.REFUSED if isinstance(outcome, w.Refusal) else outcome
    request = (address.uid, address.ticket)
    tx.pending[changes.DROP_REQUEST].pop(request, None)
    tx.pending[changes.PUT_REQUEST][request] = (*request, tx.now, name, b"", "", 0)


def was_refused(tx: Transaction, actor: Actor, address: Address) -> bool:
    return any(row[1] is not None for row in _request(tx, actor, address.ticket))


def drop_request(tx: Transaction, request: tuple[int, str]) -> None:
    tx.open_requests.pop(request, None)
    tx.pending[changes.DROP_REQUEST][request] = request


# Reading


def take(tx: Transaction, uid: int, channel: str, position: int, left: int) -> None:
    """Remove the channel's messages up to `position`, whose envelope has `left` more."""
    key = (uid, channel)
    takes = tx.pending[changes.TAKE_MAIL]
    # The lower bound spares PostgreSQL a walk over deleted rows that it has not yet vacuumed.
    after = takes[key][2] if key in takes else tx.cache.taken_until.get(key, 0)
    takes[key] = (uid, channel, after, position)
    tx.cache.taken_until[key] = position
    if left:
        tx.pending[changes.TRIM_MAIL][key] = (left, uid, channel, position + left)


def bury(tx: Transaction, actor: Actor, letter: Envelope, reason: bytes, redrivable: bool) -> None:
    actor.dead += letter.count
    tx.pending[changes.BURY][actor.uid, letter.last] = (
        *(actor.uid, letter.last, letter.channel, letter.count, letter.time),
        *(tx.now, reason, letter.ticket, tx.stored_body(actor, letter.body), int(redrivable)),
    )


def stored(tx: Transaction, actor: Actor, channel: str, last: int) -> Envelope | None:
    """The envelope that ends at this position, if any of it is unread."""
    tx.flush()
    rows = tx.db.query(_ENVELOPE, actor.uid, channel, last)
    return next(iter(large.filled(tx.db, actor.uid, rows)), None)


@rule(w.Fetch)
def defer_fetch(tx: Transaction, write: w.Fetch) -> list[Envelope]:
    """The answer is filled as the commit ends, so that it reflects every write."""
    envelopes: list[Envelope] = []
    tx.fetches.append((write, envelopes))
    return envelopes


def fill_fetches(tx: Transaction) -> None:
    def page(fetch: w.Fetch, after: int, size: int) -> Iterable[Row]:
        start = (fetch.uid, fetch.channel, after)
        return tx.db.query(_FETCH, *start, *start, fetch.until, int(fetch.needed), size)

    first_pages = [page(fetch, fetch.after, max(fetch.size, 1)) for fetch, _ in tx.fetches]
    for (fetch, envelopes), rows in zip(tx.fetches, first_pages, strict=True):
        size = fetch.size
        while True:
            more = [Envelope(*row) for row in rows]
            for envelope in more:  # The query has not weighed the large values.
                before, size = size, size - large.size_of(envelope.body)
                if size > 0 or (fetch.needed and (before > 0 or not envelopes)):
                    envelopes.append(envelope)
            if len(more) < _FETCH_PAGE or size <= 0:
                break
            rows = page(fetch, more[-1].last, size)
        large.fill_in(tx.db, ((fetch.uid, envelope) for envelope in envelopes))
