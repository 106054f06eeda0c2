"""`ctx`: everything that an actor may do."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, MutableMapping
from datetime import datetime
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, overload
from uuid import UUID

from typing_extensions import TypeForm

from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import unregistered
from perdure.definitions.entity import interface_of
from perdure.engine.branching import Branching
from perdure.engine.checks import (
    check_labels,
    check_name,
    check_payload,
    check_status,
    require_no_namesake,
)
from perdure.engine.entity_handle import EntityHandle
from perdure.engine.kv import KV
from perdure.engine.messaging import Messaging
from perdure.engine.op import Op
from perdure.engine.reads import Read, ReadMany, ReadRequest, Request, SignalWait, TryRead
from perdure.engine.streams import write_item
from perdure.engine.work import Outdated, Run, Timer
from perdure.journal import codec, events
from perdure.journal.details import opening_of
from perdure.journal.errors import UsageError
from perdure.journal.generics import ANY, P, T, Ts, V
from perdure.journal.limits import require_labels, require_name, require_whole
from perdure.journal.time import Duration, from_datetime, micros, to_datetime
from perdure.mailbox.envelope import QUEUE, SIGNAL

if TYPE_CHECKING:
    from perdure.engine.alarms import Alarms
    from perdure.engine.incarnation import Incarnation

_Method: TypeAlias = Callable[[Any, "Context", *Ts], Any] | Callable[["Context", *Ts], Any]


class Context(Branching, Messaging):
    """An actor's first argument. Operations are lazy: nothing happens until one is awaited."""

    def __init__(self, engine: Incarnation) -> None:
        self._engine = engine
        self._uuids = 0
        self._patches: tuple[str, ...] = ()
        self._suggested = False
        self._asked_at = 0

    # Mailbox

    def receive(self, queue: str, type: TypeForm[V] = ANY) -> Op[V]:
        """The queue's next message. One that fits no open read's type becomes a dead letter."""
        check_name(self._engine, queue, "a queue name")
        decode = codec.untyped if type is Any else codec.message_decoder(type)
        return Read(self._engine, QUEUE + queue, decode)

    def receive_many(
        self, queue: str, type: TypeForm[V] = ANY, *, limit: int, within: Duration = 0
    ) -> Op[list[V]]:
        """Wait for one message, then take what is there, up to `limit` messages or about 8 MiB.

        A batch that is not full waits for more until `within` after its first message came.
        """
        check_name(self._engine, queue, "a queue name")
        decode = codec.message_decoder(type)
        read: ReadMany[list[Any]] = ReadMany(self._engine, QUEUE + queue, decode)
        read.limit, read.within, read.values = require_whole(limit, "limit"), micros(within), None
        if read.within < 0:
            raise UsageError(f"within cannot be negative, as {within!r} is")
        self._engine.has_slow_reads |= read.within > 0
        return read

    @overload
    def try_receive(self, queue: str, type: TypeForm[V] = ANY) -> Op[V | None]: ...
    @overload
    def try_receive(self, queue: str, type: TypeForm[V] = ANY, *, default: T) -> Op[V | T]: ...
    def try_receive(self, queue: str, type: Any = Any, *, default: Any = None) -> Op[Any]:
        """The queue's next message, or `default` if it has none."""
        check_name(self._engine, queue, "a queue name")
        read: TryRead[Any] = TryRead(self._engine, QUEUE + queue, codec.message_decoder(type))
        read.default = default
        return read

    def receive_request(self, queue: str, type: TypeForm[V] = ANY) -> Op[Request[V]]:
        """The queue's next message, with the means to answer whoever sent it with `ask`."""
        check_name(self._engine, queue, "a queue name")
        return ReadRequest(self._engine, QUEUE + queue, codec.message_decoder(type))

    def wait_signal(
        self, name: str, type: TypeForm[V] = ANY, *, late: bool = False, fresh: bool = False
    ) -> Op[V]:
        """The signal's value. If this wait loses to a timer, a late signal is a dead letter.

        With `late`, such a signal is kept for the next wait. With `fresh`, a signal that came
        before this wait is a dead letter too.
        """
        check_name(self._engine, name, "a signal name")
        if late and fresh:
            raise UsageError("late=True keeps signals that fresh=True would discard. Choose one")
        wait: SignalWait[V] = SignalWait(self._engine, SIGNAL + name, codec.message_decoder(type))
        wait.late, wait.fresh = bool(late), bool(fresh)
        return wait

    # Work and time

    def run(self, activity: Activity[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Op[T]:
        """Run an activity at least once, and record its result exactly once."""
        if not isinstance(activity, Activity):
            if isinstance(activity, Actor):
                raise UsageError(f"{activity.name} is an actor. Use ctx.call or ctx.spawn")
            raise unregistered(activity, "@app.activity")
        engine = self._engine
        arguments = activity.signature.encode(args, kwargs)
        if engine.config.catalog.activities.get(activity.name) is not activity:
            require_no_namesake(engine, activity)
        check_payload(engine, "an activity's argument", arguments)
        if activity.call_options and "affinity" in activity.call_options:
            check_name(engine, activity.call_options["affinity"], "an affinity key")
        run: Run[T] = Run(engine, activity, arguments)
        return run.made()

    def sleep(self, duration: Duration) -> Op[None]:
        """Wait until `now()` is at least this much later."""
        return Timer(self._engine, micros(duration), None).made()

    def sleep_until(self, moment: datetime) -> Op[None]:
        return Timer(self._engine, 0, from_datetime(moment)).made()

    def now(self) -> datetime:
        """When the current event was applied, in UTC. It never goes back."""
        return to_datetime(self._engine.now)

    def uuid(self) -> UUID:
        self._uuids += 1
        return UUID(self._derive(f"uuid {self._uuids}"), version=4)

    @cached_property
    def random(self) -> Random:
        """Seeded, so that replay draws the same numbers. It is not for secrets."""
        return Random(self._derive("random"))

    def _derive(self, label: str) -> str:
        return self._engine.derive(f"{opening_of(self._engine.opening).get('events', 0)} {label}")

    @cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """Logs to "perdure.actor" with the actor's id, except during replay and eviction."""
        return _Log(self._engine)

    # Entities

    def entity(self, cls: type[V] | str, key: str) -> EntityHandle[V]:
        """A handle on the entity of this class, or name, and key."""
        interface = interface_of(cls)
        require_no_namesake(self._engine, interface)
        return EntityHandle(self._engine, interface, key)

    @property
    def key(self) -> str:
        """In an entity's method: its key."""
        self._require_entity("ctx.key", "Use ctx.id")
        return self.id.partition(":")[2]

    def alarm(self, name: str, after: Duration, method: _Method[*Ts], /, *args: *Ts) -> None:
        """In an entity's method: have `method` called once, later. It replaces any of this name."""
        alarms = self._require_entity("ctx.alarm", "Use ctx.sleep, in a race or a task")
        check_name(self._engine, name, "an alarm's name")
        alarms.set(name, self._engine.now + micros(after), method, args)

    def clear_alarm(self, name: str) -> bool:
        """In an entity's method: remove an alarm. Returns False if it was not set."""
        return self._require_entity("ctx.clear_alarm", "Cancel the task that sleeps").clear(name)

    def _require_entity(self, feature: str, remedy: str) -> Alarms:
        if self._engine.method is None:
            raise UsageError(f"{feature} works only in a method of an entity. {remedy}")
        return self._engine.method.alarms

    # State

    @property
    def id(self) -> str:
        return self._engine.id

    @property
    def incarnation(self) -> int:
        """From 1, and one more after each `continue_as_new`."""
        return self._engine.number

    @cached_property
    def kv(self) -> KV:
        """State that clients can read, and that lasts across `continue_as_new`."""
        return KV(self._engine)

    def set_status(self, value: Any) -> None:
        """Set `info().custom_status`."""
        payload = codec.encode(value)
        check_status(self._engine, payload)
        if self._engine.recording is None:  # Replay does not expect it, so code may add or drop it.
            self._engine.record(events.STATUS, payload=payload)

    def label(self, labels: Mapping[str, str | None] = {}, /, **more: str | None) -> None:
        """Set labels by which clients can find this actor. None removes one."""
        engine, given = self._engine, require_labels({**labels, **more}, removing=True)
        check_labels(engine, given)
        if engine.recording is None and given:  # As with the status.
            engine.record(events.LABEL, detail=given)

    def emit(self, stream: str, value: Any) -> None:
        """Append to a stream that clients can follow. It is stored with the turn, exactly once."""
        write_item(self._engine, stream, codec.encode(value))

    def close_stream(self, stream: str) -> None:
        """End the stream for its readers. Nothing more may be emitted to it."""
        write_item(self._engine, stream, b"")

    def patched(self, name: str) -> bool:
        """False where the journal passed this point before the patch existed, else True."""
        require_name(name, "a patch name")
        if name not in self._patches and self._engine.decide(events.PATCHED, name, lambda: True):
            self._patches += (name,)
        return name in self._patches

    # Ending

    @property
    def should_continue(self) -> bool:
        """Whether it is time to `continue_as_new`: for a long journal, or a newer version."""
        if not self._suggested:
            self._suggested = self._engine.decide(events.SUGGESTED, "", self._suggest)
        return self._suggested

    def _suggest(self) -> bool:
        engine = self._engine
        count, size = engine.buffer.measure()
        # Ask the policy once per input, because replay cannot tell two reads in one apart.
        if self._asked_at == engine.inputs:
            return False
        self._asked_at = engine.inputs
        if engine.config.catalog.has_newer(engine.definition):
            return True
        return engine.config.should_continue(engine.definition.name, count, size)

    def outdated(self) -> Op[None]:
        """Wait until the worker has a newer version of this actor. Race it against the mailbox."""
        return Outdated(self._engine)

    def continue_as_new(self, *args: Any, **kwargs: Any) -> NoReturn:
        """End this incarnation and start the next with an empty journal. Unread mail stays."""
        newest = self._engine.config.catalog.newest(self._engine.definition.name)
        self._engine.restart(events.CONTINUED, self._arguments(newest, args, kwargs))

    def checkpoint(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Start the function afresh within this incarnation. Replay will begin here.

        Unlike `continue_as_new` it waits for no commit, and keeps the history and the version.
        """
        self._engine.restart(
            events.CHECKPOINT, self._arguments(self._engine.definition, args, kwargs)
        )

    def _arguments(
        self, actor: Actor[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bytes:
        if self._engine.method is not None:
            raise UsageError("an entity starts afresh by itself. Return from the method instead")
        arguments = actor.signature.encode(args, kwargs)
        check_payload(self._engine, "an actor's argument", arguments)
        return arguments


def engine_of(ctx: Context) -> Incarnation:
    return ctx._engine


class _Log(logging.LoggerAdapter):  # type: ignore[type-arg]
    def __init__(self, engine: Incarnation) -> None:
        super().__init__(logging.getLogger("perdure.actor"), {"actor_id": engine.id})
        self._engine = engine

    def isEnabledFor(self, level: int) -> bool:
        live = self._engine.recording is None and not self._engine.dead
        return live and super().isEnabledFor(level)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        kwargs["extra"] = {"actor_id": self._engine.id, **(kwargs.get("extra") or {})}
        return msg, kwargs
