"""The answers to `Store.survey`. Each walks an index, and stops after so many rows."""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from operator import itemgetter
from typing import Any, Final, NamedTuple

from perdure.journal import survey as s
from perdure.journal.codec import SEALED
from perdure.journal.rows import Job
from perdure.journal.survey import MOST, Page, Window
from perdure.mailbox.envelope import Envelope
from perdure.plugins.sql import large
from perdure.plugins.sql.records import JOB_COLUMNS, read_job
from perdure.plugins.sql.schema import (
    CHANGES,
    IS_MESSAGE,
    NEW,
    NOT_READY,
    PARKED,
    READY,
    SUSPECT,
    TROUBLED,
)
from perdure.plugins.sql.session import Row, Session, scalar

RETRYING: Final = "attempt > 1"  # As its partial index spells it.

_MOST_ROUTES: Final = 200
_MOST_TROUBLES: Final = 1000
_MOST_PUT_OFF: Final = 500
_PAGE_BYTES: Final = 8 << 20
_JOB_KEY: Final = "uid, incarnation, op"
# Jobs whose group has reached its rate are put off, among those that wait to be retried.
_PUT_OFF: Final = f"""FROM (
    SELECT {_JOB_KEY}, attempt, group_name FROM @jobs WHERE route = ? AND {NOT_READY}
    ORDER BY pin, due LIMIT {_MOST_PUT_OFF}) AS later WHERE attempt = 1"""


@singledispatch
def answer(question: s.Question[Any], db: Session) -> Any:
    raise TypeError(question)


class _Part(NamedTuple):
    """Some of a list's rows."""

    sql: str  # From FROM to the end of ORDER BY.
    params: tuple[Any, ...] = ()


def _page(db: Session, columns: str, parts: Sequence[_Part], window: Window) -> Page[Row]:
    skip, most = window.skip, window.skip + MOST
    rows: list[Row] = []
    counting = "SELECT count(*) FROM (SELECT 1 {} LIMIT ?) AS counted"
    answers = [db.query(counting.format(sql), *params, most + 1) for sql, params in parts]
    counts = [*map(scalar, answers)]
    for (sql, params), count in zip(parts, counts, strict=True):
        if skip < count and (room := window.limit - len(rows)):
            rows += db.query(f"SELECT {columns} {sql} LIMIT ? OFFSET ?", *params, room, skip)
        skip = max(skip - count, 0)
    return Page(rows, min(sum(counts), most), sum(counts) > most, window)


def _hops(table: str, column: str, where: str) -> str:
    """Defines `c`, the first values of an indexed column, by hopping from each to the next."""
    first = f"SELECT {column} FROM @{table} WHERE {where} {{}} ORDER BY {column} LIMIT 1"
    return f"""WITH RECURSIVE c (value, number) AS (
        SELECT ({first.format("")}), 1
        UNION ALL SELECT ({first.format(f"AND {column} > c.value")}), number + 1
        FROM c WHERE value IS NOT NULL AND number < ?)"""


def _distinct(
    db: Session, table: str, column: str, where: str, *params: Any, limit: int = _MOST_ROUTES
) -> list[Any]:
    sql = f"{_hops(table, column, where)} SELECT value FROM c WHERE value IS NOT NULL"
    return [value for (value,) in db.query(sql, *params, *params, limit)]


# Work that waits


def _table(queue: s.Queue) -> str:
    return "jobs" if queue.is_job else "actors"


def _dead_owners(db: Session, table: str, workers: frozenset[str]) -> list[str]:
    return [id for id in _distinct(db, table, "owner", "owner IS NOT NULL") if id not in workers]


@answer.register
def _queues(question: s.Queues, db: Session) -> list[s.Queue]:
    def routes(table: str, where: str, *params: Any) -> Iterator[str]:
        sql = f"SELECT DISTINCT route FROM (SELECT route FROM @{table} WHERE {where} LIMIT ?) AS t"
        return map(itemgetter(0), db.query(sql, *params, MOST))

    found = {s.Queue(True, route, "declined") for route in routes("jobs", PARKED)}
    for is_job, table in ((False, "actors"), (True, "jobs")):
        for where in (READY, NOT_READY, SUSPECT):
            found.update(s.Queue(is_job, each) for each in _distinct(db, table, "route", where))
        for owner in _dead_owners(db, table, question.workers):
            found.update(s.Queue(is_job, each) for each in routes(table, "owner = ?", owner))
    return sorted(found)


def _levels(db: Session, queue: s.Queue) -> Iterator[_Part]:
    """A condition for each pin and priority that has new work."""
    table, where = _table(queue), f"{READY} AND route = ?"
    for pin in _distinct(db, table, "pin", where, queue.route) if queue.is_job else [NEW]:
        for priority in _distinct(db, table, "priority", f"{where} AND pin = ?", queue.route, pin):
            yield _Part(f"{where} AND pin = ? AND priority = ?", (queue.route, pin, priority))


