"""What waiting costs: idle callers beside other calls, and idle workers on PostgreSQL.

Each case runs at a usual size, and under NAME/10x at ten times it.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
import anyio.to_thread
import suite
from gauges import Stopwatch, check, one_by_one, spread
from peers import servers
from suite import Case, Figures, Target, Trial
from workloads import app, ask, mailbox, responder, run_job, send_plain, steps, workflows

import perdure
from perdure import Client, Ref

ASKS = 300
FOR_EVER = 2**62

Wait = Callable[[Ref[Any], Callable[[], None]], Awaitable[None]]

# Other processes


class Peer:
    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe

    async def receive(self) -> Any:
        return await anyio.to_thread.run_sync(self.pipe.recv, abandon_on_cancel=True)

    async def call(self, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Have it await `function(its client or runtime, *args)`."""
        self.pipe.send((function, args))
        return await self.receive()


async def obey(pipe: Connection, store: str, is_worker: bool) -> None:
    parent = Peer(pipe)
    async with app.open(store) if is_worker else perdure.connect(store) as client:
        pipe.send("ready")
        while request := await parent.receive():
            pipe.send(await request[0](client, *request[1]))


@asynccontextmanager
async def peer(store: str, *, is_worker: bool) -> AsyncIterator[Peer]:
    ours, theirs = multiprocessing.Pipe()
    arguments = obey, theirs, store, is_worker
    process = multiprocessing.get_context("spawn").Process(target=anyio.run, args=arguments)
    process.start()
    theirs.close()
    try:
        await Peer(ours).receive()
        yield Peer(ours)
    finally:
        process.kill()
        process.join()


# Idle callers


async def keep_committing(client: Client) -> None:
    ref = await client.spawn(mailbox, FOR_EVER)
    while True:
        await send_plain(ref, 1)
        await anyio.sleep(0.002)


async def await_result(ref: Ref[Any], started: Callable[[], None]) -> None:
    started()
    await ref.result()


async def watch(ref: Ref[Any], started: Callable[[], None]) -> None:
    async for info in ref.watch():
        if info.status == "running":
            started()


