"""What a turn's events ask of the store."""

from typing import Any

import orjson

from perdure.definitions.routes import job_route
from perdure.engine.incarnation import derive
from perdure.journal import codec, events, writes
from perdure.journal.events import Event, new_event, pack
from perdure.journal.outcomes import key_ticket, scoped_key
from perdure.journal.rows import KvEntry
from perdure.journal.signature import encode_arguments
from perdure.journal.writes import Turn
from perdure.mailbox.envelope import QUEUE, Envelope

_STATE = frozenset(
    {events.STATUS, events.KV_SET, events.KV_DELETE, events.CHECKPOINT, events.CONTINUED}
)
_CARRIES_TRACE = frozenset({events.MESSAGE, events.MESSAGES, events.SIGNAL})


def read_job(body: bytes) -> tuple[str, str, str, dict[str, Any] | None, bytes]:
    """The activity's name, idempotency key, trace, options and arguments."""
    header, _, arguments = body.partition(b"\n")
    name, key, trace, options = orjson.loads(header)
    return name, key, trace, options, arguments


class Effects:
    """Fills in turns. It remembers the input that most recently carried a trace."""

    __slots__ = ("id", "seed", "trace", "_inherited")

    def __init__(self, id: str, opening: Event) -> None:
        self.id = id
        self.seed: str = opening.detail["seed"]
        self.trace = self._inherited = str(opening.detail.get("trace", ""))

    def follow(self, journal: list[Event]) -> None:
        """Catch up with events whose effects are already stored."""
        for event in reversed(journal):
            if event.kind in _CARRIES_TRACE:
                return self._caused_by(event)

    def _caused_by(self, event: Event) -> None:
        self.trace = codec.trace_of(event.payload) or self._inherited

    def fill(self, turn: Turn, fresh: list[Event]) -> None:
        cause, now = None, 0
        changes: dict[str, KvEntry] = {}
        settled: dict[str, KvEntry] | None = None
        for event in fresh:
            kind = event[0]
            now = event[3] or now
            if kind in _CARRIES_TRACE:
                cause = event
            elif kind in _EFFECTS:
                if cause is not None:
                    self._caused_by(cause)
                    cause = None
                if (effect := _EFFECTS[kind](self, event, now)) is not None:
                    turn.effects.append(effect)
            elif kind not in _STATE:
                continue
            elif kind == events.STATUS:
                turn.custom_status = event.payload
            elif kind in (events.KV_SET, events.KV_DELETE):
                changes[event.name] = KvEntry(event.name, event.payload or None, now)
            else:
                settled = {} if settled is None else settled
                settled |= changes
                changes = {}
        if cause is not None:
            self._caused_by(cause)
        if changes:
            turn.changes = list(changes.values())
        if settled is not None:
            turn.settled = list(settled.values())

    def _activity(self, event: Event, now: int) -> writes.Effect:
        _, op, name, _, _, _, options, arguments = event
        header = orjson.dumps((name, f"{self.seed}-{op}", self.trace, options))
        tag, affinity = (options.get("tag"), options.get("affinity")) if options else (None, None)
        affinity = affinity and scoped_key("affinity", "", affinity)
        return writes.Schedule(op, job_route(name, tag), b"%b\n%b" % (header, arguments), affinity)

    def _spawn(self, event: Event, now: int) -> writes.Effect:
        detail, arguments = dict(event.detail), event.payload
        id, exist_ok, send = detail.pop("id"), detail.pop("exist_ok", False), None
        if queue := detail.pop("send", None):
            arguments, _, message = arguments.rpartition(codec.SEPARATOR)
            send = writes.Send(id, QUEUE + queue, [(1, self._traced(message))])
        detail["parent"] = self.id
        seed = derive(self.seed, f"child {event.op}")
        chunk = opening_chunk(event.name, now, seed, self.trace, detail, arguments)
        spawn = writes.Spawn(id, event.name, chunk, detail.get("start"), send, exist_ok)
        if send is not None and exist_ok:
            return writes.Post(event.op, spawn)
        return writes.Launch(event.op, spawn, child=event.kind == events.CALL)

    def _send(self, event: Event, now: int) -> writes.Effect:
        id, key = event.detail["id"], event.detail.get("key")
        key = None if key is None else scoped_key(event.kind, event.name, key)
        send = writes.Send(id, event.name, [(1, self._traced(event.payload))], key)
        ask = event.kind == events.ASK
        if ask and key is not None:
            send.ticket = key_ticket(key)
        if name := event.detail.get("create"):  # The target is made by its first message.
            seed = derive(self.seed, f"child {event.op}")
            chunk = opening_chunk(name, now, seed, self.trace, {}, encode_arguments(()))
            return writes.Post(event.op, writes.Spawn(id, name, chunk, None, send, True), ask)
        return writes.Post(event.op, send, ask)

    def _drop(self, event: Event, now: int) -> writes.Effect | None:
        if event.name == events.CALL:
            return writes.StopChild(event.op, event.detail)
        return writes.StopJob(event.op) if event.name == events.ACTIVITY else None

    def _reply(self, event: Event, now: int) -> writes.Effect:
        if event.name.startswith(writes.NO_REPLY):  # As bytes, the reason reaches payload plugins.
            reason = codec.encode(event.name.removeprefix(writes.NO_REPLY))
            return writes.Reply(event.detail, writes.NO_REPLY, reason)
        return writes.Reply(event.detail, event.name, event.payload)

    def _bury(self, event: Event, now: int) -> writes.Effect:
        arrived = event.detail.get("arrived", event.arrived)
        envelope = Envelope(event.name, event.position, 1, arrived, event.payload)
        return writes.Bury(envelope, event.detail["reason"].replace("\0", "\\0").encode())

    def _traced(self, payload: bytes) -> bytes:
        return codec.with_trace(payload, self.trace) if self.trace else payload


_EFFECTS = {
    events.ACTIVITY: Effects._activity,
    events.CALL: Effects._spawn,
    events.SPAWN: Effects._spawn,
    events.SEND: Effects._send,
    events.ASK: Effects._send,
    events.DROPPED: Effects._drop,
    events.REPLY: Effects._reply,
    events.DEAD_LETTER: Effects._bury,
    events.REJECTED: Effects._bury,
}


def opening_chunk(
    name: str, now: int, seed: str, trace: str, detail: dict[str, Any], arguments: bytes
) -> bytes:
    """Chunk 0 of a new actor, whoever spawns it."""
    detail = {"seed": seed, **detail, "trace": trace} if trace else {"seed": seed, **detail}
    return pack([new_event((events.CREATED, 0, name, now, 0, 0, detail, arguments))])
