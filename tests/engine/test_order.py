"""Which input comes first, and when a turn is needed."""

from datetime import timedelta

import pytest
from engine.rig import EPOCH, Rig, seconds, start, work

from perdure.journal import events, writes


async def message_or_timer(ctx, timer_first: bool = False):
    branches = [ctx.receive("a"), ctx.sleep(10)]
    return (await ctx.race(*branches[:: -1 if timer_first else 1]))[1]


@pytest.mark.parametrize(("sent", "winner"), [(9.999999, "hi"), (10.000001, None)])
def test_a_timer_waits_until_the_store_has_no_earlier_message(sent, winner):
    rig = start(message_or_timer)
    rig.remote = True
    assert rig.at(sent).send("a", "hi").at(60).work().result == winner


def test_at_the_deadline_itself_the_first_listed_wins():
    async def result_or_timer(ctx, timer_first: bool):
        branches = [ctx.run(work), ctx.sleep(10)]
        return (await ctx.race(*branches[:: -1 if timer_first else 1]))[1]

    for timer_first, winner in ((False, "hi"), (True, None)):
        assert start(message_or_timer, timer_first).at(10).send("a", "hi").work().result == winner
        assert start(result_or_timer, timer_first).at(10).finish("hi").work().result == winner


def test_at_one_time_the_order_of_arrival_decides():
    async def actor(ctx):
        first, second = ctx.task(ctx.run(work)), ctx.task(ctx.run(work))
        await ctx.gather(first, second)
        return [
            await ctx.race(first, second),
            await ctx.race(first, ctx.receive("early")),
            await ctx.race(ctx.receive("late"), first),
            await ctx.race(ctx.gather(ctx.receive("later")), ctx.gather(ctx.receive("late"))),
        ]

    rig = start(actor).send("early", 0).finish(2, op=2).finish(1).send("late", 3).send("later", 4)
    assert rig.work().result == [[1, 2], [1, 0], [1, 1], [1, [3]]]


def test_a_message_that_completes_two_branches_goes_to_the_first_listed():
    async def actor(ctx):
        return [
            await ctx.race(ctx.gather(ctx.receive("a")), ctx.receive("a")),
            await ctx.race(ctx.receive("a"), ctx.gather(ctx.receive("a"))),
            await ctx.race(ctx.gather(ctx.receive("a")), ctx.gather(ctx.receive("a"))),
        ]

    assert start(actor).send("a", 1, 2, 3).work().result == [[0, [1]], [0, 2], [0, [3]]]


def test_a_finished_task_ties_with_a_zero_timer_and_follows_the_mail_before_it():
    async def actor(ctx):
        task = ctx.task(ctx.run(work))
        await task
        races = [(task, ctx.sleep(0)), (ctx.sleep(0), task), (task, ctx.receive("a"))]
        return [(await ctx.race(*branches))[0] for branches in races]

    assert start(actor).at(1).send("a", 1).finish(direct=True).work().result == [0, 0, 1]


def test_a_finished_task_does_not_win_before_the_store_has_shown_earlier_mail():
    async def actor(ctx):
        task = ctx.task(ctx.run(work))
        await task
        return await ctx.race(task, ctx.receive("a"))

    rig = start(actor)
    rig.remote = True
    assert rig.at(1).send("a", 1).at(2).finish(direct=True).work().result == [1, 1]


def test_sleeps_never_end_early_and_count_from_the_present_event():
    async def actor(ctx):
        times = []
        for duration in (1, timedelta(seconds=2), -5):
            await ctx.sleep(duration)
            times.append(seconds(ctx))
        await ctx.sleep_until(ctx.now() + timedelta(seconds=1))
        return [*times, seconds(ctx)]

    rig = start(actor).at(0.999999).work()
    assert (rig.kinds(), rig.stored.row.wake) == ([events.TIMER], EPOCH + 1_000_000)
    assert rig.at(5).work().at(6.9).restart().at(7).work().at(8).work().result == [5, 7, 7, 8]
    deadlines = [(event.detail - EPOCH) / 1e6 for event in rig.events(events.TIMER)]
    assert deadlines == [1, 7, 7, 8]


