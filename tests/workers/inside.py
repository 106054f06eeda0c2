"""What runs in a fleet's processes, and how their code talks to the test."""

import json
import logging
import multiprocessing
import os
import signal
import threading
import time
from importlib import import_module
from pathlib import Path

import anyio

import perdure

folder = Path()  # The test's.
name = ""  # This process's.


def here():
    return name


def note(kind, **fields):
    """Tell the test something. The note outlives a SIGKILL, and owes nothing to the store."""
    line = json.dumps({"kind": kind, "by": name, "time": time.monotonic(), **fields})
    with (folder / "notes").open("ab", buffering=0) as notes:
        notes.write(f"{line}\n".encode())


def is_open(gate):
    return (folder / f"gate-{gate}").exists()


async def wait_for(gate):
    while not is_open(gate):
        await anyio.sleep(0.005)


def block_until(gate):
    while not is_open(gate):
        time.sleep(0.005)


class TurnNotes:
    @perdure.hookimpl
    def perdure_committed(self, turns):
        note("turns", actors=[turn.actor_id for turn in turns])


async def work(app, url, options):
    options["plugins"] = [TurnNotes(), *options.get("plugins", ())]
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with app.open(url, **options):
            note("ready")
            await anext(signals)


def main(own_name, test_folder, backend, module, names, url, options):
    """`names` are those of the module's app or async function, and of what prepares for it."""
    global folder, name
    folder, name = test_folder, own_name
    with (folder / f"{name}.log").open("ab") as log:
        os.dup2(log.fileno(), 2)
    logging.basicConfig(level="DEBUG", format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    threading.Thread(target=_die_with_the_test, daemon=True).start()
    target, *preparations = (getattr(import_module(module), each) for each in names)
    for prepare in preparations:
        options |= prepare() or {}
    if isinstance(target, perdure.App):
        anyio.run(work, target, url, options, backend=backend)
    else:
        anyio.run(lambda: target(url, **options), backend=backend)


def _die_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)
