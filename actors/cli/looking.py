"""Commands that list actors, events, workers and totals."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import click

import perdure
from perdure.cli import output
from perdure.cli.arguments import AGE, STATUSES, filter_options
from perdure.cli.program import Store, store_command
from perdure.describe.text import clip, clock, dumps, headline, label, relative


class _Numbered(NamedTuple):
    incarnation: int
    number: int
    event: perdure.Event
    abandoned: bool


width_option = click.option(
    "--full",
    "width",
    is_flag=True,
    callback=lambda ctx, param, full: None if full else 160,
    help="Do not shorten long values.",
)


@store_command("list")
@filter_options(*STATUSES)
@click.option("--older-than", type=AGE, help="Only actors that have been idle this long.")
@click.option("--newest-first", is_flag=True, help="In order of creation, the newest first.")
@click.option("--after", metavar="ID", default="", help="Start after this id.")
@click.option("--limit", type=click.IntRange(0), help="At most this many.")
@width_option
async def list_actors(store: Store, as_json: bool, width: int | None, **filters: Any) -> None:
    """List actors, in order of id."""

    def row(info: perdure.Info) -> list[output.Cell]:
        error = info.error and headline(info.error)
        return [
            *(label(info.id), label(info.name), output.status_cell(info.status)),
            *(f"{info.unread:,}", f"{info.dead_letters:,}", relative(info.updated)),
            clip(error or ", ".join(map(str, info.waiting_for)), width),
        ]

    async with store.connect(read_only=True) as client:
        actors = client.list(**filters)
        if as_json:
            return await output.stream_json(actors)
        headings = "ID NAME STATUS UNREAD DEAD UPDATED WAITING/ERROR"
        await output.stream_table(headings, (row(info) async for info in actors))


@store_command()
@click.argument("id")
@click.option("--incarnation", type=int, help="This one instead of the newest.")
@click.option("--all", "every", is_flag=True, help="Every incarnation that has not been pruned.")
@width_option
async def history(
    store: Store, id: str, incarnation: int | None, every: bool, width: int | None, as_json: bool
) -> None:
    """Print an actor's journal, event by event.

    Each is numbered as INCARNATION.EVENT, which perdure rewind takes.
    """
    if every and incarnation is not None:
        raise click.UsageError("give --all or --incarnation, not both")

    async with store.connect(read_only=True) as client:
        ref = client.ref(id)
        last = (await ref.info()).incarnation if incarnation is None else incarnation
        first = await _oldest_kept(ref, last) if every else last
        events = _events(ref, range(first, last + 1))
        if as_json:
            return await output.stream_json(_event_json(*each) async for each in events)
        rows = (_event_row(*each, width) async for each in events)
        await output.stream_table("# TIME EVENT OP NAME VALUE", rows)


async def _oldest_kept(ref: perdure.Ref[Any], newest: int) -> int:
    """Bisect for the oldest incarnation that is not pruned, as there may be millions."""
    low, high = 1, newest
    while low < high:
        middle = (low + high) // 2
        kept = await ref.history(middle, with_kv=False)
        low, high = (low, middle) if kept else (middle + 1, high)
    return low


async def _events(ref: perdure.Ref[Any], incarnations: range) -> AsyncIterator[_Numbered]:
    from perdure.describe.history import abandoned_in

    for incarnation in incarnations:
        if not (events := await ref.history(incarnation, with_kv=False)):
            output.warn(f"Incarnation {incarnation} has been pruned.")
        abandoned = abandoned_in(events)
        for number, event in enumerate(events, 1):
            yield _Numbered(incarnation, number, event, number in abandoned)


def _event_row(
    incarnation: int, number: int, event: perdure.Event, abandoned: bool, width: int | None
) -> list[output.Cell]:
    from perdure.journal.wording import other_actor, particulars

    other = other_actor(event)
    value = dumps(event.value) if event.payload else ""
    parts = [value, other and label(other), particulars(event)]
    kind = output.Styled(f"{event.kind} (abandoned)", "dim") if abandoned else event.kind
    return [
        *(f"{incarnation}.{number}", clock(event.time, "milliseconds"), kind),
        *(str(event.op or ""), label(event.name), clip("  ".join(filter(None, parts)), width)),
    ]


def _event_json(
    incarnation: int, number: int, event: perdure.Event, abandoned: bool
) -> dict[str, Any]:
    fields = ["kind", "op", "name", "time", "position", "detail"]
    fields += ["value"] if event.payload else []
    place = {"incarnation": incarnation, "number": number, "abandoned": abandoned}
    return place | {field: getattr(event, field) for field in fields}


@store_command()
@width_option
async def workers(store: Store, width: int | None, as_json: bool) -> None:
    """List the live workers, the oldest first."""
    async with store.connect(read_only=True) as client:
        live = await client.workers()
    if as_json:
        return output.print_json(live)

    def row(each: perdure.Worker) -> list[output.Cell]:
        return [
            *(label(each.id), label(each.host), str(each.process), relative(each.started)),
            *(f"{each.load:,}", ", ".join(map(label, each.tags))),
            clip(", ".join(map(label, each.code)), width),
        ]

    output.print_table([output.headings("ID HOST PROCESS STARTED LOAD TAGS CODE"), *map(row, live)])


@store_command()
async def stats(store: Store, as_json: bool) -> None:
    """Count actors, messages, activities and workers."""
    async with store.connect(read_only=True) as client:
        totals = await client.stats()
    if as_json:
        return output.print_json(totals)
    rows: list[tuple[output.Cell, int]] = [
        *((output.status_cell(status), totals.actors[status]) for status in STATUSES),
        ("unread messages", totals.unread),
        ("dead letters", totals.dead_letters),
        ("pending activities", totals.activities),
        ("workers", totals.workers),
    ]
    width = max(len(f"{number:,}") for _, number in rows)
    output.print_table((name, f"{number:>{width},}") for name, number in rows)
