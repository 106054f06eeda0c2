"""Three workers and two senders under faults: each message is handled once and in order.

A message passes from a sender to a relay, through an activity, and on to the relay's sink.
"""

import os
import random
import signal
import time
from collections import Counter

import anyio
import pytest
from postgres_server import schema_of
from workers import audit
from workers.fleet import processes
from workers.inside import is_open

import perdure
from perdure.journal import events
from perdure.plugins.postgres import database as postgres_store

SEED = int(os.environ.get("PERDURE_CHAOS_SEED", "1"))
RELAYS = 9
SENDERS = 2
LEASE = 0.4

app = perdure.App()


@app.activity
async def echo(batch: list) -> list:
    await anyio.sleep(0.002)
    return batch


@app.actor
async def relay(ctx, sink_id: str):
    for _ in range(20):
        batch = await ctx.receive_many("in", limit=25)
        await ctx.send(sink_id, "in", await ctx.run(echo, batch))
    ctx.continue_as_new(sink_id)


@app.actor
async def sink(ctx):
    for _ in range(30):
        batch = await ctx.receive("in")
        ctx.kv["count"] = ctx.kv.get("count", 0) + len(batch)
    ctx.continue_as_new()


def witnessed():
    return {"plugins": [audit.Witness()]}


def impatient():
    """An outage then fails its commits, where others' would wait for the server."""
    postgres_store.RECONNECT_SECONDS = 0


async def sender(url, number, acknowledged):
    """Sender 0 sends plainly, and must see no error. Sender 1 has keys, and tries again."""

    async def stream(ref, slot):
        chance = random.Random(f"{SEED} {slot}")
        while not is_open("stop"):
            first = acknowledged[slot]
            values = [[number, first + n] for n in range(chance.choice([1, 1, 1, 2, 10]))]
            key = f"from {first}" if number else None
            while not await send(ref, values, key):
                await anyio.sleep(0.02)
            acknowledged[slot] += len(values)
            await anyio.sleep(chance.uniform(0, 0.05))

    async def send(ref, values, key):
        try:
            if len(values) == 1:
                await ref.send("in", values[0], key=key)
            else:
                await ref.send_many("in", values, key=key)
        except perdure.StoreError:
            if key is None:
                raise
            return False
        return True

    async with perdure.connect(url) as client, anyio.create_task_group() as group:
        if number:
            impatient()
        for index in range(RELAYS):
            group.start_soon(stream, client.ref(f"relay-{index}"), index * SENDERS + number)


