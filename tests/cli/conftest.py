import shutil
import sys
from contextlib import contextmanager

import anyio
import anyio.from_thread
import pytest
from cli import shop


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def _filled_once(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "shop.db"
    anyio.run(shop.fill, path)
    return path


@pytest.fixture
def filled(_filled_once, tmp_path):
    """A stopped SQLite store with actors in every state."""
    return shutil.copy(_filled_once, tmp_path / "filled.db")


@pytest.fixture
def serving():
    """`with serving(app, store):` runs a worker on another thread."""

    @contextmanager
    def serve(app, store, **options):
        with (
            anyio.from_thread.start_blocking_portal() as portal,
            portal.wrap_async_context_manager(app.open(store, durability="process", **options)),
        ):
            yield

    return serve
