"""Small parts of the runtime and the client, each by itself."""

import sqlite3
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import anyio
import pytest
from runtime.hand_cranked import StillWorld, send, spawn
from store_tools import open_store

import perdure
from perdure.client.maintenance import copy_store, find_problems
from perdure.client.sending import encode_reason
from perdure.journal import writes
from perdure.journal.errors import StoreError, WriteRejected
from perdure.journal.notices import Receipt
from perdure.journal.time import SECOND
from perdure.mailbox.envelope import ROW_BYTES
from perdure.plugins.sql import transfer
from perdure.plugins.sql.migrations.steps import table
from perdure.runtime.backend import Isolation
from perdure.runtime.commit import Commit
from perdure.runtime.environment import Environment
from perdure.runtime.inline import InlineCommitPolicy
from perdure.runtime.lease import Heartbeat, Lease
from perdure.runtime.plan import Plan
from perdure.runtime.rejection import commit_in_parts
from perdure.runtime.waiters import RESULT, Waiters

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.actor
async def waiter(ctx):
    await ctx.race(ctx.receive("in"), ctx.sleep(100))
    await ctx.race(ctx.receive("in"), ctx.sleep(10))


def receipt(*outcomes):
    return Receipt(0, [*outcomes], [], None)


def alarms(env):
    return [alarm for alarm in env._alarms if alarm[2] is not None]


# Commits


def frozen(*parts):
    """The writes of a commit of these. Bytes are a send that may share, and text a keyed one."""
    commit = Commit(None)
    for part in parts:
        if isinstance(part, bytes | str):
            key = part if isinstance(part, str) else None
            commit.add_send("ada", "q:in", [b"0" if key else part], key, "", None, key is None)
        else:
            commit.add([part])
    commit.freeze(Plan())
    return commit.writes


@pytest.mark.parametrize("between", ["key", writes.Forget("ada", "ticket")])
def test_sends_share_an_envelope_but_never_overtake_another_write_to_their_actor(between):
    first, _, last = frozen(b"1", b"2", between, b"3")
    assert (first.parts, last.parts) == ([(2, b"1\n2")], [(1, b"3")])


def test_an_envelope_is_closed_by_the_message_that_takes_it_past_its_size():
    [write] = frozen(b"1" * ROW_BYTES, b"2", b"3")
    assert [count for count, _ in write.parts] == [2, 1]


def test_a_commit_that_fails_after_a_part_of_it_was_stored_is_uncertain():
    one, other = writes.Forget("ada", "1"), writes.Forget("ada", "2")

    def commit(group):
        if list(group) == [one]:
            return receipt(None)
        raise WriteRejected("no") if len(group) > 1 else StoreError("down")

    with pytest.raises(StoreError, match="down") as raised:
        commit_in_parts(commit, [[one], [other]])
    assert raised.value.uncertain


def test_a_turn_that_cannot_be_stored_is_logged(caplog):
    def commit(group):
        if group[0].chunk:
            raise WriteRejected("no")
        return receipt(writes.OK)

    assert commit_in_parts(commit, [[writes.Turn(1, 0, 0, 0, b"x")]]).outcomes == [writes.FENCED]
    assert caplog.messages == ["a turn could not be stored: no"]


def test_forgetting_and_releasing_may_be_committed_on_the_loop():
    assert InlineCommitPolicy().allows([writes.Forget("ada", "ticket"), writes.Release(1)], 0)


async def test_a_commit_sets_the_worker_s_clock_by_the_store_s(start):
    machine, seen = start(app), []
    machine.env.observe = lambda *times: seen.append(times)
    await machine.commit()
    assert seen == [(machine.env.time, machine.env.time)]


# Leases


@pytest.mark.parametrize("length, period", [(2, 0.5), (60, 1)])
def test_a_lease_is_renewed_four_times_in_its_length_and_at_least_each_second(length, period):
    assert Lease(None, length * SECOND, int)._period == period


def test_the_beats_from_before_a_commit_are_handed_over_with_it():
    lease, earlier = Lease(SimpleNamespace(commit=lambda *_: receipt()), SECOND, int), []
    lease.beats.append(beat := Heartbeat("worker", None))
    lease.commit(earlier, [])
    assert (earlier, lease.take_beats()) == ([beat], [])


def test_steps_that_keep_changing_are_not_stuck():
    lease = Lease(None, SECOND, int)
    for lease.step in range(3):
        assert (lease._is_stuck(), lease._stuck_for) == (False, 0)


async def test_a_beat_of_unknown_outcome_has_the_worker_free_its_actors(start):
    machine = start(app)
    await machine.settle(spawn(waiter, "ada"))
    [before], lease = machine.cache.by_uid.values(), machine.worker.lease
    lease.beats.append(Heartbeat("an earlier id", None))
    await machine.settle()
    assert [*machine.cache.by_uid.values()] == [before]
    lease.beats.append(Heartbeat(lease.id, None))
    await machine.settle()
    assert not machine.cache.by_uid


async def test_a_lease_that_is_lost_just_before_a_commit_is_reported(start):
    machine, losses = start(app), []
    await machine.settle(spawn(waiter, "ada"))
    worker = machine.worker
    worker._on_loss = lambda: losses.append(1)
    plan = Plan(earlier_beats=[Heartbeat(worker.lease.id, receipt(writes.FENCED))])
    worker.handle_receipt(plan, Commit(None), receipt(), 0)
    assert losses and not worker.lease.held and not machine.cache.by_uid


