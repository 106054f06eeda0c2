"""G12: a bug stalls an actor and destroys nothing. Versions and patches let code change."""

import pytest
from behaviour.harness import DAY, info_when, once, recorded, stalled, waiting

import perdure

pytestmark = pytest.mark.anyio


class Declared(Exception):
    pass


def app_of(*functions, **options):
    """An app in which each function is a version of the actor "flow"."""
    app = perdure.App()
    for version, function in enumerate(functions, 1):
        if function is not None:
            app.actor(name="flow", version=version, **options)(function)
    return app


@once
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (perdure.Fail("x"), "failed"),
        (Declared("x"), "failed"),
        (TimeoutError("x"), "failed"),
        (perdure.ActorExists("x"), "failed"),
        (ExceptionGroup("x", [perdure.Fail()]), "failed"),
        (ExceptionGroup("x", [perdure.Fail(), KeyError()]), "stalled"),
        (ValueError("x"), "stalled"),
        (SystemExit("x"), "stalled"),
        (GeneratorExit("x"), "stalled"),
    ],
    ids=repr,
)
async def test_g12_failures_end_an_actor_and_bugs_stall_it(rig, error, status):
    async def flow(ctx):
        raise error

    async with rig.open(app_of(flow, raises=Declared)) as rt:
        ref = await rt.spawn("flow")
        with pytest.raises(perdure.ActorFailed if status == "failed" else perdure.ActorStalled):
            await ref.result()
        assert ((info := await ref.info()).status, info.error.type) == (
            status,
            type(error).__name__,
        )


async def test_g12_a_stall_is_before_the_input_that_caused_it_and_resume_goes_on(rig, app, caplog):
    known = {"a": 1, "c": 3, "d": 4}

    @app.actor
    async def summer(ctx):
        for _ in range(4):
            key = await ctx.receive("q")
            ctx.kv[key] = None
            ctx.set_status(key)
            ctx.task(ctx.send("log", "q", key))
            ctx.kv[key] = known[key]

    async with rig.open(app) as rt:
        log, ref = await rt.spawn("unregistered", id="log"), await rt.spawn(summer)
        await ref.send_many("q", ["a", "b", "c"])
        await stalled(ref)
        info = await ref.info()
        assert (info.unread, info.custom_status, await ref.kv()) == (2, "a", {"a": 1})
        assert [message.value for message in await log.peek()] == ["a"]
        assert "known[key]" in info.error.traceback
        assert "known[key]" in caplog.text

        await ref.send("q", "d")
        assert await ref.resume()
        assert (await stalled(ref)).type == "KeyError"
        known["b"] = 2
        assert await ref.resume()
        await ref.result()
        assert await ref.kv() == known
        assert [message.value for message in await log.peek()] == ["a", "b", "c", "d"]


async def test_g12_a_new_worker_tries_again_and_keeps_the_result_that_exposed_the_bug(rig):
    library, runs = perdure.App(), []

    @library.activity
    async def fetch():
        runs.append(None)
        return {"name": "Ada"}

    for key in ("nmae", "name"):

        async def flow(ctx, key=key):
            return (await ctx.run(fetch))[key]

        (app := app_of(flow)).include(library)
        async with rig.open(app) as rt:
            ref = await rt.spawn("flow", id="a", exist_ok=True)
            if key == "nmae":
                await stalled(ref)
            else:
                assert await ref.result() == "Ada"
    assert len(runs) == 1


async def test_g12_a_stall_in_a_gather_of_reads_puts_all_of_them_back(rig, app):
    broken = [True]

    @app.actor
    async def pairer(ctx):
        pair = await ctx.gather(ctx.receive("a"), ctx.receive_many("b", limit=9))
        assert not broken
        return pair

    async with rig.open(app) as rt:
        ref = await rt.spawn(pairer, send=("a", 1))
        await ref.send_many("b", [2, 3])
        await stalled(ref)
        assert (await ref.info()).unread == 3
        broken.clear()
        await ref.resume()
        assert await ref.result() == [1, [2, 3]]


async def test_g12_a_cancel_reaches_a_stalled_actor_ahead_of_the_bad_message(rig, app):
    @app.actor
    async def divider(ctx):
        return 1 / await ctx.receive("q")

    async with rig.open(app) as rt:
        await stalled(ref := await rt.spawn(divider, send=("q", 0)))
        await ref.cancel()
        with pytest.raises(perdure.ActorCancelled):
            await ref.result()


async def original(ctx):
    ctx.kv["step"] = await ctx.receive("first")
    await ctx.race(ctx.sleep(DAY), ctx.receive("second"))
    return "original"


async def other_queue(ctx):
    await ctx.receive("renamed")


async def other_type(ctx):
    await ctx.receive("first", str)


async def other_value(ctx):
    ctx.kv["step"] = await ctx.receive("first") + 1


async def other_deadline(ctx):
    ctx.kv["step"] = await ctx.receive("first")
    await ctx.sleep(2 * DAY)


async def shorter(ctx):
    ctx.kv["step"] = await ctx.receive("first")
    await ctx.receive("second")


