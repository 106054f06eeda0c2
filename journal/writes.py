"""What can be asked of a store's `commit`, and what each request answers.

Writes take effect in order, and each sees those before it. One that is refused changes nothing.
Outcomes are plain strings, because they also travel in result envelopes.
"""

from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from perdure.journal.rows import Address, KvEntry, WorkerRow
from perdure.mailbox.envelope import Envelope

OK: Final = "ok"
ERROR: Final = "error"  # The body describes an exception.
CANCELLED: Final = "cancelled"
DUPLICATE: Final = "duplicate"
EXISTS: Final = "exists"
TAKEN: Final = "taken"  # The id belongs to an actor of another function.
NOT_FOUND: Final = "not_found"
ENDED: Final = "ended"
RUNNING: Final = "running"
FULL: Final = "full"
REFUSED: Final = "refused:"  # The body is the policy's reason.
NO_REPLY: Final = "no_reply:"  # The body is the reason.
FENCED: Final = "fenced"

KEY_LIFETIME: Final = 7 * 86_400 * 1_000_000


@dataclass(slots=True)
class Refusal:
    """The outcome of a send that an admission policy refused."""

    reason: bytes


# Anyone may write these.


@dataclass(slots=True)
class Send:
    """Append to a mailbox, all or nothing: OK, DUPLICATE, NOT_FOUND, ENDED or a refusal.

    Each part, a count and a body, becomes one envelope. A `key` that this actor accepted within
    KEY_LIFETIME gives DUPLICATE, even after its end. A `ticket` opens a request, which stays
    open until a `Reply` or the actor's end. A repeat of a keyed request shares its reply.
    """

    id: str
    channel: str
    parts: list[tuple[int, bytes]]
    key: str | None = None
    ticket: str = ""


@dataclass(slots=True)
class Spawn:
    """Create an actor whose chunk 0 is `chunk`. Answers with (OK or EXISTS, outcome of `send`).

    `send` goes to the new actor, or with `exist_ok` to the one that holds the id; where it is not
    tried its outcome is "". If a new actor's `send` is refused, nothing is created and both
    outcomes are the refusal. With `exist_ok` both are TAKEN if the holder has another name.
    With `claim` and no `start` to wait for, the committing worker owns
    the new actor, and hears `Claimed` before its mail.
    """

    id: str
    name: str
    chunk: bytes
    start: int | None = None  # Not runnable before this time.
    send: Send | None = None
    exist_ok: bool = False
    claim: bool = False


@dataclass(slots=True)
class Cancel:
    """Post to the CANCEL channel, and resume the actor if stalled: OK, NOT_FOUND or ENDED.

    Until a turn has dealt with the cancel, the actor and the children that it called start
    nothing: their jobs are not claimed, and a turn that starts work is FENCED.
    """

    id: str
    reason: bytes


@dataclass(slots=True)
class Terminate:
    """Append `chunk` and end the actor as cancelled, whoever owns it: OK, NOT_FOUND or ENDED."""

    id: str
    chunk: bytes
    reason: bytes


@dataclass(slots=True)
class Resume:
    """Make a stalled actor runnable: OK, RUNNING (it was not stalled), NOT_FOUND or ENDED."""

    id: str


@dataclass(slots=True)
class Redrive:
    """Move dead letters, oldest first and without tickets, to the back of a mailbox.

    That is their own actor's, or `to`'s. Answers with their number, NOT_FOUND, ENDED or a refusal.
    """

    id: str
    to: str | None = None


@dataclass(slots=True)
class Delete:
    """Remove an ended actor and the children it called, at any depth, with all their rows.

    Answers with the number of actors, NOT_FOUND, or RUNNING if any of them has not ended.
    A dry run answers with their uids in place of their number, as two of them may overlap.
    """

    id: str
    uid: int | None = None  # NOT_FOUND unless the id still belongs to this uid.
    dry_run: bool = False


@dataclass(slots=True)
class Expire:
    """`Delete` those of these actors that have ended, with no dead letter and no called child left.

    Answers with their number.
    """

    uids: list[int]


