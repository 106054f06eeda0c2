"""Checking an actor's calls against the worker's limits.

Limits may change between a run and its replay. So each check has a number, a refusal is journaled
under that number, and replay repeats the recorded refusals and checks nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TYPE_CHECKING

from perdure.definitions.places import here
from perdure.definitions.spawning import automatic_id
from perdure.journal import events
from perdure.journal.errors import LimitError, PerdureError, UsageError
from perdure.journal.generics import T
from perdure.journal.limits import MAX_LABELS
from perdure.journal.notices import Advice
from perdure.journal.outcomes import accepted

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation


def check_name(engine: Incarnation, name: str, what: str) -> None:
    engine.checks += 1
    if engine.recording is not None:
        if engine.recording.refusals or not engine.running:
            _check(engine, engine.checks, engine.config.limits.check_name, name, what)
    elif (name is not engine.good_name and name is not engine.prior_name) or not engine.running:
        _check(engine, engine.checks, engine.config.limits.check_name, name, what)
        engine.prior_name, engine.good_name = engine.good_name, name


def check_automatic_id(engine: Incarnation, name: str) -> None:
    """The id is made when the operation opens, so this checks one of the same length."""
    if engine.recording is None and 4 * len(name) + 33 <= engine.config.limits.name:
        engine.checks += 1  # No id with so short a name is too long.
    else:
        check_name(engine, automatic_id(name, engine.now, "0" * 32), "an automatic id")


def check_payload(engine: Incarnation, what: str, payload: bytes) -> None:
    engine.checks += 1
    limits = engine.config.limits
    if len(payload) > limits.safe_size or engine.recording is not None or not engine.running:
        _check(engine, engine.checks, limits.check_payload, payload, what)


def check_kv_entry(engine: Incarnation, key: str, payload: bytes) -> None:
    check_name(engine, key, "a KV key")
    engine.checks += 1
    _check(engine, engine.checks, _check_kv_value, (engine, key, payload), "a KV value")


def _check_kv_value(entry: tuple[Incarnation, str, bytes], what: str) -> None:
    engine, key, payload = entry
    limits = engine.config.limits
    limits.check_payload(payload, what)
    engine.kv.require_room(key, payload, limits)


def check_status(engine: Incarnation, payload: bytes) -> None:
    # Code may add or drop `set_status` freely, so its checks are numbered apart, from -1 down.
    engine.status_checks -= 1
    _check(engine, engine.status_checks, engine.config.limits.check_payload, payload, "the status")


def check_item(engine: Incarnation, stream: str, payload: bytes) -> None:
    """Numbered with the status's checks, for the same reason."""

    def check(item: tuple[str, bytes], what: str) -> None:
        engine.config.limits.check_name(item[0], "a stream's name")
        engine.config.limits.check_payload(item[1], what)

    engine.status_checks -= 1
    _check(engine, engine.status_checks, check, (stream, payload), "an item")


def check_labels(engine: Incarnation, labels: dict[str, str | None]) -> None:
    """Numbered as the status's checks are. It also notes which keys the actor then has."""

    def check(labels: dict[str, str | None], _: str) -> None:
        keys = {key for key in (*(engine.label_keys or ()), *labels) if labels.get(key, key)}
        if len(keys) > max(MAX_LABELS, len(engine.label_keys or ())):
            raise LimitError(f"an actor has at most {MAX_LABELS} labels")
        engine.label_keys = keys

    engine.status_checks -= 1
    _check(engine, engine.status_checks, check, labels, "")


def check_delivery(engine: Incarnation, ids: Container[str]) -> None:
    """Raise what the store answered, if it has just refused a held write to one of these ids."""

    def check(advice: Advice | None, _: str) -> None:
        if advice and advice.refused and advice.refused[0] in ids:
            accepted(*advice.refused)

    engine.checks += 1
    _check(engine, engine.checks, check, engine.advice, "")


def require_no_namesake(engine: Incarnation, target: object) -> None:
    """Stall the actor if other code has `target`'s name. Replay could not repeat an exception."""
    if target is not engine.good_target and engine.recording is None and engine.running:
        try:
            engine.config.catalog.require_no_namesake(target)
            engine.good_target = target
        except UsageError as error:
            engine.halt(UsageError(f"{error},{here()}"))


def _check(
    engine: Incarnation, number: int, check: Callable[[T, str], None], value: T, what: str
) -> None:
    if not engine.running:
        engine.require_running()
    elif engine.recording is not None:
        if number in engine.recording.refusals:
            engine.recording.repeat_refusal(number)
    else:
        try:
            check(value, what)
        except PerdureError as error:
            engine.record(events.REFUSED, number, type(error).__name__, str(error))
            raise
