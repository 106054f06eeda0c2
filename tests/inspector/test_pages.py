"""What the pages say, on both stores."""

import json
import sys
import zlib
from dataclasses import dataclass

import anyio.to_thread
import pytest
from cli.running import data
from inspector.inspector_cast import (
    AWKWARD,
    INTEGERS,
    app,
    idle,
    inspecting,
    notify,
    populate,
    reaches,
    reserve,
    shown,
    until,
)

import perdure
from perdure import Context
from perdure.inspector import search
from perdure.inspector.lettering import prose, visible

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


@pytest.fixture
async def live(store_url):
    async with big.open(store_url, durability="process") as rt, inspecting(rt) as get:
        yield rt, get


@pytest.fixture
async def get(store_url):
    await populate(store_url)
    async with perdure.connect(store_url, read_only=True) as client, inspecting(client) as get:
        yield get


async def pages(get, url, label="Next", section=None):
    found = []
    while url is not None:
        found.append(await get(url))
        url = found[-1].link(label, section)
    return found


async def test_each_state_is_explained(get):
    overview = await get("/")
    assert f"{len(AWKWARD)} stalled 1 failed 1 completed 1 cancelled" in overview.text
    assert "No worker is running" in overview.text and "Fail out of stock" in overview.text
    stalled = await get(overview.link(f"{len(AWKWARD)} actors", "faults"))
    assert stalled.texts("id") == [shown(text) for text in reversed(AWKWARD)]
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
    assert [(" ".join(classes), text.partition(", until 20")[0]) for classes, text in marks] == [
        ("message is-done", "cart"),
        ("signal is-done winner", "approve"),
        ("timer is-cancelled", "1h"),
        ("timer is-done winner", "0s"),
        ("activity is-done", 'reserve("tea")'),
        ("activity is-failed", "charge()"),
        ("call is-done", "ship()"),
        ("won is-done", "branch 1"),
        ("won is-done", "branch 0"),
        ("dead_letter is-failed", "returns"),
        ("message is-open", "returns"),
        ("timer is-open", "1d"),
        ("activity is-open", "notify()"),
    ]
    assert "carrying 3 unread messages 1 KV key 1 timed-out signal and [2]" in page.text
    assert "OSError the mail server is down" in page.text and "fits no open read" in page.text
    assert page.texts("value") == [
        *('"shipped"', "[1]", "[2]"),
        *('"milk"', '"jam"', '"not a number"', '"tea"'),
    ]
    child = await get(page.link("ship()"))
    assert "Parent order running" in child.text and "1 completed" in page.within("children")
    assert (await get(child.link("order"))).texts("value") == page.texts("value")
    journal = await get(page.link("charge()"))
    assert "in charge" in (await get(journal.link("OSError the card was declined"))).text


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
            assert linked.status == 200 and "img" not in linked.tags | page.tags
            assert "<script>" not in linked.html + page.html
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
    assert all("of 101" in page.text for page in found)
    back = await pages(get, str(found[-1].url), "Previous")
    assert [page.texts("id") for page in back] == [ids[100:], ids[50:100], ids[:50]]
    assert (await get("/actors", prefix="01")).texts("id") == ids[10:20]
    assert (await get("/actors", version=1)).texts("id") == ["0 idle"]
    assert "No actor matches" in (await get("/actors", older_than=3600)).text


async def test_a_long_journal_is_paged_and_its_failures_are_easy_to_reach(live):
    rt, get = live
    ref = await rt.spawn(reader, id="r")
    await ref.send_many("in", [*range(1, 101), "misfit", *range(101, 250)])
    await reaches(ref, lambda info: not info.unread)
    page = await get("/actor", id="r")
    assert "Events 242\N{EN DASH}252 of 252" in page.text and len(page.texts("mark")) == 12
    assert "Events 230\N{EN DASH}241" in (await get(page.link("Earlier"))).text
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
    page = await get("/actor", id="f", event=1)
    assert page.texts("activity") == ['reserve("tea")'] * 12 and "and 88 more" in page.text