class Chaos:
    def __init__(self, fleet, server, longest_stop):
        self.fleet, self.server, self.longest_stop = fleet, server, longest_stop
        self.chance = random.Random(SEED)
        self.faults = Counter()
        self.client = fleet.client = perdure.connect_sync(fleet.url, plugins=[audit.Signatures()])
        for index in range(RELAYS):
            self.client.spawn(sink, id=f"sink-{index}")
            self.client.spawn(relay, f"sink-{index}", id=f"relay-{index}")
        audit.install(fleet)
        self.workers = [self.new_worker(place) for place in range(3)]
        self.acknowledged = processes.RawArray("q", RELAYS * SENDERS)
        self.senders = [
            fleet.start(sender, number=number, acknowledged=self.acknowledged)
            for number in range(SENDERS)
        ]
        fleet.until(lambda: all(self.acknowledged), "every stream has begun")

    def new_worker(self, place):
        preparations = (witnessed,) if place else (witnessed, impatient)
        return self.fleet.worker(app, *preparations, lease=LEASE)

    def handled(self):
        return sum(self.client.ref(f"sink-{i}").kv().get("count", 0) for i in range(RELAYS))

    def run(self, messages, faults):
        deck = [self.sigkill, self.sigstop, self.sigstop_before_a_commit]
        if self.server is not None:
            deck += [self.server_restart, self.cut_connections]
        while (
            sum(self.acknowledged) < messages
            or self.faults.total() - self.faults["sigstop_holding_locks"] < faults
            # A cut connection can fail a late commit before the fence gets to.
            or (not self.fleet.notes("fenced") and self.faults.total() < faults + 25)
        ):
            for fault in self.chance.sample(deck, len(deck)):
                before = self.handled()
                self.fleet.until(lambda b=before: self.handled() > b, "work goes on")
                time.sleep(self.chance.uniform(0, LEASE / 2))  # Where in the work it lands.
                self.faults[fault() or fault.__name__] += 1
        self.fleet.open("stop")
        for each in self.senders:
            each.finish()
        total = sum(self.acknowledged)
        self.fleet.until(lambda: self.handled() >= total, "every message is handled", 300)
        for worker in self.workers:
            worker.stop()

    def sigkill(self):
        place = self.chance.randrange(len(self.workers))
        self.workers[place].kill()
        self.workers[place] = self.new_worker(place)

    def sigstop(self):
        worker = self.chance.choice(self.workers)
        worker.signal(signal.SIGSTOP)
        lease = self.fleet.notes("joining", by=worker.name)[-1]["lease"]
        # One that is stopped inside a commit keeps its locks, and with them its lease: on SQLite
        # until it goes on, and on PostgreSQL for five seconds.
        patience = time.monotonic() + self.chance.choice([3 * LEASE] * 3 + [self.longest_stop])
        self.fleet.until(
            lambda: lease not in self.fleet.leases() or time.monotonic() > patience, "time passes"
        )
        kept = lease in self.fleet.leases()
        worker.signal(signal.SIGCONT)
        return "sigstop_holding_locks" if kept else None

    def sigstop_before_a_commit(self):
        fleet = self.fleet
        earlier = len(fleet.notes("ambushed"))
        fleet.open("ambush")
        ambushed = fleet.await_notes("ambushed", earlier + 1)[-1]
        [worker] = (worker for worker in self.workers if worker.name == ambushed["by"])
        fleet.until(lambda: ambushed["lease"] not in fleet.leases(), "it loses its lease")
        time.sleep(self.chance.uniform(0, LEASE / 4))  # Others may or may not have moved on.

        def has_joined_again():
            worker.signal(signal.SIGCONT)
            return fleet.notes("joining", by=worker.name)[-1]["lease"] != ambushed["lease"]

        fleet.until(has_joined_again, "it learns of that, and joins again")

    def server_restart(self):
        self.server.restart(crash=self.chance.random() < 0.5)

    def cut_connections(self):
        assert self.server.cut_connections(schema_of(self.fleet.url)) > 0

    def read_by(self, id):
        """Every message in the actor's journals, in the order in which it read them."""
        ref, messages = self.client.ref(id), []
        info = ref.info()
        assert (info.status, info.unread, info.dead_letters) == ("running", 0, 0)
        for incarnation in range(1, info.incarnation + 1):
            for event in ref.history(incarnation):
                if event.kind in (events.MESSAGE, events.MESSAGES):
                    is_batch = event.kind == events.MESSAGES or id.startswith("sink")
                    messages += event.value if is_batch else [event.value]
        return messages

    def errors(self):
        errors = Counter(lost=0, duplicated=0, reordered=0)
        for index in range(RELAYS):
            for messages in map(self.read_by, (f"relay-{index}", f"sink-{index}")):
                for number in range(SENDERS):
                    read = [n for sent_by, n in messages if sent_by == number]
                    sent = Counter(range(self.acknowledged[index * SENDERS + number]))
                    errors["lost"] += (sent - Counter(read)).total()
                    errors["duplicated"] += (Counter(read) - sent).total()
                    errors["reordered"] += sum(map(int.__gt__, read, read[1:]))
        return errors


@pytest.mark.parametrize(
    ("messages", "faults", "longest_stop"),
    [
        pytest.param(300, 3, 3 * LEASE, id="short"),
        pytest.param(100_001, 101, 10, id="full", marks=pytest.mark.deep),
    ],
)
def test_g2_g9_chaos(fleet, request, capsys, messages, faults, longest_stop):
    if fleet.is_sqlite:
        chaos = Chaos(fleet, None, 3 * LEASE)
    else:
        chaos = Chaos(fleet, request.getfixturevalue("postgres_server"), longest_stop)
    chaos.run(messages, faults)

    counts = {
        "seed": SEED,
        "acknowledged": sum(chaos.acknowledged),
        "handled": chaos.handled(),
        **chaos.errors(),
        "faults": chaos.faults.total(),
        **chaos.faults,
        **audit.findings(fleet),
        "turns fenced": sum(note["turns"] for note in fleet.notes("fenced")),
    }
    if request.node.get_closest_marker("deep"):
        with capsys.disabled():
            print(f"\n{request.node.name}", *(f"{n:>10,} {k}" for k, n in counts.items()), sep="\n")
    assert counts["handled"] == counts["acknowledged"] >= messages, counts
    assert counts["lost"] == counts["duplicated"] == counts["reordered"] == 0, counts
    assert counts["rows after their lease"] == 0, counts
    assert min(counts["turns fenced"], counts["signed rows"], counts["leases ended"]) > 0, counts
