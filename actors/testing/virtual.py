"""`open`: a runtime on virtual time."""

import copy
import inspect
import math
import time
import warnings
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any, Final, TypeAlias

from perdure.app import App, Runtime, catalog_of
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.catalog import Catalog, Runnable
from perdure.journal.errors import UsageError
from perdure.journal.time import SECOND, Duration, from_datetime, micros, seconds, to_datetime
from perdure.plugins.sqlite.files import MEMORY
from perdure.runtime.host import Options
from perdure.testing.chaos import Calm
from perdure.testing.cluster import Cluster
from perdure.testing.histories import replay_all

Mocks: TypeAlias = Mapping[Any, Callable[..., Any]]

PATIENCE: Final = 2


class StallWarning(UserWarning):
    """A test ended while one of its actors was stalled by a bug."""


class VirtualRuntime(Runtime):
    """A runtime whose clock moves only when the test waits."""

    def __init__(self, cluster: Cluster, app: App, mocks: Mocks | None) -> None:
        super().__init__(cluster.client.host)
        self._cluster = cluster
        self._app = app
        self._mocks = mocks

    def now(self) -> datetime:
        return to_datetime(self._cluster.conductor.now)

    async def advance(self, duration: Duration) -> None:
        """Run everything that falls due in this much time, in order, until all is still again."""
        if seconds(duration) < 0:
            raise UsageError(f"time cannot go back, so it cannot advance by {duration!r}")
        self._cluster.client.host.committer.require_usable()
        await self._cluster.advance(micros(duration))

    async def restart(self, app: App | None = None, *, mocks: Mocks | None = None) -> None:
        """Let the worker settle, then replace it with one that knows only what is stored.

        Running activities are cancelled, and run again. `app` and `mocks` replace the old ones.
        """
        app, mocks = self._app if app is None else app, self._mocks if mocks is None else mocks
        catalog = _mocked(app, mocks)
        await self.advance(0)
        self._app, self._mocks = app, mocks
        self._cluster.deploy(catalog)
        for worker in self._cluster.workers:
            worker.stop()
        await self.advance(0)


@asynccontextmanager
async def open(
    app: App,
    *,
    mocks: Mocks | None = None,
    start: datetime | None = None,
    skip_time: bool = True,
    patience: Duration = PATIENCE,
    seed: int = 0,
    **options: Any,
) -> AsyncIterator[VirtualRuntime]:
    """For `async with`: run the app on an empty store in memory, and on a clock of its own.

    The clock moves in `rt.advance`, and with `skip_time` also while the test waits for an actor.
    It stands still for a running activity, for up to `patience` of real time. `seed` decides ids
    and random numbers. The other options are those of `App.open`.
    """
    now = int(time.time()) * SECOND if start is None else from_datetime(start)
    settings = virtual_options(app, mocks, options)
    cluster = Cluster(settings, Calm(), seed, now, seconds(patience), skip_time=skip_time)
    async with cluster.opened():
        yield VirtualRuntime(cluster, app, mocks)
        if stalls := cluster.stalls():
            warnings.warn(stalls, StallWarning, stacklevel=3)


async def audit(rt: VirtualRuntime) -> None:
    """Check that no actor has stalled, and that every history replays."""
    if rt._cluster.stalls():
        raise AssertionError("an actor has stalled")
    async for info in rt.list():
        ref, numbers = rt.ref(info.id), range(1, info.incarnation + 1)
        replay_all(rt._cluster.catalog, [e for n in numbers for e in await ref.history(n)])


def virtual_options(app: App, mocks: Mocks | None, options: dict[str, Any]) -> Options:
    """Options with an endless lease and no grace, so that nothing waits in real time."""
    catalog = _mocked(app, mocks)
    options = options | {"lease": math.inf, "grace": 0}
    real = app.open(MEMORY, **options).options
    assert real.work is not None
    return replace(real, work=replace(real.work, catalog=catalog))


def _mocked(app: App, mocks: Mocks | None) -> Catalog:
    if not isinstance(app, App):
        raise UsageError(f"expected a perdure.App, not {app!r}")
    if not isinstance(mocks, Mapping | None):
        raise UsageError(f"mocks takes a dict, such as {{charge: fake_charge}}, not {mocks!r}")
    definitions = list(catalog_of(app).definitions)
    for target, fake in (mocks or {}).items():
        name = target.name if isinstance(target, Activity | Actor) else target
        places = [place for place, each in enumerate(definitions) if each.name == name]
        if not places:
            raise UsageError(f"{target!r} cannot be mocked: it is no activity or actor of this app")
        for place in places:
            definitions[place] = _with_function(definitions[place], fake)
    return Catalog(definitions)


def _with_function(real: Runnable, fake: Callable[..., Any]) -> Runnable:
    function = fake.function if isinstance(fake, Actor | Activity) else fake
    if not callable(function):
        raise UsageError(f"the mock of {real.name} must be a function, such as lambda *_: {fake!r}")
    mock = copy.copy(real)
    mock.function = function
    if isinstance(mock, Activity):
        mock.is_async = inspect.iscoroutinefunction(function)
        mock.process = False  # A mock shares the test's memory.
    elif not inspect.iscoroutinefunction(function):
        raise UsageError(f"{real.name} is an actor, so its mock must be an `async def` with a ctx")
    return mock
