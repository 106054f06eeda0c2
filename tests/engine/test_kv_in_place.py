"""Changes made in place to the values that the KV gives out."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated

import pytest
from engine.rig import seconds, start
from pydantic import BaseModel, PlainSerializer, PlainValidator

from perdure import Limits
from perdure.engine.kv import _KEPT
from perdure.engine.watching import Watch
from perdure.journal import events


@dataclass
class Cart:
    items: list[int] = field(default_factory=list)
    total: int = 0


@dataclass(slots=True, unsafe_hash=True)
class Slotted:
    total: int = 0


class Open(BaseModel, extra="allow"):
    pass


class Dial:
    """Only its serializer can look into it."""

    def __init__(self, turns):
        self.turns = turns


class Panel(BaseModel):
    dials: tuple[Annotated[Dial, PlainValidator(Dial), PlainSerializer(lambda dial: dial.turns)]]


class Colour(Enum):
    RED = 1


def written(rig):
    return [event.name for event in rig.events(events.KV_SET)]


@pytest.mark.parametrize(
    "value, change",
    [
        ([1], lambda v: v.append(2)),
        ([1], lambda v: v.__setitem__(0, 2)),
        ([[1], []], lambda v: v[1].append(v[0].pop())),
        ({"a": {"b": [1]}}, lambda v: v["a"]["b"].clear()),
        ({1}, lambda v: v.add(2)),
        (deque([1, 2]), lambda v: v.rotate()),
        ((1, (2, [3])), lambda v: v[1][1].append(4)),
        ((1, Slotted()), lambda v: setattr(v[1], "total", 1)),
        (Cart(), lambda v: v.items.append(1)),
        (Cart(), lambda v: setattr(v, "more", None)),
        (Panel(dials=(0,)), lambda v: setattr(v.dials[0], "turns", 1)),
        (Open(), lambda v: setattr(v, "more", 1)),
    ],
)
def test_a_watch_notices_a_change_at_any_depth(value, change):
    watch = Watch(value, object)
    assert not watch.changed()
    change(value)
    assert watch.changed()
    watch.remember()
    assert not watch.changed()


def test_a_watch_knows_whether_other_code_holds_a_part_that_could_change():
    constants = (1, ("a", 2)), Colour.RED, b"x"
    watch = Watch([[], *constants], object)
    assert not watch.reachable()
    held = watch.value[0]
    assert watch.reachable()
    del held
    assert not watch.reachable()


def test_a_change_is_stored_after_each_input_for_as_long_as_the_value_is_held():
    async def actor(ctx):
        held = ctx.kv.setdefault("a", [])
        assert ctx.kv.setdefault("a", [9]) is held
        while True:
            held.append(await ctx.receive("q"))

    rig = start(actor)
    assert rig.send("q", 1).work().kv == {"a": [1]}
    assert rig.send("q", 2).work().kv == {"a": [1, 2]}
    assert written(rig) == ["a"] * 3


def test_under_the_first_rules_values_are_plain_copies(monkeypatch):
    monkeypatch.setattr(events, "NEWEST_RULES", 1)

    async def actor(ctx):
        default = []
        assert ctx.kv.setdefault("a", default) is default
        ctx.kv["a"].append(1)
        ctx.kv["b"] = (1,)
        return ctx.kv["a"], type(ctx.kv["b"]).__name__

    rig = start(actor)
    assert rig.result == [[], "list"]
    assert [event.payload for event in rig.events(events.KV_SET)] == [b"[]", b"[1]"]


@pytest.mark.parametrize("replace", ["set", "delete"])
def test_a_value_that_was_replaced_is_followed_no_longer(replace):
    async def actor(ctx):
        old = ctx.kv.setdefault("a", [])
        if replace == "set":
            ctx.kv["a"] = [1]
        else:
            del ctx.kv["a"]
            with pytest.raises(KeyError):
                del ctx.kv["a"]
        old.append(2)
        await ctx.sleep(0)
        return ctx.kv.get("a")

    assert start(actor).result == ([1] if replace == "set" else None)


def test_a_record_that_is_changed_as_a_dict_is_stored_as_that_record():
    async def actor(ctx):
        ctx.kv.update(edited=Cart(), assigned=Cart(total=1))
        ctx.kv["edited"]["total"] = 1

    *_, assigned, edited = start(actor).events(events.KV_SET)
    assert (edited.name, edited.payload) == ("edited", assigned.payload)


def test_a_change_made_as_one_type_is_seen_as_another():
    async def actor(ctx):
        ctx.kv["a"] = {"items": [], "total": 0}
        assert ctx.kv.get("a", type=dict)["total"] == 0
        cart = ctx.kv.get("a", type=Cart)
        cart.total = 1
        assert ctx.kv.get("a", type=Cart) is cart
        cart.total = 2
        return ctx.kv.get("a", type=dict)["total"]

    rig = start(actor)
    assert (rig.result, written(rig)) == (2, ["a", "a"])


def test_a_change_is_stored_whichever_of_two_types_is_still_held():
    async def actor(ctx):
        ctx.kv["a"] = [1]
        assert ctx.kv.get("a", type=list[int]) == [1]
        held = ctx.kv["a"]
        await ctx.sleep(0)
        held.append(2)

    assert start(actor).kv == {"a": [1, 2]}


def test_a_change_made_as_two_types_stalls_the_actor():
    async def actor(ctx):
        one, other = ctx.kv.setdefault("a", []), ctx.kv.get("a", type=list[int])
        one.append(1)
        other.append(2)

    assert "as two types" in start(actor).error[1]


def test_a_change_that_cannot_be_stored_names_its_key():
    async def actor(ctx):
        ctx.kv.setdefault("a", []).append("x" * 2000)

    assert "ctx.kv['a'] was changed in place" in start(actor, limits=Limits(payload=1000)).error[1]


def test_a_change_in_place_saves_its_key_from_pruning():
    async def actor(ctx):
        ctx.kv.update(a=[], b=[])
        await ctx.sleep(1)
        ctx.kv["a"].append(seconds(ctx))
        return ctx.kv.prune(ctx.now())

    assert start(actor).at(1).work().result == ["b"]


def test_only_a_few_unchanged_values_stay_decoded_and_none_is_looked_at_again(monkeypatch):
    kept, flushes, looks, changed = [], [], [], Watch.changed
    monkeypatch.setattr(Watch, "changed", lambda watch: looks.append(1) or changed(watch))

    async def actor(ctx):
        ctx.kv.setdefault("edited", []).append(1)
        ctx.kv.get("edited", type=list[int])
        ctx.kv["scalar"] = 1
        for n in range(2 * _KEPT):
            ctx.kv.setdefault(f"k{n}", [ctx.kv["scalar"]])
        await ctx.receive("q")
        kept[:] = ctx.kv._given
        flushes.append(ctx.kv._engine.flush_kv)
        await ctx.receive("never")

    rig = start(actor)
    looks.clear()
    rig.send("q", 1).work()
    assert (len(kept), kept[0], flushes, looks) == (_KEPT, "edited", [None], [])
    assert "scalar" not in kept
