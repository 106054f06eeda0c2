"""One seeded run of the real runtime: faults first, then healing, then everything must be right."""

from collections import Counter
from random import Random

from simulation import attempts
from simulation.cluster import StormyCluster
from simulation.stories import STORIES, nothing_waits_once_all_is_well, together
from simulation.storm import LEASE, Storm
from simulation.workload import app

import perdure
from perdure.journal.time import SECOND, from_datetime
from perdure.testing.exploration import START, audit, run_seeded
from perdure.testing.virtual import VirtualRuntime

SEEDS = range(1, 151)  # Those within which each planted fault must show.
FAULTY_FOR = 15 * SECOND
DONE_WITHIN = 200 * SECOND
REAL_TIME_NEVER_MATTERS = 60


class Simulation:
    def __init__(self, seed):
        self.random = random = Random(f"workload {seed}")
        self.storm = Storm(seed)
        self.stories = [story for story, odds in STORIES.items() if random.random() < odds]
        self.seed = seed
        self.workers = random.choice([1, 2, 2, 3])
        self.slots = random.choice([1, 3, 100])
        self.options = app.open(
            ":memory:",
            max_resident=random.choice([1, 2, 5, 1000]),
            max_activities=self.slots,
            lease=LEASE / SECOND,
            grace=REAL_TIME_NEVER_MATTERS,
        ).options

    async def run(self):
        clock = from_datetime(START), REAL_TIME_NEVER_MATTERS
        cluster = StormyCluster(self.options, self.storm, self.seed, *clock, workers=self.workers)
        self.cluster, self.pause = cluster, cluster.pause
        try:
            async with cluster.opened():
                self.rt = VirtualRuntime(cluster, app, None)
                try:
                    await self.play()
                    await self.check()
                except BaseException:
                    cluster.kill_workers()  # A broken one might take its whole grace to close.
                    raise
        except Exception:
            if cluster.conductor.failure is None:
                raise
        if cluster.conductor.failure is not None:  # Such as a crash, which the rest follow from.
            raise cluster.conductor.failure

    async def play(self):
        cluster = self.cluster
        cluster.client.at(cluster.conductor.now + FAULTY_FOR, self.heal)
        cluster.client.at(cluster.conductor.now + DONE_WITHIN, self.give_up)
        try:
            await together(*(story(self) for story in self.stories))
        finally:
            self.heal()
        self.storm.end_delays(cluster.conductor.now)
        while not await self.has_recovered():
            await self.rt.advance(0.5)
        await nothing_waits_once_all_is_well(self)

    async def has_recovered(self):
        cluster = self.cluster
        return (
            cluster.conductor.now >= self.storm.over_at
            and sum(node.serving and not node.stopping for node in cluster.workers) == self.workers
            and all(attempt.ended for attempt in cluster.attempts)
            and not (await self.rt.stats()).activities  # Those that were told to stop.
        )

    async def check(self):
        rt = self.rt
        assert await rt.check() == []
        assert (await rt.stats()).unread == 0
        assert {info.name async for info in rt.list(status="running")} <= {"Account"}
        attempts.check(self.cluster, self.slots)
        await audit(rt)
        self.histories = {info.id: await rt.ref(info.id).history() async for info in rt.list()}

    def heal(self):
        self.storm.faults = 0

    def give_up(self):
        self.cluster.conductor.fail(AssertionError(f"still not done\n{self.cluster.describe()}"))

    # For stories

    async def dawdle(self, most):
        await self.pause(self.random.choice([0, self.random.random() * most]))

    def clients(self):
        """A process of its own, and the workers, whose writes share the commits of their actors."""
        nodes = [self.cluster.client, *(node for node in self.cluster.workers if node.serving)]
        return [perdure.Client(node.host) for node in nodes]

    def any_client(self):
        return self.random.choice(self.clients())

    async def persist(self, call):
        while True:
            try:
                return await call(self.any_client())
            except (perdure.StoreError, perdure.RuntimeClosed):
                if self.cluster.conductor.failure is not None:
                    raise
                await self.pause(0.1)

    async def spawn(self, actor, *args, **options):
        await self.persist(lambda client: client.spawn(actor, *args, exist_ok=True, **options))

    async def run_actor(self, actor, *args, id):
        await self.spawn(actor, *args, id=id)
        return await self.on(id).result()

    async def ids(self, prefix):
        return [info.id async for info in self.rt.list(prefix=prefix)]

    def on(self, id):
        return PersistentRef(self, id)


class PersistentRef:
    def __init__(self, simulation, id):
        self.simulation, self.id = simulation, id

    def __getattr__(self, method):
        def call(client, *args, **kwargs):
            return getattr(client.ref(self.id), method)(*args, **kwargs)

        return lambda *args, **kwargs: self.simulation.persist(
            lambda client: call(client, *args, **kwargs)
        )


def simulate(seed):
    """Every fourth seed runs on trio."""
    simulation = Simulation(seed)
    run_seeded(simulation.run, seed, simulation.storm, "asyncio" if seed % 4 else "trio")
    return simulation


def reached_by(seeds):
    return sum((simulate(seed).cluster.reached for seed in seeds), Counter())
