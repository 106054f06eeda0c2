"""Recognising a store's schema, and PostgreSQL's side of a migration."""

import re
from typing import Final

from perdure.journal.errors import StoreError
from perdure.plugins.postgres.session import PostgresSession
from perdure.plugins.postgres.url import Target
from perdure.plugins.sql.migrations.steps import OnPostgres, Step, ToBytes
from perdure.plugins.sql.session import scalar

_SPELLINGS: Final = {
    "INTEGER": "bigint",
    "TEXT": 'text COLLATE "C"',  # By UTF-8 bytes, as SQLite has it.
    "BLOB": "bytea",
    "X''": "CAST('' AS bytea)",
}
_SPELLED: Final = re.compile(r"\b(INTEGER\b|TEXT\b|BLOB\b|X'')")
_RELATIONS: Final = """
    SELECT CAST(relname AS text) FROM pg_namespace AS n
    LEFT JOIN pg_class ON relnamespace = n.oid WHERE nspname = ?"""
# Whichever role makes a new table, the others may use it as they may use `mail`.
_SHARE: Final = """
    DO $$ DECLARE statement text; BEGIN FOR statement IN
        SELECT format('GRANT %s ON %s TO %s', privilege_type, added.oid::regclass,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM pg_class AS added, pg_class AS mail,
            aclexplode(coalesce(mail.relacl, acldefault('r', mail.relowner)))
        WHERE added.oid = '@{}'::regclass AND added.relkind = 'r' AND mail.oid = '@mail'::regclass
    LOOP EXECUTE statement; END LOOP; END $$"""


def _relations(db: PostgresSession, target: Target) -> list[str | None]:
    """Nothing if there is no such schema, and one None if it is empty."""
    return [name for (name,) in db.query(_RELATIONS, target.schema)]


def stored_format(db: PostgresSession, target: Target) -> int:
    if not any(relations := _relations(db, target)):
        return 0
    if "perdure_format" not in relations:
        raise StoreError(
            f"{target} has tables, and is not a perdure store. Name another schema by "
            "adding ?schema=name to the URL."
        )
    found: int = scalar(db.query("SELECT format FROM @perdure_format"))
    return found or -1  # The tables exist, so the store must not pass for a new one.


def upgrade(db: PostgresSession, target: Target, steps: list[Step], format: int) -> None:
    if (encoding := scalar(db.query("SHOW server_encoding"))) != "UTF8":
        raise StoreError(f"{target} has the encoding {encoding}. Use a UTF8 database.")
    if not (before := _relations(db, target)):
        db.execute(f'CREATE SCHEMA "{target.schema}"')
    for step in steps:
        match step:
            case str():
                db.execute(_SPELLED.sub(lambda word: _SPELLINGS[word[0]], step))
            case OnPostgres(sql):
                db.execute(sql)
            case ToBytes(table, column):
                change = f"{column} TYPE bytea USING convert_to({column}, 'UTF8')"
                db.execute(f"ALTER TABLE @{table} ALTER COLUMN {change}")
            case _:
                step(db)
    if any(before):
        for name in set(_relations(db, target)) - set(before):
            db.execute(_SHARE.format(name))
    db.execute("UPDATE @perdure_format SET format = ?", format)
