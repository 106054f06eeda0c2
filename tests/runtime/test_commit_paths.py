"""Which commits are made on the event loop, and which are flushed to the disk."""

import sqlite3
from contextlib import closing

import pytest
from runtime.hand_cranked import CROWD, send, spawn
from store_tools import open_store

import perdure
from perdure.journal import writes
from perdure.journal.time import SECOND
from perdure.plugins.sql import commit
from perdure.plugins.sqlite.locks import WriteLock

pytestmark = pytest.mark.anyio
app = perdure.App()
NORMAL, FULL = 1, 2


@app.activity
async def double(n):
    return 2 * n


@app.actor
async def doubler(ctx):
    while True:
        request = await ctx.receive_request("in")
        request.reply(await ctx.run(double, request.value))


@pytest.fixture
def during_commits(monkeypatch):
    """A list of functions to call inside each transaction."""
    callbacks, apply = [], commit.apply

    def spy(tx, batch, lock):
        for callback in callbacks:
            callback(tx.db, batch)
        return apply(tx, batch, lock)

    monkeypatch.setattr(commit, "apply", spy)
    return callbacks


@pytest.fixture
def flushes(during_commits):
    """Each commit's kinds of write, and the setting that SQLite says is in force."""
    seen = []

    def note(db, batch):
        [(level,)] = db.query("PRAGMA synchronous")
        seen.append(({type(write) for write in batch}, level))

    during_commits.append(note)
    return seen


@pytest.fixture
async def machine(start):
    machine = start(app)
    await machine.settle(spawn(doubler, "a"))
    return machine


async def hops(machine, *batch):
    before = machine.env.hops
    assert (await machine.commit(*batch))[0] == writes.OK
    return machine.env.hops - before


def unread(value=1):
    return send("a", value, queue="other")


async def test_a_message_and_its_activity_take_three_commits_and_no_hop(machine):
    before = machine.env.hops
    assert await machine.settle(send("a", 1)) == 3
    assert machine.env.hops == before


@pytest.mark.parametrize(
    "batch",
    [[unread(), *CROWD], [unread("x" * 200_000)], [writes.Terminate("a", b"[]", b"")]],
    ids=["many", "large", "unbounded"],
)
async def test_a_commit_that_may_be_long_leaves_the_event_loop(machine, batch):
    assert await hops(machine, *batch) == 1


async def test_an_ending_that_buries_a_backlog_leaves_the_event_loop(machine):
    await machine.settle(*(unread() for _ in range(300)))
    await machine.commit(writes.Cancel("a", b""))
    before = machine.env.hops
    assert await machine.settle() == 1
    assert (machine.row("a").dead, machine.env.hops - before) == (300, 1)


async def test_no_commit_begins_on_the_event_loop_once_closing_has_begun(machine):
    """Its unfinished part could queue behind the closing of the store, which waits for it."""
    machine.committer.submit(unread())
    machine.committer.close(perdure.RuntimeClosed("closed"))
    before = machine.env.hops
    await machine.committer.commit_once()
    assert (machine.env.hops - before, machine.row("a").unread) == (1, 1)


async def test_an_admission_hook_is_not_called_on_the_event_loop(start):
    class Vet:
        @perdure.hookimpl
        def perdure_admit(self):
            pass

    machine = start(app, plugins=[Vet()])
    await machine.settle(spawn(doubler, "a"))
    assert await hops(machine, unread()) == 1


@pytest.mark.parametrize(
    ("durations", "expected"),
    [
        ([2000, 2000, 2000, 0, 0], [0, 0, 0, 1, 1]),
        ([25_000, 0], [0, 1]),
        ([2000, 2000, 0, 2000, 2000, 0], [0] * 6),
    ],
    ids=["slow disk", "one stall", "checkpoints"],
)
async def test_a_slow_disk_closes_the_shortcut_for_a_while(
    machine, during_commits, durations, expected
):
    delays = iter(durations)
    during_commits.append(lambda db, batch: machine.advance(next(delays, 0)))
    assert [await hops(machine, unread()) for _ in durations] == expected
    machine.advance(3 * SECOND)
    assert await hops(machine, unread()) == 0


@pytest.mark.timeout(10)  # Waiting would be a deadlock: only the hop lets go of the lock.
@pytest.mark.parametrize("holder", ["another store", "another program", "a beat"])
async def test_the_event_loop_never_waits_for_a_lock(machine, holder):
    with closing(WriteLock(machine.path)) as lock, closing(sqlite3.connect(machine.path)) as db:
        if holder == "another program":
            db.execute("BEGIN IMMEDIATE")
            machine.env.before_hop = db.rollback
        else:
            held = lock if holder == "another store" else machine.worker.lease._beating
            assert held.acquire()
            machine.env.before_hop = held.release
        assert await hops(machine, unread()) == 1
    assert machine.row("a").unread == 1


async def test_only_polls_fetches_and_beats_skip_the_flush(flushes, start):
    machine = start(app)
    await machine.settle(spawn(doubler, "a"))
    for n in range(3):  # The setting goes back and forth, on both paths.
        machine.worker.lease.beat()
        await machine.settle(send("a", n))
        machine.worker.claiming.search_soon()
        await machine.settle()
        await machine.settle(send("a", n), *CROWD)
        with open_store(machine.path, clock=machine.env.now) as other:
            other.commit(None, [send("a", n)])
        machine.worker.claiming.search_soon()
        await machine.settle()
        machine.worker.claiming.search_soon()
        await machine.settle(unread())
    passing = {writes.Poll, writes.Fetch, writes.Beat}
    assert set().union(*(kinds for kinds, level in flushes if level == NORMAL)) == passing
    assert all(level == (NORMAL if kinds <= passing else FULL) for kinds, level in flushes)
    assert ({writes.Send, writes.Poll}, FULL) in flushes


def test_process_durability_flushes_nothing(flushes, tmp_path):
    with open_store(tmp_path / "store.db", durability="process") as store:
        store.commit(None, [spawn(doubler, "a")])
        store.commit_now(None, [unread()])
    assert [level for _, level in flushes] == [NORMAL, NORMAL]
