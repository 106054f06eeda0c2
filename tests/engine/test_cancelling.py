"""Cancellation, timeouts, tasks and gathers, and the clean-up that an ending waits for."""

import contextvars
import inspect
from contextlib import suppress

import pytest
from engine.rig import Rig, seconds, start, work

from perdure import Cancelled, Fail, UsageError
from perdure.journal import events, writes


async def fail_after(ctx, duration, error):
    await ctx.sleep(duration)
    raise error


async def tidy(ctx, name, duration=1):
    """Waits for ever, and takes a while to clean up."""
    try:
        await ctx.receive("never")
    finally:
        await ctx.sleep(duration)
        ctx.kv[name] = seconds(ctx)


def test_cancel_jumps_the_backlog_arrives_once_and_lets_clean_up_await():
    async def actor(ctx):
        try:
            await ctx.receive("a")
        except Cancelled as cancelled:
            ctx.kv["undone"] = [cancelled.reason, await ctx.run(work)]
            raise

    rig = start(actor).send("a", 1).cancel("why").cancel("again").work()
    assert rig.status == "running"
    rig.finish("refund", direct=True).work()
    assert (rig.status, rig.stored.row.result) == ("cancelled", b'"why"')
    assert (rig.kv, rig.unread) == ({"undone": ["why", "refund"]}, [1])
    assert rig.stored.row.last == 3


def test_a_cancel_that_comes_during_the_ending_passes_to_the_next_incarnation():
    async def actor(ctx):
        if ctx.incarnation == 1:
            ctx.task(tidy(ctx, "task"))
            await ctx.sleep(1)
            ctx.continue_as_new()
        await ctx.receive("never")

    rig = start(actor).at(1).work().cancel().work().at(2).work()
    assert (rig.status, rig.stored.row.incarnation, rig.kv) == ("cancelled", 2, {"task": 2})


def test_cancellation_never_takes_the_place_of_a_value():
    async def actor(ctx):
        async def loser():
            ctx.kv["got"] = await task
            try:
                await ctx.gather(ctx.run(work), never_started := tidy(ctx, "never"))
            finally:
                ctx.kv["closed"] = inspect.getcoroutinestate(never_started)

        task = ctx.task(ctx.receive("a"))
        await ctx.race(loser(), task)

    rig = start(actor).send("a", 1).work()
    assert (rig.kv, rig.stored.jobs) == ({"got": 1, "closed": "CORO_CLOSED"}, {})


def test_a_cancelled_activity_is_waited_for_unless_it_is_abandoned():
    async def actor(ctx, how: str):
        await ctx.run(work.options(on_cancel=how))

    rig = start(actor, "wait").cancel().work()
    assert (rig.status, rig.effects(writes.StopJob)) == ("running", [writes.StopJob(1)])
    assert rig.finish("done anyway").work().status == "cancelled"
    rig = start(actor, "abandon").cancel().work()
    assert (rig.status, rig.effects(writes.StopJob)) == ("cancelled", [writes.StopJob(1, True)])


def test_nested_timeouts_each_raise_at_their_own_block():
    async def actor(ctx, outer: float, inner: float):
        notes = []
        try:
            async with ctx.timeout(outer):
                try:
                    async with ctx.timeout(inner):
                        await ctx.run(work)
                except TimeoutError as error:
                    notes.append(f"inner {error}")
                await ctx.receive("never")
        except TimeoutError as error:
            notes.append(f"outer {error}")
        return notes

    inner, outer = "inner timed out after 1 s", "outer timed out after 2 s"
    assert start(actor, 2, 1).at(1).work().finish().work().at(2).work().result == [inner, outer]
    for times in ((2, 1), (2, 3)):  # Both expire while the activity stops, and the outer wins.
        rig = start(actor, *times).at(3).work().finish().work()
        assert (rig.result, len(rig.effects(writes.StopJob))) == ([outer], 1)


def test_a_cancel_beats_a_timeout_that_is_still_stopping_its_block():
    async def actor(ctx):
        for _ in range(3):
            async with ctx.timeout(9):
                pass
        with suppress(TimeoutError):
            async with ctx.timeout(1):
                await ctx.run(work)

    assert start(actor).at(1).work().cancel().work().finish().work().status == "cancelled"
    assert start(actor).cancel().work().at(1).work().finish().work().status == "cancelled"


def test_a_timeout_works_during_clean_up_and_can_be_used_again():
    async def actor(ctx):
        timeout, notes = ctx.timeout(1), []
        with suppress(Cancelled):
            await ctx.receive("never")
        for _ in range(3):
            try:
                async with timeout:
                    notes.append(await ctx.receive("a"))
            except TimeoutError:
                notes.append("late")
        return notes

    rig = start(actor).cancel().work().at(1).work().at(1.5).send("a", 1).work().at(2).work()
    assert rig.at(2.5).work().result == ["late", 1, "late"]
    assert len(rig.events(events.DROPPED)) == 1


