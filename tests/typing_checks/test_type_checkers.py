import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USAGE = Path(__file__).with_name("typed_usage.py")
REJECTED = {
    number
    for number, line in enumerate(USAGE.read_text().splitlines(), 1)
    if line.endswith("  # rejected")
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The package as it is installed, which no checker can work out from the repository."""
    folder = tmp_path_factory.mktemp("typing")
    shutil.copytree(ROOT / "actors", folder / "perdure")
    for name in ("journal", "mailbox", "plugins"):
        shutil.copytree(ROOT / name, folder / "perdure" / name)
    shutil.copy(USAGE, folder)
    return folder


def check(project, *command):
    arguments = [sys.executable, "-m", *command, USAGE.name]
    done = subprocess.run(arguments, cwd=project, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def test_mypy_infers_results_and_rejects_wrong_arguments(project):
    # The plugins' libraries play no part in the API, and are most of the time that mypy takes.
    skipped = "psycopg psycopg_pool pydantic pydantic_core sqlite_utils opentelemetry pytest trio"
    sections = ",".join(f"{name}.*" for name in skipped.split())
    (project / "mypy.ini").write_text(f"[mypy]\n[mypy-{sections}]\nfollow_imports = skip\n")
    report = check(project, "mypy", "--strict", "--follow-imports=silent")
    lines = {int(line) for line in re.findall(r"^typed_usage.py:(\d+): error", report, re.M)}
    assert lines == REJECTED, report


def test_pyright_infers_results_and_rejects_wrong_arguments(project):
    report = json.loads(check(project, "pyright", "--outputjson", "--pythonpath", sys.executable))
    errors = [
        (each["range"]["start"]["line"] + 1, each["message"])
        for each in report["generalDiagnostics"]
        if each["severity"] == "error"
    ]
    assert [error for error in errors if error[0] not in REJECTED] == []
    assert {line for line, _ in errors} == REJECTED