async def beside_idle_callers(wait: Wait, in_runtime: bool, trial: Trial) -> Figures:
    """An `ask` with and without callers who wait for other actors, while a peer commits."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        client: Client = await enter((app.open if in_runtime else perdure.connect)(trial.store))
        await spread(trial.n, 1000, lambda i: client.spawn("absent", id=f"idle-{i}"))
        if not in_runtime:
            await enter(peer(trial.store, is_worker=True))
        asked = await client.spawn(responder, FOR_EVER)
        (await enter(peer(trial.store, is_worker=False))).pipe.send((keep_committing, ()))

        async def median_ask() -> float:
            await ask(asked, 0)
            return (await one_by_one(trial.scaled(ASKS), partial(ask, asked)))["p50 ms"]

        none = await median_ask()
        started, ended = list[None](), list[int]()

        async def caller(i: int) -> None:
            try:
                await wait(client.ref(f"idle-{i}"), lambda: started.append(None))
            except perdure.ActorCancelled:
                check(wait, await_result)
            ended.append(i)

        async def end_and_see(i: int) -> None:
            await client.ref(f"idle-{i}").terminate()
            while i not in ended:
                await anyio.sleep(0.001)

        group = await enter(anyio.create_task_group())
        for i in range(trial.n):
            group.start_soon(caller, i)
        while len(started) < trial.n:
            await anyio.sleep(0.01)
        # Its first read is queued behind those of all the callers.
        await (await client.spawn(steps, 0)).result()
        await anyio.sleep(trial.n / 100_000)
        beside = await median_ask()
        await end_and_see(trial.n // 2)
        check(ended, [trial.n // 2])
        group.cancel_scope.cancel()
    return {"p50 ms": beside, "p50 ms with none": none, "x none": beside / none}


# From a commit to its watcher


async def send_slowly(client: Client, count: int) -> list[float]:
    """When each send began. The pauses let every process fall idle."""
    times = []
    for i in range(count):
        await anyio.sleep(0.06 + i % 7 / 1000)
        times.append(time.monotonic())
        await send_plain(client.ref("watched"), i)
    return times


async def send_to_watcher(across: bool, trial: Trial) -> Figures:
    """From the start of a `send` to the `info` that shows it, beside n idle watchers."""
    count, seen, started = trial.scaled(40), list[float](), list[None]()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        rt = await enter(app.open(trial.store))
        sender = await enter(peer(trial.store, is_worker=False)) if across else None
        ref, group = await rt.spawn("absent", id="watched"), await enter(anyio.create_task_group())

        async def start_idle_watcher(i: int) -> None:
            group.start_soon(watch, await rt.spawn("absent"), lambda: started.append(None))

        async def note_times() -> None:
            async for info in ref.watch():
                seen.extend([time.monotonic()] * (info.unread - len(seen)))

        await spread(trial.n, 1000, start_idle_watcher)
        group.start_soon(note_times)
        while len(started) < trial.n:
            await anyio.sleep(0.01)
        sent = await (sender.call(send_slowly, count) if sender else send_slowly(rt, count))
        while len(seen) < count:
            await anyio.sleep(0.001)
        group.cancel_scope.cancel()
    return {"p50 ms": 1000 * statistics.median(b - a for a, b in zip(sent, seen, strict=True))}


# Statements on PostgreSQL

statements: list[int] = []  # How many this process has sent in each round trip.


async def count_statements(client: Client) -> int:
    """Those sent since the first call, BEGIN, COMMIT and NOTIFY included."""
    from perdure.plugins.postgres.session import PostgresSession

    send = PostgresSession._send

    def counted(db: PostgresSession) -> Any:
        statements.append(len(db._queue))
        return send(db)

    if not statements:
        statements.append(0)
        PostgresSession._send = counted  # type: ignore[method-assign, assignment]
    return sum(statements)


@asynccontextmanager
async def on_postgres(store: str) -> AsyncIterator[str]:
    if "://" in store:
        yield store
        return
    with TemporaryDirectory(prefix="bench-") as folder, servers.running:
        yield await servers.postgres(Path(folder))


async def fleet_statements(from_client: bool, trial: Trial) -> Figures:
    """With one worker and then three. A client, or else the first worker, starts the workflows."""
    async with on_postgres(trial.store) as url, AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(peer(url, is_worker=True))]
        if from_client:
            peers.insert(0, await stack.enter_async_context(peer(url, is_worker=False)))

        async def total() -> int:
            return sum([await each.call(count_statements) for each in peers])

        async def per_workflow() -> float:
            await peers[0].call(run_job, "steps", 1)
            before = await total()
            await peers[0].call(workflows, trial.n)
            return (await total() - before) / trial.n

        one = await per_workflow()
        peers += [await stack.enter_async_context(peer(url, is_worker=True)) for _ in range(2)]
        await anyio.sleep(1.1 * min(trial.scale, 1))  # They learn of each other at a heartbeat.
        three = await per_workflow()
        figures = {"with three": three, "with one": one, "x one worker": three / one}
        await anyio.sleep(1.1 * min(trial.scale, 1))  # A heartbeat follows up the last commits.
        before, watch = await total(), Stopwatch()
        await anyio.sleep(5 * min(trial.scale, 1))
        return figures | {"a second, each idle": (await total() - before) / watch.seconds / 3}


def both(
    name: str, run: Callable[[Trial], Awaitable[Figures]], n: int, targets: dict[str, Target]
) -> list[Case]:
    return [Case(name, run, n, targets=targets), Case(f"{name}/10x", run, 10 * n, targets=targets)]


UNSLOWED = {"x none": Target("<=", 2)}
FEW = {"x one worker": Target("<=", 2), "a second, each idle": Target("<=", 5)}

CASES = [
    *both("results-in-runtime", partial(beside_idle_callers, await_result, True), 10_000, UNSLOWED),
    *both("results-in-client", partial(beside_idle_callers, await_result, False), 10_000, UNSLOWED),
    *both("watches-in-runtime", partial(beside_idle_callers, watch, True), 400, UNSLOWED),
    *both("watches-in-client", partial(beside_idle_callers, watch, False), 400, UNSLOWED),
    *both("woken-here", partial(send_to_watcher, False), 400, {"p50 ms": Target("<", 5)}),
    *both("woken-across", partial(send_to_watcher, True), 400, {"p50 ms": Target("<", 10)}),
    *both("statements-from-worker", partial(fleet_statements, False), 500, FEW),
    *both("statements-from-client", partial(fleet_statements, True), 500, FEW),
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
