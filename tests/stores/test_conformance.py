from contextlib import ExitStack
from functools import cache

import pytest
from postgres_server import pgbouncer

from perdure.plugins import postgres, sqlite
from perdure.testing.conformance import StoreConformance


class TestSqlite(StoreConformance):
    @pytest.fixture
    def open_store(self, tmp_path):
        return lambda name, options: sqlite.perdure_open_store(str(tmp_path / name), options)


class TestMemory(StoreConformance):
    @pytest.fixture
    def open_store(self):
        stores = {}

        def open_store(name, options):
            if name not in stores:
                stores[name] = sqlite.perdure_open_store(":memory:", options)
            return stores[name]

        return open_store


def opener(server):
    with ExitStack() as stack:
        url = cache(lambda name: stack.enter_context(server.fresh_store()))
        yield lambda name, options: postgres.perdure_open_store(url(name), options)


class TestPostgres(StoreConformance):
    @pytest.fixture
    def open_store(self, postgres_server):
        yield from opener(postgres_server)


@pytest.fixture(scope="module")
def pooler(postgres_server):
    with pgbouncer(postgres_server) as pooler:
        yield pooler


@pytest.mark.deep
class TestPgBouncer(StoreConformance):
    test_a_commit_is_hinted_to_others = None  # Nothing can listen through a pooler.

    @pytest.fixture
    def open_store(self, pooler):
        yield from opener(pooler)
