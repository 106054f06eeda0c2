"""What a migration is made of.

Most steps are one statement of shared SQL, in which the types are INTEGER, TEXT and BLOB, and X''
is the empty BLOB. A step may also be a function that takes the session.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from perdure.plugins.sql.session import Session


class OnPostgres(NamedTuple):
    """A statement that is run as it is written, and that SQLite leaves out."""

    sql: str


class ToBytes(NamedTuple):
    """A TEXT column becomes a BLOB that holds its UTF-8."""

    table: str
    column: str


Step: TypeAlias = str | OnPostgres | ToBytes | Callable[[Session], None]


def table(name: str, key: str, rest: str = "") -> str:
    """CREATE TABLE. A column is an INTEGER unless it has ":TEXT" or ":BLOB". "?" allows null."""
    lines = []
    for column in f"{key} {rest}".split():
        label, _, kind = column.rstrip("?").partition(":")
        lines.append(f"{label} {kind or 'INTEGER'}{'' if column.endswith('?') else ' NOT NULL'}")
    lines.append(f"PRIMARY KEY ({', '.join(c.partition(':')[0] for c in key.split())})")
    return f"CREATE TABLE @{name} (\n  " + ",\n  ".join(lines) + "\n)"