async def test_keys_dead_letters_and_large_values_are_paged(live):
    rt, get = live
    entries = {f"key {number:02}": number for number in range(45)}
    long = "".join(f"{number}é" for number in range(30_000))
    ref = await rt.spawn(reader, id="r")
    await ref.send_many("in", [entries, 0, {"long": long}, *[f"dead {n}" for n in range(25)]])
    await reaches(ref, lambda info: not info.unread)

    keys = await pages(get, "/actor?id=r", section="kv")
    *numbers, last = [text for page in keys for text in page.texts("value", "kv")]
    assert numbers == [*map(str, range(45))] and all(page.size < 30_000 for page in keys)
    assert "41\N{EN DASH}46 of 46" in keys[-1].within("kv")
    letters = await pages(get, str(keys[-1].url), section="dead")
    assert [text for page in letters for text in page.texts("value", "dead")] == [
        f'"dead {n}"' for n in range(25)
    ]
    assert letters[-1].within("kv") == keys[-1].within("kv")  # Paging one list keeps the other's.
    back = await get(letters[-1].link("Previous", "dead"))
    assert back.texts("value", "dead") == letters[1].texts("value", "dead")
    assert (await get(back.link('"dead 17"'))).text.endswith("dead 17")
    assert (await get("/actor", id="r", key="key 4")).texts("value", "kv") == numbers[40:]
    parts = await pages(get, keys[-1].link(last, "kv"))
    assert len(parts) == 4
    assert "".join(page.text.split(" characters ")[1].split()[0] for page in parts) == long


async def test_unread_messages_are_paged_across_their_queues(live):
    rt, get = live
    ref = await rt.spawn("unknown", id="u")
    await ref.send_many("a", range(13))
    await ref.signal("b", 13)
    await ref.send_many("a", [*range(14, 24), "x" * 20_000])
    found = await pages(get, "/actor?id=u", section="unread")
    *numbers, large = [text for page in found for text in page.texts("value", "unread")]
    assert numbers == [*map(str, range(24))] and "21\N{EN DASH}25 of 25" in found[-1].text
    assert (await get(found[-1].link(large))).text.endswith("x" * 20_000)


@big.activity(tag="nowhere")
async def remote(number: int) -> None: ...


@big.actor
async def crowded(ctx: Context) -> None:
    await ctx.gather(*(ctx.run(remote, n) for n in range(24)), ctx.run(notify), ctx.sleep(90_000))


async def test_every_wait_is_listed_and_a_failing_activity_comes_first(live):
    rt, get = live
    ref = await rt.spawn(crowded, id="c")

    async def has_failed():
        return any(each.last_error for each in await ref.activities())

    await until(has_failed)
    page = await get("/actor", id="c")
    assert "the mail server is down" in page.within("activities")
    assert "1\N{EN DASH}10 of 25" in page.within("activities")
    waits = (await get(page.link("Last", "waits"))).within("waits")
    assert "of 27" in waits and "activity notify" in waits and "timer in 1d" in waits
    overview = await get("/")
    assert "remote (tag nowhere)" in overview.within("unserved")
    assert (await get(overview.link("24 activities"))).texts("id") == ["c"] * 24
    assert "OSError the mail server is down" in (await get(overview.link("1", "retrying"))).text


@big.activity(group_concurrency=1)
async def limited() -> None:
    await anyio.sleep_forever()


@big.actor(concurrency=1)
async def single(ctx: Context) -> None:
    await ctx.gather(*(ctx.run(limited.options(group=group)) for group in "aaabb"))


