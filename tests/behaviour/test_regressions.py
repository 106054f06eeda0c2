"""Nine bugs that systems of this kind have shipped."""

import threading

import anyio
import pytest
from behaviour.harness import (
    DAY,
    dead_values,
    endings,
    info_when,
    once,
    recorded,
    together,
    undisturbed,
    until,
    waiting,
)

import perdure

pytestmark = pytest.mark.anyio


async def test_a_dropped_read_does_not_change_the_winner_on_replay(rig, app):
    runs = []

    @app.actor
    async def racer(ctx):
        runs.append(won := [])
        for timer in (0, DAY, 0):
            won.append(await ctx.race(ctx.receive("q"), ctx.sleep(timer)))
        await ctx.wait_signal("end")
        return await ctx.receive("q")

    async with rig.open(app) as rt:
        ref = await rt.spawn(racer, id="a")
        await until(lambda: recorded(ref, "fired"))
        await ref.send("q", "second race")
        await waiting(ref, "signal")
        await ref.send("q", "after the races")
    async with rig.open(app) as rt:
        await rt.ref("a").signal("end")
        assert await rt.ref("a").result() == "after the races"
    assert len(runs) > 1
    assert runs[-1] == [(1, None), (0, "second race"), (1, None)]


async def test_a_stale_signal_does_not_reach_a_later_wait(rig, app):
    @app.actor
    async def approver(ctx):
        await ctx.race(ctx.wait_signal("approve"), ctx.sleep(0))
        await ctx.receive("next order")
        return await ctx.race(ctx.wait_signal("approve"), ctx.sleep(0))

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(approver, id="a"), "message")
    async with rig.connect() as client:
        await client.ref("a").signal("approve", "for the first order")
        await client.ref("a").send("next order", None)
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == [1, None]
        assert await dead_values(rt.ref("a")) == ["for the first order"]


async def test_cancellation_rows_are_not_in_hash_order(rig, app):
    @app.activity(tag="nobody")
    async def never():
        pass

    @app.actor
    async def racer(ctx):
        def thirty():
            kinds = (lambda: ctx.sleep(DAY), lambda: ctx.run(never), lambda: ctx.call("absent"))
            return [make() for make in kinds * 10]

        await ctx.race(*thirty(), ctx.sleep(0))
        for op in thirty():
            ctx.task(op)

    async with rig.open(app) as rt:
        await (ref := await rt.spawn(racer)).result()
        dropped = [event.op for event in await recorded(ref, "dropped")]
    assert len(dropped) == 60
    assert dropped == sorted(dropped)


async def test_unread_messages_are_tracked_rather_than_counted_at_continue_as_new(rig, app):
    @app.actor
    async def reader(ctx):
        if ctx.incarnation == 2:
            return [(await ctx.race(ctx.receive("a"), ctx.receive("b")))[1] for _ in range(3)]
        await ctx.race(ctx.receive("a"), ctx.gather())  # A read that takes nothing.
        await ctx.receive_many("b", limit=2)
        ctx.continue_as_new()

    async with rig.connect() as client:
        ref = await client.spawn(reader, id="a", send=("a", "a1"))
        await ref.send_many("b", ["b1", "b2", "b3"])
        await ref.send("a", "a2")
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == ["a1", "b3", "a2"]


@undisturbed
async def test_input_is_not_deleted_between_two_executions(rig, app):
    steps = {name: threading.Event() for name in ("deciding", "before", "continued", "after")}

    def hold_around_the_handover(store, worker, writes):
        if not any(type(getattr(write, "ending", None)).__name__ == "Continue" for write in writes):
            return store.commit(worker, writes)
        steps["deciding"].set()
        steps["before"].wait(30)
        receipt = store.commit(worker, writes)
        steps["continued"].set()
        steps["after"].wait(30)
        return receipt

    @app.actor
    async def reader(ctx):
        if ctx.incarnation == 1:
            ctx.continue_as_new()
        return [(await ctx.receive("q"), await ctx.wait_signal("s")) for _ in range(2)]

    async with rig.connect() as client:
        ref = await client.spawn(reader)
        rig.intercept = hold_around_the_handover
        async with rig.open(app):
            for reached, moment in [("deciding", "before"), ("continued", "after")]:
                await until(steps[reached].is_set)
                await together(ref.send("q", moment), ref.signal("s", moment))
                steps[moment].set()
            assert await ref.result() == [["before", "before"], ["after", "after"]]


