"""What an outcome means to the caller, who may be a client or an actor."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Final, assert_never

from perdure.journal import codec, errors
from perdure.journal.failures import read_error
from perdure.journal.writes import CANCELLED, ERROR, OK, REFUSED, Answer, Outcome, Refusal

ENDINGS: Final = {"completed": OK, "failed": ERROR, "cancelled": CANCELLED}  # By final status.
_BY_TEXT: Final[Mapping[str, Outcome]] = {outcome.value: outcome for outcome in Outcome}


def read_outcome(text: str, body: bytes) -> tuple[Outcome, bytes]:
    """A stored outcome and its body. A reason that follows a colon in the text becomes the body."""
    if (outcome := _BY_TEXT.get(text)) is not None:
        return outcome, body
    kind, colon, reason = text.partition(":")
    return Outcome(kind + colon), codec.encode(reason)


def error_of(id: str, outcome: Answer, body: bytes = b"") -> errors.WorkError | None:
    """The error for whoever wrote to this actor or awaits its result, unless all went well."""
    if isinstance(outcome, Refusal):
        return error_of(id, REFUSED, outcome.reason)
    match outcome:
        case Outcome.OK | Outcome.DUPLICATE | Outcome.FENCED:
            return None
        case Outcome.ERROR:
            return errors.ActorFailed(f"actor {id!r} failed", *read_error(body))
        case Outcome.CANCELLED:
            return errors.ActorCancelled(f"actor {id!r} was cancelled{_because(body)}")
        case Outcome.NOT_FOUND:
            return not_found(id)
        case Outcome.ENDED:
            return errors.ActorEnded(f"actor {id!r} has ended")
        case Outcome.EXISTS:
            holder = "by a running actor or a finished one"
            return errors.ActorExists(f"the id {id!r} is taken, {holder}")
        case Outcome.TAKEN:
            return errors.ActorExists(f"the id {id!r} is taken by an actor of another function")
        case Outcome.RUNNING:
            return errors.ActorRunning(f"actor {id!r}, or a child that it called, has not ended")
        case Outcome.FULL:
            problem = f"actor {id!r} has as many unread messages as its limit allows"
            return errors.MailboxFull(problem)
        case Outcome.REFUSED:
            problem = f"a policy refused the message for actor {id!r}{_because(body)}"
            return errors.SendRefused(problem)
        case Outcome.NO_REPLY:
            return errors.NoReply(f"actor {id!r} will not reply{_because(body)}")
    assert_never(outcome)


def reply_error(id: str, outcome: Outcome, body: bytes) -> errors.WorkError | None:
    """As `error_of`, for whoever asked this actor."""
    if outcome is ERROR:
        return errors.AskFailed(f"the request to actor {id!r} failed", *read_error(body))
    return error_of(id, outcome, body)


def accepted(id: str, outcome: Answer) -> bool:
    """Whether a write was new rather than a repeat. Any other outcome raises its error."""
    if outcome is not OK and (error := error_of(id, outcome)) is not None:
        raise error
    return outcome is OK


def not_found(id: str) -> errors.ActorNotFound:
    return errors.ActorNotFound(f"there is no actor {id!r}")


def _because(body: bytes) -> str:
    return f": {reason}" if body and (reason := codec.plain(body)) else ""


def key_ticket(key: str) -> str:
    """The ticket of a keyed request, which clients and actors share. `key` is a scoped key."""
    return f"k{key}"


def scoped_key(action: str, channel: str, key: str) -> str:
    """The key as a store sees it: a repeat counts only if sent the same way to the same name."""
    return blake2b(f"{action}\0{channel}\0{key}".encode(), digest_size=16).hexdigest()
