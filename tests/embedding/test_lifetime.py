"""Opening, closing and crashing inside someone else's program."""

import gc
import logging
import sqlite3
import threading
import weakref
from contextlib import closing
from functools import partial

import anyio
import pytest
from embedding.guest import (
    PATIENCE,
    Gate,
    app,
    assert_usable,
    collect,
    held,
    nothing_left,
    tenant,
    tenants,
)

import perdure

pytestmark = pytest.mark.anyio


class Quit(BaseException):
    pass


def break_store(rt):
    """Not a `StoreError`, which a runtime outlasts, but a bug that nothing expects."""
    bug = ZeroDivisionError("a bug in the store")

    def commit(*_):
        raise bug

    rt._host.store.commit = rt._host.store.commit_now = commit
    return bug


async def expect_closed(call, match="closed"):
    with anyio.fail_after(PATIENCE), pytest.raises(perdure.RuntimeClosed, match=match):
        await call()


async def watch_to_the_end(ref):
    return [info async for info in ref.watch()]


def long_waits(ref):
    ask, key = partial(ref.ask, "unread", 1), partial(ref.wait_for_kv, "unset")
    return ref.result, ask, key, partial(watch_to_the_end, ref)


@pytest.mark.parametrize("kind", [ValueError, SystemExit, Quit])
@pytest.mark.parametrize("opener", [app.open, perdure.connect], ids=["open", "connect"])
async def test_the_hosts_exception_leaves_unwrapped(store, opener, kind):
    mine = kind("mine")
    async with nothing_left():
        with pytest.raises(kind) as raised:
            async with opener(store) as client:
                await client.spawn(collect)
                raise mine
    assert raised.value is mine
    assert mine.__context__ is None


async def test_a_crash_is_logged_and_raised_by_every_call_and_by_closing(store, caplog):
    async def crash():
        async with app.open(store) as rt, anyio.create_task_group() as group:
            ref = await rt.spawn(collect)
            for wait in (*long_waits(ref), rt.serve):
                group.start_soon(expect_closed, wait, "a bug in the store")
            await anyio.wait_all_tasks_blocked()
            assert rt.healthy
            break_store(rt)
            send = partial(ref.send, "inbox", "lost")
            for call in (send, send, ref.info, ref.result, rt.stats, partial(rt.spawn, collect)):
                await expect_closed(call, "a bug in the store")
            assert not rt.healthy

    with pytest.raises(perdure.RuntimeClosed, match="crashed") as raised:
        await crash()
    [record] = [record for record in caplog.records if record.levelno == logging.CRITICAL]
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert record.exc_info[1] is raised.value.__cause__


async def test_a_crash_stops_activities_frees_the_store_and_hides_no_exception(store):
    gate = Gate()
    async with nothing_left():
        with pytest.raises(KeyError, match="mine"):
            async with app.open(store, deps=gate) as rt:
                job = await rt.spawn(held)
                await gate.reached.wait()
                break_store(rt)
                await expect_closed(partial(rt.spawn, collect), "crashed")
                raise KeyError("mine")
    assert gate.cleaned_up
    gate.opened.set()
    async with app.open(store, deps=gate) as rt:
        assert await rt.ref(job.id).result() == "let through"


async def test_a_read_that_closing_overtakes_raises_runtime_closed(store):
    closed = threading.Event()
    async with anyio.create_task_group() as group:
        async with app.open(store) as rt:
            stats = rt._host.store.stats
            rt._host.store.stats = lambda: closed.wait(PATIENCE) and stats()
            group.start_soon(expect_closed, rt.stats)
            await anyio.wait_all_tasks_blocked()
        closed.set()


async def test_a_copy_to_a_closed_client_raises_runtime_closed(store, tmp_path):
    async with perdure.connect(tmp_path / "target.db") as target:
        pass
    async with perdure.connect(store) as source:
        await expect_closed(partial(source.copy_to, target))


async def test_closing_fails_those_who_wait_and_those_who_come_later(store):
    async with anyio.create_task_group() as group:
        async with app.open(store) as rt:
            ref = await rt.spawn(collect)
            for wait in long_waits(ref):
                group.start_soon(expect_closed, wait)
            group.start_soon(rt.serve)
            await anyio.wait_all_tasks_blocked()
        for call in (*long_waits(ref), partial(ref.send, "inbox", "late"), rt.stats):
            await expect_closed(call)
    assert not rt.healthy


