"""Durable messages per second, from the first send to the last read, with every commit fsynced.

`send` has 64 senders that each await their acknowledgement, and `send_many` has 4 that send 1,000
at a time. Latency is that of one such call. Readers continue as new every 500 messages.
"""

import sys
from functools import partial

import suite
from gauges import Meter, Stopwatch, percentiles
from suite import Case, Figures, Trial
from workloads import FLEET, Mailboxes, app


async def throughput(method: str, actors: int, trial: Trial) -> Figures:
    meter, took = Meter(), list[float]()
    async with app.open(trial.store, plugins=[meter]) as rt:
        boxes = await Mailboxes.spawn(rt, trial.n, actors)
        meter.reset()
        watch = Stopwatch()
        await getattr(boxes, method)(took=took)
        await boxes.finish()
        rate = watch.rate(trial.n, "messages")
        return rate | percentiles(took) | {"commits/message": meter.commits / trial.n}


CASES = [
    Case(f"{method}/{who}/{backend}", partial(throughput, method, actors), n, backend)
    for method, who, actors, n in [
        ("send", "one", 1, 80_000),
        ("send", "many", FLEET, 40_000),
        ("send_many", "one", 1, 250_000),
        ("send_many", "many", FLEET, 250_000),
    ]
    for backend in ("asyncio", "trio")
]

if __name__ == "__main__":
    sys.exit(suite.main(__doc__, CASES, ["messages/s", "p50 ms", "p99 ms", "commits/message"]))
