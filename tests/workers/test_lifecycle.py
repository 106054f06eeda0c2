"""Workers starting, sharing work, stopping and being killed."""

import signal
import subprocess
import sys
from collections import Counter

import pytest
from workers.fleet import FOR_EVER, postgres_is_deep
from workers.inside import block_until, here, note, wait_for

import perdure

app = perdure.App()


@app.activity
async def job(number: int) -> int:
    note("job", number=number)
    await wait_for("jobs")
    return number


@app.activity
async def gated(gate: str) -> str:
    note("gated")
    await wait_for(gate)
    return here()


@app.actor
async def counter(ctx):
    for count in range(1, 10**9):
        (await ctx.receive_request("count")).reply(count)


@app.actor
async def ticker(ctx):
    while not ctx.should_continue:
        await ctx.sleep(0.04)
    ctx.continue_as_new()


def at_the_gate():
    note("waiting")
    block_until("start")


async def spawn_jobs(url, count):
    async with perdure.connect(url) as client:
        for number in range(count):
            await client.spawn(job, number, id=f"{here()}-{number}")


def test_workers_and_clients_may_all_be_the_first_to_open_a_store(fleet):
    workers = [fleet.start(app, at_the_gate) for _ in range(3)]
    clients = [fleet.start(spawn_jobs, at_the_gate, count=2) for _ in range(2)]
    fleet.await_notes("waiting", 5)
    fleet.open("jobs")
    fleet.open("start")
    for client in clients:
        client.finish()
        assert [fleet.client.ref(f"{client.name}-{n}").result() for n in range(2)] == [0, 1]
    fleet.await_notes("ready", 3)
    assert fleet.client.stats().workers == 3
    assert not any("ERROR" in worker.log for worker in workers)


@app.actor
async def fan_out(ctx, count: int) -> int:
    return sum(await ctx.gather(*(ctx.run(job, number) for number in range(count))))


def test_two_workers_on_a_new_store_run_1000_jobs_exactly_once(fleet):
    workers = fleet.workers(2, app, max_activities=10, lease=FOR_EVER)
    ref = fleet.client.spawn(fan_out, 1000)
    fleet.await_notes("job", 20)
    fleet.open("jobs")
    assert ref.result() == sum(range(1000))
    runs = fleet.notes("job")
    assert sorted(run["number"] for run in runs) == list(range(1000))
    assert {run["by"] for run in runs} == {worker.name for worker in workers}


@postgres_is_deep
def test_a_third_party_with_the_write_lock_causes_delay_and_no_failure(fleet):
    workers = fleet.workers(2, app, lease=FOR_EVER)
    running = [fleet.client.spawn(gated, "go") for _ in range(10)]
    fleet.await_notes("gated", 10)
    with fleet.write_lock():
        fleet.open("go")
        fleet.open("jobs")
        sender = fleet.start(spawn_jobs, count=10)
        sender.process.join(0.5)
        assert sender.process.is_alive()
        assert {ref.info().status for ref in running} == {"running"}
    sender.finish()
    fleet.until(lambda: fleet.client.stats().actors["completed"] == 20, "all have finished")
    assert (len(fleet.notes("gated")), len(fleet.notes("job"))) == (10, 10)
    assert not any("ERROR" in member.log for member in (*workers, sender))


def test_after_a_kill_a_restart_resumes(fleet):
    """SQLite sees that the process is gone. PostgreSQL has only the lease to go by."""
    lease = FOR_EVER if fleet.is_sqlite else 0.5
    killed = fleet.worker(app, lease=lease)
    actor, running = fleet.client.spawn(counter), fleet.client.spawn(gated, "go")
    assert actor.ask("count", None) == 1
    fleet.await_notes("gated")
    killed.kill()
    fleet.open("go")
    restarted = fleet.worker(app, lease=lease)
    assert actor.ask("count", None) == 2
    assert running.result() == restarted.name
    assert fleet.client.stats().workers == 1


