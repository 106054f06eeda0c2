"""Journal events in words."""

from datetime import timedelta
from typing import Any, Final, NamedTuple

from perdure import Event, PayloadError
from perdure.inspector.text import count, length

# What happens to an actor. Every other event is something that its code did about the last one.
INPUTS: Final = frozenset(
    {"message", "messages", "signal", "dead_letter", "empty", "fired", "result", "ready"}
    | {"cancel_requested", "terminated"}
)
TO_OTHERS: Final = frozenset({"call", "spawn", "send", "ask"})
OPERATIONS: Final = TO_OTHERS | {"timer", "activity"}


class Line(NamedTuple):
    number: int  # From 1.
    event: Event
    is_input: bool
    subject: str
    other: str | None  # The id of the actor that it concerns.


def lines(history: list[Event], start: int, stop: int) -> list[Line]:
    operations = {event.op: event for event in history[:stop] if event.kind in OPERATIONS}
    found = []
    for number, event in enumerate(history[start:stop], start + 1):
        cause = operations.get(event.op) if event.kind in ("result", "fired", "dropped") else event
        cause = cause or event
        text = subject(cause) + (f": {event.name}" if event.kind == "result" else "")
        is_input = event.kind in INPUTS or event.kind in ("created", "started")
        found.append(Line(number, event, is_input, text, other_actor(cause)))
    return found


def subject(event: Event) -> str:
    match event.kind:
        case "started":
            return f"{event.name} v{event.detail['version']}"
        case "messages":
            return f"{event.name} \N{MULTIPLICATION SIGN}{event.detail['count']:,}"
        case "timer":
            return length(timedelta(microseconds=max(event.detail - event.at, 0)))
        case "send" | "ask":
            return channel(event)
        case "dead_letter" | "rejected":
            return f"{channel(event)}: {event.detail['reason']}"
        case "won":
            return f"branch {event.detail}"
        case "refused":
            return f"{event.name}: {event.detail}"
        case "continued":
            return f"with {count(event.detail, 'unread message')}"
    return event.name


def channel(event: Event) -> str:
    return event.name.partition(":")[2]


def other_actor(event: Event) -> str | None:
    if event.kind in TO_OTHERS:
        return str(event.detail["id"])
    return event.detail.get("parent") if event.kind == "created" else None


def holds_error(event: Event) -> bool:
    return event.kind == "failed" or (event.kind in ("result", "reply") and event.name == "error")


def value_of(event: Event) -> Any:
    try:
        return event.value
    except PayloadError as error:
        return f"<unreadable: {error}>"


def entity_method(message: Event) -> str | None:
    """All of an entity's messages come by one queue, so its name would say nothing."""
    call = value_of(message) if message.name == "calls" else None
    return str(call["method"]) if isinstance(call, dict) and "method" in call else None
