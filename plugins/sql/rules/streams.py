"""Appending to streams, retracting and restoring a job's items, and pruning old ones.

An item's `writer` is empty for the actor's own. A job's is its operation, and its step's path.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice, takewhile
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
    SELECT last, time, name, retracted FROM @stream_items WHERE uid = ? ORDER BY last LIMIT ?"""
_HIDE: Final = Update(schema.ITEMS, ("retracted",))
_MOVE: Final = Update(schema.ITEMS, ("last", "time", "retracted"))


def writer_of(address: Address, path: str = "") -> str:
    return f"{address.incarnation}.{address.op}/{path}"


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
    actor.holds |= HOLDS_CLOSED
    actor.emitted += 1  # The change to its row wakes the readers.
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
    if actor.holds & HOLDS_ITEMS:
        retract(tx, actor, _written(tx, actor, writer_of(address), 0))


def retract(tx: Transaction, actor: Actor, rows: list[Row]) -> None:
    """Hide the rows, and tell those who have read them. They are as `_written` gives them."""
    if rows:
        tx.db.change(_HIDE, [(1, actor.uid, last) for last, _, _ in rows])
    for name, its in groupby(sorted(rows, key=lambda row: row[2]), lambda row: row[2]):
        offsets = (each for last, count, _ in its for each in range(last - count + 1, last + 1))
        while some := [*islice(offsets, _MOST_RETRACTED)]:
            append(tx, actor, name, 1, b"", "", " ".join(_runs(some)))


def _runs(offsets: Iterable[int]) -> Iterator[str]:
    for _, run in groupby(enumerate(offsets), lambda pair: pair[1] - pair[0]):
        numbers = [offset for _, offset in run]
        yield f"{numbers[0]}-{numbers[-1]}"


def read_runs(text: str) -> list[int]:
    runs = (map(int, run.split("-")) for run in text.split())
    return [offset for first, last in runs for offset in range(first, last + 1)]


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
    if write.dry_run:
        return len(old)
    if old:
        tx.db.execute(
            "DELETE FROM @stream_items WHERE uid = ? AND last <= ?", actor.uid, old[-1][0]
        )
    if newest := {name: last for last, _, name, retracted in old if not retracted}:
        noted = [(actor.uid, name, 0, last) for name, last in newest.items()]
        tx.db.execute(f"{_NOTE}pruned = excluded.pruned", rows=noted)
    if len(old) == len(rows) < limit:
        actor.holds &= ~HOLDS_ITEMS
    return len(old)
