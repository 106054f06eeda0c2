"""A small shop whose faults a test can switch on and off."""

import perdure
from perdure import Context

app = perdure.App()
faults = set()
charges = []


@app.activity
async def charge(amount: int) -> str:
    charges.append(amount)
    return f"receipt for {amount}"


@app.activity
async def ship(address: str) -> str:
    if "carrier" in faults:
        raise ConnectionError("the carrier's API refused the connection, " + "again and " * 20)
    return "shipped"


@app.actor
async def order(ctx: Context, amount: int) -> str:
    await ctx.run(charge, amount)
    return await ctx.run(ship, "1 High Street")


@app.actor
async def basket(ctx: Context) -> int:
    total = 0
    while item := await ctx.receive("items"):
        total += item["price"] if "pricing" in faults else item.get("price", 0)
        await ctx.run(charge, total)
    return total


@app.actor
async def checkout(ctx: Context) -> int:
    total = await ctx.call(basket, id=f"{ctx.id}/basket")
    await ctx.wait_signal("approve")
    return total
