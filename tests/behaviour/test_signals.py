"""G4: a signal answers a wait, is held if it is early, and is a dead letter if it is late."""

import pytest
from behaviour.harness import DAY, HOUR, briefly, dead_values, info_when, together, until, waiting

import perdure

pytestmark = pytest.mark.anyio


async def test_g4_a_signal_wakes_every_wait_that_is_open_on_its_name(rig, app):
    @app.actor
    async def crowd(ctx):
        async def wait():
            return await ctx.wait_signal("go")

        woken = await ctx.gather(ctx.task(ctx.wait_signal("go")), wait(), ctx.wait_signal("go"))
        woken[0].append("changed")
        return woken, await ctx.wait_signal("go")

    async with rig.open(app) as rt:
        ref = await rt.spawn(crowd)
        await ref.signal("go", [1])
        await ref.signal("go", [2])
        assert await ref.result() == [[[1, "changed"], [1], [1]], [2]]


async def test_g4_early_signals_are_held_for_the_next_waits_in_order(rig, app):
    @app.actor
    async def late(ctx):
        await ctx.receive("start")
        return [await ctx.wait_signal("s", int) for _ in range(2)]

    async with rig.open(app) as rt:
        ref = await rt.spawn(late)
        for value in (1, "misfit", 2):
            await ref.signal("s", value)
        await ref.send("s", "a queue of the same name")
        await ref.send("start", None)
        assert await ref.result() == [1, 2]
        assert await dead_values(ref) == ["misfit", "a queue of the same name"]


async def in_a_race(ctx):
    await ctx.race(ctx.wait_signal("approve"), ctx.sleep(0))


async def in_a_timeout(ctx):
    with pytest.raises(TimeoutError):
        async with ctx.timeout(0):
            await ctx.wait_signal("approve")


async def in_nested_branches(ctx):
    async def wait():
        await ctx.gather(ctx.wait_signal("approve"), ctx.sleep(DAY))

    async def timer():
        await ctx.task(ctx.sleep(0))

    await ctx.race(wait(), timer())


@briefly
@pytest.mark.parametrize("time_out", [in_a_race, in_a_timeout, in_nested_branches])
async def test_g4_a_signal_after_its_wait_timed_out_is_a_dead_letter(rig, app, time_out):
    @app.actor
    async def approver(ctx):
        await time_out(ctx)
        await ctx.receive("again")
        return await ctx.wait_signal("approve")

    async with rig.open(app) as rt:
        ref = await rt.spawn(approver)
        await waiting(ref, "message")
        await ref.signal("approve", "stale")
        await ref.send("again", None)
        await ref.signal("approve", "fresh")
        assert await ref.result() == "fresh"
        [letter] = await ref.dead_letters()
        assert (letter.kind, letter.name, letter.value) == ("signal", "approve", "stale")
        assert "timed out" in letter.reason


@briefly
@pytest.mark.parametrize("afresh", ["continue_as_new", "checkpoint"])
async def test_g4_a_wait_stays_timed_out_across_fresh_starts_and_restarts(rig, app, afresh):
    @app.actor
    async def approver(ctx, round: int = 0):
        if round == 0:
            await in_a_race(ctx)
        if round < 2:
            getattr(ctx, afresh)(round + 1)
        await ctx.receive("again")
        return await ctx.wait_signal("approve")

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(approver, id="a"), "message")
    async with rig.connect() as client:
        await client.ref("a").signal("approve", "stale")
        await client.ref("a").send("again", None)
        await client.ref("a").signal("approve", "fresh")
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == "fresh"
        assert await dead_values(rt.ref("a")) == ["stale"]


async def test_g4_only_losing_to_a_timer_makes_a_later_signal_stale(rig, app):
    @app.actor
    async def approver(ctx):
        await ctx.race(ctx.wait_signal("lost to a message"), ctx.receive("q"))
        held = ctx.task(ctx.wait_signal("held"))
        await ctx.race(held, ctx.sleep(0))
        await ctx.receive("again")
        return await held, await ctx.wait_signal("lost to a message")

    async with rig.open(app) as rt:
        ref = await rt.spawn(approver, send=("q", None))
        await waiting(ref, "message", "again")
        await ref.signal("lost to a message", 2)
        await ref.signal("held", 1)
        await ref.send("again", None)
        assert await ref.result() == [1, 2]
        assert await ref.dead_letters() == []


async def test_g4_a_dropped_wait_hides_nothing_from_an_open_one(rig, app):
    @app.actor
    async def approver(ctx):
        async def patient():
            return await ctx.wait_signal("approve")

        task = ctx.task(patient())
        await in_a_race(ctx)
        ctx.set_status("timed out")
        return await task

    async with rig.open(app) as rt:
        ref = await rt.spawn(approver)
        await info_when(ref, lambda info: info.custom_status)
        await ref.signal("approve", "heard")
        assert await ref.result() == "heard"


async def test_g4_a_fourth_wait_gets_the_signal_after_three_timed_out(rig, app):
    @app.actor
    async def approver(ctx):
        for _ in range(3):
            await in_a_race(ctx)
        ctx.set_status("fourth")
        return await ctx.race(ctx.wait_signal("approve"), ctx.sleep(DAY))

    async with rig.open(app) as rt:
        for id in ("live", "restarted"):
            await info_when(await rt.spawn(approver, id=id), lambda info: info.custom_status)
        await rt.ref("live").signal("approve", "yes")
        assert await rt.ref("live").result() == [0, "yes"]
    async with rig.open(app) as rt:
        await rt.ref("restarted").signal("approve", "yes")
        assert await rt.ref("restarted").result() == [0, "yes"]


@pytest.mark.parametrize("rolls", [False, True])
async def test_g4_a_signal_sent_past_the_deadline_in_an_outage_is_stale(rig, app, rolls):
    @app.actor
    async def rounds(ctx, first=True):
        if first:
            await ctx.race(ctx.wait_signal("approve"), ctx.sleep(HOUR))
            if rolls:
                ctx.continue_as_new(False)
        return await ctx.wait_signal("approve")

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(rounds, id="a"), "timer")
    rig.skip(DAY)
    async with rig.connect() as client:
        await client.ref("a").signal("approve", "late")
    async with rig.open(app) as rt:
        [letter] = await until(rt.ref("a").dead_letters)
        await rt.ref("a").signal("approve", "in time")
        assert (letter.value, await rt.ref("a").result()) == ("late", "in time")


async def test_g4_a_reply_sent_by_an_activity_before_it_returns_is_received(rig, app):
    @app.activity
    async def request():
        context = perdure.current_activity()
        ref = context.client.ref(context.actor_id)
        await together(ref.signal("reply", "signal"), ref.send("reply", "message"))

    @app.actor
    async def requester(ctx):
        await ctx.run(request)
        return await ctx.wait_signal("reply"), await ctx.receive("reply")

    async with rig.open(app) as rt:
        assert await (await rt.spawn(requester)).result() == ["signal", "message"]
