import os
import subprocess
import sys

import pytest

import perdure

HEAD = """
import asyncio, multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor
import perdure
from perdure.journal import writes as w
from perdure.journal.store import StoreOptions
from perdure.plugins import postgres, sqlite

url, alias = sys.argv[1:]
fork = multiprocessing.get_context("fork")
app = perdure.App()

def open_store():
    options = StoreOptions()
    return postgres.perdure_open_store(url, options) or sqlite.perdure_open_store(url, options)

def send(count):
    with perdure.connect_sync(alias) as client:
        return sum(client.ref("x").send("inbox", n) for n in range(count))
"""


def run(script, url, alias=None):
    with perdure.connect_sync(url) as client:
        client.spawn("absent", id="x")
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", "-c", HEAD + script]
    done = subprocess.run([*command, url, alias or url], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def unread(url):
    with perdure.connect_sync(url) as client:
        assert client.check() == []
        return client.ref("x").info().unread


@pytest.mark.parametrize("opener", ["app.open", "perdure.connect"])
@pytest.mark.parametrize("early", [0, 1])
def test_all_that_a_child_sends_is_stored_though_its_parent_closes(store_url, opener, early):
    alias = store_url
    if "://" not in store_url:
        os.symlink(store_url, alias := f"{store_url}.link")
    script = f"""
began, closed = fork.Event(), fork.Event()

def child():
    client = perdure.connect_sync(alias)
    for number in range(21):
        if number == {early}:
            began.set()
            closed.wait()
        assert client.ref("x").send("inbox", number)

async def main():
    async with {opener}(url) as client:
        await client.ref("x").send("inbox", 0)
        process.start()
        await asyncio.to_thread(began.wait)

process = fork.Process(target=child)
asyncio.run(main())
closed.set()
process.join()
"""
    run(script, store_url, alias)
    assert unread(store_url) == 22


def test_an_activitys_process_pool_sends_while_the_runtime_commits(store_url):
    script = """
def use_inherited():
    try:
        perdure.current_activity().client.stats()
    except perdure.RuntimeClosed as error:
        return str(error)

@app.activity
def fan_out() -> str:
    for _ in range(3):
        with ProcessPoolExecutor(2, fork) as pool:
            assert sum(pool.map(send, [5, 5])) == 10
    with ProcessPoolExecutor(1, fork) as pool:
        return pool.submit(use_inherited).result()

@app.actor
async def job(ctx: perdure.Context) -> str:
    return await ctx.run(fan_out)

async def main():
    async with app.open(url) as rt:
        result, sent = asyncio.create_task((await rt.spawn(job)).result()), 0
        while not result.done():
            sent += await rt.ref("x").send("inbox", 0)
        print(sent, result.result())

asyncio.run(main())
"""
    sent, refusal = run(script, store_url).split(maxsplit=1)
    assert "cannot cross a fork" in refusal
    assert unread(store_url) == int(sent) + 30


def test_an_inherited_store_refuses_and_closing_it_spares_the_parent(store_url):
    script = """
store = open_store()
store.commit("parent", [w.Join([], 10**12)])
if not os.fork():
    for call in (store.stats, store.check, lambda: store.commit(None, [w.Spawn("y", "a", b"")])):
        try:
            call()
        except perdure.StoreError as error:
            print("before a fork" in str(error))
    store.close()
    sys.exit()
os.wait()
store.database.writer.query("SELECT 1"), getattr(store.database.writer, "sync", int)()
print([worker.id for worker in store.workers()], store.stats().actors["running"])
"""
    assert run(script, store_url) == "True\nTrue\nTrue\n['parent'] 1\n"


@pytest.mark.parametrize("farewell", ["", "send(0)"])
def test_a_child_that_outlives_its_parents_store_leaves_a_newer_wal_alone(tmp_path, farewell):
    script = f"""
store, go = open_store(), fork.Event()
store.stats()
if not os.fork():
    go.wait()
    {farewell}
    sys.exit()
store.close()
if not os.fork():
    (client := perdure.connect_sync(url)).ref("x").send("inbox", 0)
    os._exit(0)  # The message is only in the WAL.
os.wait()
go.set()
os.wait()
"""
    run(script, url := str(tmp_path / "store.db"))
    assert unread(url) == 1


def test_a_fork_during_a_long_read_gives_the_child_a_clear_refusal(tmp_path):
    script = """
from perdure.plugins.sqlite import forks
forks.WAIT_SECONDS = 0
next(tables := open_store().dump())
if not os.fork():
    try:
        send(1)
    except perdure.StoreError as error:
        print(error)
    sys.exit()
os.wait()
list(tables)
send(1)
"""
    assert "forked while its parent was in a long read" in run(script, url := str(tmp_path / "s"))
    assert unread(url) == 1
