"""Changed code against an old journal; decisions that replay repeats; and quiet eviction."""

import logging
from contextlib import suppress
from dataclasses import replace

import pytest
from engine.rig import Rig, start, work

from perdure import Actor, Fail, LimitError, Limits, PayloadError
from perdure.journal import events
from perdure.journal.rows import Chunk


def mismatch(old, new, *feed):
    """The message with which `new` stalls on the journal of `old`, which it leaves alone."""
    rig = start(old)
    for give in feed:
        give(rig).work()
    before = list(rig.stored.chunks)
    error = rig.deploy(new).restart().error
    assert (error.type, rig.stored.chunks) == ("JournalMismatch", before)
    assert rig.deploy(old).restart().status == "running"
    return error.message


def awaiting(make):
    async def actor(ctx):
        await make(ctx)
        await ctx.receive("never")

    return actor


@pytest.mark.parametrize(
    ("old", "new", "recorded", "given"),
    [
        (
            lambda ctx: ctx.run(work, 1),
            lambda ctx: ctx.run(work, 2),
            "activity 'work' with [1] (operation 1)",
            "activity 'work' with [2] (operation 1)",
        ),
        (
            lambda ctx: ctx.sleep(1),
            lambda ctx: ctx.sleep(2),
            "timer until 1970-01-01T00:16:41+00:00 (operation 1)",
            "timer until 1970-01-01T00:16:42+00:00 (operation 1)",
        ),
        (
            lambda ctx: ctx.send("bob", "q", 1),
            lambda ctx: ctx.send("eve", "q", 1),
            "send 'q:q' 'bob' with 1 (operation 1)",
            "send 'q:q' 'eve' with 1 (operation 1)",
        ),
        (
            lambda ctx: ctx.send("bob", "q", 1),
            lambda ctx: ctx.signal("bob", "q", 1),
            "send 'q:q' 'bob' with 1 (operation 1)",
            "send 's:q' 'bob' with 1 (operation 1)",
        ),
        (lambda ctx: ctx.receive("a"), lambda ctx: ctx.sleep(1), "nothing more", "timer"),
        (lambda ctx: ctx.run(work, "x" * 196), lambda ctx: ctx.sleep(1), "xx'] (oper", "timer"),
        (lambda ctx: ctx.run(work, "x" * 900), lambda ctx: ctx.sleep(1), "xx... (oper", "timer"),
    ],
)
def test_a_changed_command_is_reported_with_its_position_both_sides_and_the_line(
    old, new, recorded, given
):
    message = mismatch(awaiting(old), awaiting(new))
    journal, _, code = message.partition(", but the code gives ")
    assert journal.startswith("at event 3 the journal has ")
    assert (recorded in journal, code.startswith(given)) == (True, True)
    assert "(`await make(ctx)`). Restore the old code" in code


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (lambda ctx: ctx.receive("a"), lambda ctx: ctx.receive("b"), "the code reads 'b' instead"),
        (lambda ctx: ctx.receive("a"), lambda ctx: ctx.receive("a", str), "it no longer fits"),
        (lambda ctx: ctx.receive("a"), lambda ctx: ctx.wait_signal("a"), "waits for signal a at"),
        (lambda ctx: ctx.wait_signal("s"), lambda ctx: ctx.wait_signal("t"), "does not fit the"),
        (lambda ctx: ctx.wait_signal("s"), lambda ctx: ctx.wait_signal("s", str), "does not fit"),
        (
            lambda ctx: ctx.receive_many("a", limit=2),
            lambda ctx: ctx.receive_many("a", str, limit=2),
            "it no longer fits",
        ),
        (lambda ctx: ctx.sleep(1), lambda ctx: ctx.receive("a"), "the code waits for message a"),
    ],
)
def test_an_input_that_the_code_no_longer_waits_for_is_reported(old, new, problem):
    message = mismatch(awaiting(old), awaiting(new), lambda rig: rig.send("a", 1).signal("s", 1))
    assert problem in message
    assert "(`await make(ctx)`)" in message


def test_a_mismatch_is_counted_past_decisions_and_checkpoints_and_cannot_be_swallowed():
    def code(value):
        async def actor(ctx, again: bool = True):
            if again:
                ctx.checkpoint(False)
            ctx.set_status("ready")
            ctx.patched("p")
            for _ in range(2):
                with suppress(BaseException):
                    ctx.kv["key"] = value
            if value == 2:
                await ctx.receive("never")
            elif value == 1:
                await ctx.receive("a")

        return actor

    for value in (2, 3):
        message = mismatch(code(1), code(value))
        assert message.startswith("at event 7 the journal has kv_set 'key' with 1, but the code")
        assert '(`ctx.kv["key"] = value`)' in message


