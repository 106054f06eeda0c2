"""The reads of the store contract."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeVar, get_args

from perdure.journal import rows as r
from perdure.journal.errors import StoreError
from perdure.journal.generics import T
from perdure.journal.large import LARGE
from perdure.journal.notices import Answered
from perdure.journal.progress import Growth, StepRow, StreamPage, StreamRow
from perdure.journal.store import Table
from perdure.journal.survey import Question
from perdure.mailbox.envelope import Envelope
from perdure.plugins.sql import audit, large, listing, progress_reads, quotas, transfer
from perdure.plugins.sql.database import Database
from perdure.plugins.sql.records import JOB_COLUMNS, read_job
from perdure.plugins.sql.rules.mail import ENVELOPE_COLUMNS
from perdure.plugins.sql.schema import BASE, BY_STATUS, CHANGES, IS_MESSAGE
from perdure.plugins.sql.session import Row, Session, scalar
from perdure.plugins.sql.survey import answer
from perdure.plugins.sql.workers import live_workers

B = TypeVar("B", r.Chunk, Envelope)

_ALL: Final = 2**31 - 1
_FEW_TURNS: Final = 16
_SHORT_JOURNALS: Final = f"""
    SELECT t.uid, t.turn, t.incarnation, CASE WHEN length(body) < {LARGE}
        AND (SELECT large FROM @actors WHERE uid = t.uid) = 0 THEN body END
    FROM [uid, incarnation, turn, last] JOIN @journal AS t
    ON <<t.uid = v.uid AND t.incarnation = v.incarnation AND t.turn BETWEEN v.turn AND v.last>>"""
_KV: Final = "SELECT key, value, updated FROM @kv AS t WHERE uid = ? AND key >= ? AND layer = "
_BASE_KV: Final = f"{_KV}{BASE} ORDER BY key LIMIT ?"
_CHANGED_KV: Final = f"{_KV}{CHANGES} AND value IS NOT NULL ORDER BY key LIMIT ?"
_UNCHANGED_KV: Final = f"""{_KV}{BASE}
    AND (SELECT 1 FROM @kv WHERE uid = t.uid AND layer = {CHANGES} AND key = t.key) IS NULL
    ORDER BY key LIMIT ?"""


class Reads:
    database: Database

    def _read(self, read: Callable[[Session], T]) -> T:
        self.database.require_open()
        return self.database.read(read)

    def _rows(self, sql: str, *params: Any, rows: Sequence[Row] | None = None) -> list[Row]:
        return self._read(lambda db: list(db.query(sql, *params, rows=rows)))

    def _filled(self, uid: int, make: Callable[[Row], B], sql: str, *params: Any) -> list[B]:
        """Rows of one actor, with their large values."""

        def read(db: Session) -> list[B]:
            found = [make(row) for row in db.query(sql, *params)]
            large.fill_in(db, ((uid, each) for each in found))
            return found

        return self._read(read)

    def now(self) -> int:
        return self.database.now()

    def actors(self, filter: r.Filter) -> list[r.ActorRow]:
        return self._read(lambda db: listing.actors(db, filter))

    def search(self, filter: r.Filter, scan: int) -> tuple[list[r.ActorRow], r.Filter | None]:
        return self._read(lambda db: listing.search(db, filter, scan))

    def count(self, filter: r.Filter, scan: int) -> tuple[int, r.Filter | None]:
        return self._read(lambda db: listing.count(db, filter, scan))

    def journal(
        self, uid: int, incarnation: int, first: int = 0, last: int = 2**62
    ) -> list[r.Chunk]:
        sql = """SELECT turn, incarnation, body FROM @journal
            WHERE uid = ? AND incarnation = ? AND turn BETWEEN ? AND ? ORDER BY turn"""
        return self._filled(uid, lambda row: r.Chunk(*row), sql, uid, incarnation, first, last)

    def short_journals(self, spans: Sequence[tuple[int, int, int, int]]) -> list[list[r.Chunk]]:
        short = [span for span in spans if span[3] - span[2] < _FEW_TURNS]
        rows = self._rows(_SHORT_JOURNALS, rows=short) if short else []
        found: dict[int, list[r.Chunk]] = {uid: [] for uid, *_ in spans}
        too_large = {uid for uid, *_, body in rows if body is None}
        for uid, *chunk in sorted(row for row in rows if row[0] not in too_large):
            found[uid].append(r.Chunk(*chunk))
        return [*found.values()]

    def kv(
        self, uid: int, *, start: str = "", limit: int | None = None, base: bool = False
    ) -> list[r.KvEntry]:
        def read(db: Session) -> list[Row]:
            parts = [_BASE_KV] if base else [_UNCHANGED_KV, _CHANGED_KV]
            pages = [db.query(sql, uid, start, _ALL if limit is None else limit) for sql in parts]
            return sorted(row for page in pages for row in page)

        return [r.KvEntry(*row) for row in self._read(read)[:limit]]

    def unread(self, uid: int) -> dict[str, int]:
        sql = f"""SELECT channel, CAST(sum(count) AS bigint) FROM @mail
            WHERE uid = ? AND {IS_MESSAGE} GROUP BY channel ORDER BY channel"""
        return dict(self._rows(sql, uid))

    def mail(self, uid: int, channel: str, limit: int) -> list[Envelope]:
        sql = f"""SELECT {ENVELOPE_COLUMNS} FROM @mail WHERE uid = ? AND channel = ?
            ORDER BY last LIMIT ?"""
        return self._filled(uid, lambda row: Envelope(*row), sql, uid, channel, limit)

    def dead_letters(self, uid: int, after: int, limit: int) -> list[r.DeadRow]:
        sql = """SELECT channel, last, count, time, body, ticket, reason, buried, redrivable
            FROM @dead_letters WHERE uid = ? AND last > ? ORDER BY last LIMIT ?"""

        def read(db: Session) -> list[r.DeadRow]:
            rows = [*db.query(sql, uid, after, limit)]
            letters = zip(large.filled(db, uid, (row[:6] for row in rows)), rows, strict=True)
            return [r.DeadRow(letter, row[6], row[7], bool(row[8])) for letter, row in letters]

        return self._read(read)

    def jobs(self, uid: int, limit: int) -> list[r.Job]:
        sql = f"SELECT {JOB_COLUMNS} FROM @jobs AS t WHERE uid = ? ORDER BY incarnation, op LIMIT ?"
        return [read_job(row) for row in self._rows(sql, uid, limit)]

    def holdups(self, waiting: Sequence[tuple[str, str, bool]]) -> list[r.Holdup]:
        def read(db: Session) -> Iterator[r.Holdup]:
            for name, group, is_actor in waiting:
                yield from quotas.holdups(db, "actors" if is_actor else "jobs", name, group)

        return self._read(lambda db: [*read(db)])

    def stream(self, id: str, name: str, after: int) -> StreamPage | None:
        return self._read(lambda db: progress_reads.stream(db, id, name, after))

    def streams(self, uid: int, after: str, limit: int) -> list[StreamRow]:
        return self._read(lambda db: progress_reads.streams(db, uid, after, limit))

    def growth(self, uid: int, after: int) -> list[Growth]:
        return self._read(lambda db: progress_reads.growth(db, uid, after))

    def steps(self, address: r.Address, key: str) -> list[StepRow]:
        return self._read(lambda db: progress_reads.steps(db, address, key))

    def step_keys(self, address: r.Address, limit: int) -> list[tuple[str, int]]:
        return self._read(lambda db: progress_reads.step_keys(db, address, limit))

    def replies(self, requests: Sequence[tuple[str, str]]) -> list[Answered]:
        # "+ 0" keeps a planner off the index of all answered requests.
        sql = """SELECT v.id, v.ticket, outcome, body FROM [id, ticket] JOIN @requests AS t
            ON <<t.uid = (SELECT uid FROM @actors WHERE id = v.id) AND t.ticket = v.ticket>>
            WHERE answered + 0 IS NOT NULL"""
        return [Answered(*row) for row in self._rows(sql, rows=requests)]

    def workers(self) -> list[r.WorkerRow]:
        return self._read(lambda db: live_workers(db, self.database.presence, db.now()))

    def stats(self) -> r.Stats:
        return self._read(self._stats)

    def _stats(self, db: Session) -> r.Stats:
        count = f"SELECT count(*) FROM @actors WHERE status = ? AND {BY_STATUS}"
        total = "SELECT CAST(coalesce(sum(count), 0) AS bigint) FROM"
        return r.Stats(
            actors={status: scalar(db.query(count, status)) for status in get_args(r.Status)},
            unread=scalar(db.query(f"{total} @mail WHERE {IS_MESSAGE}")),
            dead_letters=scalar(db.query(f"{total} @dead_letters")),
            activities=scalar(db.query("SELECT count(*) FROM @jobs")),
            workers=len(live_workers(db, self.database.presence, db.now())),
        )

    def survey(self, question: Question[T]) -> T:
        found: T = self._read(lambda db: answer(question, db))
        return found

    def check(self) -> list[str]:
        self.database.require_open()
        if damage := self.database.damage():
            return damage
        with self.database.snapshot() as db:
            return audit.broken_invariants(db)

    def dump(self) -> Iterator[Table]:
        self.database.require_open()
        with self.database.snapshot() as db:
            if workers := live_workers(db, self.database.presence, db.now()):
                names = ", ".join(worker.id for worker in workers)
                raise StoreError(f"The store has live workers ({names}). Stop them first.")
            yield from transfer.dump(db)
