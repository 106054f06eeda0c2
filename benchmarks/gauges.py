"""Instruments for the cases: checks, clocks, memory, disk, and a store that counts its commits."""

import math
import resource
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from suite import Figures

import perdure

MB = 1_000_000


def check(got: object, want: object) -> None:
    if got != want:
        raise AssertionError(f"got {got!r}, expected {want!r}")


class Stopwatch:
    def __init__(self) -> None:
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def rate(self, count: int, things: str) -> Figures:
        return {f"{things}/s": count / self.seconds}

    def cost(self, count: int) -> Figures:
        seconds = self.seconds
        return {"µs/item": seconds / count * 1e6, "s": seconds}


def percentiles(seconds: Sequence[float]) -> Figures:
    ordered = sorted(seconds)
    return {f"p{p} ms": ordered[math.ceil(len(ordered) * p / 100) - 1] * 1000 for p in (50, 99)}


async def spread(
    n: int, width: int, action: Callable[[int], Awaitable[object]], took: list[float] | None = None
) -> None:
    """Run action(0) to action(n - 1), `width` at a time, and add their durations to `took`."""
    indices, clock = iter(range(n)), time.perf_counter

    async def lane() -> None:
        for i in indices:
            started = clock()
            await action(i)
            if took is not None:
                took.append(clock() - started)

    async with anyio.create_task_group() as group:
        for _ in range(min(width, n)):
            group.start_soon(lane)


async def one_by_one(n: int, action: Callable[[int], Awaitable[object]]) -> Figures:
    took: list[float] = []
    await spread(n, 1, action, took)
    return percentiles(took)


@asynccontextmanager
async def sampling(probe: Callable[[], Awaitable[object]]) -> AsyncIterator[list[float]]:
    """Call `probe` over and over while the block runs. The list gets each call's duration."""
    took: list[float] = []
    done = False

    async def repeat() -> None:
        while not (done and took):
            watch = Stopwatch()
            await probe()
            took.append(watch.seconds)

    async with anyio.create_task_group() as group:
        group.start_soon(repeat)
        yield took
        done = True


def peak_mb() -> float:
    """The most memory that this process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / MB


def file_mb(store: str, suffix: str = "") -> float:
    return Path(store + suffix).stat().st_size / MB


class Meter:
    """A plugin that wraps the store, to count and time its commits and perhaps slow them down."""

    def __init__(self, delay: float = 0) -> None:
        self._delay = delay
        self.reset()

    def reset(self) -> None:
        self.commits = self.writes = 0
        self.seconds = 0.0

    @perdure.hookimpl(wrapper=True)
    def perdure_open_store(self) -> Generator[None, Any, Any]:
        return _MeteredStore((yield), self)

    def record(self, commit: Callable[[], Any], writes: int) -> Any:
        watch = Stopwatch()
        receipt = commit()
        if self._delay:
            time.sleep(self._delay)
        self.commits += 1
        self.writes += writes
        self.seconds += watch.seconds
        return receipt


class _MeteredStore:
    def __init__(self, store: Any, meter: Meter) -> None:
        self._store = store
        self._meter = meter

    def commit(self, worker: str | None, writes: Sequence[Any]) -> Any:
        return self._meter.record(lambda: self._store.commit(worker, writes), len(writes))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)
