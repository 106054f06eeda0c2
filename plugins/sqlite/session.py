"""Shared SQL in SQLite's dialect.

Every call into sqlite3 gives up the GIL and must win it back from a busy event loop, so many rows
go in one statement rather than through `executemany`.
"""

import math
import re
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any, Final

from perdure.plugins.sql import session
from perdure.plugins.sql.large import ADD_VALUE
from perdure.plugins.sql.schema import NEWEST_UID, kind_of

STATEMENT_CACHE: Final = 512
_FEW_ROWS: Final = 2  # A statement for each is quicker than the table that one for all would need.
_MOST_ROWS: Final = 256
_NULL: Final = math.nan  # SQLite has no NaN, and binds NULL in its place.


class SqliteSession:
    def __init__(self, connection: sqlite3.Connection, clock: Callable[[], int] | None) -> None:
        self.connection = connection
        self.run = connection.cursor().execute
        self.large_bytes = 0  # Of the large values added since the owner last cleared it.
        self._clock = clock or (lambda: time.time_ns() // 1000)

    def query(
        self, sql: str, *params: Any, rows: Collection[session.Row] | None = None
    ) -> list[session.Row]:
        if rows is None:
            return self.run(plain(sql), params).fetchall()
        answer = []
        for count, values in _batches(rows):
            text, ahead = _with_relation(sql, count)
            answer += self.run(text, (*params[:ahead], *values, *params[ahead:])).fetchall()
        return answer

    def execute(self, sql: str, *params: Any, rows: Collection[session.Row] | None = None) -> None:
        self.query(sql, *params, rows=rows)

    def change(self, statement: session.Statement, rows: Collection[session.Row]) -> None:
        if statement is ADD_VALUE:
            self.large_bytes += sum(len(body) for _, _, body in rows)
        if len(rows) <= _FEW_ROWS:
            for row in rows:
                self.run(_render(statement, 1), row)
            return
        for count, values in _batches(rows):
            self.run(_render(statement, count), _native(statement, count, values))

    def rollback(self) -> None:
        # A cursor keeps a statement that failed, and that would keep the files open after `close`.
        self.run = self.connection.cursor().execute
        self.connection.rollback()

    def stream(self, sql: str) -> Iterator[session.Row]:
        return self.connection.execute(plain(sql))

    def now(self) -> int:
        return self._clock()

    def new_uids(self, count: int) -> list[session.Row]:
        [(newest,)] = self.query(NEWEST_UID)
        return [(newest + 1 + offset,) for offset in range(count)]


def _batches(rows: Collection[session.Row]) -> Iterator[tuple[int, list[Any]]]:
    """Flattened rows, in so few different counts that their statements stay compiled."""
    source, left = iter(rows), len(rows)
    while left:
        count = left if left < 8 else min(1 << left.bit_length() - 1, _MOST_ROWS)
        yield count, [*chain.from_iterable(islice(source, count))]
        left -= count


def _native(statement: session.Statement, count: int, values: list[Any]) -> list[Any]:
    """sqlite3 looks for an adapter for each bytes and None, which takes twenty times as long."""
    width = len(values) // count
    for index, is_blob in _awkward_columns(statement):
        column = values[index::width]
        if None in column:
            values[index::width] = [_NULL if value is None else value for value in column]
        elif is_blob:
            values[index::width] = map(bytearray, column)
    return values


@lru_cache(STATEMENT_CACHE)
def _awkward_columns(statement: session.Statement) -> list[tuple[int, bool]]:
    """A large value would take longer to copy than to adapt."""
    if statement is ADD_VALUE or not isinstance(statement, session.Insert | session.Update):
        return []
    table, columns = statement.table, statement.columns
    marked = [(index, kind_of(column) == "bytes") for index, column in enumerate(columns)]
    return [(index, blob) for index, blob in marked if blob or columns[index] in table.nullable]


@lru_cache(STATEMENT_CACHE)
def plain(sql: str) -> str:
    """One transaction writes at a time, so rows need no locks."""
    sql = session.LOOKUP.sub(
        r"CROSS JOIN \1 AS t ON (\2)", sql
    )  # CROSS fixes the order of the loops.
    return re.sub(r"@|\{\w+\}", "", sql).replace("<<", "(").replace(">>", ")")


def _values(width: int, count: int, literals: str = "") -> str:
    return "VALUES " + ",".join([f"({','.join('?' * width)}{literals})"] * count)


@lru_cache(STATEMENT_CACHE)
def _with_relation(sql: str, count: int) -> tuple[str, int]:
    """The statement for so many rows, and the number of parameters ahead of theirs."""
    head, listed, tail = session.RELATION.split(plain(sql))
    names = listed.split(", ")
    columns = ", ".join(f"column{index} AS {name}" for index, name in enumerate(names, 1))
    relation = f"(SELECT {columns} FROM ({_values(len(names), count)})) AS v"
    return head + relation + tail, head.count("?")


@lru_cache(STATEMENT_CACHE)
def _render(statement: session.Statement, count: int) -> str:
    def sides(tests: list[str], first: int = 1) -> list[str]:
        return [
            f"{test} ?" if count == 1 else f"{test} v.column{index}"
            for index, test in enumerate(tests, first)
        ]

    match statement:
        case session.Insert():
            values = _values(len(statement.columns), count, statement.literals("X''"))
            # A failure rolls back the whole transaction anyway. Saying so spares SQLite from
            # journaling each page that a statement of many rows changes.
            return f"INSERT OR FAIL INTO {statement.into} {values} {statement.on_conflict}"
        case session.Update(table=table, columns=columns):
            assignments = ", ".join(sides([f"{column} =" for column in columns]))
            match = " AND ".join(sides([f"{key} =" for key in table.key], len(columns) + 1))
            values = _values(len(columns) + len(table.key), count)
            source = "" if count == 1 else f"FROM ({values}) AS v"
            return f"UPDATE OR FAIL {table.name} SET {assignments} {source} WHERE {match}"
        case session.Delete(table=table, tests=tests):
            match = " AND ".join(sides(list(tests)))
            if count > 1:
                joined = f"({_values(len(tests), count)}) AS v CROSS JOIN {table.name} AS t"
                match = f"rowid IN (SELECT t.rowid FROM {joined} WHERE {match})"
            return f"DELETE FROM {table.name} WHERE {match}"
        case session.Script(sql=sql):
            return _with_relation(sql, count)[0]
    raise TypeError(statement)
