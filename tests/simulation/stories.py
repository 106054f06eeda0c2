"""What clients do in a simulation. Each story ends by checking its own outcome exactly."""

from contextlib import suppress
from itertools import pairwise

import anyio
import pytest
from simulation import streams, workload
from simulation.storm import MOST_DEATHS
from simulation.workload import STOP

import perdure
from perdure.journal.time import SECOND, from_datetime


async def together(*coroutines):
    results = [None] * len(coroutines)

    async def keep(index, coroutine):
        results[index] = await coroutine

    async with anyio.create_task_group() as group:
        for index, coroutine in enumerate(coroutines):
            group.start_soon(keep, index, coroutine)
    return results


async def order_to_stop(sim, id, how=None):
    await getattr(sim.on(id), how or sim.random.choice(["cancel", "terminate"]))()
    sim.cluster.cancels.setdefault(id, sim.cluster.tick())


async def stop(sim, id, how=None):
    await order_to_stop(sim, id, how)
    with pytest.raises(perdure.ActorCancelled):
        await sim.on(id).result()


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
    assert await sim.on("counter").ask("next", None, key="w") == ours[0]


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


async def race_a_timer(sim, id):
    await sim.spawn(workload.approval, 1, id=id)
    if sim.random.random() < 0.7:  # So close that the worker has not heard when its timer is due.
        left = await sim.on(id).wait_for_kv("deadline") - sim.rt.now().timestamp()
        await sim.pause(max(left - sim.random.uniform(-0.02, 0.05), 0))
    else:
        await sim.dawdle(3)
    await sim.on(id).signal("approve", key="once")
    await sim.on(id).send("go", None, key="once")
    approved = await sim.on(id).result()
    history = {event.kind: event for event in await sim.on(id).history()}
    letters = await sim.on(id).dead_letters()
    sim.cluster.reached["signal in time" if approved else "signal too late"] += 1
    if approved:
        assert history["signal"].arrived <= history["timer"].detail
        assert letters == []
    else:
        [letter] = letters
        assert from_datetime(letter.time) >= history["timer"].detail


async def a_signal_beats_a_timer_only_if_it_came_first(sim):
    await together(*(race_a_timer(sim, f"approval {number}") for number in range(3)))


async def stop_a_saga(sim, how):
    await sim.spawn(workload.saga, id=how)
    await sim.on(how).wait_for_kv("begun")
    await sim.dawdle(4)
    await stop(sim, how, how)
    with pytest.raises(perdure.ActorCancelled):
        await sim.on(f"{how}/child").result()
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
    assert sim.cluster.reached["kill"] <= 10
    sim.cluster.reached["poisoned job"] += 1


async def limits_hold_across_workers(sim):
    """`attempts.check` looks at when and where these ran."""
    names = ["narrow", "metered", "sticky", sim.random.choice(["narrow", "sticky"])]

    async def crowd(number, name):
        await sim.dawdle(0.5)
        assert await sim.run_actor(workload.crowd, name, 4, id=f"crowd {number}") == [1] * 4

    await together(*(crowd(number, name) for number, name in enumerate(names)))


async def a_failure_spends_one_attempt(sim):
    assert await sim.run_actor(workload.persistent, 8, id="persistent") == 9


async def finished_work_is_not_repeated(sim):
    runs = (sim.run_actor(workload.sequence, 5, id=f"sequence {n}") for n in range(2))
    assert await together(*runs) == [[1] * 5] * 2


async def a_running_activity_is_stopped(sim):
    await sim.spawn(workload.vigil, id="vigil")
    await sim.dawdle(2)
    await stop(sim, "vigil")


async def a_worker_that_lost_its_lease_stops_its_activities(sim):
    cluster, storm = sim.cluster, sim.storm
    if sim.workers == 1 or sim.slots == 1 or not storm.can_lose_leases:
        return
    await sim.spawn(workload.tenant, id="tenant")
    while not cluster.tenancies:
        await sim.pause(0.1)
    node = cluster.tenancies[-1][0].node
    if node.serving and node.chaos is storm and storm.faults and storm.deaths < MOST_DEATHS:
        storm.suspend(node)
        await sim.pause(8)
    cluster.tenant_may_go = True
    await sim.on("tenant").result()
    for process, leases in cluster.tenancies:
        cluster.reached["an activity's lease lost"] += process.lapsed
        assert sum(id not in (leases[0], None) for id in leases) <= 1, "it outlived its lease"


