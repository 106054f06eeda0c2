"""The entities that these tests share."""

from dataclasses import dataclass, field

import perdure
from perdure import Context

app = perdure.App()


class Overdrawn(Exception):
    def __init__(self, short: int) -> None:
        super().__init__(f"{short} short")
        self.short = short


@dataclass
class Cash:
    amount: int


@dataclass
class Cheque:
    amount: int


@app.activity
async def confirm(amount: int) -> int:
    return amount


@app.entity(raises=Overdrawn)
@dataclass
class Account:
    balance: int = 0
    entries: list[int] = field(default_factory=list)

    async def deposit(self, ctx: Context, amount: int = 1) -> int:
        self.balance += amount
        self.entries.append(amount)
        return self.balance

    async def deposit_slowly(self, ctx: Context, amount: int) -> int:
        before = self.balance
        self.balance = before + await ctx.run(confirm, amount)
        return self.balance

    def withdraw(self, ctx: Context, amount: int) -> int:
        self.balance -= amount
        self.entries.append(-amount)
        if self.balance < 0:
            raise Overdrawn(-self.balance)
        return self.balance

    def accept(self, ctx: Context, payment: Cash | Cheque) -> Cash | Cheque:
        return payment

    async def transfer(self, ctx: Context, to: str, amount: int) -> int:
        self.withdraw(ctx, amount)
        return await ctx.entity(Account, to).ask(Account.deposit, amount)

    async def hold(self, ctx: Context) -> None:
        self.balance = -1
        ctx.kv["held"] = True
        ctx.set_status("held")
        await ctx.wait_signal("release")

    def is_rich(self) -> bool:
        return self.balance > 100
