"""Honest code at the edges of the rules: it must end, and lose nothing."""

import gc
from contextlib import suppress

import pytest
from engine.rig import Rig, start, work

from perdure import Fail, UsageError
from perdure.journal import writes
from perdure.mailbox.groups import Group


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_g11_branches_that_never_started_do_not_hold_up_an_ending(no_collections, ending):
    async def actor(ctx):
        async def step():
            await ctx.sleep(1)

        later = ctx.gather(step(), step())
        await ctx.run(work.options(on_cancel="abandon"))
        await later

    rig = start(actor)
    if ending == "failed":
        rig.finish({"type": "E", "message": "", "traceback": ""}, outcome=writes.ERROR)
    else:
        rig.cancel()
    assert rig.work().status == ending


def test_g11_a_bad_branch_does_not_strand_those_before_it(no_collections):
    async def actor(ctx):
        async def step(): ...

        try:
            await ctx.race(step(), 5)
        except UsageError as error:
            raise Fail from error

    assert start(actor).status == "failed"


@pytest.mark.parametrize("group_first", [True, False])
def test_g3_a_read_of_another_type_cannot_bury_what_a_gather_waits_for(group_first):
    async def actor(ctx):
        branches = [ctx.gather(ctx.receive("a", int), ctx.receive("a", int)), ctx.receive("a", str)]
        with pytest.raises(UsageError, match="another type"):
            await ctx.race(*(branches if group_first else branches[::-1]))
        return await ctx.receive_many("a", limit=9)

    rig = Rig(actor).send("a", 1, 2).work()
    assert (rig.result, rig.dead) == ([1, 2], [])


def test_a_batch_stops_at_a_message_that_an_older_read_wants():
    async def actor(ctx):
        async def number():
            return await ctx.receive("a", int)

        older = ctx.task(number())
        await ctx.sleep(0)
        return await ctx.receive_many("a", limit=9), await older

    assert start(actor).send("a", "s", 1).work().result == [["s"], 1]


def test_idle_gathers_cost_nothing_for_other_messages(monkeypatch):
    async def actor(ctx):
        async def pair(n):
            await ctx.gather(ctx.receive(f"x{n}"), ctx.receive(f"y{n}"))

        for n in range(20):
            ctx.task(pair(n))
        while True:
            await ctx.receive("a")

    rig, looks, look = start(actor), [], Group.completed_at
    monkeypatch.setattr(Group, "completed_at", lambda *args: looks.append(1) or look(*args))
    assert rig.send("a", *range(50)).work().unread == []
    assert not looks


def test_g10_keys_stay_in_order_as_they_come_and_go_even_inside_a_loop():
    async def actor(ctx):
        ctx.kv.update(b=1, d=1)
        first, seen = next(iter(ctx.kv)), []
        ctx.kv["a"] = 1
        for key in ctx.kv:
            seen.append(key)
            ctx.kv[key + "x"] = 1
            del ctx.kv[key]
        ctx.kv["c"] = 1
        return first, seen, list(ctx.kv), ctx.kv.popitem()[0], list(ctx.kv)

    expected = ["b", ["a", "b", "d"], ["ax", "bx", "c", "dx"], "ax", ["bx", "c", "dx"]]
    assert start(actor).result == expected


@pytest.mark.parametrize("outage", [0.02, 1000])
def test_g4_a_wait_that_follows_a_timeout_at_once_leaves_no_gap(outage):
    async def actor(ctx):
        await ctx.race(ctx.wait_signal("s"), ctx.sleep(1))
        return await ctx.wait_signal("s")

    rig = start(actor).at(1.01).signal("s", "yes").at(1 + outage).work()
    assert (rig.result, rig.dead) == ("yes", [])


def test_g4_the_names_that_are_carried_are_those_that_timed_out_last(monkeypatch):
    monkeypatch.setattr("perdure.mailbox.waits.CARRIED_TIMEOUTS", 1)

    async def actor(ctx, first=True):
        if first:
            for name in "aba":
                await ctx.race(ctx.wait_signal(name), ctx.sleep(0))
            ctx.continue_as_new(False)
        await ctx.receive("never")

    assert start(actor).at(1).signal("a", "late").work().dead == ["late"]


def test_an_operation_that_a_caught_exception_left_behind_is_no_forgotten_await():
    async def actor(ctx):
        async def helper():
            op = ctx.run(work)
            int("x")
            await op

        with suppress(ValueError):
            await helper()
        try:  # noqa: SIM105
            await helper()
        except ValueError:
            pass

    assert start(actor).status == "completed"


def test_cancel_ends_an_actor_that_cannot_start():
    async def actor(ctx):
        raise KeyError

    rig = start(actor)
    assert rig.status == "stalled"
    assert rig.cancel("enough").restart().work().status == "cancelled"
    assert not rig.events("started")


def test_g12_a_task_s_cancellation_does_not_end_the_actor():
    async def actor(ctx):
        task = ctx.task(ctx.sleep(1))
        task.cancel()
        await task

    rig = start(actor)
    assert rig.status == "stalled"
    assert "nobody cancelled the actor" in rig.error.message


@pytest.mark.parametrize(("messages", "held"), [(0, False), (1, True), (31, True), (32, False)])
def test_a_turn_can_wait_only_while_it_is_short(messages, held):
    async def actor(ctx):
        while True:
            await ctx.receive("a")

    rig = start(actor)
    activation = rig._activation
    if messages:
        rig.send("a", *range(messages))._hear(rig.stored.row.last)
    activation.step(lambda: rig.now, rig.now)
    assert activation.can_defer(rig.now) is held
