"""Checking an actor's calls against the worker's limits.

Limits may change between a run and its replay. So each check has a number, a refusal is journaled
under that number, and replay repeats the recorded refusals and checks nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from perdure.definitions.places import here
from perdure.journal import events
from perdure.journal.errors import LimitError, PayloadError, UsageError
from perdure.journal.generics import T

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation


class Checks:
    __slots__ = ("count", "status_count", "good_name")

    def __init__(self) -> None:
        # Code may add or drop `set_status` freely, so its checks are numbered apart, from -1 down.
        self.count = self.status_count = 0
        self.good_name: object = Checks  # The last name to pass; at first, what no name can be.


def check_name(engine: Incarnation, name: str, what: str) -> None:
    checks = engine.checks
    checks.count += 1
    if name is not checks.good_name or not engine.running:
        _check(engine, checks.count, engine.config.limits.check_name, name, what)
        checks.good_name = name


def check_payload(engine: Incarnation, what: str, payload: bytes) -> None:
    engine.checks.count += 1
    _check(engine, engine.checks.count, engine.config.limits.check_payload, payload, what)


def check_kv_entry(engine: Incarnation, key: str, payload: bytes) -> None:
    def check(payload: bytes, what: str) -> None:
        engine.config.limits.check_payload(payload, what)
        engine.kv.require_room(key, payload, engine.config.limits)

    check_name(engine, key, "a KV key")
    engine.checks.count += 1
    _check(engine, engine.checks.count, check, payload, "a KV value")


def check_status(engine: Incarnation, payload: bytes) -> None:
    engine.checks.status_count -= 1
    limits = engine.config.limits
    _check(engine, engine.checks.status_count, limits.check_payload, payload, "the status")


def require_no_namesake(engine: Incarnation, target: object) -> None:
    """Stall the actor if other code has `target`'s name. Replay could not repeat an exception."""
    if engine.recording is None and engine.running:
        try:
            engine.config.catalog.require_no_namesake(target)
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
        except (LimitError, PayloadError, UsageError) as error:
            engine.record(events.REFUSED, number, type(error).__name__, str(error))
            raise
