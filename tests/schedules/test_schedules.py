import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import anyio
import pytest

import perdure
from perdure import Context
from perdure.plugins import postgres, sqlite

pytestmark = pytest.mark.anyio

START = datetime(2030, 1, 1, 0, 30, tzinfo=UTC)
HOURLY, HOUR = "0 * * * *", 3600

app = perdure.App()


@dataclass
class Daily:
    pages: int


@dataclass
class Weekly:
    pages: int


@app.actor
async def report(ctx: Context, label: str = "", takes: float = 0) -> list[str]:
    began = ctx.now()
    await ctx.sleep(takes)
    return [label, f"{began:%H:%M}", f"{ctx.now():%H:%M}"]


@app.actor
async def flaky(ctx: Context) -> None:
    raise perdure.Fail("no luck")


@app.activity(retry=perdure.Retry(2))
def kind_of(period: Daily | Weekly) -> str:
    if perdure.current_activity().attempt == 1:
        raise OSError("not yet")
    return type(period).__name__


@app.activity
async def note() -> None:
    activity = perdure.current_activity()
    activity.deps.append(activity.actor_id)


async def runs(client, id="s"):
    return [info.id async for info in client.list(prefix=f"schedule:{id}/")]


async def results(client):
    return [await client.ref(run).result() for run in await runs(client)]


async def test_it_runs_at_each_tick_and_can_be_listed():
    async with perdure.testing.open(app, start=START) as rt:
        assert await rt.schedule("s", report, "a", cron=HOURLY)
        await rt.advance(HOUR)
        await rt.restart()
        await rt.advance(HOUR)
        [schedule] = [each async for each in rt.schedules()]
        due = datetime(2030, 1, 1, 3, tzinfo=UTC)
        assert schedule == perdure.Schedule("s", "report", ["a"], HOURLY, "UTC", due)
        assert [info.id async for info in rt.list(prefix=schedule.run_prefix)] == [
            "schedule:s/2030-01-01T01:00:00Z",
            "schedule:s/2030-01-01T02:00:00Z",
        ]
        assert await results(rt) == [["a", "01:00", "01:00"], ["a", "02:00", "02:00"]]


async def test_the_same_definition_changes_nothing_and_another_replaces_it():
    async with perdure.testing.open(app, start=START) as rt:
        await rt.schedule("s", report, "a", cron=HOURLY)
        await rt.advance(HOUR)
        history = await rt.ref("schedule:s").history()
        assert not await rt.schedule("s", report, "a", cron=HOURLY, tz=ZoneInfo("UTC"))
        assert await rt.ref("schedule:s").history() == history
        assert await rt.schedule("s", report, "b", cron="15 * * * *")
        await rt.advance(HOUR)
        assert [result[:2] for result in await results(rt)] == [["a", "01:00"], ["b", "02:15"]]


async def test_removing_it_spares_its_run_and_frees_its_id():
    async with perdure.testing.open(app, start=START) as rt:
        await rt.schedule("s", report, "a", HOUR, cron=HOURLY)
        await rt.advance(HOUR)
        assert [await rt.unschedule("s") for _ in "12"] == [True, False]
        assert [each async for each in rt.schedules()] == []
        await rt.advance(5 * HOUR)
        assert await rt.schedule("s", report, "b", cron=HOURLY)
        await rt.advance(HOUR)
        assert await results(rt) == [["a", "01:00", "02:00"], ["b", "07:00", "07:00"]]


async def test_a_long_run_holds_back_the_next_even_when_the_schedule_is_replaced():
    async with perdure.testing.open(app, start=START) as rt:
        await rt.schedule("s", report, "a", 2.5 * HOUR, cron=HOURLY)
        await rt.advance(HOUR)
        await rt.schedule("s", report, "b", 2.25 * HOUR, cron=HOURLY)
        await rt.advance(6 * HOUR)
        await rt.unschedule("s")
        assert [run[-9:-4] for run in await runs(rt)] == ["01:00", "03:00", "05:00"]
        for (_, _, ended), (_, began, _) in pairwise(await results(rt)):
            assert ended <= began


async def test_a_run_that_fails_does_not_stop_it():
    async with perdure.testing.open(app, start=START) as rt:
        await rt.schedule("s", flaky, cron=HOURLY)
        await rt.advance(3 * HOUR)
        assert [info.status async for info in rt.list(name="flaky")] == ["failed"] * 3


async def test_a_stalled_run_holds_it_back_until_it_is_dealt_with():
    async with perdure.testing.open(app, start=START) as rt:
        await rt.schedule("s", "report", 404, cron=HOURLY)
        await rt.advance(2 * HOUR)
        [stalled] = await runs(rt)
        await rt.schedule("s", "report", "a", cron=HOURLY)
        await rt.ref(stalled).terminate()
        await rt.advance(60)
        assert (await runs(rt))[1:] == ["schedule:s/2030-01-01T02:00:00Z"]


async def test_an_activity_runs_as_a_job_with_its_types_and_retries():
    async with perdure.testing.open(app, start=START) as rt:
        assert await (await rt.spawn(kind_of, Daily(1))).result() == "Daily"
        with pytest.raises(perdure.ActorFailed, match="not yet"):
            await (await rt.spawn(kind_of.options(retry=perdure.Retry(1)), Daily(1))).result()
        await rt.schedule("s", kind_of, Weekly(1), cron=HOURLY)
        await rt.advance(HOUR)
        await rt.schedule("s", "kind_of", Daily(1), cron=HOURLY)
        await rt.advance(HOUR)
        assert await results(rt) == ["Weekly", "Daily"]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (datetime(2030, 3, 30, tzinfo=UTC), ["03-30T01:30", "03-31T01:00", "04-01T00:30"]),
        (datetime(2030, 10, 26, tzinfo=UTC), ["10-26T00:30", "10-27T00:30", "10-28T01:30"]),
    ],
)
async def test_it_runs_once_on_a_day_that_skips_or_repeats_its_time(start, expected):
    async with perdure.testing.open(app, start=start) as rt:
        await rt.schedule("s", report, cron="30 2 * * *", tz="Europe/Paris")
        await rt.advance(timedelta(days=3))
        assert [run[-15:-4] for run in await runs(rt)] == expected


