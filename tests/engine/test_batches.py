"""`receive_many` with `within`, which waits for its batch to fill."""

import pytest
from engine.rig import Rig, seconds, start

from perdure import UsageError
from perdure.engine import chooser


async def batcher(ctx):
    return [await ctx.receive_many("a", limit=3, within=5), seconds(ctx)]


@pytest.fixture(params=[False, True], ids=["local", "paged"])
def rig(request):
    rig = Rig(batcher)
    rig.remote, rig.page = request.param, 1
    return rig.work()


def test_it_waits_from_its_first_message(rig):
    rig.at(10).send("a", 1).work().at(12).send("a", 2).work().at(14.999).work()
    assert (rig.status, rig.unread) == ("running", [1, 2])
    assert rig.at(15).work().result == [[1, 2], 15]


def test_a_full_batch_does_not_wait(rig):
    assert rig.send("a", 1).send("a", 2).send("a", 3).work().result == [[1, 2, 3], 0]


def test_a_batch_can_be_full_in_bytes(rig, monkeypatch):
    monkeypatch.setattr(chooser, "_BATCH_BYTES", 4)
    assert rig.send("a", 11).send("a", 22).work().result == [[11, 22], 0]


def test_a_queue_that_has_run_empty_is_waited_on_quietly():
    async def actor(ctx):
        await ctx.receive("a")
        return await batcher(ctx)

    rig = start(actor).send("a", 0).work()
    assert (rig.fetches, rig.stored.row.wake) == (0, None)
    assert rig.send("a", 1).work().at(5).work().result == [[1], 5]


@pytest.mark.parametrize("timer", [None, 3, 20])
def test_other_inputs_go_on_meanwhile_and_each_at_its_time(timer):
    async def actor(ctx):
        async def note(op):
            seen.append([await op, seconds(ctx)])

        seen = []
        ops = [
            ctx.receive_many("slow", limit=9, within=8),
            ctx.receive_many("quick", limit=9, within=5),
            ctx.receive_many("prompt", limit=9),
            ctx.receive("single"),
        ]
        await ctx.gather(*map(note, ops + ([ctx.sleep(timer)] if timer else [])))
        return seen

    rig = start(actor)
    for queue in ("slow", "quick", "prompt", "single"):
        rig.send(queue, queue)
    while rig.work().status == "running":
        rig.now = rig.stored.row.wake
    expected = [[["prompt"], 0], ["single", 0], [["quick"], 5], [["slow"], 8]]
    expected += [[None, timer]] if timer else []
    assert rig.result == sorted(expected, key=lambda pair: pair[1])


def test_within_cannot_be_negative():
    async def actor(ctx):
        with pytest.raises(UsageError, match="negative"):
            ctx.receive_many("a", limit=1, within=-1)

    assert start(actor).status == "completed"
