"""A claim does no more work for a longer queue, or for more groups."""

import pytest
from store_tools import in_thread, rig_at

from perdure.journal import writes as w
from perdure.journal.time import SECOND
from perdure.plugins.postgres.session import PostgresSession
from perdure.plugins.sql.commit import apply
from perdure.plugins.sql.session import scalar

HOURLY = {"group_rate": 1 / 3600}

_ENTRIES_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
    WHERE relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = '@jobs'::regclass)"""


class Source:
    """One actor's jobs, and a worker that counts what the store does to claim them."""

    def __init__(self, rig, monkeypatch):
        self.rig, self.worker, self.monkeypatch = rig, rig.a, monkeypatch
        self.ops, self.turns, self.quota = 0, {}, None
        self.worker.spawn("source")

    def limit(self, **limits):
        self.quota = w.Quota("job", None, None, **limits)

    def schedule(self, groups, priority=0):
        jobs = [
            w.Schedule(op, "job", b"", None, str(group), priority)
            for op, group in enumerate(groups, self.ops + 1)
        ]
        self.ops += len(jobs)
        self.worker.turn("source", *jobs)

    def claim(self, room):
        poll = {"job_routes": {"job": self.quota}, "jobs": room, "turns": self.turns}
        return [job.group_name for job in self.worker.claim_jobs(**poll)]

    def claim_all(self):
        groups = []
        while (more := self.claim(500)) or self.worker.due == self.rig.now:
            groups += more
        return groups

    def counted_claim(self):
        """The groups claimed, the queries, and SQLite's steps or the rows that PostgreSQL read."""
        db, queries, work = self.worker.store.database.writer, [], []
        query = db.query

        def counted(sql, *params, **rows):
            queries.append(sql)
            return query(sql, *params, **rows)

        def measured(tx, *rest):
            if isinstance(db, PostgresSession):
                [(before,)] = query(_ENTRIES_READ)
                receipt = apply(tx, *rest)
                [(after,)] = query(_ENTRIES_READ)
                work.extend(range(after - before))
            else:
                db.connection.set_progress_handler(lambda: work.append(None), 1)
                receipt = apply(tx, *rest)
                db.connection.set_progress_handler(None, 1)
            return receipt

        with self.monkeypatch.context() as patch:
            patch.setattr(db, "query", counted)
            patch.setattr("perdure.plugins.sql.commit.apply", measured)
            return self.claim(1), len(queries), len(work)

    def cost(self):
        """Of claiming one job, once a claim has cleared away the index entries of changed rows.

        PostgreSQL keeps those while any other connection has a snapshot, so this is the least of
        several tries.
        """
        costs = []
        for _ in range(5):
            self.schedule([f"new {self.ops}", f"newer {self.ops}"])
            assert len(self.claim(1)) == 1
            claimed, *cost = self.counted_claim()
            assert len(claimed) == 1
            costs.append(cost)
        return min(costs)


@pytest.fixture
def source(store_url, monkeypatch):
    with rig_at(store_url) as rig:
        yield Source(rig, monkeypatch)


def assert_flat(before, after):
    assert 0 < after[0] <= before[0]
    assert 0 < after[1] <= 1.2 * before[1] + 10


@pytest.mark.parametrize("limit", [{"group_concurrency": 1}, HOURLY], ids=["concurrency", "rate"])
def test_a_claim_reads_nothing_of_a_blocked_groups_queue(source, limit):
    source.limit(**limit)
    source.schedule(["blocked"] * 10)
    assert source.claim(5) == ["blocked"]
    before = source.cost()
    source.schedule(["blocked"] * 2000)
    assert_flat(before, source.cost())


@pytest.mark.parametrize("limit", [{}, {"group_concurrency": 1}, HOURLY], ids=str)
def test_a_claim_reads_no_more_for_more_groups(source, limit):
    if limit:
        source.limit(**limit)
    source.schedule(range(100))
    before = source.cost()
    source.schedule(range(100, 2000))
    assert_flat(before, source.cost())


def block(source, groups, each=2):
    """Let each group use its rate, in one poll that has no room to look further."""
    source.schedule(group for group in groups for _ in range(each))
    assert len(source.claim(len(groups))) == len(groups)


def end(source, jobs):
    endings = [w.Finish(job.address, job.claim, w.OK, b"") for job in jobs]
    assert set(source.worker.commit(*endings)) == {w.OK}


def held(source):
    count = "SELECT count(*) FROM @jobs WHERE pin = 'held'"
    return source.worker.store.database.read(lambda db: scalar(db.query(count)))


def test_a_claim_reads_no_more_for_more_groups_that_are_full(source):
    source.limit(group_concurrency=1)
    block(source, range(128))
    assert source.claim_all() == []
    before = source.cost()
    block(source, range(128, 1000), each=3)
    assert source.claim_all() == []
    assert_flat(before, source.cost())
    assert held(source) > 1500 and source.worker.store.check() == []


