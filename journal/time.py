"""Between users' times and the journal's, which are whole microseconds since the epoch."""

import math
from datetime import UTC, datetime, timedelta
from typing import Final, TypeAlias

from perdure.journal.errors import UsageError

Duration: TypeAlias = float | timedelta

SECOND: Final = 1_000_000
CLOCK_STEP: Final = 2 * SECOND  # A clock that jumps by more than this has been set.
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)
_LONGEST: Final = 5000 * 365 * 86_400  # Keeps every deadline within what `datetime` can hold.


def seconds(duration: Duration) -> float:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if type(duration) is bool or not isinstance(duration, int | float) or duration != duration:
        raise UsageError(f"a duration is seconds or a timedelta, not {duration!r}")
    return max(-_LONGEST, min(duration, _LONGEST))


def micros(duration: Duration) -> int:
    """Rounded up, so that nothing ends early, but not on account of a float's last bit."""
    if type(duration) is int and 0 <= duration <= _LONGEST:  # Spares the slow `round`.
        return duration * SECOND
    return math.ceil(round(seconds(duration) * SECOND, 3))


def from_datetime(moment: datetime) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise UsageError(
            f"expected a datetime with a time zone, such as datetime.now(UTC), not {moment!r}"
        )
    return min((moment - _EPOCH) // _MICROSECOND, _LONGEST * SECOND)


def to_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time)
