"""Which function answers each path, and the page for an error."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Final

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import perdure
from perdure.inspector import actor, journal, overview, repairs, search, value
from perdure.inspector.rendering import ASSETS, asset, render
from perdure.inspector.visit import Visit

EXPECTED_ERRORS: Final = (HTTPException, perdure.PerdureError)

_PAGES: Final = {
    "/": overview.overview,
    "/section": overview.section,
    "/fault": overview.fault,
    "/queue": overview.queue,
    "/activities": overview.activities,
    "/search": search.search,
    "/actors": search.actors,
    "/actor": actor.actor,
    "/stream": actor.stream,
    "/journal": journal.journal,
    "/value": value.value,
    "/repair": repairs.ask,
}


def routes(client: Callable[[], Awaitable[perdure.Client]], allow_changes: bool) -> list[Route]:
    async def answer(page: Callable[[Visit], Awaitable[Response]], request: Request) -> Response:
        return await page(Visit(request, await client(), allow_changes))

    return [
        *(Route(path, partial(answer, page)) for path, page in _PAGES.items()),
        Route("/repair", partial(answer, repairs.carry_out), methods=["POST"]),
        *(Route(f"/{name}", partial(asset, name)) for name in ASSETS),
    ]


async def problem(request: Request, error: Exception) -> Response:
    code, message, missing = 503, str(error), None
    if isinstance(error, HTTPException):
        code, message = error.status_code, error.detail
    elif isinstance(error, perdure.ActorNotFound):
        code, missing = 404, request.query_params.get("id")
    elif isinstance(error, perdure.UsageError | perdure.LimitError):
        code = 400
    title = HTTPStatus(code).phrase
    return await render("problem", None, code, title=title, message=message, missing=missing)
