"""The threads of plain `def` activities serve many calls, and keep nothing between them."""

import contextvars
import threading
import weakref

import anyio
import pytest
from behaviour.harness import PATIENCE, until

import perdure
from perdure.runtime import thread_pool
from perdure.runtime.backend import Backend
from perdure.runtime.thread_pool import ThreadPool

pytestmark = pytest.mark.anyio


class Thing:
    pass


@pytest.fixture
async def pool():
    pool = ThreadPool(Backend())
    yield pool
    pool.close()


async def test_an_activity_reaches_the_loop_with_anyio_and_starts_with_no_context():
    app, left = perdure.App(), contextvars.ContextVar("left", default=None)

    async def loops_thread():
        return threading.get_ident()

    @app.activity
    def visit(n: int) -> tuple[int, int | None]:
        found = left.get()
        left.set(n)
        return anyio.from_thread.run(loops_thread), found

    async with app.open(":memory:") as rt:
        for n in range(5):
            assert await (await rt.spawn(visit, n)).result() == (threading.get_ident(), None)


async def test_an_idle_thread_serves_the_next_call_and_keeps_no_value(pool, monkeypatch):
    monkeypatch.setattr(thread_pool, "_KEPT", 3600)
    threads, values = set(), []
    for _ in range(3):
        threads.add(await pool.run(threading.get_ident))
        values.append(weakref.ref(await pool.run(Thing)))
    assert len(threads) == 1
    await until(lambda: not any(value() for value in values))


async def test_no_call_is_lost_to_a_thread_that_is_just_ending(pool, monkeypatch):
    monkeypatch.setattr(thread_pool, "_KEPT", 0)
    results = []

    async def call_often():
        for n in range(200):
            results.append(await pool.run(n.__neg__))

    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(call_often)
    assert sorted(results) == sorted([*range(0, -200, -1)] * 4)
    await until(lambda: not pool._scopes)


async def test_closing_ends_idle_threads_and_leaves_busy_ones_to_end(pool, monkeypatch):
    monkeypatch.setattr(thread_pool, "_KEPT", 3600)
    serve, release, began, ended = ThreadPool._serve, threading.Event(), [], []
    monkeypatch.setattr(ThreadPool, "_serve", lambda *args: ended.append(serve(*args)))
    async with anyio.create_task_group() as group:
        group.start_soon(pool.run, lambda: began.append(True) or release.wait())
        await until(lambda: began)
        await pool.run(int)
        pool.close()
        await until(lambda: len(ended) == 1 and not pool._scopes)
        release.set()
    await until(lambda: len(ended) == 2)
    with pytest.raises(perdure.RuntimeClosed):
        await pool.run(int)


async def test_closing_fails_a_call_whose_thread_has_yet_to_start(pool, monkeypatch):
    async def close_first(*args, **kwargs):
        pool.close()
        await run_sync(*args, **kwargs)

    run_sync = anyio.to_thread.run_sync
    monkeypatch.setattr(anyio.to_thread, "run_sync", close_first)
    with anyio.fail_after(PATIENCE), pytest.raises(perdure.RuntimeClosed):
        await pool.run(int)


async def test_a_thread_that_cannot_start_fails_only_its_call(pool, monkeypatch):
    async def refuse(*args, **kwargs):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(anyio.to_thread, "run_sync", refuse)
        with pytest.raises(RuntimeError, match="can't start new thread"):
            await pool.run(int)
    assert await pool.run(int) == 0


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trio_tells_a_thread_of_its_own_timeout_only():
    app, told, never = perdure.App(), threading.Event(), threading.Event()

    @app.activity(timeout=0.2)
    def endless() -> None:
        try:
            while not never.wait(0.005):
                anyio.from_thread.check_cancelled()
        finally:
            told.set()

    @app.activity
    def brief() -> None:
        anyio.from_thread.check_cancelled()

    async with app.open(":memory:") as rt:
        await (await rt.spawn(brief)).result()
        with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
            await (await rt.spawn(endless)).result()
        await until(told.is_set)
        await (await rt.spawn(brief)).result()
