"""Two workers, through kills and a restart of the database."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import sqlalchemy as sa
from postgres_server import wait_until
from sqlalchemy.orm import Session

import perdure
from perdure.integrations.sqlalchemy import Database

WRITERS = 3
SIZES = [(240, 2), pytest.param(10_000, 12, marks=[pytest.mark.deep, pytest.mark.timeout(600)])]


class Workers(ExitStack):
    def __init__(self, *arguments):
        super().__init__()
        self.command = [sys.executable, Path(__file__).with_name("shop.py"), *arguments]
        self.running = []

    def start(self):
        worker = self.enter_context(subprocess.Popen(self.command, stdout=subprocess.PIPE))
        self.callback(worker.kill)
        assert worker.stdout.readline() == b"serving\n"
        self.running.append(worker)

    def kill_oldest(self):
        assert [worker.poll() for worker in self.running] == [None, None]
        self.running.pop(0).kill()


def place(db, order):
    """The spawn has no id of its own and the send no key, so a repeat of either would show."""
    with Session(db.engine) as session:
        new = sa.text("INSERT INTO orders VALUES (:id) ON CONFLICT DO NOTHING RETURNING id")
        if session.scalar(new, {"id": order}) is not None:
            db.outbox(session).spawn("checkout", order, labels={"order": str(order)})
            db.outbox(session).send("log", str(order % WRITERS), order)
        if order // WRITERS % 3:
            session.commit()


@pytest.mark.parametrize(("orders", "kills"), SIZES)
@pytest.mark.parametrize("where", ["the store's database", "another database", "another file"])
def test_each_committed_order_starts_once_and_is_booked_once(
    where, orders, kills, request, tmp_path
):
    rig = request.getfixturevalue("sqlite_rig" if where == "another file" else "postgres_rig")
    store = rig.url if rig.is_postgres else str(tmp_path / "store.db")
    store = request.getfixturevalue("postgres_url") if where == "another database" else store
    rig.sql("CREATE TABLE orders (id integer PRIMARY KEY)")
    db, placed, allowed = Database(rig.engine), [], [0]

    def write(first):
        for order in range(first, orders, WRITERS):
            while order >= allowed[0]:
                time.sleep(0.005)
            wait_until(lambda order=order: attempt(place, db, order) is None, "it is placed", 60)
            placed.append(order)

    def attempt(function, *args):
        with suppress(sa.exc.OperationalError):
            return function(*args)
        return False

    with Workers(str(rig.engine.url), store) as workers, ThreadPoolExecutor(WRITERS) as threads:
        with perdure.connect_sync(store) as client:
            client.spawn("log", id="log")
        workers.start()
        workers.start()
        writing = [threads.submit(write, first) for first in range(WRITERS)]
        try:
            for kill in range(kills):  # Each comes in the middle of a burst of orders.
                allowed[0] = orders * (kill + 1) // kills
                middle = orders * (kill + 0.5) / kills
                wait_until(lambda middle=middle: len(placed) >= middle, "more are placed", 120)
                workers.kill_oldest()
                if kill == kills // 2 and rig.is_postgres:
                    request.getfixturevalue("postgres_server").restart(crash=True)
                workers.start()
        finally:
            allowed[0] = orders
        for each in writing:
            each.result()
        rig.engine.dispose()
        committed = [order for order in range(orders) if order // WRITERS % 3]
        assert rig.sql("SELECT id FROM orders ORDER BY id") == committed
        with perdure.connect_sync(store) as client:

            def done():
                time.sleep(0.1)
                emptied = attempt(rig.sql, "SELECT id FROM perdure_outbox LIMIT 1") == []
                return emptied and client.stats().actors["running"] == 1

            wait_until(done, "every checkout has ended", 300)
            started = [(int(i.labels["order"]), i.status) for i in client.list(name="checkout")]
            assert sorted(started) == [(order, "completed") for order in committed]
            logged = [message.value for message in client.ref("log").peek(2 * orders)]
            by_writer = sorted(logged, key=lambda order: order % WRITERS)
            assert by_writer == sorted(committed, key=lambda order: order % WRITERS)
            assert client.check() == []
    assert sorted(map(int, rig.entries())) == committed
