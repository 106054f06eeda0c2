"""The same code is judged alike on every Python, whatever shape its operations are made in."""

import textwrap

import pytest
from engine.rig import start, work

PRELUDE = """
from contextlib import suppress
rows = [{"n": 1}, {}]
def make(ctx, row): return ctx.run(work, row["n"])
async def make_later(ctx): return ctx.run(work, 1)
async def holds(ctx):
    op = ctx.run(work, 1)
    int("x")
    await op
async def given(op):
    with suppress(ValueError):
        int("x")
        await op
def collects(ctx):
    ops = []
    try:
        for row in rows:
            ops.append(make(ctx, row))
    except KeyError:
        return []
    return ops
async def actor(ctx):
"""


def caught(code):
    return f"try:\n    {code}\nexcept (KeyError, TypeError, ValueError) as error:\n    kept = error"


CUT_OFF = [
    'await ctx.gather(*[ctx.run(work, row["n"]) for row in rows])',
    'await ctx.gather(*(ctx.run(work, row["n"]) for row in rows))',
    'await ctx.gather(*{ctx.run(work, row["n"]) for row in rows})',
    'await ctx.gather(*{i: ctx.run(work, rows[i]["n"]) for i in (0, 1)}.values())',
    'await ctx.gather(*[ctx.gather(*[ctx.run(work, r["n"]) for r in [row]]) for row in rows])',
    "await ctx.gather(*[ctx.run(work, *args) for args in ([1], None)])",
    "await ctx.gather(*[make(ctx, row) for row in rows])",
    "await ctx.gather(*map(lambda row: make(ctx, row), rows))",
    'await ctx.race(ctx.sleep(1), ctx.run(work, rows[1]["n"]))',
    'ops = [ctx.run(work, row["n"]) for row in rows]; await ctx.gather(*ops)',
    "ops = []; ops.extend(make(ctx, row) for row in rows); await ctx.gather(*ops)",
    "await holds(ctx)",
]
CORRECT = [
    *map(caught, CUT_OFF),
    *(f"with suppress(Exception):\n    {code}" for code in CUT_OFF),
    "await ctx.gather(holds(ctx), return_exceptions=True)",
    "await ctx.gather(*collects(ctx))",
    "await given(ctx.run(work, 1))",
    "op = ctx.run(work, 1)\nawait given(op)",
]
DISCARDED = [
    "ctx.run(work, 1)",
    "ctx.run(\n        work, *[1]\n    )",
    "unused = ctx.run(work, 1)",
    "[ctx.run(work, n) for n in (1, 2)]",
    "ctx.gather(*[ctx.run(work, n) for n in (1, 2)])",
    "rows and ctx.run(work, 1)",
    "make(ctx, rows[0])",
    "await make_later(ctx)",
]
FORGOTTEN = [
    *DISCARDED,
    *map(caught, DISCARDED),
    *(f"try:\n    await holds(ctx)\nexcept ValueError:\n    {code}" for code in DISCARDED),
    "ops = []\nfor n in 1, 2:\n    ops.append(ctx.run(work, n))",
    "ops = [ctx.run(work, n) for n in (1, 2)]\nreturn len(ops)",
]


def started(body, folder=None):
    source = PRELUDE + textwrap.indent(body, "    ") + "\n"
    if folder:
        (folder / "user.py").write_text(source)
    names = {"work": work}
    exec(compile(source, str(folder / "user.py") if folder else "<none>", "exec"), names)
    return start(names["actor"])


@pytest.mark.parametrize("body", CORRECT)
def test_a_correct_actor_never_stalls(body, tmp_path):
    for folder in tmp_path, None:
        rig = started(body + '\nawait ctx.receive("a")', folder)
        assert rig.restart().send("a", 1).work().status == "completed"


@pytest.mark.parametrize("body", FORGOTTEN)
def test_a_forgotten_await_stalls(body, tmp_path):
    message = started(body, tmp_path).error.message
    assert "user.py:" in message and "was never started" in message


@pytest.mark.parametrize("body", [*DISCARDED[:2], *map(caught, DISCARDED[:2])])
def test_a_whole_statement_stalls_even_without_source(body):
    assert "was never started" in started(body).error.message


def test_replay_accepts_whatever_was_accepted_live():
    slips = []

    async def actor(ctx):
        for _ in slips:
            ctx.sleep(1)
        await ctx.receive("a")
        await ctx.receive("a")

    rig = start(actor).send("a", 1).work()
    slips.append(1)
    assert rig.restart().send("a", 2).work().status == "completed"
