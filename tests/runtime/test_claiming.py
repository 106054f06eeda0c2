"""How much a worker claims, and when."""

import pytest
from runtime.hand_cranked import spawn

import perdure

pytestmark = pytest.mark.anyio


async def test_a_crowd_of_new_actors_does_not_keep_a_later_one_in_the_store(start):
    app, order = perdure.App(), []

    @app.actor
    async def crowded(ctx):
        order.append(ctx.id)
        machine.env.time += 100  # So a round takes about 60 of them.

    @app.actor
    async def other(ctx):
        order.append(ctx.id)

    machine = start(app, max_resident=5000)
    await machine.settle()
    await machine.commit(*(spawn(crowded, str(n)) for n in range(2000)))
    await machine.commit()
    await machine.settle(spawn(other, "other"))
    assert len(order) == 2001
    assert order.index("other") < 300
