"""Routes: the texts under which work waits in a store for a worker that can run it.

Only this module knows their layout. The runtime and the store just compare them.
"""

import sys
from typing import NamedTuple, Self

from perdure.journal.events import FORMAT, RULES


def actor_route(name: str, version: int) -> str:
    """The route of a started incarnation. Before the start, its route is the actor's name."""
    return sys.intern(f"{name}\tv{version}\tr{RULES}\tf{FORMAT}")


def job_route(name: str, tag: str | None) -> str:
    return f"{name}\tactivity\t{tag or ''}"


class Route(NamedTuple):
    """What a worker must have registered to take the work on a route."""

    name: str
    version: int | None = None  # Of an actor that has started.
    tag: str | None = None  # Of an activity.

    @classmethod
    def parse(cls, stored: str) -> Self:
        match stored.split("\t"):
            case [name, "activity", tag]:
                return cls(name, tag=tag or None)
            case [name, version, *_]:
                return cls(name, int(version.removeprefix("v")))
        return cls(stored)

    def __str__(self) -> str:
        if self.tag:
            return f"{self.name} (tag {self.tag})"
        return f"{self.name} v{self.version}" if self.version else self.name
