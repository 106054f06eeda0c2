"""Running the command, in this process or in its own."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from perdure.cli import main

HERE = Path(__file__).parent
PERDURE = [sys.executable, "-m", "perdure"]


def invoke(*words, input=None):
    words = [str(word) for word in words]
    return CliRunner().invoke(main, words, input=input, catch_exceptions=False)


def text(*words, input=None):
    ran = invoke(*words, input=input)
    assert ran.exit_code == 0, ran.output
    return ran.stdout


def data(command, *words, input=None):
    return json.loads(text(command, "--json", *words, input=input))


def error(*words, input=None, code=None):
    """The one line that it failed with."""
    ran = invoke(*words, input=input)
    assert ran.exit_code in ((code,) if code else (1, 2)), ran.output
    [line] = ran.stderr.splitlines()
    assert line.startswith("Error: ")
    return line


@contextmanager
def process(*words, **options):
    """Its current directory is this one, so it finds the module `shop`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    # A shell's background job ignores Ctrl-C, and would pass that on.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*PERDURE, *map(str, words)], cwd=HERE, **options) as started:
        try:
            yield started
        finally:
            started.kill()


def read_until(stream, words):
    seen = ""
    while words not in seen:
        line = stream.readline()
        assert line, f"it ended without saying {words!r}:\n{seen}"
        seen += line
    return seen
