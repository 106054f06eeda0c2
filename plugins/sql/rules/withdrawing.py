"""Taking back an unread ask, because its asker has given up or is in a deadlock.

An actor's owner may have read the ask without having stored that yet. So the owner is told through
the WITHDRAWALS channel, and its next turn says which of those asks it had not read.
"""

import json
from typing import Final

from perdure.journal import writes as w
from perdure.journal.failures import describe
from perdure.journal.notices import News
from perdure.journal.outcomes import key_ticket
from perdure.journal.rows import LIVE, Address
from perdure.mailbox.envelope import ENDING, WITHDRAWALS, Envelope
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import mail
from perdure.plugins.sql.transaction import Transaction

_MOST_ACTORS: Final = 10_000  # That one search for a deadlock follows.
_SHORT_SEARCH: Final = 8  # A longer one first looks whether anyone could close the circle.
_MOST_REQUESTS: Final = 100
_MOST_NAMED: Final = 20
_GAVE_UP: Final = "its asker stopped waiting before it was read"
_ASKERS: Final = f"SELECT ticket, askers FROM @requests WHERE uid = ? LIMIT {_MOST_REQUESTS}"
_DROP_MAIL: Final = "DELETE FROM @mail WHERE uid = ? AND channel = ? AND last = ?"
_DROP_KEY: Final = "DELETE FROM @send_keys WHERE uid = ? AND key = ?"


def drop_ask(tx: Transaction, asker: Address, effect: w.DropAsk) -> None:
    target, ticket = tx.actor(effect.id), effect.ticket or asker.ticket
    if target is None or (request := mail.load_request(tx, target, ticket)) is None:
        return
    if effect.channel == ENDING:
        return mail.drop_request(tx, (target.uid, ticket))
    askers, position = [each for each in request[0] if each != asker.ticket], request[1]
    if askers != request[0]:
        mail.open_request(tx, (target.uid, ticket), " ".join(askers), position)
    if not askers and mail.stored(tx, target, effect.channel, position):
        _withdraw(tx, target, w.Withdrawal(effect.channel, position, ticket))


def _withdraw(tx: Transaction, actor: Actor, withdrawal: w.Withdrawal) -> None:
    if actor.owner is None:
        return complete(tx, actor, withdrawal)
    request = actor.uid, withdrawal.ticket
    mail.open_request(tx, request, tx.open_requests[request], -withdrawal.position)
    time, body = mail.arrival_time(tx, actor), json.dumps(withdrawal).encode()
    mail.deliver(tx, actor, Envelope(WITHDRAWALS, actor.last + 1, 1, time, body))


def complete(tx: Transaction, actor: Actor, withdrawal: w.Withdrawal) -> None:
    channel, position, ticket, deadlock = withdrawal
    if (letter := mail.stored(tx, actor, channel, position)) is None:
        return
    tx.db.execute(_DROP_MAIL, actor.uid, channel, position)
    askers, _ = mail.load_request(tx, actor, ticket) or ([], 0)
    if askers and not deadlock:  # Its key has been asked again meanwhile, so it goes to the back.
        time = mail.arrival_time(tx, actor)
        mail.deliver(tx, actor, Envelope(channel, actor.last + 1, 1, time, letter.body, ticket))
        mail.open_request(tx, (actor.uid, ticket), " ".join(askers), actor.last)
    else:
        actor.unread -= 1
        reason = f"it was withdrawn, because {deadlock or _GAVE_UP}"
        mail.bury(tx, actor, letter, reason.encode(), redrivable=False)
        if deadlock:
            mail.answer(tx, actor, ticket, w.ERROR, describe("Deadlock", deadlock))
        else:
            mail.drop_request(tx, (actor.uid, ticket))
        if ticket == key_ticket(key := ticket[1:]):  # It never ran, so its key may be used again.
            tx.db.execute(_DROP_KEY, actor.uid, key)
            tx.key_times[actor.uid, key] = None
    if actor.owner is not None:
        tx.notices.append(News(actor.uid, actor.last, {}, actor.unread))


def break_deadlock(tx: Transaction, start: Actor) -> None:
    """If the actor is in a circle of waits that nothing can end, withdraw its newest unread ask.

    If all its asks have been read, the first is answered with the error instead.
    """
    if not (circle := _circle(tx, start)):
        return
    names = [repr(actor.id) for actor in (start, *(actor for actor, _ in circle))]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 : -1] = ["..."]
    deadlock = f"these actors wait for each other in a circle: {' -> '.join(names)}"
    asks = [(target, wait) for target, wait in circle if wait.channel]
    unread: list[tuple[int, int, Actor, w.Withdrawal]] = []
    for target, (_, channel, ticket) in asks:
        request = mail.load_request(tx, target, ticket)
        if letter := request and mail.stored(tx, target, channel, request[1]):
            withdrawal = w.Withdrawal(channel, letter.last, ticket, deadlock)
            unread.append((letter.time, len(unread), target, withdrawal))
    if unread:
        _withdraw(tx, *max(unread)[2:])
    else:
        mail.answer(tx, asks[0][0], asks[0][1].ticket, w.ERROR, describe("Deadlock", deadlock))


def _circle(tx: Transaction, start: Actor) -> list[tuple[Actor, w.Dependency]]:
    """Each actor on the shortest way back to `start`, with the wait that leads to it.

    There is none unless every actor that `start` waits for, at any depth, is blocked too.
    """
    reached: dict[int, tuple[Actor, w.Dependency]] = {}  # By whom, and through which wait.
    waits: list[tuple[Actor, Actor, w.Dependency]] = []
    queue = [start]
    for index, actor in enumerate(queue):
        if index == _SHORT_SEARCH and not _may_have_blocked_waiter(tx, start):
            return []
        blocked = actor.status == "running" and actor.blocked_on and not actor.cancelling
        if not blocked or len(queue) > _MOST_ACTORS:
            return []
        for wait in map(w.Dependency._make, json.loads(actor.blocked_on)):
            if (target := tx.actor(wait.id)) is None:
                return []
            waits.append((actor, target, wait))
            if target.uid not in reached:
                reached[target.uid] = actor, wait
                queue += [target] * (target is not start)
    if start.uid not in reached or not all(_is_open(tx, *each) for each in waits):
        return []
    circle: list[tuple[Actor, w.Dependency]] = []
    actor = start
    while not circle or actor is not start:
        waiter, wait = reached[actor.uid]
        circle.append((actor, wait))
        actor = waiter
    return circle[::-1]


def _may_have_blocked_waiter(tx: Transaction, actor: Actor) -> bool:
    """Without this, each actor that joins a long chain of waits would follow all of it."""
    tx.flush()
    requests = list(tx.db.query(_ASKERS, actor.uid))
    if len(requests) == _MOST_REQUESTS:
        return True
    tickets = [each for ticket, askers in requests for each in (ticket, *askers.split())]
    addresses = filter(None, (actor.parent, *map(mail.address_of, tickets)))
    return any((waiter := tx.actor(each.uid)) and waiter.blocked_on for each in addresses)


def _is_open(tx: Transaction, waiter: Actor, target: Actor, wait: w.Dependency) -> bool:
    """False if the wait has its answer, or is about to."""
    if not wait.channel:
        return target.status in LIVE and target.parent_uid == waiter.uid
    if (request := mail.load_request(tx, target, wait.ticket)) is None:
        return False
    # A withdrawal that came after the ask was read has left its position negative.
    return request[1] >= 0 or mail.stored(tx, target, wait.channel, -request[1]) is None
