"""An actor that starts a great deal at once does so over several turns."""

import time

import pytest
from behaviour.harness import both_stores, once, recorded, until

import perdure
from perdure import testing
from perdure.engine import activation, incarnation, op
from perdure.journal import writes as w

pytestmark = pytest.mark.anyio

COUNT, MOST = 100, 20
SHAPES = ["operations", "coroutines", "nested", "tasks", "woken"]


@pytest.fixture
def small_turns(monkeypatch):
    monkeypatch.setattr(incarnation, "_MOST_ISSUED", 64_000)
    monkeypatch.setattr(activation, "_TURN_BYTES", 64_000)


@pytest.fixture
def ran(app):
    ran = []

    @app.activity
    async def echo(number: int, padding: str = "") -> int:
        ran.append(number)
        return number

    @app.actor
    async def wide(ctx, shape: str, count: int, padding: int = 0) -> list[int]:
        async def one(number, gate=None):
            if gate is not None:
                await gate
            ctx.kv["latest"] = number
            return await ctx.run(echo, number, "x" * padding)

        numbers = range(count)
        if shape == "operations":
            return await ctx.gather(*(ctx.run(echo, n, "x" * padding) for n in numbers))
        if shape == "nested":
            parts = [ctx.gather(*map(one, numbers[n : n + 25])) for n in numbers[::25]]
            return [number for part in await ctx.gather(*parts) for number in part]
        if shape == "tasks":
            return [await task for task in [ctx.task(one(n)) for n in numbers]]
        gate = ctx.task(ctx.sleep(0)) if shape == "woken" else None
        return await ctx.gather(*(one(n, gate) for n in numbers))

    return ran


def widths(writes):
    """How many activities each turn schedules."""
    turns = [write for write in writes if isinstance(write, w.Turn)]
    counts = [sum(isinstance(effect, w.Schedule) for effect in turn.effects) for turn in turns]
    return [count for count in counts if count]


async def run_wide(rig, app, *args):
    written = []

    def intercept(store, worker, writes):
        written.extend(writes)
        return store.commit(worker, writes)

    rig.intercept = intercept
    async with rig.open(app) as rt:
        ref = await rt.spawn("wide", *args)
        assert await ref.result() == [*range(args[1])]
        assert len(await recorded(ref, "paused")) == len(await recorded(ref, "resumed")) > 0
        return widths(written), await ref.history()


@once
@pytest.mark.parametrize(("count", "padding", "most"), [(2100, 0, 1100), (12, 2**20, 5)])
async def test_a_turn_is_bounded_in_operations_and_bytes(rig, app, ran, count, padding, most):
    counts, _ = await run_wide(rig, app, "operations", count, padding)
    assert max(counts) <= most
    assert sum(counts) == len(ran) == count


@once
@pytest.mark.parametrize("shape", SHAPES)
async def test_each_shape_is_split_and_replays_under_another_bound(
    rig, app, ran, shape, small_turns, monkeypatch
):
    counts, history = await run_wide(rig, app, shape, COUNT)
    assert max(counts) <= MOST
    assert sorted(ran) == [*range(COUNT)]
    for bound in (1, 2**40):
        monkeypatch.setattr(incarnation, "_MOST_ISSUED", bound)
        testing.replay(app, history)


@once
@pytest.mark.parametrize("shape", SHAPES)
def test_crashes_between_the_turns_change_nothing(setting, app, ran, shape, small_turns):
    async def scenario(rt):
        ref = await rt.spawn("wide", shape, 50)
        assert await ref.result() == [*range(50)]
        assert len(await recorded(ref, "activity")) == 50

    testing.explore(app, scenario, runs=4, latency=0)


@both_stores
@pytest.mark.parametrize("shape", SHAPES)
async def test_a_cancel_between_the_turns_starts_nothing_more(rig, app, ran, shape, small_turns):
    before = []

    def intercept(store, worker, writes):
        if not before and widths(writes):
            before.extend(widths(writes))
            receipt = store.commit(worker, [*writes, w.Cancel("wide", b"")])
            del receipt.outcomes[-1]
            return receipt
        return store.commit(worker, writes)

    rig.intercept = intercept
    async with rig.open(app) as rt:
        ref = await rt.spawn("wide", shape, COUNT, id="wide")
        with pytest.raises(perdure.ActorCancelled):
            await ref.result()
        assert len(ran) <= sum(before) == len(await recorded(ref, "activity")) <= MOST
        testing.replay(app, await ref.history())


@once
async def test_a_worker_that_stops_between_the_turns_is_replaced(rig, app, ran, small_turns):
    stored = []

    def intercept(store, worker, writes):
        if stored and widths(writes):
            stored.append("refused")
            raise perdure.StoreError("the disk is gone")
        stored.extend(widths(writes))
        return store.commit(worker, writes)

    rig.intercept = intercept
    async with rig.open(app, grace=0) as rt:
        ref = await rt.spawn("wide", "operations", COUNT, id="wide")
        await until(lambda: "refused" in stored)
        assert [len(await recorded(ref, kind)) for kind in ("paused", "resumed")] == [1, 0]
    rig.intercept = None
    async with rig.open(app) as rt:
        assert await rt.ref("wide").result() == [*range(COUNT)]
        assert len(await recorded(rt.ref("wide"), "activity")) == COUNT


@once
async def test_to_make_operations_may_take_longer_than_the_lease(rig, app, monkeypatch, caplog):
    monkeypatch.setattr(op, "_MANY", 2)

    def slowly(ctx):
        time.sleep(0.02)
        return ctx.sleep(0)

    @app.actor
    async def wide(ctx):
        return len(await ctx.gather(*(slowly(ctx) for _ in range(75))))

    async with rig.open(app, lease=0.75) as rt:
        assert await (await rt.spawn(wide)).result() == 75
    assert "longer than the lease" not in caplog.text


@once
async def test_a_step_that_makes_operations_for_ever_is_interrupted(rig, app, monkeypatch, caplog):
    monkeypatch.setattr(op, "_MANY", 2)
    attempts = []

    @app.actor
    async def endless(ctx):
        attempts.append(made := [])
        while len(attempts) == 1:
            time.sleep(0.002)
            made.append(ctx.sleep(0))
        return "second attempt"

    async with rig.open(app, lease=0.1) as rt:
        assert await (await rt.spawn(endless)).result() == "second attempt"
    assert "longer than the lease" in caplog.text
