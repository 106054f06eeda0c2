"""Whom a commit wakes, counted in reads, searches and statements."""

import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
from behaviour.harness import PATIENCE, until
from postgres_server import pgbouncer

import perdure
from perdure.journal.notices import ActorStopped
from perdure.journal.writes import Poll
from perdure.runtime import cache, cpu, host, searches, waiters

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.actor
async def echo(ctx):
    while True:
        (await ctx.receive_request("q")).reply()


@pytest.fixture
def anyio_backend():
    return "asyncio"


def set_periods(monkeypatch, seconds):
    monkeypatch.setattr(host, "_SWEEP_PERIOD", seconds)
    monkeypatch.setattr(searches, "_PERIOD", seconds)
    monkeypatch.setattr(searches, "_RARE_PERIOD", seconds)


@pytest.fixture
def only_hints(monkeypatch):
    """No sweep and no periodic search, so that a missing hint shows as a hang."""
    set_periods(monkeypatch, float("inf"))


class Spy:
    """A plugin, and the store that it opens. `hear` may alter what `changed` gives."""

    def __init__(self, hear=lambda changes: changes):
        self.reads, self.searches, self.hear = Counter(), 0, hear

    @perdure.hookimpl(wrapper=True)
    def perdure_open_store(self):
        self._store = yield
        return self

    def __getattr__(self, name):
        return getattr(self.__dict__.get("_store"), name)

    def changed(self):
        return self.hear(self._store.changed())

    def actors(self, filter):
        rows = self._store.actors(filter)
        self.reads.update(filter.ids or ())
        return rows

    def commit(self, worker, writes):
        self.searches += any(type(write) is Poll and write.search for write in writes)
        return self._store.commit(worker, writes)


async def by_result(ref):
    with pytest.raises(perdure.ActorCancelled):
        await ref.result()


async def by_watch(ref):
    assert [info.status async for info in ref.watch()][-1] == "cancelled"


async def by_kv(ref):
    with pytest.raises(perdure.ActorEnded):
        await ref.wait_for_kv("never set")


@asynccontextmanager
async def waiting_for(client, spy, ids, ways=(by_result, by_watch, by_kv)):
    """Gives the ids whose wait has ended, once every caller has made its first read."""
    ended = set()

    async def wait(way, id):
        await way(client.ref(id))
        ended.add(id)

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            for number, id in enumerate(ids):
                group.start_soon(wait, ways[number % len(ways)], id)
            await until(lambda: all(spy.reads[id] for id in ids))
            yield ended
            group.cancel_scope.cancel()


async def spawn_absent(client, count):
    ids = [f"idle {number}" for number in range(count)]
    async with anyio.create_task_group() as group:
        for id in ids:
            group.start_soon(lambda id=id: client.spawn("absent", id=id))
    return ids


@pytest.mark.usefixtures("only_hints")
@pytest.mark.parametrize("where", ["runtime", "client", "read-only client"])
async def test_only_a_change_to_its_own_actor_has_the_store_read_for_a_waiter(store_url, where):
    spy = Spy()
    async with app.open(store_url, plugins=[spy] * (where == "runtime")) as rt:
        ids, busy = await spawn_absent(rt, 9), await rt.spawn(echo)
        options = {"plugins": [spy] * (where != "runtime"), "read_only": where.startswith("read")}
        async with perdure.connect(store_url, **options) as client:
            waiter = rt if where == "runtime" else client
            async with perdure.connect(store_url) as other, waiting_for(waiter, spy, ids) as ended:
                before = spy.reads.copy()
                for committer, some in ((rt, ids[:3]), (other, ids[3:6])):
                    for _ in range(10):
                        await committer.ref(busy.id).ask("q", None)
                    for id in some:
                        await committer.ref(id).terminate()
                await until(lambda: len(ended) == 6)
                assert ended == set(ids[:6])
                # The first hint of the spawns may have come after the first read.
                assert max((spy.reads - before)[id] for id in ids[6:]) <= 1


@pytest.mark.usefixtures("only_hints")
async def test_a_follower_is_woken_with_no_read_and_misses_no_change(store_url):
    spy = Spy()
    async with perdure.connect(store_url, plugins=[spy]) as client:
        ref = await client.spawn("absent")
        async with perdure.connect(store_url) as other:
            with anyio.fail_after(PATIENCE), client._host.waiters.follow(ref.id) as follower:
                for sender in (client, other):
                    assert not follower.event.is_set()
                    await sender.ref(ref.id).send("q", 1)  # While the follower is not waiting.
                    await follower.changed()
    assert not spy.reads


@pytest.mark.parametrize(
    "hear",
    [lambda changes: False, lambda changes: frozenset(), bool],
    ids=["never told", "hints lost", "told only that something changed"],
)
async def test_waiters_and_workers_do_without_exact_hints(tmp_path, monkeypatch, hear):
    monkeypatch.setattr(waiters, "_PAGE", 4)
    monkeypatch.setattr(waiters, "_NEWEST", 1)
    set_periods(monkeypatch, float("inf") if hear is bool else 0.01)
    path, spy = tmp_path / "store.db", Spy(hear)
    async with app.open(path, plugins=[spy]) as rt, perdure.connect(path) as other:
        ids = await spawn_absent(other, 21)
        async with waiting_for(rt, spy, ids) as ended:
            await (await other.spawn(echo)).ask("q", None)
            for id in ids[::2]:
                await other.ref(id).terminate()
            await until(lambda: len(ended) == 11)
            assert ended == set(ids[::2])


