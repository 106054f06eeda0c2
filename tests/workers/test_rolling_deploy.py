"""G17: two releases of an order service share a store, through a deploy and a rollback."""

import os
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from pydantic import BaseModel
from workers.inside import note

import perdure
from perdure import Context, testing

ORDERS = int(os.environ.get("DEPLOY_ORDERS", 20))  # In each phase.
CUSTOMERS = [f"c{number}" for number in range(ORDERS // 4)]


def release(new):
    app = perdure.App()

    class Price(BaseModel):
        cents: int
        if new:
            tax: int = 0

    class Order(BaseModel):
        id: str
        customer: str
        price: Price
        if new:
            gift: str = ""

    class Receipt(BaseModel):
        order: str
        if new:
            gift: str = ""

    @app.entity
    class Customer(BaseModel):
        orders: list[Order] = []
        spent: int = 0
        if new:
            points: int = 0

            def reward(self, ctx: Context, points: int) -> None:
                self.points += points

        async def record(self, ctx: Context, order: Order) -> None:
            await ctx.sleep(0.001)
            self.orders.insert(0, order)
            self.spent += order.price.cents

    if new:

        @app.activity
        async def charge(order: Order, express: bool = False) -> Receipt:
            note("charged", order=order.id, gift=order.gift, express=express)
            return Receipt(order=order.id, gift=order.gift)

    else:

        @app.activity
        async def charge(order: Order) -> Receipt:
            note("charged", order=order.id, gift="", express=False)
            return Receipt(order=order.id)

    @app.activity
    async def file(receipt: Receipt) -> str:
        return receipt.order

    @app.actor
    async def checkout(ctx: Context, order: Order) -> str:
        filed = await ctx.run(file, await ctx.run(charge, order))
        await ctx.entity(Customer, order.customer).ask(Customer.record, order)
        await ctx.wait_signal("shipped")
        return filed

    if new:

        @app.actor(name="checkout", version=2)
        async def checkout_2(ctx: Context, order: Order) -> str:
            customer = ctx.entity(Customer, order.customer)
            filed = await ctx.run(file, await ctx.run(charge, order, express=True))
            await customer.ask(Customer.record, order)
            await customer.ask(Customer.reward, 1)
            return filed

    newest = checkout_2 if new else checkout
    return SimpleNamespace(app=app, Order=Order, Customer=Customer, checkout=newest, new=new)


OLD, NEW = release(False), release(True)
old_app, new_app = OLD.app, NEW.app


@pytest.mark.parametrize("seed", [1])
def test_g17_a_deploy_and_a_rollback_under_load_lose_nothing(fleet, seed):
    chance, client, placed = random.Random(seed), fleet.client, {}

    def place(*releases):
        """Clients of these releases each start orders. Gives the refs."""
        refs = []
        for _ in range(ORDERS):
            code, id = chance.choice(releases), f"o{len(placed)}"
            price = {"cents": chance.randrange(100), "tax": chance.randrange(1, 9)}
            order = code.Order(id=id, customer=chance.choice(CUSTOMERS), price=price, gift=f"g{id}")
            refs.append(client.spawn(code.checkout, order, id=id))
            placed[id] = order
        return refs

    def recorded():
        return sum(len(client.entity(NEW.Customer, key).state().orders) for key in CUSTOMERS)

    def settle():
        """Every order has got as far as it can without its signal."""

        def settled():
            assert [*client.list(status=["stalled", "failed"])] == []
            running = [*client.list(name="checkout", version=2, status="running")]
            return not running and recorded() == len(placed)

        fleet.until(settled, "the orders are recorded")

    small = {"max_resident": 4}
    first, second = fleet.workers(2, old_app, **small)
    place(OLD)
    third = fleet.worker(new_app, **small)
    place(OLD, NEW)
    first.kill()
    fourth = fleet.worker(new_app, **small)
    place(OLD, NEW)
    second.stop()
    place(NEW)
    fleet.workers(2, old_app, **small)  # The rollback.
    place(OLD, NEW)
    third.stop()
    place(OLD, NEW)
    settle()
    fourth.stop()
    place(OLD)
    settle()

    versions = {id: client.ref(id).info().version for id in placed}
    for id in placed:
        if versions[id] == 1:
            client.ref(id).signal("shipped")
    assert [client.ref(id).result() for id in placed] == [*placed]
    for key in CUSTOMERS:
        state = client.entity(NEW.Customer, key).state()
        own = {id: order for id, order in placed.items() if order.customer == key}
        expected = {id: NEW.Order(**order.model_dump()).model_dump() for id, order in own.items()}
        assert {order.id: order.model_dump() for order in state.orders} == expected
        assert state.spent == sum(order.price.cents for order in own.values())
        assert state.points == sum(versions[id] == 2 for id in own)
    for charged in fleet.notes("charged"):
        assert charged["gift"] == getattr(placed[charged["order"]], "gift", "")
        assert charged["express"] == (versions[charged["order"]] == 2)
    for info in client.list():
        assert (info.dead_letters, info.error) == (0, None)
        testing.replay(new_app, client.ref(info.id).history())
    offers = [member.log.count("other workers") for member in fleet.members]
    print(f"versions {Counter(versions.values())}, offers by each worker {offers}")
    assert {*versions.values()} == {1, 2} and sum(offers)
