"""SQLite's side of a migration."""

from collections.abc import Callable
from dataclasses import dataclass

from perdure.plugins.sql.migrations.steps import OnPostgres, Step, ToBytes
from perdure.plugins.sql.schema import FORMAT
from perdure.plugins.sqlite import files
from perdure.plugins.sqlite.session import SqliteSession


@dataclass
class SqliteLayout:
    db: SqliteSession
    path: str
    write: Callable[[Callable[[], bool]], bool]  # Runs its argument in a write transaction.

    def stored_format(self) -> int:
        return files.stored_format(self.db.connection, self.path)

    def exclusively(self, action: Callable[[], bool]) -> bool:
        return self.write(action)

    def stop_writers(self) -> None:
        """A write transaction has done so already."""

    def apply(self, steps: list[Step]) -> None:
        from sqlite_utils import Database

        database = Database(self.db.connection, execute_plugins=False, recursive_triggers=False)
        for step in steps:
            match step:
                case str():
                    self.db.execute(step)
                case ToBytes(table, column):
                    database.table(table).transform(types={column: bytes})
                    self.db.execute(f"UPDATE {table} SET {column} = CAST({column} AS BLOB)")
                case OnPostgres():
                    pass
                case _:
                    step(self.db)
        self.db.execute(f"PRAGMA application_id = {files.APPLICATION_ID}")
        self.db.execute(f"PRAGMA user_version = {FORMAT}")
