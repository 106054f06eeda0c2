"""Time, chance and threads: all that the test kit replaces to make a runtime repeatable."""

import logging
import os
import queue
import random
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from hashlib import blake2b
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Final, TypeAlias

import anyio

from perdure.definitions.importing import refuse_opening_on_import
from perdure.journal.generics import T
from perdure.journal.time import CLOCK_STEP, SECOND
from perdure.runtime.backend import Backend, Flag
from perdure.runtime.thread_pool import Call, ThreadPool

# Its time, a tie-breaker, its callback (None once spent), and whether it was set by `after`.
Alarm: TypeAlias = list[Any]
_Calls: TypeAlias = "queue.SimpleQueue[Callable[[], None] | None]"

_MOST_READERS: Final = 8

log = logging.getLogger("perdure")


class Environment:
    store_clock: Callable[[], int] | None = None  # With None, the store uses its own clock.

    def __init__(self) -> None:
        refuse_opening_on_import()
        self.backend = Backend()
        self._offset, self._secret = 0, os.urandom(32)
        self._epoch: int | None = None  # `now()` less the monotonic clock, when last compared.
        self._alarms: list[Alarm] = []
        self._cancelled = 0
        self._order = count()
        self._sleep: anyio.CancelScope | None = None
        self.thread_pool = ThreadPool(self.backend)
        self._reads = self._readers = 0  # Those awaited or given up, and the threads for them.
        # Looked up in the module, because gevent may patch it after this one is imported.
        self._write_calls: _Calls = queue.SimpleQueue()
        self._read_calls: _Calls = queue.SimpleQueue()

    # Chance

    def token(self) -> str:
        return blake2b(b"%b%d" % (self._secret, next(self._order)), digest_size=16).hexdigest()

    def seed_for(self, id: str) -> str:
        """The seed of a new actor."""
        return self.token()

    def random(self) -> float:
        return random.random()

    # Time

    def now(self) -> int:
        """The store's clock, as well as it is known here."""
        return time.time_ns() // 1000 + self._offset

    def observe(self, asked: int, answer: int) -> None:
        """Correct `now()`, given that the store's clock read `answer` between `asked` and now."""
        if answer < asked:
            self._offset += answer - asked
        elif (ahead := answer - self.now()) > 0:
            self._offset += ahead

    def elapsed(self) -> int:
        """Monotonic time, in microseconds."""
        return time.monotonic_ns() // 1000

    def _follow_steps(self) -> None:
        """If the clock has been set, keep the delays of `after` as long as they were."""
        epoch = self.now() - self.elapsed()
        step, self._epoch = 0 if self._epoch is None else epoch - self._epoch, epoch
        if abs(step) > CLOCK_STEP:
            log.warning("the clock stepped by %+.1f s", step / SECOND)
            for alarm in self._alarms:
                alarm[0] += step * alarm[3]
            heapify(self._alarms)

    def after(self, delay: int, callback: Callable[[], object]) -> Alarm:
        """Call back once this much time has passed, even if the clock is set meanwhile."""
        self._follow_steps()
        alarm = self.at(self.now() + delay, callback)
        alarm[3] = True
        return alarm

    def is_overdue(self, alarm: Alarm) -> bool:
        self._follow_steps()
        return bool(alarm[0] < self.now())

    def at(self, moment: int, callback: Callable[[], object]) -> Alarm:
        alarm = [moment, next(self._order), callback, False]
        heappush(self._alarms, alarm)
        if self._alarms[0] is alarm and self._sleep is not None:
            self._sleep.deadline = anyio.current_time() + self._until(moment)
        return alarm

    def cancel(self, alarm: Alarm | None) -> None:
        if alarm is not None and alarm[2] is not None:
            alarm[2] = None
            self._cancelled += 1
            if self._cancelled > len(self._alarms) // 2 + 64:
                self._alarms[:] = [alarm for alarm in self._alarms if alarm[2] is not None]
                heapify(self._alarms)
                self._cancelled = 0

    def next_alarm(self) -> int | None:
        alarms = self._alarms
        while alarms and alarms[0][2] is None:
            heappop(alarms)
            self._cancelled -= 1
        return alarms[0][0] if alarms else None

    def ring(self) -> None:
        """Call back every alarm that is due."""
        self._follow_steps()
        now = self.now()
        while (moment := self.next_alarm()) is not None and moment <= now:
            alarm = heappop(self._alarms)
            callback, alarm[2] = alarm[2], None
            callback()

    async def keep_time(self) -> None:
        while True:
            self.ring()
            with anyio.move_on_after(self._until(self.next_alarm())) as self._sleep:
                await anyio.sleep_forever()
            self._sleep = None
            await self.backend.let_others_run()  # What a blocked loop has left goes first.

    async def rest(self, duration: int) -> None:
        """Wait between rounds of upkeep. Virtual time may skip past the end of the wait."""
        rested = anyio.Event()
        self.after(duration, rested.set)
        await rested.wait()

    def wait(self, answer: Flag) -> Awaitable[object]:
        """A caller waits for an actor. Virtual time skips ahead meanwhile."""
        return answer.wait()

    def _until(self, moment: int | None) -> float:
        # At most a second, as the wall clock can jump. At least a millisecond, or uvloop spins.
        return 1 if moment is None else min(1, max(0.001, (moment - self.now()) / SECOND))

    # Threads

    async def read(self, function: Callable[[], T]) -> T:
        """Run `function` on a reading thread, unless the caller is cancelled before it begins.

        anyio's threads share a thread-local, which makes them fail side by side if gevent has
        turned threads into greenlets since anyio was imported.
        """
        call = Call(partial(copy_context().run, function), self.backend)
        if self._readers <= self._reads and self._readers < _MOST_READERS:
            _start_thread("perdure-reader", self._read_calls, lambda: None)
            self._readers += 1
        self._reads += 1
        self._read_calls.put(call.run)
        try:
            return await call.outcome()
        finally:
            call.function = None
            if call.done.is_set():  # A read that was given up may keep its thread for any time.
                self._reads -= 1

    def in_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        return self.thread_pool.run(function)

    def on_loop(self, attempt: Awaitable[T]) -> Awaitable[T]:
        """The rest of an activity's attempt that began `in_thread`."""
        return attempt

    def start_store_thread(self, between_writes: Callable[[], float | None]) -> None:
        """Start the one thread that writes. `between_writes` says how soon to call it again."""
        _start_thread("perdure-store", self._write_calls, between_writes)

    def stop_store_threads(self) -> None:
        self._write_calls.put(None)
        while self._readers:
            self._readers -= 1
            self._read_calls.put(None)

    async def write(self, function: Callable[[], T]) -> T:
        """Run `function` on the store's thread, even if the caller is cancelled meanwhile."""
        call = Call(function, self.backend)
        self._write_calls.put(call.run)
        return await call.outcome()

    def post_to_store_thread(self, callback: Callable[[], None]) -> None:
        """From any thread. It is never called if that thread has been stopped."""
        self._write_calls.put(callback)


def _start_thread(name: str, calls: _Calls, between: Callable[[], float | None]) -> None:
    """It runs the calls until it meets None. `between` says how soon to call `between` again."""

    def serve() -> None:
        while True:
            try:
                call = calls.get(timeout=between())
            except queue.Empty:
                continue
            if call is None:
                return
            call()
            del call  # Free its payloads before waiting for the next.

    threading.Thread(target=serve, name=name, daemon=True).start()
