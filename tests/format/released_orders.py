"""Actors that fail in several ways, run on the source of the release that wrote format 1."""

import sys
from contextlib import suppress

import anyio

import perdure

app = perdure.App()
BROKEN = __name__ == "__main__"
IDS = ("activity", "child", "timeout", "own", "sleeps", "compensates")
done = []


@app.activity
async def do(what: str) -> str:
    done.append(what)
    if BROKEN and what == "typo":
        raise AttributeError(what)
    if BROKEN and what == "slow":
        await anyio.sleep_forever()
    return what


@app.actor
async def shipping(ctx):
    return await ctx.run(do, "typo")


@app.actor
async def order(ctx):
    await ctx.wait_signal("go")
    await ctx.run(do, "charge")
    try:
        if ctx.id == "child":
            await ctx.call(shipping)
        elif ctx.id == "timeout":
            async with ctx.timeout(1):
                await ctx.run(do, "slow")
        elif ctx.id != "own":
            await ctx.run(do, "typo")
        elif BROKEN:
            raise perdure.Fail("a wrong check")
    finally:
        if ctx.id == "sleeps":
            await ctx.sleep(0)
        elif ctx.id == "compensates":
            await ctx.run(do, "refund")
    return [await ctx.receive("q"), await ctx.receive("q"), await ctx.wait_signal("held")]


async def main(store):
    async with app.open(store, durability="process") as rt:
        for id in IDS:
            ref = await rt.spawn(order, id=id)
            await ref.send_many("q", [1, 2])
            await ref.signal("held", 3)
            await ref.signal("go")
        for id in IDS:
            with suppress(perdure.ActorFailed):
                await rt.ref(id).result()


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
