"""What a client shows of an actor."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import orjson

from perdure.definitions.routes import Route
from perdure.journal import codec
from perdure.journal.errors import PayloadError
from perdure.journal.failures import ErrorInfo, read_error
from perdure.journal.rows import BY_ALL, ActorRow, DeadRow, Holdup, Job, Status, WorkerRow
from perdure.journal.time import to_datetime
from perdure.mailbox.envelope import QUEUE, SIGNAL, Envelope

Kind = Literal["message", "signal"]


@dataclass(frozen=True, slots=True)
class Wait:
    """`kind` is message, signal, timer, activity, child, reply, result, send, spawn, cancel, task,
    version, start, limit or worker.

    "limit" means that the actor or activity `name` has reached its `limit`, such as
    "group_concurrency=2", for `group` if it is a limit on each group.

    "worker" means that no running worker has registered the actor or activity `name`, or with a
    `problem` that none of those that have can take the activity's arguments.
    """

    kind: str
    name: str
    since: datetime
    until: datetime | None = None
    tag: str | None = None  # That the missing worker must have.
    problem: str | None = None
    limit: str | None = None
    group: str | None = None

    def __str__(self) -> str:
        if self.limit:
            group = {None: "", "": " for work with no group"}.get(
                self.group, f" for {self.group!r}"
            )
            return f"the limit {self.limit} of {self.name}{group}"
        if self.problem:
            return f"a worker whose {self.name} takes the arguments ({self.problem})"
        if self.kind == "worker":
            return f"a worker that has registered {self.name}"
        until = f"until {self.until.isoformat(timespec='seconds')}" if self.until else ""
        return " ".join(filter(None, (self.kind, self.name and repr(self.name), until)))


@dataclass(frozen=True, slots=True)
class Info:
    id: str
    name: str
    version: int | None  # None until the incarnation starts.
    status: Status
    incarnation: int
    unread: int
    dead_letters: int
    custom_status: Any
    waiting_for: list[Wait]  # The oldest twenty.
    error: ErrorInfo | None  # Why it stalled, failed or was cancelled.
    created: datetime
    updated: datetime
    group: str | None = None
    priority: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    parent: str | None = None  # The id of the actor that called it.


@dataclass(frozen=True, slots=True)
class Page:
    actors: list[Info]
    previous: str | None  # The `before` of the page before this one, if there may be one.
    next: str | None  # The `after` of the page after this one, if there may be one.


@dataclass(frozen=True, slots=True)
class Worker:
    id: str
    host: str
    process: int
    started: datetime  # When it took its lease.
    code: list[str]  # The actors and activities that it runs, such as "order v2" and "charge".
    tags: list[str]
    load: int  # The actors that it ran between its last two heartbeats.


@dataclass(frozen=True, slots=True)
class Message:
    kind: Kind
    name: str  # Of the queue or signal.
    position: int
    time: datetime  # When it was accepted.
    value: Any


@dataclass(frozen=True, slots=True)
class DeadLetter(Message):
    reason: str
    redrivable: bool = True  # If not, `redrive` leaves it alone.


@dataclass(frozen=True, slots=True)
class Backlog:
    kind: Kind
    name: str
    unread: int


@dataclass(frozen=True, slots=True)
class Stream:
    name: str
    offset: int  # Its newest.
    closed: bool


@dataclass(frozen=True, slots=True)
class Step:
    key: str
    time: datetime  # When it was stored.


@dataclass(frozen=True, slots=True)
class PendingActivity:
    name: str
    attempt: int
    running: bool
    due: datetime | None  # When it may next start, unless it is running.
    last_error: ErrorInfo | None
    steps: tuple[Step, ...] = ()  # The newest twenty that it has finished.


def unclaimed(row: ActorRow, jobs: Collection[Job], now: int) -> list[tuple[str, str, bool]]:
    """The actor's work that may be waiting for a limit, as `Store.holdups` takes it."""
    due = (job for job in jobs if job.due is not None and (job.due <= now or not job.last_error))
    waiting = [(Route.parse(job.route).name, job.group_name, False) for job in due]
    if not (row.owner or row.is_admitted) and row.wake is not None and row.wake <= now:
        waiting.append((row.name, row.group_name, True))
    return [*dict.fromkeys(waiting)]


