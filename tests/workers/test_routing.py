"""Which worker gets which work: tags, affinity, quotas, and the versions of a rolling deploy."""

import signal
import time
from itertools import accumulate

import anyio
import pytest
from psycopg.errors import DeadlockDetected
from workers.fleet import FOR_EVER, postgres_is_deep
from workers.inside import here, note, wait_for

import perdure
from perdure.plugins.postgres import database as postgres_store

app = perdure.App()
TWICE = perdure.Retry(attempts=2, delay=0.01)
RATE = 50


def fail_once():
    if perdure.current_activity().attempt == 1:
        raise OSError("the first attempt fails")


@app.activity(retry=TWICE)
async def anywhere(key: str = "") -> str:
    note("run", key=key)
    await anyio.sleep(0.01)
    fail_once()
    return here()


@app.activity(retry=TWICE, tag="gpu")
async def on_a_gpu() -> str:
    note("run", key="gpu")
    fail_once()
    return here()


@app.activity(retry=TWICE, concurrency=3)
async def limited():
    note("run", change=1)
    await wait_for("go")
    await anyio.sleep(0.005)
    note("run", change=-1)
    fail_once()


@app.activity(retry=TWICE, rate=RATE)
async def paced():
    note("run")
    await wait_for("go")
    fail_once()


@app.actor
async def retagged(ctx, tag: str) -> str:
    return await ctx.run(anywhere.options(tag=tag), tag)


@app.actor
async def pinned(ctx, key: str) -> list[str]:
    activity = anywhere.options(affinity=key)
    return await ctx.gather(ctx.run(activity, key), ctx.run(activity, key))


def runners(fleet, **fields):
    return {run["by"] for run in fleet.notes("run", **fields)}


def awaits_a_worker(ref):
    return [wait.name for wait in ref.info().waiting_for if wait.kind == "worker"]


def test_only_a_worker_with_the_tag_takes_any_attempt(fleet):
    fleet.worker(app)
    disk = fleet.worker(app, tags=["disk"])
    refs = [fleet.client.spawn(on_a_gpu) for _ in range(3)]
    for ref in refs:
        fleet.until(lambda ref=ref: awaits_a_worker(ref) == ["on_a_gpu (tag gpu)"], "it waits")
    assert fleet.client.spawn(retagged, "disk").result() == disk.name
    gpu = fleet.worker(app, tags=["gpu"])
    assert [ref.result() for ref in refs] == [gpu.name] * 3
    assert (runners(fleet, key="gpu"), runners(fleet, key="disk")) == ({gpu.name}, {disk.name})


@pytest.mark.parametrize("how", ["kill", pytest.param("stop", marks=pytest.mark.deep)])
@postgres_is_deep
def test_an_affinity_key_stays_with_one_worker_until_it_goes(fleet, how):
    lease = 1 if how == "kill" and not fleet.is_sqlite else FOR_EVER
    workers = fleet.workers(3, app, max_activities=1, lease=lease)
    for ref in [fleet.client.spawn(pinned, key) for key in "abc" * 3]:
        ref.result()
    assert len(fleet.notes("run")) == 9 * 2 * 2
    assert [len(runners(fleet, key=key)) for key in "abc"] == [1, 1, 1]
    [holder] = (worker for worker in workers if worker.name in runners(fleet, key="a"))
    getattr(holder, how)()
    refs = [fleet.client.spawn(pinned, "a") for _ in range(3)]
    [successor] = {name for ref in refs for name in ref.result()}
    assert successor != holder.name


def noting_deadlocks():
    is_conflict = postgres_store._is_conflict

    def noted(error):
        note("conflict", sqlstate=error.sqlstate)
        return is_conflict(error)

    postgres_store._is_conflict = noted


def test_workers_that_meet_each_others_affinity_keys_do_not_deadlock(postgres_fleet):
    """A deadlock is retried, but only once the server has let it last for a second."""
    fleet = postgres_fleet
    fleet.workers(3, app, noting_deadlocks, max_activities=1, lease=FOR_EVER)
    for ref in [fleet.client.spawn(pinned, key) for key in "abc" * 10]:
        ref.result()
    assert fleet.notes("conflict", sqlstate=DeadlockDetected.sqlstate) == []


