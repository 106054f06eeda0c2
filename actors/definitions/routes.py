"""Routes: the texts under which work waits in a store for a worker that can run it."""

import sys

from perdure.journal.events import FORMAT, RULES


def actor_route(name: str, version: int) -> str:
    """The stamp of a started incarnation. Until then its route is just its name."""
    return sys.intern(f"{name}\tv{version}\tr{RULES}\tf{FORMAT}")


def job_route(name: str, tag: str | None) -> str:
    return f"{name}\tactivity\t{tag or ''}"
