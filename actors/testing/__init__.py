"""Testing actors: virtual time, replay of recorded histories, and seeded exploration."""

from perdure.testing.cluster import sleep
from perdure.testing.conductor import Deadlock
from perdure.testing.exploration import ScenarioFailed, explore
from perdure.testing.histories import load_history, replay, save_history
from perdure.testing.virtual import StallWarning, VirtualRuntime, open

__all__ = [
    "Deadlock",
    "ScenarioFailed",
    "StallWarning",
    "VirtualRuntime",
    "explore",
    "load_history",
    "open",
    "replay",
    "save_history",
    "sleep",
]
