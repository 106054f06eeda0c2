"""The store contract: one atomic `commit`, and reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from perdure.journal.generics import T
from perdure.journal.hints import Changes
from perdure.journal.notices import Answered, Receipt
from perdure.journal.progress import Growth, StepRow, StreamPage, StreamRow
from perdure.journal.rows import (
    ActorRow,
    Address,
    Chunk,
    DeadRow,
    Filter,
    Holdup,
    Job,
    KvEntry,
    Stats,
    WorkerRow,
)
from perdure.journal.survey import Question
from perdure.journal.writes import Answer, Write
from perdure.mailbox.envelope import Envelope

Admit: TypeAlias = Callable[[ActorRow, Envelope], Answer | None]
Table: TypeAlias = tuple[str, list[tuple[Any, ...]]]


@dataclass(frozen=True)
class StoreOptions:
    durability: Literal["full", "process"] = "full"
    create: bool = True  # If false, a store that does not exist is an error.
    read_only: bool = False
    # Asked, inside the transaction, about each envelope for a queue or signal. `actor.unread`
    # includes the send's earlier envelopes. It returns the outcome that refuses the send, or None.
    admit: Admit | None = None
    clock: Callable[[], int] | None = None  # Replaces the store's own clock, for virtual time.


class Store(Protocol):
    """Synchronous and safe to call from several threads. Every failure is a `StoreError`."""

    def commit(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        """Apply `writes` in one durable transaction, on behalf of `worker` or of a client."""

    def changed(self) -> Changes:
        """A cheap hint of what others' commits have changed since the last call. It never blocks.

        If it gives False, a worker searches for work twice a second regardless. An empty set says
        that the store itself notices lost hints, and the worker then searches far less often.
        """

    def now(self) -> int:
        """The store's clock."""

    def actors(self, filter: Filter) -> list[ActorRow]: ...

    def search(self, filter: Filter, scan: int) -> tuple[list[ActorRow], Filter | None]:
        """`actors`, looking at about `scan` at most. Also the filter for the rest, if any."""

    def count(self, filter: Filter, scan: int) -> tuple[int, Filter | None]:
        """The same, but it only counts them, and ignores `filter.limit`."""

    def journal(self, uid: int, incarnation: int, first: int = 0, last: int = 2**62) -> list[Chunk]:
        """The incarnation's chunks from turn `first` to `last`; none if it was pruned."""

    def short_journals(self, spans: Sequence[tuple[int, int, int, int]]) -> list[list[Chunk]]:
        """`journal` for each of these, of different actors, or nothing where that is large."""

    def kv(
        self, uid: int, *, start: str = "", limit: int | None = None, base: bool = False
    ) -> list[KvEntry]:
        """The current entries, or those of the base, in key order from `start`."""

    def unread(self, uid: int) -> dict[str, int]:
        """The number of unread messages in each queue and signal channel that has any."""

    def mail(self, uid: int, channel: str, limit: int) -> list[Envelope]:
        """The channel's first envelopes."""

    def dead_letters(self, uid: int, after: int, limit: int) -> list[DeadRow]:
        """Envelopes whose `last` is past `after`, in that order."""

    def jobs(self, uid: int, limit: int) -> list[Job]: ...

    def holdups(self, waiting: Sequence[tuple[str, str, bool]]) -> list[Holdup]:
        """The limits that are reached, for work of each name and group. True marks an actor."""

    def stream(self, id: str, name: str, after: int) -> StreamPage | None:
        """The stream's first rows past `after`, up to about 1 MiB. None if there is no actor."""

    def streams(self, uid: int, after: str, limit: int) -> list[StreamRow]:
        """The actor's streams, in order of name."""

    def growth(self, uid: int, after: int) -> list[Growth]:
        """What each of the actor's streams holds past the offset `after`, in order of name."""

    def steps(self, address: Address, key: str) -> list[StepRow]:
        """The step with this key, if there is one, and then some that were saved after it."""

    def step_keys(self, address: Address, limit: int) -> list[tuple[str, int]]:
        """The key and time of each of a job's newest steps, the oldest first."""

    def replies(self, requests: Sequence[tuple[str, str]]) -> list[Answered]:
        """The replies that have come to these (actor id, ticket) pairs."""

    def workers(self) -> list[WorkerRow]:
        """The workers that are alive."""

    def stats(self) -> Stats: ...

    def survey(self, question: Question[T]) -> T:
        """One of the reads in `survey.py`. Only the inspector needs them."""

    def check(self) -> list[str]:
        """A sentence for each broken invariant."""

    def dump(self) -> Iterator[Table]:
        """One snapshot of everything, in batches of rows that any store can `load`.

        Equal stores give equal rows in equal order. It refuses while a worker is alive.
        """

    def load(self, tables: Iterable[Table]) -> None:
        """Fill an empty store from a `dump`, all or nothing."""

    def close(self) -> None: ...


class Unfinished(Exception):
    """`commit_now` has begun the commit, and the rest would hold up the event loop."""

    def __init__(self, finish: Callable[[], Receipt]) -> None:
        self.finish = finish  # Acts as `commit`. Any other commit waits until it has been called.


class LocalStore(ABC):
    """A store that can be near enough may also derive from this, to be spared a thread hop."""

    @abstractmethod
    def commit_now(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt | None:
        """`commit`, on the event loop. Rather than wait, do nothing or raise `Unfinished`."""
