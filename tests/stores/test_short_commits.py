"""Commits to PostgreSQL that assume what they would read, and those made on the event loop."""

import time

import pytest
from postgres_server import schema_of
from store_tools import in_thread, open_store
from stores.test_postgres import link, outsider, rig, wait_for_blocked  # noqa: F401

from perdure.journal import writes as w
from perdure.journal.errors import StoreError, WriteRejected
from perdure.journal.notices import News
from perdure.journal.rows import Address
from perdure.journal.store import Unfinished
from perdure.journal.time import SECOND
from perdure.plugins.postgres import database, session
from perdure.runtime.lease import Lease
from perdure.testing.conformance.rig import LEASE, Party, message

# ruff: noqa: F811


@pytest.fixture
def trips(monkeypatch):
    """The number of round trips that a party's commit takes."""
    senders, send = [], session.PostgresSession._send
    monkeypatch.setattr(session.PostgresSession, "_send", lambda db: (senders.append(db), send(db)))

    def count(party, *writes):
        senders.clear()
        party.claiming(*writes)
        return senders.count(party.store.database.writer)

    return count


@pytest.fixture
def server_errors(monkeypatch):
    """Each would also be a line in the server's log."""
    errors, explain = [], session.error_from_result
    monkeypatch.setattr(session, "error_from_result", lambda r: errors.append(r) or explain(r))
    return errors


@pytest.fixture
def step(rig):
    """The turn in which the first worker's actor has finished one job and starts the next."""
    uid = rig.a.spawn("x")
    rig.a.turn("x", w.Schedule(1, "job", b""), claim=1)
    return rig.a.turn_of("x", w.Schedule(2, "job", b""), finished=[(Address(uid, 1, 1), 1)])


def test_a_commit_on_known_rows_takes_one_round_trip(rig, step, trips):
    rig.a.spawn("y")
    rig.a.poll()
    assert trips(rig.a, step, message("y"), w.Spawn("z", "actor", b"")) == 1
    assert [job.address.op for job in rig.jobs("x")] == [2]
    assert (rig.row("y").unread, rig.row("z").owner, rig.store.check()) == (1, "a", [])


def test_mail_from_elsewhere_is_heard_and_kept(rig, step, server_errors):
    rig.client.do(message("x", b"first"))
    assert rig.a.claiming(step, message("x", b"second")) == [w.OK, w.OK]
    assert [news.last for news in rig.a.heard(News)] == [1]
    assert [each.body for each in rig.mail("x")] == [b"first", b"second"]
    assert (rig.row("x").turn, rig.store.check(), server_errors) == (2, [], [])


@pytest.mark.parametrize("change", ["terminated", "cancelled", "dismissed"])
def test_g9_a_turn_on_rows_that_have_changed_is_fenced(rig, step, server_errors, change):
    if change == "dismissed":
        rig.outlive(rig.b)
    else:
        rig.client.do(w.Cancel("x", b"") if change == "cancelled" else w.Terminate("x", b"e", b""))
    before = rig.row("x"), rig.jobs("x")
    assert rig.a.claiming(step) == [w.FENCED]
    assert (rig.row("x"), rig.jobs("x"), server_errors) == (*before, [])


def test_g9_a_dismissed_worker_claims_nothing_that_it_spawns(rig):
    rig.a.spawn("x")
    rig.outlive(rig.b)
    rig.a.spawn("y")
    assert rig.row("y").owner is None


def test_a_change_made_while_the_check_runs_is_noticed(rig, step, outsider, wait_for_blocked):
    outsider.execute("ALTER SEQUENCE actor_uids CACHE 1")  # The check stops at its first row.
    blocked = in_thread(rig.a.claiming, w.Spawn("y", "actor", b""), step)
    wait_for_blocked()
    rig.client.do(w.Terminate("x", b"end", b""))
    outsider.execute("ROLLBACK")
    assert blocked.result() == [w.OK, w.FENCED]


def test_a_write_that_cannot_be_made_to_do_nothing_waits_for_the_check(rig, step, outsider):
    rig.client.do(message("x"))
    note = "INSERT INTO @counters VALUES (?, 0)"
    rig.admit = lambda actor, _: rig.a.store.database.writer.execute(note, f"saw {actor.unread}")
    assert rig.a.do(message("x")) == w.OK
    assert outsider.execute("SELECT name FROM counters").fetchall() == [("saw 1",)]


def test_uids_rise_and_ids_stay_unique_whoever_spawns(rig, server_errors):
    spawners = [rig.a] * 3 + [rig.client] * 3 + [rig.a, rig.client] * 2 + [rig.a] * 9
    uids = [party.spawn(str(number)) for number, party in enumerate(spawners)]
    assert uids == sorted(set(uids))
    assert (rig.a.claiming(w.Spawn("3", "actor", b"")), server_errors) == ([w.EXISTS], [])


def test_workers_that_spawn_in_turn_waste_no_round_trip(rig, trips):
    def spawn_two(party, round):
        return trips(party, *(w.Spawn(f"{party.id} {round} {n}", "actor", b"") for n in (1, 2)))

    counts = [spawn_two(party, round) for round in range(9) for party in (rig.a, rig.b)]
    assert counts[3:] == [2] * 15