@answer.register
def _groups(question: s.Groups, db: Session) -> list[str]:
    queue, limit = question.queue, question.limit
    if not scalar(db.query("SELECT count(*) FROM @quotas WHERE name = ?", question.name)):
        return []
    found: set[str] = set()
    for where, params in _levels(db, queue):
        found.update(_distinct(db, _table(queue), "group_name", where, *params, limit=limit))
    if queue.is_job:
        found.update(name for (name,) in db.query(f"SELECT group_name {_PUT_OFF}", queue.route))
    return sorted(found)[:limit]


def _parts_of(db: Session, queue: s.Queue, workers: frozenset[str]) -> Iterator[_Part]:
    table, route = _table(queue), (queue.route,)
    rows = f"FROM @{table} WHERE"
    if queue.state == "declined":
        yield _Part(f"{rows} {PARKED} AND route || '' = ? ORDER BY due", route)
    elif queue.state == "new":
        test, group = ("", ()) if queue.group is None else ("AND group_name = ?", (queue.group,))
        for where, params in _levels(db, queue):
            yield _Part(f"{rows} {where} {test} ORDER BY group_name, lane, due", params + group)
        if queue.is_job:
            yield _Part(f"{_PUT_OFF} {test}", route + group)
    else:
        order = "ORDER BY pin, priority, group_name, lane, due"
        yield _Part(f"{rows} route = ? AND {READY} {order}", route)
        for where in (SUSPECT, NOT_READY):
            yield _Part(f"{rows} route = ? AND {where} ORDER BY pin, due", route)
        for owner in _dead_owners(db, table, workers):
            yield _Part(f"{rows} owner = ? AND route = ? ORDER BY due", (owner, *route))


@answer.register
def _queued_actors(question: s.QueuedActors, db: Session) -> Page[str]:
    parts = [*_parts_of(db, question.queue, question.workers)]
    return _page(db, "id", parts, question.window).map(itemgetter(0))


@answer.register
def _queued_jobs(question: s.QueuedJobs, db: Session) -> Page[Job]:
    return _job_page(db, [*_parts_of(db, question.queue, question.workers)], question.window)


@answer.register
def _jobs(question: s.Jobs, db: Session) -> Page[Job]:
    rows, by_key = "FROM @jobs WHERE", f"ORDER BY {_JOB_KEY}"
    if question.retrying is not None:
        parts = [_Part(f"{rows} {RETRYING} AND route = ? {by_key}", (question.retrying,))]
    elif question.uid is not None:
        tests = ("attempt + 0 > 1", "attempt = 1")
        parts = [_Part(f"{rows} uid = ? AND {test} {by_key}", (question.uid,)) for test in tests]
    else:
        retrying = _Part(f"{rows} {RETRYING} ORDER BY route, {_JOB_KEY}")
        parts = [retrying, _Part(f"{rows} attempt = 1 {by_key}")]
    return _job_page(db, parts, question.window)


def _job_page(db: Session, parts: Sequence[_Part], window: Window) -> Page[Job]:
    page = _page(db, _JOB_KEY, parts, window)
    sql = f"""SELECT {JOB_COLUMNS} FROM [{_JOB_KEY}] JOIN @jobs AS t
        ON <<t.uid = v.uid AND t.incarnation = v.incarnation AND t.op = v.op>>"""
    jobs = {row[:3]: read_job(row) for row in (db.query(sql, rows=page.rows) if page.rows else ())}
    return page.map(jobs.__getitem__)


@answer.register
def _retrying_routes(question: s.RetryingRoutes, db: Session) -> list[str]:
    return _distinct(db, "jobs", "route", RETRYING)


# Actors


@answer.register
def _holders(question: s.Holders, db: Session) -> Page[s.Holder]:
    table, column = ("dead_letters", "dead") if question.dead else ("mail", "unread")
    sql = f"""{_hops(table, "uid", "true")} SELECT t.id, t.name, t.status, t.{column}
        FROM c AS v JOIN @actors AS t ON <<t.uid = v.value>>"""
    rows = [*db.query(sql, MOST + 1)]
    found = sorted((row for row in rows[:MOST] if row[3]), key=itemgetter(3), reverse=True)
    return Page([s.Holder(*row) for row in found], len(found), len(rows) > MOST)