def test_a_mismatch_in_a_later_turn_is_placed_and_set_against_what_came_next():
    def code(extra):
        async def actor(ctx):
            for number in range(9):
                await ctx.receive("a")
                if extra and number == 1:
                    ctx.kv["key"] = 1

        return actor

    message = mismatch(code(False), code(True), *[lambda rig: rig.send("a", 1)] * 3)
    assert message.startswith("at event 5 the journal has message 'a' with 1 (operation 3), but")


def test_code_that_ends_before_its_journal_does_is_a_mismatch():
    async def returns(ctx): ...

    assert "but the code gives completed" in mismatch(awaiting(lambda ctx: ctx.sleep(1)), returns)


@pytest.mark.parametrize("kind", [events.CANCEL_REQUESTED, events.STARTED])
def test_an_input_after_the_ending_is_a_mismatch(kind):
    async def returns(ctx): ...

    rig = start(returns)
    journal = [*rig.events()[1:], events.Event(kind, payload=b'""')]
    rig.stored.chunks[1] = replace(rig.stored.chunks[1], body=events.pack(journal))
    assert "the code waits for nothing" in rig.restart().error.message


def test_what_may_change_without_a_mismatch():
    async def old(ctx):
        ctx.set_status("old")
        ctx.kv["key"] = {"a": 1, "b": 2}
        for _ in range(2):
            (await ctx.receive_request("a")).fail(Fail("old words"))
        await ctx.run(work)
        raise Fail("old words")

    async def new(ctx):
        ctx.kv["key"] = {"b": 2, "a": 1}
        for _ in range(2):
            ctx.set_status("new")
            (await ctx.receive_request("a")).fail(Fail("new words"))
        await ctx.run(work.options(timeout=5))
        raise Fail("new words")

    rig = start(old).send("a", 1).send("a", 2, ticket="t").work().finish().work()
    rig.deploy(new).replay()
    assert rig.stored.row.custom_status == b'"old"'


def test_a_patch_is_false_where_the_journal_passed_without_it_and_then_stays_true():
    async def old(ctx):
        while True:
            await ctx.receive("a")

    async def new(ctx):
        seen = []
        for _ in range(4):
            await ctx.receive("a")
            seen.append([ctx.patched("p"), ctx.patched("p")])
        return seen

    rig = start(old).send("a", 1).work().send("a", 2).work().deploy(new).restart()
    rig.send("a", 3).work().restart().send("a", 4).work()
    assert rig.result == [[False, False]] * 2 + [[True, True]] * 2
    assert len(rig.events(events.PATCHED)) == 1


def test_a_patch_can_be_removed_once_every_journal_has_it():
    async def patched(ctx):
        await ctx.sleep(1 if ctx.patched("p") else 2)

    async def plain(ctx):
        await ctx.sleep(1)

    assert start(patched).deploy(plain).restart().at(1).work().status == "completed"


def test_should_continue_is_decided_once_per_input_and_replay_never_asks():
    asked = []

    def policy(name, count, size):
        asked.append((name, count, size))
        return count >= 6

    async def actor(ctx):
        seen = []
        while len(seen) < 8:
            seen.append(ctx.should_continue)
            ctx.kv["key"] = 1
            seen.append(ctx.should_continue)
            await ctx.receive("a")
        return seen

    rig = start(actor, should_continue=policy).send("a", "xx").work().restart()
    rig.send("a", 1).work().restart().send("a", 1, 1).work()
    assert rig.result == [False] * 4 + [True] * 4
    assert asked == [("actor", 2, 64), ("actor", 4, 197), ("actor", 6, 327)]
    assert len(rig.events(events.SUGGESTED)) == 1