async def test_a_worker_wakes_the_committer_when_its_back_off_ends(start):
    machine, wakes = start(app), []
    await machine.settle()
    machine.worker._wake = lambda: wakes.append(1)
    machine.worker.handle_failure(Plan(), StoreError("down"))
    assert not machine.worker.has_work()
    machine.advance(SECOND)
    assert wakes and machine.worker.has_work()


# Alarms and waiters


async def test_an_actor_has_one_alarm_at_most_and_none_once_it_has_ended(start):
    machine = start(app)
    await machine.settle()
    others = len(alarms(machine.env))
    for write, own in (spawn(waiter, "ada"), 1), (send("ada", 1), 1), (send("ada", 2), 0):
        await machine.settle(write)
        assert len(alarms(machine.env)) == others + own


async def test_cancelled_alarms_are_swept_up_in_bulk():
    env, sizes = StillWorld(0), []
    for _ in range(500):
        env.cancel(env.at(SECOND, list))
        sizes.append(len(env._alarms))
    assert 64 < max(sizes) < 200


async def test_a_waiter_that_leaves_takes_only_itself_away():
    waiters = Waiters(None, StillWorld(0))
    with waiters.watch("ada", RESULT) as staying:
        with waiters.watch("ada", RESULT):
            pass
        assert waiters._waiting == {("ada", RESULT): {staying: None}}
    assert waiters._waiting == {}


async def test_the_host_does_not_finalise_the_async_generators_of_actors():
    hooks = sys.get_asyncgen_hooks()
    with Isolation():
        assert sys.get_asyncgen_hooks() == (None, None) != hooks
    assert sys.get_asyncgen_hooks() == hooks


async def test_actors_share_the_memory_for_mail(start):
    cache = start(app).cache
    alone = cache._room()
    cache.by_uid.update(dict.fromkeys(range(64)))
    assert cache._room() == alone // 2
    cache.by_uid.clear()


def test_the_reason_for_a_cancel_is_held_to_the_payload_limit():
    with pytest.raises(perdure.PayloadError, match="the reason"):
        encode_reason(SimpleNamespace(limits=perdure.Limits(payload=100)), "x" * 200)


# Whole stores


def test_a_store_that_is_not_to_be_created_must_exist(tmp_path):
    with closing(sqlite3.connect(tmp_path / "empty.db")) as db:
        db.execute("PRAGMA journal_mode = WAL")
    with pytest.raises(StoreError, match="no perdure store"):
        open_store(tmp_path / "empty.db", create=False)


def test_a_table_that_a_migration_makes_has_its_key():
    assert "PRIMARY KEY (uid, name)" in table("streams", "uid name:TEXT", "body:BLOB?")


async def test_a_copy_goes_in_batches_and_counts_its_rows(start, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_BATCH_ROWS", 2)
    machine, batches = start(app), []
    machine.store.commit(None, [spawn(waiter, id) for id in "abc"])
    with open_store(tmp_path / "copy.db") as copy:
        count = copy_store(machine.store, copy, lambda _, rows: batches.append(rows))
    assert (2 * count, max(batches)) == (sum(batches), 2)


async def test_a_check_finds_an_ended_actor_with_no_ending_and_rows_of_no_actor(start):
    machine = start(app)
    await machine.settle(spawn(waiter, "ada"), spawn(waiter, "bob"))
    assert find_problems(machine.store) == []
    with closing(sqlite3.connect(machine.path)) as db, db:
        [actors] = db.execute("SELECT name FROM sqlite_master WHERE name LIKE '%actors'").fetchone()
        db.execute(f"UPDATE {actors} SET status = 'completed' WHERE id = 'ada'")
        db.execute(f"DELETE FROM {actors} WHERE id = 'bob'")
    problems = "\n".join(find_problems(machine.store))
    assert "does not close with exactly one ending" in problems
    assert "which no actor has" in problems


async def test_spawning_says_whether_it_created_the_actor(tmp_path):
    async with perdure.connect(str(tmp_path / "store.db"), create=True) as client:
        refs = [await client.spawn("waiter", id="ada", exist_ok=True) for _ in range(2)]
        assert [ref.created for ref in refs] == [True, False]
        with pytest.raises(perdure.ActorExists):
            await client.spawn("waiter", id="ada")


async def test_a_read_does_not_wait_for_one_that_was_given_up():
    env, began, go = Environment(), anyio.Event(), threading.Event()

    def slow():
        env.backend.post(began.set)
        go.wait()

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(env.read, slow)
            await began.wait()
            group.cancel_scope.cancel()
        with anyio.fail_after(10):
            assert await env.read(lambda: 1) == 1
    finally:
        go.set()
        env.stop_store_threads()


async def test_reads_go_on_after_threads_could_not_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    env = Environment()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        for _ in range(8):
            with pytest.raises(RuntimeError, match="can't start"):
                await env.read(lambda: 0)
    with anyio.fail_after(10):
        assert await env.read(lambda: 1) == 1
    env.stop_store_threads()
