"""Turns, KV and continuing as new."""

from typing import Any

from perdure.journal import writes as w
from perdure.journal.notices import Claimed
from perdure.journal.rows import Address, Chunk, DeadRow, KvEntry
from perdure.mailbox.envelope import CANCEL, Envelope
from perdure.testing.conformance.rig import INBOX, Rig, message


def entries(**values: bytes | None) -> list[KvEntry]:
    return [KvEntry(key, value, 5) for key, value in values.items()]


class Turns:
    def test_a_turn_records_what_it_carries(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.now += 5
        rig.a.turn("x", wake=rig.now + 9, waiting=b"w", custom_status=b"s", stamp=("actor@2", 2))
        rig.a.turn("x", wake=rig.now + 9, chunk=b"")
        row = rig.row("x")
        assert (row.turn, row.wake, row.updated) == (1, rig.now + 9, rig.now)
        assert (row.waiting, row.custom_status) == (b"w", b"s")
        assert (row.route, row.version) == ("actor@2", 2)
        assert rig.store.journal(uid, 1) == [Chunk(0, 1, b"start"), Chunk(1, 1, b"events")]

    def test_g9_a_turn_needs_the_owner_and_the_turn_number(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("y")
        before = rig.row("x")
        turn = rig.a.turn_of("x", w.Post(1, message("y")), w.Schedule(2, "job", b""))
        assert rig.b.do(turn) == rig.client.do(turn) == w.FENCED
        assert rig.a.do(rig.a.turn_of("x", w.Post(1, message("y")), after=1)) == w.FENCED
        assert rig.a.do(w.Turn(10**9, 0, 0, None)) == w.FENCED
        assert (rig.row("x"), rig.mail("y"), rig.jobs("x")) == (before, [], [])
        assert rig.a.commit(turn, turn) == [w.OK, w.FENCED]
        assert len(rig.mail("y")) == 1

    def test_unseen_mail_overrides_the_wake(self, rig: Rig) -> None:
        rig.a.spawn("x")
        turn = rig.a.turn_of("x", wake=rig.now + 1000)
        rig.client.do(message("x"))
        rig.a.do(turn)
        assert rig.row("x").wake == rig.now
        rig.a.turn("x")
        assert rig.row("x").wake is None

    def test_taking_removes_exactly_what_was_read(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.spawn("y")
        for id in "xy":
            rig.a.commit(message(id, channel="q:other"), message(id, b"2", b"3\n4\n5", b"6"))
        rig.a.turn("x", taken={INBOX: (3, 2)}, read=2)
        assert [each.payloads() for each in rig.mail("x")] == [[b"4", b"5"], [b"6"]]
        first = rig.a.turn_of("x", taken={INBOX: (4, 1)}, read=1)
        second = rig.a.turn_of("x", taken={INBOX: (5, 0)}, read=1, after=2)
        rig.a.commit(first, second)
        assert rig.store.unread(uid) == {INBOX: 1, "q:other": 1}
        assert (rig.row("x").unread, len(rig.mail("y"))) == (2, 3)

    def test_a_buried_message_is_a_dead_letter(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.do(message("x", b"1\n2"))
        letter = Envelope(INBOX, 1, 1, rig.now, b"1", "c1")
        rig.now += 5
        rig.a.turn("x", w.Bury(letter, b"wrong type"), taken={INBOX: (1, 1)}, read=1)
        assert rig.store.dead_letters(uid, 0, 9) == [DeadRow(letter, b"wrong type", rig.now)]
        assert (rig.row("x").dead, rig.store.dead_letters(uid, 1, 9)) == (1, [])

    def test_g10_keys_are_in_byte_order(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        keys = ["b", "B", "a b", "ab", "😀", "\uffff", "é", "_", "10", "9"]
        rig.a.turn("x", new_base=[KvEntry(key, b"", 1) for key in keys[::2]])
        rig.a.turn("x", changes=[KvEntry(key, b"", 1) for key in keys[1::2]])
        assert [entry.key for entry in rig.store.kv(uid)] == sorted(keys, key=str.encode)

    def test_g10_changes_lie_over_the_base(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        base = entries(a=b"1", b=b"1", c=b"1")
        rig.a.turn("x", new_base=base)
        rig.a.turn("x", changes=entries(a=b"2", b=None, d=b"2"))
        assert rig.store.kv(uid) == entries(a=b"2", c=b"1", d=b"2")
        assert rig.store.kv(uid, base=True) == base
        assert rig.store.kv(uid, start="a", limit=1) == entries(a=b"2")
        assert "b" not in [entry.key for entry in rig.store.kv(uid, start="b")]
        assert rig.store.kv(uid, start="b", limit=1, base=True) == entries(b=b"1")
        rig.a.do(w.Release(uid))
        rig.client.do(message("x"))
        rig.b.poll()
        [claimed] = rig.b.heard(Claimed)
        assert (claimed.kv, [chunk.turn for chunk in claimed.chunks]) == (base, [1, 2])

    def test_settling_merges_the_changes_and_moves_the_base(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.turn("x", new_base=entries(a=b"1", b=b"1", c=b"1"))
        rig.a.turn("x", changes=entries(a=b"2", b=None, d=b"2", e=b"2"))
        rig.a.commit(
            rig.a.turn_of("x", changes=entries(e=b"3", f=b"3", c=None)),
            rig.a.turn_of("x", after=3, new_base=entries(d=None, c=b"4"), changes=entries(a=b"5")),
        )
        assert rig.store.kv(uid, base=True) == entries(a=b"2", c=b"4", e=b"3", f=b"3")
        assert rig.store.kv(uid, start="a", limit=1) == entries(a=b"5")
        assert rig.row("x").base == 4

    def test_g7_continuing_keeps_what_is_unread(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.turn("x", w.Post(1, message("nobody")), stamp=("actor@2", 2), custom_status=b"s")
        rig.client.commit(message("x", b"2\n3\n4"), w.Cancel("x", b"why"))
        read: dict[str, Any] = {"taken": {INBOX: (2, 2)}, "read": 1, "changes": entries(a=b"1")}
        rig.a.turn("x", w.Post(2, message("nobody")), ending=w.Continue(b"next"), **read)
        row = rig.row("x")
        assert (row.incarnation, row.turn, row.base, row.owner) == (2, 3, 3, "a")
        assert (row.route, row.version, row.custom_status, row.wake) == ("actor", 0, b"s", rig.now)
        assert rig.store.journal(uid, 1)[-1] == Chunk(2, 1, b"events")
        assert rig.store.journal(uid, 2) == [Chunk(3, 2, b"next")]
        assert [each.payloads() for each in rig.mail("x")] == [[b"3", b"4"]]
        assert (len(rig.mail("x", CANCEL)), rig.results("x")) == (1, [])
        assert rig.store.kv(uid, base=True) == entries(a=b"1")

    def test_a_late_result_does_not_reach_a_successor(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.b.spawn("y")
        rig.a.turn(
            "x",
            w.Schedule(1, "job", b""),
            w.Post(2, message("y"), ask=True),
            w.Launch(3, w.Spawn("child", "actor", b"start"), child=True),
            claim=1,
        )
        [job] = rig.jobs("x")
        rig.a.turn("x", ending=w.Continue(b"next"))
        assert rig.a.do(w.Finish(job.address, job.claim, w.OK, b"")) == w.OK
        rig.b.turn("y", w.Reply(Address(uid, 1, 2).ticket, w.OK, b""))
        rig.client.do(w.Terminate("child", b"end", b""))
        assert (rig.results("x"), rig.jobs("x")) == ([], [])
