"""The documented backups, taken while a worker runs."""

import sqlite3
import subprocess
from contextlib import closing

import pytest
from postgres_server import find_program, schema_of
from workers.fleet import postgres_is_deep
from workers.inside import here, note, wait_for

import perdure

app = perdure.App()


@app.activity
async def gated() -> str:
    note("gated")
    await wait_for("go")
    return here()


@app.actor
async def ledger(ctx):
    entries = [await ctx.receive("in")]
    entries.append(await ctx.run(gated))
    return [*entries, *await ctx.receive_many("in", limit=10)]


def back_up_sqlite(fleet):
    """Returns what restores it."""
    backup = fleet.folder / "backup.db"
    with closing(sqlite3.connect(f"file:{fleet.url}?mode=ro", uri=True)) as db:
        db.execute("VACUUM INTO ?", [str(backup)])

    def restore():
        for path in fleet.folder.glob("store.db*"):
            path.unlink()
        backup.rename(fleet.url)

    return restore


def back_up_postgres(fleet, server):
    if not (pg_dump := find_program("pg_dump")):
        pytest.skip("install PostgreSQL's client programs")
    schema, file = schema_of(fleet.url), f"--file={fleet.folder / 'backup.sql'}"
    subprocess.run([pg_dump, f"--schema={schema}", file, server.url], check=True)

    def restore():
        server.sql(f"DROP SCHEMA {schema} CASCADE")
        subprocess.run([find_program("psql"), "-vON_ERROR_STOP=1", file, server.url], check=True)

    return restore


@postgres_is_deep
def test_a_restored_store_goes_on_from_its_snapshot(fleet, request):
    first = fleet.worker(app, lease=0.3)
    with perdure.connect_sync(fleet.url) as client:
        ref = client.spawn(ledger, id="ledger", send=("in", "read"))
        fleet.await_notes("gated")
        ref.send("in", "unread")
        if fleet.is_sqlite:
            restore = back_up_sqlite(fleet)
        else:
            restore = back_up_postgres(fleet, request.getfixturevalue("postgres_server"))
        ref.send("in", "too late")
        fleet.open("go")
        assert ref.result() == ["read", first.name, "unread", "too late"]
    first.stop()
    restore()
    second = fleet.worker(app, lease=0.3)
    assert fleet.client.ref("ledger").result() == ["read", second.name, "unread"]
    assert fleet.client.spawn(gated).result() == second.name
