"""When a commit may skip the hop to the store's thread.

On a fast local disk the hop takes a quarter of a small commit's time, and far more while the event
loop is busy, because the thread has to win the GIL back after every statement.
"""

import math
from collections.abc import Sequence
from typing import Any, Final

from perdure.journal.progress import Items, Progress, SaveStep
from perdure.journal.time import SECOND
from perdure.journal.writes import Finish, Forget, Poll, Release, Send, Spawn, Turn, Write

_MOST_WRITES: Final = 17
_MOST_BYTES: Final = 128 << 10
_SLOW: Final = 1500  # Microseconds. A few in a row mean a slow disk; one is just a checkpoint.
_VERY_SLOW: Final = 20_000
_MOST_SLOW: Final = 3


class InlineCommitPolicy:
    """Allows small commits on the event loop, for as long as they hold it up only briefly."""

    __slots__ = ("_slow_commits", "_paused_until")

    def __init__(self) -> None:
        self._slow_commits = self._paused_until = 0

    def allows(self, writes: Sequence[Write[Any]], now: int) -> bool:
        if now < self._paused_until or len(writes) > _MOST_WRITES:
            return False
        size = 0.0
        for write in writes:
            size += len(write.chunk) if type(write) is Turn else _size(write)
        return size <= _MOST_BYTES

    def took(self, began: int, now: int, finished: bool = True) -> None:
        took = now - began
        self._slow_commits = self._slow_commits + 1 if took > _SLOW or not finished else 0
        if self._slow_commits >= _MOST_SLOW or took > _VERY_SLOW:
            self._paused_until = now + max(SECOND, 100 * took)


def _size(write: Write[Any]) -> float:
    if type(write) is Poll:
        return math.inf if write.seeks_jobs else 0
    if type(write) is Send:
        return sum([len(body) for _, body in write.parts])
    if type(write) is Spawn:
        return len(write.chunk) + (0 if write.send is None else _size(write.send))
    if type(write) is Progress:
        bodies = [
            len(e.body) if isinstance(e, Items | SaveStep) else math.inf for e in write.entries
        ]
        return sum(bodies)
    if type(write) is Finish:
        return len(write.body)
    return 0 if type(write) is Forget or type(write) is Release else math.inf
