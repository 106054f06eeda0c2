"""Commands that list, pause, resume and run schedules."""

from __future__ import annotations

from datetime import datetime

import click

import perdure
from perdure.cli import output
from perdure.cli.arguments import MOMENT
from perdure.cli.looking import width_option
from perdure.cli.program import Store, store_command
from perdure.describe.text import clip, clock, dumps, label, relative

_id = click.argument("id")


@store_command()
@width_option
async def schedules(store: Store, width: int | None, as_json: bool) -> None:
    """List schedules, in order of id."""

    def row(each: perdure.Schedule) -> list[output.Cell]:
        due = "paused" if each.paused else f"{clock(each.due)} ({relative(each.due)})"
        arguments = clip(dumps(each.args), width) if each.args else ""
        return [label(each.id), each.cron, each.tz, due, label(each.actor), arguments]

    async with store.connect(read_only=True) as client:
        if as_json:
            return await output.stream_json(client.schedules())
        rows = (row(each) async for each in client.schedules())
        await output.stream_table("ID CRON ZONE NEXT ACTOR ARGUMENTS", rows)


@store_command("pause-schedule")
@_id
async def pause(store: Store, id: str, as_json: bool) -> None:
    """Have a schedule spawn no more runs."""
    async with store.connect() as client:
        changed = await client.pause_schedule(id)
    outcome = "is paused" if changed else "was paused already, so nothing changed"
    output.report(as_json, f"{label(id)} {outcome}.", id=id, changed=changed)


@store_command("resume-schedule")
@_id
async def resume(store: Store, id: str, as_json: bool) -> None:
    """Have a paused schedule go on from its next tick."""
    async with store.connect() as client:
        changed = await client.resume_schedule(id)
    outcome = "goes on from its next tick" if changed else "is not paused, so nothing changed"
    output.report(as_json, f"{label(id)} {outcome}.", id=id, changed=changed)


@store_command("run-schedule")
@_id
@click.option("--at", type=MOMENT, help="Make up for this past tick, such as 2027-01-31T02:00Z.")
async def run(store: Store, id: str, at: datetime | None, as_json: bool) -> None:
    """Spawn a run of a schedule now, and print its id."""
    async with store.connect() as client:
        ref = await client.run_schedule(id, at)
    output.report(as_json, label(ref.id), id=ref.id, created=ref.created)
    if not ref.created:
        output.warn("That tick already has this run, so nothing was spawned.")