def test_a_timer_fires_at_its_deadline_even_if_the_worker_s_clock_has_gone_back():
    async def actor(ctx):
        await ctx.sleep(5)
        return seconds(ctx)

    rig = start(actor)
    rig.at(5).turn()
    rig.at(4).turn()
    assert rig.result == 5


def test_timers_that_lose_do_not_pile_up_or_disturb_the_others():
    async def actor(ctx):
        for number in range(400):
            task = ctx.task(ctx.sleep(1 + ctx.random.random()))
            if number % 20:
                task.cancel()
        await ctx.receive("never")

    rig = start(actor)
    assert rig.sizes() < 140
    fired = [event.arrived for event in rig.at(2).work().events(events.FIRED)]
    assert (len(fired), fired) == (20, sorted(fired))


def test_an_uncontested_result_of_this_worker_s_costs_one_commit_and_no_mail():
    async def actor(ctx):
        await ctx.race(ctx.receive("a"), ctx.sleep(1), ctx.run(work.options(on_cancel="abandon")))
        async with ctx.timeout(60):
            _, first = await ctx.race(ctx.run(work), ctx.sleep(30))
            return first, await ctx.gather(ctx.run(work), ctx.run(work)), seconds(ctx)

    rig = start(actor).at(1).work()
    del rig.stored.jobs[4]
    turns = len(rig.stored.turns)
    rig.finish(1, direct=True).work().at(0.5)
    second, third = rig.stored.jobs
    rig.finish(3, op=third, direct=True).finish(2, op=second, direct=True).work()
    assert (rig.result, rig.stored.row.last, rig.stored.jobs) == ([1, [2, 3], 1], 0, {})
    assert len(rig.stored.turns) == turns + 2
    assert [event.value for event in rig.events(events.RESULT)] == [1, 3, 2]


def test_a_stored_result_that_has_been_applied_contests_nothing():
    async def actor(ctx):
        await ctx.gather(ctx.run(work), ctx.run(work))

    rig = start(actor).finish()
    rig.hurried = True
    rig.turn()
    assert (rig.finish(direct=True).work().status, rig.stored.row.last) == ("completed", 1)


def test_results_that_wait_for_a_later_turn_keep_their_order():
    async def actor(ctx):
        await ctx.gather(*[ctx.run(work) for _ in range(4)])

    rig = start(actor)
    rig.hurried = True
    for op in (3, 1, 4, 2):
        rig.finish(op=op, direct=True)
    assert [event.op for event in rig.work().events(events.RESULT)] == [3, 1, 4, 2]


@pytest.mark.parametrize(
    ("rival", "arrive"),
    [
        (lambda ctx: ctx.receive("a"), lambda rig: rig.send("a", 0)),
        (lambda ctx: ctx.gather(ctx.receive("a")), lambda rig: rig.send("a", 0)),
        (lambda ctx: ctx.run(work), lambda rig: rig.finish()),
        (lambda ctx: ctx.sleep(2), lambda rig: None),
    ],
)
def test_a_result_of_this_worker_s_does_not_overtake_what_it_has_not_heard_of(rival, arrive):
    async def actor(ctx):
        return (await ctx.race(rival(ctx), ctx.run(work)))[0]

    rig = start(actor)
    rig.remote = True
    arrive(rig.at(1))
    assert rig.at(2).finish(op=list(rig.stored.jobs)[-1], direct=True).work().result == 0


