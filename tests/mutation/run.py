"""Break the code one decision at a time, and check that a test notices.

In the engine and the mailbox every mutant must be caught, or be listed with a reason in
`equivalent.toml`. Of the runtime, the client and the SQL rules a fixed sample is tried, each mutant
for a limited time, and the share that is caught must reach a floor.
"""

import argparse
import importlib
import math
import os
import shutil
import signal
import sys
import tempfile
import tomllib
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from forks import CAUGHT, SURVIVED, in_forks
from mutants import mutants
from trial import Trial

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDERS = {"actors": "", "journal": "journal", "mailbox": "mailbox", "plugins": "plugins"}
LEAST = 90  # Fewer mutants than this fail a test only if the check itself is broken.
OUT_OF_TIME = (-signal.SIGPROF, -signal.SIGALRM)


@dataclass
class Suite:
    packages: tuple  # Each with its subfolders.
    tests: tuple
    floor: float | None = None  # Without one, no survivor may go unexplained.
    one_in: int = 1  # The sample.
    seconds: float = math.inf  # After which a mutant starts no more tests.

    @property
    def strict(self):
        return self.floor is None


SUITES = {
    "engine": Suite(("engine", "mailbox"), ("engine", "mailbox_tests")),
    "runtime": Suite(
        ("runtime", "client", "plugins/sql"),
        (
            *("stores/test_conformance.py::TestSqlite", "mutation/seeds.py"),
            *("runtime", "testkit", "behaviour", "retention", "activities", "finding"),
        ),
        floor=0.72,
        one_in=8,
        seconds=2.5,
    ),
}


def _copy_project(scratch):
    ignore = shutil.ignore_patterns("__pycache__")
    for folder, place in FOLDERS.items():
        shutil.copytree(ROOT / folder, scratch / "perdure" / place, ignore=ignore)
    for folder in ("tests", "docs"):
        shutil.copytree(ROOT / folder, scratch / folder, ignore=ignore)
    shutil.copy(ROOT / "pyproject.toml", scratch)


def _choose(suite, source, options):
    """The package of each mutant to try. A mutant's name decides whether it is in the sample."""
    for package in suite.packages:
        for path in sorted((source / package).rglob("*.py")):
            module = path.relative_to(source.parent).with_suffix("")
            importlib.import_module(".".join(module.parts).removesuffix(".__init__"))
            for mutant in mutants(path):
                if options.words:
                    wanted = any(word in f"{module}.py {mutant.name}" for word in options.words)
                else:
                    wanted = options.all or zlib.crc32(mutant.name.encode()) % suite.one_in == 0
                if wanted:
                    yield mutant, package


def _report(suite, verdicts, packages, whole):
    """Print the survivors and the counts. Returns whether all is well."""
    listed = tomllib.loads((HERE / "equivalent.toml").read_text()) if suite.strict else {}
    counts = {package: Counter() for package in packages.values()}
    for mutant, code in sorted(verdicts, key=lambda pair: (pair[0].path, pair[0].node.lineno)):
        if code == SURVIVED:
            kind = "are listed as equivalent" if mutant.name in listed else "survived"
        elif code in OUT_OF_TIME:
            kind = "ran out of time"
        else:
            kind = "failed a test" if code == CAUGHT else "could not be tried"
        counts[packages[mutant]][kind] += 1
        if kind in ("survived", "could not be tried"):
            print(f"{kind.upper()} {Path(mutant.path).name}:{mutant.node.lineno} {mutant.name}")
    survivors = {mutant.name for mutant, code in verdicts if code == SURVIVED}
    for name in sorted(listed.keys() - survivors) if whole else ():
        print(f"Caught or gone, so remove it from equivalent.toml: {name}")
    for package, count in counts.items():
        kinds = ", ".join(f"{number} {kind}" for kind, number in count.most_common())
        print(f"{package}: {count.total()} mutants: {kinds}")
    total = sum(counts.values(), Counter())
    if not verdicts or total["could not be tried"] or (whole and total["failed a test"] < LEAST):
        return False
    if suite.strict:
        return not total["survived"]
    share = 1 - total["survived"] / total.total()
    print(f"{share:.1%} were caught, and the floor is {suite.floor:.0%}")
    return share >= suite.floor or not whole


def _check(options, suite):
    """The exit code for one suite. It has a process to itself, as it imports a copy of perdure."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        _copy_project(scratch)
        sys.path.insert(0, str(scratch))
        packages = dict(_choose(suite, scratch / "perdure", options))
        if not packages:
            print(f"No mutant of {', '.join(suite.packages)} was chosen.", flush=True)
            return 0 if options.words else 1
        trial = Trial(suite, list(packages), scratch)
        os.chdir(scratch)
        os.environ["PYTEST_DEBUG_TEMPROOT"] = str(scratch)  # Each fork makes its own folder there.
        arguments = ["-sqq", "-p", "no:cacheprovider", "--timeout=0"]
        pytest.main([*arguments, *(f"tests/{test}" for test in suite.tests)], [trial])
        os.chdir(ROOT)
        well = _report(suite, trial.verdicts, packages, whole=not options.words)
        sys.stdout.flush()
        return 0 if well else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="try the mutants whose file or name has one")
    parser.add_argument("--all", action="store_true", help="try every mutant, not a sample")
    parser.add_argument("--suite", choices=SUITES, help="try only this suite's mutants")
    options = parser.parse_args()
    suites = [suite for name, suite in SUITES.items() if options.suite in (None, name)]
    codes = [code for suite in suites for _, code in in_forks(partial(_check, options), [suite])]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
