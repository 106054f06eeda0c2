"""Putting envelopes in mailboxes and taking them out, with send keys and open requests."""

from collections.abc import Collection, Iterable
from typing import Final

from perdure.journal import codec
from perdure.journal.notices import Answered, Delivered
from perdure.journal.outcomes import read_outcome
from perdure.journal.rows import LIVE, Address
from perdure.journal.writes import (
    DUPLICATE,
    ENDED,
    KEY_LIFETIME,
    NO_REPLY,
    OK,
    REFUSED,
    Answer,
    Fetch,
    Outcome,
    Refusal,
    Send,
)
from perdure.mailbox.envelope import RESULTS, Envelope, counts_as_unread
from perdure.plugins.sql import changes
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.session import Row

ENVELOPE_COLUMNS: Final = "channel, last, count, time, body, ticket, outcome"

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
_KEYS: Final = """
    SELECT t.uid, t.key, time FROM [uid, key] JOIN @send_keys AS t
    ON <<t.uid = v.uid AND t.key = v.key>>"""
_REQUEST: Final = """
    SELECT askers, answered, outcome, body FROM @requests WHERE uid = ? AND ticket = ?"""
_NOT_KEPT: Final = codec.encode("its key was first used in storage format 1, which kept no reply")
_OPEN_REQUESTS: Final = """
    SELECT t.uid, t.ticket, askers FROM [uid, ticket] JOIN @requests AS t
    ON <<t.uid = v.uid AND t.ticket = v.ticket>> WHERE answered IS NULL"""


def address_of(ticket: str) -> Address | None:
    """The operation that a ticket stands for, or None if it is a client's."""
    return Address(*map(int, ticket.split("."))) if ticket[:1].isdigit() else None


# Delivering


def arrival_time(ledger: Ledger, actor: Actor) -> int:
    return max(ledger.now, actor.clock, ledger.promised)


def mark_runnable(ledger: Ledger, actor: Actor) -> None:
    """The actor has something to do: see that its owner hears, or that it gets one."""
    time = ledger.now if actor.start is None else max(ledger.now, actor.start)
    if actor.wake is None or actor.wake > time:
        actor.wake = time
    if actor.owner is None:
        if actor.status == "running":
            actor.due = actor.wake
    elif actor.owner != ledger.worker and actor.due is None:
        actor.due = time


def deliver(ledger: Ledger, actor: Actor, envelope: Envelope) -> None:
    actor.last, actor.clock = envelope.last, envelope.time
    ledger.pending[changes.ADD_MAIL][actor.uid, envelope.last] = (
        actor.uid,
        envelope.channel,
        envelope.last,
        envelope.count,
        envelope.time,
        envelope.ticket,
        envelope.outcome,
        envelope.body,
    )
    mark_runnable(ledger, actor)
    if actor.owner is not None and actor.owner == ledger.worker:
        ledger.notices.append(Delivered(actor.uid, envelope))


def post_result(ledger: Ledger, address: Address, outcome: Answer, body: bytes = b"") -> None:
    if isinstance(outcome, Refusal):
        return post_result(ledger, address, REFUSED, outcome.reason)
    actor = ledger.actor(address.uid)
    if actor is not None and actor.incarnation == address.incarnation and actor.status in LIVE:
        time = arrival_time(ledger, actor)
        result = Envelope(RESULTS, actor.last + 1, 1, time, body, address.ticket, outcome.value)
        deliver(ledger, actor, result)


def resume(ledger: Ledger, actor: Actor) -> None:
    actor.status, actor.result, actor.updated = "running", b"", ledger.now
    mark_runnable(ledger, actor)


def admit(ledger: Ledger, actor: Actor, envelopes: Iterable[Envelope]) -> Answer | None:
    """Count the envelopes as unread, or change nothing and return the refusal."""
    unread = actor.unread
    for envelope in envelopes:
        if ledger.admit is not None and (refusal := ledger.admit(actor, envelope)) is not None:
            actor.unread = unread
            return refusal
        actor.unread += envelope.count
    return None


def prepare_send(ledger: Ledger, actor: Actor, send: Send, asker: str) -> list[Envelope] | Answer:
    """The admitted envelopes, which must go on to `complete_send`, or the outcome without them.

    `asker` is the ticket of the operation that awaits the reply, if an actor is asking.
    """
    if send.key is not None and actor.last and _is_repeat(ledger, actor.uid, send.key):
        if send.ticket:
            _share_reply(ledger, actor, send.ticket, asker)
        return DUPLICATE
    if actor.status not in LIVE:
        return ENDED
    last, time = actor.last, arrival_time(ledger, actor)
    envelopes = []
    for count, body in send.parts:
        last += count
        envelopes.append(Envelope(send.channel, last, count, time, body, send.ticket or asker))
    if counts_as_unread(send.channel):
        return admit(ledger, actor, envelopes) or envelopes
    return envelopes


