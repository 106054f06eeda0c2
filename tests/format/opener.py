"""Processes that open a store, for the tests to kill or to start together."""

import os
import signal
import sys
from itertools import count

import sqlite_utils  # noqa: F401 (so that no child has to import it)
from store_tools import open_store

from perdure.journal.writes import Join
from perdure.plugins.postgres.database import PostgresSession
from perdure.plugins.sql import migrator
from perdure.plugins.sqlite.database import files


def die_before_statement(number):
    numbers, connect, query = count(), files.connect, PostgresSession.query

    def trace(_):
        if next(numbers) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced_connect(*args):
        connection = connect(*args)
        connection.set_trace_callback(trace)
        return connection

    def traced_query(self, sql, *params, **rows):
        self.sync()
        trace(sql)
        return query(self, sql, *params, **rows)

    files.connect, PostgresSession.query = traced_connect, traced_query


def die(store):
    """For each line of input a child gets one statement further. Prints how each ended."""
    for number, _ in enumerate(sys.stdin):
        if not (child := os.fork()):
            die_before_statement(number)
            open_store(store, durability="process")
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def join(store):
    """On a line of input, open the store and stay as a worker. Prints whether it migrated."""
    migrated = []
    migrator.MIGRATIONS = (*migrator.MIGRATIONS, [migrated.append])
    print("ready", flush=True)
    input()
    with open_store(store) as opened:
        opened.commit(str(os.getpid()), [Join([], 60_000_000)])
        print(len(migrated), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    {"die": die, "join": join}[sys.argv[1]](sys.argv[2])
