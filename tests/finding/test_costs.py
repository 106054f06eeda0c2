"""What listing costs, read from query plans and counted in SQLite's steps."""

from dataclasses import replace
from itertools import product

import pytest
from postgres_server import schema_of
from store_tools import rig_at
from stores.test_costs import Spy, postgres_scans, sqlite_scans

from perdure.journal import writes as w
from perdure.journal.rows import Filter
from perdure.plugins.sql import listing
from perdure.testing.conformance.endings import call

FILTERS = [
    Filter(),
    Filter(contains="É", name="other"),
    Filter(prefix="actor"),
    Filter(labels={"all": "1"}),
    Filter(labels={"all": "1", "own": "7"}),
    Filter(labels={"all": "1"}, statuses=("running", "failed")),
    Filter(statuses=("running",)),
    Filter(statuses=("failed",)),
    Filter(parent=1),
    Filter(parent=1, statuses=("running",), labels={"all": "1"}),
]


@pytest.fixture(autouse=True)
def _small_is_few(monkeypatch):
    monkeypatch.setattr(listing, "_FEW", 5)
    monkeypatch.setattr(listing, "_MANY", 50)


def grow(rig, numbers):
    """For each number an actor with labels, and a child of the first actor."""
    labels = ({"all": "1", "own": str(number)} for number in numbers)
    rig.a.claiming(*(w.Spawn(f"actor {each['own']}", "actor", b"", labels=each) for each in labels))
    rig.a.turn("actor 0", *(call(number + 1, f"child {number}") for number in numbers))


def searches():
    for filter, start, backwards in product(FILTERS, ("actor 5", 150), (False, True)):
        yield replace(filter.starting(start), limit=5, backwards=backwards)


def test_every_statement_uses_an_index(request, store_url, monkeypatch):
    with rig_at(store_url) as rig:
        grow(rig, range(300))
        store = rig.a.store
        spy = Spy(store, monkeypatch)
        if spy.is_postgres:
            server, schema = request.getfixturevalue("postgres_server"), schema_of(store_url)
            server.sql(f"VACUUM ANALYZE {schema}.actors, {schema}.labels")
        else:  # Its own rollback would replace the `run` that the spy has wrapped.
            reader = store.database.reader
            monkeypatch.setattr(reader, "rollback", reader.connection.rollback)
        for filter in searches():
            store.search(filter, 20), store.count(filter, 20)
        rig.a.commit(w.Terminate("actor 7", b"end", b""), w.Delete("actor 7"))
        verbs = ("SELECT", "DELETE")
        statements = {sql: params for sql, params in spy.statements if sql.split()[0] in verbs}
        assert len(statements) > 60
        find = postgres_scans if spy.is_postgres else sqlite_scans
        scans = {sql: find(store, sql, params) for sql, params in statements.items()}
    assert {sql: found for sql, found in scans.items() if found} == {}


def test_no_read_takes_longer_in_a_larger_store(tmp_path):
    def costs():
        for filter in searches():
            steps = []
            connection.set_progress_handler(lambda steps=steps: steps.append(1), 10)
            rig.store.search(filter, 20), rig.store.count(filter, 20)
            yield len(steps)

    with rig_at(tmp_path / "store.db") as rig:
        connection = rig.store.database.reader.connection
        grow(rig, range(200))
        small = [*costs()]
        grow(rig, range(200, 2000))
        large = [*costs()]
    assert min(small) > 0
    assert [f for f, a, b in zip(searches(), small, large, strict=True) if b > 2 * a + 50] == []
