"""Small decisions of the engine that none of its broader tests depends on."""

import dis
import gc
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from engine.rig import EPOCH, Rig, seconds, start, work
from engine.test_unstarted_operations import caught, started

import perdure
from perdure import Activity, Actor, Cancelled, Fail, Limits, PayloadError
from perdure.definitions.entity import CALLS, Interface
from perdure.engine.alarms import Alarms
from perdure.engine.effects import read_job
from perdure.engine.forgotten import Verdict, judge, place
from perdure.engine.local_results import LocalResults
from perdure.journal import codec, events, writes
from perdure.journal.notices import Claimed
from perdure.journal.time import SECOND


async def idle(ctx):
    with suppress(Cancelled):
        await ctx.receive("a")
    await ctx.receive("b")


def counter():
    """A new entity's class and its actor."""
    app = perdure.App()

    @app.entity
    @dataclass
    class Counter:
        async def add(self, ctx, n: int):
            return n + 1

    return Counter, app._catalog.newest("Counter")


# Starting and turns


def test_an_activation_lets_go_of_the_journal_that_it_was_loaded_from():
    activation = start(idle).restart()._activation
    assert Claimed not in map(type, gc.get_referents(activation))


@pytest.mark.parametrize("behind, starts_at", [(2, 0), (2.001, -2.001)])
def test_a_new_actor_takes_its_spawner_s_time_unless_that_is_far_ahead(behind, starts_at):
    async def actor(ctx):
        return seconds(ctx)

    rig = Rig(actor).at(-behind)
    rig.turn()
    assert rig.result == starts_at


def test_a_turn_says_whether_a_cancel_has_yet_to_reach_the_code():
    assert not start(idle).stored.turns[-1].cancel_waits
    rig = Rig(idle)
    rig.hurried = True
    turns = rig.cancel().work().stored.turns
    assert turns[0].cancel_waits and not turns[-1].cancel_waits


def test_a_turn_that_ends_a_delayed_actor_by_a_cancel_leaves_none_waiting():
    rig = Rig(idle, detail={"start": EPOCH + 9 * SECOND}).cancel().work()
    assert rig.status == "cancelled" and not rig.stored.turns[-1].cancel_waits


def test_local_results_are_given_up_once():
    results = LocalResults()
    results.in_turn, results.queued, results.offered = [1], [2], [3]
    assert (results.take_all(), results.take_all()) == ([1, 2, 3], [])


def test_a_pending_cancel_closes_the_branches_of_the_next_await():
    closed = []

    async def actor(ctx):
        async def branch(): ...

        async def quitter():
            task.cancel()
            both = ctx.gather(coroutine := branch())
            with suppress(Cancelled):
                await both
            closed.append(coroutine.cr_frame is None)

        task = ctx.task(quitter())
        await ctx.receive("a")

    start(actor)
    assert closed == [True]


def test_a_cancel_from_before_the_start_closes_the_branches_of_the_first_await():
    async def actor(ctx):
        async def branch(): ...

        both = ctx.gather(coroutine := branch())
        with suppress(Cancelled):
            await both
        return coroutine.cr_frame is None

    assert Rig(actor).cancel().work().result is True


# Checks


def test_replay_does_not_give_a_kv_write_the_refusal_of_the_call_before_it():
    async def actor(ctx):
        for key in "ab":
            with pytest.raises(PayloadError):
                ctx.kv[key] = "x" * 200
            ctx.kv[key] = 1
        await ctx.receive("a")

    rig = start(actor, limits=Limits(payload=100)).restart()
    assert (rig.status, rig.kv) == ("running", {"a": 1, "b": 1})
    # Stored journals hold these numbers, which count a key and its value as two checks.
    assert [event.op for event in rig.events(events.REFUSED)] == [2, 6]


@pytest.mark.parametrize("kind", ["activity", "actor", "entity"])
def test_calling_a_namesake_of_registered_code_stalls_an_actor_but_not_its_replay(kind):
    async def actor(ctx):
        await ctx.race(call(ctx), ctx.sleep(1))
        await ctx.receive("a")

    call, namesake = {
        "activity": (lambda ctx: ctx.run(work), Activity(seconds, name="work")),
        "actor": (lambda ctx: ctx.call(Actor(idle, "kid")), Actor(actor, "kid")),
        "entity": (
            lambda ctx: ctx.entity(counter()[0], "one").ask("add", 1),
            Actor(idle, "Counter"),
        ),
    }[kind]
    assert "has another function or class named" in start([actor, namesake]).error.message
    assert start(actor).deploy([actor, namesake]).restart().status == "running"


# Effects


