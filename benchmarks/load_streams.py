"""Streams and steps: the time from `emit` to a reader, idle readers, memory, and steps a second."""

import logging
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
import suite
from gauges import Stopwatch, check, one_by_one, peak_mb, spread
from load_waiting import ASKS, UNSLOWED, peer
from suite import Case, Figures, Target, Trial

import perdure
from perdure import Client, Context, Item, current_activity

app = perdure.App()

# From an emit to its reader


@app.activity
async def tick(count: int) -> None:
    """Each item is the time of its emit. The pauses let every process fall idle."""
    for i in range(count):
        await anyio.sleep(0.06 + i % 7 / 1000)
        await current_activity().emit("out", time.monotonic())


async def delays(client: Client, count: int) -> list[float]:
    ref = await client.spawn("tick", count)
    return [time.monotonic() - item.value async for item in ref.stream("out") if type(item) is Item]


async def emit_to_reader(across: bool, trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        if across:
            async with peer(trial.store, is_worker=False) as reader:
                took = await reader.call(delays, trial.n)
        else:
            took = await delays(rt, trial.n)
    check(len(took), trial.n)
    return {"p50 ms": 1000 * statistics.median(took), "worst ms": 1000 * max(took)}


# Idle readers


@app.actor
async def announcer(ctx: Context) -> None:
    """It emits to the stream that each request names."""
    while True:
        request = await ctx.receive_request("say", str)
        ctx.emit(request.value, 1)
        request.reply()
        if ctx.should_continue:
            ctx.continue_as_new()


async def beside_idle_readers(place: Callable[[int], tuple[str, str]], trial: Trial) -> Figures:
    """An `ask` that emits, with and without readers. `place` gives each one's actor and stream."""
    places, heard = [*map(place, range(trial.n))], list[int]()
    ids = [*{id for id, _ in places} | {"busy"}]

    async def median_ask() -> float:
        asks = trial.scaled(ASKS)
        return (await one_by_one(asks, lambda _: rt.ref("busy").ask("say", "unread")))["p50 ms"]

    async def read(i: int) -> None:
        async for _ in rt.ref(places[i][0]).stream(places[i][1]):
            heard.append(i)

    async with app.open(trial.store) as rt, anyio.create_task_group() as group:
        await spread(len(ids), 1000, lambda i: rt.spawn(announcer, id=ids[i]))
        await rt.ref(ids[-1]).ask("say", "unread")
        await median_ask()
        none = await median_ask()
        for i in range(trial.n):
            group.start_soon(read, i)
        await anyio.lowlevel.checkpoint()
        await rt.ref("busy").info()  # This read is queued behind the first of each reader.
        await anyio.sleep(trial.n / 20_000)
        beside = await median_ask()
        check(heard, [])
        id, stream = places[trial.n // 2]
        await rt.ref(id).ask("say", stream)
        concerned = [i for i, each in enumerate(places) if each == (id, stream)]
        while len(heard) < len(concerned):
            await anyio.sleep(0.001)
        check(sorted(heard), concerned)
        group.cancel_scope.cancel()
    return {"p50 ms": beside, "p50 ms with none": none, "x none": beside / none}


# Memory


@app.activity
async def flood(count: int) -> None:
    activity = current_activity()
    for i in range(count):
        await activity.emit("out", f"{i:100}")


async def read_on(stream: Any, first: int) -> int:
    async for item in stream:
        check(int(item.value), first)
        first += 1
    return first


async def long_stream(trial: Trial) -> Figures:
    """The worker's growth while a reader in it has stopped at the first item, and then reads on."""
    async with app.open(trial.store) as rt:
        warm = await rt.spawn(flood, trial.scaled(250_000))  # It fills the store's own caches.
        await warm.result()
        await read_on(warm.stream("out"), 0)
        before, watch = peak_mb(), Stopwatch()
        ref = await rt.spawn(flood, trial.n)
        await anext(stream := ref.stream("out"))
        await ref.result()
        figures = {"MB more": peak_mb() - before} | watch.rate(trial.n, "emits")
        watch = Stopwatch()
        check(await read_on(stream, 1), trial.n)
        return figures | watch.rate(trial.n, "reads") | {"MB more once read": peak_mb() - before}


# Steps


async def double(n: int) -> int:
    await current_activity().emit("out", n)
    return 2 * n


@app.activity(retry=perdure.Retry(2, delay=0))
async def stepper(count: int, width: int) -> None:
    """It fails once after its last step. Each attempt's duration is added to `deps`."""
    activity, watch = current_activity(), Stopwatch()

    async def step(n: int) -> None:
        check(await activity.step(str(n), double, n), 2 * n)

    await spread(count, width, step)
    activity.deps.append(watch.seconds)
    if activity.attempt == 1:
        raise perdure.RetryAfter(0)


async def steps(width: int, trial: Trial) -> Figures:
    took: list[float] = []
    async with app.open(trial.store, deps=took) as rt:
        await (ref := await rt.spawn(stepper, trial.n, width)).result()
        found = [item.value async for item in ref.stream("out") if type(item) is Item]
    check(sorted(found), [*range(trial.n)])
    return {"steps/s": trial.n / took[0], "resumed/s": trial.n / took[1]}


IDLE = {
    "of-many-actors": lambda i: (f"idle-{i}", "out"),
    "of-one-stream": lambda i: ("busy", "out"),
    "of-one-actor": lambda i: ("busy", f"out-{i}"),
}
LEAN = {"MB more": Target("<", 10), "MB more once read": Target("<", 20)}

CASES = [
    Case("emit-here", partial(emit_to_reader, False), 30, targets={"p50 ms": Target("<", 5)}),
    Case("emit-across", partial(emit_to_reader, True), 30, targets={"p50 ms": Target("<", 15)}),
    *(
        Case(f"readers-{name}", partial(beside_idle_readers, place), 10_000, targets=UNSLOWED)
        for name, place in IDLE.items()
    ),
    Case("long-stream", long_stream, 1_000_000, targets=LEAN),
    Case("steps-in-sequence", partial(steps, 1), 2_000),
    Case("steps-together", partial(steps, 100), 10_000),
]

if __name__ == "__main__":
    logging.getLogger("perdure").setLevel(logging.ERROR)  # `stepper` is retried on purpose.
    sys.exit(suite.main(__doc__, CASES))
