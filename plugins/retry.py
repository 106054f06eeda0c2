"""When a failed activity is tried again."""

import math
from dataclasses import dataclass
from datetime import timedelta

from perdure.journal.errors import UsageError
from perdure.journal.limits import require_whole
from perdure.journal.time import seconds


@dataclass(frozen=True)
class Retry:
    """Up to `attempts` in all, or with None for ever.

    Each wait is `factor` times the one before, less some jitter.
    """

    attempts: int | None
    delay: float | timedelta = 0.1
    factor: float = 2
    max_delay: float | timedelta = 60

    def __post_init__(self) -> None:
        if self.attempts is not None:
            require_whole(self.attempts, "attempts")
        if not isinstance(self.factor, int | float) or not self.factor >= 1:
            raise UsageError(f"factor must be at least 1, not {self.factor!r}")
        if min(seconds(self.delay), seconds(self.max_delay)) < 0:
            raise UsageError("delay and max_delay cannot be negative")

    def longest_wait(self, attempt: int) -> float:
        """Seconds to wait after `attempt` has failed, before jitter."""
        try:
            wait = seconds(self.delay) * float(self.factor) ** (attempt - 1)
        except OverflowError:
            wait = math.inf if seconds(self.delay) else 0
        return min(wait, seconds(self.max_delay))
