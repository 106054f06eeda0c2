"""What `app.open` and `connect` give, to be entered with `async with`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from perdure.journal.errors import UsageError
from perdure.runtime.environment import Environment
from perdure.runtime.host import Host, Options

C = TypeVar("C")


class Opening(Generic[C]):
    def __init__(self, options: Options, make: Callable[[Host], C]) -> None:
        self.options = options
        self._make = make

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[C]:
        host = Host(self.options, Environment())
        async with host.opened():
            client = self._make(host)
            host.start_plugin_tasks(client)
            yield client

    async def __aenter__(self) -> C:
        self._entered = self.opened()
        return await self._entered.__aenter__()

    async def __aexit__(self, *exception: Any) -> None:
        await self._entered.__aexit__(*exception)

    if not TYPE_CHECKING:

        def __enter__(self, *unused):
            raise UsageError(
                "write `async with app.open(...) as rt` or `async with perdure.connect(...) as "
                "client`. In blocking code, use perdure.connect_sync(...)"
            )

        __exit__ = __await__ = __enter__
