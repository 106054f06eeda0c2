"""What the built-in stores promise beyond the contract."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from postgres_server import schema_of
from store_tools import in_thread, open_store, rig_at

from perdure.journal.errors import StoreError, WriteRejected
from perdure.journal.rows import Filter
from perdure.plugins.sql import audit
from perdure.testing.conformance.rig import Party, message
from perdure.testing.conformance.upkeep import populate


@pytest.fixture
def rig(store_url):
    with rig_at(store_url) as rig:
        yield rig


@pytest.fixture
def tamper(request, store_url):
    """Runs SQL on the store behind its back."""

    def tamper(sql):
        if "://" in store_url:
            server = request.getfixturevalue("postgres_server")
            server.sql(f"SET search_path = {schema_of(store_url)}; {sql}")
        else:
            with closing(sqlite3.connect(store_url)) as connection:
                connection.executescript(sql)

    return tamper


def test_importing_the_plugins_imports_no_driver(tmp_path):
    code = """
import sys
from perdure.plugins import postgres, sqlite
assert not {"psycopg", "sqlite_utils"} & set(sys.modules)
sys.modules["psycopg"] = None
postgres.perdure_open_store("postgres://", None)
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "StoreError: PostgreSQL needs the postgres extra" in run.stderr


def test_concurrent_first_start(store_url):
    barrier = threading.Barrier(6)

    def start(number):
        barrier.wait()
        with open_store(store_url) as store:
            Party(store, None).spawn(str(number))

    for future in [in_thread(start, number) for number in range(barrier.parties)]:
        future.result()
    with open_store(store_url) as store:
        assert len(store.actors(Filter())) == barrier.parties


@pytest.mark.parametrize("options", [{"create": False}, {"read_only": True}], ids=str)
def test_a_missing_store_is_not_created_unasked(store_url, tmp_path, options):
    for _ in range(2):
        with pytest.raises(StoreError, match="no perdure store"):
            open_store(store_url, **options)
    assert list(tmp_path.iterdir()) == []


def test_a_read_only_store_reads_and_refuses_to_write(rig, store_url):
    rig.a.spawn("x")
    with open_store(store_url, read_only=True, clock=lambda: rig.now) as store:
        assert store.actors(Filter()) == [rig.row("x")]
        assert (store.stats().workers, store.check()) == (1, [])
        with pytest.raises(StoreError, match="read-only"):
            store.commit(None, [message("x")])
        with pytest.raises(StoreError, match="read-only"):
            store.load([])


def test_a_copy_there_and_back_is_equal(tmp_path, postgres_url):
    with rig_at(tmp_path / "first") as rig:
        populate(rig)
        rig.a.claim_jobs()
        rig.a.do(message("x", *[bytes(range(256))] * 5000))
        rig.a.store.close()  # As if it had died, with work in hand.
        with open_store(postgres_url) as there, open_store(tmp_path / "back") as back:
            there.load(rig.store.dump())
            back.load(there.dump())
            assert list(rig.store.dump()) == list(there.dump()) == list(back.dump())
            assert there.check() == back.check() == []
            heir = Party(there, "heir")
            heir.join()
            heir.beat()
            assert [job.crashes for job in heir.claim_jobs()] == [1]


def test_check_names_every_kind_of_damage(rig, tamper):
    populate(rig)
    assert rig.store.check() == []
    tamper(
        """
        UPDATE actors SET unread = 9, dead = 9, jobs = 9, children = 9, kv_changes = 0, clock = 0,
            oldest = 2, arguments_back = 1, lane = 0, deadline = 1, emitted = -1, base = 9,
            status = 'odd', owner = 'nobody' WHERE id = 'x';
        DELETE FROM journal WHERE turn = 2;
        UPDATE actors SET status = 'running', wake = 1 WHERE id = 'stalled';
        UPDATE kv SET value = NULL;
        INSERT INTO jobs (uid, incarnation, op, claim, attempt, crashes, owner, pin, stopped, route,
            actor_id, last_error, body)
        SELECT 99, 1, 1, 1, 1, 0, 'nobody', '', 0, route, 'ghost', last_error, body FROM jobs;
        UPDATE jobs SET due = NULL, pin = 'a', lane = 0, quota = 'job';
        UPDATE jobs SET pin = 'paused' WHERE uid <> 99;
        INSERT INTO jobs (uid, incarnation, op, claim, attempt, crashes, due, pin, declined,
            stopped, route, actor_id, last_error, body)
        SELECT 99, 1, 2, 1, 1, 0, 0, 'nobody', 'a', 0, route, 'ghost', last_error, body FROM jobs
        WHERE uid = 99;
        INSERT INTO jobs (uid, incarnation, op, claim, attempt, crashes, due, pin, group_name,
            stopped, route, actor_id, last_error, body)
        SELECT 99, 1, 3, 1, 1, 0, 0, 'held', 'g', 0, route, 'ghost', last_error, body FROM jobs
        WHERE uid = 99 AND op = 1;
        INSERT INTO stream_items SELECT uid, 1, 's', 1, 0, '', 0, '', result FROM actors;
        INSERT INTO send_keys VALUES (99, 'k', 0);
        """
    )
    report = "\n".join(rig.store.check())
    for fault in [*audit._ACTOR_FAULTS, *audit._JOB_FAULTS, "send_keys has rows for uid 99"]:
        assert fault in report


def test_a_value_that_the_database_cannot_take_is_a_rejected_write(rig):
    with pytest.raises(WriteRejected):
        rig.client.spawn("x", start=2**70)
    assert rig.client.spawn("x")
