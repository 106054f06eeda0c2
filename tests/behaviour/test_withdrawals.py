"""G16: an unread ask is withdrawn when its asker gives up, or is in a deadlock."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest
from behaviour import ledger
from behaviour.harness import both_stores, stalled, together, until, waiting
from behaviour.ledger import Purse

import perdure
from perdure import Context, testing

pytestmark = pytest.mark.anyio

askers, servers = perdure.App(), perdure.App()
both = perdure.App()


@askers.actor
async def asker(ctx, value, key=None):
    """Asks the counter, until it is told to give up."""
    ask = ctx.entity("Counter", "a").ask("add", value, key=key)
    return (await ctx.race(ask, ctx.wait_signal("give up")))[1]


@servers.entity
@dataclass
class Counter:
    seen: tuple[str, ...] = ()

    def add(self, ctx: Context, value: str) -> int:
        self.seen += (value[:10],)
        return len(self.seen)

    async def pause(self, ctx: Context) -> None:
        await ctx.wait_signal("go")

    async def stall(self, ctx: Context) -> None:
        await ctx.wait_signal("stall")
        if BROKEN:
            ctx.sleep(1)


BROKEN = []
both.include(askers)
both.include(servers)


async def asking(client, value, key=None):
    ref = await client.spawn(asker, value, key)
    await waiting(ref, "reply")
    return ref


async def give_up(ref):
    await ref.signal("give up")
    assert await ref.result() is None


async def paused(client):
    counter = client.entity(Counter, "a")
    await counter.tell(Counter.pause)
    await waiting(counter.ref, "signal")
    return counter


@both_stores
@pytest.mark.parametrize("target", ["here", "elsewhere", "unowned", "stalled", "paged out"])
async def test_g16_an_ask_that_is_given_up_unread_never_runs(rig, target):
    backlog = ["x" * 400_000] * 12 if target == "paged out" else []
    async with AsyncExitStack() as stack:
        rt = await stack.enter_async_context(rig.open(both if target == "here" else askers))
        counter = rt.entity(Counter, "a")
        if target not in ("here", "unowned"):
            await stack.enter_async_context(rig.open(servers))
        if target == "stalled":
            BROKEN.append(True)
            await counter.tell(Counter.stall)
            await counter.ref.signal("stall")
            await stalled(counter.ref)
            BROKEN.clear()
        elif target != "unowned":
            await paused(rt)
        for value in backlog:
            await counter.tell(Counter.add, value)
        refs = [await asking(rt, value) for value in "abcde"]
        for index in (2, 0, 4):
            await give_up(refs[index])

        async def buried():
            return len(letters := await counter.ref.dead_letters()) == 3 and letters

        letters = await until(buried)
        assert {(*each.value["args"], each.redrivable) for each in letters} == {
            (value, False) for value in "ace"
        }
        signals = target == "stalled"
        assert (await counter.ref.info()).unread == len(backlog) + 2 + signals
        assert (await counter.ref.redrive(), await rt.check()) == (0, [])

        if target == "unowned":
            await stack.enter_async_context(rig.open(servers))
        await (counter.ref.resume() if target == "stalled" else counter.ref.signal("go"))
        assert await counter.ask(Counter.add, "z") == len(backlog) + 3
        assert (await counter.state()).seen[-3:] == ("b", "d", "z")
        assert await refs[3].result() == len(backlog) + 2


@both_stores
async def test_g16_a_debit_whose_ask_times_out_unread_is_not_deposited(rig, app):
    @app.entity
    @dataclass
    class Account:
        balance: int = 100

        async def deposit(self, ctx: Context, amount: int) -> int:
            self.balance += amount
            return self.balance

        async def transfer(self, ctx: Context, amount: int) -> None:
            self.balance -= amount
            deposit = ctx.entity(Account, "bob").ask(Account.deposit, amount)
            if (await ctx.race(deposit, ctx.sleep(0.01)))[0]:
                raise perdure.Fail("too slow")

        async def pause(self, ctx: Context) -> None:
            await ctx.wait_signal("go")

    async with rig.open(app) as rt:
        ada, bob = rt.entity(Account, "ada"), rt.entity(Account, "bob")
        await bob.tell(Account.pause)
        with pytest.raises(perdure.AskFailed, match="too slow"):
            await ada.ask(Account.transfer, 30)
        await bob.ref.signal("go")
        assert [await each.ask(Account.deposit, 0) for each in (ada, bob)] == [100, 100]


@both_stores
async def test_g16_the_key_of_a_withdrawn_ask_may_be_used_again(rig):
    async with rig.open(both) as rt:
        counter = await paused(rt)
        await give_up(await asking(rt, "first", "k"))
        await until(counter.ref.dead_letters)
        again = await asking(rt, "second", "k")
        await counter.ref.signal("go")
        assert await again.result() == await counter.ask(Counter.add, "third", key="k") == 1
        assert (await counter.state()).seen == ("second",)


@both_stores
async def test_g16_a_keyed_ask_that_is_retried_at_once_runs_once(rig, app):
    app.include(servers)

    @app.actor
    async def retrier(ctx):
        for timeout in (0, 0, 0, 3600):
            ctx.set_status(timeout)
            ask = ctx.entity(Counter, "a").ask(Counter.add, "x", key="k")
            _, result = await ctx.race(ask, ctx.sleep(timeout))
        return result

    async def patient():
        return (await ref.info()).custom_status

    async with rig.open(app) as rt:
        counter, ref = await paused(rt), await rt.spawn(retrier)
        await until(patient)
        await counter.ref.signal("go")
        assert (await ref.result(), await counter.ask(Counter.add, "y")) == (1, 2)


@both_stores
@pytest.mark.parametrize("leaving", [1, 2])
async def test_g16_a_shared_ask_stays_until_its_last_asker_gives_up(rig, leaving):
    async with rig.open(both) as rt:
        counter = await paused(rt)
        refs = [await asking(rt, "shared", "k") for _ in "12"]
        for ref in refs[:leaving]:
            await give_up(ref)
        await counter.ref.signal("go")
        assert await counter.ask(Counter.add, "z") == 3 - leaving
        assert await refs[1].result() == (1 if leaving == 1 else None)


# Deadlocks

circles = perdure.App()


@circles.actor
async def link(ctx, next: str, timeout: float | None = None):
    """Asks the next actor before it answers its own asker, and gives the error if there is one."""
    await ctx.wait_signal("go")
    try:
        ask, error = ctx.ask(next, "q", None), None
        await (ask if timeout is None else ctx.race(ask, ctx.sleep(timeout)))
    except perdure.AskFailed as failure:
        error = f"{failure.type}: {failure}"
    ctx.set_status(error or "answered")
    while True:
        (await ctx.receive_request("q")).reply()


@circles.actor
async def parent(ctx, depth: int):
    if depth:
        return await ctx.call(parent, depth - 1, id=f"level {depth - 1}")
    await ctx.sleep(5)
    try:
        await ctx.ask("top", "q", None)
    except perdure.AskFailed as failure:
        return f"{failure.type}: {failure}"


async def ring(client, size, timeout=None):
    ids = [f"n{index}" for index in range(size)]
    refs = [await client.spawn(link, ids[n - 1], timeout, id=ids[n]) for n in range(size)]
    for ref in refs:
        await ref.signal("go")
    return refs


async def statuses(refs):
    found = [(await ref.info()).custom_status for ref in refs]
    return all(found) and found


@both_stores
async def test_g16_of_two_entities_that_ask_each_other_one_fails(rig):
    async with rig.connect() as client:
        ada, bob = client.entity(Purse, "ada"), client.entity(Purse, "bob")
        await ada.tell(Purse.pay_by_ask, "bob", 10)
        await bob.tell(Purse.pay_by_ask, "ada", 10)
        async with rig.open(ledger.app):
            await together(ada.ask(Purse.add, 0), bob.ask(Purse.add, 0))
        assert sorted([(await ada.state()).balance, (await bob.state()).balance]) == [90, 110]
        letters = await ada.ref.dead_letters() + await bob.ref.dead_letters()
        assert sorted((each.value["method"], each.redrivable) for each in letters) == [
            ("add", False),
            ("pay_by_ask", True),
        ]
        assert all("wait for each other in a circle" in each.reason for each in letters)


@both_stores
async def test_g16_a_circle_is_broken_across_workers_that_keep_one_actor_in_memory(rig):
    async with rig.open(circles, max_resident=1) as rt, rig.open(circles, max_resident=1):
        refs = await ring(rt, 12)
        assert (await until(lambda: statuses(refs))).count("answered") == 11


@pytest.mark.parametrize("size", [1, 2, 30])
@pytest.mark.parametrize("upset", ["none", "restart", "eviction"])
async def test_g16_one_ask_of_a_circle_fails_within_five_seconds(size, upset):
    async with testing.open(circles, max_resident=1 if upset == "eviction" else 100) as rt:
        refs = await ring(rt, size)
        if upset == "restart":
            await rt.restart()
        await rt.advance(5)
        [error] = [each for each in await statuses(refs) if each != "answered"]
        assert error.startswith("Deadlock: ")
        assert error.count("'n") == 1 + min(size + 1, 20)
        assert await rt.check() == []


async def test_g16_the_newest_ask_of_a_circle_is_the_one_that_fails():
    async with testing.open(circles) as rt:
        refs = [await rt.spawn(link, next, id=id) for id, next in ("ab", "bc", "ca")]
        for index in (2, 0, 1):
            await refs[index].signal("go")
            await rt.advance(10)
        assert [each == "answered" for each in await statuses(refs)] == [True, False, True]


@pytest.mark.parametrize("depth", [2, 12])
@pytest.mark.parametrize("max_resident", [1, 100])
async def test_g16_a_circle_may_run_through_children(max_resident, depth):
    async with testing.open(circles, max_resident=max_resident) as rt:
        error = await (await rt.spawn(parent, depth, id="top")).result()
        assert error.startswith("Deadlock: ")
        assert all(name in error for name in ("'top'", "'level 1'", "'level 0'"))


async def test_g16_a_circle_with_a_timer_is_no_deadlock():
    async with testing.open(circles) as rt:
        refs = [await rt.spawn(link, "b", 60, id="a"), await rt.spawn(link, "a", id="b")]
        for ref in refs:
            await ref.signal("go")
        await rt.advance(59)
        assert [(await ref.info()).custom_status for ref in refs] == [None, None]
        await rt.advance(1)
        assert await statuses(refs) == ["answered"] * 2


async def test_g16_a_circle_that_a_slow_third_party_can_open_is_no_deadlock(app):
    app.include(circles)

    @app.actor
    async def slow(ctx):
        await ctx.sleep(60)
        (await ctx.receive_request("q")).reply()

    @app.actor
    async def hedger(ctx):
        winner, _ = await ctx.race(ctx.ask("b", "q", None), ctx.ask("slow", "q", None))
        (await ctx.receive_request("q")).reply()
        return winner

    async with testing.open(app) as rt:
        await rt.spawn(slow, id="slow")
        other = await rt.spawn(link, "a", id="b")
        ref = await rt.spawn(hedger, id="a")
        await other.signal("go")
        assert await ref.result() == 1
        await rt.advance(0)
        assert await statuses([other]) == ["answered"]


async def test_g16_a_circle_is_found_after_an_ask_in_it_was_read_given_up_and_repeated(app):
    @app.entity
    @dataclass
    class Peer:
        async def start(self, ctx: Context) -> None:
            def ask():
                return ctx.entity(Peer, "b").ask(Peer.call_back, key="k")

            await ctx.race(ask(), ctx.sleep(10))
            await ctx.sleep(10)
            await ask()

        async def call_back(self, ctx: Context) -> None:
            await ctx.sleep(30)
            await ctx.entity(Peer, "a").ask(Peer.start)

    async with testing.open(app) as rt:
        with pytest.raises(perdure.AskFailed, match="in a circle"):
            await rt.entity(Peer, "a").ask(Peer.start)


async def test_g16_a_circle_whose_asks_have_all_been_read_is_broken_too():
    app = perdure.App()

    @app.actor
    async def polite(ctx, other):
        await ctx.wait_signal("go")
        answer = ctx.task(ctx.ask(other, "in", "after you"))
        request = await ctx.receive_request("in")
        try:
            await answer
            return "answered"
        except perdure.AskFailed as error:
            return error.type
        finally:
            request.reply()

    async with testing.open(app) as rt:
        refs = [await rt.spawn(polite, other, id=id) for id, other in ("ab", "ba")]
        for ref in refs:
            await ref.signal("go")
        assert sorted([await ref.result() for ref in refs]) == ["Deadlock", "answered"]
        assert await rt.check() == []
