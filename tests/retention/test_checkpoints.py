"""Pruning reaches what precedes a checkpoint, and all that reads history copes with the rest."""

from dataclasses import dataclass, field

import anyio.to_thread
import pytest
from cli.running import text
from inspector.test_pages import inspecting

import perdure
from perdure import Context, testing
from perdure.client import reading
from perdure.client.client import host_of
from perdure.testing.virtual import audit

pytestmark = pytest.mark.anyio
app = perdure.App()
DAY = 86_400


@pytest.fixture
def anyio_backend():
    return "asyncio"


@app.entity
@dataclass
class Log:
    lines: list[str] = field(default_factory=list)

    def append(self, ctx: Context, line: str) -> None:
        self.lines.append(line)

    def count(self, ctx: Context) -> int:
        return len(self.lines)

    def count_keys(self, ctx: Context) -> int:
        return len(ctx.kv.get("large", []))

    def fill_kv(self, ctx: Context) -> None:
        ctx.kv["large"] = ["x" * 1000] * 100

    def fail(self, ctx: Context) -> None:
        raise perdure.Fail("no")

    async def consult(self, ctx: Context) -> int:
        other = ctx.entity(Log, "other")
        await other.tell(Log.append, "hello")
        return await other.ask(Log.count)


@app.actor
async def steady(ctx: Context, label: str) -> None:
    """Its arguments never change, so they stay in its first chunk."""
    for _ in range(2):
        request = await ctx.receive_request("in")
        ctx.kv["count"] = ctx.kv.get("count", 0) + 1
        request.reply([label, ctx.kv["count"]])
    ctx.checkpoint(label)


@app.actor
async def nothing(ctx: Context) -> None:
    pass


async def stored(client, id):
    """The sizes of the actor's chunks."""
    host = host_of(client)
    row = await reading.row(host, id)
    chunks = await host.read(
        lambda: [c for n in range(row.incarnation) for c in host.store.journal(row.uid, n + 1)]
    )
    return [len(chunk.body) for chunk in chunks]


async def test_retention_keeps_only_an_entitys_recent_states():
    async with testing.open(app, retention=10) as rt:
        log = rt.entity(Log, "a")
        for _ in range(100):
            await log.ask(Log.append, "x" * 100)
            await rt.advance(1)
        assert 9 <= len(await stored(rt, log.id)) <= 25
        await rt.advance(120)
        assert len(await stored(rt, log.id)) == 1
        await rt.restart()
        assert await log.ask(Log.count) == len((await log.state()).lines) == 100
        assert await rt.check() == []
        await audit(rt)


async def test_retention_reaches_a_schedule():
    async with testing.open(app, retention=120) as rt:
        await rt.schedule("minutely", nothing, cron="* * * * *")
        await rt.advance(1800)
        [info] = [info async for info in rt.list(name="perdure.schedule")]
        early = len(await stored(rt, info.id))
        await rt.advance(1800)
        assert len(await stored(rt, info.id)) <= early + 3 < 20
        await rt.restart()
        await rt.advance(600)
        assert [info async for info in rt.list(name="nothing")]
        await audit(rt)


async def test_arguments_that_never_change_outlive_the_history_after_them(store_url):
    async with app.open(store_url) as rt:
        ref = await rt.spawn(steady, "label", id="a")
        for _ in range(9):
            await ref.ask("in", None)
        before = len(await stored(rt, "a"))
        assert await rt.prune(older_than=DAY) == 0
        assert await rt.prune(dry_run=True) == await rt.prune() == before - 3
        assert (len(await stored(rt, "a")), await rt.prune()) == (3, 0)
        assert await rt.check() == []
        history = await ref.history()
        assert [event.value for event in history if event.kind == "checkpoint"] == [["label"]]
        testing.replay(app, history)
    async with app.open(store_url) as rt:
        assert await rt.ref("a").ask("in", None) == ["label", 10]


async def test_the_inspector_and_the_commands_read_what_is_left(tmp_path):
    path = tmp_path / "store.db"
    async with app.open(path) as rt, inspecting(rt) as get:
        ref = await rt.spawn(steady, "label", id="a")
        for _ in range(5):
            await ref.ask("in", None)
        assert await rt.prune("a")
        page = (await get("/actor", id="a")).text
        assert "earlier history has been pruned" in page
        assert "label" in page and "Spawned" not in page
        assert "checkpoint" in (await get("/journal", id="a")).text
    for command, words, expected in (
        ("replay", f"{__name__}:app", "Replayed 1 live actor"),
        ("show", "a", "label"),
        ("history", "a", "checkpoint"),
    ):
        assert expected in await anyio.to_thread.run_sync(text, command, path, words)


async def test_nothing_goes_early_even_if_its_run_began_long_ago():
    async with testing.open(app) as rt:
        ref = await rt.spawn(steady, "label")
        for n in range(6):
            await rt.advance(DAY)
            await ref.ask("in", n)
        await rt.prune(older_than=2.5 * DAY)
        assert [e.value for e in await ref.history() if e.kind == "message"] == [3, 4, 5]
        await audit(rt)


async def test_history_whose_arguments_were_pruned_is_not_replayed():
    async with testing.open(app) as rt:
        log = rt.entity(Log, "a")
        await log.ask(Log.append, "old")
        await rt.advance(DAY)
        await log.ask(Log.count)
        await log.ask(Log.append, "new")
        assert await rt.prune(older_than=60)
        states = [e.value for e in await log.ref.history() if e.kind == "checkpoint"]
        assert (states[0], states[1][0]) == (None, {"lines": ["old", "new"]})
        await audit(rt)


async def test_calls_that_change_nothing_do_not_write_the_state():
    async with testing.open(app) as rt:
        log = rt.entity(Log, "a")
        await log.ask(Log.append, "x" * 100_000)
        await log.ask(Log.fill_kv)
        before = sum(await stored(rt, log.id))
        for n in range(3):
            assert (await log.ask(Log.count), await log.ask(Log.count_keys)) == (1, 100)
            assert await log.ask(Log.consult) == n + 1
            with pytest.raises(perdure.PerdureError):
                await log.ask(Log.fail)
            await rt.restart()
        assert sum(await stored(rt, log.id)) - before < 30_000
        saved = [event.value[0] for event in await log.ref.history() if event.kind == "saved"]
        assert saved == [{"lines": ["x" * 100_000]}] * 3
