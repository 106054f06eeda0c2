"""`explore`: one scenario, under many orderings and crashes."""

import inspect
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from typing import Any, Final, Literal, TypeAlias
from unittest.mock import patch

import anyio
import anyio.lowlevel

from perdure.app import App
from perdure.journal.errors import UsageError
from perdure.journal.limits import require_whole
from perdure.journal.time import Duration, from_datetime, micros, seconds
from perdure.testing.chaos import Chaos
from perdure.testing.cluster import Cluster
from perdure.testing.virtual import PATIENCE, Mocks, VirtualRuntime, audit, virtual_options

Loop: TypeAlias = Literal["asyncio", "trio"]

START: Final = datetime(2030, 1, 1, tzinfo=UTC)


class ScenarioFailed(AssertionError):
    """One run of a scenario failed. Its cause is the error, and `seed` repeats it."""

    def __init__(self, message: str, seed: int = 0) -> None:
        super().__init__(message)
        self.seed = seed


def explore(
    app: App,
    scenario: Callable[[VirtualRuntime], Awaitable[object]],
    *,
    runs: int = 100,
    seed: int | None = None,
    mocks: Mocks | None = None,
    latency: Duration = 0.1,
    faults: int = 5,
    backend: Loop = "asyncio",
    start: datetime = START,
    skip_time: bool = True,
    patience: Duration = PATIENCE,
    **options: Any,
) -> None:
    """Run `await scenario(rt)` with seeds 1 to `runs`, or with `seed` alone, each on a new store.

    A seed decides the order of all that is concurrent, how much of `latency` each activity takes,
    and where up to `faults` crashes, restarts and evictions fall. A run fails if the scenario
    raises, an actor stalls, or a history does not replay. The other options are those of `open`.
    """
    _require_plain_caller(scenario)
    require_whole(runs, "runs")
    require_whole(faults, "faults", 0)
    if backend not in ("asyncio", "trio"):
        raise UsageError(f'backend is "asyncio" or "trio", not {backend!r}')
    settings = virtual_options(app, mocks, options)
    clock = from_datetime(start), seconds(patience)

    async def run(seed: int, chaos: Chaos) -> None:
        cluster = Cluster(settings, chaos, seed, *clock, skip_time=skip_time)
        async with cluster.opened():
            rt = VirtualRuntime(cluster, app, mocks)
            await scenario(rt)
            chaos.faults = 0
            await rt.advance(0)
            await audit(rt)

    for each in range(1, runs + 1) if seed is None else [seed]:
        chaos = Chaos(each, max(micros(latency), 0), faults)
        run_seeded(partial(run, each, chaos), each, chaos, backend)


def run_seeded(main: Callable[[], Awaitable[None]], seed: int, chaos: Chaos, backend: Loop) -> None:
    """Run `main` on a new, deterministic event loop, and name the seed if it fails."""
    try:
        with _repeatable(seed, backend):
            anyio.run(main, backend=backend)
    except Exception as error:
        raise ScenarioFailed(
            "\n".join([_how_to_repeat(seed, chaos), *_summary(error)]), seed
        ) from error
    except BaseException as error:  # Such as Ctrl-C, or pytest's own failures.
        error.add_note(_how_to_repeat(seed, chaos))
        raise


def _summary(error: BaseException) -> list[str]:
    notes = getattr(error, "__notes__", [])
    if isinstance(error, BaseExceptionGroup):
        return [*_summary(error.exceptions[0]), *notes]
    return [f"{type(error).__name__}: {error}", *notes]


def _how_to_repeat(seed: int, chaos: Chaos) -> str:
    faults = ", ".join(chaos.struck[:10]) + ", ..." * (len(chaos.struck) > 10)
    return f"The run with seed={seed} failed; pass that to repeat it. Faults: {faults or 'none'}."


class _InOrder(random.Random):
    def shuffle(self, x: Any) -> None:
        """Keep the order."""


@contextmanager
def _repeatable(seed: int, backend: Loop) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        if backend == "trio":  # Trio shuffles runnable tasks, with no public switch.
            fixed = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": _InOrder()}
            restore.enter_context(patch.dict(vars(import_module("trio._core._run")), fixed))
        yield


def _require_plain_caller(scenario: object) -> None:
    if not callable(scenario):
        if inspect.iscoroutine(scenario):
            scenario.close()
        raise UsageError("a scenario is an `async def` that takes the runtime. Pass it uncalled")
    try:
        anyio.lowlevel.current_token()
    except anyio.NoEventLoopError:
        return
    raise UsageError("explore runs event loops of its own, so call it from a plain `def` test")
