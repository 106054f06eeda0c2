"""Small programs, times input orders, times turn boundaries, times ways to run, against a model."""

import ast
import multiprocessing
import time
from pathlib import Path
from random import Random

import pytest
from engine import model
from engine.cases import check_interleaved
from engine.programs import check_schedule, modes, programs, random_case, schedules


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
@pytest.mark.timeout(7200)
def test_every_case(capsys):
    assert len({program for program, _ in programs()}) == len(programs())
    began = time.monotonic()
    with multiprocessing.get_context("fork").Pool() as pool:
        count = sum(pool.imap_unordered(check_program, programs()))
    with capsys.disabled():
        took = time.monotonic() - began
        print(f"\n{count:,} distinct cases of {len(programs()):,} programs in {took:.0f} s")
    assert count >= 2_000_000


@pytest.mark.deep
@pytest.mark.timeout(1800)
def test_many_deeper_programs():
    with multiprocessing.get_context("fork").Pool() as pool:
        assert (
            sum(pool.starmap(check_random_cases, [(seed, 500) for seed in range(8, 88)])) > 50_000
        )


def check_program(entry):
    program, inputs = entry
    every, ways = schedules(inputs), modes(program)
    assert len(set(every)) == len(every)
    return sum(check_schedule(program, schedule, ways) for schedule in every)


def check_random_cases(seed, programs):
    random = Random(seed)
    cases = [random_case(random) for _ in range(programs)]
    for program, schedule in cases:
        check_interleaved(program, schedule.inputs, random)
    return sum(check_schedule(program, schedule, modes(program)) for program, schedule in cases)
