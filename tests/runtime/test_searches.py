"""Which worker searches for work that has no owner, and when."""

import pytest

from perdure.journal.hints import ANY_WORKER, EVERY_WORKER
from perdure.journal.rows import WorkerRow
from perdure.runtime.cpu import CpuUse
from perdure.runtime.searches import Searches, Shift

NEW, OTHER = {ANY_WORKER, 7}, {7}


def test_the_hint_of_new_work_is_held_only_while_more_keeps_coming():
    searches = Searches()
    assert [searches.pace(NEW, 0, 0) for _ in range(4)] == [NEW, NEW, OTHER, OTHER]
    assert searches.pace(NEW, 1, 0) == NEW  # It has been held for long enough.
    assert searches.pace(NEW, 1, 0) == OTHER
    assert searches.pace(False, 1, 0) == {ANY_WORKER}
    assert [searches.pace(each, 1, 0) for each in (OTHER, NEW, True)] == [OTHER, NEW, True]


@pytest.mark.parametrize(("nothing", "period"), [(False, 0.5), (frozenset(), 5)])
def test_a_search_makes_up_for_lost_hints(nothing, period):
    searches = Searches()
    times = [period * 0.9, period * 1.1, period * 2, period * 2.2]
    assert [bool(searches.pace(nothing, now, 0)) for now in times] == [False, True, False, True]


def test_hints_before_a_shift_lead_to_one_search_as_it_starts():
    searches = Searches()
    assert searches.pace(NEW, 0, 0.1) == OTHER
    assert not searches.pace(False, 0.05, 0)
    assert searches.pace(NEW, 0.06, 0.04) == OTHER
    assert searches.pace(False, 0.11, 0) == {ANY_WORKER}
    assert not searches.pace(False, 0.3, 0)


@pytest.mark.parametrize("changes", [EVERY_WORKER, True])
def test_work_that_one_worker_may_have_no_room_for_waits_for_no_shift(changes):
    searches = Searches()
    assert searches.pace(NEW, 0, 0.1) == OTHER
    assert searches.pace(changes, 0.01, 0.09) == changes
    assert not searches.pace(False, 0.2, 0)


def after_using(*shares):
    """A tenth of a second at each of these shares of a core."""
    cpu, used = CpuUse(), 0
    for index, share in enumerate((0, *shares)):
        cpu.note(index * 0.101, used := used + share * 0.101)
    return cpu.can_help, cpu.is_saturated


def test_a_worker_helps_only_while_it_is_free_and_has_lately_been_busy():
    assert after_using(*[0.7] * 20, 0) == (False, False)
    assert after_using(1) == (False, False)
    assert after_using(1, 0) == (True, False)
    assert after_using(1, *[0] * 50) == (False, False)


def test_a_worker_is_saturated_only_by_lasting_work():
    assert after_using(8, 0) == (True, False)
    assert after_using(*[1] * 6) == (False, True)
    assert after_using(*[1] * 6, *[0] * 45) == (True, True)
    assert after_using(*[1] * 6, *[0] * 50) == (False, False)


def row(id, routes=("a",), load=0):
    return WorkerRow(id, list(routes), load, 0)


@pytest.mark.parametrize("count", [2, 3, 7, 50])
def test_one_worker_has_the_shift_at_any_time_and_none_waits_long(count):
    workers = [row(f"w{i}", "ab"[:: (-1) ** i]) for i in range(count)]
    shifts = [Shift.among(workers, worker.id) for worker in workers]
    for clock in range(10**15, 10**15 + 500_000, 1999):
        [current] = [shift for shift in shifts if not shift.until_start(clock)]
        assert current.until_start(clock + min(80_000, 240_000 // count))
        for shift in shifts:
            assert (wait := shift.until_start(clock)) < 240_000
            assert not shift.until_start(clock + wait)


@pytest.mark.parametrize(
    ("third", "shifts"),
    [
        (row("z", load=12), 3),
        (row("z", routes=()), 2),  # It is closing.
        (row("z", routes="ab", load=10), 1),  # It has a tag or other code.
        (row("z", load=0), 1),  # It is about to be given actors.
        (row("z", load=20), 1),
    ],
)
def test_there_are_shifts_only_among_like_workers_with_like_loads(third, shifts):
    workers = [row("x", load=10), row("y", load=10), third]
    assert [Shift.among(workers, id).of for id in ("x", "y", "dismissed")] == [shifts, shifts, 1]


def test_a_lone_worker_always_has_the_shift():
    assert not any(Shift().until_start(clock) for clock in range(0, 10**6, 999))