@pytest.mark.parametrize(
    ("changed", "parts"),
    [
        (other_queue, ["event 3", "message 'first'", "'renamed'", 'ctx.receive("renamed")']),
        (other_type, ["event 3", "message 'first'", "no longer fits", '"first", str']),
        (other_value, ["event 4", "with 1", "with 2", '"first") + 1']),
        (other_deadline, ["event 5", "has timer", "gives timer", "2 * DAY"]),
        (shorter, ["event 5", "has timer", "message second", 'ctx.receive("second")']),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
@once
async def test_g12_code_that_no_longer_matches_stalls_with_both_sides(rig, changed, parts):
    async with rig.open(app_of(original)) as rt:
        await waiting(ref := await rt.spawn("flow", id="a", send=("first", 1)), "timer")
        before = await ref.history()
    async with rig.open(app_of(changed)) as rt:
        await rt.ref("a").send("second", None)
        error = await stalled(rt.ref("a"))
        assert error.type == "JournalMismatch"
        assert [part for part in [*parts, __file__] if part not in error.message] == []
        assert await rt.ref("a").history() == before
    async with rig.open(app_of(original)) as rt:
        assert await rt.ref("a").result() == "original"


@once
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
async def test_g12_code_cannot_catch_its_own_mismatch(rig):
    tries = iter(range(100_000))  # So that a failure is not a hang.

    async def swallower(ctx):
        for _ in tries:
            try:
                ctx.kv["other"] = 1
                return await ctx.receive("second")
            except BaseException:
                continue

    async with rig.open(app_of(original)) as rt:
        await waiting(await rt.spawn("flow", id="a", send=("first", 1)), "timer")
    async with rig.open(app_of(swallower)) as rt:
        await rt.ref("a").send("second", None)
        assert (await stalled(rt.ref("a"))).type == "JournalMismatch"
        assert await rt.ref("a").kv() == {"step": 1}
    assert list(tries)


async def test_g12_work_that_no_worker_has_registered_waits_and_says_so(rig, app):
    async with rig.open(app) as rt:
        ref = await rt.spawn("flow", id="a", send=("first", 1))
        await ref.send("second", None)
        assert str(await waiting(ref, "worker")) == "a worker that has registered flow"
    async with rig.open(app_of(original)) as rt:
        assert await rt.ref("a").result() == "original"


async def one(ctx):
    if await ctx.receive("q") == "continue":
        ctx.continue_as_new()
    return "one"


async def two(ctx):
    await ctx.sleep(0)
    await ctx.receive("q")
    return "two"


async def test_g12_an_incarnation_keeps_its_version_and_a_new_one_takes_the_newest(rig):
    async with rig.open(app_of(one)) as rt:
        for id in ("stays", "moves"):
            await waiting(await rt.spawn("flow", id=id), "message")
    async with rig.open(app_of(None, two)) as rt:
        await rt.ref("stays").send("q", "end")
        await rt.ref("moves").send_many("q", ["continue", "end"])
        assert await (await rt.spawn("flow", id="new", send=("q", "end"))).result() == "two"
        assert (await waiting(rt.ref("stays"), "worker")).name == "flow v1"
    async with rig.open(app_of(one, two)) as rt:
        assert [await rt.ref(id).result() for id in ("stays", "moves")] == ["one", "two"]
        assert [info.id async for info in rt.list(name="flow", version=2)] == ["moves", "new"]
        [started] = await recorded(rt.ref("stays"), "started")
        assert started.detail == {"version": 1, "rules": 2}


async def test_g12_older_code_never_runs_what_newer_code_spawned_or_continued(rig):
    async def newer(ctx, again: bool = False):
        return "two" if again else ctx.continue_as_new(True)

    new = perdure.App()
    flow = new.actor(name="flow", version=2)(newer)
    async with rig.open(app_of(one)) as rt:
        ref = await rt.spawn(flow, id="a", send=("q", "end"))
        assert (await waiting(ref, "worker")).name == "flow v2"
    async with rig.open(new) as rt:
        assert await rt.ref("a").result() == "two"


async def test_g12_a_worker_leaves_alone_what_was_started_under_other_rules(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("perdure.definitions.routes.RULES", 99)
        async with rig.open(app_of(one)) as rt:
            await waiting(await rt.spawn("flow", id="future"), "message")
    async with rig.open(app_of(one)) as rt:
        await rt.ref("future").send("q", "end")
        assert await (await rt.spawn("flow", send=("q", "end"))).result() == "one"
        await waiting(rt.ref("future"), "worker")
        assert (await rt.ref("future").info()).unread == 1


async def test_patched_is_false_only_where_the_journal_passed_without_it(rig):
    async def before(ctx):
        while await ctx.receive("q"):
            ctx.kv[f"old {len(ctx.kv)}"] = None

    async def after(ctx):
        ctx.set_status("statuses and logs may be added freely")
        while await ctx.receive("q"):
            ctx.kv[f"{'new' if ctx.patched('p') else 'old'} {len(ctx.kv)}"] = None

    for code in (before, after, after):
        async with rig.open(app_of(code)) as rt:
            ref = await rt.spawn("flow", id="a", exist_ok=True, send=("q", True))
            await info_when(ref, lambda info: not info.unread)
            keys, marks = list(await ref.kv()), await recorded(ref, "patched")
    assert keys == ["new 1", "new 2", "old 0"]
    assert len(marks) == 1


@once
async def test_a_patch_can_be_removed_once_no_journal_took_the_old_branch(rig):
    async def guarded(ctx):
        if ctx.patched("p"):
            await ctx.sleep(0)
        return await ctx.receive("q")

    async def plain(ctx):
        await ctx.sleep(0)
        return await ctx.receive("q")

    async with rig.open(app_of(guarded)) as rt:
        await waiting(await rt.spawn("flow", id="a"), "message")
    async with rig.open(app_of(plain)) as rt:
        await rt.ref("a").send("q", "fine")
        assert await rt.ref("a").result() == "fine"
