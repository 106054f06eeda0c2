from contextlib import ExitStack, closing

import pytest
from workers.fleet import Fleet


@pytest.fixture
def fleet_at(request, tmp_path):
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(Fleet(url, tmp_path, request.module)))


@pytest.fixture
def fleet(store_url, fleet_at):
    return fleet_at(store_url)


@pytest.fixture
def postgres_fleet(postgres_url, fleet_at):
    return fleet_at(postgres_url)