@pytest.mark.usefixtures("only_hints")
async def test_one_step_of_the_sweep_reads_one_page(tmp_path, monkeypatch):
    monkeypatch.setattr(waiters, "_PAGE", 4)
    spy = Spy()
    async with perdure.connect(tmp_path / "store.db", plugins=[spy]) as client:
        ids, its_waiters = await spawn_absent(client, 12), client._host.waiters
        async with waiting_for(client, spy, ids, [by_result]) as ended:
            spy.reads.clear()
            for step in (1, 2, 3):
                its_waiters.sweep()
                await until(lambda: its_waiters.idle)
                assert list(spy.reads.values()) == [1] * 4 * step
            assert not ended


@pytest.mark.usefixtures("only_hints")
async def test_a_late_receipt_does_not_report_a_stall_that_is_over(tmp_path):
    spy = Spy()
    async with perdure.connect(tmp_path / "store.db", plugins=[spy]) as client:
        [id] = await spawn_absent(client, 1)
        async with waiting_for(client, spy, [id], [by_result]) as ended:
            client._host.waiters.notice([ActorStopped(id, "absent", "stalled", b"")])
            await client.ref(id).terminate()
            await until(lambda: ended)


@pytest.mark.usefixtures("only_hints")
async def test_a_client_behind_a_pooler_hears_and_is_heard(postgres_server, postgres_url):
    spy = Spy()
    with pgbouncer(postgres_server) as pooler:
        pooled = f"{pooler.url}?{postgres_url.partition('?')[2]}"
        async with app.open(postgres_url) as rt, perdure.connect(pooled, plugins=[spy]) as client:
            ids = await spawn_absent(rt, 3)
            async with waiting_for(client, spy, ids) as ended:
                await (await client.spawn(echo)).ask("q", None)
                for id in ids:
                    await rt.ref(id).terminate()
                await until(lambda: len(ended) == 3)


@pytest.mark.usefixtures("only_hints")
async def test_a_worker_does_not_search_for_what_is_anothers(store_url):
    spy = Spy()
    with anyio.fail_after(PATIENCE):
        async with app.open(store_url, lease=3600) as rt, perdure.connect(store_url) as client:
            ref = await rt.spawn(echo)
            async with app.open(store_url, plugins=[spy], lease=3600):
                await until(lambda: spy.searches)
                for _ in range(30):
                    await ref.ask("q", None)
                    await client.ref(ref.id).ask("q", None)
                assert spy.searches < 10  # One on joining. On PostgreSQL, one more each second.


@asynccontextmanager
async def in_shifts(url, spies):
    """Gives a client, once a worker for each spy knows of the others."""
    with anyio.fail_after(PATIENCE):
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            opened = [await enter(app.open(url, plugins=[spy])) for spy in spies]
            claims = [rt._host.worker.claiming for rt in opened]
            await until(lambda: all(each.shift.of == len(spies) for each in claims))
            yield await enter(perdure.connect(url))


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setattr(cache.ActorCache, "load", lambda self: [])
    monkeypatch.setattr(cpu, "_BUSY", 2)


@pytest.fixture
def one_endless_shift(monkeypatch):
    for name in ("_SHIFT", "_LONGEST_ROUND"):
        monkeypatch.setattr(searches, name, 2**60)


@pytest.mark.usefixtures("only_hints", "unloaded", "one_endless_shift")
async def test_only_the_worker_whose_shift_it_is_searches_for_a_new_actor(store_url):
    spies = [Spy(), Spy(), Spy()]
    async with in_shifts(store_url, spies) as client:
        before = [spy.searches for spy in spies]
        for _ in range(20):
            await (await client.spawn(echo)).ask("q", None)
        *others, most = sorted(spy.searches - n for spy, n in zip(spies, before, strict=True))
        assert most >= 20
        assert max(others) < 10  # For hints from before they knew of each other.


@pytest.mark.usefixtures("only_hints", "unloaded")
async def test_the_next_shift_stands_in_for_a_worker_that_hears_nothing(store_url):
    async with in_shifts(store_url, [Spy(), Spy(lambda changes: frozenset())]) as client:
        for _ in range(3):
            await until(lambda: time.time() % 0.16 < 0.04)
            await (await client.spawn(echo)).ask("q", None)
            await until(lambda: 0.08 < time.time() % 0.16 < 0.12)
            await (await client.spawn(echo)).ask("q", None)


@pytest.mark.usefixtures("only_hints", "unloaded", "one_endless_shift")
async def test_workers_that_can_help_all_search(store_url, monkeypatch):
    monkeypatch.setattr(cpu.CpuUse, "note", lambda self, *_: setattr(self, "can_help", True))
    spies = [Spy(), Spy()]
    async with in_shifts(store_url, spies) as client:
        for _ in range(5):
            before = [spy.searches for spy in spies]
            await client.spawn(echo)
            for spy, count in zip(spies, before, strict=True):
                await until(lambda spy=spy, count=count: spy.searches > count)
