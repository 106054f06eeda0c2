"""What the pages say, on both stores."""

import json
import zlib
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio.to_thread
import httpx
import pytest
from cli.running import data
from inspector.inspector_cast import (
    AWKWARD,
    INTEGERS,
    Page,
    app,
    idle,
    populate,
    reaches,
    reserve,
    shown,
)

import perdure
from perdure import Context
from perdure.inspector import create_app

pytestmark = pytest.mark.anyio
big = perdure.App()
big.include(app)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@big.actor
async def reader(ctx: Context) -> None:
    while (batch := await ctx.receive("in", int | dict)) != 0:
        if isinstance(batch, dict):
            ctx.kv.update(batch)
    ctx.continue_as_new()


@big.actor
async def fan_out(ctx: Context) -> None:
    await ctx.gather(*(ctx.run(reserve, "tea") for _ in range(100)))


@asynccontextmanager
async def inspecting(client):
    transport = httpx.ASGITransport(create_app(client))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:

        async def get(url, **parameters):
            return Page(await http.get(url, params=parameters or None))

        yield get


@pytest.fixture
async def live(store_url):
    async with big.open(store_url, durability="process") as rt, inspecting(rt) as get:
        yield rt, get


@pytest.fixture
async def get(store_url):
    await populate(store_url)
    async with perdure.connect(store_url, read_only=True) as client, inspecting(client) as get:
        yield get


async def pages(get, url, label="Next page"):
    found = []
    while url is not None:
        found.append(await get(url))
        url = found[-1].link(label)
    return found


async def test_each_state_is_explained(get):
    overview = await get("/")
    assert f"{len(AWKWARD)} stalled 1 failed 1 completed 1 cancelled" in overview.text
    assert "No worker is running" in overview.text and "Fail out of stock" in overview.text
    assert (await get(overview.link(f"All {len(AWKWARD)}"))).texts("id") == [
        shown(text) for text in sorted(AWKWARD)
    ]
    for id, words in {
        "failing": 'raise perdure.Fail("out of stock")',
        "terminated": "Cancelled no longer wanted",
        "unserved": "No running worker has registered unknown",
        "delayed": "in 59m",
        "parcel": 'Returned "shipped"',
    }.items():
        assert words in (await get("/actor", id=id)).text

    page = await get("/actor", id="order")
    marks = [(a["class"].split()[1:], a["text"]) for a in page.links if "mark" in a["class"]]
    assert [(" ".join(classes), text) for classes, text in marks] == [
        ("message is-done", "cart"),
        ("signal is-done winner", "approve"),
        ("timer is-cancelled", "1h"),
        ("timer is-done winner", "0s"),
        ("activity is-done", "reserve"),
        ("activity is-failed", "charge"),
        ("call is-done", "ship"),
        ("won is-done", "branch 1"),
        ("won is-done", "branch 0"),
        ("dead_letter is-failed", "returns"),
        ("message is-open", "returns"),
        ("timer is-open", "1d"),
        ("activity is-open", "notify"),
    ]
    assert "carrying 3 unread messages 1 KV key 1 timed-out signal and [2]" in page.text
    assert "OSError the mail server is down" in page.text and "fits no open read" in page.text
    assert page.texts("value") == [
        *('"shipped"', "[1]", "[2]"),
        *('"milk"', '"jam"', '"not a number"', '"tea"'),
    ]
    child = await get(page.link("ship"))
    assert (await get(child.link("order"))).texts("value") == page.texts("value")
    journal = await get(page.link("charge"))
    assert "in charge" in (await get(journal.link("OSError: the card was declined"))).text


async def test_the_actor_page_gives_the_advice_of_perdure_show(get, store_url):
    for id in ("failing", "unserved", "order", "9223372036854775807"):
        page = await get("/actor", id=id)
        advice = (await anyio.to_thread.run_sync(data, "show", store_url, id))["advice"]
        # A relative time may differ between the two readings.
        steady = [each for each in advice if " is due " not in each["text"]]
        assert steady
        for each in steady:
            assert each["text"] in page.text
            assert not each["command"] or f"perdure {each['command'].split()[1]} STORE" in page.text


