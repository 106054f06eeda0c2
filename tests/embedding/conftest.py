import pytest


@pytest.fixture(
    params=["asyncio", "trio", ("asyncio", {"use_uvloop": True})], ids=["asyncio", "trio", "uvloop"]
)
def anyio_backend(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"
