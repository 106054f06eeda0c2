from contextlib import suppress

import anyio
from entities.bank import Account, Overdrawn, app

import perdure


class RollOver:
    @perdure.hookimpl
    def perdure_should_continue(self, events):
        return events >= 25


def test_transfers_happen_exactly_once_whatever_the_order_and_the_crashes():
    async def scenario(rt):
        ada, done = rt.entity(Account, "ada"), []

        async def transfer(to):
            with suppress(Overdrawn):
                await ada.ask(Account.transfer, to, 3)
                done.append(to)

        await ada.tell(Account.deposit_slowly, 10)
        async with anyio.create_task_group() as group:
            for to in ("bob", "eve") * 3:
                group.start_soon(transfer, to)
        assert await ada.state() == Account(1, [-3, -3, -3])
        for to in ("bob", "eve"):
            assert (await rt.entity(Account, to).state()).balance == 3 * done.count(to)

    perdure.testing.explore(app, scenario, runs=15, plugins=[RollOver()])
