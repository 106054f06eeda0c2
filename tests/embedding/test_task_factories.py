"""The runtime on asyncio loops that are not the default."""

import asyncio
import gc

import pytest
import uvloop

import perdure
from perdure.runtime.backend import Backend

app = perdure.App()


@app.activity
async def double(n: int) -> int:
    return 2 * n


@app.actor
async def many(ctx) -> int:
    return sum(await ctx.gather(*[ctx.run(double, n) for n in range(100)]))


@app.actor
async def meddler(ctx):
    asyncio.current_task().cancel()


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))  # From Python 3.12.
    return loop


def finished_tasks():
    gc.collect()
    return sum(type(each) is asyncio.Task and each.done() for each in gc.get_objects())


@pytest.fixture(params=[eager_loop, uvloop.new_event_loop], ids=["eager", "uvloop"])
def run(request):
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield runner.run


def test_the_tasks_of_finished_activities_are_freed(run):
    async def main():
        before = finished_tasks()
        async with app.open(":memory:") as rt:
            assert await (await rt.spawn(many)).result() == 9900
            assert finished_tasks() - before < 10

    run(main())


def test_an_actor_cannot_cancel_the_runtime(run):
    async def main():
        async with app.open(":memory:") as rt:
            with pytest.raises(perdure.ActorStalled, match="cannot be used in an actor"):
                await (await rt.spawn(meddler)).result()
            assert await (await rt.spawn(many)).result() == 9900

    run(main())


def test_a_detached_task_never_starts_inside_its_caller(run):
    async def main():
        started = asyncio.Event()

        async def task():
            started.set()

        Backend().detach(task)
        assert not started.is_set()
        await started.wait()

    run(main())
