import functools
import threading
from dataclasses import dataclass

import anyio
import pytest
import sqlalchemy as sa
from database.rig import LEDGER, Masked, inbox, until
from postgres_server import wait_until
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import perdure
from perdure.integrations.sqlalchemy import Database

pytestmark = pytest.mark.anyio

WAITING = "SELECT pid FROM pg_locks WHERE NOT granted"


@dataclass
class Booking:
    entry: str
    seats: tuple[int, ...]


def write(session, entry):
    return session.execute(LEDGER.insert(), {"entry": entry})


async def run(db, function, *args, **options):
    app = perdure.App()
    activity = app.activity(**options)(function)
    async with app.open(":memory:", plugins=[db]) as rt:
        return await (await rt.spawn(activity, *args)).result()


class FailsAfterwards:
    """The first attempt does its work, and then is lost."""

    failing = True

    @perdure.hookimpl
    def perdure_around_activity(self, activity):
        return self if self.failing and activity.attempt == 1 else None

    def __enter__(self):
        pass

    def __exit__(self, *unused):
        raise ConnectionError


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_later_attempt_gets_the_stored_result(rig):
    app, db = perdure.App(), Database(rig.engine, [Masked()])

    @app.activity(retry=perdure.Retry(2, delay=0.001))
    @db.transaction
    def book(session: Session, entry: str, *, seat: int = 0) -> Booking:
        write(session, entry)
        db.outbox(session).send("main", "booked", entry)
        return Booking(entry, (seat, perdure.current_activity().attempt))

    @app.actor
    async def main(ctx) -> tuple[bool, str]:
        booked = await ctx.run(book, "secret", seat=4)
        return booked == Booking("secret", (4, 1)), await ctx.receive("booked")

    async with app.open(":memory:", plugins=[db, FailsAfterwards()]) as rt:
        assert await (await rt.spawn(main, id="main")).result() == (True, "secret")
        assert await inbox(rt, "main") == await rt.ref("main").dead_letters() == []
        with pytest.raises(perdure.PayloadError, match="'entry' of book"):
            await rt.spawn(book, 5)
    assert rig.entries() == ["secret"]
    assert [b"secret" in data for data in rig.sql("SELECT result FROM perdure_results")] == [False]


async def test_the_same_on_an_async_engine(async_rig):
    app, db = perdure.App(), Database(async_rig.async_engine)

    @app.activity(retry=perdure.Retry(2, delay=0.001))
    @db.transaction
    async def book(session: AsyncSession, entry: str) -> int:
        await write(session, entry)
        db.outbox(session).spawn("other", id=entry)
        await anyio.sleep(0)
        if entry == "refused":
            raise KeyError(entry)
        return perdure.current_activity().attempt

    async with app.open(":memory:", plugins=[db, FailsAfterwards()]) as rt:
        assert await (await rt.spawn(book, "a")).result() == 1
        with pytest.raises(perdure.ActorFailed, match="KeyError"):
            await (await rt.spawn(book, "refused")).result()
        await async_rig.relayed()
        assert [info.id async for info in rt.list(name="other")] == ["a"]
    assert async_rig.entries() == ["a"]


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "SERIALIZABLE"])
async def test_two_overlapping_attempts_write_once_and_give_one_result(rig, isolation, tmp_path):
    """A closing worker leaves the first in its COMMIT, which outlasts the second one's timeout."""
    level = {"isolation_level": isolation} if rig.is_postgres else {}
    app, db = perdure.App(), Database(sa.create_engine(rig.engine.url, **level))
    attempts, results, committing = [], [], threading.Event()

    def wait_for_second(session):
        committing.set()
        wait_until(lambda: attempts[1:] and attempts[1].cancelled, "the second attempt's timeout")

    def watched(function):
        @functools.wraps(function)
        def wrapper():
            attempts.append(perdure.current_activity())
            results.append(result := function())
            return result

        return wrapper

    @app.activity(timeout=0.5)
    @watched
    @db.transaction
    def book(session) -> int:
        write(session, "a")
        sa.event.listen(session, "before_commit", wait_for_second)
        return len(attempts)

    async with app.open(tmp_path / "actors.db", grace=0.1) as rt:
        await rt.spawn(book, id="book")
        await until(committing.is_set)
    async with app.open(tmp_path / "actors.db") as rt:
        assert await rt.ref("book").result() == 1
    await until(lambda: results == [1, 1])
    assert rig.entries() == ["a"]
    db.engine.dispose()


