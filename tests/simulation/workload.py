"""Actors that between them use every feature, and say enough to be checked exactly."""

from dataclasses import dataclass
from typing import Any

import perdure
from perdure import Context

app = perdure.App()
STOP = "stop"
BUGS = set()  # Stands for the code that is deployed.
RATE = 4  # Of `metered`.
WIDTH = 2  # Of `narrow`.


def note(task):
    """An activity's `deps` is the `Process` that runs it."""
    activity = perdure.current_activity()
    activity.deps.cluster.keys[task].add(activity.idempotency_key)
    return activity


@app.activity(retry=perdure.Retry(4, delay=0.2))
async def flaky(task: str, failures: int) -> int:
    if (attempt := note(task).attempt) <= failures:
        raise ConnectionError(task)
    return attempt


@app.activity(retry=perdure.Retry(2, delay=0.2))
async def refund(task: str) -> None:
    """The only activity that is run as a clean-up."""
    if note(task).attempt == 1:
        raise ConnectionError(task)


@app.activity
def threaded(task: str) -> int:
    return note(task).attempt


@app.activity
async def slow(task: str, seconds: float) -> str:
    await note(task).deps.pause(seconds)
    return task


@app.activity(concurrency=WIDTH)
async def narrow(task: str) -> int:
    activity = note(task)
    await activity.deps.pause(0.2)
    return activity.attempt


@app.activity(rate=RATE)
async def metered(task: str) -> int:
    return note(task).attempt


@app.activity
async def sticky(task: str) -> int:
    """It is always called with one affinity key."""
    return note(task).attempt


@app.activity
async def endless() -> None:
    """It ends with its worker only because the grace of a simulated worker never does."""
    process = perdure.current_activity().deps
    while not process.node.stopping:
        await process.pause(0.5)


@app.activity
async def tenant() -> None:
    """It runs until the story lets it go, and notes the leases under which its worker does so."""
    process = perdure.current_activity().deps
    process.cluster.tenancies.append(tenancy := (process, []))
    while not (process.node.stopping or process.cluster.tenant_may_go):
        tenancy[1].append(process.id)
        await process.pause(0.25)


@app.activity
async def killer() -> None:
    process = perdure.current_activity().deps
    process.cluster.reached["kill"] += 1
    process.node.crash()


async def read_somehow(ctx):
    """Some messages of the queue, by one of the ways that must never lose one."""
    match ctx.random.randrange(8):
        case 0:
            return await ctx.receive_many("in", str, limit=3)
        case 1:
            if (message := await ctx.try_receive("in", str)) is not None:
                return [message]
            await ctx.sleep(0.3)
        case 2:
            index, message = await ctx.race(ctx.sleep(0.2), ctx.receive("in", str))
            return [message] * index
        case 3:
            try:
                async with ctx.timeout(0.2):
                    return [await ctx.receive("in", str)]
            except TimeoutError:
                pass
        case 4:
            held = ctx.task(ctx.receive("in", str))
            await ctx.race(held, ctx.sleep(0.1))
            return [await held]
        case 5:
            work = ctx.run(slow, str(ctx.uuid()), 0.2)
            index, message = await ctx.race(work, ctx.receive("in", str))
            return [message] * index
        case _:
            return [await ctx.receive("in", str)]
    return []


@app.actor
async def reader(ctx: Context, mirror: str | None, count: int = 0) -> list[str]:
    """It keeps what it reads, and passes it on."""
    assert len(ctx.kv) == count
    while True:
        for message in await read_somehow(ctx):
            if mirror is not None:
                await ctx.send(mirror, "in", message)
            if message == STOP:
                return list(ctx.kv.values())
            ctx.kv[f"{count:04}"] = message
            count += 1
        if (luck := ctx.random.random()) < 0.3:
            (ctx.continue_as_new if luck < 0.15 else ctx.checkpoint)(mirror, count)


@app.actor
async def counter(ctx: Context, issued: int = 0) -> int:
    while True:
        index, request = await ctx.race(ctx.wait_signal(STOP), ctx.receive_request("next"))
        if index == 0:
            return issued
        if issued % 2:
            await ctx.run(flaky, f"{ctx.id} {issued}", 0)
        issued += 1
        request.reply(issued)
        if issued % 3 == 0:
            ctx.continue_as_new(issued)


@app.actor
async def asker(ctx: Context, id: str, times: int) -> list[int]:
    return await ctx.gather(*(ctx.ask(id, "next", None) for _ in range(times)))


@app.entity
@dataclass
class Account:
    balance: int = 0

    async def deposit(self, ctx: Context, amount: int) -> int:
        self.balance += amount
        return self.balance


