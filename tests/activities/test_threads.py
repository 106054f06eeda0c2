"""Threads that compute start a few at a time, and threads that hang are bounded."""

import threading
import time

import anyio
import pytest
from behaviour.harness import until

import perdure
from perdure import Retry, current_activity, testing

pytestmark = pytest.mark.anyio


@pytest.fixture
def app():
    return perdure.App()


def gathering(app, activity):
    @app.actor(name=f"many {activity.name}")
    async def many(ctx, count):
        return await ctx.gather(*(ctx.run(activity) for _ in range(count)))

    return many


def spinning(app, **options):
    """An activity that computes until it is cancelled, and the list of those that began."""
    began = []

    @app.activity(**options)
    def spin():
        began.append(activity := current_activity())
        while not activity.cancelled:
            pass

    return spin, began


async def reaches(count, items):
    async def enough():
        return len(items) >= count

    await until(enough)


async def test_few_threads_compute_at_once_even_after_quick_calls(app):
    inside, peaks, seconds = [], [], 0

    @app.activity
    def compute():
        inside.append(None)
        peaks.append(len(inside))
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass
        inside.pop()

    many = gathering(app, compute)
    async with app.open(":memory:") as rt:
        await (await rt.spawn(many, 12)).result()
        seconds = 0.1
        peaks.clear()
        await (await rt.spawn(many, 12)).result()
    assert len(peaks) == 12
    assert max(peaks) <= 6


@pytest.mark.parametrize("computing", [0, 2])
async def test_threads_that_wait_all_run_at_once(app, computing):
    barrier, (spin, began) = threading.Barrier(40), spinning(app)

    @app.activity
    def meet():
        return barrier.wait(30)

    spins, meets = gathering(app, spin), gathering(app, meet)
    async with app.open(":memory:", max_activities=40 + computing, grace=0) as rt:
        await rt.spawn(spins, computing)
        await reaches(computing, began)
        assert sorted(await (await rt.spawn(meets, 40)).result()) == list(range(40))


async def test_a_thread_that_is_held_back_neither_times_out_nor_runs_once_cancelled(app):
    spin, began = spinning(app)

    @app.actor
    async def hurried(ctx):
        await ctx.run(spin.options(timeout=0.05))

    many = gathering(app, spin)
    async with app.open(":memory:", grace=0) as rt:
        await rt.spawn(many, 5)
        await reaches(2, began)
        ref = await rt.spawn(hurried)
        await anyio.sleep(0.3)
        await ref.cancel()
        with pytest.raises(perdure.ActorCancelled):
            await ref.result()
        assert ref.id not in [activity.actor_id for activity in began]


@pytest.mark.parametrize("slots", [10, 100])
async def test_abandoned_threads_are_bounded_and_other_work_goes_on(app, slots, caplog):
    release, hung = threading.Event(), []

    @app.activity(timeout=0.02, retry=Retry(None, delay=0))
    def hang():
        if not release.is_set():
            hung.append(None)
            release.wait(60)

    @app.activity
    async def on_loop():
        return "async"

    @app.activity
    def in_thread():
        return "def"

    async def all_put_off():
        errors = [str(each.last_error) for each in await ref.activities()]
        return len(errors) == slots and all("abandoned threads" in error for error in errors)

    many = gathering(app, hang)
    async with app.open(":memory:", max_activities=slots) as rt:
        try:
            ref = await rt.spawn(many, slots)
            await until(all_put_off)
            assert await (await rt.spawn(on_loop)).result() == "async"
            if slots == 10:
                assert await (await rt.spawn(in_thread)).result() == "def"
            assert 80 <= len(hung) <= 100
        finally:
            release.set()
        assert await ref.result() == [None] * slots
    [line] = [each for each in caplog.messages if "abandoned threads" in each]
    assert "running hang, and a worker allows at most 100" in line


async def test_a_retry_with_no_limit_goes_on_until_success(app):
    @app.activity(retry=Retry(attempts=None, max_delay=1))
    async def stubborn():
        if (attempt := current_activity().attempt) < 200:
            raise OSError if attempt % 2 else perdure.RetryAfter(1)
        return attempt

    @app.actor
    async def overriding(ctx):
        return await ctx.run(stubborn.options(retry=Retry(None, delay=0)))

    async with testing.open(app) as rt:
        for target in (stubborn, overriding):
            assert await (await rt.spawn(target)).result() == 200


def test_the_wait_after_very_many_attempts_is_in_bounds():
    assert Retry(None).longest_wait(10**12) == 60
    assert Retry(None, delay=0).longest_wait(10**12) == 0
