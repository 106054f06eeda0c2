"""What a plugin supplies to `SqlStore`: connections and transactions."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from perdure.journal.errors import StoreError
from perdure.journal.generics import T
from perdure.journal.hints import Changes
from perdure.plugins.sql.migrations.steps import Step
from perdure.plugins.sql.session import Presence, Session


class Database(ABC):
    """Called from several threads. Every failure is a `StoreError` with no password in it."""

    def __init__(self, kind: str, location: str) -> None:
        self.kind, self.location = kind, location  # For error messages.
        self.presence = Presence()
        self.closed = threading.Event()  # Set just before `close`, to end any wait.
        self.pid = os.getpid()
        # Set inside each commit. Once that is stored, others' `changed` should give it.
        self.to_announce: Changes = False

    def __repr__(self) -> str:
        return f"{self.kind} store {self.location}"

    @abstractmethod
    def write(self, action: Callable[[Session], T], durable: bool = True) -> T:
        """Call `action` in a transaction and commit, for one thread at a time.

        After a conflict, roll back and call it again. Unless `durable`, the commit needs no fsync.
        Raise `WriteRejected` for a bad value, and set `uncertain` if the commit may be stored.
        """

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Session]:
        """A session that sees one state of the database, and holds up no writer."""

    @abstractmethod
    def stored_format(self) -> int:
        """What `upgrade` recorded, or 0 in an empty database. Refuse one that is not a store."""

    @abstractmethod
    def upgrade(self, steps: list[Step], format: int) -> None:
        """Inside the transaction of `migrating`, take the steps and record `format`."""

    @abstractmethod
    def close(self) -> None: ...

    # For speed

    def read(self, action: Callable[[Session], T]) -> T:
        """A brief `snapshot`. `action` may be called more than once."""
        with self.snapshot() as db:
            return action(db)

    def now(self) -> int:
        return self.read(lambda db: db.now())

    def changed(self) -> Changes:
        """As `Store.changed`."""
        return False

    def others_wrote(self) -> bool:
        """Asked once in each commit. False keeps the rows that earlier commits cached."""
        return True

    # For a database whose transactions write side by side, or are tried again

    def migrating(self, action: Callable[[Session], bool]) -> bool:
        """`write`, while no other process is migrating. Return False to be called again."""
        return self.write(action)

    def stop_writers(self) -> None:  # noqa: B027
        """Inside the transaction of `migrating`, keep every other commit out until it ends."""

    def loading(self, fill: Callable[[Session], None]) -> None:
        """`write`, keeping every other commit out. `fill` is slow, and can be called only once."""
        self.write(fill)

    # For `perdure check`

    def damage(self) -> list[str]:
        """A sentence for each fault that the database finds in its own files."""
        return []

    def require_open(self) -> None:
        if self.pid != os.getpid():
            raise StoreError(f"{self} was opened before a fork. Open it again.")
        if self.closed.is_set():
            raise StoreError(f"{self} is closed.")
