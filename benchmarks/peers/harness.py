"""Workloads, result checks and the command line shared by the peer drivers.

A driver implements `Peer`, or the protocols of its workloads, and calls `main`.
Usage: `python X_driver.py WORKLOAD N`.
BENCH_VARIANT picks one of a driver's variants; BENCH_LIMIT_S is the time limit.
"""

import argparse
import asyncio
import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, Protocol, TypedDict

import servers

SENDERS = 64
IN_FLIGHT = 100
FLEET_SIZE = 100
ROLL_EVERY = 500
RACE_TIMER_MS = 10
STREAMS = 20
PAYLOAD_BYTES = 256 * 1024
PAYLOADS_IN_FLIGHT = 10
LIMIT_S = float(os.environ.get("BENCH_LIMIT_S", "90"))

Reader = Literal["mailbox", "race"]
Job = Literal["steps", "fanout"]
Report = dict[str, object]


class Message(TypedDict):
    i: int
    text: str


class RaceResult(TypedDict):
    seen: list[int]
    timer_wins: int


class Peer(Protocol):
    async def open(self, kind: Reader, key: str, count: int) -> None:
        """Start an instance that will read `count` messages."""

    async def send(self, key: str, message: Message) -> None:
        """Return once the peer has acknowledged storing the message."""

    async def result(self, key: str) -> Any:
        """After the last send: a mailbox's sum of `i`, or a race's `RaceResult`."""

    async def run(self, kind: Job, key: str, count: int) -> Any:
        """Run a workflow of `count` echo activities; return the sum of their results."""


class StreamingPeer(Peer, Protocol):
    async def stream(self, key: str, count: int) -> list[str]:
        """Follow, from outside, an activity that streams `count` tokens; return them."""


class EntityPeer(Peer, Protocol):
    async def add(self, key: str, amount: int) -> int:
        """Add to a durable counter that is created by its first call; return its total."""


class RelayPeer(Peer, Protocol):
    async def relay(self, key: str, text: str) -> int:
        """Run a workflow that passes `text` through three activities; return its final length."""


class JobPeer(Protocol):
    def jobs(self, count: int) -> list[int]:
        """From blocking code, queue echo jobs one by one for a worker process; return results."""


@dataclass(frozen=True)
class Setup:
    workdir: Path
    workload: str
    variant: str


# Workloads


def _message(i: int) -> Message:
    return {"i": i, "text": f"{i:040d}"}


def _check(got: object, want: object) -> None:
    if got != want:
        raise AssertionError(f"got {got!r}, expected {want!r}")


def _rate(n: int, started: float, unit: str) -> Report:
    seconds = time.perf_counter() - started
    return {"value": round(n / seconds, 1), "unit": unit, "seconds": round(seconds, 2)}


async def _spread(n: int, width: int, action: Callable[[int], Awaitable[None]]) -> None:
    """Run action(0) .. action(n - 1), `width` at a time."""
    indices = iter(range(n))

    async def lane() -> None:
        for i in indices:
            await action(i)

    await asyncio.gather(*(lane() for _ in range(width)))


async def _run_checked(peer: Peer, kind: Job, key: str, count: int) -> None:
    _check(await peer.run(kind, key, count), sum(range(1, count + 1)))


async def _mailboxes(size: int, peer: Peer, n: int) -> Report:
    shares = {f"box-{k}": range(k + 1, n + 1, size) for k in range(min(size, n))}
    await asyncio.gather(*(peer.open("mailbox", key, len(s)) for key, s in shares.items()))
    started = time.perf_counter()
    await _spread(n, SENDERS, lambda i: peer.send(f"box-{i % size}", _message(i + 1)))
    totals = await asyncio.gather(*map(peer.result, shares))
    _check(totals, [sum(share) for share in shares.values()])
    return _rate(n, started, "msgs/s")


async def _workflows(peer: Peer, n: int) -> Report:
    started = time.perf_counter()
    await _spread(n, IN_FLIGHT, lambda i: _run_checked(peer, "steps", f"job-{i}", 3))
    return _rate(n, started, "workflows/s")


async def _single(kind: Job, unit: str, peer: Peer, n: int) -> Report:
    started = time.perf_counter()
    await _run_checked(peer, kind, "job", n)
    return _rate(n, started, unit)


async def _latency(peer: Peer, n: int) -> Report:
    samples = []
    for i in range(n):
        started = time.perf_counter()
        await _run_checked(peer, "steps", f"job-{i}", 1)
        samples.append(time.perf_counter() - started)
    samples.sort()
    p50, p99 = (round(samples[math.ceil(n * q) - 1] * 1000, 2) for q in (0.5, 0.99))
    return {"value": p50, "unit": "ms p50", "p99": p99, "seconds": round(sum(samples), 2)}


