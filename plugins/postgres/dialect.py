"""Shared SQL in PostgreSQL's dialect, and parameters in its binary format.

Rows travel as one array for each column, so a statement has the same text for any number of them.
A single row travels as plain values, which cost both sides less.
"""

import re
import struct
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, Final

from perdure.plugins.sql import session
from perdure.plugins.sql.schema import ACTORS, Kind, kind_of

# A transaction that has this setting on began from rows that were out of date. See `recall`.
STALE: Final = "perdure.stale"
NOT_STALE: Final = f"current_setting('{STALE}', true) IS DISTINCT FROM 'on'"

_OIDS: Final[dict[Kind, int]] = {"integer": 20, "text": 25, "bytes": 17}
_ARRAY_OIDS: Final[dict[Kind, int]] = {"integer": 1016, "text": 1009, "bytes": 1001}
_MARKS: Final = {
    "{lock}": "FOR UPDATE",
    "{nowait}": "FOR UPDATE NOWAIT",
    "{skip}": "FOR UPDATE SKIP LOCKED",
    "{share}": "FOR KEY SHARE",
    "IN <<": "= ANY (ARRAY(",
    ">>": "))",
    "rowid": "ctid",
}

_int64: Final = struct.Struct("!q").pack
_length: Final = struct.Struct("!i").pack
_sized_int64: Final = struct.Struct("!iq").pack
_array_header: Final = struct.Struct("!5i").pack
_NULL: Final = _length(-1)


@lru_cache(1024)
def translate(
    sql: str, schema: str, one_row: bool = False, unless_stale: bool = False
) -> tuple[bytes, tuple[Kind, ...]]:
    """The statement, and its relation's columns, whose values follow the other parameters."""
    numbers = count(1)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    kinds: tuple[Kind, ...] = ()
    if relation := session.RELATION.search(sql):
        names = relation[1].split(", ")
        kinds = tuple(kind_of(name.rstrip("0123456789")) for name in names)
        values = ", ".join(f"${next(numbers)}" for _ in names)
        source = f"SELECT {values}" if one_row else f"SELECT * FROM unnest({values})"
        condition = f" WHERE {NOT_STALE}" if unless_stale else ""
        sql = sql.replace(relation[0], f"({source}{condition}) AS v ({relation[1]})")
    sql = session.LOOKUP.sub(
        r"CROSS JOIN LATERAL (SELECT rowid, * FROM \1 AS t WHERE \2 OFFSET 0) AS t", sql
    )
    for mark, text in _MARKS.items():
        sql = sql.replace(mark, text)
    return sql.replace("@", f'"{schema}".').encode(), kinds


@lru_cache(256)
def shared_sql(statement: session.Statement, one_row: bool) -> str:
    match statement:
        case session.Insert(table=table):
            # Commits that spawn the same ids then wait for each other, and cannot deadlock.
            order = "ORDER BY id" if table is ACTORS else ""
            literals = statement.literals("CAST('' AS bytea)")
            source = f"SELECT *{literals} FROM [{', '.join(statement.columns)}] {order}"
            return f"INSERT INTO @{statement.into} {source} {statement.on_conflict}"
        case session.Update(table=table, columns=columns):
            names = tuple(f"new_{c}" if c in table.key else c for c in columns)
            assignments = ", ".join(f"{c} = v.{n}" for c, n in zip(columns, names, strict=True))
            if one_row:
                match = " AND ".join(f"t.{key} = v.{key}" for key in table.key)
                source = f"[{', '.join(names + table.key)}]"
                return f"UPDATE @{table.name} AS t SET {assignments} FROM {source} WHERE {match}"
            match = " AND ".join(f"{key} = v.{key}" for key in table.key)
            return f"""UPDATE @{table.name} AS t SET {assignments} FROM (
                SELECT *, (SELECT rowid FROM @{table.name} WHERE {match}) AS place
                FROM [{", ".join(names + table.key)}] OFFSET 0
            ) AS v WHERE t.rowid = v.place"""
        case session.Delete(table=table, tests=tests):
            sides = [f"{test.split()[0]}{index}" for index, test in enumerate(tests)]
            match = " AND ".join(f"{t} v.{side}" for t, side in zip(tests, sides, strict=True))
            if one_row:
                return f"DELETE FROM @{table.name} USING [{', '.join(sides)}] WHERE {match}"
            return f"""DELETE FROM @{table.name} WHERE rowid IN <<
                SELECT t.rowid FROM [{", ".join(sides)}] JOIN @{table.name} AS t ON <<{match}>>
            >>"""
        case session.Script(sql=sql):
            return sql
    raise TypeError(statement)


def bind(
    params: Sequence[int | str], kinds: tuple[Kind, ...], rows: Collection[session.Row] | None
) -> tuple[tuple[int, ...], list[bytes | None]]:
    """The types and values of a statement's parameters."""
    oids = [_OIDS["text" if isinstance(param, str) else "integer"] for param in params]
    values = _plain(params)
    if rows and len(rows) == 1:
        oids += [_OIDS[kind] for kind in kinds]
        values += _plain(*rows)
    elif rows:
        oids += [_ARRAY_OIDS[kind] for kind in kinds]
        values += map(_array, kinds, zip(*rows, strict=True))
    return tuple(oids), values


def _plain(values: Sequence[Any]) -> list[bytes | None]:
    return [
        _int64(each) if isinstance(each, int) else each.encode() if isinstance(each, str) else each
        for each in values
    ]


def _array(kind: Kind, values: Sequence[Any]) -> bytes:
    count = len(values)
    is_constant = values.count(values[0]) == count  # As most columns are.
    items = _items(kind, values[:1]) * count if is_constant else _items(kind, values)
    return b"".join([_array_header(1, 1, _OIDS[kind], count, 1), *items])


def _items(kind: Kind, values: Sequence[Any]) -> list[bytes]:
    if kind == "integer":
        return [_NULL if value is None else _sized_int64(8, value) for value in values]
    if kind == "text":
        values = [None if value is None else value.encode() for value in values]
    return [_NULL if value is None else _length(len(value)) + value for value in values]
