"""One seeded run in which an operator retries, rewinds and skips at random, during a storm."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from random import Random

import anyio
from simulation.cluster import StormyCluster
from simulation.storm import LEASE, Storm

import perdure
from perdure.journal.repairs import standing
from perdure.journal.time import SECOND, from_datetime
from perdure.testing.exploration import START, audit, run_seeded
from perdure.testing.virtual import VirtualRuntime

ORDERS = ("a", "b")
MESSAGES = [*range(5)]
REPAIRS = 25
LOST_TOUCH = (perdure.StoreError, perdure.RuntimeClosed)

app = perdure.App()


@app.activity
async def step(name: str, given: str) -> list[str]:
    """Gives what it was given, its own key and a new number, so that a result shows whose it is."""
    activity = perdure.current_activity()
    run = activity.deps.cluster.run
    run.keys[name].add(activity.idempotency_key)
    if run.broken and run.random.random() < 0.2:
        raise ValueError(f"failure {next(run.serial)}")
    return [given, activity.idempotency_key, str(next(run.serial))]


@app.entity
@dataclass
class Till:
    sales: int = 0

    def ring(self, ctx, token: str) -> str:
        self.sales += 1
        return token


@app.actor
async def packer(ctx, name: str, token: str) -> str:
    await ctx.run(step, f"{name} pick", token)
    return (await ctx.run(step, f"{name} pack", token))[0]


@app.actor
async def order(ctx) -> list[int]:
    async def choke():
        raise KeyError(await ctx.receive("junk"))

    async def read(round):
        if round == 0:
            return [await ctx.receive("in", int)]
        if round == 1:
            return await ctx.gather(ctx.receive("in", int), ctx.receive("in", int))
        return await ctx.receive_many("in", int, limit=2)

    ctx.task(choke())
    seen = []
    while len(seen) < len(MESSAGES):
        for number in await read(min(len(seen), 2)):
            seen.append(number)
            ctx.kv[str(number)] = number
            ctx.emit("seen", number)
        name = f"{ctx.id} {seen[-1]}"
        _, token, _ = await ctx.run(step, f"{name} token", "")  # It differs in each run.
        async with ctx.timeout(1000):
            charged, packed = await ctx.gather(
                ctx.run(step, f"{name} charge", token), ctx.call(packer, name, token)
            )
        rung = await ctx.entity(Till, ctx.id).ask(Till.ring, token)
        ctx.kv["stale"] = ctx.kv.get("stale", False) or {charged[0], packed, rung} != {token}
    return seen


class Run:
    def __init__(self, seed):
        self.seed, self.random, self.storm = seed, Random(f"repairs {seed}"), Storm(seed)
        self.forceful = seed % 2 == 0
        self.broken = True
        self.serial = count()
        self.keys = defaultdict(set)  # Of each step, by its name.
        self.junk = defaultdict(list)  # That each order has accepted.
        self.reached = Counter()

    async def main(self):
        resident, workers = self.random.choice([1, 3, 1000]), self.random.choice([1, 2, 3])
        options = app.open(
            ":memory:", max_resident=resident, lease=LEASE / SECOND, grace=60
        ).options
        clock = from_datetime(START), 60
        cluster = StormyCluster(options, self.storm, self.seed, *clock, workers=workers)
        self.cluster, cluster.run = cluster, self
        async with cluster.opened():
            self.rt = VirtualRuntime(cluster, app, None)
            try:
                async with anyio.create_task_group() as group:
                    for id in ORDERS:
                        await self.persist(lambda c, id=id: c.spawn(order, id=id, exist_ok=True))
                        group.start_soon(self.feed, id)
                    await self.meddle()
                    await self.heal()
                await self.check()
            except BaseException:
                cluster.kill_workers()
                raise

    def client(self):
        nodes = [self.cluster.client, *(node for node in self.cluster.workers if node.serving)]
        return perdure.Client(self.random.choice(nodes).host)

    async def persist(self, call):
        while True:
            with suppress(*LOST_TOUCH):
                return await call(self.client())
            assert self.cluster.conductor.failure is None, self.cluster.conductor.failure
            await self.cluster.pause(0.1)

    async def send(self, id, queue, number):
        """False if the order has ended."""
        try:
            await self.persist(lambda c: c.ref(id).send(queue, number, key=str(number)))
        except perdure.ActorEnded:
            return False
        return True

    async def feed(self, id):
        for number in MESSAGES:
            await self.cluster.pause(self.random.choice([0, self.random.random()]))
            if self.random.random() < 0.3 and await self.send(id, "junk", -number):
                self.junk[id].append(-number)
            while not await self.send(id, "in", number):
                await self.cluster.pause(0.3)

    async def attempt(self, name, call):
        try:
            await call
        except perdure.CannotRetry:
            self.reached[f"{name} refused"] += 1
        except LOST_TOUCH:
            self.reached["a repair lost touch"] += 1

    async def meddle(self):
        random = self.random
        for _ in range(REPAIRS):
            await self.cluster.pause(random.choice([0, 0.01, random.random()]))
            infos = [info async for info in self.rt.list() if info.name != "Till"]
            info = random.choice([each for each in infos if each.id in ORDERS] * 3 + infos)
            ref, draw = self.client().ref(info.id), random.random()
            if info.status == "stalled" and draw < 0.7:
                await self.attempt("skip", self.skip(ref))
            elif info.status == "failed" and draw < 0.7:
                await self.attempt("retry", ref.retry())
            elif draw < 0.15:
                await self.attempt("retry", self.client().retry(status="failed"))
            elif draw < 0.25 and self.forceful and info.id in ORDERS:
                await self.attempt("stop", random.choice([ref.cancel, ref.terminate])())
            else:
                history = await self.rt.ref(info.id).history()
                points = [n for n, event in enumerate(history) if n and event.arrived] or [1]
                to = random.choice([1, len(history), *points, *points[-3:] * 5])
                await self.attempt("rewind", ref.rewind(to, force=self.forceful))

    async def skip(self, ref):
        with suppress(perdure.UsageError):  # Another repair has just moved the message.
            await ref.skip()

    async def heal(self):
        self.broken, self.storm.faults = False, 0
        for _ in range(200):
            await self.cluster.pause(0.5)
            infos = [info async for info in self.rt.list(name="order")]
            stats = await self.rt.stats()
            busy = stats.activities or [
                i async for i in self.rt.list(name="packer", status="running")
            ]
            if all(info.status == "completed" for info in infos) and not busy:
                return
            for info in infos:
                ref = self.rt.ref(info.id)
                if info.status == "stalled":
                    await self.attempt("skip", self.skip(ref))
                elif info.status == "failed":
                    await self.attempt("retry", ref.retry(force=self.forceful))
                elif info.status == "cancelled":
                    kinds = [event.kind for event in standing((await ref.history())[1:])]
                    stop = "cancel_requested" if "cancel_requested" in kinds else "terminated"
                    await self.attempt("rewind", ref.rewind(kinds.index(stop) + 1, force=True))
        raise AssertionError(f"still not done\n{self.cluster.describe()}")

    async def check(self):
        rt = self.rt
        for id in ORDERS:
            ref = rt.ref(id)
            assert await ref.result() == MESSAGES, "G2: each message is read once, in order"
            assert sorted(each.value for each in await ref.dead_letters()) == sorted(self.junk[id])
            assert await ref.kv() == {"stale": False, **{str(n): n for n in MESSAGES}}
            assert [item.value async for item in ref.stream("seen")] == MESSAGES
            if not self.forceful:
                rounds = sum(name[0] == id and name.endswith("token") for name in self.keys)
                assert (await rt.entity(Till, id).state()).sales == rounds
        if not self.forceful:
            assert {len(keys) for keys in self.keys.values()} == {1}, "work was done twice"
        async for info in rt.list():
            if info.name != "Till":
                self.check_history(info.name, await rt.ref(info.id).history())
        assert await rt.check() == []
        await audit(rt)  # G6: every history replays.

    def check_history(self, name, history):
        activities = {event.op for event in history if event.kind == "activity"}
        results = {}
        for index, event in enumerate(history):
            if event.kind == "result" and event.name == "ok" and event.op in activities:
                assert event.value[1].endswith(f"-{event.op}"), "it got another step's result"
                assert results.setdefault(event.op, event.value) == event.value, "it ran again"
            elif event.kind in ("retried", "rewound", "skipped"):
                self.reached[f"{name} {event.kind}"] += 1
                self.reached[f"{event.kind} after {history[index - 1].kind}"] += 1
            cause = history[event.detail["to"]] if event.kind == "retried" else None
            if cause and cause.name == "error" and cause.op in activities:
                assert cause.payload not in [e.payload for e in history[index:]], "a stale error"


def simulate(seed):
    """Even seeds use force. Every third runs on trio."""
    run = Run(seed)
    run_seeded(run.main, seed, run.storm, "asyncio" if seed % 3 else "trio")
    return run.reached
