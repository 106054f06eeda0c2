"""A clock that is a day ahead for a moment harms only the actors that ran in that moment."""

import time

import anyio
import pytest
from behaviour.harness import DAY, once, until, waiting

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture
def clock(monkeypatch):
    """Its `ahead` is how many seconds the wall clock is wrong by."""
    true = time.time_ns

    class Clock:
        ahead = 0

    monkeypatch.setattr(time, "time_ns", lambda: true() + Clock.ahead * 10**9)
    return Clock


@once
async def test_new_actors_are_unaffected_and_the_step_is_logged(rig, app, clock, caplog):
    @app.activity(rate=1000)
    async def limited() -> None: ...

    @app.actor
    async def napper(ctx):
        await ctx.receive("q")
        await ctx.sleep(0.01)
        await ctx.run(limited)
        return ctx.now().timestamp() < time.time() + 60

    @app.actor
    async def witness(ctx):
        """It runs while the clock is wrong."""
        await ctx.sleep(0.01)
        await ctx.run(limited)
        await ctx.wait_signal("corrected")
        return await ctx.call(napper, id="child")

    async with rig.open(app) as rt:
        clock.ahead = DAY
        ref = await rt.spawn(witness)
        await waiting(ref, "signal")
        await until(lambda: "the clock stepped by +86400.0 s" in caplog.text)
        clock.ahead = 0
        assert await (await rt.spawn(napper, send=("q", 1))).result()
        await ref.signal("corrected")
        await waiting(ref, "child")
        await rt.ref("child").send("q", 1)
        assert await ref.result()
        await until(lambda: "the clock stepped by -86400.0 s" in caplog.text)


@once
async def test_a_step_neither_ends_an_attempt_nor_prolongs_it(rig, app, clock):
    @app.activity(timeout=60)
    async def through_a_step_forward() -> None:
        clock.ahead = DAY
        await anyio.sleep(0.01)

    @app.activity(timeout=0.05)
    async def through_a_step_back() -> None:
        clock.ahead = 0
        await anyio.sleep_forever()

    async with rig.open(app) as rt:
        await (await rt.spawn(through_a_step_forward)).result()
        with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
            await (await rt.spawn(through_a_step_back)).result()
