"""The order in which a worker runs more ready actors than one round can take."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest

from perdure.journal.time import SECOND
from perdure.runtime.rotation import Rotation

NOW = 100 * SECOND


class Ready:
    name, place = "actor", (0, "", 0)

    def __init__(self, slept, dirty=False):
        self.engine, self.dirty = SimpleNamespace(now=NOW - slept), dirty


@pytest.mark.parametrize(
    ("slept", "has_mail", "is_new", "place"),
    [
        (60 * SECOND, True, False, 1),
        (60 * SECOND, False, True, 1),
        (SECOND // 100, False, False, 1),
        (60 * SECOND, False, False, 50),
    ],
)
def test_only_another_long_timer_queues_behind_a_crowd_of_them(slept, has_mail, is_new, place):
    last = Ready(slept, has_mail)
    ready = OrderedDict.fromkeys([*(Ready(60 * SECOND) for _ in range(50)), last])
    rotation = Rotation(ready, {last} if is_new else ())
    rotation.catch_up(NOW)
    assert [rotation.pop(False) for _ in range(51)].index(last) == place
