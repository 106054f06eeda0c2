"""Running the tests against each mutant.

The tests run once, to learn which code each one reaches. Each mutant is then a forked process, in
which one function has its code replaced. It runs the tests that reach it until one fails.
"""

import gc
import os
import pickle
import resource
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from types import FunctionType

import pytest
from forks import CAUGHT, SURVIVED, in_forks

MEMORY = 2 << 30
SURVEYS = 4  # The tests are surveyed in so many parts.


class Trial:
    """A pytest plugin that takes over once the tests are collected."""

    def __init__(self, suite, mutants, scratch):
        self.suite, self.mutants, self.scratch = suite, mutants, scratch
        self.paths = {mutant.path for mutant in mutants}
        self.reaching = defaultdict(set)  # Tests, by file and by function or line.
        self.costs = {}  # Seconds, by test.
        self.verdicts = []

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            return None  # pytest reports what it could not collect.
        session.config.pluginmanager.unregister(name="terminalreporter")
        self.items = _in_process_and_once(session.items)
        parts = [self.scratch / f"survey-{part}" for part in range(SURVEYS)]
        if {code for _, code in in_forks(self._survey, [*enumerate(parts)])} != {SURVIVED}:
            print("That test fails without any mutant, so none was tried.")
            return True
        for part in parts:
            for index, cost, places in pickle.loads(part.read_bytes()):
                self.costs[index] = cost
                for place in places:
                    self.reaching[place].add(index)
        self.functions = defaultdict(list)
        for function in gc.get_objects():
            if isinstance(function, FunctionType):
                self.functions[_key(function.__code__)].append(function)
        gc.freeze()  # Or each fork would copy every page to collect its garbage.
        self.verdicts = list(in_forks(self._try, self.mutants))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is not None:
            print(f"{item.nodeid}: {call.excinfo.exconly()}", file=sys.stderr, flush=True)
            os._exit(CAUGHT)

    def _survey(self, part):
        first, file = part
        found, places = [], set()

        def on_line(frame, event, arg):
            places.add((frame.f_code.co_filename, frame.f_lineno))
            return on_line

        def on_call(frame, event, arg):
            if frame.f_code.co_filename in self.paths:
                places.add(_key(frame.f_code))
                return None if self.suite.strict else on_line

        # An engine test never waits, and a busy machine must not change the order of those.
        clock = _processor_time if self.suite.strict else time.monotonic
        threading.settrace(on_call)
        for index in range(first, len(self.items), SURVEYS):
            began = clock()
            sys.settrace(on_call)
            self._run(index)
            sys.settrace(None)
            found.append((index, clock() - began, set(places)))
            places.clear()
        file.write_bytes(pickle.dumps(found))
        return SURVIVED

    def _tests_for(self, mutant):
        """The tests that reach it, quickest first.

        Under a time limit each folder of tests gets an equal share, which it spends first on tests
        that take different routes through the function.
        """
        if self.suite.strict:
            return sorted(self.reaching[mutant.path, mutant.function], key=self.costs.get)
        lines = range(mutant.node.lineno, mutant.node.end_lineno + 1)
        tests = set().union(*(self.reaching[mutant.path, line] for line in lines))
        inside = range(mutant.definition.lineno, mutant.definition.end_lineno + 1)
        trodden, rank = Counter(), {}
        for index in sorted(tests, key=self.costs.get):
            route = frozenset(line for line in inside if index in self.reaching[mutant.path, line])
            rank[index] = trodden[self._folder(index), route]
            trodden[self._folder(index), route] += 1
        spent, done_by = Counter(), {}
        for index in sorted(rank, key=rank.get):
            spent[self._folder(index)] += self.costs[index]
            done_by[index] = spent[self._folder(index)]
        return sorted(tests, key=done_by.get)

    def _folder(self, index):
        return self.items[index].path.parent

    def _try(self, mutant):
        if not (tests := self._tests_for(mutant)):
            return SURVIVED
        functions, code = self.functions[mutant.path, mutant.function], mutant.compile()
        assert functions, f"{mutant.function} is not loaded"
        for function in functions:
            function.__code__ = code
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        began = time.monotonic()
        for index in tests:
            # Processor time, so that a busy machine cannot pass for an endless loop.
            signal.setitimer(signal.ITIMER_PROF, 1 + 5 * self.costs[index])
            if not self.suite.strict:  # A broken runtime can also wait for ever.
                signal.setitimer(signal.ITIMER_REAL, 2 + 5 * self.costs[index])
            self._run(index)
            if time.monotonic() - began > self.suite.seconds:
                break
        return SURVIVED

    def _run(self, index):
        item = self.items[index]
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)


def _in_process_and_once(items):
    """Leave out tests that need another process, and those on trio that also run on asyncio."""
    ids = {item.nodeid for item in items}
    return [
        item
        for item in items
        if "postgres" not in item.nodeid.lower()
        and not {"forker", "postgres_server"} & set(item.fixturenames)
        and not ("trio" in item.nodeid and item.nodeid.replace("trio", "asyncio") in ids)
    ]


def _processor_time():
    """With that of child processes, so that a test which starts some is tried last."""
    return time.process_time() + os.times().children_user


def _key(code):
    return code.co_filename, code.co_qualname
