"""`App`: where actors and activities are registered, and a runtime is opened."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, Concatenate, Literal, Protocol, overload

from perdure.blocking.client import serve_activities
from perdure.builtin import BUILT_IN
from perdure.builtin.entities import entity_actor
from perdure.client.client import Client, host_of
from perdure.client.opening import Opening
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.catalog import Catalog
from perdure.definitions.definition import Raises, require_label
from perdure.definitions.entity import declare
from perdure.engine.context import Context
from perdure.journal.errors import UsageError
from perdure.journal.generics import Async, E, P, R
from perdure.journal.limits import Limits
from perdure.journal.time import Duration, micros, seconds
from perdure.plugins.retry import Retry
from perdure.runtime.host import Durability, Host, Location, Options
from perdure.runtime.worker import Settings


class ActorDecorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Context, P], Async[R]], /) -> Actor[P, R]: ...


class ActivityDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Async[R]], /) -> Activity[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Activity[P, R]: ...


class EntityDecorator(Protocol):
    def __call__(self, cls: type[E], /) -> type[E]: ...


class Runtime(Client):
    """A client that also runs actors and activities."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        if host.worker is not None:
            serve_activities(self)(host.worker.activities)

    async def serve(self) -> None:
        """Wait until the runtime is closed. If it crashes, raise `RuntimeClosed`."""
        await host_of(self).stopping.wait()
        host_of(self).raise_failure()

    @property
    def healthy(self) -> bool:
        """False while the worker cannot commit, and once the runtime crashes or begins to close."""
        worker = host_of(self).worker
        return not host_of(self).stopping.is_set() and (worker is None or worker.healthy)


class App:
    def __init__(self) -> None:
        self._catalog = Catalog(BUILT_IN)

    @overload
    def actor(self, function: Callable[Concatenate[Context, P], Async[R]], /) -> Actor[P, R]: ...
    @overload
    def actor(
        self,
        /,
        *,
        name: str | None = None,
        version: int = 1,
        raises: Raises = (),
        concurrency: int | None = None,
        group_concurrency: int | None = None,
    ) -> ActorDecorator: ...
    def actor(self, function: Any = None, /, **settings: Any) -> Any:
        """Register an `async def` whose first parameter is a `Context`.

        An exception of a class in `raises` fails the actor. Most others stall it, as bugs.
        """
        return self._register(lambda each: Actor(each, **settings), function)

    @overload
    def activity(self, function: Callable[P, Async[R]], /) -> Activity[P, R]: ...
    @overload
    def activity(self, function: Callable[P, R], /) -> Activity[P, R]: ...
    @overload
    def activity(
        self,
        /,
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        tag: str | None = None,
        raises: Raises = (),
        concurrency: int | None = None,
        rate: float | None = None,
        group_concurrency: int | None = None,
        group_rate: float | None = None,
        process: bool = False,
        on_crash: Literal["retry", "fail"] = "retry",
    ) -> ActivityDecorator: ...
    def activity(self, function: Any = None, /, **settings: Any) -> Any:
        """Register a function that may do I/O. A plain `def` runs in a thread."""
        return self._register(lambda each: Activity(each, **settings), function)

    @overload
    def entity(self, cls: type[E], /) -> type[E]: ...
    @overload
    def entity(
        self, /, *, name: str | None = None, raises: Raises = (), version: int = 1
    ) -> EntityDecorator: ...
    def entity(self, cls: Any = None, /, **settings: Any) -> Any:
        """Register a dataclass or pydantic model whose methods take `(self, ctx, ...)`.

        An exception of a class in `raises` reaches the asker as itself, others as `AskFailed`.
        State of an older `version` goes through the class's `migrate(state, version)` as it loads.
        """

        def register(cls: Any) -> Any:
            self._catalog.register(entity_actor(declare(cls, **settings)))
            return cls

        return register if cls is None else register(cls)

    def _register(self, define: Callable[[Any], Any], function: Any) -> Any:
        if function is None:
            return partial(self._register, define)
        self._catalog.register(definition := define(function))
        return definition

    def include(self, other: App) -> None:
        """Register everything that another app has so far."""
        for definition in list(other._catalog.definitions):
            self._catalog.add(definition)

    def open(
        self,
        store: Location,
        *,
        deps: Any = None,
        plugins: Iterable[object] = (),
        durability: Durability = "full",
        max_resident: int = 10_000,
        max_activities: int = 100,
        tags: Collection[str] = (),
        lease: Duration = 10,
        grace: Duration = 5,
        limits: Limits | None = None,
        retention: Duration | None = None,
    ) -> Opening[Runtime]:
        """For `async with`: run this app's actors on the current event loop during the block."""
        if isinstance(tags, str):
            raise UsageError(f"tags takes a list, such as tags=[{tags!r}]")
        tags = [require_label(tag, "a tag") for tag in tags]
        catalog = Catalog(self._catalog.definitions)  # What is registered later is not served.
        work = Settings(catalog, deps, max_resident, max_activities, tags, micros(lease))
        keep = None if retention is None else seconds(retention)
        if keep is not None and keep < 0:
            raise UsageError(f"retention cannot be negative, as {retention!r} is")
        options = Options(
            store, plugins, durability, limits, retention=keep, grace=seconds(grace), work=work
        )
        return Opening(options, Runtime)


def catalog_of(app: App) -> Catalog:
    return app._catalog