async def test_awkward_text_stays_text_and_every_link_works(get):
    visited = set()
    for text in AWKWARD:
        page = await get("/actor", id=text)
        as_json = shown(json.dumps(text, ensure_ascii=False))
        assert page.texts("value") == [as_json, f"[{as_json}]", as_json, "null", as_json, as_json]
        for url in {page.resolve(link["href"].partition("#")[0]) for link in page.links} - visited:
            visited.add(url)
            linked = await get(url)
            assert linked.status == 200 and not (linked.tags | page.tags) & {"script", "img"}
            if "/journal" in url:
                assert json.dumps(INTEGERS, separators=(",", ":")) in linked.texts("value")


async def test_the_list_is_filtered_and_paged(live):
    rt, get = live
    ids = [f"{number:03} /&%" for number in range(101)]
    for id in ids:
        await rt.spawn("unknown", id=id)
    await reaches(await rt.spawn(idle, id="0 idle"), lambda info: info.version)
    found = await pages(get, "/actors?name=unknown&status=running")
    assert [page.texts("id") for page in found] == [ids[:50], ids[50:100], ids[100:]]
    assert (await get("/actors", prefix="01")).texts("id") == ids[10:20]
    assert (await get("/actors", version=1)).texts("id") == ["0 idle"]
    assert "No actor matches" in (await get("/actors", older_than=3600)).text


async def test_a_long_journal_is_paged_and_its_failures_are_easy_to_reach(live):
    rt, get = live
    ref = await rt.spawn(reader, id="r")
    await ref.send_many("in", [*range(1, 101), "misfit", *range(101, 250)])
    await reaches(ref, lambda info: not info.unread)
    page = await get("/actor", id="r")
    assert "Steps 240\N{EN DASH}251 of 251" in page.text and len(page.texts("mark")) == 12
    assert "Steps 228\N{EN DASH}239" in (await get(page.link("Earlier"))).text
    [trouble] = [link["href"] for link in page.links if "trouble" in link["class"]]
    assert (await get(page.resolve(trouble))).texts("dead_letter") == ["in"]
    journal = await pages(get, page.link("252 events"), "Next")
    assert [text for page in journal for text in page.texts("value")][1:] == [
        *map(str, range(1, 101)),
        '"misfit"',
        *map(str, range(101, 250)),
    ]


async def test_incarnations_are_paged_back_to_the_pruned_ones(live):
    rt, get = live
    ref = await rt.spawn(reader, id="r")
    for zeros, newest in ((3, 4), (5, 9)):
        await rt.prune("r")
        await ref.send_many("in", [0] * zeros)
        await reaches(ref, lambda info, newest=newest: info.incarnation == newest)
    found = await pages(get, "/actor?id=r", "Older incarnations")
    bands = [[n for n in range(1, 10) if f"Incarnation {n} " in page.text] for page in found]
    assert bands == [[7, 8, 9], [4, 5, 6], [3]]
    assert "has been pruned" in found[-1].text
    assert "has been pruned" in (await get("/journal", id="r", incarnation=1)).text


async def test_a_wide_fan_out_is_cut_short(live):
    rt, get = live
    await (await rt.spawn(fan_out, id="f")).result()
    page = await get("/actor", id="f", step=12)
    assert page.texts("activity") == ["reserve"] * 12 and "and 88 more" in page.text


async def test_keys_dead_letters_and_large_values_are_paged(live):
    rt, get = live
    entries = {f"key {number:02}": number for number in range(45)}
    long = "".join(f"{number}é" for number in range(30_000))
    ref = await rt.spawn(reader, id="r")
    await ref.send_many("in", [entries, 0, {"long": long}, *[f"dead {n}" for n in range(25)]])
    await reaches(ref, lambda info: not info.unread)

    async def values(url, section):
        found = []
        while url is not None:
            page = await get(url)
            assert page.size < 30_000
            found += (link for link in page.links if f"of={section}" in link.get("href", ""))
            more = (a["href"] for a in page.links if a["text"] == "Next page")
            url = next((page.resolve(href) for href in more if href.endswith(section)), None)
        return found

    *numbers, last = await values("/actor?id=r", "kv")
    assert [link["text"] for link in numbers] == [*map(str, range(45))]
    letters = await values("/actor?id=r", "dead")
    assert [link["text"] for link in letters] == [f'"dead {n}"' for n in range(25)]
    assert (await get(letters[17]["href"])).text.endswith("dead 17")
    parts = await pages(get, last["href"], "Next")
    assert len(parts) == 4
    assert "".join(page.text.split(" characters ")[1].split()[0] for page in parts) == long