def test_a_result_of_this_worker_s_does_not_overtake_a_stored_one_or_a_cancel():
    async def actor(ctx):
        await ctx.gather(ctx.run(work), ctx.run(work))

    rig = start(actor).finish(op=2).finish(op=1, direct=True).work()
    assert [event.op for event in rig.events(events.RESULT)] == [2, 1]
    rig = start(actor).cancel().finish(op=1, direct=True).work()
    assert rig.kinds()[2] == events.CANCEL_REQUESTED


@pytest.mark.parametrize("direct", [False, True])
def test_a_result_for_an_earlier_incarnation_or_an_abandoned_activity_is_ignored(direct):
    async def actor(ctx):
        if ctx.incarnation == 1:
            ctx.continue_as_new()
        task = ctx.task(ctx.run(work.options(on_cancel="abandon")))
        result = ctx.task(ctx.run(work))
        task.cancel()
        return await result

    rig = start(actor).finish("old", op=2, incarnation=1, direct=direct)
    rig.finish("abandoned", op=1, direct=direct).work()
    assert (rig.status, rig.stored.newest()) == ("running", {})
    assert rig.finish("new", direct=direct).work().result == "new"


def test_a_busy_actor_s_turns_are_bounded():
    async def actor(ctx):
        for _ in range(4500):
            await ctx.receive("a")

    rig = start(actor).send("a", *[0] * 4500).work()
    assert [turn.read for turn in rig.stored.turns] == [0, 4001, 499]


def test_a_long_replay_gives_way_and_goes_on():
    async def actor(ctx):
        return sum([await ctx.receive("a") for _ in range(501)])

    rig = start(actor).send("a", *[1] * 500).work()
    steps, turns = rig.steps, len(rig.stored.turns)
    assert rig.restart().steps == steps + 1
    rig.hurried = True
    assert (rig.restart().steps, len(rig.stored.turns)) == (steps + 4, turns)
    assert rig.send("a", 1).work().result == 501


def test_mail_that_nobody_reads_costs_no_commit_until_eviction():
    rig = start(message_or_timer).send("other", 0).work()
    assert len(rig.stored.turns) == 1
    assert (rig.evict().stored.row.wake, len(rig.stored.turns)) == (EPOCH + 10_000_000, 2)
    assert len(rig.restart().evict().stored.turns) == 3
    assert len(start(message_or_timer).evict().stored.turns) == 1


def test_only_a_turn_that_gets_somewhere_clears_the_crashes():
    rig = start(message_or_timer).crash()
    rig.stored.row.crashes = 3
    rig.at(10).turn()
    assert rig.stored.row.crashes == 3
    assert rig.work().stored.row.crashes == 0

    rig = start(message_or_timer).crash().send("a", 1)
    rig.stored.row.crashes = 3
    assert rig.turn(force=True) is None  # It has only asked for its mail.

    rig = start(message_or_timer).crash()
    rig.stored.row.crashes = 3
    rig.turn(force=True)
    assert rig.stored.row.crashes == 0


def test_the_store_is_told_what_the_actor_waits_for():
    async def actor(ctx):
        done = ctx.task(ctx.run(work))
        await done
        await ctx.race(
            *(ctx.receive_many("a", limit=2), ctx.wait_signal("s"), ctx.sleep(5), ctx.run(work)),
            *(ctx.call("kid", id="k"), ctx.ask("bob", "q", 1), ctx.send("eve", "q", 1), done),
        )

    rig = start(actor).finish()
    rig.hurried = True
    rig.turn()
    assert rig.waiting == [
        *[("message", "a"), ("signal", "s"), ("timer", ""), ("activity", "work")],
        *[("child", "k"), ("reply", "bob"), ("send", "eve"), ("task", "")],
    ]
    assert rig.work().stored.turns[-1].waiting == b""
    assert rig.effects(writes.StopChild) == [writes.StopChild(7, "k")]


def test_only_so_many_waits_are_shown():
    async def actor(ctx):
        await ctx.race(*[ctx.receive(f"q{number}") for number in range(50)])

    assert len(Rig(actor).work().waiting) == 20
