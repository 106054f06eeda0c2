"""What can be asked of a store's `commit`, and what each request answers.

Writes take effect in order, and each sees those before it. One that is refused changes nothing.
Each is a `Write[R]`, where `R` is the type of its result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Final, Generic, Literal, NamedTuple, TypeAlias, dataclass_transform

from perdure.journal.generics import R_co, T
from perdure.journal.held import Prior
from perdure.journal.rows import Address, KvEntry, WorkerRow
from perdure.mailbox.envelope import Envelope


class Outcome(StrEnum):
    """How a write or an operation ended. The values are stored, with a body where one is noted."""

    OK = "ok"
    ERROR = "error"  # The body describes an exception.
    CANCELLED = "cancelled"
    DUPLICATE = "duplicate"
    EXISTS = "exists"
    TAKEN = "taken"  # The id belongs to an actor of another function.
    NOT_FOUND = "not_found"
    ENDED = "ended"
    RUNNING = "running"
    FULL = "full"
    REFUSED = "refused:"  # The body is the policy's reason.
    NO_REPLY = "no_reply:"  # The body is the reason.
    FENCED = "fenced"


# Reading a member from its class is slow on Python 3.11.
OK, ERROR, CANCELLED = Outcome.OK, Outcome.ERROR, Outcome.CANCELLED
DUPLICATE, EXISTS, TAKEN = Outcome.DUPLICATE, Outcome.EXISTS, Outcome.TAKEN
NOT_FOUND, ENDED, RUNNING = Outcome.NOT_FOUND, Outcome.ENDED, Outcome.RUNNING
FULL, REFUSED, NO_REPLY, FENCED = Outcome.FULL, Outcome.REFUSED, Outcome.NO_REPLY, Outcome.FENCED

KEY_LIFETIME: Final = 7 * 86_400 * 1_000_000


@dataclass_transform(frozen_default=True)
def immutable(cls: type[T]) -> type[T]:
    """A dataclass that type checkers keep frozen. `frozen=True` makes one several times slower."""
    return dataclass(slots=True)(cls)


@immutable
class Refusal:
    """The outcome of a send that an admission policy refused."""

    reason: bytes


Answer: TypeAlias = Outcome | Refusal


@immutable
class Write(Generic[R_co]):
    pass


@immutable
class ClientWrite(Write[R_co]):
    """Anyone may write these."""


@immutable
class Send(ClientWrite[Answer]):
    """Append to a mailbox, all or nothing: OK, DUPLICATE, NOT_FOUND, ENDED or a refusal.

    Each part, a count and a body, becomes one envelope. A `key` that this actor accepted within
    KEY_LIFETIME gives DUPLICATE, even after its end. A `ticket` opens a request, which stays
    open until a `Reply` or the actor's end. A repeat of a keyed request shares its reply.
    `create` is applied first, with this as its `send` and with `exist_ok`.
    """

    id: str
    channel: str
    parts: Sequence[tuple[int, bytes]]
    key: str | None = None
    ticket: str = ""
    create: "Spawn | None" = None


@immutable
class Spawn(ClientWrite[Answer]):
    """Create an actor whose chunk 0 is `chunk`: OK, or EXISTS if the id is taken.

    `send` goes to the new actor, or with `exist_ok` to the one that holds the id. If it is not
    accepted, nothing changes and that is the answer. With `exist_ok`, a holder of another name
    gives TAKEN. A `group` or `priority` of None is that of the actor that launches it, if any.
    """

    id: str
    name: str
    chunk: bytes
    start: int | None = None  # Not runnable before this time.
    send: Send | None = None
    exist_ok: bool = False
    group: str | None = None
    priority: int | None = None
    timeout: int = 0  # A search cancels it this long after its first claim.
    labels: Mapping[str, str | None] | None = None  # Over those of the actor that launches it.


@immutable
class Cancel(ClientWrite[Outcome]):
    """Post to the CANCEL channel, and resume the actor if stalled: OK, NOT_FOUND or ENDED.

    Until a turn has dealt with the cancel, the actor and the children that it called start
    nothing: their jobs are not claimed, and a turn that starts work is FENCED.
    """

    id: str
    reason: bytes


@immutable
class Terminate(ClientWrite[Outcome]):
    """Append `chunk` and end the actor as cancelled, whoever owns it: OK, NOT_FOUND or ENDED."""

    id: str
    chunk: bytes
    reason: bytes


@immutable
class Resume(ClientWrite[Outcome]):
    """Make a stalled actor runnable: OK, RUNNING (it was not stalled), NOT_FOUND or ENDED."""

    id: str


@immutable
class Skip(ClientWrite[Outcome]):
    """Bury the first unread message of a channel, and `Resume`.

    `left` more share its envelope. It is RUNNING, too, if that message is no longer the first.
    """

    id: str
    letter: Envelope
    left: int
    reason: bytes
    chunk: bytes = b""  # It is appended, as a record.


@immutable
class Redrive(ClientWrite[int | Answer]):
    """Move redrivable dead letters, oldest first and without tickets, to the back of a mailbox.

    That is their own actor's, or `to`'s. Answers with their number, NOT_FOUND, ENDED or a refusal.
    """

    id: str
    to: str | None = None


@immutable
class Delete(ClientWrite[list[int] | Outcome]):
    """Remove an ended actor and the children it called, at any depth, with all their rows.

    Answers with their uids, NOT_FOUND, or RUNNING if any of them has not ended.
    """

    id: str
    uid: int | None = None  # NOT_FOUND unless the id still belongs to this uid.
    dry_run: bool = False


@immutable
class DeleteMany(ClientWrite[list[int]]):
    """`Delete` each of these actors that it can. Answers with the uids, their children's too."""

    uids: list[int]
    dry_run: bool = False


