"""perdure beside DBOS, on one PostgreSQL database that the application shares with the runtime.

    .venv-peers/bin/python benchmarks/peers/database.py

outbox        Threads each commit orders, one to a transaction, with the start of a workflow that
              does nothing. Another process is the worker. Timed from the first transaction until
              every workflow has ended.
embedded      The same, with the worker in the process of those threads.
transaction   Workflows each take steps in sequence, and each step inserts one row exactly once.
latency       On an idle system, from just before another process commits to the actor's start.

Each measurement has a process and a database of its own, begins after one workflow has run, and
checks what was written. The two systems take turns.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import anyio.from_thread
import anyio.to_thread
import servers
import sqlalchemy as sa
from sqlalchemy.orm import Session

import perdure
from perdure.integrations.sqlalchemy import Database

SPAWN = multiprocessing.get_context("spawn")
THREADS = 4
WORKFLOWS = 8
WORKLOADS = ["outbox", "embedded", "transaction", "latency"]
ORDERS = sa.Table("orders", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
INSERT = ORDERS.insert()


def engine_for(url: str) -> sa.Engine:
    engine = sa.create_engine(url.replace("://", "+psycopg://"), pool_size=20)
    ORDERS.create(engine, checkfirst=True)
    return engine


def starter(system: str, url: str, engine: sa.Engine) -> Callable[[Session, int], object]:
    """What the application calls, inside its transaction, to start an order's workflow."""
    if system == "perdure":
        db = Database(engine)
        return lambda session, id: db.outbox(session).spawn("checkout", id, id=f"order-{id}")
    from dbos import DBOSClient

    enqueue = DBOSClient(system_database_url=url).enqueue_in_transaction
    options: Any = {"workflow_name": "checkout", "queue_name": "orders"}
    return lambda session, id: enqueue(session, options | {"workflow_id": f"order-{id}"}, id)


def place_orders(system: str, url: str, count: int) -> float:
    """Returns when it began, by the wall clock."""
    start = starter(system, url, engine := engine_for(url))

    def place(first: int) -> None:
        for id in range(first, count, THREADS):
            with Session(engine) as session, session.begin():
                session.execute(INSERT, {"id": id})
                start(session, id)

    began = time.time()
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(place, range(THREADS)))
    return began


def order(system: str, url: str, workload: str, count: int, end: Callable[[], object]) -> float:
    """The seconds that it takes to place the orders, and for `end` to see their workflows end."""
    with ProcessPoolExecutor(1, SPAWN) if workload == "outbox" else ThreadPoolExecutor(1) as pool:
        began = pool.submit(place_orders, system, url, count).result()
        end()
        return time.time() - began


def warm_up(system: str, url: str, engine: sa.Engine) -> None:
    with Session(engine) as session, session.begin():
        starter(system, url, engine)(session, -1)


def per_second(engine: sa.Engine, count: int, took: float) -> float:
    with engine.connect() as connection:
        assert connection.scalars(ORDERS.select().order_by("id")).all() == [*range(count)]
    return count / took


def with_perdure(url: str, workload: str, count: int) -> float:
    app, db = perdure.App(), Database(engine := engine_for(url))
    db.metadata.create_all(engine)

    @app.actor
    async def checkout(ctx: perdure.Context, id: int) -> int:
        return id

    @app.activity
    @db.transaction
    def insert(session: Session, id: int) -> int:
        session.execute(INSERT, {"id": id})
        return id

    @app.actor
    async def steps(ctx: perdure.Context, first: int) -> None:
        for id in range(first, count, WORKFLOWS):
            assert await ctx.run(insert, id) == id

    async def main() -> float:
        async with app.open(url, plugins=[db]) as rt:
            await anyio.to_thread.run_sync(warm_up, "perdure", url, engine)
            await until_ended(rt, 1)
            if workload != "transaction":
                end = partial(anyio.from_thread.run, until_ended, rt, 1 + count)
                return await anyio.to_thread.run_sync(order, "perdure", url, workload, count, end)
            began = time.time()
            for ref in [await rt.spawn(steps, first) for first in range(WORKFLOWS)]:
                await ref.result()
            return time.time() - began

    async def until_ended(rt: perdure.Client, workflows: int) -> None:
        while await rt.count(status="completed") < workflows:
            await asyncio.sleep(0.01)

    return per_second(engine, count, asyncio.run(main()))


