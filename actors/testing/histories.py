"""Checking recorded histories against code, and keeping them in files."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import orjson

from perdure.app import App, catalog_of
from perdure.definitions.catalog import Catalog
from perdure.engine.incarnation import EngineConfig, Incarnation
from perdure.engine.kv import Entries
from perdure.engine.recording import Recording
from perdure.engine.turn_buffer import TurnBuffer
from perdure.journal import events
from perdure.journal.details import Opening, opening_of, start_of
from perdure.journal.errors import JournalMismatch, UsageError
from perdure.journal.events import Event
from perdure.journal.limits import Limits
from perdure.journal.notices import Advice
from perdure.journal.repairs import standing
from perdure.journal.rows import KvEntry
from perdure.journal.wording import OPENINGS
from perdure.mailbox.mailbox import Mailbox
from perdure.runtime.backend import Isolation
from perdure.testing.impurity import stress

_BLANK = Event("")._asdict()


class _Run(NamedTuple):
    """The events from one opening to the next."""

    id: str
    incarnation: int
    events: list[Event]
    kv: dict[str, KvEntry] | None  # As it began, if that is known.
    checkpoint: Event | None  # The one that ended the run.


def replay(app: App, history: Iterable[Event]) -> None:
    """Run the app's code through `await ref.history()`, as a worker would after a restart.

    It raises `JournalMismatch` where the code does something else, or the code's own bug. No
    activity runs, and nothing is stored. The histories of consecutive incarnations may be joined.
    """
    if not isinstance(app, App):
        raise UsageError(f"replay takes an App and a history, not {app!r}")
    for run in _runs(_checked(history)):
        if run.checkpoint is None:  # No worker replays the others, so their code may change.
            stress(partial(_replay_run, catalog_of(app), run))


def replay_all(catalog: Catalog, history: list[Event]) -> None:
    """Replay what came before checkpoints too, as far as its KV and arguments are known."""
    for run in _runs(history):
        if run.kv is not None and run.events[0].payload:
            stress(partial(_replay_run, catalog, run))


def save_history(history: Iterable[Event], path: str | os.PathLike[str]) -> None:
    """Write a history as one line of JSON for each event. It holds every value in the clear."""
    Path(path).write_bytes(b"".join(_line(event) for event in _checked(history)))


def load_history(path: str | os.PathLike[str]) -> list[Event]:
    """Read what `save_history` wrote."""
    history = []
    for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        try:
            fields = orjson.loads(line)
            history.append(Event(**fields | {"payload": fields.get("payload", "").encode()}))
        except (ValueError, TypeError, AttributeError):
            raise UsageError(
                f"line {number} of {os.fspath(path)} is not an event as save_history writes them"
            ) from None
    return history


def _line(event: Event) -> bytes:
    fields = {name: value for name, value in event._asdict().items() if value != _BLANK[name]}
    if event.detail is not None:
        fields["detail"] = event.detail
    return orjson.dumps(fields, default=bytes.decode, option=orjson.OPT_APPEND_NEWLINE)


def _checked(history: Iterable[Event]) -> list[Event]:
    found = list(history) if isinstance(history, Iterable) else [history]
    if not all(isinstance(event, Event) for event in found):
        raise UsageError(
            "a history is the list of events that `await ref.history()` or load_history(path) "
            f"gives, not {repr(history)[:80]}"
        )
    if not any(event.kind in OPENINGS for event in found):
        raise UsageError("this history has no opening event, so it was pruned or cut short")
    return found


def _runs(history: list[Event]) -> Iterator[_Run]:
    """The runs share one `kv`, which changes when the next run is asked for."""
    starts = [index for index, event in enumerate(history) if event.kind in OPENINGS]
    # An incarnation's last opening is the one that says whose it is.
    owners = (opening_of(history[start]) for start in starts if "id" in opening_of(history[start]))
    owner: Opening = next(owners, Opening())
    kv: dict[str, KvEntry] | None = None
    for start, end in pairwise([*starts, len(history)]):
        detail = opening_of(history[start])
        if "kv" in detail:
            kv = {key: KvEntry(key, text.encode(), at) for key, text, at in detail["kv"]}
        elif not detail.get("keys"):
            kv = {}
        checkpoint = next((e for e in history[end : end + 1] if e.kind == events.CHECKPOINT), None)
        id, number = owner.get("id", ""), owner.get("incarnation", 1)
        yield _Run(id, number, history[start:end], kv, checkpoint)
        if checkpoint is None:
            owner = next(owners, Opening())
        if kv is not None:
            _apply_changes(kv, standing(history[start + 1 : end]))


def _apply_changes(kv: dict[str, KvEntry], journal: list[Event]) -> None:
    for event in journal:
        if event.kind == events.KV_SET:
            kv[event.name] = KvEntry(event.name, event.payload, event.at)
        elif event.kind == events.KV_DELETE:
            kv.pop(event.name, None)


def _replay_run(catalog: Catalog, run: _Run) -> None:
    id, number, (opening, *journal), kv, checkpoint = run
    journal = [*standing(journal)]
    if checkpoint is not None:
        journal.append(checkpoint)
    if journal and _is_forced_ending(journal[-1]):
        journal.pop()
    started = next((event for event in journal if event.kind in events.INPUTS), None)
    if started is None or started.kind != events.STARTED:
        return _check_unstarted(catalog, opening)
    name, stamp = started.name, start_of(started)
    definition = catalog.actors.get(name, {}).get(stamp["version"])
    if definition is None:
        raise _missing_version(catalog, name, stamp["version"])
    if stamp["rules"] > events.NEWEST_RULES:
        raise JournalMismatch(
            f"this history follows version {stamp['rules']} of the engine's rules, and this "
            f"release of perdure has version {events.NEWEST_RULES}"
        )
    if kv is None:
        raise UsageError(
            f"incarnation {number} of actor {id!r} began with a KV that its history lacks, because "
            "only the newest incarnation's is stored. Replay the newest, or join the histories "
            "from the first on: await ref.history(1) + await ref.history(2)"
        )
    rules = EngineConfig(catalog, Limits(), lambda name, count, size: False)
    parts = opening, Mailbox(), Entries(kv.values()), TurnBuffer(), rules
    engine = Incarnation(id, number, definition, *parts)
    engine.advice = Advice(last_resort=True)  # There is no other worker to offer it to.
    engine.recording = Recording([journal], opening_of(opening).get("events", 1) + 1)
    with Isolation():
        try:
            while not engine.replay(len(journal) + 1):
                pass
        except Exception as error:
            error.add_note(f"while replaying incarnation {number} of actor {id!r} ({name})")
            raise
        finally:
            engine.close()


def _is_forced_ending(event: Event) -> bool:
    """Whether it is an ending that the code had no part in."""
    return event.kind == events.TERMINATED or event[:3] == (events.FAILED, 0, events.POISONED)


def _check_unstarted(catalog: Catalog, opening: Event) -> None:
    """No code has run, so all that can be wrong is that none could."""
    if opening.kind == events.CREATED:
        if opening.name not in catalog.actors:
            raise _missing_version(catalog, opening.name, opening_of(opening).get("version", 1))
        catalog.newest(opening.name).signature.decode(opening.payload)


def _missing_version(catalog: Catalog, name: str, version: int) -> JournalMismatch:
    versions = ", ".join(map(str, sorted(catalog.actors.get(name, ()))))
    has = f"only version {versions}" if versions else "no actor of that name"
    return JournalMismatch(
        f"this history needs version {version} of the actor {name!r}, but the app has {has}. "
        "Keep a version registered until its last incarnation has ended"
    )
