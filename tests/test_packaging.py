"""perdure as someone with no checkout gets it. The deep tests install from pip's index."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"actors": "", "journal": "journal", "mailbox": "mailbox", "plugins": "plugins"}
OPTIONAL = (
    *("trio", "psycopg", "starlette", "jinja2", "uvicorn"),
    *("opentelemetry", "pydantic_ai", "sqlalchemy", "greenlet"),
)
# Code that works only with each extra.
EXTRAS = {
    "trio": "import anyio, perdure; anyio.run(anyio.sleep, 0, backend='trio')",
    "postgres": "import perdure.plugins.postgres.store",
    "ui": "import perdure.inspector, uvicorn",
    "otel": "from perdure.plugins.otel import OpenTelemetry; OpenTelemetry()",
    "pydantic-ai": "from perdure.integrations.pydantic_ai import Durability; Durability()",
    "sqlalchemy": "import perdure.integrations.sqlalchemy, greenlet",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-I", "-c", build], cwd=source, check=True)
    [wheel] = (source / "dist").glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    """A folder with the wheel unpacked in it."""
    site = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


@pytest.fixture
def run_without_extras(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({OPTIONAL}))\n"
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
    check_demo(run_without_extras("demo", "--json"))


def check_demo(ran):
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


def test_every_extra_has_a_check():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(project["optional-dependencies"]) == {*EXTRAS, "dev", "test", "test-quick"}


class Environment:
    """A virtual environment that begins empty, and whose programs run outside the checkout."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)

    def install(self, url, *extras):
        pip = [sys.executable, "-I", "-m", "pip", "--python", self.folder, "install", "--quiet"]
        subprocess.run([*pip, "--no-compile", f"perdure[{','.join(extras)}] @ {url}"], check=True)

    def run(self, program, *words):
        command = [self.folder / "bin" / program, *words]
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, cwd=self.folder, env=clean, capture_output=True, text=True)

    def check(self, extra):
        ran = self.run("python", "-c", EXTRAS[extra])
        assert ran.returncode == 0, ran.stderr


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def git_url(tmp_path):
    """Of a repository that has the checkout's tracked files as they are now."""
    repository = tmp_path / "repository"
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), tracked):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ("init --quiet", "add --all", "commit --quiet --no-gpg-sign --message=all"):
        subprocess.run([*git, *command.split()], cwd=repository, check=True)
    return f"git+file://localhost{repository}"  # Older pips need a host.


@pytest.mark.deep
def test_the_demo_runs_from_the_wheel(environment, wheel):
    environment.install(wheel.as_uri())
    check_demo(environment.run("perdure", "demo", "--json"))
    assert all(environment.run("python", "-c", code).returncode for code in EXTRAS.values())


@pytest.mark.deep
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_of_the_wheel_needs_no_other(environment, wheel, extra):
    environment.install(wheel.as_uri(), extra)
    environment.check(extra)


@pytest.mark.deep
def test_the_demo_and_the_extras_work_from_a_git_url(environment, git_url):
    environment.install(git_url, *EXTRAS)
    check_demo(environment.run("perdure", "demo", "--json"))
    for extra in EXTRAS:
        environment.check(extra)
