"""Streams and steps on virtual time, and under seeded crashes."""

from collections import Counter

import pytest
from behaviour.exporter import Reader

import perdure
from perdure import current_activity, testing

app = perdure.App()
finished, repeated = set(), Counter()


def part(n: int) -> int:
    repeated.update({n} & finished)
    current_activity().emit("out", f"inside {n}")
    return n


@app.activity(retry=perdure.Retry(2, delay=60))
async def slow() -> None:
    activity = current_activity()
    for n in range(3):
        await activity.emit("out", f"before {n}")
        finished.add(await activity.step(str(n), part, n))
        await testing.sleep(3600)
        if (n, activity.attempt) == (1, 1):
            raise ConnectionError


@app.activity(retry=perdure.Retry(2, delay=60))
def plain() -> None:
    activity = current_activity()
    for n in range(3):
        activity.emit("out", f"before {n}")
        finished.add(activity.step(str(n), part, n))
        if (n, activity.attempt) == (1, 1):
            raise ConnectionError


@app.actor
async def ticker(ctx) -> None:
    for hour in range(1000):
        ctx.emit("out", hour)
        await ctx.sleep(3600)


TEXT = [f"{word} {n}" for n in range(3) for word in ("before", "inside")]


@pytest.mark.anyio
async def test_a_reader_skips_time_and_outlasts_a_restart(caplog):
    finished.clear(), repeated.clear()
    async with testing.open(app) as rt:
        ref, reader, began = await rt.spawn(slow), Reader(), rt.now()
        await rt.advance(1800)
        assert await reader.follow(ref, follow=False) == TEXT[:2]
        await rt.restart()
        assert await reader.follow(ref) == TEXT
        assert round((rt.now() - began).total_seconds() / 1800) == 11
    assert not repeated and "real time" not in caplog.text


@pytest.mark.anyio
async def test_retention_removes_the_old_items_of_a_live_actor():
    async with testing.open(app, retention=3 * 3600) as rt:
        ref, behind = await rt.spawn(ticker), Reader()
        await behind.follow(ref, 1)
        await rt.advance(9.5 * 3600)
        assert await Reader().follow(ref, follow=False) == [7, 8, 9]
        with pytest.raises(perdure.StreamPruned):
            await behind.follow(ref)


@pytest.mark.parametrize(("activity", "backend"), [(slow, "asyncio"), (plain, "trio")])
def test_every_ordering_and_crash_gives_the_same_text(activity, backend, caplog):
    async def scenario(rt):
        finished.clear(), repeated.clear()
        ref = await rt.spawn(activity)
        assert await Reader().follow(ref) == await Reader().follow(ref) == TEXT
        assert not repeated

    testing.explore(app, scenario, runs=12, backend=backend)
    assert "real time" not in caplog.text
