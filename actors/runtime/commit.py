"""One commit: what goes into it, where it stands, and what each of its writes gave."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Final, NoReturn, TypeAlias

from perdure.journal.errors import RuntimeClosed, StoreError
from perdure.journal.generics import R
from perdure.journal.notices import Receipt
from perdure.journal.writes import Cancel, ClientWrite, Send, Spawn, Write
from perdure.runtime.backend import Flag
from perdure.runtime.plan import Plan

Creator: TypeAlias = Callable[[], Spawn]  # Makes the actor, should a send find none.

_ENVELOPE_BYTES: Final = 65_536
_ENVELOPE_MESSAGES: Final = 1000


class State(Enum):
    BUILDING = auto()
    IN_FLIGHT = auto()
    COMMITTED = auto()
    REJECTED = auto()  # Nothing of it was stored.
    UNKNOWN = auto()  # It may have been stored.


COMMITTED: Final = State.COMMITTED


class PendingSend:
    """Messages for one queue, from one caller or from several in a row, that become one `Send`."""

    __slots__ = ("id", "channel", "key", "ticket", "creator", "payloads", "size", "callers", "send")

    send: Send  # Once the commit is in flight.

    def __init__(
        self, id: str, channel: str, key: str | None, ticket: str, creator: Creator | None
    ) -> None:
        self.id, self.channel, self.key, self.ticket = id, channel, key, ticket
        self.creator = creator
        self.payloads: list[bytes] = []
        self.size = self.callers = 0

    def freeze(self) -> Send:
        create = None if self.creator is None else self.creator()
        self.send = Send(self.id, self.channel, self._envelopes(), self.key, self.ticket, create)
        return self.send

    def _envelopes(self) -> list[tuple[int, bytes]]:
        payloads = self.payloads
        if 0 < len(payloads) <= _ENVELOPE_MESSAGES and self.size <= _ENVELOPE_BYTES:
            return [(len(payloads), b"\n".join(payloads))]
        envelopes, first, size = [], 0, 0
        for end, payload in enumerate(payloads, 1):
            size += len(payload)
            if size > _ENVELOPE_BYTES or end - first == _ENVELOPE_MESSAGES or end == len(payloads):
                envelopes.append((end - first, b"\n".join(payloads[first:end])))
                first, size = end, 0
        return envelopes


class Commit:
    __slots__ = (
        "state", "done", "requests", "groups", "writes", "_shareable", "_results", "_error",
    )  # fmt: skip

    _error: StoreError | RuntimeClosed

    def __init__(self, done: Flag) -> None:
        self.state = State.BUILDING
        self.done = done
        # The clients' writes. Those in one request are stored together or not at all.
        self.requests: list[Sequence[ClientWrite[Any]] | PendingSend] = []
        self.groups: list[Sequence[Write[Any]]] = []  # All writes, grouped likewise.
        self.writes: list[Write[Any]] = []
        self._shareable: dict[str, PendingSend] = {}  # By actor, where the latest write is a send.
        self._results: dict[int, Any] = {}  # By the identity of the write.

    # Building

    def add(self, writes: Sequence[ClientWrite[Any]]) -> None:
        for write in writes:
            self._shareable.pop(getattr(write, "id", ""), None)
        self.requests.append(writes)

    def add_send(
        self,
        id: str,
        channel: str,
        payloads: list[bytes],
        key: str | None,
        ticket: str,
        creator: Creator | None,
        share: bool,
    ) -> PendingSend:
        pending = self._shareable.get(id) if share else None
        # An entity's id holds its name, so two creators for one id are alike.
        if not pending or pending.channel != channel or bool(pending.creator) != bool(creator):
            pending = self._shareable[id] = PendingSend(id, channel, key, ticket, creator)
            self.requests.append(pending)
            if not share:
                del self._shareable[id]
        pending.payloads += payloads
        pending.size += sum(map(len, payloads))
        pending.callers += 1
        return pending

    def freeze(self, plan: Plan) -> None:
        """Put the writes in their order. Nothing can be added afterwards."""
        self.state = State.IN_FLIGHT
        clients = [
            (each.freeze(),) if isinstance(each, PendingSend) else each for each in self.requests
        ]
        worker = [(write,) for write in plan.writes]
        # Put a cancel before the turns, or a turn could start activities after `cancel()` returns.
        clients_first = plan.turns and any(type(group[0]) is Cancel for group in clients)
        self.groups = [*clients, *worker] if clients_first else [*worker, *clients]
        if plan.poll is not None:
            self.groups.append((plan.poll,))
        self.writes = [write for group in self.groups for write in group]

    # Ending

    def succeed(self, receipt: Receipt) -> None:
        self.state = COMMITTED
        self._results = dict(zip(map(id, self.writes), receipt.outcomes, strict=True))
        self.done.set()

    def fail(self, error: StoreError | RuntimeClosed) -> None:
        if self.state in (State.BUILDING, State.IN_FLIGHT):
            sent = self.state is State.IN_FLIGHT
            uncertain = error.uncertain if isinstance(error, StoreError) else sent
            self.state, self._error = State.UNKNOWN if uncertain else State.REJECTED, error
            self.done.set()

    def result(self, write: Write[R]) -> R:
        """What the write gave. Raises if the commit failed, or this write alone was rejected."""
        result: R = self._results[id(write)] if self.state is COMMITTED else self.raise_error()
        if isinstance(result, StoreError):
            raise type(result)(str(result)) from result.__cause__
        return result

    def raise_error(self) -> NoReturn:
        """Each caller gets an exception of its own, so that their tracebacks stay apart."""
        error = self._error
        if isinstance(error, RuntimeClosed):
            raise RuntimeClosed(str(error)) from error.__cause__
        raise StoreError(str(error), uncertain=self.state is State.UNKNOWN) from error.__cause__
