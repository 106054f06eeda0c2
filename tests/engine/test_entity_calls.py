"""What one call of an entity's method journals, holds back, commits and undoes."""

from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
from engine.rig import Rig, work

import perdure
from perdure import Fail, Limits, MailboxFull, PayloadError
from perdure.definitions.entity import CALLS, interface_of
from perdure.engine.incarnation import Incarnation
from perdure.journal import codec, events, writes
from perdure.journal.failures import read_culprit
from perdure.journal.held import Prior
from perdure.journal.notices import Advice
from perdure.mailbox.envelope import QUEUE


class Entity(Rig):
    """An entity whose one method runs the given functions, one for each call."""

    def __init__(self, *scripts, **options):
        app = perdure.App()

        @app.entity
        @dataclass
        class Box:
            value: object = 0

            async def run(self, ctx, index: int):
                return await scripts[index](self, ctx)

        self.cls, self.calls = Box, 0
        super().__init__(app._catalog.newest("Box"), Box(), **options)

    def call(self, index=None):
        index, self.calls = self.calls if index is None else index, self.calls + 1
        interface = interface_of(self.cls)
        message = interface.encode({"method": "run", "args": [index]})
        return self.post(QUEUE + CALLS, [message]).work()

    def answer(self, outcome=writes.OK):
        """Give the store's answer to the latest held write."""
        return self.finish(b"", op=self.effects(writes.Trial)[-1].op, outcome=outcome).work()

    def advise(self, **advice):
        """Claim the entity afresh, with this advice from the store."""
        claim = type(self.stored).claim
        self.stored.claim = lambda: replace(claim(self.stored), advice=Advice(**advice))
        return self.crash()

    @property
    def delivered(self):
        return [effect.write.id for effect in self.effects(writes.Deliver)]


@pytest.fixture(params=[1, 2])
def rules(request, monkeypatch):
    """With 1, a method runs as one that was in progress under the first rules."""
    if request.param == 1:
        decide = Incarnation.decide
        monkeypatch.setattr(events, "NEWEST_RULES", 1)
        monkeypatch.setattr(
            Incarnation,
            "decide",
            lambda self, kind, name, ask: name != "rules 2" and decide(self, kind, name, ask),
        )
    return request.param


async def look(box, ctx):
    ctx.set_status([box.value, dict(ctx.kv)])


def seen(rig):
    return codec.plain(rig.stored.row.custom_status)


def test_kv_changes_are_journaled_at_the_commit_and_undone_by_a_failure(rules):
    async def fill(box, ctx):
        ctx.kv.update(kept=1, changed=1, removed=1, listed=[1])

    async def spoil(box, ctx):
        ctx.kv.update(changed=2, added=2, brief=2)
        ctx.kv["changed"] = 3
        del ctx.kv["removed"], ctx.kv["brief"]
        await ctx.sleep(1)
        ctx.kv["listed"].append(2)
        raise Fail

    filled = {"kept": 1, "changed": 1, "removed": 1, "listed": [1]}
    rig = Entity(fill, spoil, look).call()
    assert (rig.kv, len(rig.events(events.KV_SET))) == (filled, 4)
    assert (rig.call().kv == filled) == (rules == 2)
    assert seen(rig.at(1).work().call()) == [0, filled] and rig.kv == filled
    journaled = len(rig.events(events.KV_SET)), len(rig.events(events.KV_DELETE))
    assert journaled == ((4, 0) if rules == 2 else (10, 3))


def test_a_key_that_a_method_adds_and_removes_is_not_journaled():
    async def brief(box, ctx):
        ctx.kv["a"] = 1
        del ctx.kv["a"]

    assert not Entity(brief).call().events(events.KV_SET, events.KV_DELETE)


