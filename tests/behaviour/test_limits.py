"""Each limit admits what is at it, and refuses what is past it with nothing written."""

import pytest
from behaviour.harness import both_stores, briefly, info_when, once, stalled, together, waiting

import perdure
from perdure import LimitError, Limits, PayloadError

pytestmark = pytest.mark.anyio

MIB = 1 << 20


def text(size):
    """A string whose JSON takes so many bytes."""
    return "x" * (size - 2)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@both_stores
async def test_the_default_payload_limits_are_8_mib_and_128_deep(rig, app):
    @app.actor
    async def reader(ctx):
        return len(await ctx.receive("q")), await ctx.receive("q")

    async with rig.open(app) as rt:
        ref = await rt.spawn(reader)
        with pytest.raises(PayloadError, match=r"8,388,609 bytes.*8,388,608"):
            await ref.send("q", text(8 * MIB + 1))
        await ref.send("q", text(8 * MIB))
        with pytest.raises(PayloadError, match=r"129 deep.*128"):
            await ref.send("q", nested(129))
        await ref.send("other", nested(128))
        await ref.send("q", nested(127))
        assert await ref.result() == [8 * MIB - 2, nested(127)]


@once
async def test_every_payload_of_a_client_is_checked(rig):
    async with rig.connect(limits=Limits(payload=100)) as client:
        ref = await client.spawn("absent", id="a")
        calls = [
            lambda value: ref.send("q", value),
            lambda value: ref.send_many("q", [1, value]),
            lambda value: ref.signal("s", value),
            lambda value: client.spawn("absent", value),
            lambda value: client.spawn("absent", send=("q", value)),
            lambda value: ref.cancel(value),
        ]
        for call in [*calls, lambda value: ref.ask("q", value)]:
            with pytest.raises(PayloadError, match=r"101 bytes.*100"):
                await call(text(101))
        assert ((stats := await client.stats()).actors["running"], stats.unread) == (1, 0)
        for call in calls:
            await call(text(100))


async def test_every_payload_of_an_actor_is_checked_and_its_neighbours_go_on(rig, app):
    runs = []

    @app.activity(retry=perdure.Retry(3, delay=0))
    async def produce(size: int, padding: str = ""):
        runs.append(size)
        return text(size)

    @app.actor
    async def user(ctx, size: int, padding: str = ""):
        request, value = await ctx.receive_request("q"), text(size)
        calls = [
            lambda: ctx.task(ctx.run(produce, 2, value)),
            lambda: ctx.task(ctx.spawn("absent", value)),
            lambda: ctx.task(ctx.spawn("absent", send=("q", value))),
            lambda: ctx.task(ctx.send(ctx.id, "other", value)),
            lambda: ctx.kv.update(k=value),
            lambda: ctx.set_status(value),
            lambda: request.reply(value),
        ]
        if size == 100:
            for call in calls:
                call()
            return await ctx.run(produce, size)
        for call in [*calls, lambda: ctx.continue_as_new(1, value)]:
            with pytest.raises(PayloadError, match=r"101 bytes.*100"):
                call()
        with pytest.raises(perdure.ActivityFailed, match=r"101 bytes.*100"):
            await ctx.run(produce, size)
        return value

    async with rig.open(app, limits=Limits(payload=100)) as rt:
        past, at = [await rt.spawn(user, size, send=("q", None)) for size in (101, 100)]
        assert "the result takes 101 bytes" in (await stalled(past)).message
        assert await at.result() == text(100)
    assert runs.count(101) == 1


