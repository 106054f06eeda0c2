"""What an actor costs, counted in lines run and objects kept rather than timed."""

import gc
import sys

import pytest
from engine.rig import Rig, start, work

from perdure import Limits


@pytest.fixture(autouse=True)
def no_collections():
    """A collection would run the finalisers of other tests' leftovers, and be counted."""
    gc.disable()
    yield
    gc.enable()


def lines_run(function):
    count, outer = 0, sys.gettrace()

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    function()  # The first call fills caches.
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(outer)
    return count


@pytest.mark.parametrize(
    "branch",
    [
        lambda ctx, number: ctx.sleep(1 + number / 1000),
        lambda ctx, number: ctx.receive("a"),
        lambda ctx, number: ctx.receive(f"q{number}"),
        lambda ctx, number: ctx.wait_signal("s"),
        lambda ctx, number: ctx.task(ctx.run(work)),
    ],
)
def test_a_gather_costs_in_proportion_to_its_width(branch):
    async def actor(ctx, width: int):
        await ctx.gather(*[branch(ctx, number) for number in range(width)])

    def run(width):
        rig = start(actor, width)
        for number in range(width):
            rig.send("a", 0).send(f"q{number}", 0)
            (rig.finish() if rig.stored.jobs else rig).work()
        assert rig.signal("s").at(2).work().status == "completed"

    assert lines_run(lambda: start(actor, 600)) < 3.2 * lines_run(lambda: start(actor, 200))
    assert lines_run(lambda: run(120)) < 3.2 * lines_run(lambda: run(40))


def test_continuing_as_new_costs_the_same_whatever_the_backlog():
    async def actor(ctx):
        await ctx.receive("go")
        ctx.continue_as_new()

    def cost(backlog):
        rig = start(actor)
        for _ in range(backlog):
            rig.send("a", 0)
        lines = lines_run(lambda: rig.send("go", 0).work())
        assert (rig.stored.row.incarnation, len(rig.unread)) == (3, backlog)
        return lines

    assert cost(1) == cost(500)


def test_the_order_of_the_kv_is_not_copied_for_each_write_or_searched_for_each_deletion():
    async def actor(ctx):
        for number in range(50):
            ctx.kv[str(number)] = next(iter(ctx.kv), None)
        ctx.kv.clear()

    def note(frame, event, function):
        if event == "c_call" and frame.f_globals["__name__"] == "perdure.engine.kv":
            calls.append(function.__name__)

    calls = []
    sys.setprofile(note)
    try:
        start(actor)
    finally:
        sys.setprofile(None)
    counts = [calls.count(name) for name in ("insort_right", "copy", "bisect_left")]
    assert counts == [50, 0, 0]


def test_an_actor_that_has_ended_is_freed_without_a_collection():
    async def actor(ctx):
        async def at_once(): ...

        await ctx.gather(at_once())
        await ctx.gather(ctx.sleep(0), ctx.receive("a"))
        await ctx.race(ctx.sleep(0), ctx.receive("b"))

    rig = Rig(actor).send("a", 0)
    gc.collect(0)
    assert (rig.work().status, gc.collect(0)) == ("completed", 0)


def test_nothing_piles_up_in_an_actor_that_goes_on_and_on():
    async def actor(ctx):
        async def loser():
            await ctx.receive("never")

        async def at_once(): ...

        while True:
            await ctx.race(at_once(), loser())
            await ctx.race(ctx.gather(ctx.receive(str(ctx.uuid()))), ctx.sleep(0))
            task = ctx.task(ctx.gather(ctx.sleep(0)))
            await task
            await ctx.race(task, ctx.wait_signal("s"), loser())
            request, _ = await ctx.gather(ctx.receive_request("a"), ctx.try_receive("b"))
            request.reply()

    rig = Rig(actor).send("a", 0, ticket="t").work()
    first = rig.sizes()
    for _ in range(5):
        rig.send("a", 0, ticket="t").work()
    assert rig.sizes() == first


def crowded(actor, **options):
    rig = start(actor, **options)
    rig.crowded = True
    return rig


def test_under_load_inputs_that_only_change_the_actor_share_a_turn():
    async def actor(ctx):
        while True:
            ctx.kv["last"] = await ctx.race(ctx.receive("a"), ctx.sleep(1))

    rig = crowded(actor)
    for number in range(3):
        rig.send("a", number).work()
    assert (len(rig.stored.turns), rig.kv) == (1, {})
    assert (len(rig.flush().stored.turns), rig.kv) == (2, {"last": [0, 2]})
    assert len(rig.send("a", 3).work().at(1).turn().chunk) > 0  # It needs the store's time.


def test_only_so_many_events_are_held_and_none_when_the_mailbox_is_half_full():
    async def actor(ctx):
        while True:
            await ctx.receive("a")

    rig = crowded(actor)
    assert rig.send("other", 0).turn() is None
    assert rig.send("a", *range(31)).work().stored.row.unread == 32
    assert rig.send("a", 31).work().stored.row.unread == 1
    rig = crowded(actor, limits=Limits(unread=4))
    assert rig.send("a", 0).work().unread == [0]
    assert rig.send("a", 1).work().unread == []


@pytest.mark.parametrize(
    "act",
    [
        lambda ctx, task: ctx.task(ctx.send("bob", "q", 1)),
        lambda ctx, task: task.cancel(),
        lambda ctx, task: ctx.continue_as_new(),
    ],
)
def test_a_turn_that_other_work_waits_for_is_never_held(act):
    async def actor(ctx):
        task = ctx.task(ctx.run(work))
        await ctx.receive("a")
        act(ctx, task)
        await ctx.receive("never")

    assert crowded(actor).send("a", 0).turn().read == 1
