"""G7: continue-as-new carries exactly what is unread. Checkpoints do too."""

import anyio
import pytest
from behaviour.harness import (
    DAY,
    briefly,
    endings,
    info_when,
    linger,
    on,
    once,
    recorded,
    stalled,
    together,
    until,
    waiting,
)

import perdure

pytestmark = pytest.mark.anyio

afresh = pytest.mark.parametrize("afresh", ["continue_as_new", "checkpoint"])


@briefly
async def test_g7_continuing_every_7_reads_keeps_up_with_a_running_sender(rig, app):
    @app.actor
    async def reader(ctx, expected: int = 0):
        for n in range(expected, min(expected + 7, 1000)):
            assert await ctx.receive("inbox") == n
        if n < 999:
            ctx.continue_as_new(n + 1)

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader)
        for start in range(0, 1000, 10):
            await ref.send("inbox", start)
            await ref.send_many("inbox", range(start + 1, start + 10))
            if start == 900:
                assert (await ref.info()).incarnation > 1
        await ref.result()
        assert ((info := await ref.info()).incarnation, info.dead_letters) == (143, 0)


@on("sqlite-asyncio", "postgres-trio")
async def test_g7_a_race_loop_with_timers_that_continues_every_200_cycles(rig, app):
    @app.actor
    async def racer(ctx, read: list[int], timeouts: int):
        for _ in range(200):
            match await ctx.race(
                ctx.receive("inbox", int), ctx.sleep(ctx.random.uniform(0.01, 0.05))
            ):
                case (0, n):
                    read.append(n)
                case _:
                    ctx.set_status(timeouts := timeouts + 1)
            if len(read) == 1000:
                return read
        ctx.continue_as_new(read, timeouts)

    async with rig.open(app) as rt:
        ref = await rt.spawn(racer, [], 0)
        for start in range(0, 1000, 10):
            if start % 100 == 0:
                seen = (await ref.info()).custom_status
                await info_when(ref, lambda info, seen=seen: info.custom_status != seen)
            await ref.send_many("inbox", range(start, start + 10))
        assert await ref.result() == list(range(1000))
        assert (await ref.info()).incarnation >= 6


async def test_g7_500_unread_pass_on_and_the_journal_says_so(rig, app):
    @app.actor
    async def reader(ctx, again: bool = False):
        if again:
            return await ctx.receive_many("q", limit=1000), await ctx.wait_signal("early")
        await ctx.receive("q")
        await ctx.wait_signal("go")
        ctx.continue_as_new(again=True)

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader)
        await ref.send_many("q", range(500))
        await ref.signal("early", "held")
        await ref.signal("go")
        assert await ref.result() == [list(range(1, 500)), "held"]
        [continued] = await recorded(ref, "continued", 1)
        assert (continued.position, continued.detail) == (502, 500)
        assert await endings(ref) == [["continued"], ["completed"]]


@briefly
@afresh
async def test_g7_kv_status_and_the_parent_link_pass_on(rig, app, afresh):
    @app.actor
    async def child(ctx, round: int = 0):
        if round == 0:
            ctx.set_status("set once")
        ctx.kv[f"k{round}"] = round
        if round < 3:
            getattr(ctx, afresh)(round + 1)
        await ctx.receive("go")
        return dict(ctx.kv), ctx.incarnation

    @app.actor
    async def parent(ctx):
        return await ctx.call(child, id="child")

    async with rig.open(app) as rt:
        await waiting(await rt.spawn(parent, id="parent"), "child")
        await waiting(rt.ref("child"), "message")
    async with rig.open(app) as rt:
        assert (await rt.ref("child").info()).custom_status == "set once"
        await rt.ref("child").send("go", None)
        kv, incarnation = await rt.ref("parent").result()
        assert kv == {"k0": 0, "k1": 1, "k2": 2, "k3": 3}
        assert incarnation == (4 if afresh == "continue_as_new" else 1)


@briefly
@afresh
async def test_g7_a_cancel_that_comes_while_it_is_winding_down_passes_on(rig, app, afresh):
    @app.actor
    async def leaver(ctx, again: bool = False):
        async def linger():
            try:
                await ctx.sleep(DAY)
            finally:
                await ctx.receive("leave")

        if again:
            await ctx.sleep(DAY)
        ctx.task(linger())
        await ctx.sleep(0)
        getattr(ctx, afresh)(True)

    async with rig.open(app) as rt:
        ref = await rt.spawn(leaver)
        await waiting(ref, "message", "leave")
        await ref.cancel("pending")
        await ref.send("leave", None)
        with pytest.raises(perdure.ActorCancelled, match="pending"):
            await ref.result()


