"""A worker for the runs with kills: python shop.py DATABASE STORE."""

import asyncio
import sys

import sqlalchemy as sa

import perdure
from perdure.integrations.sqlalchemy import Database

app = perdure.App()
db = Database(sa.create_engine(sys.argv[1]))


@app.activity
@db.transaction
def book(session, order: int) -> None:
    session.execute(sa.text("INSERT INTO ledger VALUES (:entry)"), {"entry": str(order)})


@app.actor
async def checkout(ctx, order: int) -> None:
    await ctx.run(book, order)


@app.actor
async def log(ctx) -> None:
    await ctx.wait_signal("never")


async def main():
    async with app.open(sys.argv[2], plugins=[db], lease=2, max_activities=8) as rt:
        print("serving", flush=True)
        await rt.serve()


asyncio.run(main())
