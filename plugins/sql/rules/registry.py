"""The rule for each type of write."""

from collections.abc import Callable
from typing import Any, Final, TypeVar

from perdure.journal.rows import Address
from perdure.journal.writes import Poll
from perdure.plugins.sql.cache import ActorKey

W = TypeVar("W")
F = TypeVar("F", bound=Callable[..., object])


class Needs:
    """The rows that a commit's writes name, so that a few statements can load them all."""

    __slots__ = (
        "actors",
        "spawned",
        "ending",
        "keys",
        "jobs",
        "stops",
        "requests",
        "poll",
        "fresh",
    )

    def __init__(self, actors: list[ActorKey]) -> None:
        self.actors = actors
        self.spawned: list[str] = []
        self.fresh: list[str] = []  # Those of `spawned` that are not expected to exist.
        self.ending: list[ActorKey] = []
        self.keys: list[tuple[str, str]] = []  # Actor ids and send keys.
        self.jobs: list[Address] = []
        self.stops: list[tuple[int, int]] = []  # Uids and operations.
        self.requests: list[tuple[int, str]] = []  # Uids and tickets.
        self.poll: Poll | None = None


NEEDS: Final[dict[type, Callable[[Needs, Any], None]]] = {}
RULES: Final[dict[type, Callable[..., object]]] = {}


def rule(kind: type[W], needs: Callable[[Needs, W], None] = lambda *_: None) -> Callable[[F], F]:
    """Register the function that applies a kind of write. `needs` notes the rows that it uses."""

    def register(apply: F) -> F:
        NEEDS[kind], RULES[kind] = needs, apply
        return apply

    return register


def actor_by_id(needs: Needs, write: Any) -> None:
    needs.actors.append(write.id)


def actor_by_uid(needs: Needs, write: Any) -> None:
    needs.actors.append(write.uid)