async def test_a_mismatch_is_shown(tmp_path):
    changed = perdure.App()

    @changed.actor(name="reader")
    async def edited(ctx: Context) -> None:
        await ctx.sleep(1)

    async with big.open(tmp_path / "store.db") as rt:
        await reaches(await rt.spawn(reader, id="r", send=("in", 1)), lambda info: not info.unread)
    async with changed.open(tmp_path / "store.db") as rt, inspecting(rt) as get:
        await rt.ref("r").send("in", 2)
        await reaches(rt.ref("r"), lambda info: info.error)
        assert "the journal has message 'in' with 1" in (await get("/actor", id="r")).text


async def test_a_store_whose_plugin_is_missing_shows_what_it_can(tmp_path):
    class Compress:
        perdure_encode_payload = staticmethod(perdure.hookimpl(lambda data: zlib.compress(data)))
        perdure_decode_payload = staticmethod(perdure.hookimpl(lambda data: zlib.decompress(data)))

    async with big.open(tmp_path / "store.db", plugins=[Compress()]) as rt:
        ref = await rt.spawn(reader, id="r", send=("in", {"key": 1}))
        await ref.send("other", 1)
        await ref.wait_for_kv("key")
    async with perdure.connect(tmp_path / "store.db") as client, inspecting(client) as get:
        page = await get("/actor", id="r")
    assert page.status == 200 and "Its journal cannot be read" in page.text
    assert "KV cannot read the payload" in page.text


async def test_bad_requests_get_a_page_that_says_why(live):
    rt, get = live
    await rt.spawn(idle, id="i")
    huge = "9" * 18
    for url, status, words in (
        ("/actor?id=%3Cb%3E", 404, "There is no actor '<b>'"),
        ("/actor", 400, "empty"),
        ("/actor?id=%00", 400, "NUL"),
        ("/actor?id=i&incarnation=2", 400, "incarnations 1 to 1"),
        ("/actor?id=i&step=-1", 400, "Step is a whole number"),
        (f"/actor?id=i&key=%00&step={huge}&dead_after={huge}", 200, "No keys"),
        ("/actors?status=stuck", 400, "status is one of"),
        (f"/actors?after=%00%ff&version={huge}&older_than={huge}", 200, "No actor matches"),
        (f"/journal?id=i&event={huge}", 200, "created"),
        ("/value?id=i&of=kv&key=gone", 404, "no longer there"),
        (f"/value?id=i&of=event&event={huge}", 404, "no longer there"),
    ):
        page = await get(url)
        assert (url, page.status) == (url, status) and words in page.text


@big.entity
@dataclass
class Account:
    balance: int = 0

    async def deposit(self, ctx: Context, amount: int) -> int:
        self.balance += amount
        return self.balance

    async def refuse(self, ctx: Context) -> None:
        raise ValueError("no")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_an_entitys_messages_are_named_for_their_methods():
    async with big.open(":memory:") as rt, inspecting(rt) as get:
        account = rt.entity(Account, "ada")
        await account.tell(Account.refuse)
        await account.ask(Account.deposit, 1)
        page = await get("/actor", id=account.id)
        assert page.texts("mark") == ["refuse", "deposit", "calls"]
        assert page.texts("is-failed") == ["refuse"]
        assert "checkpoint" in (await get(page.link("deposit"))).text
        assert json.loads(page.texts("value")[0])[:2] == [{"balance": 1}, None]
        assert '"balance": 1' in (await get(page.link(page.texts("value")[0]))).text
