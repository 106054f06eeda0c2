"""A worker's lease, renewed on the store's thread so that a blocked host loop keeps it."""

import ctypes
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from perdure.engine.mistakes import Interrupt
from perdure.journal.errors import StoreError
from perdure.journal.notices import Receipt
from perdure.journal.store import LocalStore, Store, Unfinished
from perdure.journal.time import SECOND
from perdure.journal.writes import Beat, Write

log = logging.getLogger("perdure")

_EXTENDED_LEASES = 6  # By default, enough to make as many operations as an actor may.


class StuckStep(Interrupt):
    """One step of an actor has run for longer than the lease."""


class Heartbeat(NamedTuple):
    worker: str
    receipt: Receipt | None  # None if it is unknown whether the beat was stored.


class Lease:
    def __init__(self, store: Store, length: int, load: Callable[[], int]) -> None:
        self.length = length
        self.id = ""  # The worker's id, under which its commits are made.
        self.held = False
        self.alone = True  # Whether the last beat found no other worker.
        self.beats: deque[Heartbeat] = deque()  # Those that the worker has yet to handle.
        self.step: object = None  # Changes whenever the actors make progress; None between steps.
        self.stepping = threading.Lock()  # Held to end a round of steps, or to interrupt one.
        self._beating = threading.Lock()
        self._is_put_off = False  # No beat is made, as an unfinished commit must come first.
        self._store = store
        self._load = load
        self._period = min(length / SECOND / 4, 1)
        self._due = time.monotonic() + self._period
        self._renewed = time.monotonic()
        self._seen_step: object = None
        self._extended: object = None
        self._stuck_for = 0.0
        self._loop_thread = threading.get_ident()

    def extend_step(self) -> None:
        """Let the current step run for several leases."""
        self._extended = self.step

    def take_beats(self) -> list[Heartbeat]:
        return [self.beats.popleft() for _ in range(len(self.beats))]

    def commit(self, earlier: list[Heartbeat], writes: Sequence[Write[Any]]) -> Receipt:
        """Commit, first moving the beats so far to `earlier`, to be handled before the receipt."""
        earlier += self.take_beats()
        receipt = self._store.commit(self.id or None, writes)
        if not self.held:  # Joining has looked at the others' leases, as a beat does.
            self._renewed = time.monotonic()
            self._due = self._renewed + self._period
        return receipt

    def has_lapsed(self) -> bool:
        return (time.monotonic() - self._renewed) * SECOND > self.length

    def commit_now(
        self, store: LocalStore, earlier: list[Heartbeat], writes: Sequence[Write[Any]]
    ) -> Receipt | None:
        """As `commit`, on the event loop. None during a beat, as their order would be unknown."""
        if not self._beating.acquire(False):
            return None
        try:
            if self.beats:
                earlier += self.take_beats()
            return store.commit_now(self.id or None, writes)
        except Unfinished as unfinished:
            self._is_put_off = True
            raise Unfinished(partial(self._finish, unfinished.finish)) from None
        finally:
            self._beating.release()

    def _finish(self, finish: Callable[[], Receipt]) -> Receipt:
        self._is_put_off = False
        return finish()

    def beat_if_due(self, now: float) -> Heartbeat | None:
        if now < self._due or self._is_put_off:
            return None
        try:
            return None if self._is_stuck() else self.beat()
        finally:  # Counted from the end: after an outage, other workers need a period to renew in.
            self._due = time.monotonic() + (0 if self._is_put_off else self._period)

    def beat(self) -> Heartbeat | None:
        """Renew the lease. Returns the heartbeat that this left for the worker to handle."""
        id = self.id
        if not self.held:
            return None
        with self._beating:
            if self._is_put_off:
                return None
            try:
                receipt = self._store.commit(id, [Beat(self.length, self._load())])
                self._renewed = time.monotonic()
                [workers] = receipt.outcomes
                self.alone = isinstance(workers, list) and len(workers) == 1
            except StoreError as error:  # An outage shows in the worker's own commits.
                if not error.uncertain:
                    return None
                receipt = None
            self.beats.append(beat := Heartbeat(id, receipt))
        return beat

    def _is_stuck(self) -> bool:
        """Interrupt a step that has outlasted the lease. While it lasts, there are no beats."""
        with self.stepping:
            step = self.step
            # Counted in beats, so that time while the process is suspended does not count.
            same = step is not None and step == self._seen_step
            self._seen_step, self._stuck_for = step, (self._stuck_for + self._period) * same
            leases = _EXTENDED_LEASES if step is self._extended else 1
            if self._stuck_for * SECOND < leases * self.length:
                return False
            thread = ctypes.c_ulong(self._loop_thread)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(StuckStep))
            return True
