"""The actor behind an entity: it runs one method, then starts afresh with the new state.

The state and alarms are the actor's arguments, so replay covers only the method in progress.
"""

import inspect
from typing import Any, Final, NoReturn

from perdure.definitions.actor import Actor
from perdure.definitions.entity import CALLS, Interface, is_through_class
from perdure.definitions.state import Unknown
from perdure.engine import mistakes, reads
from perdure.engine.alarms import Alarms
from perdure.engine.checks import check_payload
from perdure.engine.context import Context, engine_of
from perdure.engine.method import Method, MethodKV
from perdure.journal import codec, events
from perdure.journal.errors import Cancelled, Fail, PayloadError, PerdureError, UsageError
from perdure.journal.failures import storable
from perdure.journal.signature import Signature
from perdure.journal.time import SECOND, to_datetime

_AFTER_SAVING: Final = "after it had committed, "  # Opens the reason why an alarm failed.
_RETRY: Final = 60 * SECOND  # Of a failed alarm that the mailbox refuses.


def entity_actor(interface: Interface) -> Actor[..., Any]:
    cls: Any = interface.cls

    async def entity(ctx: Context, *stored: Any) -> None:
        if not stored or stored[0] is None:
            ctx.checkpoint(cls())  # Journal the defaults, as a default factory may not repeat.
        await _Call(ctx, interface, *stored).serve()

    actor: Actor[..., Any] = Actor(entity, interface.name, interface.version, interface.raises)
    assert interface.state is not None
    actor.signature, actor.origin, actor.is_entity = interface.state, cls, True
    return actor


def _failed(name: str, message: dict[str, Any]) -> str:
    """The name under which a failed alarm waits to be buried, which no method can replace."""
    suffix = f" (failed {message['alarm']})"
    return name.removesuffix(suffix) + suffix


