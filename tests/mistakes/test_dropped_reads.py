"""A signal wait that is a whole statement harms no message, but was meant to be awaited."""

import pytest

import perdure

app = perdure.App()


@app.actor
async def hasty(ctx):
    ctx.wait_signal("approval")
    _spare = ctx.wait_signal("other")
    return "shipped"


@pytest.mark.anyio
async def test_it_is_logged_with_its_line(caplog):
    async with app.open(":memory:") as rt:
        assert await (await rt.spawn(hasty)).result() == "shipped"
    [warning] = caplog.messages
    assert 'ctx.wait_signal("approval")' in warning
    assert "Put `await` before it" in warning
