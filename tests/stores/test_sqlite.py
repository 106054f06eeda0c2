import base64
import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from postgres_server import wait_until
from store_tools import in_thread, open_store

from perdure.journal import writes as w
from perdure.journal.errors import StoreError
from perdure.journal.hints import ANY_WORKER, topic
from perdure.journal.notices import Claimed
from perdure.journal.rows import Filter
from perdure.journal.store import StoreOptions
from perdure.plugins import sqlite
from perdure.plugins.sqlite.locks import WriteLock
from perdure.testing.conformance.rig import Party, message

PRELUDE = """
import os, sys
from perdure.journal import writes as w
from perdure.journal.store import StoreOptions
from perdure.plugins.sqlite import perdure_open_store
from perdure.plugins.sqlite import database as store
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def outside(path):
    return closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False))


def contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@contextmanager
def child(code, path):
    command = [sys.executable, "-P", "-c", PRELUDE + code, str(path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("url", ["redis://x", "postgresql://h", "host=h password=secret"])
def test_a_url_is_not_taken_for_a_path(url):
    assert sqlite.perdure_open_store(url, StoreOptions()) is None


def test_any_file_name_names_that_file(tmp_path):
    name = "file:a b?mode=ro#%41é.db"
    with open_store(tmp_path / name) as store:
        Party(store, "a").join()
    assert sorted(contents(tmp_path)) == [name, f"{name}-lock"]


@pytest.mark.parametrize(("durability", "synchronous"), [("full", 2), ("process", 1)])
def test_g1_durability_settings(path, durability, synchronous):
    with open_store(path, durability=durability) as store:
        pragmas = ("journal_mode", "synchronous", "fullfsync")
        found = [store.database.writer.query(f"PRAGMA {pragma}")[0][0] for pragma in pragmas]
        assert found == ["wal", synchronous, 1]


@pytest.mark.parametrize("kind", ["text", "one byte", "delete", "wal", "newer"])
def test_what_is_not_ours_is_refused_untouched(path, kind):
    if kind in ("text", "one byte"):
        path.write_text("notes\n" * 100 if kind == "text" else "x")
    elif kind == "newer":
        open_store(path).thing.close()
        Path(f"{path}-lock").unlink()
        with outside(path) as connection:
            connection.execute("PRAGMA user_version = 99")
    else:
        with outside(path) as connection:
            connection.executescript(f"PRAGMA journal_mode = {kind}; CREATE TABLE actors (x)")
    before = contents(path.parent)
    with pytest.raises(StoreError, match="format 99" if kind == "newer" else "not a perdure store"):
        open_store(path)
    assert contents(path.parent) == before


def test_another_programs_unfinished_wal_is_left_alone(tmp_path, path):
    with outside(tmp_path / "live") as connection:
        connection.executescript("PRAGMA journal_mode = wal; CREATE TABLE t (x)")
        files = {
            Path(f"{path}{end}"): (tmp_path / f"live{end}").read_bytes() for end in ("", "-wal")
        }
    for file, data in files.items():
        file.write_bytes(data)
    with pytest.raises(StoreError, match="not a perdure store"):
        open_store(path)
    assert {file: file.read_bytes() for file in files} == files


def test_bad_paths_are_explained(tmp_path):
    for path, cause in [
        (tmp_path / "a/b", "not exist"),
        (tmp_path, "is a directory"),
        ("", "path"),
    ]:
        with pytest.raises(StoreError, match=cause):
            open_store(path)


def modes(directory):
    return {file.name[:15]: file.stat().st_mode & 0o777 for file in directory.iterdir()}


@pytest.mark.parametrize("chosen", [None, 0o660, 0o644])
def test_a_stores_files_are_private_unless_its_mode_was_chosen(path, chosen):
    if chosen:
        open_store(path).thing.close()
        path.chmod(chosen)
    with open_store(path) as store:
        Party(store, "a").join()
        names = [f"store.db{end}" for end in ("", "-wal", "-shm", "-lock", "-worker")]
        assert modes(path.parent) == dict.fromkeys(names, chosen or 0o600)


def test_an_sqlite_that_is_too_old_is_refused_before_a_file_is_made(path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 32, 3))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.32.3")
    for location in (path, ":memory:"):
        with pytest.raises(StoreError, match=r"3\.33 or newer, and this Python has 3\.32\.3"):
            open_store(location)
    assert contents(path.parent) == {}


def test_a_corrupt_file_is_explained(path):
    with open_store(path) as store:
        Party(store, None).spawn("x")
    data = path.read_bytes()
    page = data.rindex(b"running") // 4096 * 4096
    path.write_bytes(data[:page] + b"\xff" * 4096 + data[page + 4096 :])
    with pytest.raises(StoreError, match="corrupt"), open_store(path) as store:
        store.commit(None, [w.Terminate("x", b"end", b"")])


def test_a_read_only_file_is_explained():
    code = """
