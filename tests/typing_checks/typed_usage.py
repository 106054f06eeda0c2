"""Read by mypy and pyright, never run. A line that ends in `# rejected` must be an error."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, assert_type

import perdure
from perdure import Context

app = perdure.App()


@dataclass
class Order:
    id: int


@dataclass
class Refund:
    id: int


@app.activity(retry=perdure.Retry(attempts=5))
async def answer(text: str, loud: bool = False) -> str:
    return text.upper()


@app.activity
def measure(text: str) -> int:
    return len(text)


@app.actor
async def child(ctx: Context, count: int, label: str = "") -> float:
    return count / 2


@app.actor(name="renamed", version=2, raises=ValueError)
async def named(ctx: Context) -> Order:
    return Order(1)


@app.entity
@dataclass
class Account:
    balance: int = 0

    async def deposit(self, ctx: Context, amount: int, note: str = "") -> int:
        self.balance += amount
        ctx.alarm("idle", 60, Account.close)
        ctx.alarm("idle", timedelta(days=1), self.close)
        ctx.alarm("interest", 60, self.deposit, 1)
        ctx.alarm("interest", 60, Account.deposit, 1, "interest")
        ctx.alarm("interest", 60, self.deposit, "one")  # rejected
        assert_type(ctx.clear_alarm("idle"), bool)
        return self.balance

    def close(self, ctx: Context) -> str:
        return ctx.key


@app.entity(name="lamp", raises=ValueError)
@dataclass
class Lamp:
    on: bool = False

    def flip(self, ctx: Context) -> bool:
        return self.on


@app.actor
async def chat(ctx: Context, answered: int = 0) -> None:
    while not ctx.should_continue:
        match await ctx.race(ctx.receive("inbox", str), ctx.sleep(3600)):
            case (0, text):
                assert_type(text, str)
                answered += 1
                ctx.kv["last"] = f"{answered}: {await ctx.run(answer, text)}"
            case _:
                ctx.set_status("idle")
    ctx.continue_as_new(answered)


async def work(ctx: Context) -> None:
    assert_type(await ctx.run(answer, "a"), str)
    assert_type(await ctx.run(answer, "a", loud=True), str)
    assert_type(await ctx.run(measure.options(timeout=5), "a"), int)
    await ctx.run(answer, 1)  # rejected
    await ctx.run(measure)  # rejected
    await ctx.run(len, "a")  # rejected

    assert_type(await ctx.call(child, 1), float)
    assert_type(await ctx.call(child, 1, "a", id="b"), float)
    assert_type(await ctx.call(named), Order)
    assert_type(await ctx.call("by name", 1), Any)
    assert_type(await ctx.spawn(child, 1, delay=5), str)
    await ctx.call(child, "one")  # rejected
    await ctx.call(child)  # rejected
    await ctx.spawn(child, 1, "a", "b")  # rejected


async def mailbox(ctx: Context) -> None:
    assert_type(await ctx.receive("q"), Any)
    assert_type(await ctx.receive("q", Order), Order)
    assert_type(await ctx.receive("q", Order | Refund), Order | Refund)
    assert_type(await ctx.receive("q", list[Order]), list[Order])
    assert_type(await ctx.receive("q", Literal["yes", "no"]), Literal["yes", "no"])
    assert_type(await ctx.receive_many("q", int, limit=5), list[int])
    assert_type(await ctx.try_receive("q", int), int | None)
    assert_type(await ctx.wait_signal("s", bool | None), bool | None)
    assert_type((await ctx.receive_request("q", Order)).value, Order)
    assert_type(await ctx.ask("other", "q", 1, Order), Order)
    assert_type(ctx.kv.get("k"), Any)
    await ctx.receive(Order)  # rejected


async def branches(ctx: Context) -> None:
    task = ctx.task(ctx.run(measure, "a"))
    assert_type(await task, int)
    match await ctx.race(task, ctx.receive("q", Order | Refund), ctx.sleep(1)):
        case (0, size):
            assert_type(size, int)
        case (1, message):
            assert_type(message, Order | Refund)
        case (2, nothing):
            assert_type(nothing, None)

    both = await ctx.gather(ctx.run(answer, "a"), ctx.run(measure, "a"))
    assert_type(both, list[str | int])

    runs = [ctx.run(measure, word) for word in ("a", "b")]
    assert_type(await ctx.gather(*runs, limit=2), list[int])
    assert_type(await ctx.gather(*runs, return_exceptions=True), list[int | BaseException])
    assert_type(await ctx.race(*runs), tuple[int, int])
    await ctx.gather(runs)  # rejected


async def entities(ctx: Context) -> None:
    account = ctx.entity(Account, "ada")
    assert_type(await account.ask(Account.deposit, 10), int)
    assert_type(await account.ask(Account.close), str)
    assert_type(await account.tell(Account.deposit, 10, "gift"), bool)
    await account.ask(Account.deposit, "ten")  # rejected
    await account.tell(Lamp.flip)  # rejected


async def client() -> None:
    async with app.open("chat.db") as rt:
        assert_type(rt, perdure.Runtime)
        ref = await rt.spawn(chat, id="ada", exist_ok=True)
        await ref.send("inbox", "hello")
        print(await ref.wait_for_kv("last"))
        assert_type(await ref.ask("q", 1, Order), Order)
        assert_type(await (await rt.spawn(child, 1)).result(), float)
        assert_type(await (await rt.spawn(answer, "a")).result(), str)
        assert_type(await (await rt.spawn("by name")).result(), Any)
        assert_type(await rt.ref("id", named).result(), Order)
        await rt.spawn(child, "one")  # rejected
        await rt.spawn(child)  # rejected

        account = rt.entity(Account, "ada")
        assert_type(await account.ask(Account.deposit, 10), int)
        assert_type(await account.ask(Account.deposit, 10, "gift", key="k"), int)
        assert_type(await rt.entity(Lamp, "hall").ask(Lamp.flip), bool)
        assert_type(await account.state(), Account)
        await account.ask(Account.deposit, "ten")  # rejected
        await account.ask(Lamp.flip)  # rejected
        await account.tell(Account.deposit)  # rejected

        assert_type(await rt.schedule("nightly", measure, "a", cron="0 2 * * *"), bool)
        await rt.schedule("nightly", measure, 1, cron="0 2 * * *")  # rejected
        async for info in rt.list(status="running"):
            assert_type(info, perdure.Info)


def blocking() -> None:
    with perdure.connect_sync("chat.db") as client:
        ref = client.spawn(child, 1, id="half")
        assert_type(ref.result(timeout=5), float)
        assert_type(ref.send("q", 1, key="k"), bool)
        assert_type(ref.ask("q", 1, Order, timeout=5), Order)
        assert_type(ref.info(), perdure.Info)
        assert_type(next(ref.watch()), perdure.Info)
        assert_type(next(client.list(prefix="a")), perdure.Info)
        assert_type(next(client.schedules()), perdure.Schedule)
        assert_type(client.delete("half"), int)
        assert_type(client.entity(Account, "ada").ask(Account.deposit, 1, timeout=5), int)
        client.spawn(child, "one")  # rejected
        client.list(status="asleep")  # rejected
        ref.send(1, 1)  # rejected
        client.entity(Account, "ada").tell(Account.deposit, "ten")  # rejected
        perdure.connect_async("chat.db")  # rejected


async def fetch(page: int) -> Order:
    return Order(page)


async def in_an_async_activity() -> None:
    activity = perdure.current_activity(Account)
    assert_type(activity.deps, Account)
    assert_type(perdure.current_activity().deps, Any)
    assert_type(activity.client, perdure.Client)
    assert_type(activity.idempotency_key, str)
    assert_type(await activity.emit("out", 1), None)
    assert_type(await activity.step("a", fetch, 1), Order)
    assert_type(await activity.step("b", Refund, id=1), Refund)
    await activity.step("c", fetch, "one")  # rejected
    await activity.step(1, fetch, 1)  # rejected
    activity.deps.missing()  # rejected
    async for item in activity.client.ref("a").stream("out", Order, after=1):
        match item:
            case perdure.Item(value=value):
                assert_type(value, Order)
            case perdure.Retraction(offsets=offsets):
                assert_type(offsets, tuple[int, ...])
        print(item.offset)
        print(item.value)  # rejected
    async for untyped in activity.client.ref("a").stream("out"):
        assert_type(untyped, perdure.Item[Any] | perdure.Retraction)


def in_a_plain_activity() -> None:
    activity = perdure.current_activity(Account, sync=True)
    assert_type(activity.deps, Account)
    assert_type(perdure.current_activity(sync=True).client, perdure.SyncClient)
    assert_type(activity.step("a", Refund, 1), Refund)
    activity.emit("out", 1)
    activity.step("b", Refund)  # rejected
    items = activity.client.ref("a").stream("out", str, timeout=1)
    assert_type(next(items), perdure.Item[str] | perdure.Retraction)
    activity.client.ref("a").stream("out", after="1")  # rejected
