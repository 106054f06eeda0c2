"""What a database supplies to the shared logic.

Shared SQL is what both databases understand, plus these marks:

    @table                      the table, in the store's schema
    ?                           a parameter
    rowid                       a row's place, good for one statement
    [a, b]                      `rows` as a relation named `v`, with these columns
    JOIN @table AS t ON <<...>> look `t` up once for each row of `v`
    IN <<SELECT ...>>           run the subquery first, and look each value up
    {lock}                      lock the selected rows until the transaction ends
    {nowait}                    the same, but start the commit again rather than wait out of order
    {skip}                      the same, but leave out rows that others hold
    {share}                     keep others from deleting the selected rows

The forms with << >> leave a planner no choice. These tables go from empty to huge in seconds, so
a plan drawn from their statistics cannot be trusted.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Final, Protocol, TypeAlias

from perdure.plugins.sql.schema import Table

Row: TypeAlias = tuple[Any, ...]

RELATION: Final = re.compile(r"\[([\w, ]+)\]")
LOOKUP: Final = re.compile(r"JOIN (@\w+) AS t\s+ON <<(.*?)>>", re.DOTALL)

_ranks = count()


@dataclass(frozen=True, eq=False)
class Statement:
    """A change to many rows. Those that wait together run in the order of their definition."""

    rank: int = field(default_factory=_ranks.__next__, kw_only=True)


@dataclass(frozen=True, eq=False)
class Insert(Statement):
    """Each row has all the table's columns but the `fixed` ones, which cost nothing to send."""

    table: Table
    replace: bool = False
    fixed: Mapping[str, int | str | bytes | None] = field(default_factory=dict)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for column in self.table.columns if column not in self.fixed)

    @property
    def into(self) -> str:
        return f"{self.table.name} ({', '.join((*self.columns, *self.fixed))})"

    def literals(self, no_bytes: str) -> str:
        """What follows a row's own values. The only fixed bytes are empty, spelled `no_bytes`."""
        spelled: dict[object, str] = {None: "NULL", b"": no_bytes}
        return "".join(f", {spelled.get(value) or repr(value)}" for value in self.fixed.values())

    @property
    def on_conflict(self) -> str:
        if not self.replace:
            return ""
        key = self.table.key
        rest = [f"{column} = excluded.{column}" for column in self.table.columns[len(key) :]]
        action = f"UPDATE SET {', '.join(rest)}" if rest else "NOTHING"
        return f"ON CONFLICT ({', '.join(key)}) DO {action}"


@dataclass(frozen=True, eq=False)
class Update(Statement):
    """Each row has the new values of `columns`, and then the table's key."""

    table: Table
    columns: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Delete(Statement):
    """Each row has the right-hand sides of `tests`, which are such as "uid =" or "last <="."""

    table: Table
    tests: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Script(Statement):
    """Shared SQL with a relation in it."""

    sql: str


class Session(Protocol):
    """One connection, inside a transaction. Statements take effect in the order of the calls."""

    def query(self, sql: str, *params: Any, rows: Collection[Row] | None = None) -> Iterable[Row]:
        """The answer may not be awaited until it is iterated, so that queries can travel together.

        `rows` may be split over several statements, each with its own ORDER BY and LIMIT.
        """

    def execute(self, sql: str, *params: Any, rows: Collection[Row] | None = None) -> None: ...

    def change(self, statement: Statement, rows: Collection[Row]) -> None: ...

    def stream(self, sql: str) -> Iterator[Row]:
        """A query whose answer need not fit in memory."""

    def now(self) -> int: ...

    def new_uids(self, count: int) -> Iterable[Row]:
        """Rising uids that no stored actor has ever had."""


class Presence:
    """Tells that a worker's process is gone sooner than its lease would. The default never can."""

    def arrive(self, worker: str) -> None:
        """The worker is joining, from this process."""

    def depart(self, worker: str) -> None:
        """The worker has left or was dismissed."""

    def vanished(self, worker: str) -> bool:
        return False


def scalar(rows: Iterable[Row]) -> Any:
    """The first column of the first row, or None."""
    for row in rows:
        return row[0]
    return None
