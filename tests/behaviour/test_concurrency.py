"""`race`, `gather`, `task` and `timeout` inside one actor."""

import asyncio
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
import trio
from behaviour.harness import DAY, both_backends, once, recorded, stalled, together, waiting

import perdure

pytestmark = pytest.mark.anyio


async def test_gather_keeps_the_order_and_the_limit(rig, app):
    running, peaks = set(), []

    @app.activity
    async def square(n: int) -> int:
        running.add(n)
        peaks.append(len(running))
        await anyio.sleep(0.001 * (n % 3))
        running.remove(n)
        return n * n

    @app.actor
    async def fan(ctx):
        return await ctx.gather(), await ctx.gather(
            *(ctx.run(square, n) for n in range(12)), limit=3
        )

    async with rig.open(app) as rt:
        assert await (await rt.spawn(fan)).result() == [[], [n * n for n in range(12)]]
    assert max(peaks) <= 3
    assert len(peaks) == 12


async def test_an_error_in_a_gather_arrives_after_the_rest_have_cleaned_up(rig, app):
    @app.actor
    async def fan(ctx):
        log = []

        async def slow():
            try:
                await ctx.sleep(DAY)
            finally:
                await ctx.sleep(0.001)
                log.append("cleaned")

        async def failing():
            await ctx.sleep(0)
            raise perdure.Fail("no")

        async def unstarted():
            log.append("started")

        try:
            await ctx.gather(slow(), failing(), unstarted(), limit=2)
        except perdure.Fail:
            log.append("raised")
        kept = await ctx.gather(failing(), ctx.sleep(0), return_exceptions=True)
        return log, repr(kept)

    async with rig.open(app) as rt:
        ref = await rt.spawn(fan)
        assert await ref.result() == [["cleaned", "raised"], "[Fail('no'), None]"]


async def test_a_race_returns_at_once_while_its_losers_clean_up(rig, app):
    @app.actor
    async def racer(ctx):
        async def loser():
            try:
                await ctx.sleep(DAY)
            finally:
                ctx.kv["cleaned"] = await ctx.receive("permission")

        ctx.kv["winner"], _ = await ctx.race(loser(), ctx.sleep(0))

    async with rig.open(app) as rt:
        ref = await rt.spawn(racer)
        assert await ref.wait_for_kv("winner") == 1
        await ref.send("permission", True)
        await ref.result()
        assert await ref.kv() == {"cleaned": True, "winner": 1}


async def test_a_task_survives_the_races_that_it_loses(rig, app):
    release, runs = anyio.Event(), []

    @app.activity
    async def slow():
        runs.append(None)
        await release.wait()
        return "done"

    @app.actor
    async def patient(ctx):
        work, pings = ctx.task(ctx.run(slow)), 0
        while not work.done():
            match await ctx.race(work, ctx.receive_request("ping")):
                case (1, request):
                    request.reply(pings := pings + 1)
        return await work, pings

    async with rig.open(app) as rt:
        ref = await rt.spawn(patient)
        assert [await ref.ask("ping", None) for _ in range(3)] == [1, 2, 3]
        release.set()
        assert await ref.result() == ["done", 3]
    assert len(runs) == 1


async def test_timeouts_nest_and_each_raises_at_its_own_block(rig, app):
    @app.actor
    async def nested(ctx):
        log = []
        for outer, inner in [(DAY, 0), (0, DAY), (0, 0), (DAY, DAY)]:
            try:
                async with ctx.timeout(outer):
                    try:
                        async with ctx.timeout(inner):
                            await ctx.sleep(0.002)
                            log.append("neither")
                    except TimeoutError:
                        log.append("inner")
            except TimeoutError:
                log.append("outer")
        return log

    async with rig.open(app) as rt:
        assert await (await rt.spawn(nested)).result() == ["inner", "outer", "outer", "neither"]


async def test_a_timeout_around_a_task_leaves_the_task_running(rig, app):
    @app.actor
    async def patient(ctx):
        async def work():
            return await ctx.receive("q")

        task = ctx.task(work())
        with pytest.raises(TimeoutError):
            async with ctx.timeout(0):
                await task
        await ctx.send(ctx.id, "q", "later")
        return await task

    async with rig.open(app) as rt:
        assert await (await rt.spawn(patient)).result() == "later"


async def test_async_generators_and_context_managers_replay_like_other_code(rig, app):
    @asynccontextmanager
    async def held(ctx):
        try:
            yield
        finally:
            await ctx.send(ctx.id, "released", True)

    async def messages(ctx):
        while True:
            yield await ctx.receive("q")

    @app.actor
    async def reader(ctx):
        async with held(ctx):
            async for message in messages(ctx):
                if message == "last":
                    break
        return await ctx.receive_many("released", limit=9), await ctx.receive("q")

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(reader, id="a", send=("q", "first")), "message")
    async with rig.open(app) as rt:
        await rt.ref("a").send_many("q", ["last", "after"])
        assert await rt.ref("a").result() == [[True], "after"]


