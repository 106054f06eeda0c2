"""How hints travel between processes, and what a heartbeat costs on PostgreSQL."""

import os

import pytest
from postgres_server import schema_of, wait_until
from store_tools import open_store, rig_at

from perdure.journal import writes as w
from perdure.journal.hints import ANY_WORKER, EVERY_WORKER, topic
from perdure.plugins.change_buffer import ChangeBuffer
from perdure.plugins.postgres.session import PostgresSession
from perdure.plugins.sqlite import hints
from perdure.testing.conformance.rig import LEASE, Party, message


def test_a_commit_names_no_more_than_it_changed(store_url):
    with rig_at(store_url) as rig:
        rig.a.spawn("x")
        rig.a.spawn("y", send=message("y", key="k"))
        assert rig.a.receipt.changed == {topic("y")}
        rig.a.claiming(rig.a.turn_of("x", w.Schedule(1, "job", b"")), message("y", key="k"))
        assert rig.a.receipt.changed == {topic("x")}
        rig.client.do(message("x"))
        assert rig.client.receipt.changed == {topic("x"), topic("a")}
        for idle in (rig.b.poll, rig.b.beat):
            idle()
            assert not rig.b.receipt.changed


def test_every_worker_is_called_for_a_job_or_a_backlog_and_not_for_new_actors(store_url):
    with rig_at(store_url) as rig:
        a, b = rig.a, rig.b
        for id in "xyz":
            rig.client.spawn(id)
        assert rig.client.receipt.changed == {topic("z"), ANY_WORKER}
        a.poll(actors=2)
        assert a.receipt.changed == {topic("x"), topic("y"), *EVERY_WORKER}
        b.poll(actors=1)
        assert b.receipt.changed == {topic("z")}
        a.turn("x", w.Schedule(1, "job", b""))
        assert a.receipt.changed >= EVERY_WORKER
        a.claiming(a.turn_of("y", w.Schedule(1, "job", b"")), jobs=0)
        assert a.receipt.changed >= EVERY_WORKER
        first, _ = b.claim_jobs()
        b.do(w.Reschedule(first.address, first.claim, 0, b""))
        assert b.receipt.changed >= EVERY_WORKER


def test_a_wide_commit_is_hinted_in_full(store_url):
    ids = [str(number) for number in range(3000)]
    with open_store(store_url) as store, open_store(store_url, read_only=True) as other:
        store.commit(None, [w.Spawn(id, "actor", b"") for id in ids])
        heard = set()
        wait_until(lambda: heard.update(other.changed() or ()) or len(heard) > 3000, "all came")
        assert heard == {ANY_WORKER, *map(topic, ids)}


def test_the_ring_wraps_and_tells_a_reader_that_has_fallen_behind(tmp_path):
    path = tmp_path / "ring"
    path.write_bytes(b"\xff" * 4)  # The count is about to wrap too.
    writer, reader = hints.HintRing(path, writable=True), hints.HintRing(path, writable=False)
    for start in range(0, 40_000, 5000):
        writer.announce(topics := set(range(start, start + 5000)))
        assert reader.heard() == topics
    for batches in ([topics, topics], [set(range(20_000))], [True]):
        for batch in batches:
            writer.announce(batch)
        assert (reader.heard(), reader.heard(), writer.heard()) == (True, False, False)
    writer.close()
    reader.close()


def test_a_read_only_store_finds_a_ring_that_is_made_later(tmp_path):
    path = tmp_path / "store.db"
    with open_store(path):
        os.unlink(f"{path}-lock")
    with open_store(path, read_only=True) as reader, open_store(path) as writer:
        Party(writer, None).spawn("x")
        assert reader.changed() is True
        writer.commit(None, [message("x")])
        assert reader.changed() == {topic("x"), ANY_WORKER}


def test_hints_that_nobody_takes_stop_growing():
    buffer = ChangeBuffer()
    for start in range(0, 100_000, 1000):
        buffer.add(set(range(start, start + 1000)))
    assert (buffer.take(), buffer.take()) == (True, set())


@pytest.mark.parametrize("payload", ["", "hello", "hello there", "a b c d"])
def test_anyone_elses_notify_means_that_anything_changed(postgres_server, postgres_url, payload):
    with open_store(postgres_url) as store:
        postgres_server.sql("SELECT pg_notify(%s, %s)", [schema_of(postgres_url), payload])
        assert wait_until(store.changed, "the hint comes") is True


def test_a_usual_heartbeat_is_one_statement_and_hints_nothing(postgres_url, monkeypatch):
    with rig_at(postgres_url) as rig:
        rig.a.spawn("x", send=message("x", key="k"))
        rig.b.beat()
        sent, send, writer = [], PostgresSession._send, rig.a.store.database.writer

        def spy(db):
            sent.extend(db._queue * (db is writer))
            return send(db)

        monkeypatch.setattr(PostgresSession, "_send", spy)
        rig.now += LEASE - 1
        assert [worker.id for worker in rig.a.beat()] == ["a", "b"]
        assert (len(sent), rig.a.receipt.changed) == (1, False)


def test_a_heartbeat_makes_up_for_a_hint_that_was_never_sent(postgres_url, monkeypatch):
    with rig_at(postgres_url) as rig:
        monkeypatch.setattr(rig.store.database.hints, "announce", lambda changes: None)
        rig.a.beat()
        assert not rig.a.store.changed()
        rig.client.spawn("x")
        for expected in ({ANY_WORKER}, set()):
            rig.a.beat()
            assert rig.a.store.changed() == expected
