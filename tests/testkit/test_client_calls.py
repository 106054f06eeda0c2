"""Edges of the client's calls and of retention, on virtual time."""

import anyio
import pytest

import perdure
from perdure import Context, testing

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.actor(version=3)
async def idler(ctx: Context) -> None:
    await ctx.receive("stop")


@app.actor
async def roller(ctx: Context, more: int) -> None:
    if more:
        ctx.continue_as_new(more - 1)


@pytest.mark.parametrize("name", ["", "a\0b", "x" * 513], ids=["empty", "nul", "long"])
async def test_a_bad_name_is_refused_and_nothing_is_stored(name):
    async with testing.open(app) as rt:
        ref = await rt.spawn(idler)
        for call in (ref.send, ref.signal, ref.ask, ref.send_many):
            with pytest.raises(perdure.LimitError, match="name"):
                await call(name, [1])
        with pytest.raises(perdure.LimitError, match="an id"):
            await ref.redrive(name)
        assert await ref.peek() == []


@pytest.mark.parametrize("values", ["text", b"bytes", {"a": 1}, 5])
async def test_send_many_refuses_a_single_value(values):
    async with testing.open(app) as rt:
        ref = await rt.spawn(idler)
        with pytest.raises(perdure.UsageError, match="a list of messages"):
            await ref.send_many("in", values)
        assert await ref.peek() == []


async def test_a_call_from_another_event_loop_is_refused():
    async with testing.open(app) as rt:
        ref = await rt.spawn(idler)
        with pytest.raises(perdure.UsageError, match="connect_sync"):
            await anyio.to_thread.run_sync(anyio.run, ref.info)


async def test_an_actor_has_a_version_once_it_has_started():
    async with testing.open(app) as rt:
        ref = await rt.spawn(idler, delay=10)
        assert (await ref.info()).version is None
        await rt.advance(10)
        assert (await ref.info()).version == 3


async def test_a_long_history_is_counted_and_pruned_in_full():
    async with testing.open(app) as rt:
        ref = await rt.spawn(roller, 520)
        await ref.result()
        assert await rt.prune(dry_run=True) == 1040
        assert await rt.prune() == 1040
        assert await ref.history(520) == []


async def test_retention_counts_from_an_actors_end_and_not_from_its_start():
    async with testing.open(app, retention=100) as rt:
        ref = await rt.spawn(idler, id="slow")
        await rt.advance(500)
        await ref.send("stop", None)
        for seconds, kept in [(60, ["slow"]), (60, [])]:
            await rt.advance(seconds)
            assert [info.id async for info in rt.list()] == kept
