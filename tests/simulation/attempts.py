"""The rules for when and where activities run, checked against a record of every attempt."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import Any

from simulation.streams import BEGIN_LATE
from simulation.workload import RATE, WIDTH

from perdure.journal.time import SECOND


@dataclass(eq=False)
class Attempt:
    """`claimed`, `began` and `ended` are ticks, which only give an order."""

    name: str
    actor_id: str
    key: str
    number: int
    process: Any
    claimed: int  # Its worker's latest commit when it began, which is the one that claimed it.
    claim_time: int
    began: int
    commits_while_stopping: int  # Of its worker, before it began.
    serving: set  # The workers that were serving when it began.
    lost: set  # The processes whose work others could take by then.
    ended: int | None = None

    @classmethod
    def beginning(cls, activity, tick):
        process = activity.deps
        return cls(
            *(activity.name, activity.actor_id, activity.idempotency_key, activity.attempt),
            *(process, *process.latest_commit, tick, process.commits_while_stopping),
            {node for node in process.cluster.workers if node.serving},
            {each for each in process.cluster.processes.values() if each.may_lose_work},
        )

    def __repr__(self):
        return f"attempt {self.number} at {self.name} for {self.actor_id!r}"


def check(cluster, slots):
    attempts = cluster.attempts
    each_task_has_a_key_of_its_own(cluster.keys)
    nothing_starts_after_a_cancel(attempts, cluster.cancels)
    for run in grouped(attempts, lambda attempt: attempt.key):
        attempts_are_numbered_in_turn(run)
    for repeats in grouped(attempts, lambda attempt: (attempt.key, attempt.number)):
        only_a_lost_worker_repeats_work(repeats)
    for local in grouped(attempts, lambda attempt: attempt.process):
        assert most_at_once(local) <= slots, "a worker ran more than max_activities"
    a_stopping_worker_claims_nothing([each for each in attempts if each.name not in BEGIN_LATE])
    concurrency_holds([attempt for attempt in attempts if attempt.name == "narrow"])
    rate_holds([attempt for attempt in attempts if attempt.name == "metered"])
    affinity_holds([attempt for attempt in attempts if attempt.name == "sticky"])


def each_task_has_a_key_of_its_own(keys):
    assert [task for task, its in keys.items() if len(its) != 1] == []
    assert len(set().union(*keys.values())) == len(keys)


def nothing_starts_after_a_cancel(attempts, cancels):
    """A claim that was stored first stands, though its worker may hear of it only afterwards."""
    late = [a for a in attempts if a.name != "refund" and a.claimed > cancels.get(a.actor_id, inf)]
    assert not late, f"{late} began after the cancel"


def attempts_are_numbered_in_turn(run):
    numbers = {attempt.number for attempt in run}
    assert numbers == set(range(1, len(numbers) + 1)), f"a number is left out of {run}"


def only_a_lost_worker_repeats_work(repeats):
    """Failed commits, evictions and restarts do not."""
    for earlier, later in pairwise(repeats):
        # A worker that wakes without its lease may start an attempt that another has since made.
        assert earlier.process in later.lost or later.process.lapsed, f"{earlier} was repeated"


def a_stopping_worker_claims_nothing(attempts):
    """One commit may have been on its way when the worker was told to stop."""
    late = [attempt for attempt in attempts if attempt.commits_while_stopping > 1]
    assert not late, f"a stopping worker began {late}"


def concurrency_holds(attempts):
    sound = [attempt for attempt in attempts if not attempt.process.lapsed]
    assert most_at_once(sound) <= WIDTH, "more ran at once than `concurrency` allows"


def rate_holds(attempts):
    claims = sorted(attempt.claim_time for attempt in attempts)
    gaps = [later - earlier for earlier, later in pairwise(claims)]
    assert all(gap >= SECOND / RATE for gap in gaps), f"claims came {gaps} microseconds apart"


def affinity_holds(attempts):
    sound = [attempt for attempt in attempts if not attempt.process.lapsed]
    for earlier, later in pairwise(sound):
        if earlier.process is not later.process:
            assert earlier.process.node not in later.serving, f"{later} left a live worker"


def most_at_once(attempts):
    running = (sum(a.began <= b.began < a.ended for a in attempts) for b in attempts)
    return max(running, default=0)


def grouped(attempts, key):
    groups = defaultdict(list)
    for attempt in attempts:
        groups[key(attempt)].append(attempt)
    return groups.values()
