"""perdure, embedded, with its default settings on SQLite. Variant: `postgres`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import harness
import servers
from harness import Job, Message, RaceResult, Reader, Setup

import perdure
from perdure import Context

app = perdure.App()


@app.activity
async def echo(value: int) -> int:
    return value


@app.activity
async def talk(count: int) -> None:
    activity = perdure.current_activity()
    for i in range(count):
        await activity.emit("tokens", f"token {i}")


@app.actor
async def steps(ctx: Context, count: int) -> int:
    return sum([await ctx.run(echo, i + 1) for i in range(count)])


@app.actor
async def fanout(ctx: Context, count: int) -> int:
    return sum(await ctx.gather(*(ctx.run(echo, i + 1) for i in range(count))))


@app.actor
async def mailbox(ctx: Context, count: int, total: int = 0) -> int:
    for _ in range(min(count, harness.ROLL_EVERY)):
        total += (await ctx.receive("inbox"))["i"]
    if count > harness.ROLL_EVERY:
        ctx.continue_as_new(count - harness.ROLL_EVERY, total)
    return total


@app.actor
async def race(ctx: Context, count: int) -> Any:
    outcome: RaceResult = {"seen": [], "timer_wins": 0}
    while len(outcome["seen"]) < count:
        match await ctx.race(ctx.receive("inbox"), ctx.sleep(harness.RACE_TIMER_MS / 1000)):
            case (0, message):
                outcome["seen"].append(message["i"])
            case _:
                outcome["timer_wins"] += 1
    return outcome


@app.entity
@dataclass
class Counter:
    total: int = 0

    def add(self, ctx: Context, amount: int) -> int:
        self.total += amount
        return self.total


@app.activity
async def extend(text: str) -> str:
    return text + "."


@app.actor
async def relay(ctx: Context, text: str) -> int:
    for _ in range(3):
        text = await ctx.run(extend, text)
    return len(text)


@app.activity
def job(value: int) -> int:
    return value


ACTORS = {"steps": steps, "fanout": fanout, "mailbox": mailbox, "race": race}


@dataclass
class Perdure:
    runtime: Any

    async def open(self, kind: Reader, key: str, count: int) -> None:
        await self.runtime.spawn(ACTORS[kind], count, id=key)

    async def send(self, key: str, message: Message) -> None:
        await self.runtime.ref(key).send("inbox", message)

    async def result(self, key: str) -> Any:
        return await self.runtime.ref(key).result()

    async def run(self, kind: Job, key: str, count: int) -> Any:
        return await (await self.runtime.spawn(ACTORS[kind], count, id=key)).result()

    async def add(self, key: str, amount: int) -> Any:
        return await self.runtime.entity(Counter, key).ask(Counter.add, amount)

    async def relay(self, key: str, text: str) -> Any:
        return await (await self.runtime.spawn(relay, text, id=key)).result()

    async def stream(self, key: str, count: int) -> list[str]:
        ref = await self.runtime.spawn(talk, count, id=key)
        return [item.value async for item in ref.stream("tokens", str)]


@dataclass
class Jobs:
    client: perdure.SyncClient

    def jobs(self, count: int) -> list[int]:
        queued = [self.client.spawn(job, i) for i in range(count)]
        return [ref.result() for ref in queued]


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Perdure | Jobs]:
    store = str(setup.workdir / "perdure.db")
    if setup.variant == "postgres":
        store = await servers.postgres(setup.workdir)
    if setup.workload == "jobs":
        servers.worker("perdure", "worker", store, "perdure_driver:app", "--log-level=error")
        with perdure.connect_sync(store) as client:
            yield Jobs(client)
    else:
        async with app.open(store) as runtime:
            yield Perdure(runtime)


if __name__ == "__main__":
    harness.main("perdure", connect, ["postgres"])
