"""Names for the notable things in a commit, to show that the seeds reach them.

No check rests on these. This is the only file of the simulation that looks inside a commit.
"""

from perdure.journal import writes
from perdure.journal.notices import Claimed, JobStopped, Lost, News
from perdure.journal.progress import Progress
from perdure.journal.rows import SUSPECT_AT, Job


def features(batch, receipt):
    for write, outcome in zip(batch, receipt.outcomes, strict=True):
        name = type(write).__name__
        if outcome in (writes.FENCED, writes.DUPLICATE):
            yield f"{outcome} {name}"
        elif isinstance(write, writes.Turn):
            yield from turn_features(write)
        elif isinstance(write, Progress):
            yield from (type(entry).__name__ for entry in write.entries)
        elif isinstance(write, writes.Reset):
            yield "Reset that keeps jobs" if write.keep else name
        else:
            yield name
    for notice in receipt.notices:
        if isinstance(notice, News | Lost | JobStopped):
            yield type(notice).__name__
        elif isinstance(notice, Job) and notice.crashes >= SUSPECT_AT:
            yield "suspect job"
        elif isinstance(notice, Claimed) and notice.actor.crashes >= SUSPECT_AT:
            yield "suspect actor"


def turn_features(turn):
    yield from (type(effect).__name__ for effect in turn.effects)
    if turn.ending is not None:
        stalled = getattr(turn.ending, "status", None) == "stalled"
        yield "stall" if stalled else type(turn.ending).__name__
    elif turn.new_base is not None:
        yield "checkpoint"
    if turn.finished:
        yield "result applied at once"
    if turn.probing:
        yield "probe"
