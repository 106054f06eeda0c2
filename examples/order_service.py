"""An order service on FastAPI. An order and the start of its checkout are one transaction.

From this folder, with perdure[sqlalchemy], fastapi and uvicorn installed:

    uvicorn order_service:api

Then place orders. Kill the server at any point: each order is still paid for exactly once.

    curl localhost:8000/accounts/ada/deposits --json 1000
    curl localhost:8000/orders --json '{"customer": "ada", "cents": 300, "express": true}'
    curl localhost:8000/orders/1
    curl localhost:8000/orders/1/delivery --request POST
    perdure show actors.db order-1
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import create_engine, update
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import perdure
from perdure import Context
from perdure.integrations.sqlalchemy import Database

MOST_CENTS = 10**9

app = perdure.App()
engine = create_engine("sqlite:///shop.db")
db = Database(engine)


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    customer: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    cents: Mapped[int]
    status: Mapped[str] = mapped_column(default="placed")


@app.activity
@db.transaction
def pay(session: Session, order_id: int) -> bool:
    """However often it is attempted, the account is debited once."""
    order = session.get_one(Order, order_id)
    debit = (
        update(Account)
        .where(Account.customer == order.customer, Account.cents >= order.cents)
        .values(cents=Account.cents - order.cents)
    )
    paid = session.scalar(debit.returning(Account.cents)) is not None
    order.status = "paid" if paid else "declined"
    return paid


@app.activity
@db.transaction
def close(session: Session, order_id: int) -> None:
    session.get_one(Order, order_id).status = "delivered"


@app.actor
async def checkout(ctx: Context, order_id: int) -> None:
    if await ctx.run(pay, order_id):
        await ctx.wait_signal("delivered")
        await ctx.run(close, order_id)


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    Base.metadata.create_all(engine)
    db.metadata.create_all(engine)
    async with app.open("actors.db", plugins=[db]):
        yield


api = FastAPI(lifespan=lifespan)


class NewOrder(BaseModel):
    customer: str = Field(pattern=r"^[\w-]{1,64}$")
    cents: int = Field(gt=0, le=MOST_CENTS)
    express: bool = False


@api.post("/orders", status_code=201)
def place(new: NewOrder) -> int:
    with Session(engine) as session, session.begin():
        session.add(order := Order(customer=new.customer, cents=new.cents))
        session.flush()  # For its id.
        db.outbox(session).spawn(
            checkout,
            order.id,
            id=f"order-{order.id}",
            labels={"customer": new.customer},
            priority=1 if new.express else 0,
        )
        return order.id


def find(session: Session, order_id: int) -> Order:
    if not 0 < order_id < 2**63 or (order := session.get(Order, order_id)) is None:
        raise HTTPException(404, "no such order")
    return order


@api.get("/orders/{order_id}")
def status(order_id: int) -> str:
    with Session(engine) as session:
        return find(session, order_id).status


@api.post("/orders/{order_id}/delivery", status_code=202)
def confirm_delivery(order_id: int) -> None:
    with Session(engine) as session, session.begin():
        if (status := find(session, order_id).status) != "paid":
            raise HTTPException(409, f"the order is {status}")
        db.outbox(session).signal(f"order-{order_id}", "delivered", key="once")


@api.post("/accounts/{customer}/deposits")
def deposit(customer: str, cents: Annotated[int, Body(gt=0, le=MOST_CENTS)]) -> int:
    """Returns the balance."""
    row = insert(Account).values(customer=customer, cents=cents)
    add = row.on_conflict_do_update(["customer"], set_={"cents": Account.cents + cents})
    with Session(engine) as session, session.begin():
        return session.execute(add.returning(Account.cents)).scalar_one()
