"""Labels, and the filters that find actors."""

import pytest

import perdure
from perdure import Context

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.actor
async def clerk(ctx: Context) -> None:
    """Does what it is asked, and then answers."""
    while True:
        request = await ctx.receive_request("do")
        verb, id, labels = request.value
        if verb == "label":
            try:
                ctx.label(labels)
            except perdure.LimitError as error:
                request.reply(str(error))
                continue
        elif verb == "spawn":
            await ctx.spawn(leaf, id=id, labels=labels)
        elif verb == "call":
            await ctx.call(leaf, id=id, labels=labels)
        request.reply()
        if verb == "continue":
            ctx.continue_as_new()


@app.actor
async def leaf(ctx: Context) -> None: ...


@pytest.fixture
async def rt(store_url):
    async with app.open(store_url, durability="process") as rt:
        yield rt
        assert await rt.check() == []


async def found(client, **filters):
    ids = [info.id async for info in client.list(**filters)]
    assert sorted([info.id async for info in client.list(newest_first=True, **filters)]) == ids
    assert await client.count(**filters) == len(ids)
    return ids


async def test_children_inherit_the_labels_of_the_moment_and_may_change_them(rt):
    ref = await rt.spawn(clerk, id="top", labels={"customer": "42", "plan": "pro"})
    await ref.ask("do", ["call", "called", None])
    await ref.ask("do", ["label", None, {"region": "eu"}])
    await ref.ask("do", ["spawn", "spawned", {"customer": "43", "plan": None}])
    assert {info.id: (info.labels, info.parent) async for info in rt.list()} == {
        "top": ({"customer": "42", "plan": "pro", "region": "eu"}, None),
        "called": ({"customer": "42", "plan": "pro"}, "top"),
        "spawned": ({"customer": "43", "region": "eu"}, None),
    }
    assert await found(rt, labels={"customer": "42"}) == ["called", "top"]
    assert await found(rt, labels={"customer": "42", "region": "eu"}) == ["top"]
    assert await found(rt, parent="top") == ["called"]


async def test_changed_and_removed_labels_stay_so_through_continue_as_new(rt):
    ref = await rt.spawn(clerk, id="a", labels={"kept": "1", "changed": "1", "removed": "1"})
    await ref.ask("do", ["label", None, {"changed": "2", "removed": None, "absent": None}])
    await ref.ask("do", ["continue", None, None])
    await ref.ask("do", ["call", "b", None])
    info = await ref.info()
    assert (info.incarnation, info.labels) == (2, {"kept": "1", "changed": "2"})
    assert await found(rt, labels=info.labels) == ["a", "b"]
    assert (
        await found(rt, labels={"changed": "1"}) == await found(rt, labels={"removed": "1"}) == []
    )


async def test_an_id_that_is_deleted_and_used_again_has_no_old_labels(rt):
    await (await rt.spawn(leaf, id="a", labels={"customer": "42"})).result()
    await (await rt.spawn(leaf, id="b", labels={"customer": "43"})).result()
    assert await rt.delete(labels={"customer": "42"}) == 1
    await rt.spawn(leaf, id="a")
    assert await found(rt, labels={"customer": "42"}) == []
    assert [info.labels async for info in rt.list()] == [{}, {"customer": "43"}]


async def test_labels_at_their_limits_are_kept_and_more_are_refused(rt):
    def longest(start):  # It does not compress, so it takes all its room in an index.
        return "".join(chr(0x1F300 + (start + n) ** 3 % 761) for n in range(128))

    id, most = longest(0), {longest(n): longest(99 + n) for n in range(32)}
    ref = await rt.spawn(clerk, id=id, labels=most)
    assert await found(rt, labels=most) == [id]
    assert "at most 32" in await ref.ask("do", ["label", None, {"more": "1"}])
    await ref.ask("do", ["continue", None, None])
    assert "at most 32" in await ref.ask("do", ["label", None, {"more": "1"}])
    assert await ref.ask("do", ["label", None, {"more": "1", longest(0): None}]) is None
    assert await found(rt, labels={"more": "1"}) == [id]
    for labels, problem in (
        (most | {"more": "1"}, "at most 32"),
        ({"a": "é" * 257}, "512 bytes"),
        ({"a": 42}, "must be a str"),
        ({"": "a"}, "empty"),
        ({"a": "\0"}, "NUL"),
        (["a"], "takes a dict"),
    ):
        with pytest.raises(perdure.PerdureError, match=problem):
            await rt.spawn(leaf, labels=labels)
        with pytest.raises(perdure.PerdureError, match=problem):
            await rt.count(labels=labels)
    assert await rt.count() == 1


async def test_contains_ignores_case_and_has_no_wildcards(rt):
    ids = ["Zoë-ÉCOLE", "ЖУК", "ΟΔΟΣ", "οδος", "İzmir", "50%", "500", "a_b", "axb", "a\\b", "a!b"]
    for id in ids:
        await rt.spawn("absent", id=id)
    wanted = {"ZOË-éc": ["Zoë-ÉCOLE"], "жУ": ["ЖУК"], "İZ": ["İzmir"], "0%": ["50%"], "%0": []}
    wanted |= {"A_B": ["a_b"], "\\": ["a\\b"], "!": ["a!b"], "zoe": []}
    wanted |= {text: ["ΟΔΟΣ", "οδος"] for text in ("ΟΔΟΣ", "οδος")}
    assert {text: await found(rt, contains=text) for text in wanted} == wanted


@pytest.mark.parametrize("call", ["retry", "resume", "cancel", "delete"])
@pytest.mark.parametrize("filters", [{}, {"labels": {}}, {"contains": ""}, {"parent": None}])
async def test_a_call_in_bulk_refuses_filters_that_select_everything(call, filters):
    async with perdure.connect(":memory:") as client:
        with pytest.raises(perdure.UsageError):
            await getattr(client, call)(**filters)
