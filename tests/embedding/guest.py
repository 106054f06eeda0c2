"""An app to embed, and the means to see what it leaves behind."""

import os
import threading
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio

import perdure

PATIENCE = 30  # Seconds. Only a hang takes this long.
POOLED = ("AnyIO worker thread", "Trio thread")  # The event loop's own, which it retires itself.

app = perdure.App()
tenant = ContextVar("tenant", default="nobody")


class Gate:
    """As `deps`, it keeps `held` running until it opens."""

    def __init__(self):
        self.reached = anyio.Event()
        self.opened = anyio.Event()
        self.cleaned_up = False


@app.activity
async def held() -> str:
    gate = perdure.current_activity().deps
    gate.reached.set()
    try:
        await gate.opened.wait()
    finally:
        gate.cleaned_up = True
    return "let through"


@app.activity
async def tenant_of_task() -> str:
    seen = tenant.get()
    tenant.set("an activity")
    return seen


@app.activity
def tenant_of_thread() -> str:
    return tenant.get()


@app.actor
async def tenants(ctx) -> list[str]:
    seen = [tenant.get()]
    tenant.set("an actor")
    return seen + [await ctx.run(f) for f in (tenant_of_task, tenant_of_task, tenant_of_thread)]


@app.actor
async def collect(ctx) -> list[str]:
    """It answers each message with those so far, and ends at "end"."""
    seen = []
    while (request := await ctx.receive_request("inbox", str)).value != "end":
        seen.append(request.value)
        request.reply(seen)
    return seen


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.002)


async def assert_usable(store):
    """A new runtime works on it, and finds no other that still holds a lease."""
    async with app.open(store) as rt:
        ref = await rt.spawn(collect)
        assert await ref.ask("inbox", "hello") == ["hello"]
        assert (await rt.stats()).workers == 1
        assert not await rt.check()


@asynccontextmanager
async def nothing_left():
    """Every thread, task and file that the block starts must come to an end."""
    before = _resources()
    yield
    try:
        await until(lambda: _resources() <= before)
    except TimeoutError:
        raise AssertionError(f"left behind: {_resources() - before}") from None


def _resources():
    threads = {thread for thread in threading.enumerate() if not thread.name.startswith(POOLED)}
    tasks = {(task.id, task.name) for task in anyio.get_running_tasks()}
    return threads | tasks | {f"file {number}" for number in os.listdir("/dev/fd")}