@immutable
class Expire(ClientWrite[int]):
    """`Delete` those of these actors that have ended, with no dead letter and no called child left.

    Answers with their number.
    """

    uids: list[int]


@immutable
class Prune(ClientWrite[int]):
    """Remove history that replay no longer needs, oldest first. Answers with the chunks removed.

    That is each incarnation that ended before `before`, as a whole, and then the newest one's
    chunks from before both `before` and `base`, except the one with its arguments. It stops at
    `limit` chunks, or after the incarnation that takes it past that. A live actor's rows of stream
    items from before `before` go too, and count as chunks.
    """

    uid: int
    before: int
    limit: int = 1000
    dry_run: bool = False


@immutable
class PruneMany(ClientWrite[list[int]]):
    """`Prune` different actors, in few round trips. Answers as each of those would."""

    prunes: list[Prune]


@immutable
class Forget(ClientWrite[Outcome]):
    """Drop a reply that its client has collected or no longer wants. Answers OK."""

    id: str
    ticket: str


@immutable
class Secret(ClientWrite[bytes]):
    """Answers with the store's secret, which is the `proposal` if it had none."""

    proposal: bytes


# The effects of a turn. `op` is the number of the operation in the turn's incarnation.


@immutable
class Schedule:
    """Add a job. A `group` or `priority` of None is the actor's."""

    op: int
    route: str
    body: bytes
    affinity: str | None = None
    group: str | None = None
    priority: int | None = None


@immutable
class StopJob:
    """An unclaimed job, or one of this turn, ends now as CANCELLED. Else its owner is told."""

    op: int
    mute: bool = False  # Nothing waits for it to stop, so it may emit nothing more.


@immutable
class Emit:
    """Append `count` items to one of the actor's streams, or with none close it."""

    stream: str
    count: int
    body: bytes  # One payload to a line.


@immutable
class Label:
    labels: Mapping[str, str | None]  # None removes one.


@immutable
class Post:
    """Send from an actor. The outcome is posted as the result of `op`.

    With `ask`, an accepted or repeated send posts no result: the reply does.
    """

    op: int
    send: Send
    ask: bool = False


@immutable
class Launch:
    """Spawn from an actor. The outcome is posted as the result of `op`.

    With `child`, only a refusal is posted now. The child's ending is posted later: OK, ERROR or
    CANCELLED, with its result as the body.
    """

    op: int
    spawn: Spawn
    child: bool


@immutable
class CancelOther:
    """Cancel from an actor. The outcome is posted as the result of `op`."""

    op: int
    cancel: Cancel


@immutable
class AwaitEnd:
    """Post another actor's ending as the result of `op`, now or when it comes, or NOT_FOUND.

    Until then it is an open request on the ENDING channel, which has no message.
    """

    op: int
    id: str


@immutable
class Trial:
    """Post what `write` would answer after the `prior` ones, as the result of `op`."""

    op: int
    write: Send | Spawn
    prior: Prior


@immutable
class Deliver:
    """Apply a write that was held, and post no result.

    If one of a turn's is refused, the turn is FENCED, and the actor is `Claimed` afresh.
    """

    write: Send | Spawn


@immutable
class DropAsk:
    """`op` stops waiting for a reply. An unread ask that nobody else waits for is withdrawn."""

    op: int
    id: str
    channel: str
    ticket: str  # If the ask has a key.


class Withdrawal(NamedTuple):
    """An unread ask that is to become a dead letter. In a deadlock, its askers get an error."""

    channel: str
    position: int
    ticket: str
    deadlock: str = ""


