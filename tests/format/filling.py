"""Bringing the actors of `frozen` to the states in which the fixtures of every format hold them."""

from decimal import Decimal

import anyio
from format import frozen

import perdure
from perdure.journal.rows import POISON_AT


class Policies:
    @perdure.hookimpl
    def perdure_trace(self, action, actor_id):
        return f"{action} {actor_id}"

    @perdure.hookimpl
    def perdure_should_continue(self, actor, events, size):
        return actor == "tour"


async def until(look, condition=bool):
    while not condition(await look()):
        await anyio.sleep(0.005)


async def waits(ref, name):
    await until(ref.info, lambda i: any(name in (w.kind, w.name) for w in i.waiting_for))


async def becomes(ref, status):
    await until(ref.info, lambda info: info.status == status)


async def start(rt, actor, id, *args, wait):
    ref = await rt.spawn(actor, *args, id=id)
    await waits(ref, wait)
    return ref


async def end_some(rt):
    await becomes(await rt.spawn("echo", 2**64 - 1, id="completed"), "completed")
    await becomes(await rt.spawn("doomed", id="failed"), "failed")
    await becomes(rt.ref("poisoned"), "failed")
    await becomes(await rt.spawn("buggy", id="stalled", send=("go", 13)), "stalled")
    cancelled = await start(rt, "approval", "cancelled", wait="signal")
    await cancelled.cancel("changed my mind")
    await becomes(cancelled, "cancelled")
    terminated = await start(rt, "approval", "terminated", wait="signal")
    await terminated.send("go", "never read")
    await terminated.terminate("stuck")
    await (await rt.spawn("echo", 0, id="deleted")).result()
    await rt.delete("deleted")


async def leave_waiting(rt):
    await start(rt, "approval", "signalled", wait="signal")
    await start(rt, "approval", "cancelling", wait="signal")
    await start(rt, "sleeper", "sleeper", wait="timer")
    await start(rt, "chance", "chance", wait="go")
    await start(rt, "parent", "parent", wait="child")
    await waits(rt.ref("child"), "go")
    jobs = await start(rt, "jobs", "jobs", wait="activity")
    await until(jobs.activities, lambda found: any(job.last_error for job in found))
    await rt.spawn("echo", "later", id="delayed", delay=frozen.HOUR)
    await rt.schedule("noon", "echo", "tick", cron="0 12 * * *")
    await waits(rt.ref("schedule:noon"), "timer")
    account = rt.entity(frozen.Account, "ada")
    await account.ask(frozen.Account.deposit, Decimal("1.25"))
    await waits(rt.ref("Account:ada"), "timer")


async def leave_halfway(rt):
    oracle = await rt.spawn("oracle", id="oracle")
    await oracle.ask("questions", 10, key="first")
    await start(rt, "asker", "asker", wait="reply")
    await waits(oracle, "go")
    with anyio.move_on_after(0.5):  # It gives up, and leaves its request open.
        await oracle.ask("questions", 30, key="last")
    batch = await rt.spawn("batch", id="batch")
    await batch.send_many("numbers", [1, 2, 3, 4, 5], key="opening")
    await waits(batch, "go")
    typed = await rt.spawn(frozen.typed, frozen.ORDER, id="typed")
    await typed.send_many("changes", ["misfit", frozen.Refund(Decimal("1.10")), frozen.ORDER])
    await waits(typed, "go")
    continued = await rt.spawn("continued", id="continued")
    await continued.send_many("start", ["read", "carried"])
    await waits(continued, "go")
    checkpointed = await rt.spawn("checkpointed", id="checkpointed")
    await checkpointed.send_many("go", [3, 4])
    await until(checkpointed.kv, lambda kv: kv == {"last": 4})
    tour = await start(rt, frozen.tour, "tour", wait="nudge")
    await tour.signal("nudge", "nudged")
    await waits(tour, "go")
    await becomes(rt.ref("spawned"), "completed")


async def fill(store, clock, sql):
    options = {"durability": "process", "limits": frozen.LIMITS, "plugins": [clock, Policies()]}
    async with perdure.connect(store, **options) as client:
        await client.spawn("reader", id="poisoned")
    sql(f"UPDATE actors SET crashes = {POISON_AT} WHERE id = 'poisoned'")
    async with frozen.app.open(store, **options) as rt:
        for step in (end_some, leave_waiting, leave_halfway):
            await step(rt)
    async with perdure.connect(store, **options) as client:
        await client.spawn("reader", id="unstarted", send=("go", "first"))
        await client.ref("cancelling").cancel("too late")
        await client.ref("signalled").signal("approved", "yes")
