import subprocess
import sys

import pytest
from behaviour import mortal
from behaviour.harness import RARE, USUAL, Processes, Rig

import perdure


@pytest.fixture(params=[*USUAL, *(pytest.param(each, marks=pytest.mark.deep) for each in RARE)])
def setting(request):
    """A store, a backend, and whether actors are evicted all the time."""
    return request.param.split("-")


@pytest.fixture
def anyio_backend(setting):
    return setting[1]


@pytest.fixture
def store_url(setting, request, tmp_path):
    if setting[0] == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def rig(store_url, setting):
    return Rig(store_url, evicting="evicting" in setting)


@pytest.fixture
def app():
    return perdure.App()


@pytest.fixture(scope="session")
def forker():
    command = [sys.executable, mortal.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield it


@pytest.fixture
def processes(forker, store_url, anyio_backend, tmp_path):
    processes = Processes(forker, store_url, anyio_backend, tmp_path / "notes")
    yield processes
    processes.close()