async def test_the_overview_says_what_holds_work_up(store_url):
    async with big.open(store_url, durability="process", grace=0) as rt, inspecting(rt) as get:
        assert "All is well" in (await get("/")).text
        for number in range(60):
            ref = await rt.spawn("unknown", id=f"u{number:02}")
            await ref.send_many("in", range(1 + 99 * (number == 37)))
        first, *_ = [await rt.spawn(single, id=f"s{n}") for n in range(4)]
        await rt.schedule("nightly", idle, cron="0 3 * * *")

        async def both_groups_run():
            return sum(each.running for each in await first.activities()) == 2

        await until(both_groups_run)
        page = await get("/")
        assert "Needs a look" in page.text and "159 unread" in page.text
        lists = await pages(get, page.link("60 actors", "unserved"))
        assert [len(each.texts("id")) for each in lists] == [50, 10]
        assert page.texts("id", "unread")[0] == "u37" and page.link("All 60", "unread")
        assert page.within("limited").endswith(
            "single concurrency=1 all 3 actors limited group_concurrency=1 a 2 activities "
            "limited group_concurrency=1 b 1 activity"
        )
        assert (await get(page.link("3 actors", "limited"))).texts("id") == ["s1", "s2", "s3"]
        assert "single v1" in page.within("workers") and "0 3 * * *" in page.within("schedules")
        for url in {page.resolve(link["href"]) for link in page.links}:
            assert (await get(url)).status == 200


async def test_a_dead_workers_activities_are_not_running(tmp_path):
    command = [sys.executable, "-I", "-c", HANGING, tmp_path / "store.db"]
    async with await anyio.open_process(command) as worker:
        await worker.stdout.receive()
        worker.kill()
    async with perdure.connect(tmp_path / "store.db") as client, inspecting(client) as get:
        page, overview = await get("/actor", id="h"), await get("/")
        assert "its worker died" in page.within("activities") and "is running." not in page.text
        assert "its worker died" in (await get(overview.link("1 activity", "unserved"))).text


HANGING = """import sys, anyio, perdure
app = perdure.App()
@app.activity
async def hang() -> None:
    print("running", flush=True)
    await anyio.sleep_forever()
async def main():
    async with app.open(sys.argv[1]) as rt:
        await (await rt.spawn(hang, id="h")).result()
anyio.run(main)"""


async def test_search_takes_part_of_an_id_a_name_in_any_case_or_labels(live, monkeypatch):
    rt, get = live
    for id, city in (("Order-1042-eu", "New York"), ("order-1043-us", "Oslo"), ("a=b", "Oslo")):
        await rt.spawn("Invoice", id=id, labels={"city": city, "plan": "pro"})
    for text, ids in {
        "1042": ["Order-1042-eu"],
        " ORDER-104 ": ["Order-1042-eu", "order-1043-us"],
        "city=New York plan=pro": ["Order-1042-eu"],
        "city=Oslo": ["a=b", "order-1043-us"],
        "invoice": ["Order-1042-eu", "a=b", "order-1043-us"],
        "nothing": [],
    }.items():
        assert (await get("/search", q=text)).texts("id") == ids
    for text in ("a=b", "order-1043-us "):
        assert (await get("/search", q=text)).url.params["id"] == text.strip()
    assert len((await get("/actors", name="INVOICE ")).texts("id")) == 3
    missing = await get("/actor", id="a=b ")
    assert "city=Oslo" in (await get(missing.link("Search for it"))).text

    monkeypatch.setattr(search, "_SCAN", 1)
    page = await get("/actors", contains="us")
    assert "The search stopped after looking at 1 actor," in page.text and not page.texts("id")
    assert (await get(page.link("Search them all"))).texts("id") == ["order-1043-us"]


def test_ordinary_text_is_left_alone_and_misleading_text_is_not():
    flag = "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    for text in ("می\u200cشود", "Prix\u00a0: 5\u202f€", "山田\u3000太郎", "👩\u200d💻", flag):
        assert visible(text) == text
    assert visible("a\u200cb\u200b\u202e\U000e0067") == r"a\u200cb\u200b\u202e\udb40\udc67"
    assert prose('["سلام دنیا",1,"مرحبا<"]').unescape() == (
        '["<bdi>سلام دنیا</bdi>",1,"<bdi>مرحبا</bdi><"]'
    )


@big.activity(retry=perdure.Retry(5, delay=3600, max_delay=3600))
async def write() -> None:
    activity = perdure.current_activity()
    for key in ("outline", "draft"):
        await activity.step(key, len, key)
    raise OSError("not yet")


@big.actor
async def writer(ctx: Context) -> None:
    for number in range(150):
        ctx.emit("words", number)
        ctx.emit("other", None)
    await ctx.run(write)


