"""Appending to streams, retracting and restoring a job's items, and pruning old ones.

An item's `writer` is empty for the actor's own. A job's is its operation, and its step's path.
A row that is marked `retracted` is hidden from readers.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Final

from perdure.journal.rows import Address
from perdure.journal.writes import Prune
from perdure.plugins.sql import changes, schema
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.schema import HOLDS_CLOSED, HOLDS_ITEMS, OF_A_JOB
from perdure.plugins.sql.session import Row, Update, scalar
from perdure.plugins.sql.transaction import Transaction

_MOST_RETRACTED: Final = 10_000  # By one retraction.

_WRITTEN: Final = f"uid = ? AND writer >= ? AND writer < ? AND {OF_A_JOB} AND retracted + 0 = ?"
_CLOSED: Final = "SELECT closed FROM @streams WHERE uid = ? AND name = ?"
_NOTE: Final = """
    INSERT INTO @streams AS t (uid, name, closed, pruned) SELECT * FROM [uid, name, closed, pruned]
    WHERE true ON CONFLICT (uid, name) DO UPDATE SET """
_OLDEST: Final = """
    SELECT last, time, name, retracted, writer FROM @stream_items
    WHERE uid = ? ORDER BY last LIMIT ?"""
_HIDE: Final = Update(schema.ITEMS, ("retracted",))
_MOVE: Final = Update(schema.ITEMS, ("last", "time", "retracted"))


def writer_of(address: Address, path: str = "") -> str:
    return f"{address.incarnation}.{address.op}/{path}"


def _job_of(actor: Actor, writer: str) -> Address:
    return Address(actor.uid, *map(int, writer.partition("/")[0].split(".")))


def is_closed(tx: Transaction, actor: Actor, name: str) -> bool:
    if actor.holds & HOLDS_CLOSED and (actor.uid, name) not in tx.closed_streams:
        tx.closed_streams[actor.uid, name] = bool(scalar(tx.db.query(_CLOSED, actor.uid, name)))
    return tx.closed_streams.get((actor.uid, name), False)


def append(
    tx: Transaction, actor: Actor, name: str, count: int, body: bytes, writer: str, gone: str = ""
) -> None:
    actor.emitted += count
    actor.holds |= HOLDS_ITEMS
    row = (actor.uid, actor.emitted, name, count, tx.now, writer, 0, gone, body)
    tx.pending[changes.ADD_ITEMS][row[:2]] = row


def close(tx: Transaction, actor: Actor, name: str) -> None:
    """A hidden row takes an offset, which tells whose readers to wake."""
    actor.holds |= HOLDS_CLOSED | HOLDS_ITEMS
    actor.emitted += 1
    row = (actor.uid, actor.emitted, name, 1, tx.now, "", 1, "", b"")
    tx.pending[changes.ADD_ITEMS][row[:2]] = row
    tx.closed_streams[actor.uid, name] = True
    tx.db.execute(f"{_NOTE}closed = 1", rows=[(actor.uid, name, 1, 0)])


def _span(actor: Actor, writer: str, retracted: int) -> Row:
    """The parameters of _WRITTEN, for the writer and all within it."""
    return actor.uid, writer, f"{writer}~", retracted


def _written(tx: Transaction, actor: Actor, writer: str, retracted: int) -> list[Row]:
    """Each row's last offset, count and stream, in order. A closed stream never changes."""
    tx.flush()
    sql = f"SELECT last, count, name FROM @stream_items WHERE {_WRITTEN}"
    rows = sorted(tx.db.query(sql, *_span(actor, writer, retracted)))
    return [row for row in rows if not is_closed(tx, actor, row[2])]


def retract_job(tx: Transaction, actor: Actor, address: Address) -> None:
    writer = writer_of(address)
    if actor.holds & HOLDS_ITEMS and (rows := _written(tx, actor, writer, 0)):
        retract(tx, actor, rows)
        # Only the items of steps can be restored.
        tx.db.execute(
            f"DELETE FROM @stream_items WHERE {_WRITTEN}", actor.uid, writer, f"{writer} ", 1
        )


def retract_step(tx: Transaction, actor: Actor, writer: str) -> None:
    retract(tx, actor, _written(tx, actor, writer, 0))


def retract(tx: Transaction, actor: Actor, rows: list[Row]) -> None:
    """Hide the rows, and tell those who have read them. They are as `_written` gives them."""
    if rows:
        tx.db.change(_HIDE, [(1, actor.uid, last) for last, _, _ in rows])
    for name, its in groupby(sorted(rows, key=lambda row: row[2]), lambda row: row[2]):
        for runs in _in_retractions(its):
            append(tx, actor, name, 1, b"", "", " ".join(f"{a}-{b}" for a, b in runs))


def _in_retractions(rows: Iterable[Row]) -> Iterator[list[tuple[int, int]]]:
    """For each retraction, the first and last of each of its unbroken runs of offsets."""
    runs: list[tuple[int, int]] = []
    total = 0
    for last, count, _ in rows:
        if runs and total + count > _MOST_RETRACTED:
            yield runs
            runs, total = [], 0
        follows = runs and runs[-1][1] == last - count
        runs.append((runs.pop()[0] if follows else last - count + 1, last))
        total += count
    yield runs


def read_runs(text: str) -> list[range]:
    runs = (map(int, run.split("-")) for run in text.split())
    return [range(first, last + 1) for first, last in runs]


def restore(tx: Transaction, actor: Actor, writer: str) -> None:
    moves = []
    for last, count, _ in _written(tx, actor, writer, 1):
        actor.emitted += count
        moves.append((actor.emitted, tx.now, 0, actor.uid, last))
    if moves:
        tx.db.change(_MOVE, moves)


def drop_retracted(tx: Transaction, actor: Actor, writer: str) -> None:
    if actor.holds & HOLDS_ITEMS:
        tx.db.execute(f"DELETE FROM @stream_items WHERE {_WRITTEN}", *_span(actor, writer, 1))


def prune(tx: Transaction, actor: Actor, write: Prune, limit: int) -> int:
    rows = list(tx.db.query(_OLDEST, actor.uid, limit))
    old = [*takewhile(lambda row: row[1] < write.before, rows)]
    if actor.jobs:  # A later attempt has to retract or restore what its job has emitted.
        jobs = dict.fromkeys(_job_of(actor, row[4]) for row in old if row[4])
        tx.accept_jobs(tx.request_jobs(jobs))
        old = [*takewhile(lambda row: not (row[4] and tx.job(_job_of(actor, row[4]))), old)]
    if write.dry_run:
        return len(old)
    if old:
        tx.db.execute(
            "DELETE FROM @stream_items WHERE uid = ? AND last <= ?", actor.uid, old[-1][0]
        )
    if newest := {name: last for last, _, name, retracted, _ in old if not retracted}:
        noted = [(actor.uid, name, 0, last) for name, last in newest.items()]
        tx.db.execute(f"{_NOTE}pruned = excluded.pruned", rows=noted)
    if len(old) == len(rows) < limit:
        actor.holds &= ~HOLDS_ITEMS
    return len(old)
