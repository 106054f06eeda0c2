"""With payload plugins: nothing of the user's is left in clear, and a refusal harms nobody else."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest
from behaviour.harness import both_stores, info_when, stalled, together, until, waiting
from postgres_server import find_program, schema_of

import perdure

pytestmark = pytest.mark.anyio

MARK = "SECRET"


class Scramble:
    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        return b"X" + bytes(byte ^ 0x55 for byte in data)

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return bytes(byte ^ 0x55 for byte in data[1:]) if data.startswith(b"X") else None


class Gate:
    @perdure.hookimpl
    def perdure_admit(self, envelope):
        if envelope.name == "refused":
            raise perdure.SendRefused(f"not {envelope.payloads()}")


class Declined(Exception):
    pass


@dataclass
class Safe:
    held: str = ""

    def put(self, ctx, value: str) -> str:
        self.held = ctx.kv["key"] = value
        ctx.alarm("later", 3600, self.put, value)
        return value

    def jam(self, ctx, value: str) -> None:
        raise ValueError(value)

    def jam_soon(self, ctx, value: str) -> None:
        ctx.alarm("soon", 0, self.jam, value)


def at_rest(url):
    if "://" not in url:
        return b"".join(path.read_bytes() for path in Path(url).parent.iterdir())
    address, _, query = url.partition("?")
    kept = [pair for pair in query.split("&") if not pair.startswith("schema=")]
    options = "--data-only", f"--schema={schema_of(url)}"
    command = [find_program("pg_dump"), *options, f"{address}?{'&'.join(kept)}"]
    return subprocess.run(command, check=True, capture_output=True).stdout


@both_stores
async def test_no_value_of_any_feature_is_stored_in_clear(rig, app):
    app.entity(Safe)

    @app.activity(raises=Declined)
    def decline(value: str):
        raise Declined(value)

    @app.activity(retry=perdure.Retry(2, delay=3600, max_delay=3600))
    async def flaky(value: str):
        raise ValueError(value)

    @app.actor
    async def counter(ctx):
        while True:
            await ctx.receive("numbers", int)

    @app.actor
    async def refuser(ctx):
        while True:
            request = await ctx.receive_request("q")
            request.fail(ValueError(request.value))

    @app.actor
    async def ender(ctx, value: str, how: str):
        if how == "continue":
            ctx.continue_as_new(value, "return")
        if how == "fail":
            raise perdure.Fail(value)
        if how == "stall":
            raise KeyError(value)
        if how == "wait":
            await ctx.wait_signal("never")
        return value

    @app.actor
    async def everything(ctx, value: str):
        ctx.kv["key"] = value
        ctx.set_status(value)
        errors = await ctx.gather(
            ctx.run(decline, value),
            ctx.call(ender, value, "fail"),
            ctx.ask("counter", "numbers", value),
            ctx.ask("refuser", "q", value),
            ctx.send("counter", "refused", value),
            ctx.spawn(ender, value, "wait", send=("refused", value)),
            ctx.entity(Safe, "a").ask(Safe.jam, value, key=value),
            return_exceptions=True,
        )
        assert all(value in str(error) for error in errors)
        await ctx.race(ctx.wait_signal("late"), ctx.sleep(0))
        await ctx.run(flaky.options(affinity=value), value)

    @app.actor
    async def absent_minded(ctx, value: str):
        """Its results are left in its mailbox."""
        ctx.task(ctx.ask("counter", "numbers", value))
        await ctx.send("counter", "refused", value)

    async def first_error(ref):
        return [each.last_error for each in await ref.activities() if each.last_error]

    async with rig.open(app, plugins=[Scramble(), Gate()]) as rt:
        counting = await rt.spawn(counter, id="counter")
        refusing = await rt.spawn(refuser, id="refuser")
        await counting.send("numbers", MARK, key=MARK)
        await counting.send_many("unread", [MARK, MARK])
        await refusing.send("q", MARK)
        for ref, queue in ((counting, "numbers"), (refusing, "q"), (counting, "refused")):
            with pytest.raises(perdure.PerdureError, match=MARK):
                await ref.ask(queue, MARK, key=MARK)
        for how in ("continue", "fail", "stall"):
            with suppress(perdure.PerdureError):
                await (await rt.spawn(ender, MARK, how, send=("unread", MARK))).result()
        for stop in ("cancel", "terminate"):
            ref = await rt.spawn(ender, MARK, "wait")
            await waiting(ref, "signal")
            await getattr(ref, stop)(MARK)
        safe = rt.entity(Safe, "a")
        assert await safe.ask(Safe.put, MARK, key=MARK) == MARK
        await safe.tell(Safe.jam, MARK)
        await safe.tell(Safe.jam_soon, MARK)
        await info_when(safe.ref, lambda info: info.dead_letters == 2)
        await rt.schedule("nightly", ender, MARK, "return", cron="@yearly")
        with suppress(perdure.ActorFailed):
            await (await rt.spawn(absent_minded, MARK)).result()
        busy = await rt.spawn(everything, MARK)
        await until(lambda: first_error(busy))
        await busy.signal("late", MARK)
        await info_when(busy, lambda info: info.dead_letters)
        for ref in (counting, refusing, safe.ref):
            assert all(MARK in letter.reason for letter in await ref.dead_letters())
        await counting.redrive(to="refuser")
        stored = await anyio.to_thread.run_sync(at_rest, rig.url)
    stored += at_rest(rig.url)
    assert b"absent_minded" in stored
    assert MARK.encode() not in stored
    assert MARK.encode().hex().encode() not in stored  # As a dump shows bytes.
    async with rig.connect() as client:
        assert "payload plugin" in (await client.ref("refuser").dead_letters())[0].reason


class AtMost4K(Scramble):
    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        if len(data) > 4096:
            raise ValueError("too large for the key service")
        return super().perdure_encode_payload(data)


@both_stores
async def test_an_actor_whose_write_is_rejected_stalls_and_the_others_go_on(rig, app):
    @app.actor
    async def keeper(ctx, size: int):
        ctx.kv["blob"] = "x" * size
        return await ctx.receive("q")

    async with rig.open(app, plugins=[AtMost4K()]) as rt:
        refs = await together(*(rt.spawn(keeper, n, send=("q", n)) for n in (1, 5000, 2, 3)))
        assert "too large for the key service" in (await stalled(refs[1])).message
        assert [await refs[n].result() for n in (0, 2, 3)] == [1, 2, 3]
        assert rt.healthy
    async with rig.open(app, plugins=[Scramble()]) as rt:
        assert await rt.ref(refs[1].id).result() == 5000


@both_stores
async def test_a_rejected_send_fails_alone(rig, app):
    async with rig.open(app, plugins=[AtMost4K()]) as rt:
        ref = await rt.spawn("absent")
        sizes = [1500, 1500, 5000, 1500]
        outcomes = await together(*(ref.send("q", "x" * size) for size in sizes))
        assert [each is True for each in outcomes] == [True, True, False, True]
        assert isinstance(outcomes[2], perdure.StoreError) and not outcomes[2].uncertain
        assert (await ref.info()).unread == 3


@both_stores
async def test_a_rejected_result_or_error_fails_only_its_activity(rig, app):
    runs = []

    @app.activity(retry=perdure.Retry(2, delay=0))
    async def wordy(fail: bool) -> str:
        runs.append(fail)
        if fail:
            raise KeyError("x" * 5000)
        return "x" * 5000

    @app.actor
    async def caller(ctx, fail: bool):
        try:
            await ctx.run(wordy, fail)
        except perdure.ActivityFailed as error:
            return error.type

    async with rig.open(app, plugins=[AtMost4K()]) as rt:
        assert await (await rt.spawn(caller, False)).result() == "PayloadError"
        assert await (await rt.spawn(caller, True)).result() == "KeyError"
    assert runs == [False, True, True]


@both_stores
async def test_a_schedule_is_kept_if_its_replacement_is_rejected(rig, app):
    async with rig.open(app, plugins=[AtMost4K()]) as rt:
        await rt.schedule("s", "absent", "short", cron="@yearly")
        with pytest.raises(perdure.StoreError):
            await rt.schedule("s", "absent", "x" * 5000, cron="@yearly")
        assert [each.args async for each in rt.schedules()] == [["short"]]


@both_stores
async def test_while_a_plugin_rejects_everything_a_worker_is_unhealthy_but_loses_nothing(rig, app):
    class Down(Scramble):
        down = False

        @perdure.hookimpl
        def perdure_encode_payload(self, data):
            if self.down:
                raise ConnectionError("the key service is down")
            return super().perdure_encode_payload(data)

    plugin, runs = Down(), []

    @app.activity
    async def pay() -> str:
        runs.append(None)
        plugin.down = True
        return "paid"

    async with rig.open(app, plugins=[plugin]) as rt:
        ref = await rt.spawn(pay)
        await until(lambda: not rt.healthy)
        plugin.down = False
        assert await ref.result() == "paid"
        assert rt.healthy
    assert len(runs) == 1


@both_stores
@pytest.mark.parametrize("rate", [1e-14, 5e-324])
async def test_extreme_options_hold_up_no_other_actor(rig, app, rate):
    @app.activity(rate=rate, concurrency=10**30)
    async def rare() -> int:
        return 1

    @app.activity(concurrency=1)
    async def usual() -> int:
        return 2

    async with rig.open(app, max_activities=10**30, max_resident=10**30) as rt:
        assert await (await rt.spawn(rare)).result() == 1
        await waiting(await rt.spawn(rare), "activity")
        assert await (await rt.spawn(usual)).result() == 2