@pytest.mark.parametrize("how", ["finished", "failed", "freed", "joined"])
def test_the_hidden_jobs_of_a_full_group_are_claimed_in_order_once_it_has_room(source, how):
    source.limit(group_concurrency=1)
    block(source, range(200), each=3)
    assert (source.claim_all(), held(source)) == ([], 400)
    running = [
        job for job in source.worker.store.jobs(source.rig.row("source").uid, 600) if job.owner
    ]
    if how == "finished":
        end(source, running)
    elif how == "failed":
        source.worker.commit(*(w.Reschedule(j.address, j.claim, SECOND, b"") for j in running))
    elif how == "freed":
        source.worker.do(w.Reset([]))
    else:
        source.limit(group_concurrency=2)
        source.rig.b.do(w.Join(["job"], 60 * SECOND))
    poll = {"job_routes": {"job": source.quota}, "jobs": 500}
    ops = sorted(job.address.op for job in source.worker.claim_jobs(**poll))
    assert ops == [*range(2, 601, 3)]
    assert source.worker.store.check() == []


def test_no_job_stays_hidden_when_its_group_gains_room_meanwhile(source, monkeypatch):
    monkeypatch.setattr("perdure.plugins.sql.claims._Jobs.most_full", 0)
    source.limit(group_concurrency=1)
    source.schedule(group for group in range(120) for _ in range(5))
    ended, hidden = [], []

    def work(worker):
        running, turns = [], {}
        while len(ended) < 600:
            running += worker.claim_jobs(job_routes={"job": source.quota}, jobs=60, turns=turns)
            hidden.append(held(source))
            done, running = running[-10:], running[:-10]
            worker.commit(*(w.Finish(job.address, job.claim, w.OK, b"") for job in done))
            ended.extend(job.address for job in done)

    for future in [in_thread(work, worker) for worker in (source.rig.a, source.rig.b)]:
        future.result()
    assert (len(set(ended)), held(source)) == (600, 0)
    assert max(hidden) > 100


def test_a_claim_reads_no_more_for_more_groups_that_wait_for_their_rates(source):
    source.limit(**HOURLY)
    block(source, range(50))
    assert source.claim_all() == []
    before = source.cost()
    block(source, range(50, 1000))
    assert source.claim_all() == []
    assert_flat(before, source.cost())
    source.rig.now += 3601 * SECOND
    assert sorted(map(int, source.claim_all())) == [*range(1000)]


def test_no_one_poll_passes_all_the_groups_that_wait_for_their_rates(source):
    source.limit(**HOURLY)
    block(source, range(1000))
    source.schedule(["low"], priority=-1)
    source.schedule(["z"])
    claimed, queries, _ = source.counted_claim()
    assert (claimed, source.worker.due) == ([], source.rig.now)
    assert queries < 300
    assert source.claim_all() == ["z", "low"]


def test_long_queues_that_wait_for_their_rates_are_read_once(source):
    source.limit(**HOURLY)
    block(source, range(40), each=70)
    assert source.claim_all() == []
    claimed, queries, _ = source.counted_claim()
    assert claimed == []
    assert queries < 20
    source.rig.now += 3601 * SECOND
    assert sorted(map(int, source.claim_all())) == [*range(40)]


def test_a_search_through_many_full_groups_is_spread_over_polls_and_ends(source, monkeypatch):
    monkeypatch.setattr("perdure.plugins.sql.queues._MOST_PASSED", 50)
    source.limit(group_concurrency=1)
    block(source, range(1000))
    source.schedule(["low"], priority=-1)
    source.schedule(["500 and a half", "z"])
    claimed, queries, _ = source.counted_claim()
    assert (claimed, source.worker.due) == ([], source.rig.now)
    assert queries < 20
    assert source.claim_all() == ["500 and a half", "z", "low"]


def test_jobs_that_were_put_off_come_to_hear_of_a_higher_rate(source):
    source.limit(**HOURLY)
    block(source, range(50))
    assert source.claim_all() == []
    source.limit(group_rate=100)
    source.rig.now += 301 * SECOND
    source.claim_all()  # It brings each group's next claim forward to one spacing from now.
    source.rig.now += SECOND
    assert sorted(map(int, source.claim_all())) == [*range(50)]


def test_a_group_that_is_freed_behind_a_spread_search_is_found(source, monkeypatch):
    monkeypatch.setattr("perdure.plugins.sql.queues._MOST_PASSED", 50)
    source.limit(group_concurrency=1)
    block(source, range(200))
    assert source.claim(1) == []
    first = source.rig.jobs("source")[0]
    assert source.worker.do(w.Finish(first.address, first.claim, w.OK, b"")) == w.OK
    assert source.claim_all() == []
    source.rig.now = source.worker.due
    assert source.claim_all() == ["0"]


def test_a_search_returns_no_row_for_an_empty_queue(source, monkeypatch):
    """Beside a thread that computes, each row that sqlite3 returns is a wait for the GIL."""
    db, returned = source.worker.store.database.writer, []
    query = db.query

    def counted(sql, *params, **rows):
        answer = query(sql, *params, **rows)
        returned.append(answer)
        return answer

    monkeypatch.setattr(db, "query", counted)
    assert source.worker.claim_jobs(job_routes=dict.fromkeys(map(str, range(100))), jobs=10) == []
    assert returned and sum(len([*answer]) for answer in returned) < 10