def test_a_child_is_told_when_to_start_and_nothing_that_is_only_the_spawn_s():
    async def actor(ctx):
        await ctx.spawn("kid", id="bob", delay=5, exist_ok=True)

    [launch] = start(actor).effects(writes.Launch)
    [opening] = events.unpack(launch.spawn.chunk)
    assert opening.detail["start"] == EPOCH + 5 * SECOND
    assert not {"id", "exist_ok"} & opening.detail.keys()


def test_only_an_ask_with_a_key_has_a_ticket_of_its_own():
    async def actor(ctx):
        one = ctx.entity("Counter", "one")
        await ctx.gather(one.ask("add", key="k"), one.ask("add"), one.tell("add", key="k"))

    posts = start(actor).effects(writes.Post)
    assert [bool(post.send.ticket) for post in posts] == [True, False, False]


def test_a_job_runs_its_activity_with_the_options_that_it_was_spawned_with():
    [job] = start(work, detail={"options": {"timeout": 5}}).effects(writes.Schedule)
    assert read_job(job.body)[3] == {"timeout": 5}


# Entities


def test_an_entity_answers_an_ask_with_the_result_of_its_method():
    cls, actor = counter()
    rig = Rig(actor, cls()).send(CALLS, {"method": "add", "args": [1]}, ticket="t").work()
    [reply] = rig.events(events.REPLY)
    assert (reply.name, reply.detail, codec.plain(reply.payload)) == (writes.OK, "t", 2)


def test_alarms_ring_in_order_of_time_unless_they_are_cleared():
    alarms = Alarms(Interface("Counter"), None)
    for name, due in {"a": 3, "b": 1, "c": 2}.items():
        alarms.set(name, due, "add", ())
    assert [alarms.clear("b"), alarms.clear("b")] == [True, False]
    assert alarms.earliest() == ("c", 2)


def test_the_failure_of_an_alarm_goes_once_to_its_own_message():
    alarms = Alarms(Interface("Counter"), {"set": {}, "failed": {"token": "why"}})
    messages = ["text", {}, {"alarm": "token"}, {"alarm": "token"}]
    assert [alarms.claim_failure(each) for each in messages] == [None, None, "why", None]


# Mistakes


def test_using_the_none_that_current_task_gave_is_blamed_on_current_task():
    def current_task(): ...

    async def actor(ctx):
        current_task().cancel()

    assert start(actor).error.message.startswith("asyncio.current_task cannot be used")


def test_a_signal_wait_that_is_passed_on_and_dropped_is_not_warned_of(caplog):
    async def actor(ctx):
        [ctx.wait_signal("s")].clear()

    assert (start(actor).status, caplog.messages) == ("completed", [])


def test_an_error_that_the_engine_raises_in_the_code_excuses_earlier_operations():
    async def actor(ctx):
        ops = []
        ops.append(ctx.run(work))
        with suppress(Cancelled):
            await ctx.receive("a")

    assert start(actor).cancel().work().status == "completed"


def test_an_error_that_ends_the_code_excuses_the_operations_that_it_drops():
    def fail():
        raise Fail

    async def actor(ctx):
        return max(ctx.run(work), fail())

    assert start(actor).status == "failed"


def test_a_branch_that_never_ran_excuses_the_operation_that_it_held():
    async def at_once(): ...

    async def later(op):
        await op

    async def actor(ctx):
        branches = [later(ctx.sleep(1))]
        last = branches.pop()
        await ctx.race(at_once(), last)

    assert start(actor).status == "completed"


PAIR = "def pair():\n    return dict(a=ctx.run(work, 1), b=rows[1]['n'])\n"
EXCUSED = {
    "the caller catches": PAIR + caught("pair()"),
    "a caller without source may catch": (
        PAIR + "exec('with suppress(KeyError): pair()', {'suppress': suppress, 'pair': pair})"
    ),
    "it is returned to another function than the one called": (
        "ops = []\n" + caught("ops.extend(map(make, [ctx, ctx], rows))") + "\nops.clear()"
    ),
    "it is kept in a global": f"global op\n{caught('op = ctx.run(work, 1)')}\nop = None",
    "one of its names is read": caught("unused = op = ctx.run(work, 1); int('x'); await op")
    + "\nunused = op = None",
    "its call is inside an await": "await given(ctx.run(work, given.__name__))",
}


@pytest.mark.parametrize("why", EXCUSED)
def test_an_unstarted_operation_is_excused(why, tmp_path):
    assert started(EXCUSED[why], tmp_path).status == "completed"


def test_a_returned_comprehension_of_operations_that_the_caller_discards_is_forgotten(tmp_path):
    body = "def several():\n    return [ctx.run(work, n) for n in (1, 2)]\n" + caught("several()")
    assert "was never started" in started(body, tmp_path).error.message


