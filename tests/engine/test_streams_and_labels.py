"""What an actor publishes. Replay expects none of it, and repeats what was refused."""

import json

import pytest
from engine.rig import Rig, start
from engine.test_entity_calls import Entity

from perdure import Fail, LimitError, Limits, PayloadError, UsageError
from perdure.journal import events, writes
from perdure.journal.limits import MAX_LABELS


def emitted(rig):
    return [(each.stream, each.count, each.body) for each in rig.effects(writes.Emit)]


def outcome(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except (LimitError, PayloadError, UsageError) as error:
        return type(error).__name__
    return "ok"


def test_a_turn_has_each_stream_s_items_together_and_then_its_closing():
    async def actor(ctx):
        for stream, value in [("a", 1), ("b", 2), ("a", 3)]:
            ctx.emit(stream, value)
        ctx.close_stream("a")
        ctx.close_stream("c")
        await ctx.receive("go")

    rig = start(actor).restart().send("go", 0).work()
    assert rig.status == "completed"
    assert emitted(rig) == [("a", 2, b"1\n3"), ("a", 0, b""), ("b", 1, b"2"), ("c", 0, b"")]


def test_a_closed_stream_takes_no_item_and_closes_once():
    async def actor(ctx):
        for stream in "aba":
            ctx.close_stream(stream)
        await ctx.receive("go")
        return [outcome(ctx.emit, stream, 1) for stream in "abc"]

    rig = start(actor).restart().send("go", 0).work()
    assert rig.result == ["UsageError", "UsageError", "ok"]
    assert emitted(rig) == [("a", 0, b""), ("b", 0, b""), ("c", 1, b"1")]


def test_a_method_s_items_and_closings_count_only_if_it_commits():
    async def publish(box, ctx):
        seen = [outcome(ctx.emit, "a", 1), outcome(ctx.emit, "a", 2)]
        ctx.close_stream("a")
        ctx.kv["seen"] = [*seen, outcome(ctx.emit, "a", 3), outcome(ctx.emit, "b", 4)]

    async def fail(box, ctx):
        await publish(box, ctx)
        raise Fail("no")

    rig = Entity(fail, publish).call()
    assert emitted(rig) == []
    assert emitted(rig.call()) == [("a", 2, b"1\n2"), ("a", 0, b""), ("b", 1, b"4")]
    assert rig.kv == {"seen": ["ok", "ok", "UsageError", "ok"]}


def test_replay_refuses_the_items_that_were_refused():
    async def actor(ctx):
        items = [("a", 1), ("a" * 41, 1), ("a", "x" * 200), ("a", 2)]
        seen = [outcome(ctx.emit, *item) for item in items]
        await ctx.receive("go")
        return seen

    rig = start(actor, limits=Limits(name=40, payload=100))
    rig.deploy(actor).restart().send("go", 0).work()
    assert rig.result == ["ok", "LimitError", "PayloadError", "ok"]
    assert emitted(rig) == [("a", 2, b"1\n2")]


@pytest.mark.parametrize("inherited", [0, MAX_LABELS + 1])
def test_an_actor_at_its_limit_of_labels_can_change_and_swap_them_but_not_add(inherited):
    held = {f"key-{n}": "x" for n in range(inherited or MAX_LABELS)}
    first = dict([*held.items()][:MAX_LABELS])
    changes = [first, {}, {"new": "x"}, {"key-0": "y"}, {"key-0": None, "new": "x"}]

    async def actor(ctx):
        seen = [outcome(ctx.label, labels) for labels in changes]
        await ctx.receive("go")
        return seen

    rig = Rig(actor)
    rig.stored.row.labels = json.dumps(held) if inherited else ""
    assert rig.work().restart().send("go", 0).work().result == [
        "ok",
        "ok",
        "LimitError",
        "ok",
        "ok",
    ]
    assert [event.detail for event in rig.events(events.LABEL)] == [first, *changes[3:]]
