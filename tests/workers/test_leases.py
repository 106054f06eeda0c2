"""Who keeps a lease and who loses it, and what becomes of work that never lets go."""

import signal
import time

import anyio
import pytest
from workers.fleet import postgres_is_deep
from workers.inside import block_until, here, is_open, note, wait_for

import perdure
from perdure.journal import writes
from perdure.journal.rows import POISON_AT

app = perdure.App()


@app.activity
async def gated(gate: str) -> str:
    note("gated")
    try:
        await wait_for(gate)
    except anyio.get_cancelled_exc_class():
        note("cancelled")
        raise
    return here()


@app.activity
async def block_the_loop() -> str:
    note("blocking")
    block_until("go")
    return here()


@app.activity
async def kill_the_worker():
    note("attempt")
    signal.raise_signal(signal.SIGKILL)


@app.actor
async def counter(ctx):
    for count in range(1, 10**9):
        (await ctx.receive_request("count")).reply(count)


@app.actor
async def neighbour(ctx) -> str:
    """It always has something to do, so each crash counts against it too."""
    while await ctx.try_receive("stop") is None:
        await ctx.sleep(0.05)
    return "spared"


@app.actor
async def culprit(ctx, how: str, lease: float):
    await ctx.receive("start")
    note("attempt")
    if how == "python loop":
        while True:
            pass
    time.sleep(2 * lease if how == "slow call" else 3600)


@app.actor
async def stuck_once(ctx) -> str:
    if not is_open("unstuck"):
        note("attempt")
        time.sleep(3600)
    return "taken over"


def lost_its_lease(worker):
    return "lease ran out" in worker.log


@postgres_is_deep
def test_a_blocked_host_loop_keeps_its_lease(fleet):
    blocked = fleet.worker(app, lease=0.6)
    running = fleet.client.spawn(block_the_loop)
    fleet.await_notes("blocking")
    [(lease, expires)] = fleet.leases().items()
    fleet.worker(app, lease=0.6)
    fleet.until(lambda: fleet.leases()[lease] > expires + 1, "it has renewed well past its lease")
    fleet.open("go")
    assert (running.result(), len(fleet.notes("blocking"))) == (blocked.name, 1)
    assert not lost_its_lease(blocked)


@postgres_is_deep
def test_a_lease_is_not_born_expired(fleet):
    """Nor does a worker take the work of one that was only held up by the same lock."""
    holder = fleet.worker(app, lease=1)
    running = fleet.client.spawn(gated, "go")
    fleet.await_notes("gated")
    with fleet.write_lock():
        earlier = fleet.leases()
        joiner = fleet.start(app, lease=1)
        time.sleep(1.1)  # The outage, which outlasts the lease.
        released = time.time()
    fleet.await_ready(joiner)
    [expires] = (expires for id, expires in fleet.leases().items() if id not in earlier)
    assert expires >= released + 1
    fleet.until(lambda: min(fleet.leases().values()) > released + 1.3, "both have renewed twice")
    fleet.open("go")
    assert (running.result(), len(fleet.notes("gated"))) == (holder.name, 1)


@postgres_is_deep
def test_after_an_outage_a_worker_has_a_whole_beat_in_which_to_renew(fleet):
    late = fleet.worker(app, lease=1)
    [lease] = fleet.leases()
    fleet.worker(app, lease=2)  # It renews, and looks at the others, twice a second.
    fleet.suspend(late)
    with fleet.write_lock():
        time.sleep(1.1)  # The outage, which outlasts the lease.
        released = time.time()
    fleet.until(lambda: lease not in fleet.leases(), "it is given up for dead")
    assert time.time() > released + 0.5


@postgres_is_deep
def test_g9_a_worker_stopped_past_its_lease_gives_way_and_starts_afresh(fleet):
    stopped = fleet.worker(app, lease=0.4)
    actor, running = fleet.client.spawn(counter), fleet.client.spawn(gated, "go")
    assert actor.ask("count", None) == 1
    fleet.await_notes("gated")
    other = fleet.worker(app, lease=1)
    fleet.suspend(stopped)
    assert actor.ask("count", None) == 2
    fleet.await_notes("gated", by=other.name)
    stopped.signal(signal.SIGCONT)
    fleet.await_notes("cancelled", by=stopped.name)
    fleet.open("go")
    assert running.result() == other.name and lost_its_lease(stopped)
    other.stop()
    assert actor.ask("count", None) == 3


