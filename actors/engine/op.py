"""Operations: the only things that an actor can await.

An operation is lazy. Whoever awaits it becomes its waiter and opens it. It then settles once, with
a value or an error, unless it is cancelled first.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Protocol, TypeVar

from perdure.engine.forgotten import Verdict, judge
from perdure.engine.mistakes import used_unawaited
from perdure.journal.errors import UsageError
from perdure.journal.events import Event

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation
    from perdure.engine.reads import Listener, Read
    from perdure.mailbox.groups import Group

T_co = TypeVar("T_co", covariant=True)

_REUSED = (
    "this operation was already awaited or given to race, gather or task. Make a new one each "
    "time, or keep it in ctx.task(...) to await it more than once"
)


class Waiter(Protocol):
    def _resume(self, op: Op[Any], value: Any, error: BaseException | None) -> None: ...


class Op(Generic[T_co]):
    """Something that an actor can await. Nothing happens until it does."""

    __slots__ = ("_engine", "_waiter", "_used", "_number", "_since")
    _answers: ClassVar[tuple[str, ...]] = ()  # The kinds of input that `_accept` takes.

    _waiter: Waiter
    _number: int
    _since: int

    def __init__(self, engine: Incarnation) -> None:
        self._engine = engine
        self._used = False

    def __await__(self) -> Generator[Any, Any, T_co]:
        if self._used or not self._engine.running:
            self._use()
        self._used = True
        value: T_co = yield self
        return value

    def __bool__(self) -> NoReturn:
        raise used_unawaited()

    def __str__(self) -> NoReturn:
        raise used_unawaited()

    def _use(self) -> None:
        self._engine.require_running()
        if self._used:
            raise UsageError(_REUSED)
        self._used = True

    def _open(self) -> None:
        raise NotImplementedError

    def _cancel(self, timed_out: bool) -> bool:
        """Stop, and say whether that is done. If it is not, the operation settles later."""
        raise NotImplementedError

    def _discard(self) -> None:
        """Let go of an operation that will never be opened."""

    def _accept(self, event: Event) -> None:
        raise NotImplementedError

    def _describe(self) -> tuple[str, str, int | None]:
        """What an open operation waits for: a kind, a name, and a deadline."""
        raise NotImplementedError

    def _bare_read(self) -> Read[Any] | None:
        """The read that this is, or stands for."""
        return None

    def _holds_read(self) -> bool:
        """Whether it may settle with a message that user code has not seen."""
        return self._bare_read() is not None

    def _open_in(self, group: Group[Listener[Any]]) -> None:
        """Open a bare read as one of a group."""
        raise NotImplementedError

    def _register(self) -> int:
        """Take the next number, by which inputs find an open operation."""
        engine = self._engine
        engine.ops = self._number = number = engine.ops + 1
        self._since = engine.now
        engine.open[number] = self
        return number

    def _settle(self, value: Any, error: BaseException | None = None) -> None:
        self._waiter._resume(self, value, error)


class Effect(Op[T_co]):
    """An operation that it is a mistake to make and never start."""

    __slots__ = ("_origin", "_errors")

    def __init__(self, engine: Incarnation) -> None:
        self._engine = engine
        self._used = True  # Until `_made`, so that a refused call is not also a forgotten one.

    def _made(self) -> Op[T_co]:
        """The last step of the `Context` method that made it."""
        engine = self._engine
        if (engine.forgotten or engine.suspect) and engine.running:  # The code may never block.
            engine.halt_forgotten()
        # To save time, skip two frames that are always the library's. `judge` skips any others.
        frame: Any = sys._getframe(2)
        self._origin = origin = [(frame.f_code, frame.f_lasti)]
        if engine.running:
            outermost = engine.current.coroutine.cr_frame  # type: ignore[attr-defined]
            while frame is not outermost and (frame := frame.f_back):
                origin.append((frame.f_code, frame.f_lasti))
        self._errors = engine.errors
        self._used = False
        return self

    def __del__(self) -> None:
        if not self._used:
            engine = self._engine
            # Replay does not judge: whatever is in a journal was accepted when it was live.
            if engine.running and engine.recording is None:
                verdict = judge(self._origin, sys._getframe().f_back)
                if verdict is Verdict.FORGOTTEN:
                    engine.forgotten = self._origin
                elif verdict is Verdict.SUSPECT and self._errors == engine.errors:
                    engine.suspect = self._origin
            self._discard()
