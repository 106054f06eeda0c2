"""The recipes of docs/flow-control.md, run as they stand there."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from behaviour.harness import once, together

import perdure
from perdure import testing

pytestmark = [pytest.mark.anyio, once]

PAGE = Path(__file__).parents[2] / "docs" / "flow-control.md"


@pytest.fixture
def page(app):
    names = {"app": app, "perdure": perdure, "dataclass": dataclass, "__name__": __name__}
    recipes = PAGE.read_text().partition("## Recipes")[2]
    for block in re.findall(r"```python\n(.*?)```", recipes, re.DOTALL):
        exec(compile(block, str(PAGE), "exec"), names)
    return SimpleNamespace(**names)


async def test_tenants(app, page):
    async with testing.open(app) as rt:
        start = rt.now()
        requests = [("acme", 10, False)] * 4 + [("acme", 10, True), ("other", 10, False)]
        refs = [rt.ref(await page.start_report(rt, *request)) for request in requests]
        for ref in refs:
            assert await ref.result() == [f"page {n}" for n in range(10)]
        ends = [((await ref.info()).updated - start).total_seconds() for ref in refs]
    *ordinary, urgent, other = ends
    assert other == pytest.approx(9 / 5)
    assert max(ordinary) == pytest.approx(49 / 5)
    assert urgent < min(ordinary[2:])


async def test_debouncing(app, page, capsys):
    async with testing.open(app) as rt:
        for _ in range(5):
            await page.on_edit(rt, "notes")
            await rt.advance(1.5)
        assert capsys.readouterr().out == ""
        await rt.advance(60)
    assert capsys.readouterr().out == "indexing notes\n"


async def test_batching(app, page, capsys):
    async with testing.open(app) as rt:
        await together(*(page.write(rt, {"n": n}, str(n % 520)) for n in range(600)))
        await rt.advance(0.9)
        assert capsys.readouterr().out == "inserting 500\n"
        await rt.advance(0.1)
    assert capsys.readouterr().out == "inserting 20\n"


async def test_very_wide_fan_out(app, page):
    async with testing.open(app) as rt:
        ref = await rt.spawn(page.crawl, 30, 4)
        assert await ref.result() == sum(len(f"page {n}") for n in range(30))
