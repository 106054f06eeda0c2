"""The time of each call, through each interface, on a store that holds n of everything.

It is for finding a call that is far slower than its work, so each is made only once.
"""

import json
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
import suite
from gauges import Stopwatch, check, spread
from interfaces import cli
from load_inspector import timed
from suite import Case, Figures, Trial

import perdure
from perdure import Context

app = perdure.App()


@app.activity(tag="nowhere")
async def unserved(number: int) -> None: ...


@app.activity
async def decline(number: int) -> None:
    raise perdure.Fail(f"card {number} was declined")


@app.actor
async def hoarder(ctx: Context, n: int) -> None:
    for number in range(n):
        ctx.kv[f"key-{number:07}"] = {"number": number}
        ctx.emit("items", number)
        ctx.emit(f"stream-{number}", number)
    await ctx.gather(*(ctx.run(unserved, number) for number in range(n)))


@app.actor
async def finisher(ctx: Context, number: int) -> int:
    if number == 0:
        await ctx.wait_signal("end")
    return number


@app.actor
async def failer(ctx: Context, number: int) -> None:
    await ctx.run(decline, number)


@app.actor
async def waiter(ctx: Context) -> None:
    await ctx.wait_signal("never")


@app.actor
async def staller(ctx: Context) -> None:
    raise ValueError("a bug")


@app.entity
@dataclass
class Cart:
    items: list[int] = field(default_factory=list)

    def add(self, ctx: Context, items: list[int]) -> int:
        self.items += items
        return len(self.items)


def schedules_among(n: int) -> int:
    return 1 + n // 10


async def furnish(store: str, n: int) -> None:
    """Everything comes to rest, and no worker is left."""

    async def ended(actor: Any, number: int) -> None:
        ref = await rt.spawn(actor, number, id=f"{actor.name}-{number}", labels={"kind": "many"})
        async for _ in ref.watch():
            pass

    async def stalled(_: int) -> None:
        with suppress(perdure.ActorStalled):
            await (await rt.spawn(staller)).result()

    async def schedule(number: int) -> None:
        await rt.schedule(f"yearly-{number}", waiter, cron="0 0 29 2 *")

    logging.disable()  # Each stall is an error.
    async with app.open(store, durability="process") as rt:
        big = await rt.spawn(hoarder, n, id="big")
        await big.send_many("inbox", range(n))
        dead = await rt.spawn(finisher, 0, id="dead")
        await dead.send_many("inbox", range(n))
        await dead.signal("end")
        await dead.result()
        await rt.entity(Cart, "full").ask(Cart.add, [*range(n)])
        await spread(n, 500, lambda number: ended(finisher, number + 1))
        await spread(n, 500, partial(ended, failer))
        await spread(n, 500, lambda number: rt.spawn(waiter, id=f"waiter-{number}"))
        await spread(n, 500, stalled)
        await spread(n, 500, lambda number: rt.entity(Cart, str(number)).ask(Cart.add, [number]))
        await spread(schedules_among(n), 100, schedule)
        while (await rt.stats()).activities < n:
            await anyio.sleep(0.05)


@dataclass
class Call:
    make: Callable[[Any], Any]  # On either client.
    size: int | None = None  # The length of its answer, or the number that it gives.
    command: str = ""  # The same on the command line, less the store.


