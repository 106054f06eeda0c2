"""Retry, rewind and skip, and what the diagnosis says of them."""

import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import anyio
import pytest
from behaviour.harness import (
    HOUR,
    both_stores,
    dead_values,
    linger,
    once,
    recorded,
    stalled,
    together,
    until,
    waiting,
)
from behaviour.test_payload_plugins import MARK, Scramble, at_rest
from store_tools import open_store

import perdure
from perdure import CannotRetry, Fail, testing
from perdure.describe.diagnosis import diagnose, examine

pytestmark = pytest.mark.anyio


class World:
    """What the activity `do` has done, and what is wrong with it until `fix`."""

    def __init__(self, app):
        self.keys = defaultdict(list)
        self.broken = True

        @app.activity
        async def do(what: str, value=None):
            self.keys[what].append(perdure.current_activity().idempotency_key)
            if self.broken and what.startswith("typo"):
                raise AttributeError(what)
            if self.broken and what.startswith("slow"):
                await anyio.sleep_forever()
            return what if value is None else value

        @app.actor
        async def job(ctx, what: str):
            await ctx.run(do, f"before {what}")
            return await ctx.run(do, what)

        self.do, self.job = do, job

    def fix(self):
        self.broken = False

    @property
    def counts(self):
        return {what: len(keys) for what, keys in self.keys.items()}


@pytest.fixture
def world(app):
    return World(app)


async def failed(rt, ref):
    """Wait until it has failed, and all that it cancelled has stopped."""
    with pytest.raises(perdure.ActorFailed):
        await ref.result()
    await at_ease(rt, ref)
    return ref


async def at_ease(rt, ref):
    async def stopped():
        children = [info async for info in rt.list(parent=ref.id, status="running")]
        return not children and not (await rt.stats()).activities

    await until(stopped)


def dump(url):
    with open_store(url) as store:
        return [table for table in store.dump() if table[0] != "workers"]


async def refused(rig, words, call):
    """With no worker open, `call(client)` is refused and changes nothing."""
    async with rig.connect() as client:
        before = dump(rig.url)
        with pytest.raises(CannotRetry, match=words) as caught:
            await call(client)
        assert dump(rig.url) == before
    return caught.value


async def advice(rt, ref):
    """The arguments of each command that the diagnosis offers, by its name."""
    found = diagnose(await examine(rt, await ref.info(), 5))
    return {command[1]: command[2] for each in found for command in each.commands}


async def before_event(ref, kind, number=0):
    return [n for n, event in enumerate(await ref.history()) if event.kind == kind][number]


# Retry


@both_stores
async def test_one_call_finishes_200_orders_with_each_charge_made_once(rig, app, world):
    @app.actor
    async def order(ctx, number: int):
        await ctx.run(world.do, f"charge {number}")
        await ctx.run(world.do, f"typo {number}")
        return [await ctx.receive("notes") for _ in range(3)]

    async with rig.connect(durability="process") as client:
        for n in range(200):
            ref = await client.spawn(order, n, id=f"o{n}", send=("notes", [n, 0]))
            await ref.send_many("notes", [[n, 1], [n, 2]])
    async with rig.open(app, durability="process") as rt:
        for n in range(200):
            with pytest.raises(perdure.ActorFailed):
                await rt.ref(f"o{n}").result()
    world.fix()
    async with rig.open(app, durability="process") as rt:
        assert await rt.retry(name="order", dry_run=True) == (await rt.stats()).dead_letters / 3
        assert await rt.retry(name="order") == 200
        for n in range(200):
            assert await rt.ref(f"o{n}").result() == [[n, 0], [n, 1], [n, 2]]
        assert (await rt.stats()).dead_letters == 0
    assert {world.counts[f"charge {n}"] for n in range(200)} == {1}
    assert {len(set(keys)) for keys in world.keys.values()} == {1}


