"""What the repairs refuse. `test_browser.py` carries each of them out."""

import pytest
from inspector import shop
from inspector.inspector_cast import inspecting, reaches

pytestmark = pytest.mark.anyio


@pytest.fixture
async def live():
    shop.faults.clear()
    async with shop.app.open(":memory:") as rt, inspecting(rt, allow_changes=True) as get:
        yield rt, get


async def charged(ref, price):
    await ref.send("items", {"price": price})
    await reaches(ref, lambda info: not info.unread and info.waiting_for[0].kind == "message")


async def test_a_bad_message_is_refused_and_a_form_posted_twice_sends_once(live):
    rt, get = live
    ref = await rt.spawn("unknown", id="a\nb")
    form = await get((await get("/actor", id=ref.id)).link("Send…"))
    for value in ("hello <b>", "NaN"):
        refused = await get.post(form, name="in", value=value)
        assert refused.status == 409 and "Nothing was changed" in refused.text
        assert value in refused.text
    assert "has been sent." in (await get.post(form, name="in", value=str(2**63 - 1))).text
    assert "sent already" in (await get.post(form, name="in", value="1")).text
    assert [message.value for message in await ref.peek()] == [2**63 - 1]


async def test_a_rewind_does_only_what_its_dry_run_showed(live):
    rt, get = live
    ref = await rt.spawn(shop.basket, id="b")
    await charged(ref, 1)
    page = await get("/actor", id="b")
    offered = [page.resolve(link["href"]) for link in page.links if "do=rewind" in link["href"]]
    assert [(await get(url)).status for url in offered] == [200] * 3
    dry_run = await get(offered[1])
    await charged(ref, 2)
    again = await get.post(dry_run)
    assert again.status == 409 and again.within("dry-run").count("activity 'charge'") == 2
    assert "rewound" not in [event.kind for event in await ref.history()]
    assert "It has been rewound" in (await get.post(again)).text
    for query in ("to=4", "to=999", "to=2&incarnation=7"):
        refused = await get(f"/repair?do=rewind&id=b&{query}")
        assert refused.status == 409 and refused.action is None


async def test_a_repair_that_does_not_apply_says_so(live):
    rt, get = live
    await charged(await rt.spawn(shop.basket, id="b"), 1)
    for name in ("retry", "resume", "skip", "redrive"):
        assert "nothing changed" in (await get.post(await get("/repair", do=name, id="b"))).text
    assert (await get("/repair", do="terminate", status="running")).status == 400
    assert (await get("/repair", do="delete", id="b")).status == 404


async def stalled(rt, id):
    shop.faults.add("pricing")
    ref = await rt.spawn(shop.basket, id=id)
    await ref.send_many("items", [{"cost": 1}, {"cost": 2}])
    await reaches(ref, lambda info: info.status == "stalled")
    return ref


@pytest.mark.parametrize("do, status", [("retry", "failed"), ("resume", "stalled")])
async def test_a_repair_of_all_leaves_those_that_it_did_not_count(live, do, status):
    rt, get = live

    async def broken(id):
        if status == "stalled":
            return await stalled(rt, id)
        shop.faults.add("carrier")
        ref = await rt.spawn(shop.ship, "1 High Street", id=id)
        await reaches(ref, lambda info: info.status == "failed")
        return ref

    early = await broken("early")
    form = await get("/repair", do=do)
    late = await broken("late")
    shop.faults.clear()
    assert (await get.post(form, counted="")).status == 400
    report = (await get.post(form)).text
    assert "d 1 actor." in report and "1 actor still matches" in report
    assert (await early.info()).status != status == (await late.info()).status


async def test_a_skip_that_is_posted_twice_takes_one_message(live):
    rt, get = live
    ref = await stalled(rt, "b")
    form = await get("/repair", do="skip", id="b")
    await get.post(form)
    await reaches(ref, lambda info: info.status == "stalled" and info.dead_letters)
    assert (await get.post(form)).status == 409
    assert (await ref.info()).dead_letters == 1


async def test_a_form_does_nothing_to_a_new_actor_with_the_same_id(live):
    rt, get = live
    ref = await rt.spawn("unknown", id="b")
    form = await get("/repair", do="terminate", id="b")
    await ref.terminate()
    await rt.delete("b")
    ref = await rt.spawn("unknown", id="b")
    assert (await get.post(form)).status == 409
    assert (await ref.info()).status == "running"
