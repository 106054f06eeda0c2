"""Mail that is only in the store is fetched for many queues at once."""

import pytest
from runtime.hand_cranked import send, spawn

import perdure

pytestmark = pytest.mark.anyio
app = perdure.App()


@app.actor
async def reader(ctx, queues):
    return [await ctx.receive(queue) for queue in queues]


async def with_stored_mail(start, queues, mail):
    elsewhere = start(perdure.App())
    await elsewhere.settle(spawn(reader, "a", queues), *mail)
    return start(app)


@pytest.mark.parametrize(("order", "most_commits"), [(1, 8), (-1, 9)])
async def test_a_hundred_queues_take_a_few_commits(start, order, most_commits):
    numbers = list(range(100))
    mail = [send("a", n, queue=f"q{n}") for n in numbers]
    machine = await with_stored_mail(start, [f"q{n}" for n in numbers[::order]], mail)
    assert await machine.settle() <= most_commits
    assert machine.result("a") == numbers[::order]


async def test_mail_that_comes_during_a_fetch_keeps_its_place(start):
    mail = [send("a", 1, queue="first"), send("a", 2, queue="ahead")]
    machine = await with_stored_mail(start, ["first", *["ahead"] * 5], mail)
    await machine.commit()
    for n in range(3, 7):
        await machine.commit(send("a", n, queue="ahead"))
    await machine.settle()
    assert machine.result("a") == [1, 2, 3, 4, 5, 6]