@both_stores
@pytest.mark.parametrize("through", ["parent", "child"])
async def test_what_failed_or_was_cancelled_runs_again_with_its_key(rig, app, world, through):
    @app.actor
    async def order(ctx):
        async def late():
            await ctx.wait_signal("go")
            return await ctx.call(world.job, "typo", id="child")

        return await ctx.gather(ctx.run(world.do, "slow"), ctx.call(world.job, "slow 2"), late())

    async with rig.open(app) as rt:
        ref = await rt.spawn(order, id="parent")
        await until(lambda: {"slow", "slow 2"} <= {*world.keys})
        await ref.signal("go")
        await failed(rt, ref)
        assert [*await advice(rt, ref)] == ["retry", "delete"]
        world.fix()
        assert await rt.ref(through).retry() is True
        assert await ref.result() == ["slow", "slow 2", "typo"]
        [repair] = await recorded(ref, "retried")
        assert repair.at > (await recorded(ref, "created"))[0].at
        testing.replay(app, await ref.history())
    assert world.counts == {"slow": 2, "slow 2": 2, "typo": 2, "before slow 2": 1, "before typo": 1}
    assert {len(set(keys)) for keys in world.keys.values()} == {1}


@both_stores
@pytest.mark.parametrize("fresh_steps", [False, True])
async def test_finished_steps_and_their_items_are_kept(rig, app, world, fresh_steps):
    bought = []

    @app.activity
    async def ship():
        activity = perdure.current_activity()

        async def buy():
            bought.append(1)
            await activity.emit("log", "bought")

        await activity.step("buy", buy)
        await activity.emit("log", "printing")
        assert not world.broken

    async with rig.open(app) as rt:
        ref = await failed(rt, await rt.spawn(ship))
        world.fix()
        await ref.retry(fresh_steps=fresh_steps)
        await ref.result()
        assert [item.value async for item in ref.stream("log")] == ["bought", "printing"]
    assert len(bought) == 1 + fresh_steps


async def sleeps_in_finally(ctx, do):
    try:
        return await ctx.run(do, "typo")
    finally:
        await ctx.sleep(0)


async def hides_the_cause(ctx, do):
    try:
        return await ctx.run(do, "typo")
    except perdure.ActivityFailed:
        await ctx.try_receive("q")
        raise Fail("no") from None


async def falls_back(ctx, do):
    try:
        return await ctx.run(do, "typo first")
    except perdure.ActivityFailed:
        return await ctx.run(do, "typo")


async def collects_errors(ctx, do):
    both = await ctx.gather(ctx.run(do, "typo"), ctx.run(do, "typo"), return_exceptions=True)
    if both != ["typo", "typo"]:
        raise Fail("some failed")
    return "typo"


async def times_out(ctx, do):
    async with ctx.timeout(HOUR):
        return "typo" if await ctx.run(do, "slow") else ""


async def loses_a_race(ctx, do):
    if (await ctx.race(ctx.run(do, "slow"), ctx.sleep(HOUR)))[0]:
        raise Fail("too slow")
    return "typo"


@once
@pytest.mark.parametrize(
    "body",
    [sleeps_in_finally, hides_the_cause, falls_back, collects_errors, times_out, loses_a_race],
)
async def test_it_finds_the_step_that_failed(app, world, body):
    @app.actor
    async def order(ctx):
        return await body(ctx, world.do)

    async with testing.open(app, patience=0.05) as rt:
        ref = await failed(rt, await rt.spawn(order))
        await rt.advance(2 * HOUR)
        world.fix()
        await ref.retry()
        assert await ref.result() == "typo"
        testing.replay(app, await ref.history())
    assert world.counts.get("typo first", 1) == 1


@both_stores
async def test_its_own_failure_gets_its_last_input_again(rig, app, world):
    @app.actor
    async def order(ctx):
        await ctx.gather(ctx.run(world.do, "typo tolerated"), return_exceptions=True)
        charged = await ctx.run(world.do, "charge")
        if world.broken:
            raise Fail("a wrong check")
        return charged

    async with rig.open(app) as rt:
        ref = await failed(rt, await rt.spawn(order))
        for _ in range(2):
            await ref.retry()
            await failed(rt, ref)
        world.fix()
        await ref.retry()
        assert await ref.result() == "charge"
    assert world.counts == {"typo tolerated": 1, "charge": 1}


@both_stores
async def test_g2_each_send_of_a_gather_that_failed_arrives_once(rig, app):
    @app.actor
    async def inbox(ctx):
        await ctx.wait_signal("never")

    @app.actor
    async def order(ctx):
        await ctx.gather(*(ctx.send(id, "q", id) for id in "abc"), ctx.spawn(inbox, id="d"))

    async with rig.open(app) as rt:
        await rt.spawn(inbox, id="b")
        ref = await failed(rt, await rt.spawn(order))
        for id in "ac":
            await rt.spawn(inbox, id=id)
        await ref.retry()
        await ref.result()
        assert [[each.value for each in await rt.ref(id).peek()] for id in "abc"] == [
            [id] for id in "abc"
        ]


