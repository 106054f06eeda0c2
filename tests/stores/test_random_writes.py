"""A batch must do exactly what its writes would do one at a time, on either database."""

import math
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from store_tools import in_thread, open_store

from perdure.journal import writes as w
from perdure.journal.large import LARGE
from perdure.journal.rows import Address, Filter, KvEntry
from perdure.journal.store import StoreOptions
from perdure.mailbox.envelope import ENDING, RESULTS
from perdure.plugins import postgres, sqlite
from perdure.plugins.postgres.session import PostgresSession
from perdure.plugins.sql.schema import NEWEST_UID
from perdure.plugins.sql.session import scalar

IDS = "abcdefg"
CHANNELS = ["q:1", "q:2", "s:1"]
ROUTES = {
    "job": None,
    "limited": w.Quota("limited", 2, 100),
    "grouped": w.Quota("grouped", None, None, 1, 200),
}
QUOTAS = {"bounded": w.Quota("bounded", 2, None, 1)}
ACTOR_ROUTES = ["actor", *QUOTAS]
VALUES = [bytes([letter]) * LARGE for letter in b"xyz"]
LEASE = 10**15
TIMEOUT = 3001


class Author:
    """Makes up writes that mostly fit the present state of a store."""

    def __init__(self, store, seed):
        self.store = store
        self.random = random.Random(seed)
        self.op = 0

    def maybe(self, chance, value, otherwise=None):
        return value if self.random.random() < chance else otherwise

    def body(self, small):
        return self.maybe(0.2, small + b"\t" + self.random.choice(VALUES), small)

    def placing(self):
        return self.maybe(0.5, self.random.choice("gh")), self.maybe(0.3, self.random.randrange(2))

    def send(self, id, ticket=""):
        pick = self.random.choice
        parts = [
            pick([(1, self.body(b"1")), (3, self.body(b"1\n2\n3"))]) for _ in range(pick([1, 1, 2]))
        ]
        return w.Send(id, pick(CHANNELS), parts, self.maybe(0.3, pick("xyz")), ticket)

    def spawn(self, id):
        send = self.maybe(0.5, self.send(id))
        name, timeout = "bounded" if id in "efg" else "actor", self.maybe(0.2, TIMEOUT, 0)
        return w.Spawn(id, name, self.body(b"start"), None, send, True, *self.placing(), timeout)

    def entries(self):
        values = [None, str(self.random.random()).encode()]
        return [
            KvEntry(key, self.random.choice(values), 1) for key in self.random.sample("klmn", 2)
        ]

    def effect(self, row):
        pick, self.op = self.random.choice, self.op + 1
        id, op = pick(IDS), self.op
        jobs = [job.address.op for job in self.store.jobs(row.uid, 9)] or [0]
        mail = [each for channel in CHANNELS for each in self.store.mail(row.uid, channel, 9)]
        children = self.store.actors(Filter(parent=row.uid))
        return pick(
            [
                w.Schedule(op, "job", b""),
                w.Schedule(op, pick([*ROUTES]), b"", pick([None, "k"])),
                w.Schedule(op, pick([*ROUTES]), self.body(b""), None, *self.placing()),
                pick([w.CancelOther(op, w.Cancel(id, b"")), w.AwaitEnd(op, id)]),
                w.DropAsk(op - pick([1, 2, 3]), id, ENDING, ""),
                w.StopJob(pick(jobs)),
                w.Post(op, self.send(id), ask=pick([False, True])),
                w.Post(op, replace(self.send(id), create=w.Spawn(id, "actor", b"start"))),
                w.Launch(op, self.spawn(id), child=True),
                w.Reply(pick([each.ticket for each in mail if each.ticket] or ["c1"]), w.OK, b""),
                *(w.StopChild(child.parent.op, child.id) for child in children[:1]),
            ]
        )

    def turn(self, row, worker):
        pick, maybe = self.random.choice, self.maybe
        turn = w.Turn(row.uid, row.turn, row.last, maybe(0.5, 0), self.body(b"events"))
        turn.keeps_arguments = pick([False, True])
        turn.effects = [self.effect(row) for _ in range(pick([0, 1, 3]))]
        for channel in [*CHANNELS, RESULTS]:
            if mail := self.store.mail(row.uid, channel, pick([0, 1, 2])):
                left = self.random.randrange(mail[-1].count)
                turn.taken[channel] = (mail[-1].last - left, left)
                if channel != RESULTS:
                    turn.read += sum(each.count for each in mail) - left
                    turn.effects += [w.Bury(each, b"no") for each in mail[:-1]]
        mine = [job for job in self.store.jobs(row.uid, 9) if job.owner == worker]
        turn.finished = [(job.address, job.claim) for job in mine[: pick([0, 1])]]
        turn.new_base, turn.changes = maybe(0.2, self.entries()), maybe(0.5, self.entries(), ())
        endings = [w.Continue(self.body(b"next")), w.End("stalled", b"bug")]
        endings += [w.End("completed", self.body(b"result"))]
        turn.ending = maybe(0.25, pick(endings))
        return turn

    def write(self, worker):
        pick = self.random.choice
        id, rows = pick(IDS), self.store.actors(Filter())
        if (mine := [row for row in rows if row.owner == worker]) and self.maybe(0.5, True):
            return self.turn(pick(mine), worker)
        uid = pick(rows).uid if rows else 0
        jobs = [job for row in rows for job in self.store.jobs(row.uid, 9) if job.owner]
        token = pick([(job.address, job.claim) for job in jobs] or [(Address(0, 0, 0), 0)])
        poll = w.Poll(frozenset(ACTOR_ROUTES), ROUTES, 2, 2, True, actor_quotas=QUOTAS)
        common = [self.spawn(id), self.send(id, pick(["", "c1", "c2"])), poll, w.Delete(id)]
        common += [w.Finish(*token, w.OK, self.body(b"")), w.Reschedule(*token, 5, b"error")]
        rare = [w.Cancel(id, b""), w.Terminate(id, b"end", b""), w.Resume(id), w.Forget(id, "c1")]
        rare += [w.Redrive(id, pick(IDS)), w.Prune(uid, LEASE, 3), w.Release(uid, blame=True)]
        rare += [w.Beat(LEASE, 0), w.Reset([token[0]]), w.Join(ACTOR_ROUTES, LEASE)]
        rare += [w.Secret(self.random.randbytes(4)), w.DeleteMany([row.uid for row in rows[::2]])]
        rare += [w.PruneMany([w.Prune(row.uid, LEASE, 3) for row in rows])]
        return pick(common * 3 + rare)


