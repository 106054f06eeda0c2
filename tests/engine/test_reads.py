"""Queues, signals and requests, beyond what the small programs cover."""

import pytest
from engine.rig import NO_ROOM, Rig, seconds, start, work

from perdure import Cancelled, Fail, Limits, PayloadError, UsageError
from perdure.journal import codec, events, writes


def test_a_message_that_fits_no_read_is_a_dead_letter_and_its_asker_is_told():
    async def actor(ctx):
        return await ctx.receive("a", int)

    rig = start(actor).send("a", "one", ticket="t").send("a", "two", 3).work()
    assert (rig.result, rig.dead) == (3, ["one", "two"])
    assert rig.stored.dead[0].reason.startswith(b"it fits no open read: ")
    [reply] = rig.effects(writes.Reply)
    assert (reply.ticket, reply.outcome) == ("t", writes.NO_REPLY)
    assert codec.plain(reply.body) == rig.stored.dead[0].reason.decode()


def test_each_message_goes_to_the_oldest_read_of_its_type():
    async def actor(ctx):
        first = await ctx.race(ctx.receive("a", int), ctx.receive("a", str), ctx.receive("a"))
        return first, await ctx.gather(ctx.receive("a", int), ctx.receive("a", str))

    rig = start(actor).send("a", "x", None, "y", "z", 1, 2).work()
    assert (rig.result, rig.dead, rig.unread) == ([[1, "x"], [1, "y"]], [None, "z"], [2])


def test_receive_many_takes_what_is_there_up_to_its_limit_or_a_misfit():
    async def actor(ctx):
        return [await ctx.receive_many("a", int, limit=3) for _ in range(3)]

    rig = Rig(actor)
    rig.page = 1
    rig.send("a", 1).send("a", 2).send("a", 3, 4, "x", 5).work()
    assert (rig.result, rig.dead) == ([[1, 2, 3], [4], [5]], ["x"])


def test_receive_many_fetches_no_more_than_it_needs():
    async def actor(ctx):
        return await ctx.receive_many("a", limit=2)

    rig = Rig(actor)
    rig.page = 1
    assert rig.send("a", 1).send("a", 2).send("a", 3).work().result == [1, 2]
    assert rig.fetches == 2


def test_receive_many_stops_at_eight_mebibytes():
    async def actor(ctx):
        return len(await ctx.receive_many("a", limit=9))

    rig = Rig(actor)
    rig.page = 1
    for _ in range(3):
        rig.send("a", "x" * ((4 << 20) - 2))
    assert (rig.work().result, rig.fetches) == (2, 2)
    assert Rig(actor).send("a", *["x" * ((4 << 20) - 2)] * 3).work().result == 2


def test_equal_messages_of_a_batch_are_separate_values():
    async def actor(ctx):
        first, second = await ctx.receive_many("a", limit=2)
        return first is second

    assert start(actor).post("q:a", [b"[]"]).post("q:a", [b"[]"]).work().result is False


def test_in_a_gather_receive_many_does_not_stop_for_a_fetch():
    async def actor(ctx):
        return await ctx.gather(ctx.receive("b"), ctx.receive_many("a", limit=5))

    rig = Rig(actor)
    rig.page = 1
    rig.send("a", 1).send("a", 2).send("b", 3).work()
    assert (rig.result, rig.unread) == ([3, [1]], [2])


def test_an_empty_read_replays_as_empty_after_more_mail_has_come():
    async def actor(ctx):
        return [await ctx.try_receive("a") for _ in range(4)], await ctx.receive("a")

    rig = Rig(actor).send("a", 1, 2, 3).work().send("a", 4).restart()
    assert rig.result == [[1, 2, 3, None], 4]


@pytest.mark.parametrize("gathered", [False, True])
def test_a_read_is_not_empty_while_the_store_has_an_earlier_message(gathered):
    async def actor(ctx):
        await ctx.run(work)
        read = ctx.try_receive("a")
        return await (ctx.gather(read) if gathered else read)

    rig = start(actor)
    rig.remote = True
    rig.at(1).send("a", 1).at(2).finish(direct=True).work()
    assert rig.result == ([1] if gathered else 1)


