"""The docs say what is so: their code runs, their links lead somewhere, and nothing is left out."""

import dataclasses
import inspect
import re
import subprocess
from pathlib import Path

import pytest
from examples.launching import ENVIRONMENT

import perdure
from perdure.client.filters import Filters

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# What the reference calls an instance of each class.
INSTANCES = {
    "activity": perdure.Activity,
    "app": perdure.App,
    "client": perdure.Client,
    "ctx": perdure.Context,
    "entity": perdure.EntityRef,
    "ref": perdure.Ref,
    "request": perdure.Request,
    "rt": perdure.Runtime,
    "task": perdure.Task,
    "virtual": perdure.testing.VirtualRuntime,
}


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_code_runs_and_prints_what_the_page_shows(page, tmp_path):
    """A Python block is saved under the name in its first line. In output, `...` is anything."""
    blocks = BLOCK.findall((ROOT / page).read_text())
    assert blocks[-1][0] == "console"
    for language, text in blocks:
        if language == "python":
            (tmp_path / re.match(r"# (\w+\.py)\n", text)[1]).write_text(text)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
                printed = run(command, tmp_path)
                pattern = ".*".join(map(re.escape, shown.split("...")))
                assert re.fullmatch(pattern, printed, re.DOTALL), f"$ {command}\n{printed}"


def run(command, folder):
    options = {"cwd": folder, "env": ENVIRONMENT, "text": True, "shell": True}
    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert ran.returncode == 0, f"$ {command}\n{ran.stdout}"
    return ran.stdout


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_relative_links_resolve():
    broken = [f"{p.name}: {link}" for p in PAGES for link in links(p) if not resolves(p, link)]
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page_and_example():
    wanted = {*PAGES[1:], *ROOT.glob("examples/*.py")}
    assert wanted - {ROOT / link for link in links(PAGES[0])} == set()


def test_the_reference_has_every_public_name():
    names = [*perdure.__all__, *perdure.testing.__all__]
    assert [n for n in names if not re.search(rf"`(await )?(testing\.)?{n}[`(]", REFERENCE)] == []


def own_members(cls):
    """With those of its bases, unless the reference lists a base by itself."""
    members = {}
    for base in cls.__mro__:
        if base is not cls and base in INSTANCES.values():
            break
        members = dict(vars(base)) | members
    return members


@pytest.mark.parametrize("instance", INSTANCES)
def test_the_reference_has_exactly_the_public_members(instance):
    members = {name for name in own_members(INSTANCES[instance]) if not name.startswith("_")}
    assert set(re.findall(rf"^\| `(?:[@\w ]*[@ ]|@)?{instance}\.(\w+)", REFERENCE, re.M)) == members


def functions():
    for instance, cls in INSTANCES.items():
        yield from ((f"{instance}.{name}", each) for name, each in own_members(cls).items())
    yield from ((name, getattr(perdure, name)) for name in perdure.__all__)
    yield from ((f"testing.{n}", getattr(perdure.testing, n)) for n in perdure.testing.__all__)


def test_the_reference_has_every_parameter():
    missing = []
    for name, function in functions():
        if inspect.isfunction(function) and "._" not in name:
            shown = re.search(rf"^\| `(?:[\w ]+ |@)?{re.escape(name)}\((.*)\)`", REFERENCE, re.M)
            real = set(inspect.signature(function).parameters) - {"self", "function", "settings"}
            if "filters" in real:
                [listed] = re.findall(r"^The \[filters\].*", REFERENCE, re.MULTILINE)
                assert set(re.findall(r"`(\w+)`", listed)) == Filters.__optional_keys__
            if name == "app.entity":
                real.remove("cls")  # As `function`, it is what the decorator is put on.
            missing += [f"{name}({each})" for each in real - set(re.findall(r"\w+", shown[1]))]
    assert missing == []


def test_the_reference_has_every_field():
    for name in set(perdure.__all__) - {"Retry", "Limits"}:
        record = getattr(perdure, name)
        if dataclasses.is_dataclass(record) or hasattr(record, "_fields"):
            [row] = re.findall(rf"^\| `{name}` .*", REFERENCE, re.MULTILINE)
            assert set(inspect.signature(record).parameters) <= set(re.findall(r"`(\w+)`", row))
    for limit in inspect.signature(perdure.Limits).parameters:
        assert f"\n| `{limit}` |" in REFERENCE.partition("## Limits")[2]
