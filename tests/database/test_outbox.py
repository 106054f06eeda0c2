from dataclasses import dataclass
from functools import partial

import anyio
import pytest
import sqlalchemy as sa
from database.rig import Masked, inbox, until
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import perdure
from perdure.extending import Call
from perdure.integrations.sqlalchemy import Database, relay

pytestmark = pytest.mark.anyio
app = perdure.App()


@app.actor
async def echo(ctx, number: int, pair: tuple[int, int] = (0, 0)) -> tuple[int, tuple[int, int]]:
    return number, pair


@app.actor
async def idle(ctx):
    await ctx.wait_signal("never")


@app.actor
async def reader(ctx) -> tuple[int, set[int], bytes]:
    first, second = await ctx.receive("in"), await ctx.receive("in", set[int])
    return first, second, await ctx.wait_signal("go", bytes)


@app.entity
@dataclass
class Counter:
    total: int = 0

    def add(self, ctx, number: int) -> int:
        self.total += number
        return self.total


async def ids(client):
    return [info.id async for info in client.list()]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_every_kind_of_call_arrives_and_a_rollback_sends_nothing(rig, store_url):
    db = Database(rig.engine)
    with pytest.raises(KeyError), rig.outbox(db) as outbox:
        outbox.spawn(echo, 1, id="rolled back")
        raise KeyError
    with rig.outbox(db) as outbox:
        named = outbox.spawn(echo, 2, (3, 4), group="g", priority=7, labels={"k": "v"})
        outbox.spawn(reader, id="reader", send=("in", 1), key="k")
        outbox.spawn(reader, id="reader", send=("in", "repeat"), key="k", exist_ok=True)
        outbox.send("reader", "in", "repeat", key="k")
        outbox.send("reader", "in", {2})
        outbox.signal("reader", "go", b"3")
        outbox.tell(Counter, "c", Counter.add, 5)
        outbox.spawn("idle", id="later", delay=3600, timeout=60)
    async with app.open(store_url, plugins=[db]) as rt:
        await rig.relayed()
        assert await ids(rt) == ["Counter:c", named, "later", "reader"]
        assert await rt.ref(named).result() == (2, (3, 4))
        info = await rt.ref(named).info()
        assert (info.group, info.priority, info.labels) == ("g", 7, {"k": "v"})
        assert await rt.ref("reader").result() == (1, {2}, b"3")
        assert await rt.entity(Counter, "c").ask(Counter.add, 0) == 5
        assert [wait.kind for wait in (await rt.ref("later").info()).waiting_for] == ["start"]
        assert await rt.check() == []
    assert rig.sql("SELECT id FROM perdure_outbox") == []


async def test_an_async_session_needs_no_await_and_follows_savepoints(async_rig):
    db = Database(async_rig.async_engine)
    async with app.open(":memory:", plugins=[db]) as rt:
        async with AsyncSession(db.engine) as session, session.begin():
            db.outbox(session).spawn(idle, id="a")
            savepoint = await session.begin_nested()
            db.outbox(session).send("a", "in", "undone")
            await savepoint.rollback()
            for number in range(20):
                db.outbox(session).send("a", "in", number)
            db.outbox(session).send("nobody", "in", 0)
        async with AsyncSession(db.engine) as session:
            db.outbox(session).send("a", "in", "never committed")
        await async_rig.relayed()
        assert await inbox(rt, "a") == list(range(20))
        async with AsyncSession(db.engine) as session:
            assert [row.actor_id for row in await session.run_sync(db.refused)] == ["nobody"]


async def test_a_connection_and_a_scoped_session_will_do(sqlite_rig):
    db, scoped = Database(sqlite_rig.engine), scoped_session(sessionmaker(sqlite_rig.engine))
    with db.engine.begin() as connection:
        db.outbox(connection).spawn(idle, id="a")
    db.outbox(scoped).spawn(idle, id="b")
    scoped.commit()
    async with app.open(":memory:", plugins=[db]) as rt:
        await sqlite_rig.relayed()
        assert await ids(rt) == ["a", "b"]


async def test_the_tables_may_be_in_a_schema_of_their_own(postgres_rig):
    engine = postgres_rig.engine.execution_options(schema_translate_map={None: "my 1% shop"})
    db = Database(engine)
    with engine.begin() as connection:
        connection.execute(sa.schema.CreateSchema("my 1% shop"))
        db.metadata.create_all(connection)
    with Session(engine) as session, session.begin():
        db.outbox(session).spawn(idle, id="a")
    waiting = partial(postgres_rig.sql, 'SELECT id FROM "my 1%% shop".perdure_outbox')
    assert waiting() == [1]
    broken = []
    sa.event.listen(engine, "invalidate", lambda *event: broken.append(event))
    async with app.open(":memory:", plugins=[db]) as rt:
        await until(lambda: not waiting())
        assert await ids(rt) == ["a"]
    assert broken == []


