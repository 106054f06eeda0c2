"""Claiming and releasing actors."""

from dataclasses import replace

from perdure.journal import writes as w
from perdure.journal.notices import Claimed
from perdure.journal.rows import SUSPECT_AT, Chunk, Job
from perdure.testing.conformance.rig import INBOX, Party, Rig, message


def claimed(party: Party) -> list[str]:
    return [claim.actor.id for claim in party.heard(Claimed)]


class Claims:
    def test_a_claim_brings_what_replay_needs(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.turn("x", ending=w.Continue(b"next"))
        rig.a.turn("x", chunk=b"more")
        rig.a.do(w.Release(uid))
        poll = w.Poll(frozenset(["actor"]), {}, 1, 0, False)
        rig.b.commit(message("x", b"1", b"2"), message("x", channel="s:go"), poll, message("x"))
        [claim] = rig.b.heard(Claimed)
        assert claim.actor == replace(rig.row("x"), last=3, unread=3)
        assert claim.chunks == [Chunk(2, 2, b"next"), Chunk(3, 2, b"more")]
        assert (claim.actor.owner, claim.channels) == ("b", {INBOX: 2, "s:go": 3})
        assert (rig.a.poll(), rig.a.receipt.notices) == (None, [])

    def test_the_longest_due_is_claimed_first_on_known_routes(self, rig: Rig) -> None:
        for id, name in [("z", "two"), ("unknown", "three"), ("y", "actor"), ("x", "two")]:
            rig.client.spawn(id, name)
            rig.now += 1
        routes = frozenset(["actor", "two"])
        assert rig.a.poll(actor_routes=routes, actors=0) is None
        assert rig.a.poll(actor_routes=routes, actors=2) == rig.now
        assert claimed(rig.a) == ["z", "y"]
        assert (rig.a.poll(actor_routes=routes), claimed(rig.a)) == (None, ["x"])

    def test_patience_leaves_an_actor_to_others(self, rig: Rig) -> None:
        rig.client.spawn("x")
        assert (rig.a.poll(patience=50), claimed(rig.a)) == (rig.now + 50, [])
        rig.now += 50
        rig.a.poll(patience=50)
        assert claimed(rig.a) == ["x"]

    def test_a_delayed_spawn_waits_for_its_time_or_a_cancel(self, rig: Rig) -> None:
        start = rig.now + 50
        for id in "xy":
            rig.client.spawn(id, start=start, send=message(id))
        rig.client.do(message("x"))
        assert (rig.client.receipt.due, rig.a.poll(), claimed(rig.a)) == (start, start, [])
        rig.client.do(w.Cancel("y", b""))
        assert (rig.a.poll(), claimed(rig.a)) == (start, ["y"])
        rig.now = start
        assert (rig.a.poll(), claimed(rig.a)) == (None, ["x"])

    def test_a_released_actor_is_due_when_it_has_something_to_do(self, rig: Rig) -> None:
        wake = rig.now + 50
        uids = [rig.a.spawn(id) for id in ("idle", "asleep", "unseen")]
        rig.a.turn("idle")
        rig.a.turn("asleep", wake=wake)
        rig.a.turn("unseen")
        rig.client.do(message("unseen"))
        assert rig.a.commit(*map(w.Release, uids)) == [w.OK] * 3
        assert rig.a.receipt.due == rig.now
        assert (rig.b.poll(), claimed(rig.b)) == (wake, ["unseen"])
        rig.client.do(message("idle"))
        assert (rig.b.poll(), claimed(rig.b)) == (wake, ["idle"])

    def test_g9_a_release_touches_only_its_own_actor(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.spawn("y")
        rig.a.turn("x", w.Schedule(1, "job", b""), claim=1)
        row, others = rig.row("x"), (rig.row("y"), rig.jobs("x"))
        release = w.Release(uid, blame=True)
        assert rig.b.do(release) == rig.client.do(release) == w.FENCED
        assert rig.row("x") == row
        assert rig.a.commit(release, release) == [w.OK, w.FENCED]
        assert rig.row("x") == replace(row, owner=None, crashes=1)
        assert (rig.row("y"), rig.jobs("x")) == others

    def test_suspects_are_claimed_one_at_a_time_on_request(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("y")
        rig.a.turn("x", w.Schedule(1, "job", b""), wake=rig.now)
        rig.b.beat()
        for _ in range(SUSPECT_AT):
            rig.a.poll()
            rig.outlive(rig.b)
            rig.a.join()
        assert (rig.a.poll(), rig.a.receipt.notices) == (None, [])
        for kinds in ([Claimed], [Claimed], [Job], []):
            rig.a.poll(suspect=True)
            assert [type(notice) for notice in rig.a.receipt.notices] == kinds
        [job] = rig.jobs("x")
        assert (job.crashes, job.attempt, rig.row("x").crashes) == (SUSPECT_AT, 1, SUSPECT_AT)

        rig.a.turn("x", chunk=b"", probing=True)
        assert rig.row("x").crashes == SUSPECT_AT
        rig.a.turn("x")
        rig.a.do(w.Reschedule(job.address, job.claim, 0, b""))
        assert (rig.jobs("x")[0].crashes, rig.row("x").crashes) == (0, 0)
