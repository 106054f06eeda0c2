"""G8: one start for each id. Children and detached spawns happen exactly once."""

import pytest
from behaviour.harness import (
    DAY,
    briefly,
    info_when,
    recorded,
    stalled,
    together,
    undisturbed,
    waiting,
)

import perdure

pytestmark = pytest.mark.anyio


async def test_g8_a_spawn_on_a_taken_id_changes_nothing(rig, app):
    @app.actor
    async def holder(ctx, name: str):
        await ctx.wait_signal("stop")
        return name, await ctx.receive_many("q", limit=9)

    async with rig.open(app) as rt:
        ref = await rt.spawn(holder, "first", id="a", send=("q", 1))
        assert ref.created
        with pytest.raises(perdure.ActorExists, match="'a'"):
            await rt.spawn(holder, "second", id="a", send=("q", "refused"))
        assert not (await rt.spawn(holder, "third", id="a", exist_ok=True, send=("q", 2))).created
        await ref.signal("stop")
        assert await ref.result() == ["first", [1, 2]]

        with pytest.raises(perdure.ActorExists):
            await rt.spawn(holder, "fourth", id="a")
        with pytest.raises(perdure.ActorEnded):
            await rt.spawn(holder, "fifth", id="a", exist_ok=True, send=("q", 3))
        again = await rt.spawn(holder, "sixth", id="a", exist_ok=True)
        assert await again.result() == ["first", [1, 2]]


async def test_g8_of_concurrent_spawns_exactly_one_creates_and_every_send_arrives(rig, app):
    @app.actor
    async def holder(ctx, n: int):
        return n, sorted([await ctx.receive("q") for _ in range(20)])

    async with rig.open(app) as rt, rig.connect() as client:
        spawns = (
            via.spawn(holder, n, id="a", exist_ok=True, send=("q", n))
            for n, via in enumerate([rt, client] * 10)
        )
        [creator] = [n for n, ref in enumerate(await together(*spawns)) if ref.created]
        assert await rt.ref("a").result() == [creator, list(range(20))]


async def test_g8_a_parent_whose_child_id_collides_can_catch_it(rig, app):
    @app.actor
    async def owner(ctx):
        return await ctx.receive("q")

    @app.actor
    async def parent(ctx):
        for id in ("running", "finished", ctx.id):
            for start in (ctx.call, ctx.spawn):
                with pytest.raises(perdure.ActorExists, match=id):
                    await start(owner, id=id)
        await ctx.race(ctx.call(owner, id="running"), ctx.gather())  # Dropping it cancels nobody.
        await ctx.call(owner, id="running")

    async with rig.open(app) as rt:
        await (await rt.spawn(owner, id="finished", send=("q", "done"))).result()
        running = await rt.spawn(owner, id="running")
        with pytest.raises(perdure.ActorFailed, match="ActorExists"):
            await (await rt.spawn(parent, id="parent")).result()
        await running.send("q", "untouched")
        assert await running.result() == "untouched"
        assert await rt.ref("finished").result() == "done"


@briefly
@pytest.mark.parametrize("afresh", ["continue_as_new", "checkpoint"])
async def test_g8_one_child_in_each_of_three_generations_makes_three(rig, app, afresh):
    @app.actor
    async def child(ctx):
        return ctx.id

    @app.actor
    async def parent(ctx, ids: list[str]):
        ids.append(await ctx.call(child))
        return ids if len(ids) == 3 else getattr(ctx, afresh)(ids)

    async with rig.open(app) as rt:
        ids = await (await rt.spawn(parent, [])).result()
        assert len(set(ids)) == 3
        assert [info.id async for info in rt.list(name="child")] == sorted(ids)


