"""Both type checkers accept the example, and reject wrong arguments."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
USAGE = Path(__file__).with_name("typed_usage.py")
EXAMPLE = ROOT / "examples/order_service.py"
REJECTED = {
    (USAGE.name, number)
    for number, line in enumerate(USAGE.read_text().splitlines(), 1)
    if line.endswith("  # rejected")
}


def check(folder, *command):
    shutil.copytree(ROOT / "actors", folder / "perdure")
    for name in ("journal", "mailbox", "plugins"):
        shutil.copytree(ROOT / name, folder / "perdure" / name)
    files = [Path(shutil.copy(each, folder)).name for each in (USAGE, EXAMPLE)]
    arguments = [sys.executable, "-m", *command, *files]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True).stdout


def test_mypy(tmp_path):
    report = check(tmp_path, "mypy", "--strict", "--follow-imports=silent")
    errors = re.findall(r"^(\S+):(\d+): error", report, re.MULTILINE)
    assert {(file, int(line)) for file, line in errors} == REJECTED, report


def test_pyright(tmp_path):
    report = check(tmp_path, "pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [e for e in json.loads(report)["generalDiagnostics"] if e["severity"] == "error"]
    places = {(Path(e["file"]).name, e["range"]["start"]["line"] + 1) for e in errors}
    assert places == REJECTED, report
