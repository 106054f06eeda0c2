"""Finding, counting, deleting and pruning actors."""

import pytest
from behaviour.harness import DAY, HOUR, both_stores, recorded, stalled, together, waiting

import perdure

pytestmark = [pytest.mark.anyio, both_stores]


@pytest.fixture
def flow(app):
    @app.actor
    async def flow(ctx, how: str, rounds: int = 0):
        ctx.kv[how] = rounds
        if rounds:
            ctx.continue_as_new(how, rounds - 1)
        match how:
            case "running":
                return await ctx.receive("q")
            case "failed":
                raise perdure.Fail("no")
            case "stalled":
                raise KeyError("bug")

    return flow


async def ids(client, **filter):
    return [info.id async for info in client.list(**filter)]


async def test_list_filters_and_stats_counts(rig, app, flow):
    async with rig.open(app) as rt:
        await (await rt.spawn(flow, "completed", id="a%1", send=("q", "dead"))).result()
        await together((await rt.spawn(flow, "failed", id="a_2")).result())
        await stalled(await rt.spawn(flow, "stalled", id="A3"))
    rig.skip(DAY)
    async with rig.connect() as client:
        await client.spawn("other", id="b", send=("q", "unread"))
        assert await ids(client) == ["A3", "a%1", "a_2", "b"]
        assert await ids(client, name="flow", version=1) == ["a%1", "a_2"]
        assert await ids(client, status=["failed", "running"]) == ["a_2", "b"]
        assert [await ids(client, prefix=each) for each in ("a%", "a_", "A")] == [
            ["a%1"],
            ["a_2"],
            ["A3"],
        ]
        assert await ids(client, older_than=HOUR, after="A3", limit=1) == ["a%1"]
        assert await ids(client, older_than=2 * DAY) == []
        stats = await client.stats()
        counts = {"running": 1, "stalled": 1, "completed": 1, "failed": 1, "cancelled": 0}
        assert (stats.actors, stats.unread, stats.dead_letters) == (counts, 1, 1)


async def test_list_and_delete_go_past_one_page(rig):
    names = [f"{n:03}" for n in range(520)]
    async with rig.connect() as client:
        refs = await together(*(client.spawn("absent", id=id) for id in names))
        assert await ids(client) == names
        assert await ids(client, limit=501) == names[:501]
        await together(*(ref.terminate() for ref in refs[1:]))
        assert await client.delete(name="absent", dry_run=True) == 519
        assert await client.delete(name="absent") == 519
        assert await ids(client) == ["000"]


async def test_delete_takes_called_descendants_and_frees_the_id(rig, app, flow):
    @app.actor
    async def parent(ctx, depth: int):
        await ctx.spawn(flow, "completed", id=f"detached {depth}")
        await (ctx.call(parent, depth - 1) if depth else ctx.call(flow, "running", id="leaf"))

    async with rig.open(app) as rt:
        root = await rt.spawn(parent, 1, id="root")
        while "leaf" not in await ids(rt):
            pass
        with pytest.raises(perdure.ActorRunning):
            await rt.delete("root")
        await rt.ref("leaf").send("q", None, key="k")
        await root.result()
        assert await rt.delete("root") == 3
        assert await ids(rt) == ["detached 0", "detached 1"]
        with pytest.raises(perdure.ActorNotFound):
            await rt.delete("root")
        with pytest.raises(perdure.UsageError, match="say what"):
            await rt.delete()

        namesake = await rt.spawn("absent", id="leaf")
        assert await namesake.kv() == {}
        assert await namesake.send("q", None, key="k")


async def test_prune_removes_only_old_incarnations_and_the_actor_goes_on(rig, app, flow):
    async with rig.open(app) as rt:
        for id in "ab":
            await waiting(await rt.spawn(flow, "running", 2, id=id), "message")
        await rt.ref("a").send("other", "unread")
        assert await rt.prune(older_than=HOUR) == 0
        assert await rt.prune("a") > 0
        assert [bool(await rt.ref("a").history(n)) for n in (1, 2, 3)] == [False, False, True]
        assert await recorded(rt.ref("b"), "continued", 1)
        assert await rt.prune() > 0
        assert await rt.ref("b").history(1) == []
    async with rig.open(app) as rt:
        await (ref := rt.ref("a")).send("q", "alive")
        assert (await ref.result(), await ref.kv()) == ("alive", {"running": 0})
        assert (await ref.info()).dead_letters == 1


async def test_delete_by_id_honours_its_filters(rig):
    async with rig.connect() as client:
        await (await client.spawn("absent", id="a")).terminate()
        assert await client.delete("a", older_than=3600) == 0
        assert await client.delete("a", name="other") == 0
        assert await client.delete("a", name="absent") == 1


async def test_an_admission_hook_that_returns_false_refuses(store_url):
    class Guard:
        @perdure.hookimpl
        def perdure_admit(self, envelope):
            return envelope.name != "closed"

    async with perdure.connect(store_url, plugins=[Guard()]) as client:
        ref = await client.spawn("absent")
        assert await ref.send("open", 1)
        with pytest.raises(perdure.SendRefused):
            await ref.send("closed", 1)
