"""A large value is stored once for an actor, comes back exactly, and goes when nothing needs it."""

import base64
import os
import random
import re

import pydantic
import pytest
import zstandard
from behaviour.harness import both_stores, info_when, on, once, until, waiting
from store_tools import open_store

import perdure
from perdure import testing
from perdure.journal import large
from perdure.mailbox import lines
from perdure.plugins.sql.schema import TABLES

pytestmark = pytest.mark.anyio

SIZE = 40_000


class Document(pydantic.BaseModel):
    text: str
    data: bytes = b"\0\n\t\x1f"


def document(mark="ONE"):
    return Document(text=f"PRIVATE{mark}\n\t\x1fé" + "x" * SIZE)


class Salted:
    """Like a cipher, it never gives the same bytes twice, and refuses any but its own."""

    def __init__(self, encoding=True):
        self.encoding = encoding

    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        return base64.b16encode(os.urandom(4) + data) if self.encoding else None

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return base64.b16decode(data)[4:]


@pytest.fixture(params=["clear", "sealed"])
def plugins(request, caplog):
    yield [Salted()] if request.param == "sealed" else []
    assert [r.message for r in caplog.get_records("call") if "decode_payload" in r.message] == []


def tables(url):
    def read(db):
        return {
            t.name: [*db.query(f"SELECT {', '.join(t.columns)} FROM @{t.name}")] for t in TABLES
        }

    with open_store(url) as store:
        return store._read(read)


def blobs(url):
    rows = [(name, row) for name, rows in tables(url).items() for row in rows]
    cells = [(name, cell) for name, row in rows for cell in row if isinstance(cell, bytes)]
    return [(n, zstandard.decompress(cell) if n == "large_values" else cell) for n, cell in cells]


def holders(url):
    """The table of each large cell."""
    return sorted(name for name, cell in blobs(url) if len(cell) > SIZE)


@pytest.fixture
def keeper(app):
    @app.activity
    async def echo(value: Document, number: int) -> Document:
        return value

    @app.activity(tag="nobody")
    async def queued(value: Document) -> None: ...

    @app.actor
    async def keeper(ctx, value: Document | None):
        seen = []
        while True:
            request = await ctx.receive_request("do", str)
            match request.value:
                case "run":
                    seen += await ctx.gather(*(ctx.run(echo, value, n) for n in range(3)))
                case "queue":
                    ctx.task(ctx.run(queued, value))
                case "read":
                    seen.append(await ctx.receive("in", Document))
                case "batch":
                    seen += await ctx.receive_many("in", Document, limit=9)
                case "bury":
                    await ctx.receive("in", int)
                case "keep":
                    request.reply(0)
                    ctx.checkpoint(value)
                case "checkpoint":
                    request.reply(0)
                    ctx.checkpoint(None)
                case "continue":
                    request.reply(0)
                    ctx.continue_as_new(None)
            request.reply(seen.count(document()))

    return keeper


@both_stores
async def test_a_value_is_stored_once_and_comes_back(rig, app, keeper, plugins, tmp_path):
    value, copy = document(), str(tmp_path / "copy.db")
    async with rig.open(app, plugins) as rt:
        ref = await rt.spawn(keeper, value, id="keeper", send=("in", value))
        await ref.send_many("in", [value, value, value, 0, value])
        counts = [await ref.ask("do", what) for what in ("run", "read", "bury", "queue")]
        assert counts == [3, 4, 4, 4]
        await until(ref.activities)
        await ref.info()
        [letter, *_], [message] = await ref.dead_letters(), await ref.peek()
        assert letter.value["text"] == message.value["text"] == value.text
        testing.replay(app, await ref.history())
    assert holders(rig.url) == ["large_values"]
    assert any(b"PRIVATE" in cell for _, cell in blobs(rig.url)) == (not plugins)
    assert len(tables(rig.url)["large_values"][0][-1]) < SIZE / 10  # Compressed.
    async with perdure.connect(rig.url) as client, perdure.connect(copy) as target:
        await client.copy_to(target)
    for url in (rig.url, copy):
        rig.url = url
        async with rig.open(app, plugins, tags=["nobody"]) as rt:
            ref = rt.ref("keeper")
            assert await ref.redrive() == 3
            assert await ref.ask("do", "batch") == 8
            await info_when(ref, lambda info: all(w.kind == "message" for w in info.waiting_for))
        assert holders(rig.url) == ["large_values"]


@once
async def test_nothing_shows_that_two_actors_have_the_same_value(rig, app, plugins):
    @app.actor
    async def holder(ctx, value: Document) -> Document:
        ctx.kv["value"] = value.text
        (await ctx.receive_request("get")).reply(value)
        return value

    async with rig.open(app, plugins) as rt:
        for _ in range(2):
            ref = await rt.spawn(holder, document())
            assert (
                await ref.ask("get", None, Document, key="kept") == await ref.result() == document()
            )
    ids = [id for _, id, _ in tables(rig.url)["large_values"]]
    assert len(ids) == len(set(ids)) >= 2
    names = [n for _, cell in blobs(rig.url) for n in re.findall(rb"\b[0-9a-f]{64}\b", cell[:200])]
    assert names == []


