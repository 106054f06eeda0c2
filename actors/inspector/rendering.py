"""Templates to responses, with everything escaped, and no script but the inspector's own."""

from functools import partial
from importlib.resources import files
from typing import Any, Final

import anyio.to_thread
import orjson
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from perdure.describe import text, values
from perdure.inspector import labels, lettering
from perdure.inspector.visit import Visit, link

ASSETS: Final = {"style.css": "text/css", "live.js": "text/javascript"}

_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # With no-referrer, a form's Origin would be "null".
    "Cache-Control": "no-store",
}


def _finalize(value: object) -> object:
    return lettering.visible(value) if type(value) is str else value


_TEMPLATES: Final = Environment(
    loader=PackageLoader("perdure.inspector"),
    autoescape=True,
    finalize=_finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(link=link, label=labels.write)
_TEMPLATES.filters.update(
    number="{:,}".format,
    exact=escape,  # For a form's field, whose value comes back.
    prose=lettering.prose,
    lines=lettering.lines,
    clip=text.clip,
    of=text.count,
    span=text.span,
    relative=text.relative,
    clock=text.clock,
    instant=partial(text.clock, timespec="milliseconds"),
    size=values.size_of,
    value=values.value_in,
    error=values.error_in,
    stored=lambda plain: values.Value(orjson.dumps(plain)),
)
_TEMPLATES.tests["sealed"] = values.is_sealed


async def render(template: str, visit: Visit | None, code: int = 200, /, **given: Any) -> Response:
    """Render in a thread, because the event loop may also be running actors."""
    html = await anyio.to_thread.run_sync(
        lambda: _TEMPLATES.get_template(f"{template}.html").render(given, here=visit)
    )
    return HTMLResponse(html, code, _HEADERS)


def redirect(page: str, /, **parameters: object) -> Response:
    return RedirectResponse(link(page, **parameters), 303, _HEADERS)


def asset(name: str, request: Request) -> Response:
    content = files("perdure.inspector").joinpath(name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=ASSETS[name])
