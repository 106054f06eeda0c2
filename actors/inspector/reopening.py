"""A client on whichever file is at a store's path. SQLite would go on reading a deleted one."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

import anyio

from perdure import Client
from perdure.plugins.address import parse


class Reopening:
    def __init__(
        self, store: str, opening: Callable[[], AbstractAsyncContextManager[Client]]
    ) -> None:
        self._address, self._opening = parse(store), opening
        self._lock, self._stack = anyio.Lock(), AsyncExitStack()
        self._client: Client | None = None
        self._opened: tuple[int, int] | None = None

    async def client(self) -> Client:
        async with self._lock:
            file = self._file()
            if self._client is None or file != self._opened:
                await self.aclose()
                self._client = await self._stack.enter_async_context(self._opening())
                self._opened = file
            return self._client

    async def aclose(self) -> None:
        self._client = None
        await self._stack.aclose()

    def _file(self) -> tuple[int, int] | None:
        if self._address.kind != "sqlite" or not os.path.exists(self._address.location):
            return None
        status = os.stat(self._address.location)
        return status.st_dev, status.st_ino
