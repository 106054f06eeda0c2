"""A method's stream items take effect with its state, or not at all."""

from dataclasses import dataclass

import pytest

import perdure
from perdure import testing

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.entity
@dataclass
class Ticker:
    async def publish(self, ctx, value: int, close: bool, fail: bool) -> None:
        ctx.emit("prices", value)
        if close:
            ctx.close_stream("prices")
        await ctx.sleep(10)
        if fail:
            raise perdure.Fail("no")


async def stored(entity):
    return [item.value async for item in entity.ref.stream("prices", follow=False)]


async def test_a_method_that_fails_emits_and_closes_nothing():
    async with testing.open(app) as rt:
        ticker = rt.entity(Ticker, "x")
        with pytest.raises(perdure.AskFailed):
            await ticker.ask(Ticker.publish, 1, True, True)
        await ticker.ask(Ticker.publish, 2, True, False)
        assert [item.value async for item in ticker.ref.stream("prices")] == [2]
        with pytest.raises(perdure.AskFailed, match="has been closed"):
            await ticker.ask(Ticker.publish, 3, False, False)


async def test_held_items_outlast_a_restart_and_are_stored_once():
    async with testing.open(app) as rt:
        ticker = rt.entity(Ticker, "x")
        await ticker.tell(Ticker.publish, 1, False, False)
        await rt.advance(5)
        assert await stored(ticker) == []
        await rt.restart()
        await rt.advance(5)
        assert await stored(ticker) == [1]