def with_dbos(url: str, workload: str, count: int) -> float:
    from dbos import DBOS, SQLAlchemyDatasource

    engine = engine_for(url)
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    source = SQLAlchemyDatasource.create(url, engine=engine)

    @DBOS.workflow(name="checkout")
    def checkout(id: int) -> int:
        return id

    @source.transaction(isolation_level="READ COMMITTED")  # As perdure's has it.
    def insert(id: int) -> int:
        source.sql_session().execute(INSERT, {"id": id})
        return id

    @DBOS.workflow()
    def steps(first: int) -> None:
        for id in range(first, count, WORKFLOWS):
            assert insert(id) == id

    DBOS.launch()
    DBOS.register_queue("orders", polling_interval_sec=0.02)  # Less often is no faster.

    def until_ended(workflows: int) -> None:
        query = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"
        with engine.connect() as connection:
            while connection.exec_driver_sql(query).scalar_one() < workflows:
                time.sleep(0.01)

    warm_up("dbos", url, engine)  # A new queue is noticed only after a while.
    until_ended(1)
    if workload != "transaction":
        took = order("dbos", url, workload, count, partial(until_ended, 1 + count))
    else:
        began = time.time()
        for handle in [DBOS.start_workflow(steps, first) for first in range(WORKFLOWS)]:
            handle.get_result()
        took = time.time() - began
    DBOS.destroy()
    return per_second(engine, count, took)


def commit_slowly(url: str, count: int) -> list[float]:
    db, times = Database(engine := engine_for(url)), []
    for id in range(count):
        time.sleep(random.uniform(0.05, 0.1))
        with Session(engine) as session, session.begin():
            db.outbox(session).spawn("checkout", id)
            times.append(time.time())
    return times


def latencies(url: str, count: int) -> list[float]:
    app, db = perdure.App(), Database(engine := engine_for(url))
    db.metadata.create_all(engine)
    started: dict[int, float] = {}

    @app.actor
    async def checkout(ctx: perdure.Context, id: int) -> None:
        started.setdefault(id, time.time())

    async def main() -> list[float]:
        async with app.open(url, plugins=[db]):
            times = await asyncio.to_thread(in_a_process, commit_slowly, url, count)
            while len(started) < count:
                await asyncio.sleep(0.01)
            return [1000 * (started[id] - at) for id, at in enumerate(times)]

    return asyncio.run(main())


def in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--count", type=int, default=10_000, help="orders or steps in a run")
    parser.add_argument("--runs", type=int, default=3, help="the median is shown")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, servers.running:
        server = asyncio.run(servers.postgres(Path(folder)))
        admin = engine_for(server).execution_options(isolation_level="AUTOCOMMIT")

        def measure(function: Callable[..., Any], *args: Any) -> Any:
            name = f"run_{time.time_ns()}"
            with admin.connect() as connection:
                connection.exec_driver_sql(f"CREATE DATABASE {name}")
            return in_a_process(function, f"{server.rpartition('/')[0]}/{name}", *args)

        for workload in options.workloads:
            if workload == "latency":
                times = sorted(measure(latencies, 100))
                print(f"latency: median {times[50]:.0f} ms, longest of 100 {times[-1]:.0f} ms")
                continue
            rounds = [
                [measure(side, workload, options.count) for side in (with_perdure, with_dbos)]
                for _ in range(options.runs)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"{workload}: perdure {ours:,.0f}/s, DBOS {theirs:,.0f}/s, {ours / theirs:.1f}x")
        admin.dispose()


if __name__ == "__main__":
    main()
