"""One request for a page: its client, its query, and links that keep the rest of that query."""

from typing import Any, Final
from urllib.parse import parse_qsl, quote, urlencode

from starlette.requests import Request

import perdure
from perdure.journal.survey import Window

_KEPT: Final = "keep"
_FLEETING: Final = ("done", "count")  # They report a repair, once.


def link(page: str, /, **parameters: object) -> str:
    """Relative, to work under any prefix. Ids go in the query, where ".." and "/" mean nothing."""
    given = {name: value for name, value in parameters.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, quote_via=quote)}" if given else page


class Visit:
    def __init__(self, request: Request, client: perdure.Client, allow_changes: bool) -> None:
        self.request, self.client, self.allow_changes = request, client, allow_changes
        self.page = request.url.path.rpartition("/")[2] or "./"
        given = dict(request.query_params)
        self.query = dict(parse_qsl(given.pop(_KEPT, ""))) | given

    @property
    def ref(self) -> perdure.Ref[Any]:
        return self.client.ref(self.query.get("id", ""))

    def text(self, name: str) -> str:
        """Less any NUL, which no id, name or key holds."""
        return self.query.get(name, "").partition("\0")[0]

    def number(self, name: str) -> int | None:
        if not (text := self.query.get(name, "").strip()):
            return None
        if not (text.isascii() and text.isdigit() and len(text) <= 18):
            raise perdure.UsageError(f"{name} is a whole number, not {text[:40]!r}")
        return int(text)

    def window(self, name: str, size: int) -> Window:
        """The part to show of the list whose place is in the parameter `name`."""
        return Window(self.number(name) or 0, size)

    def link(self, /, **changes: object) -> str:
        return link(self.page, **self.query | dict.fromkeys(_FLEETING) | changes)

    def kept(self, *dropped: str) -> str:
        """The query, for a form's hidden field. Encoded, as a browser alters line breaks."""
        return self.link(**dict.fromkeys(dropped)).partition("?")[2]