def calls(n: int) -> dict[str, Call]:
    """Those that read come first."""
    page, some, many = min(n, 100), schedules_among(n), json.dumps([*range(min(n, 10_000))])
    return {
        "stats": Call(lambda c: c.stats(), None, "stats"),
        "workers": Call(lambda c: c.workers(), 0, "workers"),
        "count": Call(lambda c: c.count(status="failed"), n),
        "page": Call(lambda c: c.page(labels={"kind": "many"})),
        "list": Call(lambda c: c.list(name="waiter"), n, "list --name waiter"),
        "list failed": Call(lambda c: c.list(status="failed"), n, "list --status failed"),
        "schedules": Call(lambda c: c.schedules(), some, "schedules"),
        "result": Call(lambda c: c.ref("finisher-1").result(), 1, "result finisher-1"),
        "info": Call(lambda c: c.ref("big").info(), None, "show big"),
        "state": Call(lambda c: c.entity(Cart, "full").state(), None, "show Cart:full"),
        "kv": Call(lambda c: c.ref("big").kv(), n),
        "history": Call(lambda c: c.ref("big").history(), None, "history big"),
        "backlog": Call(lambda c: c.ref("big").backlog(), 1),
        "peek": Call(lambda c: c.ref("big").peek(), page),
        "activities": Call(lambda c: c.ref("big").activities(), page),
        "streams": Call(lambda c: c.ref("big").streams(), min(n + 1, 100)),
        "stream": Call(
            lambda c: c.ref("big").stream("items", follow=False), n, "tail big items --no-follow"
        ),
        "dead_letters": Call(lambda c: c.ref("dead").dead_letters(), n, "show dead"),
        "check": Call(lambda c: c.check(), 0, "check"),
        "rewind, dry": Call(
            lambda c: c.ref("failer-0").rewind(1, dry_run=True), None, "rewind failer-0 1 --dry-run"
        ),
        "spawn": Call(lambda c: c.spawn(finisher, 1, id="new"), None, "spawn finisher 1 --id new"),
        "send": Call(lambda c: c.ref("big").send("inbox", 1), 1, "send big inbox 1"),
        "send_many": Call(
            lambda c: c.ref("big").send_many("inbox", range(n)),
            1,
            f"send big inbox --many {many.replace(' ', '')}",
        ),
        "redrive": Call(lambda c: c.ref("dead").redrive("big"), n, "redrive dead --to big"),
        "pause_schedule": Call(
            lambda c: c.pause_schedule("yearly-0"), 1, "pause-schedule yearly-0"
        ),
        "retry all": Call(lambda c: c.retry(name="failer"), n, "retry --name failer --yes"),
        "resume all": Call(lambda c: c.resume(name="staller"), n, "resume --name staller --yes"),
        "cancel all": Call(
            lambda c: c.cancel(prefix="waiter-"), n, "cancel --prefix waiter- --yes"
        ),
        "cancel": Call(lambda c: c.ref("big").cancel(), 1, "cancel big"),
        "terminate": Call(lambda c: c.ref("big").terminate(), 1, "terminate big"),
        "prune all": Call(lambda c: c.prune(name="Cart"), None, "prune --name Cart --yes"),
        "delete": Call(lambda c: c.delete("big"), 1, "delete big --yes"),
        "delete all": Call(
            lambda c: c.delete(prefix="finisher-"), n, "delete --prefix finisher- --yes"
        ),
    }


async def time_each(trial: Trial, make: Callable[[Call], Awaitable[Any]]) -> Figures:
    figures = Figures()
    for name, call in calls(trial.n).items():
        watch = Stopwatch()
        answer = await make(call)
        figures[f"ms for {name}"] = watch.seconds * 1000
        if call.size is not None:
            check((name, answer if isinstance(answer, int) else len(answer)), (name, call.size))
    return figures


async def through_async(trial: Trial) -> Figures:
    async def make(call: Call) -> Any:
        answer = call.make(client)
        if isinstance(answer, AsyncIterator):
            return [each async for each in answer]
        return await answer

    await furnish(trial.store, trial.n)
    async with perdure.connect(trial.store) as client:
        return await time_each(trial, make)


async def through_blocking(trial: Trial) -> Figures:
    def make(call: Call) -> Any:
        return [*answer] if isinstance(answer := call.make(client), Iterator) else answer

    await furnish(trial.store, trial.n)
    with perdure.connect_sync(trial.store) as client:
        return await time_each(trial, partial(anyio.to_thread.run_sync, make))


async def through_cli(trial: Trial) -> Figures:
    """Start-up included. A command that fails raises."""
    await furnish(trial.store, trial.n)
    figures = Figures()
    for name, call in calls(trial.n).items():
        if call.command:
            command, *words = call.command.split()
            watch = Stopwatch()
            await cli(command, trial.store, *words)
            figures[f"ms for {name}"] = watch.seconds * 1000
    return figures


async def through_inspector(trial: Trial) -> Figures:
    await furnish(trial.store, trial.n)
    pages = {
        "overview": ("/", "declined"),
        "list": ("/actors?name=waiter", "waiter-0"),
        "list failed": ("/actors?status=failed", "failer-0"),
        "schedules": ("/section?of=schedules", "yearly-0"),
        "activities": ("/activities", "unserved"),
        "info": ("/actor?id=big", "key-0000000"),
        "state": ("/actor?id=Cart:full", "items"),
        "history": ("/journal?id=big", "key-0000000"),
        "stream": ("/stream?id=big&name=items", "items"),
        "dead_letters": ("/actor?id=dead", "inbox"),
    }
    return await timed(trial.store, pages)


INTERFACES = {
    "async": through_async,
    "blocking": through_blocking,
    "cli": through_cli,
    "inspector": through_inspector,
}
CASES = [
    Case(f"{name}/{size}", run, n)
    for name, run in INTERFACES.items()
    for size, n in {"small": 13, "large": 7000}.items()
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
