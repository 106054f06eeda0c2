import asyncio
import random
import time
import uuid

import pytest

import perdure
from perdure import Context, Event, JournalMismatch, UsageError, testing
from perdure.testing import load_history, replay, save_history

pytestmark = pytest.mark.anyio


def shop(price=lambda: 5, version=1, restart="continue_as_new"):
    app = perdure.App()

    @app.activity
    async def charge(amount: int | str) -> str:
        return f"paid {amount}"

    @app.actor(version=version)
    async def order(ctx: Context, rounds: int = 1) -> str:
        ctx.kv["count"] = ctx.kv.get("count", 0) + await ctx.receive("items", int)
        receipt = await ctx.run(charge, price() * ctx.kv["count"])
        if rounds > 1:
            getattr(ctx, restart)(rounds - 1)
        return receipt

    return app


async def recorded(app, rounds=1, items=(1,), then=None, delay=None):
    """The history of each incarnation."""
    async with testing.open(app) as rt:
        ref = await rt.spawn("order", rounds, id="o", delay=delay)
        await ref.send_many("items", items)
        await rt.advance(0)
        if then is not None:
            await getattr(ref, then)()
            await rt.advance(0)
        return [await ref.history(n + 1) for n in range((await ref.info()).incarnation)]


async def test_a_history_from_a_real_runtime_survives_a_file(tmp_path):
    async with shop().open(tmp_path / "shop.db") as rt:
        ref = await rt.spawn("order", 2, id="zoë\u2028\r", send=("items", 1))
        await ref.send("items", 2)
        await ref.result()
        history = await ref.history()
    save_history(history, tmp_path / "o.jsonl")
    loaded = load_history(tmp_path / "o.jsonl")
    assert [e._replace(detail=0) for e in loaded] == [e._replace(detail=0) for e in history]
    replay(shop(), loaded)
    with pytest.raises(JournalMismatch):
        replay(shop(lambda: 6), loaded)


async def test_a_mismatch_gives_the_position_both_sides_and_the_line():
    _, history = await recorded(shop(), 2, [1, 2])
    with pytest.raises(JournalMismatch) as caught:
        replay(shop(lambda: 6), history)
    assert "at event 5 the journal has activity 'charge' with [15]" in str(caught.value)
    assert "the code gives activity 'charge' with [18]" in str(caught.value)
    assert f"{__file__}:" in str(caught.value)
    assert "await ctx.run(charge" in str(caught.value)
    assert history[5 - 1].kind == "activity"
    assert caught.value.__notes__ == ["while replaying incarnation 2 of actor 'o' (order)"]


async def test_a_bug_in_the_new_code_is_raised_as_itself():
    [history] = await recorded(shop())
    with pytest.raises(ZeroDivisionError):
        replay(shop(lambda: 1 / 0), history)
    with pytest.raises(UsageError, match="cannot be used in an actor"):
        replay(shop(lambda: asyncio.get_event_loop().time()), history)


@pytest.mark.parametrize("ending", [None, "cancel", "terminate"])
@pytest.mark.parametrize("restart", ["continue_as_new", "checkpoint"])
async def test_a_history_replays_however_far_it_got(ending, restart):
    app = shop(restart=restart)
    *_, history = await recorded(app, 3, [1], then=ending)
    replay(app, history)


async def test_every_prefix_that_ends_a_turn_replays_with_or_without_poison():
    [history] = await recorded(shop())
    poison = Event("failed", name="poisoned")
    for end in [n for n, e in enumerate(history) if e.kind in ("started", "message", "result")]:
        replay(shop(), history[:end])
        replay(shop(), [*history[:end], poison])
    with pytest.raises(JournalMismatch, match="nothing more"):
        replay(shop(), history[:-1])


@pytest.mark.parametrize("ending", [None, "cancel", "terminate"])
async def test_an_unstarted_history_needs_only_an_actor_that_takes_its_arguments(ending):
    [history] = await recorded(shop(), delay=60, then=ending)
    replay(shop(lambda: 1 / 0, version=2), history)
    with pytest.raises(JournalMismatch, match="no actor of that name"):
        replay(perdure.App(), history)


async def test_only_what_follows_the_last_checkpoint_must_match():
    prices = [5]
    async with testing.open(shop(lambda: prices[0], restart="checkpoint")) as rt:
        ref = await rt.spawn("order", 2, send=("items", 1))
        await rt.advance(0)
        prices[0] = 6
        await ref.send("items", 2)
        await ref.result()
        history = await ref.history()
    replay(shop(lambda: 6), history)
    with pytest.raises(JournalMismatch, match="at event 11 "):
        replay(shop(lambda: 5), history)
    assert history[11 - 1].kind == "activity"


async def test_a_version_that_the_app_lacks_is_a_mismatch():
    [history] = await recorded(shop())
    with pytest.raises(JournalMismatch, match=r"needs version 1 .* has only version 2"):
        replay(shop(version=2), history)
    history[1].detail["rules"] = 99
    with pytest.raises(JournalMismatch, match="version 99 of the engine's rules"):
        replay(shop(), history)


async def test_an_old_incarnation_needs_those_before_it_for_its_kv():
    first, second, third = await recorded(shop(), 3, [1, 2, 3])
    for history in (first, third, first + second, first + second + third):
        replay(shop(), history)
    with pytest.raises(UsageError, match="incarnation 2 of actor 'o' began with a KV"):
        replay(shop(), second)


@pytest.mark.parametrize(
    "impure",
    [
        lambda: int(time.time()) // 3600,
        lambda: int(random.random() < 0.5),
        lambda: uuid.uuid4().hex,
    ],
)
async def test_the_clock_and_chance_are_caught_even_straight_after_the_recording(impure):
    [history] = await recorded(shop(impure))
    with pytest.raises(JournalMismatch, match=r"ctx\.now\(\), ctx\.random and ctx\.uuid"):
        replay(shop(impure), history)


def test_what_is_not_a_history_is_refused(tmp_path):
    for history in ("order.jsonl", None, [{"kind": "created"}]):
        with pytest.raises(UsageError, match="a history is the list of events"):
            replay(shop(), history)
    with pytest.raises(UsageError, match="pruned"):
        replay(shop(), [])
    for line in ("[1]", "{", '{"colour": 1}'):
        (tmp_path / "bad").write_text(f'{{"kind": "created"}}\n{line}')
        with pytest.raises(UsageError, match="line 2 of"):
            load_history(tmp_path / "bad")