@both_stores
async def test_an_ask_that_may_have_been_handled_needs_force(rig, app, world):
    @app.actor
    async def desk(ctx):
        await ctx.receive_request("q")
        await ctx.wait_signal("go")
        await ctx.run(world.do, "typo")
        while True:
            (await ctx.receive_request("q")).reply("served")

    @app.actor
    async def asker(ctx):
        return await ctx.ask("desk", "q", ctx.id)

    async with rig.open(app) as rt:
        server = await rt.spawn(desk, id="desk")
        read = await rt.spawn(asker, id="read")
        await waiting(server, "signal")
        unread = await rt.spawn(asker, id="unread")
        await waiting(unread, "reply")
        await server.signal("go")
        for ref in (server, read, unread):
            await failed(rt, ref)
        await failed(rt, await rt.spawn(asker, id="late"))
    error = await refused(rig, "may have been handled", lambda c: c.ref("read").retry())
    assert error.needs_force
    world.fix()
    async with rig.open(app) as rt:
        await rt.ref("desk").retry()
        assert await dead_values(rt.ref("desk")) == ["unread"]  # An ask does not return.
        told = {}
        assert await rt.retry(name="asker", progress=told.__setitem__) == 2
        assert [id for id, error in told.items() if error] == ["read"]
        await rt.ref("read").retry(force=True)
        assert [await rt.ref(id).result() for id in told] == ["served"] * 3
        assert await dead_values(rt.ref("desk")) == []


@both_stores
async def test_a_compensation_is_refused_and_the_rewind_on_offer_heals(rig, app, world):
    @app.actor
    async def saga(ctx):
        await ctx.run(world.do, "charge")
        try:
            return await ctx.call(world.job, "typo")
        except perdure.ActorFailed:
            await ctx.run(world.do, "refund")
            raise

    async with rig.open(app) as rt:
        ref = await failed(rt, await rt.spawn(saga, id="saga"))
        [child] = [info.id async for info in rt.list(parent="saga")]
        id, to = (await advice(rt, ref))["rewind"]
    for each in ("saga", child):
        error = await refused(rig, "compensation", lambda c, each=each: c.ref(each).retry())
        assert (error.rewind_to, error.needs_force) == ((id, int(to)), False)
    world.fix()
    async with rig.open(app) as rt:
        await rt.ref(id).rewind(int(to), force=True)
        assert await rt.ref(id).result() == "typo"
    assert (world.counts["charge"], world.counts["refund"]) == (1, 1)


@both_stores
async def test_a_parent_that_has_answered_asks_since_is_not_taken_back(rig, app, world):
    @app.actor
    async def bank(ctx):
        await ctx.gather(ctx.call(world.job, "typo", id="child"), return_exceptions=True)
        while True:
            request = await ctx.receive_request("deposit")
            ctx.kv["balance"] = request.value
            request.reply()

    async with rig.open(app) as rt:
        await (await rt.spawn(bank)).ask("deposit", 5)
    await refused(rig, "has answered an ask", lambda c: c.ref("child").retry())


@both_stores
async def test_an_interrupted_activity_needs_force(rig, app, world):
    @app.activity(on_crash="fail")
    async def pay():
        return await world.do("slow")

    async with rig.open(app, grace=0.05) as rt:
        await rt.spawn(pay, id="pay")
        await until(lambda: world.keys)
    world.fix()
    async with rig.open(app) as rt:
        ref = await failed(rt, rt.ref("pay"))
        assert "retry" in await advice(rt, ref)
    assert (await refused(rig, "interrupted", lambda c: c.ref("pay").retry())).needs_force
    async with rig.open(app) as rt:
        await rt.ref("pay").retry(force=True)
        assert await rt.ref("pay").result() == "slow"


