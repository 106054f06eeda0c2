"""Following a stream. A reader holds one page at a time, and the worker knows nothing of it."""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any, Final, Generic

import anyio.lowlevel

from perdure.journal import codec
from perdure.journal.errors import PayloadError, StreamPruned
from perdure.journal.generics import R_co
from perdure.journal.outcomes import not_found
from perdure.journal.progress import ItemsRow, StreamPage
from perdure.journal.rows import LIVE, ActorRow
from perdure.journal.time import to_datetime
from perdure.runtime.host import Host

_BATCH: Final = 500  # A batch ends with the row that takes it to so many items.


@dataclass(frozen=True, slots=True)
class Item(Generic[R_co]):
    offset: int
    value: R_co
    time: datetime  # When it was stored.


@dataclass(frozen=True, slots=True)
class Retraction:
    """The items at `offsets` came from an attempt that is being run again. Discard any you have."""

    offset: int
    offsets: tuple[int, ...]
    time: datetime


async def batches(
    host: Host, id: str, name: str, decode: Callable[[bytes], Any], after: int, follow: bool
) -> AsyncIterator[list[Item[Any] | Retraction]]:
    page = await _read(host, id, name, after)
    # A retraction that is already stored concerns this reader only for what it saw before.
    uid, known, seen_before = page.actor.uid, page.actor.emitted, after
    while True:
        if page.actor.uid != uid:
            raise not_found(id)
        if 0 < after < page.pruned or (not after and page.pruned > known):
            raise StreamPruned(
                f"the stream {name!r} of actor {id!r} has been pruned up to offset {page.pruned}, "
                f"so it cannot go on from {after}. Read it again from the start"
            )
        batch: list[Item[Any] | Retraction] = []
        for row in page.rows:
            try:
                if not row.retracts:
                    batch += _items(row, after, decode, name)
                elif gone := _gone(row, row.last if row.last > known else seen_before):
                    batch.append(Retraction(row.last, gone, to_datetime(row.time)))
            except PayloadError:
                yield batch
                raise
            after = row.last
            if len(batch) >= _BATCH or row.retracts:
                yield batch
                batch = []
                await anyio.lowlevel.checkpoint()
        if batch:
            yield batch
        if not follow and page.rows and after >= known:
            return
        if not page.is_last:
            page = await _read(host, id, name, after)
        elif not follow or _is_over(page):
            return
        else:
            page = await _next_page(host, page.actor, name, after)


def _items(
    row: ItemsRow, after: int, decode: Callable[[bytes], Any], name: str
) -> Iterator[Item[Any]]:
    payloads, time = codec.require_unsealed(row.body).split(b"\n"), to_datetime(row.time)
    for offset, payload in enumerate(payloads, row.last - row.count + 1):
        if offset > after:
            try:
                value = decode(payload)
            except PayloadError as error:
                raise PayloadError(f"the item at offset {offset} of {name!r}: {error}") from None
            yield Item(offset, value, time)


def _gone(retraction: ItemsRow, newest: int) -> tuple[int, ...]:
    runs = (range(run.start, min(run.stop, newest + 1)) for run in retraction.retracts)
    return tuple(chain.from_iterable(runs))


def _is_over(page: StreamPage) -> bool:
    return page.closed or page.actor.status not in LIVE


async def _read(host: Host, id: str, name: str, after: int) -> StreamPage:
    if (page := await host.read(partial(host.store.stream, id, name, after))) is None:
        raise not_found(id)
    return page


async def _next_page(host: Host, seen: ActorRow, name: str, after: int) -> StreamPage:
    """Wait for news. Of the readers that are at one place, one reads for all."""

    async def wait() -> StreamPage:
        actor = seen
        while True:
            await host.waiters.stream_changed(actor, name)
            page = await _read(host, seen.id, name, after)
            if page.rows or _is_over(page) or page.actor.uid != seen.uid:
                return page
            actor = page.actor

    return await host.waiters.shared((seen.uid, name, after), wait)
