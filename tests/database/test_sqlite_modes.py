"""Transactions on SQLite, in each way that an application can have the driver control them."""

import sqlite3
import sys
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa
from database.rig import LEDGER, driven_by
from sqlalchemy.ext.asyncio import create_async_engine

import perdure
from perdure.integrations.sqlalchemy import Database, sqlite
from perdure.integrations.sqlalchemy.engines import Runner, writing

pytestmark = pytest.mark.anyio

LEVEL = sa.text("PRAGMA synchronous")
HAS_AUTOCOMMIT = sys.version_info >= (3, 12)


class AlwaysOpen(sqlite3.Connection):
    """Stands in for `autocommit=False` before Python 3.12."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs | {"isolation_level": None})
        self.execute("BEGIN")

    def commit(self):
        self.execute("COMMIT").execute("BEGIN")

    def rollback(self):
        self.execute("ROLLBACK").execute("BEGIN")


class NeverOpen(sqlite3.Connection):
    """Likewise for `autocommit=True`."""

    def commit(self):
        pass

    rollback = commit


OPTIONS = {
    "default": {},
    "begin event": {"isolation_level": None},
    "always open": {"autocommit": False} if HAS_AUTOCOMMIT else {"factory": AlwaysOpen},
    "autocommit": {"autocommit": True} if HAS_AUTOCOMMIT else {"factory": NeverOpen},
}
each_mode = pytest.mark.parametrize("mode", ["default", "begin event", "always open"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["blocking", "async"])
async def engine(request, sqlite_rig, mode):
    """It has `synchronous = NORMAL`."""
    if request.param == "async":
        engine = create_async_engine(
            driven_by("aiosqlite", sqlite_rig.url), connect_args=OPTIONS[mode]
        )
    else:
        engine = sa.create_engine(sqlite_rig.url, connect_args=OPTIONS[mode])
    blocking = getattr(engine, "sync_engine", engine)

    @sa.event.listens_for(blocking, "connect")
    def configure(connection, _):
        pragma = "PRAGMA synchronous = 1"
        for statement in ("ROLLBACK", pragma, "BEGIN") if mode == "always open" else (pragma,):
            connection.cursor().execute(statement)

    if mode == "begin event":
        sa.event.listen(blocking, "begin", lambda db: db.exec_driver_sql("BEGIN"))
    yield engine
    await engine.dispose() if request.param == "async" else engine.dispose()


async def transact(engine, function):
    async def awaited(session) -> int | None:
        return await session.run_sync(function)

    db = Database(engine)
    if isinstance(engine, sa.Engine):
        return db.transaction(function)()
    return await db.transaction(awaited)()


async def assert_as_the_application_left_it(engine, mode):
    def look(db):
        return sqlite.in_transaction(db.connection), db.scalar(LEVEL)

    assert await Runner(engine)(look) == (mode == "always open", 1)


def book(session, entry="a"):
    session.execute(LEDGER.insert(), {"entry": entry})
    return session.scalar(LEVEL)


@each_mode
async def test_it_is_flushed_and_the_applications_setting_stays(sqlite_rig, engine, mode):
    def fail(session):
        raise ValueError(book(session, "b"))

    assert await transact(engine, book) == 2
    with pytest.raises(ValueError, match="2"):
        await transact(engine, fail)
    assert sqlite_rig.entries() == ["a"]
    await assert_as_the_application_left_it(engine, mode)


@each_mode
async def test_it_takes_the_lock_before_it_reads(sqlite_rig, engine):
    def lock(db):
        other = sqlite3.connect(engine.url.database, timeout=0)
        with closing(other), writing(db), pytest.raises(sqlite3.OperationalError, match="locked"):
            other.execute("BEGIN IMMEDIATE")

    await Runner(engine)(lock)


@each_mode
@pytest.mark.parametrize("caught", [False, True])
async def test_nothing_is_committed_after_sqlite_rolls_back_by_itself(
    sqlite_rig, engine, mode, caught
):
    def clash(session):
        book(session)
        with suppress(*[sa.exc.IntegrityError] * caught):
            session.execute(sa.text("INSERT INTO codes VALUES (1), (1)"))
        book(session, "b")
        # A retry after a crash finds this row, which an earlier commit left.
        row = {"key": key[0], "actor_id": "", "claim": 0, "created": 0, "due": 0}
        session.execute(Database.metadata.tables["perdure_results"].insert(), row)

    def note_key(session):
        key[:] = session.scalars(sa.text("SELECT key FROM perdure_results"))
        clash(session)

    key = []
    sqlite_rig.sql("CREATE TABLE codes (code UNIQUE ON CONFLICT ROLLBACK)")
    expected = (perdure.UsageError, "rolled back") if caught else (sa.exc.IntegrityError, "UNIQUE")
    with pytest.raises(expected[0], match=expected[1]):
        await transact(engine, note_key)
    assert sqlite_rig.entries() == []
    await assert_as_the_application_left_it(engine, mode)


@pytest.mark.parametrize("mode", ["autocommit"])
async def test_an_engine_that_ignores_commits_is_refused(sqlite_rig, engine, mode):
    with pytest.raises(perdure.UsageError, match="commits each statement"):
        await transact(engine, book)
    assert sqlite_rig.entries() == []
    await assert_as_the_application_left_it(engine, mode)


@pytest.mark.parametrize("mode", ["always open"])
async def test_a_connection_that_is_left_between_transactions_is_not_reused(
    engine, mode, monkeypatch
):
    def fail_to_begin(pooled, statement):
        if statement == "BEGIN":
            raise OSError("interrupted")
        return run(pooled, statement)

    def lock(db):
        with writing(db):
            pass

    run = sqlite._run
    with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
        patch.setattr(sqlite, "_run", fail_to_begin)
        await Runner(engine)(lock)
    await assert_as_the_application_left_it(engine, mode)
