"""Stores that were written in format 2 still open, replay and run to their ends.

They hold the actors of the fixtures of format 1, and others for what format 2 adds.
"""

import re
import sqlite3
from contextlib import closing
from datetime import timedelta

import anyio
import pytest
from format import frozen, frozen_2
from format import test_format_1 as first
from format.frozen_2 import EXACT, LARGE, OTHER, Wallet

import perdure
from perdure import testing
from perdure.extending import StaleBatch, deliver
from perdure.journal import events

pytestmark = pytest.mark.anyio

LIVE = """Wallet:ada Wallet:shop admitted admitted-inner awaited charge crawler exact guardian
    hoarder narrator overdue overseer paced payer queued rewound schedule:paused sealed skipped
    ticker unwanted watcher wide""".split()  # noqa: SIM905
STATUSES = {
    **first.STATUSES,
    **dict.fromkeys(LIVE, "running"),
    **dict.fromkeys(["delivered", "retried"], "completed"),
    **dict.fromkeys(["dismissed", "ward"], "cancelled"),
    "retriable": "failed",
}
RESULTS = {
    **first.RESULTS,
    **dict.fromkeys(["admitted", "admitted-inner", "awaited", "queued"], 0),
    **dict.fromkeys(["hoarder", "sealed"], [7, len(LARGE), OTHER, LARGE]),  # noqa: RUF024
    **dict.fromkeys(["retriable", "retried"], [[True, False], "early"]),  # noqa: RUF024
    "crawler": [True, False],
    "delivered": "once",
    "exact": [EXACT, EXACT, 0, EXACT],
    "guardian": "alone",
    "narrator": ["first 1", "second 3"],
    "overseer": [1, True, 0],
    "paced": [1, 2],
    "payer": 65,
    "rewound": [2, 0],
    "skipped": [3, 0],
    "ticker": "tock",
    "watcher": "newer",
    "wide": "awake",
}
ERRORS = {
    **first.ERRORS,
    "charge": (perdure.ActorFailed, "Interrupted"),
    "dismissed": (perdure.ActorCancelled, "not needed"),
    "overdue": (perdure.ActorCancelled, "timeout"),
    "unwanted": (perdure.ActorCancelled, "its job is paused"),
    "ward": (perdure.ActorCancelled, "unread by its parent"),
}
DEAD_LETTERS = {
    **first.DEAD_LETTERS,
    "Wallet:ada": [{"method": "pay", "args": [5]}],
    "awaited": [1],
    "hoarder": [OTHER],
    "sealed": [OTHER],
    "skipped": [0],
}
STREAMS = {
    ("crawler", "words"): [],
    ("narrator", "progress"): ["begun"],
    ("narrator", "words"): ["first 1", "loose 3", "second 3"],
    ("rewound", "shares"): [2],
    ("sealed", "texts"): ["small"],
    ("ticker", "ticks"): [[3]],
}
# These have a value only while work passes between live workers, or after a worker is dismissed.
TRANSIENT = {
    *("lost.worker", "lost.uid", "actors.handed", "actors.declined", "jobs.declined"),
    *("workers.load", "actors.crashes", "jobs.crashes", "jobs.survived", "jobs.stopped"),
}
COLUMNS = """SELECT t.name, c.name, "notnull"
    FROM sqlite_master AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table'"""


def a_day_later():
    clock = frozen.Clock(frozen.MADE + timedelta(days=1))
    return {"plugins": [clock, frozen_2.Sealing()], "durability": "process"}


def frozen_file():
    return closing(sqlite3.connect(f"{frozen_2.SQLITE.as_uri()}?immutable=1", uri=True))


