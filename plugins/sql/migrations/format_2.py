"""Format 2, from format 1."""

from hashlib import blake2b
from typing import Final

from perdure.plugins.sql.migrations.steps import OnPostgres, Step, ToBytes
from perdure.plugins.sql.session import Session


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
    "ALTER TABLE @actors ADD COLUMN cancelling INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE @jobs ADD COLUMN started INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE @jobs ADD COLUMN survived INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE @requests ADD COLUMN askers TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE @requests ADD COLUMN position INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE @dead_letters ADD COLUMN redrivable INTEGER NOT NULL DEFAULT 1",
    "ALTER TABLE @actors ADD COLUMN arguments_back INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE @actors ADD COLUMN watching INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE @actors ADD COLUMN handed INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE @actors ADD COLUMN declined TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE @actors ADD COLUMN blocked_on TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE @jobs ADD COLUMN declined TEXT NOT NULL DEFAULT ''",
    "CREATE INDEX actors_watching ON @actors (route, uid) WHERE watching = 1 AND owner IS NULL",
    "CREATE INDEX jobs_declined ON @jobs (due) WHERE declined = 'all'",
    # A cancel that no worker has seen pauses the actor's jobs.
    """UPDATE @actors AS t SET cancelling = last WHERE status = 'running' AND wake <= (
        SELECT min(time) FROM @mail WHERE uid = t.uid AND channel = 'cancel')""",
    """UPDATE @jobs SET pin = 'paused'
    WHERE owner IS NULL AND uid IN (SELECT uid FROM @actors WHERE cancelling > 0)""",
)
