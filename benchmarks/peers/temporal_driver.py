"""Temporal: dev server on SQLite, worker and client here. Variant: `local` activities."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import harness
import servers
from harness import Job, Message, RaceResult, Reader, Setup
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

QUEUE = "bench"
TIMEOUT = timedelta(seconds=harness.LIMIT_S)
DYNAMIC_CONFIG = {
    "frontend.enableServerVersionCheck": "false",
    "system.enableActivityEagerExecution": "true",
    "system.enableEagerWorkflowStart": "true",
    "frontend.rps": "100000",
    "frontend.namespaceRPS": "100000",
    "history.rps": "100000",
    "matching.rps": "100000",
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    "limit.numPendingActivities.error": "100000",
    "history.transferProcessorMaxPollRPS": "10000",  # The default, 20, makes each hop 50 ms.
    "history.timerProcessorMaxPollRPS": "10000",
    "history.timerProcessorMaxTimeShift": '"5ms"',  # By default no timer fires in under 1 s.
}


@activity.defn
async def echo(value: int) -> int:
    return value


def call_echo(value: int, local: bool) -> Awaitable[int]:
    if local:
        return workflow.execute_local_activity(echo, value, start_to_close_timeout=TIMEOUT)
    return workflow.execute_activity(echo, value, start_to_close_timeout=TIMEOUT)


@workflow.defn(name="steps")
class Steps:
    @workflow.run
    async def run(self, count: int, local: bool) -> int:
        return sum([await call_echo(i + 1, local) for i in range(count)])


@workflow.defn(name="fanout")
class Fanout:
    @workflow.run
    async def run(self, count: int, local: bool) -> int:
        return sum(await asyncio.gather(*(call_echo(i + 1, local) for i in range(count))))


class Inbox:
    def __init__(self) -> None:
        self.inbox: deque[Message] = deque()

    @workflow.signal
    def put(self, message: Message) -> None:
        self.inbox.append(message)


@workflow.defn(name="mailbox")
class Mailbox(Inbox):
    @workflow.run
    async def run(self, count: int, total: int = 0) -> int:
        read = 0
        while read < count:
            if read >= harness.ROLL_EVERY and not self.inbox:  # Unread signals are not carried.
                workflow.continue_as_new(args=[count - read, total])
            await workflow.wait_condition(lambda: bool(self.inbox))
            total += self.inbox.popleft()["i"]
            read += 1
        return total


@workflow.defn(name="race")
class Race(Inbox):
    @workflow.run
    async def run(self, count: int) -> RaceResult:
        outcome: RaceResult = {"seen": [], "timer_wins": 0}
        timeout = timedelta(milliseconds=harness.RACE_TIMER_MS)
        while len(outcome["seen"]) < count:
            try:
                await workflow.wait_condition(lambda: bool(self.inbox), timeout=timeout)
                outcome["seen"].append(self.inbox.popleft()["i"])
            except TimeoutError:
                outcome["timer_wins"] += 1
        return outcome


@dataclass
class Temporal:
    client: Client
    local: bool

    async def open(self, kind: Reader, key: str, count: int) -> None:
        await self.client.start_workflow(kind, count, id=key, task_queue=QUEUE)

    async def send(self, key: str, message: Message) -> None:
        await self.client.get_workflow_handle(key).signal("put", message)

    async def result(self, key: str) -> Any:
        return await self.client.get_workflow_handle(key).result()

    async def run(self, kind: Job, key: str, count: int) -> Any:
        return await self.client.execute_workflow(
            kind, args=[count, self.local], id=key, task_queue=QUEUE, request_eager_start=True
        )


async def connect_when_healthy(address: str) -> Client:
    while True:
        try:
            return await Client.connect(address)
        except RuntimeError as error:  # The port opens before the frontend is ready.
            if "not healthy yet" not in str(error):
                raise
        await asyncio.sleep(0.02)


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Temporal]:
    port, http_port, metrics_port = servers.free_ports(3)
    command = [servers.binary("temporal", "TEMPORAL_BIN"), "server", "start-dev", "--headless"]
    command += [f"--ip={servers.HOST}", f"--port={port}", f"--http-port={http_port}"]
    command += [f"--metrics-port={metrics_port}", "--db-filename=temporal.db", "--log-level=error"]
    command += ["--disable-config-file", "--disable-config-env"]
    command += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"]
    command += [f"--dynamic-config-value={key}={value}" for key, value in DYNAMIC_CONFIG.items()]
    env = {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(setup.workdir)}
    await servers.serve(command, port, setup.workdir, env)
    client = await connect_when_healthy(f"{servers.HOST}:{port}")
    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=[Steps, Fanout, Mailbox, Race],
        activities=[echo],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_tasks=200,
        max_concurrent_activities=1000,
        max_concurrent_local_activities=1000,
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(16),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(16),
    ):
        yield Temporal(client, local=setup.variant == "local")


if __name__ == "__main__":
    harness.main("temporal", connect, ["local"])