@postgres_is_deep
def test_a_new_worker_gets_a_share_of_the_busy_actors(fleet):
    def shares():
        return sorted(Counter(fleet.sql("SELECT owner FROM actors WHERE owner <> ''")).values())

    fleet.worker(app, lease=1)
    for _ in range(12):
        fleet.client.spawn(ticker)
    fleet.until(lambda: shares() == [12], "the first worker has them all")
    newcomers = fleet.workers(2, app, lease=1)
    fleet.until(lambda: len(now := shares()) == 3 and now[0] >= 3, "each has about a third")
    fleet.until(lambda: all(map(fleet.run_by, newcomers)), "the new workers run theirs")


def test_activities_that_do_not_fit_one_worker_go_to_the_others(fleet):
    workers = fleet.workers(3, app, max_activities=2, lease=FOR_EVER)
    refs = [fleet.client.spawn(gated, "go") for _ in range(6)]
    fleet.await_notes("gated", 6)
    fleet.open("go")
    assert Counter(ref.result() for ref in refs) == {worker.name: 2 for worker in workers}


def test_a_graceful_stop_hands_over_actors_at_once_and_finishes_its_activities(fleet):
    leaving = fleet.worker(app, lease=FOR_EVER, grace=FOR_EVER)
    actor, running = fleet.client.spawn(counter), fleet.client.spawn(gated, "go")
    assert actor.ask("count", None) == 1
    fleet.await_notes("gated")
    staying = fleet.worker(app, lease=FOR_EVER)
    leaving.signal(signal.SIGTERM)
    fleet.until(lambda: actor.ask("count", None) and actor.id in fleet.run_by(staying), "it moves")
    assert leaving.process.is_alive()
    fleet.open("go")
    leaving.finish()
    assert (running.result(), len(fleet.notes("gated"))) == (leaving.name, 1)
    assert fleet.client.stats().workers == 1


def test_an_activity_that_outlasts_the_grace_moves_at_once_and_is_not_suspect(fleet):
    leaving = fleet.worker(app, lease=FOR_EVER, grace=0.05)
    running = fleet.client.spawn(gated, "go")
    fleet.await_notes("gated")
    staying = fleet.worker(app, lease=FOR_EVER)
    leaving.stop()
    fleet.await_notes("gated", by=staying.name)
    assert fleet.sql("SELECT attempt, crashes FROM jobs") == [(1, 0)]
    fleet.open("go")
    assert running.result() == staying.name


def test_an_idle_worker_exits_without_using_its_grace(fleet):
    for worker in fleet.workers(2, app, grace=FOR_EVER):
        fleet.client.spawn(counter).ask("count", None)
        worker.stop()
    assert fleet.leases() == {}


INTERRUPTED = """
import sys, time, anyio, perdure

app = perdure.App()

@app.activity(name="gated")
def stuck(gate: str) -> str:
    print("stuck", flush=True)
    time.sleep(3600)

@app.actor
async def sleeper(ctx):
    ctx.kv["asleep"] = True
    return await ctx.race(ctx.sleep(86_400), ctx.receive("wake"))

async def main():
    async with app.open(sys.argv[1], lease=3600, grace=0.1) as runtime:
        await (await runtime.spawn(sleeper, id="sleeper")).wait_for_kv("asleep")
        await runtime.spawn(stuck, "go", id="stuck")
        await runtime.serve()

anyio.run(main, backend=sys.argv[2])
"""


@app.actor
async def sleeper(ctx):
    ctx.kv["asleep"] = True
    return await ctx.race(ctx.sleep(86_400), ctx.receive("wake"))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@postgres_is_deep
def test_sigint_ends_a_program_with_a_long_timer_and_a_stuck_thread(fleet, backend):
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED, fleet.url, backend],
        cwd=fleet.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as program:
        try:
            assert program.stdout.readline() == "stuck\n"
            program.send_signal(signal.SIGINT)
            _, errors = program.communicate(timeout=60)
        finally:
            program.kill()
    assert program.returncode == -signal.SIGINT and "crashed" not in errors, errors
    assert fleet.leases() == {}

    fleet.open("go")
    successor = fleet.worker(app)
    fleet.client.ref("sleeper").send("wake", "now")
    assert fleet.client.ref("sleeper").result() == [1, "now"]
    assert fleet.client.ref("stuck").result() == successor.name
