"""The app whose actors are in the stored fixtures. Their journals replay against it as it is."""

import time
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import perdure
from perdure import Context
from perdure.plugins import postgres, sqlite

SQLITE = Path(__file__).with_name("format-1.sqlite")
DUMP = Path(__file__).with_name("format-1.sql")
SCHEMA = "perdure_format_1"
MADE = datetime(2026, 1, 1, tzinfo=UTC)
HOUR = 3600
LIMITS = perdure.Limits(payload=4096)

app = perdure.App()


class Clock:
    """A plugin that runs the store's clock from `start`, so that today's date plays no part."""

    def __init__(self, start):
        self.offset = int(start.timestamp()) * 10**9 - time.monotonic_ns()

    def now(self):
        return (time.monotonic_ns() + self.offset) // 1000

    @perdure.hookimpl
    def perdure_open_store(self, url, options):
        options = replace(options, clock=self.now)
        return postgres.perdure_open_store(url, options) or sqlite.perdure_open_store(url, options)


@dataclass
class Order:
    price: Decimal
    day: date
    label: bytes


@dataclass
class Refund:
    price: Decimal


class Declined(Exception):
    pass


ORDER = Order(Decimal("9.50"), date(2026, 2, 3), b"\x00\xff")


@app.activity
async def double(number: int) -> int:
    return 2 * number


@app.activity(raises=Declined)
async def decline() -> None:
    raise Declined("no funds", Decimal("0.25"))


@app.activity(retry=perdure.Retry(5, delay=HOUR, max_delay=HOUR))
async def flaky() -> int:
    if (attempt := perdure.current_activity().attempt) == 1:
        raise ConnectionError("the bank is down")
    return attempt


@app.activity(tag="gpu")
async def render(text: str) -> str:
    return text.upper()


@app.actor
async def echo(ctx: Context, value):
    return value


@app.actor
async def doomed(ctx: Context):
    raise perdure.Fail("out of stock")


@app.actor
async def reader(ctx: Context):
    return await ctx.receive("go")


@app.actor
async def approval(ctx: Context):
    return await ctx.wait_signal("approved")


@app.actor
async def sleeper(ctx: Context):
    await ctx.sleep(HOUR)
    return "awake"


@app.actor
async def jobs(ctx: Context):
    return await ctx.gather(ctx.run(flaky), ctx.run(render, "sale"))


@app.actor
async def parent(ctx: Context):
    return ["from", await ctx.task(ctx.call(reader, id="child"))]


@app.actor
async def asker(ctx: Context):
    return await ctx.ask("oracle", "questions", 20)


@app.actor
async def oracle(ctx: Context):
    """Answers one request, holds the next until told to go on, and leaves a third unread."""
    first = await ctx.receive_request("questions")
    first.reply(first.value + 1)
    held = await ctx.receive_request("questions")
    await ctx.receive("go")
    held.reply(held.value + 2)
    last = await ctx.receive_request("questions")
    last.reply(last.value + 3)
    return [first.value, held.value, last.value]


@app.actor
async def batch(ctx: Context):
    first = await ctx.receive_many("numbers", int, limit=2)
    await ctx.receive("go")
    return [first, await ctx.receive_many("numbers", int, limit=10)]


@app.actor
async def typed(ctx: Context, order: Order) -> tuple[Order, Order | Refund, Order | Refund]:
    first = await ctx.receive("changes", Order | Refund)
    await ctx.receive("go")
    return order, first, await ctx.receive("changes", Order | Refund)


@app.actor
async def buggy(ctx: Context):
    number = await ctx.receive("go", int)
    if not FIXED:
        raise ValueError("unlucky")
    return number


FIXED = True  # False only while the fixtures are made.


@app.actor
async def continued(ctx: Context, *, again: bool = False):
    """Carries KV, unread mail and a timed-out signal into its second incarnation."""
    if not again:
        ctx.kv.update(kept=1, changed=2, deleted=3)
        await ctx.receive("start")
        await ctx.race(ctx.wait_signal("late"), ctx.sleep(0.001))
        ctx.continue_as_new(again=True)
    base = dict(ctx.kv)
    ctx.kv.update(changed=20, added=40)
    del ctx.kv["deleted"]
    await ctx.receive("go")
    winner, _ = await ctx.race(ctx.wait_signal("late"), ctx.sleep(0.001))
    return [base, dict(ctx.kv), winner, await ctx.receive("start")]


@app.actor
async def checkpointed(ctx: Context, total: int = 0):
    if amount := await ctx.receive("go", int):
        ctx.kv["last"] = amount
        ctx.checkpoint(total + amount)
    return [total, ctx.kv["last"]]


@app.actor
async def chance(ctx: Context):
    """Replay must derive these again, or the KV that it sets will not match."""
    ctx.kv["drawn"] = drawn = [str(ctx.uuid()), ctx.random.random(), ctx.now().isoformat()]
    await ctx.receive("go")
    return drawn


@app.actor(version=2)
async def tour(ctx: Context):
    """Records the kinds of event that no other actor does, and returns what each gave it."""
    ctx.set_status({"step": "één"})
    seen = [ctx.patched("new"), await ctx.try_receive("nothing", default="empty")]
    task = ctx.task(ctx.run(double, 4))
    seen += [await task, await ctx.race(task, ctx.sleep(HOUR)), ctx.should_continue]
    try:
        await ctx.run(decline)
    except Declined as error:
        seen.append(repr(error))
    try:
        await ctx.send("nobody", "go", "x" * 5000)
    except perdure.PayloadError:
        seen.append("too large")
    seen.append(await ctx.spawn(reader, id="spawned", send=("go", "hello")))
    seen.append(await ctx.call(echo, "called", id="called"))
    seen.append(await ctx.send(ctx.id, "chores", "bad", key="once"))
    (await ctx.receive_request("chores")).fail(perdure.Fail("not today"))
    seen.append(await ctx.race(ctx.wait_signal("nudge"), ctx.sleep(HOUR)))
    await ctx.receive("go")
    return seen


@app.entity
@dataclass
class Account:
    balance: Decimal = Decimal(0)

    def deposit(self, ctx: Context, amount: Decimal) -> Decimal:
        self.balance += amount
        ctx.alarm("interest", HOUR, Account.pay_interest, 2)
        return self.balance

    def pay_interest(self, ctx: Context, factor: int) -> None:
        self.balance *= factor
        ctx.kv["paid"] = self.balance
