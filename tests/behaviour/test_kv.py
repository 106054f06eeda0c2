"""G10: the KV, and what else a client can see of a running actor."""

import heapq
from dataclasses import dataclass
from decimal import Decimal

import pytest
from behaviour.harness import HOUR, briefly, once, recorded, together, until, waiting

import perdure
from perdure.engine.watching import Watch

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


async def test_g10_a_write_copies(rig, app):
    @app.actor
    async def keeper(ctx):
        ctx.kv["list"] = written = [1]
        written.append("after writing")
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


@dataclass
class Line:
    count: int


@briefly
async def test_g10_a_change_in_place_is_stored_and_replayed(rig, app):
    @app.actor
    async def keeper(ctx):
        ctx.kv.setdefault("items", []).append(1)
        ctx.kv.update(price=Decimal("1.10"), nested={"a": {"b": []}}, heap=[], lines=[Line(1)])
        ctx.kv["price"] *= 2
        inner, heap, added = ctx.kv["nested"]["a"]["b"], ctx.kv["heap"], {}
        line = ctx.kv.get("lines", type=list[Line])[0]
        ctx.kv["items"].append(added)
        for _ in range(2):
            number = await ctx.receive("go")
            inner.append((number,))
            heapq.heappush(heap, -number)
            added[number] = True
            line.count += 1
        await ctx.receive("go")
        assert ctx.kv["heap"] is heap
        return repr(ctx.kv["price"]), repr(ctx.kv["items"])

    async with rig.open(app) as rt:
        ref = await rt.spawn(keeper, id="a")
        await ref.send("go", 1)
        await until_kv(ref, "heap", [-1])
    async with rig.open(app) as rt:
        await (ref := rt.ref("a")).send("go", 2)
        await until_kv(ref, "heap", [-2, -1])
        assert await ref.kv() == {
            "heap": [-2, -1],
            "items": [1, {"1": True, "2": True}],
            "lines": [{"count": 3}],
            "nested": {"a": {"b": [[1], [2]]}},
            "price": "2.20",
        }
        await ref.send("go", 0)
        assert await ref.result() == ["Decimal('2.20')", "[1, {1: True, 2: True}]"]


async def until_kv(ref, key, value):
    async def stored():
        return (await ref.kv()).get(key) == value

    await until(stored)


@once
@pytest.mark.parametrize("afresh", ["continue_as_new", "checkpoint"])
async def test_g10_a_change_in_place_outlasts_the_run_but_not_its_key(rig, app, afresh):
    @app.actor
    async def keeper(ctx, again: bool = False):
        if again:
            ctx.kv["kept"].append(2)
            return
        ctx.kv.update(kept=[], replaced=[], deleted=[], flag=[1])
        replaced, deleted = ctx.kv["replaced"], ctx.kv.pop("deleted")
        ctx.kv["replaced"] = "new"
        replaced.append(1)
        deleted.append(1)
        ctx.kv["flag"][0] = True
        ctx.kv["kept"] = kept = ctx.kv["kept"]
        kept.append(1)
        getattr(ctx, afresh)(True)

    async with rig.open(app) as rt:
        await (ref := await rt.spawn(keeper)).result()
        assert repr(await ref.kv()) == "{'flag': [True], 'kept': [1, 2], 'replaced': 'new'}"


@once
async def test_g10_reading_writes_nothing_and_only_what_is_held_is_looked_at(rig, app, monkeypatch):
    looks, changed = [], Watch.changed
    monkeypatch.setattr(Watch, "changed", lambda self: looks.append(self.value[0]) or changed(self))

    @app.actor
    async def reader(ctx):
        ctx.kv.update(held=["held", {}], read=["read", {}], edited=["edited"])
        held = ctx.kv["held"][1]
        len(ctx.kv["read"])
        ctx.kv["edited"].append((1, []))
        await ctx.sleep(0)
        looks.clear()
        for _ in range(3):
            await ctx.sleep(0)
        return held

    async with rig.open(app) as rt:
        await (ref := await rt.spawn(reader)).result()
        written = [event.name for event in await recorded(ref, "kv_set")]
    assert written == ["held", "read", "edited", "edited"]
    assert set(looks) == {"held"}


@once
async def test_g10_many_keys_are_changed_in_place_in_turn(rig, app):
    @app.actor
    async def keeper(ctx):
        for number in range(60):
            ctx.kv.setdefault(f"unchanged {number % 20}", [])
            ctx.kv.setdefault(f"changed {number % 20}", []).append(number)
            await ctx.sleep(0)
        return ctx.kv["changed 1"]

    async with rig.open(app) as rt:
        assert await (ref := await rt.spawn(keeper)).result() == [1, 21, 41]
        assert (await ref.kv())["changed 19"] == [19, 39, 59]


@once
async def test_g10_a_change_in_place_that_cannot_be_stored_stalls_the_actor(rig, app):
    @app.actor
    async def keeper(ctx):
        ctx.kv.setdefault("items", []).append(object())

    async with rig.open(app) as rt:
        ref = await rt.spawn(keeper)
        with pytest.raises(perdure.ActorStalled, match=r"kv\['items'\] was changed.*value\[0\]"):
            await ref.result()
        assert await ref.kv() == {}


@once
async def test_g10_an_entity_that_fails_loses_its_changes_in_place(rig, app):
    @app.entity
    @dataclass
    class Log:
        async def add(self, ctx, item: str) -> None:
            items = ctx.kv.setdefault("items", [])
            items.append(item)
            await ctx.sleep(0)
            items.append(object() if item == "unfit" else item)
            if item == "bad":
                raise perdure.Fail("no")

    async with rig.open(app) as rt:
        log = rt.entity(Log, "k")
        await log.ask(Log.add, "a")
        for item in ("bad", "unfit"):
            with pytest.raises(perdure.AskFailed):
                await log.ask(Log.add, item)
        assert await rt.ref("Log:k").kv() == {"items": ["a", "a"]}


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
