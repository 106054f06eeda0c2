"""The actor behind an entity: it runs one method, then starts afresh with the new state.

The state and alarms are the actor's arguments, so replay covers only the method in progress.
"""

import inspect
from typing import Any, NoReturn

from perdure.definitions.actor import Actor
from perdure.definitions.entity import CALLS, Interface
from perdure.engine import mistakes
from perdure.engine.alarms import Alarms
from perdure.engine.checks import check_payload
from perdure.engine.context import Context, engine_of
from perdure.engine.incarnation import Incarnation
from perdure.engine.kv import KV
from perdure.engine.reads import Request, reply_encoded
from perdure.journal import events
from perdure.journal.errors import Cancelled, Fail, PerdureError
from perdure.journal.failures import storable
from perdure.journal.time import to_datetime


def entity_actor(interface: Interface) -> Actor[..., Any]:
    cls: Any = interface.cls

    async def entity(ctx: Context, state: Any = None, alarms: Any = None) -> None:
        if state is None:  # Journal the defaults first, as a default factory may not repeat.
            ctx.checkpoint(cls())
        await _Call(ctx, interface, state, alarms).serve()

    entity.__name__ = interface.name
    entity.__annotations__ = {"state": cls}
    return Actor(entity, raises=interface.raises)


class _Call:
    __slots__ = ("ctx", "engine", "interface", "state", "alarms", "kv")

    def __init__(self, ctx: Context, interface: Interface, state: Any, alarms: Any = None) -> None:
        self.ctx = ctx
        self.interface = interface
        self.state = state
        self.alarms = Alarms(interface, alarms)
        self.engine = engine_of(ctx)
        self.kv = ctx.kv = _UndoableKV(self.engine)

    async def serve(self) -> NoReturn:
        ctx, alarm = self.ctx, self.alarms.earliest()
        receive = ctx.receive_request(CALLS)
        if alarm is None:
            await self._answer(await receive)
        name, due = alarm
        _, request = await ctx.race(receive, ctx.sleep_until(to_datetime(due)))
        await (self._run_alarm(name) if request is None else self._answer(request))

    async def _answer(self, request: Request[Any]) -> NoReturn:
        if (reason := self.alarms.claim_failure(request.value)) is not None:
            request.fail(Fail(reason))
            self._restart(self._saved())
        try:
            result = await self._run(request.value)
            saved = self._saved()
            check_payload(self.engine, "the reply", result)
        except (Exception, Cancelled) as raised:
            error = self._roll_back(raised)
            request.fail(error, self.interface.raises)  # type: ignore[arg-type]
            self._restart(self.engine.opening.payload, after=raised)
        reply_encoded(request, result)
        self._restart(saved)

    async def _run_alarm(self, name: str) -> NoReturn:
        ctx = self.ctx
        try:
            await self._run(self.alarms.take(name))
            saved = self._saved()
        except (Exception, Cancelled) as raised:
            error = self._roll_back(raised)
            self._end_if_cancelled(raised)
            self.state, alarms = self._reloaded()
            self.alarms = Alarms(self.interface, alarms)
            # Only a message can be a dead letter, so the alarm goes through the mailbox.
            reason = f"the alarm {name!r} raised {type(error).__name__}: {error}"
            message = self.alarms.fail(name, ctx.uuid().hex, storable(reason))
            try:
                await ctx.send(ctx.id, CALLS, message)
            except PerdureError as refusal:
                ctx.log.error("in %r, %s, and left no dead letter: %s", ctx.id, reason, refusal)
                self.alarms.claim_failure(message)
            saved = self._saved()
        self._restart(saved)

    async def _run(self, message: Any) -> bytes:
        """The encoded result of the method that the message calls."""
        ctx = self.ctx
        name, signature, args = self.interface.read(message)
        self.engine.alarms = self.alarms
        try:
            result = getattr(self.state, name)(ctx, *args)
            result = await result if inspect.iscoroutine(result) else result
            self.kv.flush()
            return signature.encode_result(result)
        finally:
            self.engine.alarms = None

    def _saved(self) -> bytes:
        engine = self.engine
        saved = engine.definition.signature.encode((self.state, self.alarms.stored()), {})
        check_payload(engine, "the entity's state", saved)
        return saved

    def _reloaded(self) -> tuple[Any, Any]:
        engine = self.engine
        state, *alarms = engine.definition.signature.decode(engine.opening.payload)[0]
        return state, alarms[0]

    def _roll_back(self, raised: BaseException) -> BaseException:
        self.engine.unawaited.note_error()  # The error excuses operations left unstarted.
        self.kv.undo()
        error = mistakes.diagnose(raised)
        if not isinstance(error, (Cancelled, Fail, *self.interface.raises)):
            self.ctx.log.warning("a call to the entity %r failed", self.ctx.id, exc_info=error)
        return error

    def _end_if_cancelled(self, raised: BaseException | None) -> None:
        """Re-raise `Cancelled` if the entity was cancelled, not just a task of the method's."""
        if isinstance(raised, Cancelled) and self.engine.root.cancelled:
            raise raised

    def _restart(self, saved: bytes, after: BaseException | None = None) -> NoReturn:
        self._end_if_cancelled(after)
        ctx = self.ctx
        self.engine.restart(events.CONTINUED if ctx.should_continue else events.CHECKPOINT, saved)


class _UndoableKV(KV):
    """Remembers what each key held before the method first changed it."""

    __slots__ = ("_before",)

    def __init__(self, engine: Incarnation) -> None:
        super().__init__(engine)
        self._engine, self._entries = engine, engine.kv
        self._before: dict[str, bytes | None] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        before = self._payload(key)
        super().__setitem__(key, value)
        self._before.setdefault(key, before)

    def __delitem__(self, key: str) -> None:
        before = self._payload(key)
        super().__delitem__(key)
        self._before.setdefault(key, before)

    def _payload(self, key: str) -> bytes | None:
        entry = self._entries.by_key.get(key)
        return None if entry is None else entry[0]

    def undo(self) -> None:
        self.forget()
        for key, payload in self._before.items():
            if payload is not None:
                self._engine.record(events.KV_SET, 0, key, None, payload)
                self._entries.put(key, payload, self._engine.now)
            elif key in self:
                super().__delitem__(key)
