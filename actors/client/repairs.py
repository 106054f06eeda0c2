"""Retrying and rewinding, one actor or all that a filter selects."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple, TypeAlias

from perdure.client import reading
from perdure.client.planning import MovedOn, Plan, timeline_of
from perdure.client.timeline import Redo
from perdure.journal.errors import ActorNotFound, CannotRetry, CorruptJournal
from perdure.journal.failures import read_origin
from perdure.journal.repairs import Hasten, Obstacle
from perdure.journal.rows import ActorRow, Filter
from perdure.journal.writes import OK
from perdure.runtime.host import Host

# Called for each actor that a bulk call has dealt with: its id, and why it was left, if it was.
Report: TypeAlias = Callable[[str, Exception | None], object]

log = logging.getLogger("perdure")

_MOST_TRIES: Final = 50
_AT_ONCE: Final = 50  # Repairs to a commit.


async def _planned(
    host: Host, id: str, fill: Callable[[Plan, ActorRow], None], **how: bool
) -> Plan:
    def make() -> Plan:
        while True:
            with suppress(MovedOn):
                plan = Plan(host.store, host.env.now(), **how)  # type: ignore[arg-type]
                fill(plan, reading.find(host.store, id))
                return plan

    return await host.read(make)


async def _apply(host: Host, id: str, fill: Callable[[Plan, ActorRow], None], **how: bool) -> Plan:
    """A plan holds only while its actors take no turn, so it may have to be made again."""
    for _ in range(_MOST_TRIES):
        plan = await _planned(host, id, fill, **how)
        outcome = await host.committer.write(plan.write()) if plan.reopened else OK
        if isinstance(outcome, Obstacle):
            raise plan.refusal(outcome)
        if outcome is OK:
            return plan
    raise CannotRetry(f"actor {id!r} kept moving on. Terminate it first, and then rewind it")


async def retry(host: Host, id: str, fresh_steps: bool, force: bool) -> bool:
    def fill(plan: Plan, row: ActorRow) -> None:
        if row.status != "running":
            plan.retry(row)

    plan = await _apply(host, id, fill, force=force, fresh_steps=fresh_steps)
    return bool(plan.reopened) or await host.committer.write(Hasten(id))


async def rewind(host: Host, id: str, to: int, force: bool, dry_run: bool) -> list[Redo]:
    def fill(plan: Plan, row: ActorRow) -> None:
        plan.rewind(row, to)
        if plan.work and not (force or dry_run):
            listed = ", ".join(map(str, plan.work[:5])) + (", and more" if plan.work[5:] else "")
            problem = f"actor {id!r} would do this work again, under new keys: {listed}"
            raise CannotRetry(f"{problem}. If that is what you want, use force", (id, to))

    return (await (_planned if dry_run else _apply)(host, id, fill, force=force)).work


async def retry_all(
    host: Host, filter: Filter, dry_run: bool, report: Report | None, **how: bool
) -> int:
    """Counts those that it reopens or hastens, by themselves or with a parent or child."""
    tell, began, count = report or _log_refusal, host.env.now(), 0
    # A repair may reopen actors of later pages, which must still count, and be retried only once.
    listed = [(r.id, r.uid, r.status) async for page in reading.pages(host, filter) for r in page]
    done: set[int] = set()

    def plan_batch(ids: list[str]) -> dict[str, Plan | Exception | None]:
        plans: dict[str, Plan | Exception | None] = dict.fromkeys(ids)
        taken = set(done)
        for row in host.store.actors(Filter(ids=ids, statuses=("failed",))):
            if row.uid not in taken and row.updated <= began:
                plan = plans[row.id] = Plan(host.store, host.env.now(), **how)  # type: ignore[arg-type]
                try:
                    plan.retry(row)
                    taken.update(plan.timelines)
                except (CannotRetry, CorruptJournal, ActorNotFound, MovedOn) as error:
                    plans[row.id] = error
        return plans

    for start in range(0, len(listed), _AT_ONCE):
        batch = listed[start : start + _AT_ONCE]
        plans = await host.read(partial(plan_batch, [id for id, *_ in batch]))
        ready = {id: plan for id, plan in plans.items() if isinstance(plan, Plan)}
        writes = [] if dry_run else [plan.write() for plan in ready.values()]
        outcomes = dict(zip(ready, await host.committer.write_all(writes), strict=False))
        for id, plan in ready.items():
            if outcomes.get(id, OK) is OK:
                done.update(plan.timelines)
        for id, uid, status in batch:
            problem = plans[id] if isinstance(plans[id], Exception) else None
            if status == "running":
                count += dry_run or await host.committer.write(Hasten(id))
            elif uid not in done and not dry_run and isinstance(plans[id], Plan | MovedOn):
                try:
                    done.update((await _apply(host, id, Plan.retry, **how)).timelines)
                    problem = None
                except (CannotRetry, CorruptJournal, ActorNotFound) as error:
                    problem = error
            count += uid in done and status != "running"
            tell(id, problem if isinstance(problem, Exception) and uid not in done else None)
    return count


def _log_refusal(id: str, error: Exception | None) -> None:
    if error is not None:
        log.warning("not retried: %s", error, extra={"actor_id": id})


class Advice(NamedTuple):
    """What would put a failed or stalled actor right."""

    refusal: CannotRetry | None = None  # Why a failed actor cannot be retried.
    rewind_to: tuple[str, int] | None = None
    work: tuple[Redo, ...] = ()  # That the rewind would do again.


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
        if to is None:
            return Advice(refusal)
        try:
            (plan := Plan(host.store, 0, force=True)).rewind(reading.find(host.store, to[0]), to[1])
        except CannotRetry:
            return Advice(refusal)
        return Advice(refusal, to, tuple(plan.work))

    while True:
        with suppress(MovedOn):
            return await host.read(find)