class RollOver:
    @perdure.hookimpl
    def perdure_should_continue(self, events):
        return events >= 15


async def test_its_journal_rolls_over():
    async with perdure.testing.open(app, start=START, plugins=[RollOver()]) as rt:
        await rt.schedule("s", report, cron=HOURLY)
        await rt.advance(10 * HOUR)
        assert len(await runs(rt)) == 10
        assert (await rt.ref("schedule:s").info()).incarnation > 2
        assert not await rt.schedule("s", report, cron=HOURLY)


@pytest.mark.parametrize(
    ("id", "args", "cron", "tz", "complaint"),
    [
        ("s", (), "61 * * * *", "UTC", "not a cron expression: bad minute"),
        ("s", (), "daily", "UTC", "wrong number of fields"),
        ("s", (), "0 0 30 2 *", "UTC", "bad day-of-month"),
        ("s", (), "0 0 */31 2 MON#5", "UTC", "not due in the next 50 years"),
        ("s", (), 60, "UTC", "cron takes an expression"),
        ("s", (), HOURLY, "Mars/Olympus", "not a time zone"),
        ("s", (), HOURLY, "Europe", "not a time zone"),
        ("s", (), HOURLY, "", "not a time zone"),
        ("s", (), HOURLY, None, "not a time zone"),
        ("s", ("a", 1, 2), HOURLY, "UTC", "too many"),
        ("a/b", (), HOURLY, "UTC", "cannot hold '/'"),
        ("s" * 500, (), HOURLY, "UTC", "the id of a schedule's run"),
    ],
)
async def test_a_bad_schedule_is_refused_at_the_call(id, args, cron, tz, complaint):
    async with perdure.connect(":memory:") as client:
        with pytest.raises(perdure.PerdureError, match=complaint):
            await client.schedule(id, report, *args, cron=cron, tz=tz)
        assert [info async for info in client.list()] == []


async def test_it_never_replaces_an_actor_that_is_not_a_schedule():
    async with perdure.connect(":memory:") as client:
        ref = await client.spawn(report, id="schedule:s")
        with pytest.raises(perdure.ActorExists, match="not a schedule"):
            await client.schedule("s", report, cron=HOURLY)
        with pytest.raises(perdure.ActorExists):
            await client.unschedule("s")
        assert (await ref.info()).status == "running"


class ClockAt:
    """A real store whose clock runs on from a chosen moment."""

    def __init__(self, hours):
        self.offset = START.timestamp() + hours * HOUR - time.time()

    @perdure.hookimpl
    def perdure_open_store(self, url, options):
        options = replace(options, clock=lambda: int((time.time() + self.offset) * 1e6))
        return postgres.perdure_open_store(url, options) or sqlite.perdure_open_store(url, options)


async def test_after_downtime_workers_run_the_latest_tick_once_between_them(store_url):
    noted = []
    async with perdure.connect(store_url, plugins=[ClockAt(0)]) as client:
        await client.schedule("s", "report", cron=HOURLY)
    options = {"plugins": [ClockAt(24 * 365)], "deps": noted}
    async with perdure.connect(store_url, plugins=options["plugins"]) as client:
        await client.schedule("s", "note", cron=HOURLY)  # The missed ticks are still owed.

    async with app.open(store_url, **options) as one, app.open(store_url, **options) as two:
        async for _ in one.ref("schedule:s").watch():
            if await runs(two):
                break
        await results(one)
        [schedule] = [each async for each in two.schedules()]
    assert noted == ["schedule:s/2031-01-01T00:00:00Z"]
    assert schedule.due == datetime(2031, 1, 1, 1, tzinfo=UTC)


async def test_clients_that_start_together_leave_one_schedule(store_url):
    async with perdure.connect(store_url) as one, perdure.connect(store_url) as two:
        for label in "abc":
            async with anyio.create_task_group() as group:
                for client in (one, two) * 3:
                    group.start_soon(lambda c=client, a=label: c.schedule("s", "x", a, cron=HOURLY))
            assert [each.args async for each in one.schedules()] == [[label]]
        assert await one.check() == []


def test_each_tick_runs_once_whatever_the_crashes():
    async def scenario(rt):
        for label in "aab":
            await rt.schedule("s", report, label, cron=HOURLY)
            await rt.advance(HOUR)
        assert [result[0] for result in await results(rt)] == ["a", "a", "b"]

    perdure.testing.explore(app, scenario, runs=10, start=START)


@pytest.mark.parametrize(
    ("cron", "due"),
    [
        ("@hourly", "2030-01-01T01"),
        ("@daily", "2030-01-02"),
        ("@weekly", "2030-01-06"),
        ("@monthly", "2030-02-01"),
        ("@yearly", "2031-01-01"),
    ],
)
async def test_it_takes_crons_nicknames_and_the_standard_librarys_utc(cron, due):
    async with perdure.testing.open(app, start=START) as rt:
        assert await rt.schedule("s", report, cron=cron, tz=UTC)
        assert not await rt.schedule("s", report, cron=cron)
        [schedule] = [each async for each in rt.schedules()]
        assert schedule.due == datetime.fromisoformat(due).replace(tzinfo=UTC)
