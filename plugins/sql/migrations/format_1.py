"""Format 1, from nothing. It is frozen."""

from typing import Final

from perdure.plugins.sql.migrations.steps import OnPostgres, Step, table

_DUE: Final = "owner IS NULL AND due IS NOT NULL AND crashes"
_VACUUM_OFTEN: Final = "autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0"

# Payloads come last, so that reading the other columns never has to step over one.
STEPS: Final[tuple[Step, ...]] = (
    table(
        "actors",
        "uid",
        """id:TEXT name:TEXT route:TEXT version status:TEXT incarnation turn base oldest last unread
        dead owner:TEXT? crashes wake? due? start? clock jobs children asks kv_changed parent_uid?
        parent_incarnation? parent_op? created updated waiting:BLOB custom_status:BLOB
        result:BLOB""",
    ),
    table("journal", "uid incarnation turn", "time body:BLOB"),
    table("mail", "uid channel:TEXT last", "count time ticket:TEXT outcome:TEXT body:BLOB"),
    table(
        "dead_letters",
        "uid last",
        "channel:TEXT count time buried reason:TEXT ticket:TEXT body:BLOB",
    ),
    table(
        "jobs",
        "uid incarnation op",
        """claim attempt crashes owner:TEXT? due? pin:TEXT quota:TEXT? stopped affinity:TEXT?
        route:TEXT actor_id:TEXT last_error:BLOB body:BLOB""",
    ),
    table("kv", "uid layer key:TEXT", "updated value:BLOB?"),
    table("send_keys", "uid key:TEXT", "time"),
    table("requests", "uid ticket:TEXT", "answered? outcome:TEXT body:BLOB"),
    table("workers", "id:TEXT", "load expires routes:TEXT"),
    table("lost", "worker:TEXT uid"),
    table("affinities", "affinity:TEXT", "worker:TEXT used"),
    table("quotas", "name:TEXT", "next_claim"),
    table("counters", "name:TEXT", "number"),
    "CREATE UNIQUE INDEX actors_id ON @actors (id)",
    "CREATE INDEX actors_status ON @actors (status, id) WHERE status <> ''",
    "CREATE INDEX actors_parent ON @actors (parent_uid, id) WHERE parent_uid IS NOT NULL",
    "CREATE INDEX actors_owner ON @actors (owner, due) WHERE owner IS NOT NULL",
    f"CREATE INDEX actors_claimable ON @actors (route, due, uid) WHERE {_DUE} < 2",
    f"CREATE INDEX actors_suspect ON @actors (route, due, uid) WHERE {_DUE} >= 2",
    "CREATE INDEX jobs_owner ON @jobs (owner, due) WHERE owner IS NOT NULL",
    f"CREATE INDEX jobs_claimable ON @jobs (route, pin, due, uid, op) WHERE {_DUE} < 2",
    f"CREATE INDEX jobs_suspect ON @jobs (route, pin, due, uid, op) WHERE {_DUE} >= 2",
    "CREATE INDEX jobs_pinned ON @jobs (pin, affinity) WHERE pin <> ''",
    "CREATE INDEX jobs_quota ON @jobs (quota) WHERE quota IS NOT NULL",
    "CREATE INDEX send_keys_time ON @send_keys (time)",
    "CREATE INDEX requests_answered ON @requests (answered) WHERE answered IS NOT NULL",
    "CREATE INDEX affinities_used ON @affinities (used)",
    "CREATE INDEX affinities_worker ON @affinities (worker)",
    # Rows of these come and go all the time, however large the table is.
    *(
        OnPostgres(f"ALTER TABLE @{name} SET ({_VACUUM_OFTEN})")
        for name in ("actors", "mail", "jobs", "requests")
    ),
    OnPostgres("ALTER TABLE @actors SET (fillfactor = 70)"),  # Room to update a row in place.
    OnPostgres("CREATE SEQUENCE @uids"),
    OnPostgres(
        """CREATE TABLE @receipts (
        client text PRIMARY KEY, stored bigint NOT NULL, void bigint NOT NULL, time timestamptz)"""
    ),
    OnPostgres("CREATE TABLE @perdure_format (format bigint NOT NULL)"),
    OnPostgres("INSERT INTO @perdure_format VALUES (1)"),
)
