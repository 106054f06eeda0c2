"""When a worker is told that work without an owner is waiting, and so searches for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from perdure.journal.hints import ANY_WORKER, EVERY_WORKER, Changes
from perdure.journal.rows import WorkerRow

# Seconds between searches that no hint asks for, as one can be lost.
_PERIOD: Final = 0.5
_RARE_PERIOD: Final = 5  # On a store that itself notices lost hints.
_STREAM: Final = 2  # After so many looks in a row that find new work, more is likely to follow.
_GATHERING: Final = 0.03  # Seconds between searches meanwhile.
_SHIFT: Final = 80_000  # Microseconds.
_LONGEST_ROUND: Final = 240_000  # Many workers have shorter shifts.


class Shift(NamedTuple):
    """The part of every round of the store's clock in which a worker answers hints at once.

    If all workers raced for each new actor, most would search in vain, and the rest would split
    into many small commits what one worker stores in a few. By default it is the whole round.
    """

    number: int = 0
    of: int = 1

    @classmethod
    def among(cls, workers: Sequence[WorkerRow], id: str) -> "Shift":
        """There are shifts only if the workers are alike, and no actors are being moved."""
        serving = [worker for worker in workers if worker.routes]  # The rest are closing.
        ids, loads = sorted(worker.id for worker in serving), [worker.load for worker in serving]
        if id not in ids or len({frozenset(worker.routes) for worker in serving}) > 1:
            return cls()
        return cls() if excess(max(loads), loads) else cls(ids.index(id), len(ids))

    def until_start(self, clock: int) -> int:
        """0 during the shift."""
        length = min(_SHIFT, _LONGEST_ROUND // self.of)
        since_start = (clock - self.number * length) % (length * self.of)
        return 0 if since_start < length else length * self.of - since_start


def excess(load: int, loads: Sequence[int]) -> int:
    """By how much one of these loads is over its share, if that is by more than a fifth."""
    fair = math.ceil(sum(loads) / len(loads))
    return load - fair if load > 1.2 * fair else 0


@dataclass(slots=True)
class Searches:
    """Paces a worker's searches, on the store's thread. Times are monotonic, in seconds."""

    latest: float = 0  # When the worker was last told to search.
    _due: float = math.inf  # Of a hint that is being held back.
    _arrivals: int = 0  # The looks in a row that have found new work.

    def pace(self, changes: Changes, now: float, until_shift: float) -> Changes:
        """What to pass on from one look. `ANY_WORKER` is left out until it is time to search.

        While every look brings new work, that is gathered and claimed at once. Otherwise a worker
        makes several commits for each spawn, and the spawner waits for those.
        """
        if changes is True:
            self._due, self._arrivals = math.inf, 0
            return True
        topics = changes or frozenset()
        self._arrivals = self._arrivals + 1 if ANY_WORKER in topics else 0
        if self._arrivals:
            self._due = min(self._due, now if topics >= EVERY_WORKER else now + until_shift)
        is_gathering = self._arrivals > _STREAM and now < self.latest + _GATHERING
        period = _PERIOD if changes is False else _RARE_PERIOD
        if (now >= self._due and not is_gathering) or now > self.latest + period:
            self.latest, self._due = now, math.inf
            return topics | {ANY_WORKER}
        return topics - {ANY_WORKER} if self._arrivals else changes
