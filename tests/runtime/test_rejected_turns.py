"""What a worker does after the store has rejected a turn."""

import anyio
import anyio.lowlevel
import pytest
from runtime.hand_cranked import send, spawn

import perdure
from perdure.journal.errors import WriteRejected
from perdure.journal.writes import Turn
from perdure.plugins.sql import commit

pytestmark = pytest.mark.anyio


async def test_an_actor_that_is_released_and_claimed_in_one_commit_has_one_activation(
    start, monkeypatch
):
    app, gates = perdure.App(), {name: anyio.Event() for name in "ab"}

    @app.activity
    async def held(name):
        await gates[name].wait()
        return name

    @app.actor
    async def pair(ctx):
        async def branch(name):
            return await ctx.run(held, await ctx.run(held, name))

        return await ctx.gather(branch("a"), branch("b"))

    apply = commit.apply

    def reject_local_results(tx, batch, lock):
        if any(type(write) is Turn and write.finished for write in batch):
            raise WriteRejected("too large")
        return apply(tx, batch, lock)

    machine = start(app)
    await machine.settle(spawn(pair, "x"))
    await machine.commit(send("x", 0, queue="other"))  # The actor is due once it is released.
    [old] = machine.cache.by_uid.values()
    gates["a"].set()
    await anyio.wait_all_tasks_blocked()
    with monkeypatch.context() as patch:
        patch.setattr(commit, "apply", reject_local_results)
        machine.worker.claiming.search_soon()
        await machine.committer.commit_once()
    assert list(machine.cache.by_uid.values()) not in ([], [old])
    assert old.engine.dead
    gates["b"].set()
    await anyio.wait_all_tasks_blocked()
    await machine.settle()
    assert machine.result("x") == ["a", "b"]


async def test_a_result_that_a_failed_commit_left_unstored_is_stored_at_closing(
    tmp_path, monkeypatch
):
    app, runs, failed = perdure.App(), [], anyio.Event()
    apply = commit.apply

    @app.activity
    async def once():
        runs.append(1)
        monkeypatch.setattr(commit, "apply", fail_until_closed)
        return len(runs)

    def fail_until_closed(tx, batch, lock):
        if rt._host.committer.closed is None:
            rt._host.env.backend.post(failed.set)
            raise perdure.StoreError("the disk is full")
        return apply(tx, batch, lock)

    monkeypatch.setattr("perdure.runtime.worker.Worker._end_backoff", lambda worker: None)
    monkeypatch.setattr("perdure.runtime.worker.Worker.drain", lambda worker: None)
    async with app.open(tmp_path / "store.db") as rt:
        await rt.spawn(once, id="x")
        await failed.wait()
    monkeypatch.undo()
    async with app.open(tmp_path / "store.db") as again:
        assert await again.ref("x").result() == 1
