"""A transaction never reports a failure for what it has committed."""

import functools
import threading

import anyio
import pytest
import sqlalchemy as sa
from database.rig import LEDGER, Masked, until
from postgres_server import wait_until
from sqlalchemy.util import await_only

import perdure
from perdure.integrations.sqlalchemy import Database

pytestmark = pytest.mark.anyio

TIMEOUT = 0.4


def write(session):
    return session.execute(LEDGER.insert(), {"entry": "a"})


async def run(function, limits=None, **options):
    app = perdure.App()
    activity = app.activity(**options)(function)
    async with app.open(":memory:", limits=limits or perdure.Limits()) as rt:
        return await (await rt.spawn(activity)).result()


def slow_to_commit(db, began=lambda: None, then=lambda: None):
    """A transaction whose commit lasts until its attempt has timed out or been cancelled."""

    def plain(session) -> str:
        def wait(session):
            began()
            wait_until(lambda: perdure.current_activity().cancelled, "the timeout")
            then()

        write(session)
        sa.event.listen(session, "before_commit", wait)
        return "booked"

    async def awaited(session) -> str:
        def wait(session):
            began()
            await_only(until(lambda: perdure.current_activity().cancelled))
            then()

        await write(session)
        sa.event.listen(session.sync_session, "before_commit", wait)
        return "booked"

    return db.transaction(plain if isinstance(db.engine, sa.Engine) else awaited)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_timeout_during_the_commit_is_no_failure(rig):
    assert await run(slow_to_commit(Database(rig.engine)), timeout=TIMEOUT) == "booked"
    assert rig.entries() == ["a"]


async def test_nor_is_it_on_an_async_engine(async_rig):
    assert await run(slow_to_commit(Database(async_rig.async_engine)), timeout=TIMEOUT) == "booked"
    assert async_rig.entries() == ["a"]


async def test_the_timeout_stands_if_the_commit_fails(rig):
    book = slow_to_commit(Database(rig.engine), then=lambda: 1 / 0)
    with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
        await run(book, timeout=TIMEOUT)
    assert rig.entries() == []


async def test_a_cancel_waits_for_the_commit(async_rig):
    app, committing = perdure.App(), threading.Event()
    book = app.activity(slow_to_commit(Database(async_rig.async_engine), committing.set))

    @app.activity
    def booked() -> list[str]:
        return async_rig.entries()

    @app.actor
    async def order(ctx) -> list[str]:
        try:
            await ctx.run(book)
        except perdure.Cancelled:
            return await ctx.run(booked)

    async with app.open(":memory:") as rt:
        ref = await rt.spawn(order)
        await until(committing.is_set)
        await ref.cancel()
        assert await ref.result() == ["a"]


async def test_what_follows_a_transaction_still_times_out(sqlite_rig):
    book = slow_to_commit(Database(sqlite_rig.engine))

    async def book_and_hang():
        await perdure.current_activity().step("book", book)
        await anyio.sleep_forever()

    def book_and_block():
        book()
        release.wait()

    release = threading.Event()
    try:
        for count, function in enumerate([book_and_hang, book_and_block], 1):
            with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
                await run(function, timeout=TIMEOUT)
            assert sqlite_rig.entries() == ["a"] * count
    finally:
        release.set()


async def test_a_first_attempt_times_out_on_a_busy_file(sqlite_rig):
    db = Database(sa.create_engine(sqlite_rig.url, connect_args={"timeout": 0}))
    with sqlite_rig.engine.begin() as holder:
        write(holder)
        with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
            await run(db.transaction(write), timeout=0.05)
    db.engine.dispose()


def test_it_outlasts_errors_that_hide_whether_it_committed(sqlite_rig):
    """As when a database is read-only for a while after a failover."""
    errors = []

    def refuse(connection, cursor, statement, *unused):
        if errors:
            raise errors.pop()

    def commit_unanswered(session):
        errors.extend(OSError() for _ in range(3))
        raise OSError

    @Database(sqlite_rig.engine).transaction
    def book(session) -> str:
        write(session)
        sa.event.listen(session, "after_commit", commit_unanswered)
        return "booked"

    sa.event.listen(sqlite_rig.engine, "before_cursor_execute", refuse)
    assert (book(), errors, sqlite_rig.entries()) == ("booked", [], ["a"])


async def test_a_result_that_the_store_would_refuse_is_not_committed(sqlite_rig):
    @Database(sqlite_rig.engine).transaction
    def book(session) -> str:
        write(session)
        return "x" * 5000

    with pytest.raises(perdure.ActorFailed, match="result"):
        await run(book, perdure.Limits(payload=4096))
    assert sqlite_rig.entries() == []


class WrongKey(Masked):
    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        raise ValueError("wrong key")


def test_nor_is_one_that_cannot_be_read_back(sqlite_rig):
    @Database(sqlite_rig.engine, [WrongKey()]).transaction
    def book(session):
        write(session)

    with pytest.raises(perdure.PayloadError):
        book()
    assert sqlite_rig.entries() == []


async def test_a_replaced_attempt_cannot_commit_after_the_activity_has_failed(rig, tmp_path):
    app, attempts, ended = perdure.App(), [], []
    release, declined = threading.Event(), threading.Event()

    def first_one_paused(function):
        @functools.wraps(function)
        def wrapper():
            attempts.append(attempt := perdure.current_activity())
            if len(attempts) == 1:
                release.wait(30)
                attempt.cancelled = False  # As in a worker that has yet to notice its loss.
            try:
                return function()
            finally:
                ended.append(attempt)

        return wrapper

    @app.activity
    @first_one_paused
    @Database(rig.engine).transaction
    def book(session):
        write(session)
        if not declined.is_set():
            declined.set()
            raise KeyError

    async with app.open(tmp_path / "actors.db", grace=0.1) as rt:
        await rt.spawn(book, id="book")
        await until(lambda: attempts)
    async with app.open(tmp_path / "actors.db") as rt:
        with pytest.raises(perdure.ActorFailed, match="KeyError"):
            await rt.ref("book").result()
        release.set()
        await until(lambda: attempts[0] in ended)
        assert rig.entries() == []
        await rt.ref("book").retry()
        await rt.ref("book").result()
    assert rig.entries() == ["a"]


def book_in_a_process(url: str):
    Database(sa.create_engine(url)).transaction(write)()


async def test_a_process_cannot_run_one(sqlite_rig):
    app = perdure.App()
    book = app.activity(process=True)(book_in_a_process)
    async with app.open(":memory:") as rt:
        with pytest.raises(perdure.ActorFailed, match="cannot run with process=True"):
            await (await rt.spawn(book, sqlite_rig.url)).result()
    assert sqlite_rig.entries() == []
