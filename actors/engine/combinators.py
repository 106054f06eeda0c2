"""`race` and `gather`. Branches open in the order listed, and are cancelled in that order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from perdure.engine.op import Effect, Operation, T_co
from perdure.engine.reads import Listener, ReadMany
from perdure.journal import events
from perdure.journal.errors import Cancelled, UsageError
from perdure.mailbox.groups import Group

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation


class Combinator(Effect[T_co]):
    __slots__ = ("_branches", "_next", "_running", "_stopping", "_error")

    def __init__(self, engine: Incarnation, branches: Sequence[Operation[Any]]) -> None:
        self.engine = engine
        self.used = True
        self._branches = branches
        self._next = 0  # The first branch not yet opened.
        self._running: dict[Operation[Any], int] = {}
        self._stopping = False
        self._error: BaseException | None = None  # To complete with, once all branches stop.

    def holds_read(self) -> bool:
        return any(branch.holds_read() for branch in self._branches)

    def _adopt(self, branch: Operation[Any], index: int) -> None:
        branch.waiter = self
        self._running[branch] = index

    def resume(self, op: Operation[Any], value: Any, error: BaseException | None) -> None:
        index = self._running.pop(op)
        if not self._stopping:
            return self._finished(index, value, error)
        self.engine.report_unawaited(error)
        if self._error is not None and not self._running:
            self.complete(None, self._error)

    def _finished(self, index: int, value: Any, error: BaseException | None) -> None:
        raise NotImplementedError

    def _stop_branches(self, timed_out: bool) -> bool:
        """Cancel every branch, and say whether all are gone already."""
        if not self._stopping:
            self._stopping = True
            self.discard()
            for branch in list(self._running):
                if branch.stop(timed_out):
                    del self._running[branch]
        return not self._running

    def stop(self, timed_out: bool) -> bool:
        if self._stop_branches(timed_out):
            return True
        self._error = self._error or Cancelled()
        return False

    def discard(self) -> None:
        for branch in self._branches[self._next :]:
            branch.discard()
        self._branches, self._next = (), 0  # Break the reference cycle with the branches.


class Race(Combinator[T_co]):
    __slots__ = ()

    def open(self) -> None:
        engine = self.engine
        engine.ops = self.number = engine.ops + 1
        engine.races += 1
        while self._next < len(self._branches):
            branch = self._branches[self._next]
            self._adopt(branch, self._next)
            self._next += 1
            branch.enter_race()
            branch.open()

    def _finished(self, index: int, value: Any, error: BaseException | None) -> None:
        self.engine.record(events.WON, self.number, "", index)
        self._stop_branches(self.engine.by_timer)
        self.complete((index, value), error)

    def _stop_branches(self, timed_out: bool) -> bool:
        self.engine.races -= not self._stopping
        return super()._stop_branches(timed_out)


class Gather(Combinator[T_co]):
    """Bare reads are set aside, and open as one group when every other branch has finished."""

    __slots__ = ("_results", "_reads", "_limit", "_keep_errors", "_left", "_advancing")

    def __init__(
        self, engine: Incarnation, branches: Sequence[Operation[Any]], keep_errors: bool, limit: int
    ) -> None:
        super().__init__(engine, branches)
        self._results: list[Any] = [None] * len(branches)
        self._reads: list[int] = []
        self._limit = limit
        self._keep_errors = keep_errors
        self._left = len(branches)
        self._advancing = True
        if problem := _unsafe_nesting([branch for branch in branches if branch.holds_read()]):
            self.discard()
            raise UsageError(problem)

    def enter_race(self) -> None:
        if self.engine.rules_version > 1:
            for branch in self._branches:
                branch.enter_race()

    def open(self) -> None:
        self._advance(None, None)

    def _advance(self, value: None, error: BaseException | None) -> None:
        branches, running, must_pause = self._branches, self._running, self.engine.must_pause
        while (index := self._next) < len(self._branches) and len(running) < self._limit:
            self._next, branch = index + 1, branches[index]
            if branch.holds_read():
                self._reads.append(index)
            else:
                self._adopt(branch, index)
                branch.open()
                if self._next < len(self._branches) and must_pause():
                    return self.engine.ready.append((self._advance, None, None))
        if self._reads and not running and not self._stopping:
            self._open_reads()
        self._advancing = False
        if not self._left and not self._stopping:
            self._stop_branches(False)
            self.complete(self._results)

    def _open_reads(self) -> None:
        group: Group[Listener[Any]] = Group(self.engine.ops + 1)
        reads, self._reads = self._reads, []
        for index in reads:
            if not self._stopping:
                self._adopt(self._branches[index], index)
                self._branches[index].open_in(group)

    def _finished(self, index: int, value: Any, error: BaseException | None) -> None:
        if error is not None and not self._keep_errors:
            # Raise a bug at once, so that the stall discards these cancellations with this input.
            if self._stop_branches(False) or self.engine.is_bug(error):
                return self.complete(None, error)
            self._error = error
            return
        self._results[index] = value if error is None else error
        self._left -= 1
        if self._advancing:
            return
        if not self._left:
            self._stop_branches(False)
            self.complete(self._results)
        elif self._next < len(self._branches) or (self._reads and not self._running):
            # Opening a branch may run user code, so queue it behind the fibers that are ready.
            self._advancing = True
            self.engine.ready.append((self._advance, None, None))


def _unsafe_nesting(holders: list[Operation[Any]]) -> str | None:
    if any(isinstance(branch, Combinator) for branch in holders):
        return (
            "a gather cannot hold a race or gather of bare reads: if it were cancelled, a message "
            "would be lost. List the reads directly, or await them inside a coroutine of your own"
        )
    reads = [read for branch in holders if (read := branch.bare_read()) is not None]
    if any(isinstance(read, ReadMany) and read.within for read in reads):
        return "a gather cannot hold a bare receive_many with within=. Await it in a coroutine"
    readers = Counter(read.channel for read in reads)
    if any((r.optional or isinstance(r, ReadMany)) and readers[r.channel] > 1 for r in reads):
        return "in a gather, try_receive or receive_many must be the only read of its queue"
    return None
