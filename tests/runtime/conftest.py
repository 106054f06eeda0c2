from contextlib import ExitStack, closing

import pytest
from runtime.hand_cranked import Machine


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def start(tmp_path):
    """Starts a worker on the test's one store, at the time that the last had reached."""
    machines = []
    with ExitStack() as stack:

        def start(app, **options):
            time = machines[-1].env.time if machines else 1_700_000_000_000_000
            machine = Machine(app, str(tmp_path / "store.db"), time, **options)
            machines.append(stack.enter_context(closing(machine)))
            return machine

        yield start
