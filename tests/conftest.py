import pytest
from postgres_server import postgres


@pytest.fixture(scope="session")
def postgres_server():
    """One for each test process, so that restarting it disturbs no other."""
    with postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.fresh_store() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """Where no store is yet."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres_url")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