def test_the_journal_s_size_counts_across_checkpoints_but_not_incarnations():
    counts = []

    async def actor(ctx, rounds: int = 0):
        await ctx.receive("a")
        if not ctx.should_continue:
            (ctx.checkpoint if rounds < 2 else ctx.continue_as_new)(rounds + 1)

    rig = start(actor, should_continue=lambda name, count, size: counts.append(count))
    rig.send("a", 1).work().send("a", 1).work().restart().send("a", 1, 1).work()
    assert counts == [3, 6, 9, 3]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda ctx: ctx.receive("x" * 50),
        lambda ctx: ctx.receive_many("x" * 50, limit=1),
        lambda ctx: ctx.try_receive("x" * 50),
        lambda ctx: ctx.receive_request("x" * 50),
        lambda ctx: ctx.wait_signal("x" * 50),
        lambda ctx: ctx.run(work, "x" * 200),
        lambda ctx: ctx.run(work.options(affinity="x" * 50)),
        lambda ctx: ctx.call("kid", "x" * 200),
        lambda ctx: ctx.call("x" * 50),
        lambda ctx: ctx.spawn("kid", id="x" * 50),
        lambda ctx: ctx.spawn("x" * 50, id="bob"),
        lambda ctx: ctx.spawn("other", "x" * 200, id="bob"),
        lambda ctx: ctx.send("x" * 50, "q", 1),
        lambda ctx: ctx.send("bob", "x" * 50, 1),
        lambda ctx: ctx.send("bob", "q", "x" * 200),
        lambda ctx: ctx.send("bob", "q", 1, key="x" * 50),
        lambda ctx: ctx.kv_of("x" * 50),
        lambda ctx: ctx.kv.update({"x" * 50: 1}),
        lambda ctx: ctx.kv.update(key="x" * 200),
        lambda ctx: ctx.set_status("x" * 200),
        lambda ctx: ctx.continue_as_new("x" * 200),
        lambda ctx: ctx.checkpoint("x" * 200),
    ],
)
def test_a_refusal_is_repeated_in_replay_after_the_limit_is_raised(attempt):
    async def actor(ctx, text=""):
        ctx.set_status("fine")
        ctx.kv["fine"] = 1
        with pytest.raises((LimitError, PayloadError), match="the limit is") as refusal:
            ctx.race(ctx.sleep(1), attempt(ctx))
        message = str(refusal.value)
        del refusal
        await ctx.receive("a")
        return message[:20]

    rig = start(actor, limits=Limits(payload=100, name=20))
    assert rig.kinds() == [events.STATUS, events.KV_SET, events.REFUSED]
    assert rig.deploy(actor).restart().send("a", 1).work().result == rig.events()[4].detail[:20]


def test_replay_checks_no_limit_that_has_been_lowered():
    async def actor(ctx):
        ctx.kv["a long key"] = "a long value"
        ctx.set_status("a long status")
        return await ctx.receive("a")

    rig = start(actor).deploy(actor, limits=Limits(payload=5, name=5)).restart()
    assert rig.send("a", 1).work().result == 1


def test_chance_repeats_in_replay_and_differs_after_starting_afresh():
    async def actor(ctx, rounds: int = 0):
        ctx.kv[str(rounds)] = [str(ctx.uuid()), str(ctx.uuid()), str(ctx.random.random())]
        await ctx.receive("a")
        (ctx.checkpoint if rounds % 2 else ctx.continue_as_new)(rounds + 1)

    rig = start(actor)
    for _ in range(3):
        assert rig.restart().send("a", 1).work().status == "running"
    assert len({value for values in rig.kv.values() for value in values}) == 12


def test_the_log_is_silent_in_replay_and_eviction(caplog):
    async def actor(ctx):
        try:
            ctx.log.debug("too quiet")
            ctx.log.info("started", extra={"mine": 1})
            await ctx.receive("a")
            ctx.log.info("read")
            await ctx.receive("never")
        finally:
            ctx.log.info("evicted")

    caplog.set_level(logging.INFO)
    start(actor).restart().send("a", 1).work().restart().crash()
    assert [(r.message, r.actor_id) for r in caplog.records] == [
        ("started", "ada"),
        ("read", "ada"),
    ]
    assert caplog.records[0].mine == 1


def test_eviction_unwinds_every_coroutine_and_lets_it_do_nothing():
    notes = []

    async def actor(ctx):
        async def branch(name, clean_up):
            try:
                async with ctx.timeout(9):
                    await ctx.receive("never")
            finally:
                notes.append(name)
                await clean_up()
                notes.append("went on")

        async def write():
            ctx.kv["key"] = 1

        async def fail():
            raise KeyError

        clean_ups = (lambda: ctx.run(work), lambda: ctx.sleep(1), write, fail)
        for name, clean_up in enumerate(clean_ups):
            ctx.task(branch(name, clean_up))
        await branch("root", lambda: ctx.gather(write()))

    rig = start(actor)
    chunks = list(rig.stored.chunks)
    rig.crash()
    assert (notes, rig.stored.chunks, rig.kv) == (["root", 0, 1, 2, 3], chunks, {})


