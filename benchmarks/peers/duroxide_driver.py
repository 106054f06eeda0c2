"""duroxide, embedded, on SQLite. Variants: `postgres`, `unpaused`, `rollover`.

The mailbox works around two limits of 0.2.2; a variant turns each workaround off.
- `unpaused`: reading over 100 queued messages in one turn fails the instance,
  so the mailbox ends its turn with a zero timer every 90.
- `rollover`: continue-as-new drops all but 100 unread messages, so the mailbox never does it.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import duroxide  # type: ignore[import-untyped]
import harness
import servers
from duroxide import ActivityContext, OrchestrationContext
from harness import Job, Message, RaceResult, Reader, Setup

QUEUE = "inbox"
PAUSE_EVERY = 90
LIMIT_MS = int(harness.LIMIT_S * 1000)


def echo(ctx: ActivityContext, value: int) -> int:
    return value


def steps(ctx: OrchestrationContext, count: int) -> Generator[Any, Any, int]:
    total = 0
    for i in range(1, count + 1):
        total += yield ctx.schedule_activity("echo", i)
    return total


def fanout(ctx: OrchestrationContext, count: int) -> Generator[Any, Any, int]:
    results = yield ctx.all_typed([ctx.schedule_activity("echo", i + 1) for i in range(count)])
    return sum(results)


def mailbox(ctx: OrchestrationContext, state: dict[str, Any]) -> Generator[Any, Any, int]:
    total: int = state["total"]
    for read in range(1, state["left"] + 1):
        message = yield ctx.dequeue_event_typed(QUEUE)
        total += message["i"]
        if state["variant"] != "unpaused" and read % PAUSE_EVERY == 0:
            yield ctx.schedule_timer(0)
        if state["variant"] == "rollover" and read == harness.ROLL_EVERY < state["left"]:
            yield ctx.continue_as_new(state | {"left": state["left"] - read, "total": total})
    return total


def race(ctx: OrchestrationContext, count: int) -> Generator[Any, Any, RaceResult]:
    outcome: RaceResult = {"seen": [], "timer_wins": 0}
    while len(outcome["seen"]) < count:
        timer = ctx.schedule_timer(harness.RACE_TIMER_MS)
        winner = yield ctx.race_typed(ctx.dequeue_event(QUEUE), timer)
        if winner["index"] == 0:
            outcome["seen"].append(winner["value"]["i"])
        else:
            outcome["timer_wins"] += 1
    return outcome


@dataclass
class Duroxide:
    """The client only blocks, so each call takes a thread."""

    client: duroxide.Client
    variant: str
    result_poll_ms: int

    async def open(self, kind: Reader, key: str, count: int) -> None:
        state = count if kind == "race" else {"left": count, "total": 0, "variant": self.variant}
        await asyncio.to_thread(self.client.start_orchestration, key, kind, state)
        # A message that arrives before the instance's first turn can be dropped.
        while (await asyncio.to_thread(self.client.get_status, key)).status == "NotFound":
            await asyncio.sleep(0.01)

    async def send(self, key: str, message: Message) -> None:
        await asyncio.to_thread(self.client.enqueue_event, key, QUEUE, message)

    async def result(self, key: str) -> Any:
        # wait_for_orchestration backs off to 100 ms; this call takes a poll interval.
        wait = self.client.wait_for_status_change
        status = await asyncio.to_thread(wait, key, 0, self.result_poll_ms, LIMIT_MS)
        if status.status != "Completed":
            raise RuntimeError(f"{key}: {status.status}: {status.error}")
        return status.output

    async def run(self, kind: Job, key: str, count: int) -> Any:
        await asyncio.to_thread(self.client.start_orchestration, key, kind, count)
        return await self.result(key)


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Duroxide]:
    if setup.variant == "postgres":
        provider = duroxide.PostgresProvider.connect(await servers.postgres(setup.workdir))
    else:
        provider = duroxide.SqliteProvider.open(str(setup.workdir / "duroxide.db"))
    # On SQLite, idle dispatchers only fight over the write lock.
    turns, workers = (4, 8) if setup.workload == "workflows" else (1, 1)
    if setup.variant == "postgres":
        turns, workers = 2, 2
    os.environ.setdefault("RUST_LOG", "off")  # log_level does not silence the runtime.
    options = duroxide.RuntimeOptions(
        orchestration_concurrency=turns,
        worker_concurrency=workers,
        dispatcher_poll_interval_ms=1,
    )
    runtime = duroxide.Runtime(provider, options)
    runtime.register_activity("echo", echo)
    for orchestration in (steps, fanout, mailbox, race):
        runtime.register_orchestration(orchestration.__name__, orchestration)
    runtime.start()
    # Waiters share the runtime's connections, so the more there are the less often they poll.
    result_poll_ms = {"latency": 1, "workflows": 250, "fleet": 250}.get(setup.workload, 20)
    try:
        yield Duroxide(duroxide.Client(provider), setup.variant, result_poll_ms)
    finally:
        runtime.shutdown(100)


if __name__ == "__main__":
    harness.main("duroxide", connect, ["postgres", "unpaused", "rollover"])
