"""Why an actor is not moving, and what would move it.

`examine` reads the `Facts`, and `diagnose` draws conclusions from them without any I/O. To add a
cause, yield its `Diagnosis` from one of the checks that `diagnose` runs, or from a new check.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Final, NamedTuple

from perdure.describe.commands import Command
from perdure.describe.text import count, headline, label, relative
from perdure.journal.errors import ActorNotFound
from perdure.mailbox.waits import LATE

if TYPE_CHECKING:
    from perdure.client.client import Client
    from perdure.client.repairs import Advice
    from perdure.client.views import Backlog, DeadLetter, Info, PendingActivity

_MOST_FOLLOWED: Final = 100
_MOST_LETTERS: Final = 20
_MOST_REPEATED: Final = 5
_SCHEDULE: Final = "perdure.schedule"
_COMMAND_FOR: Final = {"message": "send", "signal": "signal"}
_ON_ACTORS: Final = ("child", "reply", "result")
_UNFINISHED: Final = "has not finished"


class Diagnosis(NamedTuple):
    cause: str
    remedy: str
    commands: Sequence[Command] = ()


class Facts(NamedTuple):
    info: Info
    now: datetime
    backlog: Sequence[Backlog]
    activities: Sequence[PendingActivity]
    blockers: Sequence[tuple[str, str]] = ()  # The id of each, and what is the matter with it.
    dead_letters: Sequence[DeadLetter] = ()  # The first few.
    advice: Advice | None = None  # For one that has failed or stalled.


_STALLS: Final = {
    "JournalMismatch": Diagnosis(
        "Its code no longer does what its journal recorded.",
        "Nothing is lost. Start a worker with the old code, or with the change behind "
        "ctx.patched(...), and it carries on.",
    ),
    "CorruptJournal": Diagnosis(
        "Its journal cannot be read.",
        "Start a worker with the plugins and keys that wrote it or, if the store is damaged, "
        "restore a backup.",
    ),
}
_UNSTARTED: Final = Diagnosis(
    "It has not started.",
    "If the arguments of its spawn are at fault, terminate it and spawn another. Otherwise start "
    "a worker whose code takes them, and it carries on.",
)
_BUG: Final = Diagnosis(
    "Its code raised an error, and it stopped before the input that caused it.",
    "Nothing is lost. Start a worker with the bug fixed, and it carries on.",
)


def summary(info: Info) -> str:
    """A live actor's error, or what the actor waits for."""
    actor = f"Actor {info.id!r} ({info.name})"
    if info.error:
        return f"{actor} is stalled: {headline(info.error)}\n{info.error.traceback}".rstrip()
    unread = f", and has {info.unread} unread" if info.unread else ""
    return f"{actor} waits for {', '.join(map(str, info.waiting_for)) or 'nothing'}{unread}."


def diagnose(facts: Facts) -> list[Diagnosis]:
    info = facts.info
    found: list[Diagnosis] = []
    if facts.advice is not None and facts.advice.unreadable:
        found.append(_STALLS["CorruptJournal"])
    elif info.status == "stalled":
        found += _stall(info, facts.advice)
    elif info.status == "running":
        found += (*_missing_workers(info), *_limits(info), *_blocked(facts), *_activities(facts))
        found += _inputs(facts, idle=not found)
    elif info.status == "failed":
        found.append(_failure(info, facts.advice))
    return [*found, *_late_signals(facts), *_dead_letters(facts)]


def _failure(info: Info, advice: Advice | None) -> Diagnosis:
    delete = Command("To use its id again", "delete", [info.id])
    if advice is None or advice.refusal is None:
        retry = Command("To go on from the step that failed", "retry", [info.id])
        remedy = "Mend the cause, and retry it. What has succeeded is not repeated."
        return Diagnosis("It has failed.", remedy, [retry, delete])
    cause = f"It has failed, and cannot be retried as it is: {advice.refusal.reason}."
    if advice.rewind_to is not None:
        remedy = f"{_repeats(advice)} If earlier steps have been undone, go back before those."
        return Diagnosis(cause, remedy, [_rewind(advice.rewind_to, advice), delete])
    if advice.refusal.needs_force:
        force = Command("To do that work again", "retry", [info.id], "--force")
        return Diagnosis(cause, "Find out first whether it was done.", [force, delete])
    return Diagnosis(cause, "Look at the actors that it names.", [delete])


def _rewind(to: tuple[str, int], advice: Advice) -> Command:
    arguments, force = [to[0], str(to[1])], "--force" if advice.work else ""
    return Command(f"To go back to after event {to[1]:,}", "rewind", arguments, force)


