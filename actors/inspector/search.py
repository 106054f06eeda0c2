"""Finding actors: the search box, and the list with its filters."""

from contextlib import suppress
from typing import Any, Final

from starlette.responses import Response

import perdure
from perdure.describe.overview import known_names
from perdure.inspector import labels
from perdure.inspector.overview import STATUSES
from perdure.inspector.rendering import redirect, render
from perdure.inspector.visit import Visit
from perdure.journal.survey import Page

FILTERS: Final = (
    *("status", "contains", "labels", "name", "version", "older_than", "prefix", "parent"),
)

_ROWS: Final = 50
_SCAN: Final = 50_000  # The most actors that one page looks at, unless it is told to search all.
_MOST_COUNTED: Final = 100_000
_MOST_MATCHES: Final = 1000  # That are counted, if counting them takes a scan.


async def search(visit: Visit) -> Response:
    """Go to the actor with this id, or else list those that the text matches."""
    client, text = visit.client, visit.text("q")
    for id in (text, text.strip()):
        with suppress(perdure.ActorNotFound, perdure.UsageError, perdure.LimitError):
            return redirect("actor", id=(await client.ref(id).info()).id)
    with suppress(perdure.UsageError, perdure.LimitError):
        if (wanted := labels.read(text)) and await client.count(limit=1, labels=wanted):
            return redirect("actors", labels=text.strip())
    page = await client.page(limit=1, scan=_SCAN, contains=text.strip())
    if not page.actors and (name := await _known_name(client, text.strip())):
        return redirect("actors", name=name)
    return redirect("actors", contains=text.strip())


async def _known_name(client: perdure.Client, name: str) -> str | None:
    """The name as the store spells it, whatever case it was typed in."""
    alike = {each for each in await known_names(client) if each.casefold() == name.casefold()}
    return name if name in alike else min(alike, default=None)


async def filters_of(visit: Visit) -> dict[str, Any]:
    """The keywords for `client.page`, and for a repair of all that it lists."""
    name = visit.text("name").strip()
    given = {
        **{key: visit.text(key) for key in ("status", "prefix", "parent")},
        **{key: visit.number(key) for key in ("version", "older_than")},
        "contains": visit.text("contains").strip(),
        "labels": labels.read(visit.text("labels")),
        "name": name and (await _known_name(visit.client, name) or name),
    }
    return {key: value for key, value in given.items() if value not in (None, "", {})}


async def actors(visit: Visit) -> Response:
    client, filters = visit.client, await filters_of(visit)
    how: dict[str, Any] = {
        "newest_first": visit.text("order") == "newest",
        "scan": None if visit.text("scan") == "all" else _SCAN,
    }
    places: dict[str, Any] = {key: visit.query.get(key, "") for key in ("after", "before")}
    page = await client.page(limit=_ROWS, **places, **how, **filters)
    stopped = len(page.actors) < _ROWS and (page.previous if places["before"] else page.next)
    if not page.previous and (stopped or not page.next):
        total, is_cut = len(page.actors), bool(stopped)
    elif filters.keys() <= {"status"}:
        total = await client.count(limit=_MOST_COUNTED, **filters)
        is_cut = total == _MOST_COUNTED
    else:
        first = await client.page(limit=_MOST_MATCHES, **how, **filters)
        total, is_cut = max(len(first.actors), len(page.actors)), bool(first.next)
    return await render(
        "actors",
        visit,
        statuses=STATUSES,
        filters={key: visit.text(key) for key in FILTERS},
        page=page,
        matches=Page(page.actors, total, is_cut),
        stopped_after=_SCAN if stopped else None,
    )