class Dependency(NamedTuple):
    """Another actor that an actor waits for: one that it asked, or with no channel its child."""

    id: str
    channel: str = ""
    ticket: str = ""


@immutable
class StopChild:
    """`Cancel` the actor with this id, if it is live and is the child of `op`."""

    op: int
    id: str


@immutable
class Reply:
    """Answer a request to this actor. An actor's ticket gets a result; a client's is kept."""

    ticket: str
    outcome: Outcome
    body: bytes


@immutable
class Bury:
    """Keep a message that the actor has taken as a dead letter."""

    envelope: Envelope
    reason: bytes  # UTF-8.
    redrivable: bool = True


Effect: TypeAlias = (
    Schedule
    | StopJob
    | Post
    | Launch
    | CancelOther
    | AwaitEnd
    | Trial
    | Deliver
    | DropAsk
    | Label
    | Emit
    | StopChild
    | Reply
    | Bury
)


@immutable
class Continue:
    """Open the next incarnation with `chunk`, which becomes the base. The owner stays.

    The route goes back to the name and the version to 0. KV changes are merged into the base, jobs
    are stopped, and unread results are dropped. The rest of the mailbox is not touched.
    """

    chunk: bytes


@immutable
class End:
    """Set the status and result, and give up ownership. "stalled" does no more than that.

    Any other status is the actor's end, as is `Terminate`: its jobs and called children are
    stopped, unread messages and signals become dead letters, other mail is dropped, open requests
    are answered ENDED, and its parent gets the result.
    """

    status: Literal["stalled", "completed", "failed", "cancelled"]
    result: bytes
    # Of a stall: give the actor instead to a live worker of its route that has not declined it.
    offer: bool = False
    fallback: bool = False  # If there is none, give it back as a last resort.


@immutable
class WorkerWrite(Write[R_co | Outcome]):
    """Only a worker may write these. All but `Join` are FENCED once it has lost its lease."""


@immutable
class Turn(WorkerWrite[Outcome]):
    """One actor's progress: OK, or FENCED unless this worker owns it and its turn is `after`.

    An accepted turn clears the actor's crashes, and promises that no later envelope of this actor
    will have a time before the receipt's `now`. An empty turn is how a timer asks for that; if
    it changes nothing it is not stored, and only this store object keeps its promise.
    It is FENCED too if a claim in `finished` is not current, though the worker keeps the actor.
    """

    uid: int
    after: int
    seen: int  # The newest position known to the worker. Newer mail keeps the actor runnable.
    wake: int | None
    chunk: bytes = b""  # Becomes chunk `after + 1`, unless empty.
    waiting: bytes = b""
    # For each channel: the last position taken, and how many messages its envelope has left.
    taken: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    read: int = 0  # How far `unread` falls.
    finished: Sequence[tuple[Address, int]] = ()  # Jobs, with their claims.
    effects: Sequence[Effect] = ()
    # KV is a base, which replay starts from, plus changes. Unless `new_base` is None, the stored
    # changes and then `new_base` are merged into the base, and this turn's chunk becomes `base`.
    new_base: Sequence[KvEntry] | None = None
    changes: Sequence[KvEntry] = ()
    custom_status: bytes | None = None
    stamp: tuple[str, int] | None = None  # A new route and version.
    ending: Continue | End | None = None
    probing: bool = False  # The turn only asks for mail or the time, so it clears no crashes.
    cancel_waits: bool = False  # A cancel is known, and has yet to be given to the actor's code.
    keeps_arguments: bool = False  # The new base has none. They stay in an earlier chunk.
    watching: bool = False  # It waits for a worker with a newer version. Stored with a chunk.
    withdrawn: Sequence[Withdrawal] = ()  # From WITHDRAWALS: those that the actor has not read.
    # All that it has been waiting for, until its next chunk. The store looks for a deadlock.
    blocked_on: Sequence[Dependency] = ()
    size: int = 0  # About how many bytes a claim of the actor now brings. Stored with a chunk.


@immutable
class Finish(WorkerWrite[Outcome]):
    """Remove a claimed job and post its result: OK, or FENCED.

    Like any result, it is dropped if its incarnation has ended.
    """

    address: Address
    claim: int
    outcome: Outcome
    body: bytes


@immutable
class Reschedule(WorkerWrite[Outcome]):
    """Count a failed attempt, clear the job's crashes, and free it after `delay`: OK, or FENCED.

    A job that was stopped meanwhile ends as CANCELLED instead, as it does whenever it is freed.
    """

    address: Address
    claim: int
    delay: int
    error: bytes
    attempted: bool = True  # False if the job never ran, so that no attempt is counted.
    # The job's route, to pin it with no delay to a live worker that has not declined it. If there
    # is none, a worker that joins ends the delay.
    offer: str = ""
    fallback: bool = False  # If there is none, give it back at once as a last resort.


