"""What a commit costs, counted in statements and read from query plans."""

import re
import tracemalloc

import pytest
from postgres_server import schema_of
from store_tools import rig_at

import perdure
from perdure.client.client import host_of
from perdure.journal import writes as w
from perdure.journal.large import LARGE
from perdure.journal.rows import Address, Filter, KvEntry
from perdure.mailbox.envelope import ENDING
from perdure.plugins.postgres.session import PostgresSession
from perdure.testing.conformance.endings import call
from perdure.testing.conformance.rig import INBOX, message

WRITES = ("INSERT", "UPDATE", "DELETE")


@pytest.fixture
def rig(store_url):
    with rig_at(store_url) as rig:
        yield rig


class Spy:
    """Records the statements of one store, with their parameters, and its round trips."""

    def __init__(self, store, monkeypatch):
        self.statements = []
        self.trips = 0
        self.is_postgres = isinstance(store.database.writer, PostgresSession)
        if self.is_postgres:
            send = PostgresSession._send

            def spy(db):
                if b"pg_notify" not in db._queue[0][0][0]:
                    self.trips += 1
                    self.statements += ((sql.decode(), (o, v)) for (sql, o), v, _ in db._queue)
                return send(db)

            monkeypatch.setattr(PostgresSession, "_send", spy)
        else:
            for db in (store.database.writer, store.database.reader):
                monkeypatch.setattr(db, "rollback", db.connection.rollback)  # Or it resets `run`.
                db.run = lambda sql, params=(), run=db.run: self.record(run, sql, params)

    def record(self, run, sql, params):
        self.statements.append((sql, params))
        return run(sql, params)

    def verbs(self, party, *writes):
        self.statements, self.trips = [], 0
        assert w.FENCED not in party.claiming(*writes)
        return [sql.split()[0] for sql, _ in self.statements]


def hot_paths(width):
    """Commits in order, each with its number of reads and writes on SQLite."""
    uids = range(1, width + 1)

    def step(uid, number, **fields):
        finished = [(Address(uid, 1, number - 1), 1)] if number > 1 else []
        return w.Turn(uid, number, 2, None, b"events", finished=finished, **fields)

    def job(op):
        return [w.Schedule(op, "job", b"")]

    sends = [message(str(uid)) for uid in uids]
    yield [w.Spawn(str(uid), "actor", b"start") for uid in uids], 2, 2
    yield sends, 0, 2
    yield [*sends, *(step(uid, 0, taken={INBOX: (1, 0)}, read=1) for uid in uids)], 0, 4
    yield [step(uid, 1, effects=job(1), taken={INBOX: (2, 0)}, read=1) for uid in uids], 0, 4
    yield [step(uid, 2, effects=job(2)) for uid in uids], 0, 3
    yield [step(uid, 3, ending=w.End("completed", b"")) for uid in uids], 0, 4


@pytest.mark.parametrize("width", [1, 64])
def test_hot_paths_take_a_few_statements_however_wide(rig, monkeypatch, width):
    spy = Spy(rig.a.store, monkeypatch)
    rig.a.poll()
    for writes, reads, changes in hot_paths(width):
        verbs = spy.verbs(rig.a, *writes)
        written = sum(verb in WRITES for verb in verbs)
        if spy.is_postgres:  # It also records a receipt.
            assert (spy.trips, written) == (1 + (type(writes[0]) is w.Spawn), changes + 1)
        else:
            assert (verbs.count("SELECT"), written) == (reads, changes)


def test_a_commit_that_changes_nothing_writes_nothing(rig, monkeypatch):
    uid = rig.a.spawn("x", send=message("x", key="k"))
    rig.a.turn("x", wake=rig.now + 5)
    idle = [
        rig.a.turn_of("x", chunk=b"", wake=rig.now + 5),
        w.Poll(frozenset(["actor"]), {"job": w.Quota("job", 1, 1)}, 9, 9, True),
        w.Fetch(uid, INBOX, 0, 9, 9),
        message("x", key="k"),
        w.Spawn("x", "actor", b""),
    ]
    rig.now += 5
    spy = Spy(rig.a.store, monkeypatch)
    verbs = spy.verbs(rig.a, *idle)
    assert not set(verbs) & set(WRITES)
    assert verbs[-1] == ("ROLLBACK" if spy.is_postgres else "COMMIT")


def test_a_backlog_is_never_loaded_to_continue_end_or_redrive(rig):
    rig.a.spawn("x")
    rig.client.spawn("y")
    rig.client.do(message("x", *[bytes(5000)] * 2000))
    tracemalloc.start()
    try:
        rig.a.turn("x", ending=w.Continue(b"next"))
        rig.a.end("x")
        assert rig.client.do(w.Redrive("x", to="y")) == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000


