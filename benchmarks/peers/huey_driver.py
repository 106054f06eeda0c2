"""Huey, with one consumer process, on SQLite in WAL mode with fsync. Variant: `postgres`.

It has only `jobs`.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import harness
import servers
from harness import Setup
from huey import PostgresHuey, SqliteHuey

STORE = "BENCH_HUEY_STORE"  # The variable that tells the consumer where the queue is.


def echo(value: int) -> int:
    return value


echo.__module__ = "bench"  # A task's name holds its module, which differs in the consumer.


class Huey:
    def __init__(self, store: str) -> None:
        if store.startswith("postgresql://"):
            self.queue = PostgresHuey("bench", dsn=store)
        else:
            self.queue = SqliteHuey("bench", filename=store, fsync=True, timeout=60)
        self.echo = self.queue.task()(echo)

    def jobs(self, count: int) -> list[int]:
        queued = [self.echo(i) for i in range(count)]
        return [result.get(blocking=True, max_delay=0.01) for result in queued]


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Huey]:
    store = str(setup.workdir / "huey.db")
    if setup.variant == "postgres":
        store = await servers.postgres(setup.workdir)
    peer = Huey(store)
    os.environ[STORE] = store
    servers.worker("huey.bin.huey_consumer", "huey_driver.queue", "-q", "-d0.01", "-m0.01")
    yield peer


if __name__ == "__main__":
    harness.main("huey", connect, ["postgres"])
else:
    queue = Huey(os.environ[STORE]).queue
