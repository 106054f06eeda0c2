import logging
import socket
import threading
import traceback
from contextlib import closing, suppress

import pytest
from postgres_server import free_port, pgbouncer, schema_of, wait_until
from psycopg.conninfo import conninfo_to_dict
from store_tools import in_thread, open_store, rig_at

from perdure.journal import writes as w
from perdure.journal.errors import StoreError
from perdure.journal.notices import Claimed
from perdure.journal.rows import Filter
from perdure.plugins.postgres import database as postgres_store
from perdure.plugins.postgres.session import PostgresSession
from perdure.testing.conformance.endings import call
from perdure.testing.conformance.rig import LEASE, Party, message
from perdure.testing.conformance.upkeep import populate


@pytest.fixture
def rig(postgres_url):
    with rig_at(postgres_url) as rig:
        yield rig


@pytest.fixture
def outsider(postgres_server, postgres_url, rig):
    """A connection inside the store's schema, with a transaction open."""
    with postgres_server.connect() as connection:
        connection.execute(f"SET search_path = {schema_of(postgres_url)}; BEGIN")
        yield connection


@pytest.fixture
def wait_for_blocked(postgres_server, postgres_url):
    def wait(count=1):
        blocked = """SELECT count(*) FROM pg_stat_activity
            WHERE application_name = %s AND wait_event_type = 'Lock'"""
        with postgres_server.connect() as connection:
            wait_until(
                lambda: (
                    connection.execute(blocked, [schema_of(postgres_url)]).fetchone()[0] >= count
                ),
                "a commit waits for a lock",
            )

    return wait


def lock(outsider, id, how=""):
    outsider.execute(f"SELECT 1 FROM actors WHERE id = %s FOR UPDATE {how}", [id])


# Opening


def test_a_foreign_or_newer_schema_is_refused(postgres_server, postgres_url):
    schema = schema_of(postgres_url)
    postgres_server.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.actors (x int)")
    with pytest.raises(StoreError, match="not a perdure store"):
        open_store(postgres_url)
    postgres_server.sql(f"DROP TABLE {schema}.actors")
    open_store(postgres_url).thing.close()
    postgres_server.sql(f"UPDATE {schema}.perdure_format SET format = 99")
    with pytest.raises(StoreError, match="format 99"):
        open_store(postgres_url)


