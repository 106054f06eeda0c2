"""Other work beside bulk work, a large argument that is passed on, and the cost of a claim.

Each case runs at a usual size, and under NAME/10x at ten times it. Of those, the ones marked
`slow` run only when named.
"""

import random
import statistics
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any

import anyio
import suite
import zstandard
from gauges import MB, Stopwatch, check, peak_mb, spread
from suite import Case, Figures, Target, Trial, both
from workloads import HOUR, app, fanout, run_job, steps, total

from perdure import Actor, Client, Context
from perdure.journal import writes as w
from perdure.journal.rows import Job
from perdure.journal.store import StoreOptions
from perdure.plugins import postgres, sqlite
from perdure.testing.conformance.rig import Party

Probe = Callable[[], Awaitable[object]]

# Other work beside bulk work

PAUSE = 0.02
PART = 10_000


@app.activity
async def errand(value: int) -> int:
    return value


@app.actor
async def bystander(ctx: Context, value: int) -> int:
    await ctx.sleep(0.001)
    return await ctx.run(errand, value)


@app.actor
async def offspring(ctx: Context, value: int) -> int:
    return value


@app.actor
async def brood(ctx: Context, count: int) -> int:
    return sum(await ctx.gather(*(ctx.call(offspring, i + 1) for i in range(count))))


@app.actor
async def brood_in_parts(ctx: Context, count: int) -> int:
    """It makes one part's operations at a time, and has at most five parts open."""

    async def part(first: int) -> int:
        values = range(first, min(first + PART, count))
        return sum(await ctx.gather(*(ctx.call(offspring, i + 1) for i in values)))

    return sum(await ctx.gather(*map(part, range(0, count, PART)), limit=5))


@app.actor
async def alarm(ctx: Context, due: datetime) -> None:
    await ctx.sleep_until(due)


@app.actor
async def waiting_child(ctx: Context) -> None:
    await ctx.wait_signal("never")


@app.actor
async def waiting_brood(ctx: Context, count: int) -> None:
    await ctx.gather(*(ctx.call(waiting_child) for _ in range(count)))


async def longest_waits(bulk: Probe, probes: dict[str, Probe]) -> Figures:
    """Repeat each probe from the start of `bulk` to its end."""
    figures: Figures = {}
    done = anyio.Event()

    async def repeat(name: str, probe: Probe) -> None:
        longest = 0.0
        while not (done.is_set() and longest):
            watch = Stopwatch()
            await anyio.sleep(PAUSE)  # It is timed too, as a busy event loop would lengthen it.
            await probe()
            longest = max(longest, watch.seconds - PAUSE)
        figures[f"s, slowest {name}"] = longest

    watch = Stopwatch()
    async with anyio.create_task_group() as group:
        for name, probe in probes.items():
            group.start_soon(repeat, name, probe)
        await bulk()
        done.set()
    return dict(sorted(figures.items())) | {"s": watch.seconds}


async def beside_others(rt: Client, bulk: Probe, namesake: Probe) -> Figures:
    other = partial(run_job, rt, bystander, 1)
    return await longest_waits(bulk, {"of another name": other, "of the same name": namesake})


