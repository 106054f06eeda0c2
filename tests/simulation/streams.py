"""Streams, steps and at-most-once activities: their actors, and the stories that check them."""

from collections import Counter
from itertools import count

import anyio
from simulation.workload import app, note

import perdure
from perdure import Context, current_activity

CHAPTERS, ASIDES = 3, 2
# These wait for a commit before they begin, if they have stored anything or run at most once.
BEGIN_LATE = ("narrate", "pay")


async def say(stream, *words):
    activity = current_activity()
    await activity.emit(stream, " ".join(map(str, words)))
    if (random := activity.deps.cluster.random).random() < 0.5:
        await activity.deps.pause(random.random() * 0.2)


async def step(key, function, *args):
    """Take a step, and check that no attempt has had another result for it."""
    activity = current_activity()
    cluster, name = activity.deps.cluster, f"{activity.idempotency_key} {key}"

    async def checked() -> int:
        note(name)
        # A worker that has lost its lease may not know of that yet, but it can store nothing.
        assert name not in cluster.steps or activity.deps.lapsed, f"step {key} ran again"
        await function(run := cluster.tick(), *args)
        return run

    try:
        run = await activity.step(key, checked)
        assert cluster.steps.setdefault(name, run) == run, f"step {key} has two results"
    except AssertionError as error:
        cluster.conductor.fail(error)
        raise
    return run


async def chapter(run, number, failures):
    """Its items name the run of the function that emitted them."""
    await say("text", "open", run)
    await step(f"quote {number}", lambda _: say("text", "quote", number))
    if number > 0 and current_activity().attempt <= min(number, failures):
        raise ConnectionError
    await say("text", "shut", run)


@app.activity(retry=perdure.Retry(3, delay=0.1))
async def narrate(failures: int) -> list[str]:
    """What the stream "text" must hold."""
    text = []
    async with anyio.create_task_group() as group:
        for number in range(ASIDES):
            group.start_soon(step, f"aside {number}", lambda _, n: say("asides", n), number)
    for number in range(CHAPTERS):
        await say("text", "chapter", number)
        run = await step(f"chapter {number}", chapter, number, failures)
        text += f"chapter {number}", f"open {run}", f"quote {number}", f"shut {run}"
    await say("text", "the end")
    return [*text, "the end"]


@app.actor
async def narrator(ctx: Context, failures: int, text: list[str]) -> list[str]:
    ctx.emit("text", title := f"part {ctx.incarnation}")
    text = [*text, title, *await ctx.run(narrate, failures)]
    if ctx.incarnation == 1:
        ctx.continue_as_new(0, text)
    ctx.close_stream("text")
    await ctx.receive("done")
    return text


@app.activity
async def babble() -> None:
    process, numbers = current_activity().deps, map(str, count())
    try:
        while not process.node.stopping:
            await current_activity().emit("text", next(numbers))
            await process.pause(0.2)
    finally:
        await current_activity().emit("text", next(numbers))


@app.actor
async def interrupter(ctx: Context) -> None:
    await ctx.race(ctx.run(babble), ctx.sleep(1))
    ctx.emit("text", "hush")
    await ctx.sleep(1)


@app.activity(on_crash="fail")
async def pay(task: str) -> str:
    process = note(task).deps
    process.cluster.payments[task] += 1
    await process.pause(0.3)
    return "paid"


@app.actor
async def payer(ctx: Context) -> list[str]:
    paid = await ctx.gather(*(ctx.run(pay, f"pay {n}") for n in range(4)), return_exceptions=True)
    return [getattr(each, "type", each) for each in paid]


async def follow(sim, id, stream, start=0):
    """The items past `start`, by offset. The reader often hangs up, and goes on elsewhere."""
    items, offset = {}, start

    async def read_some(client):
        nonlocal offset
        reading = client.ref(id).stream(stream, str, after=offset)
        async for item in reading:
            assert item.offset > offset
            offset = item.offset
            if isinstance(item, perdure.Item):
                items[offset] = item.value
            elif [items.pop(each) for each in item.offsets if each in items]:
                sim.cluster.reached["a reader's items retracted"] += 1
            if sim.random.random() < 0.1:
                await reading.aclose()
                return False
        return True

    while not await sim.persist(read_some):
        await sim.dawdle(1)
    return items


async def every_reader_ends_with_the_same_items(sim):
    found = {}

    async def read(start):
        await sim.dawdle(2)
        found[start] = await follow(sim, "narrator", "text", start)

    async def read_asides():
        asides = await follow(sim, "narrator", "asides")
        assert Counter(asides.values()) == {str(number): 2 for number in range(ASIDES)}

    await sim.spawn(narrator, sim.random.randrange(3), [], id="narrator")
    async with anyio.create_task_group() as until_the_end:
        until_the_end.start_soon(read_asides)
        async with anyio.create_task_group() as until_closed:
            for start in (0, *sim.random.sample(range(1, 40), 2)):
                until_closed.start_soon(read, start)
        await sim.on("narrator").send("done", None, key="once")
    whole = await follow(sim, "narrator", "text")
    assert [*whole.values()] == await sim.on("narrator").result()
    for start, items in found.items():
        assert items == {offset: value for offset, value in whole.items() if offset > start}


async def a_loser_emits_nothing_more(sim):
    await sim.spawn(interrupter, id="interrupter")
    *earlier, last = (await follow(sim, "interrupter", "text")).values()
    assert last == "hush" and earlier == [str(number) for number in range(len(earlier))]


async def a_payment_is_made_at_most_once(sim):
    for number, outcome in enumerate(await sim.run_actor(payer, id="payer")):
        made = sim.cluster.payments[f"pay {number}"]
        assert (outcome, made) in (("paid", 1), ("Interrupted", 1), ("Interrupted", 0))
        assert outcome == "paid" or any(p.may_lose_work for p in sim.cluster.processes.values())
        sim.cluster.reached[outcome] += 1
