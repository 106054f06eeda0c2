"""`perdure demo`: stream messages to an actor while its worker is killed, and count them."""

from __future__ import annotations

import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Final

import click

import perdure
from perdure.cli.output import print_json, print_table
from perdure.cli.program import json_option, run
from perdure.journal.details import number_of

_KILLS: Final = 3
_SMALL_BATCH: Final = 20  # Messages to a send.
_LARGE_BATCH: Final = 1010
_TIMEOUT: Final = 100  # Seconds.


@dataclass(frozen=True)
class Tally:
    kills: int
    acknowledged: int
    read: int
    lost: int
    duplicated: int
    out_of_order: int
    continued: int
    carried: int

    @property
    def right(self) -> bool:
        exact = self.read == self.acknowledged
        exercised = self.kills == _KILLS and self.carried > 0
        return exact and exercised and not (self.lost or self.duplicated or self.out_of_order)


def tally(kills: int, sent: Sequence[int], read: Sequence[int], carries: Sequence[int]) -> Tally:
    lost, duplicated = len(set(sent) - set(read)), len(read) - len(set(read))
    swapped = sum(earlier > later for earlier, later in pairwise(read))
    return Tally(kills, len(sent), len(read), lost, duplicated, swapped, len(carries), sum(carries))


@click.command()
@json_option
def demo(as_json: bool) -> None:
    """Kill a busy worker, and count what was lost.

    It streams messages to an actor in a temporary store, kills the worker process with SIGKILL
    three times, and compares what the actor read with what was acknowledged.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leave no worker behind.
    with tempfile.TemporaryDirectory(prefix="perdure-demo-") as directory:
        counts = run(_Demo(Path(directory, "demo.db"), partial(click.echo, err=as_json)).run)
    if as_json:
        print_json(counts)
    else:
        print()
        rows = [
            ("acknowledged", counts.acknowledged, ""),
            ("read", counts.read, ""),
            ("lost", counts.lost, ""),
            ("duplicated", counts.duplicated, ""),
            ("out of order", counts.out_of_order, ""),
            ("carried", counts.carried, f"unread, summed over {counts.continued} continue-as-news"),
        ]
        print_table(((name, f"{number:>7,}", note) for name, number, note in rows), "  ")
    if not counts.right:
        raise click.ClickException("these counts are wrong")
    if not as_json:
        print(f"\nEvery message was read once and in order, through {counts.kills} kills.")


class _Demo:
    def __init__(self, store: Path, say: Callable[[str], object]) -> None:
        self._store = store
        self._say = say
        self._sent: list[int] = []

    async def run(self) -> Tally:
        import anyio

        with anyio.move_on_after(_TIMEOUT):
            async with perdure.connect(self._store) as client:
                return await self._stream_and_kill(await client.spawn("collector", id="demo"))
        raise click.ClickException(f"the actor had not read everything after {_TIMEOUT} s")

    async def _stream_and_kill(self, ref: perdure.Ref[Any]) -> Tally:
        self._say("Streaming numbers to an actor, through an SQLite file and a worker process.")
        kills = 0
        for _ in range(_KILLS):
            with self._worker() as worker:
                await self._stream_to(ref, worker, _SMALL_BATCH)
                await self._stream_to(ref, worker, _LARGE_BATCH)  # Leaves a backlog at the kill.
            kills += worker.returncode == -signal.SIGKILL
            self._say(
                f"  Killed worker {worker.pid} with SIGKILL: {len(self._sent):,} acknowledged, "
                f"{(await ref.info()).unread:,} of them unread. Starting another."
            )
        with self._worker() as worker:
            await self._stream_to(ref, worker, _SMALL_BATCH)
            await ref.send("numbers", None)
            await ref.result()
        read = [number for numbers in (await ref.kv()).values() for number in numbers]
        past = range(1, (await ref.info()).incarnation)
        carries = [number_of((await ref.history(incarnation))[-1]) for incarnation in past]
        return tally(kills, self._sent, read, carries)

    async def _stream_to(
        self, ref: perdure.Ref[Any], worker: subprocess.Popen[bytes], size: int
    ) -> None:
        """Send, also while the worker is starting, until it has twice continued as new."""
        import anyio

        goal = (await ref.info()).incarnation + 2
        while (await ref.info()).incarnation < goal:
            if worker.poll() is not None:
                raise click.ClickException(f"the worker exited with status {worker.returncode}")
            burst = range(len(self._sent), len(self._sent) + size)
            await ref.send_many("numbers", burst)
            self._sent += burst
            await anyio.sleep(0.01)

    @contextmanager
    def _worker(self) -> Iterator[subprocess.Popen[bytes]]:
        """A worker process, which gets SIGKILL as the block ends."""
        command = [sys.executable, "-m", "perdure", "worker", self._store.name]
        command += ["perdure.cli.demo_app:app", "--log-level=warning"]
        with subprocess.Popen(command, cwd=self._store.parent) as process:
            try:
                yield process
            finally:
                process.kill()