@both_stores
async def test_a_redriven_value_outlives_the_actor_that_had_it(rig, app, keeper, plugins):
    async with rig.open(app, plugins) as rt:
        source, target = await rt.spawn(keeper, None), await rt.spawn(keeper, None)
        await source.send_many("in", [document(), document()])
        await source.terminate()
        assert await source.redrive(to=target.id) == 2
        assert holders(rig.url) == ["large_values"]
        await rt.delete(source.id)
        assert await target.ask("do", "batch") == 2
        await target.terminate()
        assert holders(rig.url) == ["large_values"]
        await rt.delete(target.id)
    assert holders(rig.url) == []
    assert tables(rig.url)["large_uses"] == []


@both_stores
@pytest.mark.parametrize("restart", ["continue", "checkpoint"])
async def test_a_prune_removes_what_nothing_refers_to(rig, app, keeper, plugins, restart):
    async with rig.open(app, plugins) as rt:
        ref = await rt.spawn(keeper, document("OLD"), send=("in", document()))
        await ref.ask("do", "run"), await ref.ask("do", restart), await ref.ask("do", "nothing")
        assert holders(rig.url) == ["large_values"] * 2
        await rt.prune()
        assert holders(rig.url) == ["large_values"]
        assert await ref.ask("do", "read") == 1
        await ref.ask("do", restart), await ref.ask("do", "nothing")
        await rt.prune()
        assert holders(rig.url) == []


@both_stores
@pytest.mark.parametrize("restart", ["continue", "checkpoint"])
async def test_arguments_that_a_prune_spared_stay_readable(rig, app, keeper, restart):
    async with rig.open(app) as rt:
        ref = await rt.spawn(keeper, document(), id="keeper")
        for what in ("nothing", "keep", "nothing", "keep", "nothing"):
            await ref.ask("do", what)
        assert await rt.prune() > 0
    async with rig.open(app) as rt:
        ref = rt.ref("keeper")
        await ref.ask("do", restart), await ref.ask("do", "nothing")
        await ref.terminate()
        assert await rt.check() == []
        assert holders(rig.url) == ["large_values"]


@once
async def test_what_a_plugin_left_in_clear_needs_no_plugin(rig, app, keeper):
    async with rig.open(app, [Salted(encoding=False)]) as rt:
        ref = await rt.spawn(keeper, document(), id="keeper", send=("in", document()))
        await ref.ask("do", "queue")
    async with rig.open(app) as rt:
        assert await rt.ref("keeper").ask("do", "read") == 1
    assert holders(rig.url) == ["large_values"]


@on("sqlite-asyncio")
@pytest.mark.parametrize(
    "harm",
    [
        "DELETE FROM large_values",
        "UPDATE large_values SET body = substr(body, 1, length(body) - 1)",
        "UPDATE large_values SET body = flip(body)",
    ],
    ids=["missing", "cut", "flipped"],
)
async def test_a_lost_value_is_reported_and_stalls_its_actor(rig, app, keeper, plugins, harm):
    def flip(body):
        middle = len(body) // 2
        return body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]

    async with rig.open(app, plugins) as rt:
        await waiting(await rt.spawn(keeper, document(), id="keeper"), "message")
    with open_store(rig.url) as store:
        store.database.writer.connection.create_function("flip", 1, flip)
        store.database.writer.connection.execute(harm)
    async with rig.open(app, plugins, intact=False) as rt:
        assert "large value that is missing or damaged" in " ".join(await rt.check())
        await rt.ref("keeper").send("do", "run")
        with pytest.raises(perdure.ActorStalled):
            await rt.ref("keeper").result()


def test_pieces_are_those_of_a_plain_split():
    pick = random.Random(0).choice
    parts = [b"\n", b"\n" * 9, b"x", b"y" * 5000, b"z" * large.LARGE]
    for length in range(300):
        data = b"".join(pick(parts) for _ in range(length % 12))
        assert lines.pieces(data, b"\n") == data.split(b"\n")


def test_any_bytes_split_and_join_again():
    pick = random.Random(0).choice
    sized = [b"x" * (large.LARGE + more) for more in (-1, 0, 1)]
    pieces = [*sized, b"y" * 2 * large.LARGE, b"\n", b"\t", b"\x1f", b"1 0,", b'12345678[["']
    found = 0
    for length in range(400):
        data = b"".join(pick(pieces) for _ in range(length % 12))
        rest, values = large.split(data)
        assert large.join(rest, values) == data
        assert len(values) == len(set(values))
        assert large.split(data, sized[1:]) == (rest, values)  # Some are only a value's start.
        assert [*map(id, large.split(data, values)[1])] == [*map(id, values)]
        if named := [(str(number), value) for number, value in enumerate(values)]:
            assert large.unframe(large.frame(rest, named)) == (rest, named)
        found += len(values)
    assert found > 200