@app.actor
async def tree(ctx: Context, path: str, depth: int, collector: str) -> list[int]:
    """Its leaves give the attempt on which each of their activities succeeded."""
    if depth:
        halves = (ctx.call(tree, path + side, depth - 1, collector) for side in "lr")
        return [attempt for half in await ctx.gather(*halves) for attempt in half]
    await ctx.spawn(reporter, collector, path, delay=0.5 if path.endswith("l") else None)
    return await ctx.gather(
        ctx.run(flaky, f"flaky {path}", path.count("r")),
        ctx.run(narrow, f"narrow {path}"),
        ctx.run(sticky.options(affinity="shelf"), f"pinned {path}"),
    )


@app.actor
async def reporter(ctx: Context, collector: str, path: str) -> list[bool]:
    return [await ctx.send(collector, "in", path, key=path) for _ in range(2)]


@app.actor
async def approval(ctx: Context, patience: float) -> bool:
    ctx.kv["deadline"] = ctx.now().timestamp() + patience
    index, _ = await ctx.race(ctx.sleep(patience), ctx.wait_signal("approve"))
    await ctx.receive("go")
    return bool(index)


@app.actor
async def saga(ctx: Context) -> None:
    ctx.task(ctx.call(idler, id=f"{ctx.id}/child"))
    await ctx.sleep(0)
    ctx.kv["begun"] = True
    try:
        for step in range(3):
            await ctx.run(slow, f"{ctx.id} charge {step}", 1)
        await ctx.receive("never")
    except perdure.Cancelled:
        await ctx.run(refund, f"{ctx.id} refund")
        ctx.kv["refunds"] = ctx.kv.get("refunds", 0) + 1
        raise


@app.actor
async def idler(ctx: Context) -> None:
    await ctx.receive("never")


@app.actor
async def odds_and_ends(ctx: Context) -> list[Any]:
    began = ctx.now()
    await ctx.sleep(1.5)
    ctx.kv["slept"] = (ctx.now() - began).total_seconds() >= 1.5
    found = [await ctx.kv_of(ctx.id), await ctx.run(threaded, "threaded")]
    failures = await ctx.gather(
        ctx.run(flaky, "hopeless", 9),
        ctx.run(slow.options(timeout=0.3), "too slow", 2),
        ctx.call(idler, id=ctx.id),
        ctx.send("nobody", "in", 1),
        return_exceptions=True,
    )
    return found + [getattr(error, "type", type(error).__name__) for error in failures]


@app.actor
async def fragile(ctx: Context) -> list[Any]:
    found = []
    for step in range(2):
        found.append(await ctx.run(flaky, f"fragile {step}", 0))
        assert f"result {step}" not in BUGS
        found.append(await ctx.receive("in"))
        assert f"message {step}" not in BUGS
    return found


@app.actor
async def crowd(ctx: Context, name: str, size: int) -> list[int]:
    activity = {"narrow": narrow, "metered": metered, "sticky": sticky.options(affinity="shelf")}
    return await ctx.gather(*(ctx.run(activity[name], f"{ctx.id} {n}") for n in range(size)))


@app.actor
async def persistent(ctx: Context, failures: int) -> int:
    """With no delay, the commit that stores a failure can claim the job again."""
    return await ctx.run(flaky.options(retry=perdure.Retry(99, delay=0)), ctx.id, failures)


@app.actor
async def sequence(ctx: Context, length: int) -> list[int]:
    return [await ctx.run(flaky, f"{ctx.id} {n}", 0) for n in range(length)]


@app.actor
async def vigil(ctx: Context) -> None:
    while True:
        await ctx.run(endless)


@app.actor
async def chatter(ctx: Context, listener: str) -> None:
    """It is always about to commit something."""
    for number in range(40):
        await ctx.send(listener, "in", number)
        if number % 3 == 2:
            await ctx.spawn(napper, 0, id=f"{ctx.id}/{number}")
    await ctx.receive("never")


@app.actor
async def tally(ctx: Context) -> None:
    """It starts nothing and answers nobody, so its turns can be held."""
    while True:
        message = await ctx.receive("in", str)
        ctx.kv[message] = ctx.kv.get(message, 0) + 1


@app.actor
async def picky(ctx: Context) -> int:
    return await ctx.receive("in", int)


@app.actor
async def napper(ctx: Context, naps: int) -> None:
    for _ in range(naps):
        await ctx.sleep(0.1)


@app.actor
async def roller(ctx: Context, more: int) -> str:
    if more:
        ctx.continue_as_new(more - 1)
    return await ctx.receive("in", str)


@app.actor
async def caller(ctx: Context) -> None:
    await ctx.call(napper, 0, id=f"child of {ctx.id}")


@app.actor
async def host_of_killer(ctx: Context) -> str:
    try:
        await ctx.run(killer)
    except perdure.ActivityFailed as error:
        return error.type
    return "survived"
