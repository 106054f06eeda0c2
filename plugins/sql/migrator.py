"""Bringing a store to the newest format, in one transaction, while no older worker is alive."""

import time
from typing import Final

from perdure.journal.errors import StoreError
from perdure.journal.store import StoreOptions
from perdure.journal.time import SECOND
from perdure.plugins.sql.database import Database
from perdure.plugins.sql.migrations import format_1, format_2
from perdure.plugins.sql.schema import FORMAT
from perdure.plugins.sql.session import Session

MIGRATIONS: Final = (format_1.STEPS, format_2.STEPS)

# After an outage of the database every lease has expired, and the living need time to renew.
LEAST_WAIT_SECONDS = 3.0
_MOST_WAIT_SECONDS: Final = 120


def require_readable(found: int, location: str) -> int:
    if found not in range(FORMAT + 1):
        raise StoreError(
            f"{location} has storage format {found}, and this perdure reads only format {FORMAT}. "
            "Upgrade perdure."
        )
    return found


def migrate(database: Database, options: StoreOptions) -> None:
    """Create the store or upgrade it, if it needs either and `options` allow."""
    location = database.location
    if (found := require_readable(database.stored_format(), location)) == FORMAT:
        return
    if not found and (options.read_only or not options.create):
        raise StoreError(f"There is no perdure store at {location}. Check the URL.")
    if options.read_only:
        raise StoreError(
            f"{location} has an older storage format, and was opened read-only. Stop its workers, "
            "and upgrade it with `perdure migrate STORE`."
        )
    workers = _OldWorkers(database)

    def attempt(db: Session) -> bool:
        if (found := require_readable(database.stored_format(), location)) == FORMAT:
            return True
        if found:
            if not workers.are_dead(db):  # The first look holds up no running service.
                return False
            database.stop_writers()
            if not workers.are_dead(db):
                return False
            for (id,) in db.query("SELECT id FROM @workers"):
                database.presence.depart(id)
        database.upgrade([step for steps in MIGRATIONS[found:] for step in steps], FORMAT)
        return True

    while not database.migrating(attempt):
        time.sleep(0.1)


class _OldWorkers:
    """Watches leases. One that is renewed shows a live worker, and one that runs out a dead one."""

    def __init__(self, database: Database) -> None:
        self._where, self._presence = database.location, database.presence
        self._first: dict[str, int] | None = None
        self._since = time.monotonic()

    def are_dead(self, db: Session) -> bool:
        """False while it is too soon to tell. A live one is an error."""
        rows = db.query("SELECT id, expires FROM @workers ORDER BY id")
        leases = {id: expires for id, expires in rows if not self._presence.vanished(id)}
        if self._first is None:
            self._first, self._since = leases, time.monotonic()
        if not leases:
            return True
        left = (max(leases.values()) - db.now()) / SECOND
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