def test_try_receive_takes_a_message_that_came_while_it_asked_the_store():
    async def actor(ctx):
        return await ctx.try_receive("a")

    rig = Rig(actor)
    rig.hurried = True
    rig.turn()
    assert rig.at(1).send("a", 1).work().result == 1


def test_try_receive_fetches_a_message_that_is_still_in_the_store():
    async def actor(ctx):
        return await ctx.race(ctx.try_receive("a"), ctx.receive("b"))

    rig = Rig(actor)
    rig.hurried = rig.remote = True
    assert rig.send("b", 1).work(turns=1).send("a", 2).work().result == [0, 2]


def test_empty_reads_at_one_time_share_one_word_from_the_store():
    async def actor(ctx):
        await ctx.receive("go")
        for _ in range(20):
            await ctx.try_receive("a")
            await ctx.gather(ctx.try_receive("a"), ctx.try_receive("b"))

    rig = start(actor).at(5).send("go", 0).at(3).work()  # The worker's clock is behind.
    assert rig.status == "completed"
    assert len(rig.stored.turns) == 3


def test_the_reads_of_a_gather_are_never_split_between_turns():
    async def actor(ctx):
        return await ctx.gather(ctx.receive("a", int), ctx.receive("a", int), ctx.receive("b"))

    rig = start(actor)
    rig.hurried = True
    rig.send("a", 1, "junk", 2).send("b", 3).work()
    assert [turn.read for turn in rig.stored.turns if turn.read] == [4]


def test_a_gather_with_a_junk_message_before_its_last_read_is_not_split_either():
    async def actor(ctx):
        return await ctx.gather(ctx.receive("a"), ctx.receive("b", int))

    rig = start(actor)
    rig.hurried = True
    rig.send("a", 1).send("b", "junk", 2).work()
    assert [turn.read for turn in rig.stored.turns if turn.read] == [3]


def test_a_read_task_shared_with_a_gather_loses_nothing():
    async def actor(ctx, gather_first: bool):
        task = ctx.task(ctx.receive("a"))
        branches = [ctx.gather(ctx.receive("b"), task, ctx.receive("c")), task]
        with pytest.raises(UsageError, match="nothing else can await it"):
            await ctx.race(*branches[:: 1 if gather_first else -1])
        return await ctx.gather(ctx.receive("b"), task, task, ctx.receive("c"))

    for gather_first in (True, False):
        rig = Rig(actor, gather_first).send("b", 1).send("a", 2).send("c", 3).work()
        assert rig.result == [1, 2, 2, 3]


def test_a_read_task_stays_open_until_its_last_waiter_leaves():
    async def actor(ctx):
        task = ctx.task(ctx.receive("a"))

        async def wait():
            return await task

        waiter = ctx.task(wait())
        await ctx.race(task, ctx.sleep(1))
        return await ctx.race(task, task), await waiter

    rig = start(actor).at(1).work().send("a", 1, 2).work()
    assert (rig.result, rig.unread) == ([[0, 1], 1], [2])


def test_a_gather_finds_its_read_task_finished_when_its_reads_open():
    async def actor(ctx, cancel: bool):
        task = ctx.task(ctx.receive("a"))

        async def meanwhile():
            await ctx.sleep(1)
            return task.cancel() if cancel else await task

        try:
            return await ctx.gather(task, meanwhile(), ctx.receive("b"))
        except Cancelled:
            return await ctx.receive("b")

    assert start(actor, False).send("a", 1).send("b", 2).at(1).work().result == [1, 1, 2]
    assert start(actor, True).send("b", 2, 3).at(1).work().result == 2


