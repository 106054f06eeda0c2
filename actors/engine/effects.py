"""What a turn's events ask of the store."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import orjson

from perdure.definitions.routes import job_route
from perdure.definitions.spawning import spawn_write
from perdure.engine.incarnation import derive
from perdure.journal import codec, details, events, writes
from perdure.journal.events import Event, new_event, pack
from perdure.journal.held import Prior
from perdure.journal.outcomes import key_ticket, read_outcome, scoped_key
from perdure.journal.rows import KvEntry
from perdure.journal.signature import encode_arguments
from perdure.mailbox.envelope import QUEUE, Envelope, in_rows

# A turn's `effects`, `new_base`, `changes` and `custom_status`.
TurnOutputs: TypeAlias = tuple[
    list[writes.Effect], list[KvEntry] | None, Sequence[KvEntry], bytes | None
]

NO_ARGUMENTS = encode_arguments(())
_new_entry: Callable[[tuple[Any, ...]], KvEntry] = partial(tuple.__new__, KvEntry)  # Quicker.
_KV_CHANGES = frozenset({events.KV_SET, events.KV_DELETE})
_OF_STREAMS = frozenset({events.EMIT, events.CLOSE_STREAM})
_RESTARTS = frozenset({events.CHECKPOINT, events.CONTINUED})
_PASSED_ON = details.SpawnOptions.__optional_keys__  # From a spawn to the new actor's opening.
_CARRIES_TRACE = frozenset({events.MESSAGE, events.MESSAGES, events.SIGNAL})


def read_job(body: bytes) -> tuple[str, str, str, details.CallOptions | None, bytes]:
    """The activity's name, idempotency key, trace, options and arguments."""
    header, _, arguments = body.partition(b"\n")
    name, key, trace, options = orjson.loads(header)
    return name, key, trace, options, arguments


class Effects:
    """Derives an incarnation's effects. They carry the trace of the latest message or signal."""

    __slots__ = ("id", "seed", "trace", "_inherited")

    def __init__(self, id: str, opening: Event) -> None:
        self.id = id
        self.seed = details.opening_of(opening)["seed"]
        self.trace = self._inherited = details.opening_of(opening).get("trace", "")

    def follow(self, journal: list[Event]) -> None:
        """Catch up with events whose effects are already stored."""
        for event in reversed(journal):
            if event.kind in _CARRIES_TRACE:
                return self._caused_by(event)

    def _caused_by(self, event: Event) -> None:
        self.trace = codec.trace_of(event.payload) or self._inherited

    def of(self, fresh: list[Event]) -> TurnOutputs:
        cause, now = None, 0
        effects: list[writes.Effect] = []
        changes: dict[str, KvEntry] = {}
        new_base: dict[str, KvEntry] | None = None
        status = None
        emitted: list[Event] = []
        for event in fresh:
            kind = event.kind
            now = event.at or now
            if kind in _CARRIES_TRACE:
                cause = event
            elif kind in _EFFECTS:
                if cause is not None:
                    self._caused_by(cause)
                    cause = None
                if (effect := _EFFECTS[kind](self, event, now)) is not None:
                    effects.append(effect)
            elif kind in _KV_CHANGES:
                changes[event.name] = _new_entry((event.name, event.payload or None, now))
            elif kind in _RESTARTS:
                new_base, changes = (new_base or {}) | changes, {}
            elif kind == events.STATUS:
                status = event.payload
            elif kind in _OF_STREAMS:
                emitted.append(event)
        if emitted:
            effects += _emits(emitted)
        if cause is not None:
            self._caused_by(cause)
        base = None if new_base is None else [*new_base.values()]
        return effects, base, [*changes.values()] if changes else (), status

    def _activity(self, event: Event, now: int) -> writes.Effect:
        options = details.options_of(event)
        header = orjson.dumps((event.name, f"{self.seed}-{event.op}", self.trace, options))
        body = b"\n".join((header, event.payload))
        if not options:
            return writes.Schedule(event.op, job_route(event.name, None), body)
        route, key = job_route(event.name, options.get("tag")), options.get("affinity")
        placed = options.get("group"), options.get("priority")
        return writes.Schedule(
            event.op, route, body, key and scoped_key("affinity", "", key), *placed
        )

    def _spawn(self, event: Event, now: int) -> writes.Effect:
        target, arguments, send = details.target_of(event), event.payload, None
        if queue := target.get("send"):
            arguments, _, message = arguments.rpartition(codec.SEPARATOR)
            key = scoped_key(events.SEND, QUEUE + queue, target["key"]) if "key" in target else None
            send = writes.Send(target["id"], QUEUE + queue, [(1, self._traced(message))], key)
        given: Any = {key: value for key, value in target.items() if key in _PASSED_ON}
        chunk = self._child_chunk(event, event.name, now, given | {"parent": self.id}, arguments)
        spawn = spawn_write(target["id"], event.name, chunk, given, send, "exist_ok" in target)
        return _of_method(event, spawn) or writes.Launch(event.op, spawn, event.kind == events.CALL)

    def _send(self, event: Event, now: int) -> writes.Effect:
        target, ask, create = details.target_of(event), event.kind == events.ASK, None
        action = events.ASK if ask else events.SEND
        key = scoped_key(action, event.name, target["key"]) if "key" in target else None
        ticket = key_ticket(key) if ask and key else ""
        if name := target.get("create"):
            chunk = self._child_chunk(event, name, now, {}, NO_ARGUMENTS)
            create = writes.Spawn(target["id"], name, chunk)
        parts = [(1, self._traced(event.payload))]
        send = writes.Send(target["id"], event.name, parts, key, ticket, create)
        return _of_method(event, send) or writes.Post(event.op, send, ask)

    def _label(self, event: Event, now: int) -> writes.Effect:
        return writes.Label(details.labels_of(event))

    def _cancel(self, event: Event, now: int) -> writes.Effect:
        cancel = writes.Cancel(details.target_of(event)["id"], event.payload)
        return writes.CancelOther(event.op, cancel)

    def _await(self, event: Event, now: int) -> writes.Effect:
        return writes.AwaitEnd(event.op, details.target_of(event)["id"])

    def _release(self, event: Event, now: int) -> writes.Effect:
        return (self._spawn if "spawn" in details.target_of(event) else self._send)(event, now)

    def _child_chunk(
        self, event: Event, name: str, now: int, detail: details.Opening, arguments: bytes
    ) -> bytes:
        seed = derive(self.seed, f"child {event.op}")
        return opening_chunk(name, now, seed, self.trace, detail, arguments)

    def _drop(self, event: Event, now: int) -> writes.Effect | None:
        if event.name == events.CALL:
            return writes.StopChild(event.op, details.text_of(event))
        if event.name in (events.ASK, events.AWAIT):
            target = details.target_of(event)
            id, channel = target["id"], target["channel"]
            return writes.DropAsk(event.op, id, channel, shared_ticket(channel, target))
        if event.name == events.ACTIVITY:
            return writes.StopJob(event.op, event.detail == events.UNAWAITED)
        return None

    def _reply(self, event: Event, now: int) -> writes.Effect:
        return writes.Reply(details.text_of(event), *read_outcome(event.name, event.payload))

    def _bury(self, event: Event, now: int) -> writes.Effect:
        burial = details.burial_of(event)
        arrived = burial.get("arrived", event.arrived)
        envelope = Envelope(event.name, event.position, 1, arrived, event.payload)
        reason = burial["reason"].replace("\0", "\\0").encode()
        return writes.Bury(envelope, reason, "final" not in burial)

    def _traced(self, payload: bytes) -> bytes:
        return codec.with_trace(payload, self.trace) if self.trace else payload


