"""Actors that failed under format 1 can be retried."""

import os
import subprocess
import sys

import pytest
from format import frozen, released_orders
from format.released_orders import IDS, app, done

import perdure
from perdure import testing

pytestmark = pytest.mark.anyio


async def test_each_goes_on_from_the_step_that_failed(release, store_url):
    command = [sys.executable, "-P", released_orders.__file__, store_url]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(release)}, check=True, timeout=60)
    done.clear()
    async with app.open(store_url) as rt:
        told = {}
        assert await rt.retry(name="order", progress=told.__setitem__) == len(IDS) - 1
        assert "activity 'do'" in told["compensates"].reason
        for id in IDS[:-1]:
            assert await rt.ref(id).result() == [1, 2, 3]
            testing.replay(app, await rt.ref(id).history())
        assert await rt.check() == []
    assert sorted(done) == ["slow", "typo", "typo", "typo"]


async def test_a_poisoned_actor_of_the_frozen_store_starts_afresh(old):
    async with frozen.app.open(old) as rt:
        for id in ("poisoned", "failed"):
            assert await rt.ref(id).retry()
        await rt.ref("poisoned").send("go", "at last")
        assert await rt.ref("poisoned").result() == "at last"
        with pytest.raises(perdure.ActorFailed, match="out of stock"):
            await rt.ref("failed").result()
        assert [e.kind for e in await rt.ref("failed").history()].count("failed") == 2