async def test_an_attempt_that_has_timed_out_does_not_commit(rig):
    db, ended = Database(rig.engine), []

    @db.transaction
    def slow(session):
        write(session, "a")
        wait_until(lambda: perdure.current_activity().cancelled, "the timeout")

    def attempt():
        try:
            slow()
        finally:
            ended.append(True)

    with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
        await run(db, attempt, timeout=0.05)
    await until(lambda: ended)
    assert rig.entries() == []


@pytest.mark.parametrize(
    "lost", ["in the function", "before the commit", "after the commit", "after a cancel"]
)
async def test_a_lost_connection_is_no_failure(postgres_rig, lost, monkeypatch):
    rig, db = postgres_rig, Database(sa.create_engine(postgres_rig.engine.url))
    calls, commit = [], db.engine.dialect.do_commit

    def cut():
        rig.sql(f"SELECT pg_terminate_backend({calls[0]}, 10000)")

    def commit_and_lose(connection):
        monkeypatch.undo()
        if lost.startswith("after"):
            commit(connection)
        perdure.current_activity().cancelled = lost == "after a cancel"
        cut()
        connection.cursor().execute("SELECT 1")

    @db.transaction
    def book(session) -> int:
        calls.append(session.scalar(sa.text("SELECT pg_backend_pid()")))
        if len(calls) == 1 and lost == "in the function":
            cut()
        elif len(calls) == 1:
            monkeypatch.setattr(db.engine.dialect, "do_commit", commit_and_lose)
        write(session, "a")
        return len(calls)

    assert await run(db, book) == len(calls) == (1 if lost.startswith("after") else 2)
    assert rig.entries() == ["a"]
    db.engine.dispose()


async def test_an_async_transaction_outlasts_a_conflict_or_a_lost_connection(async_rig):
    rig, db, calls = async_rig, Database(async_rig.async_engine), []
    faults = [
        "SELECT pg_terminate_backend(pg_backend_pid())",
        "DO $$ BEGIN RAISE serialization_failure; END $$",
        "DO $$ BEGIN RAISE deadlock_detected; END $$",
    ] * rig.is_postgres

    @db.transaction
    async def book(session):
        calls.append(await write(session, "a"))
        if len(calls) <= len(faults):
            await session.execute(sa.text(faults[len(calls) - 1]))

    await run(db, book)
    assert (rig.entries(), len(calls)) == (["a"], len(faults) + 1)


async def test_a_serialization_failure_is_tried_again(postgres_rig):
    rig, counts = postgres_rig, []
    db = Database(rig.engine.execution_options(isolation_level="REPEATABLE READ"))
    rig.sql("INSERT INTO ledger VALUES ('')")

    @db.transaction
    def append(session):
        counts.append(session.scalar(sa.select(LEDGER)))
        if len(counts) == 1:
            rig.sql("UPDATE ledger SET entry = 'other,'")
        session.execute(LEDGER.update().values(entry=counts[-1] + "mine"))

    await run(db, append)
    assert rig.entries() == ["other,mine"]


async def test_a_busy_file_is_waited_for(sqlite_rig, caplog):
    db = Database(sa.create_engine(sqlite_rig.url, connect_args={"timeout": 0}))

    @db.transaction
    def book(session):
        write(session, "b")

    async with anyio.create_task_group() as group:
        with sqlite_rig.engine.begin() as holder:
            write(holder, "a")
            group.start_soon(run, db, book)
            await until(lambda: "book is tried again" in caplog.text)
    assert sqlite_rig.entries() == ["a", "b"]
    db.engine.dispose()


def test_an_error_after_the_commit_is_no_failure(rig):
    @Database(rig.engine).transaction
    def book(session) -> str:
        sa.event.listen(session, "after_commit", lambda session: 1 / 0)
        write(session, "a")
        return "done"

    assert (book(), rig.entries()) == ("done", ["a"])


def commit_after_rollback(session):
    session.rollback()
    write(session, "b")
    session.commit()


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (Session.commit, perdure.UsageError),
        (Session.rollback, perdure.UsageError),
        (Session.close, perdure.UsageError),
        (commit_after_rollback, perdure.UsageError),
        (lambda session: session.connection().commit(), perdure.UsageError),
        (lambda session: "not an int", perdure.PayloadError),
        (lambda session: {}["key"], KeyError),
    ],
)
def test_a_function_that_goes_wrong_commits_nothing(rig, mistake, error):
    @Database(rig.engine).transaction
    def book(session) -> int:
        write(session, "a")
        return mistake(session) or 0

    with pytest.raises(error):
        book()
    assert rig.entries() == rig.sql("SELECT key FROM perdure_results") == []


