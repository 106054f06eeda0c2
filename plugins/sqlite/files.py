"""Opening, recognising and upgrading a database file, and putting its errors into words."""

import os
import sqlite3
from contextlib import closing, suppress
from typing import Final
from urllib.parse import quote

from perdure.journal.errors import StoreError, WriteRejected
from perdure.plugins.address import MEMORY as MEMORY
from perdure.plugins.sql.migrations.steps import OnPostgres, Step, ToBytes
from perdure.plugins.sql.migrator import require_readable
from perdure.plugins.sqlite import forks
from perdure.plugins.sqlite.session import STATEMENT_CACHE, SqliteSession

APPLICATION_ID: Final = int.from_bytes(b"PRDR")

_BUSY_SECONDS: Final = 0.05  # How long a wait goes on before it looks whether the store has closed.
_BAD_VALUES: Final = (sqlite3.DataError, sqlite3.IntegrityError, OverflowError, UnicodeError)
_REMEDIES: Final = {
    sqlite3.SQLITE_FULL: "The disk is full. Free some space, and try again.",
    sqlite3.SQLITE_IOERR: "The disk may be full or failing.",
    sqlite3.SQLITE_READONLY: "The file or its directory is read-only.",
    sqlite3.SQLITE_CANTOPEN: "Check the permissions of the file and its directory.",
    sqlite3.SQLITE_CORRUPT: "The file is corrupt. Restore it from a backup.",
    sqlite3.SQLITE_NOTADB: "The file is not a perdure store, or is corrupt.",
}


def require_version() -> None:
    if sqlite3.sqlite_version_info < (3, 33):  # The first to have UPDATE ... FROM.
        raise StoreError(
            f"perdure needs SQLite 3.33 or newer, and this Python has {sqlite3.sqlite_version}. "
            "Use a Python built with a newer SQLite, or PostgreSQL."
        )


def create_private(path: str) -> None:
    """Make an empty file for its owner alone. If that fails, opening the file will say why."""
    # Closing the file would drop the locks of another thread that had connected to it meanwhile.
    with forks.no_fork, suppress(OSError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def uri(path: str, mode: str) -> str:
    return path if path == MEMORY else f"file:{quote(os.fsencode(path))}?mode={mode}"


def connect(path: str, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(
        uri(path, mode),
        uri=True,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=STATEMENT_CACHE,
    )


def error_code(error: BaseException) -> int:
    """The extended result code, or 0 for an error that did not come from SQLite itself."""
    return getattr(error, "sqlite_errorcode", 0)


def is_busy(error: BaseException) -> bool:
    return error_code(error) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def explain(path: str, error: Exception, *, uncertain: bool = False) -> StoreError:
    remedy = _REMEDIES.get(error_code(error) & 0xFF, "")
    rejected = isinstance(error, _BAD_VALUES) and not uncertain
    kind = WriteRejected if rejected else StoreError
    return kind(f"SQLite store {path}: {error}. {remedy}".rstrip(), uncertain=uncertain)


def stored_format(connection: sqlite3.Connection, path: str) -> int:
    """0 for an empty database. One that is not ours, or is too new, is an error."""
    [(application, version, objects)] = connection.execute(
        """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
        FROM pragma_application_id, pragma_user_version"""
    )
    if application != APPLICATION_ID and (application or version or objects):
        raise StoreError(
            f"{path} is an SQLite database, but not a perdure store. Use another path."
        )
    return require_readable(version, path)


def upgrade(db: SqliteSession, steps: list[Step], format: int) -> None:
    import sqlite_utils  # Slow to import, and seldom needed.

    tables = sqlite_utils.Database(db.connection, execute_plugins=False, recursive_triggers=False)
    for step in steps:
        match step:
            case str():
                db.execute(step)
            case ToBytes(table, column):
                tables.table(table).transform(types={column: bytes})
                db.execute(f"UPDATE {table} SET {column} = CAST({column} AS BLOB)")
            case OnPostgres():
                pass
            case _:
                step(db)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {format}")


def inspect(path: str) -> int:
    """`stored_format`, leaving the file and its directory as they were."""
    if not os.path.isdir(directory := os.path.dirname(path)):
        raise StoreError(f"Cannot open {path}: the directory {directory} does not exist.")
    if os.path.isdir(path):
        raise StoreError(f"Cannot open {path}: it is a directory. Name a file in it.")
    if not os.path.exists(path):
        return 0
    # On closing, a writer would fold in a WAL that it found, and a reader would leave one it made.
    with closing(connect(path, "ro" if os.path.exists(f"{path}-wal") else "rw")) as connection:
        version = stored_format(connection, path)
    if not version and os.path.getsize(path) == 1:  # SQLite takes any one byte for an empty file.
        raise StoreError(f"{path} is not a perdure store. Use another path.")
    return version
