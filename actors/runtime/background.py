"""The tasks that plugins run beside a worker."""

import logging
from collections.abc import Awaitable, Callable
from typing import Final

import anyio

from perdure.runtime.backend import Backend, Scope

log = logging.getLogger("perdure")

_FIRST_PAUSE: Final = 0.1  # Seconds before a task that raised starts again.
_LONGEST_PAUSE: Final = 30


class Background:
    """Each task is detached from the host's own, so that nothing that it raises reaches them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._scopes: list[Scope] = []
        self._ended: list[anyio.Event] = []
        self._cancelled = False

    def start(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        self._ended.append(ended := anyio.Event())
        self._backend.detach(self._run, name, task, ended)

    def cancel(self) -> None:
        self._cancelled = True
        for scope in self._scopes:
            scope.cancel()

    async def ended(self) -> None:
        for ended in self._ended:
            await ended.wait()

    async def _run(
        self, name: str, task: Callable[[], Awaitable[object]], ended: anyio.Event
    ) -> None:
        try:
            with self._backend.cancel_scope() as scope:
                self._scopes.append(scope)
                await self._repeat(name, task)
        finally:
            self._backend.leave()
            ended.set()

    async def _repeat(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        pause = _FIRST_PAUSE
        while not self._cancelled:
            began = anyio.current_time()
            try:
                await task()
                return
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if self._cancelled:
                    if isinstance(error, Exception):
                        log.exception("perdure_background failed in %s as it stopped", name)
                    return
                if anyio.current_time() - began > _LONGEST_PAUSE:
                    pause = _FIRST_PAUSE
                log.exception("perdure_background failed in %s, and restarts in %g s", name, pause)
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
