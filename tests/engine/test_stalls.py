"""Bugs stall an actor before the input that showed them, and the error says what to do."""

import asyncio
import types
from contextlib import suppress
from dataclasses import replace

import pytest
from engine.rig import Rig, start, work

from perdure import Activity, Actor, Fail, Limits, PayloadError, UsageError
from perdure.engine.mistakes import ForeignCall, Interrupt
from perdure.journal import events, writes


async def divides(ctx):
    while True:
        number = await ctx.receive("a")
        ctx.kv["last"] = number
        ctx.task(ctx.send("bob", "q", number))
        ctx.kv["share"] = 12 // number


def test_a_bug_undoes_its_input_and_keeps_what_came_before():
    rig = start(divides).send("a", 3, 0, 4).work()
    assert (rig.status, rig.error.type) == ("stalled", "ZeroDivisionError")
    assert (rig.unread, rig.kv) == ([0, 4], {"last": 3, "share": 4})
    assert len(rig.effects(writes.Post)) == 1
    assert "12 // number" in rig.error.traceback

    async def mended(ctx):
        while True:
            number = await ctx.receive("a")
            ctx.kv["last"] = number
            ctx.task(ctx.send("bob", "q", number))
            ctx.kv["share"] = number and 12 // number

    assert rig.restart().status == "stalled"
    assert (rig.deploy(mended).restart().kv, rig.unread) == ({"last": 4, "share": 3}, [])


def test_a_bug_after_a_gather_of_reads_puts_all_their_messages_back():
    async def actor(ctx):
        await ctx.gather(ctx.receive("a", int), ctx.receive("b"))
        raise KeyError

    rig = start(actor).send("a", "junk", 1).send("b", 2).work()
    assert (rig.status, rig.unread, rig.kinds()) == ("stalled", ["junk", 1, 2], [])


def test_a_bug_after_a_result_of_this_worker_s_keeps_that_result_and_its_order():
    async def actor(ctx):
        tasks = [ctx.task(ctx.run(work)) for _ in range(3)]
        return [1 / await task for task in tasks]

    rig = start(actor)
    for op, value in ((1, 1), (2, 0), (3, 5)):
        rig.finish(value, op=op, direct=True)
    assert (rig.work().status, rig.stored.jobs) == ("stalled", {})
    assert [event.op for event in rig.events(events.RESULT)] == [1]
    assert [envelope.body for envelope in rig.stored.mail["results"]] == [b"0", b"5"]


def test_a_bug_at_the_start_leaves_the_actor_for_any_version():
    async def actor(ctx):
        raise KeyError

    rig = start(actor)
    assert (rig.status, len(rig.events()), rig.stored.row.version) == ("stalled", 1, 0)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Fail("no"), "failed"),
        (TimeoutError(), "failed"),
        (KeyError("declared"), "failed"),
        (ExceptionGroup("all", [Fail(), KeyError()]), "failed"),
        (ExceptionGroup("some", [Fail(), ValueError()]), "stalled"),
        (ValueError(), "stalled"),
        (RuntimeError(), "stalled"),
        (SystemExit(), "stalled"),
    ],
)
def test_which_errors_fail_an_actor_and_which_stall_it(error, status):
    async def actor(ctx):
        raise error

    rig = start(Actor(actor, raises=KeyError))
    assert (rig.status, rig.error.type) == (status, type(error).__name__)


@pytest.mark.parametrize("error", [KeyboardInterrupt, Interrupt])
def test_an_interrupt_is_not_the_actor_s_to_handle(error):
    async def actor(ctx):
        async def branch():
            raise error

        await ctx.gather(branch(), return_exceptions=True)

    async def unwinds(ctx):
        try:
            await ctx.receive("never")
        finally:
            raise error

    with pytest.raises(error):
        start(actor)
    rig = start(unwinds)
    with pytest.raises(error):
        rig.crash()
    rig.replays = False


@pytest.mark.parametrize("where", ["task", "gather", "loser"])
def test_a_bug_in_a_branch_stalls_at_once_and_cancels_nothing(where):
    async def actor(ctx):
        async def buggy():
            try:
                await ctx.receive("a")
            finally:
                raise KeyError

        if where == "task":
            ctx.task(buggy())
            await ctx.run(work)
        elif where == "gather":
            await ctx.gather(ctx.run(work), buggy())
        else:
            await ctx.race(ctx.run(work), ctx.receive("a"), buggy())

    rig = start(actor).send("a", 1).work()
    assert (rig.error.type, rig.unread, rig.kinds()) == ("KeyError", [1], [events.ACTIVITY])


def test_a_result_that_cannot_be_stored_stalls_the_actor():
    async def actor(ctx, long: bool):
        return "x" * 200 if long else object()

    for long in (True, False):
        rig = start(actor, long, limits=Limits(payload=100))
        assert (rig.status, rig.error.type) == ("stalled", "PayloadError")


def test_a_result_that_does_not_fit_its_type_stalls_the_actor():
    @Activity
    def count() -> int: ...

    async def actor(ctx):
        with suppress(PayloadError):
            await ctx.run(count)

    rig = start(actor).finish("text").work()
    assert rig.error.type == "PayloadError"
    assert rig.error.message.startswith("a result arrived, but it does not fit the expected type")


