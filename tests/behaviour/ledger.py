"""Accounts whose total must never change. As a script, it is a worker that serves them."""

import sys
from dataclasses import dataclass

import anyio

import perdure
from perdure import Context

app = perdure.App()


@app.activity
async def audit() -> None:
    await anyio.lowlevel.checkpoint()


@app.entity
@dataclass
class Purse:
    balance: int = 100

    def add(self, ctx: Context, amount: int) -> None:
        self.balance += amount
        ctx.kv["balance"] = self.balance
        if self.balance < 0:
            raise perdure.Fail("overdrawn")

    async def pay(self, ctx: Context, to: str, amount: int) -> None:
        await ctx.entity(Purse, to).tell(Purse.add, amount)
        await ctx.run(audit)
        self.add(ctx, -amount)  # It may fail, with the deposit already told.

    async def pay_and_fail(self, ctx: Context, to: str, amount: int) -> None:
        await self.pay(ctx, to, amount)
        raise perdure.Fail("too late")

    async def pay_by_ask(self, ctx: Context, to: str, amount: int) -> None:
        self.add(ctx, -amount)
        await ctx.entity(Purse, to).ask(Purse.add, amount)

    async def pay_twice(self, ctx: Context, to: str, amount: int) -> None:
        """The ask commits the first payment, so only the second can be rolled back."""
        await self.pay(ctx, to, amount)
        await ctx.entity(Purse, to).ask(Purse.add, 0)
        await self.pay_and_fail(ctx, to, amount)

    def pay_later(self, ctx: Context, to: str, amount: int) -> None:
        ctx.alarm(str(ctx.uuid()), 0, self.pay if amount % 2 else self.pay_and_fail, to, amount)


async def serve(url):
    async with app.open(url, lease=0.2) as rt:
        await rt.serve()


if __name__ == "__main__":
    anyio.run(serve, sys.argv[1])
