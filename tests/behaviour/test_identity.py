"""A name, a key or a default stands for one thing, and never quietly for another."""

import sys
from dataclasses import dataclass, field
from types import MappingProxyType, ModuleType

import pytest
from behaviour.harness import both_stores, once, stalled, together, waiting

import perdure

pytestmark = pytest.mark.anyio


@dataclass
class Counter:
    count: int = 0

    async def add(self, ctx, gated: bool = False) -> int:
        if gated:
            await ctx.wait_signal("go")
        self.count += 1
        return self.count

    def collect(self, ctx, item: str, items: list[str] = []) -> list[str]:  # noqa: B006
        items.append(item)
        return items


@pytest.fixture
def adder(app):
    app.entity(Counter)

    @app.actor
    async def adder(ctx, times: int, gated: bool = False):
        counter = ctx.entity(Counter, "c")
        return [await counter.ask(Counter.add, gated, key="k") for _ in range(times)]

    return adder


@both_stores
@pytest.mark.parametrize("first", ["actor", "client"])
async def test_a_repeated_key_gets_the_first_reply_whoever_asks(rig, app, adder, first):
    async with rig.open(app) as rt:
        counter = rt.entity(Counter, "c")
        if first == "client":
            assert await counter.ask(Counter.add, key="k") == 1
        assert await (await rt.spawn(adder, 2)).result() == [1, 1]
        assert await counter.ask(Counter.add, key="k") == 1
        assert await counter.state() == Counter(1)


@both_stores
@pytest.mark.parametrize("ending", ["reply", "terminate"])
async def test_all_who_repeat_an_open_request_share_its_answer(rig, app, adder, ending):
    async with rig.open(app) as rt:
        counter, askers = rt.entity(Counter, "c"), []
        for _ in range(3):
            askers.append(await rt.spawn(adder, 1, True))
            await waiting(askers[-1], "reply")
        end = counter.ref.signal("go") if ending == "reply" else counter.ref.terminate()
        results = [ref.result() for ref in askers]
        *answers, _ = await together(counter.ask(Counter.add, key="k"), *results, end)
    if ending == "reply":
        assert answers == [1, [1], [1], [1]]
    else:
        assert [getattr(each, "type", type(each).__name__) for each in answers] == [
            "ActorEnded"
        ] * 4


@once
async def test_a_namesake_from_another_app_is_refused(rig, app):
    other, ran = perdure.App(), []

    @app.activity
    def notify():
        ran.append("ours")

    ours = notify

    @other.activity
    def notify():
        ran.append("theirs")

    @app.entity
    @dataclass
    class Cart:
        def clear(self, ctx): ...

    @other.entity(name="Cart")
    @dataclass
    class Basket:
        def clear(self, ctx): ...

    @app.actor
    async def caller(ctx, how: str):
        try:
            await {
                "run": lambda: ctx.run(notify.options(timeout=5)),
                "call": lambda: ctx.call(notify),
                "spawn": lambda: ctx.spawn(notify),
                "tell": lambda: ctx.entity(Basket, "a").tell(Basket.clear),
            }[how]()
        except Exception:
            return "caught"

    async with rig.open(app) as rt:
        for how in ("run", "call", "spawn", "tell"):
            assert (
                "has another function or class"
                in (await stalled(await rt.spawn(caller, how))).message
            )
        with pytest.raises(perdure.UsageError, match="named 'notify'"):
            await rt.spawn(notify)
        with pytest.raises(perdure.UsageError, match="named 'notify'"):
            await rt.schedule("s", notify, cron="@daily")
        with pytest.raises(perdure.UsageError, match="named 'Cart'"):
            rt.entity(Basket, "a")
        await (await rt.spawn(ours.options(timeout=5))).result()
    assert ran == ["ours"]


@once
async def test_the_same_method_of_another_object_is_a_namesake(rig, app):
    class Mailer:
        def mail(self) -> None: ...

    app.activity(Mailer().mail)
    async with rig.open(app) as rt:
        with pytest.raises(perdure.UsageError, match="named 'mail'"):
            await rt.spawn(perdure.App().activity(Mailer().mail))


@both_stores
async def test_exist_ok_does_not_accept_an_actor_of_another_function(rig, app):
    app.entity(Counter)

    @app.actor
    async def intruder(ctx):
        errors = await ctx.gather(
            ctx.spawn("cart", id="x", exist_ok=True),
            ctx.spawn("cart", id="x", exist_ok=True, send=("q", 1)),
            ctx.entity(Counter, "x").ask(Counter.add),
            return_exceptions=True,
        )
        return [type(error).__name__ for error in errors]

    async with rig.open(app) as rt:
        holders = [await rt.spawn("order", id=id) for id in ("x", "Counter:x")]
        for send in (None, ("q", 1)):
            with pytest.raises(perdure.ActorExists, match="another function"):
                await rt.spawn("cart", id="x", exist_ok=True, send=send)
        with pytest.raises(perdure.ActorExists, match="another function"):
            await rt.entity(Counter, "x").tell(Counter.add)
        assert await (await rt.spawn(intruder)).result() == ["ActorExists"] * 3
        assert [(await ref.info()).unread for ref in holders] == [0, 0]


