"""Break the engine and the mailbox one decision at a time, and check that a test notices.

    python tests/mutation/run.py [WORD ...]     # only mutants whose file or name has a WORD

The tests run once on a copy of the package, to learn which functions each one calls. Each mutant is
then a forked process, in which one function has its code replaced. It runs the tests that call that
function, quickest first, until one fails. `equivalent.toml` lists the mutants that no test could
notice, each with the reason.
"""

import gc
import os
import pickle
import resource
import shutil
import signal
import sys
import tempfile
import time
import tomllib
from collections import Counter, defaultdict
from pathlib import Path
from types import FunctionType

import pytest
from mutants import mutants

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDERS = {"actors": "", "journal": "journal", "mailbox": "mailbox", "plugins": "plugins"}
TARGETS = ("engine", "mailbox")
TESTS = ("engine", "mailbox_tests")
LEAST = 90
CAUGHT, SURVIVED, BROKEN = 10, 11, 12  # Exit codes that nothing else gives.
MEMORY = 2 << 30


class Check:
    """A pytest plugin that takes over once the tests are collected."""

    def __init__(self, mutants, scratch):
        self.mutants, self.scratch = mutants, scratch
        self.verdicts = []

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            return None  # pytest reports what it could not collect.
        session.config.pluginmanager.unregister(name="terminalreporter")
        self.items = session.items
        if os.waitstatus_to_exitcode(os.waitpid(_fork(self._survey), 0)[1]) != SURVIVED:
            print("That test fails without any mutant, so none was tried.")
            return True
        self.callers, self.costs = pickle.loads((self.scratch / "survey").read_bytes())
        self.functions = defaultdict(list)
        for function in gc.get_objects():
            if isinstance(function, FunctionType):
                self.functions[_key(function.__code__)].append(function)
        gc.freeze()  # Or each fork would copy every page to collect its garbage.
        self._try_all()
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is not None:
            print(f"{item.nodeid}: {call.excinfo.exconly()}", file=sys.stderr, flush=True)
            os._exit(CAUGHT)

    def _survey(self):
        callers, costs = defaultdict(list), []
        for index in range(len(self.items)):
            called, began = set(), time.process_time()
            sys.settrace(lambda frame, event, arg, add=called.add: add(frame.f_code))
            self._run(index)
            sys.settrace(None)
            costs.append(time.process_time() - began)
            for key in set(map(_key, called)):
                callers[key].append(index)
        (self.scratch / "survey").write_bytes(pickle.dumps((callers, costs)))

    def _try_all(self):
        waiting, running = self.mutants[::-1], {}
        while waiting or running:
            while waiting and len(running) < os.cpu_count():
                mutant = waiting.pop()
                running[_fork(self._try, mutant)] = mutant
            pid, status = os.wait()
            self.verdicts.append((running.pop(pid), os.waitstatus_to_exitcode(status)))

    def _try(self, mutant):
        key = mutant.path, mutant.function
        code = mutant.compile()
        assert self.functions[key], f"{mutant.function} is not loaded"
        for function in self.functions[key]:
            function.__code__ = code
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        for index in sorted(self.callers[key], key=self.costs.__getitem__):
            # Processor time, so that a busy machine cannot pass for an endless loop.
            signal.setitimer(signal.ITIMER_PROF, 1 + 5 * self.costs[index])
            self._run(index)

    def _run(self, index):
        item = self.items[index]
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)


def _key(code):
    return code.co_filename, code.co_qualname


def _fork(function, *args):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        function(*args)
    except KeyboardInterrupt:  # pytest lets it through when a test raises it.
        os._exit(CAUGHT)
    except BaseException as error:
        print(f"the check itself failed: {error!r}", flush=True)
        os._exit(BROKEN)
    os._exit(SURVIVED)


def _copy_project(scratch):
    ignore = shutil.ignore_patterns("__pycache__")
    for folder, place in FOLDERS.items():
        shutil.copytree(ROOT / folder, scratch / "perdure" / place, ignore=ignore)
    for folder in TESTS:
        shutil.copytree(ROOT / "tests" / folder, scratch / "tests" / folder, ignore=ignore)
    shutil.copy(ROOT / "pyproject.toml", scratch)


def _report(verdicts, whole):
    """Print what is wrong, and the counts. Returns whether all is well."""
    listed = tomllib.loads((HERE / "equivalent.toml").read_text())
    survivors = [mutant for mutant, code in verdicts if code == SURVIVED]
    unexplained = [mutant for mutant in survivors if mutant.name not in listed]
    for mutant in unexplained:
        print(f"SURVIVED {Path(mutant.path).name}:{mutant.node.lineno} {mutant.name}")
    outdated = sorted(listed.keys() - {mutant.name for mutant in survivors}) if whole else []
    for name in outdated:
        print(f"Caught or gone, so remove it from equivalent.toml: {name}")
    codes = Counter(code for _, code in verdicts)
    caught, endless = codes[CAUGHT], codes[-signal.SIGPROF]
    broken = len(verdicts) - caught - endless - len(survivors)
    print(
        f"{len(verdicts)} mutants: {caught} failed a test, {endless} ran out of time, "
        f"{len(survivors) - len(unexplained)} are listed as equivalent, "
        f"{len(unexplained)} survived, {broken} could not be tried"
    )
    return not unexplained and not broken and caught >= (LEAST if whole else 1)


def main(words):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        _copy_project(scratch)
        sys.path.insert(0, str(scratch))
        paths = [p for name in TARGETS for p in sorted((scratch / "perdure" / name).glob("*.py"))]
        chosen = [
            mutant
            for path in paths
            for mutant in mutants(path)
            if not words or any(word in f"{path.name} {mutant.name}" for word in words)
        ]
        check = Check(chosen, scratch)
        os.chdir(scratch)
        pytest.main(["-sqq", "-p", "no:cacheprovider", "--timeout=0"], [check])
        os.chdir(ROOT)
        return 0 if _report(check.verdicts, whole=not words) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
