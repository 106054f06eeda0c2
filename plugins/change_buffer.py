"""Collecting hints on one thread, for another to pass on."""

import threading
from typing import Final

from perdure.journal.hints import Changes

_MOST_TOPICS: Final = 50_000  # More than this become "anything".


class ChangeBuffer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._topics: set[int] = set()
        self._anything = False

    def __bool__(self) -> bool:
        return self._anything or bool(self._topics)

    def add(self, changes: Changes) -> None:
        with self._lock:
            if isinstance(changes, bool):
                self._anything |= changes
            elif len(self._topics) > _MOST_TOPICS:
                self._anything = True
            else:
                self._topics.update(changes)

    def take(self) -> Changes:
        with self._lock:
            changes: Changes = self._anything or self._topics
            self._topics, self._anything = set(), False
        return changes