@both_stores
async def test_an_activity_that_is_still_stopping_is_waited_for(rig, app, world):
    began, release = anyio.Event(), anyio.Event()

    @app.activity
    def stubborn():
        anyio.from_thread.run_sync(began.set, token=token)
        anyio.from_thread.run(linger, release, token=token)

    @app.actor
    async def order(ctx):
        task = ctx.task(ctx.run(stubborn.options(on_cancel="abandon")))
        await ctx.wait_signal("go")
        await ctx.run(world.do, "typo")
        await task

    token = anyio.lowlevel.current_token()
    async with rig.open(app) as rt:
        ref = await rt.spawn(order)
        await began.wait()
        await ref.signal("go")
        with pytest.raises(perdure.ActorFailed):
            await ref.result()
        history = await ref.history()
        with pytest.raises(CannotRetry, match="still stopping"):
            await ref.retry()
        assert await ref.history() == history
        release.set()
        await at_ease(rt, ref)
        world.fix()
        await ref.retry()
        await ref.result()


@both_stores
@pytest.mark.parametrize("polls", [True, False])
async def test_what_a_cancelled_thread_returned_stands_unless_it_gave_up(rig, app, world, polls):
    calls, release = [], threading.Event()

    @app.activity
    def count():
        calls.append(1)
        release.wait()
        while polls and world.broken and not perdure.current_activity().cancelled:
            release.wait()
        return "partial" if polls and world.broken else "whole"

    @app.actor
    async def order(ctx):
        async def late():
            await ctx.wait_signal("go")
            await ctx.run(world.do, "typo")

        return (await ctx.gather(ctx.run(count), late()))[0]

    async with rig.open(app) as rt:
        ref = await rt.spawn(order)
        await until(lambda: calls)
        await ref.signal("go")
        await until(lambda: recorded(ref, "dropped"))
        release.set()
        await failed(rt, ref)
        world.fix()
        await ref.retry()
        assert (await ref.result(), len(calls)) == ("whole", 1 + polls)


@both_stores
async def test_on_a_running_actor_it_ends_the_backoff(rig, app, world):
    @app.actor
    async def order(ctx):
        await ctx.run(world.do.options(retry=perdure.Retry(2, HOUR, max_delay=HOUR)), "typo")
        ctx.kv["done"] = True
        await ctx.wait_signal("never")

    async def backing_off():
        return [each for each in await ref.activities() if each.last_error]

    async with rig.open(app) as rt:
        ref = await rt.spawn(order)
        await until(backing_off)
        world.fix()
        assert await rt.retry(status="running", dry_run=True) == 1
        assert await ref.retry() is True
        await ref.wait_for_kv("done")
        assert (await ref.retry(), await rt.retry(status="running", dry_run=True)) == (False, 0)


@both_stores
async def test_a_retry_waits_for_a_place_under_the_limit(rig, app, world):
    @app.actor(concurrency=1)
    async def order(ctx, what):
        await ctx.run(world.do, what)
        await ctx.wait_signal("end")

    async with rig.open(app) as rt:
        ref = await failed(rt, await rt.spawn(order, "typo"))
        holder = await rt.spawn(order, "fine")
        await waiting(holder, "signal")
        world.fix()
        await ref.retry()
        await waiting(ref, "limit")
        await holder.signal("end")
        await waiting(ref, "signal")


@both_stores
async def test_large_and_sealed_values_survive_repairs(rig, app, world):
    values = [letter + MARK * 20_000 for letter in "abc"]

    @app.actor
    async def order(ctx):
        ctx.kv["first"] = first = await ctx.receive("q")
        second = await ctx.run(world.do, "typo", await ctx.receive("q"))
        return [first, second, await ctx.receive("q")]

    async with rig.open(app, plugins=[Scramble()]) as rt:
        ref = await rt.spawn(order, id="o")
        await ref.send_many("q", values)
        await failed(rt, ref)
    async with rig.connect() as client:
        assert await advice(client, client.ref("o")) == {}
    world.fix()
    async with rig.open(app, plugins=[Scramble()]) as rt:
        ref = rt.ref("o")
        await ref.retry()
        assert await ref.result() == values
        await ref.rewind(await before_event(ref, "message", 1), force=True)
        assert (await ref.result(), await ref.kv()) == (values, {"first": values[0]})
    assert MARK.encode() not in at_rest(rig.url)


# Rewind


