"""G10: the KV, and what else a client can see of a running actor."""

import pytest
from behaviour.harness import HOUR, briefly, recorded, together, waiting

import perdure

pytestmark = pytest.mark.anyio

KEYS = ["b", "é", "B", "10", "9", "a b", "a", "\U0001f600", "\uffff", "_"]


async def test_g10_keys_list_iterate_and_prune_in_key_order(rig, app):
    @app.actor
    async def keeper(ctx):
        ctx.kv.update(dict.fromkeys(KEYS, "old"))
        await ctx.sleep(HOUR)
        ctx.kv["b"] = "new"
        return list(ctx.kv), ctx.kv.prune(ctx.now()), dict(ctx.kv)

    async with rig.open(app) as rt:
        await waiting(ref := await rt.spawn(keeper, id="a"), "timer")
        assert list(await ref.kv()) == sorted(KEYS)
    rig.skip(HOUR)
    async with rig.open(app) as rt:
        listed, pruned, left = await rt.ref("a").result()
        assert listed == sorted(KEYS)
        assert pruned == sorted(set(KEYS) - {"b"})
        assert pruned == [event.name for event in await recorded(rt.ref("a"), "kv_delete")]
        assert left == await rt.ref("a").kv() == {"b": "new"}


@briefly
@pytest.mark.parametrize("afresh", ["continue_as_new", "checkpoint"])
async def test_g10_replay_starts_from_the_kv_as_it_was_at_the_start(rig, app, afresh):
    @app.actor
    async def counter(ctx, again: bool = False):
        if not again:
            ctx.kv.update(n=1, doomed=1, gone=1)
            await ctx.sleep(0)
            del ctx.kv["gone"]
            getattr(ctx, afresh)(True)
        before = dict(ctx.kv)
        ctx.kv["n"] += 1
        ctx.kv["added"] = ctx.kv.pop("doomed")
        await ctx.receive("go")
        return before, dict(ctx.kv), ctx.kv.prune(ctx.now())

    async with rig.open(app) as rt:
        await waiting(ref := await rt.spawn(counter, id="a"), "message")
        assert await ref.kv() == {"added": 1, "n": 2}
    async with rig.open(app) as rt:
        await rt.ref("a").send("go", None)
        before, after, pruned = await rt.ref("a").result()
        assert (before, after) == ({"doomed": 1, "n": 1}, {"added": 1, "n": 2})
        assert (pruned, await rt.ref("a").kv()) == (["added", "n"], {})


async def test_g10_reads_and_writes_copy(rig, app):
    @app.actor
    async def keeper(ctx):
        ctx.kv["list"] = written = [1]
        written.append("after writing")
        ctx.kv["list"].append("after reading")
        ctx.kv["none"] = None
        for key in ctx.kv:
            ctx.kv[f"{key} copy"] = ctx.kv[key]
        with pytest.raises(KeyError):
            del ctx.kv["absent"]
        assert ctx.kv.get("list", type=set[int]) == {1}
        return dict(ctx.kv)

    async with rig.open(app) as rt:
        ref = await rt.spawn(keeper)
        expected = {"list": [1], "list copy": [1], "none": None, "none copy": None}
        assert await ref.result() == await ref.kv() == expected


async def test_wait_for_kv_gives_the_value_or_says_why_it_never_will(rig, app):
    @app.actor
    async def keeper(ctx):
        ctx.kv["key"] = await ctx.receive("q")
        assert await ctx.receive("q") != "bug"

    async with rig.open(app) as rt, rig.connect() as client:
        for last, error in [("bug", perdure.ActorStalled), ("end", perdure.ActorEnded)]:
            ref = await rt.spawn(keeper)
            waits = ref.wait_for_kv("key", set[int]), client.ref(ref.id).wait_for_kv("key")
            assert await together(*waits, ref.send("q", [1])) == [{1}, [1], True]
            refusal, _ = await together(ref.wait_for_kv("other"), ref.send("q", last))
            assert isinstance(refusal, error)
            assert await ref.wait_for_kv("key") == [1]


async def test_watch_yields_each_status_that_lasts_and_ends_with_the_actor(rig, app):
    @app.actor
    async def stepper(ctx):
        for step in range(3):
            ctx.set_status({"step": step})
            await ctx.receive("next")

    async with rig.open(app) as rt, rig.connect() as client:
        for via in (rt, client):
            ref, steps = await via.spawn(stepper), []
            async for info in ref.watch():
                if info.custom_status not in (None, *steps):
                    steps.append(info.custom_status)
                    await ref.send("next", None)
            assert steps == [{"step": 0}, {"step": 1}, {"step": 2}]
            assert (info.status, info.waiting_for) == ("completed", [])
