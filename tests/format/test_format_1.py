"""Stores that were written in format 1 still open, replay and run to their ends."""

import re
import sqlite3
from contextlib import closing
from datetime import timedelta
from decimal import Decimal

import anyio
import pytest
from format import frozen

import perdure
from perdure import testing
from perdure.journal import codec, events

pytestmark = pytest.mark.anyio

LIVE = """Account:ada asker batch cancelling chance checkpointed child continued delayed jobs oracle
    parent schedule:noon signalled sleeper tour typed unstarted""".split()  # noqa: SIM905
STATUSES = {
    **dict.fromkeys(LIVE, "running"),
    **dict.fromkeys(["called", "completed", "spawned"], "completed"),
    **dict.fromkeys(["failed", "poisoned"], "failed"),
    **dict.fromkeys(["cancelled", "terminated"], "cancelled"),
    "stalled": "stalled",
}
TICK = "schedule:noon/2026-01-01T12:00:00Z"
RESULTS = {
    "asker": 22,
    "batch": [[1, 2], [3, 4, 5]],
    "called": "called",
    "checkpointed": [7, 4],
    "child": 0,
    "completed": 2**64 - 1,
    "continued": [
        {"kept": 1, "changed": 2, "deleted": 3},
        {"kept": 1, "changed": 20, "added": 40},
        1,
        "carried",
    ],
    "delayed": "later",
    "jobs": [2, "SALE"],
    "oracle": [10, 20, 30],
    "parent": ["from", 0],
    "signalled": "yes",
    "sleeper": "awake",
    "spawned": "hello",
    "stalled": 13,
    "tour": [
        *(True, "empty", 8, [0, 8], True, "Declined('no funds', Decimal('0.25'))", "too large"),
        *("spawned", "called", True, [0, "nudged"]),
    ],
    "typed": (frozen.ORDER, frozen.Refund(Decimal("1.10")), frozen.ORDER),
    "unstarted": "first",
    TICK: "tick",
}
ERRORS = {
    "failed": (perdure.ActorFailed, "out of stock"),
    "poisoned": (perdure.ActorFailed, "10 workers died"),
    "cancelled": (perdure.ActorCancelled, "changed my mind"),
    "cancelling": (perdure.ActorCancelled, "too late"),
    "terminated": (perdure.ActorCancelled, "stuck"),
}
DEAD_LETTERS = {
    "continued": ["stale"],
    "terminated": ["never read"],
    "tour": ["bad"],
    "typed": ["misfit"],
}


def a_day_later():
    """Every timer has fallen due by then, and no key has expired."""
    clock = frozen.Clock(frozen.MADE + timedelta(days=1))
    return {"plugins": [clock], "durability": "process"}


async def histories(client):
    return {
        info.id: [
            event
            for number in range(1, info.incarnation + 1)
            for event in await client.ref(info.id).history(number)
        ]
        async for info in client.list()
    }


async def test_it_holds_every_state_and_kind_of_event_and_replays(old):
    async with perdure.connect(old, create=False, **a_day_later()) as client:
        assert await client.check() == []
        infos = [info async for info in client.list()]
        found = await histories(client)
    assert {info.id: info.status for info in infos} == STATUSES
    waits = {wait.kind for info in infos for wait in info.waiting_for}
    assert waits >= {"message", "signal", "timer", "activity", "child", "reply", "start"}
    kinds = {value for name, value in vars(events).items() if name.isupper() and type(value) is str}
    recorded = {event.kind for history in found.values() for event in history}
    newer = {"released", "saved", "cancel", "await", "paused", "resumed", "emit", "close_stream"}
    newer |= {"label", "retried", "rewound", "skipped", "abandoned", "unawaited"}
    assert recorded == kinds - {events.POISONED} - newer
    assert found["poisoned"][-1].name == events.POISONED
    assert found["batch"][0].detail["trace"] == "spawn batch"
    traces = {codec.trace_of(event.payload) for event in found["tour"]}
    assert "signal tour" in traces
    for history in found.values():
        testing.replay(frozen.app, history)


async def test_every_live_actor_finishes(old):
    async with frozen.app.open(old, tags=["gpu"], **a_day_later()) as rt:
        with anyio.fail_after(30):
            await finish(rt)
            assert {id: await rt.ref(id).result() for id in RESULTS} == RESULTS
            assert await rt.ref("chance").result() == (await rt.ref("chance").kv())["drawn"]
            for id, (error, words) in ERRORS.items():
                with pytest.raises(error, match=words):
                    await rt.ref(id).result()
        infos = [info async for info in rt.list()]
        assert {info.id for info in infos} == {*RESULTS, *ERRORS, "chance", "Account:ada"}
        assert {
            info.id: [letter.value for letter in await rt.ref(info.id).dead_letters()]
            for info in infos
            if info.dead_letters
        } == DEAD_LETTERS
        assert await rt.check() == []


async def finish(rt):
    assert await rt.ref("batch").send_many("numbers", [9], key="opening") is False
    assert await rt.ref("oracle").ask("questions", 99, key="first") == 11
    await rt.ref("continued").signal("late", "stale")
    await rt.ref("stalled").resume()
    assert [info.status async for info in rt.ref("stalled").watch()][-1] == "completed"
    for id in ("batch", "chance", "checkpointed", "child", "continued", "oracle", "tour", "typed"):
        await rt.ref(id).send("go", 0)
    assert await rt.ref("oracle").ask("questions", 99, key="last") == 33
    assert await rt.ref("Account:ada").wait_for_kv("paid", Decimal) == Decimal("2.50")
    assert await rt.entity(frozen.Account, "ada").ask("deposit", Decimal(1)) == Decimal("3.50")
    assert await rt.ref("Account:ada").terminate()
    while not [info async for info in rt.list(prefix=TICK)]:
        await anyio.sleep(0.005)
    assert await rt.unschedule("noon")


def test_the_journal_has_the_format_and_rules_of_the_fixtures():
    """Raising either needs new fixtures beside these."""
    assert (events.FORMAT, events.RULES) == (1, 1)


def test_stored_tracebacks_name_no_directory():
    dump = frozen.DUMP.read_bytes()
    blobs = b"".join(bytes.fromhex(each.decode()) for each in re.findall(rb"'\\x(\w*)'", dump))
    with closing(sqlite3.connect(f"{frozen.SQLITE.as_uri()}?immutable=1", uri=True)) as db:
        rows = "\n".join(db.iterdump())
    cells = b"".join(map(bytes.fromhex, re.findall(r"X'(\w*)'", rows)))
    for stored in (dump + blobs, rows.encode() + cells):
        assert set(re.findall(rb'File \\"(.*?)\\"', stored)) == {b"frozen.py"}
        assert not re.search(rb"/\w+/\w+", stored)