@dataclass(eq=False)
class Notes:
    lines: list[str] = field(default_factory=list)


class Chat:
    def __init__(self):
        self.lines = []


@dataclass(frozen=True)
class Unset:
    name: str


NOTHING, FIXED = Unset("nothing"), MappingProxyType({"a": 1})


@once
async def test_each_start_has_its_own_copy_of_a_mutable_default(rig, app):
    app.entity(Counter)

    @app.actor
    async def chat(ctx, user, history=[], pair=([], 1), *, notes=Notes(), plain=Chat()):  # noqa: B006, B008
        for kept in (history, pair[0], notes.lines, plain.lines):
            kept.append(user)
        return history + pair[0] + notes.lines + plain.lines

    @app.actor
    async def marked(ctx, mark=NOTHING, options=FIXED):
        return mark is NOTHING and options is FIXED

    async with rig.open(app) as rt:
        for user in ("ada", "bob"):
            assert await (await rt.spawn(chat, user)).result() == [user] * 4
            assert await (await rt.spawn(marked)).result()
            assert await rt.entity(Counter, user).ask(Counter.collect, user) == [user]


@both_stores
async def test_an_empty_filter_matches_nothing_or_is_refused(rig, app):
    @app.actor
    async def brief(ctx):
        if ctx.incarnation == 1:
            ctx.continue_as_new()

    async with rig.open(app) as rt:
        await (await rt.spawn(brief, id="a")).result()
        for remove in (rt.delete, rt.prune):
            for nothing in ([], (), set(), iter([])):
                assert await remove(status=nothing) == 0
            assert await remove("a", status=[]) == 0
            for empty in ({"prefix": ""}, {"name": ""}, {"status": ""}, {"id": ""}, {"version": 0}):
                with pytest.raises((perdure.UsageError, perdure.LimitError)):
                    await remove(older_than=0, **empty)
        assert await rt.ref("a").history(1)


CELL = """
from dataclasses import dataclass

@app.activity
def double(n: int) -> int:
    return {factor} * n

@app.actor
async def doubler(ctx, n: int) -> int:
    return await ctx.run(double, n) + await ctx.entity(Bonus, "b").ask(Bonus.get)

@app.entity
@dataclass
class Bonus:
    def get(self, ctx) -> int:
        return {factor}00
"""


@once
async def test_a_notebook_cell_can_be_run_again(rig, app, tmp_path, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # A shell replaces it.
    shell = InteractiveShell(user_ns={"app": app}, config=Config(HistoryManager={"enabled": False}))
    for factor in (2, 2, 3):
        shell.run_cell(CELL.format(factor=factor)).raise_error()
    async with rig.open(app) as rt:
        assert await (await rt.spawn(shell.user_ns["doubler"], 5)).result() == 315


def test_two_definitions_of_one_name_in_a_module_are_still_refused(app):
    for source in (
        "@app.activity\ndef f(): ...\n@app.activity\ndef f(): ...",
        "for n in range(2):\n  @app.activity\n  def f(): ...",
    ):
        with pytest.raises(perdure.UsageError, match="is taken"):
            exec(source, {"app": perdure.App()})


FORWARD = """
@app.entity
@dataclass
class Cart:
    last: {Item} = None

    def add(self, ctx: {Unimported}, item: {Item}) -> {Cart}:
        self.last = item
        return self

@app.activity
def price(item: {Item}) -> {Item}:
    return item

@app.actor
async def shop(ctx: {Unimported}, item: {Item}) -> {Cart}:
    return await ctx.entity(Cart, "a").ask(Cart.add, await ctx.run(price, item))

@dataclass
class Item:
    name: str
"""


@once
async def test_annotations_may_name_what_is_defined_later(rig, app, monkeypatch):
    quote = str if sys.version_info >= (3, 14) else repr  # From 3.14 they need no quotes.
    names = {"Item": quote("Item | None"), "Cart": quote("Cart"), "Unimported": quote("Context")}
    monkeypatch.setitem(sys.modules, "forward", module := ModuleType("forward"))
    vars(module).update(app=app, dataclass=dataclass)
    exec(FORWARD.format(**names), vars(module))
    async with rig.open(app) as rt:
        ref = await rt.spawn(module.shop, module.Item("tea"))
        assert await ref.result() == module.Cart(module.Item("tea"))
