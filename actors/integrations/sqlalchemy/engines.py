"""What differs between blocking and async engines, and between SQLite and PostgreSQL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Final, TypeVar

import anyio
import anyio.to_thread
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.sqlite import Insert as SqliteInsert
from sqlalchemy.ext.asyncio import AsyncEngine

from perdure.api import UsageError
from perdure.integrations.sqlalchemy import sqlite
from perdure.integrations.sqlalchemy.tables import RELAY

T = TypeVar("T")

DIALECTS: Final = ("postgresql", "sqlite")

# The store keeps what it is told of a commit, so the commit must be flushed, whatever the
# application has set. On PostgreSQL, a transaction that evaluates this is.
POSTGRES_FLUSH: Final = """set_config('synchronous_commit',
    coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true)"""
_WRITE_NOTHING: Final = RELAY.delete().where(sa.false())


def upsert(table: sa.Table, dialect: str) -> postgresql.Insert | SqliteInsert:
    """An insert with `on_conflict` methods. It waits for a transaction that has the same key."""
    return postgresql.insert(table) if dialect == "postgresql" else SqliteInsert(table)


@lru_cache(maxsize=1024)
def driver_sql(statement: sa.ClauseElement, dialect: sa.Dialect, schema: str | None) -> str:
    """For a statement that runs so often that SQLAlchemy's handling of it would count."""
    schemas = {None: schema} if schema else None
    return statement.compile(
        dialect=dialect, schema_translate_map=schemas, render_schema_translate=bool(schema)
    ).string


@contextmanager
def writing(connection: sa.Connection) -> Iterator[sa.RootTransaction]:
    """A transaction that is rolled back unless it is committed.

    On SQLite it takes the lock, and is flushed. On PostgreSQL, see `POSTGRES_FLUSH`.
    """
    pooled, is_file = connection.connection, connection.dialect.name == "sqlite"
    if getattr(pooled.dbapi_connection, "autocommit", False) is True or (
        is_file and sqlite.autocommits(pooled)
    ):
        raise UsageError("this engine commits each statement. Give Database one without AUTOCOMMIT")
    with sqlite.guarded(pooled) if is_file else nullcontext():
        transaction = connection.begin()
        try:
            # A transaction that reads first cannot wait for the lock, and fails if it is taken.
            if is_file and sqlite.in_transaction(pooled):
                connection.execute(_WRITE_NOTHING)
            elif is_file:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield transaction
        except Exception:
            if not connection.closed and not connection.invalidated:
                connection.rollback()
                pooled.rollback()  # After a commit that failed, SQLAlchemy takes it to have ended.
            raise
        connection.rollback()


class Runner:
    """Calls blocking functions with a connection, without holding up the event loop."""

    def __init__(self, engine: sa.Engine | AsyncEngine) -> None:
        self._engine = engine
        self._thread = anyio.CapacityLimiter(1)  # The application may have used up anyio's own.

    async def __call__(self, function: Callable[[sa.Connection], T]) -> T:
        engine = self._engine
        if isinstance(engine, AsyncEngine):
            async with engine.connect() as connection:
                return await connection.run_sync(function)

        def call() -> T:
            with engine.connect() as connection:
                return function(connection)

        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._thread)
