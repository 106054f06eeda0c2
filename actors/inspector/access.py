"""Who may look: this machine alone, or whoever has the token. And which pages may post."""

from base64 import b64decode
from hmac import compare_digest
from ipaddress import ip_address
from typing import Final

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure import UsageError

_SHORTEST_TOKEN: Final = 16
_PROXY_HEADERS: Final = ("forwarded", "x-forwarded-for", "x-real-ip")


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        if self._token is None:
            text = "Without a token, the inspector answers only at localhost, to its own machine."
            return None if _is_local(scope) else PlainTextResponse(text, 403)
        if compare_digest(_offered_token(Headers(scope=scope)), self._token.encode()):
            return None
        text = "Give the inspector's token as the password, with any user name."
        return PlainTextResponse(text, 401, {"WWW-Authenticate": 'Basic realm="perdure"'})


def check_token(token: str | None) -> None:
    if token is None:
        return
    if len(token) < _SHORTEST_TOKEN or not all("!" <= character <= "~" for character in token):
        raise UsageError(
            f"a token is at least {_SHORTEST_TOKEN} characters of ASCII with no spaces; "
            "`openssl rand -hex 16` makes one"
        )


def is_same_origin(headers: Headers) -> bool:
    """Whether a browser says that one of this site's own pages made the request.

    It sends Sec-Fetch-Site only over TLS or to this machine, and otherwise only Origin.
    """
    if (site := headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    scheme, _, host = headers.get("origin", "").partition("://")
    return scheme in ("http", "https") and host == headers.get("host")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_local(scope: Scope) -> bool:
    """Check the Host header too: a web page may point its own domain name at this machine."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    peer = (scope.get("client") or [""])[0]
    proxied = any(header in headers for header in _PROXY_HEADERS)
    return is_loopback(name) and is_loopback(peer) and not proxied


def _offered_token(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.encode()
    try:
        return b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