def _repeats(advice: Advice) -> str:
    if not advice.work:
        return "A rewind would do no work again."
    listed = ", ".join(map(str, advice.work[:_MOST_REPEATED]))
    more = f", and {n:,} more" if (n := len(advice.work[_MOST_REPEATED:])) else ""
    return f"A rewind abandons this work, which it may then do again: {listed}{more}."


def _stall(info: Info, advice: Advice | None) -> Iterator[Diagnosis]:
    plain = _plain_stall(info, can_skip=advice.can_skip if advice else info.unread > 0)
    if advice is None or advice.rewind_to is None:
        yield plain
        return
    rewind = _rewind(advice.rewind_to, advice)
    if info.error and info.error.type in _STALLS:
        yield plain
        cause = "If the old code had a bug there, the journal has gone on past it."
        yield Diagnosis(cause, f"Keep the new code, and rewind it. {_repeats(advice)}", [rewind])
    else:
        yield Diagnosis(
            f"Its code raises an error at event {advice.rewind_to[1] + 1:,}, and its journal has "
            "gone on past that, as it does when a `finally` or `except` awaits.",
            "If a deploy brought the bug, go back to the old code. Otherwise start a worker with "
            "the bug fixed. Unless that code does just what the journal has from there on, it "
            f"stalls too, until you rewind it. {_repeats(advice)}",
            [rewind, plain.commands[-1]],
        )


def _plain_stall(info: Info, can_skip: bool) -> Diagnosis:
    error = info.error.type if info.error else ""
    bad_arguments = info.version is None and error in ("PayloadError", "UsageError")
    commands = [
        Command("To try again with the workers that are running", "resume", [info.id]),
        Command("To give it up, without running its clean-up", "terminate", [info.id]),
    ]
    if can_skip and error not in _STALLS:
        commands.insert(1, Command("If one message is at fault, to pass it", "skip", [info.id]))
    return (_UNSTARTED if bad_arguments else _STALLS.get(error, _BUG))._replace(commands=commands)


def _missing_workers(info: Info) -> Iterator[Diagnosis]:
    for wait in info.waiting_for:
        if wait.kind == "worker":
            options = f"--tag={wait.tag}" if wait.tag else ""
            start = [Command("To start one", "worker", ["MODULE:APP"], options)]
            if wait.problem:
                cause = f"No running worker can take the arguments of {wait.name}: {wait.problem}."
                yield Diagnosis(cause, "Start a worker whose code takes them.", start)
            else:
                cause = f"No running worker has registered {wait.name}."
                yield Diagnosis(cause, "Check the name, or start a worker that has it.", start)


def _limits(info: Info) -> Iterator[Diagnosis]:
    for wait in info.waiting_for:
        if wait.kind == "limit":
            remedy = "It goes on when its turn comes. To let more run, raise the limit."
            yield Diagnosis(f"It waits for {wait}.", remedy)


def _blocked(facts: Facts) -> Iterator[Diagnosis]:
    subject = "Its next run" if facts.info.name == _SCHEDULE else "It"
    for id, matter in facts.blockers:
        cause = f"{subject} is held up by {label(id)}, which {matter}."
        yield Diagnosis(cause, "Look at that actor.", [Command("To see why", "show", [id])])


def _activities(facts: Facts) -> Iterator[Diagnosis]:
    unserved = {wait.name for wait in facts.info.waiting_for if wait.kind == "worker"}
    limited = {wait.name for wait in facts.info.waiting_for if wait.kind == "limit"}
    for each in {a.name: a for a in facts.activities if a.name not in unserved}.values():
        subject = f"The activity {label(each.name)}"
        if each.running:
            yield Diagnosis(f"{subject} is running.", "If it hangs, restart its worker.")
        elif each.last_error and each.last_error.type == "NoThread":
            cause = f"{subject} is put off: {each.last_error.message}"
            yield Diagnosis(cause, "Mend what its threads hang on, or restart the worker.")
        elif each.last_error and each.due:
            retry = f"Attempt {each.attempt} is due {relative(each.due, facts.now)}"
            cause = f"{subject} failed with {each.last_error.type}. {retry}."
            now = Command("To try it now", "retry", [facts.info.id])
            yield Diagnosis(cause, "Mend the cause, and it carries on.", [now])
        elif each.name.partition(" (tag ")[0] not in limited:
            yield Diagnosis(f"{subject} waits its turn, as every worker is full.", "Add a worker.")


