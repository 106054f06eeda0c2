"""Which actors stay in memory, judged by how often they replay and by the bytes that are held."""

import gc
import tracemalloc
from collections import Counter
from dataclasses import dataclass, field

import orjson
import pytest

import perdure
from perdure import Context, testing
from perdure.runtime import cache, residency
from perdure.runtime.footprint import footprint

pytestmark = pytest.mark.anyio
app = perdure.App()
starts = Counter()
KB = 1000
BOUND = 1000 * KB
TABLE = [str(n) for n in range(100_000)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def small_bound(monkeypatch):
    monkeypatch.setattr(residency, "MOST_BYTES", BOUND)
    starts.clear()


@app.actor
async def holder(ctx: Context, how: str = "forget", argument: str = "") -> None:
    starts[ctx.id] += 1
    kept = [TABLE] if how == "share" else []
    while True:
        request = await ctx.receive_request("in")
        if how == "keep":
            kept.append(request.value)
        elif how == "kv" and request.value:
            ctx.kv[str(len(ctx.kv))] = request.value
        request.reply(len(kept))
        del request


@app.entity
@dataclass
class Sheet:
    rows: list[dict] = field(default_factory=list)

    def fill(self, ctx: Context, count: int) -> None:
        self.rows = [{"n": n, "of": [n]} for n in range(count)]


def cache_of(rt):
    [node] = rt._cluster.workers
    return node.host.worker.cache


async def spawn(rt, prefix, count, *arguments):
    return [await rt.spawn(holder, *arguments, id=f"{prefix}{n}") for n in range(count)]


async def replays(refs, rounds=1):
    before = starts.total()
    for ref in refs * rounds:
        await ref.ask("in", "")
    return starts.total() - before


@pytest.fixture
def held():
    """The bytes allocated since the test began, with no help from the garbage collector."""
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize("where", ["keep", "kv", "arguments"])
async def test_memory_is_bounded_wherever_the_actors_keep_their_bytes(where, held):
    async with testing.open(app) as rt:
        before = held()
        for _ in range(40):
            ref = await rt.spawn(holder, where, "x" * 200 * KB * (where == "arguments"))
            await ref.ask("in", "x" * 200 * KB * (where != "arguments"))
            await ref.ask("in", "")
        assert held() - before < 2.5 * BOUND
        assert len(cache_of(rt).by_uid) >= 2


async def test_buffered_mail_counts():
    async with testing.open(app) as rt:
        for ref in await spawn(rt, "a", 20):
            await ref.ask("in", "")
            await ref.send("unread", "x" * 200 * KB)
        await rt.advance(0)
        assert sum(actor.mailbox.size for actor in cache_of(rt).by_uid.values()) < 1.1 * BOUND


async def test_state_counts_as_the_objects_that_it_becomes():
    async with testing.open(app) as rt:
        for n in range(10):  # Each has 20 KB of JSON, and over 300 KB of objects.
            await rt.entity(Sheet, str(n)).ask(Sheet.fill, 1000)
        assert 2 <= len(cache_of(rt).by_uid) <= 4


async def test_what_an_actor_has_read_and_forgotten_does_not_count():
    async with testing.open(app) as rt:
        refs = await spawn(rt, "a", 8)
        for ref in refs:
            await ref.send_many("in", ["x" * KB] * 500)
        await replays(refs, 2)
        assert starts.total() == 8


async def test_small_actors_are_bounded_by_their_count_alone(monkeypatch):
    monkeypatch.setattr(residency, "MOST_BYTES", 100 * KB)
    async with testing.open(app) as rt:
        refs = await spawn(rt, "small", 100, "share", "x" * KB)
        for ref in await spawn(rt, "large", 10, "keep"):
            await ref.ask("in", "x" * 50 * KB)
        assert len(cache_of(rt).by_uid) < 105
        assert await replays(refs) == 0


async def test_an_actor_larger_than_the_bound_stays_beside_others():
    async with testing.open(app) as rt:
        giant, *others = await spawn(rt, "a", 4, "keep")
        await giant.ask("in", "x" * 3 * BOUND)
        for ref in others:
            await ref.ask("in", "x" * 50 * KB)
        assert await replays([giant, *others], 5) == 0


@pytest.mark.parametrize(("size", "places"), [(0, 20), (30 * KB, 10_000)])
async def test_most_of_a_rotation_stays_and_a_new_working_set_takes_over(size, places):
    async with testing.open(app, max_resident=places) as rt:
        old = await spawn(rt, "old", 22, "keep", "x" * size)
        await replays(old)
        fit = len(cache_of(rt).by_uid)
        assert 15 <= fit < 22
        assert await replays(old, 5) <= 5 * (22 - fit + 3)
        new = await spawn(rt, "new", 12, "keep", "x" * size)
        await replays(new, 2)
        assert await replays(new, 3) == 0
        await replays(old[:12], 3)  # These come back as visitors, and then settle.
        assert await replays(old[:12], 3) == 0


async def test_an_actor_in_steady_use_outlasts_a_stream_of_others():
    async with testing.open(app, max_resident=5) as rt:
        [steady] = await spawn(rt, "steady", 1)
        for n in range(30):
            await replays([steady, *await spawn(rt, f"{n}-", 1)])
        assert starts[steady.id] == 1


async def test_the_claim_budget_falls_while_journals_await_replay(monkeypatch):
    monkeypatch.setattr(cache, "_REPLAYS", 400 * KB)
    budgets, admit = [], cache.ActorCache.admit

    def admit_and_look(self, *arguments):
        actor = admit(self, *arguments)
        budgets.append(self.claim_budget())
        return actor

    async with testing.open(app) as rt:
        small, large = await spawn(rt, "a", 2, "keep")
        await small.ask("in", "x" * 100 * KB)
        await large.ask("in", "x" * 900 * KB)
        await rt.restart()
        monkeypatch.setattr(cache.ActorCache, "admit", admit_and_look)
        assert await replays([small, large]) == 2
        assert 295 * KB < budgets[0] < 300 * KB
        assert budgets[1:] == [100 * KB]
        assert cache_of(rt).claim_budget() == 400 * KB


@pytest.mark.parametrize(
    "value",
    [
        {"title": "short", "text": "x" * 500 * KB},
        [f"line {n:100}" for n in range(5000)],
        {f"key {n:50}": n / 2 for n in range(5000)},
        [{"id": n + 1000, "tags": [f"t{n}"] * 3, "at": {"x": n / 2}} for n in range(3000)],
    ],
    ids=["text", "lines", "mapping", "records"],
)
async def test_a_footprint_is_near_what_was_allocated(value, held):
    text, before = orjson.dumps(value), held()
    copy = orjson.loads(text)
    allocated = held() - before
    assert 0.6 < footprint([copy], ()) / allocated < 1.6


async def test_a_footprint_survives_cycles_depth_and_a_broken_sizeof():
    class Broken:
        def __sizeof__(self):
            raise KeyError

    chain = first = [Broken(), "x" * 100 * KB]
    for _ in range(5000):
        chain.append(chain := [first])
    assert 100 * KB < footprint([first], ()) < 1000 * KB


async def test_a_footprint_needs_no_hash_of_a_class():
    class Unhashable(type):
        __hash__ = None

    value = Unhashable("Odd", (), {})()
    value.text = "x" * 100 * KB
    assert 100 * KB < footprint([value], ()) < 110 * KB
