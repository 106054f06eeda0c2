"""A user's test module under anyio's pytest plugin. test_hosts.py runs it."""

import pytest
from embedding.guest import app, collect

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared(anyio_backend):
    async with app.open(":memory:") as rt:
        yield await rt.spawn(collect)


@pytest.fixture
async def virtual(anyio_backend):
    async with perdure.testing.open(app) as rt:
        yield rt


async def test_a_runtime_for_the_module(shared):
    assert await shared.ask("inbox", "one") == ["one"]


async def test_it_outlives_a_test(shared):
    assert await shared.ask("inbox", "two") == ["one", "two"]


async def test_a_virtual_runtime_for_each_test(virtual):
    ref = await virtual.spawn(collect, delay=86_400)
    assert await ref.ask("inbox", "tomorrow") == ["tomorrow"]