def fill(rig, count):
    """Many rows in every table that grows."""
    worker = rig.a
    ids = [f"idle {number}" for number in range(count)]
    sends = [message(id, key="k", ticket="c1") for id in ids]
    worker.claiming(*(w.Spawn(s.id, "actor", b"", send=s) for s in sends))
    effects = [w.Schedule(1, "elsewhere", b""), w.Bury(rig.mail(ids[0])[0], b"no")]
    rows = worker.store.actors(Filter(limit=count))
    kv = [KvEntry("k", b"", 1)]
    worker.commit(*(w.Turn(r.uid, 0, 1, 2**60, b"e", effects=effects, changes=kv) for r in rows))
    worker.do(w.Reset([]))


def use_everything(rig):
    """Every kind of write, to one actor and to several, and every read that is not of it all."""
    worker, store = rig.a, rig.a.store
    quotas = {"job": w.Quota("job", 9, 1000)}
    for ids in (["x"], ["y", "z"]):

        def each(write, ids=ids):
            writes = [write(id) for id in ids]
            store.cache.clear()
            assert w.FENCED not in worker.commit(*writes)

        def turn(*effects, each=each, **fields):
            each(lambda id: worker.turn_of(id, *effects, **fields))

        each(lambda id: w.Spawn(id, "actor", b"", send=message(id, b"1\n2", ticket="c1")))
        each(lambda id: message(id, key="k", ticket="c2"))
        worker.poll(suspect=True)
        each(lambda id: w.Fetch(worker.row(id).uid, INBOX, 0, 9, 99))
        jobs = [w.Schedule(op, "job", b"", f"key {op}") for op in (1, 2, 3)]
        turn(*jobs, w.Reply("c1", w.OK, b""), taken={INBOX: (1, 1)}, read=1)
        each(lambda id: worker.turn_of(id, call(4, f"{id} child"), w.StopJob(3)))
        first, second, *_ = worker.claim_jobs(job_routes=quotas, suspect=True)
        worker.do(w.Finish(first.address, first.claim, w.OK, b""))
        worker.do(w.Reschedule(second.address, second.claim, 0, b""))
        turn(changes=[KvEntry("a", b"", 1), KvEntry("b", None, 1)])
        turn(ending=w.Continue(b"next"), new_base=[KvEntry("a", None, 1)])
        each(lambda id: w.Prune(worker.row(id).uid, 2**62))
        each(lambda id: w.Forget(id, "c1"))
        uid = worker.row(ids[0]).uid
        store.journal(uid, 2), store.kv(uid), store.kv(uid, start="a", limit=1), store.unread(uid)
        store.mail(uid, INBOX, 9), store.dead_letters(uid, 0, 9), store.jobs(uid, 9)
        store.short_journals([(worker.row(name).uid, 2, 0, 9) for name in ids])
        store.replies([(asked, "c1") for asked in ids])
        for filter in (Filter(prefix="x"), Filter(statuses=("stalled",)), Filter(parent=uid)):
            store.actors(filter)
        turn(ending=w.End("completed", b""))
        each(lambda id: w.Redrive(id, to=f"{id} child"))
        each(lambda id: w.Terminate(f"{id} child", b"end", b""))
        each(w.Delete)
    use_flow_control(rig)
    worker.commit(w.Beat(10**9, 0), w.Reset([], leave=True), w.Join(["actor"], 10**9))