def require_limits_held(store):
    sql = "SELECT quota, group_name FROM @actors UNION ALL SELECT quota, group_name FROM @jobs"
    holders = store._rows(sql)
    for quota in filter(None, (*ROUTES.values(), *QUOTAS.values())):
        groups = Counter(group for name, group in holders if name == quota.name)
        assert groups.total() <= (quota.concurrency or math.inf)
        assert max(groups.values(), default=0) <= (quota.group_concurrency or math.inf)


def compare(open_batched, seed, rounds):
    now = 0
    options = StoreOptions(
        clock=lambda: now, admit=lambda actor, _: w.FULL if actor.unread > 12 else None
    )
    with (
        closing(sqlite.perdure_open_store(":memory:", options)) as single,
        closing(open_batched(options)) as batched,
    ):
        author = Author(single, seed)

        def both(worker, writes):
            done, outcomes = [], []
            for write in writes:
                single.cache.clear()  # So that it relies on nothing but its tables.
                own = replace(write, turns={}) if isinstance(write, w.Poll) else write
                outcomes += single.commit(worker, [own]).outcomes
                done.append(write)
            for got, wanted in zip(batched.commit(worker, done).outcomes, outcomes, strict=True):
                # A poll reports a deadline that its commit set, even if that actor has since ended.
                if isinstance(got, w.Polled) and got.due == now + TIMEOUT:
                    wanted = replace(wanted, due=min(got.due, wanted.due or got.due))
                assert got == wanted, f"seed {seed}"

        for worker in "AB":
            both(worker, [w.Join(["actor"], LEASE)])
        for _ in range(rounds):
            now += 1000
            worker = author.random.choice("AAB")
            # Loading a due actor decides its lane, and a batch loads all of its actors first.
            both(worker, [w.Forget(id, "none") for id in IDS])
            both(worker, (author.write(worker) for _ in range(author.random.choice([1, 5, 20]))))
            assert batched.actors(Filter()) == single.actors(Filter()), f"seed {seed}"
            require_limits_held(single)
        assert batched.check() == single.check() == [], f"seed {seed}"
        for worker in "AB":
            both(worker, [w.Reset([], leave=True)])
        assert list(batched.dump()) == list(single.dump()), f"seed {seed}"


def seeds(quick, deep):
    marks = [pytest.mark.deep, pytest.mark.timeout(600)]
    return [range(quick), pytest.param(range(quick, deep), marks=marks)]


@pytest.mark.parametrize("seeds", seeds(15, 600), ids=str)
def test_sqlite_batches(seeds):
    for seed in seeds:
        compare(lambda options: sqlite.perdure_open_store(":memory:", options), seed, 25)


@pytest.mark.parametrize("seeds", seeds(5, 150), ids=str)
def test_postgres_batches(postgres_server, monkeypatch, seeds):
    def uids_without_gaps(db, count):
        newest = scalar(db.query(NEWEST_UID))
        return [(newest + 1 + offset,) for offset in range(count)]

    monkeypatch.setattr(PostgresSession, "new_uids", uids_without_gaps)
    for seed in seeds:
        with postgres_server.fresh_store() as url:
            compare(lambda options, url=url: postgres.perdure_open_store(url, options), seed, 25)


@pytest.mark.parametrize("rounds", [25, pytest.param(600, marks=pytest.mark.deep)])
def test_workers_at_once_break_no_invariant(store_url, rounds):
    def work(worker):
        with open_store(store_url) as store:
            author = Author(store, worker)
            author.op = 10**6 * ord(worker)
            store.commit(worker, [w.Join(["actor"], LEASE)])
            for _ in range(rounds):
                store.commit(worker, [author.write(worker) for _ in range(4)])
                require_limits_held(store)
            assert store.check() == []

    for future in [in_thread(work, worker) for worker in "ABC"]:
        future.result()
