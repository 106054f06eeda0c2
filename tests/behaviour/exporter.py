"""One job with steps and a stream, in each kind of activity. As a script it is a worker."""

import sys
import time
from decimal import Decimal
from pathlib import Path

import anyio
import pydantic

import perdure
from perdure import Retry, current_activity

KINDS = ("on_loop", "in_thread", "in_process")
TEXT = ["begin", *(f"{word} {n}" for n in range(4) for word in ("before", "inside")), "end"]
STUCK_AT = TEXT.index("inside 2") + 1  # How many items there are when the job first gets stuck.

app = perdure.App()


class Page(pydantic.BaseModel):
    number: int
    total: Decimal


def calls(folder):
    """The name and idempotency key of each call so far."""
    log = Path(folder, "calls")
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def is_first_call(folder, name):
    with Path(folder, "calls").open("a") as log:
        print(name, current_activity().idempotency_key, file=log)
    return [each for each, _ in calls(folder)].count(str(name)) == 1


def release(folder):
    Path(folder, "released").touch()


def fetch(folder: str, n: int) -> Page:
    is_stuck = is_first_call(folder, n) and n == 2
    current_activity().emit("out", f"inside {n}")
    while is_stuck:
        if Path(folder, "released").exists():
            raise ConnectionError
        time.sleep(0.003)
    return Page(number=n, total=Decimal("1.10"))


async def fetch_async(folder: str, n: int) -> Page:
    is_stuck = is_first_call(folder, n) and n == 2
    await current_activity().emit("out", f"inside {n}")
    while is_stuck:
        if Path(folder, "released").exists():
            raise ConnectionError
        await anyio.sleep(0.003)
    return Page(number=n, total=Decimal("1.10"))


async def export_async(folder: str) -> Decimal:
    activity, total = current_activity(), Decimal(0)
    for n in range(4):
        await activity.emit("out", f"before {n}")
        total += (await activity.step(f"page-{n}", fetch_async if n else fetch, folder, n)).total
    return total


def export(folder: str) -> Decimal:
    activity, total = current_activity(), Decimal(0)
    for n in range(4):
        activity.emit("out", f"before {n}")
        total += activity.step(f"page-{n}", fetch, folder, n).total
    return total


EXPORTS = {}
for kind, function in zip(KINDS, (export_async, export, export), strict=True):
    options = {"retry": Retry(2, delay=0), "process": kind == "in_process"}
    for name, on_crash in ((kind, "retry"), (f"{kind}_once", "fail")):
        EXPORTS[name] = app.activity(name=name, on_crash=on_crash, **options)(function)


@app.actor
async def job(ctx, kind: str, folder: str) -> str:
    ctx.emit("out", "begin")
    try:
        total = await ctx.run(EXPORTS[kind], folder)
    except perdure.ActivityFailed as error:
        return error.type
    ctx.emit("out", "end")
    return str(total)


class Reader:
    """What a client makes of a stream."""

    def __init__(self):
        self.items, self.retracted, self.offset = {}, [], 0

    @property
    def values(self):
        return [*self.items.values()]

    def take(self, item):
        assert item.offset > self.offset
        self.offset = item.offset
        if isinstance(item, perdure.Item):
            self.items[item.offset] = item.value
        else:
            self.retracted += [self.items.pop(o) for o in item.offsets if o in self.items]

    async def follow(self, ref, until=None, name="out", **options):
        """Go on from where it left off, to the end or until it holds so many items."""
        stream = ref.stream(name, after=self.offset, **options)
        async for item in stream:
            self.take(item)
            if len(self.items) == until:
                await stream.aclose()
        return self.values


async def serve(url):
    async with app.open(url, lease=0.3) as rt:
        await rt.serve()


if __name__ == "__main__":
    anyio.run(serve, sys.argv[1], backend=sys.argv[2])