@both_stores
async def test_a_rewind_restores_mail_kv_status_and_streams(rig, app, world):
    @app.actor
    async def tally(ctx):
        while True:
            request = await ctx.receive_request("q")
            ctx.kv[request.value] = ctx.kv["last"] = request.value
            ctx.set_status(request.value)
            ctx.emit("log", request.value)
            request.reply()
            if request.value == "end":
                return

    async with rig.open(app) as rt:
        ref = await rt.spawn(tally, id="t")
        await ref.send_many("q", ["a", "b"])
        await ref.ask("q", "asked")
        await ref.send_many("q", ["end", "unread"])
        await ref.result()
        to, old = await before_event(ref, "message", 1), await ref.history()
    async with rig.connect() as client:
        ref = client.ref("t")
        assert await ref.rewind(to) == []
        info, history = await ref.info(), await ref.history()
        assert (info.status, info.custom_status, info.dead_letters) == ("running", "a", 0)
        assert await ref.kv() == {"a": "a", "last": "a"}
        assert [each.value for each in await ref.peek()] == ["b", "end", "unread"]
        assert [item.value async for item in ref.stream("log", follow=False)] == ["a"]
        assert (history[:-1], history[-1].kind) == (old, "rewound")
    async with rig.open(app) as rt:
        assert [item.value async for item in rt.ref("t").stream("log")] == ["a", "b", "end"]


@both_stores
async def test_a_result_and_an_old_status_outlast_repairs_in_a_row(rig, app, world):
    @app.actor
    async def order(ctx):
        if ctx.incarnation == 1:
            ctx.set_status("carried")
            ctx.continue_as_new()
        ctx.set_status(await ctx.run(world.do, "charge"))

    async with rig.open(app) as rt:
        await (await rt.spawn(order, id="o")).result()
    async with rig.connect() as client:
        ref = client.ref("o")
        to = await before_event(ref, "result")
        await ref.rewind(to)
        assert (await ref.info()).custom_status == "carried"
        await ref.terminate()
        await ref.rewind(to)
    async with rig.open(app) as rt:
        await rt.ref("o").result()
    assert world.counts == {"charge": 1}


@both_stores
async def test_later_work_needs_force_is_cancelled_and_gets_new_keys(rig, app, world):
    @app.actor
    async def order(ctx):
        await ctx.run(world.do, "charge")
        await ctx.send(ctx.id, "q", 1, key="once")
        await ctx.spawn(world.job, "side", id="side", exist_ok=True)
        return await ctx.gather(ctx.run(world.do, "slow"), ctx.call(world.job, "slow 2"))

    async with rig.open(app) as rt:
        ref = await rt.spawn(order, id="o")
        await until(lambda: {"slow", "slow 2"} <= {*world.keys})
        [child] = [info.id async for info in rt.list(parent="o")]
        to, history = await before_event(ref, "result"), await ref.history()
        work = await ref.rewind(to, dry_run=True)
        assert [(each.kind, each.collides) for each in work] == [
            *(("send", "once"), ("spawn", "side"), ("activity", None), ("call", None))
        ]
        with pytest.raises(CannotRetry, match="use force"):
            await ref.rewind(to)
        assert await ref.history() == history
        world.fix()
        assert await ref.rewind(to, force=True) == work
        assert await ref.result() == ["slow", "slow 2"]
        with pytest.raises(perdure.ActorCancelled):
            await rt.ref(child).result()
    assert (world.counts["charge"], len(set(world.keys["slow"]))) == (1, 2)


@both_stores
async def test_each_point_that_cannot_be_right_is_refused(rig, app, world):
    @app.actor
    async def order(ctx, again=True):
        if again:
            ctx.checkpoint(False)
        await ctx.receive("q")
        return await ctx.call(world.job, "fine", id="child")

    async with rig.open(app) as rt:
        ref = await rt.spawn(order, id="o", send=("q", 1))
        await ref.result()
        length, read = len(await ref.history()), await before_event(ref, "message")
    for words, to in {
        "checkpoint": 1,
        "middle of a turn": read + 1,
        "use force": read,
        "already ended": length,
        "has only": length + 1,
    }.items():
        await refused(rig, words, lambda c, to=to: c.ref("o").rewind(to))
    await refused(rig, "completed, not failed", lambda c: c.ref("o").retry())
    await refused(rig, "gone on without it", lambda c: c.ref("child").rewind(5))
    async with rig.connect() as client:
        await client.ref("o").rewind(read, force=True)
    await refused(rig, "earlier repair", lambda c: c.ref("o").rewind(read + 2, force=True))


