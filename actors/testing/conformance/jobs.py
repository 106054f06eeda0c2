"""Jobs: their claims, stopping them, quotas and affinity."""

from dataclasses import replace

import pytest

from perdure.journal import writes as w
from perdure.journal.notices import JobStopped
from perdure.journal.rows import Address, Job
from perdure.journal.time import SECOND
from perdure.testing.conformance.rig import Rig


def schedule(rig: Rig, *affinities: str | None, first: int = 1, route: str = "job") -> None:
    effects = [w.Schedule(op, route, b"", key) for op, key in enumerate(affinities, first)]
    rig.a.turn("x", *effects)


def finish(job: Job) -> w.Finish:
    return w.Finish(job.address, job.claim, w.OK, b"done")


def ops(jobs: list[Job]) -> list[int]:
    return [job.address.op for job in jobs]


class Jobs:
    def test_a_job_is_claimed_once_and_its_result_posted(self, rig: Rig) -> None:
        address = Address(rig.a.spawn("x"), 1, 1)
        rig.a.turn("x", w.Schedule(1, "job", b"body"))
        assert (rig.a.receipt.due, rig.jobs("x")[0].due) == (rig.now, rig.now)
        assert rig.b.claim_jobs(job_routes={"other": None}) == []
        [job] = rig.b.claim_jobs()
        assert job == Job(address, "x", "job", None, b"body", job.claim, 1, 0, "b", None, b"")
        assert (rig.a.claim_jobs(), rig.jobs("x")) == ([], [job])
        assert rig.b.commit(finish(job), finish(job)) == [w.OK, w.FENCED]
        assert (rig.results("x"), rig.jobs("x")) == ([(1, w.OK, b"done")], [])

    def test_a_backlog_of_jobs_is_claimed_without_a_search_for_actors(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.turn("x", *(w.Schedule(op, "job", b"") for op in (1, 2, 3)))
        rig.a.turn("x", wake=rig.now)
        rig.a.commit(w.Release(rig.row("x").uid))
        poll = w.Poll(frozenset(["actor"]), {"job": None}, 100, 2, False, search=False)
        assert (rig.b.do(poll), rig.b.receipt.notices) == (None, [])
        for count, more in ((2, True), (1, False)):
            assert rig.b.do(replace(poll, backlog=True)) == w.Polled(None, None, more)
            assert [type(notice) for notice in rig.b.receipt.notices] == [Job] * count

    def test_a_turn_finishes_a_job_without_a_result(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.turn("x", w.Schedule(1, "job", b""), claim=1)
        [job] = rig.a.heard(Job)
        assert (rig.jobs("x"), rig.a.receipt.due) == ([job], None)
        rig.a.turn("x", finished=[(job.address, job.claim)])
        assert (rig.jobs("x"), rig.results("x")) == ([], [])

    def test_g9_a_wrong_token_changes_nothing(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, None)
        [old] = rig.a.claim_jobs()
        rig.a.do(w.Reschedule(old.address, old.claim, 0, b""))
        [job] = rig.a.claim_jobs()
        assert job.claim > old.claim
        before = rig.row("x")
        for party, claim in [(rig.a, old.claim), (rig.b, job.claim), (rig.client, job.claim)]:
            ending = w.Finish(job.address, claim, w.OK, b"")
            retry = w.Reschedule(job.address, claim, 5, b"error")
            turn = rig.a.turn_of("x", finished=[(job.address, claim)])
            assert party.commit(ending, retry, turn) == [w.FENCED] * 3
        assert (rig.jobs("x"), rig.row("x")) == ([job], before)

    def test_g9_a_delay_and_an_attempt_touch_only_their_own_job(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("y")
        rig.a.turn("y", w.Schedule(1, "job", b""), claim=1)
        schedule(rig, None, None, None)
        job, _ = rig.a.claim_jobs(jobs=2)
        others, due = (rig.jobs("x")[1:], rig.jobs("y")), rig.now + 50
        assert rig.a.do(w.Reschedule(job.address, job.claim, 50, b"error")) == w.OK
        assert rig.a.receipt.due == due
        assert rig.jobs("x")[0] == replace(job, attempt=2, owner=None, due=due, last_error=b"error")
        assert (rig.jobs("x")[1:], rig.jobs("y")) == others
        rig.now = due - 1
        assert (ops(rig.b.claim_jobs()), rig.b.due) == ([3], due)
        rig.now = due
        assert [(each.attempt, each.last_error) for each in rig.b.claim_jobs()] == [(2, b"error")]

    def test_a_job_stopped_before_it_starts_is_cancelled(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, None)
        same_turn = w.Schedule(2, "job", b""), w.StopJob(2)
        rig.a.turn("x", w.StopJob(1), *same_turn, w.StopJob(99), claim=1)
        assert rig.a.heard(Job) == rig.jobs("x") == []
        assert rig.results("x") == [(1, w.CANCELLED, b""), (2, w.CANCELLED, b"")]

    def test_one_commit_can_schedule_claim_free_and_stop_a_job(self, rig: Rig) -> None:
        address = Address(rig.a.spawn("x"), 1, 1)
        turn = rig.a.turn_of("x", w.Schedule(1, "job", b""))
        poll = w.Poll(frozenset(), {"job": None}, 0, 1, False)
        rig.a.commit(turn, poll, w.Reset([]), poll, w.Terminate("x", b"end", b""))
        first, second = rig.a.heard(Job)
        assert rig.a.heard(JobStopped) == [JobStopped(address)]
        assert rig.a.commit(finish(first), finish(second)) == [w.FENCED, w.OK]

    def test_a_job_can_be_stopped_after_a_reset_in_its_own_commit(self, rig: Rig) -> None:
        rig.a.spawn("x")
        turn = rig.a.turn_of("x", w.Schedule(1, "job", b""), wake=rig.now)
        poll = w.Poll(frozenset(["actor"]), {}, 1, 0, False)
        rig.a.commit(turn, w.Reset([]), poll, rig.a.turn_of("x", w.StopJob(1), after=1))
        assert rig.results("x") == [(1, w.CANCELLED, b"")]

    def test_the_owner_of_a_stopped_job_is_told_once(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, None, None)
        [mine], [theirs] = rig.a.claim_jobs(jobs=1), rig.b.claim_jobs()
        rig.a.turn("x", w.StopJob(1), w.StopJob(2))
        assert (rig.a.heard(JobStopped), rig.results("x")) == ([JobStopped(mine.address)], [])
        for expected in ([JobStopped(theirs.address)], []):
            rig.b.poll(actors=0, jobs=0)
            assert rig.b.receipt.notices == expected
        rig.b.do(finish(theirs))
        rig.a.do(w.Reschedule(mine.address, mine.claim, 0, b"error"))
        assert rig.results("x") == [(2, w.OK, b"done"), (1, w.CANCELLED, b"")]

    @pytest.mark.parametrize("ending", [w.Continue(b"next"), w.End("failed", b"")], ids=repr)
    def test_g11_an_ending_stops_its_jobs(self, rig: Rig, ending: w.Continue | w.End) -> None:
        rig.a.spawn("x")
        schedule(rig, None, None)
        [running] = rig.b.claim_jobs(jobs=1)
        rig.a.turn("x", w.Schedule(3, "job", b""), claim=1, ending=ending)
        assert (rig.a.heard(Job), rig.jobs("x")) == ([], [running])
        rig.b.poll()
        assert rig.b.receipt.notices == [JobStopped(running.address)]
        assert rig.b.do(finish(running)) == w.OK
        assert (rig.jobs("x"), rig.results("x")) == ([], [])

    def test_concurrency_holds_across_workers_and_routes(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, None, None)
        schedule(rig, None, None, None, first=3, route="tagged")
        quota = w.Quota("job", 3, None)
        routes = {"job": quota, "tagged": quota}
        first, second = rig.a.claim_jobs(job_routes={"job": quota})
        assert (ops(rig.b.claim_jobs(job_routes=routes)), rig.b.due) == ([3], None)
        rig.a.do(finish(first))
        assert rig.a.receipt.due == rig.now
        rig.a.do(w.Reschedule(second.address, second.claim, 0, b""))
        assert ops(rig.b.claim_jobs(job_routes=routes)) == [2, 4]
        rig.outlive(rig.a)
        assert len(rig.a.claim_jobs(job_routes=routes)) == 3

    def test_a_rate_holds_across_workers_and_retries(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, None, None)
        routes = {"job": w.Quota("job", None, 2)}
        [job] = rig.a.claim_jobs(job_routes=routes)
        rig.a.do(w.Reschedule(job.address, job.claim, 0, b""))
        for _ in range(2):
            allowed = rig.now + SECOND // 2
            rig.now = allowed - 1
            assert (rig.b.claim_jobs(job_routes=routes), rig.b.due) == ([], allowed)
            rig.now = allowed
            assert len(rig.b.claim_jobs(job_routes=routes)) == 1

    def test_a_high_rate_is_reached_by_slower_polls(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, *[None] * 400)
        claimed = 0
        for _ in range(20):
            claimed += len(rig.a.claim_jobs(job_routes={"job": w.Quota("job", None, 1000)}))
            rig.now += SECOND // 100
        assert 190 <= claimed <= 220

    def test_an_affinity_key_stays_with_its_worker_until_it_dies(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, "k", "k", "k", "other", None)
        assert ops(rig.b.claim_jobs(jobs=1)) == [1]
        assert ops(rig.a.claim_jobs(jobs=1)) == [4]
        assert (ops(rig.a.claim_jobs()), rig.a.due) == ([5], None)
        assert ops(rig.b.claim_jobs(jobs=1)) == [2]
        rig.outlive(rig.a)
        assert sorted(ops(rig.a.claim_jobs())) == [1, 2, 3]

    def test_an_affinity_key_is_free_after_five_idle_minutes(self, rig: Rig) -> None:
        def taken_after(seconds: int) -> list[int]:
            rig.now += seconds * SECOND
            rig.b.beat()
            rig.a.beat()
            return ops(rig.a.claim_jobs())

        rig.a.spawn("x")
        schedule(rig, "k", "k")
        [job] = rig.b.claim_jobs(jobs=1)
        assert taken_after(600) == []  # A key is not idle while its job runs.
        rig.b.do(finish(job))
        assert taken_after(299) == []
        assert taken_after(2) == [2]

    def test_a_job_waits_from_a_cancel_until_a_turn_has_dealt_with_it(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, None)
        [job] = rig.a.claim_jobs()
        rig.client.do(w.Cancel("x", b""))
        rig.a.do(w.Reschedule(job.address, job.claim, 0, b""))
        assert rig.b.claim_jobs() == []
        rig.a.turn("x", seen=0)
        assert rig.b.claim_jobs() == []
        rig.a.turn("x", cancel_waits=True)
        assert rig.b.claim_jobs() == []
        rig.a.turn("x")
        assert ops(rig.b.claim_jobs()) == [1]

    def test_only_the_current_claim_clears_a_jobs_crashes(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, None)
        [old] = rig.a.claim_jobs()
        rig.outlive(rig.b)
        [job] = rig.b.claim_jobs()
        assert rig.b.do(w.ClearCrashes(old.address, old.claim)) == w.FENCED
        assert rig.jobs("x")[0].crashes == 1
        assert rig.b.do(w.ClearCrashes(job.address, job.claim)) == w.OK
        assert rig.jobs("x")[0].crashes == 0

    def test_a_job_that_is_left_to_another_worker_uses_no_quota(self, rig: Rig) -> None:
        rig.a.spawn("x")
        schedule(rig, "key")
        [job] = rig.a.claim_jobs()
        rig.a.do(finish(job))
        schedule(rig, "key", None, first=2)
        assert ops(rig.b.claim_jobs(job_routes={"job": w.Quota("job", 1, None)})) == [3]
