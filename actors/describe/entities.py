"""Reading an entity's state, alarms and calls from its journal, without its class."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from perdure.journal.errors import PayloadError
from perdure.journal.time import to_datetime

if TYPE_CHECKING:
    from perdure.client.views import Info
    from perdure.journal.events import Event

_CALL: Final = ("message", "calls")  # The kind and name of the input that calls a method.
_WITH_STATE: Final = ("created", "checkpoint", "saved")


class Alarm(NamedTuple):
    name: str
    due: datetime
    method: str
    args: list[Any]


class Start(NamedTuple):
    """What an actor's function last started with."""

    arguments: list[Any] | None = None  # Of any actor but an entity.
    state: dict[str, Any] | None = None
    alarms: tuple[Alarm, ...] = ()


def last_start(info: Info, history: list[Event]) -> Start:
    from perdure.describe.history import abandoned_in  # Here, so that `--help` stays quick.

    abandoned = abandoned_in(history)
    standing = [event for number, event in enumerate(history, 1) if number not in abandoned]
    arguments = next(e for e in reversed(standing) if e.kind in _WITH_STATE).value
    # The store does not mark entities, so one is known by its id and by the queue that it reads.
    inputs = [(event.kind, event.name) for event in history]
    inputs += ((wait.kind, wait.name) for wait in info.waiting_for)
    if info.id.startswith(f"{info.name}:") and _CALL in inputs:
        match arguments:
            case [dict(state)] | [dict(state), None, *_]:
                return Start(state=state)
            case [dict(state), {"set": dict(by_name), "failed": _}, *_]:
                alarms = (
                    Alarm(name, to_datetime(due), call["method"], call["args"])
                    for name, (due, call) in by_name.items()
                )
                return Start(state=state, alarms=tuple(sorted(alarms, key=lambda a: a.due)))
    return Start(arguments)


def method_called(event: Event) -> str | None:
    """The method's name, if the event is a call to an entity."""
    with suppress(PayloadError):
        call = event.value if (event.kind, event.name) == _CALL else None
        if isinstance(call, dict) and "method" in call:
            return str(call["method"])
    return None
