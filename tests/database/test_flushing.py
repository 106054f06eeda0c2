"""What the store has been told of, the database has flushed, whatever the application has set."""

import pytest
import sqlalchemy as sa
from database.rig import LEDGER

import perdure
from perdure.integrations.sqlalchemy import Database

pytestmark = pytest.mark.anyio


def never_flush(engine):
    """Returns the query for that setting."""
    is_sqlite = engine.name == "sqlite"

    @sa.event.listens_for(engine, "connect")
    def configure(connection, _):
        setting = "PRAGMA synchronous = 0" if is_sqlite else "SET synchronous_commit = off"
        connection.cursor().execute(setting)
        connection.commit()

    return sa.text("PRAGMA synchronous" if is_sqlite else "SHOW synchronous_commit")


def seen_at_each_write(engine, query):
    """The answers to `query`, just before each statement that writes the relay's row."""
    seen = []

    @sa.event.listens_for(engine, "before_cursor_execute")
    def look(db, cursor, statement, *rest):
        if statement.startswith(("INSERT INTO perdure_relay", "UPDATE perdure_relay")):
            seen.append(tuple(db.execute(query).one()))

    return seen


async def relay_a_row(rig, db):
    with rig.outbox(db) as outbox:
        outbox.spawn("absent")
    async with perdure.App().open(":memory:", plugins=[db]):
        await rig.relayed()


async def test_a_booking_survives_a_crash_of_the_server(postgres_rig, postgres_server):
    rig, app = postgres_rig, perdure.App()
    rig.engine.dispose()
    never_flush(rig.engine)

    @app.activity
    @Database(rig.engine).transaction
    def book(session) -> None:
        session.execute(LEDGER.insert(), {"entry": "a"})

    async with app.open(":memory:") as rt:
        await (await rt.spawn(book)).result()
        postgres_server.restart(crash=True)
    rig.engine.dispose()
    assert rig.entries() == ["a"]


@pytest.mark.parametrize("begins_itself", [False, True])
async def test_a_transaction_is_flushed_and_the_applications_setting_stays(rig, begins_itself):
    rig.engine.dispose()
    setting = never_flush(rig.engine)
    if begins_itself and not rig.is_postgres:
        sa.event.listen(rig.engine, "begin", lambda db: db.exec_driver_sql("BEGIN"))

    @Database(rig.engine).transaction
    def look(session, fail: bool) -> int | str:
        if fail:
            raise ValueError
        return session.scalar(setting)

    assert look(False) in (2, "on")
    with pytest.raises(ValueError):
        look(True)
    with rig.engine.connect() as db:
        assert rig.engine.pool.checkedin() == 0 and db.scalar(setting) in (0, "off")


async def test_an_async_transaction_is_flushed(async_rig):
    engine = async_rig.async_engine
    setting = never_flush(engine.sync_engine)

    @Database(engine).transaction
    async def look(session) -> int | str:
        return await session.scalar(setting)

    assert await look() in (2, "on")
    async with engine.connect() as db:
        assert await db.scalar(setting) in (0, "off")


async def test_the_relay_flushes_each_of_its_writes(rig):
    rig.engine.dispose()
    seen = seen_at_each_write(rig.engine, never_flush(rig.engine))
    await relay_a_row(rig, Database(rig.engine))
    assert len(seen) == 3 and set(seen) in ({(2,)}, {("on",)})


async def test_a_relay_that_stops_at_any_write_loses_its_lock(postgres_rig):
    limits = sa.text("""SELECT current_setting('idle_in_transaction_session_timeout'),
        current_setting('tcp_user_timeout')""")
    seen = seen_at_each_write(postgres_rig.engine, limits)
    await relay_a_row(postgres_rig, Database(postgres_rig.engine))
    assert seen == [("5s", "5000")] * 3


async def test_a_new_connection_waits_for_a_locked_file(sqlite_rig):
    engine = sa.create_engine(sqlite_rig.url, connect_args={"timeout": 0}, poolclass=sa.NullPool)
    with sqlite_rig.engine.connect() as holder:
        holder.exec_driver_sql("BEGIN EXCLUSIVE")
        tries = []

        @sa.event.listens_for(engine, "connect")
        def release_at_the_third(*_):
            tries.append(None)
            if len(tries) == 3:
                holder.rollback()

        assert Database(engine).transaction(lambda session: 1)() == 1
    assert len(tries) == 3
