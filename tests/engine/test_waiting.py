"""Waiting for other actors and for newer code, and asks that are withdrawn unread."""

import orjson
import pytest
from engine.rig import NO_ROOM, UID, Rig, start, work

from perdure import Actor, UsageError
from perdure.engine import waiting
from perdure.journal import events, writes
from perdure.journal.failures import read_culprit
from perdure.mailbox.envelope import WITHDRAWALS, Envelope
from perdure.mailbox.mailbox import Mailbox
from perdure.mailbox.waits import EARLY, LATE


def reports(rig):
    return [list(turn.blocked_on) for turn in rig.stored.turns if turn.blocked_on]


def test_the_store_is_told_once_whom_an_actor_has_waited_for_for_a_second():
    async def actor(ctx):
        asks = ctx.ask("bob", "q", 1), ctx.entity("Box", "one").ask("run", key="k")
        await ctx.race(ctx.gather(*asks, ctx.call("child", id="kid")), ctx.outdated())

    rig = start(actor)
    plain, keyed = rig.effects(writes.Post)
    [launch] = rig.effects(writes.Launch)
    assert reports(rig.at(0.999).signal("unwanted").work()) == []
    expected = [
        ("bob", "q:q", f"{UID}.1.{plain.op}"),
        ("Box:one", "q:calls", keyed.send.ticket),
        ("kid", "", f"{UID}.1.{launch.op}"),
    ]
    assert reports(rig.at(1).work()) == [expected]
    assert reports(rig.at(2).signal("unwanted").work()) == [expected]
    assert reports(rig.finish(op=plain.op).work().at(3).work()) == [expected, expected[1:]]


@pytest.mark.parametrize("why", ["nobody", "mail", "request", "parent"])
def test_a_wait_for_children_is_reported_only_if_another_actor_may_be_waiting_too(why):
    async def actor(ctx):
        request = await ctx.receive_request("a")
        await ctx.call("child")
        request.reply(None)

    rig = Rig(actor, detail={"parent": "mum"} if why == "parent" else {})
    rig.send("a", 1, ticket="t" * (why == "request"))
    if why == "mail":
        rig.send("b", 1)
    assert len(reports(rig.work().at(1).work())) == (why != "nobody")


def test_a_wait_for_a_child_and_a_reply_is_reported():
    async def actor(ctx):
        await ctx.gather(ctx.call("child"), ctx.ask("bob", "q", 1))

    assert reports(start(actor).at(1).work())


@pytest.mark.parametrize("asks, timer, reported", [(2, 0, True), (3, 0, False), (1, 9, False)])
def test_a_wait_with_a_timer_or_for_too_many_is_not_reported(monkeypatch, asks, timer, reported):
    monkeypatch.setattr(waiting, "_MOST_DEPENDENCIES", 2)

    async def actor(ctx):
        if timer:
            ctx.task(ctx.sleep(timer))
        await ctx.gather(*[ctx.ask("bob", "q", n) for n in range(asks)])

    assert bool(reports(start(actor).at(1).work())) == reported


def test_an_ask_that_is_given_up_is_dropped_by_its_key_s_ticket():
    async def actor(ctx):
        await ctx.race(ctx.entity("Box", "one").ask("run", key="k"), ctx.sleep(1))

    rig = start(actor).at(1).work()
    [post] = rig.effects(writes.Post)
    drop = writes.DropAsk(post.op, "Box:one", "q:calls", post.send.ticket)
    assert rig.effects(writes.DropAsk) == [drop]


# Withdrawn asks


@pytest.mark.parametrize("room", [Rig.room, NO_ROOM])
@pytest.mark.parametrize("crowded", [False, True])
def test_a_withdrawn_ask_is_dropped_unless_it_has_been_read(room, crowded):
    async def actor(ctx):
        await ctx.receive_request("a")
        await ctx.receive("b")
        await ctx.receive("never")

    rig = Rig(actor).send("a", 1, ticket="read").work().send("a", 2, ticket="unread")
    rig.room, rig.crowded = room, crowded
    withdrawals = [writes.Withdrawal("q:a", 1, "read"), writes.Withdrawal("q:a", 2, "unread")]
    rig.send("b", 1).post(WITHDRAWALS, [orjson.dumps((*each,)) for each in withdrawals]).work()
    assert [each for turn in rig.stored.turns for each in turn.withdrawn] == withdrawals[1:]
    [turn] = [turn for turn in rig.stored.turns if "q:b" in turn.taken]
    assert turn.withdrawn and rig.waiting == [("message", "never")]


