"""Reading streams and steps."""

from typing import Final

from perdure.journal.progress import Growth, ItemsRow, StepRow, StreamPage, StreamRow
from perdure.journal.rows import Address
from perdure.plugins.sql.records import ACTOR_COLUMNS, read_actor
from perdure.plugins.sql.rules.streams import read_runs
from perdure.plugins.sql.session import Session

_PAGE_ROWS: Final = 500
_PAGE_BYTES: Final = 1 << 20

_UID: Final = "(SELECT uid FROM @actors WHERE id = ?)"
_AFTER: Final = f"FROM @stream_items WHERE uid = {_UID} AND name = ? AND retracted = 0 AND last > ?"
# Weighs a page of rows first, so that no body past the size limit is read.
_ITEMS: Final = f"""
    SELECT last, count, time, body, retracts {_AFTER} AND last <= (
        SELECT max(last) FROM (
            SELECT last, size, sum(size) OVER (ORDER BY last ROWS UNBOUNDED PRECEDING) AS total
            FROM (
                SELECT last, length(body) + length(retracts) AS size {_AFTER}
                ORDER BY last LIMIT {_PAGE_ROWS}
            ) AS page
        ) AS weighed WHERE total - size < {_PAGE_BYTES}
    ) ORDER BY name, last"""
_STATE: Final = f"""
    SELECT {ACTOR_COLUMNS},
        (SELECT closed FROM @streams WHERE uid = t.uid AND name = ?),
        (SELECT pruned FROM @streams WHERE uid = t.uid AND name = ?),
        (SELECT last FROM @stream_items WHERE uid = t.uid AND name = ? AND retracted = 0
            ORDER BY name DESC, last DESC LIMIT 1)
    FROM @actors AS t WHERE id = ?"""
_NEXT_NAME: Final = """
    SELECT name FROM @stream_items WHERE uid = {} AND name > {} AND retracted = 0
    ORDER BY name LIMIT 1"""
_NAMES: Final = f"""
    WITH RECURSIVE c (uid, name, number) AS (
        SELECT uid, ({_NEXT_NAME.format("v.uid", "v.name")}), number FROM [uid, name, number]
        UNION ALL
        SELECT uid, ({_NEXT_NAME.format("c.uid", "c.name")}), number - 1
        FROM c WHERE name IS NOT NULL AND number > 1
    )
    SELECT name, (
        SELECT last FROM @stream_items WHERE uid = c.uid AND name = c.name AND retracted = 0
        ORDER BY name DESC, last DESC LIMIT 1
    ) FROM c WHERE name IS NOT NULL"""
_NOTED: Final = """
    SELECT name, pruned, closed FROM @streams WHERE uid = ? AND name > ? ORDER BY name LIMIT ?"""
_GROWTH: Final = "SELECT name, last, count FROM @stream_items WHERE uid = ? AND last > ?"
_OF_JOB: Final = "FROM @steps WHERE uid = ? AND incarnation = ? AND op = ?"
_FROM_KEY: Final = f"{_OF_JOB} AND number >= (SELECT number {_OF_JOB} AND key = ?)"
_STEPS: Final = f"""
    SELECT key, body {_FROM_KEY} AND number <= (
        SELECT max(number) FROM (
            SELECT number, size, sum(size) OVER (ORDER BY number ROWS UNBOUNDED PRECEDING) AS total
            FROM (
                SELECT number, length(body) AS size {_FROM_KEY} ORDER BY number LIMIT {_PAGE_ROWS}
            ) AS page
        ) AS weighed WHERE total - size < {_PAGE_BYTES}
    ) ORDER BY number"""


def stream(db: Session, id: str, name: str, after: int) -> StreamPage | None:
    states = db.query(_STATE, name, name, name, id)
    found = db.query(_ITEMS, id, name, after, id, name, after)
    rows = [
        ItemsRow(last, count, time, body, read_runs(runs) if runs else ())
        for last, count, time, body, runs in found
    ]
    for *actor, closed, pruned, newest in states:
        is_last = (newest or 0) <= (rows[-1].last if rows else after)
        return StreamPage(read_actor((*actor,)).public(), rows, is_last, bool(closed), pruned or 0)
    return None


def streams(db: Session, uid: int, after: str, limit: int) -> list[StreamRow]:
    rows = db.query(_NOTED, uid, after, limit)
    noted = {name: StreamRow(name, pruned, bool(closed)) for name, pruned, closed in rows}
    for name, last in db.query(_NAMES, rows=[(uid, after, limit)]):
        noted[name] = StreamRow(name, last, name in noted and noted[name].closed)
    return sorted(noted.values())[:limit]


def growth(db: Session, uid: int, after: int) -> list[Growth]:
    found: dict[str, Growth] = {}
    for name, last, count in db.query(_GROWTH, uid, after):
        _, newest, offsets = found.get(name, (name, 0, 0))
        found[name] = Growth(name, max(last, newest), offsets + count)
    return sorted(found.values())


def steps(db: Session, address: Address, key: str) -> list[StepRow]:
    return [StepRow(*row) for row in db.query(_STEPS, *(*address, *address, key) * 2)]


def step_keys(db: Session, address: Address, limit: int) -> list[tuple[str, int]]:
    sql = f"SELECT key, time {_OF_JOB} ORDER BY number DESC LIMIT ?"
    return [(key, time) for key, time in db.query(sql, *address, limit)][::-1]