def _inputs(facts: Facts, idle: bool) -> Iterator[Diagnosis]:
    """`idle` means that no other cause was found, so only an input or a timer can move it."""
    waits = facts.info.waiting_for
    wanted = dict.fromkeys((wait.kind, wait.name) for wait in waits if wait.kind in _COMMAND_FOR)
    unread: dict[tuple[str, str], int] = {(b.kind, b.name): b.unread for b in facts.backlog}
    for (kind, name), number in unread.items():
        has = f"It has {count(number, kind)} on {label(name)}"
        if (kind, name) in wanted and idle:
            remedy = "If the count does not fall, its worker is overloaded or blocked."
            yield Diagnosis(f"{has} to read.", remedy)
        elif (kind, name) not in wanted and wanted:
            remedy = "If it never will, the sender has the name wrong."
            yield Diagnosis(f"{has}, which it is not waiting for.", remedy)
    if not idle or wanted.keys() & unread:
        return
    for kind, name in wanted:
        give = Command("To give it one", _COMMAND_FOR[kind], [facts.info.id, name, "JSON"])
        yield Diagnosis(f"It waits for a {kind} on {label(name)}.", "Check its sender.", [give])
    if deadlines := [wait.until for wait in waits if wait.until]:
        wake = relative(min(deadlines), facts.now)
        yield Diagnosis(f"It is due to wake by itself {wake}.", "Nothing need be done.")


def _late_signals(facts: Facts) -> Iterator[Diagnosis]:
    for name in dict.fromkeys(each.name for each in facts.dead_letters if each.reason == LATE):
        yield Diagnosis(
            f"The signal {label(name)} came after its wait had timed out, so it is a dead letter.",
            "If each wait asks the same question, as with reminders, give the waits late=True.",
        )


def _dead_letters(facts: Facts) -> Iterator[Diagnosis]:
    info = facts.info
    refusal = facts.advice and facts.advice.refusal
    repairable = not refusal or refusal.needs_force or refusal.rewind_to
    if info.dead_letters and info.status == "failed" and repairable:
        cause = f"It has {count(info.dead_letters, 'dead letter')}."
        yield Diagnosis(cause, "A repair returns the messages that it had not read, in order.")
    elif info.dead_letters:
        redrive = Command("To move dead letters back into its mailbox", "redrive", [info.id])
        if info.status not in ("running", "stalled"):
            redrive = Command(
                "To move dead letters to another actor", "redrive", [info.id], "--to OTHER_ID"
            )
        cause = f"It has {count(info.dead_letters, 'dead letter')}."
        final = sum(not letter.redrivable for letter in facts.dead_letters)
        commands = [redrive] if final < info.dead_letters else []
        yield Diagnosis(cause, "Each one records the reason.", commands)


async def examine(
    client: Client, info: Info, most_activities: int, *, advising: bool = True
) -> Facts:
    """`advising` reads the whole journal of a failed or stalled actor, to find its repair."""
    from perdure.client.client import host_of  # Here, so that `perdure --help` stays quick.
    from perdure.client.repairs import advise

    ref = client.ref(info.id)
    blockers = await _blockers(client, info) if info.status == "running" else {}
    backlog, activities = await ref.backlog(), await ref.activities(most_activities)
    letters = await ref.dead_letters(_MOST_LETTERS) if info.dead_letters else ()
    advice = None
    if advising and info.status in ("failed", "stalled"):
        advice = await advise(host_of(client), info.id)
    return Facts(info, datetime.now(UTC), backlog, activities, [*blockers.items()], letters, advice)


async def _blockers(client: Client, root: Info) -> dict[str, str]:
    """Follow an actor's waits for children and replies to the actors that hold it up."""
    if root.name == _SCHEDULE:  # It does not await its runs, but skips ticks while one lasts.
        runs = client.list(prefix=f"{root.id}/", status=("running", "stalled"))
        return {run.id: await _trouble(client, run) or _UNFINISHED async for run in runs}
    found: dict[str, str] = {}
    seen, queue, last = {root.id}, deque([root]), None
    while queue and len(seen) < _MOST_FOLLOWED:
        waiter = queue.popleft()
        for id in (wait.name for wait in waiter.waiting_for if wait.kind in _ON_ACTORS):
            if id == root.id:
                found[waiter.id] = "in turn waits for it"
            elif id not in seen:
                seen.add(id)
                with suppress(ActorNotFound):
                    queue.append(other := await client.ref(id).info())
                    last = id
                    if matter := await _trouble(client, other):
                        found[id] = matter
    return {last: _UNFINISHED} if last and not found else found


async def _trouble(client: Client, other: Info) -> str | None:
    if other.status == "stalled":
        return "is stalled"
    kinds = {wait.kind for wait in other.waiting_for}
    if "worker" in kinds:
        return "waits for a worker"
    if "limit" in kinds:
        return "waits for a limit"
    activities = await client.ref(other.id).activities() if "activity" in kinds else ()
    return "is retrying an activity" if any(each.last_error for each in activities) else None
