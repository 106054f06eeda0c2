"""Limits hold across three worker processes, through kills, and no place is lost."""

import math
import time
from collections import Counter

import anyio
import pytest
from workers.fleet import FOR_EVER
from workers.inside import note, wait_for

import perdure

app = perdure.App()
GROUPS, RATE = "abc", 25
OPTIONS = {"max_activities": 2, "lease": 1}


@app.activity(concurrency=4, group_concurrency=2)
async def step(group: str) -> None:
    note("step", group=group, change=1)
    await wait_for("steps")
    await anyio.sleep(0.01)
    note("step", group=group, change=-1)


@app.activity(group_rate=RATE)
async def paced(group: str) -> None:
    note("paced", group=group)
    await wait_for("paced")


@app.activity(concurrency=1, on_crash="fail", retry=perdure.Retry(attempts=3))
async def fragile(key: str) -> str:
    note("fragile", key=key)
    await wait_for("fragile")
    return key


@app.activity
async def mark(group: str, change: int) -> None:
    note("mark", group=group, change=change, id=perdure.current_activity().actor_id)


@app.actor
async def fan(ctx, name: str, group: str, count: int) -> None:
    activity = {"step": step, "paced": paced}[name]
    await ctx.gather(*(ctx.run(activity, group) for _ in range(count)))


@app.actor(concurrency=4, group_concurrency=2)
async def bounded(ctx, group: str) -> None:
    await ctx.run(mark, group, 1)
    await ctx.receive("go")
    await ctx.run(mark, group, -1)


def peaks(changes):
    """The most at once, in all and for any one group."""
    now, most, most_of_one = Counter(), 0, 0
    for change in sorted(changes, key=lambda change: change["time"]):
        now[change["group"]] += change["change"]
        most, most_of_one = max(most, now.total()), max(most_of_one, *now.values())
    return most, most_of_one


class Killer:
    """Replaces workers, and remembers when it killed each."""

    def __init__(self, fleet):
        self.fleet, self.times = fleet, {}
        self.alive = {member.name: member for member in fleet.workers(3, app, **OPTIONS)}

    def replace(self, notes):
        """Kill the live worker that made the latest of these notes."""
        name = next(each["by"] for each in reversed(notes) if each["by"] in self.alive)
        self.times[name] = time.monotonic()
        self.alive.pop(name).kill()
        member = self.fleet.worker(app, **OPTIONS)
        self.alive[member.name] = member


def test_an_activitys_limits(fleet):
    killer = Killer(fleet)
    refs = [fleet.client.spawn(fan, "step", group, 30, group=group) for group in GROUPS]
    held = fleet.await_notes("step", 4)
    lost = sum(each["by"] == held[-1]["by"] for each in held)
    killer.replace(held)
    fleet.await_notes("step", 4 + lost)
    fleet.open("steps")
    killer.replace(fleet.await_notes("step", 40))
    for ref in refs:
        ref.result(timeout=60)
    fleet.client.spawn(fan, "step", "a", 10, group="a").result(timeout=60)

    # What a worker was running ended when it was killed.
    changes = [
        each
        for each in fleet.notes("step")
        if each["time"] < killer.times.get(each["by"], math.inf)
    ]
    for name, moment in killer.times.items():
        for group in GROUPS:
            left = sum(c["change"] for c in changes if (c["by"], c["group"]) == (name, group))
            changes.append({"by": name, "group": group, "time": moment, "change": -left})
    assert peaks(changes) == (4, 2)
    assert len({each["by"] for each in changes}) >= 3
    assert fleet.sql("SELECT count(*) FROM jobs") == [(0,)]


def test_a_groups_rate(fleet):
    killer, before = Killer(fleet), time.monotonic()
    refs = [fleet.client.spawn(fan, "paced", group, 20, group=group) for group in "ab"]
    killer.replace(fleet.await_notes("paced", 6))
    fleet.open("paced")
    for ref in refs:
        ref.result(timeout=60)
    assert len({each["by"] for each in fleet.notes("paced")}) >= 3
    for group in "ab":  # A slow machine only makes starts later, so this bound always holds.
        times = sorted(each["time"] - before for each in fleet.notes("paced", group=group))
        assert len(times) >= 20
        assert all(time >= number / RATE for number, time in enumerate(times))


def test_an_actors_limits(fleet):
    killer = Killer(fleet)
    groups = "a" * 12 + "bc" * 9
    refs = [fleet.client.spawn(bounded, group, group=group) for group in groups]
    killer.replace(fleet.await_notes("mark", 4))
    for ref in reversed(refs):
        ref.send("go", None)
    killer.replace(fleet.await_notes("mark", 20))
    for ref in refs:
        ref.result(timeout=60)

    firsts = {(each["id"], each["change"]): each for each in reversed(fleet.notes("mark"))}
    assert len(firsts) == 2 * len(groups)
    assert peaks(firsts.values()) == (4, 2)
    assert fleet.sql("SELECT count(*) FROM actors WHERE quota IS NOT NULL") == [(0,)]


def test_no_freed_place_waits_for_a_heartbeat(fleet):
    fleet.open("steps")
    fleet.workers(3, app, max_activities=2, lease=FOR_EVER)
    refs = [fleet.client.spawn(fan, "step", group, 15, group=group) for group in GROUPS]
    refs += [fleet.client.spawn(bounded, g, group=g, send=("go", None)) for g in GROUPS * 15]
    for ref in refs:
        ref.result(timeout=30)
    for kind in ("step", "mark"):
        most, most_of_one = peaks(fleet.notes(kind))
        assert most <= 4 and most_of_one <= 2


def test_an_attempt_that_runs_at_most_once_fails_with_its_worker_and_frees_its_place(fleet):
    killer = Killer(fleet)
    refs = {key: fleet.client.spawn(fragile, key) for key in "xyz"}
    [first] = fleet.await_notes("fragile")
    killer.replace([first])
    fleet.open("fragile")
    with pytest.raises(perdure.ActorFailed, match="Interrupted"):
        refs.pop(first["key"]).result(timeout=60)
    assert [ref.result(timeout=60) for ref in refs.values()] == [*refs]
    assert sorted(each["key"] for each in fleet.notes("fragile")) == [*"xyz"]
