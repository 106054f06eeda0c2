"""Workers, their leases, and several of them at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from perdure.journal import writes as w
from perdure.journal.hints import ANY_WORKER, topic
from perdure.journal.notices import Claimed, JobStopped
from perdure.journal.rows import Job, WorkerRow
from perdure.testing.conformance.rig import INBOX, LEASE, Party, Rig, message


class Leases:
    def test_a_beat_renews_the_lease_and_lists_the_living(self, rig: Rig) -> None:
        rig.b.join()
        routes, joined = ["actor", "job"], rig.now
        rig.now += 5
        living = [
            WorkerRow("a", routes, 7, rig.now + 99),
            WorkerRow("b", routes, 0, joined + LEASE),
        ]
        assert sorted(rig.a.do(w.Beat(99, 7)), key=lambda worker: worker.id) == living
        rig.now += 100
        assert rig.store.workers() == living[1:]

    def test_an_outage_costs_nobody_its_lease(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.b.spawn("y")
        for _ in range(3):
            rig.now += 5 * LEASE
            assert w.FENCED not in (rig.a.beat(), rig.b.beat())
        assert (rig.row("x").owner, rig.row("y").owner) == ("a", "b")

    def test_a_dead_workers_work_is_suspect_if_it_had_something_to_do(self, rig: Rig) -> None:
        rig.b.join()
        for id in ("busy", "idle", "asleep"):
            rig.a.spawn(id)
        rig.a.turn("idle", w.Schedule(1, "job", b""), claim=1)
        rig.a.turn("asleep", w.Schedule(1, "job", b""), claim=1)
        rig.a.turn("asleep", w.StopJob(1), wake=rig.now + 9 * LEASE)
        rig.now += LEASE - 1
        rig.b.beat()
        rig.b.beat()
        assert rig.row("busy").owner == "a"
        rig.outlive(rig.b)
        rows = [rig.row(id) for id in ("busy", "idle", "asleep")]
        assert [(row.owner, row.crashes) for row in rows] == [(None, 1), (None, 0), (None, 0)]
        assert [(job.owner, job.crashes, job.attempt) for job in rig.jobs("idle")] == [(None, 1, 1)]
        assert rig.results("asleep") == [(1, w.CANCELLED, b"")]

    def test_g9_a_worker_that_lost_its_lease_commits_nothing(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.turn("x", w.Schedule(1, "job", b""), claim=1, wake=rig.now)
        [job] = rig.jobs("x")
        rig.outlive(rig.b)
        before = rig.row("x"), rig.jobs("x")
        writes: list[w.Write[Any]] = [
            rig.a.turn_of("x"),
            w.Finish(job.address, job.claim, w.OK, b""),
            w.Reschedule(job.address, job.claim, 0, b""),
            w.Release(uid),
            w.Fetch(uid, INBOX, 0, 9, 9),
            w.Poll(frozenset(["actor"]), {"job": None}, 9, 9, True),
            w.Beat(LEASE, 0),
            w.Reset([]),
        ]
        assert rig.a.commit(*writes) == [w.FENCED] * len(writes)
        assert (rig.a.receipt.notices, (rig.row("x"), rig.jobs("x"))) == ([], before)
        assert rig.a.do(message("x")) == w.OK
        rig.a.join()
        assert rig.a.commit(*writes[:4]) == [w.FENCED] * 4

    def test_a_reset_frees_all_but_the_jobs_to_keep(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.b.spawn("y")
        rig.a.turn("x", *(w.Schedule(op, "job", b"") for op in range(3)), claim=3)
        running, stopped, _ = rig.jobs("x")
        rig.a.turn("x", w.StopJob(1), wake=rig.now)
        assert rig.a.do(w.Reset([running.address, stopped.address])) == w.OK
        assert rig.a.receipt.notices == [JobStopped(stopped.address)]
        assert rig.a.receipt.due == rig.now
        assert [(j.owner, j.crashes) for j in rig.jobs("x")] == [("a", 0), ("a", 0), (None, 0)]
        assert (rig.row("x").owner, rig.row("x").crashes, rig.row("y").owner) == (None, 0, "b")

    def test_leaving_hands_over_at_once(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.turn("x", w.Schedule(1, "job", b"", "key"), wake=rig.now)
        rig.a.claim_jobs()
        assert rig.a.commit(w.Reset([], leave=True), w.Beat(LEASE, 0)) == [w.OK, w.FENCED]
        assert rig.store.workers() == []
        rig.b.poll()
        assert [claim.actor.crashes for claim in rig.b.heard(Claimed)] == [0]
        assert [job.crashes for job in rig.b.heard(Job)] == [0]

    def test_a_commit_is_hinted_to_others(self, rig: Rig) -> None:
        other = rig.open()
        if other is not rig.store:
            other.changed()
            rig.client.spawn("x")
            deadline = time.monotonic() + 30
            while not (changes := other.changed()):
                assert time.monotonic() < deadline
                time.sleep(0.001)
            assert changes is True or changes == rig.client.receipt.changed
        assert not other.changed()

    def test_a_receipt_names_what_changed_and_who_has_work(self, rig: Rig) -> None:
        def names(party: Party, *topics: int) -> bool:
            changed = party.receipt.changed
            return changed is True or set(changed or ()) >= set(topics)

        rig.client.spawn("unowned")
        assert names(rig.client, topic("unowned"), ANY_WORKER)
        rig.a.spawn("x")
        rig.client.do(message("x"))
        assert names(rig.client, topic("x"), topic("a"))
        rig.a.turn("x", w.Schedule(1, "job", b""))
        assert names(rig.a, topic("x"), ANY_WORKER)
        rig.b.claim_jobs()
        rig.a.turn("x", w.StopJob(1))
        assert names(rig.a, topic("b"))
        rig.client.do(w.Terminate("x", b"end", b""))
        assert names(rig.client, topic("x"), topic("a"))
        rig.client.do(w.Delete("x"))
        assert names(rig.client, topic("x"))

    def test_workers_at_once_never_claim_the_same_work(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.turn("x", *(w.Schedule(op, "job", b"") for op in range(200)))
        rig.client.commit(*(w.Spawn(f"actor {n}", "actor", b"start") for n in range(200)))

        def drain(worker: Party) -> list[object]:
            taken: list[object] = []
            while worker.poll(actors=7, jobs=7) is not None or worker.receipt.notices:
                taken += (claim.actor.id for claim in worker.heard(Claimed))
                taken += (job.address for job in worker.heard(Job))
            return taken

        with ThreadPoolExecutor() as pool:
            first, second = pool.map(drain, [rig.a, rig.b])
        assert len(first + second) == len({*first, *second}) == 400

    def test_g8_senders_at_once_start_each_actor_once(self, rig: Rig) -> None:
        def send(party: Party) -> int:
            created = 0
            for round in range(20):
                ids = [f"{round} {n}" for n in range(3)][:: 1 if party is rig.a else -1]
                spawns = [w.Spawn(id, "actor", b"", send=message(id), exist_ok=True) for id in ids]
                created += party.commit(*spawns).count(w.OK)
            return created

        parties = [rig.a, rig.b, rig.client, Party(rig.store, None)]
        with ThreadPoolExecutor() as pool:
            assert sum(pool.map(send, parties)) == 60
        assert [each.last for each in rig.mail("19 0")] == [1, 2, 3, 4]
        assert rig.store.stats().unread == 240