if os.geteuid() == 0:
    os.seteuid(65534)
try:
    perdure_open_store(sys.argv[1], StoreOptions())
except Exception as error:
    print(repr(error))
"""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        path = Path(directory, "store.db")
        open_store(path).thing.close()
        path.chmod(0o444)
        before = contents(path.parent)
        with child(code, path) as process:
            output = process.stdout.read()
        assert "StoreError" in output and "read-only" in output
        assert contents(path.parent) == before


@contextmanager
def page_limit(store):
    store.database.writer.query("PRAGMA max_page_count = 1")
    yield
    store.database.writer.query("PRAGMA max_page_count = 1000000")


@contextmanager
def file_size_limit(store):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("full_disk", [page_limit, file_size_limit])
def test_a_full_disk_stores_nothing_and_the_store_carries_on(path, full_disk):
    with open_store(path) as store:
        worker = Party(store, "a")
        worker.join()
        worker.spawn("x")
        writes = message("x", bytes(10**6), key="k"), worker.turn_of("x")
        with full_disk(store), pytest.raises(StoreError, match=r"disk .*full") as caught:
            worker.commit(*writes)
        assert (caught.value.uncertain, worker.row("x").last) == (False, 0)
        assert worker.commit(*writes) == [w.OK, w.OK]
        assert store.check() == []


def test_a_failed_fsync_is_uncertain(path):
    with open_store(path) as store:
        run = store.database.writer.run

        def failing(sql, *params):
            if sql != "COMMIT":
                return run(sql, *params)
            error = sqlite3.OperationalError("disk I/O error")
            error.sqlite_errorcode = sqlite3.SQLITE_IOERR_FSYNC
            raise error

        store.database.writer.run = failing
        with pytest.raises(StoreError) as caught:
            Party(store, None).spawn("x")
        assert caught.value.uncertain


@contextmanager
def third_party_writing(path, store):
    """Yields a condition: that the store has been refused more than once."""
    statements = []
    store.database.writer.connection.set_trace_callback(statements.append)
    with outside(path) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield lambda: statements.count("BEGIN IMMEDIATE") > 2


@contextmanager
def another_store_writing(path, store):
    with closing(WriteLock(str(path))) as lock:
        assert lock.acquire()
        yield lambda: any("_wait" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("holder", [third_party_writing, another_store_writing])
def test_a_held_lock_delays_a_commit_and_spares_its_lease(path, holder):
    now = 0
    with open_store(path, clock=lambda: now) as store:
        with holder(path, store) as is_waiting:
            joined = in_thread(store.commit, "a", [w.Join([], 10)])
            wait_until(is_waiting, "the commit waits")
            assert (store.actors(Filter()), store.changed(), joined.done()) == ([], False, False)
            now = 1000
        assert joined.result().outcomes == [w.OK]
        assert [worker.expires for worker in store.workers()] == [1010]


@pytest.mark.parametrize("holder", [third_party_writing, another_store_writing])
def test_closing_interrupts_a_wait_for_the_lock(path, holder):
    with open_store(path) as store, holder(path, store) as is_waiting:
        spawned = in_thread(Party(store, None).spawn, "x")
        wait_until(is_waiting, "the commit waits")
        store.close()
        assert "closed" in str(spawned.exception())
        assert not spawned.exception().uncertain
    with open_store(path) as store:
        Party(store, None).spawn("x")


def test_a_killed_workers_actors_are_free_at_the_next_join_despite_its_fork(path):
    code = """
store = perdure_open_store(sys.argv[1], StoreOptions())
store.commit("doomed", [w.Join([], 10**12), w.Spawn("x", "actor", b"")])
store.commit("doomed", [w.Poll(frozenset(["actor"]), {}, 1, 0, False)])
if os.fork() == 0:
    print("ready", flush=True)
