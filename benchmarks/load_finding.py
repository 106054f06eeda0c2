"""Finding and retrying actors in a crowded store, and what labels add to a spawn."""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import anyio
import crowd
import suite
from crowd import labels_of, order_id, status_of
from gauges import Stopwatch, check, one_by_one, percentiles, sampling, spread
from load_waiting import FOR_EVER, peer
from suite import Case, Figures, Target, Trial
from workloads import app, ask, responder

import perdure
from perdure import Client

PAGE = 50
STATUSES = "cancelled", "failed", "running", "completed"
EU, PARENT = {"labels": {"region": "eu"}}, {"parent": order_id(1)}
SEARCHES: dict[str, dict[str, Any]] = {
    "all": {},
    "rare label": {"labels": {"customer": "42"}},
    "common label": EU,
    "two labels": {"labels": {"region": "eu", "plan": "pro"}},
    "parent": PARENT,
    **{each: {"status": each} for each in STATUSES},
    **{f"label, {each}": EU | {"status": each} for each in STATUSES},
    **{f"parent, {each}": PARENT | {"status": each} for each in STATUSES},
}


def matcher(n: int, filters: dict[str, Any]) -> Callable[[int], bool]:
    def matches(i: int) -> bool:
        status = status_of(i, n)
        return (
            filters.get("status", status) == status
            and ("parent" not in filters or (i % 3 == 0 and status == "completed"))
            and filters.get("labels", {}).items() <= labels_of(i).items()
        )

    return matches


async def pages(client: Client, n: int) -> Figures:
    """For each search, the slower of its two orders, as the median of five reads."""
    figures: Figures = {}
    for name, filters in SEARCHES.items():
        for newest_first in (False, True):
            took = []
            for _ in range(5):
                watch = Stopwatch()
                page = await client.page(limit=PAGE, newest_first=newest_first, **filters)
                took.append(watch.seconds * 1000)
            numbers = range(n, 0, -1) if newest_first else range(1, n + 1)
            wanted = map(order_id, islice(filter(matcher(n, filters), numbers), PAGE))
            check([info.id for info in page.actors if info.id.startswith("order")], [*wanted])
            figures[f"ms, {name}"] = max(figures.get(f"ms, {name}", 0), statistics.median(took))
    return {"ms at most": max(figures.values())} | figures


async def retry_failed(client: Client) -> int:
    return await client.retry(status="failed")


async def retry_beside_asks(trial: Trial) -> Figures:
    """Another process retries the failed orders, and this worker runs them and answers asks."""
    fixed = crowd.build(fixed=True)
    fixed.include(app)
    async with fixed.open(trial.store) as rt, peer(trial.store, is_worker=False) as operator:
        asked = await rt.spawn(responder, FOR_EVER)
        failed, running = await rt.count(status="failed"), await rt.count(status="running")
        idle = await one_by_one(trial.scaled(100), partial(ask, asked))
        watch = Stopwatch()
        async with sampling(lambda: ask(asked, 1)) as took:
            check(await operator.call(retry_failed), failed)
            rate = watch.rate(failed, "retries")
        while await rt.count(status="running") > running:
            await anyio.sleep(0.1)
        check(await rt.count(status="failed"), 0)
    beside = {f"{unit} of an ask": ms for unit, ms in percentiles(took).items()}
    return rate | beside | {"worst ms": max(took) * 1000, "p50 ms with no retry": idle["p50 ms"]}


async def crowded(trial: Trial) -> Figures:
    watch = Stopwatch()
    await crowd.fill(trial.store, trial.n)
    filled = {"s to fill": watch.seconds}
    async with perdure.connect(trial.store) as client:
        figures = await pages(client, trial.n)
    return figures | await retry_beside_asks(trial) | filled


async def spawns(labelled: bool, trial: Trial) -> Figures:
    async with perdure.connect(trial.store) as client:

        async def spawn(i: int) -> None:
            labels = {"customer": str(i), "region": "eu"} if labelled else None
            await client.spawn("order", id=order_id(i), labels=labels)

        watch = Stopwatch()
        await spread(trial.n, 100, spawn)
        rate = watch.rate(trial.n, "spawns")
        check(await client.count(labels={"region": "eu"} if labelled else None), trial.n)
    return rate


QUICK = {"ms at most": Target("<", 50), "p99 ms of an ask": Target("<", 100)}

CASES = [
    Case("crowded", crowded, 100_000, targets=QUICK),
    Case("crowded/10x", crowded, 1_000_000, targets=QUICK),
    Case("spawns", partial(spawns, False), 10_000),
    Case("spawns/two-labels", partial(spawns, True), 10_000, versus="spawns"),
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
