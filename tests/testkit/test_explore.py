import random
import subprocess
import sys
import time
import uuid
from collections import Counter
from datetime import timedelta

import anyio
import pytest

import perdure
from perdure import Context, testing
from perdure.testing import ScenarioFailed, explore

app = perdure.App()


@app.activity
async def read_stock(shelf: int) -> int:
    return shelf * 10


@app.activity
def label(text: str) -> str:
    return text


@app.actor
async def stocktake(ctx: Context, careful: bool) -> list[int]:
    """The planted bug: counts are listed as they finish, and not by shelf."""
    counts = []

    async def count(shelf):
        counts.append(await ctx.run(read_stock, shelf))
        return shelf * 10

    in_order = await ctx.gather(count(1), count(2))
    await ctx.run(label, "done")
    return in_order if careful else counts


def stocktaking(careful, histories):
    async def scenario(rt):
        ref = await rt.spawn(stocktake, careful)
        counts = await ref.result()
        histories.append(await ref.history())
        assert counts == [10, 20]

    return scenario


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # Trio shuffles its tasks by itself.
async def test_the_planted_bug_hides_from_an_ordinary_run(anyio_backend):
    async with app.open(":memory:") as rt:
        await stocktaking(False, [])(rt)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_ordering_bug_is_found_and_its_seed_repeats_it_exactly(backend):
    found, repeated = [], []
    with pytest.raises(ScenarioFailed) as first:
        explore(app, stocktaking(False, found), backend=backend)
    seed = first.value.seed
    assert f"seed={seed}" in str(first.value)
    assert "[20, 10]" in str(first.value.__cause__)
    with pytest.raises(ScenarioFailed) as again:
        explore(app, stocktaking(False, repeated), seed=seed, backend=backend)
    assert repeated == found[-1:]
    assert str(again.value) == str(first.value)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_right_code_passes_and_runs_differ_but_each_is_repeatable(backend):
    once, twice = [], []
    explore(app, stocktaking(True, once), runs=12, backend=backend)
    explore(app, stocktaking(True, twice), runs=12, backend=backend)
    assert once == twice
    assert len({tuple((e.kind, e.op, e.at) for e in history) for history in once}) > 4


def test_an_activity_that_is_not_idempotent_is_found_by_a_crash():
    charges = []

    async def scenario(rt):
        charges.clear()
        await (await rt.spawn(read_stock, 1)).result()
        assert len(charges) == 1

    mocks = {read_stock: lambda shelf: charges.append(shelf) or 0}
    explore(app, scenario, mocks=mocks, faults=0, runs=10)
    with pytest.raises(ScenarioFailed, match=r"Faults: .*(crash|restart) (before|after) commit"):
        explore(app, scenario, mocks=mocks)


@app.actor
async def impatient(ctx: Context) -> int:
    index, _ = await ctx.race(ctx.run(read_stock, 1), ctx.sleep(1), ctx.receive("stop"))
    return index


def winners(sends, **options):
    found = Counter()

    async def scenario(rt):
        ref = await rt.spawn(impatient)
        if sends:
            with pytest.raises(perdure.ActorEnded):
                while True:
                    await ref.send("stop", None)
        found[await ref.result()] += 1

    explore(app, scenario, runs=20, **options)
    return set(found)


def test_latency_decides_whether_an_activity_can_lose_to_a_timer():
    assert winners(sends=False) == {0}
    assert winners(sends=False, latency=timedelta(seconds=5)) == {0, 1}


def test_a_send_may_come_before_or_after_an_activity_ends():
    assert winners(sends=True) == {0, 2}


def test_advance_settles_without_overshooting_and_polling_starves_nobody():
    async def scenario(rt):
        began, ref = rt.now(), await rt.spawn(stocktake, True)
        await rt.advance(0)
        assert (await ref.info()).status == "completed"
        assert rt.now() - began < timedelta(minutes=2)
        settled = rt.now()
        await rt.advance(1)
        assert rt.now() - settled == timedelta(seconds=1)
        ref = await rt.spawn(stocktake, True)
        while (await ref.info()).status == "running":
            await ref.kv()

    explore(app, scenario, runs=8, latency=60)


def clock_as_argument():
    return str(int(time.time()) // 3600)


def stopwatch():
    began = time.monotonic()
    return str(time.monotonic() - began > 60)


def rare_coin():
    return str(random.random() < 0.2)


@pytest.mark.parametrize("impure", [clock_as_argument, stopwatch, rare_coin, uuid.uuid4])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_clock_and_chance_are_caught_when_they_change_what_an_actor_does(impure, checkpoints):
    app = perdure.App()

    @app.actor
    async def careless(ctx: Context, again: bool) -> None:
        if again == checkpoints:
            ctx.kv["value"] = str(impure())
        if again:
            ctx.checkpoint(False)

    async def scenario(rt):
        await (await rt.spawn(careless, checkpoints)).result()

    with pytest.raises(ScenarioFailed, match=r"(?s)JournalMismatch.*str\(impure\(\)\).*ctx\.now"):
        explore(app, scenario, runs=1, faults=0)


def test_the_clock_and_chance_are_harmless_when_they_change_nothing():
    app = perdure.App()

    @app.actor
    async def chatty(ctx: Context) -> None:
        ctx.log.info("%s %s %s", time.time(), random.random(), uuid.uuid4())
        ctx.kv["value"] = [ctx.random.random(), str(ctx.uuid()), ctx.now().isoformat()]

    state, clock = random.getstate(), time.time
    explore(app, lambda rt: rt.spawn(chatty), runs=2)
    assert (random.getstate(), time.time) == (state, clock)


def test_a_stall_fails_the_run_even_if_the_scenario_never_looks():
    async def buggy(ctx, careful):
        return [][0]

    with pytest.raises(ScenarioFailed, match="is stalled: IndexError"):
        explore(app, lambda rt: rt.spawn(stocktake, True), mocks={stocktake: buggy})


def test_a_failure_of_pytests_own_keeps_its_class_and_gains_the_seed():
    async def scenario(rt):
        pytest.fail("no")

    with pytest.raises(pytest.fail.Exception) as caught:
        explore(app, scenario, seed=7)
    assert "seed=7" in caught.value.__notes__[0]


def test_misuse_is_named():
    async def from_a_loop():
        explore(app, stocktaking(True, []))

    with pytest.raises(perdure.UsageError, match="plain `def` test"):
        anyio.run(from_a_loop)
    with pytest.raises(perdure.UsageError, match="uncalled"):
        explore(app, from_a_loop())
    for bad in ({"runs": 0}, {"faults": True}, {"backend": "curio"}):
        with pytest.raises(perdure.UsageError, match=next(iter(bad))):
            explore(app, stocktaking(True, []), **bad)


def test_the_kit_needs_neither_pytest_nor_trio(tmp_path):
    code = "import sys, perdure; perdure.testing.explore; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert testing.__name__ in output.split()
    assert not {"pytest", "trio", "perdure.testing.conformance"} & set(output.split())
