"""Creating, replacing, listing and removing schedules, with no need of a worker."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Final

from perdure.builtin.schedules import SCHEDULE, run_id, run_prefix
from perdure.builtin.ticks import Ticks
from perdure.client import listing, reading, sending
from perdure.definitions import arguments
from perdure.definitions.spawning import Prepared, spawn_request
from perdure.journal import codec, writes
from perdure.journal.errors import ActorExists, ActorNotFound, UsageError
from perdure.journal.limits import require_name
from perdure.journal.rows import LIVE, ActorRow, Filter
from perdure.journal.time import SECOND, from_datetime, to_datetime
from perdure.runtime.host import Host

_PREFIX: Final = "schedule:"
_AT_ONCE: Final = 20  # Schedules to a read. The arguments of each may be large.


@dataclass(frozen=True, slots=True)
class Schedule:
    id: str
    actor: str  # The name of the actor or activity.
    args: list[Any]  # As plain JSON.
    cron: str
    tz: str
    due: datetime  # Its next tick. In the past while it waits for a worker, or for a run to end.
    paused: bool = False

    @property
    def run_prefix(self) -> str:
        """How the ids of its runs begin, for `client.list(prefix=...)`."""
        return run_prefix(_PREFIX + self.id)


async def put(
    host: Host, id: str, actor: object, args: tuple[Any, ...], cron: str, tz: str | tzinfo
) -> bool:
    id = _actor_id(host, id)
    tz = str(tz) if isinstance(tz, tzinfo) else tz
    due = Ticks(cron, tz).after(host.env.now())
    name, encoded, detail, _ = spawn_request(actor, args)
    host.limits.check_name(name, "a name")
    host.limits.check_name(run_id(id, due), "the id of a schedule's run")
    plan = {"cron": cron, "tz": tz, "actor": name, "detail": detail, **arguments.to_plain(encoded)}
    while True:
        row, old_plan, old_due = await _read(host, id)
        live = row is not None and row.status in LIVE
        plan.pop("paused", None)
        if (
            live and "paused" in old_plan
        ):  # An application's start must not undo an operator's pause.
            plan["paused"] = True
        if live and codec.encode(old_plan) == codec.encode(plan):
            return False
        # A tick that is due just now is not lost to a change of the actor or its arguments.
        same_ticks = live and (old_plan["cron"], old_plan["tz"]) == (cron, tz)
        if await _replace(host, id, row, plan, old_due if same_ticks else due):
            return True


async def _replace(
    host: Host, id: str, row: ActorRow | None, plan: dict[str, Any], due: int
) -> bool:
    """False if another client has just made the schedule."""
    opening = SCHEDULE.signature.encode((plan, due), {})
    host.limits.check_payload(opening, "a schedule's arguments")
    spawn = sending.spawn_write(host, id, SCHEDULE.name, opening, {})
    *_, made = await host.committer.write_all([*(_removal(host, id) if row else ()), spawn])
    return bool(made == writes.OK)


async def set_paused(host: Host, id: str, paused: bool) -> bool:
    while True:
        row, plan = await _existing(host, id)
        if plan.pop("paused", False) == paused:
            return False
        due = Ticks(plan["cron"], plan["tz"]).after(host.env.now())
        if await _replace(host, row.id, row, plan | {"paused": True} if paused else plan, due):
            return True


async def run_of(host: Host, id: str, at: datetime | None) -> tuple[str, Any]:
    """The id of a run, and what to spawn under it."""
    row, plan = await _existing(host, id)
    run, now = Prepared(plan["actor"], arguments.from_plain(plan), plan["detail"]), host.env.now()
    if at is None:
        return f"{run_id(row.id, now)}-extra-{host.env.token()[:6]}", run
    tick = from_datetime(at)
    if tick > now or Ticks(plan["cron"], plan["tz"]).after(tick - SECOND) != tick:
        raise UsageError(
            f"{at.isoformat()} is not a past tick of {plan['cron']!r} in the zone {plan['tz']}"
        )
    return run_id(row.id, tick), run


async def _existing(host: Host, id: str) -> tuple[ActorRow, dict[str, Any]]:
    row, plan, _ = await _read(host, _actor_id(host, id))
    if row is None or row.status not in LIVE:
        raise ActorNotFound(f"there is no schedule {id!r}")
    return row, plan


async def remove(host: Host, id: str) -> bool:
    id = _actor_id(host, id)
    if (await _read(host, id))[0] is None:
        return False
    stopped, _ = await host.committer.write_all(_removal(host, id))
    return bool(stopped == writes.OK)


async def every(host: Host) -> AsyncIterator[Schedule]:
    def read(page: list[ActorRow]) -> list[Schedule]:
        found = []
        for listed in reading.with_journals(host.store, page, from_base=True):
            with suppress(ActorNotFound):
                row, plan, due = _parsed(*reading.arguments_of(host.store, *listed))
                plan = codec.plain(codec.encode(plan))
                id, fields = row.id.removeprefix(_PREFIX), ("actor", "args", "cron", "tz")
                given = {name: plan[name] for name in fields}
                found.append(Schedule(id, due=to_datetime(due), paused="paused" in plan, **given))
        return found

    async for page in listing.batches(host, Filter(None, SCHEDULE.name, None, LIVE, _PREFIX)):
        for start in range(0, len(page), _AT_ONCE):
            for schedule in await host.read(partial(read, page[start : start + _AT_ONCE])):
                yield schedule


def _actor_id(host: Host, id: str) -> str:
    if "/" in require_name(id, "a schedule's id"):
        raise UsageError(f"a schedule's id cannot hold '/', as {id!r} does")
    host.limits.check_name(_PREFIX + id, "an id")
    return _PREFIX + id


async def _read(host: Host, id: str) -> tuple[ActorRow | None, dict[str, Any], int]:
    """The schedule's actor, if there is one, with its plan and its next tick."""
    with suppress(ActorNotFound):
        return _parsed(*await host.read(partial(reading.arguments, host.store, id)))
    return None, {}, 0


def _parsed(row: ActorRow, stored: bytes) -> tuple[ActorRow, dict[str, Any], int]:
    if row.name != SCHEDULE.name:
        raise ActorExists(f"the id {row.id!r} is taken by {row.name}, which is not a schedule")
    _, plan, due, *_ = stored.split(codec.SEPARATOR)
    return row, codec.untyped(plan), codec.plain(due)


def _removal(host: Host, id: str) -> list[writes.ClientWrite[Any]]:
    return [sending.termination(host, id, "unscheduled"), writes.Delete(id)]
