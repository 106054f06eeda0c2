"""Checking a whole store, and copying one."""

from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any

from perdure.client.reading import read_kept, with_journals
from perdure.journal import events
from perdure.journal.errors import CorruptJournal, StoreError
from perdure.journal.repairs import less_abandoned
from perdure.journal.rows import LIVE, ActorRow, Chunk, Filter
from perdure.journal.store import Store, Table


def find_problems(store: Store) -> list[str]:
    problems, after = store.check(), ""
    while rows := store.actors(Filter(after=after)):
        after = rows[-1].id
        for row, newest in with_journals(store, rows):
            found = _journal_problems(store, row, newest)
            problems += (f"actor {row.id!r}: {problem}" for problem in found)
    return problems


def _journal_problems(store: Store, row: ActorRow, newest: list[Chunk]) -> Iterator[str]:
    for incarnation in range(row.incarnation, 0, -1):
        chunks = newest if incarnation == row.incarnation else store.journal(row.uid, incarnation)
        if not chunks:
            return  # This incarnation and all earlier ones have been pruned.
        try:
            _, journal = read_kept(store, row.id, chunks)
        except CorruptJournal as error:
            yield str(error)
            continue
        if any(event.kind in events.CUTS for event in journal):
            journal = less_abandoned(journal)
        endings = [i for i, event in enumerate(journal) if event.kind in events.TERMINAL]
        may_be_open = incarnation == row.incarnation and row.status in LIVE
        if endings != [len(journal) - 1] and (endings or not may_be_open):
            yield f"incarnation {incarnation} does not close with exactly one ending"


def copy_store(source: Store, target: Store, progress: Callable[[str, int], object]) -> int:
    def reported(tables: Iterable[Table], stage: str) -> Iterator[Table]:
        for table in tables:
            yield table
            progress(stage, len(table[1]))

    target.load(reported(source.dump(), "copy"))
    count = 0
    for ours, theirs in zip_longest(_rows(reported(source.dump(), "verify")), _rows(target.dump())):
        if ours != theirs:
            raise StoreError(
                "the copy differs from its source, which was probably written to meanwhile. "
                "Stop everything that uses it, and copy it again into an empty store"
            )
        count += 1
    return count


def _rows(tables: Iterable[Table]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    return ((name, row) for name, rows in tables for row in rows)