class _Call:
    __slots__ = ("ctx", "engine", "interface", "state", "unknown", "kv", "method")

    def __init__(
        self,
        ctx: Context,
        interface: Interface,
        state: Any,
        alarms: Any = None,
        unknown: Unknown | None = None,
    ) -> None:
        self.ctx, self.engine, self.interface = ctx, engine_of(ctx), interface
        self.state, self.unknown = state, unknown
        self.kv = ctx.kv = MethodKV(self.engine)
        self.method = Method(self.engine, Alarms(interface, alarms), self.kv)

    async def serve(self) -> NoReturn:
        ctx, engine, alarm = self.ctx, self.engine, self.method.alarms.earliest()
        receive = ctx.receive_request(CALLS)
        if alarm is None:
            request: reads.Request[Any] | None = await receive
        else:
            _, request = await ctx.race(receive, ctx.sleep_until(to_datetime(alarm[1])))
        # An entity that was idle under the first rules runs its next method under today's.
        if engine.rules_version == 1 and engine.decide(events.PATCHED, "rules 2", lambda: True):
            engine.rules_version = 2
            codec.FORMAT_1.set(False)
        await (self._answer(request) if request else self._run_alarm(alarm[0] if alarm else ""))

    async def _answer(self, request: reads.Request[Any]) -> NoReturn:
        if (reason := self.method.alarms.claim_failure(request.value)) is not None:
            reads.fail(request, Fail(reason), (), final=reason.startswith(_AFTER_SAVING))
            self._restart(self._encoded_at_any_size())
        try:
            through_class = is_through_class(reads.payload_of(request))
            result = await self._run(*self._read(request.value, through_class, through_class))
            state = self._encoded()
            check_payload(self.engine, "the reply", result)
            self.method.commit()
        except (Exception, Cancelled) as raised:
            error: Any = self._roll_back(raised)
            reads.fail(request, error, self.interface.raises, final=bool(self.method.saved))
            self._end_if_cancelled(raised)
            self._restart(self.method.saved or self.engine.opening.payload, succeeded=False)
        reads.reply_encoded(request, result)
        self._restart(state)

    async def _run_alarm(self, name: str) -> NoReturn:
        ctx, method = self.ctx, self.method
        message = method.alarms.take(name)
        if not method.alarms.has_failed(message):
            try:
                await self._run(*self._read(message, through_class=True, may_stall=False))
                state = self._encoded()
                method.commit()
            except (Exception, Cancelled) as raised:
                message = self._fail_alarm(name, message, raised)
                if self._has_tasks():  # They must end before anything is sent.
                    method.alarms.put(_failed(name, message), self.engine.now, message)
                    self._restart(self._encoded_at_any_size(), succeeded=False)
            else:
                self._restart(state)
        try:  # Only a message can be a dead letter, so the alarm goes through the mailbox.
            await ctx.send(ctx.id, CALLS, message)
        except PerdureError as refusal:
            ctx.log.error("the failed alarm %r of %r waits to be buried: %s", name, ctx.id, refusal)
            method.alarms.put(_failed(name, message), self.engine.now + _RETRY, message)
        self._restart(self._encoded_at_any_size())

    def _fail_alarm(self, name: str, message: Any, raised: BaseException) -> dict[str, Any]:
        method, error = self.method, self._roll_back(raised)
        self._end_if_cancelled(raised)
        stored = method.saved or self.engine.opening.payload
        self.state, alarms, self.unknown = (*self._signature.decode(stored)[0], None, None)[:3]
        method.alarms = Alarms(self.interface, alarms)
        reason = f"the alarm {name!r} raised {type(error).__name__}: {error}"
        if method.saved:
            reason = _AFTER_SAVING + reason
        else:
            method.alarms.take(name)
        return method.alarms.fail(message, self.ctx.uuid().hex, storable(reason))

    def _read(
        self, message: Any, through_class: bool, may_stall: bool
    ) -> tuple[str, Signature, list[Any]]:
        """A call that a class made, and this class cannot take whole, may suit another worker."""
        try:
            name, signature, arguments = self.interface.read(message)
            args, _ = signature.decode(arguments)
        except (PayloadError, UsageError) as error:
            if may_stall and isinstance(error, UsageError):
                self.engine.halt(
                    UsageError(f"{error}. Start a worker that takes the call, or skip it")
                )
            if through_class:
                self.engine.prefer_another_worker(error)
            raise
        if through_class:
            self.engine.prefer_known_fields(signature, arguments)
        return name, signature, args

    async def _run(self, name: str, signature: Signature, args: list[Any]) -> bytes:
        """The encoded result of the method."""
        self.engine.method, self.method.encode_state = self.method, self._encoded
        try:
            result = getattr(self.state, name)(self.ctx, *args)
            result = await result if inspect.iscoroutine(result) else result
            self.kv.flush()
            return signature.encode_result(result)
        finally:
            self.engine.method = None
            del self.method.encode_state  # Break the cycle, so no garbage collection is needed.

    @property
    def _signature(self) -> Signature:
        return self.engine.definition.signature

    def _encoded(self) -> bytes:
        check_payload(self.engine, "the entity's state", state := self._encoded_at_any_size())
        return state

    def _encoded_at_any_size(self) -> bytes:
        """For noting that an alarm has failed, which no limit may prevent."""
        return self._signature.encode((self.state, self.method.alarms.stored(), self.unknown), {})

    def _roll_back(self, raised: BaseException) -> BaseException:
        self.engine.unawaited.note_error()  # The error excuses operations left unstarted.
        self.kv.undo()
        self.method.drop_held()
        error = mistakes.diagnose(raised)
        if not isinstance(error, (Cancelled, Fail, *self.interface.raises)):
            self.ctx.log.warning("a call to the entity %r failed", self.ctx.id, exc_info=error)
        return error

    def _end_if_cancelled(self, raised: BaseException) -> None:
        """Re-raise `Cancelled` if the entity was cancelled, not just a task of the method's."""
        if isinstance(raised, Cancelled) and self.engine.root.cancelled:
            if self._has_tasks():
                self.engine.method, self.method.failed = self.method, True
            raise raised

    def _has_tasks(self) -> bool:
        """Whether tasks may take turns to clean up. What they do shares the method's outcome."""
        engine = self.engine
        return bool(engine.tasks or engine.cleaning) and engine.rules_version > 1

    def _restart(self, state: bytes, succeeded: bool = True) -> NoReturn:
        engine, method = self.engine, self.method
        if self._has_tasks():
            if succeeded:
                method.record_state(state)
                method.encode_state = self._encoded
            engine.method, method.saved, method.failed = method, state, not succeeded
            engine.last_arguments = self._after_clean_up
        engine.restart(events.CONTINUED if self.ctx.should_continue else events.CHECKPOINT, state)

    def _after_clean_up(self) -> bytes:
        try:
            if not self.method.failed:
                self.kv.flush()
                state = self._encoded()
                self.method.commit()
                return state
        except PerdureError:
            self.ctx.log.exception("the clean-up after a call to %r is undone", self.ctx.id)
        self.kv.undo()
        return self.method.saved
