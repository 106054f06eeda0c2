import math
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock, Mock

import anyio
import pytest

import perdure
from perdure import Context, testing

pytestmark = pytest.mark.anyio

app = perdure.App()
NEW_YEAR = datetime(2031, 1, 1, tzinfo=UTC)
SOON = 0.02  # Patience, for tests in which it has to run out.


class Declined(Exception):
    pass


@dataclass
class Receipt:
    cents: int


@app.activity(retry=perdure.Retry(3, delay=10, factor=2), timeout=30, raises=Declined)
async def charge(cents: int, due: datetime = NEW_YEAR) -> Receipt:
    raise AssertionError("the real one ran")


@app.actor
async def pay(ctx: Context) -> Receipt | str:
    try:
        return await ctx.run(charge, 5, NEW_YEAR)
    except Declined:
        return "declined"
    except perdure.ActivityFailed as error:
        return error.type


@app.actor
async def ticker(ctx: Context, period: float, ticks: int = 0) -> None:
    while not ctx.should_continue:
        await ctx.sleep(period)
        ctx.kv["ticks"] = ticks = ticks + 1
    ctx.continue_as_new(period, ticks)


@app.actor
async def sleeper(ctx: Context, seconds: float, tell: str | None = None) -> datetime:
    await ctx.sleep(seconds)
    if tell is not None:
        await ctx.send(tell, "in", ctx.id)
    return ctx.now()


@app.actor
async def collector(ctx: Context, count: int) -> list[str]:
    return [await ctx.receive("in", str) for _ in range(count)]


