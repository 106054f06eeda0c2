"""The cases of wide.py that come from outside: other processes, the CLI and the inspector."""

import json
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import anyio
import anyio.to_process
import workloads
from gauges import Stopwatch, check, one_by_one, percentiles
from suite import Case, Figures, Target, Trial
from workloads import Mailboxes, app, elsewhere, long_journal, message, park

import perdure
from perdure import Context

JOURNAL = 10_000

# Another process


async def send_from_afar(store: str, id: str, n: int) -> None:
    async with perdure.connect(store) as client:
        await Mailboxes([client.ref(id)], [range(1, n + 1)]).send()


def send_async(store: str, id: str, n: int) -> None:
    anyio.run(send_from_afar, store, id, n)


def send_blocking(threads: int, store: str, id: str, n: int) -> None:
    with perdure.connect_sync(store) as client, ThreadPoolExecutor(threads) as pool:

        def lane(first: int) -> None:
            for i in range(first + 1, n + 1, threads):
                client.ref(id).send("inbox", message(i))

        list(pool.map(lane, range(threads)))


async def process_throughput(send: Callable[[str, str, int], None], trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        boxes = await Mailboxes.spawn(rt, trial.n)
        await anyio.to_process.run_sync(send, trial.store, "nobody", 0)  # Starts the process.
        watch = Stopwatch()
        await anyio.to_process.run_sync(send, trial.store, boxes.refs[0].id, trial.n)
        await boxes.finish()
        return watch.rate(trial.n, "messages")


@app.actor
async def timekeeper(ctx: Context, count: int) -> list[float]:
    delays = []
    for i in range(count):
        number, sent = await ctx.receive("inbox")
        check(number, i)
        delays.append(ctx.now().timestamp() - sent)
    return delays


async def send_times(store: str, id: str, n: int, gap: float) -> None:
    jitter = random.Random(0)  # Or the sends could keep step with the worker's polling.
    async with perdure.connect(store) as client:
        for i in range(n):
            await anyio.sleep(gap * jitter.uniform(0.75, 1.25))
            await client.ref(id).send("inbox", (i, time.time()))


async def process_latency(gap: float, trial: Trial) -> Figures:
    """From before the other process calls `send` until the actor has the message."""
    async with app.open(trial.store) as rt:
        ref = await rt.spawn(timekeeper, trial.n)
        await elsewhere(send_times, trial.store, ref.id, trial.n, gap)
        return percentiles(await ref.result())


# An operator's tools, on a store of n idle actors and one with a long journal


async def furnish(trial: Trial) -> str:
    async with app.open(trial.store) as rt:
        await park(rt, trial.n)
        return (await long_journal(rt, trial.scaled(JOURNAL))).id


async def cli(*words: str) -> bytes:
    return (await anyio.run_process([sys.executable, "-Pm", "perdure", *words], stderr=None)).stdout


async def cli_start(trial: Trial) -> Figures:
    async def ask_for_help(_: int) -> None:
        check(b"worker" in await cli("--help"), True)

    return await one_by_one(trial.n, ask_for_help)


async def cli_commands(trial: Trial) -> Figures:
    """One run of each, start-up included."""
    id, figures, actors = await furnish(trial), Figures(), trial.n + 1

    async def run(command: str, *words: str) -> Any:
        watch = Stopwatch()
        output = await cli(command, trial.store, *words, "--json")
        figures[f"ms for {command}"] = watch.seconds * 1000
        return json.loads(output)

    check((await run("stats"))["actors"]["running"], actors)
    check(len(await run("list")), actors)
    check(sum(e["kind"] == "message" for e in await run("history", id)), trial.scaled(JOURNAL))
    await run("send", id, "inbox", "1")
    check((await run("show", id))["unread"], 1)
    check(await run("check"), {"problems": []})
    check(await run("replay", f"{workloads.__file__}:app"), {"replayed": actors, "mismatches": []})
    return figures


def sending(name: str, send: Callable[[str, str, int], None], n: int) -> Case:
    return Case(name, partial(process_throughput, send), n, versus="send")


PROMPT = {"p50 ms": Target("<", 10)}

CASES = [
    sending("blocking/1-thread", partial(send_blocking, 1), 3_000),
    sending("blocking/16-threads", partial(send_blocking, 16), 15_000),
    sending("process/send", send_async, 60_000),
    Case("process/latency", partial(process_latency, 0.005), 500, targets=PROMPT),
    Case("process/latency-at-rest", partial(process_latency, 0.1), 60, targets=PROMPT),
    Case("cli/help", cli_start, 10, targets={"p50 ms": Target("<", 300)}),
    Case("cli/commands", cli_commands, 20_000),
]
