"""Virtual time: once nothing else can run, let one held step go on, or move the clock."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Final, NamedTuple, Protocol

import anyio
import anyio.lowlevel

from perdure.journal.errors import PerdureError
from perdure.journal.generics import T
from perdure.journal.time import SECOND
from perdure.runtime.backend import Flag
from perdure.runtime.current import current_activity

log = logging.getLogger("perdure")


# No event loop says portably whether a task is runnable, so count passes in which nothing happens.
_PASSES: Final = 3
_PASSES_BEFORE_SKIPPING: Final = 12
_STEPS_IN_AN_INSTANT: Final = 200
_NEVER: Final = 1000 * 365 * 86_400 * SECOND  # As `ctx.sleep(math.inf)` means it.
MOST_SKIPS: Final = 10_000


class Deadlock(PerdureError):
    """The test waits for something that cannot happen. The message says what each actor awaits."""


class Delay(NamedTuple):
    time: int
    steps: int  # How many other delayed steps may go first.


class Member(Protocol):
    """A client or worker."""

    def is_quiet(self) -> bool: ...
    def next_alarm(self) -> int | None: ...
    def ring(self) -> None: ...
    def ring_idle(self) -> bool: ...


@dataclass(eq=False)
class _Caller:
    """The test, where it waits for an actor, or for the clock to reach `until`."""

    until: int | None
    done: Flag
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    skips: int = 0
    error: Exception | None = None


@dataclass(eq=False)
class _Attempt:
    label: str
    patience: float = 0  # Real seconds for which the clock will still wait.
    virtual_waits: int = 0


_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("perdure_attempt", default=None)


@dataclass(eq=False)
class Conductor:
    now: int
    _patience: float
    _skip_time: bool
    _describe: Callable[[], str]
    members: dict[Member, None] = field(default_factory=dict)
    failure: Exception | None = None
    _delayed: list[tuple[int, int, int, Callable[[], object]]] = field(default_factory=list)
    _order: Iterator[int] = field(default_factory=count)
    _released: int = 0
    _callers: dict[_Caller, None] = field(default_factory=dict)
    _attempts: dict[_Attempt, None] = field(default_factory=dict)
    _changes: int = 0
    _wakeup: anyio.Event | None = None

    # Called by nodes, activities and the test

    def stir(self) -> None:
        """Record that something has happened, so the simulation is not yet idle."""
        self._changes += 1
        if self._wakeup is not None:
            self._wakeup.set()

    def later(self, delay: Delay, callback: Callable[[], object]) -> None:
        """Call back after the delay, or sooner if it would take `advance` past its goal."""
        rank = self._released + delay.steps
        heappush(self._delayed, (self.now + delay.time, rank, next(self._order), callback))
        self.stir()

    async def hold(self, delay: Delay | None) -> None:
        if delay is not None:
            released = anyio.Event()
            self.later(delay, released.set)
            with self.waiting_virtually():
                await released.wait()

    @contextmanager
    def waiting_virtually(self) -> Iterator[None]:
        """If the caller is an activity, let the clock move while it is in this block."""
        attempt = _ATTEMPT.get() or _Attempt("")
        attempt.virtual_waits += 1
        self.stir()
        try:
            yield
        finally:
            attempt.virtual_waits -= 1
            self.stir()

    async def run_attempt(self, activity: Callable[[], Awaitable[T]]) -> T:
        """Run an activity's attempt, and stop the clock meanwhile."""
        context = current_activity()
        attempt = _Attempt(f"activity {context.name} of actor {context.actor_id!r}", self._patience)
        with self.waiting_virtually():  # A step's thread takes the place of the attempt around it.
            token, self._attempts[attempt] = _ATTEMPT.set(attempt), None
            try:
                return await activity()
            finally:
                del self._attempts[attempt]
                _ATTEMPT.reset(token)

    async def wait(self, done: Flag, until: int | None = None) -> None:
        """Wait for the event. With `until`, it is set when that time has come and all is still."""
        if self.failure is not None:
            raise self.failure
        if until is None and _ATTEMPT.get() is not None:
            with self.waiting_virtually():
                await done.wait()
            return
        caller = _Caller(until, done)
        self._callers[caller] = None
        try:
            with self.waiting_virtually(), caller.scope:
                await done.wait()
        finally:
            self._callers.pop(caller, None)
        if caller.error is not None:
            raise caller.error

    def fail(self, error: Exception) -> None:
        """End the simulation: every present and future wait raises this error."""
        self.failure = self.failure or error
        for caller in list(self._callers):
            self._raise_in(caller, error)

    # The loop

    async def run(self) -> None:
        while True:
            await self._until_idle(_PASSES)
            if working := [a for a in self._attempts if not a.virtual_waits and a.patience > 0]:
                await self._wait_for(working)
            elif not self._step():
                await self._skip_or_deadlock()

    async def _until_idle(self, passes: int) -> None:
        still = 0
        while still < passes:
            changes = self._changes
            await anyio.lowlevel.checkpoint()
            quiet = changes == self._changes and all(member.is_quiet() for member in self.members)
            still = still + 1 if quiet else 0

    async def _wait_for_change(self, seconds: float | None) -> bool:
        """Wait up to `seconds` of real time for something to happen, and say whether it did."""
        changes, self._wakeup = self._changes, anyio.Event()
        with anyio.move_on_after(seconds):
            await self._wakeup.wait()
        self._wakeup = None
        return changes != self._changes

    def _step(self) -> bool:
        """Do the next thing that is due, or that an `advance` or a held step is waiting for."""
        alarm, held = self._next_alarm(), self._delayed[0][0] if self._delayed else None
        goal = _earliest(*(caller.until for caller in self._callers))
        moment = _earliest(alarm, held, goal)
        if moment is None or (moment > self.now and held is None and goal is None):
            return False
        self.now = max(self.now, moment)
        if moment == alarm:
            for member in self.members:
                member.ring()
        elif held is not None:
            self._release()
        elif not any([member.ring_idle() for member in self.members]):  # noqa: C419
            caller = next(caller for caller in self._callers if caller.until == goal)
            del self._callers[caller]
            caller.done.set()
        return True

    def _release(self) -> None:
        self._released += 1
        heappop(self._delayed)[-1]()
        # Move the clock now and then, or a test that polls would keep it at one instant for ever.
        if self._released % _STEPS_IN_AN_INSTANT == 0:
            goals = (caller.until for caller in self._callers)
            if later := [time for time, *_ in self._delayed if time > self.now]:
                self.now = max(self.now, _earliest(*later, *goals, self._next_alarm()) or 0)

    async def _skip_or_deadlock(self) -> None:
        """Nothing is due. If the test waits, skip to the next alarm or raise `Deadlock` in it."""
        if not self._callers:
            await self._wait_for_change(None)
            return
        changes = self._changes
        await self._until_idle(_PASSES_BEFORE_SKIPPING)
        if changes != self._changes:
            return
        alarm = self._next_alarm()
        if alarm is not None and alarm > self.now + _NEVER:
            alarm = None
        if alarm is not None and self._skip_time:
            self._skip_to(alarm)
        elif any(not attempt.virtual_waits for attempt in self._attempts):
            await self._wait_for_change(None)
        elif not await self._wait_for_change(self._patience):  # Another task may yet do something.
            cause = "nothing is left to run" if alarm is None else "only rt.advance() moves time"
            for caller in list(self._callers):
                self._raise_in(caller, self._deadlock(f"this wait cannot end, because {cause}"))

    def _skip_to(self, alarm: int) -> None:
        for caller in list(self._callers):
            caller.skips += 1
            if caller.skips > MOST_SKIPS:
                problem = f"this wait has not ended after {MOST_SKIPS:,} timers"
                remedy = "If it needs more, call rt.advance() first"
                return self._raise_in(caller, self._deadlock(f"{problem}. {remedy}"))
        self.now = max(self.now, alarm)

    def _next_alarm(self) -> int | None:
        return _earliest(*(member.next_alarm() for member in self.members))

    async def _wait_for(self, attempts: list[_Attempt]) -> None:
        began = anyio.current_time()
        await self._wait_for_change(min(attempt.patience for attempt in attempts))
        waited = anyio.current_time() - began
        for attempt in attempts:
            attempt.patience -= waited
            if attempt.patience <= 0 and attempt in self._attempts:
                log.warning(
                    "%s has run for %g s of real time, so virtual time goes on without it. "
                    "Mock it, raise patience=, or have it await perdure.testing.sleep(...)",
                    *(attempt.label, self._patience),
                )

    def _deadlock(self, problem: str) -> Deadlock:
        return Deadlock(f"{problem}.\n{self._describe()}".rstrip())

    def _raise_in(self, caller: _Caller, error: Exception) -> None:
        del self._callers[caller]
        caller.error = error
        caller.scope.cancel()


def _earliest(*moments: int | None) -> int | None:
    return min((moment for moment in moments if moment is not None), default=None)
