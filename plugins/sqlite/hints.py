"""Telling other processes what was committed, through a ring of topics in shared memory.

The memory is the content of the write lock's file. Its first word counts the topics ever written.
"""

import mmap
import os
import threading
from typing import Final

from perdure.journal.hints import Changes
from perdure.plugins.change_buffer import ChangeBuffer

_SLOTS: Final = 1 << 14
_REACH: Final = _SLOTS // 2  # The most that is written or read at once, so the two cannot overlap.
_WRAP: Final = 1 << 32
_BYTES: Final = 4 * (1 + _SLOTS)


class HintRing:
    def __init__(self, path: str, writable: bool) -> None:
        """Raises `OSError` or `ValueError` if there is no ring at `path`, and none can be made."""
        flags = os.O_RDWR | os.O_APPEND if writable else os.O_RDONLY
        descriptor = os.open(path, flags | os.O_NOFOLLOW)
        try:
            if writable and os.fstat(descriptor).st_size < _BYTES:
                os.write(descriptor, bytes(_BYTES))  # A sparse file could fault on a full disk.
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self._memory = mmap.mmap(descriptor, _BYTES, access=access)
        finally:
            os.close(descriptor)
        self._words = memoryview(self._memory).cast("I")
        self._seen = self._words[0]
        self._heard = ChangeBuffer()
        self._lock = threading.Lock()

    def announce(self, changes: Changes) -> None:
        """After a commit, while the write lock is still held."""
        with self._lock:
            words = self._words
            if words[0] != self._seen:
                self._catch_up()
            count = self._seen
            if isinstance(changes, bool) or len(changes) > _REACH:
                count += _SLOTS  # Whoever has fallen so far behind takes anything to have changed.
            else:
                for each in changes:
                    words[1 + count % _SLOTS] = each
                    count += 1
            words[0] = self._seen = count % _WRAP

    def heard(self) -> Changes:
        """What others have announced since the last call."""
        with self._lock:
            if not self._memory.closed and self._words[0] != self._seen:
                self._catch_up()
        return bool(self._heard) and self._heard.take()

    def _catch_up(self) -> None:
        words, start = self._words, self._seen
        self._seen = words[0]
        count = min((self._seen - start) % _WRAP, _REACH)
        topics = {words[1 + each % _SLOTS] for each in range(start, start + count)}
        self._heard.add((words[0] - start) % _WRAP > _REACH or topics)

    def close(self) -> None:
        with self._lock:
            self._words.release()
            self._memory.close()
