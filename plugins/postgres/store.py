"""A `SqlStore` whose usual heartbeat is one statement, and whose usual commit is one round trip."""

import json
from collections.abc import Sequence
from typing import Any, Final

from perdure.journal.hints import ANY_WORKER
from perdure.journal.notices import Receipt
from perdure.journal.rows import WorkerRow
from perdure.journal.store import LocalStore, StoreOptions
from perdure.journal.writes import KEY_LIFETIME, Beat, Join, Write
from perdure.plugins.postgres import presence
from perdure.plugins.postgres.database import PostgresDatabase
from perdure.plugins.postgres.recall import Backoff, Recall
from perdure.plugins.postgres.session import CLOCK, MustWait
from perdure.plugins.sql.cache import ActorKey
from perdure.plugins.sql.commit import needs_of
from perdure.plugins.sql.leases import AFFINITY_LIFETIME
from perdure.plugins.sql.store import SqlStore
from perdure.plugins.sql.transaction import Transaction

# For each worker: the time, whether a whole commit has more to do, a number that moves with the
# commits of other processes, and the worker's row.
_RENEW: Final = f"""
    WITH clock AS (
        SELECT coalesce(nullif(?, -1), ({CLOCK})) AS now, {{durably}}
    ), renewed AS (
        UPDATE @workers SET load = ?, expires = now + ?, {presence.NOTE}
        FROM clock WHERE id = ? RETURNING id, load, expires
    ), shortened AS ({presence.SHORTEN})
    SELECT now,
        NOT EXISTS (SELECT FROM renewed) OR coalesce(r.expires, t.expires) <= now OR now >= least(
            (SELECT min(time) FROM @send_keys) + {KEY_LIFETIME},
            (SELECT min(answered) FROM @requests) + {KEY_LIFETIME},
            (SELECT min(used) FROM @affinities) + {AFFINITY_LIFETIME}),
        (SELECT CAST(sum(stored) AS bigint) FROM @receipts WHERE client <> ?),
        id, route_list, coalesce(r.load, t.load), coalesce(r.expires, t.expires)
    FROM clock, @workers AS t LEFT JOIN renewed AS r USING (id) ORDER BY id"""
_JOIN: Final = f"""
    WITH clock AS (SELECT ? AS now), noted AS (UPDATE @workers SET {presence.NOTE} WHERE id = ?)
    {presence.SHORTEN}"""


class PostgresStore(SqlStore, LocalStore):
    database: PostgresDatabase

    def __init__(self, database: PostgresDatabase, options: StoreOptions) -> None:
        super().__init__(database, options)
        self._renewal = _RENEW.format(durably=database.durably)
        self._clock = options.clock or (lambda: -1)
        self._others_commits: int | None = None
        self._recall = Recall()
        self._backoff = Backoff()  # From commits on the event loop.

    def commit(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        if worker is not None and len(writes) == 1 and type(beat := writes[0]) is Beat:
            return self._renew(worker, beat) or super().commit(worker, writes)
        return super().commit(worker, writes)

    def commit_now(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt | None:
        recall, needs = self._recall, needs_of(writes, ())
        if recall.backoff.left or not recall.covers(self.database.writer, worker, needs):
            return None
        if not self._backoff.allows():
            return None
        try:
            return self.commit_through(self.database.write_now, worker, writes, True)
        except MustWait:
            self._backoff.failed()
            return None

    def apply(self, tx: Transaction, writes: Sequence[Write[Any]], lock: list[ActorKey]) -> Receipt:
        self._recall.before(tx, self.database.writer, needs_of(writes, lock))
        receipt = super().apply(tx, writes, lock)
        if Join in map(type, writes):
            tx.db.execute(_JOIN, tx.now, tx.worker_id, tx.worker_id)
        self._recall.after(tx, self.database.writer, receipt.changed)
        return receipt

    def forget(self) -> None:
        super().forget()
        self._recall.forget()

    def _renew(self, worker: str, beat: Beat) -> Receipt | None:
        """None if a lease has run out, or some row is old enough to drop."""
        self.require_writable()
        database = self.database
        params = self._clock(), beat.load, beat.lease, worker, worker, database.client
        rows = database.autocommit(self._renewal, *params)
        if rows and rows[0][2] != self._others_commits:
            self._others_commits = rows[0][2]
            database.hints.heard.add({ANY_WORKER})  # In case the hint of such a commit was lost.
        if not rows or any(row[1] for row in rows):
            return None
        workers = [WorkerRow(row[3], json.loads(row[4]), *row[5:]) for row in rows]
        return Receipt(rows[0][0], [workers], [], None, changed=False)
