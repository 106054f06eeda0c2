"""G17: old and new code share a store, and nothing is lost or fails for being on the wrong one."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import anyio
import pytest
from behaviour.harness import DAY, both_stores, info_when, once, stalled, until, waiting
from behaviour.test_payload_plugins import Scramble, at_rest
from cli.running import error, text
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel

import perdure
from perdure import Context, testing

pytestmark = [pytest.mark.anyio]


def shop(new):
    """The new release adds fields, a method and an argument."""
    app, calls = perdure.App(), []
    gate = SimpleNamespace(open=True)

    class Line(BaseModel):
        sku: str
        count: int = 1
        if new:
            gift: str = ""

    @app.activity
    async def pause() -> None:
        await until(lambda: gate.open)

    @app.entity
    class Cart(BaseModel):
        lines: list[Line] = []
        advice: ChatCompletionMessage | None = None
        if new:
            frozen: bool = False

            def freeze(self, ctx: Context) -> str:
                self.frozen = True
                return "frozen"

        def add(self, ctx: Context, line: Line) -> bool:
            self.lines.insert(0, line)
            return new

        async def add_later(self, ctx: Context, line: Line) -> bool:
            await ctx.wait_signal("go")
            return self.add(ctx, line)

        async def add_and_tell(self, ctx: Context, line: Line) -> None:
            await ctx.send("sink", "q", line.sku)
            await ctx.run(pause)
            self.add(ctx, line)

        def double(self, ctx: Context) -> None:
            for line in self.lines:
                line.count *= 2

        def advise(self, ctx: Context, advice: ChatCompletionMessage) -> None:
            self.advice = advice

    async def pack_old(line: Line) -> Line:
        calls.append(line)
        return line

    async def pack_new(line: Line, express: bool = False) -> Line:
        calls.append(line)
        await until(lambda: gate.open)
        return line

    pack = app.activity(name="pack")(pack_new if new else pack_old)

    @app.actor(name="order")
    async def order(ctx: Context, line: Line, express: bool = False) -> Line:
        return await (ctx.run(pack, line, express=True) if express else ctx.run(pack, line))

    @app.actor
    async def relay(ctx: Context, line: Line) -> Line:
        packed = await ctx.run(pack, line)
        await ctx.entity(Cart, "relayed").ask(Cart.add, packed)
        await ctx.call(order, packed)
        await ctx.wait_signal("go")
        return await ctx.run(pack, packed)

    return SimpleNamespace(**locals())


@pytest.fixture
def old():
    return shop(False)


@pytest.fixture
def new():
    return shop(True)


# Fields and methods


@both_stores
async def test_g17_an_old_worker_keeps_fields_at_any_depth(rig, old, new):
    advice = ChatCompletionMessage.construct(role="assistant", content="Buy tea", novel=[1])
    async with rig.open(new.app) as rt:
        cart = rt.entity(new.Cart, "ada")
        await cart.tell(new.Cart.add, new.Line(sku="tea", gift="for Bob"))
        await cart.tell(new.Cart.advise, advice)
        await cart.ask(new.Cart.freeze)
    for sku in ("jam", "bun"):
        async with rig.open(old.app) as rt:
            cart = rt.entity(old.Cart, "ada")
            await cart.tell(old.Cart.add, old.Line(sku=sku))
            await cart.ask(old.Cart.double)
            assert (await cart.state()).lines[0] == old.Line(sku=sku, count=2)
            history = await cart.ref.history()
    async with rig.open(new.app) as rt:
        cart = rt.entity(new.Cart, "ada")
        await cart.ask(new.Cart.double)
        state = await cart.state()
    lines = [(line.sku, line.count, line.gift) for line in state.lines]
    assert lines == [("bun", 4, ""), ("jam", 8, ""), ("tea", 8, "for Bob")]
    assert state.frozen and state.advice.to_dict() == advice.to_dict()
    testing.replay(old.app, history)
    testing.replay(new.app, history)


@both_stores
async def test_g17_a_new_method_or_field_reaches_a_worker_that_has_it(rig, old, new):
    async with rig.open(old.app) as first:
        for key in "ab":
            await first.entity(old.Cart, key).ask(old.Cart.double)
        async with rig.open(new.app) as rt:
            assert await rt.entity(new.Cart, "a").ask(new.Cart.freeze) == "frozen"
            cart, line = rt.entity(new.Cart, "b"), new.Line(sku="tea", gift="yes")
            assert await cart.ask(new.Cart.add, line) is True
            assert (await cart.state()).lines == [line]
            assert [info.dead_letters async for info in rt.list()] == [0, 0]


@both_stores
async def test_g17_a_method_in_progress_goes_on_where_its_argument_is_whole(rig, old, new):
    line = new.Line(sku="tea", gift="yes")
    async with rig.open(new.app) as rt:
        await (cart := rt.entity(new.Cart, "a")).tell(new.Cart.add_later, line)
        await waiting(cart.ref, "signal")
    async with rig.open(old.app) as first, rig.open(new.app) as rt:
        await first.ref("Cart:a").signal("go")
        await (cart := rt.entity(new.Cart, "a")).ask(new.Cart.freeze)
        assert (await cart.state()).lines == [line]


@both_stores
async def test_g17_a_method_that_no_worker_has_waits_for_one(rig, old, new):
    async with rig.open(old.app), rig.connect() as client:
        await (cart := client.entity(new.Cart, "a")).tell(new.Cart.freeze)
        assert "no method 'freeze'" in str(await stalled(cart.ref))
        with pytest.raises(perdure.AskFailed, match="no method 'freeze'"):
            await client.entity("Cart", "b").ask("freeze")
        async with rig.open(new.app):
            await cart.ask(new.Cart.double)
            assert (await cart.state()).frozen


@both_stores
async def test_g17_with_no_better_worker_calls_and_activities_run_without_the_field(rig, old, new):
    async with rig.connect() as client:
        cart = client.entity(new.Cart, "a")
        for sku in "abc":
            await cart.tell(new.Cart.add, new.Line(sku=sku, gift="yes"))
        await cart.tell(new.Cart.add_later, new.Line(sku="d", gift="yes"))
        job = await client.spawn(new.pack, new.Line(sku="e", gift="yes"))
        async with rig.open(old.app):
            await waiting(cart.ref, "signal")
            assert await job.result() == new.Line(sku="e")
        async with rig.open(old.app):
            await cart.ref.signal("go")
            assert await cart.ask(new.Cart.add, new.Line(sku="f", gift="yes")) is False
            assert (await cart.state()).lines == [new.Line(sku=sku) for sku in "fdcba"]
        testing.replay(old.app, await cart.ref.history())


@both_stores
async def test_g17_a_last_resort_call_hears_that_its_message_was_refused(rig, old, new):
    old.gate.open = False
    async with rig.open(old.app), rig.connect() as client:
        sink, cart = await client.spawn("unregistered", id="sink"), client.entity(new.Cart, "a")
        await cart.tell(new.Cart.add_and_tell, new.Line(sku="a", gift="yes"))
        await waiting(cart.ref, "activity")
        await sink.terminate()
        old.gate.open = True
        [letter] = await until(cart.ref.dead_letters)
        assert letter.reason.startswith("ActorEnded")


# Activities


@both_stores
@pytest.mark.parametrize("express", [False, True])
async def test_g17_no_order_fails_when_an_old_worker_takes_its_activity(rig, old, new, express):
    lines = [new.Line(sku=str(number), gift="yes") for number in range(20)]
    async with rig.open(old.app), rig.open(new.app, max_activities=1) as rt:
        refs = [await rt.spawn(new.order, line, express) for line in lines]
        assert [await ref.result() for ref in refs] == lines
    assert (len(old.calls), len(new.calls)) == (0, 20)


@both_stores
async def test_g17_an_activity_that_no_worker_takes_waits_and_says_so(rig, old, new):
    new.gate.open = False
    async with rig.open(old.app), rig.open(new.app, max_activities=0) as rt:
        ref = await rt.spawn(new.order, new.Line(sku="tea"), True, id="o")
        wait = await until(lambda: problem_of(ref))
        assert (wait.name, "too many" in wait.problem) == ("pack", True)
        shown = await anyio.to_thread.run_sync(text, "show", rig.url, "o")
        assert "No running worker can take the arguments of pack" in shown
        async with rig.open(new.app):
            await until(lambda: new.calls)
            assert await problem_of(ref) is None
            assert [each.attempt for each in await ref.activities()] == [1]
            new.gate.open = True
            assert await ref.result() == new.Line(sku="tea")


async def problem_of(ref):
    return next((wait for wait in (await ref.info()).waiting_for if wait.problem), None)


@both_stores
async def test_g17_a_spawned_activity_keeps_its_fields_on_an_old_worker(rig, old, new):
    line = new.Line(sku="tea", gift="yes")
    async with rig.open(old.app, max_activities=0), rig.connect() as client:
        ref = await client.spawn(new.pack, line)
        await waiting(ref, "activity")
        async with rig.open(new.app):
            assert await ref.result() == line
        testing.replay(old.app, await ref.history())
        testing.replay(new.app, await ref.history())


@both_stores
@pytest.mark.parametrize("rollback", [False, True])
async def test_g17_an_actor_replays_after_its_classes_gain_or_lose_a_field(rig, old, new, rollback):
    before, after = (new, old) if rollback else (old, new)
    async with rig.connect() as client:
        ref = await client.spawn(new.relay, new.Line(sku="tea", gift="yes"))
        async with rig.open(before.app):
            await waiting(ref, "signal")
        async with rig.open(after.app):
            await ref.signal("go")
            assert (await ref.result()).sku == "tea"
        for code in (old, new):
            testing.replay(code.app, await ref.history())


@dataclass
class Box:
    size: int
    labels: dict[str, int]


@dataclass
class Bag:
    size: int


@once
@pytest.mark.parametrize(
    "changed",
    [
        [Box(2, {"a": 1})],
        [Box(1, {"a": 1, "b": 2})],
        [Box(1, {})],
        [Bag(1)],
        [Box(1, {"a": 1})] * 2,
    ],
    ids=repr,
)
async def test_g17_any_other_change_to_an_argument_is_still_a_mismatch(rig, app, changed):
    sent = [Box(1, {"a": 1})]

    @app.activity
    async def ship(parcels: list[Box | Bag]) -> None: ...

    @app.actor
    async def shipper(ctx: Context) -> None:
        await ctx.run(ship, sent)

    async with rig.open(app) as rt:
        await (ref := await rt.spawn(shipper)).result()
        sent[:] = changed
        with pytest.raises(perdure.JournalMismatch):
            testing.replay(app, await ref.history())


@both_stores
async def test_g17_an_actor_runs_where_its_argument_is_whole(rig, old, new):
    line = new.Line(sku="tea", gift="yes")
    async with rig.open(old.app) as first, rig.open(new.app) as rt:
        await (await first.spawn("relay", line.model_dump(), id="r")).signal("go")
        assert await rt.ref("r").result() == line


@both_stores
async def test_g17_a_closing_worker_is_offered_nothing(rig, old, new):
    leaving, closing = shop(True), anyio.Event()
    leaving.gate.open = False

    async def leave():
        async with leaving.app.open(rig.url, grace=DAY) as rt:
            await rt.spawn(leaving.pack, leaving.Line(sku="slow"), id="slow")
            await until(lambda: leaving.calls)
            closing.set()

    async with anyio.create_task_group() as group:
        group.start_soon(leave)
        await closing.wait()
        try:
            async with rig.open(old.app), rig.connect() as client:
                line = new.Line(sku="tea", gift="yes")
                assert await client.entity(new.Cart, "a").ask(new.Cart.add, line) is False
                assert await (await client.spawn(new.pack, line)).result() == new.Line(sku="tea")
        finally:
            leaving.gate.open = True


# Renames and migrations


def wallet(name, version=1, migrate=None):
    """An entity with a field of this name, and the same again in each of its pockets."""
    app = perdure.App()
    pocket = dataclass(type("Pocket", (), {"__annotations__": {name: int}, name: 0}))

    def add(self, ctx: Context, amount: int) -> int:
        setattr(self, name, getattr(self, name) + amount)
        self.pockets.append(pocket(amount))
        return getattr(self, name)

    body = {"__annotations__": {name: int, "pockets": list[pocket]}, name: 0, "add": add}
    body["pockets"] = field(default_factory=list)
    if migrate is not None:
        body["migrate"] = staticmethod(migrate)
    cls = app.entity(version=version)(dataclass(type("Wallet", (), body)))
    return SimpleNamespace(app=app, cls=cls, pocket=pocket)


def to_cents(state, version):
    for record in (state, *state["pockets"]):
        record["cents"] = 100 * record.pop("balance")
    return state


async def add(rig, code, amount):
    async with rig.open(code.app) as rt:
        return await rt.entity(code.cls, "w").ask("add", amount)


@both_stores
async def test_g17_a_rename_stalls_until_a_migration_and_replay_reports_it(rig):
    renamed, migrated = wallet("cents"), wallet("cents", 2, to_cents)
    await add(rig, wallet("balance"), 101)
    async with rig.open(renamed.app) as rt:
        await (entity := rt.entity(renamed.cls, "w")).tell("add", 1)
        assert "looks like a rename" in str(await stalled(entity.ref))
        history = await entity.ref.history()
        with pytest.raises(perdure.PayloadError, match="looks like a rename"):
            await entity.state()
        with pytest.raises(perdure.UsageError, match="none to skip"):
            await entity.ref.skip()
    with pytest.raises(perdure.PayloadError, match=r"has balance, pockets\[\].balance and lacks"):
        testing.replay(renamed.app, history)
    testing.replay(migrated.app, history)
    assert await add(rig, migrated, 1) == 10_102


@both_stores
async def test_g17_state_is_migrated_once_and_then_left_alone_by_old_code(rig):
    first, second = wallet("balance"), wallet("cents", 2, to_cents)
    await add(rig, first, 1)
    async with rig.connect() as client:
        before, after = client.entity(first.cls, "w"), client.entity(second.cls, "w")
        assert await after.state() == second.cls(100, [second.pocket(100)])
        assert [await add(rig, second, 1), await add(rig, second, 1)] == [101, 102]
        with pytest.raises(perdure.PayloadError, match="has version 2"):
            await before.state()
        async with rig.open(first.app) as rt:
            await before.tell("add", 1)
            await rt.entity(first.cls, "other").ask("add", 1)
            info = await before.ref.info()
            assert (info.status, info.unread) == ("running", 1)
            assert "2" in next(wait.name for wait in info.waiting_for if wait.kind == "worker")
        assert await add(rig, second, 1) == 104
        assert (await client.entity("Wallet", "w").state())["cents"] == 104


@both_stores
async def test_g17_migrate_is_told_which_version_wrote_the_state(rig):
    def migrate(state, version):
        state = to_cents(state, version) if version == 1 else state
        for record in (state, *state["pockets"]):
            record["mills"] = 10 * record.pop("cents")
        return state

    for key, code in {"one": wallet("balance"), "two": wallet("cents", 2, to_cents)}.items():
        async with rig.open(code.app) as rt:
            await rt.entity(code.cls, key).ask("add", 1)
    async with rig.open((third := wallet("mills", 3, migrate)).app) as rt:
        assert [await rt.entity(third.cls, key).ask("add", 1) for key in ("one", "two")] == [
            1001,
            11,
        ]


@both_stores
@pytest.mark.parametrize(
    ("migrate", "complaint"),
    [
        (lambda state, version: state["missing"], "KeyError"),
        (lambda state, version: None, "must return the state"),
        (lambda state, version: state | {"cents": "many"}, "cents"),
        (lambda state, version: {"cents": state.pop("balance"), **state}, "Wallet.migrate left"),
    ],
    ids=["raises", "returns nothing", "unfit", "forgets the pockets"],
)
async def test_g17_a_faulty_migration_stalls_and_a_rollback_goes_on(rig, migrate, complaint):
    first, faulty = wallet("balance"), wallet("cents", 2, migrate)
    await add(rig, first, 1)
    async with rig.open(faulty.app) as rt:
        await (entity := rt.entity(faulty.cls, "w")).tell("add", 1)
        assert complaint in str(await stalled(entity.ref))
    assert await add(rig, first, 1) == 3


# Skipping


@pytest.fixture
def picky(app):
    @app.actor
    async def picky(ctx: Context) -> list[int]:
        found = [1 // await ctx.receive("q") for _ in range(2)]
        request = await ctx.receive_request("asks")
        request.reply(1 // request.value)
        return [*found, 1 // await ctx.wait_signal("s")]

    return picky


@both_stores
@pytest.mark.parametrize("plugins", [[], [Scramble()]], ids=["plain", "sealed"])
async def test_g17_skip_buries_only_the_input_that_stalls(rig, app, picky, plugins):
    async def skip():
        assert "ZeroDivisionError" in str(await stalled(ref))
        assert await ref.skip() is True

    async def ask():
        with pytest.raises(perdure.NoReply, match="skipped"):
            await ref.ask("asks", 0)
        assert await ref.ask("asks", -1) == -1

    async with rig.open(app, plugins) as rt:
        ref = await rt.spawn(picky)
        assert await ref.skip() is False
        await ref.send_many("q", [0, 1, 0, -1])
        await skip()
        await skip()
        async with anyio.create_task_group() as group:
            group.start_soon(ask)
            await skip()
        await ref.signal("s", 0)
        await ref.signal("s", 1)
        await skip()
        assert await ref.result() == [1, -1, 1]
        letters = await ref.dead_letters()
        assert [(each.name, each.value) for each in letters] == [
            (name, 0) for name in ("q", "q", "asks", "s")
        ]
        assert all("skipped, after ZeroDivisionError" in each.reason for each in letters)
        testing.replay(app, await ref.history())
    assert not plugins or b"ZeroDivisionError" not in at_rest(rig.url)


@both_stores
async def test_g17_a_skipped_call_can_be_redriven_to_new_code(rig, old, new):
    def skip_without_await():
        with perdure.connect_sync(rig.url) as client:
            return client.ref("Cart:a").skip()

    async with rig.open(old.app), rig.connect() as client:
        cart = client.entity(new.Cart, "a")
        for _ in range(2):
            await cart.tell(new.Cart.freeze)
        await stalled(cart.ref)
        assert "skip" in await anyio.to_thread.run_sync(text, "show", rig.url, cart.id)
        assert "will go on" in await anyio.to_thread.run_sync(text, "skip", rig.url, cart.id)
        await stalled(cart.ref)
        assert await anyio.to_thread.run_sync(skip_without_await) is True
        await cart.ask(new.Cart.double)
        assert "not stalled" in await anyio.to_thread.run_sync(text, "skip", rig.url, cart.id)
        assert "nobody" in await anyio.to_thread.run_sync(error, "skip", rig.url, "nobody")
        async with rig.open(new.app):
            assert await cart.ref.redrive() == 2
            await cart.ask(new.Cart.double)
            assert (await cart.state()).frozen


@both_stores
async def test_g17_a_client_without_the_payload_plugin_cannot_skip(rig, app, picky):
    async with rig.open(app, [Scramble()]) as rt, rig.connect() as client:
        ref = await rt.spawn(picky)
        await ref.send_many("q", [0, 1])
        await stalled(ref)
        with pytest.raises(perdure.PayloadError, match="plugin"):
            await client.ref(ref.id).skip()
        assert (await ref.info()).unread == 2


# Moving on to a newer version


def counters(versions):
    app = perdure.App()
    for version in range(1, versions + 1):

        @app.actor(name="idle", version=version)
        async def idle(ctx: Context, count: int = 0) -> None:
            while not ctx.should_continue:
                index, _ = await ctx.race(ctx.receive("tick"), ctx.outdated())
                count += index == 0
                ctx.set_status(count)
            ctx.continue_as_new(count)

        @app.actor(name="monthly", version=version)
        async def monthly(ctx: Context) -> None:
            while not ctx.should_continue:
                await ctx.sleep(30 * DAY)
            ctx.continue_as_new()

    return app


def has_version(version):
    return lambda info: info.version == version and info.waiting_for


@both_stores
async def test_g17_a_monthly_actor_has_the_new_version_next_month(rig):
    async with rig.open(counters(1)) as rt:
        await waiting(await rt.spawn("monthly", id="m"), "timer")
    rig.skip(31 * DAY)
    async with rig.open(counters(2)) as rt:
        assert (await info_when(rt.ref("m"), has_version(2))).incarnation == 2
        testing.replay(counters(2), await rt.ref("m").history(1))


@both_stores
async def test_g17_idle_actors_move_on_when_evicted_or_when_the_old_worker_stops(rig):
    stop, ids = anyio.Event(), [f"i{number}" for number in range(6)]

    async def old_worker(task_status):
        async with rig.open(counters(1), max_resident=1, lease=DAY) as rt:
            for id in ids:
                await (ref := await rt.spawn("idle", id=id)).send("tick", None)
                await info_when(ref, lambda info: info.custom_status == 1)
            task_status.started()
            await stop.wait()

    async with anyio.create_task_group() as group:
        await group.start(old_worker)
        async with rig.open(counters(2), max_resident=2, lease=DAY) as rt:
            for id in ids[:-1]:
                await info_when(rt.ref(id), has_version(2))
            assert (await rt.ref(ids[-1]).info()).version == 1
            stop.set()
            await info_when(rt.ref(ids[-1]), has_version(2))
            for ref in map(rt.ref, ids):
                await ref.send("tick", None)
                info = await info_when(ref, lambda info: info.custom_status == 2)
                assert info.incarnation == 2
                testing.replay(counters(2), await ref.history(1))
