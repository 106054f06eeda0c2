"""One SQLite store in memory, for every client and worker of a simulation."""

from perdure.journal.store import StoreOptions
from perdure.plugins.address import MEMORY
from perdure.plugins.sql.session import Presence
from perdure.plugins.sqlite.database import SqliteDatabase, SqliteStore


class _SimulatedPresence(Presence, set[str]):
    """The workers whose process has died, in place of the file locks that would tell."""

    def vanished(self, worker: str) -> bool:
        return worker in self


class SharedStore(SqliteStore):
    def __init__(self, options: StoreOptions) -> None:
        database = SqliteDatabase(MEMORY, options)
        database.presence = self.gone = _SimulatedPresence()
        super().__init__(database, options)
