"""The tables as the rules use them. `migrations` makes them, and their indexes."""

from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

from perdure.journal.rows import BY_ALL, SUSPECT_AT
from perdure.mailbox.envelope import QUEUE, SIGNAL

FORMAT: Final = 2

Kind: TypeAlias = Literal["integer", "text", "bytes"]

_TEXT = """id name route status owner channel ticket outcome key actor_id affinity pin quota worker
    route_list askers declined blocked_on group_name admitted_by writer retracts
    labels label label_value about""".split()  # noqa: SIM905
_BYTES = ("waiting", "custom_status", "result", "body", "value", "last_error", "reason")

# Conditions that queries must spell exactly as the partial indexes do.
READY: Final = "lane IS NOT NULL"
NOT_READY: Final = f"owner IS NULL AND due IS NOT NULL AND crashes < {SUSPECT_AT} AND lane IS NULL"
SUSPECT: Final = f"owner IS NULL AND due IS NOT NULL AND crashes >= {SUSPECT_AT}"
PINNED: Final = "pin <> ''"
OF_A_JOB: Final = "writer <> ''"
WATCHING: Final = "watching = 1 AND owner IS NULL"
PARKED: Final = f"declined = '{BY_ALL}'"
PAUSED: Final = "paused"  # In place of a worker, it pins a job until a cancel is dealt with.
BY_STATUS: Final = "status <> ''"  # Always true. It keeps other queries off this large index.
TROUBLED: Final = "status <> 'running' AND status <> 'completed'"
IS_MESSAGE: Final = f"substr(channel, 1, {len(QUEUE)}) IN ('{QUEUE}', '{SIGNAL}')"

NEW: Final = "new"  # The pin of an actor that has never been claimed, and may need admitting.
# In place of NEW, or of a job's empty pin. No claim looks at it until work of its group ends.
HELD: Final = "held"

# Work that is due has a lane: the uid of an actor that started much at once, or one of these.
ALONE: Final = 0
WAITED: Final = 1  # It became due as time passed. It shares the lane with the first actor's work.

# The bits of an actor's `holds`, which spare most actors a look at these tables.
HOLDS_STEPS: Final = 1
HOLDS_CLOSED: Final = 2  # A stream of its has been closed.
HOLDS_ITEMS: Final = 4

BASE: Final = 0  # The two layers of KV.
CHANGES: Final = 1


def kind_of(column: str) -> Kind:
    """A column's name has one type, whichever table it is in."""
    return "text" if column in _TEXT else "bytes" if column in _BYTES else "integer"


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]
    key: tuple[str, ...]
    nullable: frozenset[str]


def _table(name: str, key: str, rest: str) -> Table:
    """A trailing "?" marks a column that may be null."""
    marked = f"{key} {rest}".split()
    nullable = frozenset(column[:-1] for column in marked if column.endswith("?"))
    return Table(name, tuple(c.rstrip("?") for c in marked), tuple(key.split()), nullable)


# An inserted row has its values in this order, which need not be that of the stored table.
ACTORS: Final = _table(
    "actors",
    "uid",
    """id name route version status incarnation turn base oldest last unread dead owner? crashes
    wake? due? start? clock jobs children asks kv_changes parent_uid? parent_incarnation?
    parent_op? created updated waiting custom_status result cancelling arguments_back watching
    handed declined blocked_on group_name priority pin lane? quota? admitted_by deadline size
    large emitted holds labels""",
)
JOURNAL: Final = _table("journal", "uid incarnation turn", "time body")
MAIL: Final = _table("mail", "uid channel last", "count time ticket outcome body")
DEAD: Final = _table(
    "dead_letters", "uid last", "channel count time buried reason ticket body redrivable"
)
JOBS: Final = _table(
    "jobs",
    "uid incarnation op",
    """claim attempt crashes owner? due? pin quota? stopped affinity? started survived declined
    group_name priority lane? size progress begun route actor_id last_error body""",
)
KV: Final = _table("kv", "uid layer key", "updated value?")
KEYS: Final = _table("send_keys", "uid key", "time")
REQUESTS: Final = _table("requests", "uid ticket", "answered? outcome body askers position")
WORKERS: Final = _table("workers", "id", "load expires route_list started about")
LOST: Final = _table("lost", "worker uid", "")
AFFINITIES: Final = _table("affinities", "affinity", "worker used")
QUOTAS: Final = _table(
    "quotas", "name", "next_claim concurrency spacing group_concurrency group_spacing"
)
GROUP_RATES: Final = _table("group_rates", "name group_name", "next_claim")
LARGE_VALUES: Final = _table("large_values", "uid id", "body")
LARGE_USES: Final = _table("large_uses", "uid turn id", "")
ITEMS: Final = _table("stream_items", "uid last", "name count time writer retracted retracts body")
STREAMS: Final = _table("streams", "uid name", "closed pruned")
STEPS: Final = _table("steps", "uid incarnation op key", "number time body")
LABELS: Final = _table("labels", "label label_value uid", "id")
DIGEST_KEYS: Final = _table("digest_keys", "name", "body")
COUNTERS: Final = _table("counters", "name", "number")
SOURCES: Final = _table("sources", "name", "number key body")

# Their rows go when the actor's does.
OF_ACTORS: Final = (
    *(JOURNAL, MAIL, DEAD, KV, KEYS, REQUESTS),
    *(LARGE_VALUES, LARGE_USES, ITEMS, STREAMS, STEPS),
)
TABLES: Final = tuple(each for each in globals().values() if isinstance(each, Table))

# Deleting an actor raises the counter, so no spawn has to write it.
NEWEST_UID: Final = """
    SELECT coalesce(max(uid), 0) FROM (
        SELECT max(uid) AS uid FROM @actors
        UNION ALL SELECT number FROM @counters WHERE name = 'deleted_uid'
    ) AS newest"""
