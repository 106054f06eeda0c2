"""What a turn tells the store about an actor's open operations."""

from typing import Final

import orjson

from perdure.engine.effects import shared_ticket
from perdure.engine.incarnation import Incarnation
from perdure.journal.details import opening_of
from perdure.journal.rows import Address
from perdure.journal.time import SECOND
from perdure.journal.writes import Dependency

DEADLOCK_AFTER: Final = SECOND  # Of waiting only for other actors, until the store is told.
_MOST_DEPENDENCIES: Final = 1000
_WAITS_SHOWN: Final = 20


def waits_of(engine: Incarnation) -> bytes:
    waits: list[tuple[str, str, int | None, int]] = []
    for op in engine.open.values():
        kind, name, deadline = op.describe()
        waits.append((kind, name, deadline, op.since))
        if len(waits) == _WAITS_SHOWN:
            break
    return b"%b" % orjson.dumps(waits)  # A copy, as what orjson returns holds 4 KB.


def may_be_deadlocked(engine: Incarnation, unread: int) -> bool:
    """Whether the actor waits only for other actors, and another may be waiting for it."""
    dependencies = engine.dependencies
    if not len(engine.open) - engine.watching == len(dependencies) <= _MOST_DEPENDENCIES:
        return False
    awaited = unread or engine.requests or "parent" in opening_of(engine.opening)
    return bool(awaited) or any(op.channel for op in dependencies.values())


def dependencies_of(engine: Incarnation, uid: int) -> list[Dependency]:
    found = []
    for number, op in engine.dependencies.items():
        ticket = shared_ticket(op.channel, op.detail) or Address(uid, engine.number, number).ticket
        found.append(Dependency(op.detail["id"], op.channel, ticket))
    return found