async def test_a_duplicate_start_does_not_replace_a_running_instance(rig, app):
    @app.actor
    async def order(ctx, item: str):
        ctx.kv["item"] = item
        return item, await ctx.receive("first"), await ctx.receive("second")

    async with rig.open(app) as rt, rig.connect() as client:
        ref = await rt.spawn(order, "tea", id="a", send=("second", 2))
        await waiting(ref, "message")
        before = await ref.history()
        duplicates = await together(*(via.spawn(order, "coffee", id="a") for via in (rt, client)))
        assert [type(error) for error in duplicates] == [perdure.ActorExists] * 2
        assert (await ref.history(), await ref.kv()) == (before, {"item": "tea"})
        await ref.send("first", 1)
        assert await ref.result() == ["tea", 1, 2]


@undisturbed
async def test_a_release_does_not_touch_rows_that_it_never_locked(rig, app):
    release, runs = anyio.Event(), []

    @app.activity(retry=perdure.Retry(2, delay=DAY, max_delay=DAY))
    async def work(name: str):
        runs.append(name)
        assert name != "delayed"
        await release.wait()

    @app.actor
    async def caller(ctx):
        for name, tag in [("held", "stays"), ("delayed", "leaves"), ("released", "leaves")]:
            ctx.task(ctx.run(work.options(tag=tag), name))
        return await ctx.receive("q")

    async def states():
        return [(each.attempt, each.running) for each in await ref.activities()]

    async with rig.open(app, tags=["stays"]) as rt:
        ref = await rt.spawn(caller)
        async with rig.open(app, tags=["leaves"], grace=0):
            while await states() != [(1, True), (2, False), (1, True)] or len(runs) < 3:
                pass
        assert await states() == [(1, True), (2, False), (1, False)]
        assert (await ref.activities())[1].due > (await ref.activities())[2].due
        await ref.send("q", "not delayed")
        assert await ref.result() == "not delayed"
    assert sorted(runs) == ["delayed", "held", "released"]


async def test_kv_keys_are_not_in_hash_order(rig, app):
    keys = [f"key {n * 37 % 100}" for n in range(100)]

    @app.actor
    async def keeper(ctx):
        if ctx.incarnation == 1:
            ctx.kv.update(dict.fromkeys(keys[:50]))
            ctx.continue_as_new()
        ctx.kv.update(dict.fromkeys(keys[50:]))
        ctx.set_status(listed := list(ctx.kv))
        await ctx.receive("q")
        return listed

    async with rig.open(app) as rt:
        live = await info_when(await rt.spawn(keeper, id="a"), lambda info: info.custom_status)
    async with rig.open(app) as rt:
        await (ref := rt.ref("a")).send("q", None)
        assert live.custom_status == await ref.result() == list(await ref.kv()) == sorted(keys)


@once
async def test_a_poisoned_successor_does_not_give_its_predecessor_two_endings(rig, processes):
    async with rig.connect() as client:
        guardian = await client.spawn("guardian", "deadly_successor")
        while await processes.run("finish", guardian.id):
            pass
        assert await endings(client.ref("deadly")) == [["continued"], ["failed"]]
        assert [event.kind for event in await client.ref("deadly").history()] == [
            "created",
            "failed",
        ]
        assert await guardian.result() == ["ActorFailed", "Poisoned"]
