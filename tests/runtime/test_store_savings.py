"""The reused job row, natively bound values, and the order of claims."""

from dataclasses import replace

import pytest
from store_tools import rig_at

from perdure.journal import writes as w
from perdure.journal.notices import Claimed
from perdure.journal.rows import SUSPECT_AT, Job, KvEntry
from perdure.plugins.sql import changes
from perdure.plugins.sqlite.session import _native
from perdure.testing.conformance.rig import message


@pytest.fixture
def rig(store_url):
    with rig_at(store_url) as rig:
        yield rig
        assert rig.store.check() == []


def record_changes(party, monkeypatch):
    db, made = party.store.database.writer, []
    change = db.change

    def spy(statement, rows):
        if statement in (changes.ADD_JOB, changes.REUSE_JOB, changes.DROP_JOB):
            made.append((statement, len(rows)))
        change(statement, rows)

    monkeypatch.setattr(db, "change", spy)
    return made


def next_job(party, id, job):
    effect = w.Schedule(job.address.op + 1, "job", f"for {id}".encode())
    return party.turn_of(id, effect, finished=[(job.address, job.claim)])


def first_job(party, id):
    party.spawn(id)
    party.turn(id, w.Schedule(1, "job", b"first"), claim=1)
    return party.heard(Job)[0]


@pytest.mark.parametrize("ids", ["x", "xyz"])
def test_the_next_activity_takes_over_the_row_of_the_last(rig, monkeypatch, ids):
    old = [first_job(rig.a, id) for id in ids]
    made = record_changes(rig.a, monkeypatch)
    rig.a.claiming(*(next_job(rig.a, id, job) for id, job in zip(ids, old, strict=True)))
    assert made == [(changes.REUSE_JOB, len(ids))]
    new = rig.a.heard(Job)
    assert [rig.jobs(id) for id in ids] == [[job] for job in new]
    assert rig.a.do(w.Finish(old[0].address, old[0].claim, w.OK, b"again")) == w.FENCED
    rig.outlive(rig.b)
    claimed = rig.b.claim_jobs(job_routes={"job": None})
    assert [(job.address, job.body) for job in claimed] == [(job.address, job.body) for job in new]


def test_the_next_activity_inherits_no_attempt_or_error(rig):
    job = first_job(rig.a, "x")
    rig.a.do(w.Reschedule(job.address, job.claim, 0, b"error"))
    [retried] = rig.a.claim_jobs()
    rig.a.claiming(next_job(rig.a, "x", retried))
    assert rig.jobs("x") == rig.a.heard(Job)


def test_one_commit_holds_two_activities_in_sequence(rig):
    job = first_job(rig.a, "x")
    one = next_job(rig.a, "x", job)
    second = job.address._replace(op=2)
    effect = w.Schedule(3, "job", b"third")
    two = replace(one, after=one.after + 1, effects=[effect], finished=[(second, 1)])
    rig.a.claiming(one, two)
    assert [(job.address.op, job.body) for job in rig.jobs("x")] == [(3, b"third")]


def test_a_row_is_reused_and_stopped_in_one_commit(rig):
    job = first_job(rig.a, "x")
    rig.a.claiming(next_job(rig.a, "x", job), w.Terminate("x", b"end", b""))
    rig.a.do(w.Reset([]))
    assert rig.jobs("x") == []


def test_sqlite_is_given_no_value_that_needs_an_adapter():
    rows = [1, "q", 1, 1, 0, "", "", b"body", 1, "q", 2, 1, 0, "", "", b""]
    assert set(map(type, _native(changes.ADD_MAIL, 2, rows))) == {int, str, bytearray}
    assert None not in _native(changes.PUT_KV, 2, [1, 1, "a", 0, None, 1, 1, "b", 0, b"1"])


def test_nulls_and_empty_bytes_stay_apart_in_a_statement_of_many_rows(rig):
    rig.client.commit(*(w.Spawn(id, "actor", b"start") for id in "xy"))
    assert [(row.owner, row.parent, row.result) for row in map(rig.row, "xy")] == [
        (None, None, b"")
    ] * 2
    bodies = [b"", b"\0\xff", b"nan"]
    rig.client.do(message("x", *bodies))
    assert [(type(e.body), e.body) for e in rig.mail("x")] == [(bytes, body) for body in bodies]
    uid = rig.a.spawn("z")
    rig.a.turn("z", new_base=[KvEntry("kept", b"1", 0), KvEntry("gone", b"2", 0)])
    rig.a.turn("z", changes=[KvEntry("gone", None, 0), KvEntry("new", b"3", 0)])
    rig.a.turn("z", new_base=[], wake=rig.now)
    rig.a.do(w.Release(uid))
    rig.b.poll()
    [entries] = [claim.kv for claim in rig.b.heard(Claimed) if claim.actor.uid == uid]
    assert {entry.key: entry.value for entry in entries} == {"kept": b"1", "new": b"3"}


@pytest.mark.parametrize(("room", "expected"), [(0, ["s1"]), (1, ["s1"]), (2, ["s1", "plain"])])
def test_one_suspect_is_claimed_first_and_uses_room(rig, room, expected):
    for id in ("s1", "s2"):
        rig.client.spawn(id)
    for _ in range(SUSPECT_AT):
        rig.a.poll()
        rig.a.claiming(*(w.Release(rig.row(id).uid, blame=True) for id in ("s1", "s2")))
    rig.client.spawn("plain")
    assert rig.a.poll(actors=room, suspect=True) <= rig.now  # More is left.
    assert [claim.actor.id for claim in rig.a.heard(Claimed)] == expected
