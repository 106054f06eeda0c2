"""Commands that list actors, events and totals."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Final, TypeVar

import click

import perdure
from perdure.cli.arguments import AGE, STATUSES, filter_options
from perdure.cli.output import Cell, JsonArray, Table, print_json, print_table, status_cell, warn
from perdure.cli.program import Store, store_command
from perdure.cli.text import clip, clock, dumps, headline, journal_time, label, relative

T = TypeVar("T")

OPENINGS: Final = ("created", "checkpoint")

width_option = click.option(
    "--full",
    "width",
    is_flag=True,
    callback=lambda ctx, param, full: None if full else 160,
    help="Do not shorten long values.",
)


async def _stream(
    items: AsyncIterator[T], as_json: bool, headings: str, row: Callable[[T], Sequence[Cell]]
) -> None:
    if as_json:
        array = JsonArray()
        async for item in items:
            array.add(item)
        array.close()
    else:
        table = Table(*headings.split())
        async for item in items:
            table.add(*row(item))
        table.flush()


@store_command("list")
@filter_options(*STATUSES)
@click.option("--older-than", type=AGE, help="Only actors that have been idle this long.")
@click.option("--after", metavar="ID", default="", help="Start after this id.")
@click.option("--limit", type=click.IntRange(0), help="At most this many.")
@width_option
async def list_actors(store: Store, as_json: bool, width: int | None, **filters: Any) -> None:
    """List actors, in order of id."""

    def row(info: perdure.Info) -> list[Cell]:
        error = info.error and headline(info.error)
        return [
            *(label(info.id), label(info.name), status_cell(info.status)),
            *(f"{info.unread:,}", f"{info.dead_letters:,}", relative(info.updated)),
            clip(error or ", ".join(map(str, info.waiting_for)), width),
        ]

    async with store.connect(read_only=True) as client:
        headings = "ID NAME STATUS UNREAD DEAD UPDATED WAITING/ERROR"
        await _stream(client.list(**filters), as_json, headings, row)


@store_command()
@click.argument("id")
@click.option("--incarnation", type=int, help="This one instead of the newest.")
@click.option("--all", "every", is_flag=True, help="Every incarnation that has not been pruned.")
@width_option
async def history(
    store: Store, id: str, incarnation: int | None, every: bool, width: int | None, as_json: bool
) -> None:
    """Print an actor's journal, event by event."""
    if every and incarnation is not None:
        raise click.UsageError("give --all or --incarnation, not both")

    def row(event: dict[str, Any]) -> list[Cell]:
        return [
            f"{event['incarnation']}.{event['number']}",
            *(clock(event["time"], "milliseconds"), event["kind"], str(event["op"] or "")),
            *(label(event["name"]), clip(_particulars(event), width)),
        ]

    async with store.connect(read_only=True) as client:
        ref = client.ref(id)
        last = (await ref.info()).incarnation if incarnation is None else incarnation
        first = await _oldest_kept(ref, last) if every else last
        events = _events(ref, range(first, last + 1))
        await _stream(events, as_json, "# TIME EVENT OP NAME VALUE", row)


async def _oldest_kept(ref: perdure.Ref[Any], newest: int) -> int:
    """Pruning takes the oldest incarnations, and may have taken millions."""
    low, high = 1, newest
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if await ref.history(middle, with_kv=False) else (middle + 1, high)
        )
    return low


async def _events(ref: perdure.Ref[Any], incarnations: range) -> AsyncIterator[dict[str, Any]]:
    for incarnation in incarnations:
        if not (events := await ref.history(incarnation, with_kv=False)):
            warn(f"Incarnation {incarnation} has been pruned.")
        for number, event in enumerate(events, 1):
            yield {
                "incarnation": incarnation,
                "number": number,
                "kind": event.kind,
                "op": event.op,
                "name": event.name,
                "time": event.time,
                "position": event.position,
                "detail": event.detail,
                **({"value": event.value} if event.payload else {}),
            }


def _particulars(event: dict[str, Any]) -> str:
    kind, detail = event["kind"], event["detail"]
    parts = [dumps(event["value"])] if "value" in event else []
    if kind == "timer":
        parts.append(f"until {clock(journal_time(detail), 'milliseconds')}")
    elif kind == "won":
        parts.append(f"branch {detail}")
    elif kind == "continued":
        parts.append(f"carrying {detail:,} unread")
    elif isinstance(detail, dict) and kind not in OPENINGS:
        parts += (f"{key}={dumps(value)}" for key, value in detail.items() if value)
    elif kind == "refused":
        parts.append(detail)
    return "  ".join(parts)


@store_command()
async def stats(store: Store, as_json: bool) -> None:
    """Count actors, messages, activities and workers."""
    async with store.connect(read_only=True) as client:
        totals = await client.stats()
    if as_json:
        return print_json(totals)
    rows: list[tuple[Cell, int]] = [
        *((status_cell(status), totals.actors[status]) for status in STATUSES),
        ("unread messages", totals.unread),
        ("dead letters", totals.dead_letters),
        ("pending activities", totals.activities),
        ("workers", totals.workers),
    ]
    width = max(len(f"{number:,}") for _, number in rows)
    print_table((name, f"{number:>{width},}") for name, number in rows)
