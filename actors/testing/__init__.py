"""Testing actors: virtual time, replay of recorded histories, and seeded exploration."""

from perdure.testing.histories import load_history, replay, save_history

__all__ = ["load_history", "replay", "save_history"]