async def test_g8_children_spawns_sends_and_asks_happen_once_however_often_replayed(rig, app):
    replays = []

    @app.actor
    async def ledger(ctx):
        entries = []
        while True:
            request = await ctx.receive_request("q")
            entries.append(request.value)
            request.reply(entries)

    @app.actor
    async def child(ctx, label: str):
        await ctx.send("ledger", "q", label)

    @app.actor
    async def parent(ctx):
        replays.append(None)
        for n in range(2):
            await ctx.call(child, f"call {n}", id=f"child {n}")
            await ctx.spawn(child, f"spawn {n}")
            await ctx.spawn(ledger, id="ledger", exist_ok=True, send=("q", f"first {n}"))
            await ctx.gather(ctx.send("ledger", "q", f"send {n}"), ctx.signal(ctx.id, "self", n))
            assert f"ask {n}" in await ctx.ask("ledger", "q", f"ask {n}")
            assert await ctx.wait_signal("self") == n

    async with rig.connect() as client:
        await client.spawn(ledger, id="ledger")
        await client.spawn(parent, id="parent")
        # Each runtime closes as soon as it has got anywhere, so it leaves work half done.
        while (old := await client.ref("parent").info()).status == "running":
            async with rig.open(app, max_resident=1, intact=False) as rt:
                await info_when(rt.ref("parent"), lambda new, old=old: new.updated != old.updated)
    async with rig.open(app, max_resident=1) as rt:
        await rt.ref("parent").result()
        children = [info.id async for info in rt.list(name="child")]
        assert await together(*(rt.ref(id).result() for id in children)) == [None] * 4
        entries = await rt.ref("ledger").ask("q", "end")
        assert (await rt.ref("parent").info()).dead_letters == 0
    kinds = ("call", "spawn", "first", "send", "ask")
    assert sorted(entries[:-1]) == sorted(f"{kind} {n}" for kind in kinds for n in range(2))
    assert len(replays) > 2


async def test_a_childs_ending_reaches_its_parent_as_a_value_or_an_error(rig, app):
    @app.actor
    async def child(ctx, how: str) -> set[int]:
        if how == "fail":
            raise perdure.Fail("no stock")
        if how != "return":
            await ctx.sleep(DAY)
        return {1}

    @app.actor
    async def parent(ctx):
        calls = (ctx.call(child, how, id=how) for how in ("return", "fail", "cancel", "terminate"))
        value, *errors = await ctx.gather(*calls, return_exceptions=True)
        assert value == {1}
        assert (errors[0].type, errors[0].message) == ("Fail", "no stock")
        return [type(error).__name__ for error in errors]

    async with rig.open(app) as rt:
        await waiting(ref := await rt.spawn(parent), "child")
        await rt.ref("cancel").cancel()
        await rt.ref("terminate").terminate()
        assert await ref.result() == ["ActorFailed", "ActorCancelled", "ActorCancelled"]


async def test_a_parent_waits_while_its_child_is_stalled(rig, app):
    broken = [True]

    @app.actor
    async def child(ctx):
        assert not broken
        return "mended"

    @app.actor
    async def parent(ctx):
        return await ctx.call(child, id="child")

    async with rig.open(app) as rt:
        await waiting(ref := await rt.spawn(parent), "child")
        await stalled(rt.ref("child"))
        assert (await ref.info()).status == "running"
        broken.clear()
        await rt.ref("child").resume()
        assert await ref.result() == "mended"


async def test_a_detached_spawn_outlives_its_parent_and_a_job_is_a_child_too(rig, app):
    @app.activity
    async def double(n: int) -> int:
        return 2 * n

    @app.actor
    async def orphan(ctx):
        return await ctx.receive("q")

    @app.actor
    async def parent(ctx):
        return await ctx.spawn("orphan"), await ctx.call(double, 4), await ctx.call("double", 5)

    async with rig.open(app) as rt:
        id, *doubled = await (await rt.spawn(parent)).result()
        assert doubled == [8, 10]
        await rt.ref(id).send("q", "alive")
        assert await rt.ref(id).result() == "alive"


@undisturbed
async def test_a_tree_of_children_finishes_with_room_for_one_actor(rig, app):
    @app.actor
    async def tree(ctx, depth: int) -> int:
        branches = (ctx.call(tree, depth - 1) for _ in range(3 if depth else 0))
        return 1 + sum(await ctx.gather(*branches))

    async with rig.open(app, max_resident=1) as rt:
        assert await (await rt.spawn(tree, 2)).result() == 13
        assert (await rt.stats()).actors["completed"] == 13


async def test_a_late_result_cannot_reach_a_namesake(rig, app):
    @app.actor
    async def server(ctx):
        old, new = await ctx.receive_request("q"), await ctx.receive_request("q")
        old.reply(f"for the {old.value}")
        new.reply(f"for the {new.value}")

    @app.actor
    async def asker(ctx, name: str):
        return await ctx.ask("server", "q", name)

    async with rig.open(app) as rt:
        await rt.spawn(server, id="server")
        await waiting(ref := await rt.spawn(asker, "old", id="a"), "reply")
        await ref.terminate()
        await rt.delete("a")
        assert await (await rt.spawn(asker, "new", id="a")).result() == "for the new"
        assert len(await recorded(ref, "result")) == 1
