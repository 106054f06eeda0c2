"""Recognising a store's schema, and PostgreSQL's side of a migration."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from psycopg import errors

from perdure.journal.errors import StoreError
from perdure.journal.store import StoreOptions
from perdure.plugins.postgres.session import PostgresSession
from perdure.plugins.postgres.url import Target
from perdure.plugins.sql.migrations import runner
from perdure.plugins.sql.migrations.steps import OnPostgres, Step, ToBytes
from perdure.plugins.sql.schema import FORMAT, unreadable_format
from perdure.plugins.sql.session import Presence, scalar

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


def prepare(db: PostgresSession, target: Target, options: StoreOptions) -> None:
    layout = _Layout(db, target)
    if (found := layout.stored_format()) == FORMAT:
        return
    if not found and (options.read_only or not options.create):
        raise StoreError(f"There is no perdure store at {target}. Check the URL.")
    if (encoding := scalar(db.query("SHOW server_encoding"))) != "UTF8":
        raise StoreError(f"{target} has the encoding {encoding}. Use a UTF8 database.")
    try:
        return runner.migrate(layout, str(target), Presence(), read_only=options.read_only)
    except errors.InsufficientPrivilege as error:
        refusal = error.diag.message_primary
    raise StoreError(  # Out here, so as not to carry psycopg's error, which holds the password.
        f"This role may not {'upgrade' if found else 'create'} the store at {target}: {refusal}. "
        f"Run `perdure migrate {'' if found else '--create '}STORE` as a role that may."
    )


@dataclass
class _Layout:
    db: PostgresSession
    target: Target

    def _relations(self) -> list[str | None]:
        """Nothing if there is no such schema, and one None if it is empty."""
        return [name for (name,) in self.db.query(_RELATIONS, self.target.schema)]

    def stored_format(self) -> int:
        if not any(relations := self._relations()):
            return 0
        if "perdure_format" not in relations:
            raise StoreError(
                f"{self.target} has tables, and is not a perdure store. Name another schema by "
                "adding ?schema=name to the URL."
            )
        found: int = scalar(self.db.query("SELECT format FROM @perdure_format"))
        if found not in range(1, FORMAT + 1):
            raise StoreError(unreadable_format(str(self.target), found))
        return found

    def exclusively(self, action: Callable[[], bool]) -> bool:
        db = self.db
        db.query("BEGIN ISOLATION LEVEL READ COMMITTED")
        db.query("SET LOCAL idle_in_transaction_session_timeout = '1min'")  # If this process stops.
        db.query("SELECT pg_advisory_xact_lock(hashtext(?))", f"perdure {self.target.schema}")
        try:
            done = action()
            db.end("COMMIT")
        except errors.DeadlockDetected:  # With a reader, which takes its locks in any order.
            db.abort()
            return False
        return done

    def stop_writers(self) -> None:
        self.db.query("LOCK TABLE @workers, @actors")  # Every commit begins with one of these.

    def apply(self, steps: list[Step]) -> None:
        db = self.db
        if not (before := self._relations()):
            db.execute(f'CREATE SCHEMA "{self.target.schema}"')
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
            for name in set(self._relations()) - set(before):
                db.execute(_SHARE.format(name))
        db.execute("UPDATE @perdure_format SET format = ?", FORMAT)