def test_a_savepoint_lets_it_go_on(rig):
    @Database(rig.engine).transaction
    def book(session):
        with pytest.raises(sa.exc.DBAPIError), session.begin_nested():
            write(session, "undone")
            session.execute(sa.text("SELECT nonsense"))
        with session.begin_nested():
            write(session, "a")

    book()
    assert rig.entries() == ["a"]


async def test_two_in_one_attempt_have_to_be_steps(sqlite_rig):
    db = Database(sqlite_rig.engine)

    @db.transaction
    def book(session, entry: str) -> str:
        write(session, entry)
        return entry

    def both():
        step = perdure.current_activity(sync=True).step
        booked = [step("a", book, "a"), step("b", book, "b"), book("c")]
        with pytest.raises(perdure.UsageError, match="as a step"):
            book("d")
        return booked

    assert await run(db, both) == sqlite_rig.entries() == ["a", "b", "c"]


def test_a_function_or_engine_that_cannot_work_is_refused(postgres_rig):
    db = Database(postgres_rig.engine.execution_options(isolation_level="AUTOCOMMIT"))

    async def awaited(session): ...

    with pytest.raises(perdure.UsageError, match="plain `def` for an Engine"):
        db.transaction(awaited)
    with pytest.raises(perdure.UsageError, match="for a session"):
        db.transaction(lambda: None)
    with pytest.raises(perdure.UsageError, match=r"below @app\.activity"):
        db.transaction(perdure.App().activity(awaited))
    with pytest.raises(perdure.UsageError, match="AUTOCOMMIT"):
        db.transaction(lambda session: write(session, "a"))()
    assert postgres_rig.entries() == []


async def test_a_result_goes_only_once_its_run_cannot_be_repeated(rig):
    app, db = perdure.App(), Database(rig.engine, keep=1)

    @app.activity
    @db.transaction
    def book(session): ...

    @app.actor
    async def actor(ctx, then: str):
        await ctx.run(book)
        if then == "continue":
            await ctx.continue_as_new("end")
        if then == "checkpoint":
            await ctx.checkpoint("end")
        if then == "wait":
            await ctx.wait_signal("never")
        if then == "fail":
            raise perdure.Fail

    def kept():
        return rig.sql("SELECT actor_id FROM perdure_results ORDER BY actor_id")

    async def sweep():
        rig.sql("UPDATE perdure_results SET due = 0, created = created - 100")
        await until(lambda: not rig.sql("SELECT key FROM perdure_results WHERE due = 0"))

    async with app.open(":memory:", plugins=[db]) as rt:
        for then in ("checkpoint", "continue", "end", "fail", "wait"):
            await rt.spawn(actor, then, id=then)
        for id in ("checkpoint", "continue", "end"):
            await rt.ref(id).result()
        await until(lambda: {"fail", "wait"} <= {*kept()})
        await sweep()
        assert kept() == ["checkpoint", "continue", "end", "fail", "wait"]
        assert await rt.delete(status="completed") == 3
        await (await rt.spawn(actor, "end", id="end")).result()  # Another actor, with the same id.
        await sweep()
        assert kept() == ["end", "fail", "wait"]


async def test_a_retry_or_rewind_finds_the_result_that_cleaning_has_spared(rig):
    app, db = perdure.App(), Database(rig.engine, keep=1)

    @app.activity
    @db.transaction
    def book(session) -> str:
        write(session, "a")
        return perdure.current_activity().idempotency_key

    @app.actor
    async def actor(ctx) -> str:
        return await ctx.run(book)

    async def sweep():
        rig.sql("UPDATE perdure_results SET due = 0, created = created - 100")
        await until(lambda: not rig.sql("SELECT key FROM perdure_results WHERE due = 0"))

    async with app.open(":memory:", plugins=[db, lost := FailsAfterwards()]) as rt:
        ref = await rt.spawn(actor)
        with pytest.raises(perdure.ActorFailed, match="ConnectionError"):
            await ref.result()
        lost.failing = False
        await sweep()
        await ref.retry()
        first = await ref.result()
        assert rig.entries() == ["a"]
        issued = [event.kind for event in await ref.history()].index("activity")
        await ref.rewind(issued - 1, force=True)
        second = await ref.result()
        await sweep()
        assert sorted(rig.sql("SELECT key FROM perdure_results")) == sorted([first, second])
        assert rig.entries() == ["a", "a"]
