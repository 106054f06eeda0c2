"""What a worker gives up when its peers have less to do."""

import pytest
from runtime.hand_cranked import spawn

import perdure
from perdure.journal.rows import Filter
from perdure.journal.time import SECOND

pytestmark = pytest.mark.anyio
app = perdure.App()
IDS = [f"a{number}" for number in range(10)]


@app.actor
async def reader(ctx):
    while True:
        await ctx.receive("in")


def kept(machine):
    return sum(row.owner is not None for row in machine.store.actors(Filter(ids=IDS)))


@pytest.mark.parametrize(
    ("age", "is_saturated", "load"),
    [(SECOND // 20, False, 0), (SECOND // 10, False, 10), (0, True, 10)],
)
async def test_actors_are_shared_once_they_have_lasted_or_fill_a_core(
    start, age, is_saturated, load
):
    machine, peer = start(app), start(app)
    await peer.settle()
    await machine.settle(*(spawn(reader, id) for id in IDS))
    machine.advance(age)
    machine.cache.cpu.is_saturated = is_saturated
    [workers] = machine.worker.lease.beat().receipt.outcomes
    await machine.settle()
    assert sorted(worker.load for worker in workers) == [0, load]
    assert kept(machine) == 10 - load // 2
