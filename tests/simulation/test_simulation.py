"""The real runtime under seeded faults. To repeat a failure, call `simulate(seed)`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from simulation.runner import reached_by, simulate
from simulation.storm import FAULTS

import perdure
from perdure.testing import ScenarioFailed

SLICE = range(1, 37)
MANY = range(1000, 2000)

# What the seeds must reach, or they prove little. The slice is held to the first set only.
UNCOMMON = {
    *(f"{fault} {side} a commit" for fault in FAULTS for side in ("before", "after")),
    *(f"error after: {what}" for what in ("Send", "Poll")),
    *("duplicate Send", "fenced Poll", "Reset that keeps jobs", "suspect job"),
    *("News", "JobStopped", "StopChild", "Bury", "Continue", "checkpoint", "probe"),
    *("result applied at once", "Reschedule", "Release", "signal in time", "signal too late"),
    *("stall", "commit on the loop", "an activity's lease lost"),
    *("Restore", "a reader's items retracted"),
}
RARE = {
    *(
        f"{fault} after: {what}"
        for fault in ("error", "crash")
        for what in ("Continue", "checkpoint", "End", "Reply", "Post", "Schedule", "Finish")
    ),
    "duplicate Progress",
    *("fenced Progress", "Interrupted", "crash after: SaveStep", "crash after: Restore"),
    *("error after: Reset", "error after: Beat", "error after: Reschedule"),
    *("error after: result applied at once", "error after: stall"),
    *(
        "fenced Turn",
        "fenced Beat",
        "fenced Finish",
        "fenced Reschedule",
        "fenced Fetch",
        "fenced Release",
    ),
    *("suspect actor", "poisoned job", "Lost", "error after: Launch", "error after: Fetch"),
}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("CRITICAL", "perdure")


def test_every_actor_finishes_right_once_the_faults_stop():
    assert UNCOMMON - set(reached_by(SLICE)) == set()


@pytest.mark.deep
@pytest.mark.timeout(3600)
def test_every_actor_finishes_right_for_many_more_seeds():
    assert (UNCOMMON | RARE) - set(reached_by(MANY)) == set()


def test_a_failure_names_a_seed_that_repeats_it(monkeypatch):
    send = perdure.Ref.send_many
    monkeypatch.setattr(perdure.Ref, "send_many", lambda ref, *args, key: send(ref, *args))
    with pytest.raises(ScenarioFailed) as first:
        reached_by(SLICE)
    assert f"seed={first.value.seed} " in str(first.value)
    with pytest.raises(ScenarioFailed) as again:
        simulate(first.value.seed)
    assert str(again.value) == str(first.value)


def test_a_seed_gives_the_same_journals_in_another_process():
    code = (
        "from simulation.runner import simulate as run; print([run(n).histories for n in (3, 4)])"
    )
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONHASHSEED": "1234", "PYTHONPATH": str(tests)}
    child = subprocess.run(
        [sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True
    )
    ours = [simulate(seed).histories for seed in (3, 4)]
    assert all(ours)
    assert child.stdout == f"{ours}\n", child.stderr
