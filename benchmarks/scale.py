"""Speed and memory at a usual size, and under NAME/10x at ten times it.

It includes the cases of load_*.py. A few, such as the ten-minute soak/10x, run only when named.
`--skip '*/10x'` makes a far shorter run. For the soaks, n is in seconds.
"""

import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import load_fairness
import load_finding
import load_inspector
import load_memory
import load_soak
import load_streams
import load_threads
import load_waiting
import suite
import workloads
from gauges import MB, Stopwatch, check, file_mb, peak_mb, percentiles, sampling, spread
from suite import Case, Figures, Target, Trial, both
from workloads import (
    HOUR,
    SENDERS,
    Mailboxes,
    app,
    batches,
    elsewhere,
    fanout,
    fleet,
    long_journal,
    message,
    messages,
    on_runtime,
    park,
    park_in_store,
    read_plain,
    responder,
    run_job,
    total,
    wake_one,
    workflows,
)

import perdure
from perdure import Client, Context

MAILBOX = 60_000

# Long journals and backlogs


async def replay(trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        ref = await long_journal(rt, trial.n)
        id, events = ref.id, len(await ref.history())
    watch = Stopwatch()
    async with app.open(trial.store) as rt:
        await rt.ref(id).signal("end")
        check(await rt.ref(id).result(), total(trial.n))
        return watch.rate(events, "events")


async def fill_mailbox(store: str, n: int) -> str:
    async with perdure.connect(store) as client:
        boxes = await Mailboxes.spawn(client, n)
        await boxes.send_many()
        check((await boxes.refs[0].info()).unread, n)
        return boxes.refs[0].id


async def drain(trial: Trial) -> Figures:
    id = await elsewhere(fill_mailbox, trial.store, trial.n)
    watch = Stopwatch()
    async with app.open(trial.store) as rt:
        check(await rt.ref(id).result(), total(trial.n))
        return watch.cost(trial.n) | {"MB peak": peak_mb()}


@app.actor
async def laggard(ctx: Context, count: int) -> None:
    for _ in range(count):
        await ctx.receive("inbox")
        await ctx.sleep(0.01)


async def outrun(trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        boxes = await Mailboxes.spawn(rt, trial.n, actor=laggard)
        await boxes.send()
        figures, ref = {"MB peak": peak_mb()}, boxes.refs[0]
        await ref.terminate()
        left = (await ref.info()).dead_letters
        check(left + sum(event.kind == "message" for event in await ref.history()), trial.n)
    return figures | {"unread": left} | on_disk(trial, "MB on disk")


def on_disk(trial: Trial, unit: str, suffix: str = "") -> Figures:
    return {} if "://" in trial.store else {unit: file_mb(trial.store, suffix)}


# Many actors


async def idle_store(trial: Trial) -> Figures:
    await elsewhere(park_in_store, trial.store, trial.n)
    watch = Stopwatch()
    async with app.open(trial.store) as rt:
        opened = watch.seconds
        await wake_one(rt, trial.n)
        rate = await messages(rt, trial.scaled(MAILBOX))
        return rate | {"s to open": opened, "MB peak": peak_mb()}


async def residents(trial: Trial) -> Figures:
    """The growth of the whole process, so the store's page cache counts too."""
    async with app.open(trial.store, max_resident=trial.n + 1) as rt:
        await workflows(rt, trial.scaled(1000))  # Takes the memory that any work would.
        before = peak_mb()
        await park(rt, trial.n)
        grown = (peak_mb() - before) * MB
        await wake_one(rt, trial.n)
        return {"bytes/actor": grown / trial.n}


async def sleepers(trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        await park(rt, trial.n, "sleeper")
        watch, used = Stopwatch(), time.process_time()
        await anyio.sleep(15 * min(trial.scale, 1))
        share = (time.process_time() - used) / watch.seconds
        await wake_one(rt, trial.n)
        return {"% of a core": 100 * share}


# Many things in one actor


@app.actor
async def timers(ctx: Context, count: int) -> int:
    began = ctx.now()
    fired = await ctx.gather(*(ctx.sleep((i + 1) / 1e6) for i in range(count)))
    check((ctx.now() - began).total_seconds() >= count / 1e6, True)
    return total(len(fired))


@app.actor
async def timer_holder(ctx: Context, count: int) -> int:
    """Reads with all its timers open, and cancels them by ending."""
    for i in range(count):
        ctx.task(ctx.sleep(HOUR + i))
    return await read_plain(ctx, count)


@app.actor
async def queue_reader(ctx: Context, count: int) -> int:
    await ctx.wait_signal("all sent")
    return sum([(await ctx.receive(f"queue-{i}"))["i"] for i in range(count)])


@app.actor
async def kv_keys(ctx: Context, count: int) -> int:
    if ctx.incarnation == 1:
        for i in range(count):
            ctx.kv[f"key-{i}"] = i + 1
        ctx.continue_as_new(count)
    return sum(ctx.kv.values())


async def job_cost(actor: perdure.Actor[[int], int], rt: Client, n: int) -> Figures:
    watch = Stopwatch()
    await run_job(rt, actor, n)
    return watch.cost(n)


async def held_timers(rt: Client, n: int) -> Figures:
    watch = Stopwatch()
    await messages(rt, n, actor=timer_holder)
    return watch.cost(n)


async def queues(rt: Client, n: int) -> Figures:
    ref, watch = await rt.spawn(queue_reader, n), Stopwatch()
    await spread(n, SENDERS, lambda i: ref.send(f"queue-{i}", message(i + 1)))
    await ref.signal("all sent")
    check(await ref.result(), total(n))
    return watch.cost(n)


# Under load


async def full_load(rt: Client, n: int) -> None:
    """Four kinds of work at once, each for about as long."""
    async with anyio.create_task_group() as group:
        group.start_soon(messages, rt, n)
        group.start_soon(fleet, rt, n)
        group.start_soon(batches, rt, 4 * n)
        group.start_soon(workflows, rt, max(1, n // 5))


async def loop_lag(rt: Client, n: int) -> Figures:
    """How late the host's own 1 ms sleeps end."""
    async with sampling(lambda: anyio.sleep(0.001)) as took:
        await full_load(rt, n)
    lags = [max(0, seconds - 0.001) for seconds in took]
    return percentiles(lags) | {"worst ms": max(lags) * 1000}


async def quiet_beside_hot(trial: Trial) -> Figures:
    """The time of an `ask` while another actor reads its backlog as fast as it can."""
    hot = await fill_mailbox(trial.store, trial.n)
    async with app.open(trial.store) as rt:
        quiet = await rt.spawn(responder, 2**62)
        async with sampling(lambda: workloads.ask(quiet, 1)) as took:
            check(await rt.ref(hot).result(), total(trial.n))
    return percentiles(took) | {"worst ms": max(took) * 1000}


async def soak(trial: Trial) -> Figures:
    """Full load, with five seconds of retention so that the disk does not fill."""
    seconds, peaks, wals, files = trial.n, list[float](), list[Figures](), list[Figures]()

    async def look() -> None:
        peaks.append(peak_mb())
        wals.append(on_disk(trial, "MB of WAL at most", "-wal"))
        files.append(on_disk(trial, "MB on disk at half time"))
        await anyio.sleep(seconds / 1000)

    async with app.open(trial.store, retention=5) as rt, sampling(look):
        watch = Stopwatch()
        while watch.seconds < seconds:
            await full_load(rt, trial.scaled(5_000))
    growth = {
        "MB peak": peaks[-1],
        "x the first quarter's peak": peaks[-1] / peaks[len(peaks) // 4],
    }
    disk = files[len(files) // 2] | on_disk(trial, "MB on disk")
    return growth | max(wals, key=lambda wal: [*wal.values()]) | disk


Run = Callable[[Trial], Awaitable[Figures]]
Targets = dict[str, Target]


def flat(name: str, run: Run, n: int = 10_000, targets: Targets | None = None) -> list[Case]:
    """The first figure should grow by no more than 30%."""
    tenfold = {"ratio": Target("<=", 1.3), **(targets or {})}
    return [
        Case(name, run, n, targets=targets),
        Case(f"{name}/10x", run, 10 * n, versus=name, targets=tenfold),
    ]


IDLE = {"s to open": Target("<", 1), "MB peak": Target("<", 200), "ratio": Target(">=", 0.8)}
STEADY = {"x the first quarter's peak": Target("<=", 1.1), "MB of WAL at most": Target("<", 64)}
ROOMY = perdure.Limits(kv_keys=10**9, kv_bytes=10**12)

CASES = [
    Case("mailbox", on_runtime(messages), MAILBOX),
    Case("mailbox/10x", on_runtime(messages), 10 * MAILBOX, versus="mailbox"),
    *both("send_many", on_runtime(batches), 100_000, {"ratio": Target(">=", 3)}, "mailbox"),
    *both("replay", replay, 50_000, {"ratio": Target(">=", 5)}, "mailbox"),
    *flat("drain", drain, 100_000, {"MB peak": Target("<", 150)}),
    *both("idle", idle_store, 100_000, IDLE, "mailbox"),
    *both("resident", residents, 10_000, {"bytes/actor": Target("<", 5000)}),
    *both("sleepers", sleepers, 10_000, {"% of a core": Target("<", 1)}),
    *flat("fanout", on_runtime(partial(job_cost, fanout))),
    *flat("timers", on_runtime(partial(job_cost, timers))),
    *flat("held-timers", on_runtime(held_timers)),
    *flat("queues", on_runtime(queues)),
    *flat("backlog", drain),
    *flat("kv-keys", on_runtime(partial(job_cost, kv_keys), limits=ROOMY)),
    *both("loop-lag", on_runtime(loop_lag), 10_000, {"p99 ms": Target("<", 20)}),
    *both("quiet", quiet_beside_hot, 200_000, {"p99 ms": Target("<", 50)}),
    *flat("outrun", outrun, 100_000),
    Case("soak", soak, 60, targets=STEADY),
    Case("soak/10x", soak, 600, targets=STEADY, on_request=True),
    *load_soak.CASES,
    *load_waiting.CASES,
    *load_fairness.CASES,
    *load_threads.CASES,
    *load_memory.CASES,
    *load_streams.CASES,
    *load_finding.CASES,
    *load_inspector.CASES,
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
