"""Standard logging names the actor, and says nothing twice."""

import logging

import pytest

import perdure
from perdure import Context

pytestmark = pytest.mark.anyio
app = perdure.App()


@app.activity
async def broken() -> None:
    raise OSError("no route")


@app.actor
async def talker(ctx: Context) -> None:
    try:
        while True:
            request = await ctx.receive_request("in")
            ctx.log.info("heard %s", request.value, extra={"mine": 1})
            request.reply()
    finally:
        ctx.log.info("leaving")


@app.actor
async def troubled(ctx: Context) -> None:
    ctx.task(ctx.run(broken))
    await ctx.wait_signal("bug")
    raise KeyError("oops")


async def test_ctx_log_carries_the_id_and_is_silent_in_replay_and_eviction(tmp_path, caplog):
    caplog.set_level(logging.INFO, "perdure.actor")
    for word in ("one", "two", "three"):
        async with app.open(tmp_path / "store.db") as rt:
            await (await rt.spawn(talker, id="100%s", exist_ok=True)).ask("in", word)
    assert [(r.name, r.getMessage(), r.actor_id, r.mine) for r in caplog.records] == [
        ("perdure.actor", f"heard {word}", "100%s", 1) for word in ("one", "two", "three")
    ]
    assert {record.funcName for record in caplog.records} == {"talker"}


async def test_the_runtimes_own_records_carry_the_id(caplog):
    async with app.open(":memory:") as rt:
        ref = await rt.spawn(troubled, id="t\n1")
        async for info in ref.watch():
            if [wait.kind for wait in info.waiting_for] == ["signal"]:
                break
        await ref.signal("bug")
        with pytest.raises(perdure.ActorStalled):
            await ref.result()
    attempt, task, stall = caplog.records
    assert "failed on attempt 1" in attempt.message and "a task failed" in task.message
    assert (stall.levelname, stall.exc_info[0]) == ("ERROR", KeyError)
    for record in caplog.records:
        assert record.actor_id == "t\n1"
        assert r"'t\n1'" in record.message
