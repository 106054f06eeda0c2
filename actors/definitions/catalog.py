"""The actors and activities that a worker has, by name."""

import inspect
from collections.abc import Collection, Iterable
from types import CodeType
from typing import Any, TypeAlias

from perdure.definitions.activity import Activity, as_job
from perdure.definitions.actor import Actor
from perdure.definitions.definition import Definition
from perdure.definitions.routes import actor_route, job_route
from perdure.journal.errors import UsageError
from perdure.journal.writes import Quota

Runnable: TypeAlias = Actor[..., Any] | Activity[..., Any]


class Catalog:
    """Actors and activities share one namespace, because either can be spawned."""

    def __init__(self, definitions: Iterable[Runnable]) -> None:
        self.actors: dict[str, dict[int, Actor[..., Any]]] = {}
        self.activities: dict[str, Activity[..., Any]] = {}
        self.definitions: list[Runnable] = []
        for definition in definitions:
            self.add(definition)

    def _holder(self, definition: Runnable) -> Runnable | None:
        """What is registered under the definition's name and version."""
        versions = self.actors.get(definition.name, {})
        if isinstance(definition, Activity) or definition.is_entity:
            return self.activities.get(definition.name) or next(iter(versions.values()), None)
        return self.activities.get(definition.name) or versions.get(definition.version)

    def register(self, definition: Runnable) -> None:
        """As `add`, but a definition that is run again, as in a notebook, replaces the old one."""
        holder = self._holder(definition)
        if type(holder) is type(definition) and _is_rerun(holder.origin, definition.origin):
            self.definitions.remove(holder)
            self.activities.pop(holder.name, None)
            versions = self.actors[holder.name]
            for version in [v for v, each in versions.items() if each.origin is holder.origin]:
                del versions[version]
        self.add(definition)

    def add(self, definition: Runnable) -> None:
        name, holder = definition.name, self._holder(definition)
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
        oldest = 1 if definition.is_entity else definition.version
        served = dict.fromkeys(range(oldest, definition.version + 1), definition)
        self.actors.setdefault(name, {}).update(served)

    def require_no_namesake(self, target: object) -> None:
        """Refuse `target` if other code has its name here, since a call stores only the name."""
        if not isinstance(target, Definition) or target.origin is None:
            return
        versions = self.actors.get(target.name)
        if versions and self.activities.get(target.name) is not target:
            # Other versions of an actor are allowed. An activity is listed as its one-step job.
            holder = versions.get(target.version) if isinstance(target, Actor) else None
            if holder is None and (target.name in self.activities or not isinstance(target, Actor)):
                holder = versions[max(versions)]
            if holder is not None and holder.origin is not target.origin:
                _require_same_origin(target.name, holder.origin, target.origin)

    def newest(self, name: str) -> Actor[..., Any]:
        versions = self.actors[name]
        return versions[max(versions)]

    def summary(self) -> list[str]:
        """The app's own definitions, such as "order v2" and "charge"."""
        own = (each for each in self.definitions if not each.name.startswith("perdure."))
        return sorted(f"{e.name} v{e.version}" if isinstance(e, Actor) else e.name for e in own)

    def actor_routes(self) -> frozenset[str]:
        pinned = (actor_route(name, v) for name, versions in self.actors.items() for v in versions)
        return frozenset((*self.actors, *pinned))

    def outdated_routes(self) -> list[str]:
        """Those of the versions of actors that have a newer one here."""
        actors = (actor for versions in self.actors.values() for actor in versions.values())
        return [actor_route(actor.name, actor.version) for actor in actors if self.has_newer(actor)]

    def has_newer(self, actor: Actor[..., Any]) -> bool:
        return max(self.actors[actor.name]) > actor.version

    def actor_quotas(self) -> dict[str, Quota]:
        """By route. The newest version's limits hold for all."""
        limited = {name: quota for name in self.actors if (quota := self.newest(name).quota)}
        return limited | {actor_route(n, v): limited[n] for n in limited for v in self.actors[n]}

    def job_routes(self, tags: Collection[str]) -> dict[str, Quota | None]:
        routes: dict[str, Quota | None] = {}
        for name, activity in self.activities.items():
            untagged = [None] if activity.tag is None or activity.tag in tags else []
            routes |= {job_route(name, tag): activity.quota for tag in (*untagged, *tags)}
        return routes


def _require_same_origin(name: str, registered: Any, given: Any) -> None:
    if registered == given:
        return
    # A script that is also imported defines everything twice. Closures and methods may differ.
    code, other = _code_of(registered), _code_of(given)
    same_place = code and other and _place(code) == _place(other)
    inner = inspect.unwrap(given)
    if not same_place or getattr(inner, "__closure__", None) or inspect.ismethod(inner):
        raise UsageError(
            f"this app has another function or class named {name!r}, which would run in place of "
            f"the one that was passed{f' ({_place(other)})' if other else ''}. Pass the one that "
            "the runtime was opened with, or give one of them another name= and include its app"
        )


def _is_rerun(old: Any, new: Any) -> bool:
    """Whether `new` comes from compiling the top-level definition of `old` again."""
    old_code, new_code = _code_of(old), _code_of(new)
    if old_code is None or new_code is None or old_code is new_code:
        return False
    names = {
        (getattr(each, "__module__", ""), getattr(each, "__qualname__", "")) for each in (old, new)
    }
    if len(names) > 1 or "<locals>" in new_code.co_qualname:
        return False
    return old_code.co_filename != new_code.co_filename or _place(old_code) == _place(new_code)


def _code_of(origin: Any) -> CodeType | None:
    """The code of a function, or of a class's first method."""
    if isinstance(origin, type):
        origin = next(filter(inspect.isfunction, vars(origin).values()), None)
    return getattr(inspect.unwrap(origin), "__code__", None)


def _place(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"
