"""Every feature through every interface, each beside the plain case that it should be near."""

import random
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import gauges
import interfaces
import pydantic
import suite
import workloads
from gauges import Meter, Stopwatch, check, one_by_one, spread
from suite import Case, Figures, Target, Trial
from workloads import (
    FLEET,
    HOUR,
    SENDERS,
    Load,
    Mailboxes,
    app,
    batches,
    fanout,
    fleet,
    message,
    messages,
    on_runtime,
    reader,
    responder,
    run_job,
    spawns,
    steps,
    total,
    workflows,
)

import perdure
from perdure import Client, Context

# Ways to read


@dataclass
class Note:
    i: int
    text: str


class Model(pydantic.BaseModel):
    i: int
    text: str


@reader
async def dataclass_reader(ctx: Context, count: int) -> int:
    return sum([(await ctx.receive("inbox", Note)).i for _ in range(count)])


@reader
async def model_reader(ctx: Context, count: int) -> int:
    return sum([(await ctx.receive("inbox", Model)).i for _ in range(count)])


@reader
async def racer(ctx: Context, count: int) -> int:
    races = (ctx.race(ctx.receive("inbox"), ctx.sleep(HOUR)) for _ in range(count))
    return sum([(await race)[1]["i"] for race in races])


@reader
async def timeout_reader(ctx: Context, count: int) -> int:
    so_far = 0
    for _ in range(count):
        async with ctx.timeout(HOUR):
            so_far += (await ctx.receive("inbox"))["i"]
    return so_far


@reader
async def bulk_reader(ctx: Context, count: int) -> int:
    numbers: list[int] = []
    while len(numbers) < count:
        numbers += (m["i"] for m in await ctx.receive_many("inbox", limit=count - len(numbers)))
    return sum(numbers)


@reader
async def signal_reader(ctx: Context, count: int) -> int:
    return sum([(await ctx.wait_signal("inbox"))["i"] for _ in range(count)])


@reader
async def kv_writer(ctx: Context, count: int) -> int:
    before = ctx.kv.get("total", 0)
    for _ in range(count):
        number = (await ctx.receive("inbox"))["i"]
        ctx.kv["total"] = ctx.kv.get("total", 0) + number
    return int(ctx.kv["total"] - before)


def typed(actor: workloads.Reader, kind: type) -> Load:
    return partial(messages, actor=actor, send=lambda ref, i: ref.send("inbox", kind(**message(i))))


signals = partial(
    messages, actor=signal_reader, send=lambda ref, i: ref.signal("inbox", message(i))
)
keyed = partial(messages, send=lambda ref, i: ref.send("inbox", message(i), key=f"key-{i}"))
asks = partial(messages, actor=responder, send=workloads.ask)