@both_stores
async def test_names_are_512_bytes_not_empty_and_without_nul(rig, app):
    longest, bad = "é" * 256, ["é" * 256 + "x", "", "a\0b", "\ud800"]

    @app.actor
    async def user(ctx):
        for name in bad:
            calls = [
                lambda name: ctx.receive(name),
                lambda name: ctx.wait_signal(name),
                lambda name: ctx.spawn("absent", id=name),
                lambda name: ctx.send(name, "q", 1),
                lambda name: ctx.send("a", name, 1),
                lambda name: ctx.send("a", "q", 1, key=name),
                lambda name: ctx.kv.update({name: 1}),
            ]
            for call in calls:
                with pytest.raises(LimitError):
                    call(name)
        ctx.kv[longest] = await ctx.receive(longest)

    async with rig.open(app) as rt:
        ref = await rt.spawn(user, id=longest)
        for name in bad:
            calls = rt.spawn(user, id=name), ref.send(name, 1), ref.signal("s", key=name)
            assert [type(error) for error in await together(*calls)] == [LimitError] * 3
        await ref.send(longest, "'; DROP TABLE actors; --", key=longest)
        await ref.result()
        assert await ref.kv() == {longest: "'; DROP TABLE actors; --"}


async def test_a_full_mailbox_refuses_only_what_does_not_fit_until_it_is_read(rig, app):
    @app.activity
    async def work():
        return "results still arrive"

    @app.actor
    async def reader(ctx):
        try:
            await ctx.wait_signal("never")
        except perdure.Cancelled:
            with pytest.raises(perdure.MailboxFull):
                await ctx.send(ctx.id, "q", "own")
            await ctx.run(work)
            return [await ctx.receive("q") for _ in range(6)]

    async with rig.open(app, limits=Limits(unread=5)) as rt:
        ref = await rt.spawn(reader)
        await ref.send_many("q", "a b c".split())  # noqa: SIM905
        with pytest.raises(perdure.MailboxFull):
            await ref.send_many("q", ["all", "or", "nothing"], key="k")
        outcomes = await together(*(ref.send("q", n) for n in range(4)))
        accepted = [n for n, outcome in enumerate(outcomes) if outcome is True]
        assert len(accepted) == sum(isinstance(each, perdure.MailboxFull) for each in outcomes) == 2
        await ref.cancel()
        await info_when(ref, lambda info: not info.unread)
        assert await ref.send_many("q", ["last"], key="k")
        read = await ref.result()
    assert [*read[:3], *sorted(read[3:5]), read[5]] == ["a", "b", "c", *accepted, "last"]


@once
async def test_the_kv_is_bounded_in_keys_and_bytes_and_can_always_shrink(rig, app):
    @app.actor
    async def keeper(ctx, again: bool = False):
        if not again:
            ctx.kv.update(a=text(40), b=text(60))
            ctx.continue_as_new(True)
        with pytest.raises(LimitError, match="2 keys"):
            ctx.kv["c"] = 0
        with pytest.raises(LimitError, match=r"101 bytes.*100"):
            ctx.kv["a"] = text(41)
        ctx.kv["a"] = text(39)
        del ctx.kv["b"]
        ctx.kv["c"] = text(61)

    async with rig.open(app, limits=Limits(kv_keys=2, kv_bytes=100)) as rt:
        await (ref := await rt.spawn(keeper)).result()
        assert await ref.kv() == {"a": text(39), "c": text(61)}


@briefly
@pytest.mark.parametrize(("first", "then"), [(50, 500), (500, 50)])
async def test_replay_repeats_what_was_refused_and_accepted_under_other_limits(
    rig, app, first, then
):
    announce = []

    @app.actor
    async def keeper(ctx):
        outcomes = []
        for status in announce:
            ctx.set_status(status)
        for key in ("a", "b"):
            try:
                ctx.kv[key] = text(100)
                outcomes.append("kept")
            except PayloadError as error:
                outcomes.append("refused" if "limit is 50" in str(error) else "?")
            await ctx.receive("q")
        return outcomes

    async with rig.open(app, limits=Limits(payload=first)) as rt:
        await waiting(await rt.spawn(keeper, id="a"), "message")
    announce.append("a status that was added since")
    async with rig.open(app, limits=Limits(payload=then)) as rt:
        await rt.ref("a").send_many("q", [1, 2])
        outcome = {50: "refused", 500: "kept"}
        assert await rt.ref("a").result() == [outcome[first], outcome[then]]