def test_eviction_ends_a_loop_that_swallows_everything():
    rounds = []

    async def actor(ctx):
        async def stubborn(count):
            while len(count) < 100_000:
                count.append(1)
                with suppress(BaseException):
                    await ctx.receive("never")

        rounds[:] = [], []
        await ctx.gather(stubborn(rounds[0]), stubborn(rounds[1]))

    start(actor).crash().replays = False
    assert 2 < len(rounds[0]) == len(rounds[1]) < 100_000
    for count in rounds:  # So that the loops end when they are collected.
        count += [1] * 100_000


# As format 1 wrote it: the gather won at once, though a message was older than its tasks' ends.
GATHER_WON = [
    b'404cc97a[["created",0,"actor",1000000000,0,0,{"seed":"seed"}]]\n[]',
    b'd27a87f8[["started",0,"actor",1000000000,0,0,{"version":1,"rules":1}],'
    b'["timer",1,"",0,0,0,1002000000],["timer",2,"",0,0,0,1003000000]]\n\n\n',
    b'38a477c0[["fired",1,"",1003000000,1002000000,0,null],'
    b'["fired",2,"",1003000000,1003000000,0,null],["won",3,"",0,0,0,1]]\n\n\n',
]


def test_a_race_that_a_gather_of_finished_tasks_won_under_rules_1_replays():
    async def actor(ctx):
        tasks = [ctx.task(ctx.sleep(2)), ctx.task(ctx.sleep(3))]
        await ctx.gather(*tasks)
        winner, _ = await ctx.race(ctx.receive("a"), ctx.gather(*tasks))
        return winner, await ctx.receive("b")

    old = Rig(actor).at(1).send("a", "older")
    old.stored.chunks = [Chunk(turn, 1, body) for turn, body in enumerate(GATHER_WON)]
    old.stored.row.turn, old.stored.row.version = 2, 1
    assert old.at(3).send("b", "end").work().result == [1, "end"]
    new = start(actor).at(1).send("a", "older")
    assert new.at(3).send("b", "end").work().result == [0, "end"]


def versions(*numbers):
    def version(number):
        async def actor(ctx, note: str = ""):
            ctx.kv["ran"] = number
            how = await ctx.receive("a")
            (ctx.checkpoint if how == "checkpoint" else ctx.continue_as_new)()

        return Actor(actor, "actor", number)

    return [version(number) for number in numbers]


def test_an_incarnation_keeps_its_version_and_the_next_takes_the_newest():
    rig = Rig(versions(1)).send("a", "checkpoint").work()
    assert rig.stored.row.route == "actor\tv1\tr1\tf1"
    rig.deploy(versions(2, 1)).restart().send("a", "checkpoint").work()
    assert (rig.kv, rig.stored.row.version) == ({"ran": 1}, 1)
    rig.send("a", "continue").work()
    assert (rig.kv, rig.stored.row.route) == ({"ran": 2}, "actor\tv2\tr1\tf1")
    assert [turn.stamp[1] for turn in rig.stored.turns if turn.stamp] == [1, 2]


def test_a_checkpoint_in_the_first_turn_keeps_the_version_too():
    async def actor(ctx, again: bool = True):
        if again:
            ctx.checkpoint(False)
        await ctx.receive("never")

    rig = Rig(actor)
    rig.hurried = True
    assert (rig.turn().stamp[1], rig.stored.row.version, rig.stored.row.wake) == (1, 1, rig.now)
    rig.work()


def test_a_turn_that_starts_and_continues_leaves_no_stamp():
    async def actor(ctx):
        if ctx.incarnation == 1:
            ctx.continue_as_new()

    rig = Rig(actor)
    assert rig.turn().stamp is None
    assert rig.work().status == "completed"


def test_an_actor_that_needs_newer_code_waits_for_it():
    rig = start(versions(1), detail={"version": 2})
    assert (rig.status, len(rig.events())) == ("running", 1)
    assert rig.deploy(versions(1, 2)).work().kv == {"ran": 2}

    rig.send("a", "continue").turn()
    assert rig.crash().deploy(versions(1)).work().stored.row.route == "actor\tv2\tr1\tf1"
