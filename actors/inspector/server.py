"""The inspector as an ASGI app, and as a server of its own."""

import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware

from perdure import Client, UsageError, connect
from perdure.inspector import routes
from perdure.inspector.access import Guard, check_token, is_loopback
from perdure.inspector.reopening import Reopening


def create_app(
    client: Client | Callable[[], Client],
    *,
    token: str | None = None,
    guarded: bool = True,
    allow_changes: bool = False,
) -> Starlette:
    """An ASGI app to mount under any prefix. `client` may be a function, for one that opens later.

    It answers only this machine, or with a `token` only those who give it. `guarded=False` leaves
    that decision to the application around it. With `allow_changes` they can also repair actors.
    """
    if not isinstance(client, Client) and not callable(client):
        raise UsageError(
            f"the inspector takes an open Client or Runtime, not {type(client).__name__}"
        )
    check_token(token)
    if token is not None and not guarded:
        raise UsageError("with guarded=False the token would not be checked; leave one of them out")

    async def current() -> Client:
        return client if isinstance(client, Client) else client()

    return _app(current, [Middleware(Guard, token)] if guarded else [], allow_changes)


def _app(
    client: Callable[[], Awaitable[Client]], middleware: list[Middleware], allow_changes: bool
) -> Starlette:
    return Starlette(
        routes=routes.routes(client, allow_changes),
        middleware=middleware,
        exception_handlers=dict.fromkeys(routes.EXPECTED_ERRORS, routes.problem),
    )


def serve(
    store: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8642,
    token: str | None = None,
    plugins: Iterable[object] = (),
    allow_changes: bool = False,
) -> None:
    """Open an existing store, print the inspector's URL, and serve until interrupted."""
    check_token(token)
    if token is None and not is_loopback(host):
        raise UsageError(
            f"other machines could read the whole store at {host!r}; set a token, or use 127.0.0.1"
        )

    opening = partial(connect, store, plugins=[*plugins], create=False, read_only=not allow_changes)

    async def run() -> None:
        async with aclosing(Reopening(os.fspath(store), opening)) as reopening:
            await reopening.client()
            app = _app(reopening.client, [Middleware(Guard, token)], allow_changes)
            config = uvicorn.Config(app, log_level="warning", proxy_headers=False)
            with _listen(host, port) as listener:
                print(f"The inspector is at {_url(host, listener.getsockname()[1])}", flush=True)
                await uvicorn.Server(config).serve([listener])

    with suppress(KeyboardInterrupt):
        anyio.run(run)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not 0 <= port <= 65535:
        raise UsageError(f"a port is a number from 0 to 65535, not {port}")
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen: {error.strerror}; choose another port or host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Or each page waits 40 ms.
    return listener


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
