"""Plant each fault of `planted.toml`, and check that the simulation alone catches it.

    python tests/mutation/planted.py [WORD ...]     # only faults whose file or name has a WORD

Each fault is tried in a forked process, which imports perdure with that one file's text changed.
"""

import logging
import os
import re
import signal
import sys
import tomllib
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

from forks import BROKEN, CAUGHT, SURVIVED, in_forks

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SECONDS = 120  # Of real time for one seed, after which the fault counts as not tried.
ENDLESS = 8  # Seconds of processor time for one seed. A runtime that spins stops virtual time.
# A failure of this kind shows that the new text no longer fits the code around it.
MISFIT = re.compile(r"\b(NameError|UnboundLocalError|AttributeError|TypeError)[:(].*")


def places(old, source):
    return list(re.finditer(r"\s+".join(map(re.escape, re.split(r"\s+", old))), source))


def planted_in(file, old, new):
    """The file's text with the fault in it."""
    source = ""
    with suppress(FileNotFoundError):
        source = (ROOT / file).read_text()
    if len(found := places(old, source)) != 1:
        sources = (path for top in ("actors", "plugins") for path in (ROOT / top).rglob("*.py"))
        holders = [str(p.relative_to(ROOT)) for p in sources if places(old, p.read_text())]
        raise LookupError(f"its old text is in {file} {len(found)} times. It is in {holders}")
    return source[: found[0].start()] + new + source[found[0].end() :]


def plant(file, old, new):
    """Have the file imported with the fault in it."""
    source, get_code = planted_in(file, old, new), SourceFileLoader.get_code

    def get_faulty_code(loader, name):
        if os.path.samefile(loader.path, ROOT / file):
            return compile(source, loader.path, "exec", dont_inherit=True)
        return get_code(loader, name)

    SourceFileLoader.get_code = get_faulty_code


def attempt(fault):
    """Without a fault, it shows that the seeds pass."""
    name, change = fault
    logging.disable()
    if change:
        plant(*change)
    from simulation.runner import SEEDS, simulate

    for seed in SEEDS:
        signal.setitimer(signal.ITIMER_REAL, SECONDS)
        signal.setitimer(signal.ITIMER_PROF, ENDLESS)
        try:
            simulate(seed)
        except BaseException as error:
            misfit = MISFIT.search("".join(traceback.format_exception(error)))
            reason = (
                misfit[0] if misfit else (str(error).splitlines()[1:] or [repr(error)])[0][:100]
            )
            print(f"{name}: seed {seed}: {reason}", flush=True)
            return BROKEN if misfit else CAUGHT
    return SURVIVED


def main(words):
    sys.path.insert(0, str(HERE.parent))
    table = tomllib.loads((HERE / "planted.toml").read_text())
    faults = [
        (name, change)
        for name, change in table.items()
        if not words or any(word in f"{change[0]} {name}" for word in words)
    ]
    if not words and any(code != SURVIVED for _, code in in_forks(attempt, [("no fault", None)])):
        print("The simulation fails without any fault, so none was planted.")
        return 1
    codes = {name: code for (name, _), code in in_forks(attempt, faults)}
    for name in (name for name, code in codes.items() if code == -signal.SIGPROF):
        print(f"{name}: a seed never ended")
        codes[name] = CAUGHT
    wrong = [(name, code) for name, code in codes.items() if code != CAUGHT]
    for name, code in wrong:
        print(f"{'MISSED' if code == SURVIVED else 'COULD NOT BE TRIED'}: {name}")
    print(f"{len(faults)} planted faults: the simulation caught {len(faults) - len(wrong)}")
    return 0 if faults and not wrong else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
