"""Make the fixtures, once for each format: `PYTHONPATH=tests python -P -m format.make`."""

import re
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from decimal import Decimal
from unittest.mock import patch

import anyio
from format import frozen
from postgres_server import find_program, postgres

import perdure
from perdure.journal import failures
from perdure.journal.rows import POISON_AT

POISON = f"UPDATE {{}}actors SET crashes = {POISON_AT} WHERE id = 'poisoned'"
OPTIONS = {"durability": "process", "limits": frozen.LIMITS}


class Policies:
    @perdure.hookimpl
    def perdure_trace(self, action, actor_id):
        return f"{action} {actor_id}"

    @perdure.hookimpl
    def perdure_should_continue(self, actor, events, size):
        return actor == "tour"


async def until(look, condition=bool):
    while not condition(await look()):
        await anyio.sleep(0.005)


async def waits(ref, name):
    await until(ref.info, lambda i: any(name in (w.kind, w.name) for w in i.waiting_for))


async def becomes(ref, status):
    await until(ref.info, lambda info: info.status == status)


async def start(rt, actor, id, *args, wait):
    ref = await rt.spawn(actor, *args, id=id)
    await waits(ref, wait)
    return ref


async def end_some(rt):
    await becomes(await rt.spawn("echo", 2**64 - 1, id="completed"), "completed")
    await becomes(await rt.spawn("doomed", id="failed"), "failed")
    await becomes(rt.ref("poisoned"), "failed")
    await becomes(await rt.spawn("buggy", id="stalled", send=("go", 13)), "stalled")
    cancelled = await start(rt, "approval", "cancelled", wait="signal")
    await cancelled.cancel("changed my mind")
    await becomes(cancelled, "cancelled")
    terminated = await start(rt, "approval", "terminated", wait="signal")
    await terminated.send("go", "never read")
    await terminated.terminate("stuck")
    await (await rt.spawn("echo", 0, id="deleted")).result()
    await rt.delete("deleted")


async def leave_waiting(rt):
    await start(rt, "approval", "signalled", wait="signal")
    await start(rt, "approval", "cancelling", wait="signal")
    await start(rt, "sleeper", "sleeper", wait="timer")
    await start(rt, "chance", "chance", wait="go")
    await start(rt, "parent", "parent", wait="child")
    await waits(rt.ref("child"), "go")
    jobs = await start(rt, "jobs", "jobs", wait="activity")
    await until(jobs.activities, lambda found: any(job.last_error for job in found))
    await rt.spawn("echo", "later", id="delayed", delay=frozen.HOUR)
    await rt.schedule("noon", "echo", "tick", cron="0 12 * * *")
    await waits(rt.ref("schedule:noon"), "timer")
    account = rt.entity(frozen.Account, "ada")
    await account.ask(frozen.Account.deposit, Decimal("1.25"))
    await waits(rt.ref("Account:ada"), "timer")


async def leave_halfway(rt):
    oracle = await rt.spawn("oracle", id="oracle")
    await oracle.ask("questions", 10, key="first")
    await start(rt, "asker", "asker", wait="reply")
    await waits(oracle, "go")
    with anyio.move_on_after(0.5):  # It gives up, and leaves its request open.
        await oracle.ask("questions", 30, key="last")
    batch = await rt.spawn("batch", id="batch")
    await batch.send_many("numbers", [1, 2, 3, 4, 5], key="opening")
    await waits(batch, "go")
    typed = await rt.spawn(frozen.typed, frozen.ORDER, id="typed")
    await typed.send_many("changes", ["misfit", frozen.Refund(Decimal("1.10")), frozen.ORDER])
    await waits(typed, "go")
    continued = await rt.spawn("continued", id="continued")
    await continued.send_many("start", ["read", "carried"])
    await waits(continued, "go")
    checkpointed = await rt.spawn("checkpointed", id="checkpointed")
    await checkpointed.send_many("go", [3, 4])
    await until(checkpointed.kv, lambda kv: kv == {"last": 4})
    tour = await start(rt, frozen.tour, "tour", wait="nudge")
    await tour.signal("nudge", "nudged")
    await waits(tour, "go")
    await becomes(rt.ref("spawned"), "completed")


async def fill(store, poison):
    options = OPTIONS | {"plugins": [frozen.Clock(frozen.MADE), Policies()]}
    with anyio.fail_after(20):
        async with perdure.connect(store, **options) as client:
            await client.spawn("reader", id="poisoned")
        poison()
        async with frozen.app.open(store, **options) as rt:
            for step in (end_some, leave_waiting, leave_halfway):
                await step(rt)
        async with perdure.connect(store, **options) as client:
            await client.spawn("reader", id="unstarted", send=("go", "first"))
            await client.ref("cancelling").cancel("too late")
            await client.ref("signalled").signal("approved", "yes")


def make_sqlite():
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/store.db"

        def run(sql):
            with closing(sqlite3.connect(path, isolation_level=None)) as db:
                db.execute(sql)

        anyio.run(fill, path, lambda: run(POISON.format("")))
        run("VACUUM")
        shutil.copy(path, frozen.SQLITE)


def make_dump():
    with postgres() as server:
        poison = POISON.format(f"{frozen.SCHEMA}.")
        anyio.run(fill, server.store_url(frozen.SCHEMA), lambda: server.sql(poison))
        options = ["--schema", frozen.SCHEMA, "--no-owner", "--no-privileges", "--inserts"]
        dump = subprocess.check_output([find_program("pg_dump"), *options, server.url], text=True)
    # Comments, psql's commands and session settings all vary with the version of PostgreSQL.
    dump = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog.set_config).*\n", "", dump)
    frozen.DUMP.write_text(re.sub(r"\n{3,}", "\n\n", dump).strip() + "\n")


def without_directories(error, render=failures._traceback):
    return re.sub(r'File "[^"]*/', 'File "', render(error))


if __name__ == "__main__":
    if frozen.SQLITE.exists() or frozen.DUMP.exists():
        raise SystemExit("This format's fixtures exist, and are frozen. See docs/storage.md.")
    frozen.FIXED = False
    with patch.object(failures, "_traceback", without_directories):
        make_sqlite()
        make_dump()