@once
async def test_a_task_cancelled_before_it_starts_runs_nothing(rig, app):
    @app.actor
    async def fickle(ctx):
        async def work():
            ctx.kv["ran"] = True

        task = ctx.task(work())
        task.cancel()
        with pytest.raises(perdure.Cancelled):
            await task
        return dict(ctx.kv)

    async with rig.open(app) as rt:
        assert await (await rt.spawn(fickle)).result() == {}


@once
async def test_an_unawaited_task_stalls_on_a_bug_and_logs_a_failure(rig, app, caplog):
    @app.actor
    async def careless(ctx, bug: bool):
        async def work():
            raise KeyError("bug") if bug else perdure.Fail("failure")

        ctx.task(work())
        await ctx.sleep(0)
        return "survived"

    async with rig.open(app) as rt:
        assert await (await rt.spawn(careless, False)).result() == "survived"
        assert "Fail('failure')" in caplog.text
        assert (await stalled(await rt.spawn(careless, True))).type == "KeyError"


@once
async def test_a_forgotten_await_stalls_and_names_its_line(rig, app):
    @app.actor
    async def forgetful(ctx):
        ctx.send("someone", "q", "never sent")
        await ctx.receive("q")

    async with rig.open(app) as rt:
        error = await stalled(await rt.spawn(forgetful))
    assert "never started" in error.message
    assert 'ctx.send("someone", "q", "never sent")' in error.message


@once
@pytest.mark.parametrize("how", ["cancel", "timeout", "task", "race"])
async def test_an_operation_in_a_branch_that_never_ran_is_no_forgotten_await(rig, app, how):
    async def guarded(op):
        return await op

    async def instant():
        pass

    @app.actor
    async def fan(ctx):
        branches = (guarded(ctx.sleep(DAY)) for _ in range(3))
        try:
            if how == "task":
                ctx.task(next(branches)).cancel()
            elif how == "race":
                await ctx.race(instant(), *branches)
            else:
                async with ctx.timeout(0 if how == "timeout" else DAY):
                    await ctx.gather(*branches, limit=1)
        except (TimeoutError, perdure.Cancelled):
            pass
        return "fine"

    async with rig.open(app) as rt:
        ref = await rt.spawn(fan)
        if how == "cancel":
            await waiting(ref, "timer")
            await ref.cancel()
        assert await ref.result() == "fine"


@once
@pytest.mark.parametrize("handling", ["caught", "uncaught"])
async def test_an_error_while_branches_are_being_listed_is_no_forgotten_await(rig, app, handling):
    def checked(seconds):
        if seconds < 0:
            raise perdure.Fail(handling)
        return seconds

    @app.actor
    async def fan(ctx):
        with suppress(*[perdure.Fail] * (handling == "caught")):
            await ctx.gather(*(ctx.sleep(checked(seconds)) for seconds in (1, -1)))
        await ctx.sleep(0)

    async with rig.open(app) as rt:
        await together((ref := await rt.spawn(fan)).result())
        assert (await ref.info()).status == ("completed" if handling == "caught" else "failed")


@once
async def test_thousands_of_branches_that_never_block_need_no_stack(rig, app):
    @app.actor
    async def wide(ctx):
        async def instant(n):
            return n

        async def after(task):
            return await task + 1

        chain = ctx.task(instant(0))
        for _ in range(2000):
            chain = ctx.task(after(chain))
        return await chain, sum(await ctx.gather(*map(instant, range(2000)), limit=1))

    async with rig.open(app) as rt:
        assert await (await rt.spawn(wide)).result() == [2000, sum(range(2000))]


@both_backends
async def test_the_hosts_own_primitives_stall_at_once_and_name_the_remedy(rig, app):
    async def group():
        async with anyio.create_task_group():
            pass

    mistakes = {
        "asyncio.sleep": (lambda: asyncio.sleep(1), "ctx.sleep"),
        "anyio.sleep": (lambda: anyio.sleep(1), "ctx.sleep"),
        "trio.sleep": (lambda: trio.sleep(1), "ctx.sleep"),
        "asyncio.wait": (lambda: asyncio.wait([object()]), "ctx.race"),
        "anyio.create_task_group": (group, "ctx.gather"),
    }

    @app.actor
    async def stray(ctx, name: str):
        await mistakes[name][0]()

    async with rig.open(app) as rt:
        for name, (_, remedy) in mistakes.items():
            ref = await rt.spawn(stray, name)
            message = (await stalled(ref)).message
            assert remedy in message, name
            assert __file__ in message, name
            assert await recorded(ref, "started") == []


@both_backends
async def test_a_busy_actor_starves_neither_its_neighbours_nor_the_host(rig, app):
    @app.actor
    async def spinner(ctx):
        while await ctx.try_receive("stop") is None:
            ctx.checkpoint()
        return "stopped"

    @app.actor
    async def neighbour(ctx):
        await ctx.send("spinner", "stop", True)

    async with rig.open(app) as rt:
        ref = await rt.spawn(spinner, id="spinner")
        await rt.spawn(neighbour, delay=0.01)
        assert await ref.result() == "stopped"
