"""One SQLite store in memory, for every client and worker of a simulation."""

from perdure.journal.store import StoreOptions
from perdure.plugins.sql.session import Presence
from perdure.plugins.sqlite.files import MEMORY
from perdure.plugins.sqlite.store import SqliteStore


class _Roll(Presence):
    """Stands for the file locks that tell when a worker's process has died."""

    def __init__(self, gone: set[str]) -> None:
        self._gone = gone

    def vanished(self, worker: str) -> bool:
        return worker in self._gone


class SharedStore(SqliteStore):
    def __init__(self, options: StoreOptions) -> None:
        super().__init__(MEMORY, options)
        self.gone: set[str] = set()
        self.presence = self._ledger.presence = _Roll(self.gone)

    def forget_cached_rows(self) -> None:
        """As when another process has written."""
        self._ledger.forget()

    @property
    def changes(self) -> int:
        """It rises with every commit that writes a row."""
        return self._writer.connection.total_changes
