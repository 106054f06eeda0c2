"""Commands that retry, rewind, resume or cancel one actor, or all that filters select."""

from __future__ import annotations

import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

import click

import perdure
from perdure.cli import output
from perdure.cli.arguments import AGE, Parsed, filter_options, require_id_or_filters
from perdure.cli.program import Store, run, store_command, yes_option
from perdure.cli.steering import reason_option, steer
from perdure.describe.commands import Command
from perdure.describe.text import count, label

_AT_ONCE: Final = 200
_MOST_NAMED: Final = 10
# What differs between refusals that have the same reason: actors' ids, and numbers.
_PARTICULARS: Final = re.compile(
    r"""\b(actor|called|by|to|of|where) (['"])(\\.|(?!\2).)*\2|\b\d[\d,]*"""
)

_id = click.argument("id", required=False)
_older_than = click.option("--older-than", type=AGE, help="Only actors idle for this long.")
_dry_run = click.option("--dry-run", is_flag=True, help="With filters, only count.")


@dataclass
class _Outcome:
    done: int = 0
    refused: dict[str, str] = field(default_factory=dict)  # The reason, by id.
    ids: set[str] = field(default_factory=set)  # Of the others.
    began: float = field(default_factory=time.time)

    def note(self, id: str, error: Exception | None) -> None:
        if error is None:
            self.ids.add(id)
        else:
            self.refused[id] = str(error)


_Note = Callable[[str, Exception | None], None]
# Makes the change. If the operator was asked, it gets the dry run, and keeps to those actors.
_Change = Callable[["perdure.Client", "_Outcome | None", _Note], Awaitable[int]]


