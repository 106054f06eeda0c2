"""How long the inspector's pages take: in a crowded store, and for an actor that holds much."""

import sys
from functools import partial

import anyio
import crowd
import suite
from gauges import one_by_one, spread
from suite import Case, Figures, Target, Trial

import perdure
from perdure import Context

Pages = dict[str, tuple[str, str]]  # By name: a path, and something that the page must show.

app = perdure.App()


@app.activity
async def touch(number: int) -> int:
    return number


@app.actor
async def looper(ctx: Context, rounds: int, fails: bool) -> None:
    """Two events and one stored row for each round."""
    for number in range(rounds):
        await ctx.run(touch, number)
    if fails:
        raise perdure.Fail("at the very end")


@app.actor
async def hoarder(ctx: Context, rows: list[dict[str, int]]) -> None:
    ctx.kv["rows"] = rows
    await ctx.wait_signal("never")


@app.activity(group_concurrency=1)
async def export() -> None:
    await anyio.sleep_forever()


@app.actor
async def exporter(ctx: Context, count: int) -> None:
    await ctx.gather(*(ctx.run(export.options(group=str(i % 40))) for i in range(count)))


async def timed(store: str, pages: Pages) -> Figures:
    """The median of three, through ASGI with no socket."""
    import httpx  # Here, so that the other cases' processes do without these.

    from perdure.inspector import create_app

    async with perdure.connect(store, read_only=True) as client:
        transport = httpx.ASGITransport(create_app(client))
        async with httpx.AsyncClient(
            transport=transport, base_url="http://127.0.0.1", follow_redirects=True
        ) as http:

            async def get(path: str, shown: str, _: int) -> None:
                if shown not in (await http.get(path)).raise_for_status().text:
                    raise AssertionError(f"{path} does not show {shown!r}")

            figures = {
                f"ms for {name}": (await one_by_one(3, partial(get, *page)))["p50 ms"]
                for name, page in pages.items()
            }
    return {"ms at most": max(figures.values())} | figures


async def crowded(trial: Trial) -> Figures:
    await crowd.fill(trial.store, n := max(trial.n, 200))
    first, last = crowd.order_id(1), crowd.order_id(n)
    pages = {
        "overview": ("/", "KeyError"),
        "list": ("/actors", first),
        "newest failed": ("/actors?status=failed&order=newest", "KeyError"),
        "one error": ("/fault?status=failed&name=order&type=KeyError+from+activity+ship", "adress"),
        "labels": ("/search?q=plan%3Dpro+region%3Deu", crowd.order_id(28)),
        "common text": ("/search?q=der-0", first),
        "absent text": ("/search?q=absent", "stopped after" if n > 50_000 else "No actor"),
        "absent name": ("/actors?name=absent", "stopped after" if n > 50_000 else "No actor"),
        "actor": (f"/actor?id={last}", "charge()"),
        "parent of a third": (f"/actor?id={first}", "Children"),
    }
    return await timed(trial.store, pages)


async def held_up(trial: Trial) -> Figures:
    """More work waits, for a worker and for limits, than the overview counts."""
    async with app.open(trial.store, durability="process", grace=0) as rt:
        await rt.spawn(exporter, max(trial.n, 80), id="exporter")
        await spread(trial.n, 500, lambda i: rt.spawn("unknown", id=f"u{i}", send=("in", i)))
        pages = {
            "overview": ("/", "group_concurrency=1"),
            "backlogs": ("/section?of=unread", "actor?id=u"),
            "limits": ("/section?of=limited", "group_concurrency=1"),
            "unserved": ("/queue?state=unclaimed&route=unknown", "actor?id=u"),
            "activities": ("/activities", "exporter"),
            "their actor": ("/actor?id=exporter", "group_concurrency=1"),
        }
        return await timed(trial.store, pages)


async def long_journal(trial: Trial) -> Figures:
    rounds = trial.n // 2
    async with app.open(trial.store, durability="process") as rt:
        async for _ in (await rt.spawn(looper, rounds, True, id="long")).watch():
            pass
    pages = {
        "actor": ("/actor?id=long", f"touch({rounds - 1})"),
        "timeline's middle": (f"/actor?id=long&event={rounds}", f"touch({rounds // 2 - 2})"),
        "journal's end": (f"/journal?id=long&event={trial.n + 3}", "at the very end"),
        "value": ("/value?id=long&of=event&event=3", "activity"),
    }
    return await timed(trial.store, pages)


async def large_value(trial: Trial) -> Figures:
    """It is the actor's argument, an entry of its KV, and an unread message."""
    rows = [{"n": 1_000_000 + i} for i in range(trial.n // len('{"n":1000000},') - 1)]
    async with app.open(trial.store, durability="process") as rt:
        ref = await rt.spawn(hoarder, rows, id="large", send=("rows", rows))
        async for info in ref.watch():
            if info.waiting_for:
                break
    pages = {
        "actor": ("/actor?id=large", "1000001"),
        "journal": ("/journal?id=large", "1000001"),
        "argument": ("/value?id=large&of=event&event=1", "1000001"),
        "KV entry": ("/value?id=large&of=kv&key=rows", "1000001"),
        "message": ("/value?id=large&of=unread&position=1", "1000001"),
    }
    return await timed(trial.store, pages)


PROMPT = {"ms at most": Target("<", 200)}

CASES = [
    Case("inspector/crowd", crowded, 1_000_000, targets=PROMPT),
    Case("inspector/held-up", held_up, 6000, targets=PROMPT),
    Case("inspector/journal", long_journal, 100_000, targets=PROMPT),
    Case("inspector/value", large_value, 8 << 20, targets=PROMPT),
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
