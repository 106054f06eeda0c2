"""The order in which a worker runs its actors while many more are ready than one round can take."""

from collections import OrderedDict
from collections.abc import Container
from itertools import takewhile
from typing import Any, Final, TypeAlias

from perdure.journal.time import SECOND
from perdure.runtime.plan import Resident

_LONG: Final = SECOND

_Level: TypeAlias = OrderedDict[Any, Any]  # Of further levels, or at the last of actors.


class Rotation:
    """By priority, and then names, groups and parents take turns, as they do in the store."""

    def __init__(
        self, ready: OrderedDict[Resident, None], newly_claimed: Container[Resident]
    ) -> None:
        self._ready = ready
        self._newly_claimed = newly_claimed
        self._by_priority: dict[int, _Level] = {}
        self._listed: set[Resident] = set()  # Any other in a level has run or been dropped.

    def catch_up(self, now: int) -> None:
        """List the actors that have become ready since the last call."""
        fresh = [*takewhile(lambda actor: actor not in self._listed, reversed(self._ready))]
        self._listed.update(fresh)
        for actor in reversed(fresh):
            priority, group, parent = actor.place
            level = self._by_priority.setdefault(priority, OrderedDict())
            for key in (actor.name, group, (parent, self._has_slept(actor, now))):
                level = level.get(key) or level.setdefault(key, OrderedDict())
            level[actor] = None

    def _has_slept(self, actor: Resident, now: int) -> bool:
        """Actors that wake from long timers come in crowds, so they take turns with the rest.

        One that is newly claimed counts among the rest, as further claims wait for it.
        """
        if actor.dirty or actor.engine is None or actor in self._newly_claimed:
            return False
        return actor.engine.now < now - _LONG

    def pop(self, oldest: bool) -> Resident:
        """Take the next actor out of the ready ones, or the one that has waited longest."""
        actor = next(iter(self._ready)) if oldest else None
        while actor is None or actor not in self._ready:
            priority = max(self._by_priority)
            actor = _next_of(self._by_priority[priority])
            if not self._by_priority[priority]:
                del self._by_priority[priority]
        del self._ready[actor]
        self._listed.discard(actor)
        return actor

    def forget(self, actor: Resident) -> None:
        self._listed.discard(actor)

    def clear(self) -> None:
        self._by_priority.clear()
        self._listed.clear()


def _next_of(level: _Level) -> Resident:
    key, inner = level.popitem(last=False)
    actor: Resident = key if inner is None else _next_of(inner)
    if inner:
        level[key] = inner
    return actor
