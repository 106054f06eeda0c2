"""G15: an entity's method is all or nothing."""

import random
import subprocess
import sys
from dataclasses import dataclass

import anyio
import pytest
from behaviour import ledger
from behaviour.harness import both_stores, recorded, until, waiting
from behaviour.ledger import Purse
from behaviour.test_payload_plugins import Gate, Scramble, at_rest

import perdure
from perdure import Context, testing

pytestmark = pytest.mark.anyio

# A bank

NAMES = ["ada", "bob", "eve"]
PAYMENTS = [Purse.pay, Purse.pay_and_fail, Purse.pay_by_ask, Purse.pay_twice, Purse.pay_later]


async def close_a_purse(client):
    closed = client.entity(Purse, "closed")
    await closed.tell(Purse.add, 0)
    await closed.ref.terminate()


async def trade(client, chance, count, payments=PAYMENTS):
    for _ in range(count):
        payer, payee = chance.sample(NAMES, 2)
        purse, payee = client.entity(Purse, payer), chance.choice([payee] * 5 + ["closed"])
        await purse.tell(chance.choice(payments), payee, chance.randint(1, 80))
        if chance.random() < 0.1:
            await purse.ref.redrive()


async def check_the_books(client):
    """Wait until two rounds of calls find nothing else to have run, and count the money."""
    purses, counts = [client.entity(Purse, name) for name in NAMES], []
    while len(counts) < 2 or counts[-1] - counts[-2] > len(purses):
        for purse in purses:
            await purse.ask(Purse.add, 0)
        starts = [await recorded(purse.ref, "checkpoint") for purse in purses]
        counts.append(sum(map(len, starts)))
    balances = [(await purse.state()).balance for purse in purses]
    assert sum(balances) == 300
    assert balances != [100] * 3
    assert [(await purse.ref.kv())["balance"] for purse in purses] == balances
    assert await client.check() == []


@both_stores
async def test_g15_a_bank_keeps_its_total_while_workers_are_killed(rig):
    chance, command = random.Random(1), [sys.executable, ledger.__file__, rig.url]
    unasking = [Purse.pay, Purse.pay_and_fail, Purse.pay_later]
    async with rig.connect() as client:
        await close_a_purse(client)
        for _ in range(3):
            await trade(client, chance, 3)
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as worker:
                try:
                    await client.entity(Purse, "new").ask(Purse.add, 0)
                    await trade(client, chance, 20, unasking)
                finally:
                    worker.kill()
    async with rig.open(ledger.app, lease=0.2) as rt:
        await check_the_books(rt)


def test_g15_a_bank_keeps_its_total_whatever_the_order_and_the_crashes():
    async def scenario(rt):
        await close_a_purse(rt)
        await rt.entity(Purse, "ada").ask(Purse.pay, "bob", 1)
        await trade(rt, random, 20)
        await rt.advance(100)
        await check_the_books(rt)

    testing.explore(ledger.app, scenario, runs=12)


@both_stores
async def test_g15_a_transfer_that_fails_after_its_tell_pays_nothing_even_if_redriven(rig):
    async with rig.open(ledger.app) as rt:
        ada = rt.entity(Purse, "ada")
        await ada.tell(Purse.pay_and_fail, "bob", 30)
        for _ in "12":
            await until(ada.ref.dead_letters)
            assert (await ada.state(), await ada.ref.kv()) == (Purse(100), {})
            assert [info.id async for info in rt.list()] == [ada.id]
            assert await ada.ref.redrive() == 1


# Methods that each test writes for itself


@pytest.fixture
def script(app):
    """Make a function the body of the method `run`, of an entity with the field `count`."""

    def define(body):
        @app.entity(name="Script")
        @dataclass
        class Script:
            count: int = 0

            async def run(self, ctx: Context):
                return await body(self, ctx)

            def run_soon(self, ctx: Context) -> None:
                ctx.alarm("soon", 0, self.run)

            def read(self, ctx: Context) -> int:
                return self.count

            def bump(self, ctx: Context) -> None:
                self.count += 1

        return body

    return define


def scripted(client):
    return client.entity("Script", "a")


async def unread(ref):
    return [message.value for message in await ref.peek()]


async def outcome(op):
    try:
        return await op
    except perdure.WorkError as error:
        return f"{type(error).__name__}: {error}"