def test_an_error_from_the_clean_up_of_a_timeout_s_block_is_kept():
    async def actor(ctx):
        async with ctx.timeout(1):
            try:
                await ctx.receive("never")
            finally:
                raise Fail("mine")

    assert start(actor).at(1).work().error.message == "mine"


def test_a_race_returns_at_once_and_the_ending_waits_for_its_losers():
    async def actor(ctx):
        await ctx.race(tidy(ctx, "first", 2), tidy(ctx, "second"), ctx.receive("a"))
        return seconds(ctx)

    rig = start(actor).send("a", 0).work().at(1).work()
    assert rig.status == "running"
    assert (rig.at(2).work().result, rig.kv) == (0, {"first": 2, "second": 1})


def test_losers_are_cancelled_in_the_order_listed():
    async def actor(ctx):
        await ctx.race(ctx.sleep(9), ctx.run(work), ctx.receive("a"), ctx.call("kid"), ctx.sleep(8))

    dropped = start(actor).send("a", 0).work().events(events.DROPPED)
    assert [event.name for event in dropped] == ["timer", "activity", "call", "timer"]
    assert [event.op for event in dropped] == [2, 3, 5, 6]


def test_a_branch_after_one_that_wins_on_the_spot_never_starts():
    async def actor(ctx):
        async def at_once():
            return 1

        late = tidy(ctx, "never")
        return await ctx.race(at_once(), ctx.run(work), late), inspect.getcoroutinestate(late)

    rig = start(actor)
    assert (rig.result, rig.kinds()) == ([[0, 1], "CORO_CLOSED"], ["won", "completed"])


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled", "continued", "checkpoint"])
def test_every_ending_first_cancels_its_tasks_and_waits_for_their_clean_up(ending):
    async def actor(ctx, again: bool = True):
        if not again:
            return await ctx.receive("never")
        ctx.task(tidy(ctx, "task"))
        ctx.task(ctx.call("kid", id="k"))
        await ctx.receive("go")
        if ending == "failed":
            raise Fail("no")
        if ending in ("continued", "checkpoint"):
            (ctx.continue_as_new if ending == "continued" else ctx.checkpoint)(False)

    rig = start(actor)
    (rig.cancel() if ending == "cancelled" else rig.send("go", 0)).work()
    assert (rig.events(ending), rig.effects(writes.StopChild)) == ([], [writes.StopChild(1, "k")])
    kinds = rig.at(1).work().kinds()
    assert kinds[kinds.index(events.KV_SET) + 1] == ending
    assert len(rig.events(*events.TERMINAL, events.CHECKPOINT)) == 1


def test_clean_up_may_use_tasks_and_those_that_it_leaves_are_cancelled():
    async def actor(ctx):
        async def task():
            try:
                await ctx.receive("never")
            finally:
                ctx.task(tidy(ctx, "left"))
                await ctx.task(ctx.sleep(1))
                await ctx.sleep(1)
                ctx.kv["task"] = seconds(ctx)

        ctx.task(task())
        ctx.task(ctx.run(work))  # It is stopped, and nothing waits for that.
        await ctx.receive("go")

    rig = start(actor).send("go", 0).work().at(1).work().at(2).work().at(3).work()
    assert (rig.status, rig.kv) == ("completed", {"task": 2, "left": 3})


def test_tasks_are_cancelled_at_the_ending_even_while_a_loser_waits_for_one():
    async def actor(ctx):
        async def loser():
            try:
                await ctx.receive("never")
            finally:
                await task

        task = ctx.task(ctx.receive("never"))
        await ctx.race(loser(), ctx.receive("go"))

    assert start(actor).send("go", 0).work().status == "completed"


def test_tasks_start_in_order_once_their_maker_blocks():
    async def actor(ctx):
        async def note(name):
            notes.append(name)

        notes = []
        first, second, third = (ctx.task(note(name)) for name in "abc")
        second.cancel()
        notes.append("root")
        assert ctx.task(first) is first
        await ctx.gather(first, third)
        first.cancel()
        return notes, second.done(), await first

    assert start(actor).result == [["root", "a", "c"], True, None]


def test_a_task_that_is_cancelled_before_it_starts_is_closed():
    async def actor(ctx):
        coroutine = tidy(ctx, "never")
        ctx.task(coroutine).cancel()
        return inspect.getcoroutinestate(coroutine)

    assert start(actor).result == "CORO_CLOSED"


def test_a_cancelled_task_may_finish_with_a_value_and_is_cancelled_only_once():
    async def actor(ctx):
        async def stubborn():
            with suppress(Cancelled):
                await ctx.receive("never")
            return await ctx.receive("a")

        task = ctx.task(stubborn())
        for _ in range(2):
            await ctx.receive("go")
            task.cancel()
        return await task

    assert start(actor).send("go", 0, 0).send("a", 1).work().result == 1


