"""G2 and G3: each message is read once and in order, and a dropped read takes nothing."""

from dataclasses import dataclass

import pytest
from behaviour.harness import (
    DAY,
    briefly,
    dead_values,
    everywhere,
    info_when,
    on,
    once,
    recorded,
    together,
    waiting,
)

import perdure

pytestmark = pytest.mark.anyio


@dataclass
class Order:
    item: str


@everywhere
async def test_g2_concurrent_senders_are_each_read_once_and_in_order(rig, app):
    @app.actor
    async def reader(ctx):
        return [await ctx.receive("inbox") for _ in range(120)]

    async def send(ref, sender):
        for n in range(0, 30, 3):
            await ref.send("inbox", [sender, n])
            await ref.send_many("inbox", [[sender, n + 1], [sender, n + 2]])

    async with rig.open(app) as rt, rig.connect() as client:
        ref = await rt.spawn(reader, id="a")
        await together(*(send(via, n) for n, via in enumerate([ref, client.ref("a")] * 2)))
        read = await ref.result()
        for sender in range(4):
            assert [n for who, n in read if who == sender] == list(range(30))
        assert [event.position for event in await recorded(ref, "message")] == list(range(1, 121))


async def test_g2_what_is_unread_at_the_end_is_dead_and_its_askers_are_told(rig, app):
    @app.actor
    async def quitter(ctx):
        await ctx.receive("inbox")
        await ctx.wait_signal("stop")

    async def stop(ref):
        await info_when(ref, lambda info: info.unread == 4)
        await ref.signal("stop")

    async with rig.open(app) as rt:
        ref = await rt.spawn(quitter)
        await ref.send_many("inbox", ["read", "second", "third"])
        await ref.signal("unheard", "signal")
        await waiting(ref, "signal")
        refusal, _ = await together(ref.ask("questions", "question"), stop(ref))
        assert isinstance(refusal, perdure.ActorEnded)
        letters = await ref.dead_letters()
        assert [(each.kind, each.name, each.value) for each in letters] == [
            ("message", "inbox", "second"),
            ("message", "inbox", "third"),
            ("signal", "unheard", "signal"),
            ("message", "questions", "question"),
        ]
        assert all("ended" in letter.reason for letter in letters)
        assert ((info := await ref.info()).unread, info.dead_letters) == (0, 4)
        with pytest.raises(perdure.ActorEnded):
            await ref.send("inbox", "late")


async def test_g2_a_misfit_is_a_dead_letter_and_the_read_goes_on(rig, app):
    @app.actor
    async def reader(ctx):
        first = await ctx.receive("inbox", int)
        return [first, *[await ctx.receive_many("inbox", int, limit=9) for _ in range(2)]]

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader)
        await ref.send_many("inbox", ["one", 1, 2, 3, "four", 5])
        assert await ref.result() == [1, [2, 3], [5]]
        letters = await ref.dead_letters()
        assert [letter.value for letter in letters] == ["one", "four"]
        assert "int" in letters[0].reason


async def test_g2_a_message_goes_to_the_oldest_read_that_it_fits(rig, app):
    @app.actor
    async def sorter(ctx) -> list[tuple[int, Order | int]]:
        return [await ctx.race(ctx.receive("q", Order), ctx.receive("q", int)) for _ in range(2)]

    async with rig.open(app) as rt:
        ref = await rt.spawn(sorter)
        await ref.send_many("q", [7, Order("tea")])
        assert await ref.result() == [(1, 7), (0, Order("tea"))]


async def test_g2_redrive_puts_dead_letters_at_the_back_of_a_mailbox(rig, app):
    @app.actor
    async def picky(ctx):
        await ctx.receive("inbox", int)
        await ctx.wait_signal("go")
        return [await ctx.receive("inbox") for _ in range(2)]

    @app.actor
    async def heir(ctx):
        return await ctx.receive("inbox")

    async with rig.open(app) as rt:
        ref = await rt.spawn(picky)
        await ref.send_many("inbox", ["a", "b", 1, "c"])
        await waiting(ref, "signal")
        assert [await ref.redrive(), await ref.redrive()] == [2, 0]
        await ref.signal("go")
        assert await ref.result() == ["c", "a"]

        with pytest.raises(perdure.ActorEnded):
            await ref.redrive()
        with pytest.raises(perdure.ActorNotFound):
            await ref.redrive(to="nobody")
        successor = await rt.spawn(heir)
        assert await ref.redrive(to=successor.id) == 1
        assert await successor.result() == "b"
        assert await ref.dead_letters() == []


