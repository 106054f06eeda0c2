"""The overview, and the lists that its numbers lead to."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, Final, get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

import perdure
from perdure.describe import overview as reads
from perdure.inspector.rendering import render
from perdure.inspector.visit import Visit
from perdure.journal.survey import Page, Queue, Window

STATUSES: Final = ("running", "stalled", "failed", "completed", "cancelled")

_MOST_COUNTED: Final = 100_000  # Of each status.
_GLANCE: Final = Window(0, 5)
_ROWS: Final = 50
_MOST_SCHEDULES: Final = 1000
_GROUPS_PER_ROW: Final = 6  # How many groups are looked at for each row that is shown.

_Read = Callable[[perdure.Client, Window], Awaitable[Page[Any]]]


async def _faults(client: perdure.Client, window: Window) -> Page[reads.Fault]:
    stalled, failed = await reads.faults(client, "stalled"), await reads.faults(client, "failed")
    found = sorted([*stalled.rows, *failed.rows], key=lambda f: f.failures[0].time, reverse=True)
    return Page(found, len(found), stalled.is_cut or failed.is_cut).within(window)


async def _workers(client: perdure.Client, window: Window) -> Page[perdure.Worker]:
    found = [*await client.workers()]
    return Page(found, len(found)).within(window)


async def _schedules(client: perdure.Client, window: Window) -> Page[perdure.Schedule]:
    live: tuple[perdure.Status, ...] = ("running", "stalled")
    most = window.skip + _MOST_SCHEDULES
    total = await client.count(limit=most, prefix="schedule:", name="perdure.schedule", status=live)
    found = []
    async for schedule in client.schedules():
        found.append(schedule)
        if len(found) >= sum(window):
            break
    return Page(found, total, total == most).within(window)


async def _limited(client: perdure.Client, window: Window) -> Page[reads.Waiting]:
    return (await reads.limited(client, _GROUPS_PER_ROW * sum(window))).within(window)


def _paged(read: Callable[[perdure.Client], Awaitable[Page[Any]]]) -> _Read:
    async def paged(client: perdure.Client, window: Window) -> Page[Any]:
        return (await read(client)).within(window)

    return paged


_SECTIONS: Final[dict[str, _Read]] = {
    "unserved": _paged(reads.unserved),
    "faults": _faults,
    "retrying": _paged(reads.retrying),
    "limited": _limited,
    "workers": _workers,
    "schedules": _schedules,
    "unread": _paged(partial(reads.holders, dead=False)),
    "dead": _paged(partial(reads.holders, dead=True)),
}


async def overview(visit: Visit) -> Response:
    client = visit.client
    counts = {}
    for status in STATUSES:
        total = await client.count(limit=_MOST_COUNTED + 1, status=status)
        counts[status] = Page[None]([], min(total, _MOST_COUNTED), total > _MOST_COUNTED)
    holders = {
        "unread": await reads.holders(client, dead=False),
        "dead": await reads.holders(client, dead=True),
    }
    sections = {
        name: holders[name].within(_GLANCE) if name in holders else await read(client, _GLANCE)
        for name, read in _SECTIONS.items()
    }
    messages = {
        name: page._replace(total=sum(holder.messages for holder in page.rows))
        for name, page in holders.items()
    }
    return await render(
        "overview",
        visit,
        now=datetime.now(UTC),
        counts=counts,
        messages=messages,
        activities=await reads.activities(client, Window()),
        sections=sections,
    )


async def section(visit: Visit) -> Response:
    if (name := visit.text("of")) not in _SECTIONS:
        raise HTTPException(404, "the overview has no such list")
    page = await _SECTIONS[name](visit.client, visit.window("from", _ROWS))
    return await render("section", visit, name=name, page=page)


async def fault(visit: Visit) -> Response:
    status: perdure.Status = "failed" if visit.text("status") == "failed" else "stalled"
    name, kind = visit.text("name"), visit.text("type")
    faults = await reads.faults(visit.client, status)
    found = [f for each in faults.rows if each[1:3] == (name, kind) for f in each.failures]
    page = Page(found, len(found), faults.is_cut).within(visit.window("from", _ROWS))
    return await render("fault", visit, status=status, name=name, type=kind, page=page)


async def queue(visit: Visit) -> Response:
    """The actors or activities that wait for a worker, or for a limit."""
    state: Any = visit.text("state")
    if state not in get_args(Queue.__annotations__["state"]):
        raise HTTPException(404, "no work waits in that way")
    group = visit.text("group") if visit.text("grouped") else None
    wanted = Queue(bool(visit.text("jobs")), visit.text("route"), state, group)
    read = reads.queued_activities if wanted.is_job else reads.queued_actors
    page = await read(visit.client, wanted, visit.window("from", _ROWS))
    return await render("queue", visit, queue=wanted, code=reads.code_of(wanted.route), page=page)


async def activities(visit: Visit) -> Response:
    route = visit.text("retrying") or None
    page = await reads.activities(visit.client, visit.window("from", _ROWS), retrying=route)
    return await render("activities", visit, code=route and reads.code_of(route), page=page)