async def payloads(size: int, rt: Client, n: int) -> Figures:
    text = random.Random(0).randbytes(size // 2).hex()
    rate = await messages(rt, n, send=lambda ref, i: ref.send("inbox", {"text": text, "i": i}))
    return rate | {"MB/s": rate["messages/s"] * size / gauges.MB}


async def ask_latency(rt: Client, n: int) -> Figures:
    ref = await rt.spawn(responder, n)
    return await one_by_one(n, partial(workloads.ask, ref))


async def kv_reads(rt: Client, n: int) -> Figures:
    boxes = await Mailboxes.spawn(rt, 10, actor=kv_writer)
    await boxes.send()
    await boxes.finish()

    async def read(_: int) -> None:
        check(await boxes.refs[0].kv(), {"total": total(10)})

    return await one_by_one(n, read)


# Activities and other actors


@app.activity
def threaded_echo(value: int) -> int:
    return value


@app.actor
async def threaded_steps(ctx: Context, count: int) -> int:
    return sum([await ctx.run(threaded_echo, i + 1) for i in range(count)])


@app.actor
async def threaded_fanout(ctx: Context, count: int) -> int:
    return sum(await ctx.gather(*(ctx.run(threaded_echo, i + 1) for i in range(count))))


@app.actor
async def child(ctx: Context, value: int) -> int:
    return value


@app.actor
async def children_in_turn(ctx: Context, count: int) -> int:
    return sum([await ctx.call(child, i + 1) for i in range(count)])


@app.actor
async def children_at_once(ctx: Context, count: int) -> int:
    return sum(await ctx.gather(*(ctx.call(child, i + 1) for i in range(count))))


@app.actor
async def link(ctx: Context, neighbour: str, passes: int) -> None:
    """Pass on so many tokens, each with one more hop counted."""
    for _ in range(passes):
        await ctx.send(neighbour, "token", await ctx.receive("token") + 1)


@app.actor
async def first_link(ctx: Context, neighbour: str, tokens: int, laps: int) -> int:
    for _ in range(tokens):
        await ctx.send(neighbour, "token", 1)
    for _ in range(tokens * (laps - 1)):
        await ctx.send(neighbour, "token", await ctx.receive("token") + 1)
    return sum([await ctx.receive("token") for _ in range(tokens)])


async def ring(size: int, tokens: int, rt: Client, n: int) -> Figures:
    tokens = min(tokens, max(1, n // size))
    laps = max(1, n // (size * tokens))
    for k in range(1, size):
        await rt.spawn(link, f"link-{(k + 1) % size}", tokens * laps, id=f"link-{k}")
    watch = Stopwatch()
    first = await rt.spawn(first_link, "link-1", tokens, laps, id="link-0")
    check(await first.result(), size * tokens * laps)
    return watch.rate(size * tokens * laps, "hops")


async def job(actor: perdure.Actor[[int], int], things: str, rt: Client, n: int) -> Figures:
    watch = Stopwatch()
    await run_job(rt, actor, n)
    return watch.rate(n, things)


async def spawn_to_result(rt: Client, n: int) -> Figures:
    return await one_by_one(n, lambda _: run_job(rt, steps, 1))


sequence = partial(job, steps, "activities")


# Entities


@app.entity
@dataclass
class Tally:
    total: int = 0

    async def add(self, ctx: Context, amount: int) -> int:
        self.total += amount
        return self.total


async def entities(method: str, size: int, rt: Client, n: int) -> Figures:
    tallies = [rt.entity(Tally, str(k)) for k in range(min(size, n))]
    calls, watch = [getattr(tally, method) for tally in tallies], Stopwatch()
    await spread(n, SENDERS, lambda i: calls[i % size](Tally.add, i + 1))
    check(sum([await tally.ask(Tally.add, 0) for tally in tallies]), total(n))
    return watch.rate(n, "calls")


async def entity_latency(rt: Client, n: int) -> Figures:
    async def add(i: int) -> None:
        check(await rt.entity(Tally, "one").ask(Tally.add, 1), i + 1)

    return await one_by_one(n, add)


# The cost of commits


async def slow_disk(load: Load, trial: Trial) -> Figures:
    """Every commit takes 5 ms more, even one that has only read."""
    meter = Meter(delay=0.005)
    async with app.open(trial.store, plugins=[meter]) as rt:
        return await load(rt, trial.n) | {"writes/commit": meter.writes / meter.commits}


async def commit_cost(size: int, trial: Trial) -> Figures:
    """Each round sends a message to each of `size` actors. Storing it and reading it are writes."""
    meter, size = Meter(), min(size, trial.n)
    async with app.open(trial.store, plugins=[meter]) as rt:
        boxes = await Mailboxes.spawn(rt, trial.n, size)
        meter.reset()
        await boxes.send(senders=size)
        await boxes.finish()
        return {
            "ms/commit": meter.seconds / meter.commits * 1000,
            "writes/commit": meter.writes / meter.commits,
            "µs in commits/message": meter.seconds / trial.n * 1e6,
        }


def case(name: str, load: Load, n: int, **settings: Any) -> Case:
    return Case(name, on_runtime(load), n, **settings)


def on_both_loops(name: str, load: Load, n: int, target: Target) -> list[Case]:
    trio = case(f"{name}/trio", load, n, backend="trio", versus=name, targets={"ratio": target})
    return [case(name, load, n), trio]


NEARLY_AS_FAST = Target(">=", 0.8)

CASES = [
    *on_both_loops("send", messages, 60_000, NEARLY_AS_FAST),
    *on_both_loops("fleet", fleet, 30_000, NEARLY_AS_FAST),
    *on_both_loops("send_many", batches, 200_000, NEARLY_AS_FAST),
    *on_both_loops("workflows", workflows, 4_000, NEARLY_AS_FAST),
    *on_both_loops("steps", sequence, 3_000, NEARLY_AS_FAST),
    *on_both_loops("fanout", partial(job, fanout, "activities"), 10_000, NEARLY_AS_FAST),
    Case("spawn", on_runtime(spawns), 10_000),
    *on_both_loops("latency", spawn_to_result, 1_000, Target("<=", 1.2)),
    case("typed/dataclass", typed(dataclass_reader, Note), 60_000, versus="send"),
    case("typed/pydantic", typed(model_reader, Model), 60_000, versus="send"),
    case("payload/100B", partial(payloads, 100), 60_000, versus="send"),
    case("payload/10KB", partial(payloads, 10_000), 10_000, versus="send"),
    case("payload/1MB", partial(payloads, 1_000_000), 200, versus="send"),
    case("race", partial(messages, actor=racer), 60_000, versus="send"),
    case("race/backlog", partial(batches, actor=racer), 100_000, versus="send_many"),
    case("timeout", partial(messages, actor=timeout_reader), 60_000, versus="send"),
    case("receive_many", partial(batches, actor=bulk_reader), 200_000, versus="send_many"),
    case("signals", signals, 30_000, versus="send"),
    case("keyed", keyed, 30_000, versus="send"),
    case("ask", asks, 20_000, versus="send"),
    case("ask/latency", ask_latency, 2_000),
    case("entity/ask", partial(entities, "ask", 1), 20_000, versus="ask"),
    case("entity/ask-100", partial(entities, "ask", FLEET), 15_000, versus="ask"),
    case("entity/tell", partial(entities, "tell", 1), 30_000, versus="send"),
    case("entity/latency", entity_latency, 2_000, versus="ask/latency"),
    case("kv/write", partial(messages, actor=kv_writer), 60_000, versus="send"),
    case("kv/read", kv_reads, 3_000),
    case("ping-pong", partial(ring, 2, 1), 4_000),
    case("ring/1-token", partial(ring, FLEET, 1), 4_000),
    case("ring/100-tokens", partial(ring, FLEET, 100), 20_000),
    case("children/in-turn", partial(job, children_in_turn, "children"), 1_500, versus="steps"),
    case("children/at-once", partial(job, children_at_once, "children"), 5_000, versus="fanout"),
    case("threaded/steps", partial(job, threaded_steps, "activities"), 3_000, versus="steps"),
    case("threaded/fanout", partial(job, threaded_fanout, "activities"), 10_000, versus="fanout"),
    *interfaces.CASES,
    Case("fsync-5ms/send", partial(slow_disk, messages), 15_000, versus="send"),
    Case("fsync-5ms/fleet", partial(slow_disk, fleet), 15_000, versus="fleet"),
    Case("fsync-5ms/send_many", partial(slow_disk, batches), 100_000, versus="send_many"),
    Case("fsync-5ms/workflows", partial(slow_disk, workflows), 3_000, versus="workflows"),
    Case("fsync-5ms/steps", partial(slow_disk, sequence), 200, versus="steps"),
    Case("commit/1", partial(commit_cost, 1), 3_000),
    Case("commit/10", partial(commit_cost, 10), 10_000),
    Case("commit/100", partial(commit_cost, 100), 30_000),
    Case("commit/1000", partial(commit_cost, 1000), 30_000),
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
