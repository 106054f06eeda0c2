"""G13: leaving memory, by eviction or by shutdown, is invisible to the journal and the world."""

import gc
import logging
from contextlib import suppress

import anyio
import pytest
from behaviour.harness import DAY, both_backends, once, together, until, waiting

import perdure

pytestmark = pytest.mark.anyio


async def test_g13_clean_up_code_does_nothing_on_eviction_or_shutdown(rig, app, caplog):
    ran, unwound = [], []

    @app.activity
    async def refund():
        ran.append("refund")

    @app.actor
    async def tidy(ctx):
        request = await ctx.receive_request("q")
        effects = [
            lambda: ctx.run(refund),
            lambda: ctx.send("b", "q", "goodbye"),
            lambda: ctx.spawn("orphan", id="orphan"),
            lambda: ctx.task(ctx.run(refund)),
            lambda: ctx.kv.update(closed=True),
            lambda: ctx.set_status("closed"),
            lambda: ctx.patched("closed"),
            lambda: ctx.log.error("closed"),
            lambda: request.fail(ValueError()),
            lambda: ctx.continue_as_new(),
        ]

        async def guard(effect):
            try:
                await ctx.sleep(DAY)
            except BaseException:
                unwound.append(ctx.id)
                await effect()
            finally:
                await effect()

        for effect in effects:
            ctx.task(guard(effect))
        try:
            async with ctx.timeout(DAY):
                await ctx.wait_signal("never")
        finally:
            return "finished"  # noqa: B012

    async def snapshot(ref):
        info = await ref.info()
        return await ref.history(), await ref.kv(), info.status, info.custom_status, info.unread

    async with rig.open(app, max_resident=1) as rt:
        before = {}
        for id in "ab":
            await waiting(ref := await rt.spawn(tidy, id=id, send=("q", 1)), "signal")
            before[id] = await snapshot(ref)
        await until(lambda: "a" in unwound)
    assert "b" in unwound
    gc.collect()
    async with rig.connect() as client:
        assert {id: await snapshot(client.ref(id)) for id in "ab"} == before
        with pytest.raises(perdure.ActorNotFound):
            await client.ref("orphan").info()
    assert ran == []
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@both_backends
@pytest.mark.parametrize("error", [ValueError, SystemExit, BaseException])
async def test_g13_whatever_clean_up_code_raises_harms_nobody(rig, app, error):
    @app.actor
    async def grumpy(ctx):
        try:
            return await ctx.receive("q")
        except GeneratorExit:
            raise error from None

    async with rig.open(app, max_resident=1) as rt:
        for id in "abc":
            await waiting(await rt.spawn(grumpy, id=id), "message")
        await rt.ref("a").send("q", "fine")
        assert await rt.ref("a").result() == "fine"


@once
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Python names it.
async def test_g13_an_actor_that_swallows_every_exception_can_still_be_evicted(rig, app):
    spins = []

    @app.actor
    async def stubborn(ctx):
        while len(spins) < 100_000:  # So that a failure is not a hang.
            with suppress(BaseException):
                ctx.set_status("waiting")
                return await ctx.receive("q")
            spins.append(None)

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(stubborn, id="a"), "message")
    assert len(spins) < 100_000
    async with rig.open(app) as rt:
        await rt.ref("a").send("q", "fine")
        assert await rt.ref("a").result() == "fine"
    spins += [None] * 100_000  # Let it end when it is collected.


@both_backends
async def test_a_resident_actor_is_never_replayed_and_an_evicted_one_is(rig, app):
    starts = []

    @app.actor
    async def echo(ctx):
        starts.append(ctx.id)
        while True:
            (await ctx.receive_request("q")).reply(ctx.id)

    async with rig.open(app, max_resident=2) as rt:
        for id in "ababab" + "cba":
            ref = await rt.spawn(echo, id=id, exist_ok=True)
            assert await ref.ask("q", None) == id
    assert starts == ["a", "b", "c", "a"]


@both_backends
async def test_garbage_collection_destroys_no_waiting_actor_or_activity(rig, app):
    release, started = anyio.Event(), []

    @app.activity
    async def hold(n: int) -> int:
        started.append(n)
        await release.wait()
        return n

    @app.actor
    async def waiter(ctx, n: int):
        async def forgotten():
            ctx.kv["task"] = await ctx.wait_signal("go")

        ctx.task(forgotten())
        return await ctx.run(hold, n), await ctx.receive("q"), ctx.kv["task"]

    async with rig.open(app) as rt:
        await together(*(rt.spawn(waiter, n, id=f"w{n}") for n in range(5)))
        await until(lambda: len(started) == 5)
        for step in (lambda ref: ref.signal("go", "s"), lambda ref: ref.send("q", "m")):
            gc.collect()
            await together(*(step(rt.ref(f"w{n}")) for n in range(5)))
        release.set()
        for n in range(5):
            assert await rt.ref(f"w{n}").result() == [n, "m", "s"]
    assert len(started) == 5
