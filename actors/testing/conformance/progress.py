"""Streams, and what a running job stores: items, steps, and retractions."""

from itertools import chain

from perdure.journal import writes as w
from perdure.journal.progress import Begin, Entry, Growth, Items, Progress, Restore, SaveStep
from perdure.journal.rows import Job
from perdure.testing.conformance.rig import Rig


def emit(body: bytes, stream: str = "s") -> w.Emit:
    return w.Emit(stream, len(body.splitlines()), body)


def items(body: bytes, path: str = "", stream: str = "s") -> Items:
    return Items(stream, path, len(body.splitlines()), body)


def running_job(rig: Rig, id: str = "x") -> Job:
    rig.a.spawn(id)
    rig.a.turn(id, w.Schedule(1, "job", b""), claim=1)
    return rig.a.heard(Job)[0]


def record(job: Job, number: int, *entries: Entry) -> Progress:
    return Progress(job.address, job.claim, number, entries)


def next_attempt(rig: Rig, job: Job) -> Job:
    assert rig.a.do(w.Reschedule(job.address, job.claim, 0, b"")) == w.OK
    return rig.a.claim_jobs()[0]


def rows(rig: Rig, stream: str = "s", after: int = 0) -> list[tuple[int, bytes | list[int]]]:
    """Each row's last offset, and its body or the offsets that it retracts."""
    page = rig.store.stream("x", stream, after)
    assert page is not None
    return [(row.last, row.body or [*chain(*row.retracts)]) for row in page.rows]


class Streams:
    def test_an_actors_streams_share_one_rising_count(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.turn("x", emit(b"1\n2"), emit(b"3", "t"), ending=w.Continue(b"next"))
        rig.a.turn("x", emit(b"4"), emit(b"", "t"), emit(b"", "u"))
        assert rows(rig) == rows(rig, after=1) == [(2, b"1\n2"), (4, b"4")]
        assert (rows(rig, after=2), rows(rig, "t")) == ([(4, b"4")], [(3, b"3")])
        listed = [("s", 4, False), ("t", 3, True), ("u", 0, True)]
        assert [*map(tuple, rig.store.streams(uid, "", 9))] == listed
        assert [*map(tuple, rig.store.streams(uid, "s", 1))] == listed[1:2]
        assert rig.store.growth(uid, 2) == [Growth("s", 4, 1), Growth("t", 5, 2), Growth("u", 6, 1)]
        rig.a.end("x")
        page = rig.store.stream("x", "t", 0)
        assert page and (page.closed, page.is_last, page.actor.emitted) == (True, True, 6)
        rig.client.do(w.Delete("x"))
        assert rig.store.stream("x", "s", 0) is None
        assert rig.store.streams(uid, "", 9) == []

    def test_a_page_is_bounded_and_never_empty(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.turn("x", *[emit(b"1" * 1_500_000)] * 2)
        for after in (0, 1):
            page = rig.store.stream("x", "s", after)
            assert page and ([r.last for r in page.rows], page.is_last) == ([after + 1], after == 1)

    def test_progress_is_stored_once_and_only_under_its_claim(self, rig: Rig) -> None:
        job = running_job(rig)
        first = record(job, 1, items(b"1"), SaveStep("k", "k", b"kept"))
        assert rig.a.commit(first, first) == [w.OK, w.DUPLICATE]
        late = record(job, 2, items(b"2"), SaveStep("late", "l", b"lost"))
        assert rig.b.do(late) == w.FENCED
        rig.outlive(rig.b)
        [again] = rig.b.claim_jobs()
        rig.a.join()
        assert (rig.a.do(late), rig.b.do(late), again.progress) == (w.FENCED, w.FENCED, 1)
        assert (rows(rig), rig.store.steps(job.address, "late")) == ([(1, b"1")], [])

    def test_a_new_attempt_retracts_and_a_finished_step_restores(self, rig: Rig) -> None:
        job = running_job(rig)
        done = items(b"2", "a"), items(b"3", "ab"), SaveStep("a", "a", b"")
        rig.a.do(record(job, 1, items(b"1"), *done, items(b"4", "c")))
        rig.a.turn("x", emit(b"own"))
        job = next_attempt(rig, job)
        rig.a.do(record(job, 2, Begin()))
        assert rows(rig) == [(5, b"own"), (6, [1, 2, 3, 4])]
        assert rig.jobs("x")[0].begun == 2
        rig.a.do(record(job, 3, Restore("a"), items(b"new", "c"), SaveStep("c", "c", b"")))
        assert rows(rig, after=6) == [(7, b"2"), (8, b"3"), (9, b"new")]
        rig.a.do(record(next_attempt(rig, job), 4, Begin(), Restore("c")))
        assert rows(rig, after=6) == [(10, [7, 8, 9]), (11, b"new")]

    def test_a_closed_stream_takes_nothing_and_loses_nothing(self, rig: Rig) -> None:
        job = running_job(rig)
        rig.a.do(record(job, 1, items(b"1")))
        rig.a.turn("x", emit(b""))
        write = record(next_attempt(rig, job), 2, Begin(), items(b"2"), items(b"3", stream="t"))
        assert rig.a.do(write) == w.ENDED
        assert (rows(rig), rows(rig, "t")) == ([(1, b"1")], [(3, b"3")])

    def test_a_stopped_job_emits_until_it_is_muted(self, rig: Rig) -> None:
        job = running_job(rig)
        for number, mute in ((1, False), (2, True)):
            rig.a.turn("x", w.StopJob(1, mute))
            assert rig.a.do(record(job, number, items(b"%d" % number))) == w.OK
        assert rows(rig) == [(1, b"1")]

    def test_steps_are_read_in_the_order_of_saving_until_their_job_succeeds(self, rig: Rig) -> None:
        job = running_job(rig)
        rig.a.do(record(job, 1, *(SaveStep(key, key, key.encode()) for key in "cba")))
        rig.a.do(record(job, 2, *(SaveStep(key, key, b"1" * 1_500_000) for key in "yz")))
        assert [row.key for row in rig.store.steps(job.address, "b")] == [*"bay"]
        assert [*map(tuple, rig.store.steps(job.address, "z"))] == [("z", b"1" * 1_500_000)]
        assert rig.store.step_keys(job.address, 4) == [(key, rig.now) for key in "bayz"]
        rig.a.do(w.Finish(job.address, job.claim, w.OK, b""))
        assert rig.store.step_keys(job.address, 9) == []

    def test_a_prune_takes_old_items_up_to_those_of_a_pending_job(self, rig: Rig) -> None:
        job = running_job(rig)
        rig.a.turn("x", emit(b"1\n2"))
        rig.a.do(record(job, 1, items(b"3")))
        rig.now += 1
        rig.a.turn("x", emit(b"4"))
        assert rig.client.do(w.Prune(job.address.uid, rig.now)) == 1
        rig.a.do(w.Finish(job.address, job.claim, w.OK, b""))
        assert rig.client.do(w.Prune(job.address.uid, rig.now)) == 1
        page = rig.store.stream("x", "s", 0)
        assert page and (page.pruned, rows(rig)) == (3, [(4, b"4")])