def complete_send(
    ledger: Ledger, actor: Actor, send: Send, asker: str, envelopes: list[Envelope]
) -> None:
    if not envelopes:
        return
    for envelope in envelopes:
        deliver(ledger, actor, envelope)
    if ticket := envelopes[0].ticket:
        actor.asks += 1
        askers = asker if send.ticket else ""
        if send.key is not None and ledger.key_times.get((actor.uid, send.key)):
            # The key has expired, but its first request may still be open.
            askers += "".join(f" {row[0]}" for row in _request(ledger, actor, ticket) if not row[1])
        _open_request(ledger, (actor.uid, ticket), askers)
    if send.key is not None:
        ledger.key_times[actor.uid, send.key] = ledger.now
        ledger.pending[changes.PUT_KEY][actor.uid, send.key] = (actor.uid, send.key, ledger.now)


def send_to(ledger: Ledger, actor: Actor, send: Send, asker: str) -> Answer:
    prepared = prepare_send(ledger, actor, send, asker)
    if not isinstance(prepared, list):
        return prepared
    complete_send(ledger, actor, send, asker, prepared)
    return OK


# Send keys


def load_keys(ledger: Ledger, keys: Collection[tuple[int, str]]) -> None:
    ledger.key_times.update(dict.fromkeys(keys))
    for uid, key, time in ledger.db.query(_KEYS, rows=keys):
        ledger.key_times[uid, key] = time


def _is_repeat(ledger: Ledger, uid: int, key: str) -> bool:
    if (uid, key) not in ledger.key_times:
        load_keys(ledger, [(uid, key)])
    time = ledger.key_times[uid, key]
    return time is not None and ledger.now - time < KEY_LIFETIME


# Requests


def request_open(ledger: Ledger, requests: Collection[tuple[int, str]]) -> Iterable[Row]:
    """Those that are open, with their askers. `answer` takes the others to be closed."""
    return ledger.db.query(_OPEN_REQUESTS, rows=requests)


def _request(ledger: Ledger, actor: Actor, ticket: str) -> list[Row]:
    ledger.flush()
    return list(ledger.db.query(_REQUEST, actor.uid, ticket))


def _open_request(ledger: Ledger, request: tuple[int, str], askers: str) -> None:
    ledger.open_requests[request] = askers
    ledger.pending[changes.DROP_REQUEST].pop(request, None)
    ledger.pending[changes.PUT_REQUEST][request] = (*request, None, "", b"", askers)


def _share_reply(ledger: Ledger, actor: Actor, ticket: str, asker: str) -> None:
    """See that whoever repeats a keyed request gets the first one's reply, now or when it comes."""
    request = (actor.uid, ticket)
    match _request(ledger, actor, ticket):
        case []:
            ledger.open_requests[request] = asker
            answer(ledger, actor, ticket, NO_REPLY, _NOT_KEPT)
        case [(askers, None, _, _)] if asker:
            _open_request(ledger, request, f"{askers} {asker}")
        case [(_, _, outcome, body)] if address := address_of(asker):
            post_result(ledger, address, *read_outcome(outcome, body))


def answer(ledger: Ledger, actor: Actor, ticket: str, outcome: Outcome, body: bytes = b"") -> None:
    request = (actor.uid, ticket)
    if (askers := ledger.open_requests.pop(request, None)) is None:
        return
    for address in filter(None, map(address_of, (ticket, *askers.split()))):
        post_result(ledger, address, outcome, body)
    if address_of(ticket):
        drop_request(ledger, request)
    else:
        ledger.pending[changes.PUT_REQUEST][request] = (*request, ledger.now, outcome, body, "")
        ledger.notices.append(Answered(actor.id, ticket, outcome, body))


def drop_request(ledger: Ledger, request: tuple[int, str]) -> None:
    ledger.open_requests.pop(request, None)
    ledger.pending[changes.DROP_REQUEST][request] = request


# Reading


def take(ledger: Ledger, uid: int, channel: str, position: int, left: int) -> None:
    """Remove the channel's messages up to `position`, whose envelope has `left` more."""
    key = (uid, channel)
    takes = ledger.pending[changes.TAKE_MAIL]
    # The lower bound spares PostgreSQL a walk over deleted rows that it has not yet vacuumed.
    after = takes[key][2] if key in takes else ledger.drained.get(key, 0)
    takes[key] = (uid, channel, after, position)
    ledger.drained[key] = position
    if left:
        ledger.pending[changes.TRIM_MAIL][key] = (left, uid, channel, position + left)


def fetch(ledger: Ledger, fetches: list[Fetch]) -> list[list[Envelope]]:
    def page(fetch: Fetch, after: int, size: int) -> Iterable[Row]:
        start = (fetch.uid, fetch.channel, after)
        return ledger.db.query(_FETCH, *start, *start, fetch.until, int(fetch.needed), size)

    answers = []
    first_pages = [page(fetch, fetch.after, max(fetch.size, 1)) for fetch in fetches]
    for fetch, rows in zip(fetches, first_pages, strict=True):
        envelopes: list[Envelope] = []
        size = fetch.size
        while True:
            more = [Envelope(*row) for row in rows]
            envelopes += more
            size -= sum(len(envelope.body) for envelope in more)
            if len(more) < _FETCH_PAGE or size <= 0:
                break
            rows = page(fetch, more[-1].last, size)
        answers.append(envelopes)
    return answers
