"""Worker processes on one PostgreSQL database: what a workflow costs, and how many get done.

A workflow is three activities in sequence. In `own/N` each of N workers starts its share of the
workflows, and in `queued/N` a client starts them all, with 100 in flight either way. In `waiting/N`
a client keeps every activity slot of every worker busy, and each activity waits a quarter second.

Give --postgres, or the URL of a server on this machine. The server's CPU time is read from /proc.
"""

import sys
import time
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import psycopg
import suite
from gauges import Stopwatch, spread
from load_waiting import Peer, count_statements, on_postgres, peer, statements
from suite import Case, Figures, Trial
from workloads import IN_FLIGHT, app, run_job, steps

import perdure
from perdure import Client, Context

WORKERS = (1, 2, 4, 8)
SLOTS = 100  # The default `max_activities`.
WAIT_SECONDS = 0.25
SAMPLE_SECONDS = 0.01
COSTS = ("statements", "trips", "lock wait µs", "workers µs", "client µs", "server µs")  # Of each.

_OTHERS = "FROM pg_stat_activity WHERE pid <> pg_backend_pid()"


@app.activity
async def slow_echo(value: int) -> int:
    await anyio.sleep(WAIT_SECONDS)
    return value


@app.actor
async def slow_steps(ctx: Context, count: int) -> int:
    return sum([await ctx.run(slow_echo, i + 1) for i in range(count)])


async def drive(client: Client, waits: bool, n: int, in_flight: int) -> None:
    actor: perdure.Actor[[int], int] = slow_steps if waits else steps
    await spread(n, in_flight, lambda _: run_job(client, actor, 3))


async def usage(client: Client) -> tuple[int, int, float]:
    """This process's statements, round trips and CPU seconds so far."""
    return await count_statements(client), len(statements), time.process_time()


class Observer:
    """Watches the server from a connection of its own, whose cost it leaves out."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection
        self.lock_seconds, self.is_sampling = 0.0, True

    async def _column(self, sql: str) -> list[int]:
        return [value for (value,) in await (await self._connection.execute(sql)).fetchall()]

    async def cpu_seconds(self) -> dict[int, float]:
        pids = await self._column(f"SELECT pid {_OTHERS} AND backend_type <> 'autovacuum worker'")
        return {pid: _cpu_seconds(pid) for pid in pids}

    async def sample_lock_waits(self) -> None:
        while self.is_sampling:
            watch = Stopwatch()
            await anyio.sleep(SAMPLE_SECONDS)
            [waiting] = await self._column(
                f"SELECT count(*) {_OTHERS} AND wait_event_type = 'Lock'"
            )
            self.lock_seconds += waiting * watch.seconds


def _cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


async def totals(workers: list[Peer], clients: list[Peer]) -> Counter[str]:
    sums: Counter[str] = Counter()
    for unit, peers in (("workers µs", workers), ("client µs", clients)):
        for each in peers:
            sent, trips, seconds = await each.call(usage)
            sums.update({"statements": sent, "trips": trips, unit: round(seconds * 1e6)})
    return sums


async def measure(kind: str, size: int, trial: Trial) -> Figures:
    async with on_postgres(trial.store) as url, AsyncExitStack() as stack:
        enter = stack.enter_async_context
        workers = [await enter(peer(url, is_worker=True)) for _ in range(size)]
        clients = [] if kind == "own" else [await enter(peer(url, is_worker=False))]
        server = url.partition("schema=")[0].rstrip("?&")
        connection = await psycopg.AsyncConnection.connect(server, autocommit=True)
        observer, drivers = Observer(await enter(connection)), clients or workers
        in_flight = SLOTS * size if kind == "waiting" else IN_FLIGHT // len(drivers)

        async def run(n: int) -> int:
            share = -(-n // len(drivers))
            async with anyio.create_task_group() as group:
                for driver in drivers:
                    group.start_soon(driver.call, drive, kind == "waiting", share, in_flight)
            return share * len(drivers)

        await run(trial.n // 8)  # To warm up.
        before, server_before = await totals(workers, clients), await observer.cpu_seconds()
        async with anyio.create_task_group() as sampling:
            sampling.start_soon(observer.sample_lock_waits)
            watch = Stopwatch()
            done = await run(trial.n)
            figures = watch.rate(done, "workflows")
            server_after = await observer.cpu_seconds()
            observer.is_sampling = False
        used = await totals(workers, clients) - before
        server_seconds = sum(cpu - server_before.get(pid, 0) for pid, cpu in server_after.items())
        used["server µs"] = round(server_seconds * 1e6)
        used["lock wait µs"] = round(observer.lock_seconds * 1e6)
        return figures | {unit: used[unit] / done for unit in COSTS}


CASES = [
    Case(f"{kind}/{size}", partial(measure, kind, size), n * (size if kind == "waiting" else 1))
    for kind, n in (("own", 6000), ("queued", 4000), ("waiting", 800))
    for size in WORKERS
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES, ("workflows/s", *COSTS)))
