"""A journal's events as the rows of a page."""

from typing import Any, Final, NamedTuple

from perdure import Event, PayloadError
from perdure.journal.details import target_of
from perdure.journal.wording import TO_ACTORS, other_actor, particulars

# What happens to an actor. Every other event is something that its code did about the last one.
INPUTS: Final = frozenset(
    {"message", "messages", "signal", "dead_letter", "empty", "fired", "result", "ready"}
    | {"cancel_requested", "terminated"}
)
OPERATIONS: Final = (*TO_ACTORS, "timer", "activity")
OPERATION_ENDS: Final = ("result", "fired", "dropped")


class Line(NamedTuple):
    number: int  # From 1.
    event: Event
    is_input: bool
    subject: str
    other: str | None  # The id of the actor that the event concerns.


def lines(history: list[Event], start: int, stop: int) -> list[Line]:
    operations = {event.op: event for event in history[:stop] if event.kind in OPERATIONS}
    found = []
    for number, event in enumerate(history[start:stop], start + 1):
        cause = operations.get(event.op, event) if event.kind in OPERATION_ENDS else event
        outcome = f": {event.name}" if event.kind == "result" else ""
        subject = f"{plain_name(cause)} {particulars(cause)}".strip() + outcome
        is_input = event.kind in INPUTS or event.kind in ("created", "started")
        found.append(Line(number, event, is_input, subject, other_actor(cause)))
    return found


def plain_name(event: Event) -> str:
    """The event's name, less the prefix that tells a queue from a signal."""
    prefixed = event.kind in ("send", "ask", "dead_letter", "rejected")
    prefixed |= event.kind == "released" and "spawn" not in target_of(event)
    return event.name.partition(":")[2] if prefixed else event.name


def holds_error(event: Event) -> bool:
    return event.kind == "failed" or (event.kind in ("result", "reply") and event.name == "error")


def value_of(event: Event) -> Any:
    try:
        return event.value
    except PayloadError as error:
        return f"<unreadable: {error}>"
