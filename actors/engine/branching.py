"""The part of `ctx` that runs branches side by side."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from perdure.engine.combinators import Gather, Race
from perdure.engine.fiber import Fiber, Timeout
from perdure.engine.mistakes import not_a_branch
from perdure.engine.op import Op, Operation
from perdure.engine.task import Join, RunningTask, Task
from perdure.journal.errors import UsageError
from perdure.journal.generics import T
from perdure.journal.limits import require_whole
from perdure.journal.time import Duration, micros

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


class Branching:
    _engine: Incarnation

    @overload
    def race(
        self, a: Awaitable[A], b: Awaitable[B], /
    ) -> Op[tuple[Literal[0], A] | tuple[Literal[1], B]]: ...
    @overload
    def race(
        self, a: Awaitable[A], b: Awaitable[B], c: Awaitable[C], /
    ) -> Op[tuple[Literal[0], A] | tuple[Literal[1], B] | tuple[Literal[2], C]]: ...
    @overload
    def race(
        self, a: Awaitable[A], b: Awaitable[B], c: Awaitable[C], d: Awaitable[D], /
    ) -> Op[
        tuple[Literal[0], A] | tuple[Literal[1], B] | tuple[Literal[2], C] | tuple[Literal[3], D]
    ]: ...
    @overload
    def race(self, *branches: Awaitable[T]) -> Op[tuple[int, T]]: ...
    def race(self, *branches: Awaitable[Any]) -> Op[Any]:
        """The index and value of the earliest branch. The others are cancelled, tasks aside."""
        if not branches:
            raise UsageError("a race needs at least one branch")
        race: Race[Any] = Race(self._engine, [self._branch(branch) for branch in branches])
        return race.made()

    @overload
    def gather(
        self, a: Awaitable[A], b: Awaitable[B], /, *, limit: int | None = None
    ) -> Op[list[A | B]]: ...
    @overload
    def gather(
        self, a: Awaitable[A], b: Awaitable[B], c: Awaitable[C], /, *, limit: int | None = None
    ) -> Op[list[A | B | C]]: ...
    @overload
    def gather(
        self,
        *branches: Awaitable[T],
        return_exceptions: Literal[False] = False,
        limit: int | None = None,
    ) -> Op[list[T]]: ...
    @overload
    def gather(
        self, *branches: Awaitable[T], return_exceptions: bool, limit: int | None = None
    ) -> Op[list[T | BaseException]]: ...
    def gather(
        self, *branches: Awaitable[Any], return_exceptions: bool = False, limit: int | None = None
    ) -> Op[Any]:
        """Each branch's value, in order, with at most `limit` running. Errors cancel the rest."""
        width = len(branches) if limit is None else require_whole(limit, "limit")
        ops = [self._branch(branch) for branch in branches]
        gather: Gather[Any] = Gather(self._engine, ops, return_exceptions, width)
        return gather.made()

    def task(self, branch: Awaitable[T]) -> Task[T]:
        """Start the branch in the background. It is cancelled when the incarnation ends."""
        if isinstance(branch, Task):
            return branch
        return RunningTask(self._engine, self._branch(branch))

    def timeout(self, duration: Duration) -> Timeout:
        """For `async with`: cancel the block after so long, and raise `TimeoutError`."""
        return Timeout(self._engine, micros(duration))

    def _branch(self, branch: Awaitable[T]) -> Operation[T]:
        if isinstance(branch, Operation):
            branch.use()
            return branch
        engine = self._engine
        if isinstance(branch, RunningTask):
            engine.require_running()
            return Join(branch)
        if inspect.iscoroutine(branch):
            if not engine.running:
                branch.close()
                engine.require_running()
            return Fiber(engine, branch, engine.current.context.copy())
        raise not_a_branch(branch)