async def test_a_store_that_cannot_open_raises_and_leaves_nothing(store):
    store.write_text("This is not a database. " * 100)
    async with nothing_left():
        with pytest.raises(perdure.StoreError, match=store.name):
            async with app.open(store):
                pass


async def test_closing_leaves_no_thread_task_or_file(store_url):
    async with perdure.connect(store_url):
        pass  # The driver's first use may open files for good.
    gate = Gate()
    async with nothing_left(), app.open(store_url, deps=gate, grace=0.05) as rt:
        await (await rt.spawn(tenants)).result()
        await (await rt.spawn(collect)).info()
        await rt.spawn(held)
        await gate.reached.wait()
    assert gate.cleaned_up
    await assert_usable(store_url)


async def test_a_closed_runtime_is_garbage(store):
    async def use():
        gate = Gate()
        async with app.open(store, deps=gate) as rt:
            await (await rt.spawn(collect)).ask("inbox", "hello")
        return weakref.ref(gate)

    async with nothing_left():
        deps = await use()
    gc.collect()
    assert deps() is None


async def test_an_activity_that_ends_within_grace_is_recorded(store):
    gate = Gate()

    async def open_the_gate_at_closing(rt):
        await rt.serve()
        await anyio.wait_all_tasks_blocked()
        gate.opened.set()

    async with anyio.create_task_group() as group, app.open(store, deps=gate, grace=PATIENCE) as rt:
        job = await rt.spawn(held)
        await gate.reached.wait()
        group.start_soon(open_the_gate_at_closing, rt)
    async with app.open(store, deps=None) as rt:  # Without a gate, a second attempt would fail.
        assert await rt.ref(job.id).result() == "let through"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_closing_does_not_wait_for_a_store_that_does_not_answer(store):
    async with nothing_left(), anyio.create_task_group() as group:
        with closing(sqlite3.connect(store, timeout=PATIENCE)) as other_writer:
            async with app.open(store, grace=0) as rt:
                other_writer.execute("BEGIN IMMEDIATE")
                group.start_soon(expect_closed, partial(rt.spawn, collect))
                await anyio.wait_all_tasks_blocked()


async def test_a_hook_that_may_block_is_kept_off_the_loop(store):
    threads = set()

    class Quota:
        @perdure.hookimpl
        def perdure_admit(self):
            threads.add(threading.current_thread().name)

    async with app.open(store, plugins=[Quota()]) as rt:
        ref = await rt.spawn(collect)
        for _ in range(5):
            await ref.send("inbox", "hello")
    assert threads == {"perdure-store"}


async def test_context_variables_cross_in_neither_direction(store):
    tenant.set("the opener")
    async with app.open(store) as rt:
        tenant.set("the caller")
        for _ in range(2):
            assert await (await rt.spawn(tenants)).result() == ["nobody"] * 4
        assert tenant.get() == "the caller"


async def test_one_task_opens_and_another_closes(store):
    opening, opened = app.open(store), []

    async def enter():
        opened.append(await opening.__aenter__())

    async with nothing_left():
        async with anyio.create_task_group() as group:
            group.start_soon(enter)
        assert await (await opened[0].spawn(tenants)).result() == ["nobody"] * 4
        await opening.__aexit__(None, None, None)


async def test_two_runtimes_on_one_loop_keep_their_stores_apart(store):
    async with app.open(store) as first:
        ours = await first.spawn(collect, id="same")
        async with app.open(store.with_name("other.db")) as second:
            theirs = await second.spawn(collect, id="same")
            assert await ours.ask("inbox", "ours") == ["ours"]
            assert await theirs.ask("inbox", "theirs") == ["theirs"]
        assert await ours.ask("inbox", "still") == ["ours", "still"]


async def test_two_runtimes_on_one_loop_share_a_store(store):
    async with app.open(store, lease=3600) as lasting:
        async with app.open(store, lease=3600) as passing:
            ref = await passing.spawn(collect)
            await ref.send("inbox", "one")
            assert await lasting.ref(ref.id).ask("inbox", "two") == ["one", "two"]
        with anyio.fail_after(PATIENCE):  # It is handed over, and does not wait out the lease.
            assert await lasting.ref(ref.id).ask("inbox", "three") == ["one", "two", "three"]
