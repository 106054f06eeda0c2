"""The PostgreSQL store, for postgresql:// URLs and libpq's keyword strings."""

from perdure.journal.errors import StoreError
from perdure.journal.store import Store, StoreOptions
from perdure.plugins import address
from perdure.plugins.hookspecs import hookimpl


@hookimpl(trylast=True)
def perdure_open_store(url: str, options: StoreOptions) -> Store | None:
    kind, url = address.parse(url)
    if kind != "postgres":
        return None
    try:
        from perdure.plugins.postgres.database import PostgresDatabase
        from perdure.plugins.postgres.store import PostgresStore
    except ImportError as error:
        raise StoreError(
            f"PostgreSQL needs the postgres extra: pip install 'perdure[postgres]' ({error})"
        ) from error

    return PostgresStore(PostgresDatabase(url, options), options)