def test_no_code_runs_until_the_withdrawals_have_been_fetched():
    rig = Rig(serves).send("a", 1, ticket="t").post(WITHDRAWALS, [b'["q:a",1,"t"]'])
    assert rig.turn() is None
    assert rig.turn().withdrawn and not rig.events(events.MESSAGE)


@pytest.mark.parametrize("removed", [[2], [3], [4], [2, 3, 4], [4, 3, 2]])
def test_a_message_that_is_removed_leaves_the_rest_of_its_channel_in_order(removed):
    mailbox, gained = Mailbox(), []
    mailbox.wanted = {"q:a"}
    for position in (1, 2, 3, 4):
        mailbox.deliver(Envelope("q:a", position, 1, 0, b"%d" % position), Rig.room)
    mailbox.take(mailbox.earliest())
    mailbox.on_mail = gained.append
    assert not mailbox.remove("q:a", 1) and not mailbox.remove("q:b", 2)
    assert all(mailbox.remove("q:a", position) for position in removed)
    assert gained == ["q:a"] * len(removed)
    rest = []
    while channel := mailbox.earliest():
        rest.append((channel.next, int(mailbox.take(channel))))
    assert (rest, mailbox.size) == ([(n, n) for n in (2, 3, 4) if n not in removed], 0)


# Newer code


async def serves(ctx):
    while (await ctx.race(ctx.outdated(), ctx.receive("a")))[0]:
        assert not ctx.should_continue
    assert ctx.should_continue
    await ctx.receive("b")


def test_outdated_waits_for_a_worker_with_a_newer_version():
    versions = [Actor(serves, "actor", version) for version in (1, 2)]
    rig = start(versions[0]).send("a", 1).work()
    assert rig.waiting == [("version", ""), ("message", "a")] and rig.stored.turns[-1].watching
    assert rig.deploy(versions).restart().waiting == [("message", "b")]
    assert not rig.stored.turns[-1].watching
    assert rig.send("b", 1).work().status == "completed"


# Signals


def test_a_wait_cannot_be_both_late_and_fresh():
    async def actor(ctx):
        with pytest.raises(UsageError, match="Choose one"):
            ctx.wait_signal("s", late=True, fresh=True)

    assert start(actor).status == "completed"


def test_only_a_late_signal_is_logged_and_not_again_in_replay(caplog):
    async def actor(ctx):
        await ctx.race(ctx.wait_signal("late"), ctx.sleep(1))
        await ctx.wait_signal("early", fresh=True)

    rig = Rig(actor).signal("early").work().at(1).work().at(2).signal("late").work()
    assert [letter.reason.decode() for letter in rig.stored.dead] == [EARLY, LATE]
    logged = [f"actor 'ada': the signal 'late' is a dead letter: {LATE}"]
    assert caplog.messages == logged
    rig.restart()
    assert caplog.messages == logged


def test_a_signal_from_the_moment_of_a_local_result_is_early_for_the_wait_that_follows():
    async def actor(ctx):
        await ctx.run(work)
        await ctx.wait_signal("s", fresh=True)

    assert start(actor).signal("s", "early").finish(direct=True).work().dead == ["early"]


@pytest.mark.parametrize(
    "read, count, culprit",
    [
        (lambda ctx: ctx.receive("a"), 2, ("q:a", 2)),
        (lambda ctx: ctx.receive_many("a", limit=9), 1, ("q:a", 2)),
        (lambda ctx: ctx.receive_many("a", limit=9), 2, None),
        (lambda ctx: ctx.wait_signal("s"), 1, ("s:s", 1)),
    ],
)
def test_a_stall_names_the_message_that_caused_it_if_there_is_only_one(read, count, culprit):
    async def actor(ctx):
        await read(ctx)
        raise KeyError

    rig = start(actor).signal("s").send("a", *range(count)).work()
    assert (rig.status, read_culprit(rig.stored.row.result)) == ("stalled", culprit)


@pytest.mark.parametrize("rules", [1, 2])
def test_a_job_passes_on_its_result_whole_unless_under_the_first_rules(monkeypatch, rules):
    monkeypatch.setattr(events, "NEWEST_RULES", rules)
    rig = Rig(work, 1)
    assert rig.work().finish(b"[1, 2]").work().stored.row.result == (
        b"[1,2]" if rules == 1 else b"[1, 2]"
    )
