"""Retention removes what has expired, and nothing else."""

import math
import sqlite3
import time
from contextlib import closing
from itertools import count
from uuid import uuid4

import anyio
import pytest
from store_tools import open_store

import perdure
from perdure import Context
from perdure.journal.writes import Expire, PruneMany
from perdure.runtime.environment import Environment

pytestmark = pytest.mark.anyio
app = perdure.App()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@app.actor
async def brief(ctx: Context) -> int:
    return 7


@app.actor
async def cycling(ctx: Context, total: int = 0) -> int:
    """One message to an incarnation."""
    match await ctx.receive("in"):
        case "stop":
            return total
        case "bug":
            raise KeyError("bug")
        case "wait":
            await ctx.wait_signal("go")
        case amount:
            ctx.kv["total"] = total = total + amount
    ctx.continue_as_new(total)


@app.actor
async def busy(ctx: Context, turns: int, incarnations: int) -> None:
    for _ in range(turns):
        await ctx.sleep(0)
    if incarnations > 1:
        ctx.continue_as_new(turns, incarnations - 1)


@app.actor
async def endless(ctx: Context) -> None:
    request = await ctx.receive_request("in")
    ctx.kv["last"] = request.value
    request.reply(await ctx.call(brief))
    ctx.continue_as_new()


@app.actor
async def family(ctx: Context, name: str, size: int) -> None:
    await ctx.gather(*(ctx.call(name, id=f"{ctx.id}/{n}") for n in range(size)))


class Keep:
    def __init__(self, rule):
        self.rule = rule

    @perdure.hookimpl
    def perdure_retention(self, actor):
        return self.rule(actor)


class Watched:
    """Opens the real store, and passes the removals of each commit through `around`."""

    def __init__(self, around):
        self.around = around

    @perdure.hookimpl
    def perdure_open_store(self, url, options):
        store = open_store(url, **vars(options)).thing
        commit = store.commit

        def watched(worker, writes):
            if any(isinstance(write, Expire | PruneMany) for write in writes):
                return self.around(writes, lambda: commit(worker, writes))
            return commit(worker, writes)

        store.commit = watched
        return store


async def until(condition):
    with anyio.fail_after(60):
        while not await condition():
            await anyio.sleep(0.01)


async def ids(client):
    return [info.id async for info in client.list()]


async def gone(client, id):
    async def is_gone():
        return id not in await ids(client)

    await until(is_gone)


async def pruned(ref, incarnation):
    async def is_pruned():
        return not await ref.history(incarnation)

    await until(is_pruned)


async def swept(rt):
    """Return once a sweep that began after this call has dealt with every actor."""
    for _ in range(2):
        await gone(rt, (await rt.spawn(brief, id=f"~{uuid4()}")).id)


async def reaches(ref, condition):
    async for info in ref.watch():
        if condition(info):
            return


async def test_ended_actors_go_and_their_ids_come_free(store_url):
    async with app.open(store_url, retention=0) as rt:
        await rt.spawn(brief, id="completed")
        await (await rt.spawn(cycling, id="cancelled")).cancel()
        await rt.spawn(busy, 2, 3, id="continued")
        for id in ("completed", "cancelled", "continued"):
            await gone(rt, id)
        assert await rt.check() == []
        assert (await rt.spawn(cycling, id="completed")).created


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_live_actor_keeps_its_incarnation_mail_and_kv(store_url):
    async with app.open(store_url, retention=0) as rt:
        ref = await rt.spawn(cycling)
        await ref.send_many("in", [1, 2, "wait", 4, "stop"])
        await reaches(ref, lambda info: info.incarnation == 3 and info.unread == 2)
        await swept(rt)
        assert await ref.history(1) == await ref.history(2) == []
        assert [event.kind for event in await ref.history(3)] == ["created", "started", "message"]
        assert [message.value for message in await ref.peek()] == [4, "stop"]
        assert await ref.kv() == {"total": 3}
    async with app.open(store_url) as rt:  # It replays from what is left.
        await rt.ref(ref.id).signal("go")
        assert await rt.ref(ref.id).result() == 7


