import shutil
import subprocess
from pathlib import Path

import pytest
from format import frozen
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


@pytest.fixture
def old(store_url, request):
    """A copy of the frozen store."""
    if "://" not in store_url:
        return shutil.copy(frozen.SQLITE, store_url)
    dump = frozen.DUMP.read_text().replace(frozen.SCHEMA, schema_of(store_url))
    request.getfixturevalue("postgres_server").sql(dump)
    return store_url
