import pytest
from database.rig import Rig, driven_by
from sqlalchemy.ext.asyncio import create_async_engine


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def postgres_rig(postgres_server):
    with postgres_server.fresh_database() as url:
        yield (rig := Rig(url))
        rig.engine.dispose()


@pytest.fixture
def sqlite_rig(tmp_path):
    yield (rig := Rig(f"sqlite:///{tmp_path}/shop.db"))
    rig.engine.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def rig(request):
    return request.getfixturevalue(f"{request.param}_rig")


@pytest.fixture(params=["aiosqlite", "asyncpg", "psycopg"])
async def async_rig(request):
    rig = request.getfixturevalue("sqlite_rig" if "sqlite" in request.param else "postgres_rig")
    rig.async_engine = create_async_engine(driven_by(request.param, rig.url))
    yield rig
    await rig.async_engine.dispose()
