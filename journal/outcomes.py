"""What a store's outcomes mean to the caller, who may be a client or an actor."""

from hashlib import blake2b

from perdure.journal import codec, writes
from perdure.journal.errors import (
    ActorCancelled,
    ActorEnded,
    ActorExists,
    ActorFailed,
    ActorNotFound,
    ActorRunning,
    AskFailed,
    MailboxFull,
    NoReply,
    SendRefused,
    WorkError,
)
from perdure.journal.failures import read_error


def write_error(id: str, outcome: writes.Answer, body: bytes = b"") -> WorkError | None:
    """The error for a write to this actor, unless it was accepted."""
    if isinstance(outcome, writes.Refusal):
        return write_error(id, writes.REFUSED, outcome.reason)
    match outcome:
        case writes.OK | writes.DUPLICATE:
            return None
        case writes.NOT_FOUND:
            return ActorNotFound(f"there is no actor {id!r}")
        case writes.ENDED:
            return ActorEnded(f"actor {id!r} has ended")
        case writes.EXISTS:
            return ActorExists(f"the id {id!r} is taken, by a running actor or a finished one")
        case writes.TAKEN:
            return ActorExists(f"the id {id!r} is taken by an actor of another function")
        case writes.RUNNING:
            return ActorRunning(f"actor {id!r}, or a child that it called, has not ended")
        case writes.FULL:
            return MailboxFull(f"actor {id!r} has as many unread messages as its limit allows")
    return SendRefused(f"a policy refused the message for actor {id!r}: {_reason(outcome, body)}")


def _reason(outcome: str, body: bytes) -> str:
    """Format 1 has it in the outcome, after the colon."""
    return str(codec.plain(body)) if body else outcome.partition(":")[2]


def ending_error(id: str, outcome: str, body: bytes) -> WorkError | None:
    """The error for whoever awaits this actor's result, unless it completed."""
    if outcome == writes.ERROR:
        return ActorFailed(f"actor {id!r} failed", *read_error(body))
    if outcome == writes.CANCELLED:
        reason = codec.plain(body) if body else ""
        return ActorCancelled(f"actor {id!r} was cancelled" + (f": {reason}" if reason else ""))
    return write_error(id, outcome, body)


def reply_error(id: str, outcome: str, body: bytes) -> WorkError | None:
    """The error for whoever asked this actor, unless it replied."""
    if outcome == writes.ERROR:
        return AskFailed(f"the request to actor {id!r} failed", *read_error(body))
    if outcome.startswith(writes.NO_REPLY):
        return NoReply(f"actor {id!r} will not reply: {_reason(outcome, body)}")
    return write_error(id, outcome, body)


def key_ticket(key: str) -> str:
    """The ticket of a keyed request, which clients and actors share. `key` is a scoped key."""
    return f"k{key}"


def scoped_key(action: str, channel: str, key: str) -> str:
    """The key as a store sees it: a repeat counts only if sent the same way to the same name."""
    return blake2b(f"{action}\0{channel}\0{key}".encode(), digest_size=16).hexdigest()
