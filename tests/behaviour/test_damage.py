"""A full disk, a read-only file and a damaged journal: clear errors, and nothing else harmed."""

import os
import resource
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import anyio
import psycopg
import pytest
from behaviour.harness import both_stores, info_when, once, stalled, undisturbed, until, waiting
from postgres_server import schema_of

import perdure

pytestmark = pytest.mark.anyio


def tamper(url, sql):
    if url.startswith("postgres"):
        with psycopg.connect(url.partition("schema=")[0].rstrip("?&")) as connection:
            connection.execute(f"SET search_path = {schema_of(url)}; {sql}")
    else:
        with closing(sqlite3.connect(url, timeout=30)) as connection:
            connection.executescript(sql)


@contextmanager
def full_disk(url):
    """SQLite's log really cannot grow. PostgreSQL is made to raise its own error for that."""
    if url.startswith("postgres"):
        tamper(
            url,
            """CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN RAISE disk_full USING MESSAGE = 'No space left on disk'; END $$;
            CREATE TRIGGER t BEFORE INSERT ON mail FOR EACH ROW EXECUTE FUNCTION no_room();
            CREATE TRIGGER t BEFORE INSERT ON journal FOR EACH ROW EXECUTE FUNCTION no_room()""",
        )
        yield
        harmless = "RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"
        tamper(url, f"CREATE OR REPLACE FUNCTION no_room() {harmless}")
        return
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{url}-wal"), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@undisturbed
async def test_a_full_disk_acknowledges_nothing_and_work_goes_on_once_there_is_room(
    rig, app, caplog
):
    release, runs = anyio.Event(), []

    @app.activity
    async def work(name: str):
        runs.append(name)
        await release.wait()

    @app.actor
    async def worker(ctx):
        await ctx.run(work, "first")
        await ctx.run(work, "second")
        return [await ctx.receive("q") for _ in range(2)]

    async with rig.open(app) as rt:
        ref = await rt.spawn(worker, send=("q", "before"))
        await until(lambda: runs)
        with full_disk(rig.url):
            release.set()
            await until(lambda: "a commit failed" in caplog.text)
            for write in (ref.send("q", "refused"), rt.spawn(worker, id="refused")):
                with pytest.raises(perdure.StoreError, match="disk") as caught:
                    await write
                assert not caught.value.uncertain
            assert ((await ref.info()).status, runs, rt.healthy) == ("running", ["first"], False)
        await ref.send("q", "after")
        assert await ref.result() == ["before", "after"]
        assert rt.healthy
        assert [info.id async for info in rt.list()] == [ref.id]
    assert runs == ["first", "second"]


@contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)  # Permissions do not bind root.
    try:
        yield
    finally:
        os.seteuid(user)


@once
async def test_a_read_only_file_is_refused_and_left_as_it_was(app):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        path = Path(directory, "store.db")
        async with app.open(path) as rt:
            await rt.spawn("absent", id="a", send=("q", "kept"))
        path.chmod(0o444)
        before = path.read_bytes()
        with without_privileges():
            with pytest.raises(perdure.StoreError, match="read-only"):
                async with app.open(path):
                    pass
            async with perdure.connect(path, read_only=True) as client:
                with pytest.raises(perdure.StoreError, match="read-only"):
                    await client.ref("a").send("q", "refused")
                assert [message.value for message in await client.ref("a").peek()] == ["kept"]
        assert path.read_bytes() == before


DAMAGE = {
    "changed": "UPDATE journal SET body = substr(body, 1, length(body) - 1) WHERE {row} = 2",
    "emptied": "UPDATE journal SET body = substr(body, 1, 0) WHERE {row} = 2",
    "first missing": "DELETE FROM journal WHERE {row} = 0",
    "middle missing": "DELETE FROM journal WHERE {row} = 2",
    "last missing": "DELETE FROM journal WHERE {row} = 3",
    "all missing": "DELETE FROM journal WHERE {row} >= 0",
}


@both_stores
@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_journal_stalls_only_its_actor_until_it_is_restored(rig, app, damage):
    @app.actor
    async def reader(ctx):
        return [await ctx.receive("q") for _ in range(3)]

    async with rig.open(app) as rt:
        for id in ("damaged", "whole"):
            await waiting(ref := await rt.spawn(reader, id=id), "message")
            for n in (1, 2):
                await ref.send("q", n)
                await info_when(ref, lambda info: not info.unread)
    own = "uid = (SELECT uid FROM actors WHERE id = 'damaged')"
    tamper(rig.url, f"CREATE TABLE backup AS SELECT * FROM journal WHERE {own}")
    tamper(rig.url, DAMAGE[damage].format(row=f"{own} AND turn"))
    async with rig.open(app) as rt:
        damaged, whole = rt.ref("damaged"), rt.ref("whole")
        for ref in (damaged, whole):
            await ref.send("q", 3)
        assert await whole.result() == [1, 2, 3]
        error = await stalled(damaged)
        assert (error.type, "row" in error.message) == ("CorruptJournal", True)
        assert await rt.check()
        with pytest.raises(perdure.CorruptJournal):
            await damaged.history()

        tamper(
            rig.url, f"DELETE FROM journal WHERE {own}; INSERT INTO journal SELECT * FROM backup"
        )
        await damaged.resume()
        assert await damaged.result() == [1, 2, 3]