class LostAnswers:
    """A renewal that has news is stored, and its worker hears only that it may have been."""

    @perdure.hookimpl(wrapper=True)
    def perdure_open_store(self):
        store = yield
        commit = store.commit

        def lose_the_answer(worker, batch):
            receipt = commit(worker, batch)
            if isinstance(batch[0], writes.Beat) and receipt.notices:
                raise perdure.StoreError("the connection broke", uncertain=True)
            return receipt

        store.commit = lose_the_answer
        return store


def losing_answers():
    return {"plugins": [LostAnswers()]}


@postgres_is_deep
def test_news_that_came_with_an_uncertain_renewal_is_not_lost(fleet):
    fleet.worker(app, losing_answers, lease=1, max_activities=0)
    ref = fleet.client.spawn(gated, "never")
    fleet.until(ref.activities, "the first worker has the actor")
    stopped = fleet.worker(app, lease=0.5)
    fleet.await_notes("gated")
    fleet.suspend(stopped)
    ref.cancel()  # It waits for the activity, which ends when a renewal frees the other's work.
    with pytest.raises(perdure.ActorCancelled):
        ref.result(timeout=30)


def require_poisoned(fleet, ref, neighbours):
    with pytest.raises(perdure.ActorFailed, match="Poisoned"):
        ref.result()
    # A slow machine can cost a lease, and so an attempt, before the culprit has begun it.
    assert 2 <= len(fleet.notes("attempt")) <= POISON_AT
    for each in neighbours:
        each.send("stop", True)
    assert [each.result() for each in neighbours] == ["spared"] * len(neighbours)


@postgres_is_deep
@pytest.mark.parametrize("how", ["python loop", pytest.param("slow call", marks=pytest.mark.deep)])
def test_g11_a_step_that_always_outlives_the_lease_is_poisoned(fleet, how):
    workers = fleet.workers(2, app, lease=0.12)
    neighbours = [fleet.client.spawn(neighbour) for _ in range(3)]
    ref = fleet.client.spawn(culprit, how, 0.12, send=("start", None))
    require_poisoned(fleet, ref, neighbours)
    assert any("for longer than the lease" in worker.log for worker in workers)


@postgres_is_deep
def test_a_step_that_cannot_be_interrupted_is_taken_over_with_its_neighbours(fleet):
    fleet.worker(app, lease=0.2)
    actor = fleet.client.spawn(counter)
    assert actor.ask("count", None) == 1
    ref = fleet.client.spawn(stuck_once)
    fleet.await_notes("attempt")
    fleet.open("unstuck")
    fleet.worker(app, lease=0.4)
    assert (ref.result(), actor.ask("count", None)) == ("taken over", 2)


def replace_casualties(fleet, ref, lease):
    """Start a worker for each that hangs or dies, as a supervisor would, until the actor ends."""
    while ref.info().status == "running":
        attempts = len(fleet.notes("attempt"))
        fleet.start(app, lease=lease)
        fleet.until(
            lambda n=attempts: len(fleet.notes("attempt")) > n or ref.info().status != "running",
            "it is tried again or given up",
        )


@pytest.mark.deep
def test_g11_a_step_that_hangs_every_worker_is_poisoned(fleet):
    neighbours = [fleet.client.spawn(neighbour) for _ in range(3)]
    ref = fleet.client.spawn(culprit, "blocking call", 0.2, send=("start", None))
    replace_casualties(fleet, ref, lease=0.2)
    require_poisoned(fleet, ref, neighbours)


@pytest.mark.deep
def test_g11_an_activity_that_kills_every_worker_is_poisoned(fleet):
    neighbours = [fleet.client.spawn(neighbour) for _ in range(3)]
    ref = fleet.client.spawn(kill_the_worker)
    replace_casualties(fleet, ref, lease=0.12)
    require_poisoned(fleet, ref, neighbours)