@immutable
class ClearCrashes(WorkerWrite[Outcome]):
    """A claimed job has shown that it does not kill its worker: OK, or FENCED."""

    address: Address
    claim: int


@immutable
class Release(WorkerWrite[Outcome]):
    """Give up one actor: OK, or FENCED. With `blame`, it counts as a crash."""

    uid: int
    blame: bool = False


@immutable
class Fetch(WorkerWrite[list[Envelope]]):
    """Answers with a channel's envelopes whose `last` is in (after, until], in order.

    It stops after the envelope that takes it to `size` bytes. It sees the whole commit's writes.
    """

    uid: int
    channel: str
    after: int
    until: int
    size: int
    needed: bool = True  # If not, it stops before that envelope instead, and may find none.


@immutable
class Quota:
    """Limits that hold across all workers, for every route of one activity or actor.

    A job counts while it is claimed. An actor counts from its first claim to its end, unless an
    actor of its name that counts has called it, at any remove.
    """

    name: str
    concurrency: int | None
    rate: float | None  # Claims per second.
    group_concurrency: int | None = None  # The same two, for each group. No group counts as one.
    group_rate: float | None = None


@immutable
class Polled:
    # When another poll could claim more, of the kinds for which this had room. It leaves out
    # jobs if `jobs_wait`, as the worker then polls again as soon as it has room.
    due: int | None
    # Whether it may have left due work for lack of room. None if it did not look for actors.
    actors_wait: bool | None
    jobs_wait: bool


@immutable
class Poll(WorkerWrite[Polled | None]):
    """The work that this worker has room for. What it is given comes as notices.

    Anywhere in this commit, an actor or job is claimed as it is created, if there is room for new
    work and no limit or affinity applies. With `search`, the poll collects what others did to this
    worker's actors and jobs, and claims due work. Otherwise it searches only for jobs, only with
    `backlog` or if a new one was left unclaimed, and answers None if it did not search.

    A higher priority is claimed first. At equal priority routes take turns, within a route groups
    do, and within a group the actors that have started several jobs or actors. Ties go to the work
    that has been due longest.
    """

    actor_routes: frozenset[str]
    job_routes: Mapping[str, Quota | None]
    actors: int  # How many to claim, at most.
    jobs: int
    # Whether to claim one suspect, an actor before a job. Suspects are claimed in no other way.
    # An actor needs no room, but uses some if there is any. The job with the most crashes goes
    # first, and if it has ALONE_AT of them, no other job is claimed with it.
    suspect: bool
    patience: int = 0  # Leave actors to other workers until they have been due this long.
    search: bool = True
    new_actors: int = 0  # Room for new work. Any that is used is taken from the search's room.
    new_jobs: int = 0
    leave_share: float = 0  # Of new actors, the part to leave to other workers.
    outdated: Sequence[str] = ()  # Routes whose `watching` actors a search claims, due or not.
    actor_quotas: Mapping[str, Quota] = field(default_factory=dict)  # By route.
    # Nothing more of a kind is claimed once its large payloads have used up so many bytes.
    actor_bytes: int = 2**62
    job_bytes: int = 2**62
    # The store's notes on whose turn it is. A worker passes the same dict in every poll.
    turns: dict[object, Any] = field(default_factory=dict, compare=False)
    backlog: bool = False  # An earlier poll left jobs for lack of room, and now there is some.

    @property
    def seeks_jobs(self) -> bool:
        """Whether it searches for jobs even if the commit leaves no new one unclaimed."""
        return self.search or self.backlog


@immutable
class Join(WorkerWrite[Outcome]):
    """Take a lease, free the work of dead workers, and resume stalled actors on these routes."""

    routes: list[str]
    lease: int
    about: Mapping[str, Any] = field(default_factory=dict)  # JSON, for `WorkerRow`.


@immutable
class Beat(WorkerWrite[list[WorkerRow]]):
    """Renew the lease, free the work of dead workers, and drop a few expired keys and replies.

    Answers with the live workers, this one included. A worker is dead once the same expired lease
    is seen twice, or its process is known to be gone. Its jobs gain a crash, and so do those of
    its actors that had something to do.
    """

    lease: int
    load: int


@immutable
class Reset(WorkerWrite[Outcome]):
    """Free, without blame, all of this worker's actors, and all its jobs but `keep`.

    It follows a commit whose fate is unknown, so it repeats `JobStopped` for the jobs it keeps.
    With `leave`, the lease ends too. A worker that is `closing` serves no route from now on, and
    jobs that were offered to it are open to all again.
    """

    keep: Sequence[Address]
    leave: bool = False
    closing: bool = False
