"""Following a stream. A reader holds one page at a time, and the worker knows nothing of it."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic

from perdure.journal import codec
from perdure.journal.errors import StreamPruned
from perdure.journal.generics import R_co
from perdure.journal.outcomes import not_found
from perdure.journal.progress import ItemsRow, StreamPage
from perdure.journal.rows import LIVE
from perdure.journal.time import to_datetime
from perdure.runtime.host import Host


@dataclass(frozen=True, slots=True)
class Item(Generic[R_co]):
    offset: int
    value: R_co
    time: datetime  # When it was stored.


@dataclass(frozen=True, slots=True)
class Retraction:
    """The items at `offsets` came from an attempt that is being run again. Discard them."""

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
        for row in page.rows:
            if not row.retracts:
                yield _items(row, after, decode)
            elif gone := tuple(o for o in row.retracts if row.last > known or o <= seen_before):
                yield [Retraction(row.last, gone, to_datetime(row.time))]
            after = row.last
        if not follow and page.rows and after >= known:
            return
        if not page.is_last:
            page = await _read(host, id, name, after)
        elif not follow or _is_over(page):
            return
        else:
            page = await _next_page(host, id, name, after, uid)


def _items(row: ItemsRow, after: int, decode: Callable[[bytes], Any]) -> list[Any]:
    payloads, time = codec.require_unsealed(row.body).split(b"\n"), to_datetime(row.time)
    numbered = enumerate(payloads, row.last - row.count + 1)
    return [Item(offset, decode(data), time) for offset, data in numbered if offset > after]


def _is_over(page: StreamPage) -> bool:
    return page.closed or page.actor.status not in LIVE


async def _read(host: Host, id: str, name: str, after: int) -> StreamPage:
    if (page := await host.read(partial(host.store.stream, id, name, after))) is None:
        raise not_found(id)
    return page


async def _next_page(host: Host, id: str, name: str, after: int, uid: int) -> StreamPage:
    """Wait for news. Of the readers that are at one place, one reads for all."""

    async def wait() -> StreamPage:
        with host.waiters.follow(id) as follower:
            while True:
                page = await _read(host, id, name, after)
                if page.rows or _is_over(page) or page.actor.uid != uid:
                    return page
                await follower.changed(page.actor)

    return await host.waiters.shared((id, name, after, uid), wait)
