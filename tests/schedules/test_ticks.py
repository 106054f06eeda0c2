from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from perdure import UsageError
from perdure.builtin.ticks import Ticks
from perdure.journal.time import SECOND, from_datetime, to_datetime

CHANGES = [
    ("America/New_York", datetime(2030, 3, 10, 7, tzinfo=UTC)),
    ("America/New_York", datetime(2030, 11, 3, 6, tzinfo=UTC)),
    ("America/Santiago", datetime(2022, 9, 11, 4, tzinfo=UTC)),  # Midnight does not exist.
    ("America/Santiago", datetime(2022, 4, 3, 3, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2022, 4, 2, 15, tzinfo=UTC)),  # By half an hour.
    ("Australia/Lord_Howe", datetime(2022, 10, 1, 15, 30, tzinfo=UTC)),
]
DAY = 86_400 * SECOND


def ticks_around(ticks, change):
    found = [ticks.after(from_datetime(change) - 3 * DAY)]
    while found[-1] < from_datetime(change) + 2 * DAY:
        found.append(ticks.after(found[-1]))
    return found


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_a_daily_time_is_due_once_on_each_day_when_the_clocks_change(tz, change):
    assert len({(change + timedelta(hours=h)).astimezone(ZoneInfo(tz)).dst() for h in (-1, 1)}) == 2
    for cron in ("0 0 * * *", "30 0 * * *", "45 1 * * *", "15 2 * * *", "30 23 * * *"):
        ticks = ticks_around(Ticks(cron, tz), change)
        days = [to_datetime(tick).astimezone(ZoneInfo(tz)).toordinal() for tick in ticks]
        assert days == list(range(days[0], days[0] + len(days))), cron


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_an_interval_keeps_its_length_when_the_clocks_change(tz, change):
    ticks = ticks_around(Ticks("*/15 * * * *", tz), change)
    assert {later - earlier for earlier, later in pairwise(ticks)} == {900 * SECOND}


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_the_ticks_are_the_same_from_whatever_moment_they_are_sought(tz, change):
    for cron in ("45 1 * * *", "15 2 * * *", "30 23 * * *", "0,30 0-3 * * *", "*/20 * * * *"):
        ticks = Ticks(cron, tz)
        every = ticks_around(ticks, change)
        for minutes in range(-120, 121, 15):
            for nudge in (-1, 0, 1):
                now = from_datetime(change + timedelta(minutes=minutes)) + nudge
                assert ticks.latest(every[0], now) == max(t for t in every if t <= now), cron
                assert ticks.after(now) == min(t for t in every if t > now), cron


@pytest.mark.parametrize(
    ("cron", "first"),
    [
        ("@annually", datetime(2031, 1, 1, tzinfo=UTC)),
        ("@midnight", datetime(2030, 3, 7, tzinfo=UTC)),
        ("@DAILY", datetime(2030, 3, 7, tzinfo=UTC)),
        (" @Weekly\n", datetime(2030, 3, 10, tzinfo=UTC)),
        (" 0  0\t1 * * \n", datetime(2030, 4, 1, tzinfo=UTC)),
        ("*/10 * * * * *", datetime(2030, 3, 6, 12, 0, 10, tzinfo=UTC)),
    ],
)
def test_each_spelling_is_due_when_cron_says(cron, first):
    now = from_datetime(datetime(2030, 3, 6, 12, tzinfo=UTC))
    assert to_datetime(Ticks(cron, "UTC").after(now)) == first


@pytest.mark.parametrize(
    ("cron", "remedy"), [("@reboot", "spawn it there"), ("@every 5m", "names are @hourly, @daily")]
)
def test_a_name_that_is_no_time_is_refused_with_a_remedy(cron, remedy):
    with pytest.raises(UsageError, match=remedy):
        Ticks(cron, "UTC")
