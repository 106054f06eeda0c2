"""Workers that renew their leases in a storm, and a record of what befalls each of them."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from simulation.attempts import Attempt
from simulation.features import features
from simulation.storm import LEASE

import perdure
from perdure.journal.time import SECOND, micros
from perdure.testing.cluster import Cluster
from perdure.testing.conductor import Delay
from perdure.testing.node import Died, Node

MOST_COMMITS = 20_000


@dataclass(eq=False)
class Process:
    """One worker as seen from outside. Its activities get this as their `deps`."""

    cluster: "StormyCluster"
    node: Node = None
    id: str | None = None  # Under which it last committed.
    lapsed: bool = False  # Its lease has run out at some time, so others may have taken its work.
    failed_to_hand_over: bool = False  # A commit failed, and none has succeeded since.
    latest_commit: tuple = (0, 0)  # Its tick and time. Heartbeats do not count here or below.
    commits_while_stopping: int = 0

    @property
    def may_lose_work(self):
        node = self.node
        return node.crashed or self.lapsed or (self.failed_to_hand_over and not node.serving)

    async def pause(self, seconds):
        await self.cluster.pause(seconds)


class StormyCluster(Cluster):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.reached = Counter()  # The rare things that have come to pass.
        self.latest = set()  # What was notable about the last commit.
        self.processes = {}  # By node.
        self.attempts = []
        self.keys = defaultdict(set)  # Idempotency keys, by task.
        self.cancels = {}  # The tick at which a cancel or terminate returned, by actor id.
        self.steps = {}  # The result of each finished step.
        self.payments = Counter()
        self.tenancies, self.tenant_may_go = [], False
        self.tick = count(1).__next__  # Orders what happens at one time.
        self._beating = False
        for client in (self.client, self._inner_client):
            self._poll(client)

    async def pause(self, seconds):
        self.chaos.last_until(self.conductor.now + micros(seconds))
        await self.conductor.hold(Delay(micros(seconds), 0))

    # Workers

    def new_worker(self, work):
        process = Process(self)
        process.node = super().new_worker(replace(work, deps=process))
        self.processes[process.node] = process
        return process.node

    def equip(self, node):
        super().equip(node)
        node.now = self._passing_time
        node.at(node.now() + LEASE // 4, partial(self._beat, node))
        self._poll(node)

    def kill_workers(self):
        for node in self.workers:
            if node.opened.is_set():
                with suppress(Died):
                    node.crash()

    def _passing_time(self):
        self.conductor.now += self.chaos.random.randint(0, self.chaos.tick)
        return self.conductor.now

    def _beat(self, node):
        node.at(node.now() + LEASE // 4, partial(self._beat, node))
        if node.serving and node.chaos is self.chaos:
            self._beating = True
            with suppress(Died):
                if node.worker.lease.beat():
                    node.host.committer.wake()
            self._beating = False

    def _poll(self, node):
        if self.chaos.needs_polling:
            node.at(self.conductor.now + SECOND // 2, partial(self._poll, node))
            node.hint()

    def hint_others(self, origin, changes):
        if self.chaos.random.random() >= self.chaos.lost_hints:
            super().hint_others(origin, changes)

    # The record

    async def attempt(self, activity):
        attempt = Attempt.beginning(perdure.current_activity(), self.tick())
        self.attempts.append(attempt)
        try:
            return await super().attempt(activity)
        finally:
            attempt.ended = self.tick()

    def commit(self, origin, worker, batch):
        assert self.chaos.commits < MOST_COMMITS, f"no end in sight\n{self.describe()}"
        if self.chaos.random.random() < 0.2:
            self.store.cache.clear_rows()
        self._note_lapses()
        receipt = super().commit(origin, worker, batch)
        self.latest = set(features(batch, receipt))
        if not self._beating:
            self._note_commit(origin, worker)
        self.reached.update(self.latest)
        return receipt

    def commit_failed(self, node):
        if node in self.processes and not self._beating:
            self.processes[node].failed_to_hand_over = True

    def _note_lapses(self):
        """Only a commit can take a worker's work away, so it is enough to look before each."""
        live = {worker.id for worker in self.store.workers()}
        for node in self.workers:
            process = self.processes[node]
            process.lapsed |= process.id is not None and process.id not in live
            assert self.chaos.struck or not (process.lapsed and node.serving), "a lease was lost"

    def _note_commit(self, node, worker):
        if not node.writing:
            self.latest.add("commit on the loop")
        if (process := self.processes.get(node)) is None:
            return
        process.latest_commit = self.tick(), self.conductor.now
        if node.opened.is_set() and not node.serving:  # It is leaving, and gives up its lease.
            process.id = None
            return
        process.id = worker
        process.commits_while_stopping += node.stopping
        process.failed_to_hand_over = False
