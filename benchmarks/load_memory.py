"""Memory and disk under large actors, and under NAME/10x at ten times the size."""

import secrets
import sys
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio
import suite
from gauges import MB, Stopwatch, check, file_mb, peak_mb, spread
from suite import Figures, Target, Trial, both
from workloads import elsewhere

import perdure
from perdure import Context
from perdure.journal.writes import Continue, Turn

app = perdure.App()
starts: Counter[str] = Counter()  # Of each `keeper`: one, and another for each replay.


@app.entity
@dataclass
class Document:
    text: str = ""
    lines: list[str] = field(default_factory=list)

    def write(self, ctx: Context, text: str) -> None:
        self.text = text

    def append(self, ctx: Context, line: str) -> int:
        self.lines.append(line)
        return len(self.lines)

    def length(self, ctx: Context) -> int:
        return len(self.text)


@app.actor
async def keeper(ctx: Context) -> None:
    """Keeps all that it is asked, and answers with the number so far."""
    starts[ctx.id] += 1
    kept = []
    while True:
        request = await ctx.receive_request("in")
        kept.append(request.value)
        request.reply(len(kept))


class JournalMeter:
    """A plugin that counts the bytes of journal that the store is given."""

    size = 0

    @perdure.hookimpl(wrapper=True)
    def perdure_open_store(self) -> Generator[None, Any, Any]:
        store = yield
        commit = store.commit

        def counted(worker: str | None, writes: Sequence[Any]) -> Any:
            for turn in (write for write in writes if isinstance(write, Turn)):
                self.size += len(turn.chunk)
                self.size += len(turn.ending.chunk) if isinstance(turn.ending, Continue) else 0
            return commit(worker, writes)

        store.commit = counted
        return store


async def large_entities(trial: Trial) -> Figures:
    text, watch = "x" * 200_000, Stopwatch()
    async with app.open(trial.store) as rt:
        await spread(trial.n, 20, lambda i: rt.entity(Document, str(i)).ask(Document.write, text))
        check(await rt.entity(Document, "0").ask(Document.length), len(text))
    return {"MB peak": peak_mb(), "s": watch.seconds}


async def write_journals(store: str, n: int, messages: int, size: int) -> None:
    async with app.open(store) as rt:

        async def write(i: int) -> None:
            ref = await rt.spawn(keeper, id=str(i))
            await ref.send_many("in", ["x" * size] * (messages - 1))
            check(await ref.ask("in", "x" * size), messages)

        await spread(n, 2, write)


async def restart(trial: Trial) -> Figures:
    """Each actor has a journal of 12 MB, all of which it keeps, and one message waiting."""
    await elsewhere(write_journals, trial.store, trial.n, 12, MB)
    async with perdure.connect(trial.store) as client:
        await spread(trial.n, 100, lambda i: client.ref(str(i)).send("in", ""))
    watch = Stopwatch()
    async with app.open(trial.store) as rt:
        while (await rt.stats()).unread:
            await anyio.sleep(0.05)
        check(await rt.ref("0").ask("in", ""), 14)
    return {"MB peak": peak_mb(), "s": watch.seconds}


async def rotation(trial: Trial) -> Figures:
    """Eleven actors with long journals for every ten places."""
    await elsewhere(write_journals, trial.store, trial.n, 1000, 10)
    async with app.open(trial.store, max_resident=max(1, trial.n * 10 // 11)) as rt:

        async def go_round(number: int) -> None:
            for i in range(trial.n):
                check(await rt.ref(str(i)).ask("in", ""), 1000 + number)

        await go_round(1)
        starts.clear()
        watch = Stopwatch()
        for number in (2, 3, 4):
            await go_round(number)
        asks = 3 * trial.n
        return {"replays/ask": starts.total() / asks, "ms/ask": watch.seconds / asks * 1000}


async def read_only(trial: Trial) -> Figures:
    meter = JournalMeter()
    async with app.open(trial.store, plugins=[meter]) as rt:
        document = rt.entity(Document, "0")
        await document.ask(Document.write, "x" * 2 * MB)
        meter.size = 0
        for _ in range(trial.n):
            check(await document.ask(Document.length), 2 * MB)
    return {"MB of journal": meter.size / MB}


async def appends(trial: Trial) -> Figures:
    """Each call writes the whole list, and history is kept for a quarter of a second."""
    meter = JournalMeter()
    async with app.open(trial.store, plugins=[meter], retention=0.25) as rt:
        for count in range(1, trial.n + 1):
            line = secrets.token_hex(50)  # So that compression cannot hide the growth.
            check(await rt.entity(Document, "0").ask(Document.append, line), count)
    disk = {} if "://" in trial.store else {"MB on disk": file_mb(trial.store)}
    return disk | {"MB of journal": meter.size / MB}


SMALL = {"MB peak": Target("<", 300)}

CASES = [
    *both("large-entities", large_entities, 2000, SMALL),
    *both("restart", restart, 120, SMALL),
    *both("rotation", rotation, 110, {"replays/ask": Target("<", 0.2)}),
    *both("read-only", read_only, 200, {"MB of journal": Target("<", 20)}),
    *both("appends", appends, 3000, {"MB on disk": Target("<", 150)}),
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES))
