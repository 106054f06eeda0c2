"""G11: cancellation, clean-up, and exactly one ending."""

import threading

import anyio
import pytest
from behaviour.harness import (
    DAY,
    briefly,
    dead_values,
    endings,
    linger,
    recorded,
    stalled,
    together,
    until,
    waiting,
)

import perdure

pytestmark = pytest.mark.anyio


@briefly
@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled", "continued", "terminated"])
async def test_g11_any_ending_first_stops_its_tasks_activities_and_children(rig, app, ending):
    log = []

    @app.activity
    async def endless():
        try:
            log.append("started")
            await anyio.sleep_forever()
        finally:
            log.append("stopped")

    @app.actor
    async def child(ctx, id: str):
        await (ctx.call(child, "", id=id) if id else ctx.sleep(DAY))

    @app.actor
    async def parent(ctx, again: bool = False):
        async def tidy():
            try:
                await ctx.sleep(DAY)
            finally:
                await ctx.sleep(0.001)
                ctx.kv["tidied"] = True

        if again:
            return
        for branch in (tidy(), ctx.run(endless), ctx.call(child, "grandchild", id="child")):
            ctx.task(branch)
        await ctx.receive("end")
        if ending == "failed":
            raise perdure.Fail("no")
        if ending == "continued":
            ctx.continue_as_new(True)

    async with rig.open(app) as rt:
        ref = await rt.spawn(parent)
        await until(lambda: log)
        await waiting(rt.ref("child"), "child")
        steer = {"cancelled": ref.cancel, "terminated": ref.terminate}
        await steer.get(ending, lambda: ref.send("end", None))()
        _, *children = await together(
            *(rt.ref(id).result() for id in (ref.id, "child", "grandchild"))
        )
        assert [type(error) for error in children] == [perdure.ActorCancelled] * 2
        await until(lambda: log == ["started", "stopped"])
        assert (await endings(ref))[0] == [ending]
        assert (await ref.history(1))[-1].kind == ending
        assert await ref.kv() == ({} if ending == "terminated" else {"tidied": True})


async def test_g11_racing_endings_leave_exactly_one(rig, app):
    @app.actor
    async def brief(ctx):
        await ctx.receive("q")

    async def end(ref, other):
        await together(ref.send("q", 1), other.cancel(), other.terminate(), ref.terminate())

    async with rig.open(app) as rt, rig.connect() as client:
        refs = await together(*(rt.spawn(brief) for _ in range(8)))
        await together(*(end(ref, client.ref(ref.id)) for ref in refs))
        for ref in refs:
            before = await ref.history()
            assert [await ref.cancel(), await ref.terminate(), await ref.resume()] == [False] * 3
            assert await ref.history() == before
            assert [len(each) for each in await endings(ref)] == [1]


async def test_a_saga_compensates_once_across_a_restart_and_a_second_cancel(rig, app):
    calls = []

    @app.activity
    async def step(name: str):
        calls.append(name)

    @app.actor
    async def saga(ctx):
        done = []
        try:
            for name in ("flight", "hotel"):
                await ctx.run(step, name)
                done.append(name)
            await ctx.wait_signal("confirm")
        except perdure.Cancelled as cancelled:
            for name in reversed(done):
                await ctx.run(step, f"undo {name}: {cancelled.reason}")
                await ctx.receive(name)
            raise

    async with rig.open(app) as rt:
        await waiting(ref := await rt.spawn(saga, id="a"), "signal")
        assert await ref.cancel("ill")
        await waiting(ref, "message", "hotel")
    async with rig.open(app) as rt:
        await (ref := rt.ref("a")).cancel("again")
        await together(ref.send("hotel", None), ref.send("flight", None))
        with pytest.raises(perdure.ActorCancelled, match="ill"):
            await ref.result()
    assert calls == ["flight", "hotel", "undo hotel: ill", "undo flight: ill"]


async def test_cancellation_passes_except_exception_and_may_be_refused(rig, app):
    @app.actor
    async def stubborn(ctx):
        try:
            try:
                async with ctx.timeout(DAY):
                    await ctx.sleep(DAY)
            except Exception:
                return "swallowed"
        except perdure.Cancelled:
            return "finished anyway"

    async with rig.open(app) as rt:
        await (ref := await rt.spawn(stubborn)).cancel()
        assert await ref.result() == "finished anyway"


async def test_cancellation_never_takes_the_place_of_a_consumed_value(rig, app):
    @app.actor
    async def reader(ctx):
        async def read():
            ctx.kv["signal"] = await ctx.wait_signal("s")
            ctx.kv["message"] = await ctx.receive("q")

        async def rival():
            await ctx.wait_signal("s")

        await ctx.race(rival(), read())

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader, send=("q", "unread"))
        await ref.signal("s", "consumed")
        await ref.result()
        assert await ref.kv() == {"signal": "consumed"}
        assert await dead_values(ref) == ["unread"]


