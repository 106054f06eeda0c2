"""Programs for processes that die. As a script it forks one on request, which saves the imports."""

import gc
import importlib
import itertools
import json
import os
import resource
import signal
import sys
import threading
from contextlib import suppress

import anyio

import perdure
from perdure.plugins import postgres, sqlite

LEASE = 0.1  # How long PostgreSQL takes a dead worker for alive.

app = perdure.App()
notes = -1
fatal_steps = []


def note(kind, value):
    os.write(notes, json.dumps([kind, value]).encode() + b"\n")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


# A stream that is cut at random


@app.activity
async def process(n: int) -> int:
    note("ran", n)
    return n


@app.actor
async def consumer(ctx):
    for _ in range(25):
        match await ctx.race(ctx.receive("inbox"), ctx.sleep(0.003)):
            case (0, "stop"):
                return
            case (0, n):
                await ctx.run(process, n)
    ctx.continue_as_new()


async def stream(url, first):
    async with app.open(url, lease=LEASE) as rt:
        for n in itertools.count(first):
            await rt.ref("consumer").send("inbox", n)
            note("acknowledged", n)
            await anyio.sleep(0.004)


async def write_and_die(url):
    async with perdure.connect(url) as client:
        ref = await client.spawn("absent", id="a")
        await ref.send("q", "message")
        await ref.signal("s", "signal")
        die()


# Work that kills its worker


@app.actor
async def deadly_actor(ctx):
    (await ctx.receive_request("ready")).reply()
    await ctx.receive("q")
    note("attempt", 1)
    die()


@app.activity(retry=perdure.Retry(2))
async def deadly_activity():
    note("attempt", perdure.current_activity().attempt)
    die()


@app.actor
async def deadly_successor(ctx):
    if ctx.incarnation == 1:
        ctx.continue_as_new()
    note("attempt", 1)
    die()


@app.actor
async def guardian(ctx, name: str):
    try:
        if name == "deadly_activity":
            await ctx.run(deadly_activity)
        if name == "deadly_later":
            await ctx.run(deadly_later)
        child = ctx.task(ctx.call(name, id="deadly"))
        if name == "deadly_actor":  # Starting is progress, so that comes before the first death.
            await ctx.ask("deadly", "ready", None)
            await ctx.send("deadly", "q", "trigger")
        await child
    except (perdure.ActivityFailed, perdure.ActorFailed) as error:
        return type(error).__name__, error.type


@app.activity
async def chore():
    await anyio.sleep(0.02)


@app.actor
async def innocent(ctx):
    for _ in range(3):
        await ctx.gather(ctx.run(chore), ctx.sleep(0.001))


@app.activity
async def endless():
    note("endless", 1)
    await anyio.sleep_forever()


@app.activity
async def deadly_later():
    await anyio.sleep(0.02)
    die()


async def start_all(url, count):
    """Dies once so many activities are running."""
    async with app.open(url, lease=LEASE, grace=0) as rt:
        while len(rt._host.worker.activities.running) < count:
            await anyio.sleep(0.005)
        die()


@app.actor
async def unlucky(ctx, steps: int):
    for step in range(steps):
        await ctx.run(process, step)
        if step in fatal_steps:
            die()


async def finish_unless(url, step):
    fatal_steps.append(step)
    await finish(url, "unlucky")


async def finish(url, *ids):
    async with app.open(url, lease=LEASE) as rt:
        for id in ids:
            await rt.ref(id).result()


# Being interrupted


@app.activity
def stuck():
    note("stuck", perdure.current_activity().attempt)
    if perdure.current_activity().deps == "block":
        threading.Event().wait()


@app.actor
async def sleeper(ctx):
    await ctx.race(ctx.run(stuck), ctx.sleep(86_400))


async def serve_stuck(url):
    async with app.open(url, deps="block", grace=0.1) as rt:
        await rt.serve()


# A long backlog


@app.actor
async def drainer(ctx, first: int, total: int):
    for n in range(first, first + 500):
        assert await ctx.receive("inbox") == n
    if n + 1 < total:
        ctx.continue_as_new(n + 1, total)


class Meter:
    """Counts commits, messages fetched, and tens of SQLite's instructions."""

    def __init__(self):
        self.work = {"commits": 0, "fetched": 0, "instructions": 0}

    @perdure.hookimpl
    def perdure_open_store(self, url, options):
        store = postgres.perdure_open_store(url, options)
        if store is None:
            store = sqlite.perdure_open_store(url, options)
            store.database.writer.connection.set_progress_handler(self._tick, 10)
        self._commit, store.commit = store.commit, self._counted
        return store

    def _tick(self):
        self.work["instructions"] += 1

    def _counted(self, worker, writes):
        receipt = self._commit(worker, writes)
        self.work["commits"] += 1
        for write, page in zip(writes, receipt.outcomes, strict=True):
            if type(write).__name__ == "Fetch":
                self.work["fetched"] += sum(envelope.count for envelope in page)
        return receipt


async def drain(url, total):
    async with perdure.connect(url, durability="process") as client:
        ref = await client.spawn(drainer, 0, total)
        for first in range(0, total, 50):
            await ref.send_many("inbox", range(first, first + 50))
    async with app.open(url, plugins=[meter := Meter()]) as rt:
        await rt.ref(ref.id).result()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    note("drained", meter.work | {"bytes": peak * (1 if sys.platform == "darwin" else 1024)})


def fork_on_request():
    """Returns the request in each child, and None in the parent once its input is closed."""
    for module in ("asyncio", "trio"):
        anyio.run(anyio.lowlevel.checkpoint, backend=module)
    for module in ("sqlite", "postgres"):
        importlib.import_module(f"perdure.plugins.{module}.database")
    gc.freeze()  # Or each child would copy every page in order to collect nothing.
    for request in map(json.loads, sys.stdin):
        if request[0] == "poll":
            pid, status = os.waitpid(request[1], os.WNOHANG)
            answer = [os.waitstatus_to_exitcode(status)] if pid else []
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    return None


if __name__ == "__main__" and (request := fork_on_request()):
    program, url, backend, path, *args = request
    notes = os.open(path, os.O_WRONLY | os.O_APPEND)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        anyio.run(globals()[program], url, *args, backend=backend)
