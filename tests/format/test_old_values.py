"""A journal of format 1 replays with the values that its code saw then."""

import os
import subprocess
import sys
from decimal import Decimal

import anyio
import pytest
from format import old_values
from format.old_values import Order, Till

pytestmark = pytest.mark.anyio


async def test_actors_that_the_release_began_replay_and_finish(release, tmp_path):
    store = str(tmp_path / "store.db")
    command = [sys.executable, "-P", old_values.__file__, store]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(release)}, check=True, timeout=60)
    with anyio.fail_after(40):
        async with old_values.app.open(store) as rt:
            ref = rt.ref("leaning")
            before = await ref.kv()
            assert before["seen"][:2] == ["['1.101.10', {'1': '2027-03-27T09:00:00+01:00'}]", "[]"]
            await ref.send("go", None)
            assert await ref.result() == before["seen"]
            assert await ref.kv() == before

            await rt.ref("Till:b").send("go", None)
            assert await rt.entity(Till, "b").ask(Till.take, Decimal(4), Order(Decimal(1)), False)
            assert repr(await rt.ref("Till:b").wait_for_kv("last")) == "Decimal('4')"
            assert await rt.check() == []
