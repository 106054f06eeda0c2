"""The actor behind a schedule.

Runs are independent actors named after their ticks, and the schedule keeps only its arguments. So
a schedule can be replaced at any moment, and still no tick runs twice and no two runs overlap.
"""

import math
from contextlib import suppress
from typing import Any, Final

from perdure.builtin.ticks import Ticks
from perdure.definitions import arguments
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.spawning import Prepared
from perdure.engine.context import Context
from perdure.journal.errors import ActivityFailed, ActorExists
from perdure.journal.rows import LIVE
from perdure.journal.time import from_datetime, to_datetime
from perdure.runtime.current import current_activity, store_time

_LONGEST_PAUSE: Final = 60  # Seconds between looks at a run that outlasts the next tick.


def run_prefix(actor_id: str) -> str:
    return f"{actor_id}/"


def run_id(actor_id: str, tick: int) -> str:
    return f"{run_prefix(actor_id)}{to_datetime(tick):%Y-%m-%dT%H:%M:%SZ}"


async def find_tick(cron: str, tz: str, due: int) -> list[int] | str:
    """The tick to run and the one after it, or else the id of the run that is in the way.

    As an activity's result the ticks are journaled, so replay needs no time zone's rules.
    """
    activity = current_activity()
    async for run in activity.client.list(prefix=run_prefix(activity.actor_id), status=LIVE):
        return str(run.id)
    ticks = Ticks(cron, tz)
    tick = ticks.latest(due, store_time())
    return [tick, ticks.after(tick)]


async def schedule(ctx: Context, plan: dict[str, Any], due: int, pause: int = 0) -> None:
    """`plan` is what `schedule()` was given, and `due` the first tick that has not been run."""
    if "paused" in plan:  # Resuming replaces this actor.
        await ctx.sleep(math.inf)
    await (ctx.sleep(pause) if pause else ctx.sleep_until(to_datetime(due)))
    restart = ctx.continue_as_new if ctx.should_continue else ctx.checkpoint
    longer = min(2 * pause or 1, _LONGEST_PAUSE)
    try:
        found = await ctx.run(FIND_TICK, plan["cron"], plan["tz"], due)
    except ActivityFailed as error:
        ctx.log.error("%s could not find its next tick, and will try again: %s", ctx.id, error)
        restart(plan, due, longer)
    if isinstance(found, str):
        if not pause:
            ctx.log.warning("%s is due, and waits for %s to end", ctx.id, found)
        restart(plan, due, longer)
    tick, following = found
    if following <= from_datetime(ctx.now()):  # Another tick has passed since `find_tick` ran.
        restart(plan, following)
    run: Any = Prepared(plan["actor"], arguments.from_plain(plan), plan["detail"])
    with suppress(ActorExists):  # The tick was run under the schedule that this one replaced.
        await ctx.spawn(run, id=run_id(ctx.id, tick), exist_ok=True)
    restart(plan, following)


FIND_TICK: Activity[[str, str, int], list[int] | str] = Activity(find_tick, "perdure.find_tick")
SCHEDULE: Actor[..., None] = Actor(schedule, "perdure.schedule")
