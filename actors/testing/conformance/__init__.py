"""The store contract as a pytest suite, for the author of a store plugin.

    from perdure.testing.conformance import StoreConformance

    class TestMyStore(StoreConformance):
        @pytest.fixture
        def open_store(self, tmp_path):
            return lambda name, options: MyStore(tmp_path / name, options)

Within a test, each name stands for one store, which starts empty and is opened several times at
once, as several processes would open it. The suite closes what it opens, and drives time through
`options.clock`.
"""

from collections.abc import Iterator

import pytest

_PARTS = (
    "asks",
    "claims",
    "endings",
    "flow",
    "jobs",
    "leases",
    "messages",
    "offers",
    "progress",
    "repairs",
    "rig",
    "turns",
    "upkeep",
)
pytest.register_assert_rewrite(*(f"{__name__}.{part}" for part in _PARTS))

from perdure.testing.conformance.asks import Asks  # noqa: E402
from perdure.testing.conformance.claims import Claims  # noqa: E402
from perdure.testing.conformance.endings import Endings  # noqa: E402
from perdure.testing.conformance.flow import Flow  # noqa: E402
from perdure.testing.conformance.jobs import Jobs  # noqa: E402
from perdure.testing.conformance.leases import Leases  # noqa: E402
from perdure.testing.conformance.messages import Messages  # noqa: E402
from perdure.testing.conformance.offers import Offers  # noqa: E402
from perdure.testing.conformance.progress import Streams  # noqa: E402
from perdure.testing.conformance.repairs import Repairs  # noqa: E402
from perdure.testing.conformance.rig import Opener, Rig  # noqa: E402
from perdure.testing.conformance.turns import Turns  # noqa: E402
from perdure.testing.conformance.upkeep import Upkeep  # noqa: E402

__all__ = ["Opener", "StoreConformance"]


class StoreConformance(
    Messages, Asks, Turns, Endings, Jobs, Claims, Flow, Streams, Repairs, Leases, Offers, Upkeep
):
    """Subclass it, and give it the fixture `open_store`, which returns an `Opener`."""

    @pytest.fixture
    def rig(self, open_store: Opener) -> Iterator[Rig]:
        rig = Rig(open_store)
        try:
            yield rig
            assert rig.store.check() == []
        finally:
            rig.close()
