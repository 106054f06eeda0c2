"""Trying each broken version of the code in a process of its own."""

import os
import sys

CAUGHT, SURVIVED, BROKEN = 10, 11, 12  # Exit codes that nothing else gives.


def in_forks(attempt, cases):
    """Yield each case with the exit code of `attempt(case)`, running one on each usable core."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    waiting, running = cases[::-1], {}
    while waiting or running:
        while waiting and len(running) < cores:
            case = waiting.pop()
            running[_fork(attempt, case)] = case
        pid, status = os.wait()
        if pid in running:
            yield running.pop(pid), os.waitstatus_to_exitcode(status)


def _fork(attempt, case):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    code = BROKEN
    try:
        code = attempt(case)
    except KeyboardInterrupt:  # pytest lets it through when a test raises it.
        code = CAUGHT
    except BaseException as error:
        print(f"the check itself failed: {error!r}", flush=True)
    finally:
        os._exit(code)
