"""`receive_many(within=)`, `ctx.cancel`, `ctx.result_of` and a spawn's key, through replays."""

from contextlib import asynccontextmanager

import pytest
from behaviour.harness import HOUR, once

import perdure
from perdure import testing

pytestmark = [pytest.mark.anyio, once]


@pytest.fixture(params=["resident", "evicted", "restarted"])
def world(request, app):
    """Opens a runtime whose `elapse` lets time pass, and may then lose the actors from memory."""

    @app.actor
    async def intruder(ctx): ...

    @asynccontextmanager
    async def world():
        room = 1 if request.param == "evicted" else 100
        async with testing.open(app, max_resident=room) as rt:

            async def elapse(seconds=0):
                await rt.advance(seconds)
                if request.param == "restarted":
                    await rt.restart()
                await rt.spawn(intruder)
                await rt.advance(0)

            yield rt, elapse
            assert await rt.check() == []
            async for info in rt.list():
                testing.replay(app, await rt.ref(info.id).history())

    return world


@pytest.fixture
def batcher(app):
    @app.actor
    async def batcher(ctx, limit: int, count: int) -> list:
        start, batches = ctx.now(), []
        for _ in range(count):
            batch = await ctx.receive_many("in", limit=limit, within=10)
            batches.append([(ctx.now() - start).total_seconds(), batch])
        return batches

    return batcher


async def test_a_batch_goes_when_full_or_when_its_first_message_has_waited(world, batcher):
    async with world() as (rt, elapse):
        ref = await rt.spawn(batcher, 3, 3)
        for pause, values in [(100, [1]), (4, [2]), (20, [3]), (1, [4, 5, 6]), (3, [7])]:
            await elapse(pause)
            await ref.send_many("in", values)
        assert await ref.result() == [[110, [1, 2]], [125, [3, 4, 5]], [135, [6, 7]]]