async def test_g2_a_backlog_is_paged_in_from_every_queue_in_arrival_order(rig, app):
    @app.actor
    async def merger(ctx):
        return [(await ctx.race(*map(ctx.receive, "abc")))[1][0] for _ in range(240)]

    async with rig.connect() as client:
        ref = await client.spawn(merger, id="a")
        for start in range(0, 240, 20):
            await ref.send_many(
                "abcab"[start // 20 % 5], [[start + n, "x" * 9000] for n in range(20)]
            )
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == list(range(240))


async def test_receive_many_waits_for_one_and_takes_what_is_there(rig, app):
    @app.actor
    async def batcher(ctx):
        return [await ctx.receive_many("q", int, limit=limit) for limit in (2500, 400, 400, 400)]

    async with rig.connect() as client:
        await (await client.spawn(batcher, id="a")).send_many("q", range(3000))
    async with rig.open(app) as rt:
        await info_when(rt.ref("a"), lambda info: not info.unread)
    async with rig.open(app) as rt:
        await rt.ref("a").send("q", 3000)
        batches = await rt.ref("a").result()
    assert [len(batch) for batch in batches] == [2500, 400, 100, 1]
    assert [n for batch in batches for n in batch] == list(range(3001))


async def test_try_receive_finds_three_and_then_nothing_and_replay_agrees(rig, app):
    @app.actor
    async def poller(ctx):
        found = [await ctx.try_receive("q", default="empty") for _ in range(4)]
        await ctx.wait_signal("go")
        return [*found, await ctx.try_receive("q"), await ctx.try_receive("q")]

    async with rig.connect() as client:
        await (await client.spawn(poller, id="a")).send_many("q", [1, 2, 3])
    async with rig.open(app) as rt:
        await waiting(rt.ref("a"), "signal")
        await rt.ref("a").send("q", 4)
    async with rig.open(app) as rt:
        await rt.ref("a").signal("go")
        assert await rt.ref("a").result() == [1, 2, 3, "empty", 4, None]


async def test_a_send_before_the_spawn_raises_and_leaves_nothing(rig, app):
    @app.actor
    async def late(ctx):
        return await ctx.try_receive("inbox", default="empty")

    async with rig.open(app) as rt:
        ref = rt.ref("a")
        calls = ref.send("inbox", 1), ref.signal("s"), ref.ask("inbox", 1), ref.result(), ref.info()
        assert {type(error) for error in await together(*calls)} == {perdure.ActorNotFound}
        await rt.spawn(late, id="a")
        assert await ref.result() == "empty"


@on("sqlite-asyncio", "sqlite-trio", "postgres-trio", deep=["sqlite-asyncio-evicting"])
async def test_g3_a_race_loop_reads_300_messages_once_each_and_in_order(rig, app):
    @app.actor
    async def racer(ctx):
        read = []
        while len(read) < 300:
            match await ctx.race(ctx.receive("inbox", int), ctx.sleep(0.002)):
                case (0, n):
                    read.append(n)
            if len(read) % 60 == 0:
                ctx.set_status(len(read))
        return read

    async with rig.open(app) as rt:
        ref = await rt.spawn(racer)
        for start in range(0, 300, 60):
            fired = len(await recorded(ref, "fired"))
            while len(await recorded(ref, "fired")) == fired:
                pass
            for n in range(start, start + 60, 3):
                await together(ref.send("inbox", n), ref.info())
                await ref.send_many("inbox", [n + 1, n + 2])
        assert await ref.result() == list(range(300))
        assert {event.detail for event in await recorded(ref, "won")} == {0, 1}


@briefly
@pytest.mark.parametrize("restart", [False, True])
async def test_g3_reads_that_were_dropped_in_every_way_swallow_nothing(rig, app, restart):
    @app.actor
    async def dropper(ctx):
        async def read():
            return await ctx.receive("q")

        await ctx.race(ctx.receive("q"), ctx.sleep(0))
        await ctx.race(read(), ctx.receive_many("q", limit=5), ctx.sleep(0))
        with pytest.raises(TimeoutError):
            async with ctx.timeout(0):
                await ctx.receive_request("q")
        task = ctx.task(read())
        await ctx.sleep(0)
        task.cancel()
        ctx.receive("q")  # Never awaited.
        ctx.set_status("ready")
        return await ctx.receive("q")

    async with rig.open(app) as rt:
        ref = await rt.spawn(dropper, id="a")
        await info_when(ref, lambda info: info.custom_status == "ready")
        if not restart:
            await ref.send("q", "only")
            await ref.result()
    async with rig.open(app) as rt:
        if restart:
            await rt.ref("a").send("q", "only")
        assert await rt.ref("a").result() == "only"


async def test_g3_a_bare_read_in_a_task_is_open_only_while_the_task_is_awaited(rig, app):
    @app.actor
    async def holder(ctx):
        held = ctx.task(ctx.receive("q"))
        await ctx.race(held, ctx.sleep(0))
        await ctx.wait_signal("go")
        return [await ctx.receive("q"), await held, await held]

    async with rig.open(app) as rt:
        ref = await rt.spawn(holder)
        await waiting(ref, "signal")
        await ref.send_many("q", [1, 2, 3])
        await ref.signal("go")
        assert await ref.result() == [1, 2, 2]
        assert await dead_values(ref) == [3]


async def test_g3_a_gather_takes_its_messages_together_or_not_at_all(rig, app):
    @app.actor
    async def pairer(ctx):
        def trio():
            return ctx.gather(ctx.receive("a"), ctx.receive("b"), ctx.receive("a"))

        lost = await ctx.race(trio(), ctx.wait_signal("give up"))
        return [lost[0], await ctx.receive("a"), await trio()]

    async with rig.open(app) as rt:
        ref = await rt.spawn(pairer, id="a")
        await ref.send_many("a", [1, 2])
        await ref.signal("give up")
        await ref.send("b", "b")
        assert (await info_when(ref, lambda info: len(info.waiting_for) == 3)).unread == 2
    async with rig.open(app) as rt:
        await rt.ref("a").send("a", 3)
        assert await rt.ref("a").result() == [1, 1, [2, "b", 3]]


async def test_g3_a_gather_that_fails_has_taken_no_message(rig, app):
    @app.activity
    async def broken():
        raise OSError("down")

    @app.actor
    async def careful(ctx):
        with pytest.raises(perdure.ActivityFailed):
            await ctx.gather(ctx.receive("q"), ctx.run(broken))
        return await ctx.gather(ctx.receive("q"), ctx.try_receive("other", default="empty"))

    async with rig.open(app) as rt:
        ref = await rt.spawn(careful, send=("q", "kept"))
        assert await ref.result() == ["kept", "empty"]


async def test_g3_a_gather_finds_its_messages_behind_a_page_of_misfits(rig, app):
    @app.actor
    async def pairer(ctx):
        return await ctx.gather(ctx.receive("a", int), ctx.receive_many("b", int, limit=5))

    async with rig.connect() as client:
        ref = await client.spawn(pairer, id="a")
        await ref.send_many("a", [*["x" * 70_000] * 3, 1])
        await ref.send_many("b", [*["x" * 70_000] * 3, 2])
    async with rig.open(app) as rt:
        assert await rt.ref("a").result() == [1, [2]]
        assert (await rt.ref("a").info()).dead_letters == 6


async def test_g3_a_cancelled_actor_leaves_its_open_reads_unread(rig, app):
    @app.actor
    async def pairer(ctx):
        try:
            await ctx.gather(ctx.receive("a"), ctx.receive("b"))
        except perdure.Cancelled:
            return await ctx.receive("a")

    async with rig.open(app) as rt:
        ref = await rt.spawn(pairer, send=("a", "kept"))
        await waiting(ref, "message", "b")
        await ref.cancel()
        assert await ref.result() == "kept"


@once
async def test_g3_nesting_that_could_lose_a_message_is_a_type_error(rig, app):
    @app.actor
    async def nester(ctx):
        def race():
            return ctx.race(ctx.receive("q"), ctx.sleep(DAY))

        unsafe = [
            lambda: ctx.task(race()),
            lambda: ctx.task(ctx.gather(ctx.receive("q"), ctx.receive("r"))),
            lambda: ctx.gather(race(), ctx.sleep(DAY)),
            lambda: ctx.gather(ctx.gather(ctx.receive("q")), ctx.receive("r")),
            lambda: ctx.gather(ctx.try_receive("q"), ctx.receive("q")),
        ]
        for make in unsafe:
            with pytest.raises(TypeError, match=r"coroutine of your own|only read"):
                await make()
        return await ctx.race(ctx.race(ctx.receive("r"), ctx.receive("q")), ctx.sleep(DAY))

    async with rig.open(app) as rt:
        ref = await rt.spawn(nester, send=("q", "kept"))
        assert await ref.result() == [0, [1, "kept"]]
