"""Asks, replies, keys, and messages between actors."""

from datetime import date

import anyio
import pytest
from behaviour.harness import DAY, briefly, dead_values, info_when, together, waiting

import perdure

pytestmark = pytest.mark.anyio


class Overdrawn(Exception):
    def __init__(self, short: int):
        super().__init__(short)
        self.short = short


@pytest.fixture
def server(app):
    @app.actor
    async def server(ctx):
        while True:
            match await ctx.race(ctx.receive_request("q"), ctx.receive("plain")):
                case (0, request) if request.value == "fail":
                    request.fail(Overdrawn(5), raises=(Overdrawn,))
                case (0, request) if request.value == "quit":
                    return
                case (0, request):
                    ctx.kv["asked"] = ctx.kv.get("asked", 0) + 1
                    request.reply(request.value)

    return server


async def expect_each_outcome(ask):
    """The same for a client and for an actor."""
    assert await ask("s", "q", date(2030, 1, 2), date) == date(2030, 1, 2)
    with pytest.raises(perdure.AskFailed) as failed:
        await ask("s", "q", "fail")
    assert (failed.value.type, failed.value.message) == ("Overdrawn", "5")
    with pytest.raises(Overdrawn) as declared:
        await ask("s", "q", "fail", raises=Overdrawn)
    assert declared.value.short == 5
    with pytest.raises(perdure.NoReply, match="receive_request"):
        await ask("s", "plain", 1)
    with pytest.raises(perdure.ActorNotFound):
        await ask("nobody", "q", 1)
    for _ in ("read but not answered", "after the end"):
        with pytest.raises(perdure.ActorEnded):
            await ask("s", "q", "quit")


@briefly
@pytest.mark.parametrize("asker", ["runtime", "client", "actor"])
async def test_an_ask_has_the_same_outcomes_for_every_kind_of_asker(rig, app, server, asker):
    @app.actor
    async def inside(ctx):
        await expect_each_outcome(ctx.ask)

    async with rig.open(app) as rt, rig.connect() as client:
        await rt.spawn(server, id="s")
        if asker == "actor":
            await (await rt.spawn(inside)).result()
        else:
            via = rt if asker == "runtime" else client
            await expect_each_outcome(lambda id, *args, **kw: via.ref(id).ask(*args, **kw))


async def test_concurrent_asks_each_get_their_own_reply(rig, app, server):
    async with rig.open(app) as rt:
        ref = await rt.spawn(server)
        assert await together(*(ref.ask("q", n) for n in range(50))) == list(range(50))


async def test_an_ask_that_fits_no_read_is_told_why(rig, app):
    @app.actor
    async def strict(ctx):
        await ctx.receive_request("q", int)

    async with rig.open(app) as rt:
        ref = await rt.spawn(strict)
        with pytest.raises(perdure.NoReply, match="fits no open read"):
            await ref.ask("q", "text")
        assert await dead_values(ref) == ["text"]


async def test_failing_a_plain_send_makes_it_a_dead_letter(rig, app, server):
    async with rig.open(app) as rt:
        ref = await rt.spawn(server, send=("q", "fail"))
        await ref.ask("q", "after")
        [letter] = await ref.dead_letters()
        assert (letter.value, letter.reason) == ("fail", "Overdrawn: 5")


async def test_a_request_can_be_answered_after_a_restart_and_its_asker_may_leave(rig, app):
    @app.actor
    async def slow(ctx):
        requests = [await ctx.receive_request("q") for _ in range(2)]
        await ctx.wait_signal("go")
        for request in requests:
            request.reply(request.value)
        with pytest.raises(perdure.UsageError, match="already"):
            request.reply("twice")

    async def restart(ref, impatient):
        async with rig.open(app):
            await waiting(ref, "signal")
        impatient.cancel()
        async with rig.open(app):
            await ref.signal("go")
            await ref.result()

    async def leave(ref, impatient):
        with impatient:
            await ref.ask("q", "gone")

    async with rig.connect() as client:
        ref, scope = await client.spawn(slow), anyio.CancelScope()
        outcomes = await together(ref.ask("q", "mine"), leave(ref, scope), restart(ref, scope))
    assert outcomes == ["mine", None, None]