@pytest.mark.parametrize("schema", ['a"; DROP', "", "a" * 64, "1st"])
def test_a_bad_schema_name_is_refused(schema):
    with pytest.raises(StoreError, match="The schema in"):
        open_store(f"postgresql://127.0.0.1:{free_port()}/db?schema={schema}")


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://user:s3c-r3t@{}/db",
        "postgres://user:s3c%40r3t@{}/db",
        "postgresql://user:s3c@r3t@{}/db",
        "postgresql://user:s3c/r3t@{}/db",
        "postgresql://user:s3c?r3t@{}/db",
        "postgresql://user:s3c%r3t@{}/db",
        "postgresql://user:s3c r3t@{}/db",
        "postgresql://user:s3c-r3t@[{}/db",
        "postgresql://user:s3c-r3t@{}/db?oops=1",
        "postgresql://{}/db?password=s3c-r3t",
        "postgresql://{}/db?password=s3c&r3t",
        "postgresql://{}/db?password=s3c@r3t",
        "postgresql://{}/db?sslpassword=s3c-r3t",
        "postgresql://127.0.0.1:s3c-r3t/db",
    ],
)
def test_no_part_of_a_password_reaches_an_error_or_a_log(form, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(StoreError) as caught:
        open_store(form.format(f"127.0.0.1:{free_port()}"))
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert "s3c" not in shown and "r3t" not in shown
    assert caught.value.__context__ is None


def test_a_stores_repr_has_no_password(postgres_server):
    password = conninfo_to_dict(postgres_server.url).get("password", "s3cr3t")
    with postgres_server.fresh_store() as url, open_store(f"{url}&password={password}") as store:
        assert "s3cr3t" not in f"{store!r} {vars(store)}"


@pytest.mark.parametrize(("durability", "setting"), [("full", "on"), ("process", "off")])
def test_g1_durability_does_not_depend_on_the_servers_default(
    postgres_server, postgres_url, durability, setting
):
    schema = schema_of(postgres_url)
    note_each_commit = f"""
        CREATE TABLE {schema}.seen (setting text DEFAULT current_setting('synchronous_commit'));
        CREATE FUNCTION {schema}.note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO {schema}.seen DEFAULT VALUES; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER note AFTER INSERT ON {schema}.actors
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {schema}.note()"""
    default = "off" if setting == "on" else "on"
    url = f"{postgres_url}&options=-csynchronous_commit%3D{default}"
    with open_store(url, durability=durability) as store:
        postgres_server.sql(note_each_commit)
        for id in "xyz":  # The first reads before it writes, and the others do not.
            Party(store, None).spawn(id)
    assert postgres_server.sql(f"TABLE {schema}.seen") == [(setting,)] * 3


def test_pgbouncer_in_transaction_mode_and_nothing_leaks(postgres_server):
    with pgbouncer(postgres_server) as pooler, pooler.fresh_store() as url, rig_at(url) as rig:
        populate(rig)

        def send(party):
            return [party.do(message("x")) for _ in range(20)]

        for sent in [in_thread(send, party) for party in (rig.a, rig.b, rig.client)]:
            assert sent.result() == [w.OK] * 20
        assert (rig.row("x").unread, rig.store.check()) == (62, [])
        leaks = """SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()
            UNION SELECT name FROM pg_settings WHERE name = 'enable_seqscan' AND setting = 'off'"""
        assert [pooler.sql(leaks) for _ in range(4)] == [[]] * 4


# Locks


def test_a_lease_runs_from_when_the_locks_were_held(rig, outsider, wait_for_blocked):
    rig.a.spawn("x")
    rig.b.join()
    lock(outsider, "x")
    blocked = in_thread(rig.a.commit, message("x"), w.Beat(LEASE, 0))
    wait_for_blocked()
    rig.outlive(rig.b)  # It must pass over a worker that is in the middle of a commit.
    outsider.execute("ROLLBACK")
    assert blocked.result()[0] == w.OK
    assert rig.row("x").owner == "a"
    assert [worker.expires for worker in rig.store.workers()] == [rig.now + LEASE] * 2


def test_g9_a_commit_that_meets_its_reaper_is_fenced(rig, outsider, wait_for_blocked):
    rig.a.spawn("x")
    turn = rig.a.turn_of("x")
    rig.b.join()
    lock(outsider, "x")
    reaping = in_thread(rig.outlive, rig.b)
    wait_for_blocked(1)
    turning = in_thread(rig.a.do, turn)
    wait_for_blocked(2)
    outsider.execute("ROLLBACK")
    reaping.result()
    assert turning.result() == w.FENCED


def test_a_claim_passes_over_locked_rows_and_does_not_spin(rig, outsider):
    rig.client.spawn("x")
    rig.client.spawn("y")
    lock(outsider, "x")
    assert rig.a.poll() > rig.now
    assert [claim.actor.id for claim in rig.a.heard(Claimed)] == ["y"]


def test_actors_are_locked_in_uid_order(rig, outsider, wait_for_blocked):
    rig.client.spawn("z")
    rig.client.spawn("a")
    lock(outsider, "z")
    blocked = in_thread(rig.client.commit, message("a"), message("z"))
    wait_for_blocked()
    lock(outsider, "a", "NOWAIT")
    outsider.execute("ROLLBACK")
    assert blocked.result() == [w.OK, w.OK]


def test_a_commit_lets_go_rather_than_wait_out_of_order(rig, outsider, wait_for_blocked):
    rig.a.spawn("parent")
    rig.a.turn("parent", call(1, "child"))
    lock(outsider, "parent")
    blocked = in_thread(rig.a.end, "child")
    wait_for_blocked()
    lock(outsider, "child", "NOWAIT")
    outsider.execute("ROLLBACK")
    blocked.result()
    assert rig.results("parent") == [(1, w.OK, b"result")]


def test_a_deadlock_is_retried_unseen(rig, outsider, wait_for_blocked):
    rig.a.spawn("x")
    rig.a.turn("x", w.Schedule(1, "job", b""))
    outsider.execute("SET deadlock_timeout = '1min'")  # So that the commit is the victim.
    outsider.execute("SELECT 1 FROM jobs FOR UPDATE")
    blocked = in_thread(rig.a.turn, "x", w.StopJob(1))
    wait_for_blocked()
    lock(outsider, "x")
    outsider.execute("ROLLBACK")
    blocked.result()
    assert rig.results("x") == [(1, w.CANCELLED, b"")]


def test_a_stopped_process_loses_its_locks_and_commits_once(postgres_url, monkeypatch):
    monkeypatch.setattr(
        postgres_store, "_SETTINGS", postgres_store._SETTINGS.replace("'5s'", "'300ms'")
    )
    stopped, resumed = threading.Event(), threading.Event()

    def stop(actor, envelope):
        stopped.set()
        resumed.wait()

    with open_store(postgres_url, admit=stop) as slow, open_store(postgres_url) as store:
        uid = Party(store, None).spawn("x")
        late = in_thread(slow.commit, None, [message("x", b"late")])
        stopped.wait()
        store.commit(None, [message("x", b"early")])
        resumed.set()
        assert late.result().outcomes == [w.OK]
        assert [each.body for each in store.mail(uid, "q:inbox", 9)] == [b"early", b"late"]


def test_closing_interrupts_a_wait_for_a_lock(rig, outsider, wait_for_blocked):
    rig.a.spawn("x")
    lock(outsider, "x")
    blocked = in_thread(rig.a.do, message("x"))
    wait_for_blocked()
    rig.a.store.close()
    assert "closed" in str(blocked.exception())
    assert not blocked.exception().uncertain


# Connections


def test_cut_connections_go_unnoticed(rig, postgres_server, postgres_url):
    rig.a.spawn("x")
    for count in (1, 2, 3):
        assert postgres_server.cut_connections(schema_of(postgres_url)) > 0
        assert rig.client.do(message("x")) == w.OK
        rig.a.turn("x")
        assert rig.row("x").unread == count
    rig.a.store.changed()
    rig.client.do(message("x"))
    wait_until(rig.a.store.changed, "hints come again")


def test_a_commit_outlasts_a_server_crash(rig, postgres_server):
    rig.a.spawn("x", send=message("x"))
    turn = rig.a.turn_of("x")
    postgres_server.stop(crash=True)
    waiting = in_thread(rig.a.do, turn)
    postgres_server.start()
    assert waiting.result() == w.OK
    assert (rig.row("x").unread, rig.row("x").turn) == (1, 1)


class Link:
    """A relay to the server that can break at the next COMMIT."""

    def __init__(self, server):
        params = conninfo_to_dict(server.url)
        self.upstream = params["host"], int(params.get("port", 5432))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.sockets = [self.listener]
        self.fault = None  # "request" or "answer": which of the two is lost.
        self.held = None  # The server's end of the broken connection, and what it has not got.
        self.refusing = False
        in_thread(self.accept)

    def url(self, store_url):
        return f"{store_url}&host=127.0.0.1&port={self.listener.getsockname()[1]}&sslmode=disable"

    def accept(self):
        while True:
            client, _ = self.listener.accept()
            if self.refusing:
                client.close()
                continue
            server = socket.create_connection(self.upstream)
            self.sockets += [client, server]
            muted = threading.Event()
            in_thread(self.forward, client, server, muted)
            in_thread(self.back, server, client, muted)

    def forward(self, client, server, muted):
        while data := client.recv(1 << 16):
            if self.fault and b"COMMIT\0" in data:
                fault, self.fault = self.fault, None
                muted.set()
                if fault == "request":
                    self.held = server, data
                    return client.shutdown(socket.SHUT_RDWR)
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)

    def back(self, server, client, muted):
        while (data := server.recv(1 << 16)) and not muted.is_set():
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in self.sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def link(postgres_server, monkeypatch):
    # With nothing prepared, the link sees the text of every COMMIT.
    monkeypatch.setattr(
        PostgresSession, "direct", property(lambda _: False, lambda *_: None), False
    )
    with closing(Link(postgres_server)) as link:
        yield link


