"""Reopening actors."""

from dataclasses import replace
from typing import Any

from perdure.journal import writes as w
from perdure.journal.notices import Claimed, Lost
from perdure.journal.repairs import Hasten, Obstacle, Reissue, Reopen, Repair, Returned
from perdure.mailbox.envelope import Envelope
from perdure.testing.conformance.offers import offer
from perdure.testing.conformance.rig import INBOX, LEASE, Rig, message

JOB = w.Schedule(1, "job", b"work")


def reopen(rig: Rig, id: str, **fields: Any) -> Reopen:
    row = rig.row(id)
    plain = Reopen(row.uid, row.turn, b"repair", [], [], [], [], [], [], None, [], [], [], 0)
    return replace(plain, **fields)


def repair(rig: Rig, *actors: Reopen, force: bool = False) -> Any:
    return rig.client.do(Repair(actors, force, False))


def unread(rig: Rig, id: str) -> list[bytes]:
    return [payload for envelope in rig.mail(id) for payload in envelope.payloads()]


class Repairs:
    def test_g2_what_was_read_returns_before_what_the_ending_buried(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.client.commit(message("x", b"1\n2\n3"), message("x", b"asked", ticket="c1"))
        rig.a.turn("x", taken={INBOX: (1, 2)}, read=1, ending=w.End("failed", b"why"))
        read = Returned(Envelope(INBOX, 1, 1, rig.now, b"1"))
        assert repair(rig, reopen(rig, "x", returned=[read])) == w.OK
        row = rig.row("x")
        assert (row.status, row.result, row.unread, row.dead) == ("running", b"", 3, 1)
        assert unread(rig, "x") == [b"1", b"2", b"3"]

    def test_a_repair_reopens_all_its_actors_or_none(self, rig: Rig) -> None:
        uids = [rig.a.spawn(id) for id in "xyz"]
        rig.a.end("x", "failed")
        rig.a.end("z")
        ended, stale = reopen(rig, "x"), reopen(rig, "y")
        rig.a.turn("y")
        assert repair(rig, ended, stale) == w.FENCED
        assert repair(rig, replace(ended, running_children=uids[2:])) == w.FENCED
        assert rig.row("x").status == "failed"

    def test_g9_a_repair_fences_the_owner_and_gives_it_the_actor_afresh(self, rig: Rig) -> None:
        rig.a.spawn("x")
        turn = rig.a.turn_of("x")
        assert repair(rig, reopen(rig, "x")) == w.OK
        assert rig.a.do(turn) == w.FENCED
        assert [each.chunks[-1].body for each in rig.a.heard(Claimed)] == [b"repair"]

    def test_a_worker_does_not_lose_a_reopened_actor_to_an_earlier_terminate(
        self, rig: Rig
    ) -> None:
        rig.b.beat()
        rig.a.spawn("x")
        for _ in range(2):  # The first owner has not polled since, and is handed the actor.
            assert rig.client.do(w.Terminate("x", b"end", b"")) == w.OK
            assert repair(rig, reopen(rig, "x")) == w.OK
            rig.b.poll(actors=1)
            offer(rig.b)
        rig.a.poll()
        assert (len(rig.a.heard(Claimed)), rig.a.heard(Lost)) == (1, [])

    def test_a_job_is_issued_again_only_once_it_has_stopped(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.turn("x", JOB, claim=1)
        [job], again = rig.jobs("x"), [Reissue(1, JOB, False)]
        assert repair(rig, reopen(rig, "x", reissued=again)) == w.OK
        assert rig.jobs("x") == [job]
        rig.client.do(w.Terminate("x", b"end", b""))
        assert repair(rig, reopen(rig, "x", reissued=again)) == Obstacle(uid, 1, False)
        finish = w.Finish(job.address, job.claim, w.OK, b"stale")
        rig.a.do(finish)
        assert repair(rig, reopen(rig, "x", reissued=again)) == w.OK
        assert len(rig.a.claim_jobs()) == 1
        assert (rig.a.do(finish), rig.results("x")) == (w.FENCED, [])

    def test_g2_only_a_send_that_was_refused_is_sent_again(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("there")
        posts = [w.Post(1, message("there"), False), w.Post(2, message("missing"), False)]
        rig.a.turn("x", *posts)
        again = [Reissue(post.op, post, False) for post in posts]
        rig.a.spawn("missing")
        for _ in range(2):
            rig.client.do(w.Terminate("x", b"end", b""))
            assert repair(rig, reopen(rig, "x", reissued=again)) == w.OK
            assert rig.results("x") == [(1, w.OK, b""), (2, w.OK, b"")]
            assert unread(rig, "there") == unread(rig, "missing") == [b"hello"]

    def test_g16_a_repair_leaves_a_withdrawn_ask_withdrawn(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.b.spawn("asker")
        rig.b.turn("asker", w.Post(1, message("x"), ask=True))
        rig.b.turn("asker", w.DropAsk(1, "x", INBOX, ""))
        assert repair(rig, reopen(rig, "x")) == w.OK
        assert (unread(rig, "x"), rig.row("x").dead) == ([], 1)

    def test_hastening_ends_a_backoff(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.turn("x", JOB, claim=1)
        [job] = rig.jobs("x")
        assert rig.client.do(Hasten("x")) is False
        rig.a.do(w.Reschedule(job.address, job.claim, LEASE, b"error"))
        assert rig.a.claim_jobs() == []
        assert rig.client.do(Hasten("x")) is True
        assert [each.attempt for each in rig.a.claim_jobs()] == [2]