@once
async def test_g7_an_actor_that_only_continues_can_be_terminated(rig, app):
    @app.actor
    async def spinner(ctx):
        ctx.continue_as_new()

    async with rig.open(app) as rt:
        ref = await rt.spawn(spinner)
        await info_when(ref, lambda info: info.incarnation > 3)
        await ref.terminate()
        *earlier, last = await endings(ref)
        assert (earlier, last) == ([["continued"]] * len(earlier), ["terminated"])


@briefly
@afresh
async def test_g7_a_late_result_cannot_reach_the_successor(rig, app, afresh):
    release, started = anyio.Event(), []

    @app.activity
    async def work(name: str):
        started.append(name)
        try:
            await until(lambda: "finished" in started)
        finally:
            await linger(release)
            started.append("finished")
            return name  # noqa: B012

    @app.actor
    async def worker(ctx, name: str):
        task = ctx.task(ctx.run(work, name))
        if name == "old":
            await ctx.receive("go")
            getattr(ctx, afresh)("new")
        return await task

    async with rig.open(app) as rt:
        ref = await rt.spawn(worker, "old")
        await until(lambda: started)
        await ref.send("go", None)
        await until(lambda: "new" in started)
        release.set()
        assert await ref.result() == "new"


@briefly
@afresh
async def test_g7_an_unread_ask_passes_on_and_an_unanswered_one_gets_no_reply(rig, app, afresh):
    @app.actor
    async def server(ctx, again: bool = False):
        if again:
            (await ctx.receive_request("unread")).reply("answered")
            return
        await ctx.receive_request("read")
        await ctx.wait_signal("go")
        getattr(ctx, afresh)(True)

    async def go(ref):
        await info_when(ref, lambda info: info.unread == 1 and info.waiting_for)
        await waiting(ref, "signal")
        await ref.signal("go")

    async with rig.open(app) as rt:
        ref = await rt.spawn(server)
        dropped, answer, _ = await together(ref.ask("read", 1), ref.ask("unread", 2), go(ref))
    assert isinstance(dropped, perdure.NoReply)
    assert answer == "answered"


@once
async def test_only_the_root_may_continue_as_new(rig, app):
    @app.actor
    async def confused(ctx):
        async def branch():
            ctx.continue_as_new()

        await ctx.task(branch())

    async with rig.open(app) as rt:
        assert "own function" in (await stalled(await rt.spawn(confused))).message


@once
@pytest.mark.parametrize(("size", "reads"), [(0, 9998), (1 << 20, 16)])
async def test_should_continue_turns_true_at_10000_events_or_16_mib(rig, app, size, reads):
    @app.actor
    async def reader(ctx):
        count = 0
        while not ctx.should_continue:
            await ctx.receive("q")
            count += 1
        return count

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader, id="a")
        await ref.send_many("q", ["x" * size] * (reads // 2))
        await info_when(ref, lambda info: not info.unread)
    async with rig.open(app) as rt:
        await rt.ref("a").send_many("q", ["x" * size] * (reads // 2 + 1))
        assert await rt.ref("a").result() == reads


async def test_should_continue_replays_as_it_was_under_another_policy(rig, app):
    class After:
        def __init__(self, events):
            self.events = events

        @perdure.hookimpl
        def perdure_should_continue(self, events):
            return events >= self.events

    @app.actor
    async def reader(ctx):
        answers = []
        while await ctx.receive("q"):
            answers.append(ctx.should_continue)
        return answers

    async with rig.open(app, plugins=[After(5)]) as rt:
        await (ref := await rt.spawn(reader, id="a")).send_many("q", [1] * 4)
        await info_when(ref, lambda info: not info.unread)
    async with rig.open(app, plugins=[After(1)]) as rt:
        await rt.ref("a").send("q", 0)
        assert await rt.ref("a").result() == [False, False, True, True]


async def test_replay_begins_at_the_last_checkpoint_and_the_history_stays(rig, app):
    starts = []

    @app.actor
    async def summer(ctx, total: int = 0):
        starts.append(total)
        ctx.kv[str(ctx.uuid())] = ctx.random.random()
        if n := await ctx.receive("q"):
            ctx.checkpoint(total + n)
        return total, len(set(ctx.kv.values()))

    async with rig.open(app) as rt:
        await (ref := await rt.spawn(summer, id="a")).send_many("q", [1, 2, 3])
        await until(lambda: 6 in starts)
        await waiting(ref, "message")
    starts.clear()
    async with rig.open(app) as rt:
        await (ref := rt.ref("a")).send("q", 0)
        assert await ref.result() == [6, 4]
        assert [event.value for event in await recorded(ref, "message")] == [1, 2, 3, 0]
    assert set(starts) == {6}
