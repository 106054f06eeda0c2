"""The actors that the fixtures of format 2 hold beside those of `frozen`."""

import base64
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import anyio
from format import frozen
from format.frozen import HOUR

import perdure
from perdure import Context, current_activity

SQLITE = Path(__file__).with_name("format-2.sqlite")
DUMP = Path(__file__).with_name("format-2.sql")
SCHEMA = "perdure_format_2"
LARGE, OTHER = "a" * 16_400, "b" * 16_400
EXACT = {
    "price": Decimal("1.50"),
    "at": datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    "others": [b"\x00\xff", 2**70, float("inf"), deque([1], maxlen=2)],
    "keys": {1: "one"},
}
BROKEN = set()  # While the fixtures are made, the ids of the actors whose activities go wrong.

resting = perdure.App()  # Their worker closes.
dying = perdure.App()  # The fixtures are copied while their worker runs, so they find it dead.


class Sealing:
    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        return b"85:" + base64.b85encode(data)

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return base64.b85decode(data[3:]) if data.startswith(b"85:") else None


# Groups, priorities, limits and deadlines


@resting.actor(concurrency=2, group_concurrency=1)
async def limited(ctx: Context, depth: int):
    if depth:
        return await ctx.call(limited, depth - 1, id=f"{ctx.id}-inner")
    return await ctx.receive("go")


@resting.activity(concurrency=3, rate=1000, group_concurrency=2, group_rate=1 / HOUR)
async def rationed(number: int) -> int:
    return number


@resting.actor
async def paced(ctx: Context):
    ctx.label(stage="first", inherited=None)
    first = await ctx.run(rationed, 1)
    return [first, await ctx.run(rationed.options(priority=3), 2)]


@resting.actor
async def patient(ctx: Context):
    return await ctx.receive("go")


# Values


@resting.activity(tag="gpu")
async def weigh(text: str) -> int:
    return len(text)


@resting.actor
async def hoarder(ctx: Context, text: str):
    """Has a large value in its journal, its KV, a job, an unread message and a dead letter."""
    ctx.kv["text"] = text
    ctx.emit("texts", "small")
    number = await ctx.receive("numbers", int)
    return [number, await ctx.run(weigh, text), await ctx.receive("texts"), ctx.kv["text"]]


@resting.actor
async def exact(ctx: Context, value):
    ctx.kv["value"] = value
    return [value, await ctx.receive("values"), await ctx.receive("go"), ctx.kv["value"]]


@resting.actor
async def wide(ctx: Context):
    """Its first step is cut into several turns."""
    await ctx.gather(*(ctx.sleep(HOUR + second) for second in range(6)))
    return "awake"


# Streams and steps


async def speak(word: str) -> str:
    """It tells in which attempt it really ran."""
    said = f"{word} {current_activity().attempt}"
    await current_activity().emit("words", said)
    return said


@resting.activity
async def narrate() -> list[str]:
    activity = current_activity()
    first = await activity.step("first", speak, "first")
    await speak("loose")
    if activity.attempt < 3:
        raise perdure.RetryAfter(0 if activity.attempt == 1 else HOUR)
    return [first, await activity.step("second", speak, "second")]


@resting.actor
async def narrator(ctx: Context):
    ctx.emit("progress", "begun")
    ctx.close_stream("progress")
    return await ctx.run(narrate)


@resting.actor
async def ticker(ctx: Context, name: str):
    """Its checkpoints do not change its arguments. Its first items and turns are pruned."""
    if numbers := [n for n in await ctx.receive_many("go", int, limit=2, within=0.01) if n]:
        ctx.emit("ticks", numbers)
        ctx.kv["last"] = numbers[-1]
        ctx.checkpoint(name)
    return name


# Repairs


async def is_broken() -> bool:
    return current_activity().actor_id in BROKEN


@resting.activity
async def fragile() -> list[bool]:
    then = await current_activity().step("look", is_broken)
    if await is_broken():
        raise perdure.Fail("broken")
    return [then, False]


@resting.actor
async def order(ctx: Context):
    return [await ctx.run(fragile), await ctx.receive("go")]


@resting.actor
async def divider(ctx: Context):
    ctx.kv["share"] = share = 12 // await ctx.receive("numbers", int)
    ctx.emit("shares", share)
    return [share, await ctx.receive("go")]


# Other actors


@resting.actor
async def overseer(ctx: Context):
    await ctx.spawn(patient, id="dismissed")
    await ctx.spawn(patient, id="awaited")
    gave_up, _ = await ctx.race(ctx.ask("awaited", "unread", 1), ctx.sleep(0.001))
    return [gave_up, await ctx.cancel("dismissed", "not needed"), await ctx.result_of("awaited")]


@resting.actor
async def guardian(ctx: Context):
    try:
        await ctx.call(patient, id="ward")
    except perdure.ActorCancelled:
        return "alone"


@resting.actor
async def watcher(ctx: Context):
    await ctx.outdated()
    ctx.continue_as_new()


@resting.entity
@dataclass
class Wallet:
    cents: int = 100

    def add(self, ctx: Context, cents: int) -> int:
        self.cents += cents
        return self.cents

    async def pay(self, ctx: Context, cents: int) -> int:
        """It commits its message and state before it waits."""
        self.cents -= cents
        await ctx.entity(Wallet, "shop").tell(Wallet.add, cents)
        if not await ctx.wait_signal("approved"):
            raise perdure.Fail("not approved")
        return self.cents


@resting.actor
async def payer(ctx: Context):
    return await ctx.entity(Wallet, "ada").ask(Wallet.pay, 30, key="bill")


# The work of the worker that dies


async def hang_if_broken() -> None:
    if await is_broken():
        await current_activity().emit("words", "hanging")
        await anyio.sleep_forever()


@dying.activity(on_crash="fail")
async def charge() -> str:
    await hang_if_broken()
    return "charged twice"


@dying.activity(concurrency=1)
async def crawl() -> list[bool]:
    then = await current_activity().step("look", is_broken)
    await hang_if_broken()
    return [then, await is_broken()]


@dying.actor
async def crawler(ctx: Context):
    return await ctx.run(crawl.options(affinity="desk"))


# What opens the fixtures has all of them, and a newer watcher.

app = perdure.App()
for part in (frozen.app, resting, dying):
    app.include(part)


@app.actor(name="watcher", version=2)
async def newer_watcher(ctx: Context):
    return "newer"