def test_a_gather_keeps_to_its_limit_and_its_order():
    async def actor(ctx):
        runs = [ctx.run(work, number) for number in range(4)]
        return await ctx.gather(ctx.receive("a"), *runs, limit=2), await ctx.gather()

    rig = start(actor).send("a", "read")
    for op, running in ((2, [1, 2]), (3, [1, 3]), (1, [1, 4]), (4, [4])):
        assert (list(rig.work().stored.jobs), rig.unread) == (running, ["read"])
        rig.finish(op, op=op)
    assert rig.work().result == [["read", 1, 2, 3, 4], []]


def test_a_gather_of_many_branches_that_finish_on_the_spot_does_not_recurse():
    async def actor(ctx):
        async def double(number):
            return 2 * number

        return sum(await ctx.gather(*map(double, range(1500)), limit=1))

    assert start(actor).result == 1500 * 1499


def test_a_failure_in_a_gather_cancels_the_rest_and_waits_for_them():
    async def actor(ctx):
        with pytest.raises(Fail):
            branches = fail_after(ctx, 1, Fail()), tidy(ctx, "a"), tidy(ctx, "b", 2), ctx.run(work)
            await ctx.gather(*branches, limit=3)
        with pytest.raises(Fail):
            await ctx.gather(fail_after(ctx, 0, Fail()), ctx.sleep(9), ctx.receive("a"))
        return seconds(ctx)

    rig = start(actor).send("a", 1).at(1).work().at(2).work().at(3).work()
    assert (rig.result, rig.kv, rig.stored.jobs, rig.unread) == (3, {"a": 2, "b": 3}, {}, [1])


def test_a_gather_can_return_its_errors():
    async def actor(ctx):
        branches = fail_after(ctx, 1, Fail("no")), ctx.sleep(2)
        return repr(await ctx.gather(*branches, return_exceptions=True))

    assert start(actor).at(2).work().result == "[Fail('no'), None]"


def test_a_failure_that_nothing_awaits_is_logged_once(caplog):
    async def actor(ctx):
        async def fails_when_cancelled():
            try:
                await ctx.receive("never")
            finally:
                raise Fail("loser")

        task = ctx.task(fail_after(ctx, 1, Fail("task")))
        awaited = ctx.task(fail_after(ctx, 0, Fail("awaited")))
        with pytest.raises(Fail):
            await awaited
        await ctx.race(fails_when_cancelled(), ctx.sleep(2))
        with pytest.raises(TimeoutError):
            async with ctx.timeout(1):
                await ctx.gather(fail_after(ctx, 0, Fail("gather")), tidy(ctx, "slow", 2))
        stopping = ctx.task(ctx.gather(fail_after(ctx, 0, Fail("held")), tidy(ctx, "slow", 2)))
        await ctx.sleep(1)
        stopping.cancel()
        with pytest.raises(Cancelled):
            await stopping
        await task

    rig = start(actor)
    for time in range(1, 7):
        rig.at(time).work()
    live = list(caplog.records)
    rig.replay()
    assert (rig.error.message, caplog.records) == ("task", live)
    logged = [record.getMessage().rpartition(": ")[2] for record in caplog.records]
    assert logged == [f"Fail('{name}')" for name in ("task", "loser", "gather", "held")]


def test_each_branch_has_its_own_copy_of_the_context_variables():
    variable = contextvars.ContextVar("variable", default="unset")

    async def actor(ctx):
        async def branch():
            seen = variable.get()
            variable.set("branch")
            return seen

        before = variable.get()
        variable.set("root")
        return before, await ctx.gather(branch(), branch()), variable.get()

    def host():
        variable.set("host")
        return start(actor).result, variable.get()

    assert contextvars.copy_context().run(host) == (["unset", ["root", "root"], "root"], "host")


def test_only_the_root_can_start_afresh():
    async def actor(ctx):
        async def branch():
            ctx.continue_as_new()

        with pytest.raises(UsageError, match="only the actor's own function"):
            await ctx.gather(branch())

    assert start(actor).status == "completed"


@pytest.mark.parametrize("buggy", [False, True])
def test_an_ending_closes_the_coroutines_that_never_started(buggy):
    kept = []

    async def actor(ctx):
        coroutine = tidy(ctx, "never")
        kept[:] = coroutine, ctx.gather(coroutine)
        if buggy:
            raise KeyError
        ctx.continue_as_new()

    rig = Rig(actor).cancel()  # Which ends an actor that has a bug at its very start.
    rig.turn()
    assert kept[0].cr_frame is None
    assert rig.work(turns=2).status == ("cancelled" if buggy else "running")
