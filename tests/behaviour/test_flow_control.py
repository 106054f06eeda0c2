"""Groups, priorities, limits and timeouts, on virtual time."""

import math
from collections import Counter
from dataclasses import dataclass

import pytest
from behaviour.harness import DAY, HOUR, once, together

import perdure
from perdure import testing

pytestmark = [pytest.mark.anyio, once]


class Work:
    """An activity that takes a second, and actors that run it."""

    def __init__(self, app, **limits):
        self.starts, self.times = [], []
        self.running, self.peaks = Counter(), Counter()

        @app.activity(**limits)
        async def step(label: str) -> None:
            self.starts.append(label)
            self.times.append(self.rt.now().timestamp())
            self.running.update([label, "all"])
            self.peaks |= self.running
            await testing.sleep(1)
            self.running.subtract([label, "all"])

        @app.actor
        async def fan(ctx, label: str, count: int) -> None:
            await ctx.gather(*(ctx.run(step, label) for _ in range(count)))

        self.step, self.fan = step, fan


async def started(*refs):
    return [any(event.kind == "started" for event in await ref.history()) for ref in refs]


async def limits_awaited(ref):
    waits = (await ref.info()).waiting_for
    return [(wait.name, wait.limit, wait.group) for wait in waits if wait.kind == "limit"]


def gated(app, **options):
    @app.actor(name="gated", **options)
    async def actor(ctx) -> int:
        return await ctx.receive("go", int)

    return actor


# Order


@pytest.mark.parametrize("restart", [False, True])
async def test_stored_activities_start_by_priority(app, restart):
    work = Work(app)
    async with testing.open(app, max_activities=1) as work.rt:
        refs = []
        for priority in (9, 0, -1, 5, 2):
            refs.append(await work.rt.spawn(work.fan, str(priority), 2, priority=priority))
            await work.rt.advance(0)
        if restart:
            await work.rt.restart()
            del work.starts[0]
        await together(*(ref.result() for ref in refs))
    assert work.starts == [label for label in ("9", "5", "2", "0", "-1") for _ in range(2)]


@pytest.mark.parametrize("room", [1, 3])
async def test_activities_that_start_locally_do_so_by_priority(app, room):
    work = Work(app)

    @app.actor
    async def mixed(ctx):
        steps = [(work.step.options(priority=n % 3), str(n % 3)) for n in range(9)]
        await ctx.gather(*(ctx.run(*step) for step in steps))

    async with testing.open(app, max_activities=room) as work.rt:
        await (await work.rt.spawn(mixed)).result()
    assert work.starts == [*"222111000"]


async def test_a_sequence_does_not_keep_its_slot_from_a_higher_priority(app):
    work = Work(app)

    @app.actor
    async def sequence(ctx):
        for _ in range(4):
            await ctx.run(work.step, "bulk")

    async with testing.open(app, max_activities=1) as work.rt:
        bulk = await work.rt.spawn(sequence)
        await work.rt.advance(1.5)
        await work.rt.spawn(work.step, "urgent", priority=1)
        await bulk.result()
    assert work.starts == ["bulk", "bulk", "urgent", "bulk", "bulk"]


async def test_an_urgent_sequence_keeps_its_slot_from_stored_work(app):
    work = Work(app)

    @app.actor
    async def sequence(ctx):
        for _ in range(4):
            await ctx.run(work.step, "urgent")

    async with testing.open(app, max_activities=1) as work.rt:
        bulk = await work.rt.spawn(work.fan, "bulk", 3)
        await work.rt.advance(0.5)
        await work.rt.spawn(sequence, priority=1)
        await bulk.result()
    assert work.starts == ["bulk", *["urgent"] * 4, "bulk", "bulk"]


@pytest.mark.parametrize("kind", ["names", "groups", "parents"])
async def test_a_long_queue_takes_turns_with_a_short_one(app, kind):
    work = Work(app)

    @app.activity
    async def other(label: str) -> None:
        await work.step(label)

    @app.actor
    async def singly(ctx, label: str, count: int):
        activity = other if kind == "names" and label == "b" else work.step
        group = label if kind == "groups" else None
        for _ in range(count):
            await ctx.spawn(activity, label, group=group)

    async with testing.open(app, max_activities=1) as work.rt:
        for label, count in (("a", 20), ("b", 4)):
            await work.rt.spawn(work.fan if kind == "parents" else singly, label, count)
            await work.rt.advance(0)
        await work.rt.advance(HOUR)
    assert Counter(work.starts) == {"a": 20, "b": 4}
    assert "bababab" in "".join(work.starts[:10])