def test_a_commit_whose_answer_is_lost_happens_once(link, postgres_url):
    with open_store(link.url(postgres_url)) as store:
        link.fault = "answer"
        spawn = w.Spawn("x", "actor", b"", send=message("x"), exist_ok=True)
        assert store.commit(None, [spawn]).outcomes == [w.OK]
        assert (link.fault, store.stats().unread) == (None, 1)


def test_a_commit_that_arrives_after_it_was_given_up_does_not_happen(
    link, postgres_url, wait_for_blocked
):
    with open_store(link.url(postgres_url)) as store:
        client = Party(store, None)
        client.spawn("x")
        link.fault = "request"
        sent = in_thread(client.do, message("x"))
        wait_for_blocked()  # The second attempt, behind the locks of the first.
        server, request = link.held
        server.sendall(request)
        assert (sent.result(), store.stats().unread) == (w.OK, 1)


def test_only_a_commit_of_unknown_fate_is_uncertain(link, postgres_url, monkeypatch):
    monkeypatch.setattr(postgres_store, "RECONNECT_SECONDS", 0.05)
    with open_store(link.url(postgres_url)) as store:
        link.fault, link.refusing = "answer", True
        for id, uncertain in [("x", True), ("y", False)]:
            with pytest.raises(StoreError) as caught:
                Party(store, None).spawn(id)
            assert caught.value.uncertain == uncertain
        link.refusing = False
        Party(store, None).spawn("z")
        assert [row.id for row in store.actors(Filter())] == ["x", "z"]
