"""A host may cancel any of its tasks at any await, through anyio or through asyncio itself."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import anyio
import pytest
from embedding.guest import PATIENCE, Gate, app, assert_usable, collect, held, nothing_left, until

import perdure

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def in_scope(work):
    scope = anyio.CancelScope()

    async def run():
        with scope:
            await work()

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        yield scope.cancel


@asynccontextmanager
async def in_asyncio_task(work):
    task = asyncio.create_task(work())
    yield task.cancel
    with suppress(asyncio.CancelledError):
        await task


@pytest.fixture(params=["asyncio scope", "asyncio task", "trio scope"])
def style(request):
    return request.param.split()


@pytest.fixture
def anyio_backend(style):
    return style[0]


@pytest.fixture
def started(style):
    """`async with started(work) as cancel` runs the work meanwhile, and waits for its end."""
    return in_scope if style[1] == "scope" else in_asyncio_task


class PausedOpening:
    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    @perdure.hookimpl
    def perdure_open_store(self):
        self.reached.set()
        assert self.over.wait(PATIENCE)


async def test_a_send_cancelled_in_mid_commit_lands_once_and_spares_others(store, started):
    async with app.open(store) as rt:
        ref = await rt.spawn(collect)
        async with anyio.create_task_group() as neighbours:
            with closing(sqlite3.connect(store, timeout=PATIENCE)) as other_writer:
                other_writer.execute("BEGIN IMMEDIATE")
                neighbours.start_soon(ref.send, "inbox", "neighbour")
                async with started(partial(ref.send, "inbox", "cancelled", key="k")) as cancel:
                    await anyio.wait_all_tasks_blocked()
                    cancel()
        assert not await ref.send("inbox", "again", key="k")
        await ref.send("inbox", "end")
        assert sorted(await ref.result()) == ["cancelled", "neighbour"]


@pytest.mark.parametrize("method", ["send", "ask"])
async def test_a_call_cancelled_at_any_step_happens_once_or_never(store, started, method):
    kept = [f"kept {steps}" for steps in range(12)]
    async with app.open(store) as rt:
        ref = await rt.spawn(collect)
        for steps, text in enumerate(kept):
            async with (
                started(partial(ref.send, "inbox", text)),
                started(partial(getattr(ref, method), "inbox", f"cancelled {steps}")) as cancel,
            ):
                for _ in range(steps):
                    await anyio.lowlevel.checkpoint()
                cancel()
        await ref.send("inbox", "end")
        seen = await ref.result()
        assert [text for text in seen if text.startswith("kept")] == kept
        assert len(seen) == len(set(seen))
        assert not await rt.check()


async def test_a_cancelled_ask_is_still_handled_and_its_key_fetches_the_reply(store, started):
    async with perdure.connect(store) as client:
        ref = await client.spawn(collect)
        async with started(partial(ref.ask, "inbox", "first", key="k")) as cancel:
            async for info in ref.watch():
                if info.unread:
                    break
            cancel()
        async with app.open(store):
            assert await ref.ask("inbox", "second") == ["first", "second"]
            assert await ref.ask("inbox", "first", key="k") == ["first"]


async def test_a_cancelled_wait_for_a_result_spares_the_actor_and_other_waits(store, started):
    results = []

    async def wait(ref):
        results.append(await ref.result())

    async with app.open(store) as rt:
        ref = await rt.spawn(collect, send=("inbox", "hello"))
        async with started(partial(wait, ref)):
            async with started(partial(wait, ref)) as cancel:
                await anyio.wait_all_tasks_blocked()
                cancel()
            await ref.send("inbox", "end")
    assert results == [["hello"]]


async def serve(store, **options):
    async with app.open(store, **options) as rt:
        await rt.serve()


async def test_cancelled_while_the_store_opens(store, started):
    pause = PausedOpening()
    async with nothing_left(), started(partial(serve, store, plugins=[pause])) as cancel:
        await until(pause.reached.is_set)
        cancel()
        await anyio.wait_all_tasks_blocked()
        pause.over.set()
    await assert_usable(store)


async def test_cancelled_again_and_again_from_any_step_of_opening(store, started):
    for steps in range(8):
        async with nothing_left(), started(partial(serve, store)) as cancel:
            await anyio.sleep(steps / 1000)
            for _ in range(steps + 1):
                cancel()
                await anyio.lowlevel.cancel_shielded_checkpoint()
    await assert_usable(store)


async def test_cancelled_while_closing_it_still_records_and_lets_go(store, started):
    gate, runtimes = Gate(), []

    async def host():
        async with app.open(store, deps=gate, grace=PATIENCE) as rt:
            runtimes.append(rt)
            await rt.spawn(held, id="job")
            await gate.reached.wait()

    async with nothing_left(), started(host) as cancel:
        await until(lambda: runtimes and not runtimes[0].healthy)
        cancel()
        await anyio.wait_all_tasks_blocked()
        gate.opened.set()
    async with app.open(store, deps=None) as rt:  # Without a gate, a second attempt would fail.
        assert await rt.ref("job").result() == "let through"
    await assert_usable(store)