async def nothing_is_sent_or_spawned_after_a_stop(sim):
    async def effects():
        heard = await sim.rt.ref("listener").peek()
        return [message.value for message in heard], await sim.ids("chatter/")

    await sim.spawn(workload.idler, id="listener")
    await sim.spawn(workload.chatter, "listener", id="chatter")
    if sim.random.random() < 0.8:
        async for info in sim.rt.ref("listener").watch():
            if info.unread:
                break
    await order_to_stop(sim, "chatter")
    heard, spawned = await effects()
    with pytest.raises(perdure.ActorCancelled):
        await sim.on("chatter").result()
    await sim.pause(0.5)
    assert await effects() == (heard, spawned)
    assert heard == list(range(len(heard)))
    assert (await sim.on("chatter").history())[-1].kind in ("cancelled", "terminated")
    await together(stop(sim, "listener"), *(sim.on(id).result() for id in spawned))


async def queued_activities_never_start_after_a_cancel(sim):
    await sim.spawn(workload.crowd, "narrow", 12, id="queue")
    await sim.dawdle(0.6)
    await order_to_stop(sim, "queue", "cancel")
    with suppress(perdure.ActorCancelled):  # Unless the cancel came too late.
        await sim.on("queue").result()


async def a_delayed_actor_is_stopped_at_once(sim):
    await sim.spawn(workload.sequence, 1, id="delayed", delay=3600)
    await sim.dawdle(1)
    await stop(sim, "delayed")
    assert "delayed 0" not in sim.cluster.keys


async def an_ask_ends_with_its_actor(sim):
    async def ask(key):
        with pytest.raises(perdure.ActorEnded):
            await sim.on("deaf").ask("in", None, key=key)

    async def end():
        await sim.dawdle(1)
        await stop(sim, "deaf")

    await sim.spawn(workload.idler, id="deaf")
    await together(ask("once"), ask(None), end())


async def sends_made_together_keep_their_order(sim):
    await sim.spawn(workload.idler, id="inbox")
    ref, made, refused = sim.any_client().ref("inbox"), [], []

    async def send(number):
        message = sim.random.choice("aab"), number
        made.append(message)
        try:
            await ref.send(*message, key=sim.random.choice([None, None, str(number)]))
        except (perdure.StoreError, perdure.RuntimeClosed):
            refused.append(message)

    await together(*map(send, range(12)))
    stored = [(message.name, message.value) for message in await sim.on("inbox").peek()]
    assert stored == [message for message in made if message in stored or message not in refused]
    await stop(sim, "inbox")


async def flood(client, waves, after_wave=lambda number: None):
    """Each wave is so many sends in one commit that a worker holds its actors' turns back."""

    async def lane(sends):
        try:
            for number, (id, message) in enumerate(sends):
                await client.ref(id).send("in", message, key=message)
                after_wave(number)
        except (perdure.StoreError, perdure.RuntimeClosed) as error:
            return error

    for error in filter(None, await together(*map(lane, zip(*waves, strict=True)))):
        raise error


def wave(id, name):
    """Most are repeats of a key, because only a small turn is held."""
    return [(id, f"{name} {number % 4}") for number in range(16)]


async def each_was_tallied_once(sim, id, waves):
    async for info in sim.rt.ref(id).watch():
        if not info.unread:
            break
    assert await sim.on(id).kv() == {text: 1 for each in waves for to, text in each if to == id}
    await stop(sim, id)


async def held_turns_lose_no_mail(sim):
    waves = [wave("tally", name) for name in "abc"]
    await sim.spawn(workload.tally, id="tally")
    await sim.persist(lambda client: flood(client, waves))
    await each_was_tallied_once(sim, "tally", waves)


async def a_held_turn_is_stored_whatever_follows(sim):
    """Next come repeats that deliver nothing, or mail that its actor may get no time to read."""
    worker, random = sim.random.choice([*sim.cluster.workers]), sim.random
    client, first = perdure.Client(worker.host), wave("held", "a")
    second = random.choice([first, *[[("ahead", "b"), *wave("held", "b")[1:]]] * 3])
    waves = [first, second, *[second] * random.randrange(2)]
    evicts = random.random() < 0.6

    def after_wave(number):
        if number == 1 and second is not first:
            sim.storm.tick = 3000
            if evicts:
                worker.evict()

    for id in ("ahead", "held"):
        await client.spawn(workload.tally, id=id)
    await sim.rt.advance(0)
    await flood(client, waves, after_wave)
    await sim.rt.advance(0)
    sim.storm.tick = 0
    await sim.rt.advance(0.05)
    assert (await sim.rt.stats()).unread == 0
    for id in ("ahead", "held"):
        await each_was_tallied_once(sim, id, waves)


async def a_redrive_moves_each_letter_once(sim):
    await sim.spawn(workload.reader, None, id="second chance")
    await sim.spawn(workload.picky, id="picky")
    await sim.on("picky").send_many("in", ["a", "b", 1, "c"], key="once")
    assert await sim.on("picky").result() == 1
    await sim.dawdle(1)
    assert await sim.on("picky").redrive("second chance") in (0, 3)  # 0 after an uncertain commit.
    await sim.on("second chance").wait_for_kv("0002")
    await sim.on("second chance").send("in", STOP, key=STOP)
    assert await sim.on("second chance").result() == ["a", "b", "c"]
    assert await sim.on("picky").dead_letters() == []


