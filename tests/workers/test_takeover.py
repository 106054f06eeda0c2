"""When PostgreSQL's view of a worker's connections shortens its lease, and when it must not."""

import signal
import time
from contextlib import closing

import psycopg
import pytest
from postgres_server import pgbouncer, schema_of, standby_of
from workers.fleet import FOR_EVER, Fleet
from workers.inside import here, note, wait_for

import perdure

app = perdure.App()


@app.activity
async def gated() -> str:
    note("gated")
    await wait_for("go")
    return here()


def busy_worker(fleet, **options):
    """A worker, the id of its lease, and an activity that it is running."""
    worker = fleet.worker(app, **options)
    [lease] = fleet.leases()
    running = fleet.client.spawn(gated)
    fleet.await_notes("gated")
    return worker, lease, running


def left_after_others_look(fleet, lease):
    """Seconds of the lease that remain once another worker has joined, and has renewed its own."""
    before = fleet.leases()
    fleet.worker(app, lease=0.4)
    [(other, joined)] = (each for each in fleet.leases().items() if each[0] not in before)
    fleet.until(lambda: fleet.leases()[other] > joined, "the other worker has renewed")
    return fleet.leases()[lease] - time.time()


def is_whole(left):
    return left > FOR_EVER / 2


def backends(fleet, lease):
    holders = f"""SELECT pid FROM pg_locks, workers WHERE id = '{lease}' AND locktype = 'advisory'
        AND classid::bigint = lock_key >> 32 AND objid::bigint = lock_key % 4294967296"""
    return [pid for (pid,) in fleet.sql(holders)]


@pytest.mark.parametrize("heir_starts", ["before", "after"])
def test_a_killed_workers_work_resumes_before_its_lease_is_over(postgres_fleet, heir_starts):
    fleet = postgres_fleet
    killed, lease, running = busy_worker(fleet)
    heir = fleet.worker(app, lease=0.4) if heir_starts == "before" else None
    expires = fleet.leases()[lease]
    killed.kill()
    heir = heir or fleet.worker(app, lease=0.4)
    fleet.await_notes("gated", by=heir.name)
    assert time.time() < expires
    fleet.open("go")
    assert running.result() == heir.name


def test_a_worker_that_reconnects_gets_its_lease_back_and_says_nothing(postgres_fleet):
    fleet = postgres_fleet
    worker, lease, running = busy_worker(fleet, lease=FOR_EVER)
    for _ in range(2):
        fleet.suspend(worker)
        for pid in backends(fleet, lease):
            fleet.sql(f"SELECT pg_terminate_backend({pid}, 30000)")
        assert FOR_EVER / 6 < left_after_others_look(fleet, lease) < FOR_EVER / 5
        worker.signal(signal.SIGCONT)
        fleet.until(lambda: is_whole(fleet.leases()[lease] - time.time()), "it has renewed")
    fleet.open("go")
    assert (running.result(), len(fleet.notes("gated"))) == (worker.name, 1)
    assert "WARNING" not in worker.log and "ERROR" not in worker.log


def test_a_suspended_worker_keeps_its_lease_while_it_has_any_connection(postgres_fleet):
    fleet = postgres_fleet
    worker, lease, _ = busy_worker(fleet, lease=FOR_EVER)
    fleet.suspend(worker)
    _, *others = backends(fleet, lease)
    for pid in others:
        fleet.sql(f"SELECT pg_terminate_backend({pid}, 30000)")
    assert others and is_whole(left_after_others_look(fleet, lease))


@pytest.mark.parametrize("fault", ["restart", "crash", "crash of a backend"])
def test_a_worker_that_is_slow_to_return_to_a_restarted_server_keeps_its_lease(
    postgres_fleet, postgres_server, fault
):
    fleet = postgres_fleet
    worker, lease, _ = busy_worker(fleet, lease=FOR_EVER)
    fleet.suspend(worker)

    def has_recovered():
        try:
            return not backends(fleet, lease)
        except psycopg.OperationalError:
            return False

    if fault == "crash of a backend":
        postgres_server.crash_backend(backends(fleet, lease)[0])
    else:
        postgres_server.restart(crash=fault == "crash")
    fleet.until(has_recovered, "the server is back")
    assert is_whole(left_after_others_look(fleet, lease))
    expires = fleet.leases()[lease]
    worker.signal(signal.SIGCONT)
    fleet.until(lambda: fleet.leases()[lease] > expires, "it has renewed")
    worker.kill()
    fleet.until(lambda: fleet.leases()[lease] < expires, "its death is noticed on this server")


def test_a_worker_that_has_yet_to_find_the_new_primary_keeps_its_lease(
    postgres_fleet, postgres_server, request, tmp_path_factory
):
    _, lease, _ = busy_worker(postgres_fleet, lease=FOR_EVER)
    with standby_of(postgres_server) as standby:
        standby.sql("SELECT pg_promote()")
        url = standby.store_url(schema_of(postgres_fleet.url))
        with closing(Fleet(url, tmp_path_factory.mktemp("promoted"), request.module)) as fleet:
            assert is_whole(left_after_others_look(fleet, lease))


def test_behind_pgbouncer_only_the_lease_tells(postgres_server, request, tmp_path):
    with pgbouncer(postgres_server) as pooler, pooler.fresh_store() as url:
        fleet = Fleet(postgres_server.store_url(schema_of(url)), tmp_path, request.module)
        with closing(fleet):
            direct, fleet.url = fleet.url, url
            killed = fleet.worker(app, lease=FOR_EVER)
            fleet.url = direct
            [lease] = fleet.leases()
            fleet.suspend(killed)  # PgBouncer closes a connection whose client dies while using it.
            held = """SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid)
                WHERE locktype = 'advisory' AND application_name = %s"""
            assert postgres_server.sql(held, [schema_of(url)]) == []
            assert postgres_server.cut_connections(schema_of(url)) > 0
            killed.kill()
            assert is_whole(left_after_others_look(fleet, lease))
