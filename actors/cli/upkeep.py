"""Commands that work through a whole store."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Final

import click

import perdure
from perdure.cli.arguments import (
    AGE,
    APP,
    LOCATION,
    STATUSES,
    filter_options,
    require_id_or_filters,
)
from perdure.cli.output import confirm, print_json, print_lines, progress, report, working
from perdure.cli.program import Store, run, store_command, yes_option
from perdure.describe.text import count, label

_LIVE, _ENDED = STATUSES[:2], STATUSES[2:]
_MOST_READS: Final = 5

_dry_run = click.option("--dry-run", is_flag=True, help="Only count what would be removed.")


@store_command()
@click.argument("app", type=APP, metavar="MODULE:APP")
@filter_options(*_LIVE)
async def replay(store: Store, app: perdure.App, as_json: bool, **filters: Any) -> None:
    """Check every live journal against new code.

    It changes nothing and runs no activity, and is safe while workers run. It is an error if a
    worker with this code could not carry on with some actor.
    """
    replayed, mismatches = 0, []
    async with store.connect(read_only=True) as client:
        totals = (await client.stats()).actors
        total = None if any(filters.values()) else sum(totals[status] for status in _LIVE)
        filters["status"] = filters["status"] or _LIVE
        with progress() as bars, redirect_stdout(sys.stderr):  # An actor may print.
            bar = bars.add_task("Replaying", total=total, done="")
            async for info in client.list(**filters):
                if error := await _replay_one(app, client.ref(info.id)):
                    found = {"type": type(error).__name__, "message": str(error)}
                    mismatches.append({"id": info.id, "name": info.name, **found})
                replayed += 1
                bars.update(bar, completed=replayed, done=count(replayed, "actor"))
    if as_json:
        print_json({"replayed": replayed, "mismatches": mismatches})
    else:
        print_lines([f"{label(m['id'])}: {m['type']}: {m['message']}"] for m in mismatches)
    summary = count(replayed, "live actor")
    if mismatches:
        raise click.ClickException(f"this code cannot replay {len(mismatches):,} of {summary}")
    if not as_json:
        print(f"Replayed {summary}, with no mismatch.")


async def _replay_one(app: perdure.App, ref: perdure.Ref[Any]) -> Exception | None:
    from perdure.testing import replay

    # The history of an actor that continues as new during the read lacks its KV, so read again.
    for _ in range(_MOST_READS):
        try:
            history = await ref.history()
        except perdure.ActorNotFound:
            return None
        except perdure.CorruptJournal as error:
            return error
        try:
            replay(app, history)
            return None
        except Exception as error:
            failure = error
        if not isinstance(failure, perdure.UsageError):
            break
    return failure


@store_command()
async def check(store: Store, as_json: bool) -> None:
    """Verify a store's invariants and checksums.

    It changes nothing, and is safe while workers run. It is an error if it finds a problem.
    """
    async with store.connect(read_only=True) as client:
        with working("Checking"):
            problems = await client.check()
    if as_json:
        print_json({"problems": problems})
    else:
        print_lines([line] for line in problems or ["The store is sound."])
    if problems:
        raise click.ClickException(f"the store has {count(len(problems), 'problem')}")


@store_command()
@click.option("--create", is_flag=True, help="Create the store if there is none.")
async def migrate(store: Store, create: bool, as_json: bool) -> None:
    """Upgrade a store to this version's storage format.

    Stop the workers of the older version first. It cannot be undone, and that version cannot open
    the store afterwards.
    """
    changed = True
    with suppress(perdure.StoreError):  # Only a store in the newest format opens read-only.
        async with store.connect(read_only=True):
            changed = False
    if changed:
        with working("Migrating"):
            async with store.connect(create=create):
                pass
    sentence = f"The store {'now' if changed else 'already'} has the newest format."
    report(as_json, sentence, changed=changed)


@store_command(store="SOURCE")
@click.argument("target", type=LOCATION)
async def copy(store: Store, target: str, as_json: bool) -> None:
    """Copy a stopped store into a new one, and verify it.

    Either may be SQLite or PostgreSQL. Stop the workers and senders of SOURCE first. It is left
    as it was. TARGET must be new or empty.
    """
    async with (
        store.connect(read_only=True) as source,
        replace(store, location=target).connect(create=True) as copied,
    ):
        with progress() as bars:
            done: Counter[str] = Counter()
            stages = {
                "copy": bars.add_task("Copying", total=None, done=""),
                "verify": bars.add_task("Verifying", total=None, done=""),
            }

            def advance(stage: str, rows: int) -> None:
                done[stage] += rows
                bars.update(stages[stage], completed=done[stage], done=count(done[stage], "row"))
                if stage == "verify":
                    for bar in stages.values():
                        bars.update(bar, total=done["copy"])

            rows = await source.copy_to(copied, advance)
        actors = sum((await copied.stats()).actors.values())
    sentence = f"Copied and verified {count(actors, 'actor')}, in {count(rows, 'row')}."
    report(as_json, sentence, actors=actors, rows=rows)


@store_command()
@click.argument("id", required=False)
@filter_options(*STATUSES)
@click.option("--older-than", type=AGE, help="Only history that is at least this old.")
@_dry_run
@yes_option
def prune(store: Store, **options: Any) -> None:
    """Remove history that replay no longer needs.

    It covers every actor, unless ID or a filter narrows it. That is past incarnations, what
    precedes the newest one's last checkpoint, and a live actor's stream items. Mailboxes and KVs
    are never touched.
    """
    _remove(store, perdure.Client.prune, "journal row", "that replay no longer needs", **options)


@store_command()
@click.argument("id", required=False)
@filter_options(*_ENDED)
@click.option("--older-than", type=AGE, help="Only actors that ended this long ago.")
@_dry_run
@yes_option
def delete(
    store: Store, id: str | None, dry_run: bool, yes: bool, as_json: bool, **filters: Any
) -> None:
    """Remove ended actors, and free their ids.

    The children that they called go with them. An actor that has not ended is never removed.
    """
    require_id_or_filters(id, filters, "--older-than 30d")
    what = "actor", "with any history, KV and dead letters"
    _remove(store, perdure.Client.delete, *what, dry_run, yes, as_json, id=id, **filters)


def _remove(
    store: Store,
    method: Callable[..., Awaitable[int]],
    noun: str,
    detail: str,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    older_than: float | None,
    **filters: Any,
) -> None:
    async def attempt(dry_run: bool, age: float) -> int:
        if dry_run:  # Opening for writing would upgrade an older store, which this refuses.
            async with store.connect(read_only=True):
                pass
        async with store.connect() as client:
            with working("Counting" if dry_run else "Removing"):
                return await method(client, dry_run=dry_run, older_than=age, **filters)

    age = older_than or 0
    if dry_run or yes:
        number = run(partial(attempt, dry_run, age))
    else:
        counted = time.time()
        if number := run(partial(attempt, True, age)):
            question = f"Remove {count(number, noun)} {detail}? This cannot be undone."
            confirm(question, "nothing was removed")
            # Spare whatever passed the age while the question was open: it was not counted.
            number = run(partial(attempt, False, age + time.time() - counted))
    sentence = f"{'Would remove' if dry_run else 'Removed'} {count(number, noun)}."
    report(as_json, sentence, count=number, dry_run=dry_run)