async def test_an_async_connection_will_do_inside_run_sync(async_rig):
    db = Database(async_rig.async_engine)
    async with db.engine.begin() as connection:
        await connection.run_sync(lambda blocking: db.outbox(blocking).spawn(idle, id="a"))
    async with app.open(":memory:", plugins=[db]) as rt:
        await async_rig.relayed()
        assert await ids(rt) == ["a"]


def test_a_row_that_would_corrupt_a_journal_is_not_a_call():
    rows = []
    Database(sa.create_engine("sqlite:///unused.db")).outbox(rows.append).send("a", "in", 1)
    assert Call.from_bytes(rows[0]).id == "a"
    with pytest.raises(perdure.PayloadError, match="line break"):
        Call.from_bytes(rows[0] + b"\n")


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda outbox: outbox.spawn(echo, "one"), perdure.PayloadError),
        (lambda outbox: outbox.spawn(echo), perdure.UsageError),
        (lambda outbox: outbox.spawn(len), perdure.UsageError),
        (lambda outbox: outbox.spawn(idle, id=""), perdure.LimitError),
        (lambda outbox: outbox.spawn(idle, priority="high"), perdure.UsageError),
        (lambda outbox: outbox.spawn(idle, prority=1), perdure.UsageError),
        (lambda outbox: outbox.spawn(idle, key="k"), perdure.UsageError),
        (lambda outbox: outbox.send(7, "in", 1), perdure.UsageError),
        (lambda outbox: outbox.send("a", "in", object()), perdure.PayloadError),
        (lambda outbox: outbox.send("a", "in", "x" * 1001), perdure.PayloadError),
        (lambda outbox: outbox.signal("a", "\0"), perdure.LimitError),
        (lambda outbox: outbox.tell(Counter, "c", "subtract", 1), perdure.UsageError),
        (lambda outbox: outbox.tell(Counter, "c", Counter.add, "one"), perdure.PayloadError),
    ],
)
def test_a_bad_argument_raises_at_the_call(call, error):
    db = Database(sa.create_engine("sqlite:///unused.db"), limits=perdure.Limits(payload=1000))
    rows = []
    with pytest.raises(error):
        call(db.outbox(rows.append))
    assert rows == []


async def test_a_refused_row_is_kept_blocks_no_other_and_can_be_redriven(rig):
    db = Database(rig.engine)
    with rig.outbox(db) as outbox:
        outbox.send("late", "in", 1)
        outbox.spawn(idle, id="a")
        outbox.spawn(idle, id="a")
        outbox.send("a", "in", "poison")
        outbox.send("a", "in", 2)
        outbox.send("a", "in", "one too many")
    with rig.engine.begin() as connection:
        connection.execute(db.metadata.tables["perdure_outbox"].insert(), {"body": b"junk"})
    options = {"plugins": [db, Masked(b"poison")], "limits": perdure.Limits(unread=1)}
    async with app.open(":memory:", **options) as rt:
        await rig.relayed()
        assert await inbox(rt, "a") == [2]
        await rt.spawn(idle, id="late")
        with Session(rig.engine) as session, session.begin():
            rows = db.refused(session)
            assert [(row.action, row.actor_id, row.reason.partition(":")[0]) for row in rows] == [
                ("send", "late", "ActorNotFound"),
                ("spawn", "a", "ActorExists"),
                ("send", "a", "SendRefused"),
                ("send", "a", "MailboxFull"),
                (None, None, "PayloadError"),
            ]
            assert "not this one" in rows[2].reason
            assert db.refused(session, after=rows[0].id, limit=2) == rows[1:3]
            assert db.discard(session, rows[1].id) and not db.discard(session, rows[1].id)
            assert db.redrive(session, rows[0].id) == 1
        await rig.relayed()
        assert await inbox(rt, "late") == [1]
        with rig.engine.begin() as connection:
            assert db.redrive(connection) == 3
        await rig.relayed()
        with rig.engine.begin() as connection:
            assert db.refused(connection) == rows[2:]


