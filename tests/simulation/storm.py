"""Worse weather than `explore` makes: a store that fails or lies, and leases that run out."""

from functools import partial

from perdure import StoreError
from perdure.journal.time import SECOND
from perdure.testing.chaos import Calm, Chaos
from perdure.testing.conductor import Delay

LEASE = 2 * SECOND
FAULTS = ("crash", "silent crash", "freeze", "outage", "error", "restart", "eviction")
DEADLY = FAULTS[:4]
MOST_DEATHS = 6  # Any more, and innocent work could rightly be taken for poison.
AIMED = range(1000, 10**9, 5)  # With these seeds, a worker crashes after the first commit of each:
SELDOM_HIT = ("Restore", "Reply", "SaveStep", "checkpoint")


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
        self.targets = set(SELDOM_HIT if seed in AIMED else ())
        self.deaths = 0
        self.down_until = 0
        self.side = "before"
        self.over_at = 0  # When every fault and delay so far will have run its course.
        self.still = False

    def last_until(self, moment):
        self.over_at = max(self.over_at, moment)

    def end_delays(self, now):
        """From now on nothing takes any time, and no hint is lost."""
        self.still, self.tick, self.lost_hints = True, 0, 0
        self.last_until(now + SECOND // 2)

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
        if self.still and delay is not None:
            return delay._replace(time=0)
        if stage == "commit" and delay is not None:
            return delay._replace(time=self.random.randint(0, self.commit_time))
        return delay

    def commits_at_once(self):
        return self.random.random() < self.at_once_odds

    def strike(self, node, side):
        self.side = side
        if side == "before" and node.now() < self.down_until:
            node.cluster.commit_failed(node)
            raise StoreError("the store is down")
        hit = self.targets & node.cluster.latest if side == "after" and self.faults else ()
        if hit and (crash := self.menu(node).get("crash")):
            self.targets -= hit
            self.struck.append(f"aimed crash after commit {self.commits}")
            crash()
        elif self.commits >= self.calm_until:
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

    def suspend(self, node):
        """Freeze a worker for longer than its lease, whatever the odds."""
        self.struck.append(f"suspension at commit {self.commits}")
        self.deaths += 1
        self._freeze(node, 2 * LEASE)

    def _inflict(self, node, kind, fault):
        self.deaths += kind in DEADLY
        self._troubled_until(node.now())
        reached = node.cluster.reached
        reached[f"{kind} {self.side} a commit"] += 1
        if self.side == "after" and kind in ("error", "crash"):
            reached.update(f"{kind} after: {feature}" for feature in node.cluster.latest)
        fault()

    def _error(self, node):
        uncertain = self.side == "after" or self.random.random() < 0.5
        node.cluster.commit_failed(node)
        raise StoreError("the commit failed", uncertain=uncertain)

    def _outage(self, node):
        self.down_until = node.now() + self.random.randint(0, 2 * LEASE)
        self._troubled_until(self.down_until)

    def _freeze(self, node, least=LEASE // 2):
        node.chaos = Frozen(node, self, node.now() + self.random.randint(least, 3 * LEASE))
        self._troubled_until(node.chaos.until)

    def _troubled_until(self, moment):
        """A worker may then still be backing off, or its successor be yet to start."""
        self.last_until(moment + 3 * SECOND // 2)


class Frozen(Calm):
    """The weather of a process that is suspended, and does not know it."""

    def __init__(self, node, storm, until):
        self.node, self.until = node, until
        node.at(until, partial(setattr, node, "chaos", storm))

    def delay(self, stage):
        return Delay(max(self.until - self.node.now(), 0), 0)
