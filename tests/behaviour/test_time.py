"""G5: the earliest input wins, whether or not a worker was there to see it arrive."""

from datetime import UTC, datetime, timedelta, timezone

import anyio
import pytest
from behaviour.harness import DAY, HOUR, briefly, everywhere, once, recorded, until, waiting

import perdure

pytestmark = pytest.mark.anyio


@everywhere
async def test_g5_the_earliest_input_wins_across_queues_signals_and_deadlines(rig, app):
    @app.actor
    async def merger(ctx):
        timer = ctx.task(ctx.sleep(HOUR))
        await ctx.receive("start")
        order, signal = [], ctx.task(ctx.wait_signal("s"))
        later = ctx.task(ctx.wait_signal("t"))
        for _ in range(5):
            signals = [later if "first" in order else signal]
            branches = [ctx.receive("a"), ctx.receive("b"), *signals]
            _, value = await ctx.race(*branches, *([] if "timer" in order else [timer]))
            order.append(value or "timer")
        return order

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(merger, id="a"), "timer")
    async with rig.connect() as client:
        await client.ref("a").signal("s", "first")
        await client.ref("a").send("b", "second")
    rig.skip(DAY)
    async with rig.connect() as client:
        await client.ref("a").send("a", "fourth")
        await client.ref("a").signal("t", "fifth")
        await client.ref("a").send("start", None)
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == ["first", "second", "timer", "fourth", "fifth"]


async def test_g5_a_message_beats_a_timer_only_if_it_was_accepted_before_the_deadline(rig, app):
    @app.actor
    async def racer(ctx):
        return await ctx.race(ctx.sleep(HOUR), ctx.receive("q"))

    async with rig.open(app) as rt:
        for id in ("before", "after"):
            await waiting(await rt.spawn(racer, id=id), "timer")
    for id in ("before", "after"):
        async with rig.connect() as client:
            await client.ref(id).send("q", id)
        rig.skip(DAY)
    async with rig.open(app) as rt:
        assert await rt.ref("before").result() == [1, "before"]
        assert await rt.ref("after").result() == [0, None]


async def test_g5_results_take_their_place_among_messages(rig, app):
    @app.activity
    async def quick():
        return "result"

    @app.actor
    async def racer(ctx):
        await ctx.send(ctx.id, "q", "earlier")
        work = ctx.task(ctx.run(quick))
        await work
        await ctx.send(ctx.id, "q", "later")
        return await ctx.race(work, ctx.receive("q")), await ctx.race(ctx.receive("q"), work)

    async with rig.open(app) as rt:
        assert await (await rt.spawn(racer)).result() == [[1, "earlier"], [1, "result"]]


async def test_g5_ties_go_to_the_first_listed(rig, app):
    @app.actor
    async def tied(ctx):
        done = ctx.task(ctx.sleep(0))
        await done
        pairs = [
            (ctx.sleep(0.001), ctx.sleep(0.001)),
            (ctx.receive("q"), ctx.receive("q")),
            (ctx.wait_signal("s"), ctx.wait_signal("s")),
            (ctx.try_receive("empty"), ctx.sleep(0)),
            (ctx.sleep(0), ctx.try_receive("empty")),
            (done, done),
        ]
        return [(await ctx.race(*pair))[0] for pair in pairs]

    async with rig.open(app) as rt:
        ref = await rt.spawn(tied, send=("q", 1))
        await ref.signal("s")
        assert await ref.result() == [0] * 6


async def test_g5_sleeps_count_from_now_and_never_end_early(rig, app):
    @app.actor
    async def sleeper(ctx) -> list[tuple[datetime, datetime]]:
        woke = []
        for duration in (0.02, timedelta(milliseconds=3), 0, -5):
            seconds = (
                duration if isinstance(duration, timedelta) else timedelta(0, max(duration, 0))
            )
            deadline = ctx.now() + seconds
            await ctx.sleep(duration)
            woke.append((deadline, ctx.now()))
        return woke

    async with rig.open(app) as rt:
        ref = await rt.spawn(sleeper)
        woke = await ref.result()
        assert all(deadline <= now <= datetime.now(UTC) for deadline, now in woke)
        assert [event.time for event in await recorded(ref, "fired")] == [now for _, now in woke]


