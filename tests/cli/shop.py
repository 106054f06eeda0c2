"""An app whose actors get into every state, as it is before and after its bugs are fixed."""

import os

import anyio

import perdure
from perdure import Context


def build(fixed=False, changed=False):
    app = perdure.App()

    @app.activity(retry=perdure.Retry(100, delay=3600, max_delay=3600))
    async def charge(cents: int) -> int:
        raise ConnectionError("the bank is down")

    @app.activity(tag="gpu")
    async def render(text: str) -> str:
        return text.upper()

    @app.activity
    async def hold(gate: str):
        """Runs until the test removes the file that it makes."""
        await anyio.Path(gate).touch()
        while await anyio.Path(gate).exists():
            await anyio.sleep(0.005)
        return [os.getpid(), perdure.current_activity().deps]

    @app.actor
    async def echo(ctx: Context, *values):
        return list(values)

    @app.actor
    async def till(ctx: Context, total: int = 0) -> int:
        """Continues as new after each amount, and ends at 0. Until fixed, 13 stalls it."""
        ctx.set_status("open")
        if changed:
            print("the new code prints")
            await ctx.sleep(1)
        _, amount = await ctx.race(ctx.receive("amounts", int), ctx.sleep(86_400))
        if amount == 13 and not fixed:
            raise ValueError("unlucky")
        if amount:
            ctx.kv["last"] = amount
            ctx.continue_as_new(total + amount)
        return total

    @app.actor
    async def approval(ctx: Context):
        return await ctx.wait_signal("approved")

    @app.actor
    async def parent(ctx: Context, child: str) -> int:
        return await ctx.call(till, id=child) + 1000

    @app.actor
    async def asker(ctx: Context):
        return await ctx.ask(await ctx.receive("whom"), "questions", None)

    @app.actor
    async def oracle(ctx: Context):
        request = await ctx.receive_request("questions")
        request.reply([request.value, 42])

    @app.actor
    async def payment(ctx: Context):
        return await ctx.race(ctx.run(charge, 250), ctx.wait_signal("waived"))

    @app.actor
    async def poster(ctx: Context) -> str:
        return await ctx.run(render, "sale")

    @app.actor
    async def doomed(ctx: Context, why: str):
        raise perdure.Fail(why)

    @app.actor
    async def parrot(ctx: Context, text: str):
        """Puts the text everywhere that an operator will look, and stalls when told to."""
        ctx.set_status(text)
        ctx.kv[text] = {text: [text, 2**64 - 1, -(2**63), 2**53 + 1]}
        raise RuntimeError(await ctx.receive(text, str))

    if fixed:

        @app.actor
        async def newcomer(ctx: Context) -> str:
            return await ctx.receive("greetings", str)

    return app


app, fixed, changed = build(), build(fixed=True), build(changed=True)
empty = perdure.App()
deps = "the deps"


class Sealer:
    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        return data[::-1]

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return data[::-1]


sealer = Sealer()


async def reach(ref, condition):
    with anyio.fail_after(60):
        async for info in ref.watch():
            if condition(info):
                return info
    raise AssertionError(f"it ended as {info}")


def waiting(kind, incarnation=1):
    return lambda info: (
        info.incarnation == incarnation
        and not info.unread
        and any(wait.kind == kind for wait in info.waiting_for)
    )


def has_status(status):
    return lambda info: info.status == status


async def fill(store):
    """Leave a stopped store with actors in every state."""
    async with app.open(store, durability="process") as rt:

        async def start(name, id, *args, amounts=(), until, **options):
            ref = await rt.spawn(name, *args, id=id, **options)
            if amounts:
                await ref.send_many("amounts", amounts, key="opening")
            await reach(ref, until)
            return ref

        await start("echo", "completed", 2**64 - 1, until=has_status("completed"))
        await start("doomed", "failed", "out of stock", until=has_status("failed"))
        await start("till", "idle", amounts=[1, "two", 3], until=waiting("message", 3))
        await start("till", "stalled", amounts=[5, 13, 7], until=has_status("stalled"))
        await start("till", "with-leftovers", amounts=[4, 0, 9], until=has_status("completed"))
        await start("approval", "awaiting-signal", until=waiting("signal"))
        await start("parent", "parent", "child", until=waiting("child"))
        await rt.ref("child").send("amounts", 13)
        await reach(rt.ref("child"), has_status("stalled"))
        await start("poster", "needs-gpu", until=waiting("worker"))
        await start("newcomer", "unregistered", send=("greetings", "hi"), until=lambda _: True)
        await start("echo", "delayed", delay=86_400, until=waiting("start"))
        retrying = await start("payment", "retrying", until=waiting("activity"))
        while not (await retrying.activities())[0].last_error:
            await anyio.sleep(0.005)
        cancelled = await start("approval", "cancelled", until=waiting("signal"))
        await cancelled.cancel("changed my mind")
        await reach(cancelled, has_status("cancelled"))
        await (await start("approval", "terminated", until=waiting("signal"))).terminate()
        await start("approval", "cancelling", until=waiting("signal"))
    async with perdure.connect(store) as client:
        await client.ref("cancelling").cancel("too late")
        await client.ref("idle").send("amounts", 6)
