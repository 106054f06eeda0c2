"""The events of the turn in progress, and the size of the incarnation's journal so far."""

from typing import Final

from perdure.journal.events import Event

_HEADER: Final = 64  # About what an event takes besides its payload.


class Tape:
    __slots__ = ("fresh", "count", "size", "_measured")

    def __init__(self, count: int = 0, size: int = 0) -> None:
        self.fresh: list[Event] = []
        self.count = count
        self.size = size
        self._measured = 0

    def measure(self) -> tuple[int, int]:
        """Events and bytes, fresh ones included."""
        for event in self.fresh[self._measured :]:
            self.size += len(event[7]) + _HEADER
        self.count += len(self.fresh) - self._measured
        self._measured = len(self.fresh)
        return self.count, self.size

    def drain(self) -> list[Event]:
        self.measure()
        fresh, self.fresh, self._measured = self.fresh, [], 0
        return fresh
