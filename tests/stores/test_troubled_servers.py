"""PostgreSQL servers that are silent, slow, or standbys."""

import pytest
from postgres_server import pgbouncer, schema_of, standby_of, wait_until
from psycopg.conninfo import conninfo_to_dict
from store_tools import in_thread, open_store

import perdure
from perdure.journal import writes as w
from perdure.journal.errors import StoreError
from perdure.plugins.postgres import database as postgres_store
from perdure.plugins.postgres import session
from perdure.testing.conformance.rig import Party, message

PATIENCE = 20


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(session, "SILENCE_SECONDS", 0.1, raising=False)
    monkeypatch.setattr(postgres_store, "RECONNECT_SECONDS", 1)


@pytest.fixture
def store(postgres_url, impatient):
    with open_store(f"{postgres_url}&connect_timeout=2") as store:
        Party(store, None).spawn("x")
        store.stats()
        yield store


def test_a_silent_server_fails_every_call_and_stores_nothing(store, postgres_server, postgres_url):
    with postgres_server.suspended(schema_of(postgres_url)):
        calls = [in_thread(store.commit, None, [message("x")])]
        calls += [in_thread(store.stats), in_thread(store.check)]
        errors = [call.exception(PATIENCE) for call in calls]
    assert [(type(error), error.uncertain) for error in errors] == [(StoreError, False)] * 3
    assert "stopped answering" in str(errors[0])
    store.commit(None, [message("x")])
    assert store.stats().unread == 1


def test_calls_behind_one_that_gave_up_try_only_once(
    store, postgres_server, postgres_url, monkeypatch
):
    with postgres_server.suspended(schema_of(postgres_url)):
        assert in_thread(store.commit, None, [message("x")]).exception(PATIENCE)
        monkeypatch.setattr(postgres_store, "RECONNECT_SECONDS", 3600)
        assert "timeout" in str(in_thread(store.stats).exception(PATIENCE))
    assert store.stats().unread == 0


@pytest.mark.parametrize("postmaster", [True, False])
def test_silence_at_the_commit_is_uncertain_unless_the_server_can_be_asked(
    store, postgres_server, postgres_url, postmaster, monkeypatch
):
    suspension = postgres_server.suspended(schema_of(postgres_url), postmaster)
    query = store.database.writer.query

    def suspend_before_the_commit(sql, *params, **rows):
        if sql == "COMMIT":
            suspension.__enter__()
        return query(sql, *params, **rows)

    monkeypatch.setattr(store.database.writer, "query", suspend_before_the_commit)
    try:
        error = in_thread(store.commit, None, [message("x")]).exception(PATIENCE)
        if not postmaster:
            waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
            wait_until(lambda: not postgres_server.sql(waiting), "no backend is left waiting")
    finally:
        suspension.__exit__(None, None, None)
    assert error.uncertain == postmaster
    store.commit(None, [message("x")])
    assert error.uncertain or store.stats().unread == 1


def test_silent_backends_of_a_live_server_are_replaced(store, postgres_server, postgres_url):
    with postgres_server.suspended(schema_of(postgres_url), postmaster=False):
        assert in_thread(store.commit, None, [message("x")]).result(PATIENCE).outcomes == [w.OK]
        assert in_thread(store.stats).result(PATIENCE).unread == 1
    assert store.stats().unread == 1


def test_a_dump_notices_silence(store, postgres_server, postgres_url):
    next(tables := store.dump())
    with postgres_server.suspended(schema_of(postgres_url), postmaster=False):
        assert "stopped answering" in str(in_thread(list, tables).exception(PATIENCE))


def test_a_long_statement_is_not_silence(postgres_server, impatient, monkeypatch):
    monkeypatch.setattr(postgres_store, "RECONNECT_SECONDS", 0)
    with pgbouncer(postgres_server) as pooler:
        for server in (postgres_server, pooler):
            with server.fresh_store() as url, open_store(url) as store:
                monkeypatch.setattr(session, "SILENCE_SECONDS", 0.5, raising=False)
                assert store._rows("SELECT 1 FROM pg_sleep(0.8)") == [(1,)]


def test_a_long_wait_for_a_lock_is_not_silence(store, postgres_server, postgres_url, monkeypatch):
    verdicts, ask = [], store.database.writer._is_working
    monkeypatch.setattr(
        store.database.writer, "_is_working", lambda: verdicts.append(ask()) or True
    )
    with postgres_server.connect() as outsider, outsider.transaction():
        outsider.execute(f"SELECT FROM {schema_of(postgres_url)}.actors FOR UPDATE")
        sent = in_thread(store.commit, None, [message("x")])
        wait_until(lambda: len(verdicts) >= 2, "the store has asked twice")
        assert verdicts[:2] == [True, True]
    assert sent.result().outcomes == [w.OK]


@pytest.fixture(scope="module")
def standby(postgres_server):
    with standby_of(postgres_server) as standby:
        yield standby


def test_a_url_of_several_hosts_finds_the_primary(postgres_server, standby, postgres_url):
    first, second = (conninfo_to_dict(server.url) for server in (standby, postgres_server))
    hosts = f"host={first['host']},{second['host']}&port={first['port']},{second['port']}"
    with perdure.connect_sync(f"{postgres_url}&{hosts}") as client:
        assert client.spawn("actor", send=("inbox", 1)).info().unread == 1


def test_a_reader_on_a_standby_polls_on_the_connections_that_it_has(
    postgres_server, standby, postgres_url, monkeypatch
):
    schema = schema_of(postgres_url)
    with open_store(postgres_url) as primary:
        Party(primary, None).spawn("x")
        arrived = "SELECT 1 FROM pg_namespace WHERE nspname = %s"
        wait_until(lambda: standby.sql(arrived, [schema]), "the standby has the store")
        with open_store(standby.store_url(schema), read_only=True) as reader:
            reader.stats()
            connects, connect = [], reader.database._target.connect
            monkeypatch.setattr(
                reader.database._target, "connect", lambda *a: connects.append(1) or connect(*a)
            )
            for _ in range(8):
                wait_until(reader.changed, "the reader is told to look")
            primary.commit(None, [message("x")])
            wait_until(lambda: reader.stats().unread, "the reader sees the message")
            assert connects == []
