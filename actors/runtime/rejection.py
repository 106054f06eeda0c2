"""Committing a batch in which some write cannot be stored, so that it holds up no other."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final, TypeAlias

from perdure.journal import writes
from perdure.journal.errors import StoreError, WriteRejected
from perdure.journal.failures import describe, read_error, storable
from perdure.journal.notices import Receipt
from perdure.journal.progress import Progress
from perdure.journal.writes import ClientWrite, End, Finish, Release, Reschedule, Turn, Write

log = logging.getLogger("perdure")

_Commit: TypeAlias = Callable[[Sequence[Write[Any]]], Receipt]

_RETRIES: Final = 2  # Of a write by itself, in case a plugin failed only by chance.
_BRIEF: Final = 300  # Characters of a message that must get past whatever refused the write.


def commit_in_parts(commit: _Commit, groups: Sequence[Sequence[Write[Any]]]) -> Receipt:
    """Halve the groups until each rejected one is alone. A group is stored whole or not at all.

    A rejected write of a client or an attempt gets the error as its outcome. Any other is replaced
    by a short one that reports the error. If that is rejected too, the error is raised.
    """
    if len(groups) == 1:
        return _commit_alone(commit, groups[0])
    with suppress(WriteRejected):
        return commit([write for group in groups for write in group])
    first = commit_in_parts(commit, groups[: len(groups) // 2])
    try:
        second = commit_in_parts(commit, groups[len(groups) // 2 :])
    except StoreError as error:
        raise StoreError(str(error), uncertain=True) from error
    due = min((each.due for each in (first, second) if each.due is not None), default=None)
    return Receipt(first.now, first.outcomes + second.outcomes, first.notices + second.notices, due)


def _commit_alone(commit: _Commit, group: Sequence[Write[Any]]) -> Receipt:
    for _ in range(_RETRIES):
        with suppress(WriteRejected):
            return commit(group)
    try:
        return commit(group)
    except WriteRejected as error:
        write = group[0]
        if isinstance(write, ClientWrite | Progress):
            return replace(commit([]), outcomes=[error] * len(group))
        if not isinstance(write, Turn | Finish | Reschedule):
            raise
        receipt = commit([_report(write, storable(str(error), _BRIEF))])
        log.error("a %s could not be stored: %s", type(write).__name__.lower(), error)
        return replace(receipt, outcomes=[writes.FENCED]) if type(write) is Turn else receipt


def _report(write: Turn | Finish | Reschedule, cause: str) -> Write[Any]:
    if isinstance(write, Reschedule):
        return replace(write, error=_shortened(write.error))
    if isinstance(write, Finish):
        if write.outcome == writes.ERROR:
            return replace(write, body=_shortened(write.body))
        problem = describe("PayloadError", f"the activity's result could not be stored: {cause}")
        return replace(write, outcome=writes.ERROR, body=problem)
    if write.finished:  # A result may be at fault. Release the actor, and store each alone.
        return Release(write.uid)
    problem = describe("StoreError", f"what the actor did could not be stored: {cause}")
    if isinstance(write.ending, End) and write.ending.status == "stalled":
        problem = _shortened(write.ending.result)
    return Turn(write.uid, write.after, 0, 0, ending=End("stalled", problem), cancel_waits=True)


def _shortened(error: bytes) -> bytes:
    type, message, _ = read_error(error)
    return describe(type, storable(message, _BRIEF))
