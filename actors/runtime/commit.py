"""One commit: what goes into it, where it stands, and what each of its writes gave."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Final, NoReturn, TypeAlias

from perdure.journal.errors import RuntimeClosed, StoreError
from perdure.journal.generics import R
from perdure.journal.notices import Receipt
from perdure.journal.writes import Cancel, ClientWrite, Send, Spawn, Write
from perdure.mailbox.envelope import in_rows
from perdure.runtime.backend import Flag
from perdure.runtime.plan import Plan

Creator: TypeAlias = Callable[[], Spawn] | None  # Makes the actor, should a send find none.

COMMIT_BYTES: Final = 8 << 20  # Later requests wait for the next commit. One is never split.
_PER_WRITE: Final = 2048  # What a write counts for, besides its payload.


class State(Enum):
    BUILDING = auto()
    IN_FLIGHT = auto()
    COMMITTED = auto()
    REJECTED = auto()  # Nothing of it was stored.
    UNKNOWN = auto()  # It may have been stored.


BUILDING, IN_FLIGHT, COMMITTED, REJECTED, UNKNOWN = State


class PendingSend:
    """Messages for one queue, from one caller or from several in a row, that become one `Send`."""

    __slots__ = ("id", "channel", "key", "ticket", "creator", "payloads", "callers", "send")

    send: Send  # Once the commit is in flight.

    def __init__(
        self, id: str, channel: str, key: str | None, ticket: str, creator: Creator
    ) -> None:
        self.id, self.channel, self.key, self.ticket = id, channel, key, ticket
        self.creator = creator
        self.payloads: list[bytes] = []
        self.callers = 0

    def freeze(self) -> Send:
        create = None if self.creator is None else self.creator()
        self.send = Send(
            self.id, self.channel, in_rows(self.payloads), self.key, self.ticket, create
        )
        return self.send


class Commit:
    __slots__ = ("state", "done", "requests", "writes", "results", "size", "_shareable", "_error")

    _error: StoreError | RuntimeClosed

    def __init__(self, done: Flag) -> None:
        self.state = BUILDING
        self.done = done
        # The clients' writes. Those in one request are stored together or not at all.
        self.requests: list[Sequence[ClientWrite[Any]] | PendingSend] = []
        self.size = 0  # Of the requests, in bytes.
        self.writes: list[Write[Any]] = []
        self._shareable: dict[str, PendingSend] = {}  # By actor, where the latest write is a send.
        self.results: dict[int, Any] = {}  # By the identity of the write.

    # Building

    def add(self, writes: Sequence[ClientWrite[Any]]) -> None:
        for write in writes:
            if self._shareable:
                self._shareable.pop(getattr(write, "id", ""), None)
            self.size += _PER_WRITE + _size_of(write)
        self.requests.append(writes)

    def add_send(
        self,
        id: str,
        channel: str,
        payloads: list[bytes],
        key: str | None,
        ticket: str,
        creator: Creator,
        share: bool,
    ) -> PendingSend:
        pending = self._shareable.get(id) if share else None
        # An entity's id holds its name, so two creators for one id are alike.
        if not pending or pending.channel != channel or (not pending.creator) != (not creator):
            pending = self._shareable[id] = PendingSend(id, channel, key, ticket, creator)
            self.requests.append(pending)
            self.size += _PER_WRITE
            if not share:
                del self._shareable[id]
        pending.payloads += payloads
        pending.callers += 1
        self.size += len(payloads[0]) if len(payloads) == 1 else sum(map(len, payloads))
        return pending

    def freeze(self, plan: Plan) -> None:
        """Put the writes in their order. Nothing can be added afterwards."""
        self.state = IN_FLIGHT
        clients: list[Write[Any]] = []
        for each in self.requests:
            clients += (each.freeze(),) if isinstance(each, PendingSend) else each
        # Put a cancel before the turns, or a turn could start activities after `cancel()` returns.
        clients_first = clients and plan.turns and Cancel in map(type, clients)
        self.writes = [*clients, *plan.writes] if clients_first else [*plan.writes, *clients]
        if plan.poll is not None:
            self.writes.append(plan.poll)

    def groups(self) -> list[Sequence[Write[Any]]]:
        """The writes, in groups that are each stored together or not at all."""
        requests = (each for each in self.requests if not isinstance(each, PendingSend))
        whole = {id(write): each for each in requests for write in each}
        return [group for w in self.writes if (group := whole.get(id(w), (w,)))[0] is w]

    # Ending

    def succeed(self, receipt: Receipt) -> None:
        self.state = COMMITTED
        self.results = dict(zip(map(id, self.writes), receipt.outcomes, strict=True))
        self.done.set()

    def fail(self, error: StoreError | RuntimeClosed) -> None:
        if self.state in (BUILDING, IN_FLIGHT):
            sent = self.state is IN_FLIGHT
            uncertain = error.uncertain if isinstance(error, StoreError) else sent
            self.state, self._error = UNKNOWN if uncertain else REJECTED, error
            self.done.set()

    def result(self, write: Write[R]) -> R:
        """What the write gave. Raises if the commit failed, or this write alone was rejected."""
        result: R = self.results[id(write)] if self.state is COMMITTED else self.raise_error()
        if isinstance(result, StoreError):
            raise type(result)(str(result)) from result.__cause__
        return result

    def raise_error(self) -> NoReturn:
        """Each caller gets an exception of its own, so that their tracebacks stay apart."""
        error = self._error
        if isinstance(error, RuntimeClosed):
            raise RuntimeClosed(str(error)) from error.__cause__
        raise StoreError(str(error), uncertain=self.state is UNKNOWN) from error.__cause__


def _size_of(write: Write[Any] | None) -> int:
    if type(write) is Spawn:
        return len(write.chunk) + (_size_of(write.send) if write.send else 0)
    return sum(len(body) for _, body in write.parts) if type(write) is Send else 0