async def test_steps_and_streams_are_shown(live):
    rt, get = live
    ref = await rt.spawn(writer, id="w")

    async def has_failed():
        return any(each.last_error for each in await ref.activities())

    await until(has_failed)
    page = await get("/actor", id="w")
    assert "draft #1" in page.within("steps") and "outline #1" in page.within("steps")
    found = await pages(get, page.link("words", "streams"))
    assert [text for each in found for text in each.texts("value")] == [*map(str, range(150))]
    assert (await get(found[1].link("120"))).text.endswith("120")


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
        await reaches(await rt.spawn("reader", "too many", id="s"), lambda info: info.error)
    async with perdure.connect(tmp_path / "store.db") as client, inspecting(client) as get:
        for url in ("/actor?id=r", "/actor?id=s", "/actors", "/"):
            page = await get(url)
            assert page.status == 200 and "payload plugin" in page.text
            assert "PayloadError" not in page.text and "Nothing is lost" not in page.text
        page = await get("/actor", id="r")
    assert "what it waits for cannot be read" in page.text
    assert "key Sealed by a payload plugin" in page.within("kv")
    options = {"plugins": [Compress()]}
    async with (
        perdure.connect(tmp_path / "store.db", **options) as client,
        inspecting(client) as get,
    ):
        page = await get("/actor", id="r")
    assert page.texts("value") == ["1", "1"] and page.texts("mark") == ["in", "in"]


async def test_bad_requests_get_a_page_that_says_why(live):
    rt, get = live
    await rt.spawn(idle, id="i")
    huge = "9" * 18
    for url, status, words in (
        ("/actor?id=%3Cb%3E", 404, "There is no actor '<b>'"),
        ("/actor", 400, "empty"),
        ("/actor?id=%00", 400, "NUL"),
        ("/actor?id=i&incarnation=2", 400, "incarnations 1 to 1"),
        ("/actor?id=i&event=-1", 400, "Event is a whole number"),
        (f"/actor?id=i&key=%00&event={huge}&dead={huge}&kv={huge}", 200, "None here"),
        ("/actors?labels=oops", 400, "key=value"),
        ("/section?of=nothing", 404, "no such list"),
        (f"/section?of=limited&from={huge}", 200, "None"),
        (f"/queue?state=new&route=x&from={huge}", 200, "None"),
        ("/queue?state=new&route=a%09b", 200, "None"),
        ("/actors?status=stuck", 400, "status is one of"),
        (f"/actors?version={huge}&older_than={huge}", 200, "No actor matches"),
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
        raise ValueError("no" * 400)

    def remind(self, ctx: Context) -> None:
        ctx.alarm("interest", 90_000, Account.deposit, 5)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_an_entitys_messages_are_named_for_their_methods():
    async with big.open(":memory:") as rt, inspecting(rt) as get:
        account = rt.entity(Account, "ada")
        await account.tell(Account.refuse)
        await account.ask(Account.deposit, 1)
        with pytest.raises(perdure.AskFailed):
            await account.ask(Account.refuse)
        page = await get("/actor", id=account.id)
        assert page.texts("mark") == ["refuse", "deposit", "refuse", "calls"]
        assert page.texts("is-failed") == ["refuse", "refuse"]
        assert "checkpoint" in (await get(page.link("deposit"))).text
        assert page.within("fields") == "State 1 balance 1"
        assert (await get(page.link("1", "fields"))).text.endswith("1")
        [reason] = page.texts("reason")
        assert (await get(page.link(reason))).text.endswith("no" * 400)


async def test_an_entity_that_has_just_continued_as_new_shows_its_state_and_alarms():
    class Always:
        perdure_should_continue = staticmethod(perdure.hookimpl(lambda: True))

    async with big.open(":memory:", plugins=[Always()]) as rt, inspecting(rt) as get:
        await rt.entity(Account, "ada").ask(Account.remind)
        page = await get("/actor", id="Account:ada")
    assert "Incarnation 2" in page.text and page.within("fields") == "State 1 balance 0"
    assert "interest deposit(5) in 1d" in page.within("alarms")
