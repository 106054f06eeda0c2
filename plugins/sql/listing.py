"""Finding the actors that a filter selects, by walking one index in the filter's order."""

import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Final, NamedTuple

from perdure.journal.rows import LIVE, ActorRow, Filter
from perdure.plugins.sql.records import ACTOR_COLUMNS, read_actor
from perdure.plugins.sql.schema import BY_STATUS, HOLDS_ITEMS, TROUBLED
from perdure.plugins.sql.session import Row, Session, scalar

_FEW: Final = 3000  # So many are quickly read whole and sorted.
_MANY: Final = 30_000  # Indexes are counted this far, to choose between them.
_FINAL_SIGMA: Final = "\N{GREEK SMALL LETTER FINAL SIGMA}"  # Its capital has two small forms.
_HAS_LABEL: Final = """
    (SELECT 1 FROM @labels WHERE label = ? AND label_value = ? AND uid = t.uid) = 1"""
_EVERY: Final = 2**31 - 1  # A limit that only keeps a planner to the order of a subquery.
_BY_PREFIX: Final = "id >= ? AND id < ?"
_BY_UID: Final = "SELECT {} FROM [uid] JOIN @actors AS t ON <<t.uid = v.uid>>"


class _Index(NamedTuple):
    """Some rows of `table`, each with the uid and id of an actor."""

    table: str
    by_id: str  # The condition that selects them from an index in order of id.
    by_uid: str | None
    params: tuple[Any, ...] = ()


_ALL: Final = _Index("actors", "true", "true")


def actors(db: Session, filter: Filter) -> list[ActorRow]:
    return _read(db, filter, _walks(db, filter), None, filter.limit)


def search(db: Session, filter: Filter, scan: int) -> tuple[list[ActorRow], Filter | None]:
    walks = _walks(db, filter)
    stop = _stop(db, filter, walks, scan)
    rows = _read(db, filter, walks, stop, filter.limit + 1)
    if rows[filter.limit :]:
        stop = getattr(rows[filter.limit if filter.backwards else filter.limit - 1], filter.key)
    return rows[: filter.limit], None if stop is None else filter.starting(stop)


def count(db: Session, filter: Filter, scan: int) -> tuple[int, Filter | None]:
    walks = _walks(db, filter)
    stop = _stop(db, filter, walks, scan)
    counts = [walk.count(db, stop) for walk in walks]
    total = sum(number for rows in counts for (number,) in rows)
    return total, None if stop is None else filter.starting(stop)


class _Walk:
    """The statements that go through one index, for the actors of one status or of any."""

    def __init__(self, db: Session, filter: Filter, status: str | None) -> None:
        self._filter = filter
        self._tests, self._params = _tests(filter, status)
        by_ids = filter.ids is not None
        self._index, self.is_short = (_ALL, True) if by_ids else _narrowest(db, filter, status)
        self._walked = "t" if self._index.table == "actors" else "d"
        self._where, self._key = self._index.by_id, f"{self._walked}.{filter.key}"
        self._is_sorted = filter.key == "uid" and self.is_short  # Read them all, and sort them.
        if self._is_sorted:
            self._key += " + 0"
        elif filter.key == "uid":
            self._where = self._index.by_uid or "true"
        elif by_ids:
            self._key = "v.id"
        self._direction = "DESC" if filter.descending else "ASC"
        self._order = f"ORDER BY {self._key} {self._direction}"

    def stop(self, db: Session, scan: int) -> Iterable[Row]:
        """The key that is `scan` entries on, if the index has so many."""
        bounds, limits = _bounds(self._filter, self._key, None)
        sql = f"""SELECT {self._key} FROM @{self._index.table} AS {self._walked}
            WHERE {self._where} AND {bounds} {self._order} LIMIT 1 OFFSET ?"""
        return db.query(sql, *self._index.params, *limits, scan - (not self._filter.backwards))

    def rows(self, db: Session, stop: str | int | None, limit: int) -> Iterable[Row]:
        if self._is_sorted and self._filter.ids is None:  # Whole rows are slow to sort.
            uids = [*self._select(db, "SELECT t.uid FROM {}", stop, limit)]
            return db.query(_BY_UID.format(ACTOR_COLUMNS), rows=uids) if uids else ()
        return self._select(db, f"SELECT {ACTOR_COLUMNS} FROM {{}}", stop, limit)

    def count(self, db: Session, stop: str | int | None) -> Iterable[Row]:
        return self._select(db, "SELECT count(*) FROM (SELECT 1 FROM {}) AS page", stop, _EVERY)

    def _select(self, db: Session, form: str, stop: str | int | None, limit: int) -> Iterable[Row]:
        bounds, limits = _bounds(self._filter, self._key, stop)
        where = f"WHERE {self._where} AND {bounds} AND {self._tests}"
        params = *self._index.params, *limits, *self._params
        if (ids := self._filter.ids) is not None:
            sql = form.format(f"[id] JOIN @actors AS t ON <<t.id = v.id>> {where}")
            return db.query(sql, *params, rows=[(id,) for id in set(ids)])
        if self._is_sorted:  # Sort first, so that the tests can stop once the page is full.
            sql = f"""(SELECT {self._key} AS uid FROM @{self._index.table} AS {self._walked}
                WHERE {self._where} AND {bounds} {self._order} LIMIT {_EVERY}) AS v
                JOIN @actors AS t ON <<t.uid = v.uid>> WHERE {self._tests}
                ORDER BY v.uid {self._direction} LIMIT ?"""
            return db.query(form.format(sql), *params, limit)
        source = "@actors AS t"
        if self._index.table == "labels":
            source = "@labels AS d JOIN @actors AS t ON <<t.uid = d.uid>>"
        return db.query(form.format(f"{source} {where} {self._order} LIMIT ?"), *params, limit)


