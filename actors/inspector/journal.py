"""A journal's events as the rows of a page."""

from typing import Final, NamedTuple

import anyio.to_thread
from starlette.responses import Response

from perdure import Event
from perdure.describe.journals import Journal, Numbered, read_journal
from perdure.inspector.marks import COMMANDS, ENDS, STEPS, plain_name
from perdure.inspector.rendering import render
from perdure.inspector.visit import Visit
from perdure.journal.survey import Page, Window
from perdure.journal.wording import other_actor, particulars

_EVENTS: Final = 100


class Line(NamedTuple):
    number: int
    event: Event
    is_input: bool
    subject: str
    other: str | None  # The id of the actor that the event concerns.
    command: Numbered | None  # That the event ends.
    ends: list[Numbered]  # Of the event, if it is a command.
    abandoned_by: int | None


async def journal(visit: Visit) -> Response:
    found = await read_journal(visit.client, visit.ref.id, visit.number("incarnation"))
    wanted = min(visit.number("event") or 1, len(found))
    skip = visit.number("from")
    window = Window(max(wanted - 1, 0) // _EVENTS * _EVENTS if skip is None else skip, _EVENTS)
    events = await found.filled(range(window.skip + 1, min(sum(window), len(found)) + 1))
    lines = await anyio.to_thread.run_sync(_lines, found, events)
    page = Page(lines, len(found), False, window)
    return await render("journal", visit, id=visit.ref.id, incarnation=found.incarnation, page=page)


def _lines(journal: Journal, events: dict[int, Event]) -> list[Line]:
    kinds = (*COMMANDS, *ENDS)
    related = journal.of_operations(kinds, {e.op for e in events.values() if e.kind in kinds})
    commands = {event.op: (number, event) for number, event in related if event.kind in COMMANDS}
    lines = []
    for number, event in events.items():
        command = commands.get(event.op) if event.kind in ENDS else None
        ends = [each for each in related if each[1].op == event.op and each[1].kind in ENDS]
        if command is None:
            subject = f"{plain_name(event)} {particulars(event)}".strip()
        else:
            subject = plain_name(command[1]) or command[1].kind
        is_input = event.kind in STEPS or event.kind in ("created", "started")
        other = other_actor(command[1] if command else event)
        its_ends = ends if event.kind in COMMANDS else []
        abandoned = journal.abandoned_by(number)
        lines.append(Line(number, event, is_input, subject, other, command, its_ends, abandoned))
    return lines
