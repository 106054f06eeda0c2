"""Worker processes on one store, which a test starts, signals and observes."""

import fcntl
import json
import multiprocessing
import os
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import psycopg
import pytest
from postgres_server import schema_of, wait_until
from workers import inside

import perdure

FOR_EVER = 3600  # As a lease or a grace, no test could wait it out.

# For a test that waits for seconds, and is about the runtime more than the store.
postgres_is_deep = pytest.mark.parametrize(
    "store_url", ["sqlite", pytest.param("postgres", marks=pytest.mark.deep)], indirect=True
)

# Forking a server that has done the imports makes a process cost milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "anyio._backends._asyncio",
        "anyio._backends._trio",
        "perdure.api",
        "perdure.plugins.postgres.database",
        "perdure.plugins.sqlite.database",
        "pytest",
        "sqlite_utils",
    ]
)


class Member:
    def __init__(self, name, process, folder):
        self.name, self.process, self._folder = name, process, folder

    @property
    def log(self):
        path = self._folder / f"{self.name}.log"
        return path.read_text() if path.exists() else ""

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()

    def stop(self):
        self.signal(signal.SIGTERM)
        self.finish()

    def finish(self):
        self.process.join(60)
        assert self.process.exitcode == 0


class Fleet:
    """Its processes import the test's module, and take turns at asyncio and trio."""

    def __init__(self, url, folder, module):
        self.url, self.folder, self._module = url, folder, module
        self.is_sqlite = "://" not in url
        self.members = []
        self._notes = []
        (folder / "notes").touch()
        self._unread = (folder / "notes").open("rb")

    @cached_property
    def client(self):
        return perdure.connect_sync(self.url)

    def start(self, target, *preparations, **options):
        """Run an app, or `await target(url, **options)`. A preparation may return more options."""
        number = len(self.members)
        name, backend = f"p{number}", ("asyncio", "trio")[number % 2]
        path = Path(self._module.__file__)
        module = f"{path.parent.name}.{path.stem}"
        known = {id(value): key for key, value in vars(self._module).items()}
        names = [known[id(each)] for each in (target, *preparations)]
        arguments = name, self.folder, backend, module, names, self.url, options
        process = processes.Process(target=inside.main, args=arguments, daemon=True)
        process.start()
        self.members.append(Member(name, process, self.folder))
        return self.members[-1]

    def worker(self, app, *preparations, **options):
        return self.workers(1, app, *preparations, **options)[0]

    def workers(self, count, app, *preparations, **options):
        started = [self.start(app, *preparations, **options) for _ in range(count)]
        for member in started:
            self.await_ready(member)
        return started

    def await_ready(self, member):
        self.until(lambda: self.notes("ready", by=member.name), f"{member.name} is ready")

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def notes(self, kind, **fields):
        while (line := self._unread.readline()).endswith(b"\n"):
            self._notes.append(json.loads(line))
        self._unread.seek(-len(line), os.SEEK_CUR)
        wanted = {"kind": kind, **fields}.items()
        return [note for note in self._notes if wanted <= note.items()]

    def await_notes(self, kind, count=1, **fields):
        self.until(lambda: len(self.notes(kind, **fields)) >= count, f"{count} noted {kind}")
        return self.notes(kind, **fields)

    def run_by(self, member):
        """The ids of the actors for which it has committed a turn."""
        return {id for note in self.notes("turns", by=member.name) for id in note["actors"]}

    def until(self, condition, what, seconds=60):
        def holds():
            self.require_no_crash()
            return condition()

        return wait_until(holds, what, seconds)

    def require_no_crash(self):
        for member in self.members:
            assert member.process.exitcode in (None, 0, -signal.SIGKILL), member.log

    def connect(self):
        """An outsider's own connection to the database, in autocommit mode."""
        if self.is_sqlite:
            return closing(sqlite3.connect(self.url, isolation_level=None, timeout=60))
        server = self.url.partition("schema=")[0][:-1]
        options = f"-csearch_path={schema_of(self.url)}"
        return psycopg.connect(server, autocommit=True, options=options)

    def sql(self, query):
        with self.connect() as connection:
            return connection.execute(query).fetchall()

    def leases(self):
        """When each worker's lease ends, in seconds since the epoch."""
        return {id: expires / 1e6 for id, expires in self.sql("SELECT id, expires FROM workers")}

    @contextmanager
    def write_lock(self):
        """Hold up every commit, as a migration or a forgotten shell might."""
        with self.connect() as connection:
            lock = "BEGIN; LOCK workers, actors IN EXCLUSIVE MODE"
            connection.execute("BEGIN IMMEDIATE" if self.is_sqlite else lock)
            yield
            connection.execute("ROLLBACK")

    def suspend(self, member):
        """SIGSTOP it outside a commit, where it holds no lock that others need."""
        while True:
            member.signal(signal.SIGSTOP)
            time.sleep(0.02)  # Until all its threads have stopped.
            if not self._is_committing():
                return
            member.signal(signal.SIGCONT)

    def _is_committing(self):
        if not self.is_sqlite:
            return self.sql(
                "SELECT 1 FROM pg_stat_activity WHERE xact_start IS NOT NULL "
                f"AND application_name = '{schema_of(self.url)}'"
            )
        with open(f"{self.url}-lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def close(self):
        for member in self.members:
            member.kill()
            if log := member.log:
                print(f"--- {member.name}\n{log[-4000:]}")
        self._unread.close()
        with self.client:
            assert self.client.check() == []
        self.require_no_crash()
        assert not any("runtime crashed" in member.log for member in self.members)
