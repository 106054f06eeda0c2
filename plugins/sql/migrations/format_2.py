"""Format 2, from format 1."""

from hashlib import blake2b
from typing import Final

from perdure.plugins.sql.migrations.steps import OnPostgres, Step, ToBytes, table
from perdure.plugins.sql.session import Session

_UNOWNED: Final = "owner IS NULL AND due IS NOT NULL AND crashes"
_ZERO: Final = "INTEGER NOT NULL DEFAULT 0"
_EMPTY: Final = "TEXT NOT NULL DEFAULT ''"


def _columns(name: str, kind: str, columns: str) -> list[str]:
    return [f"ALTER TABLE @{name} ADD COLUMN {column} {kind}" for column in columns.split()]


def _hash_affinities(db: Session) -> None:
    jobs = db.query("SELECT uid, incarnation, op, affinity FROM @jobs WHERE affinity IS NOT NULL")
    db.execute(
        """UPDATE @jobs AS t SET affinity = v.affinity, pin = ''
        FROM [uid, incarnation, op, affinity]
        WHERE t.uid = v.uid AND t.incarnation = v.incarnation AND t.op = v.op""",
        rows=[
            (*address, blake2b(f"affinity\0\0{key}".encode(), digest_size=16).hexdigest())
            for *address, key in jobs
        ],
    )


