"""The migrations make the tables that the rules expect, and those of the fixtures are frozen."""

import sqlite3
from contextlib import closing, nullcontext

import pytest
from postgres_server import schema_of
from store_tools import open_store

from perdure.plugins.sql import migrator, schema

KINDS = {"INTEGER": "integer", "TEXT": "text", "BLOB": "bytes"}
KINDS |= {"bigint": "integer", "text C": "text", "bytea": "bytes"}
POSTGRES_COLUMNS = """
    SELECT table_name, column_name, concat_ws(' ', data_type, collation_name), is_nullable = 'YES',
        coalesce((
            SELECT ordinal_position FROM information_schema.key_column_usage AS k
            WHERE (k.table_schema, k.table_name, k.column_name)
                = (c.table_schema, c.table_name, c.column_name)), 0)
    FROM information_schema.columns AS c
    WHERE table_schema = %(s)s AND table_name NOT IN ('receipts', 'perdure_format')
    AND (table_name, column_name) NOT IN (('workers', 'lock_key'), ('workers', 'server_started'))"""
POSTGRES_LAYOUT = """
    SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable,
        collation_name, column_default) FROM information_schema.columns WHERE table_schema = %(s)s
    UNION ALL SELECT replace(indexdef, %(s)s, '') FROM pg_indexes WHERE schemaname = %(s)s
    UNION ALL SELECT concat_ws(' ', relname, relkind, reloptions) FROM pg_class
        JOIN pg_namespace AS n ON n.oid = relnamespace WHERE nspname = %(s)s"""
# Without the table in which sqlite-utils noted the making of a format 1 store.
SQLITE_COLUMNS = """
    SELECT t.name, c.name, c.type, NOT "notnull", pk
    FROM sqlite_master AS t, pragma_table_info(t.name) AS c
    WHERE t.type = 'table' AND t.name NOT GLOB '_*'"""
SQLITE_LAYOUT = """
    SELECT name, sql FROM sqlite_master WHERE tbl_name NOT GLOB '_*'
    UNION ALL SELECT 'application_id', application_id FROM pragma_application_id"""


@pytest.fixture
def describe(request):
    def describe(url, on_sqlite=SQLITE_LAYOUT, on_postgres=POSTGRES_LAYOUT):
        if "://" in url:
            server = request.getfixturevalue("postgres_server")
            return set(server.sql(on_postgres, {"s": schema_of(url)}))
        with closing(sqlite3.connect(url)) as db:
            return set(db.execute(on_sqlite))

    return describe


@pytest.fixture
def new(store_url, request, tmp_path):
    """A second place for a store, in the same kind of database."""
    place = nullcontext(str(tmp_path / "new.db"))
    if "://" in store_url:
        place = request.getfixturevalue("postgres_server").fresh_store()
    with place as url:
        yield url


def test_a_migrated_store_has_the_tables_of_the_schema_and_equals_a_new_one(old, new, describe):
    assert len(migrator.MIGRATIONS) == schema.FORMAT
    for url in (old, new):
        open_store(url).thing.close()
    columns = describe(old, SQLITE_COLUMNS, POSTGRES_COLUMNS)
    assert {(table, name, KINDS[kind], *rest) for table, name, kind, *rest in columns} == {
        (
            *(table.name, name, schema.kind_of(name), name in table.nullable),
            table.key.index(name) + 1 if name in table.key else 0,
        )
        for table in schema.TABLES
        for name in table.columns
    }
    assert describe(old) == describe(new)


def test_the_first_migration_makes_the_released_format_1(old, new, describe, monkeypatch):
    monkeypatch.setattr(migrator, "MIGRATIONS", migrator.MIGRATIONS[:1])
    open_store(new).thing.close()
    assert len(describe(old)) > len(migrator.MIGRATIONS[0]) / 2
    assert describe(new) == describe(old)


def test_the_first_two_migrations_make_the_fixtures_of_format_2(second, new, describe, monkeypatch):
    monkeypatch.setattr(migrator, "MIGRATIONS", migrator.MIGRATIONS[:2])
    open_store(new).thing.close()
    assert describe(new) == describe(second)