@pytest.mark.parametrize(("size", "count"), [(1, 2500), (100_000, 30)])
async def test_a_batch_fills_beyond_what_is_read_ahead(world, batcher, size, count):
    async with world() as (rt, elapse):
        ref = await rt.spawn(batcher, count, 1)
        for part in (count // 2, count // 2 - 1, 1):
            await elapse(1)
            await ref.send_many("in", ["x" * size] * part)
        assert await ref.result() == [[3, ["x" * size] * count]]


async def test_a_batch_of_many_bytes_does_not_wait(world, app):
    @app.actor
    async def counter(ctx):
        start = ctx.now()
        return len(await ctx.receive_many("in", limit=100, within=10)), ctx.now() == start

    async with world() as (rt, _):
        ref = await rt.spawn(counter)
        await ref.send_many("in", ["x" * 2**20] * 10)
        assert await ref.result() == [8, True]


async def test_a_filling_batch_holds_up_nothing_and_loses_nothing(world, app):
    @app.actor
    async def racer(ctx):
        def batch():
            return ctx.receive_many("in", int, limit=9, within=10)

        return [
            await ctx.race(batch(), ctx.receive("other")),
            await ctx.race(batch(), ctx.sleep(2)),
            await batch(),
        ]

    async with world() as (rt, elapse):
        ref = await rt.spawn(racer)
        await ref.send_many("in", ["misfit", 1])
        await elapse(1)
        await ref.send("other", "first")
        await elapse(5)
        await ref.send("in", 2)
        assert await ref.result() == [[1, "first"], [1, None], [1, 2]]
        assert [letter.value for letter in await ref.dead_letters()] == ["misfit"]


async def test_a_later_read_leaves_a_filling_batch_its_messages(world, app):
    @app.actor
    async def reader(ctx):
        async def fill():
            return await ctx.receive_many("in", int, limit=9, within=10)

        batch = ctx.task(fill())
        await ctx.sleep(1)
        return [await ctx.try_receive("in", int), await batch]

    async with world() as (rt, elapse):
        ref = await rt.spawn(reader, send=("in", 1))
        await elapse(2)
        assert await ref.result() == [None, [1]]


@pytest.fixture
def target(app):
    @app.actor
    async def target(ctx) -> tuple[int, int]:
        if (value := await ctx.receive("go", int)) < 0:
            raise perdure.Fail("negative")
        return value, value

    return target


@pytest.mark.parametrize("early", [False, True])
async def test_result_of_gives_each_kind_of_ending(world, app, target, early):
    @app.actor
    async def watcher(ctx, ids: list[str]):
        await ctx.sleep(5)
        waits = (ctx.result_of(id, tuple[int, int]) for id in ids)
        return [repr(each) for each in await ctx.gather(*waits, return_exceptions=True)]

    async with world() as (rt, elapse):
        good, bad, cancelled, ended = refs = [await rt.spawn(target) for _ in range(4)]
        ref = await rt.spawn(watcher, [good.id, *(each.id for each in refs), "nobody"])
        await elapse(0 if early else 10)
        await good.send("go", 1), await bad.send("go", -1)
        await cancelled.cancel("why"), await ended.terminate("because")
        results = await ref.result()
    assert results[:2] == ["(1, 1)"] * 2
    errors = ["ActorFailed", "ActorCancelled", "ActorCancelled", "ActorNotFound"]
    assert [each.partition("(")[0] for each in results[2:]] == errors
    assert all(
        word in each
        for word, each in zip(["negative", "why", "because"], results[2:], strict=False)
    )


async def test_giving_up_on_a_result_leaves_the_actor_running(world, app, target):
    @app.actor
    async def impatient(ctx):
        tries = 1
        while (await ctx.race(ctx.result_of("target"), ctx.sleep(10)))[0]:
            tries += 1
        return tries

    async with world() as (rt, elapse):
        ref = await rt.spawn(target, id="target")
        first, second = await rt.spawn(impatient), await rt.spawn(impatient)
        await elapse(25)
        assert ("result", "target") in [(w.kind, w.name) for w in (await first.info()).waiting_for]
        await second.cancel()
        await elapse()
        await ref.send("go", 1)
        assert [await first.result(), await ref.result()] == [3, (1, 1)]


async def test_actors_that_await_each_others_results_are_told(world, app):
    @app.actor
    async def mutual(ctx, other: str):
        await ctx.sleep(1)
        await ctx.result_of(other)

    async with world() as (rt, elapse):
        refs = await rt.spawn(mutual, "b", id="a"), await rt.spawn(mutual, "a", id="b")
        await elapse(HOUR)
        for ref in refs:
            with pytest.raises(perdure.ActorFailed, match="circle"):
                await ref.result()


async def test_an_actor_cancels_another_once(world, app, target):
    @app.actor
    async def canceller(ctx):
        outcomes = [await ctx.cancel("target", "enough")]
        await ctx.sleep(10)
        outcomes.append(await ctx.cancel("target"))
        with pytest.raises(perdure.ActorNotFound):
            await ctx.cancel("nobody")
        return outcomes

    async with world() as (rt, elapse):
        victim, ref = await rt.spawn(target, id="target"), await rt.spawn(canceller)
        await elapse(1)
        assert await ref.result() == [True, False]
        with pytest.raises(perdure.ActorCancelled, match="enough"):
            await victim.result()


@pytest.mark.parametrize("depth", [0, 2])
async def test_an_actor_may_cancel_itself_or_its_caller(world, app, depth):
    @app.actor
    async def nested(ctx, depth: int):
        await (ctx.call(nested, depth - 1) if depth else ctx.cancel("root"))
        await ctx.sleep(HOUR)

    async with world() as (rt, elapse):
        await rt.spawn(nested, depth, id="root")
        await elapse()
        assert (await rt.stats()).actors["cancelled"] == depth + 1


async def test_a_spawns_key_is_that_of_its_message(world, app, batcher):
    options = {"id": "batcher", "exist_ok": True}

    @app.actor
    async def producer(ctx):
        for key in "abc":
            await ctx.spawn(batcher, 9, 1, send=("in", key), key=key, **options)
            await ctx.sleep(1)

    async with world() as (rt, elapse):
        await rt.spawn(producer)
        await elapse(0.5)
        for key in "abb":
            ref = await rt.spawn(batcher, 9, 1, send=("in", key), key=key, **options)
        await elapse(5)
        assert not await ref.send("in", "c", key="c")
        assert await ref.result() == [[10, ["a", "b", "c"]]]


async def test_retries_may_go_on_for_ever(world, app):
    @app.activity(retry=perdure.Retry(attempts=None, factor=1e6, max_delay=1))
    async def flaky() -> int:
        if (attempt := perdure.current_activity().attempt) < 70:
            raise OSError
        return attempt

    async with world() as (rt, elapse):
        ref = await rt.spawn(flaky)
        await elapse(10)
        assert await ref.result() == 70
