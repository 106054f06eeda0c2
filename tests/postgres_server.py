"""Throwaway PostgreSQL and PgBouncer servers on loopback, from the system's binaries."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.005)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_program(name):
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
    places = [*map(str, reversed(versions)), os.environ.get("PATH", ""), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(places))


def _unprivileged():
    """Arguments for Popen. Neither server will run as root."""
    if os.geteuid() != 0:
        return {}
    user = pwd.getpwnam("postgres")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


@contextmanager
def _server_directory(on_disk=True):
    # A cluster that has held hundreds of stores takes half a minute to remove from a slow disk.
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 << 30
    parent = "/dev/shm" if roomy and not on_disk else None
    with tempfile.TemporaryDirectory(prefix="perdure-pg-", dir=parent) as directory:
        if owner := _unprivileged():
            os.chown(directory, owner["user"], owner["group"])
        yield Path(directory)


class _Process:
    """A server that this test run started."""

    def __init__(self, command, directory, url):
        self.command, self.directory, self.url = command, directory, url

    def start(self):
        log = self.directory / "log"
        with log.open("ab") as output:
            self.popen = subprocess.Popen(
                self.command, cwd=self.directory, stdout=output, stderr=output, **_unprivileged()
            )

        def answers():
            assert self.popen.poll() is None, log.read_text()
            try:
                psycopg.connect(self.url).close()
            except psycopg.OperationalError:
                return False
            return True

        wait_until(answers, "the server answers")

    def stop(self, how):
        self.popen.send_signal(how)
        self.popen.wait()


class PostgresServer:
    def __init__(self, url, process=None):
        self.url = url
        self._process = process

    def store_url(self, schema=None, **params):
        """The URL of a store, by default a new one. Its connections are named after its schema."""
        schema = schema or f"test_{uuid.uuid4().hex}"
        query = urlencode({"schema": schema, "application_name": schema, **params})
        return f"{self.url}{'&' if '?' in self.url else '?'}{query}"

    @contextmanager
    def fresh_store(self):
        schema = f"test_{uuid.uuid4().hex}"
        try:
            yield self.store_url(schema)
        finally:
            if self._process is None:  # A throwaway cluster goes as a whole.
                self.sql(f"DROP SCHEMA IF EXISTS {schema} CASCADE")

    @contextmanager
    def fresh_database(self):
        """Yields the URL of another database on this server."""
        name = f"test_{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(self.url)._replace(path=f"/{name}").geturl()
        finally:
            if self._process is None:
                self.sql(f"DROP DATABASE {name} WITH (FORCE)")

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def sql(self, statement, params=None):
        with self.connect() as connection:
            cursor = connection.execute(statement, params)
            return cursor.fetchall() if cursor.description else None

    def cut_connections(self, schema):
        """End the connections of one store, and return how many there were."""
        cut = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE application_name = %s AND pid <> pg_backend_pid()"""
        return len(self.sql(cut, [schema]))

    @contextmanager
    def suspended(self, schema, postmaster=True):
        """Stop one store's backends, and with `postmaster` new connections too. TCP stays alive."""
        if self._process is None:
            pytest.skip("the server in PERDURE_TEST_POSTGRES is not this test run's to suspend")
        found = self.sql("SELECT pid FROM pg_stat_activity WHERE application_name = %s", [schema])
        pids = [pid for (pid,) in found] + [self._process.popen.pid] * postmaster

        def send(number):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        try:
            send(signal.SIGSTOP)
            yield
        finally:
            send(signal.SIGCONT)

    def crash_backend(self, pid):
        """The server ends every connection, and recovers from its WAL without restarting."""
        if self._process is None:
            pytest.skip("the server in PERDURE_TEST_POSTGRES is not this test run's to crash")
        os.kill(pid, signal.SIGKILL)

    def stop(self, crash=False):
        if self._process is None:
            pytest.skip("the server in PERDURE_TEST_POSTGRES is not this test run's to stop")
        self._process.stop(signal.SIGQUIT if crash else signal.SIGINT)

    def start(self):
        self._process.start()

    def restart(self, crash=False):
        """With `crash` there is no checkpoint, and the server recovers from its WAL."""
        self.stop(crash)
        self.start()


def schema_of(store_url):
    return store_url.partition("schema=")[2].partition("&")[0]


@contextmanager
def postgres(fsync=False):
    """Without `fsync` it survives its own crash, though not the machine's, and is much quicker."""
    if url := os.environ.get("PERDURE_TEST_POSTGRES"):
        yield PostgresServer(url)
        return
    initdb = find_program("initdb")
    if initdb is None:
        pytest.skip(
            "install PostgreSQL (apt install postgresql, brew install postgresql), or set "
            "PERDURE_TEST_POSTGRES to the URL of a database that tests may write to"
        )
    with _server_directory(on_disk=fsync) as directory:
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale"]
        subprocess.run(
            [initdb, *options, "--no-sync", "data"],
            cwd=directory,
            check=True,
            stdout=subprocess.DEVNULL,
            **_unprivileged(),
        )
        with _serving(directory, fsync) as server:
            yield server


@contextmanager
def standby_of(server):
    """Yields a PostgresServer that streams from `server`, and has all that it has now."""
    with _server_directory(on_disk=False) as directory:
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        command = [find_program("pg_basebackup"), f"--dbname={server.url}", *options]
        subprocess.run(command, cwd=directory, check=True, **_unprivileged())
        with _serving(directory, fsync=False) as standby:
            yield standby


@contextmanager
def _serving(directory, fsync):
    port = free_port()
    settings = {
        "port": port,
        "listen_addresses": "127.0.0.1",
        "unix_socket_directories": "",
        "fsync": "on" if fsync else "off",
        "max_connections": 200,
    }
    command = [find_program("postgres"), "-D", "data"]
    command += (f"--{name}={value}" for name, value in settings.items())
    process = _Process(command, directory, f"postgresql://postgres@127.0.0.1:{port}/postgres")
    process.start()
    try:
        yield PostgresServer(process.url, process)
    finally:
        process.stop(signal.SIGQUIT)


@contextmanager
def pgbouncer(server, pool_size=2):
    """Yields a PostgresServer that is `server` behind PgBouncer in transaction mode."""
    program = find_program("pgbouncer")
    if program is None:
        pytest.skip("install PgBouncer (apt install pgbouncer, brew install pgbouncer)")
    params = conninfo_to_dict(server.url)
    keys = ("host", "port", "dbname", "user", "password")
    upstream = " ".join(f"{key}={params[key]}" for key in keys if key in params)
    port = free_port()
    with _server_directory() as directory:
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\npooled = {upstream}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
            "server_round_robin = 1\n"
        )
        url = f"postgresql://pooled@127.0.0.1:{port}/pooled"
        process = _Process([program, "pgbouncer.ini"], directory, url)
        process.start()
        try:
            yield PostgresServer(url)
        finally:
            process.stop(signal.SIGKILL)