def test_concurrency_holds_across_workers_and_retries(fleet):
    fleet.workers(3, app, max_activities=2, lease=FOR_EVER)
    refs = [fleet.client.spawn(limited) for _ in range(15)]
    fleet.await_notes("run", 3)
    fleet.open("go")
    for ref in refs:
        ref.result()
    changes = [run["change"] for run in fleet.notes("run")]
    assert (len(changes), max(accumulate(changes))) == (15 * 2 * 2, 3)
    assert len(runners(fleet)) > 1


@postgres_is_deep
def test_a_dead_workers_share_of_the_concurrency_comes_free(fleet):
    dead = fleet.worker(app, lease=0.3)
    refs = [fleet.client.spawn(limited) for _ in range(4)]
    fleet.await_notes("run", 3)
    dead.kill()
    fleet.open("go")
    fleet.worker(app, lease=1)
    assert [ref.result() for ref in refs] == [None] * 4


def test_rate_holds_across_workers_and_retries(fleet):
    fleet.workers(3, app, max_activities=1, lease=FOR_EVER)
    began = time.monotonic()
    refs = [fleet.client.spawn(paced) for _ in range(12)]
    fleet.await_notes("run", 3)
    opened = time.monotonic()
    fleet.open("go")
    for ref in refs:
        ref.result()
    starts = sorted(run["time"] for run in fleet.notes("run"))
    assert (len(starts), len(runners(fleet))) == (24, 3)
    # Lower bounds only, which a slow machine cannot break.
    for since, later in ((began, starts), (opened, starts[3:])):
        assert all(start >= since + (n - 1) / RATE for n, start in enumerate(later))


old, new, newest_only = perdure.App(), perdure.App(), perdure.App()


@old.actor(name="till")
async def till_1(ctx):
    while (request := await ctx.receive_request("ask")).value != "continue":
        request.reply("version 1")
    request.reply("continuing")
    ctx.continue_as_new()


@newest_only.actor(name="till", version=2)
async def till_2(ctx):
    while True:
        (await ctx.receive_request("ask")).reply(await ctx.run(greeting))


@newest_only.activity
async def greeting() -> str:
    return "version 2"


new.include(old)
new.include(newest_only)


def test_a_worker_takes_only_the_names_and_versions_that_it_has(fleet):
    client = fleet.client
    first = fleet.worker(old, lease=FOR_EVER)
    early = client.spawn("till", id="early")
    assert early.ask("ask", None) == "version 1"
    late, unknown = client.spawn(till_2, id="late"), client.spawn(greeting, id="unknown")
    fleet.until(lambda: awaits_a_worker(late) == ["till v2"], "it waits for newer code")
    assert awaits_a_worker(unknown) == ["greeting"]

    second = fleet.worker(newest_only, lease=FOR_EVER)
    assert late.ask("ask", None) == unknown.result() == "version 2"
    first.stop()
    early.send("ask", None)
    assert late.ask("ask", None) == "version 2"
    assert (awaits_a_worker(early), early.info().unread) == (["till v1"], 1)
    assert fleet.run_by(first) == {"early"}
    assert "early" not in fleet.run_by(second)


def test_a_rolling_deploy_answers_every_request_and_upgrades_at_continue_as_new(fleet):
    outgoing = fleet.workers(2, old, lease=FOR_EVER)
    refs = [fleet.client.spawn("till") for _ in range(4)]

    def answers(question=None):
        return {ref.ask("ask", question) for ref in refs}

    assert answers() == {"version 1"}
    for worker in outgoing:
        bridge = fleet.worker(new, lease=FOR_EVER)
        worker.signal(signal.SIGTERM)
        assert answers() == {"version 1"}
        worker.finish()
    assert answers("continue") == {"continuing"}
    assert answers() == {"version 2"}
    bridge.stop()
    assert answers() == {"version 2"}
    assert not list(fleet.client.list(name="till", version=1))
