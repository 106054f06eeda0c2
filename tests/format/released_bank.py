"""A bank, which the source of the release that wrote format 1 leaves in the middle of its work."""

import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import anyio

import perdure
from perdure import Context, testing
from perdure.plugins.sql.schema import FORMAT

app = perdure.App()


@dataclass
class Price:
    amount: Decimal


@app.activity
async def double(price: Price) -> Price:
    if FORMAT == 1:
        await anyio.sleep_forever()
    return Price(2 * price.amount)


@app.entity
@dataclass
class Account:
    balance: int = 100

    def deposit(self, ctx: Context, amount: int) -> int:
        self.balance += amount
        return self.balance

    async def transfer(self, ctx: Context, amount: int, approved: bool | None = None) -> None:
        self.balance -= amount
        ctx.kv["sent"] = amount
        await ctx.entity(Account, f"{ctx.key}-payee").tell(Account.deposit, amount)
        if not (await ctx.wait_signal("approved") if approved is None else approved):
            raise perdure.Fail("refused")


async def main(store, histories):
    async with app.open(store, durability="process", grace=0) as rt:
        await rt.entity(Account, "idle").ask(Account.deposit, 1)
        await rt.entity(Account, "busy").tell(Account.transfer, 30)
        await rt.spawn(double, Price(Decimal("1.50")), id="job")
        for id, kind in {
            "Account:idle": "message",
            "Account:busy": "signal",
            "job": "activity",
        }.items():
            async for info in rt.ref(id).watch():
                if [wait.kind for wait in info.waiting_for] == [kind]:
                    break
            testing.save_history(await rt.ref(id).history(), Path(histories, f"{id}.jsonl"))


if __name__ == "__main__":
    assert FORMAT == 1
    anyio.run(main, *sys.argv[1:])