async def test_payload_plugins_apply_to_calls_and_reasons(rig):
    db = Database(rig.engine, [Masked()])
    with rig.outbox(db) as outbox:
        outbox.send("secret", "in", "secret")
    async with app.open(":memory:", plugins=[db]) as rt:
        await rig.relayed()
        stored = rig.sql("SELECT body FROM perdure_outbox UNION SELECT reason FROM perdure_outbox")
        assert [b"secret" in data for data in stored] == [False, False]
        await rt.spawn(idle, id="secret")
        with rig.engine.begin() as connection:
            assert "no actor 'secret'" in db.refused(connection)[0].reason
            db.redrive(connection)
        await rig.relayed()
        assert await inbox(rt, "secret") == ["secret"]


async def test_two_relays_keep_the_order(rig, store_url, monkeypatch):
    monkeypatch.setattr(relay, "_MOST_ROWS", 7)
    monkeypatch.setattr(relay, "_PATIENCE", 0)  # So both deliver many of the batches.
    db = Database(rig.engine, poll=0.001)

    def write():
        for first in range(0, 300, 10):
            with rig.outbox(db) as outbox:
                for number in range(first, first + 10):
                    outbox.send("a", "in", number)

    async with app.open(store_url, plugins=[db]) as rt, app.open(store_url, plugins=[db]):
        await rt.spawn(idle, id="a")
        await anyio.to_thread.run_sync(write)
        await rig.relayed()
        assert await inbox(rt, "a") == list(range(300))


@pytest.mark.parametrize(
    ("rows", "size", "rests"),
    [(0, 1, [1]), (19, 1, [1]), (20, 1, [2]), (249, 1, [3]), (250, 1, []), (50, 100_000, [])],
)
async def test_the_relay_rests_longer_after_a_larger_batch_unless_it_was_full(
    sqlite_rig, monkeypatch, rows, size, rests
):
    async def note(seconds):
        noted.append(seconds)

    noted = []
    with sqlite_rig.outbox(Database(sqlite_rig.engine)) as outbox:
        for _ in range(rows):
            outbox.spawn("absent", "x" * size)
    async with perdure.connect(":memory:") as client:
        one = relay.Relay(relay.Runner(sqlite_rig.engine), perdure.extending.Payloads(), client, 1)
        with monkeypatch.context() as patch:
            patch.setattr(anyio, "sleep", note)
            await one.step()
    assert noted == rests


async def test_a_late_commit_is_not_lost_and_holds_up_nothing(postgres_rig, postgres_server):
    rig, db = postgres_rig, Database(postgres_rig.engine)
    async with app.open(rig.url, plugins=[db]) as rt:
        await rt.spawn(idle, id="a")
        with rig.outbox(db) as early:
            early.send("a", "in", "began first")
            early.spawn(echo, 1, id="early")
            for number in range(3):
                with rig.outbox(db) as outbox:
                    outbox.send("a", "in", number)
                    id = outbox.spawn(echo, number)
                await rig.relayed()
                assert await rt.ref(id).result() == (number, (0, 0))
        await rig.relayed()
        assert await inbox(rt, "a") == [0, 1, 2, "began first"]
        assert await rt.ref("early").result() == (1, (0, 0))


@pytest.mark.deep
async def test_a_transaction_that_stays_open_for_a_minute_holds_up_no_worker(rig, tmp_path):
    db = Database(rig.engine)
    async with app.open(rig.url if rig.is_postgres else tmp_path / "s.db", plugins=[db]) as rt:
        with rig.outbox(db) as outbox:
            outbox.spawn(echo, 1, id="slow")
            end = anyio.current_time() + 60
            while anyio.current_time() < end:
                with anyio.fail_after(5):
                    await (await rt.spawn(echo, 2)).result()
                    if rig.is_postgres:  # On SQLite, nobody else can write the application's file.
                        with rig.outbox(db) as other:
                            id = other.spawn(echo, 3)
                        await rig.relayed()
                        await rt.ref(id).result()
                assert rt.healthy
                await anyio.sleep(0.5)
        await rig.relayed()
        assert await rt.ref("slow").result() == (1, (0, 0))


async def deliver_and_die(rig, store_url):
    """The store has the batch, and the database has yet to hear so."""
    async with perdure.connect(store_url) as client:
        dying = relay.Relay(relay.Runner(rig.engine), perdure.extending.Payloads(), client, 0)
        await dying.step()


