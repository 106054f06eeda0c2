"""What differs between blocking and async engines, and between SQLite and PostgreSQL."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, Final, TypeVar

import anyio
import anyio.to_thread
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncEngine

from perdure.api import UsageError

T = TypeVar("T")

DIALECTS: Final = ("postgresql", "sqlite")

# The store keeps what it is told of a commit, so the commit must be flushed, whatever the
# application has set. On PostgreSQL, a transaction that evaluates this is.
POSTGRES_FLUSH: Final = """set_config('synchronous_commit',
    coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true)"""
_SQLITE_FULL: Final = 2  # Of `PRAGMA synchronous`.


def upsert(table: sa.Table, dialect: str) -> postgresql.Insert | sqlite.Insert:
    """An insert with `on_conflict` methods. It waits for a transaction that has the same key."""
    return postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)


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
    pooled = connection.connection
    if getattr(pooled.dbapi_connection, "autocommit", False) is True:
        raise UsageError("this engine commits each statement. Give Database one without AUTOCOMMIT")
    file = pooled.driver_connection if connection.dialect.name == "sqlite" else None
    with _flushing(pooled, file) if file else nullcontext():
        transaction = connection.begin()
        try:
            if file and not file.in_transaction:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield transaction
        except Exception:
            if not connection.closed and not connection.invalidated:
                connection.rollback()
                pooled.rollback()  # After a commit that failed, SQLAlchemy takes it to have ended.
            raise
        connection.rollback()


@contextmanager
def _flushing(pooled: sa.PoolProxiedConnection, file: Any) -> Iterator[None]:
    """Have SQLite flush each commit. The setting can change only outside a transaction."""

    def run(statement: str) -> Any:
        try:
            with closing(pooled.cursor()) as cursor:  # SQLAlchemy's own would begin a transaction.
                cursor.execute(statement)
                return cursor.fetchall()
        except sqlite3.OperationalError as error:
            raise sa.exc.OperationalError(statement, None, error) from error

    def set_level(level: int) -> None:
        pragma = f"PRAGMA synchronous = {level}"
        try:
            for statement in ("ROLLBACK", pragma, "BEGIN") if always_open else (pragma,):
                run(statement)
        except BaseException:
            pooled.invalidate()  # Left halfway, it could commit each statement by itself.
            raise

    always_open = file.in_transaction  # With Python's `autocommit=False`, an empty one is.
    [(level,)] = run("PRAGMA synchronous")
    if level < _SQLITE_FULL:
        set_level(_SQLITE_FULL)
    try:
        yield
    finally:
        if level < _SQLITE_FULL and pooled.is_valid and file.in_transaction == always_open:
            set_level(level)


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
