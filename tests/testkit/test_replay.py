import pytest

import perdure
from perdure import Context
from perdure.testing import load_history, replay, save_history

pytestmark = pytest.mark.anyio


def shop(price=5, version=1):
    app = perdure.App()

    @app.activity
    async def charge(amount: int) -> str:
        return f"paid {amount}"

    @app.actor(version=version)
    async def order(ctx: Context, rounds: int = 1) -> str:
        ctx.kv["count"] = ctx.kv.get("count", 0) + await ctx.receive("items", int)
        receipt = await ctx.run(charge, price * ctx.kv["count"])
        if rounds > 1:
            ctx.continue_as_new(rounds - 1)
        return receipt

    return app


async def test_a_saved_history_passes_on_the_same_code_and_fails_on_other_code(tmp_path):
    async with shop().open(":memory:") as rt:
        ref = await rt.spawn("order", 2, id="o")
        await ref.send_many("items", [1, 2])
        await ref.result()
        save_history(await ref.history(), tmp_path / "o.jsonl")
    history = load_history(tmp_path / "o.jsonl")
    replay(shop(), history)
    with pytest.raises(perdure.JournalMismatch) as caught:
        replay(shop(price=6), history)
    assert "at event 5 the journal has activity 'charge'" in str(caught.value)
    assert "the code gives activity 'charge'" in str(caught.value)
    assert "await ctx.run(charge" in str(caught.value)
