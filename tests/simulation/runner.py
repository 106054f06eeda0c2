"""One seeded run of the real runtime: faults first, then healing, then everything must be right."""

from collections import Counter
from random import Random

from simulation.stories import STORIES, together
from simulation.storm import LEASE, Storm, StormyCluster
from simulation.workload import Outside, app

import perdure
from perdure.journal.time import SECOND, from_datetime, micros
from perdure.testing.conductor import Delay
from perdure.testing.exploration import START, audit, run_seeded
from perdure.testing.virtual import VirtualRuntime

FAULTY_FOR = 15 * SECOND
DONE_WITHIN = 200 * SECOND
REAL_TIME_NEVER_MATTERS = 600


class Simulation:
    def __init__(self, seed):
        self.random = random = Random(f"workload {seed}")
        self.storm = Storm(seed)
        self.outside = Outside(self.pause, self.kill_worker)
        self.stories = [story for story, odds in STORIES.items() if random.random() < odds]
        self.seed = seed
        self.workers = random.choice([1, 2, 2, 3])
        self.options = app.open(
            ":memory:",
            deps=self.outside,
            max_resident=random.choice([1, 2, 5, 1000]),
            max_activities=random.choice([1, 3, 100]),
            lease=LEASE / SECOND,
            grace=REAL_TIME_NEVER_MATTERS,
        ).options

    async def run(self):
        clock = from_datetime(START), REAL_TIME_NEVER_MATTERS
        cluster = StormyCluster(self.options, self.storm, self.seed, *clock, workers=self.workers)
        self.cluster = cluster
        async with cluster.opened():
            self.rt = rt = VirtualRuntime(cluster, app, None)
            cluster.client.at(cluster.conductor.now + FAULTY_FOR, self.heal)
            cluster.client.at(cluster.conductor.now + DONE_WITHIN, self.give_up)
            try:
                await together(*(story(self) for story in self.stories))
            finally:
                self.heal()
            while (await rt.stats()).activities:  # Those that were told to stop.
                await rt.advance(1)
            await self.check()

    async def check(self):
        rt = self.rt
        assert await rt.check() == []
        assert (await rt.stats()).unread == 0
        assert {info.name async for info in rt.list(status="running")} <= {"Account"}
        assert [task for task, keys in self.outside.keys.items() if len(keys) != 1] == []
        keys = [key for keys in self.outside.keys.values() for key in keys]
        assert len(keys) == len(set(keys))
        if self.cluster.reached["Join"] == self.workers:  # Failed commits alone repeat no work.
            assert [run for run, count in self.outside.runs.items() if count > 1] == []
        await audit(rt)
        self.histories = {info.id: await rt.ref(info.id).history() async for info in rt.list()}

    def heal(self):
        self.storm.faults = 0

    def give_up(self):
        self.cluster.conductor.fail(AssertionError(f"still not done\n{self.cluster.describe()}"))

    def kill_worker(self):
        """From inside an activity."""
        me = perdure.current_activity()
        for node in self.cluster.workers:
            running = node.worker.activities.running.values() if node.serving else ()
            if any(each.context is me for each in running):
                node.crash()

    # For stories

    async def pause(self, seconds):
        await self.cluster.conductor.hold(Delay(micros(seconds), 0))

    async def dawdle(self, most):
        await self.pause(self.random.choice([0, self.random.random() * most]))

    def any_client(self):
        """A process of its own, or a worker, whose writes share the commits of its actors."""
        hosts = [node.host for node in self.cluster.workers if node.serving]
        return perdure.Client(self.random.choice([self.cluster.client.host, *hosts]))

    async def persist(self, call):
        while True:
            try:
                return await call(self.any_client())
            except (perdure.StoreError, perdure.RuntimeClosed):
                if self.cluster.conductor.failure is not None:
                    raise
                await self.pause(0.1)

    async def spawn(self, actor, *args, id):
        await self.persist(lambda client: client.spawn(actor, *args, id=id, exist_ok=True))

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
