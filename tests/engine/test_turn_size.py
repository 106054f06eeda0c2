"""No turn is huge: what commands weigh, and the pause that leaves the rest for the next turn."""

from contextlib import suppress

import pytest
from engine.rig import EPOCH, Rig, start, work
from engine.test_entity_calls import Entity

from perdure import Cancelled, LimitError, Limits, PayloadError
from perdure.engine import incarnation, op
from perdure.journal import codec, events, large
from perdure.journal.time import SECOND


@pytest.fixture
def three_to_a_turn(monkeypatch):
    """Of timers. Two weigh exactly this much."""
    monkeypatch.setattr(incarnation, "_MOST_ISSUED", 8192)


def refuse(ctx):
    with suppress(PayloadError):
        ctx.send("bob", "a", "x" * 200)
    return ctx.receive("a")


@pytest.mark.parametrize(
    ("command", "weight"),
    [
        (lambda ctx: ctx.sleep(1), 4096),
        (lambda ctx: ctx.send("bob", "a", 12345), 4096 + 5),
        (lambda ctx: ctx.spawn("other"), 4 * 4096 + len(b"[]")),
        (lambda ctx: ctx.kv.update(a=1) or ctx.receive("a"), 0),
        (refuse, 0),
    ],
)
def test_a_step_says_what_its_operations_weigh(command, weight):
    async def actor(ctx):
        await command(ctx)

    assert Rig(actor, limits=Limits(payload=100)).weight() == weight


def timers_by_turn(rig):
    chunks = (events.unpack(chunk.body) for chunk in rig.stored.chunks[1:])
    return [sum(event.kind == events.TIMER for event in chunk) for chunk in chunks]


async def gathered(ctx, count):
    await ctx.gather(*(ctx.sleep(1) for _ in range(count)))


async def in_tasks(ctx, count):
    async def sleeper():
        await ctx.sleep(1)

    for task in [ctx.task(sleeper()) for _ in range(count)]:
        await task


@pytest.mark.parametrize(
    ("actor", "turns"),
    [(gathered, [3]), (gathered, [4, 3, 1]), (in_tasks, [3]), (in_tasks, [3, 3, 2])],
)
def test_it_pauses_only_while_there_is_more_to_start(actor, turns, three_to_a_turn):
    rig = Rig(actor, sum(turns))
    rig.hurried = True
    assert timers_by_turn(rig.work()) == turns
    assert len(rig.events(events.PAUSED)) == len(rig.events(events.RESUMED)) == len(turns) - 1
    before = rig.steps
    assert rig.restart().steps - before >= len(turns), "replay looks at the clock at each pause"
    assert rig.at(1).work().status == "completed"


def test_a_cancel_and_all_that_it_causes_come_before_what_a_pause_has_left(three_to_a_turn):
    async def actor(ctx):
        async def waiter():
            with suppress(Cancelled):
                await ctx.receive("never")
            ctx.kv["waiter"] = True

        async def sleeper(name):
            ctx.kv[name] = True
            await ctx.sleep(9)

        task = ctx.task(waiter())
        for name in "abcde":
            ctx.task(sleeper(name))
        with suppress(Cancelled):
            await ctx.receive("never")
        ctx.kv["root"] = True
        task.cancel()
        await ctx.receive("never")

    rig = Rig(actor)
    rig.hurried = True
    rig.work(turns=1).at(2).cancel().work()
    assert [event.name for event in rig.events(events.KV_SET)] == [*"abc", "root", "waiter", *"de"]
    assert [event.at for event in rig.events(events.CANCEL_REQUESTED)] == [EPOCH + 2 * SECOND]


def test_a_method_that_holds_messages_is_not_paused(three_to_a_turn):
    async def broadcast(box, ctx):
        await ctx.gather(*(ctx.send(id, "a", 0) for id in "abcde"))

    rig = Entity(broadcast).call()
    assert (len(rig.events(events.SEND)), rig.events(events.PAUSED)) == (5, [])


def test_operations_that_have_yet_to_start_share_a_large_value():
    text, held = "x" * (large.LARGE - 2), []

    async def actor(ctx):
        ops = [ctx.send("bob", "a", text), ctx.send("bob", "b", text), ctx.run(work, text)]
        ops.append(ctx.run(work, "small"))
        held[:] = [op._values for op in ops]
        await ctx.gather(*ops)

    rig = start(actor)
    assert held[1][0] is held[2][0] and not held[3]
    first, second, *run = rig.events(events.SEND, events.ACTIVITY)
    assert codec.plain(first.payload) == codec.plain(second.payload) == text
    assert [event.value for event in run] == [[text], ["small"]]


def test_replay_puts_back_the_large_values_that_a_store_keeps_apart():
    async def actor(ctx):
        return [len(await ctx.receive("a")), await ctx.receive("a")]

    rig = start(actor).send("a", "x" * large.LARGE).work()
    rig.replays, chunk = False, rig.stored.chunks[-1]
    chunk.body, chunk.values = large.split(chunk.body)
    assert chunk.values and rig.restart().send("a", 0).work().result == [large.LARGE, 0]


def test_a_turn_says_how_much_a_replay_would_read():
    async def actor(ctx, text):
        await ctx.receive("a")
        await ctx.receive("a")
        ctx.continue_as_new("y" * 100)

    rig = start(actor, "").send("a", "x" * 5000).work()
    assert 5000 < rig.stored.turns[-1].size < 6000
    assert 100 < rig.send("a", 0).turn().size < 200


@pytest.fixture
def ten_at_most(monkeypatch):
    monkeypatch.setattr(op, "_MANY", 2)
    monkeypatch.setattr(incarnation, "MAX_OPERATIONS", 10)


async def in_rounds(ctx, *counts):
    for count in counts:
        await gathered(ctx, count)


def test_the_limit_on_operations_is_for_each_input(ten_at_most):
    rig = Rig(in_rounds, 8, 8, 9).work().at(1).work()
    assert (rig.stored.row.status, len(rig.events(events.TIMER))) == ("running", 16)
    rig.at(2).work()  # The gather itself is the tenth.
    assert (rig.stored.row.status, type(rig.fault)) == ("stalled", LimitError)
    assert f"made 10 operations without waiting for any at {__file__}" in str(rig.fault)


def test_replay_has_no_limit_on_operations(request):
    rig = Rig(gathered, 20).work()
    request.getfixturevalue("ten_at_most")
    assert rig.evict().at(1).work().stored.row.status == "completed"


def test_calls_that_are_made_together_get_ids_of_their_own():
    async def actor(ctx):
        await ctx.gather(*(ctx.call("other") for _ in range(3)))

    assert len({event.detail["id"] for event in Rig(actor).work().events(events.CALL)}) == 3
