"""Listing and counting actors, in reads that stay short however few of them match."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Final

from perdure.client import reading
from perdure.client.views import Page, info_of
from perdure.journal.errors import UsageError
from perdure.journal.rows import ActorRow, Filter
from perdure.runtime.host import Host

NEWEST: Final = 2**62  # Above every uid.
_ROWS: Final = 500  # The most that one read returns.
_SCAN: Final = 5000  # The most that one read looks at.


async def _pieces(
    host: Host, filter: Filter, limit: int | None, scan: int | None = None
) -> AsyncIterator[tuple[list[ActorRow], Filter | None]]:
    rest: Filter | None = filter
    rows_left, scan_left = 2**62 if limit is None else limit, scan or 2**62
    while rest is not None and rows_left > 0 and scan_left > 0:
        piece = replace(rest, limit=min(_ROWS, rows_left))
        rows, rest = await host.read(partial(host.store.search, piece, min(_SCAN, scan_left)))
        yield rows, rest
        rows_left -= len(rows)
        scan_left -= _SCAN


async def batches(
    host: Host, filter: Filter, limit: int | None = None
) -> AsyncIterator[list[ActorRow]]:
    async for rows, _ in _pieces(host, filter, limit):
        if rows:
            yield rows


async def count(host: Host, filter: Filter, limit: int | None) -> int:
    rest: Filter | None = filter
    total, most = 0, 2**62 if limit is None else limit
    while rest is not None and total < most:
        found, rest = await host.read(partial(host.store.count, rest, _SCAN))
        total += found
    return min(total, most)


async def page(
    host: Host, filter: Filter, cursor: str, newest_first: bool, limit: int, scan: int | None
) -> Page:
    """A cursor marks the gap after an actor, by its id or, for the newest first, by its uid."""
    if cursor:
        host.limits.check_name(cursor, "a cursor")
    if not newest_first:
        filter = filter.starting(cursor)
    elif not cursor or (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        filter = filter.starting(int(cursor or NEWEST))
    else:
        raise UsageError(f"{cursor!r} is not the `next` or `previous` of a page in this order")
    pieces = [piece async for piece in _pieces(host, filter, limit, scan)]
    served = await host.read(partial(reading.served_routes, host.store))
    found = [info_of(row, served) for rows, _ in pieces for row in rows]
    stop = None if (rest := pieces[-1][1]) is None else str(rest.start)
    if filter.backwards:
        return Page(found[::-1], previous=stop, next=cursor)
    return Page(found, previous=cursor or None, next=stop)