async def test_a_cancelled_call_cancels_the_child_and_does_not_wait(rig, app):
    @app.actor
    async def child(ctx):
        try:
            await ctx.sleep(DAY)
        finally:
            await ctx.receive("leave")

    @app.actor
    async def parent(ctx):
        with pytest.raises(TimeoutError):
            async with ctx.timeout(0):
                await ctx.call(child, id="child")
        await ctx.receive("stay")

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(parent), "message")
        await rt.ref("child").send("leave", None)
        with pytest.raises(perdure.ActorCancelled):
            await rt.ref("child").result()


@briefly
@pytest.mark.parametrize("kind", ["async", "thread"])
@pytest.mark.parametrize("on_cancel", ["wait", "abandon"])
async def test_on_cancel_decides_whether_a_refund_can_overtake_its_charge(
    rig, app, kind, on_cancel
):
    log, released, thread_released = [], anyio.Event(), threading.Event()

    async def in_task():
        log.append(perdure.current_activity())
        try:
            await anyio.sleep_forever()
        finally:
            await linger(released)
            log.append("charged")

    def in_thread():
        log.append(perdure.current_activity())
        thread_released.wait(30)
        log.append("charged")

    charge = app.activity(in_task if kind == "async" else in_thread)

    @app.activity
    async def refund():
        log.append("refunded")

    @app.actor
    async def payment(ctx):
        try:
            await ctx.run(charge.options(on_cancel=on_cancel))
        except perdure.Cancelled:
            await ctx.run(refund)

    async with rig.open(app) as rt:
        ref = await rt.spawn(payment)
        await until(lambda: log)
        await ref.cancel()
        await until(lambda: log[0].cancelled)
        if on_cancel == "abandon":
            await ref.result()
        else:
            assert [each.name for each in await ref.activities()] == [charge.name]
        released.set()
        thread_released.set()
        await ref.result()
    assert log[1:] == (["charged", "refunded"] if on_cancel == "wait" else ["refunded", "charged"])


async def test_an_activity_that_loses_a_race_is_cancelled_and_frees_its_slot(rig, app):
    log = []

    @app.activity
    async def endless():
        log.append("started")
        try:
            await anyio.sleep(3600)
        finally:
            log.append("finally")

    @app.activity
    async def following():
        log.append("next")

    @app.actor
    async def racer(ctx):
        await ctx.race(ctx.run(endless), ctx.receive("q"))
        await ctx.run(following)

    async with rig.open(app, max_activities=1) as rt:
        ref = await rt.spawn(racer)
        await until(lambda: log)
        await ref.send("q", None)
        await ref.result()
    assert log == ["started", "finally", "next"]


async def test_an_activity_cancelled_before_or_between_attempts_is_not_run(rig, app):
    attempts = []

    @app.activity(retry=perdure.Retry(5, delay=DAY, max_delay=DAY))
    async def flaky():
        attempts.append(None)
        raise OSError("down")

    @app.actor
    async def caller(ctx):
        ctx.task(ctx.run(flaky)).cancel()
        await ctx.gather(ctx.run(flaky), ctx.run(flaky.options(tag="nobody")))

    async def retrying():
        return any(each.last_error for each in await ref.activities())

    async with rig.open(app) as rt:
        ref = await rt.spawn(caller)
        await until(retrying)
        await ref.cancel()
        with pytest.raises(perdure.ActorCancelled):
            await ref.result()
        assert await ref.activities() == []
    assert len(attempts) == 1


async def test_a_cancel_that_was_waiting_for_its_activity_survives_a_restart(rig, app):
    release, runs = threading.Event(), []

    @app.activity
    def stuck():
        runs.append(perdure.current_activity())
        release.wait(30)

    async with rig.open(app, grace=0) as rt:
        ref = await rt.spawn(stuck, id="job")
        await until(lambda: runs)
        await ref.cancel()
        await until(lambda: runs[0].cancelled)
    release.set()
    async with rig.open(app) as rt:
        with pytest.raises(perdure.ActorCancelled):
            await rt.ref("job").result()
    assert len(runs) == 1


async def test_terminate_needs_no_worker_and_ends_a_stalled_actor(rig, app):
    @app.actor
    async def buggy(ctx):
        raise KeyError

    async with rig.open(app) as rt:
        await stalled(await rt.spawn(buggy, id="stalled", send=("q", "unread")))
    async with rig.connect() as client:
        await client.spawn("unregistered", id="unstarted", send=("q", "unread"))
        for ref in (client.ref("stalled"), client.ref("unstarted")):
            assert await ref.terminate("enough")
            assert ((info := await ref.info()).status, info.error.message) == (
                "cancelled",
                "enough",
            )
            assert await dead_values(ref) == ["unread"]
            assert await recorded(ref, "started") == []
