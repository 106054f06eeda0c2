"""What one actor holds, a page at a time."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Final, Literal, NamedTuple, TypeAlias

from perdure.client import reading, views
from perdure.client.client import Client, host_of
from perdure.client.views import Info, Wait
from perdure.describe.entities import Start, last_start
from perdure.describe.journals import Journal, read_journal
from perdure.describe.values import Value, value_in, value_of
from perdure.journal import codec, events, survey
from perdure.journal.details import number_of
from perdure.journal.events import Event
from perdure.journal.generics import T
from perdure.journal.rows import ActorRow
from perdure.journal.store import Store
from perdure.journal.survey import Page, Window
from perdure.journal.time import to_datetime
from perdure.journal.wording import other_actor
from perdure.mailbox.envelope import QUEUE

Source: TypeAlias = Literal["unread", "dead", "stream"]

_WAITS_STORED: Final = 20
_LONGEST_RUN: Final = 20_000  # The most events that are unpacked to find more waits.
_SHORT_RUN: Final = 2000
_WAIT_KINDS: Final = {  # By the kind of command.
    **{kind: kind for kind in (events.TIMER, events.ACTIVITY, events.SEND, events.SPAWN)},
    **{events.CALL: "child", events.ASK: "reply", events.AWAIT: "result", events.CANCEL: "cancel"},
}


class Letter(NamedTuple):
    """A message, a signal or a stream's item."""

    kind: str
    name: str
    position: int
    time: datetime
    value: Value
    reason: str  # Of a dead letter.


class Step(NamedTuple):
    incarnation: int
    op: int  # Of its activity.
    key: str
    time: datetime


async def _read(client: Client, id: str, read: Callable[[Store, ActorRow], T]) -> T:
    host = host_of(client)
    return await host.read(lambda: read(host.store, reading.find(host.store, id)))


async def is_sealed(client: Client, id: str) -> bool:
    """Whether the actor was last written through a payload plugin that this client lacks."""
    row = await reading.row(host_of(client), id)
    return any(part.startswith(codec.SEALED) for part in (row.waiting, row.result))


async def letters(
    client: Client,
    id: str,
    source: Source,
    window: Window,
    stream: str = "",
    position: int | None = None,
) -> Page[Letter]:
    def read(store: Store, row: ActorRow) -> Page[Letter]:
        page = store.survey(survey.Lines(row.uid, source, window, stream, position))
        return Page([each for run in page.rows for each in _letters_of(run, source)], *page[1:])

    return await _read(client, id, read)


def _letters_of(run: survey.Line, source: Source) -> Iterator[Letter]:
    kind, name = views.kind_of(run.channel), run.channel[len(QUEUE) :]
    sealed, lines = run.body.startswith(codec.SEALED), run.body.split(b"\n")
    reason = value_of(run.reason).problem or run.reason.decode()
    about = ("item", run.channel) if source == "stream" else (kind, name)
    for position in range(run.first, run.last + 1):
        value = Value(problem="Too large to show here")
        if run.body:
            value = value_of(run.body if sealed else lines[position - run.end - 1])
        yield Letter(*about, position, to_datetime(run.time), value, reason)


async def entries(client: Client, id: str, prefix: str, window: Window) -> Page[tuple[str, Value]]:
    """Of the KV, those whose keys start with `prefix`."""

    def read(store: Store, row: ActorRow) -> Page[tuple[str, Value]]:
        page = store.survey(survey.Keys(row.uid, prefix, window))
        found = store.kv(row.uid, start=page.rows[0], limit=len(page.rows)) if page.rows else []
        rows = [(key, value_of(value or b"")) for key, value, _ in found if key.startswith(prefix)]
        return Page(rows, *page[1:])

    return await _read(client, id, read)


async def steps(client: Client, id: str, window: Window) -> Page[Step]:
    page = await _read(client, id, lambda store, row: store.survey(survey.Steps(row.uid, window)))
    return page.map(lambda step: Step(*step[:3], to_datetime(step.time)))


async def custom_status(client: Client, id: str) -> Value:
    return value_of((await reading.row(host_of(client), id)).custom_status)


def waits(info: Info, journal: Journal | None) -> Page[Wait]:
    """A store lists only the oldest waits. Later ones are found in the journal, but for reads."""
    found = [*info.waiting_for]
    stored = [wait for wait in found if wait.kind not in ("worker", "limit", "start")]
    if len(stored) < _WAITS_STORED:
        return Page(found, len(found))
    if journal is None or len(journal) - journal.opening > _LONGEST_RUN:
        return Page(found, len(found), is_cut=True)
    commands: dict[int, Event] = {}
    for number, event in journal.between(journal.opening, len(journal)):
        if journal.abandoned_by(number):
            continue
        if event.kind in _WAIT_KINDS:
            commands[event.op] = event
        elif event.kind in (events.RESULT, events.FIRED, events.DROPPED):
            commands.pop(event.op, None)
    listed = sum(wait.kind in _WAIT_KINDS.values() for wait in stored)
    for event in [*commands.values()][listed:]:
        until = to_datetime(number_of(event)) if event.kind == events.TIMER else None
        name = other_actor(event) or event.name
        found.append(Wait(_WAIT_KINDS[event.kind], name, event.time, until))
    return Page(found, len(found), is_cut=listed < len(stored))


async def arguments(client: Client, id: str) -> Event:
    """What the actor's function last started with, or has saved, as an opening."""
    host = host_of(client)
    _, payload = await host.read(lambda: reading.arguments(host.store, id))
    return Event(events.CHECKPOINT, payload=payload)


async def start(client: Client, info: Info, journal: Journal) -> Start | Value | None:
    """An entity's state and alarms, or another actor's arguments at its last checkpoint."""
    may_be_entity = info.id.startswith(f"{info.name}:")
    if not (may_be_entity or journal[journal.opening].kind == events.CHECKPOINT):
        return None
    if len(journal) - journal.opening > _SHORT_RUN:
        return None
    opening = await arguments(client, info.id)
    if may_be_entity:
        calls = _a_call(journal)
        if not calls and not info.waiting_for and info.incarnation > 1:
            calls = _a_call(await read_journal(client, info.id, info.incarnation - 1))
        if (found := last_start(info, [opening, *calls])).state is not None:
            return found
    return value_in(opening) if journal.opening > 1 or journal[1].kind != events.CREATED else None


def _a_call(journal: Journal) -> list[Event]:
    """One call of an entity's method, if the journal has any. It shows that this is an entity."""
    calls = journal.find(r'\["message",\d+,"calls"', lambda event: event.name == "calls")
    return [event for _, (_, event) in zip(range(1), calls, strict=False)]
