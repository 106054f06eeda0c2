import json
import signal
from decimal import Decimal

import anyio
import pytest
from cli.running import error, process, read_until, text

import perdure

app = perdure.App()
ODD = "\x1b[2J\u202e[bold]retracted 1\n"


@app.activity(retry=perdure.Retry(2, delay=0))
async def flaky() -> None:
    activity = perdure.current_activity()
    for n in range(3):
        await activity.emit("out", n)
    if activity.attempt == 1:
        await anyio.sleep(0.01)
        raise ConnectionError


@app.actor
async def talker(ctx: perdure.Context) -> None:
    for value in (ODD, {"price": Decimal("1.10"), "data": b"\xff"}):
        ctx.emit("out", value)
    while await ctx.receive("go"):
        await ctx.run(flaky)


@pytest.fixture
def talking(store_url, serving):
    with serving(app, store_url), perdure.connect_sync(store_url) as client:
        ref = client.spawn(talker, id="a")
        next(ref.stream("out"))
        yield ref


def test_it_prints_items_and_retractions_as_plain_text(talking, store_url):
    def lines(*options):
        return text("tail", store_url, "a", "out", *options).splitlines()

    odd, exact = lines("--no-follow")
    assert odd.isprintable() and json.loads(odd.split("  ")[2]) == ODD
    assert exact.startswith("2  ") and '{"price":"1.10",' in exact
    talking.send_many("go", [True, False])
    talking.result()
    assert [line.split("  ")[::2] for line in lines("--after=4")] == [
        *(["6", "retracted 3-4"], ["7", "0"], ["8", "1"], ["9", "2"])
    ]
    retraction, item, *_ = map(json.loads, lines("--after=3", "--json"))
    assert retraction == {"offset": 6, "time": retraction["time"], "retracts": [3]}
    assert item == {"offset": 7, "time": item["time"], "value": 0}
    assert "'nobody'" in error("tail", store_url, "nobody", "out")
    assert "--after" in error("tail", store_url, "a", "out", "--after=-1")


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("how", "code"), [("end", 0), ("Ctrl-C", 130), ("closed pipe", 1)])
def test_it_follows_and_stops_quietly(talking, store_url, how, code):
    with process("tail", store_url, "a", "out") as tail:
        read_until(tail.stdout, "price")
        if how == "Ctrl-C":
            tail.send_signal(signal.SIGINT)
        elif how == "closed pipe":
            tail.stdout.close()
            talking.send("go", True)
        else:
            talking.send_many("go", [True, False])
            read_until(tail.stdout, "\n9  ")
        assert (tail.wait(), tail.stderr.read().strip()) == (code, "")
