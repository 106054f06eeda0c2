"""Activities: retries, timeouts, declared errors, threads, and where and how fast they run."""

import threading
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import anyio
import pytest
from behaviour.harness import DAY, HOUR, both_backends, briefly, recorded, together, until, waiting

import perdure
from perdure import Retry, current_activity

pytestmark = pytest.mark.anyio


class Declined(Exception):
    def __init__(self, code: int):
        super().__init__(code)
        self.code = code


async def last_failure(ref):
    async def failed():
        return [each for each in await ref.activities() if each.last_error]

    return (await until(failed))[0]


async def test_there_is_no_retry_unless_asked_and_the_failure_is_described(rig, app):
    attempts = []

    @app.activity
    async def broken():
        attempts.append(None)
        raise OSError("no route")

    @app.actor
    async def caller(ctx):
        try:
            await ctx.run(broken)
        except perdure.ActivityFailed as failed:
            return failed.type, failed.message, failed.traceback

    async with rig.open(app) as rt:
        type, message, traceback = await (await rt.spawn(caller)).result()
    assert (type, message, len(attempts)) == ("OSError", "no route", 1)
    assert 'raise OSError("no route")' in traceback


async def test_retries_share_one_idempotency_key_and_record_one_result(rig, app):
    seen = []

    @app.activity(retry=Retry(3, delay=0.001))
    async def flaky(works_at: int) -> int:
        context = current_activity()
        seen.append((context.idempotency_key, context.attempt))
        if context.attempt < works_at:
            raise OSError(f"attempt {context.attempt}")
        return context.attempt

    @app.actor
    async def caller(ctx):
        assert await ctx.run(flaky, 3) == 3
        with pytest.raises(perdure.ActivityFailed, match="attempt 3"):
            await ctx.run(flaky, 4)
        assert await ctx.run(flaky.options(retry=Retry(4, delay=0)), works_at=4) == 4

    async with rig.open(app) as rt:
        await (ref := await rt.spawn(caller)).result()
        assert [event.name for event in await recorded(ref, "result")] == ["ok", "error", "ok"]
    keys = list(dict(seen))
    expected = [
        (key, n + 1) for key, last in zip(keys, (3, 3, 4), strict=True) for n in range(last)
    ]
    assert seen == expected


async def test_idempotency_keys_differ_across_fresh_starts_and_namesakes(rig, app):
    keys = []

    @app.activity
    async def note():
        keys.append(current_activity().idempotency_key)

    @app.actor
    async def caller(ctx, round: int = 0):
        await ctx.run(note)
        if round < 3:
            (ctx.continue_as_new if round % 2 else ctx.checkpoint)(round + 1)

    async with rig.open(app) as rt:
        for _ in range(2):
            await (await rt.spawn(caller, id="a")).result()
            await rt.delete("a")
    assert len(set(keys)) == len(keys) == 8


async def test_a_retrys_delay_is_durable_and_retry_after_sets_it(rig, app):
    @app.activity(retry=Retry(3, delay=HOUR, max_delay=DAY))
    async def limited():
        attempt = current_activity().attempt
        if attempt < 3:
            raise perdure.RetryAfter(10 * DAY) if attempt == 1 else OSError("down")
        return attempt

    async with rig.open(app) as rt:
        pending = await last_failure(await rt.spawn(limited, id="a"))
        assert (pending.attempt, pending.last_error.type) == (2, "RetryAfter")
        assert timedelta(days=9.9) < pending.due - datetime.now(UTC) <= timedelta(days=10)
    rig.skip(10 * DAY)
    async with rig.open(app) as rt:
        while (pending := await last_failure(rt.ref("a"))).attempt == 2:
            pass
        wait = pending.due - datetime.now(UTC) - timedelta(days=10)
        assert timedelta(hours=0.9) < wait <= timedelta(hours=2)
    rig.skip(2 * HOUR)
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == 3


async def test_a_declared_error_is_not_retried_and_arrives_as_itself(rig, app):
    attempts = []

    @app.activity(retry=Retry(5, delay=0), raises=Declined)
    def charge():
        attempts.append(None)
        raise Declined(51)

    @app.actor
    async def caller(ctx):
        try:
            await ctx.run(charge)
        except Declined as declined:
            ctx.kv["code"] = declined.code
            await ctx.receive("go")
            raise

    async with rig.open(app) as rt:
        assert await (await rt.spawn(caller, id="a")).wait_for_kv("code") == 51
    async with rig.open(app) as rt:
        await rt.ref("a").send("go", None)
        with pytest.raises(perdure.ActorFailed, match="Declined: 51"):
            await rt.ref("a").result()
    assert len(attempts) == 1