async def test_a_repeat_needs_neither_a_key_nor_a_taken_id(rig, store_url, monkeypatch):
    monkeypatch.setattr(relay, "_PATIENCE", 0)
    db = Database(rig.engine)
    with rig.outbox(db) as outbox:
        outbox.spawn(idle, id="deleted")
        outbox.spawn(idle, id="a", send=("in", 1))
        outbox.send("a", "in", 2)
        outbox.send("missing", "in", 3)
    await deliver_and_die(rig, store_url)
    assert len(rig.sql("SELECT id FROM perdure_outbox WHERE reason IS NULL")) == 4
    async with perdure.connect(store_url) as client:
        await client.ref("deleted").terminate()
        await client.delete("deleted")
        await client.spawn(idle, id="missing")
    async with app.open(store_url, plugins=[db]) as rt:
        await rig.relayed()
        assert await ids(rt) == ["a", "missing"]
        assert (await inbox(rt, "a"), await inbox(rt, "missing")) == ([1, 2], [])
    with rig.engine.connect() as connection:
        assert [row.actor_id for row in db.refused(connection)] == ["missing"]


@pytest.mark.parametrize("back", [2, 4])
async def test_a_database_that_is_restored_loses_no_new_row(sqlite_rig, back, caplog):
    rig, db = sqlite_rig, Database(sqlite_rig.engine)
    async with app.open(":memory:", plugins=[db]) as rt:
        await rt.spawn(idle, id="a")
        for number in range(4):
            if number == 3:
                rig.sql(f"UPDATE perdure_relay SET number = number - {back}")
            with rig.outbox(db) as outbox:
                outbox.send("a", "in", number)
            await rig.relayed()
        assert await inbox(rt, "a") == [0, 1, 2, 3]
    assert "gone back in time" in caplog.text


async def test_large_rows_go_a_few_at_a_time(sqlite_rig, monkeypatch):
    monkeypatch.setattr(relay, "_MOST_BYTES", 1500)
    rig, db = sqlite_rig, Database(sqlite_rig.engine)
    with rig.outbox(db) as outbox:
        for number in range(4):
            outbox.spawn(idle, id=str(number), send=("in", "x" * 1000))
    await deliver_and_die(rig, ":memory:")
    assert rig.sql("SELECT batch FROM perdure_relay") == ["1 2"]


async def test_a_missing_table_says_how_to_create_it(rig, caplog):
    db = Database(rig.engine)
    db.metadata.drop_all(rig.engine)
    how = r"no table perdure_outbox.*db\.metadata\.create_all"
    with pytest.raises(perdure.UsageError, match=how), rig.outbox(db) as outbox:
        outbox.spawn(idle)
    with pytest.raises(perdure.UsageError, match="no table perdure_results"):
        db.transaction(lambda session: None)()
    with pytest.raises(sa.exc.DBAPIError):
        rig.sql("SELECT 'perdure_outbox' FROM another")
    async with app.open(":memory:", plugins=[db]) as rt:
        await until(lambda: "no table perdure_relay" in caplog.text)
        db.metadata.create_all(rig.engine)
        with rig.outbox(db) as outbox:
            outbox.spawn(idle, id="a")
        await rig.relayed()
        assert await ids(rt) == ["a"]


async def test_an_async_session_hears_of_a_missing_table_too(async_rig):
    db = Database(async_rig.async_engine)
    db.metadata.drop_all(async_rig.engine)
    with pytest.raises(perdure.UsageError, match="no table perdure_outbox"):
        async with AsyncSession(db.engine) as session, session.begin():
            db.outbox(session).spawn(idle)


async def test_an_unreachable_database_only_delays_the_relay(postgres_rig, postgres_server, caplog):
    rig, db = postgres_rig, Database(postgres_rig.engine)
    with rig.outbox(db) as outbox:
        outbox.spawn(echo, 1, id="a")
    postgres_server.stop()
    async with app.open(":memory:", plugins=[db]) as rt:
        try:
            await until(lambda: "relay is delayed" in caplog.text)
            assert await (await rt.spawn(echo, 2)).result() == (2, (0, 0))
            assert rt.healthy
        finally:
            postgres_server.start()
        await rig.relayed()
        assert await rt.ref("a").result() == (1, (0, 0))


async def test_what_cannot_work_is_refused(sqlite_rig, tmp_path):
    db = Database(sqlite_rig.engine)
    (tmp_path / "link.db").symlink_to(tmp_path / "shop.db")
    for store in (tmp_path / "shop.db", tmp_path / "link.db", sqlite_rig.url):
        with pytest.raises(perdure.UsageError, match="Use two files"):
            async with app.open(store, plugins=[db]):
                pass
    with pytest.raises(perdure.UsageError, match="in memory"):
        Database(sa.create_engine("sqlite://"))
    with pytest.raises(perdure.UsageError, match="not str"):
        Database(sqlite_rig.url)
    for wrong in (db.engine, sessionmaker(db.engine)):
        with pytest.raises(perdure.UsageError, match="takes a Session"):
            db.outbox(wrong)
