"""The actors and loads that more than one script uses. Every load checks its result."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio
import anyio.to_process
from gauges import Stopwatch, check, spread
from suite import Figures, Trial

import perdure
from perdure import Client, Context, Ref

SENDERS = 64
IN_FLIGHT = 100
FLEET = 100
ROLL_EVERY = 500
BATCH = 1000
HOUR = 3600

Reader = perdure.Actor[..., int]
Load = Callable[[Client, int], Awaitable[Figures]]
Send = Callable[[Ref[Any], int], Awaitable[object]]

app = perdure.App()


def message(i: int) -> dict[str, Any]:
    return {"i": i, "text": f"{i:040d}"}


def total(n: int) -> int:
    """Of the numbers that `n` messages or activities carry."""
    return n * (n + 1) // 2


def on_runtime(load: Load, **options: Any) -> Callable[[Trial], Awaitable[Figures]]:
    """Make a case of a load."""

    async def run(trial: Trial) -> Figures:
        async with app.open(trial.store, **options) as rt:
            await run_job(rt, steps, 1)  # To warm up.
            return await load(rt, trial.n)

    return run


async def elsewhere(function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Run it in another process, which the case's later calls share."""
    return await anyio.to_process.run_sync(anyio.run, function, *args)


# Messages


def reader(read: Callable[[Context, int], Awaitable[int]]) -> Reader:
    """Make an actor of a function that sums so many messages. It continues as new as it goes."""

    @app.actor(name=read.__name__)
    async def actor(ctx: Context, count: int, so_far: int = 0) -> int:
        so_far += await read(ctx, min(count, ROLL_EVERY))
        if count > ROLL_EVERY:
            ctx.continue_as_new(count - ROLL_EVERY, so_far)
        return so_far

    return actor


async def read_plain(ctx: Context, count: int) -> int:
    return sum([(await ctx.receive("inbox"))["i"] for _ in range(count)])


mailbox = reader(read_plain)


@reader
async def responder(ctx: Context, count: int) -> int:
    so_far = 0
    for _ in range(count):
        request = await ctx.receive_request("inbox")
        so_far += request.value
        request.reply(-request.value)
    return so_far


def send_plain(ref: Ref[Any], i: int) -> Awaitable[bool]:
    return ref.send("inbox", message(i))


async def ask(ref: Ref[Any], i: int) -> None:
    check(await ref.ask("inbox", i), -i)


class Mailboxes:
    """Readers among which the numbers 1 to n are dealt."""

    def __init__(self, refs: Sequence[Ref[int]], shares: Sequence[range]) -> None:
        self.refs = refs
        self.shares = shares
        self.n = sum(map(len, shares))

    @classmethod
    async def spawn(cls, rt: Client, n: int, size: int = 1, actor: Reader = mailbox) -> "Mailboxes":
        shares = [range(k + 1, n + 1, size) for k in range(min(size, n))]
        return cls([await rt.spawn(actor, len(share)) for share in shares], shares)

    async def send(
        self, send: Send = send_plain, senders: int = SENDERS, took: list[float] | None = None
    ) -> None:
        refs, size = self.refs, len(self.refs)
        await spread(self.n, senders, lambda i: send(refs[i % size], i + 1), took)

    async def send_many(self, senders: int = 4, took: list[float] | None = None) -> None:
        batches = [
            (ref, share[start : start + BATCH])
            for start in range(0, len(self.shares[0]), BATCH)
            for ref, share in zip(self.refs, self.shares, strict=True)
            if start < len(share)
        ]

        def send(i: int) -> Awaitable[bool]:
            ref, numbers = batches[i]
            return ref.send_many("inbox", map(message, numbers))

        await spread(len(batches), senders, send, took)

    async def finish(self) -> None:
        check([await ref.result() for ref in self.refs], [sum(share) for share in self.shares])


async def messages(
    rt: Client,
    n: int,
    size: int = 1,
    actor: Reader = mailbox,
    send: Send = send_plain,
    senders: int = SENDERS,
) -> Figures:
    """Each sender awaits its acknowledgement. The clock stops when all is read."""
    boxes = await Mailboxes.spawn(rt, n, size, actor)
    watch = Stopwatch()
    await boxes.send(send, senders)
    await boxes.finish()
    return watch.rate(n, "messages")


fleet = partial(messages, size=FLEET)


async def batches(rt: Client, n: int, actor: Reader = mailbox) -> Figures:
    boxes = await Mailboxes.spawn(rt, n, actor=actor)
    watch = Stopwatch()
    await boxes.send_many()
    await boxes.finish()
    return watch.rate(n, "messages")


@app.actor
async def chronicler(ctx: Context, count: int) -> int:
    so_far = await read_plain(ctx, count)
    ctx.kv["caught up"] = True
    await ctx.wait_signal("end")
    return so_far


async def long_journal(rt: Client, n: int) -> Ref[int]:
    """An actor that has read `n` messages in one incarnation, and waits for the signal "end"."""
    boxes = await Mailboxes.spawn(rt, n, actor=chronicler)
    await boxes.send_many()
    await boxes.refs[0].wait_for_kv("caught up")
    return boxes.refs[0]


# Activities


@app.activity
async def echo(value: int) -> int:
    return value


@app.actor
async def steps(ctx: Context, count: int) -> int:
    return sum([await ctx.run(echo, i + 1) for i in range(count)])


@app.actor
async def fanout(ctx: Context, count: int) -> int:
    return sum(await ctx.gather(*(ctx.run(echo, i + 1) for i in range(count))))


async def run_job(rt: Client, actor: perdure.Actor[[int], int], count: int) -> None:
    """For an actor that gives the sum of 1 to `count`."""
    check(await (await rt.spawn(actor, count)).result(), total(count))


async def spawns(rt: Client, n: int) -> Figures:
    """No worker has their code, so that only the spawning is timed."""
    watch = Stopwatch()
    await spread(n, IN_FLIGHT, lambda i: rt.spawn("absent", i))
    figures = watch.rate(n, "spawns")
    check((await rt.stats()).actors["running"], n)
    return figures


async def workflows(rt: Client, n: int) -> Figures:
    watch = Stopwatch()
    await spread(n, IN_FLIGHT, lambda _: run_job(rt, steps, 3))
    return watch.rate(n, "workflows")


# Idle actors


@app.actor
async def idler(ctx: Context, number: int) -> int:
    await ctx.wait_signal("wake")
    return number


@app.actor
async def sleeper(ctx: Context, number: int) -> int:
    await ctx.race(ctx.wait_signal("wake"), ctx.sleep(24 * HOUR + number))
    return number


async def park(rt: Client, n: int, actor: str = "idler") -> None:
    """Spawn actors with the ids idle-0 and up, and wait until each has reached its wait."""
    await spread(n, 500, lambda i: rt.spawn(actor, i, id=f"idle-{i}"))
    count = 0
    async for info in rt.list(prefix="idle-"):
        count += 1
        while not any(wait.kind == "signal" for wait in info.waiting_for):
            info = await rt.ref(info.id).info()
    check(count, n)


async def park_in_store(store: str, n: int) -> None:
    async with app.open(store) as rt:
        await park(rt, n)


async def wake_one(rt: Client, n: int) -> None:
    ref = rt.ref(f"idle-{n // 2}")
    await ref.signal("wake")
    check(await ref.result(), n // 2)
