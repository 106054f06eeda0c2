"""Templates to responses, with everything escaped and nothing allowed to run."""

from importlib.resources import files
from typing import Any, Final

import anyio.to_thread
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from perdure.inspector import text, wording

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


def _finalize(value: object) -> object:
    return text.visible(value) if type(value) is str else value


def _multiline(value: str) -> Markup:
    return Markup("\n").join(map(text.visible, value.split("\n")))


_TEMPLATES: Final = Environment(
    loader=PackageLoader("perdure.inspector"),
    autoescape=True,
    finalize=_finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals["link"] = text.link
_TEMPLATES.filters.update(
    number="{:,}".format,
    multiline=_multiline,
    clip=text.clip,
    preview=text.preview,
    of=text.count,
    span=text.length,
    relative=text.relative,
    clock=text.clock,
    value=wording.value_of,
)
_TEMPLATES.tests["error"] = wording.holds_error


async def render(template: str, status_code: int = 200, /, **values: Any) -> Response:
    """In a thread, because the event loop may also be running actors."""
    html = await anyio.to_thread.run_sync(
        lambda: _TEMPLATES.get_template(f"{template}.html").render(values)
    )
    return HTMLResponse(html, status_code, _HEADERS)


def stylesheet() -> Response:
    return Response(_STYLE, headers=_HEADERS, media_type="text/css")
