"""perdure beside DBOS, on one PostgreSQL database that the application shares with the runtime.

    .venv-peers/bin/python benchmarks/peers/database.py

outbox        Threads each commit orders, one to a transaction, with the start of a workflow that
              does nothing. Timed from the first transaction until every workflow has ended.
transaction   Workflows each take steps in sequence, and each step inserts one row exactly once.
latency       On an idle system, from just before another process commits to the actor's start.

Each measurement has a process and a database of its own, and checks what was written.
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
from pathlib import Path
from typing import Any

import servers
import sqlalchemy as sa
from sqlalchemy.orm import Session

import perdure
from perdure.integrations.sqlalchemy import Database

THREADS = 4
WORKFLOWS = 8
ORDERS = sa.Table("orders", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
INSERT = ORDERS.insert()


def engine_for(url: str) -> sa.Engine:
    engine = sa.create_engine(url.replace("://", "+psycopg://"), pool_size=20)
    ORDERS.create(engine, checkfirst=True)
    return engine


def place_orders(engine: sa.Engine, count: int, start: Callable[[Session, int], object]) -> None:
    def place(id: int) -> None:
        with Session(engine) as session, session.begin():
            session.execute(INSERT, {"id": id})
            start(session, id)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(place, range(count)))


def per_second(engine: sa.Engine, count: int, began: float) -> float:
    took = time.perf_counter() - began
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

    def start(session: Session, id: int) -> None:
        db.outbox(session).spawn(checkout, id, id=f"order-{id}")

    async def main() -> float:
        async with app.open(url, plugins=[db]) as rt:
            began = time.perf_counter()
            if workload == "outbox":
                await asyncio.to_thread(place_orders, engine, count, start)
                while (await rt.stats()).actors.get("completed", 0) < count:
                    await asyncio.sleep(0.01)
            else:
                for ref in [await rt.spawn(steps, first) for first in range(WORKFLOWS)]:
                    await ref.result()
            return per_second(engine, count, began)

    return asyncio.run(main())


def with_dbos(url: str, workload: str, count: int) -> float:
    from dbos import DBOS, DBOSClient, SQLAlchemyDatasource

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
    DBOS.register_queue("orders", polling_interval_sec=0.02)  # As often as perdure's relay.
    client = DBOSClient(system_database_url=url)

    def start(session: Session, id: int) -> None:
        options: Any = {"workflow_name": "checkout", "queue_name": "orders"}
        client.enqueue_in_transaction(session, options | {"workflow_id": f"order-{id}"}, id)

    def ended() -> int:
        with engine.connect() as connection:
            query = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"
            return int(connection.exec_driver_sql(query).scalar_one())

    if workload == "outbox":  # A new queue is noticed only after a while.
        DBOS.enqueue_workflow("orders", checkout, -1).get_result(polling_interval_sec=0.01)
    began = time.perf_counter()
    if workload == "outbox":
        place_orders(engine, count, start)
        while ended() <= count:
            time.sleep(0.01)
    else:
        for handle in [DBOS.start_workflow(steps, first) for first in range(WORKFLOWS)]:
            handle.get_result()
    rate = per_second(engine, count, began)
    client.destroy()
    DBOS.destroy()
    return rate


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
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=["outbox", "transaction", "latency"])
    parser.add_argument("--count", type=int, default=2000, help="orders or steps in a run")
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
            ours, theirs = (
                statistics.median(
                    measure(side, workload, options.count) for _ in range(options.runs)
                )
                for side in (with_perdure, with_dbos)
            )
            print(f"{workload}: perdure {ours:,.0f}/s, DBOS {theirs:,.0f}/s, {ours / theirs:.1f}x")
        admin.dispose()


if __name__ == "__main__":
    main()
