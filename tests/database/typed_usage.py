"""Checked, never run."""

from dataclasses import dataclass
from typing import assert_type

from order_service import app, checkout, db, pay
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from perdure import Context


@app.activity(timeout=5)
@db.transaction
async def count(session: AsyncSession, table: str) -> int:
    return len(table)


@db.transaction  # rejected
def no_session(order: int) -> None: ...


@app.entity
@dataclass
class Stock:
    left: int = 0

    def take(self, ctx: Context, count: int) -> None:
        self.left -= count


@app.actor
async def uses(ctx: Context) -> None:
    assert_type(await ctx.run(pay, 1), bool)
    assert_type(await ctx.run(count, "orders"), int)
    await ctx.run(pay, "one")  # rejected
    await ctx.run(pay)  # rejected
    await ctx.run(count, 1)  # rejected


def place(session: Session, awaited: AsyncSession) -> None:
    outbox = db.outbox(session)
    assert_type(db.outbox(awaited).spawn(checkout, 1, group="g"), str)
    outbox.spawn(pay, 1)
    outbox.tell(Stock, "tea", Stock.take, 1)
    db.outbox("session")  # rejected
    outbox.spawn(checkout, "one")  # rejected
    outbox.spawn(checkout)  # rejected
    outbox.spawn(checkout, 1, priority="high")  # rejected
    outbox.spawn(checkout, 1, labels={"customer": 42})  # rejected
    outbox.tell(Stock, "tea", Stock.take, "one")  # rejected
    outbox.send(1, "queue", None)  # rejected
