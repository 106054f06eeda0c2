"""Workers whose PostgreSQL server goes away and comes back."""

import logging
import signal
import time
import traceback
from contextlib import closing

import pytest
from postgres_server import pgbouncer, schema_of
from psycopg.conninfo import conninfo_to_dict
from workers.fleet import FOR_EVER, Fleet
from workers.inside import here, note, wait_for

import perdure
from perdure.plugins.postgres import database as postgres_store

app = perdure.App()


@app.activity
async def gated(gate: str) -> str:
    note("gated")
    await wait_for(gate)
    return here()


@app.actor
async def order(ctx, gate: str) -> str:
    return await ctx.run(gated, gate)


@app.actor
async def orders(ctx, count: int) -> list[str]:
    return await ctx.gather(*(ctx.call(order, "go") for _ in range(count)))


def impatient():
    """Its commits fail at once in an outage, as anyone's do in a long one."""
    postgres_store.RECONNECT_SECONDS = 0


def test_a_restart_during_the_takeover_of_250_actors_strands_none(postgres_fleet, postgres_server):
    fleet = postgres_fleet
    killed = fleet.worker(app, lease=1, max_activities=250)
    ref = fleet.client.spawn(orders, 250)
    fleet.await_notes("gated", 250)
    killed.kill()
    # With room for a few at a time, the takeover is under way and cannot be over.
    heirs = [
        fleet.worker(app, max_activities=20, lease=1),
        fleet.worker(app, impatient, max_activities=20, lease=1),
    ]
    fleet.await_notes("gated", 251)
    postgres_server.stop(crash=True)
    fleet.open("go")
    postgres_server.start()
    results = ref.result()
    assert len(results) == 250 and set(results) <= {heir.name for heir in heirs}
    assert fleet.client.stats().actors["completed"] == 251


def test_a_result_made_in_an_outage_is_kept_until_it_can_be_stored(postgres_fleet, postgres_server):
    fleet = postgres_fleet
    worker = fleet.worker(app, impatient, lease=FOR_EVER)
    ref = fleet.client.spawn(order, "go")
    fleet.await_notes("gated")
    postgres_server.stop()
    try:
        fleet.open("go")
        fleet.until(lambda: worker.log.count("a commit failed") >= 2, "it has tried again")
    finally:
        postgres_server.start()
    assert (ref.result(), len(fleet.notes("gated"))) == (worker.name, 1)


@pytest.mark.deep
def test_an_outage_longer_than_the_lease_costs_no_worker_its_work(postgres_fleet, postgres_server):
    fleet = postgres_fleet
    workers = fleet.workers(3, app, lease=2, max_activities=1)
    refs = [fleet.client.spawn(order, "go") for _ in workers]
    fleet.await_notes("gated", 3)
    postgres_server.stop()
    time.sleep(2)
    postgres_server.start()
    back = time.time()
    fleet.until(lambda: min(fleet.leases().values()) > back + 2.6, "each has renewed twice")
    fleet.open("go")
    assert {ref.result() for ref in refs} == {worker.name for worker in workers}
    assert len(fleet.notes("gated")) == 3


@pytest.mark.deep
def test_a_worker_can_be_stopped_during_an_outage(postgres_fleet, postgres_server):
    fleet = postgres_fleet
    workers = fleet.workers(2, app, grace=0.05, lease=0.5)
    ref = fleet.client.spawn(order, "go")
    fleet.await_notes("gated")
    postgres_server.stop()
    try:
        for worker in workers:
            worker.signal(signal.SIGTERM)
        for worker in workers:
            worker.finish()
    finally:
        postgres_server.start()
    fleet.open("go")
    assert fleet.worker(app, lease=0.5).name == ref.result()


@pytest.mark.deep
def test_a_takeover_and_cut_connections_behind_pgbouncer(postgres_server, request, tmp_path):
    with pgbouncer(postgres_server) as pooler, pooler.fresh_store() as url:
        fleet = Fleet(url, tmp_path, request.module)
        with closing(fleet):
            killed = fleet.worker(app, lease=0.4)
            ref = fleet.client.spawn(orders, 10)
            fleet.await_notes("gated", 10)
            heir = fleet.worker(app, lease=0.4)
            assert postgres_server.cut_connections(schema_of(url)) > 0
            killed.kill()
            fleet.open("go")
            assert ref.result() == [heir.name] * 10


def test_a_password_reaches_no_log_and_no_error(
    postgres_server, postgres_url, fleet_at, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(postgres_store, "RECONNECT_SECONDS", 0)
    password = conninfo_to_dict(postgres_server.url).get("password", "s3cr3t")
    fleet = fleet_at(f"{postgres_url}&password={password}")
    worker = fleet.worker(app, impatient, retention=0)
    ref, errors = fleet.client.spawn(order, "go"), []
    fleet.await_notes("gated")
    unopened = perdure.connect_sync(fleet.url)
    postgres_server.stop()
    try:
        fleet.open("go")
        for call in (ref.info, ref.cancel, unopened.stats):
            with pytest.raises(perdure.StoreError) as caught:
                call()
            errors += traceback.format_exception(caught.value)
        fleet.until(lambda: "a commit failed" in worker.log, "the worker has logged the outage")
    finally:
        postgres_server.start()
    assert password not in "".join([*errors, caplog.text, worker.log, repr(ref), repr(unopened)])
