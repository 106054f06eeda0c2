"""What `Event.detail` holds for each kind of event, and typed ways to read it.

`events` says which kind has which. Details are stored as JSON, so these are plain values.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final, NotRequired, Protocol, Required, TypeAlias, TypedDict


class Placing(TypedDict, total=False):
    """Where work stands among other work. What is left out is inherited."""

    group: str
    priority: int


class CallOptions(Placing, total=False):
    """Of one call of an activity."""

    retry: list[Any]  # The fields of a `Retry`.
    timeout: float
    tag: str
    affinity: str


class SpawnOptions(Placing, total=False):
    timeout: int
    labels: dict[str, str | None]
    version: int  # The oldest that may run it.
    start: int
    options: CallOptions  # Of an activity that is spawned.


class Opening(SpawnOptions, total=False):
    """What an actor's function starts from, besides its arguments."""

    seed: str
    trace: str
    parent: str
    # Carried over a checkpoint or continue-as-new.
    keys: int  # In the KV.
    unread: int
    events: int  # The incarnation's journal so far.
    size: int
    ops: int
    timed_out: list[str]
    closed: list[str]  # Streams.
    frontier: tuple[int, int]  # The arrival time and position of the latest input.
    # Added by `history()`.
    id: str
    incarnation: int
    kv: list[tuple[str, str, int]]


class Start(TypedDict):
    version: int
    rules: int
    cancelled: NotRequired[bool]  # A cancel was waiting, so nothing starts until it is delivered.


class Target(SpawnOptions, total=False):
    """The other actor of a call, spawn, send or ask."""

    id: Required[str]
    key: str  # Of the message.
    create: str  # The name to spawn it under, if it does not exist.
    exist_ok: bool
    send: str  # The queue of a spawn's first message, which ends the payload.
    channel: str  # Of an ask that is dropped.
    held: bool  # A method holds it, so the store only says what it would answer.
    prior: tuple[str | None, int, bool]  # A `Prior`, if the method holds more for this id.
    spawn: bool  # What is released is a spawn.


class Batch(TypedDict):
    count: int
    tickets: list[str]


class Burial(TypedDict):
    reason: str
    ticket: str
    arrived: NotRequired[int]
    final: NotRequired[bool]  # `redrive` leaves it alone.


class Cut(TypedDict):
    """Events are counted from the one after the latest opening."""

    to: int  # How many events `history()` had at the point that the actor went back to.
    keep: int  # How many come before that point.
    until: int  # How many come before this one. Those between are abandoned.
    ops: int  # The highest number that any operation has had. New ones go on from there.
    started: bool  # Whether the function had started by that point.


Detail: TypeAlias = (
    CallOptions
    | Opening
    | Start
    | Target
    | Batch
    | Burial
    | Cut
    | dict[str, str | None]
    | int
    | str
    | None
)


class _Event(Protocol):
    @property
    def detail(self) -> Any: ...


_detail: Final = attrgetter("detail")

opening_of: Final[Callable[[_Event], Opening]] = _detail
start_of: Final[Callable[[_Event], Start]] = _detail
target_of: Final[Callable[[_Event], Target]] = _detail
batch_of: Final[Callable[[_Event], Batch]] = _detail
burial_of: Final[Callable[[_Event], Burial]] = _detail
cut_of: Final[Callable[[_Event], Cut]] = _detail
labels_of: Final[Callable[[_Event], dict[str, str | None]]] = _detail
options_of: Final[Callable[[_Event], CallOptions | None]] = _detail
number_of: Final[Callable[[_Event], int]] = _detail  # A deadline, an index or a count.
text_of: Final[Callable[[_Event], str]] = _detail  # A ticket, an id or a message.
