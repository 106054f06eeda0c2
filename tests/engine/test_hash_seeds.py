"""Journals do not depend on PYTHONHASHSEED. Run as a script, this file is the other process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from engine.rig import Rig, start, work

from perdure.journal import events

NAMES = {"ash", "birch", "cedar", "elm", "fir", "hazel", "larch", "oak", "pine", "yew"}
SEEDS = ("0", "1", "2")
TESTS = Path(__file__).parents[1]


async def cancels(ctx):
    async def branch(name):
        try:
            await ctx.gather(ctx.run(work.options(on_cancel="abandon"), name), ctx.sleep(9))
        finally:
            ctx.kv[name] = "cleaned up"

    for name in sorted(NAMES):
        ctx.task(branch(name))
    await ctx.race(*[ctx.call("child", id=name) for name in sorted(NAMES)], ctx.sleep(1))


async def keeps_keys(ctx, again: bool = True):
    for name in sorted(NAMES, key=lambda name: name[::-1]) * again:
        ctx.kv[name] = str(ctx.uuid())
    await ctx.race(*[ctx.wait_signal(name) for name in sorted(NAMES)], ctx.sleep(1))
    if again:
        ctx.continue_as_new(False)
    return list(ctx.kv), ctx.kv.prune(ctx.now()), ctx.random.random()


async def sends_sets(ctx, names: set[str]) -> frozenset[str]:
    ctx.kv["names"] = {"inner": [names]}
    ctx.task(ctx.run(work, names))
    ctx.task(ctx.send("bob", "names", {(name, 1) for name in names}))
    await ctx.sleep(1)
    return frozenset(names)


async def races(ctx):
    reads = [ctx.race(*map(ctx.receive, sorted(NAMES))) for _ in NAMES]
    return [await read for read in reads]


ACTORS = (cancels, keeps_keys, sends_sets, races)


def record():
    rigs = [start(cancels), start(keeps_keys), start(sends_sets, NAMES), Rig(races)]
    for name in sorted(NAMES, reverse=True):
        rigs[-1].send(name, name)
    return [rig.at(1).work().crash().at(2).work() for rig in rigs]


def replay_and_record(journals):
    for actor, stored in zip(ACTORS, journals, strict=True):
        rig = Rig(actor, *[NAMES] * (actor is sends_sets))
        rig.stored = stored
        rig.replay()
    return list(NAMES), [rig.stored.chunks for rig in record()]


def test_journals_are_byte_identical_and_replay_under_any_hash_seed():
    rigs = record()
    assert len(rigs[0].events(events.DROPPED)) == 30
    assert rigs[1].result[:2] == [sorted(NAMES)] * 2
    assert rigs[2].result == sorted(NAMES)
    assert [index for index, _ in rigs[3].result] == list(range(9, -1, -1))

    for rig in rigs:
        rig.stored.turns.clear()  # Replay needs none, and a turn cannot always be pickled.
    orders = set()
    for seed in SEEDS:
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(TESTS)}
        output = subprocess.check_output(
            [sys.executable, __file__],
            input=pickle.dumps([rig.stored for rig in rigs]),
            env=environment,
        )
        order, journals = pickle.loads(output)
        orders.add(tuple(order))
        assert journals == [rig.stored.chunks for rig in rigs]
    assert len(orders) == len(SEEDS), "the seeds made no difference to the order of a set"


if __name__ == "__main__":
    pickle.dump(replay_and_record(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