_EFFECTS = {
    events.ACTIVITY: Effects._activity,
    events.CALL: Effects._spawn,
    events.SPAWN: Effects._spawn,
    events.SEND: Effects._send,
    events.ASK: Effects._send,
    events.LABEL: Effects._label,
    events.CANCEL: Effects._cancel,
    events.AWAIT: Effects._await,
    events.RELEASED: Effects._release,
    events.DROPPED: Effects._drop,
    events.REPLY: Effects._reply,
    events.DEAD_LETTER: Effects._bury,
    events.REJECTED: Effects._bury,
}


def _emits(emitted: list[Event]) -> Iterator[writes.Emit]:
    """Each stream's items in as few effects as will do, and then any closing."""
    streams: dict[str, list[Event]] = {}
    for event in emitted:
        streams.setdefault(event.name, []).append(event)
    for name, its in streams.items():
        for count, body in in_rows([each.payload for each in its if each.kind == events.EMIT]):
            yield writes.Emit(name, count, body)
        if any(each.kind == events.CLOSE_STREAM for each in its):
            yield writes.Emit(name, 0, b"")


def _of_method(event: Event, write: writes.Send | writes.Spawn) -> writes.Effect | None:
    """The effect, if an entity's method is holding this write or releasing it."""
    if event.kind == events.RELEASED:
        return writes.Deliver(write)
    target = details.target_of(event)
    if "held" in target:
        return writes.Trial(event.op, write, Prior(*target.get("prior", Prior())))
    return None


def shared_ticket(channel: str, target: details.Target) -> str:
    """The ticket of an ask that has a key. Any other goes by its operation's."""
    return key_ticket(scoped_key(events.ASK, channel, target["key"])) if "key" in target else ""


def opening_chunk(
    name: str, now: int, seed: str, trace: str, given: details.SpawnOptions, arguments: bytes
) -> bytes:
    """Chunk 0 of a new actor, whoever spawns it."""
    detail: Any = {"seed": seed, **given}
    if trace:
        detail["trace"] = trace
    return pack([new_event((events.CREATED, 0, name, now, 0, 0, detail, arguments))])