async def test_a_send_in_an_actor_raises_what_it_would_in_a_client(rig, app):
    @app.actor
    async def ended(ctx):
        ctx.kv.update(b=2, a=1)

    @app.actor
    async def sender(ctx):
        for post in (ctx.send, ctx.signal):
            with pytest.raises(perdure.ActorNotFound):
                await post("nobody", "q", 1)
            with pytest.raises(perdure.ActorEnded):
                await post("ended", "q", 1)
        with pytest.raises(perdure.ActorEnded):
            await ctx.spawn(ended, id="ended", exist_ok=True, send=("q", 1))
        with pytest.raises(perdure.ActorNotFound):
            await ctx.kv_of("nobody")
        return list(await ctx.kv_of("ended"))

    async with rig.open(app) as rt:
        await (await rt.spawn(ended, id="ended")).result()
        assert await (await rt.spawn(sender)).result() == ["a", "b"]


async def test_kv_of_replays_what_it_first_saw(rig, app, server):
    @app.actor
    async def spy(ctx):
        before = await ctx.kv_of("s")
        await ctx.receive("go")
        return before, await ctx.kv_of("s")

    async with rig.open(app) as rt:
        await (await rt.spawn(server, id="s")).ask("q", 1)
        await waiting(await rt.spawn(spy, id="spy"), "message")
        await rt.ref("s").ask("q", 2)
    async with rig.open(app) as rt:
        await rt.ref("spy").send("go", None)
        assert await rt.ref("spy").result() == [{"asked": 1}, {"asked": 2}]


async def test_sends_from_one_actor_arrive_in_the_order_they_were_started(rig, app):
    @app.actor
    async def sender(ctx):
        await ctx.gather(*(ctx.send("reader", "q", n) for n in range(20)))
        ctx.task(ctx.send("reader", "q", 20))  # Started, so it happens though the actor ends.

    @app.actor
    async def reader(ctx):
        return [await ctx.receive("q") for _ in range(21)]

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader, id="reader")
        await rt.spawn(sender)
        assert await ref.result() == list(range(21))


async def test_a_repeated_key_is_ignored_across_continuing_restarts_and_the_end(rig, app):
    @app.actor
    async def reader(ctx, read: list):
        _, value = await ctx.race(ctx.receive("q"), ctx.receive("r"), ctx.wait_signal("q"))
        return read if value == "stop" else ctx.continue_as_new([*read, value])

    @app.actor
    async def sender(ctx):
        return [await ctx.send("a", "q", "actor", key=key) for key in ("k", "own", "own")]

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader, [], id="a")
        repeats = await together(*(ref.send("q", "q", key="k") for _ in range(5)))
        assert sorted(repeats) == [False] * 4 + [True]
        assert await ref.signal("q", "signal", key="k")
        assert await ref.send_many("r", ["r1", "r2"], key="k")
        await info_when(ref, lambda info: info.incarnation == 5)
    async with rig.open(app) as rt:
        ref = rt.ref("a")
        assert not await ref.signal("q", "again", key="k")
        assert not await ref.send_many("r", ["again"], key="k")
        assert await (await rt.spawn(sender)).result() == [False, True, False]
        await ref.send("q", "stop")
        assert await ref.result() == ["q", "signal", "r1", "r2", "actor"]
        assert not await ref.send("q", "after the end", key="k")
        with pytest.raises(perdure.ActorEnded):
            await ref.send("q", "after the end", key="new")


async def test_a_key_is_remembered_for_seven_days(rig):
    accepted = []
    for days in (0, 6.9, 0.2):
        rig.skip(days * DAY)
        async with rig.connect() as client:
            ref = await client.spawn("absent", id="a", exist_ok=True)
            accepted.append(await ref.send("q", None, key="k"))
    assert accepted == [True, False, True]


async def test_a_repeated_ask_gets_the_first_ones_reply(rig, app, server):
    async with rig.open(app) as rt:
        ref = await rt.spawn(server, id="s")
        assert await together(*(ref.ask("q", "first", key="k") for _ in range(3))) == ["first"] * 3
        await ref.terminate()
    async with rig.connect() as client:
        assert await client.ref("s").ask("q", "second", key="k") == "first"
        assert await client.ref("s").kv() == {"asked": 1}
