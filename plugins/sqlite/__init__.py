"""The SQLite store, for a path, an sqlite: or file: URL, or ":memory:"."""

from perdure.journal.store import Store, StoreOptions
from perdure.plugins import address
from perdure.plugins.hookspecs import hookimpl


@hookimpl(trylast=True)
def perdure_open_store(url: str, options: StoreOptions) -> Store | None:
    kind, path = address.parse(url)
    if kind != "sqlite":
        return None
    from perdure.plugins.sqlite.database import SqliteDatabase, SqliteStore

    return SqliteStore(SqliteDatabase(path, options), options)
