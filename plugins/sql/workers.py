"""Which workers are alive, and which of them is next to be offered work that one cannot run."""

import json

from perdure.journal.rows import FALLBACK, WorkerRow
from perdure.plugins.sql.session import Presence, Session, scalar
from perdure.plugins.sql.transaction import Transaction


def live_workers(db: Session, presence: Presence, now: int) -> list[WorkerRow]:
    rows = db.query(
        "SELECT id, route_list, load, expires, started, about FROM @workers ORDER BY id"
    )
    return [
        WorkerRow(id, json.loads(routes), load, expires, started, json.loads(about or "{}"))
        for id, routes, load, expires, started, about in rows
        if expires > now and not presence.vanished(id)
    ]


def next_worker(
    tx: Transaction, uid: int, route: str, declined: str, fallback: bool
) -> tuple[str | None, str]:
    """The worker to try next, if any, and `declined` with the committing worker added.

    Those that have not declined go first, and then those that would run it as a last resort.
    """
    marks = [*declined.split(), FALLBACK * fallback + tx.worker_id]
    serving = [each.id for each in live_workers(tx.db, tx.presence, tx.now) if route in each.routes]
    if fallback and tx.worker_id not in serving:  # Its lease has run out unnoticed.
        serving.append(tx.worker_id)
    willing = [id for id in serving if id not in marks]
    untried = [id for id in willing if FALLBACK + id not in marks]
    turn = uid % (len(untried) or 1)  # Spread the work.
    for id in (*untried[turn:], *untried[:turn], *willing):
        # The lock keeps it from being dismissed before its new work can be seen, and so freed.
        if scalar(tx.db.query("SELECT 1 FROM @workers WHERE id = ? {share}", id)):
            return id, " ".join(marks)
    return None, ""