async def test_g5_whole_second_foreign_and_past_deadlines_survive_a_restart(rig, app):
    kathmandu = timezone(timedelta(hours=5, minutes=45))
    deadline = (datetime.now(kathmandu) + timedelta(hours=2)).replace(microsecond=0)

    @app.actor
    async def sleeper(ctx, deadline: datetime) -> datetime:
        await ctx.sleep_until(datetime(1960, 1, 1, tzinfo=kathmandu))
        await ctx.sleep_until(datetime(1970, 1, 1, tzinfo=UTC))
        ctx.kv["past"] = True
        await ctx.race(ctx.sleep_until(deadline), ctx.sleep_until(datetime(9999, 1, 1, tzinfo=UTC)))
        return ctx.now()

    async with rig.open(app) as rt:
        await (await rt.spawn(sleeper, deadline, id="a")).wait_for_kv("past")
    rig.skip(HOUR)
    async with rig.open(app) as rt:
        assert (await waiting(rt.ref("a"), "timer")).until == deadline
    rig.skip(HOUR)
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() >= deadline


async def test_g5_now_never_goes_back_though_the_clock_does(rig, app):
    @app.actor
    async def clock(ctx) -> list[datetime]:
        times = [ctx.now()]
        for _ in range(2):
            await ctx.receive("tick")
            times.append(ctx.now())
        await ctx.try_receive("nothing")
        return [*times, ctx.now()]

    rig.skip(DAY)
    async with rig.open(app) as rt:
        await waiting(await rt.spawn(clock, id="a"), "message")
    rig.skip(-HOUR)
    async with rig.open(app) as rt:
        await rt.ref("a").send_many("tick", [1, 2])
        times = await rt.ref("a").result()
    assert times == sorted(times)


async def test_g5_winning_against_a_long_timer_completes_at_once(rig, app):
    @app.actor
    async def racer(ctx):
        ctx.task(ctx.sleep(DAY))
        async with ctx.timeout(DAY):
            return await ctx.race(ctx.receive("q"), ctx.sleep(DAY))

    async with rig.open(app) as rt:
        assert await (await rt.spawn(racer, send=("q", "won"))).result() == [0, "won"]


@briefly
@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_g5_cancel_and_terminate_jump_the_backlog(rig, app, how):
    @app.actor
    async def reader(ctx):
        while True:
            await ctx.receive("q")

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(reader, id="a"), "message")
    async with rig.connect() as client:
        await client.ref("a").send_many("q", range(3000))
        await getattr(client.ref("a"), how)("enough")
    async with rig.open(app) as rt:
        with pytest.raises(perdure.ActorCancelled, match="enough"):
            await rt.ref("a").result()
        assert (await rt.ref("a").info()).dead_letters == 3000


@once
async def test_g5_a_result_that_came_in_time_beats_a_timer_that_is_noticed_with_it(rig, app):
    release, started = anyio.Event(), []

    @app.activity
    async def slow():
        started.append(False)
        await release.wait()
        return "in time"

    @app.actor
    async def racer(ctx):
        return await ctx.race(ctx.sleep(HOUR), ctx.run(slow))

    async with rig.open(app) as rt:
        await rt.spawn(racer, id="a")
        await until(lambda: started)
        release.set()
    rig.skip(DAY)
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == [1, "in time"]


async def test_a_delayed_spawn_takes_mail_and_starts_no_sooner(rig, app):
    started = []

    @app.actor
    async def later(ctx):
        started.append(ctx.id)
        return await ctx.receive_many("q", limit=9)

    @app.actor
    async def parent(ctx):
        await ctx.spawn(later, id="by actor", delay=timedelta(hours=1), send=("q", 1))

    async with rig.open(app) as rt:
        await (await rt.spawn(parent)).result()
        await rt.spawn(later, id="by client", delay=HOUR, send=("q", 1))
        for id in ("by actor", "by client"):
            await rt.ref(id).send("q", 2)
            wait = await waiting(rt.ref(id), "start")
            assert wait.until > datetime.now(UTC) + timedelta(minutes=55)
        assert await (await rt.spawn(later, id="soon", delay=0.01, send=("q", 0))).result() == [0]
    assert set(started) == {"soon"}
    rig.skip(HOUR)
    async with rig.open(app) as rt:
        assert [await rt.ref(id).result() for id in ("by actor", "by client")] == [[1, 2]] * 2


async def test_a_delayed_spawn_that_is_cancelled_first_runs_no_code(rig, app):
    started = []

    @app.actor
    async def later(ctx):
        started.append(ctx.id)

    async with rig.connect() as client:
        await (await client.spawn(later, id="offline", delay=HOUR)).cancel("changed my mind")
    rig.skip(DAY)
    async with rig.open(app) as rt:
        await (await rt.spawn(later, id="live", delay=HOUR)).cancel("changed my mind")
        for id in ("offline", "live"):
            with pytest.raises(perdure.ActorCancelled, match="changed my mind"):
                await rt.ref(id).result()
    assert started == []