def test_cancelling_a_read_task_that_is_awaited_closes_its_read():
    async def actor(ctx):
        task = ctx.task(ctx.receive("a"))

        async def cancel():
            await ctx.sleep(1)
            task.cancel()

        ctx.task(cancel())
        with pytest.raises(Cancelled):
            await task
        return await ctx.receive("a")

    assert start(actor).at(1).work().send("a", 1).work().result == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda ctx: ctx.task(ctx.race(ctx.receive("a"), ctx.sleep(1))),
        lambda ctx: ctx.task(ctx.gather(ctx.receive("a"), ctx.sleep(1))),
        lambda ctx: ctx.gather(ctx.race(ctx.receive("a"), ctx.sleep(1)), ctx.receive("b")),
        lambda ctx: ctx.gather(ctx.gather(ctx.task(ctx.receive("a"))), ctx.sleep(1)),
        lambda ctx: ctx.gather(ctx.try_receive("a"), ctx.receive("a")),
        lambda ctx: ctx.gather(ctx.receive_many("a", limit=2), ctx.receive("a")),
    ],
)
def test_nesting_that_could_lose_a_message_is_refused(make):
    async def actor(ctx):
        with pytest.raises(TypeError, match=r"be lost|the only read"):
            make(ctx)
        return await ctx.receive("a")

    assert Rig(actor).send("a", 1).work().result == 1


def test_gathers_on_one_queue_take_turns_and_leave_it_free_for_another_type():
    async def actor(ctx):
        async def pair():
            return await ctx.gather(ctx.receive("a", int), ctx.receive("a", int))

        return await ctx.gather(pair(), pair()), await ctx.receive("a", str)

    assert start(actor).send("a", 1, 2, 3, 4, "x").work().result == [[[1, 2], [3, 4]], "x"]


def test_a_gather_goes_on_without_a_read_task_that_was_cancelled():
    async def actor(ctx):
        task = ctx.task(ctx.receive("b"))

        async def cancel():
            await ctx.sleep(1)
            task.cancel()

        ctx.task(cancel())
        return repr(await ctx.gather(ctx.receive("a"), task, return_exceptions=True))

    assert start(actor).send("a", 1).work().at(1).work().result == "[1, Cancelled('')]"


@pytest.mark.parametrize(("sent", "applied"), [(1.01, 1.025), (5, 5)])
def test_a_signal_is_heard_if_the_next_wait_opens_within_a_moment_or_as_it_comes(sent, applied):
    async def actor(ctx):
        await ctx.race(ctx.wait_signal("s"), ctx.sleep(1))
        return await ctx.wait_signal("s")

    assert start(actor).at(sent).signal("s", "yes").at(applied).work().result == "yes"


def test_refused_nesting_closes_the_coroutines_in_it():
    async def actor(ctx):
        async def branch(): ...

        first, second = branch(), branch()
        with pytest.raises(UsageError):
            ctx.task(ctx.race(first, ctx.receive("a")))
        with pytest.raises(UsageError):
            ctx.gather(second, ctx.race(ctx.receive("a")))
        return first.cr_frame, second.cr_frame

    assert start(actor).result == [None, None]


def test_a_signal_wakes_every_open_wait_that_it_fits():
    async def actor(ctx):
        tasks = [ctx.task(ctx.wait_signal("s", kind)) for kind in (str, int, int)]
        won = await ctx.race(ctx.wait_signal("s"), ctx.wait_signal("s"))
        return won, [task.done() for task in tasks], await tasks[0]

    assert start(actor).signal("s", 1).signal("s", "x").work().result == [
        [0, 1],
        [False, True, True],
        "x",
    ]


def test_an_early_signal_survives_a_race_that_is_won_on_the_spot_after_a_timer():
    async def actor(ctx):
        async def at_once():
            return "now"

        await ctx.sleep(1)
        return await ctx.race(ctx.wait_signal("s"), at_once()), await ctx.wait_signal("s")

    assert start(actor).signal("s", 1).at(1).work().result == [[1, "now"], 1]


