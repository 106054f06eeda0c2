"""The rows that one commit has loaded, and the changes that it has yet to store."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Any, Final, cast

from perdure.journal.codec import SEALED
from perdure.journal.hints import ANY_WORKER, EVERY_WORKER, Changes, topic
from perdure.journal.large import FRAMED, LARGE
from perdure.journal.notices import Advice, Claimed, News, Notice
from perdure.journal.rows import FALLBACK, LIVE, SUSPECT_AT, Address, Chunk, KvEntry, new_address
from perdure.journal.store import Admit
from perdure.journal.writes import Fetch, Poll
from perdure.mailbox.envelope import Envelope
from perdure.plugins.sql import changes, large, records
from perdure.plugins.sql.cache import ActorKey, RowCache
from perdure.plugins.sql.schema import ALONE, BASE, WAITED
from perdure.plugins.sql.session import Presence, Row, Session, Statement

_MOST_CACHED_BYTES: Final = 1024  # Of one actor's payloads.

# Taking locks in uid order keeps concurrent commits from deadlocking.
_ACTORS = f"""
    SELECT {records.ACTOR_COLUMNS} FROM @actors AS t WHERE t.uid IN <<
        SELECT coalesce(v.uid, (SELECT uid FROM @actors WHERE id = v.id)) FROM [uid, id]
    >> ORDER BY t.uid """
_FIRST_ACTORS: Final = _ACTORS + "{lock}"
_LATE_ACTORS: Final = _ACTORS + "{nowait}"
_JOBS: Final = f"""
    SELECT {records.JOB_STATE_COLUMNS} FROM [uid, incarnation, op] JOIN @jobs AS t
    ON <<t.uid = v.uid AND t.incarnation = v.incarnation AND t.op = v.op>> {{lock}}"""
_REPLAY_CHUNKS: Final = """
    SELECT t.uid, t.turn, t.incarnation, body
    FROM [uid, incarnation, turn] JOIN @journal AS t
    ON <<t.uid = v.uid AND t.incarnation = v.incarnation AND t.turn >= v.turn>>"""
_BASE_KV: Final = f"""
    SELECT t.uid, key, value, updated FROM [uid] JOIN @kv AS t
    ON <<t.uid = v.uid AND layer = {BASE}>>"""
_ONE_CHUNK: Final = _REPLAY_CHUNKS.replace("t.turn >= v.turn", "t.turn = v.turn")
# Hops from one channel to the next, so its cost does not depend on how much mail they hold.
_CHANNELS: Final = """
    WITH RECURSIVE c (uid, channel) AS (
        SELECT v.uid, (SELECT channel FROM @mail WHERE uid = v.uid ORDER BY channel LIMIT 1)
        FROM [uid]
        UNION ALL
        SELECT uid, (
            SELECT channel FROM @mail WHERE uid = c.uid AND channel > c.channel
            ORDER BY channel LIMIT 1
        ) FROM c WHERE channel IS NOT NULL
    )
    SELECT uid, channel, (
        SELECT last FROM @mail WHERE uid = c.uid AND channel = c.channel ORDER BY last DESC LIMIT 1
    ) FROM c WHERE channel IS NOT NULL"""

_STAMP: Final = len(records.STAMP)
_address: Final = attrgetter("address")
_rank: Final = attrgetter("rank")


class Transaction:
    """The rows in memory are the truth, and the database catches up at `flush` and `save`."""

    __slots__ = (
        "db", "cache", "worker", "admit", "presence", "leased", "poll", "new_actors", "new_jobs",
        "new_actor_bytes", "new_job_bytes", "left_new_job", "deadline", "new_values", "now", "due",
        "notices", "pending", "kv", "found", "touched", "created", "locked_late", "uids",
        "fetches", "no_jobs", "dropped_jobs", "key_times", "closed_streams", "open_requests",
        "topics", "changed_unloaded_rows",
    )  # fmt: skip

    def __init__(
        self,
        db: Session,
        cache: RowCache,
        worker: str | None,
        admit: Admit | None,
        presence: Presence,
    ) -> None:
        self.db, self.cache, self.worker = db, cache, worker
        self.admit, self.presence = admit, presence
        self.leased = False
        self.poll: Poll | None = None
        self.new_actors = self.new_jobs = 0  # Claimed as they were created.
        self.new_actor_bytes = self.new_job_bytes = 0
        self.left_new_job = False
        self.deadline: int | None = None  # The earliest that this commit has set.
        self.new_values: large.NewValues | None = None
        self.now = 0
        self.due: int | None = None
        self.notices: list[Notice] = []
        # For each statement, its rows by some key, so that a later change replaces an earlier one.
        self.pending: defaultdict[Statement, dict[Any, Row]] = defaultdict(dict)
        self.kv: dict[int, dict[str, Row]] = {}  # Unstored rows of each actor's layer of changes.
        self.found: dict[ActorKey, records.Actor | None] = {}
        self.touched: list[records.Actor] = []
        self.created: list[records.Actor] = []
        self.locked_late: list[ActorKey] = []  # Out of uid order. A retry locks these first.
        self.uids: list[int] = []  # For new actors, the next one last.
        self.fetches: list[tuple[Fetch, list[Envelope]]] = []  # With their answers.
        self.no_jobs: set[Address] = set()
        self.dropped_jobs: dict[tuple[int, int], records.JobState] = {}  # By uid and incarnation.
        self.key_times: dict[tuple[int, str], int | None] = {}
        self.closed_streams: dict[tuple[int, str], bool] = {}  # By uid and name.
        self.open_requests: dict[tuple[int, str], str] = {}  # With their `askers`.
        # Of the actors that have changed, and of the workers that have been left something to do.
        self.topics: set[int] = set()
        self.changed_unloaded_rows = False

    @property
    def worker_id(self) -> str:
        """The committing worker, for writes that only a worker gets to apply."""
        return cast(str, self.worker)

    def end(self) -> Changes:
        """Store what is left, and keep ended or large actors out of the cache."""
        self.save()
        cached = self.cache.actors
        for actor in self.touched:
            if actor.due is not None and actor.owner is None and actor.due != self.due:
                self.note_due(actor.due)
            size = len(actor.waiting) + len(actor.custom_status)
            size += len(actor.result) + len(actor.blocked_on)
            if (size > _MOST_CACHED_BYTES or actor.status not in LIVE) and actor.uid in cached:
                del cached[actor.uid], cached[actor.id]
        self.cache.trim()
        return self.changed_unloaded_rows or self.topics

    def clear_rows(self) -> None:
        """Drop the loaded rows, which must have been saved, after SQL has changed the tables."""
        self.cache.clear_rows()
        self.found.clear()
        self.touched.clear()
        self.changed_unloaded_rows = True

    def note_due(self, time: int) -> None:
        self.topics.add(ANY_WORKER)
        if self.due is None or time < self.due:
            self.due = time

    def note_job_due(self, time: int) -> None:
        self.note_due(time)
        self.topics |= EVERY_WORKER

    # Storing

    def flush(self) -> None:
        """Bring the database up to date, but for changes to the rows of existing actors."""
        pending = self.pending
        if self.created:
            # One statement for all, as two could lock their ids in different orders.
            usual = all(map(records.USUAL_ROW.__eq__, map(records.usual_row, self.created)))
            rows = pending[changes.ADD_USUAL_ACTOR if usual else changes.ADD_ACTOR]
            row_of = records.own_row if usual else records.whole_row
            for actor in self.created:
                rows[actor.uid] = row_of(actor)
                actor.note_stored(usual)
                self.topics.add(actor.topic)
            self.created.clear()
        if self.new_values is not None:
            self.new_values.store(self.db)
            self.new_values = None
        if self.kv:
            for entries in self.kv.values():
                pending[changes.PUT_KV].update((row[:3], row) for row in entries.values())
            self.kv.clear()
        for statement in sorted(pending, key=_rank):
            if rows := pending[statement]:
                self.db.change(statement, rows.values())
        pending.clear()

    def save(self) -> None:
        """Bring the database up to date."""
        for actor in self.touched:
            if actor.due is None or actor.owner is not None or not self._is_ready(actor):
                actor.lane = None
            elif actor.lane is None or actor.lane == WAITED:
                actor.lane = actor.parent_uid or ALONE
            if not actor.stored_hot:
                continue
            hot, common = records.hot_row(actor), records.common_row(actor)
            if (rare := records.rare_row(actor)) != actor.stored_rare:
                self.pending[changes.SAVE_ACTOR][actor.uid] = rare + common + hot
                actor.stored_rare = rare
            elif common == actor.stored_common:
                if hot == actor.stored_hot:
                    continue
                self.pending[changes.SAVE_HOT][actor.uid] = hot
            elif common[_STAMP:] == actor.stored_common[_STAMP:]:
                self.pending[changes.SAVE_STAMP][actor.uid] = common[:_STAMP] + hot
            else:
                self.pending[changes.SAVE_COMMON][actor.uid] = common + hot
            actor.stored_hot, actor.stored_common = hot, common
            self.topics.add(actor.topic)
            if actor.due is not None and actor.owner is not None:
                self.topics.add(topic(actor.owner))
        self.flush()

    def _is_ready(self, work: records.Actor | records.JobState) -> bool:
        return work.due is not None and work.due <= self.now and work.crashes < SUSPECT_AT

    def stored_body(self, actor: records.Actor, body: bytes, turn: int | None = None) -> bytes:
        """`body` less its large values. `turn` is its number, if it is a chunk."""
        if len(body) < LARGE and not body.startswith(FRAMED):
            return body
        values = self.new_values or large.NewValues()
        if (stored := values.take_from(actor, body, turn)) is not body:
            self.new_values = values
        return stored

    # Actors

    def actor(self, key: ActorKey) -> records.Actor | None:
        if key not in self.found:
            self.load_actors([key])
        return self.found[key]

    def load_actors(self, keys: Collection[ActorKey]) -> None:
        self.accept_actors(keys, self.request_actors(keys, late=True))

    def request_actors(self, keys: Collection[ActorKey], *, late: bool) -> Iterable[Row]:
        cached, found = self.cache.actors, self.found
        if not (missing := [key for key in keys if key not in cached and key not in found]):
            return ()
        if late:
            self.locked_late += missing
        rows = [(None, key) if isinstance(key, str) else (key, None) for key in missing]
        return self.db.query(_LATE_ACTORS if late else _FIRST_ACTORS, rows=rows)

    def accept_actors(self, keys: Collection[ActorKey], rows: Iterable[Row]) -> None:
        """Take the answer to `request_actors`, and tell this worker what it has missed."""
        cache, found = self.cache.actors, self.found
        for row in rows:
            if row[0] not in cache:
                read = cache[row[0]] = cache[row[1]] = records.read_actor(row)
                read.note_stored()
        behind = []
        for key in keys:
            if key in found:
                continue
            actor = found[key] = cache.get(key)
            if actor is not None:
                found[actor.uid] = found[actor.id] = actor
                self.touched.append(actor)
                if actor.due is not None and actor.owner is not None and actor.owner == self.worker:
                    behind.append(actor)
        if behind:
            self.give([actor for actor in behind if actor.handed])
            behind = [actor for actor in behind if actor.due is not None]
            channels = self.channels(behind)
            for actor in behind:
                actor.due = None
                self.notices.append(News(actor.uid, actor.last, channels[actor.uid], actor.unread))

    def give(self, actors: list[records.Actor]) -> list[Claimed]:
        """Make the committing worker their owner, and tell it all that replay needs."""
        if not actors:
            return []
        self.flush()
        starts = [(actor.uid, actor.incarnation, actor.base) for actor in actors]
        chunks = self.db.query(_REPLAY_CHUNKS, rows=starts)
        entries = self.db.query(_BASE_KV, rows=[(actor.uid,) for actor in actors])
        back = [
            (a.uid, a.incarnation, a.base - a.arguments_back) for a in actors if a.arguments_back
        ]
        arguments = self.db.query(_ONE_CHUNK, rows=back) if back else ()
        channels = self.channels(actors)
        claims = {}
        for actor in actors:
            last_resort = actor.handed and FALLBACK + self.worker_id in actor.declined.split()
            self.own(actor)
            actor.handed = 0
            claims[actor.uid] = Claimed(actor.public(), [], [], channels[actor.uid])
            if last_resort:
                claims[actor.uid].advice = Advice(last_resort=True)
        for uid, *chunk in sorted(chunks):
            claims[uid].chunks.append(Chunk(*chunk))
        for uid, *entry in sorted(entries):
            claims[uid].kv.append(KvEntry(*entry))
        for uid, *chunk in arguments:
            claims[uid].arguments = Chunk(*chunk)
        for actor in actors:
            if actor.large:
                claim = claims[actor.uid]
                read = filter(None, (claim.arguments, *claim.chunks))
                large.fill_in(self.db, ((actor.uid, chunk) for chunk in read))
        self.notices += claims.values()
        return [*claims.values()]

    def own(self, actor: records.Actor) -> None:
        """Make the committing worker the actor's owner. The first claim starts its timeout."""
        actor.owner, actor.due, actor.pin = self.worker, None, ""
        if actor.deadline < 0:
            actor.deadline = self.now - actor.deadline
            self.deadline = min(actor.deadline, self.deadline or actor.deadline)
            self.note_due(actor.deadline)

    def channels(self, actors: list[records.Actor]) -> dict[int, dict[str, int]]:
        """The newest position of each channel that has mail, by uid."""
        self.flush()
        channels: dict[int, dict[str, int]] = {actor.uid: {} for actor in actors}
        if uids := [(actor.uid,) for actor in actors if actor.last]:
            for uid, channel, last in self.db.query(_CHANNELS, rows=uids):
                channels[uid][channel] = last
        return channels

    def new_uid(self) -> int:
        if not self.uids:
            self.flush()
            self.accept_uids(self.db.new_uids(1))
        return self.uids.pop()

    def accept_uids(self, rows: Iterable[Row]) -> None:
        self.uids = [uid for (uid,) in rows][::-1]

    def add_actor(self, actor: records.Actor) -> None:
        self.cache.actors[actor.uid] = self.cache.actors[actor.id] = actor
        self.found[actor.uid] = self.found[actor.id] = actor
        self.touched.append(actor)
        self.created.append(actor)

    def drop_actor(self, uid: int) -> None:
        if (actor := self.found.get(uid)) is not None:
            self.topics.add(actor.topic)
        if (actor := self.cache.actors.pop(uid, None)) is not None:
            del self.cache.actors[actor.id]
            self.found[uid] = self.found[actor.id] = None

    def add_chunk(self, actor: records.Actor, body: bytes) -> None:
        actor.turn += 1
        actor.updated = self.now
        if len(body) >= LARGE or body[:1] == SEALED:  # Spares most chunks the call.
            body = self.stored_body(actor, body, actor.turn)
        row = (actor.uid, actor.incarnation, actor.turn, self.now, body)
        self.pending[changes.ADD_CHUNK][actor.uid, actor.turn] = row

    # Jobs

    def job(self, address: Address) -> records.JobState | None:
        if (job := self.cache.jobs.get(address)) is not None or address in self.no_jobs:
            return job
        self.flush()
        self.accept_jobs(self.request_jobs([address]))
        return self.cache.jobs.get(address)

    def request_jobs(self, addresses: Iterable[Address]) -> Iterable[Row]:
        if not (missing := [address for address in addresses if address not in self.cache.jobs]):
            return ()
        self.no_jobs.update(missing)  # Until the answer shows otherwise.
        return self.db.query(_JOBS, rows=missing)

    def accept_jobs(self, rows: Iterable[Row]) -> list[records.JobState]:
        """Take rows of JOB_STATE_COLUMNS, read since the last flush."""
        jobs = [records.JobState(new_address(row[:3]), *row[3:]) for row in rows]
        addresses = [*map(_address, jobs)]
        self.cache.jobs.update(zip(addresses, jobs, strict=True))
        self.no_jobs.difference_update(addresses)
        return jobs

    def cache_job(self, job: records.JobState) -> None:
        self.cache.jobs[job.address] = job
        self.no_jobs.discard(job.address)

    def drop_job(self, address: Address) -> None:
        self.dropped_jobs[address[:2]] = self.cache.jobs.pop(address)
        self.no_jobs.add(address)
        self.pending[changes.DROP_JOB][address] = address

    def select_jobs(self, condition: str, *params: Any) -> list[records.JobState]:
        self.flush()
        sql = f"SELECT {records.JOB_STATE_COLUMNS} FROM @jobs AS t WHERE {condition}"
        return sorted(self.accept_jobs(self.db.query(sql, *params)), key=_address)

    def save_job(self, job: records.JobState) -> None:
        if job.due is not None:
            self.topics |= EVERY_WORKER if job.owner is None else {topic(job.owner)}
        job.lane = (job.lane or ALONE) if job.owner is None and self._is_ready(job) else None
        self.pending[changes.SAVE_JOB][job.address] = records.job_state_row(job) + job.address