def test_sends_are_held_until_the_method_commits(rules):
    async def tell(box, ctx):
        await ctx.send("bob", "q", 1)
        await ctx.sleep(1)

    rig = Entity(tell).call()
    if rules == 1:
        assert (len(rig.effects(writes.Post)), rig.effects(writes.Trial)) == (1, [])
    else:
        assert (rig.answer().delivered, rig.effects(writes.Post)) == ([], [])
        assert rig.at(1).work().delivered == ["bob"]


def test_each_held_write_is_tried_after_those_before_it_that_would_do_something():
    async def tell(box, ctx):
        await ctx.spawn("child", id="bob")
        await ctx.send("bob", "q", 1, key="k")
        await ctx.send("bob", "q", 2, key="k")
        await ctx.send("bob", "other", 3, key="k")
        with pytest.raises(MailboxFull):
            await ctx.send("bob", "q", 4)
        await ctx.send("bob", "q", 5)
        await ctx.send("eve", "q", 6)

    rig = Entity(tell).call().answer().answer().answer(writes.DUPLICATE).answer()
    rig.answer(writes.FULL).answer().answer()
    assert [trial.prior for trial in rig.effects(writes.Trial)] == [
        Prior(),
        Prior("child", 0),
        Prior("child", 1, repeat=True),
        Prior("child", 1),
        Prior("child", 2),
        Prior("child", 2),
        Prior(),
    ]
    spawn, *sends = [effect.write for effect in rig.effects(writes.Deliver)]
    assert (type(spawn), spawn.id) == (writes.Spawn, "bob")
    assert [codec.plain(send.parts[0][1]) for send in sends] == [1, 3, 5, 6]


def test_a_spawn_s_first_message_counts_against_the_next_send():
    async def tell(box, ctx):
        await ctx.spawn("child", id="bob", send=("q", 1))
        await ctx.send("bob", "q", 2)

    assert Entity(tell).call().answer().effects(writes.Trial)[1].prior == Prior("child", 1)