@both_stores
async def test_a_hundred_rewinds_keep_the_mail_in_order(rig, app):
    @app.actor
    async def reader(ctx):
        seen = [await ctx.receive("q"), await ctx.wait_signal("go")]
        return [*seen, await ctx.receive("q")]

    async with rig.open(app, durability="process") as rt:
        ref = await rt.spawn(reader)
        await ref.send_many("q", [1, 2])
        for _ in range(100):
            await ref.rewind(1)
        await ref.signal("go", "go")
        assert await ref.result() == [1, "go", 2]


@both_stores
async def test_g2_rewinds_beside_a_busy_worker_lose_and_double_nothing(rig, app):
    @app.actor
    async def reader(ctx):
        return [await ctx.receive("q") for _ in range(61)]

    async def feed():
        for number in range(60):
            await rt.ref("r").send("q", number)

    async def rewind():
        for _ in range(15):
            history = await operator.ref("r").history()
            with suppress(CannotRetry):  # An earlier repair may have abandoned that event.
                await operator.ref("r").rewind(max(len(history) - 3, 1))

    async with rig.open(app, durability="process") as rt, rig.connect() as operator:
        ref = await rt.spawn(reader, id="r")
        assert await together(feed(), rewind()) == [None, None]
        await operator.ref("r").rewind(1)
        await ref.send("q", 60)
        assert await ref.result() == [*range(61)]


@once
async def test_a_spawns_timeout_starts_afresh(app, world):
    @app.actor
    async def order(ctx):
        await ctx.run(world.do, "typo")
        await ctx.wait_signal("never")

    async with testing.open(app) as rt:
        ref = await failed(rt, await rt.spawn(order, timeout=HOUR))
        await rt.advance(2 * HOUR)
        world.fix()
        await ref.retry()
        for status in ("running", "cancelled"):
            await rt.advance(0.6 * HOUR)
            assert (await ref.info()).status == status


@both_stores
async def test_a_deleted_child_cannot_be_retried(rig, app, world):
    @app.actor
    async def order(ctx):
        await ctx.call(world.job, "typo", id="child")

    async with rig.open(app) as rt:
        await failed(rt, await rt.spawn(order, id="o"))
        await rt.delete("child")
    await refused(rig, "has been deleted", lambda c: c.ref("o").retry())


@both_stores
async def test_a_rewind_undoes_a_cancel_and_its_childs(rig, app, world):
    @app.actor
    async def order(ctx):
        return await ctx.call(world.job, "slow")

    async with rig.open(app) as rt:
        ref = await rt.spawn(order)
        await until(lambda: "slow" in world.keys)
        assert await rt.cancel(name="order", dry_run=True) == await rt.cancel(name="order") == 1
        with pytest.raises(perdure.ActorCancelled):
            await ref.result()
        await at_ease(rt, ref)
        world.fix()
        assert await ref.rewind(await before_event(ref, "cancel_requested")) == []
        assert await ref.result() == "slow"
    assert (world.counts["before slow"], len(set(world.keys["slow"]))) == (1, 1)


@both_stores
async def test_what_a_method_released_after_the_point_needs_force(rig, app, world):
    @app.entity
    @dataclass
    class Account:
        async def pay(self, ctx) -> None:
            await ctx.send(ctx.id, "paid", 1)
            await ctx.run(world.do, "check")
            await ctx.wait_signal("never")

    async with rig.open(app) as rt:
        account = rt.entity(Account, "a")
        await account.tell(Account.pay)
        await waiting(account.ref, "signal")
        to = await before_event(account.ref, "result", -1)
    await refused(rig, "send 'paid'", lambda c: c.ref("Account:a").rewind(to))


# Stalls


@both_stores
async def test_the_rewind_on_offer_heals_a_bug_under_a_finally_that_awaits(rig, app, world):
    @app.actor
    async def order(ctx):
        try:
            message = await ctx.receive("q")
            return await ctx.run(world.do, message["typo" if world.broken else "item"])
        finally:
            await ctx.run(world.do, "unlock")

    async with rig.open(app) as rt:
        ref = await rt.spawn(order, send=("q", {"item": "book"}))
        await stalled(ref)
        offered = await advice(rt, ref)
        assert [*offered] == ["rewind", "terminate"]
        world.fix()
        assert await rt.resume(name="order") == 1
        assert (await stalled(ref)).type == "JournalMismatch"
        assert (await advice(rt, ref))["rewind"] == offered["rewind"]
        await ref.rewind(int(offered["rewind"][1]), force=True)
        assert await ref.result() == "book"