def test_a_stale_signal_says_why_it_is_a_dead_letter():
    async def actor(ctx, again: bool = True):
        if again:
            await ctx.race(ctx.wait_signal("s"), ctx.sleep(1))
            ctx.checkpoint(False)
        await ctx.receive("go")
        return await ctx.wait_signal("s")

    rig = start(actor).at(1).work().crash().at(2).signal("s", "late").send("go", 0).work()
    assert rig.signal("s", "new").work().result == "new"
    [letter] = rig.stored.dead
    assert (letter.envelope.channel, letter.envelope.time) == ("s:s", rig.now)
    assert letter.reason.startswith(b"it came after its wait had timed out; a wait with late=True")


def test_the_actor_s_time_is_never_before_a_message_s():
    async def actor(ctx):
        times = []
        for read in (ctx.receive("a"), ctx.receive_many("a", limit=2), ctx.run(work)):
            await read
            times.append(seconds(ctx))
        await ctx.receive("b")
        return [*times, seconds(ctx)]

    rig = start(actor).send("b", 0).at(5).send("a", 1).at(6).send("a", 2).at(7).send("a", 3)
    rig.at(1).work().at(8).finish().at(2).work()
    assert rig.result == [5, 7, 8, 8]


def test_a_backlog_is_paged_in_and_never_held_whole():
    async def actor(ctx):
        await ctx.receive("go")
        return sum([await ctx.receive("a") for _ in range(300)])

    rig = start(actor)
    rig.room, rig.page = NO_ROOM, 100
    for _ in range(300):
        rig.send("a", 1)
    assert (rig.send("go", 0).work().result, rig.fetches) == (300, 3)


def test_a_sealed_message_stalls_the_actor_and_stays_unread():
    async def actor(ctx):
        await ctx.receive("a")

    rig = start(actor).post("q:a", [codec.SEALED + b"secret"]).work()
    assert (rig.status, rig.stored.row.unread) == ("stalled", 1)
    assert "payload plugin" in rig.error.message


def test_a_request_is_answered_once():
    async def actor(ctx):
        for _ in range(2):
            request = await ctx.receive_request("a", int)
            with pytest.raises(PayloadError):
                request.reply("x" * 200)
            request.reply(request.value + 1)
            with pytest.raises(UsageError, match="already been answered"):
                request.reply(0)

    rig = start(actor, limits=Limits(payload=100)).send("a", 1, ticket="t").send("a", 5).work()
    assert rig.status == "completed"
    assert rig.effects(writes.Reply) == [writes.Reply("t", writes.OK, b"2")]


def test_failing_a_request_tells_its_asker_or_buries_a_plain_message():
    async def actor(ctx):
        for _ in range(2):
            (await ctx.receive_request("a")).fail(Fail("no\0pe"))

    rig = start(actor).send("a", 1, ticket="t").at(1).send("a", 2).at(2).work()
    [reply], [letter] = rig.effects(writes.Reply), rig.stored.dead
    assert (reply.ticket, reply.outcome) == ("t", writes.ERROR)
    assert (rig.dead, letter.reason) == ([2], b"Fail: no\\0pe")
    assert (letter.envelope.channel, letter.envelope.time) == ("q:a", rig.now - 1_000_000)


def test_an_ask_that_will_get_no_reply_is_told_so():
    async def actor(ctx, again: bool = True):
        await ctx.receive("a")
        await ctx.receive_many("a", limit=2)
        await ctx.receive_request("a")
        (await ctx.receive_request("a")).reply()
        ctx.continue_as_new()

    rig = start(actor)
    for ticket in "vwxyz":
        rig.send("a", 0, ticket=ticket)
    outcomes = {r.ticket: (r.outcome, r.body) for r in rig.work().effects(writes.Reply)}
    plain = writes.NO_REPLY, b'"it was read with receive, not receive_request"'
    afresh = writes.NO_REPLY, b'"it started afresh without answering"'
    assert outcomes.pop("z")[0] == writes.OK
    assert outcomes == {"v": plain, "w": plain, "x": plain, "y": afresh}
    assert len(rig.events(events.REPLY)) == 5
