import shutil
import subprocess
from pathlib import Path

import pytest
from format import frozen, frozen_2
from postgres_server import schema_of

RELEASE = "927d0e7"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A directory from which `import perdure` gives the release that wrote format 1."""
    root = tmp_path_factory.mktemp("release")
    parts = {"actors": "", "journal": "journal/", "mailbox": "mailbox/", "plugins": "plugins/"}
    for folder, place in parts.items():
        command = ["git", "archive", f"--prefix=perdure/{place}", f"{RELEASE}:{folder}"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "-x"], input=archive, cwd=root, check=True)
    return root


@pytest.fixture
def anyio_backend():
    return "asyncio"


def restore(fixtures, store_url, request):
    if "://" not in store_url:
        return shutil.copy(fixtures.SQLITE, store_url)
    dump = fixtures.DUMP.read_text().replace(fixtures.SCHEMA, schema_of(store_url))
    request.getfixturevalue("postgres_server").sql(dump)
    return store_url


@pytest.fixture
def old(store_url, request):
    """A copy of the frozen store of format 1."""
    return restore(frozen, store_url, request)


@pytest.fixture
def second(store_url, request):
    """A copy of the frozen store of format 2."""
    return restore(frozen_2, store_url, request)
