"""G6 and G14: replay reproduces the live run, and values come back as they were."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from behaviour.harness import DAY, everywhere, once, recorded, stalled, together, waiting

import perdure

pytestmark = pytest.mark.anyio


@dataclass
class Invoice:
    total: Decimal
    due: datetime
    lines: tuple[str, ...]
    scan: bytes


INVOICE = Invoice(Decimal("1.10"), datetime(2030, 1, 2, tzinfo=UTC), ("tea", "é\n\0"), b"\n\xff")


@everywhere
async def test_g6_replay_sees_all_that_the_live_run_saw(rig, app, caplog):
    caplog.set_level(logging.INFO, "perdure.actor")
    runs, calls = [], []

    @app.activity
    async def echo(n: int):
        calls.append(n)
        return n, {n: "key"}

    @app.actor
    async def busy(ctx):
        runs.append(seen := [])

        async def branch(n):
            for _ in range(3):
                won = await ctx.race(ctx.receive("q"), ctx.sleep(ctx.random.random() / 200))
                seen.append((n, won, ctx.now(), ctx.uuid(), await ctx.try_receive("q")))
            seen.append(await ctx.run(echo, n))
            ctx.log.info("branch %d", n)

        await ctx.gather(*map(branch, range(10)))
        await ctx.receive("end")

    async with rig.open(app) as rt:
        ref = await rt.spawn(busy, id="a")
        await together(*(ref.send("q", n) for n in range(15)))
        await waiting(ref, "message", "end")
    live = runs[-1]
    async with rig.open(app) as rt:
        await rt.ref("a").send("end", None)
        await rt.ref("a").result()
    assert runs[-1] is not live
    assert runs[-1] == live
    assert len(live) == 40
    assert [3, {3: "key"}] in live  # The decoded copy, not the tuple that was returned.
    assert sorted(calls) == list(range(10))
    assert sorted(caplog.messages) == [f"branch {n}" for n in range(10)]


@once
async def test_g6_each_actor_and_incarnation_draws_its_own_numbers(rig, app):
    @app.actor
    async def drawer(ctx, drawn: list):
        drawn += [str(ctx.uuid()), str(ctx.uuid()), ctx.random.random()]
        return drawn if ctx.incarnation == 2 else ctx.continue_as_new(drawn)

    async with rig.open(app) as rt:
        drawn = [each for _ in range(2) for each in await (await rt.spawn(drawer, [])).result()]
    assert len(set(drawn)) == 12


@once
async def test_g6_arguments_and_messages_are_copied_at_the_call(rig, app):
    @app.activity
    async def echo(value: list):
        return value

    @app.actor
    async def copier(ctx, value: list):
        ops = ctx.run(echo, value), ctx.send(ctx.id, "q", value)
        value.append("later")
        return (await ctx.gather(*ops))[0], await ctx.receive("q")

    async with rig.open(app) as rt:
        ref = await rt.spawn(copier, value := [1])
        assert await ref.result() == [[1], [1]]
    assert value == [1]


async def test_g14_a_value_keeps_its_type_on_every_path_live_and_replayed(rig, app):
    @app.activity
    def in_thread(invoice: Invoice) -> Invoice:
        return invoice

    @app.actor
    async def child(ctx, invoice: Invoice) -> Invoice:
        return invoice if ctx.incarnation > 1 else ctx.continue_as_new(invoice)

    @app.actor
    async def relay(ctx, invoice: Invoice) -> list[Invoice]:
        ctx.kv["k"] = invoice
        await ctx.spawn(relay, invoice, id=ctx.id, exist_ok=True, send=("q", invoice))
        await ctx.signal(ctx.id, "s", invoice)
        copies = [
            ctx.kv.get("k", type=Invoice),
            await ctx.run(in_thread, invoice=invoice),
            await ctx.call(child, invoice),
            await ctx.wait_signal("s", Invoice),
            *await ctx.receive_many("q", Invoice, limit=2),
        ]
        return [*copies, await ctx.receive("last", Invoice | None)]

    async with rig.open(app) as rt:
        await waiting(
            await rt.spawn(relay, INVOICE, id="a", send=("q", INVOICE)), "message", "last"
        )
    async with rig.open(app) as rt:
        await rt.ref("a").send("last", INVOICE)
        assert await rt.ref("a").result() == [INVOICE] * 7
    async with rig.connect() as client:
        assert await client.ref("a", relay).result() == [INVOICE] * 7
        assert (await client.ref("a").result())[0]["total"] == INVOICE.total


@once
@pytest.mark.parametrize(
    ("value", "cause"), [(object(), "object"), ("\ud800", "surrogate")], ids=["class", "text"]
)
async def test_g14_a_value_that_cannot_come_back_is_refused_at_the_call(rig, app, value, cause):
    runs = []

    @app.activity(retry=perdure.Retry(3, delay=0))
    async def produce(argument=None):
        runs.append(None)
        return value

    @app.actor
    async def user(ctx, argument=None):
        refused = [
            lambda: ctx.race(ctx.sleep(DAY), ctx.run(produce, value)),
            lambda: ctx.race(ctx.sleep(DAY), ctx.call(user, value)),
            lambda: ctx.race(ctx.sleep(DAY), ctx.send(ctx.id, "q", value)),
            lambda: ctx.kv.update(k=value),
            lambda: ctx.set_status(value),
            lambda: ctx.continue_as_new(value),
        ]
        for call in refused:
            with pytest.raises(perdure.PayloadError, match=cause):
                call()
        with pytest.raises(perdure.ActivityFailed, match=cause):
            await ctx.run(produce)
        await ctx.wait_signal("go")
        return value

    async with rig.open(app) as rt:
        ref = await rt.spawn(user)
        calls = rt.spawn(user, value), ref.signal("s", value), ref.send_many("q", [1, value])
        assert [type(error) for error in await together(*calls)] == [perdure.PayloadError] * 3
        await waiting(ref, "signal")
        await ref.signal("go")
        assert cause in (await stalled(ref)).message
        assert [message.name for message in await ref.peek()] == ["go"]
        assert await recorded(ref, "timer") == []
    assert len(runs) == 1


@once
async def test_g14_a_wrong_argument_is_refused_or_if_sent_by_name_stalls(rig, app):
    @app.actor
    async def typed(ctx, n: int):
        return n

    async with rig.open(app) as rt:
        with pytest.raises(perdure.PayloadError, match="int"):
            await rt.spawn(typed, "1")
        assert (await stalled(await rt.spawn("typed", "1"))).type == "PayloadError"
