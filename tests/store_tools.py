"""Opening stores directly, for the tests of the stores themselves."""

import threading
from concurrent.futures import Future
from contextlib import closing

from perdure.journal.store import StoreOptions
from perdure.plugins import postgres, sqlite
from perdure.testing.conformance.rig import Rig


def open_store(url, **options):
    """A context manager."""
    url, options = str(url), StoreOptions(**options)
    return closing(
        postgres.perdure_open_store(url, options) or sqlite.perdure_open_store(url, options)
    )


def rig_at(url):
    """A context manager."""
    return closing(Rig(lambda _, options: open_store(url, **vars(options)).thing))


def in_thread(function, *args):
    """A Future, whose thread cannot hold up a failing test."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
