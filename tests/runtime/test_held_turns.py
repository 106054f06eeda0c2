"""While commits are crowded, an actor's messages share a turn. That must cost nothing else."""

import pytest
from runtime.hand_cranked import CROWD, send, spawn

import perdure
from perdure.journal import writes
from perdure.journal.errors import StoreError
from perdure.journal.time import SECOND

pytestmark = pytest.mark.anyio
app = perdure.App()


@app.actor
async def collector(ctx):
    seen = []
    while (value := await ctx.receive("in")) != "end":
        seen.append(value)
    return seen


@app.actor
async def napper(ctx, naps):
    value = await ctx.receive("in")
    for _ in range(naps):
        await ctx.sleep(1)
    return value


@app.activity
async def nothing():
    pass


@app.actor
async def doer(ctx):
    request = await ctx.receive_request("in")
    match request.value:
        case "reply":
            request.reply(1)
        case "run":
            await ctx.run(nothing)
        case "send":
            await ctx.send("a", "other", 1)
        case "spawn":
            await ctx.spawn(collector)
        case "call":
            await ctx.call(collector)
        case "return":
            return
    await ctx.receive("never")


async def holding(start, first=None, **options):
    """A worker whose actor "a" has read message 1, in a turn that is not stored."""
    machine = start(app, **options)
    await machine.settle(first or spawn(collector, "a"))
    await machine.commit(send("a", 1))
    await machine.commit(*CROWD)
    assert machine.held() == ["a"]
    assert machine.row("a").unread == 1
    return machine


@pytest.mark.parametrize(
    ("crowd", "count", "chunks"), [([], 20, 20), (CROWD, 20, 1), (CROWD, 70, 3)]
)
async def test_messages_share_journal_rows_only_in_a_crowd(start, crowd, count, chunks):
    machine = start(app)
    await machine.settle(spawn(collector, "a"))
    before = machine.row("a").turn
    for n in range(count):
        await machine.commit(send("a", n), *crowd)
    await machine.settle()
    assert (machine.row("a").turn - before, machine.row("a").unread) == (chunks, 0)
    await machine.settle(send("a", "end"))
    assert machine.result("a") == list(range(count))


async def test_a_turn_is_held_for_20_ms_however_much_mail_follows(start):
    machine = await holding(start)
    machine.advance(19_999)
    await machine.commit(send("a", 2), *CROWD)
    assert machine.row("a").unread == 2
    machine.advance(1)
    await machine.commit(*CROWD)
    assert machine.row("a").unread == 0


async def test_a_clock_that_goes_back_does_not_prolong_the_hold(start):
    machine = await holding(start)
    machine.advance(-SECOND)
    await machine.commit(*CROWD)
    assert machine.row("a").unread == 0


async def test_a_held_turn_is_stored_with_no_further_prompt(start):
    machine = await holding(start)
    assert machine.worker.has_work()
    assert await machine.settle() == 1
    assert machine.row("a").unread == 0


@pytest.mark.parametrize("action", ["reply", "run", "send", "spawn", "call", "return"])
async def test_an_effect_is_never_held(start, action):
    machine = start(app)
    await machine.settle(spawn(doer, "a"))
    before, request = machine.row("a").turn, send("a", action)
    request.ticket = "ticket"
    await machine.commit(request)
    await machine.commit(*CROWD)
    assert (machine.held(), machine.row("a").turn) == ([], before + 1)
    await machine.settle()
    assert machine.row("a").status == ("completed" if action == "return" else "running")


async def crash(machine, start, monkeypatch):
    machine.close()
    return start(app)


async def hand_over(machine, start, monkeypatch):
    machine.worker.drain()
    await machine.settle()
    return start(app)


async def evict(machine, start, monkeypatch):
    machine.cache.surplus = list(machine.cache.deferred)
    await machine.commit(*CROWD)
    assert machine.row("a").owner is None
    return machine


async def fail_a_commit(machine, start, monkeypatch):
    def fail(*args):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(machine.store, "commit", fail)
        await machine.commit(send("a", "refused"), *CROWD)
    machine.advance(SECOND)
    return machine


upsets = pytest.mark.parametrize("upset", [crash, hand_over, evict, fail_a_commit])


@upsets
@pytest.mark.parametrize("more", [[], [2]])
async def test_an_upset_loses_no_message_and_repeats_none(start, monkeypatch, upset, more):
    machine = await holding(start)
    await machine.commit(*(send("a", value) for value in more), *CROWD)
    machine = await upset(machine, start, monkeypatch)
    await machine.settle()
    assert machine.row("a").unread == 0  # No new mail was needed to wake it.
    await machine.settle(send("a", "end"))
    assert machine.result("a") == [1, *more]


@upsets
async def test_an_upset_loses_no_timer_that_fired_in_a_held_turn(start, monkeypatch, upset):
    machine = await holding(start, spawn(napper, "a", 2))
    await machine.settle()
    machine.advance(SECOND)
    for _ in range(2):  # The first asks the store for the time.
        await machine.commit(*CROWD)
    assert machine.held() == ["a"]
    machine = await upset(machine, start, monkeypatch)
    await machine.settle()
    machine.advance(SECOND)
    await machine.settle()
    assert machine.result("a") == 1


async def test_a_timer_that_falls_due_while_its_turn_is_held_fires(start):
    machine = await holding(start, spawn(napper, "a", 1))
    machine.advance(SECOND)
    for _ in range(2):
        await machine.commit(*CROWD)
    assert machine.result("a") == 1


async def test_a_turn_stored_before_newer_mail_is_read_leaves_the_actor_due(start, monkeypatch):
    machine = await holding(start)
    await machine.commit(send("a", "end"), *CROWD)
    with monkeypatch.context() as patch:
        patch.setattr("perdure.runtime.cache._ROUND", -1)  # No time is left to step it.
        await machine.commit(writes.Forget("nobody", "ticket"))
    assert machine.row("a").unread == 1
    machine = await crash(machine, start, monkeypatch)
    await machine.settle()
    assert machine.result("a") == [1]


async def test_a_held_turn_is_not_stored_after_the_actor_is_terminated(start):
    machine = await holding(start)
    await machine.commit(writes.Terminate("a", b"[]", b""), *CROWD)
    ended = machine.row("a")
    await machine.settle()
    assert machine.row("a") == ended
    assert (ended.status, ended.dead, machine.cache.ids) == ("cancelled", 1, set())


async def test_observers_see_a_held_turn_that_eviction_stores(start, monkeypatch):
    kinds = []

    class Observer:
        @perdure.hookimpl
        def perdure_committed(self, turns):
            kinds.extend(event.kind for turn in turns for event in turn.events)

    machine = await holding(start, plugins=[Observer()])
    await evict(machine, start, monkeypatch)
    await machine.settle()
    assert kinds.count("message") == 1


async def test_an_idle_actor_is_evicted_before_one_whose_turn_is_held(start):
    machine = start(app, max_resident=2)
    await machine.settle(spawn(collector, "a"), spawn(collector, "idle"))
    await machine.commit(send("a", 1))
    await machine.commit(spawn(collector, "new"), *CROWD)
    await machine.commit(*CROWD)
    assert machine.cache.ids == {"a", "new"}


async def test_holding_does_not_fill_the_mailbox_of_an_actor_that_keeps_up(start):
    machine = start(app, limits=perdure.Limits(unread=5))
    await machine.settle(spawn(collector, "a"))
    outcomes = [(await machine.commit(send("a", n), *CROWD))[0] for n in range(20)]
    assert outcomes == [writes.OK] * 20
