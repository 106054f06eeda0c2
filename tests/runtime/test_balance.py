"""What a worker gives up when its peers have less to do."""

import pytest
from runtime.hand_cranked import send, spawn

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


async def beat(machine):
    machine.worker.lease.beat()
    await machine.settle()


async def with_an_idle_peer(start):
    """A worker whose shift is just beginning."""
    machine, peer = start(app), start(app)
    await peer.settle()
    await machine.settle()
    await beat(machine)
    shift = machine.worker.claiming.shift
    machine.advance(shift.until_end(machine.env.time))
    machine.advance(shift.until_start(machine.env.time))
    return machine, shift


async def test_actors_that_have_only_just_come_are_no_load(start):
    machine, _ = await with_an_idle_peer(start)
    machine.advance(60_000)
    await machine.settle(*(spawn(reader, id) for id in IDS[:5]))
    machine.advance(SECOND // 20)
    await beat(machine)
    await machine.settle(*(spawn(reader, id) for id in IDS[5:]))
    assert kept(machine) == 10


async def test_the_surplus_goes_when_the_shift_ends_and_does_not_come_straight_back(start):
    machine, shift = await with_an_idle_peer(start)
    await machine.settle(*(spawn(reader, id) for id in IDS))
    machine.advance(120_000)
    await beat(machine)
    assert kept(machine) == 10
    machine.advance(shift.until_end(machine.env.time))
    await machine.settle()
    await machine.settle(*(send(id, 1) for id in IDS))
    assert kept(machine) == 5


async def test_in_its_shift_a_worker_with_more_than_its_share_leaves_nothing_waiting(start):
    machine, _ = await with_an_idle_peer(start)
    await machine.settle(*(spawn(reader, id) for id in IDS))
    machine.advance(180_000)
    await beat(machine)
    assert kept(machine) == 5
    machine.advance(60_000)
    await machine.settle(*(send(id, 1) for id in IDS))
    assert kept(machine) == 10