def _walks(db: Session, filter: Filter) -> list[_Walk]:
    statuses = [None] if filter.statuses is None else sorted(set(filter.statuses))
    return [_Walk(db, filter, status) for status in statuses]


def _stop(db: Session, filter: Filter, walks: list[_Walk], scan: int) -> str | int | None:
    """The key at which to stop, so that no walk is longer than `scan`. None is the end."""
    answers = [walk.stop(db, scan) for walk in walks if not walk.is_short]
    stops = [key for rows in answers for (key,) in rows]
    return (max if filter.descending else min)(stops, default=None)


def _read(
    db: Session, filter: Filter, walks: list[_Walk], stop: str | int | None, limit: int
) -> list[ActorRow]:
    parts = [walk.rows(db, stop, limit) for walk in walks]
    rows = [read_actor(row).public() for part in parts for row in part]
    # The order of code points is that of their UTF-8.
    rows.sort(key=attrgetter(filter.key), reverse=filter.descending)
    del rows[limit:]
    if parents := {(row.parent.uid,) for row in rows if row.parent}:
        ids: dict[int, str] = dict(db.query(_BY_UID.format("t.uid, t.id"), rows=parents))
        for row in rows:
            row.parent_id = ids.get(row.parent.uid) if row.parent else None
    return rows


def _narrowest(db: Session, filter: Filter, status: str | None) -> tuple[_Index, bool]:
    """The index with the fewest of the actors, and whether to read all of it at once."""
    newest, by_label = filter.key == "uid", "label = ? AND label_value = ?"
    indexes = [_Index("labels", by_label, by_label, pair) for pair in (filter.labels or {}).items()]
    if filter.parent is not None:
        by_uid = "parent_uid = ? AND parent_uid > 0"
        indexes.append(_Index("actors", "parent_uid = ?", by_uid, (filter.parent,)))
    if status is not None:
        troubled = None if status in ("running", "completed") else f"status = ? AND {TROUBLED}"
        indexes.append(_Index("actors", f"status = ? AND {BY_STATUS}", troubled, (status,)))
    if filter.prefix and (newest or indexes) and (end := _successor(filter.prefix)):
        indexes.append(_Index("actors", _BY_PREFIX, None, (filter.prefix, end)))
    if len(indexes) < 2 and not (newest and indexes and indexes[0].by_uid is None):
        return (*indexes, _ALL)[0], False
    sql = "SELECT count(*) FROM (SELECT 1 FROM @{} WHERE {} LIMIT ?) AS page"
    counts = [db.query(sql.format(*index[:2]), *index.params, _MANY) for index in indexes]
    fewest, first = min((scalar(rows), place) for place, rows in enumerate(counts))
    if fewest < _MANY:
        index = indexes[first]
        if fewest < _FEW or (newest and index.by_uid is None):
            return index, True
        return _ALL if index.by_id == _BY_PREFIX else index, False  # The bounds have the prefix.
    return next((each for each in indexes if each.by_uid or not newest), _ALL), False


def _bounds(filter: Filter, key: str, stop: Any) -> tuple[str, list[Any]]:
    """At most one on each side, because a planner given two may seek to the looser."""
    start: Any = filter.start
    after, until = (stop, start) if filter.backwards else (start, stop)
    if filter.key == "uid":
        return _all_of({f"{key} < ?": after, f"{key} >= ?": until})
    prefix, after = filter.prefix or "", after or ""
    low = {f"{key} >= ?": prefix} if prefix > after else {f"{key} > ?": after}
    end = _successor(prefix)
    high = (
        {f"{key} < ?": end} if until is None or (end and end <= until) else {f"{key} <= ?": until}
    )
    return _all_of(low | high)


def _tests(filter: Filter, status: str | None) -> tuple[str, list[Any]]:
    """ "+ 0" and "|| ''" keep a planner from the indexes that were not chosen."""
    prefix = filter.prefix if filter.key == "uid" else None  # In order of id, it is in the bounds.
    where, params = _all_of(
        {
            "t.id || '' >= ?": prefix,
            "t.id || '' < ?": _successor(prefix or ""),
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
            others = {letter.upper(), letter.title(), _FINAL_SIGMA, *filter.contains} - {letter}
            for other in sorted(others):
                if len(other) == 1 and _lower(other) == letter:
                    lowered = f"replace({lowered}, ?, ?)"
                    params += other, letter
        where += f" AND {lowered} LIKE ? ESCAPE '!'"
        params.append(f"%{text.replace('!', '!!').replace('%', '!%').replace('_', '!_')}%")
    return where, params


def _lower(letter: str) -> str:
    lowered = (letter.upper() if letter == _FINAL_SIGMA else letter).lower()
    return lowered if len(lowered) == 1 else letter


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
