"""Deploys: offering work to other workers, skipping a message, and waking outdated actors."""

from dataclasses import replace

from perdure.journal import writes as w
from perdure.journal.notices import Claimed
from perdure.journal.rows import BY_ALL, Job
from perdure.journal.time import SECOND
from perdure.testing.conformance.rig import Party, Rig, message


def offer(worker: Party, fallback: bool = False) -> None:
    worker.turn("x", chunk=b"", ending=w.End("stalled", b"why", True, fallback))


def claims(worker: Party) -> list[bool]:
    """For each actor that it was just given, whether that is as a last resort."""
    return [bool(each.advice and each.advice.last_resort) for each in worker.heard(Claimed)]


def decline(worker: Party, job: Job, fallback: bool = False) -> None:
    write = w.Reschedule(job.address, job.claim, SECOND, b"why", False, "job", fallback)
    assert worker.do(write) == w.OK


def claimed_job(rig: Rig) -> Job:
    rig.b.beat()
    rig.a.spawn("x")
    rig.a.turn("x", w.Schedule(1, "job", b""))
    [job] = rig.a.claim_jobs()
    return job


class Offers:
    def test_an_actor_stalls_once_every_worker_has_declined_it(self, rig: Rig) -> None:
        rig.b.beat()
        rig.a.spawn("x")
        offer(rig.a)
        rig.a.poll()
        rig.b.poll()
        assert (claims(rig.a), claims(rig.b), rig.row("x").status) == ([], [False], "running")
        offer(rig.b)
        assert (rig.row("x").status, rig.row("x").result) == ("stalled", b"why")

    def test_an_actor_comes_back_as_a_last_resort(self, rig: Rig) -> None:
        rig.b.beat()
        rig.a.spawn("x")
        offer(rig.a, fallback=True)
        rig.b.poll()
        offer(rig.b)
        rig.a.poll()
        assert claims(rig.a) == [True]

    def test_an_actor_whose_offer_lapses_is_no_last_resort(self, rig: Rig) -> None:
        rig.b.beat()
        rig.a.spawn("x")
        offer(rig.a, fallback=True)
        rig.outlive(rig.a)
        rig.a.poll()
        assert claims(rig.a) == [False]
        offer(rig.a, fallback=True)
        assert claims(rig.a) == [True]

    def test_a_job_that_every_worker_declines_waits_for_one_to_join(self, rig: Rig) -> None:
        decline(rig.a, claimed_job(rig))
        assert rig.a.claim_jobs() == []
        decline(rig.b, rig.b.claim_jobs()[0])
        assert rig.a.claim_jobs() == rig.b.claim_jobs() == []
        [job] = rig.jobs("x")
        assert (job.declined, job.last_error, job.due) == (BY_ALL, b"why", rig.now + SECOND)
        (late := Party(rig.open(), "c")).join()
        assert [(job.attempt, job.declined) for job in late.claim_jobs()] == [(1, "")]

    def test_a_job_comes_back_as_a_last_resort(self, rig: Rig) -> None:
        decline(rig.a, claimed_job(rig), fallback=True)
        [job] = rig.b.claim_jobs()
        assert not job.is_last_resort
        decline(rig.b, job)
        assert [job.is_last_resort for job in rig.a.claim_jobs()] == [True]

    def test_a_job_is_taken_back_from_a_worker_that_dies(self, rig: Rig) -> None:
        decline(rig.a, claimed_job(rig), fallback=True)
        rig.outlive(rig.a)
        assert [job.is_last_resort for job in rig.a.claim_jobs()] == [False]

    def test_declining_a_job_keeps_its_crashes(self, rig: Rig) -> None:
        claimed_job(rig)
        rig.outlive(rig.b)
        decline(rig.b, rig.b.claim_jobs()[0])
        assert [job.crashes for job in rig.jobs("x")] == [1]

    def test_a_closing_worker_loses_its_offers_and_gets_no_more(self, rig: Rig) -> None:
        decline(rig.a, claimed_job(rig), fallback=True)
        assert rig.b.do(w.Reset([], closing=True)) == w.OK
        [job] = rig.a.claim_jobs()
        assert not job.is_last_resort
        offer(rig.a, fallback=True)
        assert claims(rig.a) == [True]

    def test_skip_buries_the_first_message_of_a_stalled_actor(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.client.do(message("x", b"bad\ngood"))
        letter = replace(rig.mail("x")[0], last=1, count=1, body=b"bad")
        skip = w.Skip("x", letter, 1, b"why")
        assert rig.client.do(skip) == w.RUNNING
        rig.a.end("x", "stalled")
        assert rig.client.do(skip) == w.OK
        assert (rig.row("x").status, rig.row("x").unread) == ("running", 1)
        assert [mail.payloads() for mail in rig.mail("x")] == [[b"good"]]
        [dead] = rig.store.dead_letters(uid, 0, 10)
        assert (dead.envelope.body, dead.reason) == (b"bad", b"why")
        rig.a.poll()
        rig.a.end("x", "stalled")
        assert rig.client.do(skip) == w.RUNNING

    def test_a_watching_actor_is_claimed_only_where_it_is_outdated(self, rig: Rig) -> None:
        for id, watching in {"x": True, "y": False}.items():
            rig.a.spawn(id)
            rig.a.turn(id, watching=watching)
        rig.b.poll(outdated=["actor"])
        assert claims(rig.b) == []
        rig.a.do(w.Reset([]))
        rig.b.poll()
        assert claims(rig.b) == []
        rig.b.poll(outdated=["actor"])
        assert [claim.actor.id for claim in rig.b.heard(Claimed)] == ["x"]

    def test_a_claim_has_the_chunk_with_the_arguments(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        for chunk, keeps in [(b"state", False), (b"same", True), (b"still", True)]:
            rig.a.turn("x", chunk=chunk, new_base=[], keeps_arguments=keeps, wake=rig.now)
        rig.a.do(w.Release(uid))
        rig.a.poll()
        [claim] = rig.a.heard(Claimed)
        assert [chunk.body for chunk in claim.chunks] == [b"still"]
        assert claim.arguments is not None and claim.arguments.body == b"state"
