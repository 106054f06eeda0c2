"""Generated actors, whose every mark is compared with what they were made to do."""

import random
from contextlib import suppress
from dataclasses import dataclass

import anyio
import pytest

import perdure
from perdure import Context, testing
from perdure.describe.journals import read_journal
from perdure.inspector import timeline

pytestmark = pytest.mark.anyio
app = perdure.App()
mended = set()
HOUR = 3600


@pytest.fixture
def anyio_backend():
    return "asyncio"


@app.activity
async def work(tag: int, how: str) -> int:
    if how == "slow":
        await anyio.sleep_forever()
    if how == "bad" or (how == "flaky" and tag not in mended):
        raise OSError(tag)
    return tag


@app.actor
async def child(ctx: Context, tag: int, how: str) -> None:
    if how == "bad":
        raise perdure.Fail(how)
    if how == "slow":
        await ctx.wait_signal("never")


@app.actor
async def peer(ctx: Context, queue: str, how: str) -> None:
    request = await ctx.receive_request(queue)
    if how == "bad":
        request.fail(ValueError(how))
    elif how == "ok":
        request.reply(None)
    await ctx.wait_signal("never")


@app.entity
@dataclass
class Teller:
    async def tell(self, ctx: Context, queue: str, fails: bool) -> None:
        await ctx.send("sink", queue, None)
        if fails:
            raise perdure.Fail("after the send")


async def at_once():
    pass


async def perform(ctx, move, tag):
    name, queue = move.split(), f"q{tag}"
    match name:
        case ["run", how]:
            await ctx.run(work, tag, how)
        case ["call", how]:
            await ctx.call(child, tag, how, id=f"c{tag}")
        case ["ask", how]:
            await ctx.ask(f"p{tag}", queue, None)
        case ["send", how]:
            await ctx.send("sink" if how == "ok" else "nobody", queue, None)
        case ["spawn", how]:
            await ctx.spawn(child, tag, how, id=f"c{tag}" if how == "ok" else "sink")
        case ["sleep"]:
            await ctx.sleep(tag)
        case ["read", how]:
            request = await ctx.receive_request(queue)
            request.reply(None) if how == "ok" else request.fail(ValueError(how))


async def tolerate(ctx, move, tag):
    with suppress(perdure.WorkError):
        await perform(ctx, move, tag)


@app.actor
async def player(ctx: Context, plan: list[tuple[str, list[tuple[str, int]]]], ending: str) -> None:
    for shape, moves in plan:
        branches = [(perform if shape == "must" else tolerate)(ctx, *move) for move in moves]
        if shape == "forfeit":  # Its winner never waits.
            await ctx.race(*branches, at_once())
        elif shape == "race":
            await ctx.race(*branches)
        else:
            await ctx.gather(*branches)
    if ending == "continue":
        ctx.continue_as_new([], "return")


QUICK = [
    f"{verb} {how}"
    for verb in ["run", "call", "ask", "send", "spawn", "read"]
    for how in ("ok", "bad")
]
SLOW = {"run slow": "cancelled", "call slow": "cancelled", "ask slow": "sent"}
UNREAD = {"send ok": "sent", "spawn ok": "sent", "sleep": "cancelled", "call slow": "cancelled"}


def generate(seed):
    """A plan, how it ends, and by tag the state of each mark and whether it ended a race."""
    chance, tags = random.Random(seed), iter(range(1, 60))
    plan, expected = [], {}

    def move(choices, state=None, won=False):
        name, tag = chance.choice([*choices]), next(tags)
        usual = (
            choices[name] if isinstance(choices, dict) else "failed" if "bad" in name else "done"
        )
        expected[tag] = [(state or usual, won)]
        return name, tag

    for shape in chance.choices(["gather", "race", "forfeit"], k=10):
        if shape == "gather":
            plan.append((shape, [move([*QUICK, "sleep"]) for _ in range(chance.randint(1, 3))]))
        elif shape == "race":
            plan.append((shape, chance.sample([move([*QUICK, "sleep"], won=True), move(SLOW)], 2)))
        else:
            plan.append((shape, [move(UNREAD)]))
    ending = chance.choice(["return", "continue", "wait", "terminate", "retry"])
    if ending in ("wait", "terminate"):
        plan.append(("gather", [move(SLOW, "open" if ending == "wait" else None) for _ in "ab"]))
    elif ending == "retry":
        plan.append(("must", [last := move(["run flaky"])]))
        expected[last[1]] = [("failed", False), ("done", False)]
    return plan, ending, expected


