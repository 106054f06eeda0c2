"""Storing what one attempt emits and the steps that it finishes, in the order that it did so."""

import threading
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Final, Protocol

import anyio
import anyio.lowlevel

from perdure.journal import codec, writes
from perdure.journal.errors import PerdureError, RuntimeClosed, StoreError, UsageError
from perdure.journal.progress import (
    STEP_DIGITS,
    Begin,
    Entry,
    Items,
    Progress,
    Restore,
    RetractStep,
    SaveStep,
)
from perdure.journal.rows import Job
from perdure.journal.store import Store
from perdure.mailbox.envelope import in_rows
from perdure.runtime.backend import Flag
from perdure.runtime.environment import Environment

_MOST_WAITING: Final = 256 << 10  # Bytes of one attempt, beyond which `emit` waits for a commit.
_PER_ITEM: Final = 128
_PER_RESTORE: Final = 1024
_MOST_THREADS: Final = 40  # For the plain `def` steps of one `async def` attempt.
_EMITTED, _SILENT = b"e", b"s"  # Opens a step's body: whether it has items to restore.
_ENDED: Final = "this attempt has ended, or its worker has lost it, so it can record nothing more"


class Done:
    """Awaiting it does nothing."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


DONE: Final = Done()


class _Later:
    """Unlike a coroutine, it does no harm if it is never awaited."""

    def __init__(self, wait: Callable[[], Awaitable[None]]) -> None:
        self._wait = wait

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait().__await__()


class Recorder(Protocol):
    """An attempt's way to the store, from the event loop, a thread or a process."""

    def is_on_loop(self) -> bool: ...

    def add(self, stream: str, path: str, payload: bytes) -> Awaitable[None]:
        """Off the event loop it does any waiting itself."""

    def blocking(self, method: str, *args: Any) -> Any:
        """Off the event loop: call `find` or `save` of `Recording`, and wait for its result."""


@dataclass(slots=True, eq=False)
class Recordings:
    """What all of a worker's attempts have yet to store."""

    store: Store
    env: Environment
    wake: Callable[[], None]
    from_thread: Callable[[Callable[[], Awaitable[Any]]], Any] = field(init=False)
    waiting: dict["Recording", None] = field(default_factory=dict)
    loop_thread: int = field(default_factory=threading.get_ident)
    _sent: list[tuple["Recording", Progress]] = field(default_factory=list)

    def take(self) -> list[Progress]:
        """The writes for the next commit. One of the two methods below must follow."""
        waiting, self.waiting = self.waiting, {}
        self._sent = [(each, write) for each in waiting if (write := each.next_write())]
        return [write for _, write in self._sent]

    def committed(self, results: dict[int, Any]) -> None:
        for recording, write in self._sent:
            recording.stored(results[id(write)])
        self._sent.clear()

    def failed(self) -> None:
        """The same writes are sent again. The store knows a repeat by its number."""
        self.waiting |= {recording: None for recording, _ in self._sent}
        self._sent = []


@dataclass(slots=True)
class _Batch:
    stream: str
    path: str
    payloads: list[bytes]


