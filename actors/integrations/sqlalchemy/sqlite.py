"""Keeping a transaction on SQLite whole and flushed, however the driver has been set up."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy.engine import ExceptionContext

_FULL: Final = 2  # Of `PRAGMA synchronous`.
# Keys of a pooled connection's `info`.
_AUTOCOMMITS: Final = "perdure_autocommits"
_UNDONE: Final = "perdure_undone"  # Present during a transaction of perdure's.


def _run(pooled: sa.PoolProxiedConnection, statement: str) -> Any:
    try:
        with closing(pooled.cursor()) as cursor:  # SQLAlchemy's own would begin a transaction.
            cursor.execute(statement)
            return cursor.fetchall()
    except sqlite3.OperationalError as error:
        raise sa.exc.OperationalError(statement, None, error) from error


@contextmanager
def _discarded_on_error(pooled: sa.PoolProxiedConnection) -> Iterator[None]:
    """For steps that must not be left halfway on a connection that the application will use."""
    try:
        yield
    except BaseException:
        pooled.invalidate()
        raise


def in_transaction(pooled: sa.PoolProxiedConnection) -> bool:
    return bool(pooled.driver_connection and pooled.driver_connection.in_transaction)


def autocommits(pooled: sa.PoolProxiedConnection) -> bool:
    """Whether the driver ignores `commit` and `rollback`. aiosqlite does not show that setting."""
    if _AUTOCOMMITS not in pooled.info and not in_transaction(pooled):
        with _discarded_on_error(pooled):
            _run(pooled, "BEGIN")
            pooled.rollback()
            if ignored := in_transaction(pooled):
                _run(pooled, "ROLLBACK")
        pooled.info[_AUTOCOMMITS] = ignored
    return bool(pooled.info.get(_AUTOCOMMITS))


@contextmanager
def guarded(pooled: sa.PoolProxiedConnection) -> Iterator[None]:
    """Around a transaction: flush its commit, and have `note_rollback` watch it."""

    def set_level(level: int) -> None:
        pragma = f"PRAGMA synchronous = {level}"  # It can change only outside a transaction.
        with _discarded_on_error(pooled):
            for statement in ("ROLLBACK", pragma, "BEGIN") if always_open else (pragma,):
                _run(pooled, statement)

    always_open = in_transaction(pooled)  # With Python's `autocommit=False`, an empty one is.
    [(level,)] = _run(pooled, "PRAGMA synchronous")
    if level < _FULL:
        set_level(_FULL)
    info = pooled.info
    info[_UNDONE] = False
    try:
        yield
    finally:
        info.pop(_UNDONE, None)
        if level < _FULL and pooled.is_valid and in_transaction(pooled) == always_open:
            set_level(level)


def note_rollback(context: ExceptionContext) -> None:
    """For an engine's `handle_error` event. Some errors undo a whole transaction.

    Begin another, or the statements of code that catches the error could each commit alone.
    """
    db = context.connection
    if db is None or db.closed or db.invalidated or context.is_disconnect:
        return
    if _UNDONE in db.info and not in_transaction(pooled := db.connection):
        db.info[_UNDONE] = True
        with _discarded_on_error(pooled):
            _run(pooled, "BEGIN")


def was_undone(db: sa.Connection) -> bool:
    return bool(db.info.get(_UNDONE))
