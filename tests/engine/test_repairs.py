"""What the engine notes for a repair, and how it goes on after one."""

import pytest
from engine.rig import EPOCH, Rig, seconds, start, work

from perdure import ActorNotFound, Cancelled, Fail, UsageError
from perdure.engine.mistakes import cause_of, note_origin
from perdure.journal import events, writes
from perdure.journal.failures import describe, read_origin
from perdure.journal.time import SECOND, to_datetime

# Which input was to blame


def raised_at(input, error, *, cause=None, context=None):
    note_origin(error, input)
    error.__cause__, error.__context__ = cause, context
    return error


def declared(error):
    error._perdure_outcome = True
    return error


@pytest.mark.parametrize(
    ("failure", "input"),
    [
        (Fail(), 9),
        (raised_at(5, Fail(), context=raised_at(3, KeyError())), 3),
        (raised_at(5, Fail(), cause=raised_at(4, KeyError()), context=raised_at(3, KeyError())), 4),
        (ExceptionGroup("", [raised_at(4, Fail()), raised_at(6, Fail())]), 4),
        *(
            (raised_at(5, outcome, context=raised_at(3, KeyError())), 5)
            for outcome in (ActorNotFound("bob"), Cancelled(), declared(KeyError()))
        ),
    ],
)
def test_a_failure_goes_back_through_its_causes_as_far_as_other_work_s_error(failure, input):
    assert cause_of(failure, 9) == input


def test_causes_may_form_a_circle():
    first = raised_at(3, KeyError())
    first.__context__ = second = raised_at(5, Fail(), context=first)
    assert cause_of(second, 9) == 3


def test_a_failure_that_waited_for_other_branches_names_its_own_input():
    async def actor(ctx):
        await ctx.gather(ctx.run(work), ctx.run(work))

    rig = start(actor).finish(describe("Broken", ""), outcome=writes.ERROR).work()
    [failed] = rig.finish(b"", outcome=writes.CANCELLED).work().events(events.FAILED)
    assert failed.detail == 2


@pytest.mark.parametrize("bug", [KeyError, UsageError])
@pytest.mark.parametrize(("cleans_up", "origin"), [(False, None), (True, 2)])
def test_a_stall_names_the_input_of_its_bug_if_the_journal_has_gone_on(bug, cleans_up, origin):
    async def actor(ctx):
        try:
            await ctx.receive("a")
            raise bug("wrong")
        finally:
            if cleans_up:
                await ctx.receive("a")

    rig = start(actor).send("a", 1, 2).work()
    assert (rig.status, read_origin(rig.stored.row.result)) == ("stalled", origin)


def test_a_bug_in_replay_names_its_stored_input():
    async def old(ctx):
        await ctx.receive("a")
        await ctx.receive("a")

    async def new(ctx):
        raise KeyError(await ctx.receive("a"))

    rig = start(old).send("a", 1).work().deploy(new).restart()
    assert (rig.status, read_origin(rig.stored.row.result)) == ("stalled", 2)


# Going on


async def twice(ctx):
    return [await ctx.run(work), await ctx.run(work)]


@pytest.mark.parametrize("keep", [0, 2])
def test_abandoned_events_are_skipped_and_their_numbers_never_return(keep):
    rig = start(twice).finish("abandoned").work()
    rig.go_back(events.REWOUND, keep, ops=7)
    rig.finish("first", op=1 if keep else 8).work()
    assert rig._activation.buffer.count == len(rig.events())
    assert rig.finish("second", op=8 if keep else 9).work().result == ["first", "second"]


async def in_a_timeout(ctx):
    with pytest.raises(TimeoutError):
        async with ctx.timeout(100):
            await ctx.receive("never")


LIMITS = {
    "timeout": (in_a_timeout, 150),
    "race": (lambda ctx: ctx.race(ctx.receive("never"), ctx.sleep(100)), 150),
    "sleep": (lambda ctx: ctx.sleep(100), 100),
    "moment": (
        lambda ctx: ctx.race(
            ctx.receive("never"), ctx.sleep_until(to_datetime(EPOCH + 100 * SECOND))
        ),
        100,
    ),
}


@pytest.mark.parametrize("repair", events.CUTS)
@pytest.mark.parametrize("limit", LIMITS)
def test_only_a_retry_restarts_timers_and_only_those_that_limit_work(repair, limit):
    wait, after_retry = LIMITS[limit]

    async def actor(ctx):
        await wait(ctx)
        return seconds(ctx)

    rig = Rig(actor).work().at(50).go_back(repair, keep=2)
    assert rig.at(100).work().at(150).work().result == (
        after_retry if repair == events.RETRIED else 100
    )
