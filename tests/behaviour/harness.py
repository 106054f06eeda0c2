"""One store that a test opens, closes and reopens, and ways to wait for what happens in it."""

import inspect
import json
import os
import signal
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio
import pytest

import perdure
from perdure.plugins import postgres, sqlite

PATIENCE = 40  # Seconds before a test that hangs is failed.
HOUR, DAY = 3600, 86_400

USUAL = ("sqlite-asyncio", "sqlite-trio", "postgres-asyncio")
RARE = ("postgres-trio", "sqlite-asyncio-evicting")


def on(*settings, deep=()):
    """Run a test in these settings and no others."""
    rare = [pytest.param(each, marks=pytest.mark.deep) for each in deep]
    return pytest.mark.parametrize("setting", [*settings, *rare], indirect=True)


everywhere = on(*USUAL, *RARE)
undisturbed = on(*USUAL)  # For a test that counts what a neighbour would add to.
both_stores = on("sqlite-trio", "postgres-asyncio")
briefly = on("sqlite-trio", "postgres-asyncio", deep=("sqlite-asyncio", *RARE))
both_backends = on("sqlite-asyncio", "sqlite-trio")
once = on("sqlite-asyncio")

neighbourhood = perdure.App()


@neighbourhood.actor
async def jostler(ctx):
    """Keeps taking the only place in memory, so that other actors keep being replayed."""
    await ctx.sleep(0.002)
    ctx.checkpoint()


class Rig:
    def __init__(self, url, evicting=False):
        self.url = url
        self.evicting = evicting
        self.skipped = 0
        self.intercept = None  # For the stores that are opened from now on.

    def skip(self, seconds):
        """Move the store's clock on. What was opened before the first skip does not follow."""
        self.skipped += seconds

    @perdure.hookimpl
    def perdure_open_store(self, url, options):
        if self.skipped:
            options = replace(options, clock=lambda: int((time.time() + self.skipped) * 1e6))
        store = postgres.perdure_open_store(url, options) or sqlite.perdure_open_store(url, options)
        return Intercepted(store, self.intercept) if self.intercept else store

    @asynccontextmanager
    async def open(self, app, plugins=(), intact=True, **options):
        """A runtime. Unless the test has damaged it, the store must be consistent afterwards."""
        if self.evicting:
            app.include(neighbourhood)
            options["max_resident"] = 1
        with anyio.fail_after(PATIENCE):
            async with app.open(self.url, plugins=[self, *plugins], **options) as rt:
                if self.evicting:
                    await rt.spawn(jostler, id="~", exist_ok=True)
                yield rt
                if intact:
                    assert await rt.check() == []

    @asynccontextmanager
    async def connect(self, patience=PATIENCE, **options):
        """A client, with no worker unless the test opens one."""
        with anyio.fail_after(patience):
            async with perdure.connect(self.url, plugins=[self], **options) as client:
                yield client


class Intercepted:
    """A store whose commits go through `intercept(store, worker, writes)`."""

    def __init__(self, store, intercept):
        self._store = store
        self.commit = partial(intercept, store)

    def __getattr__(self, name):
        return getattr(self._store, name)


class Processes:
    """Runs the programs of mortal.py, one at a time, each in a process of its own."""

    def __init__(self, forker, url, backend, notes):
        self._forker, self._notes, self._pid = forker, notes, None
        self._setting = [url, backend, str(notes)]
        notes.touch()

    def start(self, program, *args):
        self._pid = self._request(program, *self._setting, *args)

    def signal(self, number):
        os.kill(self._pid, number)

    async def ended(self):
        """The exit code, or minus the signal."""
        return (await until(self._poll))[0]

    async def run(self, program, *args):
        self.start(program, *args)
        return await self.ended()

    def notes(self, kind):
        """What the processes have written down, in order."""
        lines = map(json.loads, self._notes.read_text().split("\n")[:-1])
        return [value for each, value in lines if each == kind]

    def close(self):
        while self._pid is not None:
            self.signal(signal.SIGKILL)
            self._poll()

    def _poll(self):
        if ending := self._request("poll", self._pid):
            self._pid = None
        return ending

    def _request(self, *request):
        print(json.dumps(request), file=self._forker.stdin, flush=True)
        return json.loads(self._forker.stdout.readline())


async def until(condition):
    """The first true value of a plain or async function."""
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await anyio.sleep(0.003)


async def info_when(ref, condition):
    async for info in ref.watch():
        if condition(info):
            return info
        assert info.status != "stalled", info.error.traceback
    raise AssertionError(f"the actor ended first: {info}")


async def waiting(ref, kind, name=None):
    """Wait until the actor is blocked on such an operation, and give the wait."""

    def matches(info):
        return [w for w in info.waiting_for if w.kind == kind and name in (None, w.name)]

    return matches(await info_when(ref, matches))[0]


async def stalled(ref):
    """Wait until the actor stalls, and give the error."""
    with pytest.raises(perdure.ActorStalled) as caught:
        await ref.result()
    return caught.value


async def together(*awaitables):
    """The results of running them all at once. An exception is a result too."""
    results = [None] * len(awaitables)

    async def run(index):
        try:
            results[index] = await awaitables[index]
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as group:
        for index in range(len(awaitables)):
            group.start_soon(run, index)
    return results


async def linger(event):
    """Wait for the event, in an activity that has been cancelled."""
    with anyio.CancelScope(shield=True):
        await event.wait()


async def recorded(ref, kind, incarnation=None):
    return [event for event in await ref.history(incarnation) if event.kind == kind]


async def endings(ref):
    """The terminal events of each incarnation."""
    terminal = ("completed", "failed", "cancelled", "terminated", "continued")
    numbers = range(1, (await ref.info()).incarnation + 1)
    return [[e.kind for e in await ref.history(n) if e.kind in terminal] for n in numbers]


async def dead_values(ref):
    return [letter.value for letter in await ref.dead_letters()]
