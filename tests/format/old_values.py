"""Actors that lean on what format 1 did to values. The release runs them up to a wait."""

import math
import sys
import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import anyio
import pydantic
from typing_extensions import TypedDict

import perdure

app = perdure.App()
MORNING = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Oslo"))


class Patch(pydantic.BaseModel):
    name: str | None = None
    at: datetime = MORNING
    raw: bytes = b"a"


class Row(TypedDict):
    id: int


@dataclass
class Order:
    price: Decimal


@app.activity
def echo(value):
    return value


@app.activity
def patched(patch: Patch, counts: dict[str, int], order: Order) -> Patch:
    return patch


@app.entity
@dataclass
class Till:
    recent: deque[Decimal] = field(default_factory=lambda: deque(maxlen=1))

    async def take(self, ctx, price: Decimal, order: Order, wait: bool) -> int:
        self.recent.append(price)
        ctx.kv["last"] = price
        await ctx.run(echo, ctx.kv["last"] * 2)
        if wait:
            await ctx.receive("go")
        return len(self.recent)


@app.actor
async def leaning(ctx):
    seen = []

    async def pass_on(value):
        seen.append(await ctx.run(echo, repr(value)))

    ctx.kv.update(price=Decimal("1.10"), keyed={1: MORNING})
    await pass_on([ctx.kv["price"] * 2, ctx.kv["keyed"]])
    ctx.kv.setdefault("items", []).append(1)
    ctx.kv["items"].append(2)
    await pass_on(ctx.kv["items"])
    await pass_on(await ctx.run(echo, {1: Decimal("1.10"), "at": MORNING, "raw": b"\xff"}))
    order = Order(Decimal(1))
    order.lock = threading.Lock()
    patch = await ctx.run(patched, Patch(name="Bob"), defaultdict(lambda: 5), order)
    await pass_on([sorted(patch.model_fields_set), patch.at.utcoffset()])
    await pass_on(await ctx.receive("rows", Row))
    for unfit in (math.nan, 2**70):
        try:
            await ctx.run(echo, unfit)
        except perdure.PayloadError:
            await pass_on("refused")
    await pass_on(await ctx.entity(Till, "a").ask(Till.take, Decimal(2), order, False))
    await ctx.entity(Till, "b").tell(Till.take, Decimal(3), order, True)
    ctx.kv["seen"] = seen
    await ctx.receive("go")
    return seen


async def begin(store):
    async with app.open(store, durability="process") as rt:
        ref = await rt.spawn(leaning, id="leaning")
        await ref.send("rows", {"id": 1, "undeclared": 2})
        await ref.wait_for_kv("seen")
        async for info in rt.ref("Till:b").watch():
            if any(wait.name == "go" for wait in info.waiting_for):
                break


if __name__ == "__main__":
    anyio.run(begin, sys.argv[1])
