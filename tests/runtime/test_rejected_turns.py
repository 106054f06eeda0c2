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
