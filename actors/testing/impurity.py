"""Exposing an actor's dependence on the real clock or on the `random` module."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Final
from unittest.mock import patch

from perdure.definitions.places import INSIDE_ACTOR

_CLOCKS: Final = {"time": 1, "monotonic": 1, "perf_counter": 1, "time_ns": 10**9}
_SHIFT: Final = 400 * 86_400 + 7 * 3600 + 1033  # Seconds that change every field of a date.
_REDRAWS: Final = 30


def stress(replay: Callable[[], None]) -> None:
    """Replay once, and again if the code read the clock or drew a number.

    A single replay soon after the recording could read the same second, or draw the same
    value by chance, and so hide a mismatch that a real restart would show.
    """
    state = random.getstate()
    with _shifted_clocks(0) as readings:
        replay()
    for _ in range(_REDRAWS if random.getstate() != state else 0):
        replay()
    if readings:
        with _shifted_clocks(_SHIFT):
            replay()


@contextmanager
def _shifted_clocks(shift: int) -> Iterator[list[None]]:
    """In actor code alone, each reading is `shift` further ahead than the last."""
    readings: list[None] = []

    def read(real: Callable[[], float], unit: int) -> float:
        if not INSIDE_ACTOR.get():
            return real()
        readings.append(None)
        return real() + len(readings) * shift * unit

    with ExitStack() as patches:
        for name, unit in _CLOCKS.items():
            patches.enter_context(
                patch.object(time, name, partial(read, getattr(time, name), unit))
            )
        yield readings