async def _race(peer: Peer, n: int) -> Report:
    gaps = random.Random(0)
    await peer.open("race", "race", n)
    started = time.perf_counter()
    for i in range(n):
        await asyncio.sleep(gaps.uniform(0, 0.02))
        await peer.send("race", _message(i))
    outcome: RaceResult = await peer.result("race")
    _check(outcome["seen"], list(range(n)))
    seconds = round(time.perf_counter() - started, 2)
    return {"value": 1, "unit": "ok", "timer_wins": outcome["timer_wins"], "seconds": seconds}


async def _streams(peer: StreamingPeer, n: int) -> Report:
    count = max(1, n // STREAMS)
    started = time.perf_counter()
    followed = await asyncio.gather(*(peer.stream(f"talk-{k}", count) for k in range(STREAMS)))
    _check(followed, [[f"token {i}" for i in range(count)]] * STREAMS)
    return _rate(count * STREAMS, started, "tokens/s")


async def _entities(peer: EntityPeer, n: int) -> Report:
    each = max(1, n // SENDERS)

    async def caller(k: int) -> None:
        for total in range(1, each + 1):
            _check(await peer.add(f"counter-{k}", 1), total)

    started = time.perf_counter()
    await asyncio.gather(*map(caller, range(SENDERS)))
    return _rate(each * SENDERS, started, "calls/s")


async def _cold(peer: EntityPeer, n: int) -> Report:
    keys = [f"counter-{k}" for k in random.Random(0).sample(range(10**9), max(1, n // 2))]

    async def call(total: int, i: int) -> None:
        _check(await peer.add(keys[i], 1), total)

    started = time.perf_counter()
    for total in (1, 2):
        await _spread(len(keys), SENDERS, partial(call, total))
    return _rate(2 * len(keys), started, "calls/s")


async def _payloads(peer: RelayPeer, n: int) -> Report:
    noise = random.Random(0)
    texts = [noise.randbytes(PAYLOAD_BYTES // 2).hex() for _ in range(n)]

    async def one(i: int) -> None:
        _check(await peer.relay(f"relay-{i}", texts[i]), PAYLOAD_BYTES + 3)

    started = time.perf_counter()
    await _spread(n, PAYLOADS_IN_FLIGHT, one)
    return _rate(n, started, "workflows/s")


async def _jobs(peer: JobPeer, n: int) -> Report:
    await asyncio.to_thread(peer.jobs, 1)  # Waits for the worker to start.
    started = time.perf_counter()
    _check(await asyncio.to_thread(peer.jobs, n), list(range(n)))
    return _rate(n, started, "jobs/s")


WORKLOADS: dict[str, Callable[[Any, int], Awaitable[Report]]] = {
    "mailbox": partial(_mailboxes, 1),
    "fleet": partial(_mailboxes, FLEET_SIZE),
    "workflows": _workflows,
    "steps": partial(_single, "steps", "steps/s"),
    "fanout": partial(_single, "fanout", "activities/s"),
    "latency": _latency,
    "race": _race,
    "streams": _streams,
    "entities": _entities,
    "cold": _cold,
    "payloads": _payloads,
    "jobs": _jobs,
}


# Command line


def main(
    name: str,
    connect: Callable[[Setup], AbstractAsyncContextManager[Any]],
    variants: Sequence[str] = (),
) -> NoReturn:
    parser = argparse.ArgumentParser(description=f"Benchmark {name}.")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("n", type=int)
    args = parser.parse_args()
    variant = os.environ.get("BENCH_VARIANT", "")
    if args.n < 1:
        parser.error("n must be at least 1")
    if variant and variant not in variants:
        parser.error(f"BENCH_VARIANT must be one of {list(variants)}")

    workdir = Path(tempfile.mkdtemp(prefix=f"bench-{name}-"))
    servers.running.callback(shutil.rmtree, workdir, ignore_errors=True)
    report: Report = {"peer": f"{name}+{variant}" if variant else name}
    report |= {"workload": args.workload, "n": args.n, "value": None, "unit": None}
    outcome: Report = {}
    finished = threading.Event()
    stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some peers log to stdout, which is for the result alone.

    async def measure() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(IN_FLIGHT))
        started = time.perf_counter()
        async with connect(Setup(workdir, args.workload, variant)) as peer:
            if args.workload != "jobs":  # That one has a warm-up of its own.
                await _run_checked(peer, "steps", "warm-up", 1)
            start_s = round(time.perf_counter() - started, 2)
            outcome.update(await WORKLOADS[args.workload](peer, args.n), start_s=start_s)

    def attempt() -> None:
        try:
            asyncio.new_event_loop().run_until_complete(measure())
        except Exception as error:
            traceback.print_exc()
            outcome["error"] = repr(error)[:300]
        finally:
            finished.set()

    # The main thread only keeps the time limit, so a peer stuck in native code cannot defeat it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=attempt, daemon=True).start()
    try:
        finished.wait(LIMIT_S)
        report |= outcome or {"error": f"no result within {LIMIT_S:g} s"}
        print(json.dumps(report), file=stdout, flush=True)
    finally:
        servers.running.close()
        sys.stderr.flush()
        os._exit(1 if report["value"] is None else 0)
