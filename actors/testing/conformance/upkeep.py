"""Listing, deleting, pruning, copying and closing."""

from collections.abc import Iterator
from typing import Any

import pytest

from perdure.journal import writes as w
from perdure.journal.errors import StoreError
from perdure.journal.notices import Claimed, JobStopped
from perdure.journal.rows import Filter, KvEntry, Stats
from perdure.journal.store import Table
from perdure.testing.conformance.endings import call
from perdure.testing.conformance.rig import Party, Rig, message


def ids(rig: Rig, **filter: Any) -> list[str]:
    return [row.id for row in rig.store.actors(Filter(**filter))]


def populate(rig: Rig) -> None:
    """Leaves something in every part of a store."""
    for id in ("x", "stalled", "failed", "deleted"):
        rig.a.spawn(id, send=message(id, b"1\n2", key="k", ticket="c1"))
    rig.a.turn("x", w.Schedule(1, "job", b"body", "key"), new_base=[KvEntry("a", b"1", 1)])
    rig.a.turn("x", call(2, "child"), changes=[KvEntry("a", None, 2), KvEntry("b", b"2", 2)])
    rig.a.end("stalled", "stalled")
    rig.a.end("failed", "failed")
    rig.a.end("deleted")
    rig.client.commit(w.Delete("deleted"), w.Terminate("child", b"end", b""), w.Delete("child"))