async def test_a_stalled_actor_is_kept(store_url):
    async with app.open(store_url, retention=0) as rt:
        ref = await rt.spawn(cycling, send=("in", "bug"))
        await reaches(ref, lambda info: info.status == "stalled")
        await swept(rt)
        assert [message.value for message in await ref.peek()] == ["bug"]


async def test_dead_letters_keep_their_actor_and_its_parent_until_redriven(store_url):
    async with app.open(store_url, retention=0) as rt:
        parent = await rt.spawn(family, "cycling", 1, id="parent")
        await reaches(parent, lambda info: info.waiting_for)
        child = rt.ref("parent/0")
        await child.send_many("in", [1, "stop", 5])
        await parent.result()
        await swept(rt)
        assert await ids(rt) == ["parent", "parent/0"]
        assert await child.history(1) == []
        assert [letter.value for letter in await child.dead_letters()] == [5]

        heir = await rt.spawn(cycling, id="heir")
        await child.redrive("heir")
        await gone(rt, "parent")
        assert await ids(rt) == ["heir"]
        assert await heir.wait_for_kv("total") == 5


async def test_a_parent_that_was_away_still_gets_its_removed_childs_result(store_url):
    parents = perdure.App()

    @parents.actor
    async def parent(ctx: Context) -> int:
        return await ctx.call("brief", id="child") + 1

    async with parents.open(store_url) as rt:
        await reaches(await rt.spawn(parent, id="parent"), lambda info: info.waiting_for)
    async with app.open(store_url, retention=0) as rt:
        await gone(rt, "child")
        await swept(rt)
    async with parents.open(store_url) as rt:
        assert await rt.ref("parent").result() == 8


async def test_the_hook_overrules_the_option_and_a_kept_child_keeps_its_parent(store_url):
    rules = {"for ever": math.inf, "an hour": 3600, "parent/1": 3600}
    async with app.open(store_url, retention=0, plugins=[Keep(lambda a: rules.get(a.id))]) as rt:
        await (await rt.spawn(busy, 0, 2, id="for ever")).result()
        await (await rt.spawn(busy, 0, 2, id="an hour")).result()
        await (await rt.spawn(family, "brief", 2, id="parent")).result()
        await swept(rt)
        assert await ids(rt) == ["an hour", "for ever", "parent", "parent/1"]
        assert await rt.ref("an hour").history(1) and await rt.ref("for ever").history(1)


async def test_nothing_goes_before_its_time(store_url):
    async with app.open(store_url, plugins=[Keep(lambda actor: 0.5)]) as rt:
        ref = await rt.spawn(cycling)
        await gone(rt, (await rt.spawn(brief)).id)  # So `ref` is older than its retention.
        for message, removed in ((1, lambda: pruned(ref, 1)), ("stop", lambda: gone(rt, ref.id))):
            began = anyio.current_time()
            await ref.send("in", message)
            await reaches(ref, lambda info: info.incarnation == 2)
            await removed()
            assert anyio.current_time() - began >= 0.5


async def test_a_hook_that_raises_keeps_that_actor_only(store_url, caplog):
    async with app.open(store_url, plugins=[Keep(lambda a: 0 / (a.id != "odd"))]) as rt:
        await (await rt.spawn(brief, id="odd")).result()
        await swept(rt)
        assert await ids(rt) == ["odd"]
    assert "the history of 'odd' is kept" in caplog.text


async def test_a_negative_retention_is_refused(tmp_path):
    with pytest.raises(perdure.UsageError, match="retention"):
        async with app.open(tmp_path / "store.db", retention=-1):
            pass


