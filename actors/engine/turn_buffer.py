"""The events of the turn in progress, and the size of the incarnation's journal so far."""

from typing import Final

from perdure.journal.events import Event

_HEADER: Final = 64  # About what an event takes besides its payload.


class TurnBuffer:
    __slots__ = ("fresh", "urgent", "count", "size", "_measured")

    def __init__(self, count: int = 0, size: int = 0) -> None:
        self.fresh: list[Event] = []
        self.urgent = False  # Something outside the actor waits for `fresh` to be committed.
        self.count = count
        self.size = size
        self._measured = 0

    def account(self, events: list[Event]) -> None:
        size = self.size + _HEADER * len(events)
        for event in events:
            size += len(event.payload)
        self.count, self.size = self.count + len(events), size

    def measure(self) -> tuple[int, int]:
        """Events and bytes, fresh ones included."""
        self.account(self.fresh[self._measured :])
        self._measured = len(self.fresh)
        return self.count, self.size

    def drain(self) -> list[Event]:
        fresh = self.fresh
        if fresh:
            self.account(fresh[self._measured :] if self._measured else fresh)
            self.fresh, self._measured, self.urgent = [], 0, False
        return fresh
