"""How an activity's attempt is judged, however its function or its error is wrapped."""

import asyncio
import functools
import time

import anyio
import pytest
from behaviour.harness import both_backends, until

import perdure

pytestmark = [pytest.mark.anyio, both_backends]


class Declined(Exception):
    pass


async def failure(ref):
    with pytest.raises(perdure.ActorFailed) as caught:
        await ref.result()
    return caught.value


@pytest.mark.parametrize("then", ["return", "raise", "block", "block and raise"])
async def test_an_attempt_that_overruns_times_out_whatever_it_does_next(rig, app, then):
    @app.activity(timeout=0.02, raises=Declined)
    async def stubborn() -> str:
        if then.startswith("block"):
            time.sleep(0.03)
            if then.endswith("raise"):
                raise Declined
            return "late"
        try:
            await anyio.sleep_forever()
        except BaseException:
            if then == "raise":
                raise Declined from None
        return "late"

    async with rig.open(app) as rt:
        assert "TimeoutError" in (await failure(await rt.spawn(stubborn))).message


async def test_a_neighbour_that_blocks_the_loop_costs_no_activity_its_result(app):
    waiting, finish = anyio.Event(), anyio.Event()

    @app.activity(timeout=0.2)
    async def quick() -> str:
        waiting.set()
        await finish.wait()
        return "paid"

    async with app.open(":memory:") as rt:
        ref = await rt.spawn(quick)
        await waiting.wait()
        finish.set()
        time.sleep(0.25)
        assert await ref.result() == "paid"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Callable:
    def __init__(self, function):
        self._function = function

    async def __call__(self):
        return await self._function()


@pytest.mark.parametrize("wrap", [logged, lambda f: lambda: f(), Callable, functools.partial])
@pytest.mark.parametrize("stop", ["cancel", "timeout"])
async def test_an_async_activity_under_a_wrapper_can_be_stopped(rig, app, wrap, stop):
    seen = []

    async def slow():
        seen.append(type(perdure.current_activity().client))
        try:
            await anyio.sleep_forever()
        finally:
            seen.append("stopped")

    activity = app.activity(name="slow", timeout=0.1 if stop == "timeout" else None)(wrap(slow))
    async with rig.open(app) as rt:
        ref = await rt.spawn(activity)
        await until(lambda: seen)
        if stop == "cancel":
            await ref.cancel()
        with pytest.raises(perdure.ActorCancelled if stop == "cancel" else perdure.ActorFailed):
            await ref.result()
    assert seen == [type(rt), "stopped"]


async def test_a_wrapper_that_runs_the_coroutine_itself_gets_a_thread(rig, app):
    def blocking(function):
        return functools.wraps(function)(lambda: asyncio.run(function()))

    @app.activity
    @blocking
    async def answer() -> int:
        return 42

    async with rig.open(app) as rt:
        assert await (await rt.spawn(answer)).result() == 42


async def test_a_wrapped_activity_is_cancelled_on_virtual_time(app):
    @app.activity
    @logged
    async def slow():
        await perdure.testing.sleep(3600)

    @app.actor
    async def impatient(ctx):
        began = ctx.now()
        try:
            async with ctx.timeout(60):
                await ctx.run(slow)
        except TimeoutError:
            return (ctx.now() - began).total_seconds()

    async with perdure.testing.open(app) as rt:
        assert await (await rt.spawn(impatient)).result() == 60


async def raise_in_groups(*errors):
    async def inner():
        raise ExceptionGroup("inner", errors)

    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep_forever)
        group.start_soon(inner)


async def test_retry_after_is_honoured_inside_task_groups(app):
    @app.activity
    async def limited() -> int:
        if (attempt := perdure.current_activity().attempt) == 1:
            await raise_in_groups(perdure.RetryAfter(5), perdure.RetryAfter(70))
        return attempt

    async with perdure.testing.open(app) as rt:
        began = rt.now()
        assert await (await rt.spawn(limited)).result() == 2
        assert (rt.now() - began).total_seconds() == 70


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("error", "caught", "attempts"),
    [(perdure.Fail, "Fail", 1), (Declined, "declined: no", 1), (KeyError, "KeyError", 3)],
)
async def test_an_error_is_classed_by_itself(app, grouped, error, caught, attempts):
    runs = []

    @app.activity(retry=perdure.Retry(3), raises=Declined)
    async def charge():
        runs.append(None)
        if grouped:
            await raise_in_groups(perdure.RetryAfter(1), error("no"))
        raise error("no")

    @app.actor
    async def order(ctx):
        try:
            await ctx.run(charge)
        except Declined as declined:
            return f"declined: {declined}"
        except perdure.ActivityFailed as failed:
            return failed.type

    async with perdure.testing.open(app) as rt:
        assert await (await rt.spawn(order)).result() == caught
    assert len(runs) == attempts


async def test_a_cancel_that_leaves_an_actor_in_a_group_cancels_it(app):
    @app.actor
    async def grouping(ctx):
        try:
            await ctx.wait_signal("never")
        except perdure.Cancelled as cancelled:
            raise BaseExceptionGroup("clean-up", [cancelled]) from None

    async with perdure.testing.open(app) as rt:
        ref = await rt.spawn(grouping)
        await rt.advance(1)
        await ref.cancel("why")
        with pytest.raises(perdure.ActorCancelled, match="why"):
            await ref.result()
