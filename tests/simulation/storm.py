"""Worse weather than `explore` makes: a store that fails or lies, and leases that run out."""

from collections import Counter
from contextlib import suppress
from functools import partial

from perdure import StoreError
from perdure.journal import writes
from perdure.journal.notices import Claimed, JobStopped, Lost, News
from perdure.journal.rows import SUSPECT_AT, Job
from perdure.journal.time import SECOND
from perdure.testing.chaos import Calm, Chaos
from perdure.testing.cluster import Cluster
from perdure.testing.conductor import Delay
from perdure.testing.node import Died

LEASE = 2 * SECOND
FAULTS = ("crash", "silent crash", "freeze", "outage", "error", "restart", "eviction")
DEADLY = FAULTS[:4]
MOST_COMMITS = 20_000
MOST_DEATHS = 6  # Any more, and innocent work could rightly be taken for poison.


class Storm(Chaos):
    def __init__(self, seed):
        super().__init__(seed, latency=SECOND, faults=40)
        random = self.random
        self.fault_odds = random.choice([0, 0.01, 0.02, 0.05, 0.1, 0.1, 0.3])
        self.kinds = [kind for kind in FAULTS if random.random() < 0.6]
        self.commit_time = random.choice([0, 1000, 30_000])
        self.lost_hints = random.choice([0, 0, 0.5, 1])
        self.tick = random.choice([0, 20, 2000])  # How fast time passes while actors step.
        self.calm_until = random.choice([0, random.randrange(150)])  # Or all faults would be early.
        self.at_once_odds = random.choice([0, 0.5, 0.9])
        self.deaths = 0
        self.down_until = 0
        self.side = "before"

    @property
    def can_lose_leases(self):
        """Whether a worker can be taken for dead while it is alive."""
        return bool({"freeze", "outage", "error"} & set(self.kinds))

    @property
    def needs_polling(self):
        """Otherwise hints alone must do, so that a forgotten wake-up shows as a hang."""
        return self.lost_hints or self.can_lose_leases

    def delay(self, stage):
        delay = super().delay(stage)
        if stage == "commit" and delay is not None:
            return delay._replace(time=self.random.randint(0, self.commit_time))
        return delay

    def commits_at_once(self):
        return self.random.random() < self.at_once_odds

    def strike(self, node, side):
        self.side = side
        if side == "before" and node.now() < self.down_until:
            raise StoreError("the store is down")
        if self.commits >= self.calm_until:
            super().strike(node, side)
        else:
            self.commits += side == "before"

    def menu(self, node):
        menu = {"error": partial(self._error, node)}
        if node.host.worker is not None:
            menu |= super().menu(node) | {
                "silent crash": partial(node.crash, noticed=False),
                "freeze": partial(self._freeze, node),
                "outage": partial(self._outage, node),
            }
        allowed = [kind for kind in self.kinds if kind not in DEADLY or self.deaths < MOST_DEATHS]
        return {
            kind: partial(self._inflict, node, kind, menu[kind]) for kind in allowed if kind in menu
        }

    def _inflict(self, node, kind, fault):
        self.deaths += kind in DEADLY
        reached = node.cluster.reached
        reached[f"{kind} {self.side} a commit"] += 1
        if self.side == "after" and kind in ("error", "crash"):
            reached.update(f"{kind} after: {feature}" for feature in node.cluster.latest)
        fault()

    def _error(self, node):
        uncertain = self.side == "after" or self.random.random() < 0.5
        raise StoreError("the commit failed", uncertain=uncertain)

    def _outage(self, node):
        self.down_until = node.now() + self.random.randint(0, 2 * LEASE)

    def _freeze(self, node):
        node.chaos = Frozen(node, self, node.now() + self.random.randint(LEASE // 2, 3 * LEASE))


class Frozen(Calm):
    """The weather of a process that is suspended, and does not know it."""

    def __init__(self, node, storm, until):
        self.node, self.until = node, until
        node.at(until, partial(setattr, node, "chaos", storm))

    def delay(self, stage):
        return Delay(max(self.until - self.node.now(), 0), 0)


class StormyCluster(Cluster):
    """Its workers renew their leases, and it counts the rare things that come to pass."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.reached = Counter()
        self.latest = set()  # What was notable about the last commit.
        for client in (self.client, self._inner_client):
            self._poll(client)

    def equip(self, node):
        super().equip(node)
        node.now = self._ticking
        node.at(node.now() + LEASE // 4, partial(self._beat, node))
        self._poll(node)

    def _ticking(self):
        self.conductor.now += self.chaos.random.randint(0, self.chaos.tick)
        return self.conductor.now

    def _beat(self, node):
        node.at(node.now() + LEASE // 4, partial(self._beat, node))
        with suppress(Died):
            if node.serving and node.chaos is self.chaos and node.worker.lease.beat():
                node.host.pump.wake()

    def _poll(self, node):
        if self.chaos.needs_polling:
            node.at(self.conductor.now + SECOND // 2, partial(self._poll, node))
            node.hint()

    def hint_others(self, origin):
        if self.chaos.random.random() >= self.chaos.lost_hints:
            super().hint_others(origin)

    def commit(self, origin, worker, batch):
        if self.chaos.random.random() < 0.2:
            self.store._ledger.forget()  # As when another process has written.
        assert self.chaos.commits < MOST_COMMITS, f"no end in sight\n{self.describe()}"
        receipt = super().commit(origin, worker, batch)
        self.latest = set(features(batch, receipt))
        if not origin.writing and not isinstance(batch[0], writes.Beat):
            self.latest.add("commit on the loop")
        self.reached.update(self.latest)
        return receipt


def features(batch, receipt):
    for write, outcome in zip(batch, receipt.outcomes, strict=True):
        name = type(write).__name__
        if outcome in (writes.FENCED, writes.DUPLICATE):
            yield f"{outcome} {name}"
        elif isinstance(write, writes.Turn):
            yield from turn_features(write)
        elif isinstance(write, writes.Reset):
            yield "Reset that keeps jobs" if write.keep else name
        else:
            yield name
    for notice in receipt.notices:
        if isinstance(notice, News | Lost | JobStopped):
            yield type(notice).__name__
        elif isinstance(notice, Job) and notice.crashes >= SUSPECT_AT:
            yield "suspect job"
        elif isinstance(notice, Claimed) and notice.actor.crashes >= SUSPECT_AT:
            yield "suspect actor"


def turn_features(turn):
    yield from (type(effect).__name__ for effect in turn.effects)
    if turn.ending is not None:
        stalled = getattr(turn.ending, "status", None) == "stalled"
        yield "stall" if stalled else type(turn.ending).__name__
    elif turn.settled is not None:
        yield "checkpoint"
    if turn.finished:
        yield "result applied at once"
    if turn.probing:
        yield "probe"