@briefly
@pytest.mark.parametrize("kind", ["async", "thread"])
async def test_a_timeout_is_per_attempt_and_a_late_thread_is_ignored(rig, app, kind):
    release, contexts = threading.Event(), []

    async def in_task():
        contexts.append(current_activity())
        await anyio.sleep_forever()

    def in_thread():
        contexts.append(current_activity())
        release.wait(30)

    slow = app.activity(timeout=0.05, retry=Retry(2, delay=0))(
        in_task if kind == "async" else in_thread
    )

    async with rig.open(app, max_activities=1) as rt:
        ref = await rt.spawn(slow)
        with pytest.raises(perdure.ActorFailed, match=r"TimeoutError.*0\.05 s"):
            await ref.result()
        release.set()
        assert [event.name for event in await recorded(ref, "result")] == ["error"]
    assert contexts[-1].attempt == 2
    assert all(context.cancelled for context in contexts)


@both_backends
async def test_plain_functions_run_in_threads_side_by_side_with_deps_and_a_client(rig, app):
    barrier = threading.Barrier(45, timeout=30)  # More than anyio's default of 40 threads.

    @app.activity
    def blocking() -> bool:
        barrier.wait()
        context = current_activity()
        return context.client.ref(context.actor_id).send("q", context.deps["name"])

    @app.actor
    async def caller(ctx):
        assert all(await ctx.gather(*(ctx.run(blocking) for _ in range(45))))
        return await ctx.receive_many("q", limit=99)

    async with rig.open(app, deps={"name": "db"}) as rt:
        assert await (await rt.spawn(caller)).result() == ["db"] * 45


@both_backends
@pytest.mark.parametrize("error", [SystemExit, StopIteration, GeneratorExit, BaseException])
async def test_whatever_an_activity_raises_fails_only_that_activity(rig, app, error):
    @app.activity
    async def in_task():
        raise error

    @app.activity
    def in_thread():
        raise error

    async with rig.open(app) as rt:
        for activity in (in_task, in_thread):
            with pytest.raises(perdure.ActorFailed, match="ActivityFailed"):
                await (await rt.spawn(activity)).result()


async def test_a_tagged_activity_waits_for_a_worker_with_that_tag(rig, app):
    @app.activity(tag="gpu")
    async def render():
        return current_activity().deps

    @app.activity
    async def anywhere():
        return current_activity().deps

    @app.actor
    async def caller(ctx):
        return [await ctx.run(each) for each in (anywhere, render, anywhere.options(tag="gpu"))]

    async with rig.open(app, deps="plain") as rt:
        wait = await waiting(await rt.spawn(caller, id="a"), "worker")
        assert wait.name == "render (tag gpu)"
    async with rig.open(app, deps="gpu", tags=["gpu"]) as rt:
        assert await rt.ref("a").result() == ["plain", "gpu", "gpu"]


async def test_activities_with_one_affinity_key_stay_on_one_worker(rig, app):
    @app.activity
    async def where():
        await anyio.sleep(0.002)
        return current_activity().deps

    @app.actor
    async def caller(ctx):
        return await ctx.gather(*(ctx.run(where.options(affinity="k")) for _ in range(12)))

    async with (
        rig.open(app, deps="one", max_activities=1) as rt,
        rig.open(app, deps="two", max_activities=1),
    ):
        assert len(set(await (await rt.spawn(caller)).result())) == 1


@briefly
@pytest.mark.parametrize("limit", ["concurrency", "max_activities"])
async def test_a_limit_on_running_activities_is_reached_and_never_passed(rig, app, limit):
    running, peaks = [], []

    @app.activity(concurrency=3 if limit == "concurrency" else None, retry=Retry(2, delay=0))
    async def work():
        running.append(None)
        peaks.append(len(running))
        await until(lambda: 3 in peaks)
        await anyio.sleep(0.001)
        running.pop()
        assert current_activity().attempt == 2

    async with rig.open(app, max_activities=3 if limit == "max_activities" else 100) as rt:
        refs = await together(*(rt.spawn(work) for _ in range(8)))
        assert await together(*(ref.result() for ref in refs)) == [None] * 8
    assert (max(peaks), len(peaks)) == (3, 16)


async def test_a_rate_spaces_starts_and_holds_across_a_restart(rig, app):
    starts = []

    @app.activity(rate=1 / HOUR, retry=Retry(2, delay=0))
    async def scarce():
        starts.append(rig.skipped)
        assert len(starts) > 1

    @app.activity
    async def free():
        pass

    @app.actor
    async def caller(ctx):
        await ctx.gather(ctx.run(scarce), ctx.run(scarce))

    async with rig.connect() as client:
        await client.spawn(caller, id="a")
    for half_hours in range(5):
        async with rig.open(app) as rt:
            await (await rt.spawn(free)).result()
            await until(lambda n=half_hours: len(starts) > n // 2)
        rig.skip(HOUR / 2)
    assert [later - earlier for earlier, later in pairwise(starts)] == [HOUR, HOUR]
