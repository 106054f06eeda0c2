"""G9: a claim covers its own work and nothing else, and ends with the lease."""

import sqlite3
import threading
from contextlib import closing

import anyio
import pytest
from behaviour.harness import DAY, HOUR, both_backends, once, recorded, together, undisturbed, until

import perdure
from perdure import current_activity

pytestmark = pytest.mark.anyio


@undisturbed
@pytest.mark.parametrize("late", ["result", "failure"])
async def test_g9_a_worker_that_lost_its_lease_commits_nothing(rig, app, late, caplog):
    connected, releases, started = threading.Event(), {}, []

    def partition(store, worker, writes):
        connected.wait(30)
        return store.commit(worker, writes)

    @app.activity(retry=perdure.Retry(2, delay=DAY))
    async def work():
        context = current_activity()
        started.append((context.deps, context.attempt))
        await releases.setdefault(context.deps, anyio.Event()).wait()
        started.append("returned")
        assert (context.deps, late) != ("old", "failure")
        return context.deps

    @app.actor
    async def caller(ctx):
        ctx.kv["by"] = await ctx.run(work)

    rig.intercept = partition
    connected.set()
    async with rig.open(app, deps="old", lease=0.1) as old:
        await old.spawn(caller, id="a")
        await until(lambda: started)
        connected.clear()
        rig.intercept = None
        async with rig.open(app, deps="new", lease=1) as new:
            await until(lambda: "new" in releases)
            before = await (ref := new.ref("a")).history()
            releases["old"].set()
            await until(lambda: "returned" in started)
            connected.set()
            await until(lambda: "lease ran out" in caplog.text)
            await old.spawn("absent")  # Whatever it had waiting has now been offered.
            assert await ref.history() == before
            assert [(each.attempt, each.running) for each in await ref.activities()] == [(1, True)]
            releases["new"].set()
            await ref.result()
            assert await ref.kv() == {"by": "new"}
    assert started[:2] == [("old", 1), ("new", 1)]


@once
async def test_g9_a_claim_that_was_blocked_for_an_hour_comes_back_with_a_full_lease(rig, app):
    blocked, alive = threading.Event(), []

    def watch(store, worker, writes):
        blocked.set()
        receipt = store.commit(worker, writes)
        alive.append(len(store.workers()))
        return receipt

    async def work():
        async with rig.open(app, lease=60):
            pass

    async def unblock(holder):
        await until(blocked.is_set)
        rig.skip(HOUR)
        holder.rollback()

    rig.skip(1)
    async with rig.connect():
        rig.intercept = watch
    with closing(sqlite3.connect(rig.url)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert await together(work(), unblock(holder)) == [None, None]
    assert alive[0] == 1


@both_backends
async def test_g9_a_write_lock_held_for_longer_than_the_lease_only_delays(rig, app):
    release, runs = anyio.Event(), []

    @app.activity
    async def work():
        runs.append(None)
        await release.wait()

    async with rig.open(app, lease=0.05) as rt:
        ref = await rt.spawn(work)
        await until(lambda: runs)
        with closing(sqlite3.connect(rig.url, timeout=30)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            release.set()
            with anyio.move_on_after(0.15) as delayed:
                await ref.result()
        assert delayed.cancelled_caught
        await ref.result()
        assert len(runs) == len(await recorded(ref, "result")) == 1