def use_flow_control(rig):
    """Limits, timeouts, waits for other actors, and large values."""
    worker, store, value = rig.a, rig.a.store, b"x" * LARGE
    limits = {
        "job_routes": {"job": w.Quota("job", 99, 10**6, 1, 1)},
        "actor_quotas": {"actor": w.Quota("actor", 9, None, 1)},
    }
    for id in ("p", "q"):
        send = message(id, value + b"!")
        rig.client.spawn(id, send=send, group=id, priority=1, timeout=5 * (id == "p"))
    worker.poll(**limits)
    jobs = [w.Schedule(op, "job", value, None, str(op // 2), op % 2) for op in range(1, 90)]
    worker.turn("p", *jobs, w.AwaitEnd(90, "q"), w.DropAsk(90, "q", ENDING, ""), chunk=value)
    for _ in range(2):
        store.cache.clear()
        worker.poll(**limits)
    store.holdups([("job", "1", False), ("actor", "p", True)])
    worker.turn("p", ending=w.Continue(value))
    worker.commit(w.Prune(worker.row("p").uid, 2**62), w.Secret(b"secret"))
    worker.turn("q", w.CancelOther(1, w.Cancel("p", b"")), ending=w.End("completed", value))
    assert worker.do(w.Redrive("q", to="p")) == 1
    rig.now += 5
    worker.do(w.Release(worker.row("p").uid))
    worker.poll(**limits)
    assert worker.do(w.Delete("q")) != w.RUNNING


def test_a_claim_reads_no_more_as_other_groups_fill_their_places(tmp_path):
    quotas = {"actor": w.Quota("actor", None, None, 1)}
    with rig_at(tmp_path / "store.db") as rig:
        connection, costs = rig.a.store.database.writer.connection, []
        for count in (10, 1000):
            ids = [f"{count} {number}" for number in range(count)]
            rig.client.commit(*(w.Spawn(id, "actor", b"", group=id) for id in ids))
            rig.a.poll(actors=count, actor_quotas=quotas)
            rig.client.spawn(str(count), group=str(count))
            steps = []
            connection.set_progress_handler(lambda steps=steps: steps.append(1), 10)
            rig.a.poll(actor_quotas=quotas)
            connection.set_progress_handler(None, 0)
            assert rig.row(ids[-1]).owner == rig.row(str(count)).owner == "a"
            costs.append(len(steps))
    assert costs[1] < 1.5 * costs[0]


def sqlite_scans(store, sql, params):
    plan = store.database.writer.connection.execute(f"EXPLAIN QUERY PLAN {sql}", params)
    # What may be scanned is the statement's own rows, and the handful of workers.
    harmless = (
        r"SCAN (v|c|page|weighed|newest|workers|\(subquery-\d+\)|(\d+ )?CONSTANT ROWS?|\d+-ROW)"
    )
    return [
        step
        for *_, step in plan
        if (step.startswith("SCAN") and not re.match(harmless + r"( |$)", step))
        or "AUTOMATIC" in step
    ]


def postgres_scans(store, sql, params):
    """Scans of a whole table, or of an index without a bound on its first column."""
    db, (oids, values) = store.database.writer, params
    db.query("BEGIN")
    db.query(store.database._settings, "true")
    first_columns = dict(
        db.query(
            """SELECT CAST(relname AS text), pg_get_indexdef(oid, 1, true) FROM pg_class
            WHERE relkind = 'i' AND relnamespace = CAST(? AS regnamespace)""",
            store.database._target.schema,
        )
    )
    # EXPLAIN EXECUTE shows the generic plan, which is the one that commits use.
    types = dict(db.query("SELECT CAST(oid AS bigint), format_type(oid, NULL) FROM pg_type"))
    signature = f"({', '.join(types[oid] for oid in oids)})" if oids else ""
    arguments = f"({', '.join(['NULL'] * len(values))})" if oids else ""
    db.connection.execute(f"PREPARE probe {signature} AS {sql}")
    [[[plan]]] = db.connection.execute(f"EXPLAIN (FORMAT JSON) EXECUTE probe {arguments}")
    db.connection.execute("DEALLOCATE probe; ROLLBACK")

    def scans(node):
        if node.get("Relation Name", "workers") != "workers" and "Scan" in node["Node Type"]:
            column = first_columns.get(node.get("Index Name"))
            is_bounded = re.search(rf'\("?{column}"? [=<>]', node.get("Index Cond", ""))
            is_one_end = node.get("Scan Direction") == "Backward" and column == "uid"  # max(uid)
            is_one_end |= node.get("Index Name") == "actors_deadline"  # It has only deadlines.
            if not (is_bounded or is_one_end or node["Node Type"] == "Tid Scan"):
                yield node["Node Type"], node["Relation Name"], node.get("Index Name")
        for child in node.get("Plans", []):
            yield from scans(child)

    return list(scans(plan["Plan"]))


@pytest.mark.parametrize("actors", [1, 3000])
def test_every_statement_uses_an_index_whatever_the_statistics(
    request, rig, store_url, monkeypatch, actors
):
    fill(rig, actors)
    store = rig.a.store
    spy = Spy(store, monkeypatch)
    if spy.is_postgres:
        server, schema = request.getfixturevalue("postgres_server"), schema_of(store_url)
        tables = server.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
        server.sql(f"VACUUM ANALYZE {', '.join(f'{schema}.{name}' for (name,) in tables)}")
    use_everything(rig)
    statements = {
        sql: params
        for sql, params in spy.statements
        if sql.split()[0] in (*WRITES, "SELECT", "WITH")
        and not sql.endswith("WHERE pin = 'held'")  # A worker that joins wants all of that index.
    }
    assert len(statements) > 60
    find = postgres_scans if spy.is_postgres else sqlite_scans
    scans = {
        sql: found for sql, params in statements.items() if (found := find(store, sql, params))
    }
    assert scans == {}


@pytest.mark.anyio
async def test_bulk_calls_take_no_round_trip_for_each_actor(postgres_url, monkeypatch):
    app = perdure.App()

    @app.actor
    async def child(ctx: perdure.Context, again: bool) -> None:
        if again:
            ctx.continue_as_new(False)

    @app.actor
    async def parent(ctx: perdure.Context) -> None:
        await ctx.call(child, True)

    async with app.open(postgres_url) as rt:
        for ref in [await rt.spawn(parent) for _ in range(60)]:
            await ref.result()
        for number in range(60):
            await rt.schedule(str(number), parent, cron="0 0 29 2 *")
    async with perdure.connect(postgres_url) as client:
        spy = Spy(host_of(client).store, monkeypatch)
        assert len([each async for each in client.schedules()]) == 60
        assert await client.prune(name="child") >= 60
        assert await client.delete(name="parent") == 120
        assert spy.trips < 60
