"""Removing history that is older than its retention, a little at a time.

A sweep walks every actor a page at a time, so that no read or commit is long, and rests in
proportion to the time that it spent finding nothing. On a large store that takes minutes, so the
actors that write fastest are revisited meanwhile. It hurries past actors that are newer than
itself: if ids rise with time, it could otherwise follow them for ever and never start again.
"""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Final, NamedTuple

from perdure.journal.errors import RuntimeClosed, StoreError
from perdure.journal.rows import LIVE, ActorRow, Filter
from perdure.journal.store import Store
from perdure.journal.time import SECOND, micros
from perdure.journal.writes import Expire, Prune, PruneMany
from perdure.plugins.manager import Plugins
from perdure.runtime.committer import GroupCommitter
from perdure.runtime.environment import Environment

log = logging.getLogger("perdure")

_PAGE: Final = 500  # Actors to a read.
_COMMIT_ROWS: Final = 2000  # About the most that one commit removes.
_PRUNE_ROWS: Final = 100  # An actor with this many to remove at once is hot.
_ACTOR_ROWS: Final = 4  # What an actor costs, beyond its journal.
_REST_PER_SEARCH: Final = 49  # Searching in vain takes a fiftieth of the time.
_RICH: Final = 0.1  # No rest follows a page on which this share had something to remove.
_SHORTEST_REST: Final = SECOND // 10
_LONGEST_REST: Final = 60 * SECOND


class _Due(NamedTuple):
    row: ActorRow
    cutoff: int  # What ended before this has expired.


class Retention:
    def __init__(
        self, store: Store, committer: GroupCommitter, plugins: Plugins, env: Environment
    ) -> None:
        self._store = store
        self._committer = committer
        self._plugins = plugins
        self._env = env
        self._began = self._sweep_began = env.now()
        self._shortest: int | None = None  # Of the retentions seen so far.
        self._hot: set[str] = set()
        self._revisit_at = 0

    async def run(self) -> None:
        while True:
            try:
                await self._sweep()
            except StoreError as error:
                log.warning("retention will try again: %s", error)
                await self._env.rest(max(self._period(), SECOND))
            except RuntimeClosed:
                return

    # When

    async def _sweep(self) -> None:
        env, after = self._env, ""
        began = self._sweep_began = env.now()
        while True:
            asked = env.now()
            rows, removed = await self._visit(Filter(after=after, limit=_PAGE))
            if len(rows) < _PAGE:
                return await self._rest(self._period(10 * (env.now() - began)))
            searched = sum(row.created <= began for row in rows)
            in_vain = max(0, searched - removed / _RICH) / _PAGE
            earned = int((env.now() - asked) * in_vain * _REST_PER_SEARCH)
            await self._rest(min(earned, _LONGEST_REST))
            after = rows[-1].id

    def _period(self, longest: int = 0) -> int:
        """A tenth of the shortest retention; until one is known, of the time spent running."""
        span = self._env.now() - self._began if self._shortest is None else self._shortest
        return min(max(span // 10, _SHORTEST_REST), max(longest, _LONGEST_REST))

    async def _rest(self, length: int) -> None:
        until = self._env.now() + length
        while self._hot and self._revisit_at <= until:
            await self._sleep_until(self._revisit_at)
            await self._revisit()
        await self._sleep_until(until)

    async def _revisit(self) -> None:
        rows, _ = await self._visit(Filter(ids=sorted(self._hot), limit=_PAGE))
        now = self._env.now()
        cooled = now - max(self._shortest or 0, _LONGEST_REST)
        self._hot = {row.id for row in rows if row.status in LIVE and row.updated > cooled}
        self._revisit_at = now + self._period()

    async def _sleep_until(self, moment: int) -> None:
        if (length := moment - self._env.now()) > 0:
            await self._env.rest(length)

    # What

    async def _visit(self, filter: Filter) -> tuple[list[ActorRow], int]:
        """The page, and how many of its actors had something to remove."""
        rows, prunable, expired = await self._env.read(partial(self._plan, filter))
        pruned = await self._prune(prunable)  # First, so that no deletion is large.
        return rows, pruned + await self._expire(expired)

    def _plan(self, filter: Filter) -> tuple[list[ActorRow], list[_Due], list[ActorRow]]:
        rows = self._store.actors(filter)
        older = (row for row in rows if row.created <= self._sweep_began)
        candidates = (row for row in older if row.base or row.emitted or row.status not in LIVE)
        due = [each for each in map(self._due, candidates) if each is not None]
        ids = [row.id for row, _ in due if row.base or row.emitted]
        holders = self._store.actors(Filter(ids=ids, prunable=True)) if ids else []
        uids = {row.uid for row in holders}
        prunable = [each for each in due if each.row.uid in uids]
        expired = [row for row, cutoff in due if row.status not in LIVE and row.updated < cutoff]
        return rows, prunable, expired

    def _due(self, row: ActorRow) -> _Due | None:
        """None if the actor is too young for anything of it to have expired."""
        if (seconds := self._plugins.retention(row)) is None:
            return None
        keep = micros(seconds)
        self._shortest = keep if self._shortest is None else min(self._shortest, keep)
        cutoff = self._env.now() - keep + 1
        return _Due(row, cutoff) if row.created < cutoff else None

    # How

    async def _prune(self, due: list[_Due]) -> int:
        pruned: set[int] = set()
        while due:
            unfinished = []
            for batch in _batches([_prune_cost(row) for row, _ in due]):
                prunes = [Prune(row.uid, cutoff, _PRUNE_ROWS) for row, cutoff in due[batch]]
                counts = await self._committer.write(PruneMany(prunes))
                for each, count in zip(due[batch], counts, strict=True):
                    if count:
                        pruned.add(each.row.uid)
                    if count >= _PRUNE_ROWS:
                        unfinished.append(each)
            due = unfinished
            self._hot.update(row.id for row, _ in due[: _PAGE - len(self._hot)])
        return len(pruned)

    async def _expire(self, rows: list[ActorRow]) -> int:
        """The store spares those with dead letters, and parents until their children have gone."""
        removed = 0
        for batch in _batches([_ACTOR_ROWS + row.turn // row.incarnation for row in rows]):
            removed += await self._committer.write(Expire([row.uid for row in rows[batch]]))
        return removed


def _prune_cost(row: ActorRow) -> int:
    """An incarnation goes as a whole, so a prune can overshoot its limit by one."""
    if row.incarnation == 1:
        return _ACTOR_ROWS + min(row.base + row.emitted, _PRUNE_ROWS)
    return _PRUNE_ROWS + row.base // (row.incarnation - 1)


def _batches(costs: list[int]) -> Iterator[slice]:
    first = total = 0
    for end, cost in enumerate(costs, 1):
        total += cost
        if total >= _COMMIT_ROWS or end == len(costs):
            yield slice(first, end)
            first, total = end, 0
