"""What `Store.survey` can be asked: reads for people, each of which is bounded however large the
store is. No worker depends on them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Generic, Literal, NamedTuple

from perdure.journal.generics import T, V
from perdure.journal.rows import Job, Status

MOST: Final = 5000  # Counting stops so many rows past the start of a page.


class Window(NamedTuple):
    skip: int = 0
    limit: int = 0


class Page(NamedTuple, Generic[T]):
    rows: list[T]
    total: int
    is_cut: bool = False  # There is more than `total`, or may be.
    window: Window = Window()

    def map(self, change: Callable[[T], V]) -> "Page[V]":
        return Page([*map(change, self.rows)], self.total, self.is_cut, self.window)

    def within(self, window: Window) -> "Page[T]":
        """Of a page that has all its rows."""
        return self._replace(rows=self.rows[window.skip :][: window.limit], window=window)


class Question(Generic[T]):
    """`T` is its answer."""


# The whole store


class Queue(NamedTuple):
    """The actors, or the jobs, that wait on one route."""

    is_job: bool
    route: str
    # "unclaimed": no live worker has them. "declined": every worker has refused their arguments.
    # "new": they are due and have never run, so a limit may be holding them.
    state: Literal["unclaimed", "declined", "new"] = "unclaimed"
    group: str | None = None  # Only with "new".


@dataclass(frozen=True)
class Queues(Question[list[Queue]]):
    """Those that have unclaimed or declined work."""

    workers: frozenset[str]  # The live ones.


@dataclass(frozen=True)
class Groups(Question[list[str]]):
    """Some groups that have new work in the queue. There are none unless `name` has limits."""

    queue: Queue
    name: str
    limit: int


@dataclass(frozen=True)
class QueuedActors(Question[Page[str]]):
    """Their ids."""

    queue: Queue
    workers: frozenset[str]
    window: Window


@dataclass(frozen=True)
class QueuedJobs(Question[Page[Job]]):
    queue: Queue
    workers: frozenset[str]
    window: Window


@dataclass(frozen=True)
class Jobs(Question[Page[Job]]):
    """Those of one actor or of all. Any that are past their first attempt come first."""

    window: Window
    uid: int | None = None
    retrying: str | None = None  # Only those of this route that are past their first attempt.


@dataclass(frozen=True)
class RetryingRoutes(Question[list[str]]):
    """The routes with a job that is past its first attempt."""


class Holder(NamedTuple):
    id: str
    name: str
    status: Status
    messages: int


@dataclass(frozen=True)
class Holders(Question[Page[Holder]]):
    """The actors with unread messages, or with dead letters, the fullest first."""

    dead: bool


class Trouble(NamedTuple):
    id: str
    name: str
    updated: int
    error: bytes


@dataclass(frozen=True)
class Troubles(Question[Page[Trouble]]):
    """The actors that most recently stalled, or failed, the latest first."""

    status: Status


@dataclass(frozen=True)
class Names(Question[list[str]]):
    """The names of the oldest and the newest actors."""


# One actor


class Outline(NamedTuple):
    """An incarnation's chunks, less their large values."""

    bodies: list[bytes]
    sizes: dict[int, list[int]]  # Of the large values, by the index of the body that lacks them.
    turns: list[int]  # Of the first two chunks, and of the last.


@dataclass(frozen=True)
class Chunks(Question[Outline]):
    uid: int
    incarnation: int


class Line(NamedTuple):
    """A run of messages or stream items, of which the page has the positions `first` to `last`."""

    channel: str
    first: int
    last: int
    end: int  # The position of the last line of `body`.
    time: int
    body: bytes  # Empty if the page has had its share of large values.
    reason: bytes  # Of dead letters.


@dataclass(frozen=True)
class Lines(Question[Page[Line]]):
    """The window and the total count messages or items, not runs."""

    uid: int
    source: Literal["unread", "dead", "stream"]
    window: Window
    stream: str = ""
    position: int | None = None  # In place of the window, only the one that is there.


@dataclass(frozen=True)
class Keys(Question[Page[str]]):
    """Of the current KV, in order."""

    uid: int
    prefix: str
    window: Window


class SavedStep(NamedTuple):
    incarnation: int
    op: int
    key: str
    time: int


@dataclass(frozen=True)
class Steps(Question[Page[SavedStep]]):
    """Of all the actor's activities, the newest first."""

    uid: int
    window: Window
