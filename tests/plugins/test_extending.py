"""What any plugin may use: a task beside the worker, and calls that are delivered later."""

import asyncio

import anyio
import pytest

import perdure
from perdure.extending import Call, Outbox, Payloads, StaleBatch, deliver

pytestmark = pytest.mark.anyio
app = perdure.App()


@app.actor
async def double(ctx, number: int):
    return 2 * number


class Task:
    def __init__(self, *errors):
        self.errors, self.log, self.running = list(errors), [], anyio.Event()

    @perdure.hookimpl
    async def perdure_background(self, client):
        if self.errors:
            raise self.errors.pop()
        try:
            self.log.append(await (await client.spawn(double, 2)).result())
            self.running.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                self.log.append((await client.spawn(double, 3)).created)


async def test_a_task_gets_the_client_and_is_stopped_before_it_closes():
    task = Task()
    async with app.open(":memory:", plugins=[task]):
        await task.running.wait()
    assert task.log == [4, True]


@pytest.mark.parametrize("error", [KeyError, SystemExit, asyncio.CancelledError])
async def test_a_task_that_raises_starts_again_and_harms_nothing(error, caplog):
    task = Task(error())
    async with app.open(":memory:", plugins=[task]) as rt:
        await task.running.wait()
        assert rt.healthy
    assert "perdure_background failed in Task" in caplog.text


async def test_a_client_and_the_test_kit_run_no_task():
    task = Task(KeyError())
    async with perdure.connect(":memory:", plugins=[task]) as client:
        await client.spawn(double, 1)
    async with perdure.testing.open(app, plugins=[task]) as rt:
        await (await rt.spawn(double, 1)).result()
    assert task.errors


async def test_the_task_has_to_be_async():
    class Blocking:
        @perdure.hookimpl
        def perdure_background(self): ...

    with pytest.raises(perdure.UsageError, match="make it an async def"):
        async with app.open(":memory:", plugins=[Blocking()]):
            pass


class Closed:
    @perdure.hookimpl
    def perdure_admit(self, envelope):
        if envelope.name == "closed":
            raise perdure.SendRefused("not today")


async def test_a_batch_is_applied_once_and_a_repeat_gets_the_same_answer(store_url):
    kept = []
    outbox = Outbox(Payloads(), lambda call: kept.append(call.to_bytes()))
    outbox.spawn(double, 1, id="a")
    outbox.send("a", "closed", 1)
    outbox.send("a", "in", 2)
    outbox.spawn(double, 1, id="a")
    outbox.send("a", "in", 3)
    *first, last = map(Call.from_bytes, kept)
    async with perdure.connect(store_url, plugins=[Closed()]) as client:
        for _ in range(2):
            errors = await deliver(client, "mine", 5, first)
            assert {index: type(error) for index, error in errors.items()} == {
                1: perdure.SendRefused,
                3: perdure.ActorExists,
            }
            assert "not today" in str(errors[1])
        for number, calls in ((4, first), (5, [last])):
            with pytest.raises(StaleBatch):
                await deliver(client, "mine", number, calls)
        assert await deliver(client, "mine", 6, [last]) == {}
        with pytest.raises(StaleBatch):
            await deliver(client, "mine", 5, first)
        assert await deliver(client, "another", 1, [last]) == {}
        assert [message.value for message in await client.ref("a").peek()] == [2, 3, 3]