@dataclass(slots=True)
class Prune:
    """Remove history that replay no longer needs, oldest first. Answers with the chunks removed.

    That is each incarnation that ended before `before`, the newest aside, as a whole. It stops
    after the incarnation that takes it past `limit` chunks.
    """

    uid: int
    before: int
    limit: int = 1000
    dry_run: bool = False


@dataclass(slots=True)
class Forget:
    """Drop a reply that its client has collected or no longer wants. Answers OK."""

    id: str
    ticket: str


# The effects of a turn. `op` is the number of the operation in the turn's incarnation.


@dataclass(slots=True)
class Schedule:
    """Add a job. With `claim`, the committing worker owns it and is told so."""

    op: int
    route: str
    body: bytes
    affinity: str | None = None
    claim: bool = False


@dataclass(slots=True)
class StopJob:
    """An unclaimed job, or one of this turn, ends now as CANCELLED. Else its owner is told."""

    op: int


@dataclass(slots=True)
class Post:
    """Send from an actor. The outcome is posted as the result of `op`.

    With `ask`, an accepted or repeated send posts no result: the reply does.
    A `Spawn` here must have `send` and `exist_ok`, and stands for its `send`.
    """

    op: int
    write: Send | Spawn
    ask: bool = False


@dataclass(slots=True)
class Launch:
    """Spawn from an actor. The outcome is posted as the result of `op`.

    With `child`, only a refusal is posted now. The child's ending is posted later: OK, ERROR or
    CANCELLED, with its result as the body.
    """

    op: int
    spawn: Spawn
    child: bool


@dataclass(slots=True)
class StopChild:
    """`Cancel` the actor with this id, if it is live and is the child of `op`."""

    op: int
    id: str


@dataclass(slots=True)
class Reply:
    """Answer a request to this actor. An actor's ticket gets a result; a client's is kept."""

    ticket: str
    outcome: str
    body: bytes


@dataclass(slots=True)
class Bury:
    """Keep a message that the actor has taken as a dead letter."""

    envelope: Envelope
    reason: bytes  # UTF-8.


Effect: TypeAlias = Schedule | StopJob | Post | Launch | StopChild | Reply | Bury


@dataclass(slots=True)
class Continue:
    """Open the next incarnation with `chunk`, which becomes the base. The owner stays.

    The route goes back to the name and the version to 0. KV changes are merged into the base, jobs
    are stopped, and unread results are dropped. The rest of the mailbox is not touched.
    """

    chunk: bytes


@dataclass(slots=True)
class End:
    """Set the status and result, and give up ownership. "stalled" does no more than that.

    Any other status is the actor's end, as is `Terminate`: its jobs and called children are
    stopped, unread messages and signals become dead letters, other mail is dropped, open requests
    are answered ENDED, and its parent gets the result.
    """

    status: Literal["stalled", "completed", "failed", "cancelled"]
    result: bytes


# Only a worker may write these. All but `Join` are FENCED once it has lost its lease.


@dataclass(slots=True)
class Turn:
    """One actor's progress: OK, or FENCED unless this worker owns it and its turn is `after`.

    An accepted turn clears the actor's crashes, and promises that no later envelope of this actor
    will have a time before the receipt's `now`. An empty turn is how a timer asks for that; if
    it changes nothing it is not stored, and only this store object keeps its promise.
    It is FENCED too if a claim in `finished` is not current, though the worker keeps the actor.
    """

    uid: int
    after: int
    seen: int  # The newest position it knows of. If there are newer ones, it wakes at once.
    wake: int | None
    chunk: bytes = b""  # Becomes chunk `after + 1`, unless empty.
    waiting: bytes = b""
    # For each channel: the last position taken, and how many messages its envelope has left.
    taken: dict[str, tuple[int, int]] = field(default_factory=dict)
    read: int = 0  # How far `unread` falls.
    finished: list[tuple[Address, int]] = field(default_factory=list)  # Jobs, with their claims.
    effects: list[Effect] = field(default_factory=list)
    # KV is a base, which replay starts from, plus changes. Unless `settled` is None, the stored
    # changes and then `settled` are merged into the base, and this turn's chunk becomes `base`.
    settled: list[KvEntry] | None = None
    changes: list[KvEntry] | None = None
    custom_status: bytes | None = None
    stamp: tuple[str, int] | None = None  # A new route and version.
    ending: Continue | End | None = None
    probing: bool = False  # It has only asked for mail or for the time, so its crashes stand.
    cancel_waits: bool = False  # It knows of a cancel that it has yet to give to the code.


