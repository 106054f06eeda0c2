"""G4: a signal answers a wait, is held if it is early, and is a dead letter if it is late.

With `late=True` a late signal is held too, and with `fresh=True` an early one is a dead letter.
"""

import pytest
from behaviour.harness import DAY, HOUR, briefly, dead_values, info_when, once, together, waiting

import perdure
from perdure import testing
from perdure.describe.diagnosis import diagnose, examine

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


async def approve_in_an_outage(rig, app, actor):
    async with rig.open(app) as rt:
        await waiting(await rt.spawn(actor, id="a"), "timer")
    rig.skip(DAY)
    async with rig.connect() as client:
        await client.ref("a").signal("approve", "past the deadline")


@briefly
@pytest.mark.parametrize("rolls", [False, True])
async def test_g4_a_wait_that_follows_at_once_leaves_no_gap_in_an_outage(rig, app, rolls):
    @app.actor
    async def rounds(ctx, first=True):
        if first:
            assert await ctx.race(ctx.wait_signal("approve"), ctx.sleep(HOUR)) == (1, None)
            if rolls:
                ctx.continue_as_new(False)
        return await ctx.wait_signal("approve")

    await approve_in_an_outage(rig, app, rounds)
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == "past the deadline"
        assert await rt.ref("a").dead_letters() == []


@briefly
async def test_g4_a_signal_sent_in_an_outage_is_late_if_an_await_follows_the_timeout(rig, app):
    @app.actor
    async def rounds(ctx):
        await ctx.race(ctx.wait_signal("approve"), ctx.sleep(HOUR))
        await ctx.sleep(0)
        ctx.set_status("second")
        return await ctx.wait_signal("approve")

    await approve_in_an_outage(rig, app, rounds)
    async with rig.open(app) as rt:
        ref = rt.ref("a")
        await info_when(ref, lambda info: info.custom_status)
        await ref.signal("approve", "in time")
        assert (await ref.result(), await dead_values(ref)) == ("in time", ["past the deadline"])


def reminding(app, **options):
    """An actor whose approval comes while its first reminder is being sent."""

    @app.activity
    async def remind(day: int):
        context = perdure.current_activity()
        if day == 0:
            await context.client.ref(context.actor_id).signal("approve")

    @app.actor
    async def request(ctx):
        for day in range(2):
            winner, _ = await ctx.race(ctx.wait_signal("approve", **options), ctx.sleep(0))
            if winner == 0:
                return "approved"
            await ctx.run(remind, day)
        return "expired"

    return request


@briefly
async def test_g4_late_keeps_an_approval_that_comes_during_a_reminder(rig, app):
    request = reminding(app, late=True)
    async with rig.open(app) as rt:
        ref = await rt.spawn(request)
        assert (await ref.result(), await ref.dead_letters()) == ("approved", [])


@briefly
async def test_g4_the_log_and_the_diagnosis_of_a_late_signal_name_the_option(rig, app, caplog):
    request = reminding(app)
    async with rig.open(app) as rt:
        ref = await rt.spawn(request, id="a")
        assert await ref.result() == "expired"
        testing.replay(app, await ref.history())  # Replay logs nothing more.
        diagnoses = diagnose(await examine(rt, await ref.info(), 1))
    [line] = [message for message in caplog.messages if "late=True" in message]
    assert line.startswith("actor 'a': the signal 'approve' is a dead letter")
    [cause] = [each.cause for each in diagnoses if "late=True" in each.remedy]
    assert "approve" in cause


@briefly
@pytest.mark.parametrize("rolls", [False, True])
@pytest.mark.parametrize("fresh", [False, True])
async def test_g4_fresh_keeps_a_stop_for_one_answer_from_stopping_the_next(rig, app, fresh, rolls):
    @app.actor
    async def chat(ctx, prompted: bool = False):
        if not prompted:
            await ctx.receive("prompt")
            if rolls:
                ctx.continue_as_new(True)
        return await ctx.wait_signal("stop", fresh=fresh)

    async with rig.connect() as client:
        ref = await client.spawn(chat, id="a")
        await ref.signal("stop", "before the prompt")
        await ref.send("prompt", None)
        await ref.signal("stop", "after the prompt")
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == ("after the prompt" if fresh else "before the prompt")
        [letter] = await rt.ref("a").dead_letters()
        assert letter.value == ("before the prompt" if fresh else "after the prompt")
        assert ("fresh=True" in letter.reason) == fresh


@briefly
async def test_g4_a_signal_held_for_a_wait_that_never_came_says_so(rig, app):
    @app.actor
    async def deaf(ctx):
        await ctx.receive("end")

    async with rig.open(app) as rt:
        ref = await rt.spawn(deaf)
        await ref.signal("approve")
        await ref.send("other", None)
        await ref.send("end", None)
        await ref.result()
        assert {letter.kind: letter.reason for letter in await ref.dead_letters()} == {
            "signal": "it was held for a wait that never came, and the actor ended",
            "message": "the actor ended before reading it",
        }


@once
async def test_g4_a_wait_cannot_be_both_late_and_fresh(rig, app):
    @app.actor
    async def torn(ctx):
        await ctx.wait_signal("s", late=True, fresh=True)

    async with rig.open(app) as rt:
        with pytest.raises(perdure.ActorStalled, match=r"late=True .* fresh=True .* Choose one"):
            await (await rt.spawn(torn)).result()


@briefly
@pytest.mark.parametrize("older", ["message", "tasks"])
async def test_g5_a_gather_of_finished_tasks_races_from_when_the_last_finished(rig, app, older):
    @app.actor
    async def racer(ctx):
        tasks = [ctx.task(ctx.wait_signal(name)) for name in "xy"]
        await ctx.receive("go")
        return await ctx.race(ctx.receive("q"), ctx.gather(*tasks))

    async with rig.open(app) as rt:
        ref = await rt.spawn(racer)
        await ref.signal("x", 1)
        if older == "message":
            await ref.send("q", "between")
        await ref.signal("y", 2)
        await ref.send("q", "after")
        await ref.send("go", None)
        assert await ref.result() == ([0, "between"] if older == "message" else [1, [1, 2]])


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