sys.stdin.read()
os._exit(0)
"""
    with child(code, path) as process, open_store(path) as store:
        assert process.stdout.readline() == "ready\n"
        heir = Party(store, "heir")
        heir.join()
        assert heir.row("x").owner == "doomed"
        process.send_signal(signal.SIGKILL)
        process.wait()
        assert [worker.id for worker in store.workers()] == ["heir"]
        heir.join()
        heir.poll()
        assert [claim.actor.crashes for claim in heir.heard(Claimed)] == [1]
        assert len(list(path.parent.glob("*-worker-*"))) == 1


def test_processes_take_turns_and_lose_nothing(path):
    code = """
store = perdure_open_store(sys.argv[1], StoreOptions(durability="process"))
send = w.Send("x", "q:inbox", [(1, b"")])
for _ in range(300):
    store.commit(None, [w.Spawn("x", "actor", b"", send=send, exist_ok=True)])
store.close()
"""
    with child(code, path) as first, child(code, path) as second, child(code, path) as third:
        assert [first.wait(), second.wait(), third.wait()] == [0, 0, 0]
    with open_store(path) as store:
        assert (store.stats().unread, store.check()) == (900, [])


def test_changed_reports_only_the_commits_of_others(path):
    with open_store(path) as store, open_store(path) as other:
        Party(store, None).spawn("x")
        spawned = {topic("x"), ANY_WORKER}
        assert (store.changed(), other.changed(), other.changed()) == (False, spawned, False)
        other.commit(None, [message("x")])
        store.commit(None, [message("x")])
        assert store.changed()


def test_a_pruned_file_and_its_wal_stop_growing(path):
    with open_store(path, durability="process") as store:
        worker = Party(store, "a")
        worker.join()
        uid = worker.spawn("x")
        for _ in range(600):
            worker.turn("x", chunk=bytes(50_000), ending=w.Continue(b"next"))
            worker.do(w.Prune(uid, 2**62))
        assert path.stat().st_size < 500_000
        assert Path(f"{path}-wal").stat().st_size < 5_000_000


def checkpoints():
    return [thread for thread in threading.enumerate() if thread.name == "perdure-checkpoint"]


def test_large_values_are_folded_in_after_their_commit_and_under_the_lock(path, monkeypatch):
    noise, go, locked = random.Random(0), threading.Event(), []
    checkpoint = sqlite.database.SqliteDatabase._checkpoint
    monkeypatch.setattr(
        sqlite.database.SqliteDatabase, "_checkpoint", lambda *args: go.wait() and checkpoint(*args)
    )

    def commit_5_mb():
        go.clear()
        worker.turn("x", chunk=base64.b64encode(noise.randbytes(5_000_000)))

    def let_it_run():
        go.set()
        wait_until(lambda: not checkpoints(), "the checkpoint to end")

    def trace(sql):
        if "wal_checkpoint" in sql:
            locked.append(not other.acquire(wait=False))

    with open_store(path) as store, closing(WriteLock(str(path))) as other:
        store.database.writer.connection.set_trace_callback(trace)
        worker = Party(store, "a")
        worker.join()
        worker.spawn("x")
        commit_5_mb()
        assert path.stat().st_size < 1_000_000
        let_it_run()
        assert path.stat().st_size > 5_000_000 and locked == [True]

        commit_5_mb()
        assert other.acquire()
        let_it_run()
        other.release()
        assert path.stat().st_size < 6_000_000
        worker.spawn("y")  # Any commit makes up for a checkpoint that was left out.
        assert path.stat().st_size > 10_000_000

        go = store.database.closed  # The last checkpoint gets its turn too late.
        commit_5_mb()
    assert locked == [True] and not checkpoints()
    assert not Path(f"{path}-wal").exists()


def test_the_wal_stops_growing_though_large_commits_always_come_before_the_checkpoint(path):
    noise = random.Random(0)
    with open_store(path, durability="process") as store, store.database._writing:
        worker = Party(store, "a")
        worker.join()
        worker.spawn("x")
        for _ in range(8):
            worker.turn("x", chunk=base64.b64encode(noise.randbytes(2_500_000)))
        assert Path(f"{path}-wal").stat().st_size < 10_000_000


def test_closing_after_a_write_that_found_the_store_busy_leaves_no_file_open(path):
    before = len(os.listdir("/dev/fd"))
    with open_store(path) as store, closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert store.commit_now(None, [w.Spawn("x", "actor", b"")]) is None
    assert len(os.listdir("/dev/fd")) <= before
