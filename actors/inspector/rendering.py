"""Templates to responses, with everything escaped and nothing allowed to run."""

from functools import partial
from importlib.resources import files
from typing import Any, Final
from urllib.parse import quote, urlencode

import anyio.to_thread
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from perdure.describe import text
from perdure.inspector import journal

_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_STYLE: Final = files("perdure.inspector").joinpath("style.css").read_bytes()


def _link(page: str, **parameters: str | int | None) -> str:
    """Relative, to work under any prefix. Ids go in the query, where ".." and "/" mean nothing."""
    given = {name: value for name, value in parameters.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, quote_via=quote)}" if given else page


def _finalize(value: object) -> object:
    return text.escape(value) if type(value) is str else value


def _multiline(value: str) -> Markup:
    return Markup("\n").join(map(text.escape, value.split("\n")))


_TEMPLATES: Final = Environment(
    loader=PackageLoader("perdure.inspector"),
    autoescape=True,
    finalize=_finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals["link"] = _link
_TEMPLATES.filters.update(
    number="{:,}".format,
    multiline=_multiline,
    clip=text.clip,
    json=text.dumps,
    of=text.count,
    span=text.span,
    relative=text.relative,
    clock=partial(text.clock, timespec="milliseconds"),
    value=journal.value_of,
)
_TEMPLATES.tests["error"] = journal.holds_error


async def render(template: str, status_code: int = 200, /, **values: Any) -> Response:
    """Render in a thread, because the event loop may also be running actors."""
    html = await anyio.to_thread.run_sync(
        lambda: _TEMPLATES.get_template(f"{template}.html").render(values)
    )
    return HTMLResponse(html, status_code, _HEADERS)


async def stylesheet(request: Request) -> Response:
    return Response(_STYLE, headers=_HEADERS, media_type="text/css")
