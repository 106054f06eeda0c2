"""An operation that lacks its `await` is reported, and one that an error cut off is not."""

from contextlib import suppress

import pytest
from engine.rig import start, work

from perdure import Cancelled, Fail, Limits, PayloadError, UsageError


@pytest.mark.parametrize(
    "forget",
    [
        lambda ctx: ctx.sleep(1),
        lambda ctx: ctx.run(work),
        lambda ctx: ctx.send("bob", "q", 1),
        lambda ctx: ctx.spawn("kid"),
        lambda ctx: ctx.race(ctx.receive("a")),
    ],
)
def test_an_operation_that_is_never_started_is_a_forgotten_await(forget):
    async def actor(ctx):
        await ctx.receive("a")
        forget(ctx)
        await ctx.receive("a")

    rig = start(actor).send("a", 1).work()
    assert (rig.status, rig.unread) == ("stalled", [1])
    assert "test_forgotten_awaits.py:" in rig.error.message
    assert "(`lambda ctx: ctx." in rig.error.message
    assert "was never started. Put `await` before it" in rig.error.message


def test_a_forgotten_await_stalls_a_loop_that_never_blocks():
    rounds = []

    async def actor(ctx):
        for _ in range(100):
            rounds.append(ctx.sleep(1) is None)

    assert (start(actor).status, len(rounds)) == ("stalled", 1)


def test_a_forgotten_gather_closes_its_coroutines():
    closed = []

    async def actor(ctx):
        async def branch(): ...

        ctx.gather(coroutine := branch())
        closed.append(coroutine.cr_frame is None)

    assert (start(actor).status, closed) == ("stalled", [True])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ctx: ctx.run(work, object()),
        lambda ctx: ctx.run(work, "x" * 200),
        lambda ctx: ctx.call("kid", object()),
        lambda ctx: ctx.send("bob", "q", object()),
        lambda ctx: 5,
    ],
)
def test_an_operation_that_an_error_kept_from_starting_is_not_forgotten(mistake):
    async def actor(ctx):
        with suppress(PayloadError, UsageError):
            await ctx.gather(ctx.sleep(1), mistake(ctx))
        with suppress(PayloadError, UsageError):
            await ctx.gather(mistake(ctx), ctx.sleep(1))
        timer = ctx.sleep(1)
        with suppress(PayloadError, UsageError):
            await ctx.gather(mistake(ctx), timer)
        del timer

    assert start(actor, limits=Limits(payload=100)).status == "completed"


def test_nor_is_one_that_a_failing_actor_leaves_behind():
    async def actor(ctx):
        timer = ctx.sleep(1)
        if await ctx.receive("a"):
            raise Fail("no")
        await timer

    assert start(actor).send("a", 1).work().status == "failed"


def test_nor_is_one_that_was_made_before_a_cancel_or_given_to_a_branch_that_never_ran():
    async def actor(ctx):
        async def later(op):
            await op

        async def at_once(): ...

        await ctx.race(at_once(), later(ctx.sleep(1)))
        with suppress(Cancelled):
            await ctx.gather(ctx.sleep(1), await ctx.receive("never"))

    assert start(actor).cancel().work().status == "completed"


@pytest.mark.parametrize(
    "start_something",
    [
        lambda ctx: ctx.run(work, 1),
        lambda ctx: ctx.call("kid"),
        lambda ctx: ctx.send("bob", "q", 1),
    ],
)
def test_a_call_that_succeeds_does_not_excuse_a_forgotten_one(start_something):
    async def actor(ctx):
        forgotten = ctx.sleep(1)
        ctx.task(start_something(ctx))
        del forgotten

    assert "was never started" in start(actor).error.message


@pytest.mark.parametrize(
    "use",
    [
        lambda op: op.upper(),
        lambda op: op + 1,
        lambda op: op["key"],
        lambda op: 1 if op else 2,
        lambda op: f"{op}",
        lambda op: [first for first, _ in [op]],
    ],
)
def test_an_operation_that_is_used_as_its_value_says_to_await_it(use):
    async def actor(ctx):
        use(ctx.receive("a"))

    message = start(actor).error.message
    assert message.startswith("an operation was used as if it were its value at ")
    assert "(`lambda op: " in message


def test_an_operation_that_is_still_unstarted_at_the_return_is_forgotten():
    async def actor(ctx):
        _timer = ctx.sleep(1)

    assert "(`_timer = ctx.sleep(1)`) was never started" in start(actor).error.message


def test_operations_that_the_actor_s_own_error_cuts_off_are_not():
    async def actor(ctx):
        with suppress(KeyError):
            await ctx.gather(*[ctx.run(work, {"a": 1}[key]) for key in "ab"])

    assert start(actor).status == "completed"


def test_a_signal_wait_that_is_a_whole_statement_is_warned_of_once(caplog):
    async def actor(ctx):
        unused = ctx.wait_signal("kept")
        del unused
        ctx.wait_signal("slip")
        try:
            await ctx.receive("a")
        finally:
            await ctx.receive("a")

    rig = start(actor)
    [warning] = caplog.messages
    assert '(`ctx.wait_signal("slip")`) was never started' in warning
    assert rig.restart().send("a", 1, 2).work().status == "completed"
    assert caplog.messages == [warning]


def test_an_unrelated_handler_or_a_count_excuses_no_forgotten_await():
    async def with_a_handler(ctx):
        sent = []
        sent.append(ctx.run(work))
        with suppress(KeyError):
            await ctx.receive("a")

    async def with_a_count(ctx):
        ops = [ctx.run(work), ctx.run(work)]
        await ctx.receive("a" * (len(ops) - 1))

    for actor in (with_a_handler, with_a_count):
        assert "was never started" in start(actor).send("a", 1).work().error.message