async def a_delete_takes_only_what_matches(sim):
    def delete(*id, **filter):
        return sim.persist(lambda client: client.delete(*id, **filter))

    await together(
        sim.run_actor(workload.caller, id="bin/caller"),
        sim.run_actor(workload.napper, 0, id="bin/napper"),
        sim.run_actor(workload.napper, 0, id="binder"),
        sim.spawn(workload.picky, id="bin/picky"),
    )
    with pytest.raises(perdure.ActorRunning):
        await delete("bin/picky")
    assert await delete(prefix="bin/", dry_run=True) == 3
    assert await delete(prefix="bin/", older_than=3600) == 0
    assert await delete(prefix="bin/", status="cancelled") == 0
    await delete(prefix="bin/", name="caller")
    assert await sim.ids("bin") == ["bin/napper", "bin/picky", "binder"]
    assert await sim.ids("child of bin") == []
    for value in (1, 2):  # The id comes free, and so does the key.
        await sim.spawn(workload.picky, id="bin/picky")
        await sim.on("bin/picky").send("in", value, key="once")
        assert await sim.on("bin/picky").result() == value
        await delete(prefix="bin/")
        assert await sim.ids("bin") == ["binder"]


async def a_prune_takes_only_past_incarnations(sim):
    def prune(**filter):
        return sim.persist(lambda client: client.prune(prefix="old/", **filter))

    async def kept(id):
        return [bool(await sim.on(id).history(number)) for number in (1, 2, 3)]

    for id in ("old/roller", "older"):
        await sim.spawn(workload.roller, 2, id=id)
    async for info in sim.rt.ref("old/roller").watch():
        if info.incarnation == 3:
            break
    assert await prune(older_than=3600) == 0
    assert await prune(dry_run=True) >= 4
    assert await kept("old/roller") == [True, True, True]
    await prune()
    for id in ("old/roller", "older"):
        await sim.on(id).send("in", id, key="once")
        assert await sim.on(id).result() == id
    assert await kept("old/roller") == [False, False, True]
    assert await kept("older") == [True, True, True]


async def nothing_waits_once_all_is_well(sim):
    """The end of every run. Before it, the next heartbeat or poll hides a forgotten wake-up."""

    async def takes(seconds, work):
        began = sim.cluster.conductor.now
        await work
        took = (sim.cluster.conductor.now - began) / SECOND
        assert took <= seconds + 0.1, f"what needs {seconds} s took {took} s"

    async def ask_twice():
        await sim.spawn(workload.counter, id="last counter")
        assert [await sim.on("last counter").ask("next", None, key="k") for _ in "12"] == [1, 1]
        await stop(sim, "last counter")

    choices = [
        lambda: takes(0.2, sim.run_actor(workload.napper, 2, id="last")),
        lambda: takes(0.6, sim.run_actor(workload.crowd, "narrow", 3, id="last")),
        lambda: takes(0, sim.run_actor(workload.persistent, 1, id="last")),
        lambda: takes(0, ask_twice()),
    ]
    await sim.random.choice(choices)()
    await a_held_turn_is_stored_whatever_follows(sim)


# With the odds that a seed tells it.
STORIES = {
    messages_arrive_once_and_in_order: 0.5,
    each_ask_is_answered_once: 0.4,
    an_entity_takes_each_call_once: 0.3,
    children_and_activities_happen_once: 0.4,
    a_signal_beats_a_timer_only_if_it_came_first: 0.5,
    cancelling_cleans_up_once: 0.4,
    terminating_runs_no_code: 0.3,
    failures_arrive_as_themselves: 0.4,
    a_stall_loses_nothing: 0.3,
    poison_spares_its_neighbours: 0.1,
    limits_hold_across_workers: 0.3,
    a_failure_spends_one_attempt: 0.4,
    finished_work_is_not_repeated: 0.4,
    a_running_activity_is_stopped: 0.3,
    nothing_is_sent_or_spawned_after_a_stop: 0.4,
    queued_activities_never_start_after_a_cancel: 0.3,
    a_delayed_actor_is_stopped_at_once: 0.2,
    an_ask_ends_with_its_actor: 0.2,
    sends_made_together_keep_their_order: 0.3,
    held_turns_lose_no_mail: 0.3,
    a_redrive_moves_each_letter_once: 0.2,
    a_delete_takes_only_what_matches: 0.2,
    a_prune_takes_only_past_incarnations: 0.2,
    a_worker_that_lost_its_lease_stops_its_activities: 0.3,
    streams.every_reader_ends_with_the_same_items: 0.4,
    streams.a_loser_emits_nothing_more: 0.2,
    streams.a_payment_is_made_at_most_once: 0.3,
}