async def queued_activities(trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        bulk = partial(run_job, rt, fanout, trial.n)
        return await beside_others(rt, bulk, partial(run_job, rt, steps, 1))


async def queued_children(parent: Actor[[int], int], trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        bulk = partial(run_job, rt, parent, trial.n)
        return await beside_others(rt, bulk, partial(run_job, rt, parent, 1))


async def running(rt: Client, prefix: str) -> bool:
    return bool([info async for info in rt.list(prefix=prefix, status="running", limit=1)])


async def due_timers(trial: Trial) -> Figures:
    """The timers are set for one moment, which a trial run shows to be after the last is set."""
    async with app.open(trial.store) as rt:

        async def set_alarms(prefix: str, count: int, due: datetime) -> None:
            await spread(count, 500, lambda i: rt.spawn(alarm, due, id=f"{prefix}{i}"))
            last = rt.ref(f"{prefix}{count - 1}")
            while (info := await last.info()).status == "running" and not info.waiting_for:
                await anyio.sleep(0.005)

        async def all_ring() -> None:
            while await running(rt, "bulk-"):
                await anyio.sleep(0.1)

        async def namesake() -> None:
            await (await rt.spawn(alarm, datetime.now(UTC) + timedelta(seconds=0.01))).result()

        await run_job(rt, steps, 1)  # To warm up.
        sample, watch = max(1, trial.n // 10), Stopwatch()
        await set_alarms("trial-", sample, datetime.now(UTC) + timedelta(seconds=HOUR))
        due = datetime.now(UTC) + timedelta(seconds=3 * watch.seconds * trial.n / sample)
        await set_alarms("bulk-", trial.n, due)
        spare = max(0, (due - datetime.now(UTC)).total_seconds())
        await anyio.sleep(spare)
        figures = await beside_others(rt, all_ring, namesake)
        check((await rt.ref(f"bulk-{trial.n - 1}").info()).status, "completed")
        return figures | {"s from the last set to due": spare}


async def beside_sends(rt: Client, bulk: Probe) -> Figures:
    sink = await rt.spawn(waiting_child)
    return await longest_waits(bulk, {"send": partial(sink.send, "inbox", None)})


async def wide_gather(parent: Actor[[int], int], trial: Trial) -> Figures:
    async with app.open(trial.store) as rt:
        figures = await beside_sends(rt, partial(run_job, rt, parent, trial.n))
        return figures | {"MB peak": peak_mb()}


async def cancelled_gather(trial: Trial) -> Figures:
    """The parent is cancelled once all its children exist."""
    async with app.open(trial.store) as rt:
        parent = await rt.spawn(waiting_brood, trial.n)
        while (await rt.stats()).actors.get("running", 0) <= trial.n:
            await anyio.sleep(0.1)

        async def cancel() -> None:
            await parent.cancel()
            while (await rt.stats()).actors.get("cancelled", 0) <= trial.n:
                await anyio.sleep(0.1)

        return await beside_sends(rt, cancel) | {"MB peak": peak_mb()}


# A large argument


def open_store(url: str) -> Any:
    return (postgres if "://" in url else sqlite).perdure_open_store(url, StoreOptions())


@app.activity
async def length(text: str, extra: int = 0) -> int:
    return len(text) + extra


@app.actor
async def sharer(ctx: Context, count: int, differ: bool) -> int:
    text = random.Random(0).randbytes(MB).hex()
    extras = ((i + 1,) if differ else () for i in range(count))
    return sum(await ctx.gather(*(ctx.run(length, text, *extra) for extra in extras)))


async def shared_argument(differ: bool, trial: Trial) -> Figures:
    watch = Stopwatch()
    async with app.open(trial.store) as rt:
        got = await (await rt.spawn(sharer, trial.n, differ)).result()
        check(got, trial.n * 2 * MB + differ * total(trial.n))
    figures = {"MB peak": peak_mb(), "s": watch.seconds}
    with closing(open_store(trial.store)) as store, store.database.snapshot() as db:
        [(stored,)] = db.query("SELECT sum(length(body)) FROM @journal")
        for (body,) in db.query("SELECT body FROM @large_values"):
            stored += zstandard.frame_content_size(body)
    return figures | {"copies stored": stored / (2 * MB)}


# The cost of a claim

ROUTE = "job"
CLAIMS = 15
ONE_EACH = w.Quota(ROUTE, None, None, group_concurrency=1)
HOURLY = w.Quota(ROUTE, None, None, group_rate=1 / HOUR)


class Jobs:
    """A worker's connection to a store, with one actor that schedules jobs."""

    def __init__(self, worker: Party, quota: w.Quota | None) -> None:
        self.worker, self.routes, self.ops = worker, {ROUTE: quota}, 0
        self.turns: dict[object, object] = {}
        check(worker.do(w.Join(["actor", ROUTE], HOUR * 10**6)), w.OK)
        worker.spawn("source")

    def schedule(self, groups: Iterable[str]) -> None:
        groups = iter(groups)
        while batch := [*enumerate(islice(groups, 10_000), self.ops + 1)]:
            self.ops += len(batch)
            self.worker.turn("source", *(w.Schedule(op, ROUTE, b"", None, g) for op, g in batch))

    def claim(self, room: int) -> list[Job]:
        return self.worker.claim_jobs(job_routes=self.routes, jobs=room, turns=self.turns)

    def is_due(self) -> bool:
        return self.worker.due is not None and self.worker.due <= self.worker.receipt.now

    def time_claims(self) -> float:
        """The median milliseconds that it takes to claim one job, each time of a new group."""
        took = []
        for _ in range(CLAIMS):
            self.schedule([f"new {self.ops}"])
            watch = Stopwatch()
            while not (claimed := self.claim(1)):  # A long search takes several polls.
                check(self.is_due(), True)
            took.append(watch.seconds)
            check(len(claimed), 1)
        return statistics.median(took) * 1000


@contextmanager
def jobs_in(store: str, quota: w.Quota | None) -> Iterator[Jobs]:
    with closing(open_store(store)) as opened:
        yield Jobs(Party(opened, "worker"), quota)


def growth(jobs: Jobs, fill: Callable[[range], None], n: int) -> Figures:
    few = min(n, 100)
    fill(range(few))
    before = jobs.time_claims()
    fill(range(few, n))
    after = jobs.time_claims()
    return {"ms/claim": after, "x with 100": after / before}


async def blocked_queue(trial: Trial) -> Figures:
    with jobs_in(trial.store, ONE_EACH) as jobs:
        jobs.schedule(["blocked"])
        check(len(jobs.claim(1)), 1)
        return growth(jobs, lambda numbers: jobs.schedule("blocked" for _ in numbers), trial.n)


async def free_groups(trial: Trial) -> Figures:
    with jobs_in(trial.store, w.Quota(ROUTE, None, None, group_concurrency=10)) as jobs:
        return growth(jobs, lambda numbers: jobs.schedule(map(str, numbers)), trial.n)


async def blocked_groups(quota: w.Quota, trial: Trial) -> Figures:
    """Each group has had the one claim that it is allowed, and has another job."""
    slowest = 0.0

    def fill(numbers: range) -> None:
        nonlocal slowest
        jobs.schedule(str(number) for number in numbers for _ in range(2))
        claimed = 0
        while claimed < len(numbers) or jobs.is_due():
            watch = Stopwatch()
            claimed += len(jobs.claim(100))
            slowest = max(slowest, watch.seconds)
        check(claimed, len(numbers))

    with jobs_in(trial.store, quota) as jobs:
        return growth(jobs, fill, trial.n) | {"ms, slowest poll": slowest * 1000}


SOON = Target("<", 0.5)
FAIR = {"s, slowest of another name": SOON, "s, slowest of the same name": SOON}
PROMPT = {"s, slowest send": Target("<", 1)}
ONCE = {"MB peak": Target("<", 300), "copies stored": Target("<", 2)}
FLAT = {"x with 100": Target("<=", 2), "ms, slowest poll": Target("<", 100)}

CASES = [
    *both("queued-activities", queued_activities, 50_000, FAIR),
    *both("queued-children", partial(queued_children, brood), 50_000, FAIR),
    *both("children-in-parts", partial(queued_children, brood_in_parts), 50_000, FAIR),
    *both("due-timers", due_timers, 50_000, FAIR),
    *both("wide-gather", partial(wide_gather, brood), 200_000, PROMPT),
    Case("gather-in-parts/10x", partial(wide_gather, brood_in_parts), 2_000_000, targets=PROMPT),
    *both("cancelled-gather", cancelled_gather, 20_000, {}, slow=True),
    *both("same-argument", partial(shared_argument, False), 200, ONCE),
    *both("shared-argument", partial(shared_argument, True), 520, ONCE),
    *both("claim/blocked-queue", blocked_queue, 1_000_000, FLAT, slow=True),
    *both("claim/free-groups", free_groups, 100_000, FLAT),
    *both("claim/rated-groups", partial(blocked_groups, HOURLY), 100_000, FLAT, slow=True),
    *both("claim/full-groups", partial(blocked_groups, ONE_EACH), 10_000, FLAT, slow=True),
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
