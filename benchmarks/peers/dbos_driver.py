"""DBOS Transact, embedded, on SQLite in WAL mode. Variant: `postgres`."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import harness
import servers
from dbos import DBOS, DBOSConfig, DurableObject, SetWorkflowID, WorkflowHandle
from harness import Job, Message, RaceResult, Reader, Setup


@DBOS.step()
def echo(value: int) -> int:
    return value


@DBOS.step()
async def echo_async(value: int) -> int:
    return value


@DBOS.workflow()
def steps(count: int) -> int:
    return sum(echo(i + 1) for i in range(count))


@DBOS.workflow()
async def fanout(count: int) -> int:
    return sum(await asyncio.gather(*(echo_async(i + 1) for i in range(count))))


@DBOS.workflow()
def mailbox(count: int) -> int:
    # No continue-as-new: DBOS replays only on recovery.
    total = 0
    for _ in range(count):
        # A zero timeout saves a commit and a scan of the backlog when a message is waiting.
        message = DBOS.recv(timeout_seconds=0) or DBOS.recv(timeout_seconds=harness.LIMIT_S)
        total += message["i"]
    return total


@DBOS.workflow()
def race(count: int) -> RaceResult:
    outcome: RaceResult = {"seen": [], "timer_wins": 0}
    while len(outcome["seen"]) < count:
        if message := DBOS.recv(timeout_seconds=harness.RACE_TIMER_MS / 1000):
            outcome["seen"].append(message["i"])
        else:
            outcome["timer_wins"] += 1
    return outcome


@DBOS.durable_object("counter")
class Counter(DurableObject):
    @DBOS.workflow()
    def add(self, amount: int) -> int:
        total: int = self.state.get("total", 0) + amount
        self.state.set("total", total)
        return total


@DBOS.step()
def extend(text: str) -> str:
    return text + "."


@DBOS.workflow()
def relay(text: str) -> int:
    for _ in range(3):
        text = extend(text)
    return len(text)


@DBOS.step()
def generate(count: int) -> None:
    for i in range(count):
        DBOS.write_stream("tokens", f"token {i}")


@DBOS.workflow()
def talk(count: int) -> None:
    generate(count)
    DBOS.close_stream("tokens")


class Dbos:
    """Sync workflows on threads: the async API hands every database call to a thread anyway."""

    def __init__(self) -> None:
        self.handles: dict[str, WorkflowHandle[Any]] = {}

    async def open(self, kind: Reader, key: str, count: int) -> None:
        def start() -> WorkflowHandle[Any]:
            with SetWorkflowID(key):
                if kind == "race":
                    return DBOS.start_workflow(race, count)
                return DBOS.start_workflow(mailbox, count)

        self.handles[key] = await asyncio.to_thread(start)

    async def send(self, key: str, message: Message) -> None:
        await DBOS.send_async(key, message)

    async def result(self, key: str) -> Any:
        return await asyncio.to_thread(self.handles[key].get_result)

    async def run(self, kind: Job, key: str, count: int) -> Any:
        def call() -> int:
            with SetWorkflowID(key):
                return steps(count)

        if kind == "steps":
            return await asyncio.to_thread(call)
        with SetWorkflowID(key):
            return await fanout(count)

    async def add(self, key: str, amount: int) -> int:
        return await asyncio.to_thread(Counter.ref(key).add, amount)

    async def relay(self, key: str, text: str) -> int:
        return await asyncio.to_thread(relay, text)

    async def stream(self, key: str, count: int) -> list[str]:
        def follow() -> list[str]:
            with SetWorkflowID(key):
                DBOS.start_workflow(talk, count)
            return list(DBOS.read_stream(key, "tokens", polling_interval_sec=0.05))

        return await asyncio.to_thread(follow)


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Dbos]:
    if setup.variant == "postgres":
        url = await servers.postgres(setup.workdir)
    else:
        path = setup.workdir / "dbos.sqlite"
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA journal_mode=WAL")  # DBOS leaves the rollback journal on.
        url = f"sqlite:///{path}"
    config: DBOSConfig = {
        "name": "bench",
        "system_database_url": url,
        "sys_db_pool_size": 20 if setup.variant == "postgres" else 1,  # SQLite has one writer.
        # SQLite only; each poll makes one query per waiting instance.
        "notification_listener_polling_interval_sec": 0.1 if setup.workload == "fleet" else 0.005,
        "log_level": "ERROR",
        "enable_otlp": False,
    }
    DBOS(config=config)
    await asyncio.to_thread(DBOS.launch)
    try:
        yield Dbos()
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    harness.main("dbos", connect, ["postgres"])
