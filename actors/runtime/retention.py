"""Removing history that is older than its retention, a little at a time."""

import logging
from functools import partial
from typing import Final

import anyio

from perdure.journal.errors import RuntimeClosed, StoreError
from perdure.journal.rows import LIVE, ActorRow, Filter
from perdure.journal.store import Store
from perdure.journal.time import SECOND, micros
from perdure.journal.writes import ClientWrite, Delete, Prune
from perdure.plugins.manager import Plugins
from perdure.runtime.pump import Pump
from perdure.runtime.world import World

log = logging.getLogger("perdure")

_PAGE: Final = 100
_CHUNKS: Final = 200
_SHORTEST_REST: Final = SECOND // 10
_LONGEST_REST: Final = 60 * SECOND


class Retention:
    def __init__(self, store: Store, pump: Pump, plugins: Plugins, world: World) -> None:
        self._store = store
        self._pump = pump
        self._plugins = plugins
        self._world = world
        self._shortest: int | None = None  # Of the retentions seen so far.

    async def run(self) -> None:
        world = self._world
        while True:
            began = world.now()
            try:
                await self._sweep()
            except StoreError as error:
                log.warning("retention will try again: %s", error)
            except RuntimeClosed:
                return
            # However large the store, sweeping takes at most a tenth of the time.
            usual = SECOND if self._shortest is None else self._shortest // 10
            rest = min(max(usual, _SHORTEST_REST), _LONGEST_REST)
            rested = anyio.Event()
            world.at(world.now() + max(rest, 9 * (world.now() - began)), rested.set)
            await rested.wait()

    async def _sweep(self) -> None:
        after: str | None = ""
        while after is not None:
            removals, after = await self._world.read(partial(self._plan, after))
            while removals:
                counts = await self._pump.write_all(removals)
                removals = [
                    removal
                    for removal, count in zip(removals, counts, strict=True)
                    if isinstance(removal, Prune) and isinstance(count, int) and count >= _CHUNKS
                ]

    def _plan(self, after: str) -> tuple[list[ClientWrite], str | None]:
        rows = self._store.actors(Filter(prunable=True, after=after, limit=_PAGE))
        removals: list[ClientWrite] = []
        for row in rows:
            if (cutoff := self._cutoff(row)) is None:
                continue
            # Dead letters are messages that nobody has read, so they keep their actor.
            if not row.dead and self._expired(row, cutoff):
                removals.append(Delete(row.id, row.uid, keep_dead_letters=True))
            elif row.incarnation > 1:
                removals.append(Prune(row.uid, cutoff, _CHUNKS))
        return removals, rows[-1].id if len(rows) == _PAGE else None

    def _cutoff(self, row: ActorRow) -> int | None:
        if (keep := self._plugins.retention(row)) is None:
            return None
        self._shortest = (
            micros(keep) if self._shortest is None else min(self._shortest, micros(keep))
        )
        return self._world.now() - micros(keep) + 1

    def _expired(self, row: ActorRow, cutoff: int | None) -> bool:
        """Deleting an actor takes the children that it called, so theirs must have expired too."""
        family = [(row, cutoff)]
        while family:
            row, cutoff = family.pop()
            if cutoff is None or row.status in LIVE or row.updated >= cutoff:
                return False
            children = self._store.actors(Filter(parent=row.uid, limit=2**31 - 1))
            family += [(child, self._cutoff(child)) for child in children]
        return True
