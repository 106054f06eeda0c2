import anyio
import pytest

import perdure
from perdure import Item


@pytest.mark.anyio
@pytest.mark.parametrize("sync", [0, 1])
async def test_it(store_url, sync):
    app = perdure.App()
    calls = []

    async def part(n: int) -> int:
        calls.append(n)
        a = perdure.current_activity()
        await a.emit("s", f"p{n}")
        if n == 2 and a.attempt < 3:
            await anyio.sleep(0.05)
            raise OSError
        return n

    def spart(n: int) -> int:
        calls.append(n)
        a = perdure.current_activity()
        a.emit("s", f"p{n}")
        if n == 2 and a.attempt < 3:
            raise OSError
        return n

    @app.activity(retry=perdure.Retry(3, delay=0.01))
    async def act() -> int:
        a = perdure.current_activity()
        for n in range(4):
            await a.emit("s", f"o{n}")
            await a.step(f"k{n}", part if n else spart, n)
        return 1

    @app.activity(retry=perdure.Retry(3, delay=0.01), on_crash="fail")
    def sact() -> int:
        a = perdure.current_activity()
        for n in range(4):
            a.emit("s", f"o{n}")
            a.step(f"k{n}", spart, n)
        return 1

    @app.actor
    async def main(ctx):
        ctx.emit("s", "first")
        await ctx.run(sact if sync else act)
        ctx.close_stream("s")
        await ctx.receive("x")

    async with app.open(store_url) as rt:
        ref = await rt.spawn(main)
        text = {}
        async for i in ref.stream("s", str):
            if isinstance(i, Item):
                text[i.offset] = i.value
            else:
                for o in i.offsets:
                    text.pop(o, None)
        want = ["first", *(f"{c}{n}" for n in range(4) for c in "op")]
        assert [*text.values()] == want
        assert [i.value async for i in ref.stream("s", str)] == want
        assert calls == [0, 1, 2, 2, 2, 3]
        print(await ref.streams())
        assert await rt.prune() > 0
        with pytest.raises(perdure.StreamPruned):
            [i async for i in ref.stream("s", after=1)]
        assert await rt.check() == []