async def attempts(ctx, at):
    """Sends and spawns with every kind of answer. Each id starts with `at`."""
    box, new, ended = (at + name for name in ("box", "new", "ended"))
    tries = [
        lambda: ctx.send(box, "q", 1, key="old"),
        lambda: ctx.send(box, "refused", 2, key="k"),
        lambda: ctx.send(box, "q", 3, key="k"),
        lambda: ctx.send(box, "q", 4, key="k"),
        lambda: ctx.signal(box, "q", 5, key="k"),
        lambda: ctx.send(box, "q", 6, key="full"),
        lambda: ctx.send(box, "q", 7, key="full"),
        lambda: ctx.send(box, "q", 8, key="k"),
        lambda: ctx.spawn("absent", id=box),
        lambda: ctx.spawn("absent", id=box, exist_ok=True),
        lambda: ctx.spawn("absent", id=box, exist_ok=True, send=("q", 9)),
        lambda: ctx.spawn("other", id=box, exist_ok=True),
        lambda: ctx.send(ended, "q", 10),
        lambda: ctx.spawn("absent", id=ended, exist_ok=True),
        lambda: ctx.spawn("absent", id=ended, exist_ok=True, send=("q", 11)),
        lambda: ctx.spawn("absent", id=new, send=("refused", 12)),
        lambda: ctx.send(new, "q", 13),
        lambda: ctx.spawn("absent", id=new, send=("q", 14)),
        lambda: ctx.spawn("absent", id=new, send=("q", 15)),
        lambda: ctx.spawn("other", id=new, exist_ok=True),
        lambda: ctx.spawn("absent", id=new, exist_ok=True, send=("q", 16)),
        lambda: ctx.send(new, "q", "SECRET"),
        lambda: ctx.send(new, "q", 18),
    ]
    return [str(await outcome(attempt())).replace(at, "") for attempt in tries]


@both_stores
async def test_g15_held_sends_and_spawns_answer_as_those_of_any_actor_do(rig, app, script):
    plain = app.actor(attempts)
    script(lambda self, ctx: attempts(ctx, "held/"))
    async with rig.open(app, [Gate(), Scramble()], limits=perdure.Limits(unread=3)) as rt:
        for at in ("plain/", "held/"):
            await (await rt.spawn("absent", id=at + "box")).send("q", 0, key="old")
            await (await rt.spawn("absent", id=at + "ended")).terminate()
        expected = await (await rt.spawn(plain, "plain/")).result()
        assert await scripted(rt).ask("run") == expected
        assert {each.partition(":")[0] for each in expected} == {
            *("True", "False", "box", "new", "ended", "SendRefused", "MailboxFull"),
            *("ActorExists", "ActorEnded", "ActorNotFound"),
        }
        assert await unread(rt.ref("held/box")) == [0, 3, 5]
        assert await unread(rt.ref("held/new")) == [14, 16, "SECRET"]
    assert b"SECRET" not in at_rest(rig.url)


@both_stores
@pytest.mark.parametrize("trouble", ["ActorEnded", "MailboxFull", "ActorNotFound", "ActorExists"])
async def test_g15_a_write_that_is_refused_at_the_commit_undoes_them_all(rig, app, script, trouble):
    go = anyio.Event()

    @app.activity
    async def pause():
        await go.wait()

    @script
    async def _(self, ctx):
        self.count = ctx.kv["count"] = 1
        await ctx.send("first", "q", 1)
        await ctx.send("second", "q", 2)
        await ctx.spawn("absent", id="third")
        await ctx.run(pause)

    async with rig.open(app, [Scramble()], limits=perdure.Limits(unread=2)) as rt:
        first, second = [await rt.spawn("absent", id=id) for id in ("first", "second")]
        entity = scripted(rt)
        await entity.tell("run")
        await waiting(entity.ref, "activity")
        assert await unread(first) == []
        if trouble == "MailboxFull":
            await second.send_many("q", [0, 0])
        elif trouble == "ActorExists":
            await rt.spawn("absent", id="third")
        else:
            await second.terminate()
        if trouble == "ActorNotFound":
            await rt.delete("second")
        go.set()
        [letter] = await until(entity.ref.dead_letters)
        assert (letter.reason.partition(":")[0], letter.redrivable) == (trouble, True)
        assert (await entity.ask("read"), await entity.ref.kv(), await unread(first)) == (0, {}, [])


WAITS = {
    "ask": lambda ctx: ctx.ask("helper", "q", None),
    "call": lambda ctx: ctx.call("help", id="helper"),
    "queue": lambda ctx: ctx.receive("q"),
    "signal": lambda ctx: ctx.wait_signal("s"),
    "task": lambda ctx: ctx.task(ctx.receive("q")),
    "gather": lambda ctx: ctx.gather(ctx.receive("q"), ctx.try_receive("r")),
    "race": lambda ctx: ctx.race(ctx.wait_signal("s"), ctx.sleep(3600)),
}


