"""An order that is either shipped or wholly undone, whenever the process dies.

From this folder:

    python order_saga.py

It places three orders: one is shipped, one is declined, and one is paid but cannot be delivered.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta

import perdure
from perdure import Context

PAY_WITHIN = timedelta(minutes=15)
PERSIST = perdure.Retry(attempts=100, max_delay=timedelta(hours=1))

app = perdure.App()


@dataclass
class Order:
    item: str
    cents: int
    address: str


class Undeliverable(Exception):
    pass


# The activities stand in for other services. One may run twice after a crash, so pass
# `perdure.current_activity().idempotency_key` to a real service.


@app.activity(retry=PERSIST)
async def reserve(order: Order) -> None:
    print(f"  reserve {order.item}")


@app.activity(retry=PERSIST)
async def release(order: Order) -> None:
    print(f"  release {order.item}")


@app.activity(retry=PERSIST)
async def start_payment(order: Order) -> None:
    """This provider calls the webhook before it has even replied, and then once more."""
    print(f"  charge {order.cents}")
    activity = perdure.current_activity()
    for _ in range(2):
        await webhook(activity.client, activity.actor_id, "event-1", paid=order.cents < 100_000)


@app.activity(retry=PERSIST)
async def void_payment(order: Order) -> None:
    """Cancels the payment, or refunds it if it went through."""
    print(f"  void {order.cents}")


@app.activity(retry=PERSIST, raises=Undeliverable)
async def ship(order: Order) -> str:
    if order.address == "Atlantis":
        raise Undeliverable(f"no courier goes to {order.address}")
    return f"shipped to {order.address}"


@app.actor(raises=Undeliverable)
async def checkout(ctx: Context, order: Order) -> str:
    # Each undo is pushed before its step, since a step that is cut short may have taken effect.
    async with AsyncExitStack() as undo:
        undo.push_async_callback(ctx.run, release, order)
        await ctx.run(reserve, order)

        undo.push_async_callback(ctx.run, void_payment, order)
        await ctx.run(start_payment, order)
        async with ctx.timeout(PAY_WITHIN):
            if not await ctx.wait_signal("payment", bool):
                raise perdure.Fail("the payment was declined")

        receipt = await ctx.run(ship, order)
        undo.pop_all()
    return receipt


async def webhook(client: perdure.Client, order_id: str, event_id: str, paid: bool) -> None:
    """The body of a web handler. An early signal is held, and a repeated key is ignored."""
    try:
        if not await client.ref(order_id).signal("payment", paid, key=event_id):
            print(f"  ignore a repeat of {event_id}")
    except perdure.ActorEnded:
        print(f"  ignore {event_id}, as the order is closed")


async def main() -> None:
    orders = (
        Order("book", 1500, "Oslo"),
        Order("piano", 900_000, "Lima"),
        Order("map", 700, "Atlantis"),
    )
    async with app.open("orders.db") as rt:
        for order in orders:
            print(order)
            ref = await rt.spawn(checkout, order)
            try:
                print(f"  {await ref.result()}")
            except perdure.ActorFailed as error:
                print(f"  failed: {error.message}")


if __name__ == "__main__":
    asyncio.run(main())
