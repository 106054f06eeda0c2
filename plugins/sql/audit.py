"""What must be true of a store between commits."""

from typing import Final

from perdure.journal.rows import LIVE, SUSPECT_AT
from perdure.plugins.sql import large, schema
from perdure.plugins.sql.schema import BASE, CHANGES, HELD, IS_MESSAGE, PAUSED, PINNED, READY
from perdure.plugins.sql.session import Session

_EXAMPLES: Final = 20

_CHUNKS = "FROM @journal WHERE uid = a.uid"
_MAIL = "FROM @mail WHERE uid = a.uid"
_JOBS = "FROM @jobs WHERE uid = a.uid"
_MISQUEUED = f"{READY} AND (owner IS NOT NULL OR due IS NULL OR crashes >= {SUSPECT_AT})"

# What is wrong with an actor `a`, and how to tell.
_ACTOR_FAULTS: Final = {
    "has an unknown status": f"status NOT IN {(*LIVE, 'completed', 'failed', 'cancelled')}",
    "has a gap in its journal": f"""
        turn - oldest + 1 <> (SELECT count(*) {_CHUNKS} AND turn BETWEEN a.oldest AND a.turn)""",
    "has chunks outside its journal": f"""
        EXISTS (SELECT 1 {_CHUNKS} AND (turn > a.turn OR incarnation > a.incarnation))
        OR (SELECT count(*) {_CHUNKS} AND turn < a.oldest) > 1""",
    "lacks the chunk that has its arguments": f"""arguments_back > 0 AND NOT EXISTS (
        SELECT 1 {_CHUNKS} AND incarnation = a.incarnation AND turn = a.base - a.arguments_back)""",
    "lacks the chunk at which replay begins": f"""
        NOT EXISTS (SELECT 1 {_CHUNKS} AND incarnation = a.incarnation AND turn = a.base)""",
    "has an unread count that differs from its mailbox": f"""
        unread <> (SELECT coalesce(sum(count), 0) {_MAIL} AND {IS_MESSAGE})""",
    "has mail at a position or time that it never gave out": f"""
        EXISTS (SELECT 1 {_MAIL} AND (last > a.last OR count < 1 OR time > a.clock))""",
    "has a dead letter count that differs from its dead letters": """
        dead <> (SELECT coalesce(sum(count), 0) FROM @dead_letters WHERE uid = a.uid)""",
    "has a job count that differs from its jobs": f"jobs <> (SELECT count(*) {_JOBS})",
    "has a job that outlived its incarnation without being stopped": f"""
        EXISTS (SELECT 1 {_JOBS} AND stopped = 0
            AND (incarnation <> a.incarnation OR a.status NOT IN {LIVE}))""",
    "has a child count that differs from its live children": f"""
        children <> (
            SELECT count(*) FROM @actors WHERE parent_uid = a.uid AND status || '' IN {LIVE})""",
    "has KV changes that it would never merge": f"""
        kv_changes = 0 AND EXISTS (SELECT 1 FROM @kv WHERE uid = a.uid AND layer = {CHANGES})""",
    "has a deleted key in the base of its KV": f"""
        EXISTS (SELECT 1 FROM @kv WHERE uid = a.uid AND layer = {BASE} AND value IS NULL)""",
    "has ended but still has mail": f"status NOT IN {LIVE} AND EXISTS (SELECT 1 {_MAIL})",
    "has ended but still has open requests": f"""
        status NOT IN {LIVE}
        AND EXISTS (SELECT 1 FROM @requests WHERE uid = a.uid AND answered IS NULL)""",
    "is not running but is owned or due": """
        status <> 'running' AND (owner IS NOT NULL OR due IS NOT NULL)""",
    "would not be claimed when it wakes": """
        status = 'running' AND owner IS NULL AND coalesce(due, -1) <> coalesce(wake, -1)""",
    "is owned by a worker that has no lease": """
        owner IS NOT NULL AND owner NOT IN (SELECT id FROM @workers)""",
    "has stream items at an offset that it never gave out": """
        EXISTS (SELECT 1 FROM @stream_items WHERE uid = a.uid AND last > a.emitted)""",
    "is in a queue though it cannot be claimed": _MISQUEUED,
    "has ended but still counts against a limit or has a deadline": f"""
        status NOT IN {LIVE} AND (quota IS NOT NULL OR deadline <> 0)""",
}
_JOB_FAULTS: Final = {
    "would never be claimed": "owner IS NULL AND (due IS NULL OR stopped = 1)",
    "is owned by a worker that has no lease": """
        owner IS NOT NULL AND owner NOT IN (SELECT id FROM @workers)""",
    "is pinned to a worker that does not hold its affinity key": f"""
        {PINNED} AND pin NOT IN ('{PAUSED}', '{HELD}') AND declined = '' AND NOT EXISTS (
            SELECT 1 FROM @affinities WHERE affinity = j.affinity AND worker = j.pin)""",
    "is offered to a worker that has no lease": f"""
        {PINNED} AND pin NOT IN ('{PAUSED}', '{HELD}') AND declined <> ''
        AND pin NOT IN (SELECT id FROM @workers)""",
    "is held though no job of its group is running": f"""
        pin = '{HELD}' AND group_name NOT IN (
            SELECT group_name FROM @jobs WHERE quota IS NOT NULL)""",
    "is paused though no cancel is pending": f"""
        pin = '{PAUSED}' AND (SELECT cancelling FROM @actors WHERE uid = j.uid) = 0""",
    "is in a queue though it cannot be claimed": _MISQUEUED,
    "counts against a limit though it is not claimed": "owner IS NULL AND quota IS NOT NULL",
    "has no actor": "stopped = 0 AND NOT EXISTS (SELECT 1 FROM @actors WHERE uid = j.uid)",
}


def broken_invariants(db: Session) -> list[str]:
    """The first few cases of each kind."""
    found: list[str] = []
    for fault, test in _ACTOR_FAULTS.items():
        rows = db.query(f"SELECT id FROM @actors AS a WHERE {test} LIMIT {_EXAMPLES}")
        found += (f"Actor {id!r} {fault}." for (id,) in rows)
    for fault, test in _JOB_FAULTS.items():
        rows = db.query(f"SELECT op, actor_id FROM @jobs AS j WHERE {test} LIMIT {_EXAMPLES}")
        found += (f"Job {op} of actor {id!r} {fault}." for op, id in rows)
    astray = """SELECT DISTINCT id FROM @labels AS t WHERE NOT EXISTS (
        SELECT 1 FROM @actors WHERE uid = t.uid AND id = t.id AND labels <> '')"""
    for (id,) in db.query(f"{astray} LIMIT {_EXAMPLES}"):
        found.append(f"Table labels has rows for {id!r}, which has no labels.")
    for uid, id in list(db.query("SELECT uid, id FROM @actors WHERE large = 1")):
        if large.missing(db, uid):
            found.append(f"Actor {id!r} refers to a large value that is missing or damaged.")
    for table in schema.OF_ACTORS:
        rows = db.query(
            f"""SELECT DISTINCT uid FROM @{table.name} AS t
            WHERE NOT EXISTS (SELECT 1 FROM @actors WHERE uid = t.uid) LIMIT {_EXAMPLES}"""
        )
        found += (
            f"Table {table.name} has rows for uid {uid}, which no actor has." for (uid,) in rows
        )
    return found
