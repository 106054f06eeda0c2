"""Which worker searches for work that has no owner, and when."""

import pytest

from perdure.journal.hints import ANY_WORKER, EVERY_WORKER
from perdure.journal.rows import WorkerRow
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


@pytest.mark.parametrize(("cores", "hint"), [(0.5, OTHER), (0.95, NEW)])
def test_a_worker_that_has_kept_a_core_busy_ignores_shifts_for_a_while(cores, hint):
    searches = Searches()
    searches.note_cpu(0.2, 0.2 * cores)
    assert searches.pace(NEW, 0.2, 0.1) == hint
    searches.note_cpu(10, 0.2 * cores)
    searches.pace(False, 10, 0)
    assert searches.pace(NEW, 10.1, 0.1) == OTHER


@pytest.mark.parametrize("count", [2, 3, 7, 50])
def test_one_worker_has_the_shift_at_any_time_and_none_waits_long(count):
    workers = [WorkerRow(f"w{i}", ["a", "b"][:: (-1) ** i], 0, 0) for i in range(count)]
    shifts = [Shift.among(workers, worker.id) for worker in workers]
    for clock in range(10**15, 10**15 + 500_000, 1999):
        [current] = [shift for shift in shifts if not shift.until_start(clock)]
        assert [shift for shift in shifts if shift.until_end(clock)] == [current]
        assert 0 < current.until_end(clock) <= 60_000
        assert current.until_start(clock + current.until_end(clock))
        for shift in shifts:
            assert (wait := shift.until_start(clock)) < 240_000
            assert not shift.until_start(clock + wait)


def test_a_worker_with_other_code_or_tags_always_has_the_shift():
    routes = {"old": ["a"], "new": ["a", "b"], "also new": ["a", "b"]}
    workers = [WorkerRow(id, each, 0, 0) for id, each in routes.items()]
    assert [Shift.among(workers, id).of for id in (*routes, "dismissed")] == [1, 2, 2, 1]
    alone = Shift.among(workers, "old")
    assert not any(alone.until_start(t) or alone.until_end(t) for t in range(0, 10**6, 999))