STEPS: Final[tuple[Step, ...]] = (
    # Format 1 code checks the format only as it opens a store, so these steps shut it out. Its
    # clients read `kv_changed` before any write, and its workers need `routes` to join. A worker
    # that wakes finds no lease under its id, and its work is freed as any dead worker's is.
    "ALTER TABLE @actors RENAME COLUMN kv_changed TO kv_changes",
    "ALTER TABLE @workers RENAME COLUMN routes TO route_list",
    OnPostgres("ALTER SEQUENCE @uids RENAME TO actor_uids"),  # For the target of a copy.
    "UPDATE @workers SET id = 'dead-' || id, expires = 0",
    "UPDATE @actors SET owner = 'dead-' || owner WHERE owner IS NOT NULL",
    "UPDATE @jobs SET owner = 'dead-' || owner WHERE owner IS NOT NULL",
    "DELETE FROM @lost",
    # Values that are stored in another way.
    ToBytes("dead_letters", "reason"),
    _hash_affinities,
    "DELETE FROM @affinities",
    # New columns, tables and indexes.
    *_columns("actors", _ZERO, "cancelling arguments_back watching handed"),
    *_columns("actors", _ZERO, "priority deadline size large emitted holds"),
    *_columns("actors", _EMPTY, "declined blocked_on group_name pin admitted_by labels"),
    *_columns("workers", _ZERO, "started"),
    *_columns("workers", _EMPTY, "about"),
    OnPostgres("ALTER TABLE @workers ADD lock_key bigint, ADD server_started timestamptz"),
    *_columns("actors", "INTEGER", "lane"),
    *_columns("actors", "TEXT", "quota"),
    *_columns("jobs", _ZERO, "started survived priority size progress begun"),
    *_columns("jobs", _EMPTY, "declined group_name"),
    *_columns("jobs", "INTEGER", "lane"),
    *_columns("requests", _EMPTY, "askers"),
    *_columns("requests", _ZERO, "position"),
    *_columns("dead_letters", "INTEGER NOT NULL DEFAULT 1", "redrivable"),
    *_columns("quotas", _ZERO, "concurrency spacing group_concurrency group_spacing"),
    table("group_rates", "name:TEXT group_name:TEXT", "next_claim"),
    table("large_values", "uid id:TEXT", "body:BLOB"),
    # The values come compressed, so the server need not try.
    OnPostgres("ALTER TABLE @large_values ALTER COLUMN body SET STORAGE EXTERNAL"),
    table("large_uses", "uid turn id:TEXT"),
    table(
        "stream_items",
        "uid last",
        "name:TEXT count time writer:TEXT retracted retracts:TEXT body:BLOB",
    ),
    table("streams", "uid name:TEXT", "closed pruned"),
    table("steps", "uid incarnation op key:TEXT", "number time body:BLOB"),
    "CREATE INDEX stream_items_name ON @stream_items (uid, name, last) WHERE retracted = 0",
    "CREATE INDEX stream_items_writer ON @stream_items (uid, writer) WHERE writer <> ''",
    "CREATE INDEX steps_number ON @steps (uid, incarnation, op, number)",
    table("labels", "label:TEXT label_value:TEXT uid", "id:TEXT"),
    "CREATE INDEX labels_id ON @labels (label, label_value, id)",
    "CREATE INDEX actors_newest_child ON @actors (parent_uid, uid) WHERE parent_uid > 0",
    """CREATE INDEX actors_troubled ON @actors (status, uid)
    WHERE status <> 'running' AND status <> 'completed'""",
    table("digest_keys", "name:TEXT", "body:BLOB"),
    table("sources", "name:TEXT", "number key:TEXT body:BLOB"),
    *(
        f"DROP INDEX @{name}"
        for name in ("actors_claimable", "actors_suspect", "jobs_claimable", "jobs_quota")
    ),
    """CREATE INDEX actors_ready ON @actors (route, pin, priority, group_name, lane, due, uid)
    WHERE lane IS NOT NULL""",
    """CREATE INDEX jobs_ready ON @jobs (route, pin, priority, group_name, lane, due, uid, op)
    WHERE lane IS NOT NULL""",
    f"CREATE INDEX actors_later ON @actors (route, pin, due) WHERE {_UNOWNED} < 2 AND lane IS NULL",
    f"CREATE INDEX jobs_later ON @jobs (route, pin, due) WHERE {_UNOWNED} < 2 AND lane IS NULL",
    f"CREATE INDEX actors_suspect ON @actors (route, pin, due, uid) WHERE {_UNOWNED} >= 2",
    "CREATE INDEX actors_quota ON @actors (quota, group_name) WHERE quota IS NOT NULL",
    "CREATE INDEX jobs_quota ON @jobs (quota, group_name) WHERE quota IS NOT NULL",
    "CREATE INDEX jobs_retrying ON @jobs (route, uid, incarnation, op) WHERE attempt > 1",
    "CREATE INDEX actors_held ON @actors (name, group_name) WHERE pin = 'held'",
    "CREATE INDEX jobs_held ON @jobs (group_name) WHERE pin = 'held'",
    "CREATE INDEX actors_deadline ON @actors (deadline) WHERE deadline > 0",
    "CREATE INDEX group_rates_time ON @group_rates (name, next_claim)",
    "CREATE INDEX actors_watching ON @actors (route, uid) WHERE watching = 1 AND owner IS NULL",
    "CREATE INDEX jobs_declined ON @jobs (due) WHERE declined = 'all'",
    # A cancel that no worker has seen pauses the actor's jobs.
    """UPDATE @actors AS t SET cancelling = last WHERE status = 'running' AND wake <= (
        SELECT min(time) FROM @mail WHERE uid = t.uid AND channel = 'cancel')""",
    """UPDATE @jobs SET pin = 'paused'
    WHERE owner IS NULL AND uid IN (SELECT uid FROM @actors WHERE cancelling > 0)""",
    # What claims go by.
    """UPDATE @actors SET pin = 'new' WHERE status = 'running' AND owner IS NULL AND turn = 0
    AND route = name AND crashes = 0 AND cancelling = 0""",
    """UPDATE @actors AS t SET size = sizes.size FROM (
        SELECT uid,
            coalesce((SELECT sum(length(body)) FROM @journal
                WHERE uid = a.uid AND incarnation = a.incarnation AND turn >= a.base), 0)
            + coalesce((SELECT sum(length(value)) FROM @kv WHERE uid = a.uid), 0) AS size
        FROM @actors AS a WHERE status IN ('running', 'stalled')
    ) AS sizes WHERE t.uid = sizes.uid AND sizes.size >= 16384""",
    "UPDATE @jobs SET size = length(body) WHERE length(body) >= 16384",
)
