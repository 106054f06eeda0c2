import shutil

import pytest
from format import frozen
from postgres_server import schema_of


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def old(store_url, request):
    """A copy of the frozen store."""
    if "://" not in store_url:
        return shutil.copy(frozen.SQLITE, store_url)
    dump = frozen.DUMP.read_text().replace(frozen.SCHEMA, schema_of(store_url))
    request.getfixturevalue("postgres_server").sql(dump)
    return store_url