def info_of(
    row: ActorRow,
    served: Collection[str],
    jobs: Collection[Job] = (),
    holdups: Iterable[Holdup] = (),
) -> Info:
    """`served` holds the routes of every live worker."""
    updated, waits = to_datetime(row.updated), []
    if row.status == "running":
        routes = [row.route, *(job.route for job in jobs)]
        missing = dict.fromkeys(Route.parse(route) for route in routes if route not in served)
        waits = [Wait("worker", str(route), updated, tag=route.tag) for route in missing]
        parked = (job for job in jobs if job.declined == BY_ALL and job.owner is None)
        for job in {job.route: job for job in parked if job.route in served}.values():
            route, problem = Route.parse(job.route), _read_error(job.last_error).message
            waits.append(Wait("worker", str(route), updated, None, route.tag, problem))
        for name, option, value, group in dict.fromkeys(holdups):
            waits.append(Wait("limit", name, updated, limit=f"{option}={value:g}", group=group))
        if not row.version and row.wake is not None and row.wake > row.updated:
            waits.append(Wait("start", "", updated, to_datetime(row.wake)))
        readable = row.waiting and not row.waiting.startswith(codec.SEALED)
        for kind, name, until, since in orjson.loads(row.waiting) if readable else ():
            waits.append(Wait(kind, name, to_datetime(since), until and to_datetime(until)))
    return Info(
        id=row.id,
        name=row.name,
        version=row.version or None,
        status=row.status,
        incarnation=row.incarnation,
        unread=row.unread,
        dead_letters=row.dead,
        custom_status=shown(row.custom_status),
        waiting_for=waits,
        error=_error_of(row),
        created=to_datetime(row.created),
        updated=updated,
        group=row.group_name or None,
        priority=row.priority,
        labels=orjson.loads(row.labels) if row.labels else {},
        parent=row.parent_id,
    )


def worker_of(row: WorkerRow) -> Worker:
    about = {"host": "", "process": 0, "code": [], "tags": [], **row.about}
    return Worker(id=row.id, started=to_datetime(row.started), load=row.load, **about)


def messages_of(envelope: Envelope) -> list[tuple[Kind, str, int, datetime, Any]]:
    """The fields of a `Message` for each one in the envelope."""
    kind, time = kind_of(envelope.channel), to_datetime(envelope.time)
    sealed = envelope.body.startswith(codec.SEALED)
    payloads = [envelope.body] * envelope.count if sealed else envelope.payloads()
    numbered = enumerate(payloads, envelope.last - envelope.count + 1)
    return [(kind, envelope.name, position, time, shown(data)) for position, data in numbered]


def reason_of(dead: DeadRow) -> str:
    sealed = dead.reason.startswith(codec.SEALED)
    return str(shown(dead.reason)) if sealed else dead.reason.decode()


def backlog_of(channel: str, unread: int) -> Backlog:
    return Backlog(kind_of(channel), channel[len(QUEUE) :], unread)


def pending_of(job: Job, steps: Iterable[tuple[str, int]] = ()) -> PendingActivity:
    due = None if job.owner or job.due is None else to_datetime(job.due)
    error = _read_error(job.last_error) if job.last_error else None
    done = tuple(Step(key, to_datetime(time)) for key, time in steps)
    name = str(Route.parse(job.route))
    return PendingActivity(name, job.attempt, bool(job.owner), due, error, done)


def kind_of(channel: str) -> Kind:
    return "signal" if channel.startswith(SIGNAL) else "message"


def shown(payload: bytes) -> Any:
    """Plain JSON. An unreadable payload becomes a note, so that the other values still show."""
    try:
        return codec.plain(payload) if payload else None
    except PayloadError as error:
        return f"<unreadable: {error}>"


def _error_of(row: ActorRow) -> ErrorInfo | None:
    if row.status == "cancelled":
        return ErrorInfo("Cancelled", str(shown(row.result) or ""), "")
    return _read_error(row.result) if row.status in ("stalled", "failed") else None


def _read_error(payload: bytes) -> ErrorInfo:
    try:
        return read_error(payload)
    except PayloadError as error:
        return ErrorInfo("PayloadError", str(error), "")
