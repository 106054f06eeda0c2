"""Bringing a store to the newest format, in one transaction, while no older worker is alive."""

import time
from collections.abc import Callable
from typing import Final, Protocol

from perdure.journal.errors import StoreError
from perdure.journal.time import SECOND
from perdure.plugins.sql.migrations import format_1, format_2
from perdure.plugins.sql.migrations.steps import Step
from perdure.plugins.sql.schema import FORMAT
from perdure.plugins.sql.session import Presence, Session

MIGRATIONS: Final = (format_1.STEPS, format_2.STEPS)

# After an outage of the database every lease has expired, and the living need time to renew.
LEAST_WAIT_SECONDS = 3.0
_MOST_WAIT_SECONDS: Final = 120


class Layout(Protocol):
    """What a database supplies to the runner."""

    @property
    def db(self) -> Session: ...

    def stored_format(self) -> int:
        """0 where there is no store yet. What is not a store, or is too new, is an error."""

    def exclusively(self, action: Callable[[], bool]) -> bool:
        """Call `action` in a transaction, while no other process is migrating."""

    def stop_writers(self) -> None:
        """Keep every other commit out until the transaction ends."""

    def apply(self, steps: list[Step]) -> None:
        """Take the steps, and record that the store has `FORMAT`."""


def migrate(layout: Layout, where: str, presence: Presence, *, read_only: bool) -> None:
    """For a store that was found to be older than `FORMAT`, or not to exist."""
    if read_only:
        raise StoreError(
            f"{where} has an older storage format, and was opened read-only. Stop its workers, "
            "and upgrade it with `perdure migrate STORE`."
        )
    workers = _OldWorkers(layout.db, where, presence)

    def attempt() -> bool:
        if (found := layout.stored_format()) == FORMAT:
            return True
        if found:
            if not workers.are_dead():  # The first look holds up no running service.
                return False
            layout.stop_writers()
            if not workers.are_dead():
                return False
            for (id,) in layout.db.query("SELECT id FROM @workers"):
                presence.depart(id)
        layout.apply([step for steps in MIGRATIONS[found:] for step in steps])
        return True

    while not layout.exclusively(attempt):
        time.sleep(0.1)


class _OldWorkers:
    """Watches leases. One that is renewed shows a live worker, and one that runs out a dead one."""

    def __init__(self, db: Session, where: str, presence: Presence) -> None:
        self._db, self._where, self._presence = db, where, presence
        self._first: dict[str, int] | None = None
        self._since = time.monotonic()

    def are_dead(self) -> bool:
        """False while it is too soon to tell. A live one is an error."""
        rows = self._db.query("SELECT id, expires FROM @workers ORDER BY id")
        leases = {id: expires for id, expires in rows if not self._presence.vanished(id)}
        if self._first is None:
            self._first, self._since = leases, time.monotonic()
        if not leases:
            return True
        left = (max(leases.values()) - self._db.now()) / SECOND
        waited = time.monotonic() - self._since
        is_renewed = bool(leases.items() - self._first.items())
        if is_renewed or (left > 0 and waited + left > _MOST_WAIT_SECONDS):
            raise StoreError(
                f"{self._where} cannot be upgraded to storage format {FORMAT} while workers of an "
                f"older perdure hold leases ({', '.join(leases)}). Stop every process that runs "
                "actors on it, and try again. The lease of one that was killed runs out within "
                f"{max(left, 1):.0f} seconds."
            )
        return left <= 0 and waited >= LEAST_WAIT_SECONDS
