"""The one way by which a client sends, asks and spawns."""

from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from perdure.definitions import spawning
from perdure.engine.effects import opening_chunk
from perdure.journal import codec, events, outcomes, writes
from perdure.journal.details import SpawnOptions
from perdure.journal.errors import UsageError
from perdure.journal.events import Event, pack
from perdure.journal.failures import read_culprit, read_error, rebuild, storable
from perdure.journal.notices import Answered
from perdure.journal.rows import ActorRow
from perdure.mailbox.envelope import QUEUE
from perdure.runtime.commit import Creator
from perdure.runtime.host import Host


def send(
    host: Host,
    id: str,
    channel: str,
    payloads: list[bytes],
    key: str | None,
    creator: Creator = None,
) -> Awaitable[bool]:
    """Gives False if the actor had already accepted this `key`."""
    key = None if key is None else scoped(host, events.SEND, channel, key)
    return host.committer.send(id, channel, payloads, key, "", creator)


async def ask(
    host: Host,
    id: str,
    queue: str,
    value: Any,
    key: str | None,
    declared: tuple[type[Exception], ...],
    creator: Creator = None,
    encode: codec.Encoder = codec.encode,
) -> bytes:
    """Returns the reply, or raises what the actor answered with."""
    payloads, channel = [encode_message(host, id, "ask", queue, value, encode)], QUEUE + queue
    key = None if key is None else scoped(host, events.ASK, channel, key)
    ticket = outcomes.key_ticket(key) if key else f"c{host.env.token()}"
    committer, waiters = host.committer, host.waiters
    committer.require_usable()
    with waiters.watch(id, ticket) as waiter:
        try:
            if not await committer.send(id, channel, payloads, key, ticket, creator):
                waiters.check(id, ticket)
            answer: Answered | None = await waiters.wait(waiter)
            if answer is None:  # An entity can be found missing just before the send creates it.
                answer = await waiters.look_for(id, ticket)
        finally:
            if key is None and committer.closed is None:
                committer.submit(writes.Forget(id, ticket))
    if answer is None:
        raise outcomes.not_found(id)
    outcome, body = outcomes.read_outcome(answer.outcome, answer.body)
    if outcome is not writes.OK:
        error = rebuild(body, declared) if outcome is writes.ERROR else None
        raise error or outcomes.reply_error(id, outcome, body) or AssertionError(outcome)
    return body


def scoped(host: Host, action: str, channel: str, key: str) -> str:
    host.limits.check_name(key, "a key")
    return outcomes.scoped_key(action, channel, key)


def encode_message(
    host: Host, id: str, action: str, name: str, value: Any, encode: codec.Encoder = codec.encode
) -> bytes:
    if name is not host.good_name:
        host.limits.check_name(name, "a queue or signal name")
        host.good_name = name
    if len(payload := encode(value)) > host.limits.safe_size:
        host.limits.check_payload(payload, "a message")
    if host.plugins.traces and (trace := host.plugins.trace(action, id)):
        return codec.with_trace(payload, trace)
    return payload


def encode_reason(host: Host, reason: str) -> bytes:
    payload = codec.encode(reason, str)
    host.limits.check_payload(payload, "the reason")
    return payload


def termination(host: Host, id: str, reason: str) -> writes.Terminate:
    payload = encode_reason(host, reason)
    event = Event(events.TERMINATED, at=host.env.now(), payload=payload)
    return writes.Terminate(id, pack([event]), payload)


def skip_write(host: Host, row: ActorRow) -> writes.Skip | None:
    """None if the actor is not stalled. It reads the store, so it runs inside `host.read`."""
    if row.status != "stalled":
        return None
    if (culprit := read_culprit(row.result)) is None:
        raise UsageError(
            f"actor {row.id!r} did not stall on one message or signal, so there is none to skip"
        )
    channel, position = culprit
    for first in host.store.mail(row.uid, channel, 1):
        if first.last - first.count + 1 == position:
            codec.require_unsealed(first.body)
            letter = replace(first, last=position, count=1, body=first.payloads()[0])
            reason = "it was skipped, after {}: {}".format(*read_error(row.result))
            chunk = pack([Event(events.SKIPPED, 0, channel, host.env.now(), first.time, position)])
            return writes.Skip(row.id, letter, first.count - 1, storable(reason).encode(), chunk)
    raise UsageError(f"the message that stalled actor {row.id!r} has gone. Use resume()")


def spawn_write(
    host: Host,
    id: str,
    name: str,
    arguments: bytes,
    options: SpawnOptions,
    trace: str = "",
    send: writes.Send | None = None,
    exist_ok: bool = False,
) -> writes.Spawn:
    chunk = opening_chunk(name, host.env.now(), host.env.seed_for(id), trace, options, arguments)
    return spawning.spawn_write(id, name, chunk, options, send, exist_ok)
