"""The actors and activities that a worker has, by name."""

from collections.abc import Collection, Iterable
from typing import Any

from perdure.definitions import Activity, Actor, actor_route, as_job, job_route
from perdure.journal.errors import UsageError
from perdure.journal.writes import Quota


class Catalog:
    """Actors and activities share one namespace, because either can be spawned."""

    def __init__(self, definitions: Iterable[Actor[..., Any] | Activity[..., Any]]) -> None:
        self.actors: dict[str, dict[int, Actor[..., Any]]] = {}
        self.activities: dict[str, Activity[..., Any]] = {}
        self.definitions: list[Actor[..., Any] | Activity[..., Any]] = []
        for definition in definitions:
            self.add(definition)

    def add(self, definition: Actor[..., Any] | Activity[..., Any]) -> None:
        name = definition.name
        versions = self.actors.get(name, {})
        if isinstance(definition, Activity):
            holder = self.activities.get(name) or next(iter(versions.values()), None)
        else:
            holder = self.activities.get(name) or versions.get(definition.version)
        if holder is definition:
            return
        if holder is not None:
            raise UsageError(
                f"the name {name!r} is taken by {holder!r}. Give one of them another name=, or "
                "if they are versions of one actor, another version="
            )
        self.definitions.append(definition)
        if isinstance(definition, Activity):
            self.activities[name] = definition
            definition = as_job(definition)
        self.actors[name] = versions | {definition.version: definition}

    def newest(self, name: str) -> Actor[..., Any]:
        versions = self.actors[name]
        return versions[max(versions)]

    def actor_routes(self) -> frozenset[str]:
        stamps = (actor_route(name, v) for name, versions in self.actors.items() for v in versions)
        return frozenset((*self.actors, *stamps))

    def job_routes(self, tags: Collection[str]) -> dict[str, Quota | None]:
        routes: dict[str, Quota | None] = {}
        for name, activity in self.activities.items():
            limited = activity.concurrency is not None or activity.rate is not None
            quota = Quota(name, activity.concurrency, activity.rate) if limited else None
            untagged = [None] if activity.tag is None or activity.tag in tags else []
            routes |= {job_route(name, tag): quota for tag in (*untagged, *tags)}
        return routes