@both_stores
async def test_a_skip_is_offered_only_for_a_message_and_is_in_the_history(rig, app):
    @app.actor
    async def divider(ctx):
        ctx.kv["inverse"] = 1 / await ctx.receive("q")
        await ctx.sleep(0)
        raise KeyError

    async with rig.open(app) as rt:
        ref = await rt.spawn(divider)
        await ref.send_many("q", [0, 2, 4])
        await stalled(ref)
        assert "skip" in await advice(rt, ref)
        assert await ref.skip() is True
        assert (await stalled(ref)).type == "KeyError"
        assert "skip" not in await advice(rt, ref)
        assert (await dead_values(ref), await ref.kv()) == ([0], {"inverse": 0.5})
        assert [event.name for event in await recorded(ref, "skipped")] == ["q:q"]
        testing.replay(app, await ref.history())


# Finding, schedules, workers and the blocking client


@both_stores
async def test_labels_are_inherited_kept_and_found(rig, app, world):
    @app.actor
    async def order(ctx):
        if ctx.incarnation == 1:
            ctx.label(region="eu", draft=None)
            ctx.continue_as_new()
        await ctx.call(world.job, "fine", id=f"kid of {ctx.id}")

    async def ids(**filters):
        return [info.id async for info in rt.list(**filters)]

    async with rig.open(app) as rt:
        for id in "ÖAB":
            labels = {"customer": str(id == "A"), "draft": "yes"}
            await (await rt.spawn(order, id=id, labels=labels)).result()
        info = await rt.ref("kid of A").info()
        assert (info.labels, info.parent) == ({"customer": "True", "region": "eu"}, "A")
        found = await ids(labels={"customer": "False"}, name="order", newest_first=True)
        assert found == ["B", "Ö"]
        assert (await ids(parent="B"), await ids(contains="F ö")) == (["kid of B"], ["kid of Ö"])
        assert await ids(labels={"draft": "yes"}) == []


@once
async def test_a_schedule_pauses_resumes_and_backfills(app, world):
    async def runs():
        return [info.id[-9:-4] async for info in rt.list(prefix="schedule:s/")]

    start = testing.exploration.START
    async with testing.open(app, start=start) as rt:
        await rt.schedule("s", world.do, "tick", cron="@hourly")
        await rt.advance(HOUR)
        assert [await rt.pause_schedule("s") for _ in range(2)] == [True, False]
        await rt.schedule("s", world.do, "tock", cron="@hourly")
        await rt.advance(2 * HOUR)
        assert ([each.paused async for each in rt.schedules()], await runs()) == ([True], ["01:00"])
        assert [await rt.resume_schedule("s") for _ in range(2)] == [True, False]
        await rt.advance(HOUR)
        for _ in range(2):
            assert await (await rt.run_schedule("s", start.replace(hour=2))).result() == "tock"
        assert await runs() == ["01:00", "02:00", "04:00"]
        for wrong in (start.replace(minute=1), start.replace(hour=9)):
            with pytest.raises(perdure.UsageError, match="not a past tick"):
                await rt.run_schedule("s", wrong)
        await (await rt.run_schedule("s")).result()
    assert world.counts == {"tick": 1, "tock": 3}


@both_stores
async def test_the_blocking_client_repairs(rig, app, world):
    def operate():
        with perdure.connect_sync(rig.url) as client:
            [worker] = client.workers()
            assert (worker.tags, {"do", "job v1"} <= {*worker.code}) == (["gpu"], True)
            assert (client.ref("a").retry(), client.retry(status="failed")) == (True, 1)
            assert [client.ref(id).result(timeout=30) for id in "ab"] == ["typo"] * 2
            with pytest.raises(CannotRetry) as caught:
                client.ref("a").rewind(1)
            assert caught.value.rewind_to == ("a", 1)
            assert len(client.ref("a").rewind(1, force=True)) == 2
            client.ref("a").result(timeout=30)
            client.schedule("s", "do", "tick", cron="@yearly")
            assert client.pause_schedule("s")
            assert client.run_schedule("s").result(timeout=30) == "tick"
            assert client.resume_schedule("s")

    async with rig.open(app, tags=["gpu"]) as rt:
        for id in "ab":
            await failed(rt, await rt.spawn(world.job, "typo", id=id))
        world.fix()
        await anyio.to_thread.run_sync(operate)
    async with rig.connect() as client:
        assert await client.workers() == []
    assert world.counts["before typo"] == 3