async def test_children_of_different_parents_take_turns_at_a_limit(app):
    order = []

    @app.activity
    async def note(label: str):
        order.append(label)

    @app.actor(concurrency=1)
    async def child(ctx, label: str):
        await ctx.run(note, label)
        await ctx.sleep(1)

    @app.actor
    async def parent(ctx, label: str, count: int):
        await ctx.gather(*(ctx.call(child, label) for _ in range(count)))

    async with testing.open(app) as rt:
        first = await rt.spawn(parent, "a", 20)
        await rt.advance(0)
        await rt.spawn(parent, "b", 4)
        await first.result()
    assert "bababab" in "".join(order[:10])


# Limits on activities


async def test_the_whole_and_each_group_are_limited_together(app):
    work = Work(app, concurrency=5, group_concurrency=2)
    async with testing.open(app) as work.rt:
        refs = [await work.rt.spawn(work.fan, g, 6, group=g or None) for g in ("a", "b", "")]
        await together(*(ref.result() for ref in refs))
    assert work.peaks == {"all": 5, "a": 2, "b": 2, "": 2}


@pytest.mark.parametrize("limit", ["group_concurrency", "group_rate"])
async def test_a_group_at_its_limit_holds_up_no_other(app, limit):
    work = Work(app, **{limit: 1})
    async with testing.open(app) as work.rt:
        await work.rt.spawn(work.fan, "big", 500, group="big", priority=1)
        await work.rt.advance(0)
        await work.rt.spawn(work.fan, "small", 1, group="small")
        await work.rt.advance(0)
        assert work.starts == ["big", "small"]


@pytest.mark.parametrize("groups", [2, 50])
async def test_a_groups_rate_holds_through_a_restart(app, groups):
    work, labels = Work(app, group_rate=0.1), [str(n) for n in range(groups)]
    async with testing.open(app) as work.rt:
        await together(*(work.rt.spawn(work.fan, label, 3, group=label) for label in labels))
        await work.rt.advance(5)
        await work.rt.restart()
        await work.rt.advance(HOUR)
    starts = [
        (label, round(t - work.times[0])) for label, t in zip(work.starts, work.times, strict=True)
    ]
    assert sorted(starts) == sorted((label, time) for label in labels for time in (0, 10, 20))


# Inheritance


async def test_children_and_activities_inherit_and_entities_do_not(app):
    work = Work(app, group_concurrency=1)

    @app.entity
    @dataclass
    class Shared:
        def touch(self, ctx) -> None: ...

    @app.actor
    async def leaf(ctx): ...

    @app.actor
    async def root(ctx):
        if ctx.incarnation == 1:
            ctx.continue_as_new()
        await ctx.call(leaf, id="called")
        await ctx.spawn(leaf, id="spawned")
        await ctx.call(leaf, id="regrouped", group="other")
        await ctx.spawn(leaf, id="plain", priority=0)
        await ctx.entity(Shared, "key").ask(Shared.touch)
        moved = work.step.options(group="other")
        await ctx.gather(ctx.run(work.step, "own"), ctx.run(moved, "moved"))

    async with testing.open(app) as work.rt:
        await work.rt.spawn(work.step.options(group="acme", priority=3), "first", id="job")
        await work.rt.spawn(root, id="root", group="acme", priority=3)
        await work.rt.advance(0)
        assert work.starts == ["first", "moved"]
        placed = {info.id: (info.group or None, info.priority) async for info in work.rt.list()}
        assert placed == dict.fromkeys(["job", "root", "called", "spawned"], ("acme", 3)) | {
            "regrouped": ("other", 3),
            "plain": ("acme", 0),
            work.rt.entity(Shared, "key").id: (None, 0),
        }


# Limits on actors


async def test_actors_beyond_a_limit_wait_in_order_with_their_mail(app):
    actor = gated(app, concurrency=1)
    async with testing.open(app) as rt:
        first, second, third = [await rt.spawn(actor) for _ in range(3)]
        urgent = await rt.spawn(actor, priority=1)
        await third.send("go", 3)
        await rt.restart()
        assert await started(first, second, third, urgent) == [True, False, False, False]
        await first.send("go", 1)
        await rt.advance(0)
        assert await started(second, third, urgent) == [False, False, True]
        await urgent.send("go", 4)
        await rt.advance(0)
        assert await started(second, third) == [True, False]
        await second.send("go", 2)
        assert await third.result() == 3


@pytest.mark.parametrize("ending", ["return", "fail", "cancel", "terminate", "timeout"])
async def test_a_place_is_kept_until_the_end_whatever_that_is(app, ending):
    @app.actor(group_concurrency=1)
    async def holder(ctx):
        match await ctx.receive("do", str):
            case "continue":
                ctx.continue_as_new()
            case "stall":
                raise KeyError
            case "fail":
                raise perdure.Fail("no")

    async with testing.open(app) as rt:
        first = await rt.spawn(holder, group="a", timeout=DAY)
        second, other = await rt.spawn(holder, group="a"), await rt.spawn(holder, group="b")
        await first.send_many("do", ["continue", "stall"])
        await rt.restart()
        assert (await first.info()).status == "stalled"
        assert await started(second, other) == [False, True]
        await first.skip()
        if ending == "timeout":
            await rt.advance(DAY)
        elif ending in ("cancel", "terminate"):
            await getattr(first, ending)()
        else:
            await first.send("do", ending)
        await rt.advance(0)
        assert await started(second) == [True]
        assert await rt.check() == []


