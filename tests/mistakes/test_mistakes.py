"""Each likely mistake gets a message that names its line and the remedy, and harms nobody else."""

import asyncio
import gc
import inspect
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass

import anyio
import pytest
import trio

import perdure
from perdure import Context

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
]


@pytest.fixture(scope="module", autouse=True)
def collect_the_coroutines_that_mistakes_leave():
    yield
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        gc.collect()


app = perdure.App()


@app.activity
async def shout(text: str) -> str:
    return text.upper()


@app.actor
async def echo(ctx: Context, text: str) -> str:
    await ctx.sleep(0.001)
    return await ctx.run(shout, text)


async def helper(ctx):
    await ctx.sleep(0)


def plain():
    pass


SLEEP, GATHER, TASK = "await ctx.sleep(", "await ctx.gather(", "ctx.task("
TIMEOUT, RUN, AWAIT = "async with ctx.timeout(", "await ctx.run(", "`await` before"

# A line of an actor, and the remedy that it must be given.
IN_AN_ACTOR = {
    "sleeping": [
        ("await asyncio.sleep(0)", SLEEP),
        ("await asyncio.sleep(60)", SLEEP),
        ("await trio.sleep(0)", SLEEP),
        ("await trio.sleep(0.001)", SLEEP),
        ("await anyio.sleep(0.001)", SLEEP),
        ("await ctx.race(asyncio.sleep(60), ctx.receive('q'))", SLEEP),
    ],
    "concurrency": [
        ("await asyncio.gather(ctx.run(shout, 'a'), helper(ctx))", GATHER),
        ("async with asyncio.TaskGroup() as group: group.create_task(helper(ctx))", GATHER),
        ("async with anyio.create_task_group() as group: group.start_soon(helper, ctx)", GATHER),
        ("async with trio.open_nursery() as nursery: nursery.start_soon(helper, ctx)", GATHER),
        ("asyncio.create_task(helper(ctx))", TASK),
        ("asyncio.ensure_future(helper(ctx))", TASK),
        ("asyncio.get_running_loop().create_task(helper(ctx))", TASK),
        ("await asyncio.wait([ctx.receive('q')])", "await ctx.race("),
        ("await asyncio.Event().wait()", "ctx.wait_signal("),
        ("await anyio.Event().wait()", "ctx.wait_signal("),
        ("await asyncio.to_thread(plain)", RUN),
        ("await anyio.to_thread.run_sync(plain)", RUN),
        ("await ctx.gather([ctx.run(shout, 'a')])", "Unpack it with *"),
    ],
    "timeouts": [
        ("async with asyncio.timeout(0.001): await ctx.receive('q')", TIMEOUT),
        ("await asyncio.wait_for(ctx.receive('q'), 0.001)", TIMEOUT),
        ("with anyio.move_on_after(0): await ctx.receive('q')", TIMEOUT),
        ("with anyio.fail_after(0): await ctx.receive('q')", TIMEOUT),
        ("with anyio.CancelScope(): await ctx.receive('q')", TIMEOUT),
        ("with trio.move_on_after(0): await ctx.receive('q')", TIMEOUT),
        ("with trio.CancelScope(): await ctx.receive('q')", TIMEOUT),
        ("with ctx.timeout(1): await ctx.receive('q')", TIMEOUT),
    ],
    "the host's task": [
        ("asyncio.current_task().cancel()", TASK),
        ("trio.lowlevel.current_task().parent_nursery.cancel_scope.cancel()", TASK),
        ("with anyio.CancelScope() as scope: scope.cancel()", TIMEOUT),
    ],
    "forgotten await": [
        ("ctx.run(shout, 'a')", AWAIT),
        ("ctx.send('other', 'q', 1)", AWAIT),
        ("ctx.entity('Account', 'ada').tell('deposit', 1)", AWAIT),
        ("while True: ctx.sleep(1)", AWAIT),
    ],
    "forgotten await, then used": [
        ("ctx.run(shout, 'a').lower()", AWAIT),
        ("text = ctx.run(shout, 'a'); text + '!'", AWAIT),
        ("order = ctx.receive('q'); order['id']", AWAIT),
        ("ctx.receive('q') > 1", AWAIT),
        ("a, b = ctx.gather(helper(ctx), helper(ctx))", AWAIT),
        ("if ctx.try_receive('q'): pass", AWAIT),
        ("""f"got {ctx.receive('q')}\"""", AWAIT),
    ],
    "forgotten await, then stored": [
        ("ctx.kv['last'] = ctx.receive('q')", AWAIT),
        ("await ctx.run(shout, ctx.receive('q'))", AWAIT),
    ],
    "direct call": [
        ("await shout('a')", "await ctx.run(shout, ...)"),
        ("await ctx.run(shout('a'))", "await ctx.run(shout, ...)"),
        ("await echo(ctx, 'a')", "await ctx.call(echo, ...)"),
    ],
    "unregistered": [
        ("await ctx.run(plain)", "Put @app.activity above"),
        ("await ctx.call(helper)", "Put @app.actor above"),
        ("ctx.entity(dict, 'a')", "Put @app.entity above"),
        ("await ctx.run(echo, 'a')", "Use ctx.call or ctx.spawn"),
    ],
    "arguments": [
        ("await ctx.run(shout)", "shout(text: str): missing a required argument"),
        ("await ctx.spawn(echo, 'a', 'b')", "echo(text: str): too many"),
        ("await ctx.run(shout, 1)", "argument 'text' of shout: expected str"),
    ],
    "unserialisable": [
        ("await ctx.send('other', 'q', threading.Lock())", "use JSON types, a dataclass"),
        ("ctx.kv['ratio'] = 1 << 300_000", "use bytes"),
    ],
    "client": [
        ("await rt.spawn(echo, 'a')", "Use ctx.send, ctx.spawn"),
        ("await rt.ref('other').info()", "do it in an activity"),
        ("perdure.connect_sync(':memory:').stats()", "do it in an activity"),
    ],
    "entities only": [("ctx.alarm('a', 1, plain)", "Use ctx.sleep")],
}