@answer.register
def _troubles(question: s.Troubles, db: Session) -> Page[s.Trouble]:
    sql = f"""SELECT t.id, t.name, t.updated, t.result FROM (
        SELECT uid FROM (
            SELECT uid, updated FROM @actors WHERE status = ? AND {TROUBLED}
            ORDER BY uid DESC LIMIT {MOST}
        ) AS newest ORDER BY updated DESC LIMIT {_MOST_TROUBLES + 1}
    ) AS v JOIN @actors AS t ON <<t.uid = v.uid>>"""
    rows = sorted(db.query(sql, question.status), key=itemgetter(2), reverse=True)
    found = [s.Trouble(*row) for row in rows[:_MOST_TROUBLES]]
    return Page(found, len(found), len(rows) > len(found))


@answer.register
def _names(question: s.Names, db: Session) -> list[str]:
    sql = "SELECT DISTINCT name FROM (SELECT name FROM @actors ORDER BY uid {} LIMIT ?) AS t"
    return sorted({name for end in ("ASC", "DESC") for (name,) in db.query(sql.format(end), MOST)})


# One actor


@answer.register
def _chunks(question: s.Chunks, db: Session) -> s.Outline:
    key = question.uid, question.incarnation
    rows = "FROM @journal WHERE uid = ? AND incarnation = ? ORDER BY turn"
    ends = [db.query(f"SELECT turn {rows} {end}", *key) for end in ("LIMIT 2", "DESC LIMIT 1")]
    bodies: list[bytes] = [*map(itemgetter(0), db.query(f"SELECT body {rows}", *key))]
    sizes = {}
    if bodies and min(bodies).startswith(SEALED):
        for index, body in enumerate(bodies):
            if body.startswith(SEALED) and (apart := large.apart(body))[1]:
                bodies[index], sizes[index] = apart
    return s.Outline(bodies, sizes, [turn for end in ends for (turn,) in end])


_SOURCES: Final = {  # The table, its condition, and its columns for the channel and the reason.
    "unread": ("mail", IS_MESSAGE, "channel", "NULL"),
    "dead": ("dead_letters", "true", "channel", "reason"),
    "stream": ("stream_items", "name = ? AND retracted = 0 AND retracts = ''", "name", "NULL"),
}


@answer.register
def _lines(question: s.Lines, db: Session) -> Page[s.Line]:
    table, where, channel, reason = _SOURCES[question.source]
    uid, position, (skip, limit) = question.uid, question.position, question.window
    rows = f"FROM @{table} WHERE uid = ? AND {where}"
    params = (uid, question.stream) if question.source == "stream" else (uid,)
    totals = db.query(f"SELECT CAST(coalesce(sum(count), 0) AS bigint) {rows}", *params)
    spans = f"""SELECT channel, last, count, CAST(through AS bigint) FROM (
        SELECT channel, last, count, sum(count) OVER (ORDER BY last) AS through FROM (
            SELECT {channel} AS channel, last, count {rows} AND last >= ? ORDER BY last LIMIT ?
        ) AS front) AS numbered WHERE through > ? AND through - count < ? ORDER BY last"""
    read = f"SELECT time, body, {reason} {rows} AND {channel} = ? AND last = ?"
    found, room = [], _PAGE_BYTES
    window = position or 0, skip + limit, skip, skip + limit
    for name, end, count, through in [*db.query(spans, *params, *window)]:
        first = end - count + 1 + max(skip - (through - count), 0)
        last = end - max(through - skip - limit, 0)
        if position is not None:
            if position < first:
                break
            first = last = position
        [(time, body, why)] = db.query(read, *params, name, end)
        run = Envelope(name, end, count, time, body if room > 0 else b"")
        room -= large.size_of(body)
        large.fill_in(db, [(uid, run)])
        found.append(s.Line(name, first, last, end, time, run.body, why or b""))
    return Page(found, scalar(totals), False, question.window)


@answer.register
def _keys(question: s.Keys, db: Session) -> Page[str]:
    rows = f"""FROM @kv AS t WHERE uid = ? AND substr(key, 1, length(?)) = ? AND length(value) > 0
        AND (layer = {CHANGES} OR
            (SELECT 1 FROM @kv WHERE uid = t.uid AND layer = {CHANGES} AND key = t.key) IS NULL)"""
    params, (skip, limit) = (question.uid, question.prefix, question.prefix), question.window
    total = db.query(f"SELECT count(*) {rows}", *params)
    keys = db.query(f"SELECT key {rows} ORDER BY key LIMIT ? OFFSET ?", *params, limit, skip)
    return Page([key for (key,) in keys], scalar(total), False, question.window)


@answer.register
def _steps(question: s.Steps, db: Session) -> Page[s.SavedStep]:
    sql = "FROM @steps WHERE uid = ? ORDER BY incarnation DESC, op DESC, number DESC"
    page = _page(db, "incarnation, op, key, time", [_Part(sql, (question.uid,))], question.window)
    return page.map(s.SavedStep._make)
