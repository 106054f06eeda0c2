"""That the demo can fail. test_packaging.py runs it for real."""

import signal

import pytest
from cli.running import invoke

from perdure.cli import demo


@pytest.mark.parametrize(
    ("kills", "read", "carries", "wrong"),
    [
        (3, [0, 1, 2], [1], None),
        (3, [0, 2], [1], "lost 1"),
        (3, [0, 1, 1, 2], [1], "duplicated 1"),
        (3, [0, 2, 1], [1], "out of order 1"),
        (3, [0, 1, 2, 3], [1], "read 4"),
        (3, [0, 1, 2], [0], "carried 0"),
        (2, [0, 1, 2], [1], "lost 0"),
    ],
)
def test_a_wrong_count_fails_it(monkeypatch, kills, read, carries, wrong):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(demo, "run", lambda _: demo.tally(kills, [0, 1, 2], read, carries))
    ran = invoke("demo")
    assert ran.exit_code == (1 if wrong else 0)
    assert (wrong or "read once and in order") in " ".join(ran.stdout.split())
