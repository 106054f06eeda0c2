"""Events in words, for `JournalMismatch`, `perdure history` and the inspector."""

from typing import Final

from perdure.journal import events
from perdure.journal.details import (
    batch_of,
    burial_of,
    cut_of,
    labels_of,
    number_of,
    opening_of,
    target_of,
    text_of,
)
from perdure.journal.events import Event
from perdure.journal.time import to_datetime

TO_ACTORS: Final = (events.CALL, events.SPAWN, events.SEND, events.ASK, events.CANCEL, events.AWAIT)
OPENINGS: Final = (events.CREATED, events.CHECKPOINT)
_LONGEST_VALUE: Final = 200


def describe(event: Event) -> str:
    """The whole event, such as "activity 'charge' with [15] (operation 2)"."""
    other = other_actor(event)
    parts = [event.kind, event.name and repr(event.name), other and repr(other), particulars(event)]
    if event.payload:
        value = repr(event.value)
        parts.append(f"with {value[:_LONGEST_VALUE]}{'...' if value[_LONGEST_VALUE:] else ''}")
    if event.op:
        parts.append(f"(operation {event.op})")
    return " ".join(filter(None, parts))


def particulars(event: Event) -> str:
    """What the event records besides its name, its value and the other actor."""
    match event.kind:
        case events.MESSAGES:
            return f"\N{MULTIPLICATION SIGN}{batch_of(event)['count']:,}"
        case events.TIMER:
            return f"until {to_datetime(number_of(event)).isoformat()}"
        case events.DEAD_LETTER | events.REJECTED:
            return f"({burial_of(event)['reason']})"
        case events.REFUSED:
            return f"({text_of(event)})"
        case events.RETRIED | events.REWOUND:
            return f"from after event {cut_of(event)['to']:,}"
        case events.LABEL:
            return " ".join(f"{key!r}={value!r}" for key, value in labels_of(event).items())
        case events.WON:
            return f"branch {number_of(event)}"
        case events.CONTINUED:
            return f"carrying {number_of(event):,} unread"
    if event.kind in OPENINGS or not isinstance(event.detail, dict):
        return ""
    options = event.detail.items()
    return " ".join(f"{name}={value!r}" for name, value in options if value and name != "id")


def other_actor(event: Event) -> str | None:
    """The id of the actor that a command addresses, or of a new actor's parent."""
    if event.kind in TO_ACTORS or event.kind == events.RELEASED:
        return target_of(event)["id"]
    return opening_of(event).get("parent") if event.kind == events.CREATED else None
