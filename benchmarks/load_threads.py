"""Plain `def` activities that compute, hang or wait, and activities in processes."""

import logging
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from logging.handlers import BufferingHandler

import anyio
import suite
import workloads
from gauges import Stopwatch, check, sampling
from suite import Case, Figures, Target, Trial

import perdure
from perdure import Context, Retry, current_activity

app = perdure.App()
app.include(workloads.app)


def burn(seconds: float, stop: Callable[[], bool] = bool) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until and not stop():
        sum(range(1000))


@app.activity
def compute(seconds: float) -> int:
    activity = current_activity()
    burn(seconds, lambda: activity.cancelled)
    return 1


@app.activity(process=True)
def compute_apart(seconds: float) -> int:
    burn(seconds)
    return 1


@app.activity(timeout=0.2, retry=Retry(None, delay=0))
def hang(_: float) -> int:
    current_activity().deps.append(threading.current_thread())
    RELEASE.wait()
    return 1


@app.activity
def doze(seconds: float) -> int:
    if seconds:
        time.sleep(seconds)
    return 1


@app.activity
async def on_loop(_: float) -> int:
    return 1


RELEASE = threading.Event()
ACTIVITIES = {each.name: each for each in (compute, compute_apart, hang, doze, on_loop)}


@app.actor
async def many(ctx: Context, name: str, count: int, seconds: float) -> int:
    return sum(await ctx.gather(*(ctx.run(ACTIVITIES[name], seconds) for _ in range(count))))


async def run_many(rt: perdure.Client, name: str, count: int, seconds: float) -> None:
    check(await (await rt.spawn(many, name, count, seconds)).result(), count)


async def slowest_send(store: str, id: str, seconds: float) -> float:
    async with perdure.connect(store) as client:
        watch, slowest = Stopwatch(), 0.0
        while watch.seconds < seconds:
            one = Stopwatch()
            await client.ref(id).send("unread", 1)
            slowest = max(slowest, one.seconds)
            await anyio.sleep(seconds / 100)
        return slowest


async def computing(trial: Trial) -> Figures:
    """Other work during the first 11 s, which is longer than the lease."""
    seconds, lapses = min(trial.scale, 1), 0
    async with app.open(trial.store, grace=0) as rt:
        quiet = await rt.spawn(workloads.responder, 2**62)
        await workloads.elsewhere(slowest_send, trial.store, quiet.id, 0)

        async def ask() -> None:
            nonlocal lapses
            await workloads.ask(quiet, 1)
            lapses += not rt.healthy

        await rt.spawn(many, "compute", trial.n, seconds)
        async with sampling(ask) as asks:
            send = await workloads.elsewhere(slowest_send, trial.store, quiet.id, 11 * seconds)
    return {"s, slowest ask": max(asks), "s, slowest send": send, "lapses of the lease": lapses}


async def hanging(trial: Trial) -> Figures:
    threads: list[threading.Thread] = []
    logger, lines = logging.getLogger("perdure"), BufferingHandler(10**6)
    logger.addHandler(lines)
    RELEASE.clear()
    try:
        async with app.open(trial.store, max_activities=10, deps=threads, grace=0) as rt:
            await rt.spawn(many, "hang", trial.n, 0)
            await anyio.sleep(10 * min(trial.scale, 1))
            watch = Stopwatch()
            await run_many(rt, "on_loop", 1, 0)
            await run_many(rt, "doze", 1, 0)
            return {
                "abandoned threads": len(threads),
                "log lines": sum("abandoned threads" in line.getMessage() for line in lines.buffer),
                "s for two other activities": watch.seconds,
            }
    finally:
        RELEASE.set()
        logger.removeHandler(lines)


def dozing(seconds: float) -> Callable[[Trial], Awaitable[Figures]]:
    async def run(trial: Trial) -> Figures:
        async with app.open(trial.store) as rt:
            watch = Stopwatch()
            await run_many(rt, "doze", trial.n, seconds * min(trial.scale, 1))
            return watch.rate(trial.n, "activities")

    return run


async def in_processes(trial: Trial) -> Figures:
    """Four seconds of computing for each core, in n pieces for each."""
    cores, seconds = os.cpu_count() or 1, 4 * min(trial.scale, 1)
    async with app.open(trial.store) as rt:
        await run_many(rt, "compute_apart", cores, 0)  # Starts the processes.
        watch = Stopwatch()
        await run_many(rt, "compute_apart", cores * trial.n, seconds / trial.n)
        return {"% of all cores": 100 * seconds / watch.seconds}


KEPT = {"lapses of the lease": Target("<=", 0)}
PROMPT = {"s, slowest ask": Target("<", 2), "s, slowest send": Target("<", 1), **KEPT}
BOUNDED = {"abandoned threads": Target("<=", 100), "log lines": Target(">=", 1)}
AT_ONCE = {"activities/s": Target(">=", 160)}  # 100 at once, for 0.5 s each, would give 200.
PARALLEL = {"% of all cores": Target(">=", 80)}

CASES = [
    Case("computing-threads", computing, 10, targets=PROMPT),
    Case("computing-threads/10x", computing, 100, targets=KEPT),
    Case("hanging-threads", hanging, 10, targets=BOUNDED),
    Case("hanging-threads/10x", hanging, 100, targets=BOUNDED),
    Case("waiting-threads", dozing(0.5), 100, targets=AT_ONCE),
    Case("waiting-threads/10x", dozing(0.5), 1000, targets=AT_ONCE),
    Case("tiny-threads", dozing(0), 10_000),
    Case("processes", in_processes, 10, targets=PARALLEL),
    Case("processes/10x", in_processes, 100, targets=PARALLEL),
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
