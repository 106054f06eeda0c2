"""A label, or a group of failures, leads to its own actors and to no others."""

import pytest
from inspector.inspector_cast import inspecting, reaches

import perdure
from perdure.inspector import labels

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.activity(retry=perdure.Retry(attempts=1))
async def look_up(key: str) -> int:
    return 1 // {"zero": 0}[key]


@app.actor
async def nested(ctx: perdure.Context, depth: int, key: str) -> int:
    if depth:
        return await ctx.call(nested, depth - 1, key, id=f"{ctx.id}' failed: \"")
    return await ctx.run(look_up, key)


async def test_failures_that_children_passed_on_are_grouped_by_their_cause():
    async with app.open(":memory:") as rt, inspecting(rt) as get:
        for key in ("zero", "absent"):
            await reaches(await rt.spawn(nested, 2, key, id=key), lambda info: info.error)
        groups = [a for a in (await get("/")).links if a["href"].startswith("fault?")]
        assert sorted(link["text"] for link in groups) == ["1 actor"] * 2 + ["2 actors"] * 2
        for link in groups:
            assert len({id[0] for id in (await get(link["href"])).texts("id")}) == 1


async def test_each_label_links_to_those_that_have_it():
    values = ["Ada", "Ada ", "Ada L", "Ada plan=pro", '"Ada"', "a\nb", "a\\", "a,b=c", "=", "é"]
    pairs = [*(("name", value) for value in values), ("name=Ada", "x"), ("my name", "x")]
    async with app.open(":memory:") as rt, inspecting(rt) as get:
        for number, (key, value) in enumerate(pairs):
            await rt.spawn("unknown", id=f"a{number}", labels={key: value})
        for id in (f"a{number}" for number in range(len(pairs))):
            page = await get("/actor", id=id)
            [href] = (link["href"] for link in page.links if "labels=" in link["href"])
            assert (await get(href)).texts("id") == [id]


def test_typed_labels():
    for text in ("a=Ada L b=x=y", ' a = Ada L,b="x=y"', 'a="Ada L", "b"=x=y'):
        assert labels.read(text) == {"a": "Ada L", "b": "x=y"}
    for text in ("a", 'a="b', 'a="\\x"', "a=1 a=2"):
        with pytest.raises(perdure.UsageError):
            labels.read(text)