@store_command()
@_id
@filter_options("failed", "running")
@_older_than
@click.option("--force", is_flag=True, help="Also redo work that may have had its effect.")
@click.option("--fresh-steps", is_flag=True, help="Discard the steps that an activity finished.")
@_dry_run
@yes_option
def retry(
    store: Store,
    id: str | None,
    force: bool,
    fresh_steps: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Reopen failed actors at the step that failed.

    What had succeeded is not repeated. For a running actor, it ends its activities' backoff.
    """
    how: dict[str, Any] = {"force": force, "fresh_steps": fresh_steps}
    if _is_one(id, filters, dry_run, "--status failed"):
        words = "will try again", "is running, with no activity that waits to be retried"
        with _suggesting_rewind(store):
            return run(partial(steer, store, "retry", *words, id or "", as_json, **how))
    filters["status"] = filters["status"] or ("failed",)

    async def change(client: perdure.Client, counted: _Outcome | None, note: _Note) -> int:
        if counted and "running" not in filters["status"]:  # Spare those that have failed since.
            filters["older_than"] = (filters["older_than"] or 0) + time.time() - counted.began
        return await client.retry(progress=note, **how, **filters)

    _in_bulk(store, ("retry", "retried"), change, filters, dry_run, yes, as_json, **how)


@store_command()
@_id
@filter_options("stalled")
@_older_than
@_dry_run
@yes_option
def resume(
    store: Store, id: str | None, dry_run: bool, yes: bool, as_json: bool, **filters: Any
) -> None:
    """Have stalled actors try again."""
    if _is_one(id, filters, dry_run, "--status stalled"):
        words = "will try again", "is not stalled"
        return run(partial(steer, store, "resume", *words, id or "", as_json))
    filters["status"] = "stalled"
    change = partial(_steer_all, "resume", filters, {})
    _in_bulk(store, ("resume", "resumed"), change, filters, dry_run, yes, as_json)


@store_command()
@_id
@reason_option
@filter_options("running", "stalled")
@_older_than
@_dry_run
@yes_option
def cancel(
    store: Store,
    id: str | None,
    reason: str,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Ask actors to stop, and let them clean up."""
    if _is_one(id, filters, dry_run, "--label customer=42"):
        words = "has been asked to stop", "had already ended"
        return run(partial(steer, store, "cancel", *words, id or "", as_json, reason=reason))
    filters["status"] = filters["status"] or ("running", "stalled")
    change = partial(_steer_all, "cancel", filters, {"reason": reason})
    _in_bulk(store, ("cancel", "cancelled"), change, filters, dry_run, yes, as_json)


def _is_one(id: str | None, filters: dict[str, Any], dry_run: bool, example: str) -> bool:
    require_id_or_filters(id, filters, example)
    if id is not None and dry_run:
        raise click.UsageError("--dry-run goes with filters. For one actor, use perdure show")
    return id is not None


async def _steer_all(
    method: str,
    filters: dict[str, Any],
    how: dict[str, Any],
    client: perdure.Client,
    counted: _Outcome | None,
    note: _Note,
) -> int:
    import asyncio

    async def one(id: str) -> bool:
        changed = False
        with suppress(perdure.ActorNotFound):
            changed = await getattr(client.ref(id), method)(**how)
        note(id, None)
        return changed

    if counted is None:
        return int(await getattr(client, method)(progress=note, **how, **filters))
    ids = [info.id async for info in client.list(**filters) if info.id in counted.ids]
    batches = (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
    return sum([sum(await asyncio.gather(*map(one, batch))) for batch in batches])


def _in_bulk(
    store: Store,
    words: tuple[str, str],
    change: _Change,
    filters: dict[str, Any],
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **how: Any,
) -> None:
    """`words` are the name of the client's method, and its past participle."""
    verb, done = words

    async def attempt(dry: bool, counted: _Outcome | None = None) -> _Outcome:
        outcome = _Outcome()
        async with store.connect(read_only=dry) as client:
            with output.progress() as bars:
                bar = bars.add_task("Counting" if dry else "Working", total=None, done="")
                bars.update(bar, total=await client.count(**filters))

                def note(id: str, error: Exception | None) -> None:
                    outcome.note(id, error)
                    seen = len(outcome.ids) + len(outcome.refused)
                    bars.update(bar, completed=seen, done=count(seen, "actor"))

                if dry:
                    method = getattr(client, verb)
                    outcome.done = await method(dry_run=True, progress=note, **how, **filters)
                else:
                    outcome.done = await change(client, counted, note)
        return outcome

    outcome = run(partial(attempt, dry_run or not yes))
    if outcome.done and not (dry_run or yes):
        for line in _refusals(outcome, f"cannot be {done}"):
            output.warn(line)
        question = f"{verb.capitalize()} {count(outcome.done, 'actor')}?"
        output.confirm(question, f"nothing was {done}")
        outcome = run(partial(attempt, False, outcome))
    if as_json:
        refused = [{"id": id, "reason": reason} for id, reason in outcome.refused.items()]
        output.print_json({"count": outcome.done, "dry_run": dry_run, "refused": refused})
    else:
        opening = f"Would {verb}" if dry_run else done.capitalize()
        output.say(f"{opening} {count(outcome.done, 'actor')}.")
        output.print_lines([line] for line in _refusals(outcome, f"cannot be {done}"))
    if outcome.refused and not dry_run:
        refusals = count(len(outcome.refused), "actor")
        raise click.ClickException(f"{refusals} could not be {done}; perdure show says what to do")


def _refusals(outcome: _Outcome, verdict: str) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for id, reason in outcome.refused.items():
        groups.setdefault(_PARTICULARS.sub("", reason), []).append(id)
    for ids in sorted(groups.values(), key=len, reverse=True):
        more = f", and {n:,} more (--json lists all)" if (n := len(ids[_MOST_NAMED:])) else ""
        named = ", ".join(map(label, ids[:_MOST_NAMED]))
        yield f"{count(len(ids), 'actor')} {verdict}: {named}{more}"
        yield f"  {'For example' if ids[1:] else 'Why'}: {outcome.refused[ids[0]]}."


def _event_number(word: str) -> tuple[int | None, int]:
    if not (match := re.fullmatch(r"(?:(\d+)\.)?(\d+(?:,\d{3})*)", word)):
        raise ValueError(f"{word!r} is not an event's number in perdure history, such as 7 or 1.7")
    return int(match[1]) if match[1] else None, int(match[2].replace(",", ""))


@store_command()
@click.argument("id")
@click.argument("to", type=Parsed("event", _event_number))
@click.option("--force", is_flag=True, help="Go back even if work would be done again.")
@click.option("--dry-run", is_flag=True, help="Only list the work that would be done again.")
async def rewind(
    store: Store, id: str, to: tuple[int | None, int], force: bool, dry_run: bool, as_json: bool
) -> None:
    """Take an actor back to just after an event.

    TO is the event's number in perdure history. Work that the actor has issued since is not
    undone, and may be done again under new keys.
    """
    incarnation, number = to
    async with store.connect(read_only=dry_run) as client:
        ref = client.ref(id)
        if incarnation not in (None, newest := (await ref.info()).incarnation):
            problem = f"actor {id!r} is in incarnation {newest}, and cannot go to another"
            raise click.ClickException(problem)
        with _suggesting_rewind(store):
            work = await ref.rewind(number, force, dry_run=True)
            if changed := not dry_run and (force or not work):
                work = await ref.rewind(number, force)
    if as_json:
        output.print_json({"id": id, "to": number, "changed": changed, "work": work})
    else:
        place = f"{label(id)} to after event {number:,}."
        again = "This work may be done again, under new keys:" if work else "No work is done again."
        output.say(f"{'Rewound' if changed else 'Would rewind'} {place} {again}")
        rows = ((label(each.actor_id), f"event {each.event}", str(each)) for each in work)
        output.print_table(rows, "  ")
    if not (changed or dry_run):
        raise click.ClickException("nothing changed. To do that work again, pass --force")


@contextmanager
def _suggesting_rewind(store: Store) -> Iterator[None]:
    try:
        yield
    except perdure.CannotRetry as error:
        if error.rewind_to is None:
            raise
        id, to = error.rewind_to
        line = Command("", "rewind", [id, str(to)], "--dry-run").line(store.location)
        raise click.ClickException(f"{error}. To see what a rewind would do: {line}") from None
