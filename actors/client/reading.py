"""Reading actors' rows and journals. The plain functions block, so they run inside `host.read`."""

from collections.abc import Iterator
from functools import partial
from typing import Final

from perdure.engine.recording import arguments_in, latest_run, read_chunks
from perdure.journal import events
from perdure.journal.details import opening_of
from perdure.journal.errors import CorruptJournal, UsageError
from perdure.journal.events import Event
from perdure.journal.outcomes import not_found
from perdure.journal.repairs import standing
from perdure.journal.rows import ActorRow, Chunk, Filter
from perdure.journal.store import Store
from perdure.journal.wording import OPENINGS
from perdure.runtime.host import Host

_TOGETHER: Final = 100  # Journals to a read.


async def row(host: Host, id: str) -> ActorRow:
    return await host.read(partial(find, host.store, id))


def find(store: Store, id: str) -> ActorRow:
    for row in store.actors(Filter(ids=[id])):
        return row
    raise not_found(id)


def served_routes(store: Store) -> set[str]:
    return {route for worker in store.workers() for route in worker.routes}


def with_journals(
    store: Store, rows: list[ActorRow], from_base: bool = False
) -> Iterator[tuple[ActorRow, list[Chunk]]]:
    """Each with its incarnation's chunks, up to the row's turn. Short ones share a read."""
    for start in range(0, len(rows), _TOGETHER):
        some = rows[start : start + _TOGETHER]
        spans = [(r.uid, r.incarnation, r.base if from_base else 0, r.turn) for r in some]
        for row, span, short in zip(some, spans, store.short_journals(spans), strict=True):
            yield row, short or store.journal(*span)


def arguments(store: Store, id: str) -> tuple[ActorRow, bytes]:
    """The actor's row, and the arguments that its function last started with, or has saved."""
    row = find(store, id)
    return arguments_of(store, row, store.journal(row.uid, row.incarnation, row.base))


def arguments_of(store: Store, row: ActorRow, chunks: list[Chunk]) -> tuple[ActorRow, bytes]:
    """`arguments`, given the chunks from the row's base."""
    first = row.base - row.arguments_back
    earlier = store.journal(row.uid, row.incarnation, first, first) if first < row.base else []
    if not (chunks and chunks[0].turn == row.base and (earlier or first == row.base)):
        if row == find(store, row.id):  # If the row changed, a prune may have run.
            raise CorruptJournal(f"the journal of actor {row.id!r} is missing")
        return arguments(store, row.id)
    journal = read_chunks(chunks, chunks[0].turn, chunks[-1].turn)
    saved = [
        event.payload for event in standing(latest_run(journal)[1]) if event.kind == events.SAVED
    ]
    if saved and saved[-1]:
        return row, saved[-1]
    return row, arguments_in(journal, next(iter(earlier), None))


def read_kept(store: Store, id: str, chunks: list[Chunk]) -> tuple[bytes, list[Event]]:
    """An incarnation's events that were not pruned, and before them its arguments, if known.

    A prune spares the chunk with the arguments, so a gap may follow the first chunk.
    """
    given = b""
    if chunks[1:] and chunks[0].turn + 1 < chunks[1].turn:
        rows = store.actors(Filter(ids=[id]))
        if not rows or chunks[1].turn <= rows[0].base:
            given, chunks = arguments_in([], chunks[0]), chunks[1:]
    return given, read_chunks(chunks, chunks[0].turn, chunks[-1].turn)


def history(store: Store, id: str, incarnation: int | None, with_kv: bool) -> list[Event]:
    row = find(store, id)
    number = row.incarnation if incarnation is None else incarnation
    if type(number) is not int or not 1 <= number <= row.incarnation:
        raise UsageError(f"actor {id!r} has incarnations 1 to {row.incarnation}, not {number!r}")
    chunks = store.journal(row.uid, number)
    short = not chunks or chunks[-1].turn < row.turn
    if short and number == row.incarnation == find(store, id).incarnation:
        raise CorruptJournal(f"the journal lacks some of its rows up to {row.turn}")
    if not chunks:
        return []
    (given, history), now = read_kept(store, id, chunks), 0
    for index, event in enumerate(history):
        now = event.at or now
        if not event.at:
            history[index] = event._replace(at=now)
        if event.kind in OPENINGS:  # A checkpoint leaves out arguments that have not changed.
            given = event.payload or given
            history[index] = history[index]._replace(payload=given)
        elif event.kind == events.SAVED and not event.payload:
            history[index] = history[index]._replace(payload=given)
    # Give the event at which replay begins all that replay needs.
    detail = opening_of(latest_run(history)[0])
    detail |= {"id": id, "incarnation": number}
    if with_kv and detail.get("keys") and number == row.incarnation:
        base = store.kv(row.uid, base=True)
        if find(store, id).base == row.base:
            detail["kv"] = [(key, (value or b"").decode(), at) for key, value, at in base]
    return history