def test_without_source_only_a_drop_straight_after_the_call_is_forgotten():
    code = compile("first()\nsecond()", "<none>", "exec")
    first, second = [each.offset for each in dis.get_instructions(code) if each.opname == "CALL"]

    def forgotten(dropper, offset, maker=code):
        frame = SimpleNamespace(f_code=dropper, f_lasti=offset)
        return judge([(maker, first)], frame) is Verdict.FORGOTTEN

    comprehension = code.replace(co_name="<listcomp>")
    assert forgotten(code, first + 2) and forgotten(comprehension, first + 2, comprehension)
    assert not forgotten(code, first)
    assert not forgotten(code, second)
    assert not forgotten(comprehension, first + 2)


def test_the_place_of_a_forgotten_await_is_in_the_user_s_code():
    assert place([(judge.__code__, 0), (idle.__code__, 0)])[0] == idle.__code__.co_filename


# Limits on actors, and calls to other actors


@pytest.mark.parametrize(
    ("concurrency", "admitted", "starts"), [(None, False, True), (1, True, True), (1, False, False)]
)
def test_a_cancel_runs_no_code_of_an_actor_that_still_waits_for_its_limit(
    concurrency, admitted, starts
):
    rig = Rig(perdure.App().actor(concurrency=concurrency)(idle))
    rig.stored.row.admitted_by = "idle\t" * admitted
    assert bool(rig.cancel().work().events(events.STARTED)) == starts


def test_a_task_that_is_made_while_a_cancel_waits_is_cancelled():
    async def actor(ctx):
        task = ctx.task(ctx.run(work))
        with suppress(Cancelled):
            await ctx.receive("a")
        with suppress(Cancelled):
            await task
        return "cancelled"

    rig = Rig(actor).cancel().work()
    assert (rig.result, rig.running) == ("cancelled", [])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ctx: ctx.spawn("other", send=("a", 0), key=""), "a key"),
        (lambda ctx: ctx.spawn("other", key="once"), "exist_ok"),
        (lambda ctx: ctx.cancel(""), "an id"),
        (lambda ctx: ctx.cancel("bob", "x" * 2000), "the reason"),
        (lambda ctx: ctx.result_of(""), "an id"),
        (lambda ctx: ctx.result_of(ctx.id), "its own result"),
    ],
)
def test_a_bad_call_to_another_actor_raises_at_once(call, words):
    async def actor(ctx):
        with pytest.raises(perdure.PerdureError, match=words):
            call(ctx)
        return await ctx.result_of("bob")

    assert start(actor, limits=Limits(payload=1000)).waiting == [("result", "bob")]


def test_cancelling_an_actor_that_has_ended_gives_false():
    async def actor(ctx):
        return await ctx.cancel("bob")

    assert start(actor).finish(b"", op=1, outcome=writes.ENDED).work().result is False


def test_a_result_that_races_another_actor_s_takes_a_place_in_the_mailbox():
    async def actor(ctx):
        return await ctx.race(ctx.result_of("bob"), ctx.run(work))

    rig = start(actor).finish("done", direct=True).work()
    assert rig.result == [1, "done"] and not any(turn.finished for turn in rig.stored.turns)


@pytest.mark.parametrize("limit", [30, 512])
def test_replay_finds_the_refusals_at_and_after_an_automatic_id(limit):
    async def actor(ctx):
        seen = []
        for call in (lambda: ctx.spawn("other" * 5), lambda: ctx.result_of("")):
            try:
                ctx.task(call())
            except perdure.LimitError as error:
                seen.append("automatic id" in str(error))
        await ctx.receive("a")
        return seen

    rig = start(actor, limits=Limits(name=limit)).deploy(actor).restart().send("a", 0).work()
    assert rig.result == ([True, False] if limit == 30 else [False])


@pytest.mark.parametrize("one_object", [True, False])
def test_a_name_that_passed_under_an_earlier_limit_is_refused_live_and_in_replay(one_object):
    keys = ["k" * 40] * 2 if one_object else ["k" * 40, "".join(["k"] * 40)]

    async def actor(ctx):
        ctx.kv[keys[0]] = 1
        await ctx.receive("a")
        with suppress(perdure.LimitError):
            ctx.kv[keys[1]] = 2
        await ctx.receive("a")
        return ctx.kv[keys[0]]

    rig = start(actor).deploy(actor, limits=Limits(name=30)).restart().send("a", 0).work()
    keys[1] = keys[0]  # Whether equal names are one object may differ between runs.
    assert rig.restart().send("a", 0).work().result == 1
