"""What an actor's own code writes to its streams. Replay does not expect it, as with the status."""

from __future__ import annotations

from typing import TYPE_CHECKING

from perdure.engine.checks import check_item
from perdure.journal import events
from perdure.journal.errors import UsageError

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation


def write_item(engine: Incarnation, stream: str, payload: bytes) -> None:
    """An empty payload closes the stream. An entity's method holds both until it commits."""
    check_item(engine, stream, payload)
    method = engine.method
    if stream in engine.closed or (method is not None and stream in method.closing):
        if payload:
            raise UsageError(f"the stream {stream!r} has been closed. Emit to another")
    elif method is None:
        record_item(engine, stream, payload)
    else:
        method.items.append((stream, payload))
        method.closing += () if payload else (stream,)


def record_item(engine: Incarnation, stream: str, payload: bytes) -> None:
    if not payload:
        engine.closed = engine.closed or {}
        engine.closed[stream] = None
    if engine.recording is None:
        engine.record(events.EMIT if payload else events.CLOSE_STREAM, 0, stream, None, payload)
