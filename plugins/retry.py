"""When a failed activity is tried again."""

from dataclasses import dataclass
from datetime import timedelta

from perdure.journal.errors import UsageError
from perdure.journal.time import seconds


@dataclass(frozen=True)
class Retry:
    """Up to `attempts` in all. Each wait is `factor` times the one before, less some jitter."""

    attempts: int
    delay: float | timedelta = 0.1
    factor: float = 2
    max_delay: float | timedelta = 60

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise UsageError(f"attempts must be a whole number from 1, not {self.attempts!r}")
        if not isinstance(self.factor, int | float) or not self.factor >= 1:
            raise UsageError(f"factor must be at least 1, not {self.factor!r}")
        if min(seconds(self.delay), seconds(self.max_delay)) < 0:
            raise UsageError("delay and max_delay cannot be negative")

    def longest_wait(self, attempt: int) -> float:
        """Seconds to wait after `attempt` has failed, before jitter."""
        try:
            return min(seconds(self.delay) * self.factor ** (attempt - 1), seconds(self.max_delay))
        except OverflowError:
            return seconds(self.max_delay)
