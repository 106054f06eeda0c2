"""What clients do in a simulation. Each story ends by checking its own outcome exactly."""

from contextlib import suppress
from itertools import pairwise

import anyio
import pytest
from simulation import workload
from simulation.workload import STOP

import perdure
from perdure.journal.time import from_datetime


async def together(*coroutines):
    results = [None] * len(coroutines)

    async def keep(index, coroutine):
        results[index] = await coroutine

    async with anyio.create_task_group() as group:
        for index, coroutine in enumerate(coroutines):
            group.start_soon(keep, index, coroutine)
    return results


async def messages_arrive_once_and_in_order(sim):
    await sim.spawn(workload.reader, None, id="mirror")
    await sim.spawn(workload.reader, "mirror", id="reader")
    certain, doubtful = [], []

    async def keyed(sender):
        for number in range(0, 8, 2):
            values = [f"{sender} {number + n}" for n in range(sim.random.randint(1, 2))]
            await sim.on("reader").send_many("in", values, key=values[0])
            certain.extend(values)
            await sim.dawdle(0.5)

    async def unkeyed(sender):
        for value in (f"{sender} {number}" for number in range(6)):
            try:
                await sim.any_client().ref("reader").send("in", value)
                certain.append(value)
            except (perdure.StoreError, perdure.RuntimeClosed) as error:
                doubtful.extend([value] * getattr(error, "uncertain", True))
            await sim.dawdle(0.5)

    misfit = sim.on("reader").send("in", 404, key="misfit")
    await together(keyed("a"), keyed("b"), unkeyed("c"), unkeyed("d"), misfit)
    await sim.on("reader").send_many("in", [STOP, 410], key=STOP)

    read = await sim.on("reader").result()
    assert sorted(set(read) - set(doubtful)) == sorted(certain)
    for sender in "abcd":
        assert all(a < b for a, b in pairwise(m for m in read if m.startswith(sender)))
    assert await sim.on("mirror").result() == read
    assert [letter.value for letter in await sim.on("reader").dead_letters()] == [404, 410]


async def each_ask_is_answered_once(sim):
    await sim.spawn(workload.counter, id="counter")
    await sim.spawn(workload.asker, "counter", 3, id="asker")

    async def ask(key):
        await sim.dawdle(2)
        return await sim.on("counter").ask("next", None, key=key)

    *ours, theirs = await together(*map(ask, "wxyz"), sim.on("asker").result())
    assert sorted(ours + theirs) == [1, 2, 3, 4, 5, 6, 7]
    await sim.on("counter").signal(STOP, key=STOP)
    assert await sim.on("counter").result() == 7


async def an_entity_takes_each_call_once(sim):
    async def deposit(key):
        await sim.dawdle(2)
        return await sim.persist(
            lambda rt: rt.entity(workload.Account, "a").ask(workload.Account.deposit, 1, key=key)
        )

    assert sorted(await together(*map(deposit, "wxyz"))) == [1, 2, 3, 4]


async def children_and_activities_happen_once(sim):
    await sim.spawn(workload.reader, None, id="collector")
    await sim.spawn(workload.tree, "", 2, "collector", id="tree")
    # A crash spends no attempt, and a failure spends exactly one.
    assert await sim.on("tree").result() == [1, 1, 1, 2, 1, 1, 2, 1, 1, 3, 1, 1]
    reporters = [info.id async for info in sim.rt.list(name="reporter")]
    assert [await sim.on(id).result() for id in reporters] == [[True, False]] * 4
    await sim.on("collector").send("in", STOP, key=STOP)
    assert sorted(await sim.on("collector").result()) == ["ll", "lr", "rl", "rr"]
    if not sim.storm.can_lose_leases:
        assert sim.outside.most_inside <= 2


async def a_signal_beats_a_timer_only_if_it_came_first(sim):
    await sim.spawn(workload.approval, 1, id="approval")
    if sim.random.random() < 0.7:  # So close that the worker has not heard when its timer is due.
        left = await sim.on("approval").wait_for_kv("deadline") - sim.rt.now().timestamp()
        await sim.pause(max(left - sim.random.uniform(-0.02, 0.05), 0))
    else:
        await sim.dawdle(3)
    await sim.on("approval").signal("approve", key="once")
    await sim.on("approval").send("go", None, key="once")
    approved = await sim.on("approval").result()
    history = {event.kind: event for event in await sim.on("approval").history()}
    letters = await sim.on("approval").dead_letters()
    sim.cluster.reached["signal in time" if approved else "signal too late"] += 1
    if approved:
        assert history["signal"].arrived <= history["timer"].detail
        assert letters == []
    else:
        [letter] = letters
        assert from_datetime(letter.time) >= history["timer"].detail


async def stop_a_saga(sim, how):
    await sim.spawn(workload.saga, id=how)
    await sim.on(how).wait_for_kv("begun")
    await sim.dawdle(4)
    await getattr(sim.on(how), how)()
    for id in (how, f"{how}/child"):
        with pytest.raises(perdure.ActorCancelled):
            await sim.on(id).result()
    return await sim.on(how).kv()


async def cancelling_cleans_up_once(sim):
    assert await stop_a_saga(sim, "cancel") == {"begun": True, "refunds": 1}


async def terminating_runs_no_code(sim):
    assert await stop_a_saga(sim, "terminate") == {"begun": True}


async def failures_arrive_as_themselves(sim):
    await sim.spawn(workload.odds_and_ends, id="odds")
    failures = ["ConnectionError", "TimeoutError", "ActorExists", "ActorNotFound"]
    assert await sim.on("odds").result() == [{"slept": True}, 1, *failures]


async def a_stall_loses_nothing(sim):
    bugs = ["result 0", "message 0", "result 1", "message 1"]
    workload.BUGS.update(bugs)
    await sim.spawn(workload.fragile, id="fragile")
    await sim.on("fragile").send_many("in", ["a", "b"], key="once")
    while (await sim.on("fragile").info()).status != "completed":
        with suppress(perdure.ActorStalled):
            await sim.on("fragile").result()
        if bugs:
            workload.BUGS.remove(bugs.pop(0))
        await sim.on("fragile").resume()
    assert bugs == []
    assert await sim.on("fragile").result() == [1, "a", 1, "b"]


async def poison_spares_its_neighbours(sim):
    """The other stories check the neighbours."""
    await sim.spawn(workload.host_of_killer, id="poison")
    assert await sim.on("poison").result() == "Poisoned"
    assert sim.outside.kills <= 10
    sim.cluster.reached["poisoned job"] += 1


# With the odds that a seed tells it.
STORIES = {
    messages_arrive_once_and_in_order: 0.6,
    each_ask_is_answered_once: 0.5,
    an_entity_takes_each_call_once: 0.4,
    children_and_activities_happen_once: 0.5,
    a_signal_beats_a_timer_only_if_it_came_first: 0.7,
    cancelling_cleans_up_once: 0.5,
    terminating_runs_no_code: 0.5,
    failures_arrive_as_themselves: 0.5,
    a_stall_loses_nothing: 0.4,
    poison_spares_its_neighbours: 0.1,
}
