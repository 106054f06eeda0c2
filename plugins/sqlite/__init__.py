"""The SQLite store, for a path or ":memory:"."""

import re

from perdure.journal.store import Store, StoreOptions
from perdure.plugins.hookspecs import hookimpl


@hookimpl(trylast=True)
def perdure_open_store(url: str, options: StoreOptions) -> Store | None:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", url):
        return None
    from perdure.plugins.sqlite.store import SqliteStore

    return SqliteStore(url, options)