@both_stores
@pytest.mark.parametrize("wait", WAITS)
async def test_g15_a_method_that_waits_commits_first_and_rolls_back_only_to_there(
    rig, app, script, wait
):
    @app.actor
    async def help(ctx):
        await ctx.wait_signal("s")
        if wait == "ask":
            (await ctx.receive_request("q")).reply()

    @script
    async def _(self, ctx):
        for self.count in (1, 2):
            ctx.kv["count"] = self.count
            await ctx.send("box", "q", self.count)
            if self.count == 1:
                await WAITS[wait](ctx)
        raise perdure.Fail("late")

    async def committed(client):
        entity = scripted(client)
        return await entity.state(), await entity.ref.kv(), await unread(client.ref("box"))

    async with rig.open(app) as rt:
        box = await rt.spawn("absent", id="box")
        if wait == "ask":
            await rt.spawn(help, id="helper")
        await scripted(rt).tell("run")
        await until(box.peek)
        assert await committed(rt) == ({"count": 1}, {"count": 1}, [1])
    async with rig.open(app) as rt:
        ref = scripted(rt).ref
        await ref.send("q", None)
        await rt.ref("helper" if wait in ("ask", "call") else ref.id).signal("s")
        [letter] = await until(ref.dead_letters)
        assert "already committed" in letter.reason
        assert (letter.redrivable, await ref.redrive()) == (False, 0)
        assert await committed(rt) == ({"count": 1}, {"count": 1}, [1])


@both_stores
async def test_g15_a_method_may_wait_for_a_message_that_it_sends_itself(rig, app, script):
    @script
    async def _(self, ctx):
        reading = ctx.task(ctx.wait_signal("s"))
        await ctx.signal(ctx.id, "s", "echo")
        return await reading

    async with rig.open(app) as rt:
        assert await scripted(rt).ask("run") == "echo"


@both_stores
async def test_g15_an_alarm_that_fails_after_a_commit_is_not_redriven(rig, app, script):
    @script
    async def _(self, ctx):
        self.count += 1
        await ctx.send(ctx.id, "q", None)
        await ctx.receive("q")
        self.count += 1
        raise perdure.Fail("late")

    async with rig.open(app) as rt:
        entity = scripted(rt)
        await entity.tell("run_soon")
        [letter] = await until(entity.ref.dead_letters)
        assert (letter.redrivable, await entity.ask("read")) == (False, 1)


@both_stores
@pytest.mark.parametrize("asks", [False, True], ids=["tells", "tells-and-asks"])
@pytest.mark.parametrize("start", ["run", "run_soon"])
@pytest.mark.parametrize("end", ["returns", "raises", "is cancelled"])
async def test_g15_the_clean_up_of_a_task_shares_its_methods_outcome(
    rig, app, script, start, end, asks
):
    app.include(ledger.app)

    @script
    async def _(self, ctx):
        async def task():
            try:
                await ctx.sleep(3600)
            finally:
                self.count = ctx.kv["count"] = 1
                await ctx.send("box", "q", 1)
                if asks:
                    await ctx.entity(Purse, "ada").ask(Purse.add, 0)

        ctx.task(task())
        await ctx.sleep(0)
        if end == "raises":
            raise perdure.Fail("no")
        if end == "is cancelled":
            await ctx.wait_signal("never")

    async with rig.open(app) as rt:
        box, entity = await rt.spawn("absent", id="box"), scripted(rt)
        await entity.tell(start)
        if end == "is cancelled":
            await waiting(entity.ref, "signal")
            await entity.ref.cancel()
            with pytest.raises(perdure.ActorCancelled):
                await entity.ref.result()
        else:
            await until(box.peek if end == "returns" else entity.ref.dead_letters)
            await entity.ask("read")
        expected = (1, {"count": 1}, [1]) if end == "returns" else (0, {}, [])
        count = (await entity.state())["count"]
        assert (count, await entity.ref.kv(), await unread(box)) == expected


@both_stores
async def test_g15_a_method_that_changes_nothing_writes_no_state(rig, app, script, tmp_path):
    class RollOver:
        @perdure.hookimpl
        def perdure_should_continue(self, events):
            return events > 100

    def look(store, worker, writes):
        written.extend(each for each in writes if b'"count"' in getattr(each, "chunk", b""))
        return store.commit(worker, writes)

    script(None)
    rig.intercept, written = look, []
    for count in (1, 2):
        async with rig.open(app) as rt:
            await scripted(rt).ask("bump")
            assert written
            written.clear()
            assert [await scripted(rt).ask("read") for _ in range(20)] == [count] * 20
            assert (written, await scripted(rt).state()) == ([], {"count": count})
    async with rig.open(app, [RollOver()]) as rt:
        entity = scripted(rt)
        testing.replay(app, await entity.ref.history())
        assert [await entity.ask("read") for _ in range(10)] == [2] * 10
        assert await rt.prune() > 0
    async with rig.connect() as client, perdure.connect(tmp_path / "copy.db") as copy:
        await client.copy_to(copy)
        assert await scripted(copy).state() == {"count": 2}
    async with app.open(tmp_path / "copy.db") as rt:
        assert (await scripted(rt).ask("read"), await rt.check()) == (2, [])