async def test_recursion_uses_its_callers_place(app):
    @app.actor
    async def between(ctx, depth: int) -> int:
        return await ctx.call(tree, depth)

    @app.actor(concurrency=1)
    async def tree(ctx, depth: int) -> int:
        await ctx.sleep(1)
        if not depth:
            return 1
        return sum(await ctx.gather(ctx.call(tree, depth - 1), ctx.call(between, depth - 1)))

    async with testing.open(app) as rt:
        first, second = await rt.spawn(tree, 3), await rt.spawn(tree, 3)
        await rt.advance(3.5)
        await rt.restart()
        assert await started(first, second) == [True, False]
        assert [await first.result(), await second.result()] == [8, 8]


async def test_what_a_holder_spawns_needs_a_place_of_its_own(app):
    @app.actor(concurrency=1)
    async def chain(ctx):
        await ctx.spawn(chain, id="next", exist_ok=True)
        await ctx.sleep(10)

    async with testing.open(app) as rt:
        await rt.spawn(chain)
        await rt.advance(9)
        assert await started(rt.ref("next")) == [False]
        await rt.advance(1)
        assert await started(rt.ref("next")) == [True]


@pytest.mark.parametrize("called", [False, True])
async def test_cancelling_an_actor_that_waits_runs_none_of_its_code(app, called):
    entered = []

    @app.actor(concurrency=1)
    async def limited(ctx):
        entered.append(ctx.id)
        await ctx.receive("never")

    @app.actor
    async def caller(ctx):
        await ctx.call(limited, id="waits")

    async with testing.open(app) as rt:
        await rt.spawn(limited, id="holds")
        ref = await (rt.spawn(caller) if called else rt.spawn(limited, id="waits"))
        await rt.spawn(limited, id="last")
        await rt.advance(0)
        await ref.cancel()
        with pytest.raises(perdure.ActorCancelled):
            await rt.ref("waits").result()
        await rt.advance(0)
        assert entered == ["holds"]


async def test_a_deploy_may_raise_lower_or_remove_a_limit():
    apps = {most: perdure.App() for most in (1, 2, 4, None)}
    for most, app in apps.items():
        gated(app, concurrency=most)
    async with testing.open(apps[2]) as rt:
        refs = [await rt.spawn("gated") for _ in range(8)]
        for most, ending, count in [(2, 0, 2), (4, 0, 4), (1, 3, 4), (1, 4, 5), (None, 4, 8)]:
            await rt.restart(apps[most])
            for ref in refs[:ending]:
                await ref.cancel()
            await rt.advance(0)
            assert await started(*refs) == [True] * count + [False] * (8 - count)


@pytest.mark.parametrize(
    ("option", "group"),
    [("concurrency", None), ("rate", None), ("group_concurrency", "a"), ("group_rate", "a")],
)
async def test_an_activity_that_waits_names_its_limit(app, option, group):
    work = Work(app, **{option: 1})
    async with testing.open(app) as work.rt:
        ref = await work.rt.spawn(work.fan, "a", 2, group="a")
        await work.rt.advance(0.5)
        assert await limits_awaited(ref) == [("step", f"{option}=1", group)]
        await work.rt.advance(1)
        assert await limits_awaited(ref) == []


@pytest.mark.parametrize(("option", "group"), [("concurrency", None), ("group_concurrency", "a")])
async def test_an_actor_that_waits_names_its_limit(app, option, group):
    actor = gated(app, **{option: 1})
    async with testing.open(app) as rt:
        first, second = [await rt.spawn(actor, group="a") for _ in range(2)]
        delayed = await rt.spawn(actor, group="a", delay=HOUR)
        await rt.advance(0)
        assert await limits_awaited(second) == [("gated", f"{option}=1", group)]
        assert await limits_awaited(first) == await limits_awaited(delayed) == []


# Timeouts


async def seconds_until_cancelled(rt, ref):
    before = rt.now()
    with pytest.raises(perdure.ActorCancelled, match="timeout"):
        await ref.result()
    return (rt.now() - before).total_seconds()


async def test_a_timeout_spans_incarnations_and_restarts_and_allows_clean_up(app):
    @app.actor
    async def endless(ctx):
        try:
            await ctx.sleep(7)
        except perdure.Cancelled:
            await ctx.sleep(100)
            raise
        ctx.continue_as_new()

    async with testing.open(app) as rt:
        ref = await rt.spawn(endless, timeout=30)
        await rt.advance(10)
        await rt.restart()
        assert await seconds_until_cancelled(rt, ref) == 120
        assert (await ref.info()).incarnation == 5