@pytest.mark.parametrize("kind", IN_AN_ACTOR)
async def test_a_mistake_in_an_actor_names_its_line_and_the_remedy(kind, tmp_path):
    mistakes, local, file = IN_AN_ACTOR[kind], perdure.App(), tmp_path / "newcomer.py"
    local.include(app)
    file.write_text(
        "".join(
            f"@local.actor\nasync def actor_{index}(ctx):\n    {line}\n"
            for index, (line, _) in enumerate(mistakes)
        )
    )
    names = globals() | {"local": local, "asyncio": asyncio, "anyio": anyio, "trio": trio}
    exec(compile(file.read_text(), file, "exec"), names)

    async with local.open(":memory:") as rt:
        names["rt"] = rt
        for index, (line, remedy) in enumerate(mistakes):
            with pytest.raises(perdure.ActorStalled) as stalled:
                await (await rt.spawn(f"actor_{index}")).result()
            assert f"{file}:{3 * index + 3} (`{line}`)" in stalled.value.message
            assert remedy in stalled.value.message, line
        assert await (await rt.spawn(echo, "alive")).result() == "ALIVE"


async def test_a_result_that_cannot_be_stored_names_its_function():
    local = perdure.App()

    @local.actor
    async def hasty(ctx: Context):
        return ctx.run(shout, "a")

    async with local.open(":memory:") as rt:
        with pytest.raises(perdure.ActorStalled, match=f"the result of hasty.*{AWAIT}"):
            await (await rt.spawn(hasty)).result()


async def test_a_class_of_the_user_is_not_mistaken_for_an_operation():
    local = perdure.App()

    @local.actor
    async def adder(ctx: Context):
        return Timer() + 1

    async with local.open(":memory:") as rt:
        with pytest.raises(perdure.ActorStalled, match="TypeError: unsupported operand"):
            await (await rt.spawn(adder)).result()


@dataclass
class Timer:
    pass


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda rt: rt.spawn(echo), r"echo\(text: str\): missing a required argument: 'text'"),
        (lambda rt: rt.spawn(echo, "a", "b"), r"echo\(text: str\): too many"),
        (lambda rt: rt.spawn(echo, threading.Lock()), "'text' of echo.*use JSON types"),
        (lambda rt: rt.spawn(helper), "Put @app.actor above"),
        (lambda rt: rt.spawn(helper(None)), "separately, without calling it"),
        (lambda rt: rt.spawn(echo("a")), r"Use await rt.spawn\(echo, ...\)"),
        (lambda rt: rt.spawn(Timer), "use rt.entity or ctx.entity"),
    ],
)
async def test_a_mistake_at_spawn_is_raised_there_with_nothing_written(mistake, remedy):
    async with app.open(":memory:") as rt:
        with pytest.raises((perdure.UsageError, perdure.PayloadError), match=remedy):
            await mistake(rt)
        assert [info async for info in rt.list()] == []


def test_a_direct_call_outside_an_actor_names_its_line():
    with pytest.raises(perdure.UsageError) as raised:
        line = inspect.currentframe().f_lineno + 1
        echo("a")
    assert f"{__file__}:{line}" in str(raised.value)


def sync_actor(ctx): ...
async def no_parameters(): ...
async def no_ctx(name: str): ...
async def activity_with_ctx(ctx: Context, name: str): ...


@pytest.mark.parametrize(
    ("decorator", "function", "remedy"),
    [
        ("actor", sync_actor, "must be an `async def`.*or use @app.activity"),
        ("actor", no_parameters, "needs a first parameter, ctx"),
        ("actor", no_ctx, "needs a first parameter, ctx"),
        ("activity", activity_with_ctx, r"gets no ctx.*current_activity\(\)"),
    ],
)
def test_a_wrong_definition_is_refused_at_its_decorator(decorator, function, remedy):
    with pytest.raises(perdure.UsageError, match=remedy):
        getattr(perdure.App(), decorator)(function)


async def test_opening_without_async_with_names_the_remedy():
    with pytest.raises(perdure.UsageError, match=r"async with app\.open"):
        await app.open(":memory:")
    with pytest.raises(perdure.UsageError, match="connect_sync"), perdure.connect(":memory:"):
        pass


def test_importing_is_light_and_reaches_the_test_kit():
    script = """
import sys, perdure
assert "anyio" not in sys.modules
for name in perdure.__all__:
    getattr(perdure, name)
heavy = {"pydantic", "cronsim", "click", "rich", "trio", "sqlite_utils", "psycopg"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert perdure.testing.open
assert not hasattr(perdure, "nothing")
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
