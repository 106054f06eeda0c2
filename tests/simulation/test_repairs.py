"""Repairs at random points, under seeded faults. To repeat a failure, call `simulate(seed)`."""

from collections import Counter

import pytest
from simulation.repairing import simulate

# What the seeds must reach, or they prove little.
WANTED = {
    *(f"{name} {kind}" for name in ("order", "packer") for kind in ("retried", "rewound")),
    *(f"rewound after {kind}" for kind in ("completed", "failed", "terminated", "activity")),
    *("order skipped", "rewind refused"),
}


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(1, 17), id="slice"),
        pytest.param(range(100, 400), id="many", marks=[pytest.mark.deep]),
    ],
)
def test_g2_g6_hold_and_no_abandoned_result_reaches_the_new_run(seeds, caplog):
    caplog.set_level("CRITICAL", "perdure")
    assert WANTED - set(sum(map(simulate, seeds), Counter())) == set()
