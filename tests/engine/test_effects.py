"""What an actor asks of the store, what it makes of the answers, and its KV."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest
from engine.rig import EPOCH, Rig, seconds, start, work

import perdure
from perdure import Activity, Actor, LimitError, Limits
from perdure.builtin import BUILT_IN
from perdure.engine.effects import read_job
from perdure.journal import codec, events, writes
from perdure.journal.failures import encode_error
from perdure.journal.outcomes import scoped_key


@dataclass
class Point:
    x: int


@Activity
def locate(name: str) -> Point: ...


@Actor
async def child(ctx, size: int = 0) -> Point: ...


def opening(spawn):
    [event] = events.unpack(spawn.chunk)
    return event


def outcome_of(make, outcome, body=b"", code=()):
    """What awaiting the operation gives, when it ends with this outcome."""

    async def actor(ctx):
        try:
            return repr(await make(ctx))
        except BaseException as error:
            return type(error).__name__

    return start([actor, *code]).finish(body, op=1, outcome=outcome).work().result


def test_an_activity_becomes_a_job_with_a_key_of_its_own():
    async def actor(ctx, rounds: int = 0):
        await ctx.run(locate.options(tag="gpu", affinity="model") if rounds else locate, "home")
        (ctx.continue_as_new if rounds else ctx.checkpoint)(1)

    rig = start(actor)
    for _ in range(2):
        rig.restart().finish({"x": 1}).work()
    jobs = rig.effects(writes.Schedule)
    _, keys, _, options, arguments = zip(*(read_job(job.body) for job in jobs), strict=True)
    hashed = scoped_key("affinity", "", "model")
    routes = [(job.op, job.route, job.affinity) for job in jobs[:2]]
    assert routes == [(1, "locate\tactivity\t", None), (2, "locate\tactivity\tgpu", hashed)]
    assert locate.signature.decode(arguments[0]) == (["home"], {})
    assert options[1] == {"tag": "gpu", "affinity": "model"}
    assert len(set(keys)) == 3


FAILURE = encode_error(KeyError("k"), (KeyError,))
declaring = Activity(work.function, raises=KeyError)


@pytest.mark.parametrize(
    ("make", "outcome", "body", "expected"),
    [
        (lambda ctx: ctx.run(locate, ""), writes.OK, b'{"x":1}', "Point(x=1)"),
        (lambda ctx: ctx.run(work), writes.ERROR, FAILURE, "ActivityFailed"),
        (lambda ctx: ctx.run(declaring), writes.ERROR, FAILURE, "KeyError"),
        (lambda ctx: ctx.run(work), writes.CANCELLED, b"", "Cancelled"),
        (lambda ctx: ctx.call(child), writes.OK, b'{"x":1}', "Point(x=1)"),
        (lambda ctx: ctx.call("child"), writes.OK, b'{"x":1}', "{'x': 1}"),
        (lambda ctx: ctx.call(child), writes.ERROR, FAILURE, "ActorFailed"),
        (lambda ctx: ctx.call(child), writes.CANCELLED, b"", "ActorCancelled"),
        (lambda ctx: ctx.call(child), writes.EXISTS, b"", "ActorExists"),
        (lambda ctx: ctx.spawn(child, id="k"), writes.OK, b"", "'k'"),
        (lambda ctx: ctx.spawn(child, id="k"), writes.EXISTS, b"", "ActorExists"),
        (lambda ctx: ctx.spawn(child, id="k", exist_ok=True), writes.EXISTS, b"", "'k'"),
        (lambda ctx: ctx.spawn(child, exist_ok=True), writes.ENDED, b"", "ActorEnded"),
        (lambda ctx: ctx.send("bob", "q", 1), writes.OK, b"", "True"),
        (lambda ctx: ctx.send("bob", "q", 1), writes.DUPLICATE, b"", "False"),
        (lambda ctx: ctx.signal("bob", "s"), writes.NOT_FOUND, b"", "ActorNotFound"),
        (lambda ctx: ctx.ask("bob", "q", 1, Point), writes.OK, b'{"x":1}', "Point(x=1)"),
        (lambda ctx: ctx.ask("bob", "q", 1), writes.ERROR, FAILURE, "AskFailed"),
        (lambda ctx: ctx.ask("bob", "q", 1, raises=KeyError), writes.ERROR, FAILURE, "KeyError"),
        (lambda ctx: ctx.ask("bob", "q", 1), writes.NO_REPLY + "why", b"", "NoReply"),
        (lambda ctx: ctx.kv_of("bob"), writes.OK, b'{"x":1}', "{'x': 1}"),
    ],
)
def test_each_outcome_reaches_the_code_as_a_value_or_an_error(make, outcome, body, expected):
    assert outcome_of(make, outcome, body, BUILT_IN) == expected


def test_an_uncaught_error_that_an_activity_declares_fails_the_actor():
    async def actor(ctx):
        await ctx.run(declaring)

    rig = start(actor).finish(FAILURE, outcome=writes.ERROR).work()
    assert (rig.status, rig.error.type) == ("failed", "KeyError")


def test_children_get_ids_and_seeds_of_their_own_in_every_incarnation():
    async def actor(ctx):
        await ctx.race(ctx.call(child, 3), ctx.spawn(child), ctx.receive("a"))
        ctx.continue_as_new()

    launches = start(actor).send("a", 1).work().effects(writes.Launch)
    assert [launch.child for launch in launches] == [True, False] * 2
    assert len({launch.spawn.id for launch in launches}) == 4
    assert len({opening(launch.spawn).detail["seed"] for launch in launches}) == 4
    first = opening(launches[0].spawn)
    assert (first.name, first.value, first.detail["parent"]) == ("child", [3], "ada")


def test_an_automatic_id_is_the_one_that_stored_journals_have():
    async def actor(ctx):
        await ctx.call(child)

    [launch] = start(actor).effects(writes.Launch)
    assert launch.spawn.id == "child-0000000f42403b1e6109ffb82b6b2ef8"


@pytest.mark.parametrize(("limit", "launches"), [(37, 0), (38, 1)])
def test_an_automatic_id_keeps_to_the_limit_on_names(limit, launches):
    async def actor(ctx):
        with suppress(LimitError):
            await ctx.spawn(child)

    assert len(start(actor, limits=Limits(name=limit)).effects(writes.Launch)) == launches


def test_a_spawn_carries_its_delay_and_its_first_message():
    async def actor(ctx):
        await ctx.receive("go")
        ctx.task(ctx.spawn(child, 1, id="new", send=("q", "hi"), delay=5))
        ctx.task(ctx.spawn(child, id="any", send=("q", "hi"), exist_ok=True))
        await ctx.spawn(child, id="plain", exist_ok=True)

    new, either, plain = start(actor).at(1).send("go", 0).work().stored.turns[-1].effects
    assert (new.spawn.start, opening(new.spawn).at) == (EPOCH + 6_000_000, EPOCH + 1_000_000)
    assert opening(new.spawn).value == [1]
    assert new.spawn.send == writes.Send("new", "q:q", [(1, b'"hi"')])
    assert (either.spawn.exist_ok, either.spawn.send.id) == (True, "any")
    assert (plain.spawn.exist_ok, plain.spawn.send, plain.spawn.start) == (True, None, None)


def test_sends_signals_and_asks_are_posted_and_only_a_dropped_ask_is_taken_back():
    async def actor(ctx):
        await ctx.race(
            *(ctx.send("bob", "x", 1, key="k"), ctx.signal("bob", "x", 2, key="k")),
            *(ctx.ask("bob", "x", 3), ctx.spawn(child), ctx.sleep(0)),
        )

    rig = start(actor)
    posts = rig.effects(writes.Post)
    sent = [(post.send.channel, post.send.parts[0][1], post.ask) for post in posts]
    assert sent == [("q:x", b"1", False), ("s:x", b"2", False), ("q:x", b"3", True)]
    assert len({post.send.key for post in posts} - {None}) == 2
    assert [event.name for event in rig.events(events.DROPPED)] == [events.ASK]
    assert [drop.op for drop in rig.effects(writes.DropAsk)] == [posts[2].op]
    assert len(rig.effects(object)) == 5


def test_a_message_for_an_entity_makes_it_if_need_be():
    app = perdure.App()

    @app.entity
    @dataclass
    class Counter:
        async def add(self, ctx): ...

    async def actor(ctx):
        await ctx.entity(Counter, "one").ask(Counter.add)

    [post] = start(actor).effects(writes.Post)
    spawn = post.send.create
    assert (spawn.id, spawn.name, post.ask) == ("Counter:one", "Counter", True)


def test_an_entity_s_method_can_set_an_alarm_and_cannot_start_afresh_or_ask_itself():
    app = perdure.App()

    @app.entity
    @dataclass
    class Clock:
        async def wind(self, ctx):
            with pytest.raises(LimitError):
                ctx.alarm("x" * 600, 1, Clock.ring)
            with pytest.raises(perdure.UsageError, match="starts afresh by itself"):
                ctx.continue_as_new()
            with pytest.raises(perdure.UsageError, match="cannot ask itself"):
                ctx.ask(ctx.id, "q", 1)
            ctx.task(ctx.ask("bob", "q", 1))
            ctx.task(ctx.send(ctx.id, "q", 1))
            ctx.alarm("bell", 5, Clock.ring)

        async def ring(self, ctx):
            ctx.kv["rang"] = seconds(ctx)

    async def actor(ctx):
        await ctx.entity(Clock, "one").tell(Clock.wind)

    send = start(actor).effects(writes.Post)[0].send
    rig = start(app._catalog.newest("Clock"), Clock()).post(send.channel, [send.parts[0][1]]).work()
    assert rig.at(5).work().kv == {"rang": 5}


@pytest.mark.parametrize("calls_between", [0, 2])
def test_a_signal_that_came_during_an_earlier_method_is_early_for_a_fresh_wait(calls_between):
    app = perdure.App()

    @app.entity
    @dataclass
    class Chat:
        async def think(self, ctx):
            await ctx.sleep(5)

        async def nod(self, ctx): ...

        async def listen(self, ctx):
            ctx.kv["heard"] = await ctx.wait_signal("stop", fresh=True)

    async def actor(ctx):
        for method in (Chat.think, *[Chat.nod] * calls_between, Chat.listen):
            ctx.task(ctx.entity(Chat, "one").tell(method))
        await ctx.receive("never")

    rig = start(app._catalog.newest("Chat"), Chat())
    for post in start(actor).effects(writes.Post):
        rig.post(post.send.channel, [post.send.parts[0][1]]).work()
    rig.at(2).signal("stop", "early").at(5).work().at(6).signal("stop", "in time").work()
    assert (rig.kv, rig.dead) == ({"heard": "in time"}, ["early"])


def test_effects_carry_the_trace_of_the_latest_message_or_else_the_spawn_s():
    async def actor(ctx):
        while True:
            await ctx.send("bob", "q", 1)
            ctx.task(ctx.run(work))
            if await ctx.receive("a"):
                ctx.continue_as_new()
            await ctx.sleep(1)

    def sent():
        rig.finish(b"", op=rig.effects(writes.Post)[-1].op).work()
        post, job = rig.effects(writes.Post)[-1], rig.effects(writes.Schedule)[-1]
        return {codec.trace_of(post.send.parts[0][1]), read_job(job.body)[2]}

    def message(value, trace):
        return rig.post("q:a", [codec.with_trace(codec.encode(value), trace)]).work()

    rig = start(actor, trace="spawn")
    assert sent() == {"spawn"}
    message(0, "first").at(1).work()
    assert sent() == {"first"}
    message(0, "second").restart().at(2).work()
    assert sent() == {"second"}
    message(0, "").at(3).work()
    assert sent() == {"spawn"}
    message(1, "last")
    assert sent() == {"spawn"}


def test_an_effect_in_its_message_s_own_turn_carries_that_trace():
    async def actor(ctx):
        while True:
            ctx.task(ctx.spawn(child, await ctx.receive("a")))

    payloads = [codec.with_trace(b"1", trace) for trace in ("one", "two", "")]
    launches = start(actor).post("q:a", payloads).work().effects(writes.Launch)
    assert [opening(each.spawn).detail.get("trace") for each in launches] == ["one", "two", None]


async def tells_the_time(ctx):
    ctx.kv["started"] = seconds(ctx)
    await ctx.receive("never")


def test_a_delayed_actor_never_starts_before_its_time():
    rig = start(tells_the_time, detail={"start": EPOCH + 5_000_000})
    assert rig.kv == {}
    rig.at(4).turn()  # The store's clock is ahead of the worker's.
    assert rig.kv == {"started": 5}
    assert Rig(tells_the_time).at(-1).restart().kv == {"started": 0}


@pytest.mark.parametrize(("cancelled", "kv"), [(4.999999, {}), (5, {"started": 6})])
def test_a_delayed_actor_that_is_cancelled_before_its_time_runs_no_code(cancelled, kv):
    rig = Rig(tells_the_time, detail={"start": EPOCH + 5_000_000})
    rig.at(cancelled).cancel("why").at(6).work()
    assert (rig.status, rig.stored.row.result, rig.kv) == ("cancelled", b'"why"', kv)
    assert len(rig.events(events.CANCEL_REQUESTED)) == 1


def test_continue_as_new_records_what_it_carries_and_runs_nothing_before_its_commit():
    async def actor(ctx, total: int = 0):
        ctx.kv[ctx.id] = ctx.incarnation
        ctx.continue_as_new(total + await ctx.receive("a"))

    rig = start(actor, detail={"parent": "mum"}).send("a", 5, 6, 7).signal("s")
    rig.turn()
    closing, created = rig.events()[-2:]
    assert (closing.kind, closing.position, closing.detail) == (events.CONTINUED, 4, 3)
    assert (created.value, created.detail["unread"], created.detail["parent"]) == ([5], 3, "mum")
    assert rig.kv == {"ada": 1}
    assert [event.detail for event in rig.work().events(events.CONTINUED)] == [3, 2, 1]
    assert (rig.events(events.CREATED)[-1].value, rig.kv) == ([18], {"ada": 4})


def test_a_checkpoint_needs_no_commit_and_replay_begins_there():
    starts = []

    async def actor(ctx, total: int = 0):
        starts.append(total)
        ctx.kv["before"] = ctx.kv.get("before", 0) + 1
        ctx.checkpoint(total + await ctx.receive("a"))

    rig = start(actor).send("a", 1, 2, 3).work()
    assert (len(rig.stored.turns), rig.stored.row.incarnation) == (2, 1)
    assert (rig.restart().kv, starts) == ({"before": 4}, [0, 1, 3, 6, 6])


def test_kv_is_a_mapping_in_key_order():
    async def actor(ctx):
        kv = ctx.kv
        kv.update(b=[1], c=Point(1))
        assert list(kv) == ["b", "c"]
        kv["a"] = None
        kv["b"].append(2)
        assert repr(kv) == "KV({'a': None, 'b': [1, 2], 'c': {'x': 1}})"
        assert (kv.get("c", type=Point), kv.get("z", 5), "a" in kv) == (Point(1), 5, True)
        del kv["b"]
        with pytest.raises(KeyError):
            del kv["b"]
        assert (list(kv), len(kv), "b" in kv) == (["a", "c"], 2, False)
        await ctx.receive("a")
        kv.clear()

    rig = start(actor)
    assert rig.kv == {"a": None, "c": {"x": 1}}
    assert (rig.send("a", 1).work().status, rig.kv) == ("completed", {})


def test_a_loop_over_the_kv_sees_the_keys_as_they_were():
    async def actor(ctx):
        ctx.kv.update(b=1, c=1)
        seen = []
        for key in ctx.kv:
            seen.append(key)
            ctx.kv["a"] = 1
        return seen

    assert start(actor).result == ["b", "c"]


def test_replay_starts_from_the_kv_as_it_was_and_prune_goes_by_when_a_key_was_set():
    async def actor(ctx):
        ctx.kv["count"] = ctx.kv.get("count", 0) + 1
        if ctx.incarnation == 1:
            for key in "zyx":
                ctx.kv[key] = await ctx.receive("a")
            ctx.continue_as_new()
        await ctx.receive("a")
        return ctx.kv.prune(ctx.now() - timedelta(seconds=1))

    rig = start(actor)
    for time in (1, 2, 3, 4):
        rig.at(time).send("a", time).work().crash()
    assert (rig.result, rig.kv) == (["y", "z"], {"count": 2, "x": 3})


def test_kv_limits_refuse_growth_and_nothing_else():
    async def actor(ctx):
        kv = ctx.kv
        if ctx.incarnation == 1:
            kv.update(a=123, b=12345)
            await ctx.receive("a")
            ctx.continue_as_new()
        refused = []
        for key, value in await ctx.receive("a"):
            try:
                kv.pop(key) if value is None else kv.update({key: value})
            except LimitError:
                refused.append([key, value])
        return refused

    rig = start(actor).deploy(actor, limits=Limits(kv_keys=2, kv_bytes=6))
    changes = [("a", 321), ("a", 1234), ("b", 12), ("c", 1), ("b", 123), ("b", 1234)]
    changes += [("a", None), ("c", 123)]
    rig.send("a", 0).crash().turn()
    rig.turn()
    assert rig.crash().send("a", changes).work().result == [["a", 1234], ["c", 1], ["b", 1234]]
