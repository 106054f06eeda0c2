"""One SQLite store in memory, for every client and worker of a simulation."""

from perdure.journal.store import StoreOptions
from perdure.plugins.address import MEMORY
from perdure.plugins.sql.session import Presence
from perdure.plugins.sqlite.database import SqliteDatabase, SqliteStore


class _SimulatedPresence(Presence):
    """Stands for the file locks that tell when a worker's process has died."""

    def __init__(self, gone: set[str]) -> None:
        self._gone = gone

    def vanished(self, worker: str) -> bool:
        return worker in self._gone


class SharedStore(SqliteStore):
    def __init__(self, options: StoreOptions) -> None:
        self.gone: set[str] = set()
        database = SqliteDatabase(MEMORY, options)
        database.presence = _SimulatedPresence(self.gone)
        self._connection = database.writer.connection
        super().__init__(database, options)

    def forget_cached_rows(self) -> None:
        """As when another process has written."""
        self.cache.clear_rows()

    @property
    def changes(self) -> int:
        """It rises with every commit that writes a row."""
        return self._connection.total_changes
