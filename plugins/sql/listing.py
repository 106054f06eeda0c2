"""Finding a page of the actors that a filter selects, by walking one index in the page's order."""

import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Final, NamedTuple

from perdure.journal.rows import LIVE, ActorRow, Filter
from perdure.plugins.sql.records import ACTOR_COLUMNS, read_actor
from perdure.plugins.sql.schema import BY_STATUS, HOLDS_ITEMS, TROUBLED
from perdure.plugins.sql.session import Row, Session, scalar

_FEW: Final = 3000  # So many can be read whole and sorted.
_HAS_LABEL: Final = """
    (SELECT 1 FROM @labels WHERE label = ? AND label_value = ? AND uid = t.uid) = 1"""
_IDS: Final = "SELECT t.uid, t.id FROM [uid] JOIN @actors AS t ON <<t.uid = v.uid>>"


class _Index(NamedTuple):
    """Some rows of `table`, each with the uid and id of an actor."""

    table: str
    by_id: str  # The condition that selects them from an index in order of id.
    by_uid: str | None
    params: tuple[Any, ...] = ()


_ALL: Final = _Index("actors", "true", "true")


def actors(db: Session, filter: Filter) -> list[ActorRow]:
    statuses = [None] if filter.statuses is None else sorted(set(filter.statuses))
    parts = [_select(db, filter, status) for status in statuses]
    rows = [read_actor(row).public() for part in parts for row in part]
    newest = filter.before_uid is not None
    # The order of code points is that of their UTF-8.
    rows.sort(key=attrgetter("uid" if newest else "id"), reverse=newest)
    del rows[filter.limit :]
    if parents := {(row.parent.uid,) for row in rows if row.parent}:
        ids: dict[int, str] = dict(db.query(_IDS, rows=parents))
        for row in rows:
            row.parent_id = ids.get(row.parent.uid) if row.parent else None
    return rows


def _select(db: Session, filter: Filter, status: str | None) -> Iterable[Row]:
    tests, params = _tests(filter, status)
    newest = filter.before_uid is not None
    bounds, limits = _bounds(filter)
    if filter.ids is not None:
        sql = f"""SELECT {ACTOR_COLUMNS} FROM [id] JOIN @actors AS t ON <<t.id = v.id>>
            WHERE {bounds.replace("d.id", "v.id").replace("d.uid", "t.uid + 0")} AND {tests}"""
        return db.query(sql, *limits, *params, rows=[(id,) for id in set(filter.ids)])
    index, is_small = _narrowest(db, filter, status)
    walk = index.by_uid if newest else index.by_id
    if walk is None or (is_small and newest):  # Read them all, and sort them.
        walk, order = index.by_id, "d.uid + 0 DESC"
        bounds = bounds.replace("d.uid", "d.uid + 0")
    else:
        order = "d.uid DESC" if newest else "d.id"
        bounds = bounds.replace("d.id", "d.id || ''") if newest else bounds
    if index.table == "actors":
        source, bounds, order = (
            "@actors AS t",
            bounds.replace("d.", "t."),
            order.replace("d.", "t."),
        )
    else:
        source = "@labels AS d JOIN @actors AS t ON <<t.uid = d.uid>>"
    sql = f"""SELECT {ACTOR_COLUMNS} FROM {source} WHERE {walk} AND {bounds} AND {tests}
        ORDER BY {order} LIMIT ?"""
    return db.query(sql, *index.params, *limits, *params, filter.limit)


def _narrowest(db: Session, filter: Filter, status: str | None) -> tuple[_Index, bool]:
    """The index with the fewest of the actors, and whether those are known to be few."""
    newest, by_label = filter.before_uid is not None, "label = ? AND label_value = ?"
    indexes = [_Index("labels", by_label, by_label, pair) for pair in (filter.labels or {}).items()]
    if filter.parent is not None:
        by_uid = "parent_uid = ? AND parent_uid > 0"
        indexes.append(_Index("actors", "parent_uid = ?", by_uid, (filter.parent,)))
    if status is not None:
        troubled = None if status in ("running", "completed") else f"status = ? AND {TROUBLED}"
        indexes.append(_Index("actors", f"status = ? AND {BY_STATUS}", troubled, (status,)))
    if filter.prefix and (newest or indexes) and (end := _successor(filter.prefix)):
        indexes.append(_Index("actors", "id >= ? AND id < ?", None, (filter.prefix, end)))
    if len(indexes) < 2 and not (newest and indexes and indexes[0].by_uid is None):
        return (*indexes, _ALL)[0], False
    sql = "SELECT count(*) FROM (SELECT 1 FROM @{} WHERE {} LIMIT ?) AS page"
    counts = [db.query(sql.format(*index[:2]), *index.params, _FEW) for index in indexes]
    fewest, first = min((scalar(rows), place) for place, rows in enumerate(counts))
    if fewest < _FEW:
        return indexes[first], True
    return next((each for each in indexes if each.by_uid or not newest), _ALL), False


def _bounds(filter: Filter) -> tuple[str, list[Any]]:
    prefix, after = filter.prefix or "", "" if filter.before_uid is not None else filter.after
    return _all_of(
        {
            # One lower bound, because a planner given two may seek to the lesser.
            "d.id >= ?" if prefix > after else "d.id > ?": max(prefix, after),
            "d.id < ?": _successor(prefix),
            "d.uid < ?": filter.before_uid,
        }
    )


def _tests(filter: Filter, status: str | None) -> tuple[str, list[Any]]:
    """ "+ 0" and "|| ''" keep a planner from the indexes that were not chosen."""
    where, params = _all_of(
        {
            "name = ?": filter.name,
            "version = ?": filter.version,
            "updated < ?": filter.updated_before,
            "parent_uid + 0 = ?": filter.parent,
            "status || '' = ?": status,
        }
    )
    if filter.prunable:
        where += f" AND (status || '' NOT IN {LIVE} OR oldest < base OR holds & {HOLDS_ITEMS} > 0)"
    for pair in (filter.labels or {}).items():
        where += f" AND {_HAS_LABEL}"
        params += pair
    if filter.contains:
        # Both databases lower only ASCII here, so the other letters of the text are replaced.
        lowered, text = "lower(t.id)", "".join(map(_lower, filter.contains))
        for letter in sorted({letter for letter in text if not letter.isascii()}):
            for capital in sorted({letter.upper(), letter.title(), *filter.contains} - {letter}):
                if len(capital) == 1 and _lower(capital) == letter:
                    lowered = f"replace({lowered}, ?, ?)"
                    params += capital, letter
        where += f" AND {lowered} LIKE ? ESCAPE '!'"
        params.append(f"%{text.replace('!', '!!').replace('%', '!%').replace('_', '!_')}%")
    return where, params


def _lower(letter: str) -> str:
    return letter.lower() if len(letter.lower()) == 1 else letter


def _all_of(tests: dict[str, Any]) -> tuple[str, list[Any]]:
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join(given) or "true", [*given.values()]


def _successor(prefix: str) -> str | None:
    """The least text that sorts after everything that starts with `prefix`."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return None
    code = ord(stem[-1]) + 1
    return stem[:-1] + chr(0xE000 if code == 0xD800 else code)  # Text has no surrogates.