async def test_it_goes_on_after_a_failed_commit(tmp_path, caplog):
    failures = [perdure.StoreError("the disk is full")]

    def fail_once(writes, commit):
        if failures:
            raise failures.pop()
        return commit()

    async with app.open(tmp_path / "store.db", retention=0, plugins=[Watched(fail_once)]) as rt:
        await gone(rt, (await rt.spawn(brief)).id)
    assert "retention will try again: the disk is full" in caplog.text


async def test_a_large_family_and_a_long_history_go_in_small_commits(store_url):
    async with app.open(store_url, durability="process") as rt:
        long = [await rt.spawn(busy, 15, 8) for _ in range(40)]
        for ref in (*long, await rt.spawn(family, "brief", 700, id="parent")):
            await ref.result()
    deleted, rows = [], []

    def count(writes, commit):
        receipt = commit()
        pairs = [*zip(writes, receipt.outcomes, strict=True)]
        deleted.append(sum(number for write, number in pairs if type(write) is Expire))
        rows.append(sum(sum(numbers) for write, numbers in pairs if type(write) is PruneMany))
        return receipt

    async with app.open(store_url, retention=0, plugins=[Watched(count)]) as rt:
        await gone(rt, "parent")
        assert await ids(rt) == []
    assert sum(deleted) == 741 and max(deleted) <= 400
    assert sum(rows) > 4000 and max(rows) <= 2200


async def test_a_hot_actor_is_pruned_while_the_sweep_is_elsewhere(tmp_path):
    path, reached = tmp_path / "store.db", []
    async with app.open(path, durability="process") as rt:
        ref = await rt.spawn(cycling, id="hot")
        await ref.send_many("in", [1] * 100)
        await reaches(ref, lambda info: info.incarnation > 100)
        await (await rt.spawn(family, "brief", 500, id="many")).result()

    def rule(actor):
        reached.append(actor.id)
        if actor.id == "many":
            time.sleep(0.3)  # A slow page earns the sweep a long rest, as a large store would.
        return 0 if actor.id == "hot" else 3600

    async with app.open(path, durability="process", plugins=[Keep(rule)]) as rt:
        ref = rt.ref("hot")
        await pruned(ref, 100)
        await ref.send("in", 1)
        await reaches(ref, lambda info: info.incarnation > 101)
        await pruned(ref, 101)
    assert reached.count("many") == 1  # The sweep has not come round again.


async def test_a_sweep_comes_round_again_while_rising_ids_pour_in(tmp_path, monkeypatch):
    path, numbers, looks = tmp_path / "store.db", count(), count()
    monkeypatch.setattr("perdure.runtime.retention._PAGE", 5)

    async def another_page(*_):
        for _ in range(5):
            await client.spawn("absent", id=f"order-{next(numbers):09}")

    monkeypatch.setattr(Environment, "rest", another_page)
    async with perdure.connect(path, durability="process") as client:
        await (await client.spawn("absent", id="old")).terminate()
        await another_page()
        spares_it_once = Keep(lambda actor: 0 if next(looks) else 3600)
        async with app.open(path, durability="process", plugins=[spares_it_once]):
            await gone(client, "old")


async def test_the_file_of_an_actor_that_continues_for_ever_stops_growing(tmp_path):
    async def sizes(path, retention):
        found = []
        async with app.open(path, durability="process", retention=retention) as rt:
            ref = await rt.spawn(endless)
            for _ in range(8):
                for _ in range(20):
                    await ref.ask("in", "x" * 2000)
                if retention is not None:
                    await swept(rt)
                with closing(sqlite3.connect(path)) as db:
                    [(pages,)] = db.execute("PRAGMA page_count")
                    [(rows,)] = db.execute("SELECT count(*) FROM journal")
                found.append((pages, rows))
        return zip(*found, strict=True)

    unbounded, _ = await sizes(tmp_path / "kept.db", None)
    pages, rows = await sizes(tmp_path / "pruned.db", 0)
    growth = unbounded[1] - unbounded[0]
    assert unbounded[-1] > unbounded[0] + 6 * growth > unbounded[0]
    assert max(pages) < unbounded[0] + growth
    assert max(rows) <= 2
