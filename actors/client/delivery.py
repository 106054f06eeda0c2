"""Delivering an outbox's calls exactly once."""

from collections.abc import Sequence
from hashlib import blake2b

from perdure.client import sending
from perdure.client.client import Client, host_of
from perdure.client.outbox import Call
from perdure.engine.effects import NO_ARGUMENTS
from perdure.journal import codec, writes
from perdure.journal.batches import Batch
from perdure.journal.errors import PerdureError, WorkError, WriteRejected
from perdure.journal.failures import storable
from perdure.journal.limits import require_whole
from perdure.journal.outcomes import error_of
from perdure.runtime.host import Host


class StaleBatch(PerdureError):
    """The store has had a later batch from this source, or other calls under this number."""


async def deliver(
    client: Client, source: str, number: int, calls: Sequence[Call]
) -> dict[int, WorkError]:
    """Make the calls in order, in one commit. Returns the refused ones' errors, by index.

    Each batch of a `source` needs a higher `number` than the one before. Repeating the latest
    changes nothing and gives the same answer, and an earlier one raises `StaleBatch`.
    """
    host = host_of(client)
    host.limits.check_name(source, "a source")
    require_whole(number, "a batch's number", most=2**62)
    digest = blake2b(" ".join(call.nonce for call in calls).encode(), digest_size=16).hexdigest()
    batch = Batch(source, number, digest, [_write_of(host, call) for call in calls])
    try:
        latest = await host.committer.write(batch)
    except WriteRejected:
        latest = await host.committer.write(await _without_rejected(host, batch))
    if (latest.number, latest.digest) != (number, digest):
        raise StaleBatch(f"the store has another batch from {source!r}, number {latest.number}")
    return {
        index: error
        for index, answer in latest.answers
        if not (answer is writes.EXISTS and calls[index].exist_ok)
        and (error := error_of(calls[index].id, answer)) is not None
    }


def _write_of(host: Host, call: Call) -> writes.Send | writes.Spawn:
    create = None
    if call.action == "tell":
        create = sending.spawn_write(host, call.id, call.name, NO_ARGUMENTS, {})
    send = writes.Send(call.id, call.channel, [(1, call.message)], call.key, "", create)
    if call.action != "spawn":
        return send
    options = call.options.copy()
    if call.delay is not None:
        options["start"] = host.env.now() + call.delay
    first = send if call.channel else None
    return sending.spawn_write(
        host, call.id, call.name, call.arguments, options, call.trace, first, call.exist_ok
    )


async def _without_rejected(host: Host, batch: Batch) -> Batch:
    """Refuse each write that a payload plugin rejects. A batch numbered 0 is never applied."""
    trials = [Batch(batch.source, 0, "", [write]) for write in batch.writes]
    commits = [host.committer.submit(trial) for trial in trials]
    kept = list(batch.writes)
    for index, (trial, commit) in enumerate(zip(trials, commits, strict=True)):
        await commit.done.wait()
        try:
            commit.result(trial)
        except WriteRejected as error:
            kept[index] = writes.Refusal(codec.encode(storable(str(error), 300)))
    return Batch(batch.source, batch.number, batch.digest, kept)
