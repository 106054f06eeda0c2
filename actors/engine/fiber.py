"""Driving the user's coroutines by hand, and interrupting them."""

from __future__ import annotations

from collections.abc import Coroutine
from contextvars import Context
from typing import TYPE_CHECKING, Any

from perdure.engine.mistakes import Interrupt, foreign_await
from perdure.engine.op import Operation, T_co
from perdure.engine.work import Timer
from perdure.journal.errors import Cancelled, UsageError

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation


class _UntilCancelled(Operation[None]):
    """Stands in for an operation that must not start, because its actor has been cancelled."""

    __slots__ = ()

    def stop(self, timed_out: bool) -> bool:
        return True


class Fiber(Operation[T_co]):
    """One coroutine of an actor: its root, a task, or a branch."""

    __slots__ = ("coroutine", "context", "blocked_on", "cancelled", "_pending")

    def __init__(
        self, engine: Incarnation, coroutine: Coroutine[Any, Any, T_co], context: Context
    ) -> None:
        self.engine = engine
        self.coroutine = coroutine
        self.context = context
        self.blocked_on: Operation[Any] | None = None
        self.cancelled = False
        self._pending: tuple[int, Cancelled] | None = None
        engine.fibers[self] = None

    def open(self) -> None:
        self.run(None, None)

    def run(self, value: Any, error: BaseException | None) -> None:
        """Go on until the coroutine blocks or ends."""
        engine = self.engine
        while True:
            engine.current = self
            try:
                if error is None:
                    op = self.context.run(self.coroutine.send, value)
                else:
                    engine.unawaited.note_error()
                    op = self.context.run(self.coroutine.throw, error)
            except StopIteration as stop:
                return self._finish(stop.value, None)
            except (KeyboardInterrupt, Interrupt):
                raise
            except BaseException as raised:
                engine.unawaited.note_error()
                return self._finish(None, raised)
            if engine.dead:
                return engine.require_no_fault()
            if not isinstance(op, Operation) or op.engine is not engine:
                error = foreign_await(self.coroutine)
            elif self._pending is not None:
                op.discard()
                error, self._pending = self._pending[1], None
            else:
                if engine.cancel_is_next:
                    op.discard()
                    self.blocked_on = _UntilCancelled(engine)
                    return
                self.blocked_on = op
                op.waiter = self
                return op.open()

    def resume(self, op: Operation[Any], value: Any, error: BaseException | None) -> None:
        self.blocked_on = None
        if self._pending is not None:
            self.engine.report_unawaited(error)
            error, self._pending = self._pending[1], None
        self.engine.ready.append((self.run, value, error))

    def interrupt(self, cancelled: Cancelled, depth: int, timed_out: bool) -> None:
        """Raise `cancelled` at the await that the fiber is blocked on, or else at its next one.

        `depth` is the number of the timeout's timer, or 0. Of two pending, the outer one wins.
        """
        if self._pending is not None:
            if depth < self._pending[0]:
                self._pending = (depth, cancelled)
            return
        self._pending = (depth, cancelled)
        op = self.blocked_on
        if op is not None and op.stop(timed_out):
            self.resume(op, None, None)

    def cancel(self, reason: str, timed_out: bool) -> None:
        if not self.cancelled:
            self.cancelled = True
            self.engine.cleaning += 1
            self.interrupt(Cancelled(reason), 0, timed_out)

    def stop(self, timed_out: bool) -> bool:
        self.cancel("", timed_out)
        return False

    def discard(self) -> None:
        engine = self.engine
        engine.fibers.pop(self, None)
        engine.unawaited.note_error()  # Operations left unstarted by this are not forgotten.
        engine.unwinds = 0
        try:
            self.context.run(self.coroutine.close)
        except (KeyboardInterrupt, Interrupt):
            raise
        except BaseException:  # Nothing awaits a discarded coroutine, so ignore its error.
            pass

    def _finish(self, value: Any, error: BaseException | None) -> None:
        engine = self.engine
        engine.require_no_fault()
        del engine.fibers[self]
        engine.cleaning -= self.cancelled
        self.complete(value, error)


class Timeout:
    """`async with ctx.timeout(...)`: cancels its block, then raises `TimeoutError`."""

    __slots__ = ("engine", "_delay", "_fiber", "_timer", "_cancelled")

    def __init__(self, engine: Incarnation, delay: int) -> None:
        self.engine = engine
        self._delay = delay
        self._cancelled: Cancelled | None = None

    async def __aenter__(self) -> None:
        engine = self.engine
        engine.require_running()
        self._cancelled = None
        self._fiber = engine.current
        self._timer = Timer(engine, self._delay, None)
        self._timer.waiter = self
        self._timer.open()

    def resume(self, op: Operation[Any], value: Any, error: BaseException | None) -> None:
        self._cancelled = Cancelled("timed out")
        self._fiber.interrupt(self._cancelled, op.number, timed_out=True)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._cancelled is None:
            if self.engine.running:
                self._timer.stop(False)
        elif error is self._cancelled:
            raise TimeoutError(f"timed out after {self._delay / 1e6:g} s") from error

    def __enter__(self) -> None:
        raise UsageError("write `async with ctx.timeout(...)`, not `with`")

    def __exit__(self, *exception: object) -> None: ...
