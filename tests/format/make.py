"""Make the fixtures of the newest format: `PYTHONPATH=tests python -P -m format.make`.

Until that format is released, `--again` replaces them.
"""

import logging
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import anyio
from format import filling, filling_2, frozen
from format.frozen_2 import DUMP, SCHEMA, SQLITE
from postgres_server import find_program, postgres

from perdure.journal import failures


async def fill(store, sql, copy):
    clock = frozen.Clock(frozen.MADE)
    with anyio.fail_after(40):
        await filling.fill(store, clock, sql)
        await filling_2.fill(store, clock, copy)


def make_sqlite():
    with tempfile.TemporaryDirectory() as directory:
        path, copy = Path(directory, "store.db"), Path(directory, "copy.db")

        def sql(statement, *params, on=path):
            with closing(sqlite3.connect(on, isolation_level=None)) as db:
                db.execute(statement, params)

        anyio.run(fill, path, sql, lambda: sql("VACUUM INTO ?", str(copy)))
        sql("PRAGMA journal_mode = WAL", on=copy)  # As the store is, and its copy is not.
        shutil.copyfile(copy, SQLITE)


def make_dump():
    with postgres() as server:

        def sql(statement):
            server.sql(f"SET search_path = {SCHEMA}; {statement}")

        def copy():
            options = ["--schema", SCHEMA, "--no-owner", "--no-privileges", "--inserts"]
            command = [find_program("pg_dump"), *options, server.url]
            dump = subprocess.check_output(command, text=True)
            # Comments, psql's commands and session settings vary with the version of PostgreSQL.
            dump = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog.set_config).*\n", "", dump)
            DUMP.write_text(re.sub(r"\n{3,}", "\n\n", dump).strip() + "\n")

        anyio.run(fill, server.store_url(SCHEMA), sql, copy)


def without_directories(error, render=failures._traceback):
    return re.sub(r'File "[^"]*/', 'File "', render(error))


if __name__ == "__main__":
    if (SQLITE.exists() or DUMP.exists()) and sys.argv[1:] != ["--again"]:
        raise SystemExit("This format's fixtures exist, and are frozen. See docs/storage.md.")
    frozen.FIXED = False
    logging.disable()  # Many of the actors are meant to fail.
    with (
        patch.object(failures, "_traceback", without_directories),
        patch("socket.gethostname", lambda: "example"),
    ):
        make_sqlite()
        make_dump()
