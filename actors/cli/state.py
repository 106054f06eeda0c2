"""What an actor's function last started with, which for an entity is its state and alarms."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Final, NamedTuple

import perdure
from perdure.cli.looking import OPENINGS
from perdure.cli.text import journal_time

_CALLS: Final = ("message", "calls")


class Alarm(NamedTuple):
    name: str
    due: datetime
    method: str
    args: list[Any]


class Start(NamedTuple):
    arguments: list[Any] | None = None  # Of any actor but an entity.
    state: dict[str, Any] | None = None
    alarms: tuple[Alarm, ...] = ()


async def last_start(ref: perdure.Ref[Any], info: perdure.Info) -> Start:
    history = await ref.history(with_kv=False)
    arguments = next(event for event in reversed(history) if event.kind in OPENINGS).value
    # The store does not mark entities, so one is known by its id and by the queue that it reads.
    inputs = [(event.kind, event.name) for event in history]
    inputs += ((wait.kind, wait.name) for wait in info.waiting_for)
    if info.id.startswith(f"{info.name}:") and _CALLS in inputs:
        match arguments:
            case [dict(state)] | [dict(state), None]:
                return Start(state=state)
            case [dict(state), {"set": dict(by_name), "failed": _}]:
                alarms = (
                    Alarm(name, journal_time(due), call["method"], call["args"])
                    for name, (due, call) in by_name.items()
                )
                return Start(state=state, alarms=tuple(sorted(alarms, key=lambda a: a.due)))
    return Start(arguments)