@dataclass(slots=True)
class Finish:
    """Remove a claimed job and post its result: OK, or FENCED.

    Like any result, it is dropped if its incarnation has ended.
    """

    address: Address
    claim: int
    outcome: str
    body: bytes


@dataclass(slots=True)
class Reschedule:
    """Count a failed attempt, clear the job's crashes, and free it after `delay`: OK, or FENCED.

    A job that was stopped meanwhile ends as CANCELLED instead, as it does whenever it is freed.
    """

    address: Address
    claim: int
    delay: int
    error: bytes


@dataclass(slots=True)
class ClearCrashes:
    """A claimed job has shown that it does not kill its worker: OK, or FENCED."""

    address: Address
    claim: int


@dataclass(slots=True)
class Release:
    """Give up one actor: OK, or FENCED. With `blame`, it counts as a crash."""

    uid: int
    blame: bool = False


@dataclass(slots=True)
class Fetch:
    """Answers with a channel's envelopes whose `last` is in (after, until], in order.

    It stops after the envelope that takes it to `size` bytes. It sees the whole commit's writes.
    """

    uid: int
    channel: str
    after: int
    until: int
    size: int
    needed: bool = True  # If not, it stops before that envelope instead, and may find none.


@dataclass(slots=True)
class Quota:
    """Limits that hold across all workers, for every route of one activity."""

    name: str
    concurrency: int | None
    rate: float | None  # Claims per second.


@dataclass(slots=True)
class Poll:
    """Collect what others did to this worker's actors and jobs, and claim due work.

    The longest due is claimed first, and comes as notices. Answers with the earliest time at which
    another poll could claim more, leaving out kinds for which it had no room; or with None.
    """

    actor_routes: frozenset[str]
    job_routes: dict[str, Quota | None]
    actors: int  # Room.
    jobs: int
    # Whether to claim one suspect, an actor before a job. Suspects are claimed in no other way.
    # It needs no room, but uses some if there is any. The job with the most crashes goes first,
    # and if it has ALONE_AT of them, no other job is claimed with it.
    suspect: bool
    patience: int = 0  # Leave actors to other workers until they have been due this long.


@dataclass(slots=True)
class Join:
    """Take a lease, free the work of dead workers, and resume stalled actors on these routes."""

    routes: list[str]
    lease: int


@dataclass(slots=True)
class Beat:
    """Renew the lease, free the work of dead workers, and drop a few expired keys and replies.

    Answers with the live workers, this one included. A worker is dead once the same expired lease
    is seen twice, or its process is known to be gone. Its jobs gain a crash, and so do those of
    its actors that had something to do.
    """

    lease: int
    load: int


@dataclass(slots=True)
class Reset:
    """Free, without blame, all of this worker's actors, and all its jobs but `keep`.

    It follows a commit whose fate is unknown, so it repeats `JobStopped` for the jobs it keeps.
    With `leave`, the lease ends too.
    """

    keep: list[Address]
    leave: bool = False


ClientWrite: TypeAlias = (
    Send | Spawn | Cancel | Terminate | Resume | Redrive | Delete | Expire | Prune | Forget
)
WorkerWrite: TypeAlias = (
    Turn | Finish | Reschedule | ClearCrashes | Release | Fetch | Poll | Join | Beat | Reset
)
Write: TypeAlias = ClientWrite | WorkerWrite
Answer: TypeAlias = str | Refusal
Outcome: TypeAlias = (
    Answer | int | list[int] | tuple[Answer, Answer] | list[Envelope] | list[WorkerRow] | None
)
