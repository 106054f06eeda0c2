"""Operations: the only things that an actor can await.

An operation is lazy. Whoever awaits it becomes its waiter and opens it. It then completes once,
with a value or an error, unless it is cancelled first.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Protocol, TypeVar

from perdure.definitions.places import here
from perdure.engine.mistakes import note_origin, used_unawaited
from perdure.journal.errors import UsageError
from perdure.journal.events import Event

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation
    from perdure.engine.reads import Listener, Read
    from perdure.mailbox.groups import Group


T_co = TypeVar("T_co", covariant=True)

_MANY = 10_000  # Operations that are made for one input.
_REUSED = (
    "this operation was already awaited or given to race, gather or task. Make a new one each "
    "time, or keep it in ctx.task(...) to await it more than once"
)


class Waiter(Protocol):
    def resume(self, op: Operation[Any], value: Any, error: BaseException | None) -> None: ...


class Op(Generic[T_co]):
    """Something that an actor can await. Nothing happens until it does."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, Any, T_co]:
        raise NotImplementedError

    def __bool__(self) -> NoReturn:
        raise used_unawaited(here())

    def __str__(self) -> NoReturn:
        raise used_unawaited(here())


class Operation(Op[T_co]):
    """An `Op` as the engine sees it."""

    __slots__ = ("engine", "waiter", "used", "number", "since")
    answers: ClassVar[tuple[str, ...]] = ()  # The kinds of input that `accept` takes.

    waiter: Waiter
    number: int
    since: int

    def __init__(self, engine: Incarnation) -> None:
        self.engine = engine
        self.used = False

    def __await__(self) -> Generator[Any, Any, T_co]:
        if self.used or not self.engine.running:
            self.use()
        self.used = True
        if (error := sys.exception()) is not None:  # A `finally` or `except` is awaiting.
            note_origin(error, self.engine.inputs)
        value: T_co = yield self
        return value

    def use(self) -> None:
        self.engine.require_running()
        if self.used:
            raise UsageError(_REUSED)
        self.used = True

    def open(self) -> None:
        raise NotImplementedError

    def stop(self, timed_out: bool) -> bool:
        """Stop, and say whether that is done. If not, the operation completes later."""
        raise NotImplementedError

    def discard(self) -> None:
        """Let go of an operation that will never be opened."""

    def accept(self, event: Event) -> None:
        raise NotImplementedError

    def describe(self) -> tuple[str, str, int | None]:
        """What an open operation waits for: a kind, a name, and a deadline."""
        raise NotImplementedError

    def bare_read(self) -> Read[Any] | None:
        """This operation if it is a read of a queue, or the read in the task that it waits for."""
        return None

    def holds_read(self) -> bool:
        """Whether the operation may complete with a message that user code has not seen."""
        return False

    def enter_race(self) -> None:
        """Called before it opens as a branch of a race."""

    def open_in(self, group: Group[Listener[Any]]) -> None:
        """Open a bare read as one of a group."""
        raise NotImplementedError

    def register(self) -> int:
        """Take the next number, by which inputs find an open operation."""
        engine = self.engine
        engine.ops = self.number = number = engine.ops + 1
        self.since = engine.now
        engine.open[number] = self
        return number

    def complete(self, value: Any, error: BaseException | None = None) -> None:
        self.waiter.resume(self, value, error)


class Effect(Operation[T_co]):
    """An operation that it is a mistake to make and never start."""

    __slots__ = ("_origin", "_errors")

    def __init__(self, engine: Incarnation) -> None:
        self.engine = engine
        self.used = True  # Until `made`, so that a refused call is not also a forgotten one.

    def made(self) -> Operation[T_co]:
        """Note the calling code, for a forgotten `await`. A `Context` method calls this last."""
        engine = self.engine
        if engine.unawaited.origin and engine.running:  # The code may never block.
            engine.halt_forgotten()
        engine.made += 1
        if not engine.made % _MANY and engine.running:
            engine.note_many_operations()
        # To save time, skip two frames that are always the library's. `judge` skips any others.
        frame: Any = sys._getframe(2)
        origin = [(frame.f_code, frame.f_lasti)]
        if engine.running:
            outermost = engine.current.coroutine.cr_frame  # type: ignore[attr-defined]
            while frame is not outermost and (frame := frame.f_back):
                origin.append((frame.f_code, frame.f_lasti))
        # Operations that are made in a loop share one origin, which spares the garbage collector.
        if origin != (unawaited := engine.unawaited).latest:
            unawaited.latest = origin
        self._origin, self._errors = unawaited.latest, unawaited.errors
        self.used = False
        return self

    def __del__(self) -> None:
        if not self.used:
            engine = self.engine
            # Replay does not judge: whatever is in a journal was accepted when it was live.
            if engine.running and engine.recording is None:
                engine.unawaited.note_drop(self._origin, self._errors, sys._getframe().f_back)
            self.discard()
