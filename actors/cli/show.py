"""`perdure show`: all that is known of one actor."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import fields
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

import perdure
from perdure.cli.looking import width_option
from perdure.cli.output import Cell, Styled, print_json, print_table, say, status_cell, warn
from perdure.cli.program import Store, store_command
from perdure.describe.diagnosis import Diagnosis, diagnose, examine
from perdure.describe.entities import Alarm, Start, last_start
from perdure.describe.text import clip, clock, dumps, headline, label, relative

if TYPE_CHECKING:
    from perdure.describe.history import Repair

T = TypeVar("T")


class _Advice(NamedTuple):
    text: str
    command: str | None = None


class _Details(NamedTuple):
    """What the command shows beyond `info()`."""

    arguments: list[Any] | None
    state: dict[str, Any] | None
    alarms: Sequence[Alarm]
    result: Any
    backlog: Sequence[perdure.Backlog]
    messages: list[perdure.Message]
    dead: list[perdure.DeadLetter]
    activities: Sequence[perdure.PendingActivity]
    kv: dict[str, Any] | None
    streams: Sequence[perdure.Stream]
    repairs: Sequence[Repair]
    advice: list[_Advice]


@store_command()
@click.argument("id")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**31 - 1),
    default=10,
    show_default=True,
    metavar="N",
    help="How many messages, dead letters, activities, alarms, keys, streams and repairs to list.",
)
@width_option
async def show(store: Store, id: str, limit: int, width: int | None, as_json: bool) -> None:
    """Explain one actor: what it waits for, and what to do."""
    from perdure.describe.history import repairs_in

    async with store.connect(read_only=True) as client:
        ref = client.ref(id)
        info = await ref.info()
        facts = await examine(client, info, limit)
        history = await _readable(ref.history(with_kv=False)) or []

        async def start() -> Start:
            return last_start(info, history) if history else Start()

        details = _Details(
            *(await _readable(start()) or Start()),
            result=await _readable(ref.result()) if info.status == "completed" else None,
            backlog=facts.backlog,
            messages=await ref.peek(limit),
            dead=await ref.dead_letters(limit),
            activities=facts.activities,
            kv=await _readable(ref.kv()),
            streams=await ref.streams(limit + 1),
            repairs=repairs_in(history),
            advice=[*_advice(diagnose(facts), store.location)],
        )
    if as_json:
        own = {field.name: getattr(info, field.name) for field in fields(info)}
        print_json(own | details._replace(streams=details.streams[:limit])._asdict())
    else:
        _print(info, details, limit, width)


async def _readable(read: Awaitable[T]) -> T | None:
    """Leave out, with a warning, a value that is damaged or that only a plugin can decode."""
    try:
        return await read
    except (perdure.PayloadError, perdure.CorruptJournal) as error:
        warn(f"Left out a value: {error}.")
        return None


def _print(info: perdure.Info, details: _Details, limit: int, width: int | None) -> None:
    def value(shown: Any) -> str:
        return clip(dumps(shown), width)

    def message(each: perdure.Message) -> list[Cell]:
        return [each.kind, label(each.name), relative(each.time), value(each.value)]

    say(Styled(label(info.id), "bold"), " is ", status_cell(info.status))
    version = f", version {info.version}" if info.version else ""
    facts = [
        ("actor", f"{label(info.name)}{version}, incarnation {info.incarnation:,}"),
        ("created", _when(info.created)),
        ("updated", _when(info.updated)),
    ]
    labels = "  ".join(f"{label(key)}={label(text)}" for key, text in info.labels.items())
    placing = {
        "labels": labels,
        "parent": label(info.parent or ""),
        "group": label(info.group or ""),
        "priority": str(info.priority or ""),
    }
    facts += ((name, shown) for name, shown in placing.items() if shown)
    values = {
        "arguments": details.arguments or None,
        "custom status": info.custom_status,
        "result": details.result,
    }
    facts += ((name, value(shown)) for name, shown in values.items() if shown is not None)
    print_table(facts, "  ")
    _section("State", [(label(name), value(each)) for name, each in (details.state or {}).items()])
    alarms = [(label(a.name), _when(a.due), a.method, value(a.args)) for a in details.alarms]
    _section("Alarms", alarms[:limit], len(alarms))
    _section("Waiting for", [_wait(wait) for wait in info.waiting_for])
    _section("Activities", [_activity(activity, width) for activity in details.activities])
    steps = [
        (label(each.name), clip(label(step.key), width), _when(step.time))
        for each in details.activities
        for step in each.steps
    ]
    _section("Newest finished steps", steps)
    streams = [_stream(each) for each in details.streams]
    more: list[list[Cell]] = [["… --limit lists more"]] if streams[limit:] else []
    _section("Streams", streams[:limit] + more)
    _section("Repairs", [*map(_repair, details.repairs[-limit:])], len(details.repairs))
    _section("Unread", [(b.kind, label(b.name), f"{b.unread:,}") for b in details.backlog])
    _section("Oldest unread", [message(each) for each in details.messages], info.unread)
    letters = [[*message(each), clip(each.reason, width)] for each in details.dead]
    _section("Dead letters", letters, info.dead_letters)
    kv = details.kv or {}
    _section("KV", [(label(key), value(kv[key])) for key in islice(kv, limit)], len(kv))
    if error := info.error:
        account = error.traceback or headline(error)
        _section("Error", [[line] for line in account.rstrip("\n").split("\n")])
    lines: list[Cell] = []
    for text, command in details.advice:
        lines += [text, Styled(f"    {command}", "cyan")] if command else [text]
    _section("What to do", [[line] for line in lines])


def _section(title: str, rows: Sequence[Sequence[Cell]], total: int = 0) -> None:
    if rows:
        say()
        part = f" ({len(rows):,} of {total:,}; --limit lists more)" if total > len(rows) else ""
        say(Styled(title, "bold"), part)
        print_table(rows, "  ")


def _when(moment: datetime) -> str:
    return f"{clock(moment)} ({relative(moment)})"


def _wait(wait: perdure.Wait) -> list[Cell]:
    until = f"until {_when(wait.until)}" if wait.until else ""
    return [wait.kind, label(wait.name), f"since {_when(wait.since)}", until]


def _activity(activity: perdure.PendingActivity, width: int | None) -> list[Cell]:
    due = f"due {relative(activity.due)}" if activity.due else "queued"
    state, error = "running" if activity.running else due, activity.last_error
    last = clip(f"last error {headline(error)}", width) if error else ""
    return [label(activity.name), f"attempt {activity.attempt}", state, last]


def _stream(stream: perdure.Stream) -> list[Cell]:
    return [label(stream.name), f"at offset {stream.offset}", "closed" if stream.closed else ""]


def _repair(repair: Repair) -> list[Cell]:
    point = "" if repair.to is None else f"from after event {repair.to}"
    return [f"event {repair.event}", repair.kind, _when(repair.time), point]


def _advice(diagnoses: list[Diagnosis], store: str) -> Iterator[_Advice]:
    for cause, remedy, commands in diagnoses:
        yield _Advice(f"{cause} {remedy}")
        yield from (_Advice(f"{command.purpose}:", command.line(store)) for command in commands)
