"""What an actor draws by chance follows from the seed and from the actor's id."""

from dataclasses import dataclass

import pytest

import perdure
from perdure import Context, testing

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.activity
async def own_key() -> str:
    return perdure.current_activity().idempotency_key


@app.actor
async def child(ctx: Context) -> str:
    return await ctx.run(own_key)


@app.actor
async def drawer(ctx: Context) -> list[str]:
    return [
        await ctx.run(own_key),
        await ctx.call(child),
        str(ctx.uuid()),
        str(ctx.random.random()),
    ]


@app.entity
@dataclass
class Till:
    async def charge(self, ctx: Context) -> str:
        return await ctx.run(own_key)


async def drawn(id, seed=0):
    async with testing.open(app, seed=seed) as rt:
        actor = await rt.spawn(drawer, id=id)
        job = await rt.spawn(own_key, id=f"{id} job")
        charge = await rt.entity(Till, id).ask(Till.charge)
        return [*await actor.result(), await job.result(), charge]


async def test_actors_with_different_ids_share_no_key_across_runtimes():
    assert set(await drawn("order 1")).isdisjoint(await drawn("order 2"))


async def test_one_seed_and_id_repeat_every_key_and_another_seed_none():
    first = await drawn("order")
    assert await drawn("order") == first
    assert set(await drawn("order", seed=1)).isdisjoint(first)


async def test_an_id_that_is_used_again_gets_new_keys():
    async with testing.open(app) as rt:
        first = await (await rt.spawn(own_key, id="order")).result()
        await rt.delete("order")
        assert await (await rt.spawn(own_key, id="order")).result() != first
