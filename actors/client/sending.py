"""The one way by which a client sends, asks and spawns."""

from typing import Any

from perdure.engine.effects import opening_chunk
from perdure.engine.incarnation import derive
from perdure.journal import codec, events, writes
from perdure.journal.events import Event, pack
from perdure.runtime.host import Host


def encode_message(host: Host, id: str, action: str, name: str, value: Any) -> bytes:
    host.limits.check_name(name, "a queue or signal name")
    payload = codec.encode(value)
    host.limits.check_payload(payload, "a message")
    if host.plugins.traces and (trace := host.plugins.trace(action, id)):
        return codec.with_trace(payload, trace)
    return payload


def encode_reason(host: Host, reason: str) -> bytes:
    payload = codec.encode(reason, str)
    host.limits.check_payload(payload, "the reason")
    return payload


def termination(host: Host, id: str, reason: str) -> writes.Terminate:
    payload = encode_reason(host, reason)
    event = Event(events.TERMINATED, at=host.env.now(), payload=payload)
    return writes.Terminate(id, pack([event]), payload)


def spawn_write(
    host: Host, id: str, name: str, arguments: bytes, detail: dict[str, Any], trace: str = ""
) -> writes.Spawn:
    seed = derive(host.env.token(), id)  # Test runtimes with one seed draw the same tokens.
    chunk = opening_chunk(name, host.env.now(), seed, trace, detail, arguments)
    return writes.Spawn(id, name, chunk, detail.get("start"))
