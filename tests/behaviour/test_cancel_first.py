"""Nothing starts once a cancel is stored, whatever state the actor is in."""

import anyio
import pytest
from behaviour.harness import both_stores, recorded, until, waiting

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    @app.activity
    async def note(word: str) -> str:
        ran.append(word)
        return word

    return note


async def ends_cancelled(ref):
    with pytest.raises(perdure.ActorCancelled):
        await ref.result()


@both_stores
@pytest.mark.parametrize(
    "first", ["run", "send", "spawn", "call", "task", "task of a send", "coroutine", "gather"]
)
async def test_an_actor_cancelled_before_it_starts_starts_nothing(rig, app, note, ran, first):
    @app.actor
    async def eager(ctx):
        async def branch():
            await ctx.send("inbox", "q", 1)

        await {
            "run": lambda: ctx.run(note, "run"),
            "send": lambda: ctx.send("inbox", "q", 1),
            "spawn": lambda: ctx.spawn(note, "spawn"),
            "call": lambda: ctx.call(note, "call"),
            "task": lambda: ctx.task(ctx.run(note, "task")),
            "task of a send": lambda: ctx.task(ctx.send("inbox", "q", 1)),
            "coroutine": lambda: ctx.task(branch()),
            "gather": lambda: ctx.gather(branch(), ctx.run(note, "gather")),
        }[first]()

    async with rig.connect() as client:
        await client.spawn("absent", id="inbox")
        assert await (await client.spawn(eager, id="a")).cancel()
    for _ in range(2):
        async with rig.open(app) as rt:
            await ends_cancelled(rt.ref("a"))
            perdure.testing.replay(app, await rt.ref("a").history())
            assert [(info.id, info.unread) async for info in rt.list()] == [("a", 0), ("inbox", 0)]
    assert ran == []


async def test_an_actor_cancelled_before_it_starts_still_cleans_up(rig, app, note, ran):
    @app.actor
    async def careful(ctx, round: int = 0):
        if not round:
            ctx.continue_as_new(1)  # With no await, the cancel passes to the next incarnation.
        try:
            await ctx.run(note, "work")
        except perdure.Cancelled as cancelled:
            return await ctx.run(note, cancelled.reason)

    async with rig.connect() as client:
        await (await client.spawn(careful, id="a")).cancel("undo")
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == "undo"
    assert ran == ["undo"]


async def test_a_cancel_straight_after_a_spawn_comes_before_the_first_step(rig, app, note, ran):
    async with rig.open(app) as rt:
        for word in "abcde":
            ref = await rt.spawn(note, word)
            await ref.cancel()
            before = [*ran]
            await ends_cancelled(ref)
            assert ran == before


@pytest.mark.parametrize("depth", [0, 2])
async def test_a_queued_activity_of_a_cancelled_actor_or_its_children_never_runs(
    rig, app, note, ran, depth
):
    @app.actor
    async def family(ctx, depth: int):
        await (ctx.call(family, depth - 1, id=f"a{depth - 1}") if depth else ctx.run(note, "work"))

    async with rig.open(app, max_activities=0) as rt:
        top = await rt.spawn(family, depth, id=f"a{depth}")
        await until(lambda: queued(rt))
    async with rig.connect() as client:
        await client.ref(top.id).cancel()
    async with rig.open(app) as rt:
        for level in range(depth + 1):
            await ends_cancelled(rt.ref(f"a{level}"))
    assert ran == []


async def queued(client):
    return (await client.stats()).activities


async def test_a_child_that_has_not_started_starts_nothing_once_its_parent_is_cancelled(
    rig, app, note, ran
):
    @app.actor
    async def parent(ctx):
        await ctx.call("child", id="child")

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(parent, id="parent"), "child")
    async with rig.connect() as client:
        await client.ref("parent").cancel()

    only_child = perdure.App()

    @only_child.actor
    async def child(ctx):
        tries.append(None)
        await ctx.send("parent", "q", 1)

    tries = []
    async with rig.open(only_child) as rt:
        await until(lambda: tries)
        await rt.spawn("absent")  # A later commit.
        assert (await rt.ref("parent").info()).unread == 0
        async with rig.open(app):
            await ends_cancelled(rt.ref("parent"))
            await ends_cancelled(rt.ref("child"))
        assert await rt.ref("parent").dead_letters() == []


async def test_work_that_the_actor_keeps_through_a_cancel_goes_on_afterwards(rig, app, note, ran):
    @app.actor
    async def stubborn(ctx):
        kept = ctx.task(ctx.run(note, "own")), ctx.task(ctx.call(note, "child's"))
        try:
            await ctx.wait_signal("never")
        except perdure.Cancelled:
            return await ctx.gather(*kept, ctx.run(note, "clean-up"))

    async with rig.open(app, max_activities=0) as rt:
        ref = await rt.spawn(stubborn, id="a")
        await until(lambda: has_queued(rt, 2))
        await ref.cancel()
        await until(lambda: has_queued(rt, 3))
    async with rig.connect() as client:
        await client.ref("a").cancel()  # A second one is never delivered, and holds nothing up.
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == ["own", "child's", "clean-up"]


async def has_queued(client, count):
    return await queued(client) == count


async def test_an_activity_cut_short_by_closing_does_not_restart_after_a_cancel(rig, app):
    starts = []

    @app.activity
    async def long():
        starts.append(None)
        await anyio.sleep_forever()

    async def cancel_once_closing(client, rt):
        await until(lambda: not rt.healthy)
        await client.ref("a").cancel()

    closing = rig.open(app, grace=0.3)
    async with rig.connect() as client, anyio.create_task_group() as group, closing as rt:
        await rt.spawn(long, id="a")
        await until(lambda: starts)
        group.start_soon(cancel_once_closing, client, rt)
    async with rig.open(app) as rt:
        await ends_cancelled(rt.ref("a"))
    assert len(starts) == 1


async def test_a_closing_worker_stops_an_activity_that_is_cancelled(rig, app):
    started, closing, seen = anyio.Event(), anyio.Event(), []

    @app.activity
    async def long():
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            seen.append("stopped")

    async def leave():
        async with rig.open(app, grace=3600) as rt:
            await rt.spawn(long, id="a")
            await started.wait()
            closing.set()

    async with anyio.create_task_group() as group:
        group.start_soon(leave)
        await closing.wait()
        async with rig.open(app) as rt:
            await rt.ref("a").cancel()
            await ends_cancelled(rt.ref("a"))
            assert await recorded(rt.ref("a"), "result")
    assert seen == ["stopped"]
