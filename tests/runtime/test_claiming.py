"""How much a worker claims, and when."""

import pytest
from runtime.hand_cranked import spawn

import perdure

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("microseconds", [100, 2000])  # Of a step. A round has 6,000.
async def test_a_crowd_of_new_actors_does_not_keep_a_later_one_in_the_store(start, microseconds):
    app, order = perdure.App(), []

    @app.actor
    async def crowded(ctx):
        order.append(ctx.id)
        machine.env.time += microseconds

    @app.actor
    async def other(ctx):
        order.append(ctx.id)

    machine = start(app, max_resident=5000)
    await machine.settle()
    await machine.commit(*(spawn(crowded, str(n)) for n in range(2000)))
    await machine.commit()
    await machine.settle(spawn(other, "other"))
    assert len(order) == 2001
    assert order.index("other") < 400
