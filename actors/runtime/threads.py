"""The threads of plain `def` activities: how many may compute at once, and how many may hang.

The event loop and the store's thread give up the GIL at every system call and SQL statement, and
win it back only after each computing thread has had a turn. So while two threads compute, more
would slow every commit and finish no sooner, and they wait before they call their function.
"""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

from perdure.journal.generics import T
from perdure.runtime.environment import Environment
from perdure.runtime.running import NeverBegan, Running

log = logging.getLogger("perdure")

MOST_ABANDONED: Final = 100
_MANY_ABANDONED: Final = 80  # The rest of the most are kept for activities that have not hung.
_MOST_COMPUTING: Final = 2
# In seconds:
_TURN: Final = 0.002  # To use so much CPU between two looks is to compute. A whole turn is 5 ms.
_REMEMBERED: Final = 0.04  # How long a thread that computed counts as computing.
_RECHECK: Final = 0.02


@dataclass(slots=True, eq=False)
class _Thread:
    activity: str
    id: int = 0  # The kernel's.
    cpu: float = 0  # Seconds used, at the last look.
    computing_until: float = 0


class Threads:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._awaited = 0
        self._begun: set[_Thread] = set()  # Those that are in their function.
        self._abandoned: set[_Thread] = set()  # Of those, the ones that nothing waits for.
        self._warned = False
        self._lock = threading.Lock()  # For `_queues`.
        self._queues: dict[str, deque[threading.Event]] = {}  # Of waiting threads, by activity.
        self._looked = 0.0
        self._computing: list[_Thread] = []
        self._began: dict[str, float] = {}  # When each activity last did.
        self._harmless: set[str] = set()  # Tried while others computed, and not seen to compute.
        self._tried = 0.0  # When an activity was last added to those.

    # On the event loop

    def usable(self, slots: int) -> int:
        """How many of the slots to fill, given that any job's thread may be abandoned too."""
        if not self._abandoned:
            return slots
        return min(slots, max(slots, MOST_ABANDONED) - min(len(self._abandoned), _MANY_ABANDONED))

    def refusal(self, activity: str) -> str | None:
        """Why the activity gets no thread now."""
        if (count := len(self._abandoned)) < _MANY_ABANDONED:
            self._warned &= count > _MANY_ABANDONED // 2
            return None
        hung = {thread.activity for thread in self._abandoned.copy()}
        if activity not in hung and count + self._awaited < MOST_ABANDONED:
            return None
        reason = (
            f"{count} abandoned threads are still running {', '.join(sorted(hung))}, and a worker "
            f"allows at most {MOST_ABANDONED}, so {activity} waits until some end. A timeout "
            "cannot stop a thread: give the call that hangs its own timeout, or use process=True"
        )
        if not self._warned:
            self._warned = True
            log.error("%s", reason)
        return reason

    async def run(self, running: Running, activity: str, function: Callable[[], T]) -> T:
        thread = _Thread(activity)
        self._awaited += 1
        try:
            return await self._env.in_thread(partial(self._run, thread, running, function))
        finally:
            self._awaited -= 1
            if thread in self._begun:
                self._abandoned.add(thread)
                if thread not in self._begun:  # It ended between the two lines above.
                    self._abandoned.discard(thread)

    # In the attempt's thread

    def _run(self, thread: _Thread, running: Running, function: Callable[[], T]) -> T:
        activity = thread.activity
        if self._queues.get(activity) or self._must_wait(activity):
            self._wait(activity, running)
        thread.id = threading.get_native_id()
        if self._begun:  # A lone thread spares the system call. One look may then misjudge it.
            thread.cpu = time.thread_time()
        self._began[activity] = time.monotonic()
        self._begun.add(thread)
        try:
            if running.cancelled:
                raise NeverBegan
            return function()
        finally:
            self._begun.discard(thread)
            self._abandoned.discard(thread)

    def _wait(self, activity: str, running: Running) -> None:
        """Only the first of each queue keeps looking, so that waiting adds little contention."""
        woken = threading.Event()
        running.waiting, running.on_cancel = True, woken.set
        with self._lock:
            queue = self._queues.setdefault(activity, deque())
            queue.append(woken)
        while not running.cancelled:
            is_first = queue[0] is woken
            if is_first and not self._must_wait(activity):
                break
            woken.wait(_RECHECK if is_first else None)
            woken.clear()
        with self._lock:
            queue.remove(woken)
            if queue:
                queue[0].set()
        running.waited_until, running.waiting = self._env.elapsed(), False

    def _must_wait(self, activity: str) -> bool:
        if len(self._begun) < _MOST_COMPUTING or sys.platform != "linux":
            return False
        now = time.monotonic()
        computing = self._look(now)
        if len(computing) < _MOST_COMPUTING:
            return False
        if activity in computing:  # Ever more slowly, but it starts: the others may depend on it.
            too_soon = now - self._began[activity] < 2 ** len(computing)
        elif activity in self._harmless:
            return False
        elif not (too_soon := now - self._tried < 1):  # It may only wait on I/O. Try one a second.
            self._tried = now
            self._harmless.add(activity)
        return too_soon and _is_gil_contended()

    def _look(self, now: float) -> list[str]:
        """The activity of each thread that is computing."""
        if now - self._looked >= _TURN:
            self._looked, threads = now, self._begun.copy()
            for thread in threads:
                with suppress(OSError):  # The thread has just ended.
                    before, thread.cpu = thread.cpu, _cpu_time(thread.id)
                    if thread.cpu - before >= _TURN:
                        thread.computing_until = now + _REMEMBERED
                        self._harmless.discard(thread.activity)
            self._computing = [thread for thread in threads if thread.computing_until > now]
        return [thread.activity for thread in self._computing if thread in self._begun]


def _cpu_time(thread_id: int) -> float:
    """Read Linux's clock for the thread. `pthread_getcpuclockid` can crash on one that ended."""
    return time.clock_gettime(~thread_id << 3 | 6)


def _is_gil_contended() -> bool:
    """It is not while the threads compute outside Python, as in NumPy, or have stopped."""
    for _ in range(3):
        began = time.monotonic()
        time.sleep(0.0001)
        if time.monotonic() - began >= _TURN:
            return True
    return False
