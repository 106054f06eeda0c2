"""When a cron expression is due. Times are microseconds since the epoch."""

from collections.abc import Iterator
from datetime import UTC
from typing import Final
from zoneinfo import ZoneInfo

from perdure.journal.errors import UsageError
from perdure.journal.time import from_datetime, to_datetime

_NICKNAMES: Final = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * SUN",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def _expanded(cron: str) -> str:
    name = cron.strip().lower()
    if name == "@reboot":
        raise UsageError(
            '"@reboot" is not a time, and a schedule outlives every process. '
            "To run an actor when your program starts, spawn it there"
        )
    if name.startswith("@") and name not in _NICKNAMES:
        raise UsageError(
            f"{cron!r} is not a cron expression. The names are {', '.join(_NICKNAMES)}"
        )
    return _NICKNAMES.get(name, cron)


class Ticks:
    def __init__(self, cron: str, tz: str) -> None:
        if not isinstance(cron, str):
            raise UsageError(f'cron takes an expression such as "30 2 * * *", not {cron!r}')
        try:
            self._zone = UTC if tz == "UTC" else ZoneInfo(tz)
        except (KeyError, OSError, TypeError, ValueError):
            raise UsageError(
                f'{tz!r} is not a time zone. Use a name such as "Europe/Paris" or "UTC"'
            ) from None
        self._cron = _expanded(cron)

    def after(self, time: int) -> int:
        # In an hour that repeats, cronsim can give a time that has passed.
        for tick in self._from(time):
            if tick > time:
                return tick
        raise UsageError(f"the cron expression {self._cron!r} is not due in the next 50 years")

    def latest(self, due: int, now: int) -> int:
        """The last tick up to `now`, and no earlier than the tick `due`."""
        # Searching backwards is inexact when the clocks change, so finish by stepping forwards.
        tick = max(due, next((each for each in self._from(now, True) if each <= now), due))
        while (following := self.after(tick)) <= now:
            tick = following
        return tick

    def _from(self, time: int, reverse: bool = False) -> Iterator[int]:
        from cronsim import CronSim, CronSimError

        try:
            ticks = CronSim(self._cron, to_datetime(time).astimezone(self._zone), reverse)
        except CronSimError as error:
            raise UsageError(
                f"{self._cron!r} is not a cron expression: {str(error).lower()}. Its fields are "
                'minute, hour, day of month, month and day of week, as in "30 2 * * MON-FRI"'
            ) from None
        return map(from_datetime, ticks)
