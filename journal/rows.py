"""What a store keeps and hands back.

Times are microseconds since the epoch on the store's clock. A store never looks inside `bytes`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from perdure.mailbox.envelope import Envelope

Status: TypeAlias = Literal["running", "stalled", "completed", "failed", "cancelled"]
LIVE: Final = ("running", "stalled")

# When a worker dies, the work that it held gains a crash. These are thresholds of that count.
SUSPECT_AT: Final = 2  # Suspects start one at a time.
ALONE_AT: Final = 7  # No other job starts on its worker until it has outlasted its previous run.
POISON_AT: Final = 10  # The work fails without being run again.

# Work that a worker cannot run is offered to the others, and lists those that have declined it.
FALLBACK: Final = "~"  # Before the id of one that will run it after all, if no other can.
BY_ALL: Final = "all"  # In place of the list. The job waits for another worker to join.


class Address(NamedTuple):
    """One operation of one incarnation. A uid is never used twice, so nor is an address."""

    uid: int
    incarnation: int
    op: int

    @property
    def ticket(self) -> str:
        """The address as an envelope carries it. A client's tickets start with a letter."""
        return f"{self.uid}.{self.incarnation}.{self.op}"


# Takes the three fields as a tuple, in half the time of `Address(...)`.
new_address: Final[Callable[[tuple[int, int, int]], Address]] = partial(tuple.__new__, Address)


@dataclass(slots=True)
class ActorRow:
    uid: int
    id: str
    name: str
    route: str  # What a worker must have to run it: `name` until a turn says otherwise.
    version: int = 0  # 0 until the incarnation starts.
    status: Status = "running"
    incarnation: int = 1
    turn: int = 0  # The number of its newest chunk. Chunks count from 0 across incarnations.
    base: int = 0  # The chunk at which replay begins.
    last: int = 0  # The newest mailbox position, read or not.
    unread: int = 0  # Queue messages and signals.
    dead: int = 0  # Dead letters.
    owner: str | None = None
    crashes: int = 0  # Workers that died while running the actor, since it last made progress.
    wake: int | None = None  # When it next has something to do; None while it only waits for input.
    parent: Address | None = None  # The `call` that awaits it.
    created: int = 0
    updated: int = 0  # Its newest chunk or change of status.
    waiting: bytes = b""
    custom_status: bytes = b""
    result: bytes = b""  # The value, error or reason that goes with `status`.
    arguments_back: int = 0  # How many chunks before `base` its arguments were last written.
    group_name: str = ""
    priority: int = 0
    # The names whose quotas have admitted it or one of its callers, each followed by a tab.
    admitted_by: str = ""
    emitted: int = 0  # The newest offset in any of its streams.
    labels: str = ""  # A JSON object, if it has any.
    parent_id: str | None = field(default=None, compare=False)  # Only from `Store.actors`.

    @property
    def is_admitted(self) -> bool:
        return f"\t{self.name}\t" in f"\t{self.admitted_by}"


@dataclass(slots=True)
class Chunk:
    """The events of one turn."""

    turn: int
    incarnation: int
    body: bytes
    # If there are any, `body` lacks these large values, which many chunks may share.
    values: tuple[bytes, ...] = ()


class KvEntry(NamedTuple):
    key: str
    value: bytes | None  # None, in a turn, deletes the key.
    updated: int


@dataclass(slots=True)
class Job:
    """A scheduled activity."""

    address: Address
    actor_id: str
    route: str
    affinity: str | None
    body: bytes
    claim: int  # Rises with each claim. With the worker's id, it is the claim's token.
    attempt: int  # From 1. Only `Reschedule` raises it.
    crashes: int
    owner: str | None
    due: int | None  # When an unclaimed job may next be claimed.
    last_error: bytes
    survived: int = 0  # Of a suspect: the longest that its last run can have lasted.
    declined: str = ""  # The workers that have left it to others, or BY_ALL.
    group_name: str = ""
    priority: int = 0
    progress: int = 0  # The number of its latest `Progress`.
    begun: int = 0  # The latest attempt that has stored a `Begin`.

    @property
    def is_last_resort(self) -> bool:
        """Whether the job has come back to its owner because no worker can do better."""
        return f"{FALLBACK}{self.owner}" in self.declined.split()


class Holdup(NamedTuple):
    """A limit that is reached, and for which an actor or one of its jobs waits."""

    name: str  # Of the actor or activity that has the limit.
    limit: str  # The field of its `Quota`.
    value: float
    group: str | None  # If the limit is for each group.


@dataclass(slots=True)
class DeadRow:
    envelope: Envelope
    reason: bytes
    time: int
    redrivable: bool = True


@dataclass(slots=True)
class WorkerRow:
    id: str
    routes: list[str]  # Of actors and of jobs.
    load: int
    expires: int
    started: int = field(default=0, compare=False)
    about: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Filter:
    """Selects actors, in order of id (by UTF-8 bytes). Every field that is set must match."""

    ids: list[str] | None = None
    name: str | None = None
    version: int | None = None
    statuses: tuple[Status, ...] | None = None
    prefix: str | None = None
    updated_before: int | None = None
    parent: int | None = None  # The uid that called them.
    prunable: bool = False  # Ended, or holding stream items or chunks from before `base`.
    after: str = ""
    limit: int = 1000
    labels: dict[str, str] | None = None
    contains: str | None = None  # In the id, in any case.
    before_uid: int | None = None  # If set, the order is the newest first, and `after` is unused.
    backwards: bool = False  # Those that `after` or `before_uid` would leave out, the last first.

    @property
    def key(self) -> Literal["id", "uid"]:
        """What the order goes by."""
        return "id" if self.before_uid is None else "uid"

    @property
    def descending(self) -> bool:
        return (self.key == "uid") != self.backwards

    @property
    def start(self) -> str | int:
        return self.after if self.before_uid is None else self.before_uid

    def starting(self, key: str | int) -> "Filter":
        return replace(self, after=key) if isinstance(key, str) else replace(self, before_uid=key)


@dataclass(slots=True)
class Stats:
    actors: dict[str, int]  # By status, every status present.
    unread: int
    dead_letters: int
    activities: int  # Scheduled or running.
    workers: int
