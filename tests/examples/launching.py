"""Running an example as its docstring says, from a copy in a scratch folder."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

EXAMPLES = Path(__file__).parents[2] / "examples"
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def load(example):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / example)))


@contextmanager
def launch(example, command, folder, *more, **options):
    assert f"    {command}" in (EXAMPLES / example).read_text()
    if not (folder / example).exists():
        shutil.copy(EXAMPLES / example, folder)
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    words = [*shlex.split(command), *more]
    with subprocess.Popen(words, cwd=folder, env=ENVIRONMENT, **options) as process:
        try:
            yield process
        finally:
            process.kill()
