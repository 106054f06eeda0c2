"""The statements of streams and steps, counted and read from query plans."""

import pytest
from postgres_server import schema_of
from store_tools import rig_at
from stores.test_costs import WRITES, Spy, postgres_scans, sqlite_scans

from perdure.journal import writes as w
from perdure.journal.progress import Begin, Restore, SaveStep
from perdure.testing.conformance.progress import emit, items, next_attempt, record, running_job


@pytest.fixture
def rig(store_url):
    with rig_at(store_url) as rig:
        yield rig


def use_everything(rig):
    job, store = running_job(rig), rig.a.store
    uid, address = job.address.uid, job.address
    rig.a.turn("x", emit(b"1"), emit(b"2"), emit(b"", "closed"))
    rig.a.do(record(job, 1, items(b"1"), *[items(b"2", "a")] * 2, SaveStep("a", "a", b"")))
    job = next_attempt(rig, job)
    rig.a.do(record(job, 2, Begin(), Restore("a"), SaveStep("b", "b", b"")))
    store.stream("x", "s", 0), store.streams(uid, "", 9), store.growth(uid, 1)
    store.steps(address, "a"), store.step_keys(address, 9)
    rig.a.do(w.Prune(uid, 2**62))
    rig.a.do(w.Finish(address, job.claim, w.OK, b""))
    rig.a.end("x")
    rig.a.do(w.Delete("x"))


@pytest.mark.parametrize("rows", [1, 2000])
def test_every_statement_uses_an_index_whatever_the_statistics(
    request, rig, store_url, monkeypatch, rows
):
    job, store = running_job(rig, "full"), rig.a.store
    entries = [(items(b"1", str(n)), SaveStep(str(n), str(n), b"")) for n in range(rows)]
    rig.a.do(record(job, 1, *(entry for pair in entries for entry in pair)))
    spy = Spy(store, monkeypatch)
    if spy.is_postgres:
        server, schema = request.getfixturevalue("postgres_server"), schema_of(store_url)
        server.sql(f"VACUUM ANALYZE {schema}.stream_items, {schema}.streams, {schema}.steps")
    use_everything(rig)
    ours = {sql: params for sql, params in spy.statements if "stream" in sql or "steps" in sql}
    assert len(ours) >= 16
    find = postgres_scans if spy.is_postgres else sqlite_scans
    assert {sql: found for sql, params in ours.items() if (found := find(store, sql, params))} == {}


def test_a_commit_of_many_jobs_items_and_steps_takes_a_few_statements(rig, monkeypatch):
    jobs = [running_job(rig, str(n)) for n in range(16)]
    writes = [record(job, 1, items(b"1"), SaveStep("k", "k", b"")) for job in jobs]
    spy = Spy(rig.a.store, monkeypatch)
    written = sum(verb in WRITES for verb in spy.verbs(rig.a, *writes))
    assert (written, spy.trips) == ((5, 1) if spy.is_postgres else (4, 0))
