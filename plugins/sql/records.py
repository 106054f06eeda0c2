"""Actors and jobs as a commit holds them in memory."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Final

from perdure.journal.hints import topic
from perdure.journal.rows import ActorRow, Address, Job
from perdure.plugins.sql.schema import ACTORS, JOBS
from perdure.plugins.sql.session import Row


@dataclass(slots=True)
class Actor(ActorRow):
    oldest: int = 0  # The first chunk that has not been pruned.
    # Unowned, when it may be claimed. Owned, set while its owner has not heard of some mail.
    due: int | None = None
    start: int | None = None  # Mail does not wake the actor before this time.
    clock: int = 0  # No later envelope has an earlier time.
    # These four let an ending skip the tables where it has nothing to clear up.
    jobs: int = 0
    children: int = 0  # Called, and still live.
    asks: int = 0  # Requests ever opened.
    kv_changes: int = 0  # 1 if the KV has a layer of changes.
    cancelling: int = 0  # The position of a cancel that no turn has dealt with yet, or 0.
    watching: int = 0  # 1 if it waits for a worker that has a newer version.
    declined: str = ""  # The workers that have left it to others since its last chunk.
    handed: int = 0  # 1 until its owner has heard that another worker gave it the actor.
    blocked_on: str = ""  # A JSON list of each `Dependency`, if it waits for nothing else.
    pin: str = ""  # NEW, or nothing.
    lane: int | None = None  # Set once it may be claimed, unless it is a suspect.
    quota: str | None = None  # What it counts against, until it ends.
    deadline: int = 0  # When it is cancelled. Before its first claim, minus the time that it has.
    size: int = 0  # About how many bytes a claim brings, if they are many.
    large: int = 0  # 1 if it has ever had a large value.
    holds: int = 0  # Of HOLDS_STEPS, HOLDS_CLOSED and HOLDS_ITEMS.
    parent_uid: int | None = None
    parent_incarnation: int | None = None
    parent_op: int | None = None
    # What the database has, to tell what a commit changed.
    stored_hot: Row = ()
    stored_common: Row = ()
    stored_rare: Row = ()
    topic: int = 0  # Of its id, once it has been stored.

    def public(self) -> ActorRow:
        return ActorRow(*_public(self))

    def note_stored(self, is_usual: bool = False) -> None:
        self.stored_hot, self.stored_common = hot_row(self), common_row(self)
        self.stored_rare = _USUAL_RARE if is_usual else rare_row(self)
        self.topic = topic(self.id)


# No index covers a hot column, and most commits change no other.
HOT: Final = (
    *("turn", "base", "last", "unread", "dead", "wake", "clock", "updated", "waiting"),
    *("jobs", "children", "asks", "kv_changes", "arguments_back"),
)
# Starting changes only STAMP, and leaves most indexes alone. Claims and endings change COMMON.
STAMP: Final = ("route", "version")
COMMON: Final = (*STAMP, "status", "owner", "due", "result", "pin", "lane")
RARE: Final = (
    *("incarnation", "oldest", "crashes", "start", "custom_status", "cancelling", "watching"),
    *("declined", "handed", "blocked_on", "quota", "admitted_by", "deadline", "size", "large"),
    *("emitted", "holds", "labels"),
)
hot_row: Final = attrgetter(*HOT, "uid")
common_row: Final = attrgetter(*COMMON)
rare_row: Final = attrgetter(*RARE)
whole_row: Final = attrgetter(*ACTORS.columns)
_public: Final = attrgetter(*(f.name for f in fields(ActorRow)))

# What most actors still have when they are first stored.
_NEW: Final = Actor(0, "", "", "")
USUAL: Final[dict[str, Any]] = {
    column: getattr(_NEW, column)
    for column in (*RARE, "version", "status", "result", "turn", "base", "dead", "waiting", "jobs")
} | {"children": 0, "kv_changes": 0, "arguments_back": 0, "group_name": "", "priority": 0}
USUAL_ROW: Final = (*USUAL.values(),)
_USUAL_RARE: Final = rare_row(_NEW)
usual_row: Final = attrgetter(*USUAL)
own_row: Final = attrgetter(*(column for column in ACTORS.columns if column not in USUAL))

ACTOR_COLUMNS: Final = ", ".join(
    f"t.{f.name}" if f.name in ACTORS.columns else "NULL" for f in fields(Actor)[:-4]
)


def read_actor(row: Row) -> Actor:
    """From a row of ACTOR_COLUMNS."""
    actor = Actor(*row)
    if actor.parent_uid is not None:
        actor.parent = Address(*row[-3:])
    return actor


MUTED: Final = 2  # Stopped, and nothing that it emits is kept.


@dataclass(slots=True)
class JobState:
    """A job without its payloads."""

    address: Address
    claim: int
    attempt: int
    crashes: int
    owner: str | None
    # Unowned, when it may be claimed. Owned, set while its owner has not heard that it is stopped.
    due: int | None
    pin: str  # The worker that has the job's affinity key, once another worker has seen that.
    quota: str | None  # What the claim counts against.
    stopped: int  # 0, 1, or MUTED.
    affinity: str | None
    started: int = 0  # When a poll last claimed the job.
    survived: int = 0  # The longest that the job can have run before its worker last died.
    declined: str = ""
    group_name: str = ""
    priority: int = 0
    lane: int | None = None  # As an actor's.
    size: int = 0  # Of its body, if that is large.
    progress: int = 0
    begun: int = 0


JOB_STATE: Final = tuple(f.name for f in fields(JobState)[1:])
JOB_STATE_COLUMNS: Final = ", ".join(f"t.{column}" for column in (*JOBS.key, *JOB_STATE))
JOB_COLUMNS: Final = ", ".join(
    f"t.{column}" for column in (*JOBS.key, *(f.name for f in fields(Job)[1:]))
)
job_state_row: Final = attrgetter(*JOB_STATE)


def read_job(row: Row) -> Job:
    """From a row of JOB_COLUMNS."""
    job = Job(Address(*row[:3]), *row[3:])
    if job.owner is not None:
        job.due = None
    return job
