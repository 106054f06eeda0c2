import anyio
import pytest

import perdure


@pytest.mark.anyio
async def test_it(store_url):
    app = perdure.App()
    calls, bad = [], {"on": True}

    @app.activity
    async def act(name: str) -> str:
        calls.append(name)
        if name == "ship" and bad["on"]:
            raise ValueError("typo")
        if name == "slow" and bad["on"]:
            await anyio.sleep(100)
        return name

    @app.actor
    async def kid(ctx, name: str):
        return await ctx.run(act, name)

    @app.actor(concurrency=2)
    async def order(ctx):
        ctx.label(region="eu")
        await ctx.run(act, "charge")
        m = await ctx.receive("q")
        ctx.kv["m"] = m
        ctx.emit("s", m)
        async with ctx.timeout(50):
            r = await ctx.gather(ctx.call(kid, "ship"), ctx.call(kid, "slow"))
        return [m, *r, await ctx.receive("q"), await ctx.receive("q")]

    async with app.open(store_url) as rt:
        refs = [await rt.spawn(order, id=f"Ö{n}", labels={"c": str(n % 2)}) for n in range(4)]
        for ref in refs:
            await ref.send_many("q", [1, 2, 3])
        for ref in refs:
            with pytest.raises(perdure.ActorFailed):
                await ref.result()
        while (await rt.stats()).activities or (await rt.stats()).actors["running"]:
            await anyio.sleep(0.01)
        bad["on"] = False
        assert await rt.retry(labels={"region": "eu"}, dry_run=True) == 8
        assert await rt.retry(status="failed") == 8
        assert [await r.result() for r in refs] == [[1, "ship", "slow", 2, 3]] * 4
        assert calls.count("charge") == 4
        assert await rt.check() == []
        assert [
            i.id
            async for i in rt.list(
                labels={"c": "1"}, name="order", newest_first=True, status="completed"
            )
        ] == ["Ö3", "Ö1"]
        assert [i.parent async for i in rt.list(parent="Ö1", newest_first=True)] == ["Ö1"] * 2
        assert len([i async for i in rt.list(contains="ö")]) == 4
        ref = refs[0]
        h = await ref.history()
        print(*enumerate(h, 1), sep="\n")
        with pytest.raises(perdure.CannotRetry):
            await ref.rewind(1)
        print(*await ref.rewind(1, force=True))
        assert await ref.result() == [1, "ship", "slow", 2, 3]
        assert calls.count("charge") == 5
        assert [i.value async for i in ref.stream("s")] == [1]
        perdure.testing.replay(app, await ref.history())
        assert await rt.check() == []
        print(await rt.workers())
        assert await rt.delete(status="completed") > 0
        assert await rt.check() == []