def test_a_reply_that_does_not_fit_its_type_can_be_caught():
    async def actor(ctx):
        try:
            await ctx.ask("bob", "q", 1, int)
        except PayloadError as error:
            return str(error)

    assert start(actor).finish("text", op=1).work().result == "expected int, got 'text'"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda ctx: ctx.race(), "at least one branch"),
        (lambda ctx: ctx.gather([ctx.receive("a")]), "not list. Unpack it with *"),
        (lambda ctx: ctx.task(divides), "not function. Call it"),
        (lambda ctx: ctx.task(5), "not int. Pass it without awaiting"),
        (lambda ctx: ctx.race(op := ctx.receive("a"), op), "already awaited"),
        (lambda ctx: ctx.run(divides), "not registered. Put @app.activity"),
        (lambda ctx: ctx.run(Actor(divides)), "is an actor. Use ctx.call"),
        (lambda ctx: ctx.gather(limit=0), "limit is a whole number from 1, not 0"),
        (lambda ctx: ctx.receive_many("a", limit=1.5), "limit is a whole number"),
        (lambda ctx: ctx.spawn("kid", send="ab"), "send takes a pair"),
        (lambda ctx: ctx.spawn("kid", send=("q",)), "send takes a pair"),
        (lambda ctx: ctx.timeout(1).__enter__(), "async with"),
        (lambda ctx: ctx.patched(5), "a patch name must be a str"),
        (lambda ctx: work(), "called directly"),
        (lambda ctx: ctx.key, "only in a method of an entity"),
    ],
)
def test_a_misuse_names_the_remedy_and_the_line_once(mistake, words):
    async def actor(ctx):
        mistake(ctx)

    error = start(actor).error
    assert error.type == "UsageError"
    problem, _, line = error.message.partition("(`")
    assert words in problem + line.rpartition("`)")[2]
    assert error.message.count("(`(lambda ctx: ") == 1


def test_an_error_that_is_not_about_an_operation_is_left_as_it_is():
    class Read: ...

    own_class = types.FunctionType(
        (lambda ctx: Read() + 1).__code__, {"Read": Read}, closure=(types.CellType(Read),)
    )
    mistakes = (lambda ctx: 1 + "", lambda ctx: ctx.nothing, lambda ctx: {}["Read"], own_class)

    async def actor(ctx, index: int):
        mistakes[index](ctx)

    kinds = [start(actor, index).error.type for index in range(4)]
    assert kinds == ["TypeError", "AttributeError", "KeyError", "TypeError"]


def test_an_operation_is_awaited_once_and_by_its_own_actor():
    leaked = []

    async def actor(ctx):
        await (sleep := ctx.sleep(0))
        with pytest.raises(UsageError, match="already awaited"):
            await sleep
        leaked.extend(
            (ctx, ctx.receive("a"), ctx.task(ctx.sleep(9)), await ctx.receive_request("a"))
        )
        ctx.kv["key"] = 1
        await ctx.receive("never")

    async def thief(ctx):
        await leaked[1]

    rig = start(actor).send("a", 0).work()
    ctx, read, task, request = leaked
    assert "outside that actor's own code" in start(thief).error.message
    coroutine = thief(None)
    for misuse in (
        lambda: ctx.receive("a"),
        lambda: ctx.kv.pop("key"),
        lambda: ctx.set_status(1),
        lambda: ctx.patched("p"),
        lambda: ctx.race(read),
        lambda: ctx.race(task),
        lambda: ctx.task(coroutine),
        lambda: ctx.timeout(1).__aenter__().send(None),
        lambda: request.reply(),
        lambda: request.fail(Fail()),
    ):
        with pytest.raises(UsageError, match="outside that actor's own code"):
            misuse()
    task.cancel()
    assert (coroutine.cr_frame, task.done(), rig.work().kv) == (None, False, {"key": 1})


@types.coroutine
def stranger():
    yield


def no_loop():
    raise ForeignCall("create_task")


@pytest.mark.parametrize(
    ("foreign", "name", "remedy"),
    [
        (lambda: asyncio.sleep(0), "asyncio.sleep", "await ctx.sleep(...)"),
        (lambda: asyncio.sleep(1), "asyncio.sleep", "await ctx.sleep(...)"),
        (lambda: asyncio.to_thread(print), "asyncio.to_thread", "an activity"),
        (stranger, "that awaitable", "an activity"),
        (no_loop, "asyncio's event loop", "ctx.task(...)"),
    ],
)
def test_the_host_s_event_loop_cannot_be_used(foreign, name, remedy):
    async def actor(ctx):
        await foreign()

    message = start(actor).error.message
    assert message.startswith(f"{name} cannot be used in an actor at ")
    assert "test_stalls.py:" in message
    assert f"Use {remedy}" in message


def test_a_damaged_journal_stalls_the_actor():
    for damage, words in (
        (lambda chunks: chunks.__setitem__(1, replace(chunks[1], body=b"x")), "row 1 of the"),
        (lambda chunks: chunks.pop(1), "lacks some of its rows 0 to 2"),
        (lambda chunks: chunks.__setitem__(0, replace(chunks[2], turn=0)), "no opening event"),
    ):
        rig = start(divides).send("a", 1).work()
        damage(rig.stored.chunks)
        assert rig.restart().error.type == "CorruptJournal"
        assert words in rig.error.message


def test_an_actor_that_keeps_killing_its_workers_is_poisoned_without_running():
    for crashes, status in ((9, "running"), (10, "failed")):
        rig = Rig(divides)
        rig.stored.row.crashes = crashes
        assert rig.work().status == status
    assert rig.error.type == "Poisoned"
    assert [event[:3] for event in rig.events()[1:]] == [(events.FAILED, 0, events.POISONED)]
