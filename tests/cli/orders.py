"""Orders with a typo, and other actors that need repairs, before and after the fix."""

import perdure
from perdure import Context


def build(ledger, fixed=False):
    """`ledger` gets a pair for each piece of work: what it was, and for whom."""
    app = perdure.App()

    def note(what):
        ledger.append((what, perdure.current_activity().actor_id))

    @app.activity
    async def charge() -> None:
        note("charge")

    @app.activity
    async def refund() -> None:
        note("refund")

    @app.activity
    async def ship() -> str:
        return {"address": "home"}["address" if fixed else "adress"]

    @app.activity(retry=perdure.Retry(9, delay=3600, max_delay=3600))
    async def pack(name: str) -> str:
        activity = perdure.current_activity()

        async def fold() -> None:
            note("fold")

        await activity.step(name, fold)
        return {"box": name}["box" if fixed else "bocks"]

    @app.actor
    async def order(ctx: Context) -> list:
        await ctx.run(charge)
        return [await ctx.run(ship), await ctx.receive("notes"), await ctx.receive("notes")]

    @app.actor
    async def saga(ctx: Context) -> str:
        await ctx.run(charge)
        try:
            return await ctx.run(ship)
        except perdure.ActivityFailed:
            await ctx.run(refund)
            raise

    @app.actor
    async def tidy(ctx: Context) -> str:
        try:
            await ctx.run(charge)
            return {"total": "paid"}["total" if fixed else "totl"]
        finally:
            await ctx.run(refund)

    @app.actor
    async def packer(ctx: Context, name: str, attempts: int = 9) -> str:
        ctx.emit(name, 1)
        retry = perdure.Retry(attempts, delay=3600, max_delay=3600)
        return await ctx.run(pack.options(retry=retry), name)

    @app.actor
    async def depot(ctx: Context, name: str) -> str:
        return await ctx.call(packer, name, id="packer")

    @app.actor
    async def divider(ctx: Context) -> float:
        return 6 / await ctx.receive("numbers", int)

    return app
