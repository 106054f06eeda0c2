"""Ending, stalling, children and dead letters."""

from typing import Any

import pytest

from perdure.journal import writes as w
from perdure.journal.notices import ActorStopped, Answered, Claimed, Delivered, Lost
from perdure.journal.rows import Address, Chunk
from perdure.mailbox.envelope import CANCEL, Envelope
from perdure.testing.conformance.rig import INBOX, Rig, message


def call(op: int, id: str) -> w.Launch:
    return w.Launch(op, w.Spawn(id, "actor", b"start"), child=True)


class Endings:
    def test_g2_what_is_unread_at_the_end_is_dead(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.client.commit(
            message("x", b"1\n2\n3"), message("x", b"4", channel="s:go"), w.Cancel("x", b"")
        )
        last = rig.a.turn_of("x", taken={INBOX: (1, 2)}, read=1, ending=w.End("failed", b"why"))
        assert rig.a.commit(message("x", b"6"), last, message("x")) == [w.OK, w.OK, w.ENDED]
        assert rig.a.heard(ActorStopped) == [ActorStopped("x", "actor", "failed", b"why")]
        row = rig.row("x")
        assert (row.status, row.result, row.owner, row.wake) == ("failed", b"why", None, None)
        assert (row.unread, row.dead, rig.mail("x", CANCEL)) == (0, 4, [])
        letters = rig.store.dead_letters(uid, 0, 9)
        assert [each.envelope.payloads() for each in letters] == [[b"2", b"3"], [b"4"], [b"6"]]
        assert all(each.reason for each in letters)
        assert rig.store.dead_letters(uid, 3, 1) == letters[1:2]

    def test_an_ending_answers_the_open_requests(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.b.spawn("asker")
        rig.b.turn("asker", w.Post(1, message("x"), ask=True))
        rig.client.commit(message("x", ticket="c1"), message("x", ticket="c2"))
        rig.a.turn("x", w.Reply("c1", w.OK, b"yes"), ending=w.End("completed", b""))
        answers = [Answered("x", "c1", w.OK, b"yes"), Answered("x", "c2", w.ENDED, b"")]
        assert rig.a.heard(Answered) == answers
        assert rig.store.replies([("x", "c2")]) == answers[1:]
        assert rig.results("asker") == [(1, w.ENDED, b"")]

    def test_writes_to_missing_and_ended_actors(self, rig: Rig) -> None:
        rig.a.spawn("over")
        rig.a.end("over")
        for id, outcome in [("over", w.ENDED), ("nobody", w.NOT_FOUND)]:
            writes = message(id), w.Cancel(id, b""), w.Terminate(id, b"end", b"")
            assert rig.client.commit(*writes, w.Resume(id), w.Redrive(id)) == [outcome] * 5

    @pytest.mark.parametrize(
        ("status", "outcome"),
        [("completed", w.OK), ("failed", w.ERROR), ("cancelled", w.CANCELLED)],
    )
    def test_a_parent_hears_how_its_child_ended(self, rig: Rig, status: str, outcome: str) -> None:
        uid = rig.a.spawn("x")
        rig.a.turn("x", call(1, "child"))
        assert (rig.row("child").parent, rig.results("x")) == (Address(uid, 1, 1), [])
        rig.a.turn("child", ending=w.Continue(b"next"))
        rig.a.end("child", status)
        assert rig.results("x") == [(1, outcome, b"result")]

    def test_g8_a_launch_on_a_taken_id_is_told_so(self, rig: Rig) -> None:
        rig.a.spawn("x")
        detached = w.Launch(1, w.Spawn("free", "actor", b"start"), child=False)
        rig.a.turn("x", detached, call(2, "free"), call(3, "x"))
        assert rig.results("x") == [(1, w.OK, b""), (2, w.EXISTS, b""), (3, w.EXISTS, b"")]
        assert rig.row("free").parent is rig.row("x").parent is None

    def test_only_the_operations_own_child_is_stopped(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("stranger")
        rig.a.turn("x", call(1, "one"), call(2, "two"))
        stops = [w.StopChild(1, id) for id in ("one", "two", "stranger", "nobody")]
        rig.a.turn("x", *stops)
        assert [len(rig.mail(id, CANCEL)) for id in ("one", "two", "stranger")] == [1, 0, 0]

    def test_g11_an_ending_cancels_called_children_only(self, rig: Rig) -> None:
        rig.a.spawn("x")
        detached = w.Launch(1, w.Spawn("free", "actor", b"start"), child=False)
        rig.a.turn("x", detached, call(2, "done"), call(3, "busy"))
        rig.a.end("done")
        rig.a.turn("x", call(4, "newborn"), ending=w.End("completed", b""))
        ids = ("free", "done", "busy", "newborn")
        assert [len(rig.mail(id, CANCEL)) for id in ids] == [0, 0, 1, 1]

    def test_terminate_takes_an_actor_from_its_owner(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        turn = rig.a.turn_of("x")
        assert rig.client.do(w.Terminate("x", b"end", b"why")) == w.OK
        assert rig.client.receipt.notices == [ActorStopped("x", "actor", "cancelled", b"why")]
        assert (rig.row("x").owner, rig.store.journal(uid, 1)[-1]) == (None, Chunk(1, 1, b"end"))
        assert rig.a.do(turn) == w.FENCED
        rig.client.do(w.Delete("x"))
        for expected in ([Lost(uid)], []):
            rig.a.poll()
            assert rig.a.receipt.notices == expected

    def test_an_owner_that_terminates_hears_at_once(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.do(w.Terminate("x", b"end", b""))
        assert rig.a.heard(Lost) == [Lost(uid)]

    @pytest.mark.parametrize(
        "remedy", [w.Resume("x"), w.Cancel("x", b""), w.Join(["actor"], 10**9)], ids=repr
    )
    def test_g12_a_stalled_actor_keeps_everything(self, rig: Rig, remedy: w.Write[Any]) -> None:
        rig.a.spawn("x")
        rig.a.turn("x", w.Schedule(1, "other", b""), call(2, "child"))
        assert rig.client.commit(message("x", ticket="c1"), w.Resume("x")) == [w.OK, w.RUNNING]
        rig.a.end("x", "stalled", b"bug")
        assert rig.a.heard(ActorStopped) == [ActorStopped("x", "actor", "stalled", b"bug")]
        assert rig.client.do(message("x")) == w.OK
        rig.a.do(w.Join(["other"], 10**9))
        assert (rig.a.poll(), rig.a.receipt.notices) == (None, [])
        assert (rig.row("x").unread, len(rig.jobs("x")), rig.mail("child", CANCEL)) == (2, 1, [])
        assert rig.store.replies([("x", "c1")]) == []
        assert rig.a.do(remedy) == w.OK
        rig.a.poll()
        [claimed] = rig.a.heard(Claimed)
        row = claimed.actor
        assert (row.id, row.status, row.result) == ("x", "running", b"")

    def test_redrive_moves_dead_letters_to_the_back(self, rig: Rig) -> None:
        source, target = rig.a.spawn("x"), rig.a.spawn("y")
        rig.a.commit(message("x", b"1\n2\n3", ticket="c1"), message("x", b"4"), message("y", b"0"))
        rig.a.turn("x", taken={INBOX: (1, 2)}, read=1, ending=w.End("failed", b""))
        rig.now += 5
        assert rig.a.do(w.Redrive("x", to="nobody")) == w.NOT_FOUND
        assert rig.a.commit(w.Redrive("x", to="y"), w.Redrive("x", to="y")) == [3, 0]
        moved = [Envelope(INBOX, 3, 2, rig.now, b"1\n2\n3"), Envelope(INBOX, 4, 1, rig.now, b"4")]
        assert rig.mail("y")[1:] == moved
        assert rig.a.receipt.notices == [Delivered(target, each) for each in moved]
        assert (rig.row("x").dead, rig.store.dead_letters(source, 0, 9)) == (0, [])
        assert rig.row("y").unread == 4

    def test_a_refused_redrive_moves_nothing(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.do(message("x", *[b"1"] * 100))
        buried = [w.Bury(each, b"no") for each in rig.mail("x")]
        rig.a.turn("x", *buried, taken={INBOX: (100, 0)}, read=100)
        rig.admit = lambda actor, envelope: w.FULL if actor.unread == 99 else None
        assert rig.client.do(w.Redrive("x")) == w.FULL
        assert (rig.row("x").dead, rig.mail("x")) == (100, [])
        rig.admit = lambda actor, envelope: None
        assert rig.client.do(w.Redrive("x")) == 100
        assert [each.last for each in rig.mail("x")] == list(range(101, 201))