class Upkeep:
    def test_actors_list_in_byte_order_by_prefix_and_page(self, rig: Rig) -> None:
        top = "\U0010ffff"
        names = ["a", "B", "a%", "a_", "ab", "b"]
        names += ["a😀", "a\uffff", f"a{top}", top, "\ud7ff", "\ue000"]
        rig.client.commit(*(w.Spawn(id, "actor", b"") for id in names))
        names.sort(key=str.encode)
        for prefix in ("", "a", "a%", "a_", "A", f"a{top}", top, "\ud7ff"):
            for after in ("", "a", "ab"):
                matches = [id for id in names if id.startswith(prefix) and id > after]
                assert ids(rig, prefix=prefix, after=after) == matches
        assert ids(rig, after="a", limit=2) == ["a%", "a_"]

    def test_every_field_of_a_filter_must_match(self, rig: Rig) -> None:
        uid = rig.a.spawn("x", "parent")
        rig.a.turn("x", *(call(op, id) for op, id in enumerate("abcd")), stamp=("parent@3", 3))
        rig.a.end("a", "failed")
        rig.a.end("b", "stalled")
        rig.now += 5
        rig.a.turn("c", ending=w.Continue(b"next"))
        assert ids(rig, name="parent") == ids(rig, version=3) == ["x"]
        assert ids(rig, statuses=("running", "failed"), limit=2) == ["a", "c"]
        assert ids(rig, parent=uid, statuses=("running",)) == ["c", "d"]
        assert ids(rig, ids=["x", "b", "nobody", "x"]) == ["b", "x"]
        assert ids(rig, ids=["x", "b", "a"], statuses=("stalled", "failed"), after="a") == ["b"]
        assert ids(rig, updated_before=rig.now, name="actor") == ["a", "b", "d"]
        assert ids(rig, prunable=True) == ["a", "c"]
        assert ids(rig, ids=[]) == ids(rig, statuses=()) == []

    def test_stats(self, rig: Rig) -> None:
        populate(rig)
        actors = {"running": 1, "stalled": 1, "completed": 0, "failed": 1, "cancelled": 0}
        assert rig.store.stats() == Stats(actors, 4, 2, 1, 1)

    def test_delete_takes_a_whole_ended_family(self, rig: Rig) -> None:
        uid = rig.a.spawn("x", send=message("x", key="k", ticket="c1"))
        detached = w.Launch(2, w.Spawn("free", "actor", b"start"), child=False)
        rig.a.turn("x", call(1, "child"), detached, changes=[KvEntry("a", b"1", 1)])
        rig.a.turn("child", call(1, "grandchild"))
        for id in ("x", "child", "grandchild"):
            assert rig.client.do(w.Delete("x")) == w.RUNNING
            rig.a.end(id)
        for missing in (w.Delete("nobody"), w.Delete("x", uid=uid + 1)):
            assert rig.client.do(missing) == w.NOT_FOUND
        family = [rig.row(id).uid for id in ("x", "child", "grandchild")]
        assert rig.client.do(w.Delete("x", dry_run=True)) == family
        assert len(ids(rig)) == 4
        assert len(rig.client.do(w.Delete("x", uid=uid))) == 3
        assert ids(rig) == ["free"]
        assert (rig.store.journal(uid, 1), rig.store.kv(uid)) == ([], [])
        assert (rig.store.dead_letters(uid, 0, 9), rig.store.replies([("x", "c1")])) == ([], [])

    def test_delete_many_takes_each_family_that_has_ended(self, rig: Rig) -> None:
        for root in ("done", "busy"):
            rig.a.spawn(root)
            rig.a.turn(root, call(1, f"{root}/1"), call(2, f"{root}/2"))
            rig.a.turn(f"{root}/1", call(1, f"{root}/1/1"))
        uids = {id: rig.row(id).uid for id in ids(rig)}
        for id in sorted(uids.keys() - {"busy/1/1"}, reverse=True):
            rig.a.end(id)
        named = [uids[id] for id in ("done/1", "done", "busy", "busy/1/1", "busy/2")] + [2**40]
        gone = sorted(uids[id] for id in ("done", "done/1", "done/1/1", "done/2", "busy/2"))
        assert sorted(rig.client.do(w.DeleteMany(named, dry_run=True))) == gone
        assert len(ids(rig)) == 8
        assert sorted(rig.client.do(w.DeleteMany(named))) == gone
        assert ids(rig) == ["busy", "busy/1", "busy/1/1"]

    def test_short_journals_are_whole_or_left_out(self, rig: Rig) -> None:
        spans = []
        for id, turns, chunk in [("a", 2, b"a"), ("b", 1, b"b"), ("c", 99, b"c"), ("d", 1, b"")]:
            uid = rig.a.spawn(id)
            for _ in range(turns):
                rig.a.turn(id, chunk=chunk or b"d" * 100_000)
            spans.append((uid, 1, 1, turns))
        whole = [rig.store.journal(*span) for span in spans]
        assert rig.store.short_journals(spans) == [*whole[:2], [], []]
        assert rig.store.short_journals([]) == []

    def test_expire_spares_the_live_and_those_with_dead_letters_or_children(self, rig: Rig) -> None:
        uids = [rig.a.spawn(id) for id in ("done", "live", "parent")]
        uids.append(rig.a.spawn("unread", send=message("unread")))
        rig.a.turn("parent", w.Launch(1, w.Spawn("child", "actor", b"0"), child=True))
        for id in ("done", "child", "parent", "unread"):
            rig.a.end(id)
        assert rig.client.do(w.Expire([*uids, uids[0], max(uids) + 99])) == 1
        assert ids(rig) == ["child", "live", "parent", "unread"]
        assert rig.store.journal(uids[0], 1) == []
        assert rig.client.commit(w.Expire([rig.row("child").uid]), w.Expire(uids)) == [1, 1]

    def test_a_namesake_inherits_nothing(self, rig: Rig) -> None:
        uid = rig.a.spawn("x", send=message("x", key="k"))
        rig.a.turn("x", w.Schedule(1, "job", b""), claim=1)
        [job] = rig.jobs("x")
        rig.client.commit(w.Terminate("x", b"end", b""), w.Delete("x"))
        assert rig.b.spawn("x") != uid
        rig.a.poll()
        assert rig.a.heard(JobStopped) == [JobStopped(job.address)]
        rig.a.do(w.Finish(job.address, job.claim, w.OK, b""))
        assert (rig.client.do(message("x", key="k")), rig.results("x")) == (w.OK, [])

    def test_prune_removes_whole_ended_incarnations(self, rig: Rig) -> None:
        uid, ended = rig.a.spawn("x"), []
        for _ in range(5):  # Each incarnation has two chunks.
            rig.now += 10
            rig.a.turn("x", ending=w.Continue(b"next"))
            ended.append(rig.now)

        def kept() -> list[int]:
            return [number for number in range(1, 7) if rig.store.journal(uid, number)]

        assert rig.client.commit(w.Prune(uid, ended[0]), w.Prune(10**9, rig.now)) == [0, 0]
        assert (rig.client.do(w.Prune(uid, rig.now + 1, dry_run=True)), len(kept())) == (10, 6)
        assert (rig.client.do(w.Prune(uid, ended[1])), kept()) == (2, [2, 3, 4, 5, 6])
        assert (rig.client.do(w.Prune(uid, rig.now + 1, limit=2)), kept()) == (4, [4, 5, 6])
        assert ids(rig, prunable=True) == ["x"]
        assert (rig.client.do(w.Prune(uid, rig.now + 1)), kept()) == (4, [6])
        assert ids(rig, prunable=True) == []

    def test_prune_removes_what_precedes_the_base_but_not_the_arguments(self, rig: Rig) -> None:
        uid, times = rig.a.spawn("x"), [rig.now]
        for turn in range(1, 9):  # Chunk 2 has the arguments, and replay begins at chunk 7.
            rig.now += 10
            rig.a.turn("x", new_base=[] if turn < 8 else None, keeps_arguments=turn != 2)
            times.append(rig.now)

        def prune(before: int, limit: int = 99, dry_run: bool = False) -> tuple[int, list[int]]:
            removed = rig.client.do(w.Prune(uid, before, limit, dry_run))
            assert rig.store.check() == []
            return removed, [chunk.turn for chunk in rig.store.journal(uid, 1)]

        assert prune(rig.now + 1, dry_run=True) == (6, [*range(9)])
        assert prune(times[1]) == (1, [*range(1, 9)])
        assert prune(rig.now + 1, limit=2) == (2, [2, 4, 5, 6, 7, 8])
        assert prune(rig.now + 1, limit=1) == (1, [2, 5, 6, 7, 8])
        assert ids(rig, prunable=True) == ["x"]
        assert prune(rig.now + 1) == (2, [2, 7, 8])
        assert (prune(rig.now + 1), ids(rig, prunable=True)) == ((0, [2, 7, 8]), [])
        rig.a.turn("x", new_base=[], keeps_arguments=False)
        assert prune(times[7]) == (1, [7, 8, 9])
        rig.a.turn("x", new_base=[], keeps_arguments=True)
        rig.a.turn("x", new_base=[], keeps_arguments=True)
        assert prune(rig.now + 1) == (3, [9, 11])
        rig.a.turn("x", ending=w.Continue(b"next"))
        assert prune(rig.now) == (0, [9, 11, 12])
        assert prune(rig.now + 1) == (3, [])

    def test_a_copy_is_equal_and_carries_on(self, rig: Rig) -> None:
        populate(rig)
        newest = rig.a.spawn("newest")
        rig.client.commit(w.Terminate("newest", b"end", b""), w.Delete("newest"))
        with pytest.raises(StoreError):
            list(rig.store.dump())
        rig.a.do(w.Reset([], leave=True))
        copy = Party(rig.open("copy"), "c")
        copy.store.load(rig.store.dump())
        assert list(copy.store.dump()) == list(rig.store.dump())
        assert copy.store.actors(Filter()) == rig.store.actors(Filter())
        copy.join()
        copy.poll()
        assert sorted(claim.actor.id for claim in copy.heard(Claimed)) == ["stalled", "x"]
        assert copy.do(message("x", key="k")) == w.DUPLICATE
        assert copy.spawn("new") > newest
        assert copy.store.check() == []

    def test_a_load_is_all_or_nothing_into_an_empty_store(self, rig: Rig) -> None:
        def broken_off() -> Iterator[Table]:
            yield from rig.store.dump()
            raise KeyError

        rig.client.spawn("x")
        copy = rig.open("copy")
        with pytest.raises(KeyError):
            copy.load(broken_off())
        assert copy.actors(Filter()) == []
        copy.commit(None, [w.Spawn("y", "actor", b"")])
        with pytest.raises(StoreError):
            copy.load(rig.store.dump())
        assert [row.id for row in copy.actors(Filter())] == ["y"]

    def test_a_failed_commit_leaves_no_trace(self, rig: Rig) -> None:
        rig.a.spawn("x")
        before = rig.row("x")
        with pytest.raises(StoreError) as caught:
            rig.a.commit(message("x", key="k"), rig.a.turn_of("x", wake=2**64, seen=1))
        assert (caught.value.uncertain, rig.row("x")) == (False, before)
        assert rig.a.commit(message("x", key="k"), rig.a.turn_of("x")) == [w.OK, w.OK]
        assert rig.row("x").last == 1

    def test_a_closed_store_raises_store_errors(self, rig: Rig) -> None:
        store = rig.open("closed")
        store.close()
        with pytest.raises(StoreError):
            store.commit(None, [w.Spawn("x", "actor", b"")])
        with pytest.raises(StoreError):
            store.actors(Filter())
