"""The hooks that a plugin can implement.

All but `perdure_background` are plain functions, and may run in any thread.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import pluggy

from perdure.journal.events import Event
from perdure.journal.rows import ActorRow, Status
from perdure.journal.store import Store, StoreOptions
from perdure.mailbox.envelope import Envelope
from perdure.plugins.retry import Retry

hookspec = pluggy.HookspecMarker("perdure")
hookimpl = pluggy.HookimplMarker("perdure")


@dataclass(slots=True, weakref_slot=True, eq=False)
class Attempt:
    """One try at an activity. A plugin may keep notes on it in a `WeakKeyDictionary`."""

    name: str
    actor_id: str
    attempt: int  # From 1. A crash repeats the number.
    idempotency_key: str  # The same for every attempt.
    retry: Retry | None
    trace: str  # From `perdure_trace`, for the spawn or send that led here.


@dataclass(slots=True)
class CommittedTurn:
    actor_id: str
    name: str
    incarnation: int
    status: Status
    events: list[Event]  # New ones only: replay commits nothing.
    unread: int
    trace: str
    step_seconds: float
    commit_seconds: float  # Of the whole group commit.


@hookspec(firstresult=True)
def perdure_open_store(url: str, options: StoreOptions) -> Store | None:
    """Open the store that `url` names, or return None if it is not yours."""


@hookspec
def perdure_encode_payload(data: bytes) -> bytes | None:
    """Turn bytes into what is kept at rest. Each plugin gets the previous one's output."""


@hookspec
def perdure_decode_payload(data: bytes) -> bytes | None:
    """Undo `perdure_encode_payload`. Plugins are asked in the opposite order."""


@hookspec
def perdure_admit(actor: ActorRow, envelope: Envelope) -> bool | None:
    """Raise `SendRefused`, or return False, to refuse a message or signal, in its transaction."""


@hookspec(firstresult=True)
def perdure_retry_delay(
    activity: Attempt, attempt: int, error: Exception
) -> float | Literal[False] | None:
    """Seconds until the next attempt, False to give up, or None to leave it to others."""


@hookspec(firstresult=True)
def perdure_should_continue(actor: str, events: int, size: int) -> bool | None:
    """Whether an actor of this name, with so many events and bytes to replay, should roll over."""


@hookspec(firstresult=True)
def perdure_retention(actor: ActorRow) -> float | None:
    """Seconds to keep the actor's finished history; `math.inf` for ever."""


@hookspec
def perdure_around_activity(activity: Attempt) -> AbstractContextManager[Any] | None:
    """A context manager to enter around the attempt, in its task or thread.

    With `process=True` that is a thread of the worker, which waits for the process.
    """


@hookspec(firstresult=True)
def perdure_trace(action: str, actor_id: str) -> str | None:
    """Printable ASCII to travel with a client's spawn, send, signal or ask.

    It is called in the caller's task, and comes back as the `trace` of what follows.
    """


@hookspec
def perdure_committed(turns: Sequence[CommittedTurn]) -> None:
    """Observe the turns of one group commit."""


@hookspec
async def perdure_background(client: Any) -> None:
    """Run beside a worker, on its event loop, until it closes. `client` is its `Runtime`."""
