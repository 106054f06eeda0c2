"""What a store remembers from one commit to the next."""

from typing import Final, TypeAlias

from perdure.journal.rows import Address
from perdure.plugins.sql.records import Actor, JobState
from perdure.plugins.sql.session import Row

ActorKey: TypeAlias = int | str  # A uid or an id.

_MOST_ENTRIES: Final = 8192


class RowCache:
    """Used by one transaction at a time, which changes the cached rows in place."""

    def __init__(self) -> None:
        self.is_kept = False  # The rows are left from the commit before this one.
        self.actors: dict[ActorKey, Actor] = {}
        self.jobs: dict[Address, JobState] = {}
        self.leaseholders: set[str] = set()
        # For a uid and a channel, a position at or before which no mail is left.
        self.taken_until: dict[tuple[int, str], int] = {}
        # The time of the newest turn that was accepted without a write. No later mail is older.
        self.promised_time = 0
        self.expired_leases: dict[str, set[Row]] = {}  # Those that each worker saw last.

    def clear_rows(self) -> None:
        """Drop what another writer may have changed."""
        self.actors.clear()
        self.jobs.clear()
        self.leaseholders.clear()

    def clear(self) -> None:
        """Drop what a failed commit may have changed."""
        self.clear_rows()
        self.taken_until.clear()

    def trim(self) -> None:
        if len(self.actors) + len(self.jobs) + len(self.taken_until) <= _MOST_ENTRIES:
            return
        for entries in (self.actors, self.jobs, self.taken_until):
            if len(entries) > _MOST_ENTRIES:
                entries.clear()