async def test_it_holds_every_state_and_kind_of_event_and_replays(second):
    async with perdure.connect(second, create=False, **a_day_later()) as client:
        assert await client.check() == []
        infos = {info.id: info async for info in client.list()}
        found = await first.histories(client)
        assert [info.id async for info in client.list(labels={"customer": "42"})] == ["paced"]
        [job] = await client.ref("narrator").activities()
        schedules = {each.id: each.paused async for each in client.schedules()}
    assert {id: info.status for id, info in infos.items()} == STATUSES
    paced = infos["paced"]
    assert (paced.group, paced.priority) == ("acme", -1)
    assert paced.labels == {"customer": "42", "stage": "first"}
    assert (job.attempt, [step.key for step in job.steps]) == (3, ["first"])
    assert schedules == {"noon": False, "paused": True}
    kinds = {value for name, value in vars(events).items() if name.isupper() and type(value) is str}
    recorded = {event.kind for history in found.values() for event in history}
    assert recorded == kinds - {events.POISONED, events.ABANDONED, events.UNAWAITED}
    for history in found.values():
        testing.replay(frozen_2.app, history)


async def test_every_live_actor_finishes(second):
    async with frozen_2.app.open(second, tags=["gpu"], lease=2, **a_day_later()) as rt:
        with anyio.fail_after(50):
            await first.finish(rt)
            await finish(rt)
            assert {id: await rt.ref(id).result() for id in RESULTS} == RESULTS
            assert repr(await rt.ref("exact").result()) == repr(RESULTS["exact"])
            for id, (error, words) in ERRORS.items():
                with pytest.raises(error, match=words):
                    await rt.ref(id).result()
            for (id, name), values in STREAMS.items():
                assert [item.value async for item in rt.ref(id).stream(name)] == values
            assert await rt.ref("chance").result() == (await rt.ref("chance").kv())["drawn"]
        infos = [info async for info in rt.list()]
        assert [info.id for info in infos if info.status in ("running", "stalled")] == []
        assert {
            info.id: [letter.value for letter in await rt.ref(info.id).dead_letters()]
            for info in infos
            if info.dead_letters
        } == DEAD_LETTERS
        assert [each.redrivable for each in await rt.ref("Wallet:ada").dead_letters()] == [False]
        assert await rt.check() == []


async def finish(rt):
    with pytest.raises(StaleBatch, match="number 7"):
        await deliver(rt, "shop", 6, [])
    with pytest.raises(perdure.StreamPruned):
        await anext(rt.ref("ticker").stream("ticks", after=1))
    await rt.ref("retriable").retry()
    for id in ("admitted-inner", "queued", "awaited", "exact", "rewound", "skipped", "ticker"):
        await rt.ref(id).send("go", 0)
    await rt.ref("Wallet:ada").signal("approved", True)
    assert await rt.entity(Wallet, "ada").ask(Wallet.pay, 99, key="bill") == 65
    assert await rt.entity(Wallet, "shop").ask(Wallet.add, 0) == 135
    assert await rt.ref("Wallet:ada").terminate() and await rt.ref("Wallet:shop").terminate()
    assert await rt.unschedule("paused")


def test_every_table_and_column_is_used():
    with frozen_file() as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        columns = db.execute(COLUMNS).fetchall()
        unused = {
            f"{table}.{column}"
            for table, column, required in columns
            if not any(
                value or (value is not None and not required)
                for (value,) in db.execute(f'SELECT "{column}" FROM {table}')
            )
        }
    assert len(columns) > 100 and unused <= TRANSIENT


def test_nothing_stored_names_a_directory_or_a_host():
    dump = frozen_2.DUMP.read_bytes()
    blobs = b"\n".join(bytes.fromhex(each.decode()) for each in re.findall(rb"'\\x(\w*)'", dump))
    with frozen_file() as db:
        rows = "\n".join(db.iterdump())
    cells = b"\n".join(map(bytes.fromhex, re.findall(r"X'(\w*)'", rows)))
    for stored in (dump + blobs, rows.encode() + cells):
        files = re.findall(rb'File \\"(.*?)\\"', stored)
        assert b"frozen_2.py" in files and b"/" not in b"".join(files)
        assert set(re.findall(rb'"host": ?"(.*?)"', stored)) == {b"example"}
        assert not re.search(rb"/\w+/\w+", stored)
