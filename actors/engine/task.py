"""Tasks: branches that run on their own, and outlive the races that they lose."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic

from perdure.engine.fiber import Fiber
from perdure.engine.op import Operation, T_co
from perdure.engine.reads import Listener, Read
from perdure.journal import events
from perdure.journal.errors import Cancelled, UsageError
from perdure.journal.events import Event
from perdure.mailbox.groups import Group

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation


class Task(ABC, Generic[T_co]):
    """Await a task any number of times. A task of a bare read reads only while it is awaited."""

    __slots__ = ()

    @abstractmethod
    def __await__(self) -> Generator[Any, Any, T_co]: ...

    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def cancel(self) -> None:
        """Ask it to stop. Await it to wait for its clean-up, which raises `Cancelled`."""


class RunningTask(Task[T_co]):
    """A `Task` as the engine sees it."""

    __slots__ = (
        "engine", "_op", "_joins", "_result", "_end_point", "_by_timer", "_opened", "cancelled",
    )  # fmt: skip

    def __init__(self, engine: Incarnation, op: Operation[T_co]) -> None:
        if op.holds_read() and not isinstance(op, Read):
            op.discard()
            raise UsageError(
                "a task cannot hold a race or gather of bare reads: if nobody awaited it, the "
                "message would be lost. Await the race or gather inside a coroutine of your own"
            )
        self.engine = engine
        self._op = op
        self._joins: dict[Join[Any], None] = {}
        self._result: tuple[Any, BaseException | None] | None = None
        self._opened = self.cancelled = False
        op.waiter = self
        engine.tasks = engine.tasks or {}
        engine.tasks[self] = None
        if engine.cancel_is_next:
            self.cancel()
        elif not op.answers:  # The operation runs user code, so start it once the caller blocks.
            engine.ready.append((self._start, None, None))
        elif not isinstance(op, Read):
            self._start(None, None)

    def _start(self, value: None, error: BaseException | None) -> None:
        if not self.cancelled:
            self._opened = True
            self._op.open()

    def __await__(self) -> Generator[Any, Any, T_co]:
        return Join(self).__await__()

    def done(self) -> bool:
        return self._result is not None

    def cancel(self) -> None:
        if self._result is not None or self.cancelled or not self.engine.running:
            return
        self.cancelled = True
        op = self._op
        opened = bool(self._joins) if isinstance(op, Read) else self._opened
        if not opened:
            op.discard()
        if not opened or op.stop(False):
            self.resume(op, None, Cancelled())

    def resume(self, op: Operation[Any], value: Any, error: BaseException | None) -> None:
        engine = self.engine
        if self.cancelled and not isinstance(op, Fiber):
            engine.report_unawaited(error)
            value, error = None, Cancelled()
        del engine.tasks[self]
        self._result = (value, error)
        self._end_point = engine.frontier
        self._by_timer = engine.by_timer
        if not self._joins:
            engine.report_unawaited(error)
        while self._joins:
            # Completing one join may cancel another, as in a race of a task with itself.
            for join in list(self._joins):
                if join in self._joins:
                    del self._joins[join]
                    join.complete(value, error)


class Join(Operation[T_co]):
    """One wait for a task."""

    __slots__ = ("_task", "_racing")
    answers = (events.READY,)

    def __init__(self, task: RunningTask[T_co]) -> None:
        super().__init__(task.engine)
        self._task = task
        self._racing = False

    def enter_race(self) -> None:
        self._racing = True

    def open(self) -> None:
        task = self._task
        if task._result is None:
            self._wait(None)
        elif self._racing:
            # Another branch may have been ready before the task was, so let the chooser decide.
            self.engine.finished = self.engine.finished or {}
            self.engine.finished[self.register()] = task._end_point
        else:
            self.complete(*task._result)

    def open_in(self, group: Group[Listener[Any]]) -> None:
        if self._task._result is None:
            self._wait(group)
        else:
            self.complete(*self._task._result)

    def _wait(self, group: Group[Listener[Any]] | None) -> None:
        task, read = self._task, self.bare_read()
        if read is None and isinstance(task._op, Read) and task._op.group is not group:
            # The task's other waiter could cancel the gather between two of the gather's reads.
            problem = "while a gather awaits a task of a bare read, nothing else can await it"
            return self.complete(None, UsageError(problem))
        task._joins[self] = None
        if read is not None and group is not None:
            read.open_in(group)
        elif read is not None:
            read.open()

    def bare_read(self) -> Read[Any] | None:
        task = self._task
        idle = task._result is None and not task._joins
        return task._op if idle and isinstance(task._op, Read) else None

    def holds_read(self) -> bool:
        return self._task._result is None and isinstance(self._task._op, Read)

    def accept(self, event: Event) -> None:
        self.stop(False)
        self.engine.by_timer = self._task._by_timer
        self.complete(*self._task._result or (None, None))

    def stop(self, timed_out: bool) -> bool:
        task = self._task
        if self in task._joins:
            del task._joins[self]
            if (read := self.bare_read()) is not None:
                read.stop(False)
        else:
            del self.engine.open[self.number], self.engine.finished[self.number]
        return True

    def describe(self) -> tuple[str, str, int | None]:
        return "task", "", None
