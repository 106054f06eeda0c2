"""Priorities, turns, limits, timeouts and large values."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Final

from perdure.journal import large
from perdure.journal import writes as w
from perdure.journal.notices import Claimed
from perdure.journal.rows import Holdup, Job
from perdure.journal.time import SECOND
from perdure.mailbox.envelope import CANCEL, ENDING, Envelope
from perdure.testing.conformance.endings import call
from perdure.testing.conformance.rig import INBOX, Party, Rig, message

ONE_ACTOR: Final = {"actor": w.Quota("actor", 1, None)}
VALUE: Final = b"v" * large.LARGE


def admitted(worker: Party, **fields: Any) -> list[str]:
    """The ids that a poll claims, by default under a limit of one."""
    worker.poll(**{"actor_quotas": ONE_ACTOR, **fields})
    return [claimed.actor.id for claimed in worker.heard(Claimed)]


def queue(rig: Rig, groups: str, priority: int | None = None) -> None:
    """A job for each letter, in the group of that name."""
    rig.a.spawn(groups)
    jobs = [w.Schedule(op, "job", b"", None, each, priority) for op, each in enumerate(groups, 1)]
    rig.a.turn(groups, *jobs)


def claimed_groups(worker: Party, quota: w.Quota | None, **fields: Any) -> str:
    jobs = worker.claim_jobs(job_routes={"job": quota}, **fields)
    return "".join(sorted(job.group_name for job in jobs))


def contents(rows: Iterable[Envelope | Job]) -> list[object]:
    """Their bodies, less the names in a frame, which a store may replace."""
    found: list[object] = []
    for row in rows:
        if row.body.startswith(large.FRAMED):
            rest, named = large.unframe(row.body)
            found.append((rest, [value for _, value in named]))
        else:
            found.append(row.body)
    return found


class Flow:
    def test_a_higher_priority_is_claimed_first(self, rig: Rig) -> None:
        for group, priority in (("a", 0), ("b", -1), ("c", 7)):
            queue(rig, group * 2, priority)
            rig.client.spawn(group, priority=priority)
        assert [claimed_groups(rig.b, None, jobs=3) for _ in range(2)] == ["acc", "abb"]
        order = [admitted(rig.b, actors=1, actor_quotas={}) for _ in range(3)]
        assert order == [["c"], ["a"], ["b"]]

    def test_groups_take_turns_from_one_poll_to_the_next(self, rig: Rig) -> None:
        queue(rig, "aaaaabbc")
        turns: dict[object, Any] = {}
        order = [claimed_groups(rig.a, None, jobs=1, turns=turns) for _ in range(8)]
        assert [sorted(order[:3]), sorted(order[3:5])] == [[*"abc"], [*"ab"]]
        assert order[5:] == [*"aaa"]

    def test_work_inherits_what_it_does_not_set(self, rig: Rig) -> None:
        rig.a.spawn("x", group="g", priority=2)
        moved = w.Launch(4, w.Spawn("moved", "actor", b"", group="h"), child=False)
        jobs = w.Schedule(1, "job", b""), w.Schedule(2, "job", b"", priority=0)
        rig.a.turn("x", *jobs, call(3, "child"), moved)
        assert [(job.group_name, job.priority) for job in rig.jobs("x")] == [("g", 2), ("g", 0)]
        rows = rig.row("child"), rig.row("moved")
        assert [(row.group_name, row.priority) for row in rows] == [("g", 2), ("h", 2)]

    def test_a_groups_concurrency_holds_across_workers_and_their_deaths(self, rig: Rig) -> None:
        quota = w.Quota("job", None, None, 2)
        queue(rig, "a" * 200 + "b")
        assert claimed_groups(rig.a, quota) == "aab"
        assert claimed_groups(rig.b, quota) == ""
        assert rig.b.due is None
        holdups = rig.store.holdups([("job", "a", False), ("job", "b", False)])
        assert holdups == [Holdup("job", "group_concurrency", 2, "a")]
        rig.outlive(rig.b)
        jobs = rig.b.claim_jobs(job_routes={"job": quota})
        assert Counter(job.group_name for job in jobs) == {"a": 2, "b": 1}
        first = next(job for job in jobs if job.group_name == "a")
        rig.b.do(w.Finish(first.address, first.claim, w.OK, b""))
        assert rig.b.receipt.due == rig.now
        assert claimed_groups(rig.b, quota) == "a"

    def test_a_groups_rate_holds_across_workers(self, rig: Rig) -> None:
        quota = w.Quota("job", None, None, None, 1)
        queue(rig, "aaab")
        assert claimed_groups(rig.a, quota) == "ab"
        rig.now += SECOND - 1
        assert claimed_groups(rig.b, quota) == ""
        assert rig.b.due == rig.now + 1
        rig.now += 5 * SECOND
        assert claimed_groups(rig.b, quota) == "a"

    def test_an_actor_keeps_its_place_until_it_ends(self, rig: Rig) -> None:
        rig.client.spawn("x")
        rig.client.spawn("y", send=message("y"))
        assert [admitted(rig.a), admitted(rig.b)] == [["x"], []]
        rig.a.turn("x", ending=w.Continue(b"next"))
        rig.a.end("x", "stalled")
        assert admitted(rig.b) == []
        assert rig.store.holdups([("actor", "", True)]) == [Holdup("actor", "concurrency", 1, None)]
        rig.client.do(w.Resume("x"))
        assert admitted(rig.a) == ["x"]
        rig.outlive(rig.b)
        assert admitted(rig.b) == ["x"]
        rig.client.do(w.Terminate("x", b"end", b""))
        assert rig.client.receipt.due == rig.now
        assert admitted(rig.b) == ["y"]
        assert len(rig.mail("y")) == 1

    def test_a_freed_place_is_reported_by_a_commit_that_searches_for_jobs(self, rig: Rig) -> None:
        rig.a.spawn("busy", "parent")
        rig.client.spawn("x")
        rig.client.spawn("y")
        assert admitted(rig.a) == ["x"]
        schedule = rig.a.turn_of("busy", w.Schedule(1, "job", b""))
        rig.a.claiming(schedule, rig.a.turn_of("x", ending=w.End("completed", b"")), jobs=0)
        assert rig.a.receipt.due == rig.now

    def test_a_called_namesake_and_a_cancelled_actor_need_no_place(self, rig: Rig) -> None:
        rig.client.spawn("x")
        assert admitted(rig.a) == ["x"]
        spawned = w.Launch(2, w.Spawn("spawned", "actor", b""), child=False)
        rig.a.do(rig.a.turn_of("x", call(1, "called"), spawned))
        assert admitted(rig.b) == ["called"]
        rig.client.do(w.Cancel("spawned", b""))
        assert admitted(rig.b) == ["spawned"]
        assert [rig.row(id).is_admitted for id in ("called", "spawned")] == [True, False]

    def test_a_timeout_runs_from_the_first_claim_and_cancels_once(self, rig: Rig) -> None:
        rig.client.spawn("x", timeout=SECOND)
        rig.now += 5 * SECOND
        assert rig.a.poll() == rig.now + SECOND
        rig.a.turn("x", ending=w.Continue(b"next"))
        for wait, cancels in ((SECOND - 1, 0), (1, 1), (SECOND, 1)):
            rig.now += wait
            rig.b.poll()
            assert len(rig.mail("x", CANCEL)) == cancels

    def test_an_actor_awaits_and_cancels_others(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.b.spawn("y")
        waits = w.AwaitEnd(1, "y"), w.AwaitEnd(2, "y"), w.AwaitEnd(3, "nobody")
        rig.a.turn("x", *waits, w.CancelOther(4, w.Cancel("y", b"why")))
        rig.a.turn("x", w.DropAsk(2, "y", ENDING, ""))
        assert [each.body for each in rig.mail("y", CANCEL)] == [b"why"]
        rig.b.end("y")
        rig.a.turn("x", w.AwaitEnd(5, "y"), w.CancelOther(6, w.Cancel("y", b"")))
        assert rig.results("x") == [
            (3, w.NOT_FOUND, b""),
            (4, w.OK, b""),
            (1, w.OK, b"result"),
            (5, w.OK, b"result"),
            (6, w.ENDED, b""),
        ]

    def test_large_bodies_come_back_exactly(self, rig: Rig) -> None:
        plain = b"a\n" + VALUE + b"\x1f" + VALUE + b"!\tb"
        framed = large.frame(b"rest", [("name", VALUE)])
        expected = [plain, (b"rest", [VALUE])]
        uid = rig.a.spawn("x")
        rig.client.do(w.Send("x", INBOX, [(1, plain), (1, framed)]))
        jobs = w.Schedule(1, "job", plain), w.Schedule(2, "job", framed)
        rig.a.turn("x", *jobs, chunk=plain)
        assert contents(rig.mail("x")) == expected
        assert contents(rig.a.do(w.Fetch(uid, INBOX, 0, 9, 10**6))) == expected
        assert contents(rig.b.claim_jobs()) == expected
        chunk = rig.store.journal(uid, 1)[-1]
        assert large.join(chunk.body, chunk.values) == plain
        rig.a.end("x")
        rig.client.spawn("y")
        assert rig.client.commit(w.Redrive("x", to="y"), w.Delete("x")) == [2, [uid]]
        assert contents(rig.mail("y")) == expected

    def test_a_claim_and_a_fetch_are_bounded_in_bytes(self, rig: Rig) -> None:
        uid = rig.a.spawn("x", send=message("x", *[VALUE] * 5))
        rig.a.turn("x", *(w.Schedule(op, "job", VALUE) for op in range(1, 6)))
        assert len(rig.a.do(w.Fetch(uid, INBOX, 0, 9, len(VALUE) * 3 // 2))) == 2
        counts = [len(rig.b.claim_jobs(job_bytes=size)) for size in (1, 2 * len(VALUE))]
        assert counts == [1, 2]
        rig.client.commit(*(w.Spawn(id, "actor", VALUE) for id in "abc"))
        assert len(admitted(rig.b, actor_quotas={}, actor_bytes=len(VALUE) + 1)) == 2

    def test_the_first_secret_stays(self, rig: Rig) -> None:
        assert [rig.client.do(w.Secret(b"first")), rig.a.do(w.Secret(b"second"))] == [b"first"] * 2
