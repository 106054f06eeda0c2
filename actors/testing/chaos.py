"""The seeded choices that make one run of a scenario differ from the next."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from perdure.testing.conductor import Delay

if TYPE_CHECKING:
    from perdure.testing.node import Node

Stage: TypeAlias = Literal["call", "commit", "hint", "activity", "downtime"]
Side: TypeAlias = Literal["before", "after"]


class Calm:
    """Nothing is delayed, and nothing goes wrong."""

    def delay(self, stage: Stage) -> Delay | None:
        """How long to hold something up, if at all."""
        return None

    def commits_at_once(self) -> bool:
        """Whether a small commit is made on the event loop, with no pause on either side."""
        return False

    def strike(self, node: Node, side: Side) -> None:
        """Called on each side of a commit."""


class Chaos(Calm):
    """Random delays and faults. Each seed draws its own odds, from almost none to many."""

    def __init__(self, seed: int, latency: int, faults: int) -> None:
        self.random = random = Random(f"chaos {seed}")
        self.faults = faults  # How many more there may be.
        self.struck: list[str] = []
        self.commits = 0
        self.fault_odds = random.choice([0, 0.01, 0.03, 0.1, 0.3])
        self._latency = latency
        self._slow_odds = random.choice([0, 0.3, 1])
        self._hold_odds = random.choice([0.1, 0.5, 1])
        self._steps = {stage: random.choice([1, 1, 4, 16, 64]) for stage in get_args(Stage)}

    def delay(self, stage: Stage) -> Delay | None:
        random = self.random
        # A client's call is always held, so that a test that polls cannot starve the rest.
        if stage in ("commit", "hint") and random.random() >= self._hold_odds:
            return None
        slow = stage in ("activity", "downtime") and random.random() < self._slow_odds
        time = int(random.random() * self._latency / 2) if slow else 0
        # Heavy-tailed, so that now and then one step waits for a whole chain of others.
        return Delay(time, int((random.paretovariate(1) - 1) * self._steps[stage]))

    def strike(self, node: Node, side: Side) -> None:
        self.commits += side == "before"
        if self.faults and self.random.random() < self.fault_odds and (menu := self.menu(node)):
            self.faults -= 1
            fault = self.random.choice(list(menu))
            self.struck.append(f"{fault} {side} commit {self.commits}")
            menu[fault]()

    def menu(self, node: Node) -> dict[str, Callable[[], object]]:
        """The faults that could be injected into this node, by name."""
        if node.host.worker is None:
            return {}
        return {"crash": node.crash, "restart": node.stop, "eviction": node.evict}
