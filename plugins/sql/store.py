"""The store contract, on any `Database`."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

from perdure.journal.errors import StoreError
from perdure.journal.hints import Changes
from perdure.journal.notices import Receipt
from perdure.journal.store import StoreOptions, Table, Unfinished
from perdure.journal.writes import Beat, Fetch, Poll, Write
from perdure.plugins.sql import commit, transfer
from perdure.plugins.sql.cache import ActorKey, RowCache
from perdure.plugins.sql.database import Database
from perdure.plugins.sql.migrator import migrate
from perdure.plugins.sql.reads import Reads
from perdure.plugins.sql.session import Session
from perdure.plugins.sql.transaction import Transaction

_Writer = Callable[[Callable[[Session], Receipt], bool], Receipt]

# Claims and leases are void after a power cut, so these writes are not worth an fsync.
_NEED_NO_FSYNC: Final = frozenset({Poll, Fetch, Beat})


class SqlStore(Reads):
    """Creates or upgrades the tables as it opens, and closes `database` if that fails."""

    def __init__(self, database: Database, options: StoreOptions) -> None:
        self.database = database
        self._options = options
        self.cache = RowCache()
        self._cached_from: Session | None = None
        self._unconfirmed: set[object] = set()  # Commits that may have left wrong rows cached.
        try:
            migrate(database, options)
        except BaseException:
            self.close()
            raise

    def commit(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        durable = not _NEED_NO_FSYNC.issuperset(map(type, writes))
        return self.commit_through(self.database.write, worker, writes, durable)

    def commit_through(
        self, write: _Writer, worker: str | None, writes: Sequence[Write[Any]], durable: bool
    ) -> Receipt:
        """`commit`, with `write` in place of `Database.write`."""
        lock: list[ActorKey] = []
        token = object()

        def attempt(db: Session) -> Receipt:
            self.cache.is_kept = not self.database.others_wrote()
            if not self.cache.is_kept:
                self.cache.clear_rows()
            if self._unconfirmed or db is not self._cached_from:  # After a failure or a failover.
                self._unconfirmed.clear()
                self.forget()
            self._unconfirmed.add(token)
            self._cached_from = db
            admit, presence = self._options.admit, self.database.presence
            tx = Transaction(db, self.cache, worker, admit, presence)
            try:
                receipt = self.apply(tx, writes, lock)
            finally:
                lock.extend(tx.locked_late)
            self.database.to_announce = receipt.changed
            return receipt

        def confirmed(receipt: Receipt) -> Receipt:
            self._unconfirmed.discard(token)
            return receipt

        self.require_writable()
        try:
            return confirmed(write(attempt, durable))
        except Unfinished as unfinished:
            finish = unfinished.finish
            raise Unfinished(lambda: confirmed(finish())) from None

    def apply(self, tx: Transaction, writes: Sequence[Write[Any]], lock: list[ActorKey]) -> Receipt:
        """One attempt at a commit, inside its transaction."""
        return commit.apply(tx, writes, lock)

    def forget(self) -> None:
        """Drop all that earlier commits left in memory."""
        self.cache.clear()

    def load(self, tables: Iterable[Table]) -> None:
        self.require_writable()
        self.database.loading(lambda db: transfer.load(db, tables))

    def require_writable(self) -> None:
        self.database.require_open()
        if self._options.read_only:
            raise StoreError(f"{self.database} was opened read-only.")

    def changed(self) -> Changes:
        return self.database.changed()

    def close(self) -> None:
        if self.database.pid == os.getpid():  # A forked child leaves its parent's connections be.
            self.database.closed.set()
            self.database.close()
