"""Small programs, times input orders, times turn boundaries, times ways to run, against a model."""

import ast
import os
from pathlib import Path
from random import Random

import pytest
from engine import model
from engine.cases import check_interleaved
from engine.programs import check_schedule, modes, programs, random_case, schedules

PARTS = 16
MODES = int(os.environ.get("PERDURE_MODES", "2"))  # For each case of the deep run. There are five.


@pytest.fixture(autouse=True)
def replay_at_the_end():
    """Each case replays its own actor, and keeping millions of them would not do."""


@pytest.fixture(autouse=True)
def no_warnings(caplog):
    """Each late signal is logged, and pytest would keep every record."""
    caplog.set_level("ERROR", "perdure")


def test_the_model_shares_no_code_with_the_engine():
    nodes = list(ast.walk(ast.parse(Path(model.__file__).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert imported == {"collections", "dataclasses"}


@pytest.mark.parametrize("part", range(16))
def test_a_slice_of_the_cases(part):
    random, count = Random(part), 0
    for program, inputs in programs()[part::16]:
        for schedule in random.sample(schedules(inputs), 2):
            count += check_schedule(program, schedule, modes(program))
    assert count > 200


@pytest.mark.parametrize("seed", range(8))
def test_deeper_programs(seed):
    assert check_random_cases(seed, 40) > 40


@pytest.mark.deep
@pytest.mark.parametrize("part", range(PARTS))
def test_every_program_under_every_schedule(part):
    assert len({program for program, _ in programs()}) == len(programs())
    random, count = Random(part), 0
    for program, inputs in programs()[part::PARTS]:
        every, ways = schedules(inputs), modes(program)
        assert len(set(every)) == len(every)
        for schedule in every:
            count += check_schedule(program, schedule, random.sample(ways, min(MODES, len(ways))))
    assert count > 20_000


@pytest.mark.deep
@pytest.mark.parametrize("seed", range(8, 28))
def test_many_deeper_programs(seed):
    assert check_random_cases(seed, 1000) > 1250


def check_random_cases(seed, programs):
    random = Random(seed)
    cases = [random_case(random) for _ in range(programs)]
    for program, schedule in cases:
        check_interleaved(program, schedule.inputs, random)
    return sum(check_schedule(program, schedule, modes(program)) for program, schedule in cases)
