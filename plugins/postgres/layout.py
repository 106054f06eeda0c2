"""Recognising and creating a store's schema."""

from typing import Final

from perdure.journal.errors import StoreError
from perdure.journal.store import StoreOptions
from perdure.plugins.postgres.session import PostgresSession
from perdure.plugins.postgres.url import Target
from perdure.plugins.sql import schema
from perdure.plugins.sql.session import scalar

_TYPES: Final[dict[schema.Kind, str]] = {
    "integer": "bigint",
    "text": 'text COLLATE "C"',  # By UTF-8 bytes, as SQLite has it.
    "bytes": "bytea",
}
_RELATIONS: Final = """
    SELECT CAST(relname AS text) FROM pg_namespace AS n
    LEFT JOIN pg_class ON relnamespace = n.oid WHERE nspname = ?"""
# Rows of these come and go all the time, however large the table is.
_QUEUES: Final = (schema.ACTORS, schema.MAIL, schema.JOBS, schema.REQUESTS)
_DEFINITIONS: Final = (
    *(schema.create_table(table, _TYPES) for table in schema.TABLES),
    *schema.INDEXES,
    *(
        f"""ALTER TABLE @{table.name}
        SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0)"""
        for table in _QUEUES
    ),
    "ALTER TABLE @actors SET (fillfactor = 70)",  # Room to update a row without its indexes.
    "CREATE SEQUENCE @uids",
    """CREATE TABLE @receipts (
        client text PRIMARY KEY, stored bigint NOT NULL, void bigint NOT NULL, time timestamptz)""",
    "CREATE TABLE @perdure_format (format bigint NOT NULL)",
    f"INSERT INTO @perdure_format VALUES ({schema.FORMAT})",
)


def prepare(db: PostgresSession, target: Target, options: StoreOptions) -> None:
    if _is_store(db, target, _relations(db, target)):
        return
    if options.read_only or not options.create:
        raise StoreError(f"There is no perdure store at {target}. Check the URL.")
    if (encoding := scalar(db.query("SHOW server_encoding"))) != "UTF8":
        raise StoreError(f"{target} has the encoding {encoding}. Use a UTF8 database.")
    db.query("BEGIN ISOLATION LEVEL READ COMMITTED")
    db.query("SELECT 1 FROM pg_advisory_xact_lock(hashtext(?))", f"perdure {target.schema}")
    relations = _relations(db, target)
    if not _is_store(db, target, relations):
        if not relations:
            db.execute(f'CREATE SCHEMA "{target.schema}"')
        for definition in _DEFINITIONS:
            db.execute(definition)
    db.end("COMMIT")


def _relations(db: PostgresSession, target: Target) -> list[str | None]:
    """Nothing if there is no such schema, and one None if it is empty."""
    return [name for (name,) in db.query(_RELATIONS, target.schema)]


def _is_store(db: PostgresSession, target: Target, relations: list[str | None]) -> bool:
    """False where one can be created. What is not ours, or is too new, is an error."""
    if not any(relations):
        return False
    if "perdure_format" not in relations:
        raise StoreError(
            f"{target} has tables, and is not a perdure store. Name another schema by adding "
            "?schema=name to the URL."
        )
    if (found := scalar(db.query("SELECT format FROM @perdure_format"))) != schema.FORMAT:
        raise StoreError(schema.unreadable_format(str(target), found))
    return True
