"""The simulation's first seeds as separate tests, for a mutant to run those that reach it."""

import pytest
from simulation.runner import simulate


@pytest.mark.parametrize("seed", range(1, 21))
def test_seed(seed):
    simulate(seed)
