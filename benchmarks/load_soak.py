"""A soak of every feature, at a fixed and gentle pace, with retention. Nothing may grow.

Each round has ids, groups and labels of its own, so that whatever is kept for each one adds up.
Every figure that begins with "x" compares the last quarter of the run with the second.
"""

import gc
import logging
import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import anyio
import sqlalchemy as sa
import suite
from gauges import Stopwatch, check, file_mb, peak_mb, sampling
from sqlalchemy.orm import Session
from suite import Figures, Target, Trial

import perdure
from perdure import Client, Context, Retry, current_activity
from perdure.integrations.sqlalchemy import Database

PERIOD = 1  # Seconds from one round to the next.
RETENTION = 5
LARGE = 40_000  # Bytes.

app = perdure.App()


def large(n: int) -> str:
    return f"{n:010d}" * (LARGE // 10)


# Groups, priorities, limits, processes, at-most-once and deadlines


@app.activity(concurrency=4, group_concurrency=2, group_rate=200)
async def metered(n: int) -> int:
    return n


@app.activity(on_crash="fail")
def once(n: int) -> int:
    return n


@app.activity(process=True)
def measure_apart(text: str) -> tuple[int, int]:
    gc.collect()
    return len(text), sys.getallocatedblocks()


@app.activity
async def hang() -> None:
    await anyio.sleep_forever()


@app.actor(concurrency=2, group_concurrency=1)
async def report(ctx: Context, n: int) -> int:
    ctx.label(stage=f"stage-{n}")
    urgent = metered.options(priority=n % 3, affinity=f"cache-{n % 3}")
    return sum(await ctx.gather(ctx.run(metered, n), ctx.run(urgent, n), ctx.run(once, n)))


@app.actor
async def overdue(ctx: Context) -> None:
    await ctx.run(hang)


async def flow_control(rt: Client, n: int) -> None:
    labels = {"round": str(n)}
    refs = [
        await rt.spawn(report, n, group=f"tenant-{n}-{k // 2}", priority=k, labels=labels)
        for k in range(3)
    ]
    check(await rt.count(labels=labels), 3)
    late = await rt.spawn(overdue, timeout=0.05)
    check([await ref.result() for ref in refs], [3 * n] * 3)
    check(await ending(late), "cancelled")


async def ending(ref: perdure.Ref[Any]) -> str:
    async for info in ref.watch():
        if info.status != "running":
            break
    return info.status


# Streams, steps and large values


async def word(text: str) -> str:
    await current_activity().emit("words", text)
    return text


@app.activity(retry=Retry(2, delay=0))
async def speak(text: str) -> int:
    activity = current_activity()
    await activity.step("first", word, "kept")
    await activity.emit("words", f"attempt {activity.attempt}")
    if activity.attempt == 1:
        raise ConnectionError("cut off")
    return len(await activity.step("second", word, text))


@app.actor
async def speaker(ctx: Context, text: str) -> int:
    length = await ctx.run(speak, text)
    ctx.close_stream("words")
    return length


async def streams(rt: Client, n: int) -> None:
    ref, words = await rt.spawn(speaker, large(n)), dict[int, str]()
    async for item in ref.stream("words", str):
        if isinstance(item, perdure.Item):
            words[item.offset] = item.value
        else:
            words = {offset: text for offset, text in words.items() if offset not in item.offsets}
    check([*words.values()], ["kept", "attempt 2", large(n)])
    check(await ref.result(), LARGE)


# Retry, rewind and skip


@app.activity
async def fragile() -> str:
    activity = current_activity()
    await activity.step("before", word, "before")
    if activity.actor_id in activity.deps:
        raise perdure.Fail("broken")
    return "mended"


@app.actor
async def order(ctx: Context) -> str:
    return await ctx.call(fragile, id=f"{ctx.id}/part")


@app.actor
async def divider(ctx: Context) -> int:
    return 12 // await ctx.receive("numbers", int)


async def repairs(rt: Client, n: int, broken: set[str]) -> None:
    broken.add(f"order-{n}/part")
    ref = await rt.spawn(order, id=f"order-{n}")
    check(await ending(ref), "failed")
    broken.remove(f"order-{n}/part")
    await ref.retry()
    check(await ref.result(), "mended")

    divided = await rt.spawn(divider)
    await divided.send_many("numbers", [0, 4], key="numbers")
    check(await ending(divided), "stalled")
    await divided.skip()
    check(await divided.result(), 3)
    await rt.delete(divided.id)  # Retention spares an actor that has a dead letter.

    rewound = await rt.spawn(divider, send=("numbers", 6))
    await rewound.result()
    await rewound.rewind(2)
    check(await rewound.result(), 2)


# Actors that last for the whole run, and callers that wait on them


@app.entity
@dataclass
class Tally:
    total: int = 0
    latest: str = ""

    async def add(self, ctx: Context, text: str) -> int:
        self.total, self.latest = self.total + 1, text
        ctx.emit("totals", self.total)
        ctx.alarm("quiet", PERIOD / 2, Tally.forget)
        await ctx.send("archive", "texts", text)
        return self.total

    def forget(self, ctx: Context) -> None:
        self.latest = ""


@app.actor
async def archive(ctx: Context, total: int = 0) -> None:
    for _ in range(5):
        for text in await ctx.receive_many("texts", str, limit=10, within=0.01):
            length, ctx.kv["blocks"] = await ctx.run(measure_apart, text)
            total += length
            ctx.label(total=str(total))
            ctx.emit("totals", total)
    ctx.continue_as_new(total)


async def lasting(rt: Client, n: int) -> None:
    check(await rt.entity(Tally, "all").ask(Tally.add, large(n)), n + 1)
    ref = rt.ref("archive")
    async for item in ref.stream("totals", int):
        if isinstance(item, perdure.Item) and item.value == (n + 1) * LARGE:
            break
    for wait in (ref.result, lambda: ref.wait_for_kv(f"never-{n}"), lambda: ending(ref)):
        with anyio.move_on_after(0.01):
            check(await wait(), "no end to the wait")


def blocking(client: perdure.SyncClient, n: int) -> None:
    ref = client.spawn(divider)
    ref.send("numbers", 3, key="only")
    check(ref.result(timeout=60), 4)
    passing = client.entity(Tally, f"passing-{n}")
    check(passing.ask(Tally.forget, key="only", timeout=60), None)
    passing.ref.cancel()


# The application's own database


@contextmanager
def engines(store: str) -> Iterator[tuple[sa.Engine, sa.Engine]]:
    """For the store's tables, and for the application's. On PostgreSQL they share a schema."""
    if "://" in store:
        url = sa.make_url(store).set(drivername="postgresql+psycopg")
        options = {"options": f"-c search_path={url.query['schema']}"}
        urls = [url.difference_update_query(["schema"]).update_query_dict(options)] * 2
    else:
        urls = [sa.make_url(f"sqlite:///{store}{suffix}") for suffix in ("", ".shop")]
    ours, theirs = map(sa.create_engine, urls)
    try:
        yield ours, theirs
    finally:
        ours.dispose()
        theirs.dispose()


class Shop:
    """Each order goes through the outbox to a transaction, which answers through the outbox."""

    def __init__(self, engine: sa.Engine) -> None:
        self.db = db = Database(engine, keep=RETENTION)
        self.app = perdure.App()
        self.app.include(app)
        db.metadata.create_all(engine)
        with engine.begin() as connection:
            connection.execute(sa.text("CREATE TABLE takings AS SELECT 0 AS orders"))

        @self.app.activity(name="book")
        @db.transaction
        def book(session: Session, waiter: str) -> None:
            orders = session.scalar(sa.text("UPDATE takings SET orders = orders + 1 RETURNING *"))
            db.outbox(session).signal(waiter, "booked", orders)

    def place(self, waiter: str) -> None:
        with Session(self.db.engine) as session, session.begin():
            self.db.outbox(session).spawn("book", waiter)

    async def round(self, rt: Client, n: int) -> None:
        ref = await rt.spawn(customer)
        await anyio.to_thread.run_sync(self.place, ref.id)
        check(await ref.result(), n + 1)


@app.actor
async def customer(ctx: Context) -> int:
    return await ctx.wait_signal("booked", int)


# The run


def rows_in(*databases: sa.Engine) -> dict[str, int]:
    rows = {}
    for engine in databases:
        with engine.connect() as connection:
            for name in sa.inspect(connection).get_table_names():
                rows[name] = connection.scalar(sa.text(f"SELECT count(*) FROM {name}"))
    return rows


def quarters(samples: list[float]) -> tuple[float, float]:
    """The means of the second quarter and of the last."""
    size = max(1, len(samples) // 4)
    return statistics.fmean(samples[: 2 * size][-size:]), statistics.fmean(samples[-size:])


def growth(samples: list[float], slack: float = 0) -> float:
    """`slack` keeps a count that is near zero from seeming to multiply."""
    early, late = quarters(samples)
    return (late + slack) / (early + slack)


@contextmanager
def without_planned_errors() -> Iterator[None]:
    """The log keeps all that is not about one actor."""

    def is_unplanned(record: logging.LogRecord) -> bool:
        return not hasattr(record, "actor_id")

    logging.getLogger("perdure").addFilter(is_unplanned)
    try:
        yield
    finally:
        logging.getLogger("perdure").removeFilter(is_unplanned)


async def soak(trial: Trial) -> Figures:
    broken = set[str]()
    gauges: dict[str, list[float]] = {}
    tables: dict[str, list[float]] = {}

    async def one_round(n: int) -> None:
        with anyio.fail_after(60):
            async with anyio.create_task_group() as group:
                for load in (flow_control, streams, lasting, shop.round):
                    group.start_soon(load, rt, n)
                group.start_soon(repairs, rt, n, broken)
                group.start_soon(anyio.to_thread.run_sync, blocking, client, n)

    async def look() -> None:
        await anyio.sleep(trial.n / 60)
        gc.collect()
        now = {
            "MB peak": peak_mb(),
            "blocks in the pool": await rt.ref("archive").wait_for_kv("blocks"),
            "allocated blocks": sys.getallocatedblocks(),
            "threads": threading.active_count(),
            "open files": len(os.listdir("/dev/fd")),
        }
        rows = await anyio.to_thread.run_sync(rows_in, *databases)
        now["rows"] = sum(rows.values())
        if "://" not in trial.store:
            now["MB on disk"] = file_mb(trial.store)
        for series, values in ((gauges, now), (tables, rows)):
            for name, value in values.items():
                series.setdefault(name, []).append(value)

    with (
        without_planned_errors(),
        perdure.connect_sync(trial.store) as client,
        engines(trial.store) as databases,
    ):
        shop = Shop(databases[1])
        options: dict[str, Any] = {"deps": broken, "plugins": [shop.db], "retention": RETENTION}
        async with shop.app.open(trial.store, **options) as rt:
            await rt.spawn(archive, id="archive")
            await rt.schedule("ticks", metered, 0, cron="* * * * * *")
            watch, used = Stopwatch(), time.process_time()
            async with sampling(look):
                for n in count():
                    await one_round(n)
                    if watch.seconds >= trial.n:
                        break
                    await anyio.sleep(max(0, (n + 1) * PERIOD - watch.seconds))
            share = (time.process_time() - used) / watch.seconds
            check(await rt.check(), [])
            check(n < 10 or await rt.count(prefix="schedule:ticks/") > 0, True)

    figures = {"rounds": n + 1, "% of a core": 100 * share}
    for name, samples in gauges.items():
        figures |= {name: quarters(samples)[1], f"x {name}": growth(samples)}
    growths = {name: growth(samples, slack=20) for name, samples in tables.items()}
    if grown := [name for name, ratio in growths.items() if ratio > FLAT_TABLE.bound]:
        print("These tables grew:", *grown, file=sys.stderr)
    return figures | {"x rows of any one table": max(growths.values())}


FLAT, FLAT_TABLE = Target("<=", 1.1), Target("<=", 1.2)
TARGETS = {
    "x MB peak": Target("<=", 1.03),
    "x blocks in the pool": Target("<=", 1.01),
    **dict.fromkeys(("x rows", "x MB on disk"), FLAT),
    **dict.fromkeys(("x threads", "x open files"), Target("<=", 1.3)),
    # The store's caches of read positions and of turns are bounded, but take long to fill.
    "x allocated blocks": Target("<=", 1.06),
    "x rows of any one table": FLAT_TABLE,
}

CASES = suite.both("soak-features", soak, 60, TARGETS, slow=True)

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
