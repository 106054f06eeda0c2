"""Closing a runtime is prompt, and fails nothing."""

import anyio
import pytest
from behaviour.harness import DAY, HOUR, together, until, waiting

import perdure

pytestmark = pytest.mark.anyio


async def test_timers_waits_and_pending_retries_do_not_use_the_grace_period(rig, app):
    @app.activity(retry=perdure.Retry(2, delay=DAY, max_delay=DAY))
    async def flaky():
        raise OSError("down")

    @app.actor
    async def idler(ctx):
        await ctx.race(ctx.sleep(DAY), ctx.receive("q"), ctx.run(flaky))

    async with rig.open(app, grace=HOUR, lease=HOUR) as rt:
        await waiting(await rt.spawn(idler, id="a"), "timer")
    async with rig.open(app, grace=HOUR, lease=HOUR) as rt:
        await rt.ref("a").send("q", None)
        await rt.ref("a").result()


async def test_an_activity_that_ends_within_the_grace_period_is_not_run_again(rig, app):
    runs = []

    @app.activity
    async def work():
        runs.append(context := perdure.current_activity())
        await until(lambda: not rt.healthy)
        return await context.client.ref(context.actor_id).send("q", "still possible")

    async with rig.open(app, grace=HOUR) as rt:
        await rt.spawn(work, id="a")
        await until(lambda: runs)
    async with rig.open(app) as reopened:
        assert await reopened.ref("a").result() is True
    assert len(runs) == 1


async def test_an_activity_cut_by_shutdown_runs_again_however_often_that_happens(rig, app):
    attempts, cut = [], 11 if rig.url.endswith(".db") else 2

    @app.activity
    async def work():
        attempts.append(perdure.current_activity().attempt)
        if len(attempts) <= cut:
            await anyio.sleep_forever()

    for life in range(cut + 1):
        async with rig.open(app, grace=0, intact=False) as rt:
            ref = await rt.spawn(work, id="a", exist_ok=True)
            await (ref.result() if life == cut else until(lambda life=life: len(attempts) > life))
    assert attempts == [1] * (cut + 1)


async def test_callers_that_are_waiting_are_told_and_later_calls_are_refused(rig, app):
    async def wait(ref, outcomes):
        outcomes += await together(ref.result(), ref.ask("q", 1), ref.wait_for_kv("k"))

    async with anyio.create_task_group() as group, rig.open(app) as rt:
        group.start_soon(wait, ref := await rt.spawn("absent"), outcomes := [])
        await until(ref.peek)
    outcomes += await together(ref.send("q", 1), ref.info(), rt.spawn("absent"))
    assert [type(outcome) for outcome in outcomes] == [perdure.RuntimeClosed] * 6
