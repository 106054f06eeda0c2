"""A user's test module under pytest-asyncio, whose fixtures end in another task than they began.

test_hosts.py runs it.
"""

import pytest
import pytest_asyncio
from embedding.guest import app, collect

import perdure


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared():
    async with app.open(":memory:") as rt:
        yield await rt.spawn(collect)


@pytest_asyncio.fixture
async def virtual():
    async with perdure.testing.open(app) as rt:
        yield rt


@pytest.mark.asyncio(loop_scope="module")
async def test_a_runtime_for_the_module(shared):
    assert await shared.ask("inbox", "one") == ["one"]


@pytest.mark.asyncio(loop_scope="module")
async def test_it_outlives_a_test(shared):
    assert await shared.ask("inbox", "two") == ["one", "two"]


@pytest.mark.asyncio
async def test_a_virtual_runtime_for_each_test(virtual):
    ref = await virtual.spawn(collect, delay=86_400)
    assert await ref.ask("inbox", "tomorrow") == ["tomorrow"]
