"""The wheel, as someone with no checkout and no extras gets it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"actors": "", "journal": "journal", "mailbox": "mailbox", "plugins": "plugins"}
EXTRAS = ("trio", "psycopg", "psycopg_pool", "starlette", "jinja2", "uvicorn", "opentelemetry")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel unpacked in it."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-I", "-c", build], cwd=source, check=True)
    [wheel] = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


@pytest.fixture
def run_without_extras(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({EXTRAS}))\n"
        f"import perdure\nassert perdure.__file__.startswith({str(site)!r})\n"
    )
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{tmp_path}"}

    def run(*words):
        command = [sys.executable, "-m", "perdure", *words]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if not any(p.startswith((".", "__pyc")) for p in path.parts)}


def test_the_wheel_holds_every_source_file_and_nothing_else(site):
    expected = {
        package / path for folder, package in FOLDERS.items() for path in files_in(ROOT / folder)
    }
    assert files_in(site / "perdure") == expected
    assert {".py", ".typed", ".html", ".css"} <= {path.suffix for path in expected}
    [metadata] = set(site.iterdir()) - {site / "perdure"}
    assert (metadata / "licenses/LICENSE").is_file()
    assert "perdure = perdure.cli:main" in (metadata / "entry_points.txt").read_text()


def test_the_demo_needs_no_extra_and_loses_nothing(run_without_extras):
    ran = run_without_extras("demo", "--json")
    assert ran.returncode == 0 and "Error" not in ran.stderr, ran.stderr
    counts = json.loads(ran.stdout)
    assert counts["read"] == counts["acknowledged"] >= 2000
    assert (counts["kills"], counts["lost"], counts["duplicated"]) == (3, 0, 0)
    assert counts["carried"] > 0


@pytest.mark.parametrize(
    ("words", "extra"),
    [(["ui", "a.db"], "ui"), (["stats", "postgresql://%2Fnowhere/db"], "postgres")],
)
def test_a_missing_extra_is_named_in_one_line(run_without_extras, words, extra):
    ran = run_without_extras(*words)
    [line] = ran.stderr.splitlines()
    assert ran.returncode == 1 and f"perdure[{extra}]" in line