@pytest.mark.parametrize("bug", ["at the start", "after a message", "on every run"])
async def test_a_timeout_ends_a_stalled_actor(app, bug):
    broken = bug == "at the start"

    @app.actor
    async def buggy(ctx):
        if not broken:
            await ctx.receive("go")
        raise KeyError

    async with testing.open(app) as rt:
        ref = await rt.spawn(buggy, timeout=30)
        await rt.advance(1)
        broken |= bug == "on every run"
        await rt.restart()
        await ref.send("go", None)
        await rt.advance(28)
        assert (await ref.info()).status == "stalled"
        await rt.advance(1)
        if bug == "on every run":  # Its journal no longer replays, so the cancel waits for a fix.
            assert (await ref.info()).status == "stalled"
            broken = False
            await rt.restart()
        assert (await ref.info()).status == "cancelled"


async def test_a_timeout_does_not_run_during_a_delay_or_a_wait_for_a_limit(app):
    actor = gated(app, concurrency=1)

    @app.actor
    async def spawner(ctx):
        await ctx.spawn(actor, id="second", delay=110, timeout=5)

    async with testing.open(app) as rt:
        first = await rt.spawn(actor, delay=100, timeout=30)
        await rt.spawn(spawner)
        assert await seconds_until_cancelled(rt, first) == 130
        assert await seconds_until_cancelled(rt, rt.ref("second")) == 5


async def test_many_timeouts_pass_at_once(app):
    actor = gated(app)
    async with testing.open(app, max_resident=50) as rt:
        await together(*(rt.spawn(actor, timeout=5) for _ in range(450)))
        await rt.advance(5)
        assert (await rt.stats()).actors["cancelled"] == 450


# Bad options

COUNTS = [0, -1, 1.5, "2", True]
RATES = [0, -1, math.nan, "2", True]
BAD_LIMITS = {"concurrency": COUNTS, "group_concurrency": COUNTS}
BAD_PLACING = {
    "group": ["", 7, b"a", "a\0b", "é" * 257, "\ud800"],
    "priority": [1.5, "1", True, 2**31, -(2**31)],
}
BAD_SPAWNS = BAD_PLACING | {"timeout": [0, -1, math.nan, "1"], "key": ["without a send"]}
REFUSED = (perdure.UsageError, perdure.LimitError)


def each(options):
    return [(name, {name: value}) for name, values in options.items() for value in values]


async def test_bad_options_are_refused_at_registration(app):
    async def function(ctx): ...

    for name, option in each(BAD_LIMITS):
        with pytest.raises(REFUSED, match=name):
            app.actor(**option)(function)
    others = {"rate": RATES, "group_rate": RATES, "process": [1], "on_crash": ["skip"]}
    for name, option in each(BAD_LIMITS | others):
        with pytest.raises(REFUSED, match=name):
            app.activity(name="activity", **option)(lambda: None)
    for name, option in each(BAD_PLACING):
        with pytest.raises(REFUSED, match=name):
            Work(perdure.App()).step.options(**option)


async def test_bad_options_are_refused_at_the_call(app):
    actor = gated(app)

    @app.actor
    async def caller(ctx):
        calls = [
            *(lambda o=option: ctx.spawn(actor, **o) for _, option in each(BAD_SPAWNS)),
            *(lambda o=option: ctx.call(actor, **o) for _, option in each(BAD_PLACING)),
            *(lambda w=w: ctx.receive_many("q", limit=1, within=w) for w in (-1, "1", math.nan)),
            lambda: ctx.spawn(actor, send=("go", 1), key=""),
            lambda: ctx.gather(ctx.receive_many("q", limit=2, within=1)),
            lambda: ctx.cancel(""),
            lambda: ctx.result_of(7),
            lambda: ctx.result_of(ctx.id),
        ]
        for call in calls:
            with pytest.raises(REFUSED):
                call()

    async with testing.open(app) as rt:
        for _, option in each(BAD_SPAWNS):
            with pytest.raises(REFUSED):
                await rt.spawn(actor, **option)
        await (await rt.spawn(caller)).result()
        assert [info.name async for info in rt.list()] == ["caller"]


async def test_the_most_extreme_options_work(app):
    work = Work(app, concurrency=10**30, group_concurrency=10**30, rate=math.inf, group_rate=5e-324)
    async with testing.open(app) as work.rt:
        for sign, group in ((1, "é" * 256), (-1, "\x01\t'")):
            options = {"group": group, "priority": sign * (2**31 - 1), "timeout": math.inf}
            await (await work.rt.spawn(work.fan, "x", 1, **options)).result()
    assert work.starts == ["x", "x"]