@pytest.mark.parametrize("error", [-SECOND, SECOND])
def test_a_commit_has_the_servers_time_however_wrong_the_estimate(postgres_url, error):
    with open_store(postgres_url) as store:
        client = Party(store, None)
        client.spawn("x")
        store.database.writer._offset += error
        before = store.now()
        client.spawn("y")
        assert before <= client.row("y").created <= store.now()


def test_an_actor_that_others_keep_writing_to_wastes_few_round_trips(rig, trips):
    rig.a.spawn("x")

    def turn_after_mail():
        rig.client.do(message("x"))
        return trips(rig.a, rig.a.turn_of("x"))

    counts = [turn_after_mail() for _ in range(60)]
    assert 1 <= sum(count > min(counts) for count in counts) <= 6


def test_a_commit_that_did_nothing_is_not_taken_for_stored(link, postgres_url, rig):
    with open_store(link.url(postgres_url), clock=lambda: rig.now) as store:
        worker = Party(store, "linked")
        worker.join()
        worker.spawn("x")
        rig.client.do(message("x"))
        link.fault = "answer"
        assert worker.do(message("x")) == w.OK
        assert (link.fault, rig.row("x").unread) == (None, 2)


def test_a_read_waits_for_one_round_trip(rig, monkeypatch):
    rig.client.spawn("x")
    waits, receive = [], session.PostgresSession._receive
    [reader] = rig.store.database._idle_readers
    monkeypatch.setattr(reader, "_receive", lambda wait: (waits.append(1), receive(reader, wait)))
    for count in (1, 2):
        rig.client.do(message("x"))
        assert (rig.row("x").unread, len(waits)) == (count, count)


# On the event loop


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(database, "_BRIEF_MILLISECONDS", 30_000)


def unfinished(commit, *arguments):
    with pytest.raises(Unfinished) as caught:
        commit(*arguments)
    return caught.value.finish


def test_only_a_commit_of_one_round_trip_is_made_on_the_loop(rig, step, patient):
    store = rig.a.store
    rig.client.spawn("y")
    assert store.commit_now("a", [step]).outcomes == [w.OK]
    assert store.commit_now("a", [message("y")]) is None
    assert store.commit_now("a", [message("x"), w.Secret(b"secret")]) is None
    assert rig.a.do(message("x")) == w.OK
    assert (rig.row("x").unread, rig.row("y").unread) == (1, 0)


def test_a_commit_on_rows_that_have_changed_leaves_the_loop(rig, step, patient):
    rig.client.do(message("x"))
    assert rig.a.store.commit_now("a", [step]) is None
    assert (rig.row("x").turn, rig.a.do(step), rig.row("x").turn) == (1, w.OK, 2)


@pytest.mark.parametrize("cut", [False, True])
def test_a_slow_commit_is_finished_off_the_loop(
    rig, step, outsider, wait_for_blocked, postgres_server, postgres_url, cut
):
    outsider.execute("LOCK journal")
    finish = unfinished(rig.a.store.commit_now, "a", [step])
    wait_for_blocked()
    if cut:
        postgres_server.cut_connections(schema_of(postgres_url))
    outsider.execute("ROLLBACK")
    assert in_thread(finish).result().outcomes == [w.OK]
    assert (rig.a.do(message("x")), rig.row("x").turn) == (w.OK, 2)


def test_a_connection_that_was_cut_earlier_is_replaced_off_the_loop(
    rig, step, postgres_server, postgres_url
):
    pid = rig.a.store.database.writer.connection.info.backend_pid
    postgres_server.sql("SELECT pg_terminate_backend(%s, 30000)", [pid])
    assert unfinished(rig.a.store.commit_now, "a", [step])().outcomes == [w.OK]
    assert rig.row("x").turn == 2


def test_a_commit_that_the_server_refuses_fails_off_the_loop(rig, step, outsider, patient):
    outsider.execute("ALTER TABLE journal ADD CHECK (turn < 2); COMMIT")
    with pytest.raises(WriteRejected):
        unfinished(rig.a.store.commit_now, "a", [step])()
    assert (rig.a.do(message("x")), rig.row("x").turn) == (w.OK, 1)


@pytest.mark.parametrize("closing", ["waits", "gives up"])
def test_closing_before_a_commit_is_finished_leaves_no_connection(rig, step, outsider, closing):
    store = rig.a.store
    rig.client.do(message("x"))
    outsider.execute("LOCK journal")
    finish = unfinished(store.commit_now, "a", [step])
    outsider.execute("ROLLBACK")
    store.database.closed.set()
    if closing == "gives up":
        store.close()
    with pytest.raises(StoreError) as caught:
        finish()
    if closing == "waits":
        store.close()
    assert caught.value.uncertain and store.database.writer.connection.closed


def test_a_heartbeat_comes_after_an_unfinished_commit(rig, step, outsider):
    lease = Lease(rig.a.store, LEASE, lambda: 0)
    lease.id, lease.held, later = "a", True, time.monotonic() + 2
    outsider.execute("LOCK journal")
    finish = unfinished(lease.commit_now, rig.a.store, [], [step])
    assert (lease.beat_if_due(later), lease.beat()) == (None, None)
    outsider.execute("ROLLBACK")
    assert finish().outcomes == [w.OK]
    assert lease.beat_if_due(later).receipt is not None