async def play(rt, plan, ending):
    mended.clear()
    sink = await rt.spawn(child, 0, "slow", id="sink")
    ref = await rt.spawn(player, plan, ending, id="player", delay=1)
    for name, tag in (move for _, moves in plan for move in moves):
        if name.startswith("ask"):
            await rt.spawn(peer, f"q{tag}", name.split()[1], id=f"p{tag}")
        elif name.startswith("read"):
            await ref.send(f"q{tag}", None)
    await rt.advance(HOUR)
    if ending == "terminate":
        await ref.terminate()
    elif ending == "retry":
        mended.update(range(60))
        await ref.retry()
    await rt.advance(HOUR)
    return ref, sink


def tag_of(mark):
    if mark.event.kind == "timer":
        return (mark.event.detail - mark.event.at) // 10**6
    return int(mark.label.partition("(")[2].partition(",")[0] or mark.label.removeprefix("q"))


def drawn(journal, info):
    """Each view of the incarnation, from the newest back, as its marks."""
    until = len(journal)
    while until:
        band = timeline.draw(journal, info, until)
        lanes = (lane for lane in band.lanes if lane.name not in ("races", "operator"))
        yield [cell.mark for lane in lanes for row in lane.rows for cell in row if cell.mark]
        assert band.earlier is None or band.earlier < until
        until = band.earlier


@pytest.mark.parametrize("seed", range(20))
async def test_every_mark_agrees_with_what_happened(seed, monkeypatch):
    plan, ending, expected = generate(seed)
    async with testing.open(app, grace=0) as rt:
        ref, sink = await play(rt, plan, ending)
        info, journal = await ref.info(), await read_journal(rt, ref.id, 1)
        history = await ref.history(1)
        assert [e[:6] for _, e in journal.between(1, len(journal))] == [e[:6] for e in history]
        delivered = {message.name for message in await sink.peek()}
        spawned = {each.id async for each in rt.list(name="child")}
    for name, tag in (move for _, moves in plan for move in moves):
        assert (f"q{tag}" in delivered) == (name == "send ok")
        assert (f"c{tag}" in spawned) == (name == "spawn ok" or name.startswith("call"))

    seen = {}
    for mark in (mark for view in drawn(journal, info) for mark in view):
        seen.setdefault(tag_of(mark), {})[mark.first] = mark.state, mark.won
    assert {tag: [each[n] for n in sorted(each)] for tag, each in seen.items()} == expected

    # Of a journal that is too long to read whole, a mark may know less, but is never wrong.
    monkeypatch.setattr(timeline, "REACH", 9)
    tags = set()
    for mark in (mark for view in drawn(journal, info) for mark in view):
        tags.add(tag := tag_of(mark))
        is_unfinished = mark.end is None and mark.state in ("open", "sent", "done")
        assert is_unfinished or mark.state in dict(expected[tag])
        assert not mark.won or expected[tag][0][1]
    assert tags >= {tag for tag, each in expected.items() if each[0][0] in ("done", "failed")}


async def test_a_send_that_its_method_did_not_commit_was_never_sent():
    async with testing.open(app) as rt:
        sink, teller = await rt.spawn(child, 0, "slow", id="sink"), rt.entity(Teller, "t")
        await teller.tell(Teller.tell, "lost", True)
        await teller.ask(Teller.tell, "kept", False)
        [marks] = drawn(await read_journal(rt, teller.id), await teller.ref.info())
        sends = {mark.label: mark.state for mark in marks if mark.event.kind == "send"}
        assert sends == {"lost": "cancelled", "kept": "done"}
        assert [message.name for message in await sink.peek()] == ["kept"]
