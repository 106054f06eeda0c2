"""An actor's page, and that of one of its streams."""

from contextlib import suppress
from functools import partial
from typing import Any, Final

import anyio.to_thread
from starlette.responses import Response

import perdure
from perdure.describe import contents
from perdure.describe.diagnosis import diagnose, examine
from perdure.describe.entities import Start
from perdure.describe.journals import Journal, read_journal
from perdure.describe.overview import activities
from perdure.describe.values import Value
from perdure.inspector import repairs, timeline
from perdure.inspector.overview import STATUSES
from perdure.inspector.rendering import render
from perdure.inspector.visit import Visit
from perdure.journal.survey import Page
from perdure.journal.wording import other_actor

_BANDS: Final = 3
_ROWS: Final = 10  # Of each list.
_ITEMS: Final = 100
_MOST_COUNTED: Final = 1000  # Of streams, and of the children with each status.
_EXAMINED: Final = 20  # Activities.
# A page reads no further incarnation once it has so many events, and works out a repair for no
# longer journal unless it is asked to.
_LONG: Final = 15_000


async def actor(visit: Visit) -> Response:
    client, ref = visit.client, visit.ref
    info, id = await ref.info(), ref.id
    window = partial(visit.window, size=_ROWS)
    bands, journals = await _bands(visit, info)
    journal = journals.get(info.incarnation)
    if bands[-1].number != info.incarnation:
        with suppress(perdure.CorruptJournal):
            journal = await read_journal(client, id, info.incarnation)
    is_long = journal is not None and len(journal) > _LONG and not visit.text("advise")
    facts = await examine(client, info, _EXAMINED, advising=not is_long)
    is_sealed = await contents.is_sealed(client, id)
    start = await _start(client, info, journal)
    state = start if isinstance(start, Start) else Start()
    streams = await ref.streams(_MOST_COUNTED)
    waits = await anyio.to_thread.run_sync(contents.waits, info, journal)
    return await render(
        "actor",
        visit,
        info=info,
        report=repairs.report(visit),
        repairs=repairs.for_actor(info, facts),
        is_sealed=is_sealed,
        diagnoses=[] if is_sealed else diagnose(facts),
        is_unadvised=is_long and info.status in ("stalled", "failed"),
        bands=bands,
        recorded=journal.repairs if journal else [],
        parent=await _parent(client, info, journal),
        children=await _children(client, id),
        arguments=start if isinstance(start, Value) else None,
        state=state.state and _whole([*state.state.items()]).within(window("fields")),
        alarms=_whole([*state.alarms]).within(window("alarms")),
        waits=waits.within(window("waits")),
        activities=await activities(client, window("activities"), of=id),
        steps=await contents.steps(client, id, window("steps")),
        streams=Page(streams, len(streams), len(streams) == _MOST_COUNTED).within(
            window("streams")
        ),
        backlog=facts.backlog,
        unread=await contents.letters(client, id, "unread", window("unread")),
        dead=await contents.letters(client, id, "dead", window("dead")),
        entries=await contents.entries(client, id, visit.text("key"), window("kv")),
    )


async def stream(visit: Visit) -> Response:
    id, name, window = visit.ref.id, visit.text("name"), visit.window("from", _ITEMS)
    page = await contents.letters(visit.client, id, "stream", window, name)
    return await render("stream", visit, id=id, name=name, page=page)


def _whole(rows: list[Any]) -> Page[Any]:
    return Page(rows, len(rows))


async def _bands(
    visit: Visit, info: perdure.Info
) -> tuple[list[timeline.Band], dict[int, Journal]]:
    """The incarnation that was asked for, after those just before it."""
    newest, until = visit.number("incarnation") or info.incarnation, visit.number("event")
    bands: list[timeline.Band] = []
    journals: dict[int, Journal] = {}
    for number in range(newest, max(newest - _BANDS, 0), -1):
        try:
            journal = await read_journal(visit.client, info.id, number)
            band = await anyio.to_thread.run_sync(timeline.draw, journal, info, until)
            if len(journal):
                ends = await journal.filled([len(journal), 1])
                band.opening, band.ending = ends[1], band.ending and ends[len(journal)]
                journals[number] = journal
        except perdure.CorruptJournal as error:
            band = timeline.Band(number, problem=str(error))
        bands.insert(0, band)
        until = None
        if band.opening is None or sum(map(len, journals.values())) > _LONG:
            break
    return bands, journals


async def _start(
    client: perdure.Client, info: perdure.Info, journal: Journal | None
) -> Start | Value | None:
    with suppress(perdure.CorruptJournal, perdure.PayloadError):
        return await contents.start(client, info, journal) if journal else None
    return None


async def _parent(
    client: perdure.Client, info: perdure.Info, journal: Journal | None
) -> tuple[str, str | None] | None:
    """The id of the actor that called or spawned it, and its status unless it is gone."""
    if (id := info.parent or (other_actor(journal[1]) if journal else None)) is None:
        return None
    try:
        return id, (await client.ref(id).info()).status
    except perdure.ActorNotFound:
        return id, None


async def _children(client: perdure.Client, id: str) -> dict[str, Page[perdure.Info]]:
    """How many have each status, with the first few of all. Those in trouble come first."""
    found, room = {}, _ROWS
    if await client.count(limit=1, parent=id):
        for status in sorted(STATUSES, key=lambda each: each not in ("stalled", "failed")):
            its: dict[str, Any] = {"parent": id, "status": status}
            if total := await client.count(limit=_MOST_COUNTED, **its):
                rows = [info async for info in client.list(limit=room, **its)]
                found[status], room = Page(rows, total, total == _MOST_COUNTED), room - len(rows)
    return found