class Recording:
    def __init__(self, all: Recordings, job: Job) -> None:
        self._all, self._job = all, job
        self.error: PerdureError | None = None  # Something that it was given is not stored.
        self._number = job.progress
        self._lock = threading.Lock()  # For the next five.
        self._entries: list[Entry | _Batch] = []
        self._open: dict[str, _Batch] = {}  # By stream, those that may still grow.
        self._size = 0
        self._ended = False
        self._emitters: set[str] = set()  # The paths of the unfinished steps that have items.
        self._next_stored: Flag | None = None  # Set when `_entries` have been stored.
        self._write: tuple[Progress, Flag | None] | None = None  # Sent, and not yet answered.
        self._read_ahead: dict[str, bytes] = {}

    @cached_property
    def _finding(self) -> anyio.Lock:
        """So that one read serves many concurrent steps."""
        return anyio.Lock(fast_acquire=True)

    @cached_property
    def threads(self) -> anyio.Semaphore:
        return anyio.Semaphore(_MOST_THREADS, fast_acquire=True)

    # For the attempt

    def is_on_loop(self) -> bool:
        return threading.get_ident() == self._all.loop_thread

    def blocking(self, method: str, *args: Any) -> Any:
        return self._all.from_thread(partial(getattr(self, method), *args))

    def add(self, stream: str, path: str, payload: bytes) -> Awaitable[None]:
        with self._lock:
            self._require_no_error()
            self._size += len(payload) + _PER_ITEM
            first, full = not self._entries, self._size > _MOST_WAITING
            if self._ended:  # It may be running its clean-up, which an error would cut short.
                self._size %= _MOST_WAITING
                return _Later(anyio.lowlevel.checkpoint) if full and self.is_on_loop() else DONE
            batch = self._open.get(stream)
            if batch is None or batch.path != path:
                batch = self._open[stream] = _Batch(stream, path, [])
                self._entries.append(batch)
                self._note_items(path)
            batch.payloads.append(payload)
        if self.is_on_loop():
            if first:
                self._announce()
            return _Later(self._flushed) if full else DONE
        if first:
            self._all.env.backend.post(self._announce)
        if full:
            self.blocking("_flushed")
        return DONE

    def _note_items(self, path: str) -> None:
        self._emitters.update(path[:end] for end in range(len(path), 0, -STEP_DIGITS))

    def _require_no_error(self) -> None:
        if self.error is not None:
            raise type(self.error)(str(self.error))

    async def begin(self) -> None:
        self._append(Begin())
        await self._require_stored()

    async def find(self, key: str, path: str) -> bytes | None:
        """What an earlier attempt saved under this key. Its items are emitted again."""
        self._require_open()
        if path in self._emitters:  # The step has run in this attempt, and raised.
            self._append(RetractStep(path))
        if not self._job.progress:
            return None
        async with self._finding:
            if self._size > _MOST_WAITING:
                await self._flushed()
            if key not in self._read_ahead:
                read = partial(self._all.store.steps, self._job.address, key)
                if not (rows := await self._read(read)):
                    return None
                self._read_ahead = dict(rows)
            body = codec.require_unsealed(self._read_ahead.pop(key))
        if body.startswith(_EMITTED):
            self._append(Restore(path))
            with self._lock:
                self._size += _PER_RESTORE
                self._note_items(path[:-STEP_DIGITS])
        return body[1:]

    async def _read(self, read: Callable[[], Any]) -> Any:
        """An outage of the store is no failure of the activity, as it is not for a write."""
        while True:
            try:
                return await self._all.env.read(read)
            except StoreError:
                await self._all.env.rest(500_000)
                self._require_open()

    async def save(self, key: str, path: str, body: bytes) -> None:
        self._append(SaveStep(key, path, (_EMITTED if path in self._emitters else _SILENT) + body))
        self._emitters.discard(path)
        await self._require_stored()

    def _require_open(self) -> None:
        self._require_no_error()
        if self._ended:
            raise RuntimeClosed(_ENDED)

    async def _require_stored(self) -> None:
        await self._flushed()
        self._require_open()

    def _append(self, entry: Entry) -> None:
        self._require_open()
        with self._lock:
            self._entries.append(entry)
            self._open.clear()
        self._announce()

    def _announce(self) -> None:
        self._all.waiting[self] = None
        self._all.wake()

    async def _flushed(self) -> None:
        """Wait until all that has been added so far is stored, or never will be."""
        env = self._all.env
        if self._entries:
            if self._next_stored is None:
                self._next_stored = env.backend.event()
            await env.wait(self._next_stored)
        elif self._write is not None:
            write, stored = self._write
            if stored is None:
                self._write = write, (stored := env.backend.event())
            await env.wait(stored)

    # For the worker

    async def finish(self) -> None:
        """Take nothing more, and wait until the rest is stored."""
        await self._flushed()
        with self._lock:
            self._ended = True
        await self._flushed()

    def abandon(self) -> None:
        with self._lock:
            self._ended, self._entries = True, []
        for stored in (self._next_stored, self._write and self._write[1]):
            if stored is not None:
                stored.set()
        self._write = self._next_stored = None

    def next_write(self) -> Progress | None:
        if self._write is None and self._entries:
            with self._lock:
                taken, self._entries, self._open, self._size = self._entries, [], {}, 0
            entries: list[Entry] = []
            for each in taken:
                if isinstance(each, _Batch):
                    entries += (
                        Items(each.stream, each.path, *row) for row in in_rows(each.payloads)
                    )
                else:
                    entries.append(each)
            self._number += 1
            write = Progress(self._job.address, self._job.claim, self._number, entries)
            self._write, self._next_stored = (write, self._next_stored), None
        return self._write and self._write[0]

    def stored(self, outcome: writes.Outcome | StoreError) -> None:
        if self._write is None:
            return
        if isinstance(outcome, StoreError):
            self.error = outcome
        if outcome is writes.FENCED or outcome is self.error:  # Nothing may follow a gap.
            return self.abandon()
        (write, stored), self._write = self._write, None
        if outcome is writes.ENDED:
            names = {repr(each.stream): None for each in write.entries if isinstance(each, Items)}
            self.error = UsageError(f"the stream {' or '.join(names)} has been closed")
        if stored is not None:
            stored.set()
        if self._entries:
            self._announce()