@app.actor
async def divider(ctx: Context) -> None:
    while True:
        request = await ctx.receive_request("in", int)
        await ctx.sleep(60)
        request.reply(12 // request.value)


# The clock


async def test_a_timer_fires_at_its_deadline_and_not_a_microsecond_before():
    async with testing.open(app, start=NEW_YEAR) as rt:
        ref = await rt.spawn(sleeper, 60)
        await rt.advance(59.999999)
        assert (await ref.info()).status == "running"
        await rt.advance(timedelta(microseconds=1))
        assert (await ref.info()).status == "completed"
        assert await ref.result() == rt.now() == NEW_YEAR + timedelta(minutes=1)


async def test_advance_runs_what_is_due_on_the_way_in_order_and_each_at_its_own_time():
    async with testing.open(app, start=NEW_YEAR) as rt:
        order = await rt.spawn(collector, 3, id="order")
        refs = {n: await rt.spawn(sleeper, n, "order", id=str(n)) for n in (30, 10, 20)}
        await rt.advance(100)
        assert await order.result() == ["10", "20", "30"]
        assert await refs[20].result() == NEW_YEAR + timedelta(seconds=20)
        assert rt.now() == NEW_YEAR + timedelta(seconds=100)


async def test_advancing_by_nothing_settles_and_leaves_the_clock_alone():
    async with testing.open(app, mocks={charge: lambda cents, due: Receipt(cents)}) as rt:
        began, ref = rt.now(), await rt.spawn(pay)
        await rt.advance(0)
        assert (await ref.info()).status == "completed"
        assert rt.now() == began
        assert abs(began - datetime.now(UTC)) < timedelta(minutes=5)


async def test_a_year_costs_a_few_commits_a_timer_even_with_retention():
    async with testing.open(app, retention=3600) as rt:
        ref, finished = await rt.spawn(ticker, 86_400), await rt.spawn(sleeper, 1)
        await rt.advance(timedelta(days=365))
        assert await ref.kv() == {"ticks": 365}
        [worker] = rt._cluster.workers
        assert worker.host.committer.commits < 4 * 365
        with pytest.raises(perdure.ActorNotFound):
            await finished.info()


async def test_tasks_that_advance_at_once_share_one_clock():
    woken = []

    async def nap(seconds):
        await rt.advance(seconds)
        woken.append((rt.now() - NEW_YEAR).total_seconds())

    async with testing.open(app, start=NEW_YEAR) as rt, anyio.create_task_group() as group:
        for seconds in (30, 10, 20):
            group.start_soon(nap, seconds)
    assert woken == [10, 20, 30]


async def test_delayed_spawns_keys_and_schedules_follow_the_virtual_clock():
    async with testing.open(app, start=NEW_YEAR) as rt:
        late = await rt.spawn(sleeper, 0, delay=timedelta(hours=1))
        assert await late.result() == NEW_YEAR + timedelta(hours=1)
        ref = await rt.spawn(collector, 9)
        await rt.schedule("nightly", sleeper, 1, cron="0 3 * * *")
        sent = []
        for _ in range(3):
            sent.append(await ref.send("in", "x", key="k"))
            await rt.advance(timedelta(days=4))
        assert sent == [True, False, True]
        assert len([info async for info in rt.list(name="sleeper")]) == 1 + 12


# Waiting


async def test_time_skips_while_the_test_waits_and_only_as_far_as_it_must():
    async with testing.open(app, start=NEW_YEAR) as rt:
        ticks = await rt.spawn(ticker, 3600)
        assert await (await rt.spawn(divider)).ask("in", 4) == 3
        assert rt.now() == NEW_YEAR + timedelta(minutes=1)
        assert await ticks.wait_for_kv("ticks") == 1
        assert rt.now() == NEW_YEAR + timedelta(hours=1)


async def test_time_does_not_skip_between_the_calls_of_a_busy_test():
    async with testing.open(app, start=NEW_YEAR) as rt, anyio.create_task_group() as group:
        ref = await rt.spawn(collector, 20)
        await rt.spawn(ticker, 1)
        group.start_soon(ref.result)
        for _ in range(20):
            await ref.send("in", "x")
            await ref.info()
        assert rt.now() == NEW_YEAR


async def test_without_skip_time_only_advance_moves_the_clock():
    async with testing.open(app, skip_time=False, patience=SOON, start=NEW_YEAR) as rt:
        ref = await rt.spawn(sleeper, 60)
        with pytest.raises(testing.Deadlock, match=r"only rt.advance\(\) moves time"):
            await ref.result()
        assert rt.now() == NEW_YEAR


async def test_a_wait_that_cannot_end_says_what_each_actor_waits_for():
    async with testing.open(app, patience=SOON) as rt:
        ref = await rt.spawn(collector, 1, id="c", send=("typo", "x"))
        await rt.spawn("stranger", id="s")
        await rt.spawn(sleeper, 1e300)
        with pytest.raises(testing.Deadlock) as caught:
            await ref.result()
        assert "Actor 'c' (collector) waits for message 'in', and has 1 unread" in str(caught.value)
        assert "waits for a worker that has registered stranger" in str(caught.value)
        assert "which it is not waiting for" in str(caught.value)
        await ref.send("in", "still works")
        assert await ref.result() == ["still works"]


async def test_a_wait_is_no_deadlock_while_another_task_takes_real_time():
    async def send_later():
        await anyio.sleep(SOON)
        await ref.send("in", "x")

    async with testing.open(app, patience=60) as rt, anyio.create_task_group() as group:
        ref = await rt.spawn(collector, 1)
        group.start_soon(send_later)
        assert await ref.result() == ["x"]


async def test_timers_that_never_end_cannot_hide_a_deadlock(monkeypatch):
    monkeypatch.setattr(testing.conductor, "MOST_SKIPS", 20)
    async with testing.open(app) as rt:
        await rt.spawn(ticker, 60)
        with pytest.raises(testing.Deadlock, match="after 20 timers"):
            await (await rt.spawn(collector, 1)).result()


async def test_a_cancelled_wait_stops_moving_the_clock():
    async with testing.open(app) as rt:
        ticks = await rt.spawn(ticker, 60)
        async with anyio.create_task_group() as group:
            group.start_soon(ticks.result)
            await ticks.wait_for_kv("ticks")
            group.cancel_scope.cancel()
        stopped = rt.now()
        await anyio.sleep(SOON)
        assert rt.now() == stopped


# Activities


@pytest.mark.parametrize("kind", [Mock, AsyncMock])
async def test_a_mock_keeps_the_name_hints_and_retries_of_the_real_activity(kind):
    fake = kind(side_effect=[OSError(), OSError(), Receipt(7)])
    async with testing.open(app, mocks={charge: fake}, start=NEW_YEAR) as rt:
        ref = await rt.spawn(pay)
        assert await ref.result() == Receipt(7)
        assert timedelta(seconds=15) <= rt.now() - NEW_YEAR <= timedelta(seconds=30)
        assert [e.name for e in await ref.history() if e.kind == "activity"] == ["charge"]
    assert [call.args for call in fake.call_args_list] == [(5, NEW_YEAR)] * 3


async def test_a_mock_raises_a_declared_error_as_itself():
    async with testing.open(app, mocks={"charge": Mock(side_effect=Declined())}) as rt:
        assert await (await rt.spawn(pay)).result() == "declined"


async def test_a_mock_stands_in_for_a_job_and_for_a_child_actor():
    async def fake_sleeper(ctx, seconds, tell=None):
        return NEW_YEAR

    mocks = {charge: lambda cents: Receipt(-cents), sleeper: fake_sleeper}
    async with testing.open(app, mocks=mocks) as rt:
        assert await (await rt.spawn(charge, 3)).result() == Receipt(-3)
        assert await (await rt.spawn(sleeper, 60)).result() == NEW_YEAR
    assert charge.function.__name__ == "charge"


@pytest.mark.parametrize(
    ("mocks", "message"),
    [
        ({"refund": print}, "'refund' cannot be mocked"),
        ({print: print}, "cannot be mocked"),
        ({charge: 5}, r"must be a function, such as lambda \*_: 5"),
        ({pay: print}, "must be an `async def`"),
        ([charge], "mocks takes a dict"),
    ],
)
async def test_a_bad_mock_is_refused(mocks, message):
    with pytest.raises(perdure.UsageError, match=message):
        async with testing.open(app, mocks=mocks):
            pass


@pytest.mark.parametrize(("seconds", "outcome"), [(29, Receipt(1)), (math.inf, "TimeoutError")])
async def test_an_activity_times_out_on_virtual_time(seconds, outcome):
    async def slow(cents, due):
        await testing.sleep(seconds)
        return Receipt(1)

    async with testing.open(app, mocks={charge: slow}, start=NEW_YEAR) as rt:
        assert await (await rt.spawn(pay)).result() == outcome
        assert rt.now() - NEW_YEAR >= timedelta(seconds=min(seconds, 3 * 30))


async def sleeps_on_the_loop(cents, due):
    await anyio.sleep(SOON)
    return Receipt(1)


def sleeps_in_a_thread(cents, due):
    time.sleep(SOON)
    return Receipt(1)


@pytest.mark.parametrize(
    "fake", [sleeps_on_the_loop, sleeps_in_a_thread, lambda *args: sleeps_on_the_loop(*args)]
)
async def test_the_clock_stands_still_for_an_activity_that_takes_real_time(fake):
    async with testing.open(app, mocks={charge: fake}, patience=60, start=NEW_YEAR) as rt:
        assert await (await rt.spawn(pay)).result() == Receipt(1)
        assert rt.now() == NEW_YEAR


async def test_the_clock_goes_on_without_an_activity_that_really_blocks(caplog):
    release = threading.Event()
    async with testing.open(app, mocks={charge: lambda *_: release.wait()}, patience=SOON) as rt:
        outcome = await (await rt.spawn(pay, id="p")).result()
        release.set()
    assert outcome == "TimeoutError"
    assert "activity charge of actor 'p' has run for 0.02 s of real time" in caplog.text


async def waits_on_the_loop(cents, due):
    await (await perdure.current_activity().client.spawn(sleeper, 20)).result()
    return Receipt(1)


def waits_in_a_thread(cents, due):
    perdure.current_activity().client.spawn(sleeper, 20).result()
    return Receipt(1)


@pytest.mark.parametrize("fake", [waits_on_the_loop, waits_in_a_thread])
async def test_an_activity_that_waits_for_an_actor_neither_holds_nor_moves_the_clock(fake):
    async with testing.open(app, mocks={charge: fake}, patience=600, start=NEW_YEAR) as rt:
        ref = await rt.spawn(pay)
        await rt.advance(0)
        await anyio.sleep(SOON)
        assert rt.now() == NEW_YEAR
        assert await ref.result() == Receipt(1)
        assert rt.now() == NEW_YEAR + timedelta(seconds=20)


# Restarts


def greeter_app(greeting, runs):
    app = perdure.App()

    @app.actor
    async def greeter(ctx: Context) -> str:
        runs.append(greeting)
        return f"{greeting} {await ctx.receive('in', str)} and {await ctx.receive('in', str)}"

    return app


async def test_a_restart_forces_a_replay_and_may_deploy_new_code():
    runs = []
    async with testing.open(greeter_app("hi", runs)) as rt:
        ref = await rt.spawn("greeter", send=("in", "Ada"))
        await rt.restart(greeter_app("hello", runs))
        await rt.restart()
        await ref.send("in", "Bo")
        assert await ref.result() == "hello Ada and Bo"
    assert runs == ["hi", "hello"]


async def test_a_restart_runs_an_unfinished_activity_again_as_the_same_attempt():
    seen = []

    async def slow(cents, due):
        activity = perdure.current_activity()
        seen.append((activity.attempt, activity.idempotency_key))
        await testing.sleep(10)
        return Receipt(len(seen))

    async with testing.open(app, mocks={charge: slow}) as rt:
        ref = await rt.spawn(pay)
        await rt.restart()
        assert await ref.result() == Receipt(2)
    assert seen[0] == seen[1]


async def test_a_wait_lasts_through_a_restart():
    answers = []

    async def ask():
        answers.append(await ref.ask("in", 6))

    async with testing.open(app, skip_time=False) as rt, anyio.create_task_group() as group:
        ref = await rt.spawn(divider)
        group.start_soon(ask)
        await rt.advance(30)
        await rt.restart()
        await rt.advance(30)
    assert answers == [2]


# Stalls


async def test_a_stall_that_the_test_ignores_is_a_warning_with_the_traceback():
    with pytest.warns(testing.StallWarning, match=r"(?s)'d' \(divider\) is stalled.*12 // req"):
        async with testing.open(app) as rt:
            await rt.spawn(divider, id="d", send=("in", 0))
            await rt.advance(60)


async def test_a_stall_is_noted_on_the_error_that_it_leads_to():
    with pytest.raises(KeyError) as caught:
        async with testing.open(app) as rt:
            ref = await rt.spawn(divider, send=("in", 0))
            await rt.advance(60)
            (await ref.kv())["answer"]
    assert "is stalled: ZeroDivisionError" in caught.value.__notes__[0]


async def test_asking_an_actor_that_stalls_shows_its_bug():
    with pytest.raises(testing.Deadlock, match="is stalled: ZeroDivisionError"):
        async with testing.open(app, patience=SOON) as rt:
            await (await rt.spawn(divider)).ask("in", 0)


# Options


async def test_options_reach_the_worker_and_the_client():
    class Plugin:
        @perdure.hookimpl
        def perdure_encode_payload(self, data):
            return data[::-1]

        @perdure.hookimpl
        def perdure_decode_payload(self, data):
            return data[::-1]

        @perdure.hookimpl
        def perdure_committed(self, turns):
            statuses.extend(turn.status for turn in turns)

    statuses = []
    mocks = {charge: lambda *_: Receipt(perdure.current_activity().deps)}
    options = {"deps": 42, "plugins": iter([Plugin()]), "limits": perdure.Limits(unread=1)}
    async with testing.open(app, mocks=mocks, **options) as rt:
        await rt.restart()
        assert await rt.ref((await rt.spawn(pay)).id).result() == Receipt(42)
        with pytest.raises(perdure.MailboxFull):
            await (await rt.spawn(ticker, 1)).send_many("in", [1, 2])
    assert "completed" in statuses


async def test_the_seed_decides_ids():
    async def first_id(seed):
        async with testing.open(app, seed=seed, start=NEW_YEAR) as rt:
            return (await rt.spawn(ticker, 1)).id

    assert await first_id(1) == await first_id(1) != await first_id(2)


async def test_misuse_is_named():
    with pytest.raises(perdure.UsageError, match="max_resident is a whole number"):
        async with testing.open(app, max_resident=0):
            pass
    with pytest.raises(perdure.UsageError, match="durability must be"):
        async with testing.open(app, durability="none"):
            pass
    async with testing.open(app) as rt:
        with pytest.raises(perdure.UsageError, match="cannot go back"):
            await rt.advance(-1)
        with pytest.raises(perdure.UsageError, match=r"in a test rt\.advance"):
            await testing.sleep(1)
    with pytest.raises(perdure.RuntimeClosed):
        await rt.advance(1)


async def test_a_crash_of_the_runtime_itself_is_loud():
    with pytest.raises(perdure.RuntimeClosed, match="ZeroDivisionError"):
        async with testing.open(app) as rt:
            [node] = rt._cluster.workers
            node.worker.plan = lambda *_: 1 / 0
            await (await rt.spawn(sleeper, 1)).result()


@pytest.mark.parametrize("anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True}), "trio"])
async def test_it_can_be_opened_in_one_task_and_closed_in_another_as_fixtures_are(anyio_backend):
    opening, opened = testing.open(app, start=NEW_YEAR), []

    async def set_up():
        opened.append(await opening.__aenter__())

    async with anyio.create_task_group() as group:
        group.start_soon(set_up)
    [rt] = opened
    assert await (await rt.spawn(sleeper, 60)).result() == NEW_YEAR + timedelta(minutes=1)
    await opening.__aexit__(None, None, None)
    assert not rt.healthy
