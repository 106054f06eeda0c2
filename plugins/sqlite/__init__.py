"""The SQLite store, for a path or ":memory:"."""

import re

from perdure.journal.store import Store, StoreOptions
from perdure.plugins.hookspecs import hookimpl


@hookimpl(trylast=True)
def perdure_open_store(url: str, options: StoreOptions) -> Store | None:
    # Taken for a path, a mistyped connection string would get its password into an error.
    if re.search(r"://|^\s*postgres(ql)?:|(^|\s)password\s*=", url):
        return None
    from perdure.plugins.sqlite.store import SqliteStore

    return SqliteStore(url, options)
