"""Retrying and rewinding, one actor or all that a filter selects."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Final, NamedTuple, TypeAlias

from perdure.client import listing, reading
from perdure.client.planning import MovedOn, Plan, timeline_of
from perdure.client.timeline import Redo
from perdure.journal.errors import ActorNotFound, CannotRetry, CorruptJournal, PayloadError
from perdure.journal.failures import read_culprit, read_origin
from perdure.journal.repairs import Hasten, Obstacle
from perdure.journal.rows import ActorRow, Filter
from perdure.journal.writes import OK
from perdure.runtime.host import Host

# Called for each actor that a bulk call has dealt with: its id, and why it was left, if it was.
Report: TypeAlias = Callable[[str, Exception | None], object]
Fill: TypeAlias = Callable[[Plan, ActorRow], None]

log = logging.getLogger("perdure")

_MOST_TRIES: Final = 50
_AT_ONCE: Final = 50  # Repairs to a commit.
_MOST_JOBS: Final = 10_000  # Of one actor, to look through for one that waits to be retried.
_REFUSALS: Final = (CannotRetry, CorruptJournal, PayloadError, ActorNotFound)


class Consent(NamedTuple):
    force: bool
    fresh_steps: bool = False


async def _planned(host: Host, id: str, fill: Fill, how: Consent) -> Plan:
    def make() -> Plan:
        while True:
            with suppress(MovedOn):
                plan = Plan(host.store, host.env.now(), *how)
                fill(plan, reading.find(host.store, id))
                return plan

    return await host.read(make)


async def _apply(host: Host, id: str, fill: Fill, how: Consent) -> Plan:
    """A plan holds only while its actors take no turn, so it may have to be made again."""
    for _ in range(_MOST_TRIES):
        plan = await _planned(host, id, fill, how)
        outcome = await host.committer.write(plan.write()) if plan.reopened else OK
        if isinstance(outcome, Obstacle):
            raise plan.refusal(outcome)
        if outcome is OK:
            return plan
    raise CannotRetry(f"actor {id!r} kept moving on", remedy="Terminate it, and then rewind it")


async def retry(host: Host, id: str, fresh_steps: bool, force: bool) -> bool:
    def fill(plan: Plan, row: ActorRow) -> None:
        if row.status != "running":
            plan.retry(row)

    plan = await _apply(host, id, fill, Consent(force, fresh_steps))
    return bool(plan.reopened) or await host.committer.write(Hasten(id))


async def rewind(host: Host, id: str, to: int, force: bool, dry_run: bool) -> list[Redo]:
    def fill(plan: Plan, row: ActorRow) -> None:
        plan.rewind(row, to)
        if plan.work and not plan.force:
            listed = ", ".join(map(str, plan.work[:5])) + (", and more" if plan.work[5:] else "")
            reason = f"actor {id!r} would do this work again, under new keys: {listed}"
            remedy = "If that is what you want, use force"
            raise CannotRetry(reason, (id, to), remedy=remedy, needs_force=True)

    return (await (_planned if dry_run else _apply)(host, id, fill, Consent(force or dry_run))).work


async def retry_all(
    host: Host, filter: Filter, dry_run: bool, report: Report | None, force: bool, fresh_steps: bool
) -> int:
    """Counts those that it reopens or hastens, by themselves or with a parent or child."""
    tell, how, count = report or _log_refusal, Consent(force, fresh_steps), 0
    # A repair may reopen actors of later pages, which must still count, and be retried only once.
    listed = [(r.id, r.uid, r.status) async for page in listing.batches(host, filter) for r in page]
    done: set[int] = set()

    def plan_batch(ids: list[str]) -> list[Plan]:
        plans, taken = [], set[int]()
        rows = host.store.actors(Filter(ids=ids, statuses=("failed",))) if ids else []
        for row, chunks in reading.with_journals(host.store, rows):
            if row.uid not in taken:
                with suppress(MovedOn, *_REFUSALS):
                    (plan := Plan(host.store, host.env.now(), *how)).retry(row, chunks)
                    plans.append(plan)
                    taken.update(plan.timelines)
        return plans

    for start in range(0, len(listed), _AT_ONCE):
        batch = listed[start : start + _AT_ONCE]
        failed = [id for id, uid, status in batch if status == "failed" and uid not in done]
        plans = await host.read(partial(plan_batch, failed))
        writes = [] if dry_run else [plan.write() for plan in plans]
        for plan, outcome in zip_longest(plans, await host.committer.write_all(writes)):
            if dry_run or outcome is OK:
                done.update(plan.timelines)
        for id, uid, status in batch:
            problem = None
            if status == "running":
                count += await _is_backing_off(host, uid) and (
                    dry_run or await host.committer.write(Hasten(id))
                )
            elif uid not in done:  # By itself it either succeeds or gives the reason.
                try:
                    plan = await (_planned if dry_run else _apply)(host, id, Plan.retry, how)
                    done.update(plan.timelines)
                except _REFUSALS as error:
                    problem = error
            count += uid in done and status == "failed"
            tell(id, problem)
    return count


async def _is_backing_off(host: Host, uid: int) -> bool:
    jobs, now = await host.read(partial(host.store.jobs, uid, _MOST_JOBS)), host.env.now()
    return any(job.attempt > 1 and job.owner is None and (job.due or 0) > now for job in jobs)


def _log_refusal(id: str, error: Exception | None) -> None:
    if error is not None:
        log.warning("not retried: %s", error, extra={"actor_id": id})


class Advice(NamedTuple):
    """What would put a failed or stalled actor right."""

    refusal: CannotRetry | None = None  # Why a failed actor cannot be retried.
    rewind_to: tuple[str, int] | None = None
    work: tuple[Redo, ...] = ()  # That the rewind would do again.
    can_skip: bool = False  # One message has stalled it.
    unreadable: bool = False  # Its journal or its error, by this client.


async def advise(host: Host, id: str) -> Advice:
    def find() -> Advice:
        row, refusal, to = reading.find(host.store, id), None, None
        if row.status == "failed":
            try:
                Plan(host.store, 0).retry(row)
            except CannotRetry as error:
                refusal, to = error, error.rewind_to
        elif row.status == "stalled" and (origin := read_origin(row.result)) is not None:
            timeline = timeline_of(host.store, row)
            point = timeline.point_of_input(origin)
            to = None if point is None else (id, timeline.first + point)
        plain = Advice(refusal, can_skip=row.status == "stalled" and bool(read_culprit(row.result)))
        if to is None:
            return plain
        try:
            (plan := Plan(host.store, 0, force=True)).rewind(reading.find(host.store, to[0]), to[1])
        except CannotRetry:
            return plain
        return Advice(refusal, to, tuple(plan.work))

    while True:
        try:
            return await host.read(find)
        except MovedOn:
            continue
        except (CorruptJournal, PayloadError):
            return Advice(unreadable=True)
