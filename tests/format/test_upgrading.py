"""Upgrading a format 1 store, among kills, other openers and the code that wrote it."""

import fcntl
import os
import signal
import sqlite3
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import anyio
import pytest
from cli.running import data, error, read_until
from format import released
from postgres_server import schema_of, wait_until
from store_tools import in_thread, open_store

import perdure
from perdure.journal.outcomes import scoped_key
from perdure.plugins.sql import migrator
from perdure.plugins.sql.migrations import steps

HERE = Path(__file__).parent
on_postgres = pytest.mark.parametrize("store_url", ["postgres"], indirect=True)


@pytest.fixture
def start():
    """Starts a script of this folder, and kills it after the test."""

    def start(script, *args, path=HERE.parent):
        command = [sys.executable, "-P", HERE / script, *map(str, args)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        environment = os.environ | {"PYTHONPATH": str(path)}
        process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def old_worker(start, release, store_url, tmp_path):
    """Starts a worker whose activity runs until the file `go` exists."""

    def old_worker(lease):
        worker = start("released.py", "worker", store_url, tmp_path / "go", lease, path=release)
        read_until(worker.stdout, "waiting")
        return worker

    return old_worker


@pytest.fixture
def sql(store_url, request):
    """Runs one statement on the store, from outside perdure."""
    if "://" not in store_url:

        def sql(statement):
            with closing(sqlite3.connect(store_url, isolation_level=None)) as db:
                return db.execute(statement).fetchall()

        yield sql
        return
    with request.getfixturevalue("postgres_server").connect() as db:
        db.prepare_threshold = None
        db.execute(f"SET search_path = {schema_of(store_url)}")
        yield lambda statement: list(rows) if (rows := db.execute(statement)).description else []


@pytest.fixture
def contents(store_url, sql):
    """Gives the store's format, columns and rows."""

    def contents():
        if "://" in store_url:
            found = sql("SELECT format FROM perdure_format")
            columns = sql("""SELECT table_name, column_name, data_type
                FROM information_schema.columns WHERE table_schema = current_schema""")
        else:
            found = sql("PRAGMA user_version")
            columns = sql("SELECT tbl_name, sql FROM sqlite_master")
        tables = {table for table, *_ in columns} - {"receipts"}
        return found[0][0], set(columns), {t: set(sql(f"SELECT * FROM {t}")) for t in tables}

    return contents


def ask(process, line=""):
    print(line, file=process.stdin)
    return process.stdout.readline().strip()


async def finish(store_url, tmp_path):
    (tmp_path / "go").touch()
    async with released.app.open(store_url, lease=1, durability="process") as rt:
        with anyio.fail_after(30):
            assert await rt.ref("waiter").result() == "done under format 2"
        assert await rt.check() == []


def test_values_are_converted(old, sql):
    sql("UPDATE dead_letters SET reason = 'naïve \\x41 日本'")
    sql("UPDATE jobs SET affinity = 'clé', pin = 'gone' WHERE attempt > 1")
    sql("INSERT INTO affinities VALUES ('clé', 'gone', 0)")
    with perdure.connect_sync(old) as client:
        assert [each.reason for each in client.ref("tour").dead_letters()] == ["naïve \\x41 日本"]
        assert client.check() == []
    assert sql("SELECT affinity, pin FROM jobs WHERE attempt > 1") == [
        (scoped_key("affinity", "", "clé"), "")
    ]
    assert sql("SELECT * FROM affinities") == []


def test_a_kill_before_any_statement_leaves_the_store_whole(old, start, contents):
    before, opener, kills = contents(), start("opener.py", "die", old), 0
    while (status := ask(opener)) == str(-signal.SIGKILL) and (found := contents())[0] == 1:
        assert found == before
        kills += 1
    assert status in ("0", str(-signal.SIGKILL)) and kills > len(migrator.MIGRATIONS[1])
    with perdure.connect_sync(old, read_only=True) as client:
        assert client.check() == []
        assert len(list(client.list())) == len(before[2]["actors"])


def test_of_four_workers_that_open_it_together_one_migrates(old, start):
    openers = [start("opener.py", "join", old) for _ in range(4)]
    for opener in openers:
        read_until(opener.stdout, "ready")
    for opener in openers:
        print(file=opener.stdin)
    assert sorted(int(opener.stdout.readline()) for opener in openers) == [0, 0, 0, 1]
    with open_store(old) as store:
        assert (len(store.workers()), store.check()) == (4, [])


def test_an_old_client_fails_on_every_write(old, start, release, contents):
    client = start("released.py", "client", old, path=release)
    assert ask(client, "ref('batch').send('go', 0)") == "done"
    open_store(old).thing.close()
    before = contents()
    for write in (
        "ref('batch').send('go', 0)",
        "ref('batch').send_many('numbers', [1], key='new')",
        "ref('batch').signal('name')",
        "ref('oracle').ask('questions', 1, timeout=5)",
        "ref('batch').cancel()",
        "ref('batch').terminate()",
        "ref('stalled').resume()",
        "ref('tour').redrive()",
        "client.spawn('echo', 1)",
        "client.schedule('nightly', 'echo', 1, cron='0 0 * * *')",
        "client.unschedule('noon')",
        "client.delete('completed')",
        "client.prune()",
    ):
        answer = ask(client, write)
        assert answer.startswith("StoreError") and "kv_changed" in answer, write
    assert contents() == before
    assert start("released.py", "client", old, path=release).wait() == 1


@pytest.mark.anyio
async def test_it_is_refused_beside_an_old_worker_until_that_has_died(
    store_url, old_worker, start, release, sql, tmp_path
):
    worker = old_worker(lease=2)
    with pytest.raises(perdure.StoreError, match="Stop every process that runs actors"):
        open_store(store_url)
    client = start("released.py", "client", store_url, path=release)
    assert ask(client, "client.spawn('echo', 1).result(timeout=30)") == "done"
    worker.kill()
    worker.wait()
    [(expires,)] = sql("SELECT expires FROM workers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrator, "LEAST_WAIT_SECONDS", 0)
        open_store(store_url).thing.close()
    assert "://" not in store_url or time.time_ns() // 1000 >= expires
    await finish(store_url, tmp_path)
    assert list(tmp_path.glob("*-worker-*")) == []


@pytest.mark.anyio
async def test_an_old_worker_that_wakes_after_its_lease_changes_nothing(
    store_url, old_worker, contents, tmp_path, monkeypatch
):
    monkeypatch.setattr(migrator, "LEAST_WAIT_SECONDS", 0)
    worker = old_worker(lease=0.5)
    with open(tmp_path / "store.db-lock", "a") as lock:  # Or it might stop with SQLite locked.
        fcntl.flock(lock, fcntl.LOCK_EX)
        worker.send_signal(signal.SIGSTOP)
        os.waitpid(worker.pid, os.WUNTRACED)
    open_store(store_url).thing.close()
    before = contents()
    (tmp_path / "go").touch()
    worker.send_signal(signal.SIGCONT)
    read_until(worker.stdout, "it starts afresh")  # With its lease it could still claim jobs.
    # The table of workers has changed, so it cannot join again.
    read_until(worker.stdout, "routes" if "://" in store_url else "table workers")
    assert contents() == before
    await finish(store_url, tmp_path)


@on_postgres
def test_a_worker_whose_lease_ran_out_in_an_outage_has_time_to_renew(old, sql):
    def renew():  # Once the opener has had its first look.
        looked = f"""SELECT 1 FROM pg_stat_activity
            WHERE application_name = '{schema_of(old)}' AND query = 'COMMIT'"""
        wait_until(lambda: sql(looked), "the opener waits")
        sql("UPDATE workers SET expires = 2")

    sql("INSERT INTO workers VALUES ('cut-off', 0, 1, '[]')")
    renewing = in_thread(renew)
    with pytest.raises(perdure.StoreError, match="cut-off"):
        open_store(old)
    renewing.result()


@on_postgres
def test_a_long_lease_is_not_waited_for(old, sql):
    sql(f"INSERT INTO workers VALUES ('slow', 0, {3600 * 10**6}, '[]')")
    with pytest.raises(perdure.StoreError, match="within 3600 seconds"):
        open_store(old, clock=lambda: 0)


@on_postgres
def test_a_deadlock_with_a_reader_is_tried_again(old, sql):
    sql("BEGIN")
    sql("SET LOCAL deadlock_timeout = '1min'")  # So that the migration is the one to give way.
    sql("SELECT 1 FROM actors")
    opening = in_thread(open_store, old)
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'actors'::regclass"
    wait_until(lambda: sql(waiting), "the migration waits")
    sql("SELECT 1 FROM workers")
    sql("COMMIT")
    with opening.result() as store:
        assert store.check() == []


@on_postgres
def test_a_role_that_may_not_change_the_schema(old, sql, contents, postgres_server, monkeypatch):
    added = [steps.table("added", "id"), "CREATE INDEX added_id ON @added (id)"]
    monkeypatch.setattr(migrator, "MIGRATIONS", (*migrator.MIGRATIONS, added))
    role, schema, before = f"worker@{uuid.uuid4().hex}", schema_of(old), contents()
    sql(f"""CREATE ROLE "{role}" LOGIN;
        GRANT USAGE ON SCHEMA {schema} TO "{role}";
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO "{role}";
        GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO "{role}" """)
    try:
        with pytest.raises(perdure.StoreError, match="`perdure migrate --create STORE`"):
            open_store(postgres_server.store_url(user=role))
        with pytest.raises(perdure.StoreError, match="`perdure migrate STORE`"):
            open_store(limited := postgres_server.store_url(schema, user=role))
        assert contents() == before
        assert data("migrate", old) == {"changed": True}
        with perdure.connect_sync(limited) as client:
            assert client.spawn("echo", 1).info().status == "running"
        may = f"SELECT has_table_privilege('{role}', 'added', '{{}}')"
        assert [sql(may.format(each)) for each in ("DELETE", "TRUNCATE")] == [[(True,)], [(False,)]]
    finally:
        sql(f'DROP OWNED BY "{role}"; DROP ROLE "{role}"')


def test_what_only_reads_names_the_command_and_changes_nothing(old, contents, tmp_path):
    before, target = contents(), tmp_path / "target.db"
    for command, *rest in (["list"], ["copy", target], ["prune", "--dry-run"]):
        assert "`perdure migrate STORE`" in error(command, old, *rest)
    assert contents() == before and not target.exists()
    assert [data("migrate", old)["changed"] for _ in range(2)] == [True, False]
    assert data("copy", old, target)["actors"] == len(before[2]["actors"])


def test_the_command_creates_a_store_only_if_told_to(store_url):
    assert "no perdure store" in error("migrate", store_url)
    assert [data("migrate", store_url, "--create")["changed"] for _ in range(2)] == [True, False]
    assert data("list", store_url) == []
