"""Working out why an actor is not moving, and which command would move it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

import perdure
from perdure.cli.text import command_line, count, label, relative

_MOST_FOLLOWED: Final = 100
_ON_ACTOR: Final = ("child", "reply")
_ON_INPUT: Final = {"message": "send", "signal": "signal"}  # The command that gives it one.
_UNFINISHED: Final = "has not finished"
_STALLS: Final = {
    "JournalMismatch": "Its code no longer does what its journal recorded. Nothing is lost. Start "
    "a worker with the old code, or with the change behind ctx.patched(...), and it carries on.",
    "CorruptJournal": "Its journal cannot be read. Start a worker with the plugins and keys that "
    "wrote it or, if the store is damaged, restore a backup.",
}
_UNSTARTED: Final = (
    "It has not started. If the arguments of its spawn are at fault, terminate it and spawn "
    "another. Otherwise start a worker whose code takes them, and it carries on."
)
_BUG: Final = (
    "Its code raised the error above, and it stopped before the input that caused it. Nothing is "
    "lost. Start a worker with the bug fixed, and it carries on."
)


class Advice(NamedTuple):
    text: str
    command: str | None = None


class Advisor:
    def __init__(self, client: perdure.Client, store: str, info: perdure.Info) -> None:
        self._client = client
        self._store = store
        self._info = info

    async def advise(
        self, backlog: Sequence[perdure.Backlog], activities: Sequence[perdure.PendingActivity]
    ) -> list[Advice]:
        advice: list[Advice] = []
        if self._info.status == "stalled":
            advice += self._stall()
        elif self._info.status == "running":
            advice += self._workers()
            advice += await self._others()
            advice += await self._runs()
            advice += self._activities(activities)
            advice += self._inputs(backlog, idle=not advice)
        elif self._info.status == "failed":
            text = "A failure is final. To use its id again, first delete it:"
            advice.append(self._do(text, "delete"))
        return [*advice, *self._dead_letters()]

    def _do(self, text: str, command: str, *arguments: str, options: str = "") -> Advice:
        line = command_line(command, self._store, self._info.id, *arguments, options=options)
        return Advice(text, line)

    def _stall(self) -> Iterator[Advice]:
        error = self._info.error.type if self._info.error else ""
        misfit = self._info.version is None and error in ("PayloadError", "UsageError")
        yield Advice(_UNSTARTED if misfit else _STALLS.get(error, _BUG))
        yield self._do("To try again with the workers that are running:", "resume")
        yield self._do("To give it up, without running its clean-up:", "terminate")

    def _workers(self) -> Iterator[Advice]:
        for wait in self._info.waiting_for:
            if wait.kind == "worker":
                options = f"--tag={wait.tag}" if wait.tag else ""
                yield Advice(
                    f"No running worker has registered {wait.name}. Check the name, or start one:",
                    command_line("worker", self._store, "MODULE:APP", options=options),
                )

    async def _others(self) -> list[Advice]:
        """Follow its waits for children and replies to the actors that hold it up."""
        root = self._info.id
        found: dict[str, str] = {}  # What is the matter with each.
        seen, queue = {root}, deque([self._info])
        last = root
        while queue and len(seen) < _MOST_FOLLOWED:
            waiter = queue.popleft()
            for id in (wait.name for wait in waiter.waiting_for if wait.kind in _ON_ACTOR):
                if id == root:
                    found[waiter.id] = "in turn waits for it"
                elif id not in seen:
                    seen.add(id)
                    with suppress(perdure.ActorNotFound):
                        queue.append(other := await self._client.ref(id).info())
                        last = id
                        if matter := await self._trouble(other):
                            found[id] = matter
        if not found and last != root:
            found[last] = _UNFINISHED
        return [self._held_up("It is", id, matter) for id, matter in found.items()]

    async def _runs(self) -> list[Advice]:
        """A schedule does not await its runs, but skips its ticks while one of them lasts."""
        if self._info.name != "perdure.schedule":
            return []
        runs = self._client.list(prefix=f"{self._info.id}/", status=("running", "stalled"))
        return [
            self._held_up("Its next run is", run.id, await self._trouble(run) or _UNFINISHED)
            async for run in runs
        ]

    async def _trouble(self, other: perdure.Info) -> str | None:
        if other.status == "stalled":
            return "is stalled"
        kinds = {wait.kind for wait in other.waiting_for}
        if "worker" in kinds:
            return "waits for a worker"
        activities = await self._client.ref(other.id).activities() if "activity" in kinds else ()
        return "is retrying an activity" if any(each.last_error for each in activities) else None

    def _held_up(self, subject: str, id: str, matter: str) -> Advice:
        text = f"{subject} held up by {label(id)}, which {matter}:"
        return Advice(text, command_line("show", self._store, id))

    def _activities(self, activities: Sequence[perdure.PendingActivity]) -> Iterator[Advice]:
        unserved = {wait.name for wait in self._info.waiting_for if wait.kind == "worker"}
        for each in {a.name: a for a in activities if a.name not in unserved}.values():
            subject = f"The activity {label(each.name)}"
            if each.running:
                yield Advice(f"{subject} is running. If it hangs, restart its worker.")
            elif each.last_error and each.due:
                yield Advice(
                    f"{subject} failed with {each.last_error.type}. Attempt {each.attempt} is due "
                    f"{relative(each.due)}, so mend the cause and it carries on."
                )
            else:
                yield Advice(
                    f"{subject} waits its turn: every worker is full, or it is at its own "
                    "concurrency or rate limit."
                )

    def _inputs(self, backlog: Sequence[perdure.Backlog], idle: bool) -> Iterator[Advice]:
        waits = self._info.waiting_for
        wanted = dict.fromkeys((wait.kind, wait.name) for wait in waits if wait.kind in _ON_INPUT)
        unread: dict[tuple[str, str], int] = {(b.kind, b.name): b.unread for b in backlog}
        for (kind, name), number in unread.items():
            if (kind, name) in wanted and idle:
                yield Advice(
                    f"It has input on {label(name)} to read. If the count does not fall, its "
                    "worker is overloaded or blocked."
                )
            elif (kind, name) not in wanted and wanted:
                yield Advice(
                    f"It has {count(number, kind)} on {label(name)}, which it is not waiting for. "
                    "If it never will, the sender has the name wrong."
                )
        if not idle or wanted.keys() & unread:
            return
        for kind, name in wanted:
            text = f"It waits for a {kind} on {label(name)}. To give it one:"
            yield self._do(text, _ON_INPUT[kind], name, "JSON")
        if deadlines := [wait.until for wait in waits if wait.until]:
            yield Advice(f"It is due to wake by itself {relative(min(deadlines))}.")

    def _dead_letters(self) -> Iterator[Advice]:
        if number := self._info.dead_letters:
            text = f"It has {count(number, 'dead letter')}, which can go"
            if self._info.status in ("running", "stalled"):
                yield self._do(f"{text} back into its mailbox:", "redrive")
            else:
                yield self._do(f"{text} to another actor:", "redrive", options="--to OTHER_ID")