WAITS = {
    "ask": lambda ctx: ctx.ask("eve", "q", 1),
    "call": lambda ctx: ctx.call("child"),
    "receive": lambda ctx: ctx.receive("a"),
    "signal": lambda ctx: ctx.wait_signal("s"),
    "gather": lambda ctx: ctx.gather(ctx.receive("a"), ctx.receive("b")),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_method_that_holds_a_send_commits_before_it_waits_and_rolls_back_to_there(wait):
    async def tell(box, ctx):
        box.value, ctx.kv["a"] = 1, [1]
        await ctx.send("bob", "q", 1)
        ctx.kv["a"].append(2)
        await ctx.race(WAITS[wait](ctx), ctx.sleep(1))
        box.value, ctx.kv["a"] = 2, 3
        raise Fail("no")

    rig = Entity(tell, look).call().answer()
    assert (rig.delivered, rig.kv, len(rig.events(events.SAVED))) == (["bob"], {"a": [1, 2]}, 1)
    assert seen(rig.at(1).work().call()) == [1, {"a": [1, 2]}]
    [letter] = rig.stored.dead
    assert b"already committed" in letter.reason and not letter.redrivable
    assert rig.delivered == ["bob"]


def test_a_method_that_fails_before_any_commit_sends_nothing_and_can_be_redriven():
    async def tell(box, ctx):
        await ctx.send("bob", "q", 1)
        await ctx.run(work)
        await ctx.try_receive("a")
        raise Fail("no")

    rig = Entity(tell).call().answer().finish().work()
    [letter] = rig.stored.dead
    assert (rig.delivered, letter.reason, letter.redrivable) == ([], b"Fail: no", True)


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_that_is_open_already_releases_a_send_once_the_send_is_answered(wait):
    async def waiter(ctx):
        await WAITS[wait](ctx)

    async def tell(box, ctx):
        ctx.task(waiter(ctx))
        await ctx.sleep(0)
        await ctx.send("bob", "q", 1)
        await ctx.sleep(1)

    rig = Entity(tell).call()
    assert not rig.events(events.SAVED)
    assert rig.answer().delivered == ["bob"]


@pytest.mark.parametrize("wait", ["ask", "receive"])
def test_a_wait_raises_if_the_commit_before_it_cannot_be_made(wait):
    async def tell(box, ctx):
        await ctx.send("bob", "q", 1)
        box.value = "x" * 2000
        with pytest.raises(PayloadError, match="state"):
            await WAITS[wait](ctx)
        box.value = 1
        await ctx.sleep(1)

    rig = Entity(tell, limits=Limits(payload=1000)).call().answer()
    assert (rig.delivered, [kind for kind, _ in rig.waiting]) == ([], ["timer"])
    assert rig.at(1).work().delivered == ["bob"]


@pytest.mark.parametrize("refused", ["bob", "eve"])
def test_a_write_that_the_store_refused_at_the_commit_fails_the_method_once(refused):
    async def tell(box, ctx):
        ctx.kv["a"] = 1
        await ctx.send("bob", "q", 1)

    rig = Entity(tell).call().advise(refused=(refused, writes.FULL)).answer()
    if refused == "bob":
        assert (rig.delivered, rig.kv) == ([], {})
        assert rig.stored.dead[0].reason.startswith(b"MailboxFull")
        rig.call(0).answer()
    assert (rig.delivered, rig.kv) == (["bob"], {"a": 1})


def test_replay_repeats_a_refusal_at_the_commit_and_no_other_check():
    async def tell(box, ctx):
        await ctx.send("bob", "q", 1)
        with suppress(MailboxFull):
            await ctx.ask("eve", "q", 1)
        await ctx.sleep(1)

    rig = Entity(tell).call().advise(refused=("bob", writes.FULL)).answer()
    assert [event.op for event in rig.events(events.REFUSED)] == [9]  # As journals number it.
    assert rig.advise().at(1).work().delivered == ["bob"]


def test_a_call_that_does_not_fit_is_offered_to_other_workers_before_it_fails():
    rig = Entity(look).call("one")
    ending = rig.stored.turns[-1].ending
    assert (ending.status, ending.offer, ending.fallback) == ("stalled", True, True)
    assert read_culprit(ending.result) == (QUEUE + CALLS, 1)
    rig.call("two").advise(last_resort=True).restart()
    assert [letter["args"] for letter in rig.dead] == [["one"]]
    assert read_culprit(rig.stored.row.result) == (QUEUE + CALLS, 2)


def test_a_last_resort_lapses_once_a_turn_has_stored_events():
    rig = Entity(look).advise(last_resort=True).call().call("one")
    assert (rig.status, rig.dead) == ("stalled", [])


def test_state_is_journaled_only_when_it_has_changed():
    async def add(box, ctx):
        box.value += 1

    rig = Entity(add, look).call(0).call(1).call(1).crash().call(1)
    assert [bool(event.payload) for event in rig.events(events.CHECKPOINT)] == [1, 0, 0, 0]
    assert [turn.keeps_arguments for turn in rig.stored.turns if turn.new_base is not None] == [
        *(False, True, True, True)
    ]
    assert seen(rig) == [1, {}]
    rig.crash().stored.arguments = rig.stored.chunks[-1]
    assert "lacks the row" in rig.call(1).error[1]
    assert read_culprit(rig.stored.row.result) is None


@pytest.mark.parametrize("fails", [False, True])
def test_the_clean_up_of_a_task_shares_the_outcome_of_its_method(fails):
    async def leave(box, ctx):
        async def task():
            try:
                await ctx.sleep(9)
            finally:
                await ctx.sleep(1)
                box.value, ctx.kv["cleaned"] = 1, True

        ctx.task(task())
        await ctx.sleep(0)
        if fails:
            raise Fail

    rig = Entity(leave, look).call().at(1).work().call()
    assert seen(rig) == ([0, {}] if fails else [1, {"cleaned": True}])


def test_an_alarm_that_fails_becomes_a_dead_letter_by_way_of_the_mailbox():
    async def wind(box, ctx):
        ctx.alarm("bell", 1, type(box).run, 1)
        ctx.alarm("other", 2, type(box).run, 1)
        assert [ctx.clear_alarm("other"), ctx.clear_alarm("other")] == [True, False]

    async def ring(box, ctx):
        ctx.set_status(ctx.now().second)
        raise Fail("no")

    rig = Entity(wind, ring).call().at(1).work()
    rang = seen(rig)
    rig.finish(b"", op=rig.effects(writes.Post)[0].op, outcome=writes.FULL).work()
    post = rig.at(61).work().effects(writes.Post)[1]
    rig.finish(b"", op=post.op).post(post.send.channel, [post.send.parts[0][1]]).work()
    assert rig.stored.dead[0].reason == b"Fail: the alarm 'bell' raised Fail: no"
    assert seen(rig) == rang


def test_a_call_that_needs_no_other_input_stores_no_frontier():
    assert "frontier" not in Entity(look).call().events(events.CHECKPOINT)[0].detail


def test_a_child_that_fails_while_a_send_is_held_leaves_the_send_alone():
    async def tell(box, ctx):
        await ctx.gather(ctx.call("child"), ctx.send("bob", "q", 1), return_exceptions=True)

    rig = Entity(tell).call()
    rig.finish(b"", op=rig.effects(writes.Launch)[0].op, outcome=writes.ENDED).work()
    assert rig.answer().delivered == ["bob"]


def test_a_signal_that_has_timed_out_does_not_keep_a_wait_from_releasing_a_send():
    async def tell(box, ctx):
        await ctx.race(ctx.wait_signal("s"), ctx.sleep(1))
        await ctx.send("bob", "q", 1)
        await ctx.receive("a")

    assert Entity(tell).call().at(1).work().answer().delivered == ["bob"]


def test_the_clean_up_after_a_failure_sees_the_kv_undone_and_sends_nothing():
    async def fill(box, ctx):
        ctx.kv["a"] = [1]

    async def leave(box, ctx):
        async def task():
            try:
                await ctx.sleep(9)
            finally:
                ctx.set_status(ctx.kv["a"])
                await ctx.send("bob", "q", 1)
                await ctx.race(ctx.receive("a"), ctx.sleep(0))
                await ctx.send("bob", "q", 2)

        ctx.task(task())
        await ctx.sleep(0)
        ctx.kv["a"].append(2)
        raise Fail

    rig = Entity(fill, leave).call().call().answer().answer()
    assert [trial.prior for trial in rig.effects(writes.Trial)] == [Prior(), Prior()]
    assert (seen(rig), rig.delivered) == ([1], [])


def test_an_alarm_that_fails_journals_no_kv_change_while_its_task_cleans_up():
    async def wind(box, ctx):
        ctx.kv["a"] = 1
        ctx.alarm("bell", 1, type(box).run, 1)

    async def ring(box, ctx):
        async def task():
            try:
                await ctx.sleep(9)
            finally:
                ctx.kv["cleaned"] = True

        ctx.task(task())
        await ctx.sleep(0)
        ctx.kv["a"] = 2
        raise Fail

    rig = Entity(wind, ring).call().at(1).work()
    rig.finish(b"", op=rig.effects(writes.Post)[0].op).work()
    assert (rig.kv, len(rig.events(events.KV_SET))) == ({"a": 1}, 1)


@pytest.mark.parametrize("value", [0, 1])
def test_state_that_is_saved_on_the_way_is_journaled_only_if_it_has_changed(value):
    async def change(box, ctx):
        box.value = "before"

    async def wait(box, ctx):
        box.value = value or box.value
        await ctx.send("bob", "a", 0)
        await ctx.receive("never")

    [saved] = Entity(change, wait).call().call().answer().events(events.SAVED)
    assert bool(saved.payload) == bool(value)
