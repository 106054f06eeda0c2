"""Bringing the actors of `frozen_2` to the states in which the fixtures hold them."""

from functools import partial
from unittest.mock import patch

import anyio
from format import frozen_2
from format.filling import becomes, start, until, waits
from format.frozen import HOUR
from format.frozen_2 import BROKEN, EXACT, LARGE, OTHER, Wallet

import perdure
from perdure.engine import incarnation
from perdure.extending import Outbox, Payloads, deliver


async def emits(ref, stream, value):
    async for item in ref.stream(stream):
        if getattr(item, "value", None) == value:
            return


async def hold_up(rt):
    await rt.spawn("limited", 1, id="admitted", group="acme", priority=5)
    await waits(rt.ref("admitted"), "child")
    await waits(rt.ref("admitted-inner"), "go")
    await waits(await rt.spawn("limited", 0, id="queued", group="acme", timeout=HOUR), "limit")
    labels = {"customer": "42", "inherited": "yes"}
    paced = await rt.spawn("paced", id="paced", group="acme", priority=-1, labels=labels)
    await until(paced.history, lambda events: events[-1].op == 2)
    await waits(await rt.spawn("patient", id="overdue", timeout=HOUR), "go")
    await rt.schedule("paused", "patient", cron="0 12 * * *")
    await rt.pause_schedule("paused")
    await until(rt.ref("schedule:paused").info, lambda info: not info.unread)


async def hoard(rt, id):
    ref = await rt.spawn("hoarder", LARGE, id=id, send=("texts", OTHER))
    await ref.send_many("numbers", [OTHER, 7])
    await waits(ref, "activity")


async def keep_values(rt):
    await hoard(rt, "hoarder")
    await waits(await rt.spawn("exact", EXACT, id="exact", send=("values", EXACT)), "go")
    with patch.object(incarnation, "_MOST_ISSUED", 10_000):  # Replay pauses where the journal did.
        wide = await rt.spawn("wide", id="wide")
        await until(wide.info, lambda info: len(info.waiting_for) == 6)


async def write_streams(rt):
    narrator = await rt.spawn("narrator", id="narrator")
    await emits(narrator, "words", "loose 2")
    await until(narrator.activities, lambda found: found[0].attempt == 3)
    ticker = await rt.spawn("ticker", "tock", id="ticker")
    for number in (1, 2, 3):
        await ticker.send("go", number)
        await until(ticker.kv, {"last": number}.__eq__)
        if number == 2:
            assert await rt.prune("ticker")


async def repair(rt):
    BROKEN.update(["retried", "retriable"])
    for id in ("retried", "retriable"):
        await becomes(await rt.spawn("order", id=id, send=("go", "early")), "failed")
    BROKEN.clear()
    await rt.ref("retried").retry()
    await becomes(rt.ref("retried"), "completed")
    skipped = await rt.spawn("divider", id="skipped")
    await skipped.send_many("numbers", [0, 4])
    await becomes(skipped, "stalled")
    await skipped.skip()
    await waits(skipped, "go")
    rewound = await rt.spawn("divider", id="rewound", send=("numbers", 6))
    await waits(rewound, "go")
    await rewound.terminate("by mistake")
    await rewound.rewind(2)
    await until(rewound.history, lambda events: events[-1].kind == "emit")


async def involve_others(rt):
    await start(rt, "watcher", "watcher", wait="version")
    await start(rt, "guardian", "guardian", wait="child")
    await waits(rt.ref("ward"), "go")
    await start(rt, "weigh", "unwanted", "small", wait="activity")
    await start(rt, "overseer", "overseer", wait="result")
    await becomes(rt.ref("dismissed"), "cancelled")
    ada = rt.entity(Wallet, "ada")
    await ada.tell(Wallet.pay, 5)
    await waits(ada.ref, "approved")
    await ada.ref.signal("approved", False)
    await until(ada.ref.info, lambda info: info.dead_letters)
    await start(rt, "payer", "payer", wait="reply")
    await until(rt.entity(Wallet, "shop").state, lambda state: state.cents == 135)
    await anyio.sleep(1.5)  # After a second, actors store whom they are blocked on.
    calls = []
    outbox = Outbox(Payloads(), calls.append)
    outbox.spawn("patient", id="delivered", send=("go", "once"))
    outbox.send("nobody", "go", 0)
    assert [*await deliver(rt, "shop", 7, calls)] == [1]
    await becomes(rt.ref("delivered"), "completed")


async def fill(store, clock, copy):
    """`copy` is called while the last worker is in the middle of its activities."""
    options = {"durability": "process", "grace": 0.1}
    resting = partial(frozen_2.resting.open, store, **options)
    async with resting(plugins=[clock]) as rt:
        for step in (hold_up, keep_values, write_streams, repair, involve_others):
            await step(rt)
    async with resting(plugins=[clock, frozen_2.Sealing()]) as rt:
        await hoard(rt, "sealed")
    async with perdure.connect(store, plugins=[clock]) as client:
        await client.ref("ward").terminate("unread by its parent")
        await client.ref("unwanted").cancel("its job is paused")
    BROKEN.update(["charge", "crawler"])
    async with frozen_2.dying.open(store, plugins=[clock], **options) as rt:
        for name in ("charge", "crawler"):
            await emits(await rt.spawn(name, id=name), "words", "hanging")
        copy()
    BROKEN.clear()
