"""Entities and jobs that the release which wrote format 1 left open."""

import os
import subprocess
import sys
from decimal import Decimal

import pytest
from format import released_bank
from format.released_bank import Account, Price, app

from perdure import testing

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("approved", [True, False])
async def test_g17_work_that_was_open_at_the_upgrade_goes_on(
    release, store_url, tmp_path, approved
):
    command = [sys.executable, "-P", released_bank.__file__, store_url, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(release)}, check=True, timeout=60)
    for id in ("Account:idle", "Account:busy", "job"):
        testing.replay(app, testing.load_history(tmp_path / f"{id}.jsonl"))

    async with app.open(store_url) as rt:

        async def balance(key):
            return await rt.entity(Account, key).ask(Account.deposit, 0)

        idle, busy = rt.entity(Account, "idle"), rt.entity(Account, "busy")
        await idle.tell(Account.transfer, 5, approved)
        await busy.ref.signal("approved", approved)
        assert await rt.ref("job").result() == Price(Decimal("3.00"))
        keys = ("idle", "idle-payee", "busy", "busy-payee")
        # The message that went out before the upgrade stays sent.
        expected = [96, 105, 70, 130] if approved else [101, 100, 100, 130]
        assert [await balance(key) for key in keys] == expected
        kept = [await each.ref.kv() for each in (idle, busy)]
        assert kept == ([{"sent": 5}, {"sent": 30}] if approved else [{}, {}])
        assert [len(await each.ref.dead_letters()) for each in (idle, busy)] == [not approved] * 2
        async for info in rt.list():
            testing.replay(app, await rt.ref(info.id).history())
        assert await rt.check() == []
