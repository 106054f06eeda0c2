"""Copying a whole store, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from typing import Final

from perdure.journal.errors import StoreError
from perdure.journal.store import Table
from perdure.plugins.sql.schema import FORMAT, TABLES, WORKERS, kind_of
from perdure.plugins.sql.session import Insert, Row, Session, scalar

_BATCH_ROWS: Final = 2048
_BATCH_BYTES: Final = 4 << 20
_HEADER: Final[Table] = ("format", [(FORMAT,)])
_INSERTS: Final = {table.name: Insert(table) for table in TABLES}


def dump(db: Session) -> Iterator[Table]:
    yield _HEADER
    for table in TABLES:
        # Dead workers go along so that their work is freed, and must look dead anywhere.
        columns = ", ".join(
            "0" if table is WORKERS and column == "expires" else column for column in table.columns
        )
        payloads = [i for i, column in enumerate(table.columns) if kind_of(column) == "bytes"]
        batch: list[Row] = []
        size = 0
        for row in db.stream(
            f"SELECT {columns} FROM @{table.name} ORDER BY {', '.join(table.key)}"
        ):
            batch.append(row)
            for index in payloads:
                size += len(row[index] or b"")
            if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
                yield table.name, batch
                batch, size = [], 0
        if batch:
            yield table.name, batch


def load(db: Session, tables: Iterable[Table]) -> None:
    if any(scalar(db.query(f"SELECT 1 FROM @{name} LIMIT 1")) for name in _INSERTS):
        raise StoreError("The target store is not empty. Copy into a new one.")
    batches = iter(tables)
    if next(batches, None) != _HEADER:
        raise StoreError(f"This is not a dump of a store in format {FORMAT}.")
    for name, rows in batches:
        if name not in _INSERTS:
            raise StoreError(f"The dump has a table {name!r}, which a store does not.")
        db.change(_INSERTS[name], rows)
